"""Reductions across blocks.

Each block writes its part to a workspace and counts its arrival. Whichever arrives last adds up
the parts in a fixed order, so the result does not depend on timing. Reductions that meet in an
output share one count: with a count each, no block need be the last at all of them.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from networkx.utils import UnionFind

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Loop, Nests
from fuser.codegen.analysis.storage import thread_number
from fuser.codegen.instructions.cluster_reductions import stays_in_cluster
from fuser.codegen.instructions.reductions import (
    accumulator_of,
    across_threads,
    combine,
    each_slot,
    fill,
    reduced_thread_digits,
    start_value,
)
from fuser.codegen.kernel_ir import (
    Address,
    Apply,
    Body,
    Buffer,
    Declare,
    If,
    Index,
    Landed,
    Load,
    Store,
    guard,
    select,
)
from fuser.codegen.traversal import repeat
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import GRID_TYPES, PERSISTENT_TYPES, MemoryType, ParallelType
from fuser.ir.graph.operations import Reduce
from fuser.ir.graph.records import Node
from fuser.ir.index.digits import row_major
from fuser.ir.index.expr import ONE, ZERO, Expr, ceil_divide, expr, less, product_of

_LOADS_IN_FLIGHT = 32  # of other blocks' parts, so that the last does not wait for each in turn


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
        self.counts = arguments.workspace(
            "arrivals", torch.int32, self.groups, zeroed=True, is_left_zeroed=True
        )
        self.flag = Buffer(arguments.names.fresh("is_last"), torch.bool, MemoryType.Local, 1)
        self.is_last = Load(self.flag, ZERO)

    def arrive(self) -> Body:
        count = Address(self.counts, self.group)
        asked = ask_count(self.elements, "arrives_last_of", count, self.members, self.flag)
        return (Landed(), Declare(self.flag), *asked)

    def exchange(self, tensor: Node) -> tuple[Body, Body]:
        """What a block does with its part of a reduction before arriving, and after."""
        elements, members, names = self.elements, self.members, self.elements.arguments.names
        home = accumulator_of(elements, tensor)
        slot, buffer = each_slot(elements, home), home.buffer
        holder, holders, sharer, sharers = self._sharing(tensor)
        size = self.groups * members * home.size * holders
        parts = elements.arguments.workspace(f"{buffer.name}_blocks", buffer.dtype, size)
        each = ceil_divide(members, expr(sharers))
        at_once = max(_LOADS_IN_FLIGHT // (home.size.value or _LOADS_IN_FLIGHT), 1)
        together = min(each.value or 1, at_once)
        batch, peer = names.loop(ceil_divide(each, expr(together)), "peers"), names.loop(together)

        def part(of: Expr) -> Expr:
            return ((self.group * members + of) * home.size + slot.expr) * holders + holder

        assert isinstance(tensor.operation, Reduce)
        mine, identity = Load(buffer, home.base + slot.expr), tensor.operation.identity
        other = (batch.expr * together + peer.expr) * sharers + sharer
        fresh = Apply("load_fresh({})", (Address(parts, part(other)),), buffer.dtype)
        theirs = select(less(other, members), fresh, start_value(identity, buffer.dtype))
        total = repeat(
            slot, Store(buffer, mine.offset, combine(tensor, mine, theirs)), unroll=False
        )
        total = repeat(batch, *repeat(peer, *total), unroll=False)
        total = *total, *across_threads(elements, tensor)
        remark = "The last block to arrive gathers all the parts."
        gather = If(self.is_last, total, is_uniform=True, remark=remark)
        publish = repeat(slot, Store(parts, part(self.member), mine), unroll=False)
        return guard(less(sharer, 1), *publish), (*fill(elements, tensor, identity), gather)

    def _sharing(self, tensor: Node) -> tuple[Expr, int, Expr, int]:
        """Threads that hold the same sums store them once, and each gathers some of the parts.

        Gives which sums a thread holds, of how many, and which of their threads it is, of how many.
        """
        holder, sharer, sharers = self.thread, ZERO, 1
        digits = reduced_thread_digits(self.elements.nests, tensor)
        for stride, extent in sorted(digits, reverse=True):
            holder = holder // (stride * extent) * stride + holder % stride
            sharer, sharers = sharer * extent + self.thread // stride % extent, sharers * extent
        return holder, self.elements.nests.threads // sharers, sharer, sharers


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
    sums = [tensor for tensor in sums if not stays_in_cluster(elements, tensor)]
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
