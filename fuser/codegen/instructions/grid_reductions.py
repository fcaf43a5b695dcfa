"""Reductions across blocks.

Each block writes its part to a workspace and counts its arrival. Whichever arrives last adds up
the parts in a fixed order, so the result does not depend on timing. Reductions that meet in an
output share one count: with a count each, no block need be the last at all of them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from networkx.utils import UnionFind

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Loop, Nests
from fuser.codegen.analysis.storage import thread_number
from fuser.codegen.instructions.reductions import accumulator_of, combine, each_slot, fill
from fuser.codegen.kernel_ir import (
    Address,
    Apply,
    Body,
    Buffer,
    Call,
    Declare,
    If,
    Index,
    Landed,
    Load,
    Store,
    guard,
)
from fuser.codegen.traversal import repeat
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import GRID_TYPES, PERSISTENT_TYPES, MemoryType, ParallelType
from fuser.ir.graph.operations import Reduce
from fuser.ir.graph.records import Node
from fuser.ir.index.digits import row_major
from fuser.ir.index.expr import ONE, ZERO, Expr, less, product_of

_LOADS_IN_FLIGHT = 16  # of other blocks' parts, so that the last does not wait for each in turn


class Arrival:
    """Where the blocks that share some reductions find out which of them is the last."""

    def __init__(self, elements: Elements, tensor: Node) -> None:
        nests, arguments = elements.nests, elements.arguments
        self.elements, self.thread = elements, thread_number(nests)
        self.kinds, self.loops = _reduced_blocks(nests, tensor), _outer_loops(nests, tensor)
        outer = [(loop.value, loop.extent) for loop in self.loops]
        outer += [(nests.hardware[k], nests.sizes[k]) for k in GRID_TYPES if k not in self.kinds]
        self.group = row_major([value for value, _ in outer], [extent for _, extent in outer])
        self.groups = product_of(extent for _, extent in outer)
        sizes = [nests.sizes[kind] for kind in self.kinds]
        self.member = row_major([nests.hardware[kind] for kind in self.kinds], sizes)
        self.members = product_of(sizes)
        self.counts = arguments.workspace("arrivals", torch.int32, self.groups, zeroed=True)
        self.flag = Buffer(arguments.names.fresh("is_last"), torch.bool, MemoryType.Local, 1)
        self.is_last = Load(self.flag, ZERO)

    def arrive(self) -> Body:
        count = Address(self.counts, self.group)
        asked = ask_count(self.elements, "arrives_last", count, self.members, self.flag)
        return (Call("__threadfence"), Landed(), Declare(self.flag), *asked)

    def exchange(self, tensor: Node) -> tuple[Body, Body]:
        """What a block does with its part of a reduction before arriving, and after."""
        elements, threads, members = self.elements, self.elements.nests.threads, self.members
        home, arguments = accumulator_of(elements, tensor), elements.arguments
        slot, buffer = each_slot(elements, home), home.buffer
        size = self.groups * members * home.size * threads
        parts = arguments.workspace(f"{buffer.name}_blocks", buffer.dtype, size)
        together = math.gcd(members.value or 1, _LOADS_IN_FLIGHT)
        batch = arguments.names.loop(members // together, "peers")
        peer = arguments.names.loop(together, "peer")

        def part(of: Expr) -> Expr:
            return ((self.group * members + of) * home.size + slot.expr) * threads + self.thread

        mine = Load(buffer, home.base + slot.expr)
        other = Address(parts, part(batch.expr * together + peer.expr))
        theirs = Apply("load_fresh({})", (other,), buffer.dtype)
        total = repeat(
            slot, Store(buffer, mine.offset, combine(tensor, mine, theirs)), unroll=False
        )
        total = repeat(peer, *total, unroll=(home.size.value or math.inf) <= _LOADS_IN_FLIGHT)
        total = Call("__threadfence"), *repeat(batch, *total, unroll=False)
        gather = If(self.is_last, total, remark="The last block to arrive gathers all the parts.")
        assert isinstance(tensor.operation, Reduce)
        publish = repeat(slot, Store(parts, part(self.member), mine), unroll=False)
        return publish, (*fill(elements, tensor, tensor.operation.identity), gather)


def ask_count(elements: Elements, question: str, count: Address, of: Expr, flag: Buffer) -> Body:
    """One thread asks a count of so many blocks, and all learn the answer."""
    verdict = Buffer(elements.arguments.names.fresh("verdict"), torch.bool, MemoryType.Shared, 1)
    answer = Apply(f"{question}({{}}, {{}})", (count, Index(of)), torch.bool)
    return (
        *guard(less(thread_number(elements.nests), 1), Store(verdict, ZERO, answer)),
        Store(flag, ZERO, Load(verdict, ZERO)),
    )


def find_arrivals(elements: Elements) -> dict[Node, Arrival]:
    """The arrival of each reduction across blocks, and of each output that depends on one."""
    nests, meeting = elements.nests, UnionFind()
    sums = [t for t in elements.residence.order if t in nests.of and _reduced_blocks(nests, t)]
    for tensor in sums:
        _check_readers_follow(nests, tensor, _reduced_blocks(nests, tensor))
        readers = tensor.graph.live.descendants(tensor)
        meeting.union(tensor, *(reader for reader in readers if reader.is_output))
    firsts: dict[Node, Node] = {}
    arrivals: dict[Node, Arrival] = {}
    for tensor in sums:
        if (first := firsts.setdefault(meeting[tensor], tensor)) is tensor:
            arrivals[first] = Arrival(elements, tensor)
        place = _reduced_blocks(nests, tensor), _outer_loops(nests, tensor)
        if place != (arrivals[first].kinds, arrivals[first].loops):
            raise ScheduleError(
                f"{first} and {tensor} meet in an output, so one block must finish both. Reduce "
                "them over the same blocks, and inline them into the same loops."
            )
    return {tensor: arrivals[firsts[meeting[tensor]]] for tensor in list(meeting)}


def _reduced_blocks(nests: Nests, tensor: Node) -> tuple[ParallelType, ...]:
    if not isinstance(tensor.operation, Reduce):
        return ()
    summed = [loop.kind for loop in nests.summing(tensor)]
    if any(kind in PERSISTENT_TYPES for kind in summed):
        raise ScheduleError(f"{tensor} cannot reduce over a persistent axis. Bind it to BIDx.")
    return tuple(kind for kind in GRID_TYPES if kind in summed and nests.sizes[kind] != ONE)


def _outer_loops(nests: Nests, tensor: Node) -> list[Loop]:
    nest = nests.of[tensor]
    return [loop for loop in nest.loops[: nest.scope] if loop.variable]


def _check_readers_follow(nests: Nests, tensor: Node, kinds: Sequence[ParallelType]) -> None:
    outer = set(_outer_loops(nests, tensor))
    for reader in sorted(tensor.graph.live.descendants(tensor), key=lambda t: t.name):
        theirs = nests.of[reader]
        spread = (
            theirs.loop(n).kind in kinds and not reader.space.is_broadcast(axis)
            for n, axis in enumerate(reader.axes)
        )
        sums_blocks = any(loop.kind in GRID_TYPES for loop in nests.summing(reader))
        if any(spread) or sums_blocks or not outer <= {*theirs.loops}:
            raise ScheduleError(
                f"Only the last block to arrive has the sum {tensor.name}, so {reader} cannot be "
                "spread over those blocks, summed over blocks again, or leave its loops."
            )
