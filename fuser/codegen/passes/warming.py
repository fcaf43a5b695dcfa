"""A loader asks L2 early for the tiles that will follow a long loop through its stages.

All blocks reach their epilogues together, and would then wait for memory while it idles otherwise.

    for step: load operands        ->    for step: load operands; near the end, ask for one patch
    for patch: load its residual         for patch: load its residual
"""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from fuser.codegen.call_kinds import LoadBox
from fuser.codegen.instructions.tma import into_cache
from fuser.codegen.kernel_ir import ELECTED, Body, For, If, Statement, guard
from fuser.codegen.traversal import map_bodies, substitute, writes
from fuser.ir.index.conditions import all_of, equal
from fuser.ir.index.expr import ZERO, less, maximum

_STEPS_AHEAD = 24  # over which the requests are spread, so that the operands still get through
_MOST_PATCHES = 8


def warm_the_cache(loader: Body) -> Body:
    def in_body(body: Body) -> Body:
        return (*(_asking_ahead(*pair) for pair in pairwise(body)), *body[-1:])

    return map_bodies(loader, in_body)


def _asking_ahead(steps: Statement, patches: Statement) -> Statement:
    if not (isinstance(steps, For) and isinstance(patches, For) and patches.start == ZERO):
        return steps
    hosts, guests = (_pools_filled_by(loop) for loop in (steps, patches))
    count = patches.stop.value or 0
    if hosts.isdisjoint(guests) or not 0 < count <= _MOST_PATCHES:
        return steps
    gap = _STEPS_AHEAD // count
    passed = steps.variable.expr + gap * count - steps.stop
    place = maximum(passed, ZERO)
    requests = substitute(_requests(patches.body), {patches.variable: place // gap})
    is_due = all_of([less(-1, passed), equal(place % gap, ZERO)])
    return replace(steps, body=(*steps.body, *guard(is_due, If(ELECTED, requests))))


def _pools_filled_by(loop: For) -> set[str]:
    return {buffer.pool for buffer in writes(loop) if buffer.pool and buffer.arriving_bytes}


def _requests(body: Body) -> Body:
    """The loads in their loops, without the waits and guards around them."""
    found: Body = ()
    for statement in body:
        if isinstance(statement, LoadBox):
            found += (into_cache(statement),)
        elif inner := _requests(getattr(statement, "body", ())):
            found += (replace(statement, body=inner),) if isinstance(statement, For) else inner
    return found
