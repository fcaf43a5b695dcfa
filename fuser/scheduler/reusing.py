"""How much memory a plan's temporaries take, and threaded kernels that overwrite a dead one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.scheduler.plan import Argument, Plan, Step
from fuser.scheduler.threaded import Threaded

_LEAST_BYTES = 2**26  # that are worth saving


def bytes_in_use(plan: Plan, steps: Sequence[Step]) -> list[int]:
    """By temporaries, during each of these steps."""
    in_use = [0] * len(steps)
    for number, users in plan.users(steps).items():
        for place in range(users[0], users[-1] + 1) if number not in plan.results else ():
            in_use[place] += plan.buffers[number - plan.inputs].bytes
    return in_use


def scratch_bytes(plan: Plan) -> int:
    return max(bytes_in_use(plan, plan.steps), default=0)


def overwriting(plan: Plan) -> Plan:
    if all(buffer.bytes < _LEAST_BYTES for buffer in plan.buffers):
        return plan
    users, homes = plan.users(plan.steps), dict[int, int]()

    def size(argument: Argument) -> int:
        return plan.buffers[argument.buffer - plan.inputs].bytes

    def is_large_temporary(argument: Argument) -> bool:
        return argument.buffer not in plan.results and size(argument) >= _LEAST_BYTES

    for place, step in enumerate(plan.steps):
        count = len(step.graph.inputs)
        dead = {
            number: source
            for number, source in enumerate(step.arguments[:count])
            if _is_last_use(users.get(source.buffer, []), place) and is_large_temporary(source)
        }
        for result, output in enumerate(step.arguments[count:]):
            if not is_large_temporary(output) or users[output.buffer][0] != place:
                continue
            for number, source in dead.items():
                fits = replace(source, buffer=output.buffer) == output
                if fits and size(source) == size(output) and _is_in_step(step, number, result):
                    homes[output.buffer] = homes.get(source.buffer, source.buffer)
                    del dead[number]
                    break

    def moved(argument: Argument) -> Argument:
        return replace(argument, buffer=homes.get(argument.buffer, argument.buffer))

    steps = (replace(step, arguments=tuple(map(moved, step.arguments))) for step in plan.steps)
    buffers = enumerate(plan.buffers, plan.inputs)
    emptied = (replace(x, shape=(0,)) if number in homes else x for number, x in buffers)
    return replace(plan, buffers=tuple(emptied), steps=tuple(steps))


def _is_last_use(places: list[int], place: int) -> bool:
    return places[-1:] == [place] and places.count(place) == 1


def _is_in_step(step: Step, number: int, result: int) -> bool:
    recipe, graph = step.recipe, step.graph
    is_as_wide = graph.inputs[number].dtype.itemsize == graph.outputs[result].dtype.itemsize
    return is_as_wide and isinstance(recipe, Threaded) and recipe.reads_first(graph, number, result)
