"""Listing the tiles that a mask leaves something of. A warp makes each list, 32 tiles at a time.

Each lane bounds the two conditions over its own tile, as skipping.py does for a loop, and a vote
gives it its place in the list.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from fuser.codegen.analysis.elements import Elements, without_ends
from fuser.codegen.kernel_ir import (
    Address,
    Body,
    Buffer,
    Call,
    Constant,
    Declare,
    Index,
    Load,
    Store,
    condition,
    guard,
)
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import MemoryType, ParallelType
from fuser.ir.graph.operations import Listing
from fuser.ir.graph.records import Node
from fuser.ir.index.bounds import extreme
from fuser.ir.index.conditions import all_of
from fuser.ir.index.expr import (
    ZERO,
    Guarded,
    ceil_divide,
    less,
    rewrite,
)


class Listed(NamedTuple):
    before: Body
    in_each_round: Body
    after: Body


def list_tiles(elements: Elements, lists: Node, listing: Listing) -> Listed:
    arguments, nest = elements.arguments, elements.nests.of[lists]
    if not elements.residence.formulas.issuperset(lists.producers):
        raise ScheduleError(f"The conditions of {lists.name} are too long to be bounded.")
    *owned, walked = (rewrite(number, Guarded) for number in nest.index)
    extents = [d.extent.substitute(arguments.known) for d in lists.producers[0].visible()]
    tiles = ceil_divide(extents[listing.dim], listing.tile[listing.dim])
    numbers = [*owned[: listing.dim], walked, *owned[listing.dim :]]
    places = [arguments.names.loop(size) for size in listing.tile]
    index = [
        number * size + (place.expr if size > 1 else 0)
        for number, size, place in zip(numbers, listing.tile, places, strict=True)
    ]
    visible, passes = (
        without_ends(elements.formula(x.tensor, index), index, extents) for x in listing.uses
    )
    is_listed = extreme(visible, frozenset(places), greatest=True)
    is_full = extreme(passes, frozenset(places), greatest=False)

    head = elements.destination(lists, [*owned, ZERO])
    count = Buffer(arguments.names.fresh("listed"), torch.int32, MemoryType.Local, 1)
    keeps, entry = condition(all_of([less(walked, tiles), is_listed])), Index(2 * walked + is_full)
    given = Address(head.buffer, head.offset + 1), Address(count, ZERO), keeps, entry
    is_first_lane = less(elements.nests.hardware[ParallelType.TIDx], 1)
    return Listed(
        (Declare(count), Store(count, ZERO, Constant(0, torch.int32))),
        (Call("append_if", given, (count,), (count, head.buffer)),),
        guard(is_first_lane, Store(head.buffer, head.offset, Load(count, ZERO))),
    )
