"""A plan whose results go to the caller's own tensors, whatever their strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from fuser.errors import InputError, ScheduleError
from fuser.scheduler.call import Call, Layout
from fuser.scheduler.kernels import threaded_choices
from fuser.scheduler.linking import copier
from fuser.scheduler.plan import Argument, Plan, Step

Clears = Callable[[Step], bool]  # whether it zeroes an output first; raises if it cannot be lowered


def into(plan: Plan, layouts: Sequence[Layout], call: Call, clears: Clears) -> Plan:
    for place, layout in enumerate(layouts):
        number = plan.results[place]
        if layout != plan.buffers[number - plan.inputs].layout and 0 not in layout.shape:
            plan = _in_place(plan, number, layout, clears) or _by_copy(plan, place, layout, call)
    return plan


def _in_place(plan: Plan, number: int, layout: Layout, clears: Clears) -> Plan | None:
    """If its rows are dense, and every kernel takes the result in its own shape."""
    dense = Argument(number, plan.buffers[number - plan.inputs].layout)
    uses = {x for step in plan.steps for x in step.arguments if x.buffer == number}
    if uses != {dense} or layout.strides[-1:] != dense.layout.strides[-1:]:
        return None
    steps = []
    for step in plan.steps:
        arguments = tuple(Argument(number, layout) if x == dense else x for x in step.arguments)
        steps.append(replace(step, arguments=arguments))
        try:
            if dense in step.arguments and clears(steps[-1]):  # which would zero the gaps too
                return None
        except (ScheduleError, InputError):
            return None
    return replace(plan, steps=tuple(steps))


def _by_copy(plan: Plan, place: int, layout: Layout, call: Call) -> Plan:
    number, added = plan.results[place], plan.inputs + len(plan.buffers)
    buffer = plan.buffers[number - plan.inputs]
    # The copy writes along its last dimension.
    order = sorted(range(len(layout.shape)), key=lambda dim: -layout.strides[dim])
    source, target = (_permuted(x, order) for x in (buffer.layout, layout))
    graph = copier(len(order), buffer.dtype)
    choice = threaded_choices(graph, replace(call, inputs=(source,)))[0]
    arguments = Argument(number, source), Argument(added, target)
    copy = Step(graph, choice.recipe, arguments, choice.us, config=choice.config)
    results = (*plan.results[:place], added, *plan.results[place + 1 :])
    return Plan(plan.inputs, (*plan.buffers, buffer), (*plan.steps, copy), results)


def _permuted(layout: Layout, order: list[int]) -> Layout:
    shape, strides = (tuple(each[dim] for dim in order) for each in (layout.shape, layout.strides))
    return replace(layout, shape=shape, strides=strides)
