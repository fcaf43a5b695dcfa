"""Cutting a tensor into tiles, and dealing a tile out to threads as 16 x 16 fragments.

This is all that depends on where the accumulators lie. Here they lie in registers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fuser.arch.mma import Macro, MmaLayout, Operand, macro_named
from fuser.ir.axes import Axis, Dim
from fuser.ir.enums import LoadStoreOp, MemoryType, ParallelType
from fuser.ir.fragments import MmaOptions
from fuser.ir.operations import Reduce
from fuser.ir.tensor import Tensor
from fuser.scheduler.tiled.moves import bind, put_in_order, split_axis
from fuser.scheduler.tiled.structure import COLUMN, DEPTH, ROW, WIDTH, Structure

if TYPE_CHECKING:
    from fuser.scheduler.tiled.recipe import Tiled


def swizzle_for(row_elements: int) -> int:
    """The widest panel, in bytes, that divides a row of 16-bit elements."""
    return next(width for width in (128, 64, 32, 16) if 2 * row_elements % width == 0)


class Tiling:
    """A recipe on its way onto one fusion."""

    def __init__(self, recipe: Tiled, structure: Structure) -> None:
        self.recipe, self.structure, self.labels = recipe, structure, structure.labels
        self.sizes = {
            ROW: recipe.rows,
            COLUMN: recipe.columns,
            DEPTH: recipe.depth,
            WIDTH: recipe.width,
        }
        # In a warpgroup, four warps work together on MMAs that read shared memory.
        self.has_warpgroups = recipe.family in ("Hopper", "Blackwell")
        self.is_volta = recipe.family == "Volta"
        self.positions: dict[Tensor, int] = {}  # at which each will be inlined
        self.scheduled: set[Tensor] = set()  # on their own, not as pointwise work

    def cut(self, tensor: Tensor, across: str, summed: str | None = None) -> tuple[list[Axis], int]:
        """Split into tiles, and put their loops first. Gives the tile's axes and a loop count."""
        recipe, labels, streams = self.recipe, self.labels[tensor], self.structure.streams
        parts = {
            label: split_axis(tensor, Dim(labels.index(label)), self.sizes[label])
            for label in (ROW, across, *([summed] if summed else []))
        }
        batch = [Dim(labels.index(label)) for label in self.structure.batch]
        outer = {label: outer for label, (outer, _) in parts.items()}
        pair: list[Axis] = []
        if recipe.cluster:
            outer[recipe.cluster], *pair = split_axis(tensor, outer[recipe.cluster], 2)
        tiles = [outer.pop(label) for label in ([ROW] if streams else [ROW, COLUMN])]
        loops = [*pair, *(outer[label] for label in (COLUMN, WIDTH, DEPTH) if label in outer)]
        put_in_order(tensor, [*batch, *tiles, *loops, *(inner for _, inner in parts.values())])
        if recipe.last_rows_first:
            tensor.reverse(len(batch))
        if not streams:
            tensor.merge(len(batch), recipe.band)
        for number in range(len(batch)):
            tensor.merge(0, recipe.band if streams and number == len(batch) - 1 else 1)
        tensor.axis(0).parallelize(recipe.blocks)
        for axis in pair:
            bind(tensor, axis, ParallelType.Cluster)
        return [inner for _, inner in parts.values()], 1 + len(loops)

    def macro(self, across: str) -> Macro:
        if self.has_warpgroups:
            return macro_named("Hopper", 64, self.sizes[across])
        return macro_named(self.recipe.family, 16, 16, 4 if self.is_volta else 16)

    def tile_product(self, product: Tensor) -> int:
        """Gives the number of its loops over tiles."""
        is_first = product in self.structure.firsts
        across, summed = (COLUMN, DEPTH) if is_first else (WIDTH, COLUMN)
        tile, outer = self.cut(product, across, summed)
        self.make_mma(product, tile, outer, across)
        self.positions[product] = outer - (1 if is_first else 2)
        self.scheduled.add(product)
        return outer

    def make_mma(self, product: Tensor, tile: list[Axis], outer: int, across: str) -> None:
        recipe, macro, (rows, columns, depth) = self.recipe, self.macro(across), tile
        group, rows = split_axis(product, rows, recipe.rows // recipe.groups[0])
        threads = [group]
        if not self.has_warpgroups:
            warp, columns = split_axis(product, columns, self.sizes[across] // recipe.groups[1])
            threads.append(warp)
        row_steps, rows = split_axis(product, rows, macro.shape[0])
        column_steps, columns = split_axis(product, columns, macro.shape[1])
        depth_steps, depth = split_axis(product, depth, macro.shape[2])
        steps = [depth_steps, row_steps, column_steps]
        put_in_order(product, [*threads, *steps, rows, columns, depth], outer)
        for axis, kind in zip(threads, (ParallelType.TIDz, ParallelType.TIDy), strict=False):
            bind(product, axis, kind)
        bind(product, depth_steps, ParallelType.Unroll)
        loads = zip(self.structure.operands, recipe.loads, strict=True)
        majors = {o.sides[0]: load.is_k_major for o, load in loads if product in o.products}
        layout = MmaLayout("NT"[majors.get(ROW, True)] + "TN"[majors[across]])
        product.configure_mma(macro, layout)
        product.apply_mma_swizzle(MmaOptions(macro, layout))
        if recipe.overlaps and not (product in self.structure.firsts and self.structure.streams):
            product.overlap()
        if recipe.takes_turns:
            product.take_turns(recipe.teams)

    def lay_out(self, tensor: Tensor, across: str, in_patches: bool) -> int:
        """Spread a tile over the threads. Gives the number of axes outside one patch."""
        row_groups, column_groups = self.recipe.groups
        (rows, columns), outer = self.cut(tensor, across)
        group, rows = split_axis(tensor, rows, self.recipe.rows // row_groups)
        if self.has_warpgroups:
            slab, rows = split_axis(tensor, rows, 64)
            warp, rows = split_axis(tensor, rows, 16)
            leading = [group, slab, warp]
        else:
            warp, columns = split_axis(tensor, columns, self.sizes[across] // column_groups)
            slab, rows = split_axis(tensor, rows, 16)
            leading = [group, warp, slab]
        if in_patches:
            patch, columns = split_axis(tensor, columns, self.patch_columns(across))
            leading.append(patch)
        step, columns = split_axis(tensor, columns, 16)
        others = [a for a in tensor._axes[outer:] if a not in (*leading, step, rows, columns)]
        put_in_order(tensor, [*leading, step, *others, rows, columns], outer)
        bind(tensor, group, ParallelType.TIDz)
        bind(tensor, warp, ParallelType.TIDy)
        if self.is_volta:
            tensor.apply_mma_swizzle(MmaOptions(self.macro(across)))
        else:
            tensor.apply_mma_swizzle(MmaOptions(macro_named("Ampere", 16, 16), operand=Operand.A))
        return outer + len(leading)

    def patch_columns(self, across: str) -> int:
        return swizzle_for(self.sizes[across]) // 2

    def add_patch(self, output: Tensor) -> Tensor:
        patch = output.cache_before(LoadStoreOp.Tma, name=f"{output.name}_patch")
        patch.copy_with(LoadStoreOp.StMatrix)
        return patch

    def pass_factors(self) -> list[Tensor]:
        """Copy what the second products multiply to where their MMAs can read it.

        Registers will do, except on Volta, whose accumulators are not laid out as its operands.
        """
        passed = []
        for product in self.structure.seconds if self.is_volta else ():
            assert isinstance(product._operation, Reduce)
            terms = (use.tensor for use in product._operation.terms)
            (factor,) = filter(self.structure.followers.__contains__, terms)
            passed.append(self.pass_through(MemoryType.Shared, factor, product))
        return passed

    def pass_through(self, memory: MemoryType, factor: Tensor, reader: Tensor) -> Tensor:
        passed = factor.cache_after(uses=[reader], name=f"{factor.name}_tile")
        passed.set_memory_type(memory)
        self.labels[passed] = self.labels[factor]
        return passed

    def finish(self, factors: list[Tensor]) -> None:
        """Whatever must wait until the pointwise work is laid out."""
