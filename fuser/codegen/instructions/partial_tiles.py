"""Adding up a tile whose steps several blocks have taken. No block waits for another.

Each writes its sums to a workspace as they lie in its registers, and counts its arrival. Whichever
arrives last adds up the parts, from the last steps to the first, so the result does not depend on
timing. That is usually the block with the last steps. So it looks at the count first, and if the
others are all there, its sums stay where they are.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.storage import thread_number
from fuser.codegen.call_kinds import Pin
from fuser.codegen.instructions.grid_reductions import ask_count
from fuser.codegen.instructions.reductions import accumulator_of, combine, fill
from fuser.codegen.kernel_ir import (
    BLOCK,
    BLOCKS,
    Address,
    Apply,
    Body,
    Buffer,
    Declare,
    For,
    If,
    Landed,
    Load,
    Registers,
    Store,
    condition,
    guard,
    select,
)
from fuser.codegen.traversal import repeat
from fuser.ir.graph.enums import MemoryType, ParallelType
from fuser.ir.graph.operations import Reduce
from fuser.ir.graph.records import Node
from fuser.ir.index.conditions import negation
from fuser.ir.index.data import chosen
from fuser.ir.index.expr import ONE, ZERO, Expr, less, maximum
from fuser.ir.index.shares import MOST_PARTS

_VECTOR_BYTES = 16
_REGISTERS_IN_FLIGHT = 128  # so that the last block does not wait for each small part in turn
_MOST_PARTS_IN_FLIGHT = 4


class Peers(NamedTuple):
    """The blocks that share a tile. Their numbers are consecutive."""

    definitions: Body
    tile: Expr  # among the shared ones, which are fewer than the blocks
    last: Expr
    blocks: Expr


class PartialTile:
    def __init__(self, elements: Elements, sums: list[Node], peers: Peers, is_shared: Expr) -> None:
        nests, arguments = elements.nests, elements.arguments
        self.elements, self.sums, self.peers, self.is_shared = elements, sums, peers, is_shared
        self.names, self.thread = arguments.names, thread_number(nests)
        self.buffers = [accumulator_of(elements, tensor).buffer for tensor in sums]
        self.arrivals = arguments.workspace(
            "arrivals", torch.int32, BLOCKS, zeroed=True, is_left_zeroed=True
        )
        self.flag = Buffer(self.names.fresh("is_last"), torch.bool, MemoryType.Local, 1)
        self.is_complete = Load(self.flag, ZERO)
        self.has_last_steps = less(peers.last, BLOCK + 1)
        # On the host, BLOCKS counts each block of a cluster.
        assert nests.persistent
        parts = BLOCKS + nests.persistent.extent * nests.cluster % BLOCKS
        self.parts = {
            x: arguments.workspace(f"{x.name}_parts", x.dtype, parts * x.size * nests.threads)
            for x in self.buffers
        }

    def exchange(self) -> Body:
        """After it, `is_complete` says whether this block has the whole sums."""
        publish = tuple(statement for buffer in self.buffers for statement in self._publish(buffer))
        gather = tuple(statement for tensor in self.sums for statement in self._gather(tensor))
        is_incomplete = Apply("!{}", (self.is_complete,), torch.bool)
        shared = (
            *self.peers.definitions,
            *guard(self.has_last_steps, *self._ask("others_have_arrived"), is_uniform=True),
            If(is_incomplete, (*publish, Landed(), *self._ask("arrives_last_of")), is_uniform=True),
            If(self.is_complete, gather, remark="The last to arrive adds up the parts."),
        )
        products = [x for x in self.buffers if x.dtype is torch.float32 and not x.is_scalar]
        remark = "Other blocks have the rest of this tile's steps."
        return (
            *(Pin("pin", (Registers(buffer),), reads=(buffer,)) for buffer in products),
            Declare(self.flag),
            Store(self.flag, ZERO, condition(negation(self.is_shared))),
            *guard(self.is_shared, *shared, is_uniform=True, remark=remark),
        )

    def _of_this_rank(self, number: Expr) -> Expr:
        nests = self.elements.nests
        return number * nests.cluster + nests.hardware[ParallelType.Cluster]

    def _ask(self, function: str) -> Body:
        count = Address(self.arrivals, self._of_this_rank(self.peers.tile))
        return ask_count(self.elements, function, count, self.peers.blocks, self.flag)

    def _place(self, buffer: Buffer, block: Expr, vector: Expr) -> Expr:
        """From one part to the next, the tile or the block goes up, so their sum names it."""
        part, threads = self._of_this_rank(self.peers.tile + block), self.elements.nests.threads
        return part * buffer.size * threads + (vector * threads + self.thread) * _width(buffer)

    def _publish(self, buffer: Buffer) -> Body:
        width = _width(buffer)
        vector = self.names.loop(buffer.size // width)
        mine = Load(buffer, vector.expr * width, width)
        place = self._place(buffer, BLOCK, vector.expr)
        return repeat(vector, Store(self.parts[buffer], place, mine, width))

    def _gather(self, tensor: Node) -> Body:
        assert isinstance(tensor.operation, Reduce)
        buffer, names, peers = accumulator_of(self.elements, tensor).buffer, self.names, self.peers
        width, registers = _width(buffer), sum(each.size for each in self.buffers)
        together = max(1, min(_REGISTERS_IN_FLIGHT // registers, _MOST_PARTS_IN_FLIGHT))
        batch, peer = names.loop(MOST_PARTS, "peers"), names.loop(together, "peer")
        vector, element = names.loop(buffer.size // width), names.loop(width)
        theirs = Buffer(names.fresh(buffer.name, "part"), buffer.dtype, MemoryType.Local, width)

        # A part too many is loaded again and not added, which keeps branches from between loads.
        behind = batch.expr + peer.expr
        block = peers.last - behind
        exists = ONE
        if together > 1:
            exists = less(behind, peers.blocks)
            block = maximum(block, peers.last - peers.blocks + 1)
        load = Load(self.parts[buffer], self._place(buffer, block, vector.expr), width)
        mine = Load(buffer, vector.expr * width + element.expr)
        total = select(exists, combine(tensor, mine, Load(theirs, element.expr)), mine)
        add = repeat(element, Store(buffer, mine.offset, total))
        body = repeat(
            vector, *repeat(peer, Declare(theirs), Store(theirs, ZERO, load, width), *add)
        )

        nothing = tensor.operation.identity or -0.0  # which leaves even a zero's sign alone
        first = chosen(self.has_last_steps, ONE, ZERO)
        return (
            *guard(negation(self.has_last_steps), *fill(self.elements, tensor, nothing)),
            For(batch, first, peers.blocks, body, step=ZERO + together),
        )


def _width(buffer: Buffer) -> int:
    return math.gcd(buffer.size, _VECTOR_BYTES // buffer.dtype.itemsize)
