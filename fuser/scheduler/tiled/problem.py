"""A fusion's structure together with one call: its sizes, and what the hardware can load."""

from __future__ import annotations

import math
from functools import cached_property

from fuser.arch.targets import Target
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.enums import LoadStoreOp
from fuser.ir.graph.operations import Window, function_of
from fuser.ir.graph.sameness import is_real
from fuser.ir.index.expr import Var
from fuser.scheduler.call import Call
from fuser.scheduler.tiled import recomputing
from fuser.scheduler.tiled.recipe import Load
from fuser.scheduler.tiled.structure import COLUMN, DEPTH, WIDTH, Operand, Structure

WIDEST = 256  # the most columns of one accumulator


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def misalignment(row_elements: int) -> int:
    """0 if rows start on cache lines, 1 if on sectors, else 2."""
    return bool(row_elements % 64) + bool(row_elements % 16)


def has_fragment_prologues(target: Target) -> bool:
    return target.has_ldmatrix and "Blackwell" not in target.families


class Problem:
    def __init__(self, structure: Structure, call: Call) -> None:
        self.structure, self.call, self.target = structure, call, call.target
        self.sizes = {
            label: call.size(structure.graph, e) for label, e in structure.extents.items()
        }
        self.family = [f for f in self.target.families if f != "Blackwell"][-1]
        self.is_hopper = self.family == "Hopper"
        self.has_prologue = any(operand.in_registers for operand in structure.operands)
        self.recomputes = recomputing.recomputes(structure)
        self.batch = math.prod(self.sizes.get(label, 1) for label in structure.batch)

    def whole(self, label: str) -> int | None:
        """The tile that holds a whole dimension, if one can. Symbolic extents have few classes."""
        extents = {
            product.space.dimensions[labels.index(label)].extent
            for product in self.structure.products
            if label in (labels := self.structure.labels[product])
        }
        size = max(self.call.size(self.structure.graph, extent) for extent in extents)
        if size > WIDEST or not all(e.value or isinstance(e.atom, Var) for e in extents):
            return None
        if any(extent.value is None for extent in extents):
            return max(64, 1 << (size - 1).bit_length())
        return 16 if size <= 16 else ceil_div(size, 32) * 32

    @cached_property
    def epilogue(self) -> int:
        """About how many instructions follow the products, for each element."""
        return sum(function_of(t) not in ("", "product", "cast") for t in self.structure.followers)

    @cached_property
    def misalignment(self) -> int:
        inputs = dict(zip(self.structure.graph.inputs, self.call.inputs, strict=True))
        layouts = [inputs[o.root] for o in self.structure.operands if o.root in inputs]
        return max((misalignment(s) for x in layouts for s in x.strides if s > 64), default=0)

    def repeated_factors(self, fixed: dict[str, int]) -> dict[int, int]:
        """Those whose one tile can serve both products."""
        can_share = self.is_hopper and DEPTH in fixed and fixed[DEPTH] == fixed.get(WIDTH)
        return recomputing.repeated_factors(self.structure) if can_share else {}

    def loads(self, has_tma: bool) -> list[Load]:
        return [self._load(operand, has_tma) for operand in self.structure.operands]

    def all_by_tma(self, has_tma: bool) -> bool:
        return all(load.instruction is LoadStoreOp.Tma for load in self.loads(has_tma))

    def _load(self, operand: Operand, has_tma: bool) -> Load:
        root, (free, summed) = operand.root, operand.sides
        if is_window := isinstance(root.operation, Window) and root.producers[0].is_input:
            root = root.producers[0]
        sources = [root] if root.is_input else [
            use.tensor for tensor in operand.prologue for use in tensor.operation.uses
            if use.tensor.is_input and use.tensor.shape == root.shape
        ]  # fmt: skip
        places = [operand.labels.index(label) for label in (free, summed)]
        is_k_major, instruction = places[1] > places[0], None
        if sources:
            layout = self.call.inputs[self.structure.graph.inputs.index(sources[0])]
            across, along = (layout.strides[place] or math.inf for place in places)
            is_k_major = along < across or (along == across and is_k_major)
            strides = [s for dim, s in enumerate(layout.strides) if is_real(root, dim) and s]
            is_aligned = layout.alignment == 16 and [s for s in strides if s % 8] == [1]
            is_box = not (
                is_window and layout.strides[operand.root.operation.uses[0].dims.index(None)] == 1
            )
            is_box &= min(across, along) == 1 and max(across, along) < 2**39 and len(strides) <= 5
            if root.is_input and has_tma and is_aligned and is_box:
                instruction = LoadStoreOp.Tma
        if not instruction and not operand.prologue and self.target.has_cp_async:
            instruction = LoadStoreOp.CpAsync
        return Load(instruction, is_k_major, 1)

    def stores_by_tma(self, tile: dict[str, int], has_tma: bool) -> tuple[bool, ...]:
        structure, across = self.structure, WIDTH if self.structure.streams else COLUMN
        return tuple(
            has_tma
            and output.dtype in HALF_TYPES
            and structure.labels[output][-1:] == (across,)
            and structure.has(output, across)
            and self.sizes[across] % 8 == 0
            and tile[across] % 32 == 0
            and output.ndim <= 5
            and not output.consumers
            for output in structure.graph.outputs
        )
