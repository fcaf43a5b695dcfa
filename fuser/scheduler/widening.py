"""Temporaries that are stored with padded rows at once, where a kernel would copy them for TMA."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from fuser.errors import InputError, ScheduleError
from fuser.ir.graph.operations import is_extent, is_scatter
from fuser.scheduler.call import dense_strides
from fuser.scheduler.linking import copier
from fuser.scheduler.plan import Argument, Plan, Step
from fuser.scheduler.tiled import Tiled


def without_padding_copies(plan: Plan, lower: Callable[[Step], object]) -> Plan:
    for place in reversed(range(len(plan.steps))):
        if _only_pads(plan, plan.steps[place]):
            with suppress(ScheduleError, InputError):
                plan = _stored_padded(plan, place, lower)
    return plan


def _only_pads(plan: Plan, step: Step) -> bool:
    """Whether it copies all of a temporary, in its own order."""
    source, *_ = step.arguments
    if source.buffer < plan.inputs or source.buffer in plan.results or step.pin:
        return False
    buffer = plan.buffers[source.buffer - plan.inputs]
    rank, target = len(source.layout.shape), step.arguments[-1]
    is_copy = step.graph is copier(rank, buffer.dtype) and target.buffer not in plan.results
    is_whole = _rows_of(source) == _rows_of(Argument(0, buffer.layout))
    return is_copy and is_whole and len(_rows_of(source)) > 1 and not source.offset


def _rows_of(argument: Argument) -> list[tuple[int, int]]:
    pairs = zip(argument.layout.shape, argument.layout.strides, strict=True)
    return [(size, stride) for size, stride in pairs if size > 1]


def _stored_padded(plan: Plan, place: int, lower: Callable[[Step], object]) -> Plan:
    source, target = plan.steps[place].arguments
    pitches = [(a, b) for (_, a), (_, b) in zip(*map(_rows_of, (source, target)), strict=True)]
    length, pitch = next((x for x in reversed(pitches) if x[0] != x[1]), pitches[-2])

    def moved(argument: Argument) -> Argument:
        layout = argument.layout
        along = [(size, stride) for size, stride in _rows_of(argument) if stride % length]
        sizes = [size for size, _ in sorted(along, key=lambda x: -x[1])]
        is_row = sorted(x for _, x in along) == sorted(dense_strides(sizes))
        if argument.offset or not is_row or math.prod(sizes) != length:
            raise ScheduleError("A kernel takes it in another shape.")
        strides = tuple(x if x % length else x // length * pitch for x in layout.strides)
        return Argument(target.buffer, replace(layout, strides=strides))

    steps = [*plan.steps[:place], *plan.steps[place + 1 :]]
    for number in dict.fromkeys(plan.users(steps)[source.buffer]):
        step = steps[number]
        if any(map(is_scatter, step.graph.outputs)):
            return plan
        pairs = zip((*step.graph.inputs, *step.graph.outputs), step.arguments, strict=True)
        given = (
            moved(x) if x.buffer == source.buffer and not is_extent(t) else x for t, x in pairs
        )
        recipe = step.recipe
        for output, argument in enumerate(step.arguments[len(step.graph.inputs) :]):
            if argument.buffer == source.buffer and isinstance(recipe, Tiled):
                recipe = recipe.with_padded_rows(output)
        steps[number] = replace(step, recipe=recipe, arguments=tuple(given))
        lower(steps[number])
    buffers, dense = list(plan.buffers), plan.buffers[source.buffer - plan.inputs]
    buffers[source.buffer - plan.inputs] = replace(dense, shape=(0,))
    buffers[target.buffer - plan.inputs] = replace(
        dense, shape=buffers[target.buffer - plan.inputs].shape
    )
    return replace(plan, buffers=tuple(buffers), steps=tuple(steps))
