"""Batch dimensions, broadcast and folded by strides alone. No element moves.

A fusion has a fixed rank and TMA takes five dimensions, so fewer is better on both counts. Two
neighbouring dimensions fold when every operand steps over them as over one:

    sizes (2, 3, 4), strides (12, 4, 1) and (1, 0, 0)   become   (2, 12), (12, 1) and (1, 0)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuser.errors import InputError

MAX_BATCH_DIMENSIONS = 7  # after folding

Shape = tuple[int, ...]
Pattern = tuple[int | None, ...]  # the shape of a fusion's input, with None for any extent


class View(NamedTuple):
    """The arguments of `as_strided`."""

    shape: Shape
    strides: Shape

    def part(self, start: int | None, stop: int | None) -> View:
        return View(self.shape[start:stop], self.strides[start:stop])

    def followed_by(self, rest: View) -> View:
        return View(self.shape + rest.shape, self.strides + rest.strides)

    def permuted(self, *order: int) -> View:
        return View(tuple(self.shape[d] for d in order), tuple(self.strides[d] for d in order))

    def expanded(self, shape: Shape) -> View:
        """Broadcast to the shape. Stride 0 marks each dimension along which nothing changes."""
        strides = (0 if size == 1 else stride for size, stride in zip(*self, strict=True))
        return View(shape, (0,) * (len(shape) - len(self.shape)) + tuple(strides))

    def is_like(self, other: View) -> bool:
        """Whether only the strides of extents of 1 differ, which mean nothing."""
        return self.expanded(self.shape) == other.expanded(other.shape)

    def collapsed(self) -> View:
        """With extent 1 wherever the stride is 0."""
        shape = (size if stride else min(size, 1) for size, stride in zip(*self, strict=True))
        return View(tuple(shape), self.strides)

    def pattern(self, whole: Shape) -> Pattern:
        """As a fusion's input: 1 where it is broadcast to the whole, any extent elsewhere."""
        return tuple(None if a == b else 1 for a, b in zip(self.shape, whole, strict=True))


def pattern_of(shape: Sequence[int]) -> Pattern:
    """As a fusion's input that is broadcast wherever its extent is 1."""
    return tuple(1 if size == 1 else None for size in shape)


def with_rank(shape: Sequence[int], rank: int) -> Shape:
    """The shape with as many 1s in front as give it at least this rank."""
    return (1,) * (rank - len(shape)) + tuple(shape)


def broadcast_shape(*shapes: Shape) -> Shape | None:
    """What the shapes broadcast to, if they do."""
    rank = max(map(len, shapes))
    whole = []
    for sizes in zip(*(with_rank(shape, rank) for shape in shapes), strict=True):
        first, *others = [size for size in sizes if size != 1] or [1]
        if any(size != first for size in others):
            return None
        whole.append(first)
    return tuple(whole)


def fold(views: Sequence[View]) -> list[View]:
    """Views of one shape, in as few dimensions as their strides allow."""
    sizes: list[int] = []
    steps: list[Shape] = []  # for each dimension, every view's stride
    for size, *strides in zip(views[0].shape, *(view.strides for view in views), strict=True):
        if size == 1:
            continue
        if steps and steps[-1] == tuple(stride * size for stride in strides):
            size *= sizes.pop()
            steps.pop()
        sizes.append(size)
        steps.append(tuple(strides))
    if len(sizes) > MAX_BATCH_DIMENSIONS:
        raise InputError(
            f"The batch {views[0].shape} folds into {len(sizes)} dimensions, and the limit is "
            f"{MAX_BATCH_DIMENSIONS}. Expand the operands to one batch and make them contiguous."
        )
    return [View(tuple(sizes), tuple(step[n] for step in steps)) for n in range(len(views))]
