"""Cutting a tensor into tiles, and dealing a tile out to threads as 16 x 16 fragments.

This is all that depends on where the accumulators lie. Here they lie in registers.
"""

from __future__ import annotations

import math

from fuser.arch.mma import Issuer, Macro, MmaLayout, Operand, macro_named
from fuser.ir import primitives
from fuser.ir.algebra.partials import Level, Levels
from fuser.ir.graph.axes import Axis, Dim, split
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.enums import LoadStoreOp, MemoryType, ParallelType
from fuser.ir.graph.records import Graph, Node
from fuser.ir.primitives.fragments import MmaOptions
from fuser.scheduler.kinds import only_rearranges
from fuser.scheduler.tiled import formats
from fuser.scheduler.tiled.moves import outer_count, put_in_order
from fuser.scheduler.tiled.recipe import Tiled
from fuser.scheduler.tiled.structure import COLUMN, DEPTH, ROW, WIDTH, Structure


def swizzle_for(row_elements: int, itemsize: int = 2) -> int:
    """The widest panel, in bytes, that divides a row."""
    return next(width for width in (128, 64, 32, 16) if itemsize * row_elements % width == 0)


def patch_columns(recipe: Tiled, graph: Graph, across: str) -> int:
    sizes = (t.dtype.itemsize for n, t in enumerate(graph.outputs) if recipe.has_patches(n))
    share = recipe.tile[across] // (recipe.groups[1] if recipe.mma.issuer is Issuer.Warp else 1)
    return recipe.plain_patch or swizzle_for(share) // max([2, *sizes])


