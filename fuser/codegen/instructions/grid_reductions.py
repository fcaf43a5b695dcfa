"""Reductions across blocks.

Each block writes its part to a workspace and counts its arrival. Whichever arrives last adds up
the parts in a fixed order, so the result does not depend on timing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Nests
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
    Value,
    guard,
)
from fuser.codegen.traversal import repeat
from fuser.errors import ScheduleError
from fuser.ir.digits import row_major
from fuser.ir.enums import GRID_TYPES, PERSISTENT_TYPES, MemoryType, ParallelType
from fuser.ir.expr import ONE, ZERO, Expr, less, product_of
from fuser.ir.operations import Reduce
from fuser.ir.tensor import Tensor

_LOADS_IN_FLIGHT = 16  # of other blocks' parts, so that the last does not wait for each in turn


@dataclass(frozen=True)
class GridSum:
    """A reduction across blocks. Only the last block of each group has its result."""

    tensor: Tensor
    kinds: tuple[ParallelType, ...]
    is_last: Value

    def feeds(self, output: Tensor) -> bool:
        return output in self.tensor.fusion._live.descendants(self.tensor)


def across_blocks(elements: Elements, tensor: Tensor) -> tuple[Body, GridSum | None]:
    nests, arguments, nest = elements.nests, elements.arguments, elements.nests.of[tensor]
    summed = [
        nest.loop(n).kind for n, axis in enumerate(tensor._axes) if tensor._space.reduces(axis)
    ]
    if any(kind in PERSISTENT_TYPES for kind in summed):
        raise ScheduleError(f"{tensor} cannot reduce over a persistent axis. Bind it to BIDx.")
    kinds = tuple(kind for kind in GRID_TYPES if kind in summed and nests.sizes[kind] != ONE)
    if not kinds:
        return (), None
    _check_readers_follow(nests, tensor, kinds)
    home = accumulator_of(elements, tensor)
    slot, buffer = each_slot(elements, home), home.buffer
    outer = [(x.value, x.extent) for x in nest.loops[: nest.scope] if x.variable]
    outer += [(nests.hardware[k], nests.sizes[k]) for k in GRID_TYPES if k not in kinds]
    group = row_major([value for value, _ in outer], [extent for _, extent in outer])
    groups, members = product_of(e for _, e in outer), product_of(nests.sizes[k] for k in kinds)
    member = row_major([nests.hardware[k] for k in kinds], [nests.sizes[k] for k in kinds])
    size = groups * members * home.size * nests.threads
    parts = arguments.workspace(f"{buffer.name}_blocks", buffer.dtype, size)
    arrivals = arguments.workspace(f"{buffer.name}_arrivals", torch.int32, groups, zeroed=True)
    verdict = Buffer(
        arguments.names.fresh(buffer.name, "verdict"), torch.bool, MemoryType.Shared, 1
    )
    is_last = Buffer(arguments.names.fresh(buffer.name, "is_last"), torch.bool, MemoryType.Local, 1)
    together = math.gcd(members.value or 1, _LOADS_IN_FLIGHT)
    batch = arguments.names.loop(members // together, "peers")
    peer, thread = arguments.names.loop(together, "peer"), thread_number(nests)

    def part(of: Expr) -> Expr:
        return ((group * members + of) * home.size + slot.expr) * nests.threads + thread

    offset = home.base + slot.expr
    mine = Load(buffer, offset)
    other = Address(parts, part(batch.expr * together + peer.expr))
    theirs = Apply("load_fresh({})", (other,), buffer.dtype)
    count = (Address(arrivals, group), Index(members))
    assert isinstance(tensor._operation, Reduce)
    total = repeat(slot, Store(buffer, offset, combine(tensor, mine, theirs)), unroll=False)
    total = repeat(peer, *total, unroll=(home.size.value or math.inf) <= _LOADS_IN_FLIGHT)
    body = (
        *repeat(slot, Store(parts, part(member), mine), unroll=False),
        Call("__threadfence"),
        Landed(),
        *guard(
            less(thread, 1), Store(verdict, ZERO, Apply("arrives_last({}, {})", count, torch.bool))
        ),
        Declare(is_last),
        Store(is_last, ZERO, Load(verdict, ZERO)),
        *fill(elements, tensor, tensor._operation.identity),
        If(
            Load(is_last, ZERO),
            (Call("__threadfence"), *repeat(batch, *total, unroll=False)),
            remark="The last block to arrive gathers all the parts.",
        ),
    )
    return body, GridSum(tensor, kinds, Load(is_last, ZERO))


def _check_readers_follow(nests: Nests, tensor: Tensor, kinds: Sequence[ParallelType]) -> None:
    nest = nests.of[tensor]
    outer = {loop for loop in nest.loops[: nest.scope] if loop.variable}
    for reader in sorted(tensor.fusion._live.descendants(tensor), key=lambda t: t.name):
        theirs = nests.of[reader]
        spread = [theirs.loop(n).kind in kinds for n in range(len(reader._axes))]
        sums_blocks = any(
            theirs.loop(n).kind in GRID_TYPES and reader._space.reduces(axis)
            for n, axis in enumerate(reader._axes)
        )
        if any(spread) or sums_blocks or not outer <= {*theirs.loops}:
            raise ScheduleError(
                f"Only the last block to arrive has the sum {tensor.name}, so {reader} cannot be "
                "spread over those blocks, summed over blocks again, or leave its loops."
            )
