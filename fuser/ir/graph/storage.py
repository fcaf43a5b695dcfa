"""What a buffer on chip holds of a tensor, in which type, and at which offsets.

It holds one tile. The axes left of the position and those bound to blocks (for registers, to
threads as well) are *fixed*, and the rest are *stored*. With [M, K] split to [Mo Ko / 64 32], a
shared buffer stores 64 rows of 32.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.errors import ScheduleError
from fuser.ir.graph.axes import Axis, Merge, Part, Space, complement
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.enums import (
    GRID_TYPES,
    PERSISTENT_TYPES,
    THREAD_TYPES,
    MemoryType,
    ParallelType,
)
from fuser.ir.graph.operations import Alias, Copy, Pointwise, Reduce
from fuser.ir.graph.records import Node
from fuser.ir.index.digits import row_major
from fuser.ir.index.expr import Expr, product_of

SCALE_CHUNK_BYTES = 512


def storage_types(order: Sequence[Node]) -> dict[Node, torch.dtype]:
    """16 bits where the value is rounded already, or where every reader would round it."""
    narrow = set()
    for tensor in order:
        operation = tensor.operation
        is_cast = isinstance(operation, Pointwise) and operation.function == "cast"
        moves = isinstance(operation, Alias | Copy) and tensor.producers[0] in narrow
        if tensor.memory is MemoryType.Global or is_cast or moves:
            narrow.add(tensor)
    for tensor in reversed(order):
        if not isinstance(tensor.operation, Reduce) and all(
            (isinstance(reader.operation, Alias | Copy) and reader in narrow)
            or (isinstance(reader.operation, Reduce) and reader.operation.function == "product")
            for reader in tensor.consumers
        ):
            narrow.add(tensor)
    return {
        t: torch.float32 if t.dtype in HALF_TYPES and t not in narrow else t.dtype for t in order
    }


def fixed_axes(tensor: Node, kinds: Sequence[ParallelType], position: int) -> list[Axis]:
    """The axes that have one value in a buffer. `kinds` are those of the tensor's loops."""
    is_private = tensor.memory is MemoryType.Local
    return [
        axis
        for number, (axis, kind) in enumerate(zip(tensor.axes, kinds, strict=True))
        if (is_private if kind in THREAD_TYPES else number < position)
        or kind in (*GRID_TYPES, *PERSISTENT_TYPES, ParallelType.Pair)
    ]


def shared_axes(tensor: Node, fixed: Sequence[Axis]) -> list[Axis]:
    """What is left to store in a buffer that threads share, from slowest to fastest."""
    stored = complement([*fixed, *tensor.absent], len(tensor.space.dimensions))
    if tensor.storage.is_of_scales:
        stored.sort(key=lambda term: term.dims == tensor.absent[0].dims)
    elif order := tensor.storage.order:
        stored.sort(key=lambda term: max(order.index(d) for d in term.dims if d in order))
    if tensor.storage.swizzle:  # what one group of threads fills stays together
        is_patch = any(reader.is_output for reader in tensor.consumers)  # and one warp stores
        for kind in (ParallelType.TIDy, ParallelType.TIDz) if is_patch else (ParallelType.TIDz,):
            bound = [axis for axis, each in tensor.parallel.items() if each is kind]
            bound += [side for axis in bound if isinstance(axis, Merge) for side in axis.sources]
            stored.sort(key=lambda term: term not in bound)
    return stored


def covered_extent(tensor: Node, space: Space, term: Axis) -> Expr:
    """How far the tensor's own loops fill a stored axis: its extent, up to whole tiles."""
    for part in (part for axis in tensor.axes for part in axis.history()):
        is_outer = isinstance(part, Part) and part.whole == term and not part.is_inner
        if is_outer and space.overhangs_past_the_end(term):
            return covered_extent(tensor, space, part) * space.extent(part.sibling)  # type: ignore[attr-defined]
    return space.extent(term)


def panel_width(tensor: Node, sizes: Sequence[int], itemsize: int) -> int:
    """In elements; 0 if the tile has no panels."""
    panel = tensor.storage.swizzle // itemsize
    if panel and (not sizes or sizes[-1] % panel):
        raise ScheduleError(
            f"A swizzle of {tensor.storage.swizzle} bytes does not divide the rows of "
            f"{tensor.name}, of {sizes[-1] * itemsize if sizes else 0} bytes."
        )
    return panel


def padded(tensor: Node, sizes: Sequence[int], itemsize: int) -> list[int]:
    """The room along each stored axis."""
    if tensor.storage.is_of_scales:
        if len(sizes) != 2:
            raise ScheduleError(f"{tensor} must hold the scales of one tile: rows by blocks.")
        return [-(-size // unit) * unit for size, unit in zip(sizes, (128, 4), strict=True)]
    return [*sizes[:-1], *(last + tensor.storage.padding // itemsize for last in sizes[-1:])]


def stored_digits(
    tensor: Node, space: Space, stored: Sequence[Axis], index: Sequence[Expr]
) -> list[Expr]:
    """Where an element lies along each stored axis, once the XOR swizzles have moved it."""
    for swizzle in tensor.swizzles:
        if not all(any(t in axis.history() for t in stored) for axis in (swizzle.x, swizzle.y)):
            raise ScheduleError(f"{tensor} is inlined into an axis that it swizzles.")
        at = {axis: space.value(axis, index) for axis in swizzle.axes}
        index = space.index(at | {swizzle.y: at[swizzle.y] ^ at[swizzle.x]})
    digits = [space.value(term, index) for term in stored]
    if tensor.storage.is_in_pairs and digits:
        last = digits.pop()
        digits.append(last // 16 * 16 + last // 2 % 4 * 4 + last // 8 % 2 * 2 + last % 2)
    return digits


def scale_offset(row: Expr, block: Expr, rows: Expr) -> Expr:
    """128 rows by 4 blocks lie together, as 32 lanes of tensor memory with a word in 4 columns."""
    chunk = block // 4 * (rows // 128) + row // 128
    return chunk * SCALE_CHUNK_BYTES + row % 32 * 16 + row // 32 % 4 * 4 + block % 4


def tile_offsets(
    digits: Sequence[Expr], capacities: Sequence[Expr], panel: int, itemsize: int
) -> tuple[Expr, Expr]:
    """An element's offset, and what it would be if the panels' 16-byte pieces stayed in order."""
    if not panel:
        offset = row_major(digits, capacities)
        return offset, offset
    row, column = row_major(digits[:-1], capacities[:-1]), digits[-1]
    rows, piece = product_of(capacities[:-1]), 16 // itemsize
    pieces = panel // piece
    row += column // panel * rows
    turned = (column // piece % pieces) ^ (row // (8 // pieces) % pieces)
    return row * panel + turned * piece + column % piece, row * panel + column % panel
