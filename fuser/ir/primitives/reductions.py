"""Primitives that change how a reduction is carried out."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.errors import ScheduleError
from fuser.ir.algebra import hoisting, rolling
from fuser.ir.graph.axes import Space
from fuser.ir.graph.editing import twin_of
from fuser.ir.graph.operations import Reduce
from fuser.ir.graph.records import Node, Use
from fuser.ir.primitives.recording import Loop, axis_of, check_count, check_list, primitive


@primitive()
def rfactor(tensor: Node, axes: Sequence[Loop]) -> Node:
    check_list(axes, "rfactor's axes", Loop)
    chosen, operation = list(dict.fromkeys(axis_of(tensor, x) for x in axes)), tensor.operation
    if not isinstance(operation, Reduce) or operation.rescale or tensor.step:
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


@primitive(may_fail_midway=True)
def roll(tensor: Node, tile: int, slack: float = 0.0) -> list[Node]:
    check_count(tile, "A rolling tile")
    return rolling.roll(tensor, tile, slack)


@primitive(may_fail_midway=True)
def hoist_scale(tensor: Node) -> Node:
    return hoisting.hoist_scale(tensor)
