"""Primitives that change how a reduction is carried out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from fuser.arch.mma import MMAS
from fuser.errors import ScheduleError
from fuser.ir.algebra import hoisting, rolling
from fuser.ir.algebra.float4 import of_pairs, take_place_of
from fuser.ir.algebra.scales import has_scales_for, without_scales
from fuser.ir.graph.axes import Dimension, Kind, Merge, Space
from fuser.ir.graph.editing import in_pieces, twin_of
from fuser.ir.graph.operations import Accumulated, Copy, Reduce, function_of
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.relations import downward, frozen_count
from fuser.ir.primitives.recording import Loop, axis_of, check_count, check_list, primitive


@primitive()
def rfactor(tensor: Node, axes: Sequence[Loop]) -> Node:
    check_list(axes, "rfactor's axes", Loop)
    chosen, operation = list(dict.fromkeys(axis_of(tensor, x) for x in axes)), tensor.operation
    if not isinstance(operation, Reduce) or operation.rescale or operation.start or tensor.step:
        raise ScheduleError(f"Cannot rfactor {tensor.name}: it is not a plain reduction.")
    for axis in chosen:
        if tensor.space.holds_data(axis) or not tensor.space.reduces(axis):
            raise ScheduleError(
                f"Cannot rfactor axis {tensor.describe_axis(axis)} of {tensor.name}: it is not "
                "a reduction axis."
            )
    others = [axis for axis in tensor.axes if tensor.space.reduces(axis) and axis not in chosen]
    if not chosen or not others or tensor.fragment:
        raise ScheduleError(
            f"rfactor on {tensor.name} must take some of its reduction axes and leave some, "
            "before any MMA swizzle. Split a reduction axis first."
        )
    first = twin_of(tensor, "partial")
    first.space = Space(tensor.space.dimensions, tensor.space.unreduced | frozenset(others))
    use = Use(first, tuple(first.visible_dims()))
    function = "sum" if operation.function == "product" else operation.function
    tensor.graph.redefine(tensor, Reduce((use,), function))
    tensor.absent = (*tensor.absent, *chosen)
    tensor.set_axes(axis for axis in tensor.axes if axis not in chosen)
    return first


@primitive()
def accumulate(tensor: Node, axis: Loop, ordered: bool = True) -> list[Node]:
    apart, operation, space = axis_of(tensor, axis), tensor.operation, tensor.space
    is_plain = isinstance(operation, Reduce) and operation.uses == operation.terms
    if not is_plain or function_of(tensor) == "max" or tensor.dtype is not torch.float32:
        raise ScheduleError(f"Cannot accumulate {tensor.name}: it is not a plain float32 sum.")
    if not tensor.is_output or tensor.consumers:
        raise ScheduleError(
            f"Cannot accumulate {tensor.name}: it would be complete only after the kernel, so it "
            "must be an output that nothing reads."
        )
    if not space.only_reduces(apart) or any(isinstance(x, Merge) for x in apart.history()):
        raise ScheduleError(
            f"Cannot accumulate axis {tensor.describe_axis(apart)} of {tensor.name}: it must be "
            "a summed dimension, or a part of one."
        )
    if frozen_count(tensor) or tensor.fragment or tensor.absent:
        raise ScheduleError(
            f"Call accumulate on {tensor.name} before rfactor, MMA swizzles and inlining."
        )
    partial = twin_of(tensor, "partial")
    pieces = in_pieces(partial, [apart], f"{tensor.name}_pieces")
    tensor.space = Space((Dimension(space.extent(apart), Kind.Added), *space.visible))
    tensor.graph.redefine(tensor, Accumulated((pieces.as_operand(),), is_ordered=bool(ordered)))
    translated = downward(partial.axes, pieces, pieces.operation.uses[0])
    kept = dict(zip(partial.axes, translated, strict=True))
    for each in (pieces, tensor):
        each.parallel = {new: kind for old, kind in partial.parallel.items() if (new := kept[old])}
        each.set_axes(filter(None, kept.values()))
    return [partial, pieces]


@primitive(may_fail_midway=True)
def roll(tensor: Node, tile: int, slack: float = 0.0) -> list[Node]:
    check_count(tile, "A rolling tile")
    _check_no_start(tensor, "roll")
    return rolling.roll(tensor, tile, slack)


@primitive(may_fail_midway=True)
def hoist_scale(tensor: Node) -> Node:
    _check_no_start(tensor, "hoist_scale")
    return hoisting.hoist_scale(tensor)


@primitive(may_fail_midway=True)
def take_scales(tensor: Node) -> Node:
    is_free = function_of(tensor) == "product" and not any(
        map(frozen_count, tensor.graph.live.order)
    )
    if is_free and (sums := without_scales(tensor)):
        if pairs := of_pairs(sums):
            take_place_of(sums, pairs)
        if any(has_scales_for(mma, pairs or sums) for mma in MMAS):
            tensor.graph.drop_unused(list(tensor.graph.by_name.values()))
            return pairs or sums
    raise ScheduleError(
        f"No MMA takes the scales of {tensor.name}. It must be a product, not yet inlined, whose "
        "factors are both MXFP8, both MXFP4 or both NVFP4, with abs on its scales."
    )


def _check_no_start(tensor: Node, name: str) -> None:
    if any(isinstance(t.operation, Reduce) and t.operation.start for t in tensor.graph.live.order):
        raise ScheduleError(f"Call {name} on {tensor.name} before any start_from.")


@primitive()
def start_from(tensor: Node, addend: Node) -> None:
    operation = tensor.operation
    is_plain = isinstance(operation, Reduce) and len(operation.uses) == 2 and not tensor.step
    if not is_plain or function_of(tensor) != "product" or tensor.space.unreduced:
        raise ScheduleError(f"Only a plain product can start from a tensor, not {tensor.name}.")
    if not isinstance(addend, Node) or addend.dtype is not torch.float32:
        raise ScheduleError(f"{tensor.name} can only start from a float32 tensor.")
    before = tensor
    while (after := only_added_to(before)) is not None and addend not in after.producers:
        before = after
    if after is None or before is addend:
        raise ScheduleError(
            f"{tensor.name} cannot start from {addend.name}: it must be added to that, and nothing "
            "else may read it on the way."
        )
    if any(map(frozen_count, (tensor, addend, after))):
        raise ScheduleError(f"Call start_from on {tensor.name} before inlining.")
    uses, visible = {use.tensor: use for use in after.operation.uses}, tensor.visible_dims()
    start = Use(addend, tuple(None if dim is None else visible[dim] for dim in uses[addend].dims))
    assert isinstance(operation, Reduce)
    started = replace(operation, operands=(*operation.operands, start), has_start=True)
    tensor.graph.redefine(tensor, started)
    tensor.graph.redefine(after, Copy((uses[before],)))


def only_added_to(tensor: Node) -> Node | None:
    """The one tensor that reads it, if that is its float32 copy or sum, of the same shape."""
    if tensor.is_output or len(tensor.uses()) != 1:
        return None
    (reader,) = tensor.consumers
    keeps_it = isinstance(reader.operation, Copy) or function_of(reader) == "add"
    is_alike = reader.dtype is torch.float32 and reader.shape == tensor.shape
    return reader if keeps_it and is_alike else None
