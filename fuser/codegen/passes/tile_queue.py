"""Persistent blocks that take their next tile from an atomic counter, for tiles of uneven length.

The first helper role draws the numbers and passes them to the other roles through a ring. A block
starts with its own number, and a number past the end tells every role to stop. Where tiles wait for
earlier ones, even the first is drawn: a block that has not started then holds none. Where tiles
lie in segments, only the drawer looks those up, and passes on all that follows from them.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from fuser.codegen.kernel_ir import (
    BLOCK,
    BLOCKS,
    ELECTED,
    MAIN,
    THREAD,
    Address,
    Advance,
    Apply,
    Body,
    Buffer,
    Call,
    For,
    If,
    Index,
    Let,
    Load,
    Statement,
    Store,
    While,
    guard,
)
from fuser.codegen.passes.rings import Handover, Ring, Rings, warps_of
from fuser.codegen.passes.segments import Segments, renamed
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import MemoryType, ParallelType
from fuser.ir.graph.operations import Accumulated
from fuser.ir.index.data import chosen
from fuser.ir.index.expr import ONE, ZERO, less


def draw_tiles(bodies: dict[str, Body], rings: Rings, segments: Segments) -> dict[str, Body]:
    """Without a helper role to draw them, a Queue's tiles go by stride, unless they wait."""
    loop, helpers = rings.nests.persistent, [role for role in bodies if role != MAIN]
    operations = (tensor.operation for tensor in rings.nests.tensors)
    waits = any(isinstance(x, Accumulated) and x.is_ordered for x in operations)
    if not ((helpers or waits) and loop and loop.kind is ParallelType.Queue):
        return bodies
    queue = _Queue(rings, helpers, waits, segments, tuple(s for x in bodies.values() for s in x))
    return {role: queue.apply(body, role) for role, body in bodies.items()}


class _Queue:
    def __init__(
        self, rings: Rings, roles: list[str], waits: bool, segments: Segments, body: Body
    ) -> None:
        nests = rings.nests
        if nests.cluster > 1 or nests.teams > 1:
            raise ScheduleError(
                "A Queue serves single blocks. With clusters or teams, use Persistent."
            )
        assert nests.persistent
        self.tile, self.waits, names = nests.persistent.variable, waits, rings.names
        self.turned = nests.persistent.turned
        self.drawer = roles[0] if roles else MAIN
        self.segments, self.passed = segments, segments.worth_passing(body) if roles else {}
        size = 1 + len(self.passed)
        self.numbers = Buffer(names.fresh("tile_numbers"), torch.int32, MemoryType.Shared, size, 2)
        if roles:
            # Else its first warp tells all, itself too.
            self.draws_alone = warps_of(self.drawer, nests) == 1 and not self.passed
            readers = sum(warps_of(role, nests) for role in roles[1 if self.draws_alone else 0 :])
            handover = Handover(2, self.drawer, MAIN, other_readers=readers)
            self.ring = Ring(rings, handover, (self.numbers,))
        self.counter = nests.arguments.workspace("tiles_drawn", torch.int32, ONE, zeroed=True)
        self.drawn = names.variable("drawn", 2**31, 99)

    def apply(self, body: Body, role: str) -> Body:
        return tuple(
            self._loop(s, role) if isinstance(s, For) and s.variable == self.tile else s
            for s in body
        )

    def _loop(self, loop: For, role: str) -> Statement:
        head = self._by_one_thread() if self.drawer == MAIN else self._through_the_ring(role, loop)
        drawn = self.drawn.expr
        tile = chosen(less(drawn, self.turned), self.turned - 1 - drawn, drawn)
        body = (Let(loop.variable, Index(tile)), *renamed(loop.body, self.passed))
        return While(head, less(self.drawn.expr, loop.stop), body, loop.stop)

    def _by_one_thread(self) -> Body:
        store = Store(self.numbers, ZERO, Apply("atomicAdd({}, 1)", (Address(self.counter, ZERO),)))
        return (*guard(less(THREAD, 1), store), Let(self.drawn, Load(self.numbers, ZERO)))

    def _through_the_ring(self, role: str, loop: For) -> Body:
        ring, drawn, size = self.ring, self.drawn, self.numbers.size
        head: Body = ()
        if role == self.drawer:
            count = ring.filled
            start = (ONE, ZERO, ZERO) if self.waits else (count.expr, BLOCK, BLOCKS)
            arguments = Address(self.counter, ZERO), *map(Index, start)
            number = drawn if self.draws_alone else loop.variable
            values = enumerate((number.expr, *(atom.expr for atom in self.passed)))
            stores: Body = tuple(
                Store(self.numbers, count.expr % 2 * size + n, Index(x)) for n, x in values
            )
            arrive = Call("barrier_arrive", (ring.full(count),))
            tell: Body = (If(ELECTED, (*stores, arrive)),)
            if self.passed:
                none = Store(self.numbers, count.expr % 2 * size, Index(loop.stop))
                found = self.segments.for_one_tile((If(ELECTED, stores),))
                tell = (If(ELECTED, (none,)), *found, If(ELECTED, (arrive,)))
            head = guard(
                ring.is_leader,
                Let(number, Apply("draw_tile({}, {}, {}, {})", arguments)),
                ring.wait_empty(),
                *tell,
                Advance(count),
            )
        if role != self.drawer or not self.draws_alone:
            reads = (
                Let(x, Apply("uniform({})", (Load(self.numbers, ring.taken.expr % 2 * size + n),)))
                for n, x in enumerate((drawn, *self.passed.values()))
            )
            head += (*ring.wait_full(), *reads, replace(ring.release(), buffers=()))
        return head
