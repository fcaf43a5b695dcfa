"""How much memory a plan's temporaries take, and pointwise kernels that overwrite a dead one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.ir.graph.operations import Pointwise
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
    for place, step in enumerate(plan.steps):
        *inputs, output = step.arguments
        if output.buffer in plan.results or users[output.buffer][0] != place:
            continue
        size = plan.buffers[output.buffer - plan.inputs].bytes
        for number, source in enumerate(inputs):
            uses = users.get(source.buffer, [])
            is_last = uses[-1:] == [place] and uses.count(place) == 1
            is_dead = is_last and source.buffer not in plan.results
            fits = is_dead and plan.buffers[source.buffer - plan.inputs].bytes == size
            if fits and size >= _LEAST_BYTES and _is_in_step(step, number):
                homes[output.buffer] = homes.get(source.buffer, source.buffer)

    def moved(argument: Argument) -> Argument:
        return replace(argument, buffer=homes.get(argument.buffer, argument.buffer))

    steps = (replace(step, arguments=tuple(map(moved, step.arguments))) for step in plan.steps)
    buffers = enumerate(plan.buffers, plan.inputs)
    emptied = (replace(x, shape=(0,)) if number in homes else x for number, x in buffers)
    return replace(plan, buffers=tuple(emptied), steps=tuple(steps))


def _is_in_step(step: Step, number: int) -> bool:
    """Whether each element of the only output is made from the one whose place it would take."""
    graph, (*_, output) = step.graph, step.arguments
    if not isinstance(step.recipe, Threaded) or len(graph.outputs) > 1:
        return False
    tensor, source = graph.inputs[number], step.arguments[number]
    followers = graph.live.reached_from([tensor]) - {tensor}
    return (
        replace(source, buffer=output.buffer) == output
        and tensor.dtype.itemsize == graph.outputs[0].dtype.itemsize
        and all(isinstance(x.operation, Pointwise) for x in followers)
    )
