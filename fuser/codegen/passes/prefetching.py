"""Filling the later stages of a buffer while an earlier one is read. With three stages:

for i:                  fill 0; fill 1
    fill i       ->     for i:
    use i                   landed i; fill i + 2; use i
"""

from __future__ import annotations

from dataclasses import replace

from fuser.codegen.kernel_ir import (
    COMMIT_CP_ASYNC,
    Body,
    Buffer,
    Declare,
    Fill,
    For,
    Landed,
    Queue,
    Statement,
    guard,
)
from fuser.codegen.names import Names
from fuser.codegen.passes.rings import is_late
from fuser.codegen.traversal import (
    declared,
    map_statements,
    queues,
    reads,
    repeat,
    substitute,
    variables,
    walk,
    writes,
)
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import MemoryType
from fuser.ir.index.conditions import TRUE, all_of
from fuser.ir.index.expr import ZERO, Expr, less


def prefetch(body: Body, names: Names) -> Body:
    """Fill each buffer of several stages as many iterations ahead as it has stages to spare."""
    body = map_statements(body, lambda s: _prefetch_in(s, names) if isinstance(s, For) else s)
    staged = [part.buffer for part in walk(body) if isinstance(part, Declare)]
    unused = {v: ZERO for b in staged for v in b.write_slot.variables | b.read_slot.variables}
    return substitute(body, unused) if unused else body


def _filling(loop: For, buffer: Buffer) -> list[Statement] | None:
    """The statements that make one stage, or None if they cannot leave their iteration."""
    declares = {s.buffer: s for s in loop.body if isinstance(s, Declare)}
    made, chosen = {buffer}, list[Statement]()
    for statement in reversed(loop.body):
        if made.intersection(writes(statement)):
            chosen.insert(0, statement)
            made |= {*writes(statement), *(b for b in reads(statement) if b in declares)}
    others = tuple(s for s in loop.body if not any(s is c for c in chosen))
    helpers = [] if buffer.is_ring else [b for b in declares if b in made and b is not buffer]
    scratch = {s.buffer for s in walk(tuple(chosen)) if isinstance(s, Declare)}
    if (
        any(b.memory is not MemoryType.Local or b.stages > 1 or b in reads(others) for b in helpers)
        or not (buffer.is_ring or made <= {buffer, *helpers, *scratch})
        or set(reads(tuple(chosen))) & {buffer, *writes(others)}
    ):
        return None
    return [*(declares[b] for b in helpers), *chosen]


def _prefetch_in(loop: For, names: Names) -> Body:
    fills: dict[Buffer, list[Statement]] = {}
    for buffer in [buffer for buffer in declared(loop.body) if buffer.stages > 1]:
        has_slots = buffer.is_ring or not buffer.write_slot.variables.isdisjoint(
            variables(loop.body)
        )
        if not has_slots or buffer not in writes(loop.body):
            continue
        found = _filling(loop, buffer)
        if found is None and buffer.memory is not MemoryType.Local:
            raise ScheduleError(
                f"{buffer.label} cannot be filled ahead of its loop: its source must be complete "
                "outside that loop, or be computed for it alone."
            )
        if found and not any(found[-1] is other[-1] for other in fills.values()):
            fills[buffer] = found
    if not fills:
        return (loop,)
    moved = [s for found in fills.values() for s in found]
    hoisted = tuple(s for s in loop.body if isinstance(s, Declare) and s.buffer in fills)
    rest = tuple(s for s in loop.body if not any(s is other for other in (*moved, *hoisted)))
    read_late = {b for s in rest if is_late(s) for b in reads(s)}
    ahead = {buffer: buffer.stages - 1 - (buffer in read_late) for buffer in fills}
    trip = (loop.variable.expr - loop.start) // loop.step

    def fill(buffer: Buffer, statements: list[Statement], number: Expr, is_first: bool) -> Body:
        value = (
            loop.start + number * loop.step
            if is_first
            else loop.variable.expr + ahead[buffer] * loop.step
        )
        slots = dict.fromkeys(buffer.write_slot.variables, number % buffer.stages)
        body = substitute(tuple(statements), {loop.variable: value} | slots)
        inside = all_of([less(-1, number) if is_first else TRUE, less(value, loop.stop)])
        return (Fill((buffer,), guard(inside, *body), is_first),)

    is_async = [b for b, found in fills.items() if Queue.CpAsync in queues(tuple(found))]
    commit = (COMMIT_CP_ASYNC,) if is_async else ()
    lead = max(ahead.values())
    early = names.loop(lead, "stage", loop.variable.depth)
    prologue = [
        statement
        for buffer, found in fills.items()
        for statement in fill(buffer, found, early.expr - lead + ahead[buffer], True)
    ]
    top: Body = ()
    bottom: Body = ()
    for buffer, found in fills.items():
        # Through registers, the loads go first and the stores last, to leave the loads time.
        waits = len(found) > 2 and buffer not in is_async and buffer.memory is MemoryType.Shared
        top += tuple(s for s in found if waits and isinstance(s, Declare))
        early_part = [s for s in found[:-1] if not isinstance(s, Declare)] if waits else found
        top += fill(buffer, early_part, trip + ahead[buffer], False)
        bottom += fill(buffer, found[-1:], trip + ahead[buffer], False) if waits else ()
    shared = tuple(b for b in fills if b.memory is MemoryType.Shared and not b.is_ring)
    pending = min((ahead[buffer] - 1 for buffer in is_async), default=None)
    landed = (Landed(shared, pending),) if shared else ()
    slots = {v: trip % b.stages for b in fills for v in b.read_slot.variables}
    body = (*landed, *top, *commit, *substitute(rest, slots), *bottom)
    return (
        *(s for s in hoisted if not s.buffer.is_ring),  # or the next loop out would fill it too
        *(repeat(early, *prologue, *commit, remark="Fill the first stages.") if lead else ()),
        replace(loop, body=body),
    )
