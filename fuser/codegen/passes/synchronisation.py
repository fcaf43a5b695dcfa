"""Every barrier, fence, commit and wait, derived from what statements read and write.

One forward analysis knows, at each point, which shared buffers were written or read since the last
barrier, and which buffers background instructions are still using, with how many groups were
committed since. A statement that conflicts gets the weakest wait or barrier that resolves it.
Loops are analysed to a fixed point.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fuser.codegen import call_kinds
from fuser.codegen.call_kinds import COMMIT_CP_ASYNC, WGMMA_FENCE, Pin
from fuser.codegen.kernel_ir import (
    Body,
    Buffer,
    Call,
    Declare,
    Fill,
    For,
    If,
    Landed,
    Queue,
    Registers,
    Release,
    Statement,
    Store,
    While,
)
from fuser.codegen.traversal import declared, reads, walk, writes
from fuser.ir.graph.enums import MemoryType


class InFlight(NamedTuple):
    """A buffer that background instructions are using."""

    queue: Queue
    buffer: Buffer
    is_writing: bool


@dataclass
class _State:
    written: frozenset[Buffer] = frozenset()
    read: frozenset[Buffer] = frozenset()
    ages: dict[InFlight, int] = field(default_factory=dict)  # groups committed after its last

    def copy(self) -> _State:
        return replace(self, ages=dict(self.ages))

    def merged(self, other: _State) -> _State:
        ages = other.ages | {
            key: min(age, other.ages.get(key, age)) for key, age in self.ages.items()
        }
        return _State(self.written | other.written, self.read | other.read, ages)


def _needs_barriers(buffers: list[Buffer] | tuple[Buffer, ...]) -> frozenset[Buffer]:
    common = MemoryType.Shared, MemoryType.Tensor
    return frozenset(b for b in buffers if b.memory in common and not b.is_ring)


def _pins(buffers: list[Buffer]) -> list[Statement]:
    return [Pin("pin", (Registers(b),)) for b in buffers if b.memory is MemoryType.Local]


def _queue_of(statement: Statement) -> Queue | None:
    """The queue, if the statement does nothing but issue instructions to it."""
    effects = [x for x in walk(statement) if isinstance(x, Call | Store | Landed | Fill)]
    queues = {x.queue if isinstance(x, Call) else None for x in effects}
    return queues.pop() if len(queues) == 1 else None


def _is_indivisible(statement: Statement) -> bool:
    """Whether no barrier or wait can be needed inside."""
    if isinstance(statement, If) and not statement.is_uniform:
        return True
    if _needs_barriers(reads(statement)) & _needs_barriers(writes(statement)):
        return not isinstance(statement, For | While | If)
    return not any(
        isinstance(part, Landed | Release | Fill)
        or (isinstance(part, Call) and (part.queue or part == COMMIT_CP_ASYNC))
        for part in walk(statement)
    )


def synchronise(body: Body, block_barrier: Call) -> Body:
    analysis = _Analysis(block_barrier)
    result = analysis.run(body)
    for queue in dict.fromkeys(use.queue for use in analysis.state.ages):
        result += tuple(analysis.wait(queue, 0))
    return result


class _Analysis:
    def __init__(self, block_barrier: Call) -> None:
        self.block_barrier = block_barrier
        self.state = _State()

    def run(self, body: Body) -> Body:
        result = [part for statement in body for part in self.visit(statement)]
        # Registers are free for other uses once their scope ends, so none may be in flight then.
        ending = [buffer for buffer in declared(body) if buffer.memory is MemoryType.Local]
        return (*result, *self.finish_using([], ending))

    def visit(self, statement: Statement) -> list[Statement]:
        match statement:
            case Landed(buffers, pending):
                before = self.finish_using([], list(buffers))
                before += self.wait(Queue.CpAsync, pending) if pending is not None else []
                self.state.written |= _needs_barriers(buffers)
                return before + self.barrier(whole_block=True)
            case Release(buffers, body, is_late):
                return [*self.finish_using([], list(buffers), spare=1 if is_late else 0), *body]
            case Fill(buffers, body, is_first):
                local = [b for b in writes(body) if b.memory is MemoryType.Local]
                before = self.prepare(reads(body), [*local, *buffers] if is_first else local)
                self.state.read |= _needs_barriers(reads(body))
                return [*before, *body]
            case Call() if statement == COMMIT_CP_ASYNC:
                return [self.commit(Queue.CpAsync)]
        if queue := _queue_of(statement):
            is_of_ring = queue is Queue.CpAsync and all(x.is_ring for x in writes(statement))
            return [statement] if is_of_ring else self.issue(statement, queue)  # its barrier tells
        read, written = reads(statement), writes(statement)
        if _is_indivisible(statement):
            before = self.prepare(read, written)
            self.state.read |= _needs_barriers(read)
            self.state.written |= _needs_barriers(written)
            return [*before, statement]
        assert isinstance(statement, For | While | If)
        busy = {use.buffer for use in self.state.ages}
        inner = {part.buffer for part in walk(statement) if isinstance(part, Declare)}
        before = self.prepare([b for b in read if b not in written], [])
        nested = self.visit_nested(statement)
        running = [x.buffer for x in self.state.ages if x.is_writing and x.buffer not in busy]
        return [*before, *_pins([b for b in running if b in written and b not in inner]), nested]

    def visit_nested(self, statement: For | While | If) -> Statement:
        entry = self.state.copy()
        if isinstance(statement, If):
            body, after = self.run(statement.body), self.state
            self.state = entry
            otherwise = self.run(statement.otherwise)
            self.state = self.state.merged(after)
            return replace(statement, body=body, otherwise=otherwise)
        while True:
            head = self.run(statement.head) if isinstance(statement, While) else ()
            leaving = self.state.copy()
            body = self.run(statement.body)
            self.state = entry.merged(self.state)
            if self.state == entry:
                break
            entry = self.state.copy()
        self.state = leaving
        if isinstance(statement, While):
            return replace(statement, head=head, body=body)
        return replace(statement, body=body)

    def issue(self, statement: Statement, queue: Queue) -> list[Statement]:
        read, written, ages = reads(statement), writes(statement), self.state.ages
        if queue is Queue.Tcgen05:  # it joins a sum in flight, but follows other warps' stores
            for buffer in written:
                ages.pop(InFlight(queue, buffer, is_writing=True), None)
            read = [*read, *(buffer for buffer in written if buffer in self.state.written)]
        if queue is Queue.Wgmma:  # it may join a sum that is still in flight
            result = self.prepare(read, [])
            summing = {use.buffer for use in ages if use.queue is queue and use.is_writing}
            result += [*_pins([b for b in (*read, *written) if b not in summing]), WGMMA_FENCE]
        else:
            result = self.prepare(read, written)
        result += [statement, self.commit(queue)]
        on_chip = [buffer for buffer in read if buffer.memory is not MemoryType.Global]
        ages |= {InFlight(queue, buffer, is_writing=False): 0 for buffer in on_chip}
        ages |= {InFlight(queue, buffer, is_writing=True): 0 for buffer in written}
        return result

    def commit(self, queue: Queue) -> Statement:
        for use in self.state.ages:
            if use.queue is queue:
                self.state.ages[use] += 1
        return call_kinds.commit(queue)

    def prepare(self, read: list[Buffer], written: list[Buffer]) -> list[Statement]:
        """The waits and the barrier after which these buffers may be read and written."""
        written = [buffer for buffer in written if not buffer.is_ring]
        result = self.finish_using(read, written)
        hazards = self.state.written.intersection(read) | self.state.read.intersection(written)
        if hazards:
            result += self.barrier(whole_block=not all(buffer.stays_in_warp for buffer in hazards))
        return result

    def finish_using(
        self, read: list[Buffer], written: list[Buffer], spare: int = 0
    ) -> list[Statement]:
        """The waits after which no background instruction conflicts, but for `spare` groups."""
        allowed: dict[Queue, int] = {}
        for (queue, buffer, is_writing), age in self.state.ages.items():
            if buffer in written or (is_writing and buffer in read):
                if queue is Queue.TmaStore and not buffer.is_ring:
                    age += buffer.stages - 1  # the stage about to be written was stored laps ago
                    self.state.read |= {buffer}
                allowed[queue] = min(age + spare, allowed.get(queue, age + spare))
        return [part for queue, pending in allowed.items() for part in self.wait(queue, pending)]

    def wait(self, queue: Queue, pending: int) -> list[Statement]:
        done = [
            use for use, age in self.state.ages.items() if use.queue is queue and age >= pending
        ]
        for use in done:
            del self.state.ages[use]
        self.state.written |= _needs_barriers([use.buffer for use in done if use.is_writing])
        self.state.read |= _needs_barriers([use.buffer for use in done if not use.is_writing])
        return [call_kinds.wait(queue, pending), *_pins([use.buffer for use in done])]

    def barrier(self, whole_block: bool) -> list[Statement]:
        state = self.state
        touched = state.written | state.read
        cleared = frozenset(buffer for buffer in touched if whole_block or buffer.stays_in_warp)
        fence = any(buffer.is_read_asynchronously for buffer in state.written & cleared)
        state.written, state.read = state.written - cleared, state.read - cleared
        barrier = self.block_barrier if whole_block else Call("__syncwarp")
        return [Call("fence_async_proxy"), barrier] if fence else [barrier]
