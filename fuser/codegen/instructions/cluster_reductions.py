"""Small reductions across the blocks of a cluster, of which every block gets the result.

Each warp sends its sums to the same warp of every block, straight into shared memory, and waits on
an mbarrier of its own for all of theirs. It adds them in the order of the ranks, so all blocks get
the same bits. Two stages suffice, as a warp sends a round only once it has read the one before.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from fuser.codegen.analysis import functions
from fuser.codegen.analysis.elements import Elements
from fuser.codegen.call_kinds import BarrierWait
from fuser.codegen.instructions.reductions import (
    accumulator_of,
    combine,
    each_slot,
    fill,
    reduced_thread_digits,
)
from fuser.codegen.kernel_ir import (
    ELECTED,
    THREAD,
    WARP,
    Address,
    Advance,
    Body,
    Buffer,
    Call,
    If,
    Index,
    Load,
    Store,
    guard,
)
from fuser.codegen.traversal import repeat
from fuser.ir.graph.enums import BLOCK_TYPES, MemoryType, ParallelType
from fuser.ir.graph.operations import Reduce
from fuser.ir.graph.records import Node
from fuser.ir.index.expr import ONE, ZERO, Var, less

_STAGES = 2
_MOST_SUMS = 4  # of one thread


def stays_in_cluster(elements: Elements, tensor: Node) -> bool:
    """Whether it is such a reduction, and all the cluster's warps are sure to reach it alike."""
    nests = elements.nests
    if not isinstance(tensor.operation, Reduce) or tensor.memory is not MemoryType.Local:
        return False
    summed = {x.kind for x in nests.summing(tensor) if nests.sizes.get(x.kind, ONE) != ONE}
    if ParallelType.Cluster not in summed or summed.intersection(BLOCK_TYPES) or nests.threads % 32:
        return False
    nest = nests.of[tensor]
    outer = nest.loops[: nest.scope]
    are_alike = all(x.trips is None and x.kind is not ParallelType.StreamK for x in outer)
    return are_alike and (accumulator_of(elements, tensor).size.value or math.inf) <= _MOST_SUMS


@dataclass(frozen=True)
class Exchange:
    """The counter starts at 0, and one thread must run `setup` before all else."""

    counter: Var
    setup: Body
    body: Body


def exchange_of(elements: Elements, tensor: Node) -> Exchange:
    nests, names, home = elements.nests, elements.arguments.names, accumulator_of(elements, tensor)
    blocks, warps, sums = nests.cluster, nests.threads * nests.teams // 32, home.size.constant
    agreeing = _agreeing_lanes(elements, tensor)
    buffer, of_a_warp = home.buffer, 32 // agreeing * sums
    dtype = buffer.dtype if buffer.dtype.itemsize >= 4 else torch.float32
    parts, fulls = (
        Buffer(names.fresh(buffer.name, hint), kind, MemoryType.Shared, size, _STAGES, is_ring=True)
        for hint, kind, size in (
            ("blocks", dtype, blocks * warps * of_a_warp),
            ("arrived", torch.int64, warps),
        )
    )
    counter = names.variable(f"{buffer.name}_exchanged", 2**31, 99)
    stage, slot = counter.expr % _STAGES, each_slot(elements, home)
    full, mine = Address(fulls, stage * warps + WARP), Load(buffer, home.base + slot.expr)
    own = stage * parts.size + THREAD // agreeing * sums + slot.expr

    # The lanes that hold the same sums each serve another block.
    turn, rank = names.loop(-(-blocks // agreeing)), nests.hardware[ParallelType.Cluster]
    receiver = turn.expr * agreeing + THREAD % agreeing
    place = Address(parts, own + rank * warps * of_a_warp)
    send = Call("send_to_block", (Index(receiver), place, functions.convert(mine, dtype), full))
    expect = Call("barrier_expect", (full, Index(ZERO + blocks * of_a_warp * dtype.itemsize)))

    sender = names.loop(blocks, "peer")
    theirs = functions.convert(Load(parts, own + sender.expr * warps * of_a_warp), buffer.dtype)
    assert isinstance(tensor.operation, Reduce)
    body = (
        Call("__syncwarp"),
        *repeat(turn, *guard(less(receiver, blocks), *repeat(slot, send))),
        If(ELECTED, (expect,)),
        BarrierWait("barrier_wait", (full, Index(counter.expr // _STAGES % 2))),
        *fill(elements, tensor, tensor.operation.identity),
        *repeat(sender, *repeat(slot, Store(buffer, mine.offset, combine(tensor, mine, theirs)))),
        Advance(counter),
    )
    each = names.loop(_STAGES * warps, "stage")
    setup = repeat(each, Call("barrier_init", (Address(fulls, each.expr), Index(ONE))))
    return Exchange(counter, setup, body)


def _agreeing_lanes(elements: Elements, tensor: Node) -> int:
    """The neighbours that hold the same sums, once the threads have combined theirs."""
    agreeing = 1
    for stride, extent in sorted(reduced_thread_digits(elements.nests, tensor)):
        agreeing *= extent if stride == agreeing else 1
    return math.gcd(agreeing, 32)
