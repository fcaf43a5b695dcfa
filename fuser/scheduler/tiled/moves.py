"""Primitives called by axis instead of by number, for recipes that keep track of their axes."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.ir.axes import Axis, Dim, Part
from fuser.ir.enums import ParallelType
from fuser.ir.tensor import Tensor
from fuser.scheduler.kinds import is_copy


def put_in_order(tensor: Tensor, axes: Sequence[Axis], start: int = 0) -> None:
    moves = {tensor._axes.index(axis): place for place, axis in enumerate(axes, start)}
    if any(old != new for old, new in moves.items()):
        tensor.reorder(moves)


def put_last(tensor: Tensor, labels: Sequence[str | None], wanted: Sequence[str]) -> None:
    """End with the innermost part of each of the wanted dimensions."""
    axes = [next(a for a in tensor._axes[::-1] if a.dims == {labels.index(w)}) for w in wanted]
    put_in_order(tensor, axes, len(tensor._axes) - len(axes))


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


def vectorize_copy(tensor: Tensor) -> None:
    last = tensor._axes[-1] if is_copy(tensor) and tensor._axes else None
    if last and last not in tensor._parallel and tensor._space.holds_data(last):
        tensor.axis(-1).parallelize(ParallelType.Vectorize)


def connected(start: Tensor, among: Sequence[Tensor]) -> list[Tensor]:
    """Those of the tensors that a path through them joins to `start`."""
    unreached, pending = set(among), [start]
    while pending:
        tensor = pending.pop()
        found = unreached.intersection([*tensor.producers, *tensor.consumers])
        unreached -= found
        pending += found
    return [tensor for tensor in among if tensor not in unreached and tensor is not start]
