"""A threaded recipe as calls of primitives.

Every tensor gets those of these loops that it has dimensions for:

    [kept: BIDx, kept: threads, reduced: BIDy, reduced: threads, reduced: steps, unrolled, vector]

The vector is cut from the dimension that is adjacent in memory, and TIDx runs along what is left
of it. A row that is read again after its reduction stays in registers if it fits, and is computed
again from memory if not.

With sums down the rows as well, a block walks one piece of the rows, and loads them ahead:

    [kept and piece: BIDx, walk, kept: threads, reduced: threads, reduced: steps, unrolled, vector]
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from fuser.ir import primitives
from fuser.ir.graph.axes import Axis, Kind, Part
from fuser.ir.graph.enums import LoadStoreOp, MemoryType, ParallelType
from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.operations import Copy, Gather, Pieces, Segment, Span
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.segments import beyond_one_kernel, is_joined, ragged_of
from fuser.ir.graph.storage import storage_types
from fuser.scheduler.call import VECTOR_BYTES
from fuser.scheduler.kinds import is_index, is_reduction, reindexes, root_of
from fuser.scheduler.outputs import copy_in_registers
from fuser.scheduler.threaded.frames import Frame, addresses_of, frame_of

SECTOR_LANES = 16  # threads that read one 32-byte sector of a transposed 16-bit input


@dataclass(frozen=True)
class Threaded:
    fastest: int | None  # the frame's dimension that the vector and TIDx run along
    vector: int
    kept_threads: int
    reduced_threads: int = 1
    reduced_blocks: int = 1
    unroll: int = 1  # steps whose loads are in flight together
    bounds: tuple[int, ...] | None = None  # on the reduced extents, if rows stay in registers
    across: int | None = None  # a dimension that is adjacent in a transposed input
    lanes: int = 1  # of the kept threads, whose unrolled steps stay in one row and share its index
    spread: int = 1  # narrow vectors that a thread takes from each row that it sums down
    pieces: int = 0  # of the rows, if they are also summed down
    stages: int = 1  # of the shared memory through which a walk's rows arrive

    def apply(self, graph: Graph) -> None:
        staged = stage(graph)
        assert staged, "chosen for another fusion"
        frame, copies = staged
        reduced = sorted(frame.dims(Kind.Reduction))
        for dim, bound in zip(reduced, self.bounds or (), strict=False):
            if frame.dimensions[dim].extent.value is None:
                primitives.bound(frame.reference, dim, bound)
        ahead = self._add_stages(frame, copies)
        for model, others in _models(graph, frame).items():
            self._arrange(model, frame)
            if others:
                primitives.propagate(model, to=others, parallel=True)
        for tensor in copies:
            if self.vector > 1 and self.fastest in frame.spans(tensor):
                real = [n for n, x in enumerate(tensor.axes) if not tensor.space.is_broadcast(x)]
                if real[-1] + 1 < len(tensor.axes):  # a dimension of length 1 that the frame lacks
                    primitives.reorder(tensor, {real[-1]: -1})
                primitives.parallelize(tensor, -1, ParallelType.Vectorize)
        held = _separate_passes(graph, frame, holds_rows=self.bounds is not None)
        for tensor in filter(is_reduction, list(graph.live.order)):
            if self.reduced_threads * self.reduced_blocks > 1 or tensor in frame.in_pieces:
                primitives.rfactor(
                    tensor,
                    [
                        a
                        for a in tensor.axes
                        if tensor.space.only_reduces(a) and _is_serial(tensor, a)
                    ],
                )
        # Steps that run over the ends of rows pick no tile of a tensor that lacks a dimension.
        crosses_rows = not reduced and self.unroll > 1 and self.lanes == 1 and self.across is None
        for tensor in reversed(graph.live.order):
            if tensor in ahead:
                primitives.inline_at(tensor, 2)  # in the walk
            elif tensor.consumers and (tensor in frame.places or is_reduction(tensor)):
                in_row = tensor in frame.places and not frame.spans(tensor).isdisjoint(reduced)
                in_steps = in_row and tensor not in held and not is_reduction(tensor)
                step_loops = 2 if self.unroll > 1 else 1
                position = self._outer_loops(tensor) + (step_loops if in_steps else 0)
                if len(tensor.consumers) == 1 and (in_steps or not reduced):
                    position = len(tensor.axes)
                elif crosses_rows and position < len(tensor.axes):
                    position += 1
                if position:
                    primitives.inline_at(tensor, position, best_effort=True)

    def reads_first(self, graph: Graph, number: int, result: int) -> bool:
        """Whether each element of that output waits for every load of that input's at its place."""
        staged = stage(graph := graph.draft())
        assert staged, "chosen for another fusion"
        frame, output = staged[0], graph.outputs[result]
        _separate_passes(graph, frame, holds_rows=self.bounds is not None)
        earlier = graph.live.leading_to([output])
        return output in frame.places and all(
            isinstance(load.operation, Copy)
            and load in earlier
            and frame.places.get(load) == frame.places[output]
            and frame.spans(load) == frame.spans(frame.reference)
            for load in graph.inputs[number].consumers
        )

    def _add_stages(self, frame: Frame, copies: list[Node]) -> list[Node]:
        """No load passes the barriers of a row's reduction, so later rows come by cp.async."""
        tiles = []
        for copy in loaded_ahead(frame, copies, self.vector) if self.stages > 1 else ():
            tile = primitives.cache_after(copy.producers[0], LoadStoreOp.CpAsync, uses=[copy])
            primitives.set_memory_type(tile, MemoryType.Shared)
            primitives.circular_buffer(tile, self.stages)
            # cp.async passes by the first cache, so neighbours must ask for a sector together.
            vector = min(self.vector, VECTOR_BYTES // tile.dtype.itemsize)
            replace(self, vector=vector, unroll=self.unroll * self.vector // vector)._arrange(
                tile, frame
            )
            if vector > 1 and self.fastest in frame.spans(copy):
                primitives.parallelize(tile, -1, ParallelType.Vectorize)
            tiles.append(tile)
        return tiles

    def _outer_loops(self, tensor: Node) -> int:
        """How many of its axes come before the steps along a row."""

        def is_walk(axis: Axis) -> bool:
            return any(isinstance(x, Part) and not x.factor_is_inner for x in axis.history())

        serial = (n for n, axis in enumerate(tensor.axes) if _is_serial(tensor, axis))
        steps = (n for n in serial if not (self.pieces and is_walk(tensor.axes[n])))
        return next(steps, len(tensor.axes))

    def _nearness(self, dim: int) -> tuple[bool, bool]:
        return dim == self.fastest, dim == self.across

    def _arrange(self, tensor: Node, frame: Frame) -> None:
        """Make the loops of the module's picture on a tensor that has the frame's dimensions."""
        reduced = frame.dims(Kind.Reduction)
        loops: list[Hashable] = list(range(len(frame.dimensions)))

        def split(loop: Hashable, factor: int, part: str, inner: bool = True) -> None:
            place = loops.index(loop)
            primitives.split(tensor, place, factor, inner)
            loops.insert(place + 1 if inner else place, part)

        def reorder(order: list[Hashable]) -> None:
            if moves := {loops.index(x): i for i, x in enumerate(order) if loops[i] != x}:
                primitives.reorder(tensor, moves)
            loops[:] = order

        if self.vector > 1:
            split(self.fastest, self.vector, "vector")
        has_own_lanes = self.across is not None and not reduced  # else the kept threads run across
        if has_own_lanes:
            split(self.fastest, self.kept_threads, "kept threads")
            split(self.across, SECTOR_LANES, "across")
        elif self.spread > 1:
            split(self.fastest, self.kept_threads, "kept threads")
            split(self.fastest, self.spread, "spread")
        elif self.lanes > 1:
            split(self.fastest, self.lanes, "across")
        has_lanes = "across" in loops
        if has_lanes and self.unroll > 1:
            split(self.fastest, self.unroll, "unrolled")
        dims = sorted(range(len(frame.dimensions)), key=self._nearness)
        segments, along = _segments(frame)
        dims = sorted((dim for dim in dims if dim != segments), key=lambda dim: dim != along)
        kept = [dim for dim in dims if dim not in reduced and dim not in frame.walked]
        # Other tensors may lack a dimension of length 1, so it has no part in the shared loops.
        units = [dim for dim in kept if dim in frame.dims(Kind.Broadcast)]
        groups = {
            "kept blocks": [dim for dim in kept if dim not in units],
            "walk": frame.walked,
            "steps": [dim for dim in dims if dim in reduced],
        }
        named: list[Hashable] = [loop for loop in loops if isinstance(loop, str)]
        named += [] if segments is None else [segments]
        reorder([*groups["kept blocks"], *groups["walk"], *groups["steps"], *named, *units])
        for place, (name, group) in enumerate(item for item in groups.items() if item[1]):
            for _ in group[1:]:
                primitives.merge(tensor, place)
            loops[place : place + len(group)] = [name]
        if self.pieces:
            split("walk", self.kept_threads, "kept threads")
            split("walk", self.pieces, "pieces", inner=False)
            if has_kept := "kept blocks" in loops:
                primitives.merge(tensor, 0)
            loops[: 1 + has_kept] = ["kept blocks"]
        elif "kept blocks" in loops and self.kept_threads > 1 and "kept threads" not in loops:
            split("kept blocks", self.kept_threads // self.lanes, "kept threads")
            if self.unroll > 1 and not (reduced or has_lanes):
                split("kept blocks", self.unroll, "unrolled")
        if segments is not None:  # each has its own number of blocks
            reorder(sorted(loops, key=lambda loop: loop != segments))
            primitives.merge(tensor, 0)
            loops.remove(segments)
        if self.reduced_threads > 1:
            split("steps", self.reduced_threads, "reduced threads")
        if self.unroll > 1 and reduced:
            split("steps", self.unroll, "unrolled")
        if self.reduced_blocks > 1:
            split("steps", self.reduced_blocks, "reduced blocks", inner=False)
        x_is_reduced = self.fastest in reduced and self.reduced_threads > 1 and self.across is None
        x_is_kept = not (x_is_reduced or has_lanes)
        kinds = {
            "kept blocks": ParallelType.BIDx,
            "walk": ParallelType.Serial,
            "kept threads": ParallelType.TIDx if x_is_kept else ParallelType.TIDy,
            "across": ParallelType.TIDx,
            "reduced blocks": ParallelType.BIDy,
            "reduced threads": ParallelType.TIDy if x_is_kept else ParallelType.TIDx,
            "steps": ParallelType.Serial,
            "unrolled": ParallelType.Unroll,
            "spread": ParallelType.Unroll,
        }
        reorder([loop for loop in [*kinds, "vector", *units] if loop in loops])
        if "kept blocks" in loops and segments is None and not self.pieces:
            primitives.reverse(tensor, 0)  # what the kernel before stored last is still cached
        for name, kind in kinds.items():
            if name in loops and kind is not ParallelType.Serial:
                primitives.parallelize(tensor, loops.index(name), kind)


def _segments(frame: Frame) -> tuple[int | None, int | None]:
    """The frame's dimension that counts the segments of a joined result, and the one along them."""
    output = frame.reference.graph.outputs[0]
    if not is_joined(output):
        return None, None
    _, segments, along = ragged_of(output)
    return frame.places[output][segments], frame.places[output][along]


def _models(graph: Graph, frame: Frame) -> dict[Node, list[Node]]:
    """The tensors that loops are made on, each with those that copy them from it.

    A path carries only the dimensions that all its tensors have. So where two reductions share
    nothing but a row, as two products of one vector do, each is a model.
    """
    reference = frame.reference
    unclaimed = {tensor for tensor in graph.live.order if tensor in frame.places}
    whole = {tensor for tensor in unclaimed if frame.places[tensor] == frame.places[reference]}

    def claim(group: list[Node], among: set[Node]) -> None:
        for tensor in group:  # which grows
            found = unclaimed.intersection([*tensor.producers, *tensor.consumers], among)
            unclaimed.difference_update(found)
            group += found

    groups: dict[Node, list[Node]] = {}
    for tensor in (reference, *frame.reductions):
        if tensor in unclaimed and tensor in whole:
            unclaimed.remove(tensor)
            claim(groups.setdefault(tensor, [tensor]), whole)
    for group in groups.values():
        claim(group, unclaimed)
    place = graph.live.place
    return {model: sorted(group[1:], key=place.__getitem__) for model, group in groups.items()}


def _is_serial(tensor: Node, axis: Axis) -> bool:
    return tensor.parallel_type(axis) in (ParallelType.Serial, ParallelType.Unroll)


def loaded_ahead(frame: Frame, copies: list[Node], vector: int) -> list[Node]:
    """The loads that a walk makes anew for each row, and that cp.async can make."""
    found = []
    for copy in (x for x in copies if not x.is_output and root_of(x.producers[0]).is_input):
        spans = frame.spans(copy)
        is_row = spans == frame.spans(frame.reference)
        is_walked = is_row or spans == frame.dims(Kind.Iteration)
        has_words = copy.dtype.itemsize * (vector if is_row else 1) >= 4
        if is_walked and has_words and frame.is_in_order(copy) and copy.dtype.is_floating_point:
            found.append(copy)
    return found


def stage(graph: Graph) -> tuple[Frame, list[Node]] | None:
    """Make every load and store a copy of its own. Returns the frame, and those copies."""
    if beyond_one_kernel(graph):
        return None
    copy_in_registers(graph)
    types = storage_types(graph.live.order)
    for output in graph.outputs:  # a vector is stored from registers of its own type
        is_copy = isinstance(output.operation, Copy)
        if is_copy and types[root_of(output.producers[0])] is not output.dtype:
            primitives.cache_before(output)
    order, formulas = graph.live.order, formulas_of(graph)
    sources = {*graph.inputs, *filter(is_index, order)}
    for gather in (tensor for tensor in order if isinstance(tensor.operation, Gather)):
        if not formulas.issuperset(use.tensor for use in gather.operation.uses[1:]):
            return None
        sources |= addresses_of(gather, formulas)
    pieces = [tensor for tensor in order if isinstance(tensor.operation, Pieces)]
    if pieces and any(isinstance(tensor.operation, Segment | Span) for tensor in order):
        return None
    listed = {x: tensor.producers[0] for tensor in pieces for x in (tensor, *tensor.consumers)}
    computed = [t for t in order if root_of(t) not in sources and t not in listed]
    if (frame := frame_of(computed, [listed.get(t, t) for t in graph.outputs])) is None:
        return None
    for tensor, total in listed.items():
        places = enumerate(frame.places[total])
        frame.places[tensor] = (None, *(place for dim, place in places if dim not in frame.walked))
    computed = list(frame.computed)
    copies, plain = list(graph.outputs), {tensor for tensor in computed if not reindexes(tensor)}
    for source, consumers in [(source, source.consumers) for source in frame.loaded]:
        readers = [tensor for tensor in consumers if tensor in plain]
        everyone = readers == consumers
        copies.append(
            primitives.cache_after(source)
            if everyone
            else primitives.cache_after(source, uses=readers)
        )
        frame.places[copies[-1]] = frame.places.pop(source)
    for gather in (t for t in computed if isinstance(t.operation, Gather) and not t.is_output):
        copies.append(primitives.cache_after(gather))
        frame.places[copies[-1]] = frame.places[gather]
    return frame, copies


def _depths(graph: Graph) -> dict[Node, int]:
    """How many reductions, one after another, each tensor waits for."""
    depths: dict[Node, int] = {}
    for tensor in graph.live.order:
        depths[tensor] = max((depths[p] + is_reduction(p) for p in tensor.producers), default=0)
    return depths


def _separate_passes(graph: Graph, frame: Frame, holds_rows: bool) -> set[Node]:
    """A tensor that several passes over a row read is duplicated for each, or else held whole."""
    reduced, held = frame.dims(Kind.Reduction), set()
    passes: dict[Node, Hashable] = dict(_depths(graph))
    for tensor in reversed(graph.live.order):
        along = frame.spans(tensor) & reduced if tensor in frame.places else set()
        if not along or is_reduction(tensor) or tensor.is_output:
            continue
        readers: dict[Hashable, list[Node]] = {}
        for consumer in tensor.consumers:
            readers.setdefault(passes[consumer], []).append(consumer)
        passes[tensor], *later = readers
        if later and holds_rows and along == reduced:
            held.add(tensor)
            passes[tensor] = tensor  # a pass of its own
            continue
        for each in later:
            twin = primitives.duplicate(tensor, readers[each])
            passes[twin], frame.places[twin] = each, frame.places[tensor]
    return held
