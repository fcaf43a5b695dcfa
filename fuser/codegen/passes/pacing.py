"""Loaders that keep pace with each other, so that blocks find their common tiles in the L2 cache.

Persistent blocks drift apart by about a percent. After some thousand steps, what the first has
loaded has left the cache before the last asks for it. Memory could deliver it again in time, but
that takes power, and the GPU then lowers its clock.

So many stages make a lap, and no loader begins one before all have begun the lap before. That is
only a hint: the first to finish, or to wait in vain, ends it for all.
"""

from __future__ import annotations

import torch

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.kernel_ir import BLOCKS, Address, Advance, Body, Call, Index, Statement, guard
from fuser.codegen.passes.rings import Rings, in_first_warp
from fuser.codegen.traversal import map_statements
from fuser.errors import ScheduleError
from fuser.ir.index.expr import ZERO, expr


def keep_pace(bodies: dict[str, Body], elements: Elements, rings: Rings) -> dict[str, Body]:
    nests = elements.nests
    paced = [tensor for tensor in nests.tensors if tensor.pace]
    if not paced:
        return bodies
    tensor, *others = paced
    if others or not (tensor.role and nests.persistent):
        raise ScheduleError(
            f"keep_pace is for one load of a persistent kernel, which has a role. Call it once, "
            f"specialize {tensor.name}, and use ParallelType.Persistent."
        )
    if tensor.role not in bodies:  # an empty product loads nothing
        return bodies
    buffer, is_leader = elements.homes[tensor].buffer, in_first_warp(tensor.role, nests)
    counts = nests.arguments.workspace(
        "laps", torch.int32, expr(2), zeroed=True, is_left_zeroed=True
    )
    laps, blocks = Address(counts, ZERO), Index(BLOCKS * nests.cluster)
    seen = Index(rings.counter("laps_seen").expr)

    def in_step(statement: Statement) -> Body | Statement:
        if not (isinstance(statement, Advance) and buffer in statement.writes):
            return statement
        arguments = laps, seen, Index(statement.counter.expr), blocks
        return (*guard(is_leader, Call(f"keep_pace<{tensor.pace}>", arguments)), statement)

    leaving = guard(is_leader, Call("end_pace", (laps, blocks)))
    return bodies | {tensor.role: (*map_statements(bodies[tensor.role], in_step), *leaving)}
