"""Primitives that transform one tensor's loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice

import torch

from fuser.errors import ScheduleError
from fuser.ir.graph import axes as terms
from fuser.ir.graph.axes import Axis, Merge, Reversed
from fuser.ir.graph.enums import INSTRUCTION_TYPES, ParallelType
from fuser.ir.graph.operations import hiding_of
from fuser.ir.graph.records import Lists, Node
from fuser.ir.graph.relations import frozen_count
from fuser.ir.index.expr import Var, expr
from fuser.ir.primitives.recording import Loop, axis_of, check_count, check_list, primitive

MAX_AXES = 64
MAX_HISTORY = 128  # the terms behind one axis


@primitive()
def split(tensor: Node, axis: Loop, factor: int, inner: bool = True) -> tuple[Axis, Axis]:
    check_count(factor, "A split's factor")
    whole = axis_of(tensor, axis)
    parts = terms.split(whole, factor, bool(inner))
    _replace_axes(tensor, [whole], parts, "split")
    return parts


@primitive()
def merge(tensor: Node, axis: Loop, band: int = 1) -> Axis:
    check_count(band, "A merge's band")
    outer = axis_of(tensor, axis)
    if outer == tensor.axes[-1]:
        raise ScheduleError(f"Cannot merge the last axis of {tensor}: no axis follows it.")
    inner = tensor.axes[tensor.axes.index(outer) + 1]
    if tensor.space.reduces(outer) != tensor.space.reduces(inner):
        raise ScheduleError(
            f"Cannot merge axis {axis} of {tensor} with the next: only one is a reduction."
        )
    merged = Merge(outer, inner, expr(band))
    _replace_axes(tensor, [outer, inner], [merged], "merge")
    return merged


@primitive()
def reverse(tensor: Node, axis: Loop) -> Axis:
    whole = axis_of(tensor, axis)
    _replace_axes(tensor, [whole], [Reversed(whole)], "reverse")
    return Reversed(whole)


@primitive()
def reorder(tensor: Node, old_to_new: Mapping[int, int]) -> None:
    if not isinstance(old_to_new, dict):
        raise ScheduleError(f"reorder takes a dict of old to new axes, not {old_to_new!r}.")
    placed = {
        tensor.axes.index(axis_of(tensor, new)): axis_of(tensor, old)
        for old, new in old_to_new.items()
    }
    if len(set(placed.values())) < len(old_to_new):
        raise ScheduleError(f"reorder({old_to_new}) on {tensor} names an axis or a place twice.")
    rest = (axis for axis in tensor.axes if axis not in placed.values())
    axes = [placed.get(place) or next(rest) for place in range(len(tensor.axes))]
    moved = [old for old, new in zip(tensor.axes, axes, strict=True) if old != new]
    check_transformable(tensor, moved, "reorder", serial=False)
    tensor.set_axes(axes)


@primitive()
def parallelize(tensor: Node, axis: Loop, kind: ParallelType) -> None:
    loop = axis_of(tensor, axis)
    if not isinstance(kind, ParallelType):
        raise ScheduleError(f"parallelize takes a ParallelType, not {kind!r}.")
    if kind in INSTRUCTION_TYPES and loop in tensor.axes[: tensor.position]:
        raise ScheduleError(
            f"Cannot make axis {tensor.describe_axis(loop)} of {tensor.name} {kind.name}: it is "
            "a loop shared with another tensor. Inline further out."
        )
    tensor.parallel[loop] = kind
    if kind is ParallelType.Serial:
        del tensor.parallel[loop]


@primitive()
def bound(tensor: Node, axis: Loop, at_most: int) -> None:
    check_count(at_most, "A bound")
    extent, limits = tensor.space.extent(axis_of(tensor, axis)), tensor.graph.limits
    if isinstance(symbol := extent.atom, Var):
        limits[symbol] = min(at_most, limits.get(symbol, at_most))
    elif extent.high > at_most:
        raise ScheduleError(
            f"Cannot bound axis {axis} of {tensor} by {at_most}: only an input's own symbolic "
            "extent can be bounded."
        )


@primitive()
def visit(tensor: Node, dim: int, lists: Node, tile: Sequence[int]) -> None:
    if (hiding := hiding_of(tensor)) is None:
        raise ScheduleError(f"visit is for a mask: a where with one constant, not {tensor.name}.")
    check_list(tile, "The tile of visit", int)
    for size in tile:
        check_count(size, "A tile's size")
    if len(tile) != tensor.ndim or type(dim) is not int or not -len(tile) <= dim < len(tile):
        raise ScheduleError(
            f"visit needs one of the {tensor.ndim} dimensions of {tensor.name}, and a tile with a "
            f"size for each. Got {dim!r} and {tile}."
        )
    is_input = isinstance(lists, Node) and lists.is_input
    if not (is_input and lists.dtype is torch.int32 and lists.ndim == tensor.ndim):
        raise ScheduleError(
            f"The lists of {tensor.name} must be an int32 input with {tensor.ndim} dimensions."
        )
    hiding.test.tensor.lists = Lists(tensor.graph.inputs.index(lists), dim % len(tile), (*tile,))


def check_transformable(tensor: Node, axes: Sequence[Axis], verb: str, serial: bool = True) -> None:
    frozen = tensor.axes[: frozen_count(tensor)]
    for axis in axes:
        if axis in frozen:
            reason = "it is a loop shared with another tensor. Transform before inlining"
        elif axis in tensor.fragment_axes:
            reason = "it is laid out for an MMA. Transform before apply_mma_swizzle"
        elif serial and axis in tensor.parallel:
            reason = "it is already parallel. Transform before parallelize"
        else:
            continue
        raise ScheduleError(f"Cannot {verb} axis {tensor.axes.index(axis)} of {tensor}: {reason}.")


def _replace_axes(tensor: Node, old: Sequence[Axis], new: Sequence[Axis], verb: str) -> None:
    check_transformable(tensor, old, verb)
    is_deep = next(islice(new[0].history(), MAX_HISTORY, None), None)
    if is_deep or len(tensor.axes) + len(new) - len(old) > MAX_AXES:
        raise ScheduleError(
            f"Cannot {verb} {tensor.name} again: a tensor may have {MAX_AXES} loop axes, each "
            f"made in at most {MAX_HISTORY} steps. Use fewer splits and merges."
        )
    place = tensor.axes.index(old[0])
    tensor.set_axes((*tensor.axes[:place], *new, *tensor.axes[place + len(old) :]))
