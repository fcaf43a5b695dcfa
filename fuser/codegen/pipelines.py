"""Software pipelines: running some statements of a loop ahead of the rest, or behind.

prefetch (3 stages)                     overlap
    fill 0; fill 1                          first(0); rest(0)
    for i:                                  for i from 1:
        landed i                                first(i); late(i - 1); rest(i)
        fill i + 2                          late(n - 1)
        use i
"""

from __future__ import annotations

from dataclasses import replace

from fuser.codegen.arguments import Names
from fuser.codegen.kernel_ir import (
    Advance,
    Body,
    Buffer,
    Call,
    Declare,
    Fill,
    For,
    Landed,
    Queue,
    Release,
    Statement,
    Work,
    guard,
    map_bodies,
    reads,
    repeat,
    substitute,
    variables,
    walk,
    writes,
)
from fuser.codegen.rings import is_late
from fuser.errors import ScheduleError
from fuser.ir.enums import MemoryType
from fuser.ir.expr import ZERO, Expr, all_of, less

COMMIT_CP_ASYNC = Call("cp_async_commit")


def _queues(node: object) -> set[Queue]:
    return {part.queue for part in walk(node) if isinstance(part, Call) and part.queue}


def prefetch(body: Body, names: Names) -> Body:
    """Fill each buffer of several stages as many iterations ahead as it has stages to spare."""

    def in_body(statements: Body) -> Body:
        return tuple(
            part
            for statement in statements
            for part in (
                _prefetch_in(statement, names) if isinstance(statement, For) else (statement,)
            )
        )

    body = map_bodies(body, in_body)
    staged = [part.buffer for part in walk(body) if isinstance(part, Declare)]
    unused = {v: ZERO for b in staged for v in b.write_slot.variables | b.read_slot.variables}
    return substitute(body, unused) if unused else body


def _filling(loop: For, buffer: Buffer) -> list[Statement] | None:
    """The statements that make one stage, or None if they cannot leave their iteration."""
    declared = {s.buffer: s for s in loop.body if isinstance(s, Declare)}
    made, chosen = {buffer}, list[Statement]()
    for statement in reversed(loop.body):
        if made.intersection(writes(statement)):
            chosen.insert(0, statement)
            made |= {*writes(statement), *(b for b in reads(statement) if b in declared)}
    others = tuple(s for s in loop.body if not any(s is c for c in chosen))
    helpers = [] if buffer.is_ring else [b for b in declared if b in made and b is not buffer]
    scratch = {s.buffer for s in walk(tuple(chosen)) if isinstance(s, Declare)}
    if (
        any(b.memory is not MemoryType.Local or b.stages > 1 or b in reads(others) for b in helpers)
        or not (buffer.is_ring or made <= {buffer, *helpers, *scratch})
        or set(reads(tuple(chosen))) & {buffer, *writes(others)}
    ):
        return None
    return [*(declared[b] for b in helpers), *chosen]


def _prefetch_in(loop: For, names: Names) -> Body:
    fills: dict[Buffer, list[Statement]] = {}
    for buffer in [s.buffer for s in loop.body if isinstance(s, Declare) and s.buffer.stages > 1]:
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
        inside = all_of([less(-1, number) if is_first else less(0, 1), less(value, loop.stop)])
        return (Fill((buffer,), guard(inside, *body), is_first),)

    is_async = [b for b, found in fills.items() if Queue.CpAsync in _queues(tuple(found))]
    commit = (COMMIT_CP_ASYNC,) if is_async else ()
    lead = max(ahead.values())
    early = names.variable(f"{loop.variable.name}_early", lead, loop.variable.depth)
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
        *(repeat(early, *prologue, *commit) if lead else ()),
        replace(loop, body=body),
    )


def overlap(body: Body) -> Body:
    """Run each lagging MMA during the next iteration of its loop."""

    def in_body(statements: Body) -> Body:
        return tuple(
            part
            for statement in statements
            for part in (_overlap_in(statement) if isinstance(statement, For) else (statement,))
        )

    return map_bodies(map_bodies(body, in_body), _without_labels)


