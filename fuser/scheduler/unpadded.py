"""Tensors of segments pass through memory without their padding, joined and cut again."""

from __future__ import annotations

from functools import lru_cache

from fuser.ir.algebra.constants import follow
from fuser.ir.graph.axes import Dimension
from fuser.ir.graph.operations import Segment, dimensions_in_memory, function_of
from fuser.ir.graph.order import Order
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.sameness import paired_dims
from fuser.ir.graph.segments import (
    Ragged,
    as_seen,
    is_joined,
    padded_dims,
    ragged_of,
    unseen_padding,
)
from fuser.scheduler.kinds import root_of


def padding_of(tensor: Node) -> dict[int, Ragged]:
    return _padded(tensor.graph.live).get(tensor, {})


def packing_of(tensor: Node) -> Ragged | None:
    """Unless a result depends on its padding, and that is other than 0."""
    ragged = _needless(tensor.graph.live).get(tensor)
    if ragged is None or is_joined(tensor) or tensor.is_output:
        return None
    cuts = root_of(ragged.spans.start.producers[0])
    is_in_memory = cuts.is_input or cuts in tensor.graph.live.ancestors(tensor)
    return as_seen(tensor, ragged) if is_in_memory else None


def stored_dimensions(tensor: Node) -> list[Dimension]:
    ragged = packing_of(tensor)
    return [
        d
        for dim, d in enumerate(dimensions_in_memory(tensor))
        if not ragged or dim != ragged.segment
    ]


@lru_cache(maxsize=16)
def _padded(live: Order[Node]) -> dict[Node, dict[int, Ragged]]:
    return padded_dims(live.order)


@lru_cache(maxsize=16)
def _needless(live: Order[Node]) -> dict[Node, Ragged]:
    zeros: dict[Node, Ragged] = {}
    for tensor, dims in _padded(live).items():
        if ragged := next((x for x in dims.values() if _is_zero(tensor, x, zeros)), None):
            zeros[tensor] = ragged
    return zeros | unseen_padding(live.order[0].graph)


def _is_zero(tensor: Node, ragged: Ragged, zeros: dict[Node, Ragged]) -> bool:
    def known(use: Use) -> float | None:
        theirs, dims = zeros.get(use.tensor), dict(paired_dims(use))
        if theirs is None or theirs.segment not in dims or theirs.dim not in dims:
            return None
        moved = Ragged(theirs.spans, dims[theirs.segment], dims[theirs.dim])
        return 0.0 if ragged.is_like(moved) else None

    if isinstance(tensor.operation, Segment):
        return ragged == ragged_of(tensor)
    if is_joined(tensor) or not {ragged.segment, ragged.dim} <= set(tensor.visible_dims()):
        return False
    if function_of(tensor) in ("sum", "product"):
        return 0.0 in map(known, tensor.operation.uses[:2])
    return follow(tensor, known, strict=False) == 0
