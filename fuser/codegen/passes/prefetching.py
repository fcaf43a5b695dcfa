"""Filling the later stages of a buffer while an earlier one is read. With three stages:

for i:                  fill 0; fill 1
    fill i       ->     for i:
    use i                   landed i; fill i + 2; use i

If `use` is a loop with two stages of registers, its last trip moves behind the next barrier, where
it runs while the next step's first registers are loaded.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import chain

from fuser.codegen.call_kinds import COMMIT_CP_ASYNC, Multiply
from fuser.codegen.kernel_ir import (
    Body,
    Buffer,
    Declare,
    Fill,
    For,
    Landed,
    Queue,
    Statement,
    Store,
    guard,
)
from fuser.codegen.names import Names
from fuser.codegen.passes.rings import is_late
from fuser.codegen.traversal import (
    calls,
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
from fuser.ir.index.expr import ZERO, Expr, less, maximum


def prefetch(body: Body, names: Names) -> Body:
    """Fill each buffer of several stages as many iterations ahead as it has stages to spare."""
    body = map_statements(body, lambda s: _prefetch_in(s, names) if isinstance(s, For) else s)
    body = map_statements(body, lambda s: _load_early(s) if isinstance(s, For) else s)
    staged = [part.buffer for part in walk(body) if isinstance(part, Declare)]
    unused = {v: ZERO for b in staged for v in b.write_slot.variables | b.read_slot.variables}
    return substitute(body, unused) if unused else body


def _load_early(loop: For) -> Body:
    """Registers cannot take turns as stages do. They are loaded anew under the next MMA."""
    early = {buffer for buffer in declared(loop.body) if buffer.is_loaded_early}
    if not early:
        return (loop,)
    declares = tuple(s for s in loop.body if isinstance(s, Declare) and s.buffer in early)
    loads = tuple(s for s in loop.body if early.intersection(writes(s)))
    rest = tuple(s for s in loop.body if not any(s is moved for moved in (*declares, *loads)))
    taken = max(place for place, s in enumerate(rest) if early.intersection(reads(s)))
    first, following = (
        guard(less(value, loop.stop), *substitute(loads, {loop.variable: value}))
        for value in (loop.start, loop.variable.expr + loop.step)
    )
    for buffer in early:
        buffer.is_loaded_early = False  # or the next loop out would take it too
    body = (*rest[:taken], *_behind_first_mma(rest[taken:], following))
    return (*declares, *first, replace(loop, body=body))


def _behind_first_mma(body: Body, added: Body) -> Body:
    place = next(n for n, s in enumerate(body) if any(isinstance(x, Multiply) for x in calls(s)))
    found = body[place]
    if isinstance(found, For) and declared(found.body):  # it holds whole runs
        inner = _behind_first_mma(found.body, guard(less(found.variable.expr, 1), *added))
        return (*body[:place], replace(found, body=inner), *body[place + 1 :])
    return (*body[: place + 1], *added, *body[place + 1 :])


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
    updates = tuple(s for s in walk(tuple(chosen)) if isinstance(s, Store | Multiply))
    scratch = {s.buffer for s in walk(tuple(chosen)) if isinstance(s, Declare)}
    if (
        any(b.memory is not MemoryType.Local or b.stages > 1 or b in reads(others) for b in helpers)
        or not (buffer.is_ring or made <= {buffer, *helpers, *scratch})
        or set(reads(tuple(chosen))) & set(writes(others))
        or buffer in reads(updates)
    ):
        return None
    return [*(declares[b] for b in helpers), *chosen]


def _fills_of(loop: For) -> dict[Buffer, list[Statement]]:
    """The buffers that can be filled ahead, each with the statements that do it."""
    fills: dict[Buffer, list[Statement]] = {}
    for buffer in [buffer for buffer in declared(loop.body) if buffer.stages > 1]:
        has_slots = buffer.is_ring or not buffer.write_slot.variables.isdisjoint(
            variables(loop.body)
        )
        if not has_slots or buffer.is_handed_over or buffer not in writes(loop.body):
            continue
        found = _filling(loop, buffer)
        if found is None and buffer.memory is not MemoryType.Local:
            raise ScheduleError(
                f"{buffer.label} cannot be filled ahead of its loop: its source must be complete "
                "outside that loop, or be computed for it alone."
            )
        if found and not any(found[-1] is other[-1] for other in fills.values()):
            fills[buffer] = found
    return fills


@dataclass(frozen=True)
class _Stream:
    """A buffer that a loop fills some trips before it reads it."""

    loop: For
    buffer: Buffer
    statements: list[Statement]
    ahead: int

    @property
    def is_async(self) -> bool:
        return Queue.CpAsync in queues(tuple(self.statements))

    def before_the_loop(self, trip: Expr) -> Body:
        """`trip` is negative while only the streams that are further ahead have begun."""
        value = self.loop.start + maximum(trip, ZERO) * self.loop.step
        return self._fill(self.statements, trip, value, less(-1, trip), is_first=True)

    def in_the_loop(self) -> tuple[Body, Body]:
        """What goes before the loop's own work, and what after it."""
        trip = _trip(self.loop) + self.ahead
        value = self.loop.variable.expr + self.ahead * self.loop.step

        def fill(statements: list[Statement]) -> Body:
            return self._fill(statements, trip, value, TRUE, is_first=False)

        *loads, store = self.statements
        if self.is_async or len(loads) < 2 or self.buffer.memory is not MemoryType.Shared:
            return fill(self.statements), ()
        # Through registers, the loads go first and the store last, to leave the loads time.
        declares = [statement for statement in loads if isinstance(statement, Declare)]
        loads = [statement for statement in loads if not isinstance(statement, Declare)]
        return (*declares, *fill(loads)), fill([store])

    def _fill(
        self, statements: list[Statement], trip: Expr, value: Expr, begun: Expr, is_first: bool
    ) -> Body:
        slots = dict.fromkeys(self.buffer.write_slot.variables, trip % self.buffer.stages)
        body = substitute(tuple(statements), {self.loop.variable: value} | slots)
        inside = all_of([begun, less(value, self.loop.stop)])
        return (Fill((self.buffer,), guard(inside, *body), is_first),)


