"""What every schedule primitive has in common: its arguments are checked and its call recorded."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar, cast

from fuser.errors import ScheduleError
from fuser.ir.graph.axes import Axis
from fuser.ir.graph.calls import Call, Named
from fuser.ir.graph.records import Node
from fuser.ir.index.expr import MAX_EXTENT

Function = TypeVar("Function", bound=Callable[..., Any])
Loop = Axis | int  # one of a tensor's axes, or its number


def primitive(may_fail_midway: bool = False) -> Callable[[Function], Function]:
    """Record each successful call as a user writes it. One that may fail midway is undone."""

    def decorate(function: Function) -> Function:
        parameters = list(inspect.signature(function).parameters.values())[1:]

        @functools.wraps(function)
        def call(tensor: Node, *arguments: Any, **keywords: Any) -> Any:
            graph = tensor.graph
            for value in (tensor, *arguments, *keywords.values()):
                for x in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(x, Node) and graph.by_name.get(x.name) is not x:
                        raise ScheduleError(f"{x.name} is not a tensor of this fusion.")
            given = {p.name: x for p, x in zip(parameters, arguments, strict=False)} | keywords
            written, name, before = _written(tensor, parameters, given), tensor.name, tensor.axes
            if not (graph.calls or graph.is_draft):
                graph.unscheduled = None
                graph.unscheduled = graph.copy()
            with graph.all_or_nothing() if may_fail_midway else nullcontext():
                result = function(tensor, *arguments, **keywords)
            made = result.name if isinstance(result, Node) else None
            graph.calls.append(Call(name, function.__name__, written, made, before, tensor.axes))
            return result

        return cast(Function, call)

    return decorate


def _written(
    tensor: Node, parameters: list[inspect.Parameter], given: dict[str, Any]
) -> tuple[tuple[str, Any], ...]:
    """The arguments without the defaults, as values that belong to no graph."""

    def plain(value: object) -> object:
        if isinstance(value, Node):
            return Named(value.name)
        if isinstance(value, Axis):
            return tensor.axes.index(axis_of(tensor, value))
        if isinstance(value, list | tuple | range):
            return [*map(plain, value)]
        return dict(value) if isinstance(value, dict) else value

    written = []
    for parameter in parameters:
        value = given.get(parameter.name, parameter.default)
        value = bool(value) if isinstance(parameter.default, bool) else value
        if parameter.default is parameter.empty:
            written.append(("", plain(value)))
        elif type(value) is not type(parameter.default) or value != parameter.default:
            written.append((parameter.name, plain(value)))
    return tuple(written)


def axis_of(tensor: Node, loop: Loop) -> Axis:
    if isinstance(loop, Axis):
        if loop not in tensor.axes:
            raise ScheduleError(f"That axis of {tensor.name} has since been transformed.")
        return loop
    if type(loop) is not int or not -len(tensor.axes) <= loop < len(tensor.axes):
        raise ScheduleError(f"{tensor} has {len(tensor.axes)} axes, so no axis {loop!r}.")
    return tensor.axes[loop]


def position_in(tensor: Node, position: int) -> int:
    count = len(tensor.axes)
    if type(position) is not int or not -count - 1 <= position <= count:
        raise ScheduleError(f"{tensor} has positions 0 to {count}, so none at {position!r}.")
    return position + count + 1 if position < 0 else position


def check_count(value: object, what: str, low: int = 1, high: int = MAX_EXTENT) -> None:
    if type(value) is not int or not low <= value <= high:
        raise ScheduleError(f"{what} must be an integer from {low} to {high}, not {value!r}.")


def check_list(value: object, what: str, kind: Any, optional: bool = False) -> None:
    is_list = isinstance(value, list | tuple | range) and all(isinstance(x, kind) for x in value)
    if not is_list and not (optional and value is None):
        items = "tensors" if kind is Node else "integers"
        raise ScheduleError(f"{what} must be a list of {items}, not {value!r}.")
