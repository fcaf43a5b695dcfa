"""Persistent blocks that take their next tile from an atomic counter, for tiles of uneven length.

The first helper role draws the numbers and passes them to the other roles through a ring. A block
starts with its own number, and a number past the end tells every role to stop.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from fuser.codegen.kernel_ir import (
    BLOCK,
    BLOCKS,
    ELECTED,
    MAIN,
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
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import MemoryType, ParallelType
from fuser.ir.index.expr import ONE, ZERO, less


def draw_tiles(bodies: dict[str, Body], rings: Rings) -> dict[str, Body]:
    """Without a helper role to draw them, a Queue's tiles go by stride."""
    loop, helpers = rings.nests.persistent, [role for role in bodies if role != MAIN]
    if not (helpers and loop and loop.kind is ParallelType.Queue):
        return bodies
    queue = _Queue(rings, helpers)
    return {role: queue.apply(body, role) for role, body in bodies.items()}


class _Queue:
    def __init__(self, rings: Rings, roles: list[str]) -> None:
        nests = rings.nests
        if nests.cluster > 1 or nests.teams > 1:
            raise ScheduleError(
                "A Queue serves single blocks. With clusters or teams, use Persistent."
            )
        assert nests.persistent
        self.tile, self.drawer, names = nests.persistent.variable, roles[0], rings.names
        self.numbers = Buffer(names.fresh("tile_numbers"), torch.int32, MemoryType.Shared, 1, 2)
        self.draws_alone = warps_of(self.drawer, nests) == 1  # else its first warp tells the rest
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
        ring, drawn = self.ring, self.drawn
        head: Body = ()
        if role == self.drawer:
            count = ring.filled
            arguments = Address(self.counter, ZERO), *map(Index, (count.expr, BLOCK, BLOCKS))
            store = Store(self.numbers, count.expr % 2, Index(drawn.expr))
            head = guard(
                ring.is_leader,
                Let(drawn, Apply("draw_tile({}, {}, {}, {})", arguments)),
                ring.wait_empty(),
                If(ELECTED, (store, Call("barrier_arrive", (ring.full(count),)))),
                Advance(count),
            )
        if role != self.drawer or not self.draws_alone:
            number = Apply("uniform({})", (Load(self.numbers, ring.taken.expr % 2),))
            head += (*ring.wait_full(), Let(drawn, number), replace(ring.release(), buffers=()))
        body = (Let(loop.variable, Index(drawn.expr)), *loop.body)
        return While(head, less(drawn.expr, loop.stop), body, loop.stop)
