"""Where a tile lies in Blackwell's tensor memory: 128 lanes by 512 columns of 32 bits.

A tile's rows are the lanes, and all else that it stores runs along the columns. Each warp of four
can reach only its own 32 lanes, so a tile of 64 rows takes the first 16 lanes of each:

    lane = 32 * quarter + row in the quarter        address = lane << 16 | column
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.arch.mma import mma_of
from fuser.codegen.analysis.nests import data_index
from fuser.codegen.analysis.storage import TileHome, flat_digits
from fuser.codegen.kernel_ir import Address, Buffer
from fuser.errors import ScheduleError
from fuser.ir.graph.axes import Axis, complement, split
from fuser.ir.graph.enums import ParallelType
from fuser.ir.graph.operations import Copy, Reduce
from fuser.ir.graph.storage import covered_extent
from fuser.ir.index.expr import Expr

_COLUMN_BYTES = 4


def columns_of(buffer: Buffer) -> int:
    """Of all stages. Each buffer starts on a multiple of 32."""
    return -(-buffer.bytes // _COLUMN_BYTES // 32) * 32


def address_of(buffer: Buffer, lane: Expr, offset: Expr) -> Address:
    """`offset` counts elements along the lane."""
    return Address(buffer, lane * 2**16 + offset // (_COLUMN_BYTES // buffer.dtype.itemsize))


class TensorHome(TileHome):
    """A place's offset says where along the lane the element is, and `lane` in which."""

    def _allocate(self, dtype: torch.dtype, is_private: bool) -> Buffer:
        tensor = self.tensor
        if self.nests.block[:2] != (32, 4):
            raise ScheduleError(
                f"{tensor.name} is in Tensor memory, which four warps reach together, so TIDx "
                f"must be 32 and TIDy 4, not {self.nests.block[0]} and {self.nests.block[1]}. "
                "Lay out the copy that reads it with apply_mma_swizzle."
            )
        if tensor.swizzles or tensor.storage.swizzle or tensor.storage.order:
            raise ScheduleError(f"{tensor.name} is in Tensor memory, whose layout is fixed.")
        self.quarter, self.row, fastest = self._lane_axes()
        taken = [*self.fixed, *tensor.absent, self.quarter, self.row]
        left = complement(taken, len(self.space.dimensions))
        self.stored = sorted(filter(self.space.holds_data, left), key=lambda t: t.dims == fastest)
        self.covered = [covered_extent(tensor, self.space, term) for term in self.stored]
        self.limits = [*zip(self.stored, self.covered, strict=True), *self._inner_sides()]
        return self._on_chip(dtype, dtype.itemsize)

    def _lane_axes(self) -> tuple[Axis, Axis, frozenset[int]]:
        """The quarter, the row in it, and the dimensions that run along a lane."""
        tensor, fragment = self.tensor, self.tensor.fragment
        if isinstance(tensor.operation, Reduce) and fragment and "k" in fragment.tile:
            if mma_of(fragment.macro).sums_in_tensor_memory:
                quarter, row = split(fragment.tile["m"], fragment.macro.shape[0] // 4)
                return quarter, row, fragment.tile["n"].dims
        elif isinstance(tensor.operation, Copy):
            bound = dict(zip(self.kinds, tensor.axes, strict=True))
            warp, lane = bound.get(ParallelType.TIDy), bound.get(ParallelType.TIDx)
            if warp and lane:
                return warp, flat_digits([lane])[-1], tensor.axes[-1].dims
        raise ScheduleError(
            f"{tensor} cannot be in Tensor memory: only a product with a Blackwell macro or a "
            "copy from registers can, once apply_mma_swizzle has laid it out."
        )

    def lane(self, index: Sequence[Expr]) -> Expr:
        index = data_index(self.space, index)
        return 32 * self.space.value(self.quarter, index) + self.space.value(self.row, index)
