"""The tiled schedule on Blackwell, where products lie in tensor memory and a thread owns a row.

    loader warp     TMA  -> rings in shared memory
    issuer warp     first products -> two accumulators
    four warps      load a row, 32 columns at a time; the rest of the fusion; store

A second product's left operand goes back into tensor memory, and the four warps issue that MMA
themselves, as they issue all of them when TMA cannot bring the operands.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fuser.arch.mma import Macro, macro_named
from fuser.arch.targets import TENSOR_MEMORY_COLUMNS
from fuser.ir.enums import LoadStoreOp, MemoryType, ParallelType
from fuser.ir.fragments import MmaOptions
from fuser.ir.fusion import Fusion
from fuser.ir.operations import Reduce
from fuser.ir.tensor import Tensor
from fuser.scheduler.moves import (
    bind,
    outer_count,
    put_in_order,
    split_axis,
)
from fuser.scheduler.tiled_steps import (
    Load,
    Steps,
    Tiled,
    swizzle_for,
)
from fuser.scheduler.tiled_structure import (
    COLUMN,
    DEPTH,
    ROW,
    WIDTH,
    Structure,
    function_of,
    only_rearranges,
    roll_softmax,
    varying_dims,
)

ROWS = 128
_CHUNK = 32  # the columns that a thread loads at once
_LONGEST_ROW = 128  # the floats that a thread can keep, beside what it needs to work on them
_SHORT_WORK = 12  # operations on each element; a masked softmax and its two products have so many


@dataclass(frozen=True)
class InTensorMemory(Tiled):
    accumulators: int = 1  # of each first product; more than one needs a warp that issues

    def apply(self, fusion: Fusion) -> None:
        roll_softmax(fusion, self.columns, self.slack)
        _LaneSteps(self, Structure(fusion, *self.dims)).run()


def column_tiles(structure: Structure, fixed: dict[str, int]) -> Iterator[int]:
    """The tiles along the columns for which registers and tensor memory suffice, widest first."""
    count, width = len(structure.firsts), fixed.get(WIDTH, 0)
    sums = [t for t in structure.followers if isinstance(t._operation, Reduce)]
    if width > _LONGEST_ROW and any(
        structure.has(t, WIDTH) for t in sums if t not in structure.seconds
    ):
        return
    rows_kept = count + (0 if COLUMN in fixed else _spare_rows(structure))
    for columns in [fixed[COLUMN]] if COLUMN in fixed else (256, 128, 64, 32):
        fits = not structure.streams or columns * rows_kept <= _LONGEST_ROW
        if fits and _columns_needed(structure, columns, width, 1) <= TENSOR_MEMORY_COLUMNS:
            yield columns


def _spare_rows(structure: Structure) -> int:
    """Registers for each column whose work draws random numbers, is long, or reads inputs."""
    if any(function_of(t) == "uniform" for t in (*structure.followers, *structure.sides)):
        return 2
    work = [t for t in structure.followers if structure.has(t, COLUMN) and function_of(t)]
    graph = structure.fusion._live
    reads = sum(
        use.tensor not in structure.followers
        and any(t.is_input and t.ndim for t in (use.tensor, *graph.ancestors(use.tensor)))
        and COLUMN in {structure.labels[tensor][d] for d in varying_dims(use) if d is not None}
        for tensor in structure.followers
        if not isinstance(tensor._operation, Reduce)
        for use in tensor._operation.uses
    )
    return min(reads, 2) or int(len(work) > _SHORT_WORK)


def _columns_needed(structure: Structure, columns: int, width: int, accumulators: int) -> int:
    second = max(width, 32) + math.ceil(columns / 64) * 32
    return len(structure.firsts) * max(columns, 32) * accumulators + len(structure.seconds) * second


def fitted(
    structure: Structure,
    dims: tuple[int, int],
    tile: dict[str, int],
    bounded: tuple[str, ...],
    loads: Sequence[Load],
    stores: tuple[bool, ...],
    room: int,
) -> InTensorMemory | None:
    """The plan with as many stages as `room` bytes of shared memory hold, if two fit."""
    streams, operands = structure.streams, structure.operands
    room -= sum(stores) * swizzle_for(tile[WIDTH if streams else COLUMN]) * ROWS * 2
    sizes = [2 * math.prod(tile[side] for side in operand.sides) for operand in operands]
    stays = [streams and DEPTH in bounded and operand.sides[0] == ROW for operand in operands]
    resident = sum(size for size, stay in zip(sizes, stays, strict=True) if stay)
    all_tma = all(load.instruction is LoadStoreOp.Tma for load in loads)
    stages = min(6 if all_tma else 2, (room - resident) // (sum(sizes) - resident))
    if stages < 2:
        return None
    has_room = _columns_needed(structure, tile[COLUMN], tile[WIDTH], 2) <= TENSOR_MEMORY_COLUMNS
    return InTensorMemory(
        "Blackwell",
        dims,
        rows=tile[ROW],
        columns=tile[COLUMN],
        depth=tile[DEPTH],
        width=tile[WIDTH],
        groups=(1, 1),
        loads=tuple(
            replace(load, stages=1 if stay else stages)
            for load, stay in zip(loads, stays, strict=True)
        ),
        stores_by_tma=stores,
        bounded=bounded,
        specializes=all_tma,
        overlaps=all_tma and bool(structure.seconds) and COLUMN not in bounded,
        accumulators=1 + (all_tma and has_room),
    )


class _LaneSteps(Steps):
    plan: InTensorMemory

    def __init__(self, plan: InTensorMemory, structure: Structure) -> None:
        super().__init__(plan, structure)
        self.is_hopper = True  # as there, four warps work together and MMAs read shared memory

    def macro(self, across: str) -> Macro:
        return macro_named("Blackwell", ROWS, self.sizes[across])

    def tile_product(self, product: Tensor) -> int:
        is_first = product in self.structure.firsts
        across, summed = (COLUMN, DEPTH) if is_first else (WIDTH, COLUMN)
        macro = self.macro(across)
        (rows, columns, depth), outer = self.cut(product, across, summed)
        step, depth = split_axis(product, depth, macro.shape[2])
        put_in_order(product, [step, rows, columns, depth], outer)
        bind(product, step, ParallelType.Unroll)
        product.configure_mma(macro)
        product.apply_mma_swizzle(MmaOptions(macro))
        product.set_memory_type(MemoryType.Tensor)
        if is_first and self.plan.specializes:
            product.specialize("issuer")
            product.circular_buffer(self.plan.accumulators)
        if self.plan.overlaps and not is_first:
            product.overlap()
        self.inlines[product] = outer - (1 if is_first else 2)
        self.staged.add(product)
        return outer

    def lay_out(self, tensor: Tensor, across: str, in_patches: bool) -> int:
        (rows, columns), outer = self.cut(tensor, across)
        warp, row = split_axis(tensor, rows, ROWS // 4)
        leading = [warp]
        if in_patches:
            patch, columns = split_axis(tensor, columns, self.patch_columns(across))
            leading.append(patch)
        step, columns = split_axis(tensor, columns, math.gcd(self.sizes[across], _CHUNK))
        others = [a for a in tensor._axes[outer:] if a not in (*leading, step, row, columns)]
        put_in_order(tensor, [*leading, step, *others, row, columns], outer)
        bind(tensor, warp, ParallelType.TIDy)
        bind(tensor, row, ParallelType.TIDx)
        return outer + len(leading)

    def add_patch(self, output: Tensor) -> Tensor:
        return output.cache_before(LoadStoreOp.Tma)

    def schedule_fragments(self, patches: dict[Tensor, Tensor]) -> None:
        factors = dict.fromkeys(map(self.pass_through_lanes, self.structure.seconds))
        super().schedule_fragments(patches)
        for tensor in (*self.structure.results.values(), *factors):
            tensor.axis(-1).parallelize(ParallelType.Vectorize)
        for tensor in factors:
            self.inlines[tensor] = outer_count(tensor)

    def pass_through_lanes(self, product: Tensor) -> Tensor:
        """Gives the copy in tensor memory of the operand that earlier products lead to."""
        assert isinstance(product._operation, Reduce)
        terms = (use.tensor for use in product._operation.terms)
        reader, factor = product, next(t for t in terms if t not in self.staged)
        while only_rearranges(factor):
            reader, factor = factor, factor.producers[0]
        if factor._memory is MemoryType.Tensor:
            return factor
        passed = factor.cache_after(uses=[reader])
        passed.set_memory_type(MemoryType.Tensor)
        self.labels[passed] = self.labels[factor]
        return passed
