"""Primitives called by axis instead of by number, for recipes that keep track of their axes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fuser.ir.axes import Axis, Dim, Part
from fuser.ir.enums import ParallelType
from fuser.ir.operations import Copy
from fuser.ir.tensor import Tensor


def put_in_order(tensor: Tensor, axes: Sequence[Axis], start: int = 0) -> None:
    moves = {tensor._axes.index(axis): place for place, axis in enumerate(axes, start)}
    if any(old != new for old, new in moves.items()):
        tensor.reorder(moves)


def split_axis(tensor: Tensor, axis: Axis, factor: int) -> tuple[Axis, Axis]:
    place = tensor._axes.index(axis)
    tensor.split(place, factor)
    return tensor._axes[place], tensor._axes[place + 1]


def bind(tensor: Tensor, axis: Axis, kind: ParallelType) -> None:
    tensor.axis(tensor._axes.index(axis)).parallelize(kind)


def outer_count(tensor: Tensor) -> int:
    """How many leading axes count whole tiles."""
    for place, axis in enumerate(tensor._axes):
        parts = [term for term in axis.history() if isinstance(term, Part)]
        if any(part.is_inner and isinstance(part.whole, Dim) for part in parts):
            return place
    return len(tensor._axes)


def inline(tensor: Tensor, position: int) -> None:
    if position:
        tensor.inline_at(position, best_effort=True)


def vectorize_copy(tensor: Tensor) -> None:
    last = tensor._axes[-1] if isinstance(tensor._operation, Copy) and tensor._axes else None
    if last and last not in tensor._parallel and tensor._space.holds_data(last):
        tensor.axis(-1).parallelize(ParallelType.Vectorize)


def connected(start: Tensor, among: Iterable[Tensor]) -> list[Tensor]:
    among, reached, pending = list(among), {start}, [start]
    while pending:
        tensor = pending.pop()
        found = {*tensor.producers, *tensor.consumers}.intersection(among) - reached
        reached |= found
        pending += found
    return [tensor for tensor in among if tensor in reached and tensor is not start]