def _without_labels(body: Body) -> Body:
    return tuple(s for part in body for s in (part.body if isinstance(part, Work) else (part,)))


def _is_release(statement: Statement) -> bool:
    return isinstance(statement, Work) and isinstance(statement.body[0], Release)


def _release_late(loop: For) -> Body:
    """With nothing else in the loop, an MMA stays in flight while the next stage is awaited."""
    body: list[Statement] = []
    last: list[Statement] = []
    loads_itself = any(isinstance(s, Advance) and s.writes for s in walk(loop.body))
    for statement in map_bodies(loop.body, _without_labels):
        if not isinstance(statement, Release) or statement.buffers[0].stages < 2 or loads_itself:
            body.append(statement)
            continue
        *arrive, advance = statement.body
        assert isinstance(advance, Advance)
        earlier = advance.counter.expr + statement.buffers[0].stages - 1
        previous = substitute(tuple(arrive), {advance.counter: earlier})
        started = less(loop.start, loop.variable.expr)
        body += [Release(statement.buffers, guard(started, *previous), is_late=True), advance]
        last.append(Release(statement.buffers, guard(less(loop.start, loop.stop), *previous)))
    return (replace(loop, body=tuple(body)), *last)


def _overlap_in(loop: For) -> Body:
    late = tuple(s for s in loop.body if is_late(s))
    if not late or len(late) == len(loop.body):
        return (loop,)
    declares = [s for s in loop.body if isinstance(s, Declare)]
    work = [s for s in loop.body if not is_late(s) and not isinstance(s, Declare)]
    needed, made = set(reads(late)), set(writes(late))
    if any(s.buffer in made for s in declares):  # the sum has one step: nothing to overlap with
        return (replace(loop, body=map_bodies(loop.body, _without_labels)),)
    if not set(writes(tuple(work))) - {buffer for buffer in needed if buffer.is_ring}:
        return _release_late(loop)
    for buffer in needed:
        is_reloaded = buffer.memory is MemoryType.Shared and buffer in writes(tuple(work))
        if is_reloaded and not (buffer.is_ring and buffer.stages > 1):
            raise ScheduleError(
                f"An overlapped MMA reads {buffer.label} one step late, so that must arrive by "
                "TMA, and have a role of its own or two stages."
            )
    needed = {buffer for buffer in needed if not buffer.is_ring}

    # What disturbs the late MMA, or follows from that, waits until the rest is done.
    free: list[Statement] = []
    held: list[Statement] = []
    for statement in work:
        read, written = set(reads(statement)), set(writes(statement))
        touched = needed | made | {*reads(tuple(held)), *writes(tuple(held))}
        disturbs = written & touched or read & (made | {*writes(tuple(held))})
        (held if disturbs or (held and not read | written) else free).append(statement)
    mmas = {Queue.Wgmma, Queue.Tcgen05}
    split = max((n + 1 for n, s in enumerate(free) if mmas & _queues(s)), default=0)
    issue = tuple(s for s in late if not _is_release(s))
    releases = tuple(s for s in late if _is_release(s))

    variable = loop.variable
    local = [s for s in declares if s.buffer not in needed]
    behind = substitute(issue, {variable: variable.expr - loop.step})
    steady = (*local, *free[:split], *behind, *free[split:], *releases, *held)
    last = loop.start + (loop.stop - 1 - loop.start) // loop.step * loop.step
    body = (
        *(s for s in declares if s.buffer in needed),
        *substitute((*local, *work), {variable: loop.start}),
        replace(loop, start=loop.start + loop.step, body=map_bodies(steady, _without_labels)),
        *map_bodies(substitute(late, {variable: last}), _without_labels),
    )
    return guard(less(loop.start, loop.stop), *body, is_uniform=True)
