"""The plan of a kernel that stores pieces of its reductions, and of those that merge them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from fuser.ir.algebra.partials import Partials
from fuser.ir.graph.records import Graph
from fuser.scheduler.call import Call
from fuser.scheduler.plan import Argument, Buffer, Plan

_REASON = "each tile reduces its own part, so that nothing is computed or read twice"


def with_merge(
    first: Plan, partials: Partials, call: Call, plan_of: Callable[[Graph, Call], Plan]
) -> Plan:
    """`first` is the one launch of `partials.first`."""
    count, stored = first.inputs, partials.is_merged.count(False)
    pieces = zip(first.buffers[stored:], partials.merging.inputs[count:], strict=True)
    lists = [_as_list(buffer, tensor.ndim, tensor.name) for buffer, tensor in pieces]
    buffers = [*first.buffers[:stored], *lists]

    def allocate(buffer: Buffer) -> int:
        buffers.append(buffer)
        return count + len(buffers) - 1

    arguments = [Argument(number, layout) for number, layout in enumerate(call.inputs)]
    arguments += [Argument(n, x.layout) for n, x in enumerate(lists, count + stored)]
    second = plan_of(partials.merging, replace(call, inputs=tuple(x.layout for x in arguments)))
    results = [second.buffers[number - second.inputs] for number in second.results]
    merged = [Argument(allocate(buffer), buffer.layout) for buffer in results]
    steps = second.steps_on([*arguments, *merged], allocate)
    early, late = iter(first.results), (argument.buffer for argument in merged)
    numbers = tuple(next(late if is_merged else early) for is_merged in partials.is_merged)
    (launch,), most = first.steps, max(buffer.shape[0] for buffer in lists)
    launch = replace(launch, config=replace(launch.config, split=max(most, 1)))
    return Plan(count, tuple(buffers), (launch, *steps), numbers)


def _as_list(pieces: Buffer, rank: int, name: str) -> Buffer:
    """With one dimension that counts the pieces."""
    apart = len(pieces.shape) - rank + 1
    shape = math.prod(pieces.shape[:apart]), *pieces.shape[apart:]
    return Buffer(shape, pieces.dtype, name, _REASON)
