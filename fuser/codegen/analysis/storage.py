"""Buffers, and where in its buffer each element of a tensor lies.

A buffer on chip holds one tile (ir/graph/storage.py). A reader must be proved to want the tile
that is there. That one proof is what makes a schedule right or refused.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fuser.codegen.analysis.arguments import Arguments
from fuser.codegen.analysis.nests import Index, Nests, data_index, is_known
from fuser.codegen.kernel_ir import BLOCK, BLOCKS, C_TYPES, Buffer
from fuser.errors import ScheduleError
from fuser.ir.graph.axes import Axis, Digits, Dim, Merge, Reversed, Space, coarsen
from fuser.ir.graph.enums import GRID_TYPES, THREAD_TYPES, MemoryType, ParallelType
from fuser.ir.graph.records import Node
from fuser.ir.graph.storage import (
    covered_extent,
    fixed_axes,
    padded,
    panel_width,
    scale_offset,
    shared_axes,
    stored_digits,
    tile_offsets,
)
from fuser.ir.index.conditions import all_of
from fuser.ir.index.digits import row_major
from fuser.ir.index.expr import (
    ONE,
    ZERO,
    Expr,
    Guarded,
    expr,
    less,
    product_of,
    proves_equal,
    total,
)

_MOST_LOCAL_BYTES = 16 * 1024  # a larger private buffer lives in a global workspace


@dataclass(frozen=True)
class Place:
    """An element's offset, and when it exists. `plain` is the offset before a panel's swizzle."""

    buffer: Buffer
    offset: Expr
    valid: Expr
    plain: Expr


def flat_digits(axes: Sequence[Axis]) -> list[Axis]:
    return [d for axis in axes for d in (axis.digits if isinstance(axis, Digits) else (axis,))]


class Home:
    """Where one tensor lives."""

    buffer: Buffer

    def place(self, index: Sequence[Expr], slot: Expr = ZERO) -> Place:
        raise NotImplementedError


class GlobalHome(Home):
    def __init__(self, tensor: Node, arguments: Arguments) -> None:
        self.space, argument = arguments.space(tensor), arguments.globals[tensor]
        self.buffer, self.strides = argument.buffer, argument.strides

    def place(self, index: Sequence[Expr], slot: Expr = ZERO) -> Place:
        index = data_index(self.space, index)
        offset = total(i * stride for i, stride in zip(index, self.strides, strict=True))
        valid = all_of(less(i, self.space.extent(Dim(d))) for d, i in enumerate(index))
        is_empty = any(self.space.extent(Dim(d)) == ZERO for d in range(len(index)))
        return Place(self.buffer, offset, ZERO if is_empty else valid, offset)


class TileHome(Home):
    def __init__(self, tensor: Node, dtype: torch.dtype, nests: Nests) -> None:
        self.tensor, self.nests, self.nest = tensor, nests, nests.of[tensor]
        self.space = space = nests.arguments.space(tensor)
        self.kinds = [self.nest.loop(number).kind for number in range(len(tensor.axes))]
        is_private = tensor.memory is MemoryType.Local
        fixed = fixed_axes(tensor, self.kinds, nests.position(tensor))
        self.fixed = [term for term in coarsen(fixed) if space.holds_data(term)]
        if is_private:
            stored = flat_digits([axis for axis in tensor.axes if axis not in fixed])
        else:
            stored = shared_axes(tensor, fixed)
        self.stored = [term for term in stored if space.holds_data(term)]
        self.covered = [covered_extent(tensor, space, term) for term in self.stored]
        self.limits = [*zip(self.stored, self.covered, strict=True), *self._inner_sides()]
        self.limits += [  # threads and blocks beyond these hold nothing
            (axis, space.extent(axis))
            for axis in tensor.axes[nests.position(tensor) :]
            if axis in fixed and isinstance(self.nest.known.get(axis, ZERO).atom, Guarded)
        ]
        self.base, self.panel = ZERO, 0
        self.buffer = self._allocate(dtype, is_private)

    def _allocate(self, dtype: torch.dtype, is_private: bool) -> Buffer:
        tensor, arguments = self.tensor, self.nests.arguments
        is_swizzled = tensor.swizzles or tensor.storage.swizzle or tensor.storage.padding
        if is_swizzled and tensor.memory is not MemoryType.Shared:
            how = "padded" if tensor.storage.padding else "swizzled"
            raise ScheduleError(f"{tensor.name} is {how}, so it must be in Shared memory.")
        size = product_of(self.covered)
        if not is_private:
            return self._on_chip(dtype, max(128, 8 * tensor.storage.swizzle))
        if size.high * dtype.itemsize * tensor.stages <= _MOST_LOCAL_BYTES:
            return self._on_chip(dtype, 16)
        if tensor.stages > 1 or self.nests.cluster * self.nests.teams > 1:
            raise ScheduleError(f"{tensor} is too large to buffer. Inline it further in.")
        self.capacities, self.size = self.covered, size
        self.base = (BLOCK * self.nests.threads + thread_number(self.nests)) * size
        buffer = arguments.workspace(
            f"{tensor.name}_spill", dtype, size * self.nests.threads * BLOCKS, holds=tensor.name
        )
        buffer.alignment = dtype.itemsize
        return buffer

    def _on_chip(self, dtype: torch.dtype, alignment: int) -> Buffer:
        """A buffer for the stored axes, each of whose stages starts on a multiple of some bytes."""
        tensor, arguments, stages = self.tensor, self.nests.arguments, self.tensor.stages
        sizes = [max(arguments.constant(extent, or_bound=True), 1) for extent in self.covered]
        self.panel = panel_width(tensor, sizes, dtype.itemsize)
        sizes = padded(tensor, sizes, dtype.itemsize)
        self.capacities, self.size = [*map(expr, sizes)], expr(math.prod(sizes))
        unit = alignment // dtype.itemsize if stages > 1 else 1
        size, name = -(-math.prod(sizes) // unit) * unit, arguments.names.fresh(tensor.name)
        buffer = Buffer(name, dtype, tensor.memory, size, stages, alignment, tensor.name)
        buffer.is_named, buffer.pool = tensor.is_named, tensor.pool
        buffer.stays_in_warp = self.nests.block[0] == 32 and tensor.memory is not MemoryType.Tensor
        buffer.layout = C_TYPES[dtype] + "".join(f"[{extent}]" for extent in sizes if extent > 1)
        if tensor.swizzles or tensor.storage.swizzle > 16:
            buffer.layout += ", swizzled"
        if stages > 1:
            buffer.layout = f"{stages} stages of {buffer.layout}"
            buffer.write_slot = arguments.names.loop(stages, "written").expr
            buffer.read_slot = arguments.names.loop(stages, "read").expr
        return buffer

    def place(self, index: Sequence[Expr], slot: Expr = ZERO) -> Place:
        space = self.space
        index = data_index(space, index)
        valid = all_of(less(space.value(term, index), extent) for term, extent in self.limits)
        digits = stored_digits(self.tensor, space, self.stored, index)
        offset, plain = tile_offsets(
            digits, self.capacities, self.panel, self.buffer.dtype.itemsize
        )
        if self.tensor.storage.is_of_scales:
            offset = plain = scale_offset(digits[0], digits[1], self.capacities[0])
        start = self.base + slot * self.buffer.size
        return Place(self.buffer, start + offset, valid, start + plain)

    def _inner_sides(self) -> list[tuple[Axis, Expr]]:
        """Past the end of these lies another row of a merge or a negative place, not padding."""
        return [
            (side, self.space.extent(side))
            for axis in (*self.stored, *self.fixed)
            for term in axis.history()
            if isinstance(term, Merge | Reversed)
            for side in (term.sources[1:] if _is_plain_merge(term) else term.sources)
        ]

    def check_read(self, index: Index, reader: Node) -> None:
        """Prove that the element is in this tile, and already computed, when the reader runs."""
        tensor, space, theirs = self.tensor, self.space, self.nests.of[reader].loops
        terms = list(self.fixed)
        for number, axis in list(enumerate(tensor.axes))[self.nests.position(tensor) :]:
            if (loop := self.nest.loop(number)).variable and loop in theirs:
                if space.reduces(axis):
                    raise ScheduleError(
                        f"{reader.name} shares the loop {tensor.describe_axis(axis)} in which "
                        f"{tensor.name} is still being reduced. Inline their producer further out."
                    )
                terms += [axis] if space.holds_data(axis) else []
        mine, wanted = data_index(space, self.nest.index), data_index(space, index)
        for term in terms:
            if tensor.step and tensor.step in term.history():
                continue
            if not is_known(found := space.value(term, wanted)) or not proves_equal(
                found, space.value(term, mine)
            ):
                raise ScheduleError(self._explain(term, reader))
        if tensor.memory is MemoryType.Shared and not self._is_own_warps(wanted):
            self.buffer.stays_in_warp = False

    def _is_own_warps(self, index: Index) -> bool:
        owners = dict(zip(self.kinds, self.tensor.axes, strict=True))
        return all(
            self.nests.sizes[kind] == ONE
            or (
                kind in owners
                and proves_equal(self.space.value(owners[kind], index), self.nests.hardware[kind])
            )
            for kind in (ParallelType.TIDy, ParallelType.TIDz)
        )

    def _explain(self, term: Axis, reader: Node) -> str:
        kinds = {
            kind
            for axis, kind in zip(self.tensor.axes, self.kinds, strict=True)
            if term in axis.history()
        }
        subject = f"{reader} reads elements of {self.tensor}"
        if kinds & {*GRID_TYPES}:
            return f"{subject} that another block holds. Bind the same axes to blocks in both."
        if kinds & {*THREAD_TYPES}:
            return (
                f"{subject} that another thread holds in its registers. Give both the same "
                f"threads, or put {self.tensor.name} in Shared memory."
            )
        return f"{subject} from another iteration of a loop that they share. Inline further out."


def equalise_stages(buffers: Sequence[Buffer]) -> None:
    """All buffers of a pool get stages as large as its largest."""
    for buffer in (x for x in buffers if x.pool):
        pool = [x for x in buffers if x.pool == buffer.pool]
        unit, most = max(x.alignment for x in pool), max(x.size * x.dtype.itemsize for x in pool)
        buffer.alignment, buffer.size = unit, -(-most // unit) * unit // buffer.dtype.itemsize


def _is_plain_merge(term: Axis) -> bool:
    """Past the end of its outer side there is only padding."""
    return isinstance(term, Merge) and term.band == ONE


def thread_number(nests: Nests) -> Expr:
    kinds = THREAD_TYPES[::-1]
    return row_major([nests.hardware[k] for k in kinds], [nests.sizes[k] for k in kinds])


def within(place: Place, also: Expr) -> Place:
    return replace(place, valid=all_of([place.valid, also]))


def in_range(space: Space, index: Sequence[Expr], dims: Sequence[int]) -> Expr:
    return all_of(less(index[dim], space.extent(Dim(dim))) for dim in dims)
