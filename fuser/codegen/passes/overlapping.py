"""Issuing an MMA one iteration late, so that it runs under the next one's other work.

for i:                  first(0); rest(0)
    first(i)            for i from 1:
    rest(i)      ->         first(i); late(i - 1); rest(i)
    late(i)             late(n - 1)
"""

from __future__ import annotations

from dataclasses import replace

from fuser.codegen.kernel_ir import (
    Advance,
    Body,
    Buffer,
    Call,
    Declare,
    For,
    Queue,
    Release,
    Statement,
    Work,
    guard,
)
from fuser.codegen.passes.rings import is_late, unlabelled
from fuser.codegen.traversal import map_statements, queues, reads, substitute, walk, writes
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import MemoryType
from fuser.ir.index.expr import less

_LARGE = 64  # elements of a thread


def overlap(body: Body) -> Body:
    return unlabelled(map_statements(body, lambda s: _overlap_in(s) if isinstance(s, For) else s))


def _is_release(statement: Statement) -> bool:
    return isinstance(statement, Work) and isinstance(statement.body[0], Release)


def _release_late(loop: For) -> Body:
    """With nothing else in the loop, an MMA stays in flight while the next stage is awaited."""
    body: list[Statement] = []
    last: list[Statement] = []
    loads_itself = any(isinstance(s, Advance) and s.writes for s in walk(loop.body))
    for statement in unlabelled(loop.body):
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


def _free_and_held(
    work: list[Statement], needed: set[Buffer], made: set[Buffer]
) -> tuple[Body, Body]:
    """What may run under the late MMA, which reads `needed` and writes `made`, and what must wait
    because it would disturb that MMA or follows a statement that would."""
    free: Body = ()
    held: Body = ()
    for statement in work:
        read, written = set(reads(statement)), set(writes(statement))
        overwrites = not written.isdisjoint([*needed, *made, *reads(held), *writes(held)])
        reads_too_early = not read.isdisjoint([*made, *writes(held)])
        only_orders = not read and not written  # as a barrier does, which keeps its place
        if overwrites or reads_too_early or (held and only_orders):
            held += (statement,)
        else:
            free += (statement,)
    return free, held


def _overlap_in(loop: For) -> Body:
    late = tuple(s for s in loop.body if is_late(s))
    if not late or len(late) == len(loop.body):
        return (loop,)
    declares = [s for s in loop.body if isinstance(s, Declare)]
    work = [s for s in loop.body if not is_late(s) and not isinstance(s, Declare)]
    needed, made = set(reads(late)), set(writes(late))
    if any(buffer.is_handed_over for buffer in needed):
        return _peeled(loop, (), (*declares, *work), _in_place(loop), late)
    if any(s.buffer in made for s in declares):  # the sum has one step: nothing to overlap with
        return (replace(loop, body=unlabelled(loop.body)),)
    only_loads = all(buffer in needed and buffer.is_ring for buffer in writes(tuple(work)))
    if only_loads:
        return _release_late(loop)
    for buffer in needed:
        is_reloaded = buffer.memory is MemoryType.Shared and buffer in writes(tuple(work))
        if is_reloaded and not (buffer.is_ring and buffer.stages > 1):
            raise ScheduleError(
                f"An overlapped MMA reads {buffer.label} one step late, so that must arrive by "
                "TMA, and have a role of its own or two stages."
            )
    needed = {buffer for buffer in needed if not buffer.is_ring}

    free, held = _free_and_held(work, needed, made)
    mmas = {Queue.Wgmma, Queue.Tcgen05}
    behind_mmas = max((n + 1 for n, s in enumerate(free) if mmas & queues(s)), default=0)
    variable = loop.variable
    behind = substitute(late, {variable: variable.expr - loop.step})
    issued = max((n + 1 for n, s in enumerate(behind) if mmas & queues(s)), default=len(behind))
    issue = [s for s in behind[:issued] if not _is_release(s)]
    awaiting = (*filter(_is_release, behind[:issued]), *behind[issued:])

    local = [s for s in declares if s.buffer not in needed]
    steady = (*local, *free[:behind_mmas], *issue, *free[behind_mmas:], *awaiting, *held)
    kept = tuple(s for s in declares if s.buffer in needed)
    return _peeled(loop, kept, (*local, *work), steady, late)


def _in_place(loop: For) -> Body:
    """An MMA that takes its operand from a ring runs just before the next stage is written."""
    earlier = {loop.variable: loop.variable.expr - loop.step}
    body = [substitute(s, earlier) if is_late(s) else s for s in loop.body]
    late = [s for s in body if is_late(s)]
    issue = [s for s in late if not _is_release(s) and not any(b.is_ring for b in writes(s))]
    releases = list(filter(_is_release, late))
    taken = {buffer for buffer in reads(tuple(issue)) if buffer.is_handed_over}
    rest = [s for s in body if not any(s is moved for moved in (*issue, *releases))]
    first = next(n for n, s in enumerate(rest) if not taken.isdisjoint(writes(s)))
    end = max((n + 1 for n, s in enumerate(rest) if is_late(s)), default=len(rest))
    # ptxas would round the next operand behind the MMA, whose sums need the registers.
    is_large = any(x.memory is MemoryType.Local and x.size >= _LARGE for x in reads(rest[first]))
    apart = (Call("keep_apart"),) if is_large else ()
    steady = (*rest[:first], *apart, *issue, *rest[first:end], *releases, *rest[end:])
    return tuple(sorted(steady, key=lambda s: not isinstance(s, Declare)))


def _peeled(loop: For, kept: Body, first: Body, steady: Body, late: Body) -> Body:
    variable = loop.variable
    remark = "The first step is done. Each further one overlaps with the MMA of the one before."
    last = loop.start + (loop.stop - 1 - loop.start) // loop.step * loop.step
    body = (
        *kept,
        *substitute(first, {variable: loop.start}),
        replace(loop, start=loop.start + loop.step, body=unlabelled(steady), remark=remark),
        *unlabelled(substitute(late, {variable: last})),
    )
    return guard(less(loop.start, loop.stop), *body, is_uniform=True)
