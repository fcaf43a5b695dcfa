"""Dealing a frame out to threads, and counting the work that this makes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

from fuser.arch.costs import costs_of
from fuser.ir.graph.axes import Kind
from fuser.ir.graph.operations import is_scatter
from fuser.ir.graph.records import Graph, Node
from fuser.ir.index.expr import Expr, Var
from fuser.scheduler.call import VECTOR_BYTES, Call, distinct_shape
from fuser.scheduler.cost import Work, instructions_of
from fuser.scheduler.kinds import is_product, root_of
from fuser.scheduler.threaded.frames import MAX_TENSORS, Frame
from fuser.scheduler.threaded.steps import SECTOR_LANES, Threaded, loaded_ahead, stage

_THREADS, _WARP = 256, 32
_ROW_THREADS = 512  # the most for one row; each may then have 128 registers
_ROW_SHARE = 32  # the elements of a row that a thread should hold
_HELD_ELEMENTS = 64  # and the most that it can
_MOST_UNROLLED = 4
_THREAD_BYTES, _MOST_LOADS = 128, 16  # that a thread which walks down the rows has in flight
_RUNS = 16, 8, 4, 2  # of full vectors, that a block may take from each row
_LEAST_HELD_RUN = 4  # of them, if it holds its rows
_LINE_BYTES, _LOST_BYTES = 128, 16  # memory loses the time of some bytes on a run short of a line
_PROCESSOR_BYTES = 48 << 10  # in flight, with which the memory runs at its full speed
_FEWEST_BLOCKS, _MOST_BLOCKS = 2, 8  # that a split gives a processor; all must run at once
_LEAST_ROWS = 32  # that a thread should sum down before it meets the others
_BUSY_THREADS = 512  # on a processor; fewer wait for their own loads and results
_FAR_APART = 8  # elements, from which neighbouring lanes share little
_FULL_WAVES = 1 << 17  # elements for each processor
_ARRIVAL_BYTES = 48 << 10  # finding the last block takes as long as gathering so many
_LENT_COUNTS = 256  # of arrivals; more are cleared by a launch of their own
_WALKED_REGISTERS = 80  # the most for a thread's share of the rows and of their columns' sums
_FEW_ROWS = 3  # held, beside which a thread has room to work on two vectors of each
_LEAST_WALK, _AMPLE_WALK, _STAGES = 4, 16, 3
_PAIRS = 32  # elements of a frame for each in memory, from which the loads are shared out
_ADDRESSING = 12  # instructions to find, guard and load one vector
_LOAD_APART = 48  # that could run while the cache serves a warp whose lanes load from many lines
_RESIDENT_THREADS = 1536  # on one processor
_staged: WeakKeyDictionary[Graph, tuple[Frame, list[Node]] | None] = WeakKeyDictionary()


def recipes_of(graph: Graph, call: Call) -> list[tuple[Threaded, Work]]:
    """For the whole fusion as one kernel, the usual one first. None fits if it has no frame."""
    if graph not in _staged:
        _staged[graph] = stage(graph.draft()) if len(graph.live.order) <= 3 * MAX_TENSORS else None
    if not (staged := _staged[graph]):
        return []
    problem = _Problem(*staged, call)
    recipes = dict.fromkeys(problem.as_wanted(list(problem.recipes())))
    return [(recipe, problem.work(recipe)) for recipe in recipes]


class _Problem:
    def __init__(self, frame: Frame, copies: list[Node], call: Call) -> None:
        self.frame, self.copies, self.call, self.graph = frame, copies, call, frame.reference.graph
        self.sizes = call.usual_sizes(frame.reference)
        self.reduced = sorted(frame.dims(Kind.Reduction))
        self.row = math.prod(self.sizes[dim] for dim in self.reduced)
        self.rows = math.prod(n for dim, n in enumerate(self.sizes) if dim not in self.reduced)
        self.classes = tuple(
            _row_class(extent, call.size(self.graph, extent))
            for extent in (frame.dimensions[d].extent for d in self.reduced)
        )
        self.longest, self.rereads = math.prod(self.classes), frame.passes > 1
        self.can_bound = all(_can_bound(frame.dimensions[dim].extent) for dim in self.reduced)
        self.walked = math.prod(self.sizes[dim] for dim in frame.walked)
        self.held = max(frame.rows_held, 1)
        self.in_rows = [t for t in frame.computed if frame.spans(t).issuperset(self.reduced)]
        self.read = sum(call.elements_read(t) * t.dtype.itemsize for t in self.graph.inputs)
        self.written = sum(call.elements(t) * t.dtype.itemsize for t in self.graph.outputs)

    @cached_property
    def is_of_pairs(self) -> bool:
        """Whether it reduces far more than it moves, as a sum over all pairs of points does."""
        frame, sizes = self.frame, self.sizes
        moved = (math.prod(sizes[dim] for dim in frame.spans(copy)) for copy in self.copies)
        is_plain = bool(self.reduced) and frame.passes == 1 and not frame.in_pieces
        is_plain &= not any(map(is_product, frame.reductions))  # to which the prices are fitted
        return is_plain and self.rows * self.row >= _PAIRS * max(moved, default=1)

    def recipes(self) -> Iterator[Threaded]:
        if not (dims := sorted(self.frame.spans(self.frame.reference))):
            yield Threaded(None, 1, 1)
            return
        longest = max(reversed(dims), key=self.sizes.__getitem__)
        (fastest, most), *others = self._traffic().most_common() or [(longest, 0)]
        second, size = others[0] if others else (fastest, 0)
        shorter, longer = sorted((self.sizes[fastest], self.sizes[second]))
        is_transposed = 0 < most <= 8 * size and shorter >= 64
        if 0 < most == size and _FAR_APART <= shorter < 64 <= longer and not self.reduced:
            # Narrow matrices are turned, and only their long side has room for vectors.
            fastest, second = sorted((fastest, second), key=lambda dim: -self.sizes[dim])
            is_transposed = True
        if self.frame.in_pieces:
            yield from (
                self._walking(fastest) if fastest in self.reduced and not is_transposed else ()
            )
        elif not self.reduced:
            yield self._pointwise(fastest, second if is_transposed else None)
        elif is_transposed and (fastest in self.reduced) != (second in self.reduced):
            along, across = (fastest, second) if fastest in self.reduced else (second, fastest)
            yield from self._along_rows(along, across)
        elif fastest in self.reduced:
            yield from self._along_rows(fastest)
        else:
            yield from self._across_rows(fastest)
        for dim in dims if self.is_of_pairs else ():  # who shares a load matters more than strides
            if self.sizes[dim] >= _WARP:
                yield from self._along_rows(dim) if dim in self.reduced else self._across_rows(dim)

    def as_wanted(self, recipes: list[Threaded]) -> list[Threaded]:
        """Only a row that is read once can be split."""
        split, vector = self.call.wanted.split, self.call.wanted.vector
        recipes = [x for x in recipes if x.vector == vector] or recipes
        if not split or not self.reduced or self.rereads or self.frame.in_pieces:
            return recipes
        alike = [recipe for recipe in recipes if recipe.reduced_blocks == split]
        return alike or [replace(recipe, reduced_blocks=split) for recipe in recipes]

    def _pointwise(self, fastest: int, across: int | None) -> Threaded:
        vector, spread = self._vector(fastest)
        threads = _THREADS if across is None else _THREADS // SECTOR_LANES
        loads = (self.frame.spans(copy) for copy in self.copies if not copy.is_output)
        is_expanding = self.frame.spans(self.frame.reference) not in loads
        if is_expanding and spread == 1 and self.rows >= _FULL_WAVES * self.call.processors:
            spread = _MOST_UNROLLED  # or each store would wait for small loads of its own
        is_long = self.sizes[fastest] >= _WARP * vector * spread // 2
        lanes = _WARP if spread > 1 and is_long and across is None else 1
        return Threaded(fastest, vector, threads, unroll=spread, across=across, lanes=lanes)

    def _along_rows(self, fastest: int, across: int | None = None) -> Iterator[Threaded]:
        """Threads take neighbouring vectors of one row, and a sector's worth of rows `across`."""
        wanted, (vector, spread) = _power_of_two(self.longest), self._vector(fastest)
        least_rows = 1 if across is None else SECTOR_LANES
        loaded = self._loaded_bytes(Threaded(fastest, vector, 1)) or VECTOR_BYTES
        least = max(vector * spread, VECTOR_BYTES // loaded)  # elements for a thread
        lanes = max(wanted * self.held // _ROW_SHARE, min(wanted // least, 32), 1)
        lanes = min(_power_of_two(lanes), _ROW_THREADS // least_rows)
        kept_threads, step = max(_THREADS // 2 // lanes, least_rows), lanes * vector
        recipe = Threaded(fastest, vector, kept_threads, lanes, across=across)
        if self.rereads and self.can_bound and self.longest * self.held <= lanes * _HELD_ELEMENTS:
            yield replace(recipe, unroll=-(-self.longest // step), bounds=self.classes)
        else:
            yield from self._in_steps(recipe, self.rows, step, spread)

    def _walking(self, fastest: int) -> Iterator[Threaded]:
        """A block takes whole rows in turn, and keeps the sums of their columns in registers."""
        frame, target, (vector, spread) = self.frame, self.call.target, self._vector(fastest)
        rows = self.held + len(frame.in_pieces)
        is_light = self.held <= _FEW_ROWS and 2 * vector * spread * rows <= _WALKED_REGISTERS
        lanes = -(-self.longest // (vector * spread * (2 if is_light else 1)))
        lanes = min(-(-lanes // _WARP) * _WARP, _power_of_two(lanes), _ROW_THREADS)
        kept_threads, unroll = _ROW_THREADS // lanes, -(-self.longest // (lanes * vector))
        if self.rows >= _MOST_BLOCKS * self.call.processors * self.walked:  # so blocks may be small
            enough = _power_of_two(max(self.walked // _AMPLE_WALK, -(-2 * _WARP // lanes)))
            kept_threads = min(kept_threads, enough)
        registers = unroll * vector * rows
        if not self.can_bound or registers > _WALKED_REGISTERS or not self.rows * self.row:
            return
        steps = self.walked // (kept_threads * _LEAST_WALK)
        pieces = self._parts(1, self.rows // self.walked, steps)
        stage_bytes = kept_threads * sum(
            copy.dtype.itemsize * (lanes * unroll * vector if fastest in frame.spans(copy) else 1)
            for copy in loaded_ahead(frame, self.copies, vector)
        )
        can_copy = target.has_cp_async and stage_bytes > 0
        room = target.shared_bytes * 3 // 4  # the reductions need some too
        stages = min(max(room // stage_bytes, 1), _STAGES) if can_copy else 1
        recipe = Threaded(fastest, vector, kept_threads, lanes, unroll=unroll, bounds=self.classes)
        yield replace(recipe, pieces=pieces, stages=stages)

    def _across_rows(self, fastest: int) -> Iterator[Threaded]:
        """Neighbouring threads take neighbouring rows. Few rows get more threads each."""
        vector, spread = self._vector(fastest)
        vectors = -(-self.rows // vector)
        if self.row <= 32 or vectors >= 2 * _THREADS * self.call.processors:
            yield from self._in_steps(Threaded(fastest, vector, _THREADS // 2), vectors, 1, spread)
        if is_spread := spread > 1 and self.sizes[fastest] >= _WARP * vector * spread // 2:
            lanes = min(_THREADS // _WARP, _power_of_two(self.longest))
            recipe = Threaded(fastest, vector, _WARP, lanes, spread=spread)
            yield from self._in_steps(recipe, self._threads_across(recipe), lanes, spread)
        room = vectors // (2 * _FEWEST_BLOCKS * self.call.processors)
        widest = _power_of_two(min(_THREADS * _LEAST_ROWS // self.longest, room))
        for run in _RUNS:
            kept_threads = min(max(run * spread, widest), _power_of_two(vectors), _THREADS // 2)
            lanes = min(_THREADS // kept_threads, _power_of_two(self.longest))
            recipe = Threaded(fastest, vector, kept_threads, lanes)
            found = self._in_steps(recipe, vectors, lanes, spread)
            yield from (x for x in found if not is_spread or x.reduced_blocks == 1)
        fills_its_class = 2 * self.row > self.longest  # as a thread walks all of that
        if self.rereads and self.can_bound and spread == 1 and fills_its_class:
            yield from self._holding_across(fastest, vector)

    def _holding_across(self, fastest: int, vector: int) -> Iterator[Threaded]:
        """With so many threads for each row that it stays in their registers."""
        lanes = _power_of_two(-(-self.longest * vector * self.held // _HELD_ELEMENTS))
        kept_threads = max(_THREADS // lanes, _LEAST_HELD_RUN)
        if lanes * kept_threads <= _ROW_THREADS:
            unroll = -(-self.longest // lanes)
            yield Threaded(fastest, vector, kept_threads, lanes, unroll=unroll, bounds=self.classes)

    def _threads_across(self, recipe: Threaded) -> int:
        """For all the rows, if each block's spread stays within the fastest dimension."""
        assert recipe.fastest is not None
        width, run = self.sizes[recipe.fastest], _WARP * recipe.vector * recipe.spread
        return self.rows // width * -(-width // run) * _WARP

    def _in_steps(self, recipe: Threaded, rows: int, step: int, spread: int) -> Iterator[Threaded]:
        most = _MOST_UNROLLED * min(spread, _MOST_UNROLLED)
        if recipe.fastest not in self.reduced:  # each element of its vector has sums of its own
            steps = _power_of_two(_THREAD_BYTES // self._in_flight(recipe))
            loads = _MOST_LOADS * 2 // recipe.spread // max(self._loaded_bytes(recipe) // 2, 1)
            most = max(min(steps, _MOST_LOADS if recipe.spread == 1 else loads), 2)
        recipe = replace(recipe, unroll=min(-(-self.longest // step), most))
        if not self.rereads:
            others = -(-rows // recipe.kept_threads)
            blocks = self._blocks_for_a_row(recipe, others, step * recipe.unroll)
            yield replace(recipe, reduced_blocks=blocks)
        yield recipe

    def _blocks_for_a_row(self, recipe: Threaded, others: int, step: int) -> int:
        """As many as run at once beside those of the other rows, if each gets a step."""
        in_flight = recipe.kept_threads * recipe.reduced_threads * self._in_flight(recipe)
        at_once = min(max(-(-_PROCESSOR_BYTES // in_flight), _FEWEST_BLOCKS), _MOST_BLOCKS)
        if recipe.fastest in self.reduced:  # ptxas keeps about half of those loads in flight
            at_once *= 2
        return self._parts(at_once, others, self.row // step)

    def _parts(self, at_once: int, others: int, most: int) -> int:
        """For so many blocks on each processor. Few values, so that lengths share kernels."""
        room = max(at_once * self.call.processors // max(others, 1), 1)
        unit = max(_power_of_two(room + 1) // 8, 1)
        blocks, steps = room // unit * unit, 1
        while 4 * steps <= most:
            steps *= 4
        return min(blocks, steps)

    def _in_flight(self, recipe: Threaded) -> int:
        """The bytes that a thread asks for together."""
        return recipe.vector * recipe.spread * recipe.unroll * max(self._loaded_bytes(recipe), 2)

    def _loaded_bytes(self, recipe: Threaded) -> int:
        """For each element of the frame."""
        return sum(copy.dtype.itemsize for copy in self._streamed(recipe) if not copy.is_output)

    def _streamed(self, recipe: Threaded) -> Iterator[Node]:
        """The loads and stores that move a new vector in each step."""
        steps = self.frame.walked or self.reduced
        for copy in self.copies:
            spans = self.frame.spans(copy)
            if recipe.fastest in spans and (not steps or spans.intersection(steps)):
                yield copy

    def _vector(self, fastest: int) -> tuple[int, int]:
        """The elements in one, and how many of those stand for a full one.

        A vector that does not divide its row would move element by element, and a warp's stores
        would each touch many sectors. So a thread then takes narrower ones, a warp's width apart.
        """
        along = [copy for copy in self.copies if fastest in self.frame.spans(copy)]
        narrowest = min((copy.dtype.itemsize for copy in along), default=4)
        extent = self.frame.dimensions[fastest].extent
        full = min(VECTOR_BYTES // narrowest, 8, _power_of_two(extent.value or 8))
        dividing = math.gcd(self.call.size(self.graph, extent), full)
        if self._moves_singly(fastest):
            dividing = 1
        vector = min(_power_of_two(self.call.wanted.vector or dividing), full)
        return vector, full // vector

    def _moves_singly(self, fastest: int) -> bool:
        """Whether elements are added to a table, or most large operands or a result lie apart.

        Then neighbouring lanes should take neighbouring elements, and so share sectors.
        """
        if any(map(is_scatter, self.graph.outputs)):
            return True
        frame, whole = self.frame, self.frame.spans(self.frame.reference)
        large = [copy for copy in self.copies if frame.spans(copy) == whole]
        apart = [copy for copy in large if 1 < self._stride(copy, fastest) < _FAR_APART]
        return any(copy.is_output for copy in apart) or 2 * len(apart) > len(large)

    def _stride(self, copy: Node, fastest: int) -> int:
        """Of a result along that dimension, or the least of an input."""
        if copy.is_output:
            places = [place for place in self.frame.places[copy] if place is not None]
            return math.prod(self.sizes[dim] for dim in places[places.index(fastest) + 1 :])
        if not (source := root_of(copy.producers[0])).is_input:
            return 1
        layout = self.call.inputs[self.graph.inputs.index(source)]
        pairs = zip(distinct_shape(layout), layout.strides, strict=True)
        return min((stride for size, stride in pairs if size > 1), default=1)

    def _traffic(self) -> Counter[int]:
        """For each dimension of the frame, the bytes that move with their neighbours along it."""
        frame, traffic = self.frame, Counter[int]()
        for copy in self.copies:
            if (dim := self._adjacent(copy)) is not None:
                elements = math.prod(max(self.sizes[each], 2) for each in frame.spans(copy))
                traffic[dim] += copy.dtype.itemsize * elements
        return traffic

    def _adjacent(self, copy: Node) -> int | None:
        """The frame's dimension along which its elements lie closest, unless it has only one."""
        dim = self.call.adjacent_dim(copy if copy.is_output else copy.producers[0])
        place = None if dim is None else self.frame.places[copy][copy.visible_dims()[dim]]
        return place if place in self.frame.spans(copy) else None

    # ---- The work ----

    def work(self, recipe: Threaded) -> Work:
        frame, elements = self.frame, self.rows * self.row
        threads = recipe.kept_threads * recipe.reduced_threads
        threads *= 1 if recipe.across is None or self.reduced else SECTOR_LANES
        rows_of_a_thread = 1 if recipe.fastest in self.reduced else recipe.vector
        rows_of_a_thread *= 1 if self.reduced else recipe.unroll
        rows_of_a_block = threads // recipe.reduced_threads * rows_of_a_thread
        blocks = -(-self.rows // rows_of_a_block) * recipe.reduced_blocks
        if recipe.spread > 1:
            rows_of_a_block *= recipe.spread
            blocks = self._threads_across(recipe) // _WARP * recipe.reduced_blocks
        stored_pieces = 0
        if recipe.pieces:
            blocks = self.rows // self.walked * recipe.pieces
            stored_pieces = blocks * self.row * len(frame.in_pieces) * 4
        passes = frame.passes if recipe.bounds is None else 1
        loaded = self._loaded_bytes(recipe)
        of_a_block = elements / max(blocks, 1)
        sums, is_split = rows_of_a_block * len(frame.reductions), recipe.reduced_blocks > 1
        resident = min((_ROW_THREADS if recipe.pieces else _RESIDENT_THREADS) // threads, 32)
        running = min(resident * self.call.processors / max(blocks, 1), 1)
        fits = self.read * running <= costs_of(self.call.target).l2_bytes  # it serves some passes
        moved = self.read * ((1 + passes) / 2 if fits else passes) + self.written
        in_flight = threads * self._in_flight(recipe)
        instructions = self._instructions(recipe) + self._loading(recipe) * passes
        if self.reduced and recipe.fastest not in self.reduced:
            at_work = threads * -(-blocks // self.call.processors)
            slowness = math.sqrt(max(_BUSY_THREADS / max(at_work, 1), 1))
            in_flight, instructions = int(in_flight / slowness**2) + 1, instructions * slowness
        return Work(
            tiles=blocks,
            launches=2 if is_split and blocks > _LENT_COUNTS * recipe.reduced_blocks else 1,
            memory_bytes=moved * self._waste(recipe) + stored_pieces,
            merged_bytes=stored_pieces,
            bytes_in_flight=in_flight * max(recipe.stages - 1, 1),
            gathered_bytes=_ARRIVAL_BYTES + recipe.reduced_blocks * sums * 4 if is_split else 0,
            resident=resident,
            loaded_bytes=of_a_block * loaded * passes,
            hidden_instructions=of_a_block * instructions,
        )

    def _instructions(self, recipe: Threaded) -> float:
        """For each element. A vector's elements share what does not vary along it."""
        own = {tensor for tensor in self.in_rows if recipe.fastest in self.frame.spans(tensor)}
        shared = instructions_of(tensor for tensor in self.in_rows if tensor not in own)
        return instructions_of(own) + shared / recipe.vector

    def _loading(self, recipe: Threaded) -> float:
        """The instructions for each element that find, load and widen its operands."""
        frame, loads = self.frame, [copy for copy in self.copies if not copy.is_output]
        together = max(recipe.vector * recipe.spread, min(recipe.unroll, _MOST_UNROLLED))
        if not self.is_of_pairs:
            widening = 2 if any(map(is_product, frame.reductions)) else 1
            addresses = max(len(loads), len(frame.reductions))
            return widening * len(loads) + _ADDRESSING * addresses / together

        def of_load(copy: Node) -> float:
            if recipe.fastest not in frame.spans(copy):
                return (_ADDRESSING / together + 1) / recipe.vector
            is_adjacent = self._adjacent(copy) == recipe.fastest and self._stride(copy, 0) == 1
            return 1 + (_ADDRESSING / together if is_adjacent else _LOAD_APART)

        return sum(of_load(x) for x in loads if not frame.spans(x).isdisjoint(self.reduced))

    def _waste(self, recipe: Threaded) -> float:
        """By how much short runs of each row slow the memory down."""
        if recipe.fastest is None or not self.reduced or recipe.fastest in self.reduced:
            return 1
        if (run := recipe.kept_threads * recipe.vector * recipe.spread) >= self.sizes[
            recipe.fastest
        ]:
            return 1
        run *= min((copy.dtype.itemsize for copy in self._streamed(recipe)), default=_LINE_BYTES)
        return 1 + _LOST_BYTES * max(1 / run - 1 / _LINE_BYTES, 0)


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _row_class(extent: Expr, size: int) -> int:
    """A fixed extent, or the top of a symbolic one's size class. Short rows have few classes."""
    if extent.value is not None:
        return max(size, 1)
    quarter = _power_of_two(size) // 4
    return next((top for top in (32, 256, 1024) if size <= top), 0) or -(-size // quarter) * quarter


def _can_bound(extent: Expr) -> bool:
    return extent.value is not None or isinstance(extent.atom, Var)
