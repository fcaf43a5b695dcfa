"""A tile of a gather that holds only the box of the input which it reads.

    tile[n, k] = q[n, k // 2]        128 x 128 of it are 128 x 64 of q

Boxes start on multiples of their own lengths, so an element lies at its position modulo those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from fuser.codegen.analysis.nests import Index, Nests
from fuser.codegen.analysis.storage import Place, TileHome
from fuser.codegen.kernel_ir import Buffer
from fuser.errors import ScheduleError
from fuser.ir.graph.axes import Dim
from fuser.ir.graph.enums import LoadStoreOp
from fuser.ir.graph.operations import instruction_of
from fuser.ir.graph.records import Node
from fuser.ir.graph.storage import tile_offsets
from fuser.ir.index.conditions import TRUE, all_of, conjuncts
from fuser.ir.index.expr import ONE, ZERO, Expr, Var, expr, less

Resolve = Callable[[Node, Sequence[Expr]], tuple[Node, Index, Expr]]


class RawHome(TileHome):
    def __init__(self, tensor: Node, nests: Nests, resolve: Resolve) -> None:
        self.lengths, self.resolve, self.whole = tensor.storage.box, resolve, tensor
        if instruction_of(tensor) in (LoadStoreOp.Tma, LoadStoreOp.CpAsync):
            self.whole, *_ = resolve(tensor.producers[0], nests.of[tensor].index)
        if not (self.whole.is_input and self.whole.ndim == len(self.lengths)):
            raise ScheduleError(
                f"{tensor.name} stores a box, so it must be a TMA or CpAsync load of an input "
                f"that has {len(self.lengths)} dimensions."
            )
        strides = nests.arguments.globals[self.whole].strides
        self.order = sorted(range(len(strides)), key=lambda dim: strides[dim] == ONE)
        super().__init__(tensor, tensor.dtype, nests)

    def _allocate(self, dtype: torch.dtype, is_private: bool) -> Buffer:
        self.covered = [expr(self.lengths[dim]) for dim in self.order]
        return super()._allocate(dtype, is_private)

    def place(self, index: Sequence[Expr], slot: Expr = ZERO) -> Place:
        _, positions, exists = self.resolve(self.tensor.producers[0], index)
        space = self.nests.arguments.space(self.whole)
        zeroed = {less(x, space.extent(Dim(dim))) for dim, x in enumerate(positions)}  # as it loads
        valid = all_of(test for test in conjuncts(exists) if test not in zeroed)
        digits = [x % length for x, length in zip(positions, self.lengths, strict=True)]
        return replace(self._in_box(digits, slot), valid=valid)

    def _in_box(self, digits: Sequence[Expr], slot: Expr) -> Place:
        in_order, size = [digits[dim] for dim in self.order], self.buffer.dtype.itemsize
        offset, plain = tile_offsets(in_order, self.capacities, self.panel, size)
        start = slot * self.buffer.size
        return Place(self.buffer, start + offset, TRUE, start + plain)

    def box(self, positions: Index, sides: list[Var]) -> tuple[Index, list[Var], Place]:
        """From where the tile's sides lead: the same for the box's, and its place."""
        along = [self.nests.arguments.names.loop(length) for length in self.lengths]
        digits = [ZERO if side.limit == ONE else side.expr for side in along]
        corner = [x // length * length for x, length in zip(positions, self.lengths, strict=True)]
        if any(x.variables.intersection(sides) for x in corner):
            raise ScheduleError(
                f"{self.tensor} reads more of {self.whole.name} than an aligned box of "
                f"{self.lengths}."
            )
        index = tuple(start + digit for start, digit in zip(corner, digits, strict=True))
        place = self._in_box(digits, self.buffer.write_slot)
        return index, [along[dim] for dim in self.order if along[dim].limit != ONE], place
