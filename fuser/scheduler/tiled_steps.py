"""The schedule of a tiled kernel, as calls of primitives.

Every tensor begins with one axis over all tiles, bound to blocks, and if the kernel streams, with
the loop over columns. Behind those, results of products and all pointwise work lie in registers as
16 x 16 fragments, and operands pass through swizzled tiles in shared memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from fuser.arch.mma import Macro, MmaLayout, Operand, macro_named
from fuser.ir.axes import Axis, Dim
from fuser.ir.enums import LoadStoreOp, MemoryType, ParallelType
from fuser.ir.fragments import MmaOptions
from fuser.ir.fusion import HALF_TYPES, Fusion
from fuser.ir.operations import Copy, Reduce
from fuser.ir.tensor import Tensor
from fuser.scheduler import tiled_structure
from fuser.scheduler.moves import (
    bind,
    connected,
    inline,
    outer_count,
    put_in_order,
    split_axis,
    vectorize_copy,
)
from fuser.scheduler.tiled_structure import (
    COLUMN,
    DEPTH,
    ROW,
    WIDTH,
    Structure,
    function_of,
    is_source,
    roll_softmax,
    varying_dims,
)

SLACK = 8.0


@dataclass(frozen=True)
class Load:
    """How one operand reaches shared memory."""

    instruction: LoadStoreOp | None
    is_k_major: bool
    stages: int
    same_as: int | None = None  # the operand whose tile it reads, in place of one of its own


@dataclass(frozen=True)
class Tiled:
    """Every decision of a tiled kernel. Each optimisation can be left out on its own."""

    family: str  # of the MMA macros
    dims: tuple[int, int]  # of the first product: its rows and its columns
    rows: int  # these four are the tile
    columns: int
    depth: int
    width: int
    groups: tuple[int, int]  # of threads, along rows and along columns: warps, or warpgroups
    loads: tuple[Load, ...]
    stores_by_tma: tuple[bool, ...]
    bounded: tuple[str, ...] = ()  # the labels whose whole extent fits one tile
    blocks: ParallelType = ParallelType.BIDx
    band: int = 1  # so many rows of tiles, or batch entries if it streams, advance together
    last_rows_first: bool = False
    specializes: bool = False
    overlaps: bool = False
    patch_stages: int = 2  # a patch is the 16 rows by up to 64 columns that a warp stores at once
    takes_turns: bool = False
    teams: int = 1
    cluster: str | None = None  # the label along which two blocks pair up
    rows_in_registers: bool = False  # an operand that stays is read from shared memory once
    prologue_in_registers: bool = False
    staged_inputs: tuple[int, ...] = ()  # values of a column that arrive by TMA, by input number
    slack: float = SLACK

    def apply(self, fusion: Fusion) -> None:
        roll_softmax(fusion, self.columns, self.slack)
        Steps(self, Structure(fusion, *self.dims, self.prologue_in_registers)).run()


def swizzle_for(row_elements: int) -> int:
    return next(width for width in (128, 64, 32, 16) if 2 * row_elements % width == 0)


class Steps:
    def __init__(self, plan: Tiled, structure: Structure) -> None:
        self.plan, self.structure, self.labels = plan, structure, structure.labels
        self.sizes = {ROW: plan.rows, COLUMN: plan.columns, DEPTH: plan.depth, WIDTH: plan.width}
        self.is_hopper, self.is_volta = plan.family == "Hopper", plan.family == "Volta"
        self.products = [*structure.firsts, *structure.seconds]
        self.inlines: dict[Tensor, int] = {}
        self.column_caches: list[Tensor] = []  # in registers, of the plan's staged inputs
        self.staged: set[Tensor] = set()  # scheduled on their own, not as fragments

    def run(self) -> None:
        fusion = self.structure.fusion
        for label in self.plan.bounded:
            for product in (p for p in self.products if label in self.labels[p]):
                product.bound(self.labels[product].index(label), self.sizes[label])
        loaded = self.loaded_operands()
        tiles = [self.add_copies(*each) for each in loaded]
        self.cache_side_inputs()
        patches = {}
        for output, by_tma in zip(fusion.outputs, self.plan.stores_by_tma, strict=True):
            if by_tma:
                patches[output] = self.add_patch(output)
        depths = {product: self.tile_product(product) for product in self.products}
        for (operand, load), (tile, fragments) in zip(loaded, tiles, strict=True):
            self.schedule_operand(operand, load, tile, fragments, depths)
        self.schedule_fragments(patches)
        for cache in self.column_caches:
            self.stage_column_values(cache)
        for tensor in reversed(fusion._live.order):
            inline(tensor, self.inlines.get(tensor, 0))

    # ---- Tiles ----

    def cut(self, tensor: Tensor, across: str, summed: str | None = None) -> tuple[list[Axis], int]:
        """Split into tiles, and put their loops first. Gives the tile's axes and a loop count."""
        plan, labels = self.plan, self.labels[tensor]
        parts = {
            label: split_axis(tensor, Dim(labels.index(label)), self.sizes[label])
            for label in (ROW, across, *([summed] if summed else []))
        }
        batch = [Dim(labels.index(label)) for label in self.structure.batch]
        outer = {label: outer for label, (outer, _) in parts.items()}
        pair: list[Axis] = []
        if plan.cluster:
            outer[plan.cluster], *pair = split_axis(tensor, outer[plan.cluster], 2)
        tiles = [outer.pop(label) for label in (ROW, COLUMN)[: 2 - self.structure.streams]]
        loops = [*pair, *(outer[label] for label in (COLUMN, WIDTH, DEPTH) if label in outer)]
        put_in_order(tensor, [*batch, *tiles, *loops, *(inner for _, inner in parts.values())])
        if plan.last_rows_first:
            tensor.reverse(len(batch))
        if not self.structure.streams:
            tensor.merge(len(batch), plan.band)
        for number in range(len(batch)):
            tensor.merge(0, plan.band if self.structure.streams and number == len(batch) - 1 else 1)
        tensor.axis(0).parallelize(plan.blocks)
        for axis in pair:
            bind(tensor, axis, ParallelType.Cluster)
        return [inner for _, inner in parts.values()], 1 + len(loops)

    def macro(self, across: str) -> Macro:
        if self.is_hopper:
            return macro_named("Hopper", 64, self.sizes[across])
        return macro_named(self.plan.family, 16, 16, 4 if self.is_volta else 16)

    def tile_product(self, product: Tensor) -> int:
        """Gives the number of its loops over tiles."""
        is_first = product in self.structure.firsts
        across, summed = (COLUMN, DEPTH) if is_first else (WIDTH, COLUMN)
        macro, (row_groups, column_groups) = self.macro(across), self.plan.groups
        (rows, columns, depth), outer = self.cut(product, across, summed)
        group, rows = split_axis(product, rows, self.plan.rows // row_groups)
        threads = [group]
        if not self.is_hopper:
            warp, columns = split_axis(product, columns, self.sizes[across] // column_groups)
            threads.append(warp)
        steps, tile = zip(
            *(
                split_axis(product, *each)
                for each in zip((rows, columns, depth), macro.shape, strict=True)
            ),
            strict=True,
        )
        put_in_order(product, [*threads, steps[2], *steps[:2], *tile], outer)
        for axis, kind in zip(threads, (ParallelType.TIDz, ParallelType.TIDy), strict=False):
            bind(product, axis, kind)
        bind(product, steps[2], ParallelType.Unroll)
        loads = zip(self.structure.operands, self.plan.loads, strict=True)
        majors = {o.sides[0]: load.is_k_major for o, load in loads if product in o.products}
        layout = MmaLayout("NT"[majors.get(ROW, True)] + "TN"[majors[across]])
        product.configure_mma(macro, layout)
        product.apply_mma_swizzle(MmaOptions(macro, layout))
        if self.plan.overlaps and not (is_first and self.structure.streams):
            product.overlap()
        if self.plan.takes_turns:
            product.take_turns(self.plan.teams)
        self.inlines[product] = outer - (1 if is_first else 2)
        self.staged.add(product)
        return outer

    # ---- Operands ----

    def loaded_operands(self) -> list[tuple[tiled_structure.Operand, Load]]:
        """Those with a tile of their own, each with the products of all that share it."""
        pairs = list(zip(self.structure.operands, self.plan.loads, strict=True))
        for operand, load in pairs:
            if load.same_as is not None:
                owner = self.structure.operands[load.same_as]
                owner.products += operand.products
                owner.readers += operand.readers
                owner.aliases += operand.aliases
        return [(operand, load) for operand, load in pairs if load.same_as is None]

    def add_copies(
        self, operand: tiled_structure.Operand, load: Load
    ) -> tuple[Tensor, Tensor | None]:
        """The operand's tile in shared memory, and its fragments if they pass through registers."""
        root, readers = operand.root, operand.readers
        if not operand.prologue and not load.instruction:
            root = root.cache_after(uses=readers)
            operand.prologue.append(root)
            self.labels[root] = operand.labels
        tile = root.cache_after(load.instruction, uses=readers)
        for work in (operand.prologue, operand.in_registers):
            for tensor in [t for t in work if not isinstance(t._operation, Copy)]:
                sources = filter(self.is_worth_a_vector, tensor.producers)
                work += [source.cache_after(uses=[tensor]) for source in sources]
        tile.set_memory_type(MemoryType.Shared)
        self.labels[tile] = operand.labels
        if (self.is_hopper and not self.is_read_whole(operand)) or self.is_volta:
            return tile, None
        op = LoadStoreOp.LdMatrix if load.is_k_major else LoadStoreOp.LdMatrixTranspose
        return tile, tile.cache_after(op)

    def is_read_whole(self, operand: tiled_structure.Operand) -> bool:
        """Whether its tile goes to registers all at once, not one instruction's depth at a time."""
        return bool(operand.in_registers) or (self.plan.rows_in_registers and self.stays(operand))

    def stays(self, operand: tiled_structure.Operand) -> bool:
        """Whether one tile of it serves all the columns that stream by."""
        return self.structure.streams and operand.sides[0] == ROW and DEPTH in self.plan.bounded

    def is_worth_a_vector(self, tensor: Tensor) -> bool:
        return (
            is_source(tensor)
            and tensor.ndim > 0
            and tensor.dtype not in (torch.bool, torch.int32, torch.int64)
        )

    def inner_axes(
        self, tensor: Tensor, labels: Sequence[str | None], wanted: Iterable[str]
    ) -> list[Axis]:
        """The last axis that is a part of each of these dimensions."""
        return [
            next(a for a in reversed(tensor._axes) if a.dims == {labels.index(w)}) for w in wanted
        ]

    def schedule_operand(
        self,
        operand: tiled_structure.Operand,
        load: Load,
        tile: Tensor,
        fragments: Tensor | None,
        depths: dict[Tensor, int],
    ) -> None:
        free, summed = operand.sides
        stays = self.stays(operand)
        below = [*operand.aliases, *operand.in_registers, *([fragments] if fragments else [])]
        # A second product descends from the first's aliases too, so the first has the last word.
        for product in sorted(operand.products, key=self.structure.firsts.__contains__):
            above = [t for t in below if t in self.structure.fusion._live.ancestors(product)]
            product.propagate(depths[product], [*above, tile])
            if fragments:
                product.propagate(-len(product._fragment_axes) - 1, above, parallel=True)
        self.staged |= {tile, *below, *operand.prologue}
        if fragments:
            put_in_order(
                fragments,
                self.inner_axes(fragments, operand.labels, (free, summed)),
                len(fragments._axes) - 2,
            )
            role = Operand.A if free == ROW else Operand.B
            fragments.apply_mma_swizzle(MmaOptions(self.macro(free), operand=role))
            if operand.in_registers:
                fragments.propagate(-1, operand.in_registers, parallel=True)
        for tensor in (tile, *below):
            self.inlines[tensor] = self.operand_position(operand, tensor, tile)
            if tensor in operand.in_registers:
                vectorize_copy(tensor)

        slow, fast = (free, summed) if load.is_k_major else (summed, free)
        last = [operand.labels.index(slow), operand.labels.index(fast)]
        order = [dim for dim in range(tile.ndim) if dim not in last] + last
        tile.set_storage(order, swizzle_for(self.sizes[fast]))
        put_in_order(tile, self.inner_axes(tile, operand.labels, (slow, fast)), len(tile._axes) - 2)
        if load.stages > 1:
            tile.circular_buffer(load.stages)
        if load.instruction is LoadStoreOp.Tma:
            tile.axis(-2).parallelize(ParallelType.Bulk)
            tile.axis(-1).parallelize(ParallelType.Bulk)
            if self.plan.specializes:
                tile.specialize("second loader" if free == WIDTH else "loader")
        else:
            self.copy_together(tile, operand.prologue, stays)

    def operand_position(
        self, operand: tiled_structure.Operand, tensor: Tensor, tile: Tensor
    ) -> int:
        is_shared = len({product in self.structure.firsts for product in operand.products}) > 1
        if isinstance(tensor._operation, Reduce) or is_shared:
            return outer_count(tensor) - 1
        if tensor in operand.in_registers and len(tensor.consumers) == 1:
            is_factor = tensor.consumers[0] not in operand.in_registers
            if not is_factor and tile in tensor.fusion._live.ancestors(tensor):
                return len(tensor._axes)
        if tensor is tile or self.is_hopper or self.is_volta or self.is_read_whole(operand):
            return self.tile_loops(tensor, self.stays(operand))
        # Behind the warps' axes, at one instruction's depth.
        return 1 + max(
            n
            for n, axis in enumerate(tensor._axes)
            if tensor._parallel.get(axis) is ParallelType.Unroll
        )

    def tile_loops(self, tensor: Tensor, stays: bool) -> int:
        """The position of an operand's tile. One that stays has only the loop over tiles."""
        return 1 if stays else outer_count(tensor)

    def copy_together(self, tile: Tensor, prologue: list[Tensor], stays: bool) -> None:
        """All threads fill the tile, eight elements at a time."""
        row_groups, column_groups = self.plan.groups
        tile.merge(-2)
        for factor in (8, 32, 4 if self.is_hopper else column_groups, row_groups):
            tile.split(outer_count(tile), factor)
        kinds = ParallelType.TIDz, ParallelType.TIDy, ParallelType.TIDx, ParallelType.Vectorize
        for number, kind in enumerate(kinds, -4):
            tile.axis(number).parallelize(kind)
        if prologue:
            tile.propagate(-1, prologue, parallel=True)
        for tensor in prologue:
            if isinstance(tensor._operation, Copy) and tensor._axes:
                tensor.axis(-1).parallelize(ParallelType.Vectorize)
            is_stored = tensor is tile.producers[0]
            self.inlines[tensor] = (
                self.tile_loops(tensor, stays) if is_stored else len(tensor._axes)
            )

    # ---- Everything else, in registers ----

    def cache_side_inputs(self) -> None:
        """Load what pointwise work reads along the columns in pairs, and once."""
        structure = self.structure
        for tensor in [
            t for t in structure.fusion._live.order if t in {*structure.followers, *structure.sides}
        ]:
            for use in tensor._operation.uses if not isinstance(tensor._operation, Reduce) else ():
                along = {self.labels[tensor][dim] for dim in varying_dims(use) if dim is not None}
                is_new = use.tensor in tensor.producers
                is_of_row = ROW in along and COLUMN not in along and structure.has(tensor, COLUMN)
                is_kept = is_of_row and structure.streams  # for all the steps of its rows
                is_cached = is_kept or along & {COLUMN, WIDTH}
                if is_cached and self.is_worth_a_vector(use.tensor) and is_new:
                    cache = use.tensor.cache_after(uses=[tensor])
                    self.inlines |= {cache: 1} if is_kept else {}
                    self.labels[cache] = tuple(
                        None if d is None else self.labels[tensor][d] for d in use.dims
                    )
                    structure.sides.append(cache)
                    if use.tensor in [structure.fusion.inputs[n] for n in self.plan.staged_inputs]:
                        self.column_caches.append(cache)

    def stage_column_values(self, cache: Tensor) -> None:
        """They come through shared memory, and take registers for one fragment at a time."""
        tile, outer = cache.producers[0].cache_after(LoadStoreOp.Tma), outer_count(cache)
        tile.set_memory_type(MemoryType.Shared)
        cache.propagate(outer, [tile])
        put_in_order(tile, self.inner_axes(tile, self.labels[cache], [COLUMN]), len(tile._axes) - 1)
        tile.axis(-1).parallelize(ParallelType.Bulk)
        tile.circular_buffer(max(load.stages for load in self.plan.loads))
        tile.specialize("loader")
        self.inlines |= {tile: outer, cache: len(cache._axes) - 1}

    def lay_out(self, tensor: Tensor, across: str, in_patches: bool) -> int:
        """Spread a tile as fragments. Gives the number of axes outside one patch."""
        row_groups, column_groups = self.plan.groups
        (rows, columns), outer = self.cut(tensor, across)
        group, rows = split_axis(tensor, rows, self.plan.rows // row_groups)
        if self.is_hopper:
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

    def schedule_fragments(self, patches: dict[Tensor, Tensor]) -> None:
        structure, fusion = self.structure, self.structure.fusion
        for product in structure.seconds if self.is_volta else ():
            self.pass_through_shared(product)
        for output, patch in patches.items():
            self.labels[patch] = self.labels[output]
        members = {*structure.followers, *structure.sides, *patches.values(), *self.labels}
        pending = [t for t in fusion._live.order if t in members and t not in self.staged]
        pending = [t for t in pending if t not in patches]
        chained = [t for t in pending if t.consumers or not t.is_output]
        for product in self.products:
            reference, across = (
                structure.results[product],
                COLUMN if product in structure.firsts else WIDTH,
            )
            if reference not in pending:
                continue
            in_patches = any(self.labels[output][-1] == across for output in patches)
            outside_patch = self.lay_out(reference, across, in_patches)
            eligible = [t for t in pending if across == WIDTH or not structure.has(t, WIDTH)]
            group = connected(reference, eligible)
            reference.propagate(-1, group, parallel=True)
            pending = [t for t in pending if t is not reference and t not in group]
            for output, patch in patches.items():
                if patch in group:
                    self.store_by_tma(output, patch, across, outside_patch)
        for tensor in chained:
            self.inlines.setdefault(tensor, self.position_of(tensor))
        for tensor in dict.fromkeys([*chained, *fusion.outputs]):
            reads_or_writes = tensor.is_output or any(map(is_source, tensor.producers))
            if reads_or_writes and tensor not in patches:
                vectorize_copy(tensor)

    def position_of(self, tensor: Tensor) -> int:
        """As far in as it goes, unless several tensors read it or a whole tile should be tested."""
        readers = tensor.consumers
        is_factor = any(function_of(r) == "product" for r in readers) or any(
            function_of(second) == "product" and tiled_structure.only_rearranges(reader)
            for reader in readers
            for second in reader.consumers
        )
        is_whole = is_factor or tensor._step or function_of(tensor) == "rarely"
        is_small_input = any(map(is_source, tensor.producers)) and isinstance(
            tensor._operation, Copy
        )
        is_small_input &= not self.structure.has(tensor, ROW) and self.plan.columns <= 128
        is_whole = is_whole or is_small_input  # one latency, not one a patch
        is_shared = self.structure.streams and len(readers) > 1
        if is_whole or is_shared or not readers or isinstance(tensor._operation, Reduce):
            return outer_count(tensor)
        is_rounded = tensor.dtype in HALF_TYPES and isinstance(readers[0]._operation, Copy)
        return len(tensor._axes) - is_rounded  # two at a time

    def pass_through_shared(self, product: Tensor) -> None:
        """A Volta accumulator is not laid out as an operand, so it changes threads on the way."""
        assert isinstance(product._operation, Reduce)
        (factor,) = (
            u.tensor for u in product._operation.terms if u.tensor in self.structure.followers
        )
        passed = factor.cache_after(uses=[product])
        passed.set_memory_type(MemoryType.Shared)
        self.labels[passed] = self.labels[factor]

    def add_patch(self, output: Tensor) -> Tensor:
        patch = output.cache_before(LoadStoreOp.Tma)
        patch.copy_with(LoadStoreOp.StMatrix)
        return patch

    def store_by_tma(self, output: Tensor, patch: Tensor, across: str, outside_patch: int) -> None:
        """Each warp stages and stores its own patches, so warps never wait for each other."""
        labels = self.labels[output]
        patch.propagate(outside_patch, [output], parallel=True)
        put_in_order(output, self.inner_axes(output, labels, (ROW, across)), len(output._axes) - 2)
        output.axis(-2).parallelize(ParallelType.Bulk)
        output.axis(-1).parallelize(ParallelType.Bulk)
        patch.set_memory_type(MemoryType.Shared)
        patch.set_storage(swizzle=2 * self.patch_columns(across))
        patch.circular_buffer(self.plan.patch_stages)
        patch.axis(-1).parallelize(ParallelType.Vectorize)
        self.inlines[patch] = outside_patch
