"""Primitives called by axis instead of by number, for recipes that keep track of their axes."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.ir import primitives
from fuser.ir.graph.axes import Axis, Dim, Part
from fuser.ir.graph.enums import ParallelType
from fuser.ir.graph.records import Node
from fuser.scheduler.kinds import is_copy


def put_in_order(tensor: Node, axes: Sequence[Axis], start: int = 0) -> None:
    moves = {tensor.axes.index(axis): place for place, axis in enumerate(axes, start)}
    if any(old != new for old, new in moves.items()):
        primitives.reorder(tensor, moves)


def put_last(tensor: Node, labels: Sequence[str | None], wanted: Sequence[str]) -> None:
    """End with the innermost part of each of the wanted dimensions."""
    axes = [next(a for a in tensor.axes[::-1] if labels.index(w) in a.dims) for w in wanted]
    put_in_order(tensor, axes, len(tensor.axes) - len(axes))


def outer_count(tensor: Node) -> int:
    """How many leading axes count whole tiles."""
    for place, axis in enumerate(tensor.axes):
        parts = [term for term in axis.history() if isinstance(term, Part)]
        if any(part.is_inner and isinstance(part.whole, Dim) for part in parts):
            return place
    return len(tensor.axes)


def vectorize_copy(tensor: Node) -> None:
    last = tensor.axes[-1] if is_copy(tensor) and tensor.axes else None
    if last and last not in tensor.parallel and tensor.space.holds_data(last):
        primitives.parallelize(tensor, -1, ParallelType.Vectorize)


def connected(start: Node, among: Sequence[Node]) -> list[Node]:
    """Those of the tensors that a path through them joins to `start`."""
    unreached, pending = set(among), [start]
    while pending:
        tensor = pending.pop()
        found = unreached.intersection([*tensor.producers, *tensor.consumers])
        unreached -= found
        pending += found
    return [tensor for tensor in among if tensor not in unreached and tensor is not start]
