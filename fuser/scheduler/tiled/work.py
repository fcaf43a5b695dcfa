"""Counting the work of a tiled kernel, for the cost model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fuser.arch.costs import costs_of
from fuser.arch.mma import Issuer
from fuser.ir.graph.enums import LoadStoreOp, ParallelType
from fuser.ir.graph.operations import Gather, function_of
from fuser.ir.graph.records import Node
from fuser.ir.graph.sameness import is_real
from fuser.scheduler.call import Call
from fuser.scheduler.cost import RowStart, Work, instructions_of
from fuser.scheduler.kinds import is_alias, is_product, is_source, reindexes
from fuser.scheduler.tiled import formats
from fuser.scheduler.tiled.boxes import stored_as
from fuser.scheduler.tiled.masks import overreach
from fuser.scheduler.tiled.ordering import SHARING_PARTS
from fuser.scheduler.tiled.problem import Problem, ceil_div
from fuser.scheduler.tiled.recipe import Staged, Tiled
from fuser.scheduler.tiled.shapes import FEW, is_bare
from fuser.scheduler.tiled.stream_k import share_steps
from fuser.scheduler.tiled.structure import COLUMN, DEPTH, ROW, WIDTH, Operand

BUSY_WARPS = 8  # that a processor needs, for some to multiply while others wait
SYSTEM_BYTES = 1024  # of shared memory, that each further block costs
_MOST_RESIDENT = 32
_PICKING_BITS = ("and", "shift_left", "shift_right", "floor_divide", "remainder")
_DECODING = (*_PICKING_BITS, "cast", "where", "sub", "lt", "ge")
_UNDER_OWN_MMAS, _UNDER_OTHERS_MMAS = 6, 20  # multiply-adds lost to an instruction that decodes
_FEEDING = 2.5  # threads that work on the columns' factors also move them
_REGISTERS = 65536
_LINE_BYTES = 128  # of the cache
_BY_LANES, _SCATTERED = 2, 8  # how much slower a row that is not aligned is stored
_IN_HALF_LINES = 2  # how much slower the narrow panels of a transposed operand are loaded
_SECTOR_BYTES = 32
_STORED_SCORE = 8  # a step could wait for so many bytes while it stores one, in whole sectors
_LOADED_SCORE = 2  # and for each byte that its threads load, a fragment at a time
_PICKED = 16  # and for each element of an operand that they load on its own
_UNALIGNED_SOURCE = 32  # instructions that an epilogue could run while it waits for an element
_ALONE = 2  # how much longer one warpgroup takes over its instructions
_EXACT = 7  # three products, each of which waits for the one before
_PARTING = 6  # instructions
_RUNS, _RUNS_ALONE = 1.08, 1.6  # only another warpgroup's MMAs hide the adding of a run's sums
_EXCHANGE = 100_000  # a block could run so many while its sums go round a cluster
_DRAINING = 500_000  # or while warpgroups that share their rows end a tile and begin the next
_CACHED_CODE, _UNCACHED = 8192, 3  # instructions; a loop of more takes so much longer
_SHUFFLE = 5  # as long as so many instructions, with the operation that follows it


class _Share(NamedTuple):
    """Of one tile, in a reduction along owned axes."""

    results: int
    lanes: int  # that combine their values for each


def _slowness(recipe: Tiled, product: Node) -> float:
    """Of its multiply-adds, over those of 16 bits."""
    mma = formats.mma_for(recipe.mma, product)
    slowness = mma.element_bytes / 2 * (_EXACT if mma.is_exact else 1)
    if mma.is_asynchronous and formats.longest_run(mma, product):
        return slowness * (_RUNS_ALONE if recipe.groups[0] == 1 else _RUNS)
    return slowness


def _is_picked(operand: Node, call: Call) -> bool:
    """Whether it is gathered from memory so finely that no two of its elements load together."""
    is_viewed = False
    while is_alias(operand):
        is_viewed, operand = is_viewed or reindexes(operand), operand.producers[0]
    if not (isinstance(operand.operation, Gather) and (stored := stored_as(operand))):
        return False
    runs = [run.dim for dim, run in enumerate(stored.runs) if is_real(operand, dim)]
    return call.adjacent_dim(stored.input) not in (None, *(runs[-1:] if is_viewed else runs))


class Counter:
    """What is the same for every recipe of one problem is counted once."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.structure = problem, problem.structure
        structure, graph = problem.structure, problem.structure.graph
        members = *(structure.followers - structure.of_sums), *structure.sides
        work = [tensor for tensor in members if not is_product(tensor)]
        across = {
            label: [t for t in work if structure.has(t, label) and structure.has(t, ROW)]
            for label in (COLUMN, WIDTH)
        }
        self.instructions = {label: instructions_of(tensors) for label, tensors in across.items()}
        self.code = {label: instructions_of(tensors, 1) for label, tensors in across.items()}
        # A thread has two rows, so what only the columns have is worked out for half its elements.
        of_columns = (t for t in work if structure.has(t, COLUMN) and not structure.has(t, ROW))
        self.instructions[COLUMN] += instructions_of(of_columns) / 2 if structure.streams else 0
        self.side_bytes = {
            label: self._read_by(tensors, {ROW, label}) for label, tensors in across.items()
        }
        if self.side_bytes[COLUMN] and problem.sizes[COLUMN] % 8 and not structure.streams:
            self.instructions[COLUMN] += _UNALIGNED_SOURCE
        self.prologues = [self._prologue(x) if x.is_factor else 0 for x in structure.operands]
        self.source_bytes = [
            self._read_by(x.prologue, set(x.sides)) or self._moved(x.root, x.labels)
            for x in structure.operands
        ]
        self.are_picked = [
            x.unit_dim is None and _is_picked(x.root, problem.call) for x in structure.operands
        ]
        self.is_masked, self.is_bare = structure.is_masked, is_bare(problem)
        self.read = sum(problem.call.elements_read(t) * t.dtype.itemsize for t in graph.inputs)
        results = [t for t in graph.outputs if t.producers[0] not in structure.pieces]
        self.written = sum(self.problem.call.elements(t) * t.dtype.itemsize for t in results)

    def _prologue(self, operand: Operand) -> float:
        """Instructions for each element. Bytes and fields of bits are decoded two at a time."""
        work = [*operand.prologue, *operand.in_registers]
        count = instructions_of(work)
        read = (x.dtype for tensor in work for x in tensor.producers if is_source(x))
        if any(dtype.itemsize == 1 or not dtype.is_floating_point for dtype in read):
            return count - instructions_of(t for t in work if function_of(t) in _DECODING) + 2
        return count

    def _read_by(self, tensors: Iterable[Node], labels: set[str]) -> int:
        """The bytes of the sources that they read along all of these labels, for each element."""
        structure = self.structure
        reads = {
            (use.tensor, tuple(structure.labels[tensor][dim or 0] for dim in use.dims))
            for tensor in tensors
            for use in tensor.operation.uses
            if is_source(use.tensor) and labels <= structure.along(tensor, use)
        }
        return sum(self._moved(*read) for read in reads)

    def _moved(self, source: Node, labels: Sequence[str | None]) -> int:
        """The bytes for each element of a tile: a line, if none has a neighbour in memory."""
        dim = self.problem.call.adjacent_dim(source)
        is_scattered = dim is not None and str(labels[dim]).startswith("batch")
        return _LINE_BYTES if is_scattered else source.dtype.itemsize

    def tiles(self, recipe: Tiled) -> int:
        sizes = self.problem.sizes
        count: float = self.problem.batch
        if packing := recipe.packing:
            count = count // sizes[packing.label] * ceil_div(sizes[packing.label], packing.count)
        for label in recipe.owned:
            together = recipe.together(label)
            count *= self._tiles_along(label, recipe.spans[label] * together) * together
        return math.ceil(count)

    def _tiles_along(self, label: str, span: int) -> float:
        """A segment's last tile is half empty, on average."""
        size = self.problem.sizes[label]
        return max(size / span + 0.5, 1) if label in self.problem.ragged else ceil_div(size, span)

    def steps(self, recipe: Tiled) -> int:
        """Of the loop that a split would share out."""
        return math.ceil(self._tiles_along(recipe.walked, recipe.run))

    def runs(self, recipe: Tiled, parts: int) -> int:
        """The most steps that a part can have."""
        longest = max(x[recipe.walked] for x in (self.problem.sizes, self.problem.longest))
        return ceil_div(ceil_div(longest, recipe.run), parts)

    def merged_bytes(self, parts: int) -> int:
        structure, call = self.structure, self.problem.call
        if parts == 1:
            return 0
        sums = structure.column_sums if structure.streams else structure.firsts
        return parts * sum(4 * call.usual_elements(tensor) for tensor in sums) + self.written

    def _shares(self, recipe: Tiled) -> Iterator[_Share]:
        warps = 4 * recipe.groups[0] if recipe.mma.issuer is not Issuer.Warp else recipe.groups[0]
        for tensor in self.structure.partials:
            reduced = self.structure.reduced_by(tensor)
            rows, tall = (warps, 8) if ROW in reduced else (recipe.rows, 1)
            columns, wide = (recipe.groups[1], 4) if COLUMN in reduced else (recipe.columns, 1)
            yield _Share(rows * columns, lanes=tall * wide)

    def work(self, recipe: Tiled, parts: int = 1) -> Work:
        problem, structure, tile = self.problem, self.structure, recipe.tile
        streams = structure.streams
        steps: float = ceil_div(self.steps(recipe), parts)
        longest = steps
        if streams and self.is_masked:  # about half of the scores are seen
            steps = min(steps, (steps + recipe.rows / recipe.columns) / 2)
            steps *= overreach(structure, recipe.spans)
            longest = max(longest, steps)
        if structure.added:  # each tile of rows keeps a step behind the one before it
            longest += ceil_div(problem.sizes[ROW], recipe.rows)
        across = structure.across
        stored: float = 4 * len(structure.seconds if streams else structure.firsts)
        if parts == 1:
            waited = 0 if self._ring_bytes(recipe) else self.side_bytes[across]
            stored = self._output_bytes(recipe, across) + waited
            if recipe.row_blocks:  # whose tile leaves no registers to load ahead into
                stored += _LOADED_SCORE * self._unstaged_bytes(recipe)
        results = recipe.rows * tile[across]
        tiles = self.tiles(recipe) * parts
        resident = self._resident(recipe)
        running = min(resident, ceil_div(max(tiles, 1), problem.call.processors))
        waits_for_mmas = recipe.mma.is_asynchronous and not streams  # only other blocks hide loads
        work = Work(
            tiles=tiles,
            memory_bytes=self._memory_bytes(recipe, parts),
            merged_bytes=self.merged_bytes(parts),
            bytes_in_flight=self._bytes_in_flight(recipe),
            resident=running if waits_for_mmas else resident,
            is_queued=recipe.blocks is ParallelType.Queue,
            steps=steps,
            unevenness=longest / steps,
            stored_bytes=results * stored,
            epilogue_instructions=self._instructions(recipe, across) if parts == 1 else 0,
            loaded_rows=problem.loaded_rows,
            stored_rows=self._stored_rows(across),
            patch_share=self._patch_share(recipe),
            is_fed_by_a_ring=recipe.specializes and not streams,
            is_bare=self.is_bare and any(recipe.stores_by_tma),
            has_two_slabs=recipe.specializes and not streams and recipe.rows == 256,
            is_warp_level=not (recipe.mma.is_asynchronous or problem.has_only_warps),
            cluster=recipe.cluster_size,
            groups=math.prod(recipe.groups) if streams and recipe.mma.is_asynchronous else 2,
            teams=recipe.teams,
        )
        self._count_operands(work, recipe)
        if recipe.is_stream_k:
            share_steps(problem, recipe, work)
        if streams:
            self._count_scores(work, recipe, running)
        else:
            self._count_pieces(work, recipe)
        return work

    def _instructions(self, recipe: Tiled, label: str) -> float:
        """Of one tile. They are unrolled, so the code grows with each thread's share."""
        elements = recipe.rows * recipe.tile[label]
        overflows = elements // (32 * recipe.warps) * self.code[label] > _CACHED_CODE
        return elements * self.instructions[label] * (_UNCACHED if overflows else 1)

    def _count_scores(self, work: Work, recipe: Tiled, running: int) -> None:
        """What each step does between its products, with so many blocks on a processor."""
        problem, structure, area = self.problem, self.structure, recipe.rows * recipe.columns
        by_threads: float = _LOADED_SCORE * self._unstaged_bytes(recipe)
        moved: float = self.side_bytes[COLUMN]
        if self.steps(recipe) == 1:  # which stores as an epilogue does
            moved += self._output_bytes(recipe, COLUMN)
        else:
            by_threads += self._stored_in_steps()
        between = self._instructions(recipe, COLUMN)
        added = 4 * len(structure.added) * recipe.columns * recipe.width
        if problem.is_for_warps or recipe.mma.is_exact:  # few warps cannot keep a processor busy
            idle = max(BUSY_WARPS / (running * recipe.groups[0]), 1)
            between, work.instructions = (between + work.instructions) * idle, 0
        is_hidden = DEPTH in recipe.bounded and recipe.groups[1] == 1
        waits = structure.added or (by_threads and recipe.specializes)
        if waits and recipe.groups[0] == 1:  # which has nothing to run while it waits
            between, is_hidden = between * _ALONE, False
        if problem.has_only_warps and not problem.is_for_warps:
            is_hidden &= work.resident * recipe.groups[0] >= BUSY_WARPS
        if is_hidden:
            work.hidden_instructions = between
        else:
            work.instructions += between
        # Warpgroups with the same rows have narrow instructions, which wait for reading those.
        if recipe.groups[1] > 1:
            work.row_bytes += 2 * recipe.rows * recipe.depth * recipe.groups[1]
            work.epilogue_instructions += _DRAINING
        work.shared_bytes += problem.staged_bytes(recipe.staged, recipe.tile) + added
        work.loaded_bytes += added + area * moved
        work.waited_bytes += area * by_threads

    def _unstaged_bytes(self, recipe: Tiled) -> int:
        """That threads load for themselves, for each element of the first product."""
        reads = (self.problem.stageable[Staged(x.name, x.box)] for x in recipe.staged)
        arriving = sum(x.source.dtype.itemsize for x in reads if ROW in x.dims)
        return max(self.side_bytes[COLUMN] - arriving, 0)

    def _stored_in_steps(self) -> float:
        """For each score. Threads store their fragments, and parts of sectors take far longer."""
        structure, total = self.structure, 0.0
        for output in structure.graph.outputs:
            if output not in structure.of_sums and structure.has(output, COLUMN):
                size, last = output.dtype.itemsize, str(structure.labels[output][-1])
                row = size * self.problem.sizes[last] if last in (ROW, COLUMN) else size
                total += _STORED_SCORE * _SECTOR_BYTES / max(math.gcd(row, _SECTOR_BYTES), 8)
        return total

    def _output_bytes(self, recipe: Tiled, label: str) -> float:
        """For each element of a tile, counting parts of sectors as they cost."""
        total = 0
        for number, output in enumerate(self.structure.graph.outputs):
            if output not in self.structure.of_sums and self.structure.has(output, label):
                in_parts = _BY_LANES if recipe.has_patches(number) else _SCATTERED
                is_whole = self.problem.is_aligned(output) or self.problem.sizes[label] < 16
                is_whole = is_whole and not self._lies_apart(output, recipe)
                total += output.dtype.itemsize * (1 if is_whole else in_parts)
        return total

    def _lies_apart(self, output: Node, recipe: Tiled) -> bool:
        """Whether its neighbours in memory are in other tiles, or in other threads' packed rows."""
        last = self.structure.labels[output][-1]
        if recipe.packing and last in (ROW, recipe.packing.label):
            return output.dtype.itemsize < 4 or self.problem.sizes[str(last)] % 8 > 0
        return last in self.structure.batch and self.problem.sizes.get(str(last), 1) > 1

    def _count_pieces(self, work: Work, recipe: Tiled) -> None:
        shares = list(self._shares(recipe))
        shuffles = sum(x.results * x.lanes * math.log2(x.lanes) for x in shares)
        stored = 4 * sum(x.results for x in shares)
        work.merged_bytes += work.tiles * stored
        work.stored_bytes += stored
        work.epilogue_instructions += _SHUFFLE * shuffles
        if recipe.row_blocks > 1:
            work.epilogue_instructions += _EXCHANGE * len(self.structure.column_sums)

    def _count_operands(self, work: Work, recipe: Tiled) -> None:
        """The products of one step, and what it takes to feed them."""
        structure, tile = self.structure, recipe.tile
        steps = {p: ceil_div(depth, recipe.depth) for p, depth in self.problem.depths.items()}
        per_step = 1 if structure.streams else 1 / max(steps.values())
        tiles = {product: count * per_step for product, count in steps.items()}  # of depth
        summed = sum(_slowness(recipe, p) * count * recipe.depth for p, count in tiles.items())
        summed += sum(_slowness(recipe, p) * recipe.width for p in structure.later)
        is_waiting = recipe.mma.is_asynchronous and not recipe.specializes
        for number, (operand, load) in enumerate(
            zip(structure.operands, recipe.loads, strict=True)
        ):
            if self._stays(operand, recipe) or load.same_as is not None:
                continue
            free, repeats = operand.sides[0], tiles.get(operand.products[0], 1)
            elements = math.prod(tile[side] for side in operand.sides) * repeats
            sharers = recipe.cluster_size // recipe.together(free) if free != WIDTH else 1
            sharers //= tile[free] // recipe.held[free]
            size = operand.bytes_in(recipe.held) * repeats
            work.shared_bytes += size
            if self.problem.has_only_warps:
                work.fragment_bytes += size * recipe.groups[1 if free == ROW else 0]
            work.row_bytes += size if free == ROW else 0
            if load.instruction is LoadStoreOp.Tma and (free == ROW or not structure.streams):
                empty, share = self._edge(recipe, free)
                work.missing_bytes += size * empty / sharers
                work.edge_share += share
            if work.is_bare and not load.is_k_major and tile[free] % 64:
                size *= _IN_HALF_LINES
            work.loaded_bytes += size * self.source_bytes[number] / operand.itemsize / sharers
            readers = recipe.groups[0] if operand.in_registers and free != ROW else 1
            feeding = _FEEDING if structure.streams and free != ROW else 1
            work.instructions += self.prologues[number] * elements * readers * feeding
            if recipe.mma.is_exact:  # each warp that reads an element parts it
                work.instructions += _PARTING * elements * recipe.groups[1 if free == ROW else 0]
            if self.are_picked[number]:
                work.waited_bytes += _PICKED * elements
            elif load.instruction is None:
                work.waited_bytes += self.source_bytes[number] * elements
            elif load.instruction is LoadStoreOp.CpAsync and is_waiting:
                work.waited_bytes += elements / 2  # the MMAs wait at each step's barrier
        work.multiply_adds = recipe.rows * recipe.columns * summed
        can_hide = recipe.groups[0] > 1 or recipe.columns <= FEW  # or has next to nothing to hide
        if self.problem.has_raw_tiles and recipe.mma.is_asynchronous and can_hide:
            displaced = _UNDER_OWN_MMAS if recipe.overlaps else _UNDER_OTHERS_MMAS
            work.multiply_adds += displaced * work.instructions
            work.instructions = 0

    def _patch_share(self, recipe: Tiled) -> float:
        if not any(recipe.stores_by_tma):
            return 1
        columns = recipe.plain_patch or math.gcd(recipe.tile[self.structure.across], 64)
        return min((16 if self.problem.is_transposed else columns) / 64, 1)

    def _stored_rows(self, across: str) -> RowStart:
        sizes = self.problem.sizes
        return RowStart.of(2 * sizes.get(ROW if self.problem.is_transposed else across, 0))

    def _edge(self, recipe: Tiled, label: str) -> tuple[float, float]:
        """How much of the last tile along an axis is empty, and what share of tiles are last."""
        size, tile = self.problem.sizes[label], recipe.spans[label]
        together = tile * recipe.together(label)
        empty = min(-size % together / tile, 1)
        if label in self.problem.ragged:  # it loads the next segment's rows
            return 0, 0
        return empty, 1 / ceil_div(size, together) if empty else 0

    def _stays(self, operand: Operand, recipe: Tiled) -> bool:
        return DEPTH in recipe.bounded and self.structure.stays(operand)

    def _stage_bytes(self, recipe: Tiled) -> list[tuple[int, int]]:
        """Each operand's tile, and how many of them it has."""
        pairs = zip(self.structure.operands, recipe.loads, strict=True)
        return [(x.bytes_in(recipe.held), load.stages) for x, load in pairs]

    def _bytes_in_flight(self, recipe: Tiled) -> float:
        operands = sum(size * max(stages - 1, 1) for size, stages in self._stage_bytes(recipe))
        return operands + self._ring_bytes(recipe) * (recipe.side_stages - 1)

    def _ring_bytes(self, recipe: Tiled) -> int:
        """Of one stage, if the epilogue's sources have their own."""
        has_ring = not (self.structure.streams or recipe.stages_patches)
        return self.problem.staged_bytes(recipe.staged, recipe.tile) if has_ring else 0

    def _resident(self, recipe: Tiled) -> int:
        if recipe.specializes:
            return 1
        sums = recipe.rows * (recipe.columns * len(self.structure.firsts) + recipe.width)
        shared = sum(size * stages for size, stages in self._stage_bytes(recipe))
        by_memory = (self.problem.target.shared_bytes + SYSTEM_BYTES) // (shared + SYSTEM_BYTES)
        by_registers = _REGISTERS // (sums + 64 * 32 * recipe.warps)
        return max(1, min(_MOST_RESIDENT, by_memory, by_registers))

    def _memory_bytes(self, recipe: Tiled, parts: int) -> float:
        problem = self.problem
        read, written = self.read, self.written if parts == 1 else 0
        is_apart = WIDTH in recipe.owned and WIDTH not in recipe.cluster
        if is_apart and self.tiles(recipe) * parts > problem.call.processors:
            read *= ceil_div(problem.sizes[WIDTH], recipe.width)  # its parts run one after another
        if not self.structure.streams or DEPTH in recipe.bounded:
            return read + written
        sharers = min(parts if self.is_masked else max(parts, recipe.band), SHARING_PARTS)
        size = formats.format_of(self.structure.firsts[0]).itemsize
        # Each step reads the block's rows again: from the cache, if all running blocks' fit there.
        running = min(self.tiles(recipe), problem.call.processors / sharers)
        row_bytes = size * recipe.rows * problem.sizes[DEPTH]
        missed = max(0.0, 1 - costs_of(problem.target).l2_bytes / (running * row_bytes))
        again = missed * row_bytes * self.tiles(recipe) * self.steps(recipe)
        return read + written + again
