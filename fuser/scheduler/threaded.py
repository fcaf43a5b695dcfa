"""The automatic schedule of pointwise operations, reductions and normalisations.

Every tensor gets those of these loops that it has dimensions for:

    [kept: BIDx, kept: threads, reduced: BIDy, reduced: threads, reduced: steps, unrolled, vector]

The vector is cut from the dimension that is adjacent in memory, and TIDx runs along what is left
of it. A row that is read again after its reduction stays in registers if it fits, and is computed
again from memory if not.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from fuser.ir import primitives
from fuser.ir.graph.axes import Axis, Kind
from fuser.ir.graph.enums import ParallelType
from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.operations import Gather, Slice, View
from fuser.ir.graph.records import Graph, Node
from fuser.ir.index.expr import Expr, Var
from fuser.scheduler.call import VECTOR_BYTES, Call
from fuser.scheduler.frames import MAX_TENSORS, Frame, addresses_of, frame_of
from fuser.scheduler.kinds import is_alias, is_index, is_reduction, reindexes, root_of

_THREADS = 256
_ROW_THREADS = 512  # the most for one row; each may then have 128 registers
_ROW_SHARE = 32  # the elements of a row that a thread should hold
_HELD_ELEMENTS = 64  # and the most that it can
_SECTOR_LANES = 16  # threads that read one 32-byte sector of a transposed 16-bit input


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

    def apply(self, graph: Graph) -> None:
        staged = _stage(graph)
        assert staged, "chosen for another fusion"
        frame, copies = staged
        reduced = sorted(frame.dims(Kind.Reduction))
        for dim, bound in zip(reduced, self.bounds or (), strict=False):
            if frame.dimensions[dim].extent.value is None:
                primitives.bound(frame.reference, dim, bound)
        self._arrange(frame)
        if others := [t for t in graph.live.order if t in frame.places and t != frame.reference]:
            primitives.propagate(frame.reference, to=others, parallel=True)
        for tensor in copies:
            has_vector = self.vector > 1 and self.fastest in frame.spans(tensor)
            if has_vector and not tensor.space.is_broadcast(tensor.axes[-1]):
                primitives.parallelize(tensor, -1, ParallelType.Vectorize)
        held = _separate_passes(graph, frame, holds_rows=self.bounds is not None)
        for tensor in filter(is_reduction, list(graph.live.order)):
            if self.reduced_threads * self.reduced_blocks > 1:
                primitives.rfactor(
                    tensor,
                    [
                        a
                        for a in tensor.axes
                        if tensor.space.only_reduces(a) and _is_serial(tensor, a)
                    ],
                )
        for tensor in reversed(graph.live.order):
            if tensor.consumers and (tensor in frame.places or is_reduction(tensor)):
                in_row = tensor in frame.places and not frame.spans(tensor).isdisjoint(reduced)
                in_steps = in_row and tensor not in held and not is_reduction(tensor)
                position = _parallel_prefix(tensor) + in_steps * (1 + (self.unroll > 1))
                if len(tensor.consumers) == 1 and (in_steps or not reduced):
                    position = len(tensor.axes)
                if position:
                    primitives.inline_at(tensor, position, best_effort=True)

    def _arrange(self, frame: Frame) -> None:
        """Make the loops of the module's picture on the reference."""
        tensor, reduced = frame.reference, frame.dims(Kind.Reduction)
        loops: list[Hashable] = list(range(len(frame.dimensions)))

        def split(loop: Hashable, factor: int, part: str, inner: bool = True) -> None:
            place = loops.index(loop)
            primitives.split(tensor, place, factor, inner)
            loops.insert(place + inner, part)

        def reorder(order: list[Hashable]) -> None:
            if moves := {loops.index(x): i for i, x in enumerate(order) if loops[i] != x}:
                primitives.reorder(tensor, moves)
            loops[:] = order

        if self.vector > 1:
            split(self.fastest, self.vector, "vector")
        if self.across is not None:
            split(self.fastest, self.kept_threads, "kept threads")
            split(self.across, _SECTOR_LANES, "across")
        dims = sorted(range(len(frame.dimensions)), key=lambda dim: dim == self.fastest)
        groups = {
            "kept blocks": [dim for dim in dims if dim not in reduced],
            "steps": [dim for dim in dims if dim in reduced],
        }
        named = [loop for loop in loops if isinstance(loop, str)]
        reorder([*groups["kept blocks"], *groups["steps"], *named])
        for place, (name, group) in enumerate(item for item in groups.items() if item[1]):
            for _ in group[1:]:
                primitives.merge(tensor, place)
            loops[place : place + len(group)] = [name]
        if "kept blocks" in loops and self.kept_threads > 1 and self.across is None:
            split("kept blocks", self.kept_threads, "kept threads")
        if self.reduced_threads > 1:
            split("steps", self.reduced_threads, "reduced threads")
        if self.unroll > 1:
            split("steps", self.unroll, "unrolled")
        if self.reduced_blocks > 1:
            split("steps", self.reduced_blocks, "reduced blocks", inner=False)
        x_is_kept = self.across is None and (
            self.fastest not in reduced or self.reduced_threads < 2
        )
        kinds = {
            "kept blocks": ParallelType.BIDx,
            "kept threads": ParallelType.TIDx if x_is_kept else ParallelType.TIDy,
            "across": ParallelType.TIDx,
            "reduced blocks": ParallelType.BIDy,
            "reduced threads": ParallelType.TIDy if x_is_kept else ParallelType.TIDx,
            "steps": ParallelType.Serial,
            "unrolled": ParallelType.Unroll,
        }
        reorder([loop for loop in [*kinds, "vector"] if loop in loops])
        for name, kind in kinds.items():
            if name in loops and kind is not ParallelType.Serial:
                primitives.parallelize(tensor, loops.index(name), kind)


