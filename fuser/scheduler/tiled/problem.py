"""A fusion's structure together with one call: its sizes, and what the hardware can load."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from fuser.arch import tma
from fuser.arch.mma import Issuer, Mma
from fuser.arch.targets import Target
from fuser.ir.graph.dtypes import HALF_TYPES, NARROW_TYPES
from fuser.ir.graph.enums import LoadStoreOp
from fuser.ir.graph.operations import function_of, is_scatter
from fuser.ir.graph.records import Node
from fuser.ir.graph.sameness import is_real
from fuser.ir.index.expr import Var
from fuser.scheduler.call import Call, Layout, distinct_elements
from fuser.scheduler.cost import RowStart, instructions_of
from fuser.scheduler.kinds import is_source, rank_of
from fuser.scheduler.tiled import formats
from fuser.scheduler.tiled.boxes import stored_as
from fuser.scheduler.tiled.chaining import chain_of
from fuser.scheduler.tiled.recipe import Load, Staged
from fuser.scheduler.tiled.staging import SideRead, side_reads
from fuser.scheduler.tiled.structure import COLUMN, DEPTH, ROW, WIDTH, Operand, Structure
from fuser.scheduler.tiled.sweeps import Sweeps
from fuser.scheduler.unpadded import padding_of

WIDEST = 256  # the most columns of one accumulator
WIDEST_SHARED = 4 * WIDEST  # of a second product, for each part of which the first is repeated
_LINE_BYTES = 128  # of a row, that must lie together
_FEWEST_ROWS = 8  # of a box; TMA issues smaller ones too slowly


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def has_fragment_prologues(target: Target, products: Iterable[Node]) -> bool:
    """Tensor memory takes only 16-bit factors from registers."""
    are_halves = all(formats.format_of(product) in HALF_TYPES for product in products)
    return target.has_ldmatrix and (are_halves or not target.has_tensor_memory)


class Problem:
    def __init__(self, structure: Structure, call: Call) -> None:
        self.structure, self.call, self.target = structure, call, call.target
        self.sizes = {
            label: call.size(structure.graph, e) for label, e in structure.extents.items()
        }
        self.longest = dict(self.sizes)  # where `sizes` has the mean length of the segments
        self.ragged: set[str | None] = set()
        for product in structure.products:
            labels, usual = structure.labels[product], call.usual_sizes(product)
            self.ragged.update(labels[dim] for dim in padding_of(product))
            self.sizes |= {
                x: n for x, n in zip(labels, usual, strict=True) if x in self.ragged and x
            }
        if label := structure.segments:
            # Offsets leave the first and the last segment empty, and too few tiles cost more
            # than too many.
            used = self.sizes[label] = max(self.sizes[label] - 2, 1)
            self.sizes |= {x: ceil_div(self.longest[x], used) for x in self.ragged if x}
        self.depths = {
            p: call.usual_sizes(p)[structure.labels[p].index(DEPTH)] for p in structure.firsts
        }
        self.sizes[DEPTH] = max(self.depths.values())
        self.layouts: dict[Node, Layout] = dict(
            zip(structure.graph.inputs, call.inputs, strict=True)
        )
        self.mmas = formats.best_mmas(self.target, structure)
        self.has_only_warps = not self.target.mmas[-1].is_asynchronous
        self.has_prologue = any(operand.in_registers for operand in structure.operands)
        self.has_raw_tiles = any(x.unit_dim is not None for x in structure.operands)
        self.is_for_warps = any(x.in_registers and x.sides[0] != ROW for x in structure.operands)
        if self.is_for_warps:
            self.mmas = {issuer: x for issuer, x in self.mmas.items() if issuer is Issuer.Warp}
        self.batch = math.prod(self.sizes.get(label, 1) for label in structure.batch)
        self._loads = {
            by_tma: [self._in_format(x, by_tma) for x in structure.operands]
            for by_tma in (False, True)
        }

    @cached_property
    def chains(self) -> bool:
        """Not where a split may be wanted, whose parts keep the products apart."""
        tiles = self.batch * self.sizes.get(ROW, 1) * self.sizes.get(COLUMN, 1) // (128 * WIDEST)
        are_pieces = any(formats.is_in_runs(product) for product in self.structure.firsts)
        may_split = (
            self.structure.can_split and tiles * (8 if are_pieces else 1) < self.call.processors
        )
        return not (may_split or self.target.has_tensor_memory) and bool(chain_of(self.structure))

    @property
    def accumulators(self) -> int:
        """Of first products, that are live at once."""
        return 1 if self.chains else len(self.structure.firsts)

    def has_runs(self, mma: Mma) -> bool:
        """Whether some product sums a short run at a time, in registers of its own."""
        return any(formats.longest_run(mma, product) for product in self.structure.products)

    @property
    def has_fragments(self) -> bool:
        """Whether a warpgroup reads the rows' operand into registers in each step."""
        return self.has_prologue or any(load.transposes for load in self.loads(has_tma=True))

    def pools_stages(self, has_tma: bool) -> bool:
        has_plain_tiles = not self.has_fragments and self.all_by_tma(has_tma)
        return self.chains and has_plain_tiles

    def whole(self, label: str, most: int = WIDEST) -> int | None:
        """The tile that holds a whole dimension, if one can. Symbolic extents have few classes."""
        extents = self.structure.extents_of(label)
        size = max(self.call.size(self.structure.graph, extent) for extent in extents)
        if size > most or not all(e.value or isinstance(e.atom, Var) for e in extents):
            return None
        if any(extent.value is None for extent in extents):
            doubled = max(64, 1 << (size - 1).bit_length())
            return min(doubled, ceil_div(size, WIDEST // 2) * WIDEST // 2)
        return 16 if size <= 16 else ceil_div(size, 32) * 32

    def widths(self) -> list[int]:
        """The tiles along a second product's width: all of it, or equal parts, the widest first."""
        if whole := self.whole(WIDTH):
            return [whole]
        size = self.sizes[WIDTH]
        if not (WIDEST < size <= WIDEST_SHARED and self.structure.can_share_width):
            return []
        return [64 * ceil_div(size, 64 * ceil_div(size, most)) for most in (WIDEST, WIDEST // 2)]

    def owned(self, fixed: dict[str, int]) -> tuple[str, ...]:
        is_shared = WIDTH in fixed and fixed[WIDTH] < self.sizes[WIDTH]
        return (*self.structure.owned, WIDTH) if is_shared else self.structure.owned

    @cached_property
    def epilogue(self) -> int:
        """About how many operations follow the products, for each element."""
        return sum(function_of(t) not in ("", "product", "cast") for t in self.structure.followers)

    @cached_property
    def specials(self) -> float:
        """The most special functions that one sweep applies to each score."""
        structure, counts = self.structure, defaultdict[Node, float](float)
        for tensor in structure.followers:
            if structure.has(tensor, ROW) and structure.has(tensor, COLUMN):
                special = instructions_of([tensor], 1) - instructions_of([tensor], 0)
                counts[self.sweeps.of(tensor)] += special
        return max(counts.values(), default=0)

    @cached_property
    def sweeps(self) -> Sweeps:
        return Sweeps(self.structure)

    @cached_property
    def row_values(self) -> int:
        """How many numbers the work along the columns reads for each row, from memory."""
        structure = self.structure
        return len(
            {
                use.tensor
                for tensor in structure.followers
                for use in (tensor.operation.uses if not tensor.reduces else ())
                if use.tensor not in structure.followers
                and structure.along(tensor, use) & {ROW, COLUMN} == {ROW}
            }
        )

    @cached_property
    def column_bytes(self) -> int:
        return self._side_bytes({COLUMN})

    @cached_property
    def tile_bytes(self) -> int:
        return self._side_bytes({ROW, COLUMN})

    @cached_property
    def has_wide_results(self) -> bool:
        """Whether some take no patch, so that each thread works out their addresses."""
        return any(output.dtype not in NARROW_TYPES for output in self.structure.graph.outputs)

    def _side_bytes(self, labels: set[str]) -> int:
        """Of the sources that the epilogue reads along just these axes, for each element."""
        structure = self.structure
        return sum(
            use.tensor.dtype.itemsize
            for tensor in (*structure.followers, *structure.sides)
            for use in tensor.operation.uses
            if is_source(use.tensor)
            and not tensor.reduces
            and structure.along(tensor, use) & {ROW, COLUMN} == labels
        )

    @cached_property
    def input_bytes(self) -> int:
        return sum(distinct_elements(x) * t.dtype.itemsize for t, x in self.layouts.items())

    @cached_property
    def loaded_rows(self) -> RowStart:
        roots = [operand.root for operand in self.structure.operands]
        rows = [
            stride * root.dtype.itemsize
            for root in roots
            if root in self.layouts
            for stride in self.layouts[root].strides
        ]
        return max((RowStart.of(size) for size in rows if size > 128), default=RowStart.Line)

    @property
    def is_transposed(self) -> bool:
        """Whether the rows of a tile of some output lie next to each other in memory."""
        structure = self.structure
        return any(
            structure.labels[output][-1:] == (ROW,) and structure.has(output, COLUMN)
            for output in structure.graph.outputs
        )

    def repeated_factors(self, fixed: dict[str, int]) -> dict[int, int]:
        """Those whose one tile can serve both products, if the MMAs read shared memory."""
        can_share = DEPTH in fixed and fixed[DEPTH] == fixed.get(WIDTH)
        is_crowded = len(self.structure.products) > 2  # two products overlap their steps instead
        return self.structure.same_tiles() if can_share and is_crowded else {}

    @cached_property
    def stageable(self) -> dict[Staged, SideRead]:
        """What the pointwise work reads beside the operands, if the loader could bring it."""
        found = {}
        if self.all_by_tma(has_tma=True):
            reads = filter(self._can_stage, side_reads(self.structure))
            for read in sorted(reads, key=lambda read: len(read.dims)):  # the small ones first
                strides = self.strides_of(read.stored)
                by_stride = sorted((strides[dim], side) for side, dim in read.dims.items())
                box = tuple(side for _, side in reversed(by_stride))
                found[Staged(read.source.name, box)] = read
        return found

    def _can_stage(self, read: SideRead) -> bool:
        return self._is_boxed(read.stored, list(read.dims.values()))

    def staged_bytes(self, staged: Iterable[Staged], tile: dict[str, int]) -> int:
        return sum(self.stageable[each].bytes_in(tile) for each in staged)

    @cached_property
    def warps_take_tma(self) -> bool:
        """Whether TMA can feed mma.sync. Beside a loader, a thread has only 168 registers."""
        structure = self.structure
        is_narrow = len(structure.seconds) == 1 and self.sizes[WIDTH] <= WIDEST // 2
        is_light = (is_narrow or not structure.streams) and self.accumulators == 1
        is_boxed = all(load.instruction is LoadStoreOp.Tma for load in self.loads(has_tma=True))
        has_tma = self.target.has_tma and self.has_only_warps
        return has_tma and is_light and is_boxed and not self.has_fragments

    def loads(self, has_tma: bool) -> list[Load]:
        return self._loads[has_tma]

    def all_by_tma(self, has_tma: bool) -> bool:
        """Or gathered beside it, so that a loader can bring them all."""
        return all(x.instruction is LoadStoreOp.Tma or x.is_gathered for x in self.loads(has_tma))

    def _in_format(self, operand: Operand, has_tma: bool) -> Load:
        """Only 16-bit tiles may lie either way, and only threads and TMA round to TF32."""
        load = self._load(operand, has_tma)
        if not (has_tma and formats.must_be_k_major(operand)):
            return load
        if formats.is_in_pairs(operand.products[0]):
            return Load(
                None, True, 1, is_gathered=not operand.prologue, is_turned=not load.is_k_major
            )
        if load.is_k_major and (load.instruction is LoadStoreOp.Tma or operand.itemsize == 1):
            return load
        if operand.sides[0] == ROW and Issuer.Warpgroup in self.mmas and not operand.prologue:
            return replace(load, transposes=True)
        return Load(None, True, 1)

    def _load(self, operand: Operand, has_tma: bool) -> Load:
        free, summed = (operand.labels.index(label) for label in operand.sides)
        is_k_major, instruction = summed > free, None
        if operand.unit_dim is not None:
            return Load(LoadStoreOp.Tma if has_tma else LoadStoreOp.CpAsync, is_k_major, 1)
        if (source := self._source(operand)) is not None:
            strides = self.strides_of(source)
            across, along = (strides[place] or math.inf for place in (free, summed))
            is_k_major = along < across or (along == across and is_k_major)
            if has_tma and source is operand.root and self._is_boxed(source, [free, summed]):
                instruction = LoadStoreOp.Tma
            elif has_tma and source is operand.root and self._can_gather(source, [free, summed]):
                return Load(LoadStoreOp.CpAsync, is_k_major, 1, is_gathered=True)
        if not instruction and not operand.prologue and self.target.has_cp_async:
            instruction = LoadStoreOp.CpAsync
        return Load(instruction, is_k_major, 1)

    def _source(self, operand: Operand) -> Node | None:
        """What lies in memory in the operand's own shape: itself, or what its prologue reads."""
        read = (source for tensor in operand.prologue for source in tensor.producers)
        alike = (t for t in (operand.root, *read) if t.shape == operand.root.shape)
        return next(filter(stored_as, alike), None)

    def strides_of(self, source: Node) -> tuple[int, ...]:
        """Along each of its dimensions; 0 for one whose elements lie apart."""
        stored = stored_as(source)
        assert stored is not None
        strides = self.layouts[stored.input].strides
        return tuple(0 if run.dim is None else strides[run.dim] for run in stored.runs)

    def rows_together(self, source: Node, sides: list[int]) -> int:
        """How many rows of a tile one box can hold; 0 unless each is whole and aligned."""
        if (stored := stored_as(source)) is None:
            return 0
        whole, strides, size = stored.input, self.strides_of(source), source.dtype.itemsize
        layout, fast = self.layouts[whole], min(sides, key=lambda dim: strides[dim] or math.inf)
        along, length = stored.runs[fast]
        if along is None or length * size < _LINE_BYTES:
            return 0
        mapped = [stride for dim, stride in enumerate(layout.strides) if is_real(whole, dim)]
        box = [strides[dim] for dim in sides if stored.run(dim) > 1]
        is_aligned = stored.corner[along].is_multiple_of(tma.aligned_elements(size))
        if not (is_aligned and tma.accepts(mapped, layout.alignment, size, box)):
            return 0
        return min(map(stored.run, sides))

    def _is_boxed(self, source: Node, sides: list[int]) -> bool:
        return self.rows_together(source, sides) >= _FEWEST_ROWS

    def _can_gather(self, source: Node, sides: list[int]) -> bool:
        """In whole vectors. Beside an MMA's own warp there is no room for a loader of four."""
        if self.target.has_tensor_memory or not self.rows_together(source, sides):
            return False
        fast = next(dim for dim in sides if self.strides_of(source)[dim] == 1)
        length = self.call.size(source.graph, source.visible()[fast].extent)
        return length % tma.aligned_elements(source.dtype.itemsize) == 0

    @property
    def can_add_by_tma(self) -> bool:
        """Whether a helper warp for each accumulated output fits beside the loaders."""
        structure, loads = self.structure, self.loads(has_tma=True)
        is_boxed = all(load.instruction is LoadStoreOp.Tma for load in loads)
        lasts = [structure.labels[output][-1] for output in structure.accumulated]
        return (
            is_boxed
            and not self.has_prologue
            and len(lasts) <= 2
            and all(x in (COLUMN, WIDTH) for x in lasts)
            and all(
                self.call.size(t.graph, t.visible()[-1].extent) % 4 == 0
                for t in structure.accumulated
            )
            and all(rank_of(t) <= tma.MOST_DIMENSIONS for t in structure.accumulated)
        )

    def stores_by_tma(self, tile: dict[str, int], has_tma: bool) -> tuple[bool, ...]:
        outputs = self.structure.graph.outputs
        return tuple(has_tma and self._has_patches(t, tile) and self.is_aligned(t) for t in outputs)

    def stores_by_lanes(self, tile: dict[str, int]) -> tuple[tuple[int, int], ...]:
        """The outputs with patches whose rows are not aligned, and the vectors that divide them.

        From a fragment, each of a warp's stores would fill a small part of many sectors.
        """
        return tuple(
            (number, math.gcd(self._row_length(output), 8))
            for number, output in enumerate(self.structure.graph.outputs)
            if self._has_patches(output, tile)
            and not self.is_aligned(output)
            and self.structure.labels[output][-1] != ROW
            and output.dtype.itemsize > 1
        )

    def is_aligned(self, output: Node) -> bool:
        """Whether its rows are whole vectors of 16 bytes."""
        return self._row_length(output) % tma.aligned_elements(output.dtype.itemsize) == 0

    def _row_length(self, output: Node) -> int:
        if (label := self.structure.labels[output][-1]) == WIDTH:  # each product has its own
            return self.call.size(output.graph, output.space.dimensions[-1].extent)
        return self.sizes.get(str(label), 0)

    def _has_patches(self, output: Node, tile: dict[str, int]) -> bool:
        structure, across = self.structure, self.structure.across
        if is_scatter(output) or not structure.has(output, across):
            return False
        last = structure.labels[output][-1]
        beside = 0 if structure.passes_twice else len(structure.pieces)  # a light epilogue's
        if structure.holds_rows:
            beside = sum(not structure.has(x, COLUMN) for x in structure.graph.outputs)
        is_only_tile = len(structure.graph.outputs) - beside == 1
        takes_wide = is_only_tile and not (structure.streams or self.target.has_tensor_memory)
        is_narrow = output.dtype in (HALF_TYPES if last == ROW else NARROW_TYPES)
        if not is_narrow and not (takes_wide and output.dtype.itemsize == 4):
            return False
        is_fine = output.dtype in HALF_TYPES and (last == ROW or tile[across] > 32)
        return (
            last in (across, ROW)
            and structure.has(output, last)
            and tile[across] % (16 if is_fine else 32) == 0
            and len(structure.labels[output]) <= tma.MOST_DIMENSIONS
            and last not in self.ragged
        )