def levels_of(recipe: Tiled) -> Levels:
    """How `lay_out` deals the rows and the columns out to warps. Each warp's share is a piece."""
    rows, columns = [Level(recipe.rows)], [Level(recipe.columns)]
    if recipe.mma.sums_in_tensor_memory:
        rows.append(Level(recipe.rows // 4))
    else:
        rows.append(Level(recipe.rows // recipe.groups[0]))
    if recipe.mma.issuer is Issuer.Warpgroup:
        rows += [Level(64, is_apart=False), Level(16)]
    elif recipe.mma.issuer is Issuer.Warp:
        columns.append(Level(recipe.columns // recipe.groups[1]))
    return (recipe.dims[0], tuple(rows)), (recipe.dims[1], tuple(columns))


class Tiling:
    """A recipe on its way onto one fusion."""

    def __init__(self, recipe: Tiled, structure: Structure) -> None:
        self.recipe, self.structure, self.labels = recipe, structure, structure.labels
        self.sizes = recipe.tile
        # In a warpgroup, four warps work together on MMAs that read shared memory.
        self.has_warpgroups = recipe.mma.issuer is not Issuer.Warp
        # Such warpgroups have the same rows, and each a part of the columns and of the width.
        self.groups_across = recipe.groups[1] if self.has_warpgroups else 1
        self.positions: dict[Node, int] = {}  # at which each will be inlined
        self.scheduled: set[Node] = set()  # on their own, not as pointwise work

    def sides_of(self, label: str) -> list[str]:
        """The axes that make up one side of a tile, in the order that its operand has them."""
        if label != ROW or not self.recipe.packing:
            return [label]
        labels = next(x.labels for x in self.structure.operands if x.sides[0] == ROW)
        return sorted([ROW, self.recipe.packing.label], key=labels.index)

    def cut(
        self, tensor: Node, across: str, summed: str | None = None, down: str = ROW
    ) -> tuple[list[Axis], int]:
        """Split into tiles, and put their loops first. Gives the tile's axes and a loop count."""
        recipe, labels = self.recipe, self.labels[tensor]
        parts: dict[str, tuple[Axis, Axis]] = {}
        for label in (down, across, *([summed] if summed else [])):
            whole, span = Dim(labels.index(label)), recipe.spans[label]
            parts[label] = split(whole, span)
            if whole in tensor.axes:  # the rows of an accumulated sum are split already
                primitives.split(tensor, whole, span)
        batch: list[Axis] = [Dim(labels.index(label)) for label in self.structure.batch]
        if packing := recipe.packing:
            place = self.structure.batch.index(packing.label)
            batch[place], entries = primitives.split(tensor, batch[place], packing.count)
            inner = {ROW: parts[ROW][1], packing.label: entries}
            put_in_order(tensor, [inner[label] for label in self.sides_of(ROW)])
            parts[ROW] = parts[ROW][0], primitives.merge(tensor, 0)
        outer = {label: outer for label, (outer, _) in parts.items()}
        ranks: list[Axis] = []
        for label in (x for x in self.structure.owned if recipe.together(x) > 1):
            outer[label], rank = primitives.split(tensor, outer[label], recipe.together(label))
            ranks.append(rank)
        if len(ranks) > 1:
            put_in_order(tensor, ranks[::-1] if recipe.mma.blocks > 1 else ranks)  # pairs by rows
            ranks = [primitives.merge(tensor, 0)]
        owned = (ROW,) if recipe.row_blocks else self.structure.owned
        tiles = [outer.pop(label) for label in owned]
        loops = [*ranks, *(outer[label] for label in (COLUMN, WIDTH, DEPTH) if label in outer)]
        put_in_order(tensor, [*batch, *tiles, *loops, *(inner for _, inner in parts.values())])
        if recipe.last_rows_first:
            primitives.reverse(tensor, len(batch))
        if COLUMN in owned:
            primitives.merge(tensor, len(batch), recipe.band)
        first = 1 if self.structure.segments else 0  # each segment has its own number of tiles
        for number in range(first, len(batch)):
            is_banded = COLUMN not in owned and number == len(batch) - 1
            primitives.merge(tensor, first, recipe.band if is_banded else 1)
        if first:
            primitives.merge(tensor, 0)
        primitives.parallelize(tensor, 0, recipe.blocks)
        for axis in ranks:
            primitives.parallelize(tensor, axis, ParallelType.Cluster)
        if WIDTH in recipe.owned and WIDTH in outer:  # the scores lack it, so each block has all
            kind = ParallelType.Cluster if WIDTH in recipe.cluster else ParallelType.BIDy
            primitives.parallelize(tensor, outer[WIDTH], kind)
        return [inner for _, inner in parts.values()], 1 + len(loops)

    def macro(self, across: str, product: Node, sharers: int = 0) -> Macro:
        """The widest that the tile, or one share of it, has room for."""
        mma = formats.mma_for(self.recipe.mma, product)
        most = self.sizes[across] // (sharers or self.groups_across)
        most = formats.run_columns(most) if formats.longest_run(mma, product) else most
        fitting = (x for x in mma.macros if x[0] <= self.recipe.rows and x[1] <= most)
        return macro_named(mma.family, *max(fitting))

    def among_groups(
        self,
        tensor: Node,
        rows: Axis,
        columns: Axis,
        across: str,
        down: str = ROW,
        sharers: int = 0,
    ) -> list[Axis]:
        """The axis for TIDz, and the rows and columns of one group. `sharers` divide the latter."""
        if (sharers := sharers or self.groups_across) > 1:
            share = self.sizes[across] // sharers
            group, columns = primitives.split(tensor, columns, share)
        else:
            group, rows = primitives.split(tensor, rows, self.sizes[down] // self.recipe.groups[0])
        return [group, rows, columns]

    def tile_product(self, product: Node) -> int:
        """Gives the number of its loops over tiles."""
        is_first = product in self.structure.firsts
        across, summed = (COLUMN, DEPTH) if is_first else (WIDTH, COLUMN)
        tile, outer = self.cut(product, across, summed)
        self.make_mma(product, tile, outer, across)
        self.positions[product] = outer - (1 if is_first else 2)
        self.scheduled.add(product)
        return outer

    def make_mma(
        self,
        product: Node,
        tile: list[Axis],
        outer: int,
        across: str,
        down: str = ROW,
        sharers: int = 0,
    ) -> None:
        recipe, macro, (rows, columns, depth) = (
            self.recipe,
            self.macro(across, product, sharers),
            tile,
        )
        group, rows, columns = self.among_groups(product, rows, columns, across, down, sharers)
        threads = [group]
        if not self.has_warpgroups:
            warp, columns = primitives.split(
                product, columns, self.sizes[across] // recipe.groups[1]
            )
            threads.append(warp)
        row_steps, rows = primitives.split(product, rows, macro.shape[0])
        column_steps, columns = primitives.split(product, columns, macro.shape[1])
        depth_steps, depth = primitives.split(product, depth, macro.shape[2])
        steps, run = (
            [depth_steps, row_steps, column_steps],
            formats.longest_run(recipe.mma, product),
        )
        if run:  # it is the innermost loop along the depth, and a warpgroup takes one macro's sums
            count = math.gcd(run // macro.shape[2], product.space.extent(depth_steps).constant)
            runs, depth_steps = primitives.split(product, depth_steps, count)
            primitives.parallelize(product, runs, ParallelType.Unroll)
            steps = [runs, row_steps, column_steps]
            steps.insert(3 if self.has_warpgroups else 1, depth_steps)
        put_in_order(product, [*threads, *steps, rows, columns, depth], outer)
        for axis, kind in zip(threads, (ParallelType.TIDz, ParallelType.TIDy), strict=False):
            primitives.parallelize(product, axis, kind)
        primitives.parallelize(product, depth_steps, ParallelType.Unroll)
        loads = zip(self.structure.operands, recipe.loads, strict=True)
        majors = {
            o.sides[0]: load.is_k_major or load.transposes
            for o, load in loads
            if product in o.products
        }
        layout = MmaLayout.of(
            a_is_k_major=majors.get(down, True), b_is_k_major=majors.get(across, True)
        )
        primitives.configure_mma(product, macro, layout)
        primitives.apply_mma_swizzle(product, MmaOptions(macro, layout))
        is_awaited = product in self.structure.firsts and (
            self.structure.seconds or DEPTH in recipe.bounded
        )
        is_added_at_once = run and not formats.is_in_pairs(product)
        if recipe.overlaps and not (is_awaited or is_added_at_once):
            primitives.overlap(product)
        if recipe.takes_turns:
            primitives.take_turns(product, recipe.teams)

    def lay_out(self, tensor: Node, across: str, in_patches: bool) -> int:
        """Spread a tile over the threads. Gives the number of axes outside one patch."""
        (rows, columns), outer = self.cut(tensor, across)
        group, rows, columns = self.among_groups(tensor, rows, columns, across)
        if self.has_warpgroups:
            slab, rows = primitives.split(tensor, rows, 64)
            warp, rows = primitives.split(tensor, rows, 16)
            leading = [group, slab, warp]
        else:
            share = self.sizes[across] // self.recipe.groups[1]
            warp, columns = primitives.split(tensor, columns, share)
            slab, rows = primitives.split(tensor, rows, 16)
            leading = [group, warp, slab]
        if self.recipe.stages_patches:
            stage, columns = primitives.split(tensor, columns, self.recipe.staged[0].columns)
            leading.insert(0, stage)
        if in_patches:
            patch, columns = primitives.split(tensor, columns, self.patch_columns(across))
            leading.append(patch)
        is_factor = across == COLUMN and any(map(formats.is_in_pairs, self.structure.seconds))
        macro = (
            macro_named("AdaInPairs", 16, 16, 32) if is_factor else macro_named("Ampere", 16, 16)
        )
        step, columns = primitives.split(tensor, columns, macro.shape[2])
        others = [a for a in tensor.axes[outer:] if a not in (*leading, step, rows, columns)]
        put_in_order(tensor, [*leading, step, *others, rows, columns], outer)
        primitives.parallelize(tensor, group, ParallelType.TIDz)
        primitives.parallelize(tensor, warp, ParallelType.TIDy)
        if self.recipe.mma.has_quad_pairs:
            primitives.apply_mma_swizzle(
                tensor, MmaOptions(self.macro(across, self.structure.firsts[0]))
            )
        else:
            primitives.apply_mma_swizzle(tensor, MmaOptions(macro, operand=Operand.A))
        return outer + len(leading)

    def patch_columns(self, across: str) -> int:
        return patch_columns(self.recipe, self.structure.graph, across)

    def add_patch(self, output: Node, by_tma: bool = True) -> Node:
        store = LoadStoreOp.Tma if by_tma else None
        patch = primitives.cache_before(output, store, name=f"{output.name}_patch")
        if output.dtype in HALF_TYPES and (by_tma or self.has_warpgroups):
            primitives.copy_with(patch, LoadStoreOp.StMatrix)
        return patch

    def pass_factors(self) -> list[Node]:
        """Copy what the second products multiply to where their MMAs can read it.

        Registers will do, unless other warpgroups hold some columns, or on Volta, whose
        accumulators are not laid out as its operands.
        """
        passed, is_elsewhere = [], self.recipe.mma.has_quad_pairs or self.groups_across > 1
        for product in self.structure.seconds if is_elsewhere else ():
            reader, factor = product, self.structure.factor_of(product)
            while self.has_warpgroups and only_rearranges(factor):
                reader, factor = factor, factor.producers[0]
            passed.append(self.pass_through(MemoryType.Shared, factor, reader))
        return passed

    def pass_through(self, memory: MemoryType, factor: Node, reader: Node) -> Node:
        passed = primitives.cache_after(factor, uses=[reader], name=f"{factor.name}_tile")
        primitives.set_memory_type(passed, memory)
        self.labels[passed] = self.labels[factor]
        return passed

    def finish(self, factors: list[Node]) -> None:
        """Whatever must wait until the pointwise work is laid out."""
        for tile in factors if self.has_warpgroups else ():
            last = [self.labels[tile].index(label) for label in (*self.sides_of(ROW), COLUMN)]
            order = [dim for dim in range(tile.ndim) if dim not in last] + last
            primitives.set_storage(tile, order, swizzle_for(self.recipe.columns))
            primitives.copy_with(tile, LoadStoreOp.StMatrix)
            primitives.parallelize(tile, -1, ParallelType.Vectorize)
            self.positions[tile] = outer_count(tile)