def _is_serial(tensor: Node, axis: Axis) -> bool:
    return tensor.parallel_type(axis) in (ParallelType.Serial, ParallelType.Unroll)


def _parallel_prefix(tensor: Node) -> int:
    return next(
        (n for n, axis in enumerate(tensor.axes) if _is_serial(tensor, axis)), len(tensor.axes)
    )


def _stage(graph: Graph) -> tuple[Frame, list[Node]] | None:
    """Make every load and store a copy of its own. Returns the frame, and those copies."""
    read = {output for output in graph.outputs if output.consumers}
    for output in graph.outputs:
        primitives.cache_before(output)
        if output in read:
            primitives.duplicate(output, output.consumers)
    order, formulas = graph.live.order, formulas_of(graph)
    sources = {*graph.inputs, *filter(is_index, order)}
    for gather in (tensor for tensor in order if isinstance(tensor.operation, Gather)):
        if not formulas.issuperset(use.tensor for use in gather.operation.uses[1:]):
            return None
        sources |= addresses_of(gather, formulas)
    computed = [tensor for tensor in order if root_of(tensor) not in sources]
    if (frame := frame_of(computed, graph.outputs)) is None:
        return None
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


# ---- The heuristic ----


def choose(graph: Graph, call: Call) -> Threaded | None:
    """The recipe for the whole fusion as one kernel, or None if it should be several."""
    if len(graph.live.order) > 3 * MAX_TENSORS or not (staged := _stage(graph := graph.copy())):
        return None
    frame, copies = staged
    if frame.starves(call):
        return None
    sizes = [call.size(graph, dimension.extent) for dimension in frame.dimensions]
    reduced = sorted(frame.dims(Kind.Reduction))
    traffic = _traffic(copies, call, frame, sizes)
    if not traffic:  # nothing is loaded or stored along any dimension
        return Threaded(None, 1, 1)
    (fastest, most), *others = traffic.most_common()
    vector = _vector(copies, frame, fastest)
    if not reduced:
        if others and 8 * others[0][1] >= most and min(sizes[fastest], sizes[others[0][0]]) >= 64:
            return Threaded(fastest, vector, _THREADS // _SECTOR_LANES, across=others[0][0])
        return Threaded(fastest, vector, _THREADS)
    row = math.prod(sizes[dim] for dim in reduced)
    rows = math.prod(size for dim, size in enumerate(sizes) if dim not in reduced)
    rereads = frame.rereads
    classes = [_row_class(frame.dimensions[dim].extent, sizes[dim]) for dim in reduced]
    top = math.prod(classes)
    if fastest in reduced:
        wanted = _power_of_two(top)
        lanes = min(max(wanted // _ROW_SHARE, min(wanted // vector, 32), 1), _ROW_THREADS)
        kept_threads, step = max(_THREADS // 2 // lanes, 1), lanes * vector
        boundable = all(_can_bound(frame.dimensions[dim].extent) for dim in reduced)
        if rereads and boundable and top <= lanes * _HELD_ELEMENTS:
            steps = -(-top // step)
            return Threaded(fastest, vector, kept_threads, lanes, 1, steps, tuple(classes))
    else:
        rows = -(-rows // vector)
        is_ample = row <= 32 or rows >= 2 * _THREADS * call.processors
        kept_threads = _THREADS // 2 if is_ample else 32 if rows > 4 else 4
        step = lanes = 1 if is_ample else _THREADS // kept_threads
    blocks = 1
    while not rereads and blocks < 256 and row >= 16 * blocks * step:
        if -(-rows // kept_threads) * blocks >= 2 * call.processors:
            break
        blocks *= 4
    return Threaded(fastest, vector, kept_threads, lanes, blocks, min(-(-top // step), 4))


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


def _vector(copies: list[Node], frame: Frame, fastest: int) -> int:
    narrowest = min(copy.dtype.itemsize for copy in copies if fastest in frame.spans(copy))
    fixed = frame.dimensions[fastest].extent.value
    return min(VECTOR_BYTES // narrowest, 8, 8 if fixed is None else _power_of_two(fixed))


def _traffic(copies: list[Node], call: Call, frame: Frame, sizes: list[int]) -> Counter[int]:
    """For each dimension of the frame, the bytes that move with their neighbours along it."""
    traffic: Counter[int] = Counter()
    for copy in copies:
        dim = _adjacent(copy if copy.is_output else copy.producers[0], call)
        if dim is not None and (place := frame.places[copy][dim]) in frame.spans(copy):
            elements = math.prod(max(sizes[each], 2) for each in frame.spans(copy))
            traffic[place or 0] += copy.dtype.itemsize * elements
    return traffic


def _adjacent(tensor: Node, call: Call) -> int | None:
    """The dimension with the least stride, of an argument or of an alias of one."""
    operation = tensor.operation
    dims = [d for d, dimension in enumerate(tensor.visible()) if dimension.kind is Kind.Iteration]
    if tensor.is_input:
        strides = call.inputs[tensor.graph.inputs.index(tensor)].strides
        return min(reversed(dims), key=lambda dim: strides[dim] or math.inf, default=None)
    if not is_alias(tensor):
        return max(dims, default=None)
    dim = _adjacent(operation.uses[0].tensor, call)
    if dim is None or isinstance(operation, Slice):
        return dim
    if isinstance(operation, View):
        return next((results[-1] for sources, results in operation.groups if dim in sources), None)
    return operation.uses[0].dims[dim]