def _trip(loop: For) -> Expr:
    return (loop.variable.expr - loop.start) // loop.step


def _prefetch_in(loop: For, names: Names) -> Body:
    if not (fills := _fills_of(loop)):
        return (loop,)
    moved = [s for found in fills.values() for s in found]
    hoisted = tuple(s for s in loop.body if isinstance(s, Declare) and s.buffer in fills)
    rest = tuple(s for s in loop.body if not any(s is other for other in (*moved, *hoisted)))
    read_late = {b for s in rest if is_late(s) for b in reads(s)}
    streams = []
    for buffer, statements in fills.items():
        being_read = 2 if buffer in read_late else 1
        streams.append(_Stream(loop, buffer, statements, ahead=buffer.stages - being_read))

    pending = min((stream.ahead - 1 for stream in streams if stream.is_async), default=None)
    commit = () if pending is None else (COMMIT_CP_ASYNC,)
    lead = max(stream.ahead for stream in streams)
    early = names.loop(lead, "stage", loop.variable.depth)
    prologue = [s for x in streams for s in x.before_the_loop(early.expr - lead + x.ahead)]
    tops, bottoms = zip(*(stream.in_the_loop() for stream in streams), strict=True)
    shared = tuple(b for b in fills if b.memory is MemoryType.Shared and not b.is_ring)
    landed = (Landed(shared, pending),) if shared else ()
    slots = {v: _trip(loop) % b.stages for b in fills for v in b.read_slot.variables}
    kept, opening, rest, last = _across_barrier(loop, rest) if landed else ((), (), rest, ())
    opening, rest = substitute(opening, slots), substitute(rest, slots)
    body = (*landed, *opening, *chain(*tops), *commit, *rest, *chain(*bottoms))
    return (
        *(s for s in hoisted if not s.buffer.is_ring),  # or the next loop out would fill it too
        *(repeat(early, *prologue, *commit, remark="Fill the first stages.") if lead else ()),
        *kept,
        replace(loop, body=body),
        *last,
    )


def _across_barrier(loop: For, work: Body) -> tuple[Body, Body, Body, Body]:
    """What goes before the loop, just behind its barrier, in the rest of it, and after it."""
    declares = tuple(s for s in work if isinstance(s, Declare))
    buffers, as_it_is = set(declared(work)), ((), (), work, ())
    *fills, inner = [s for s in work if not isinstance(s, Declare)] or [loop]
    is_staged = all(b.memory is MemoryType.Local and b.stages == 2 for b in buffers)
    if not (is_staged and fills and all(isinstance(s, Fill) for s in fills)):
        return as_it_is
    if not (isinstance(inner, For) and inner.unroll and inner.stop.is_multiple_of(2)):
        return as_it_is
    used = tuple(s for s in inner.body if not isinstance(s, Fill))
    last = substitute(used, {inner.variable: inner.stop - 1})
    if loop.variable in variables(last) or not set(reads(last)) <= {*buffers, *writes(last)}:
        return as_it_is
    late = guard(less(loop.start, loop.variable.expr), *last, is_uniform=True)
    fewer = replace(inner.variable, limit=inner.stop - 1)
    others = repeat(fewer, *substitute(inner.body, {inner.variable: fewer.expr}))
    return declares, (*fills, *late), others, guard(less(loop.start, loop.stop), *last)
