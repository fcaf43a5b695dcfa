"""The tiling on Blackwell, where products lie in tensor memory and a thread owns a row.

    loader warp     TMA  -> rings in shared memory
    issuer warp     first products -> one or two accumulators
    four warps      prologues, into tensor memory; load a row; the rest of the fusion; store
    second issuer   second products, whose left operand has gone back into tensor memory

A kernel that streams may have two tiles of rows, each with its own four warps and its issuers, so
that one's exponentials run under the other's products. Where TMA cannot bring the operands, the
four warps issue the MMAs themselves.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from fuser.arch.targets import TENSOR_MEMORY_COLUMNS
from fuser.ir import primitives
from fuser.ir.graph.axes import Axis
from fuser.ir.graph.enums import LoadStoreOp, MemoryType, ParallelType
from fuser.ir.graph.operations import Reduce, function_of
from fuser.ir.graph.records import Node
from fuser.ir.primitives.fragments import MmaOptions
from fuser.scheduler.kinds import is_reduction, only_rearranges
from fuser.scheduler.tiled.moves import outer_count, put_in_order, put_last
from fuser.scheduler.tiled.structure import COLUMN, DEPTH, ROW, WIDTH, Operand, Structure
from fuser.scheduler.tiled.tiling import Tiling

ROWS = 128
_CHUNK = 32  # the columns that a thread loads at once
_FACTOR_STAGES = 2  # so that a prologue runs under the MMAs of the step before
_LONGEST_ROW = 128  # the floats that a thread can keep, beside what it needs to work on them
_SHORT_WORK = 12  # operations on each element; a masked softmax and its two products have so many


def column_tiles(structure: Structure, fixed: dict[str, int], groups: int) -> Iterator[int]:
    """The tiles along the columns for which registers and tensor memory suffice, widest first."""
    count, width = len(structure.firsts), fixed.get(WIDTH, 0)
    sums = (t for t in structure.followers if is_reduction(t) and t not in structure.seconds)
    if width > _LONGEST_ROW and any(structure.has(tensor, WIDTH) for tensor in sums):
        return
    rows_kept = count + (0 if COLUMN in fixed else _spare_rows(structure))
    for columns in [fixed[COLUMN]] if COLUMN in fixed else (256, 128, 64, 32):
        fits = not structure.streams or columns * rows_kept <= _LONGEST_ROW
        tile = {ROW: groups * ROWS, COLUMN: columns, DEPTH: fixed.get(DEPTH, 64), WIDTH: width}
        if fits and has_room(structure, tile, accumulators=1):
            yield columns


def _spare_rows(structure: Structure) -> int:
    """Registers for each column whose work draws random numbers, is long, or reads inputs."""
    if any(function_of(t) in ("uniform", "draw") for t in (*structure.followers, *structure.sides)):
        return 2
    work = [t for t in structure.followers if structure.has(t, COLUMN) and function_of(t)]
    loaded = structure.graph.live.reached_from(t for t in structure.graph.inputs if t.ndim)
    reads = sum(
        use.tensor not in structure.followers
        and use.tensor in loaded
        and COLUMN in structure.along(tensor, use)
        for tensor in structure.followers
        if not is_reduction(tensor)
        for use in tensor.operation.uses
    )
    return min(reads, 2) or int(len(work) > _SHORT_WORK)


def has_room(
    structure: Structure, tile: dict[str, int], accumulators: int, scale_bytes: Sequence[int] = ()
) -> bool:
    def factor(depth: int) -> int:
        return math.ceil(depth / 64) * 32

    first = max(tile[COLUMN], 32) * accumulators
    second = max(tile[WIDTH], 32) + factor(tile[COLUMN])
    prologues = sum(bool(x.in_registers) and x.is_factor for x in structure.operands)
    each = len(structure.firsts) * first + len(structure.seconds) * second
    each += prologues * factor(tile[DEPTH]) * (1 if structure.streams else _FACTOR_STAGES)
    scales = sum(math.ceil(size / ROWS / 32) * 32 for size in scale_bytes)
    return tile[ROW] // ROWS * each + scales <= TENSOR_MEMORY_COLUMNS


class LaneTiling(Tiling):
    def load_for_each_pass(self) -> None:
        """A sum that waits for its tile's maximum loads the tile again, in place of keeping it."""
        structure = self.structure
        for result in structure.results.values() if structure.passes_twice else ():
            chain = [result]
            while len(readers := chain[-1].consumers) == 1 and not is_reduction(readers[0]):
                chain += readers
            late = [
                x for x in readers if x in structure.graph.live.reached_from(structure.partials)
            ]
            if not (late := [x for x in late if x not in structure.partials]) or late == readers:
                continue
            for tensor in reversed(chain):
                late = [primitives.duplicate(tensor, late)]
                self.labels[late[0]] = self.labels[tensor]
                structure.followers.update(late)

    def make_mma(
        self,
        product: Node,
        tile: list[Axis],
        outer: int,
        across: str,
        down: str = ROW,
        sharers: int = 0,
    ) -> None:
        assert (down, sharers) == (ROW, 0), "only warpgroups' own MMAs accumulate in memory"
        macro, (rows, columns, depth) = self.macro(across, product), tile
        step, depth = primitives.split(product, depth, macro.shape[2])
        *group, rows = self._by_group(product, rows)
        put_in_order(product, [*group, step, rows, columns, depth], outer)
        primitives.parallelize(product, step, ParallelType.Unroll)
        primitives.configure_mma(product, macro)
        primitives.apply_mma_swizzle(product, MmaOptions(macro))
        primitives.set_memory_type(product, MemoryType.Tensor)
        if self.recipe.specializes and product in self.structure.seconds:
            primitives.specialize(product, "second issuer")
        elif self.recipe.specializes:
            primitives.specialize(product, "issuer")
            primitives.circular_buffer(product, self.recipe.accumulators)

    def _by_group(self, tensor: Node, rows: Axis) -> Sequence[Axis]:
        """The rows of one warpgroup, behind the axis of the warpgroups if there are several."""
        if self.recipe.groups[0] == 1:
            return [rows]
        group, rows = primitives.split(tensor, rows, ROWS)
        primitives.parallelize(tensor, group, ParallelType.TIDz)
        return group, rows

    def lay_out(self, tensor: Node, across: str, in_patches: bool) -> int:
        (rows, columns), outer = self.cut(tensor, across)
        *group, rows = self._by_group(tensor, rows)
        warp, row = primitives.split(tensor, rows, min(self.recipe.rows, ROWS) // 4)
        leading = [*group, warp]
        if in_patches:
            patch, columns = primitives.split(tensor, columns, self.patch_columns(across))
            leading.append(patch)
        # A row that stays in registers arrives at once, and leaves its accumulator free.
        is_kept = across == COLUMN and self.structure.seconds and not in_patches
        chunk = math.gcd(self.sizes[across], _LONGEST_ROW if is_kept else _CHUNK)
        step, columns = primitives.split(tensor, columns, chunk)
        if self.recipe.rows < ROWS:  # two threads share a row
            half, columns = primitives.split(tensor, columns, chunk // 2)
            put_in_order(tensor, [half, row], len(tensor.axes) - 2)
            row = primitives.merge(tensor, -2)
        others = [a for a in tensor.axes[outer:] if a not in (*leading, step, row, columns)]
        put_in_order(tensor, [*leading, step, *others, row, columns], outer)
        primitives.parallelize(tensor, warp, ParallelType.TIDy)
        primitives.parallelize(tensor, row, ParallelType.TIDx)
        return outer + len(leading)

    def add_factor(self, operand: Operand) -> Node:
        """A prologue's result goes to tensor memory, a whole step of it at once."""
        result = operand.in_registers[0]
        factor = primitives.cache_after(result, name=f"{result.name}_tile")
        primitives.set_memory_type(factor, MemoryType.Tensor)
        if self.recipe.specializes and not self.structure.streams:
            primitives.circular_buffer(factor, _FACTOR_STAGES)
        self.labels[factor] = self.labels[result]
        return factor

    def lay_out_factor(self, tensor: Node, operand: Operand) -> None:
        put_last(tensor, self.labels.get(tensor, operand.labels), operand.sides)
        warp, row = primitives.split(tensor, -2, ROWS // 4)
        primitives.parallelize(tensor, warp, ParallelType.TIDy)
        primitives.parallelize(tensor, row, ParallelType.TIDx)

    def add_patch(self, output: Node, by_tma: bool = True) -> Node:
        assert by_tma
        return primitives.cache_before(output, LoadStoreOp.Tma, name=f"{output.name}_patch")

    def pass_factors(self) -> list[Node]:
        passed = []
        for product in self.structure.seconds:
            assert isinstance(product.operation, Reduce)
            terms = (use.tensor for use in product.operation.terms)
            reader, factor = product, next(t for t in terms if t not in self.scheduled)
            while only_rearranges(factor):
                reader, factor = factor, factor.producers[0]
            if factor.memory is not MemoryType.Tensor:
                passed.append(self.pass_through(MemoryType.Tensor, factor, reader))
        return passed

    def finish(self, factors: list[Node]) -> None:
        loads = (load for product in self.structure.results for load in product.consumers)
        for tensor in (*loads, *factors):
            primitives.parallelize(tensor, -1, ParallelType.Vectorize)
        for tensor in factors:
            self.positions[tensor] = outer_count(tensor)
        for operand in (x for x in self.structure.operands if x.in_registers and x.is_factor):
            (factor,) = operand.in_registers[0].consumers
            self.lay_out_factor(factor, operand)
            primitives.reorder(factor, {-4: -2})  # the instructions' steps join their depth
            primitives.parallelize(factor, -2, ParallelType.Serial)
            primitives.parallelize(factor, primitives.merge(factor, -2), ParallelType.Vectorize)
