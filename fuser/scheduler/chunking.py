"""A plan whose temporaries would be huge is repeated over chunks of one axis.

For a linear layer with its cross-entropy and their gradients, the axis is the tokens:

    before:          count the targets
    for each chunk:  logits; their gradient; its rows of dX; dW += its part
    after:           divide the loss
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from fuser.ir.algebra.rearranging import rearranges
from fuser.ir.algebra.reaxing import Merge, reaxed
from fuser.ir.graph.arguments import add_extent, add_input
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.editing import hand_over
from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.operations import (
    Alias,
    Copy,
    Extent,
    Gather,
    Input,
    Iota,
    Pointwise,
    Reduce,
    function_of,
)
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.sameness import Axes
from fuser.ir.index.expr import Expr
from fuser.scheduler.call import Call, extent_layout, layout_of
from fuser.scheduler.linking import Linker, Parts
from fuser.scheduler.pins import Phase
from fuser.scheduler.plan import Argument, Buffer, Plan, buffer_for
from fuser.scheduler.reusing import scratch_bytes
from fuser.scheduler.segmentation.nodes import Cut, Nodes
from fuser.scheduler.segmentation.segments import Value

MOST_SCRATCH = 2**30 + 2**26
_MOST_CHUNKS = 2**14
_TILE = 256  # a long chunk is a multiple of it
_WORTH_OF_HALVING = 0.15  # the temporaries, as a share of the time without chunks
_CHUNKABLE = (Input, Iota, Pointwise, Reduce, Copy, Alias, Gather)  # and none of their subclasses

PlanOf = Callable[[Phase, Graph, Call], Plan]
PlanOfPart = Callable[[str, Graph, Call], Plan]
Place = tuple[str, int]  # a product's name, and one of its dimensions


class _Unfit(Exception):
    pass


class Chunker:
    """For one form of a fusion."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.nodes = parts, parts.nodes
        self.phases: dict[Place, tuple[Cut, Cut, Cut] | None] = {}
        self.bodies: dict[tuple[Graph, Place], _Body | None] = {}

    def smaller(self, whole: Plan, call: Call, plan_of: PlanOf) -> Plan:
        """The quickest plan in chunks, if the memory that it saves is worth its time."""

        def pays(plan: Plan) -> bool:
            saving = scratch_bytes(whole) / max(scratch_bytes(plan), MOST_SCRATCH // 2)
            slowest = 1 + _WORTH_OF_HALVING * max(math.log2(saving), 1)
            return saving >= 4 / 3 and plan.us <= slowest * whole.us

        return min(filter(pays, self._plans(call, plan_of)), key=lambda x: x.us, default=whole)

    def _plans(self, call: Call, plan_of: PlanOf) -> Iterator[Plan]:
        product = max(self.nodes.products, key=call.elements, default=None)
        for place in [(product.name, dim) for dim in product.visible_dims()] if product else ():
            if plan := self.along(place, call, plan_of):
                yield plan

    def along(self, place: Place, call: Call, plan_of: PlanOf) -> Plan | None:
        if place not in self.phases:
            is_known = any(
                x.name == place[0] and place[1] in x.visible_dims() for x in self.nodes.products
            )
            self.phases[place] = _phases(self.nodes, place) if is_known else None
        if (phases := self.phases[place]) is None:
            return None

        def part(name: str, graph: Graph, own: Call) -> Plan:
            plan = plan_of(phase := Phase(*place, name), graph, own)
            steps = (replace(x, pin=x.pin and replace(x.pin, phase=phase)) for x in plan.steps)
            return replace(plan, steps=tuple(steps))

        def repeated(segment: Graph, own: Call) -> Plan:
            if (segment, place) not in self.bodies:
                segment.name = self.parts.graph.name
                self.bodies[segment, place] = _body_of(segment, place)
            if (body := self.bodies[segment, place]) is None:
                raise _Unfit
            return body.repeated(own, part)

        linker = Linker(self.parts, call)
        before, after = partial(part, "before"), partial(part, "after")
        planners: list[Callable[[Graph, Call], Plan]] = [before, repeated, after]
        reason = "the plan is repeated over chunks, to save memory"
        try:
            for cut, kernels in zip(phases, planners, strict=True):
                if cut.outputs:
                    linker.add(cut, kernels, before, lambda _: reason)
        except _Unfit:
            return None
        return linker.plan()


def _axis_of(graph: Graph, place: Place) -> tuple[Axes, int | None]:
    axes = Axes(dict.fromkeys([*graph.inputs, *graph.live.order]))
    return axes, axes.of[graph.by_name[place[0]]][place[1]]


def _phases(nodes: Nodes, place: Place) -> tuple[Cut, Cut, Cut] | None:
    """What is computed before the chunks, for each, and after them."""
    graph = nodes.graph
    axes, axis = _axis_of(graph, place)
    large = graph.live.reached_from(x for x in nodes.products if axis in axes.of[x])
    along = [node for node in nodes.reads if axis in axes.of[node]]
    sums = [_last_copy(x) for x in along if x in large and axis in axes.reduced_by(x)]
    late = graph.live.reached_from(reader for node in sums for reader in node.consumers)
    if axis is None or not late.isdisjoint(along):
        return None
    ends = [*sums, *(node for node in along if node in large and node.is_output)]
    outside = {x for x in nodes.reads if axis not in axes.of[x] or axis in axes.reduced_by(x)}
    body = nodes.closure(ends, outside - large)
    after = nodes.closure((x for x in graph.outputs if x in late), set(nodes.reads) - late)
    needed = {*map(Value, graph.outputs), *nodes.values_read(after)}
    stored = {value for value in needed if value.tensor in ends}
    early = {x for x in needed - stored if x.tensor not in after} | nodes.values_read(body)
    before = nodes.closure(value.tensor for value in early)
    if not stored or not before.isdisjoint(ends):
        return None
    results = (value for value in needed if value.tensor in after)
    return (
        nodes.cut(before, early, False),
        nodes.cut(body, stored, False),
        nodes.cut(after, results, False),
    )


def _last_copy(total: Node) -> Node:
    """Of the casts to float32 through which alone a sum is read."""
    last = tensor = total
    while len(tensor.consumers) == 1 and not tensor.is_output:
        (tensor,) = tensor.consumers
        if not _is_cast(tensor) or tensor.dtype is not torch.float32:
            break
        last = last if rearranges(tensor) else tensor
    return last


def _is_cast(tensor: Node) -> bool:
    return function_of(tensor) == "cast" or rearranges(tensor)


@dataclass(frozen=True)
class _Body:
    """Each graph takes the segment's inputs, then `lengths`, then its chunk's start."""

    segment: Graph
    extent: Expr
    dims: list[int | None]  # of each input and output: that along the axis
    lengths: list[Expr]
    first: Graph
    later: Graph  # also takes each sum so far, whose place its new one takes

    def repeated(self, call: Call, plan_of: PlanOfPart) -> Plan:
        length = call.size(self.segment, self.extent)
        size = self._size(call, length, plan_of)
        buffers, steps = [buffer_for(x, call) for x in self.segment.outputs], []
        results = tuple(range(len(call.inputs), len(call.inputs) + len(buffers)))

        def allocate(buffer: Buffer) -> int:
            buffers.append(buffer)
            return len(call.inputs) + len(buffers) - 1

        for start in range(0, length, size):
            graph, own, arguments = self._chunk(call, start, min(size, length - start))
            part = "first" if not start else "later" if start + size <= length else "last"
            plan = plan_of(part, graph, own)
            is_repeat = part == "later" and start > size
            steps += (plan.pinned(None) if is_repeat else plan).steps_on(arguments, allocate)
        return Plan(len(call.inputs), tuple(buffers), tuple(steps), results)

    def _size(self, call: Call, length: int, plan_of: PlanOfPart) -> int:
        """Of the fewest, about equal chunks whose temporaries are small enough."""
        size, count = length, 1
        while True:
            graph, own, _ = self._chunk(call, 0, size)
            if (scratch := scratch_bytes(plan_of("first", graph, own))) <= MOST_SCRATCH:
                return size
            count = max(-(-length * scratch // (size * MOST_SCRATCH)), count + 1 + count // 8)
            if count > min(length, _MOST_CHUNKS):
                raise _Unfit
            unit = _TILE if length >= _TILE * count else 1
            size = -(-length // (count * unit)) * unit

    def _chunk(self, call: Call, start: int, size: int) -> tuple[Graph, Call, list[Argument]]:
        segment, count = self.segment, len(call.inputs)
        layouts = [*call.inputs, *(buffer_for(x, call).layout for x in segment.outputs)]
        tensors, parts = [*segment.inputs, *segment.outputs], []
        for number, (tensor, whole, dim) in enumerate(
            zip(tensors, layouts, self.dims, strict=True)
        ):
            if dim is None:
                parts.append(Argument(number, whole))
                continue
            offset = start * whole.strides[dim] * tensor.dtype.itemsize
            shape = [size if place == dim else each for place, each in enumerate(whole.shape)]
            layout = layout_of(
                shape, whole.strides, math.gcd(whole.alignment, offset), tensor.dtype
            )
            parts.append(Argument(number, layout, offset))
        numbers = [*(call.size(segment, length) for length in self.lengths), start]
        inputs = [*parts[:count], *(Argument(0, extent_layout(n)) for n in numbers)]
        outputs = zip(parts[count:], self.dims[count:], strict=True)
        inputs += [total for total, dim in outputs if start and dim is None]
        own = replace(call, inputs=tuple(argument.layout for argument in inputs))
        return self.later if start else self.first, own, [*inputs, *parts[count:]]


def _body_of(segment: Graph, place: Place) -> _Body | None:
    axes, axis = _axis_of(segment, place)
    along = [tensor for tensor in axes.of if axis in axes.of[tensor]]
    if (
        axis is None
        or not axes.are_distinct(along)
        or not all(_passes(x, axes, axis) for x in along)
    ):
        return None
    visible = [
        [axes.of[x][d] for d in x.visible_dims()] for x in (*segment.inputs, *segment.outputs)
    ]
    dims = [own.index(axis) if axis in own else None for own in visible]
    count = len(segment.inputs)
    for output, dim in zip(segment.outputs, dims[count:], strict=True):
        if not (_is_sum(output) if dim is None else set(output.shape[:dim]) <= {1}):
            return None
    if all(dim is None for dim in dims[:count]):
        return None
    first, _ = reaxed(segment, axes, [Merge(axis, frozenset(), is_shortened=True)], ())
    lengths = [symbol.expr for symbol in segment.symbols if symbol not in first.symbols]
    for length in lengths:
        add_extent(first, first.free_name("length"), length)
    start = add_extent(first, first.free_name("start"))
    for iota in [first.by_name[x.name] for x in along if isinstance(x.operation, Iota)]:
        offset = first.add(Extent((), start), [], iota.dtype, "start")
        hand_over(iota, pointwise("add", iota, offset))
    later = first.copy()
    pairs = zip(later.outputs, dims[count:], strict=True)
    later.set_outputs([_with_earlier(x) if dim is None else x for x, dim in pairs])
    extent = segment.by_name[place[0]].space.dimensions[place[1]].extent
    return _Body(segment, extent, dims, lengths, first, later)


def _passes(tensor: Node, axes: Axes, axis: int) -> bool:
    """Whether each place along the axis is computed from that place of its operands alone."""
    dim = axes.of[tensor].index(axis)
    is_read_in_place = dim not in tensor.visible_dims() or all(
        use.dims[tensor.visible_dims().index(dim)] is not None for _, use in tensor.uses()
    )
    return type(tensor.operation) in _CHUNKABLE and is_read_in_place


def _is_sum(output: Node) -> bool:
    total = output
    while _is_cast(total):
        total = total.producers[0]
    return function_of(total) in ("sum", "product") and output.dtype not in HALF_TYPES


def _with_earlier(total: Node) -> Node:
    graph, extents = total.graph, [dimension.extent for dimension in total.visible()]
    total.memory = MemoryType.Local
    earlier = add_input(graph, extents, total.dtype, graph.free_name(f"{total.name}_so_far"))
    return pointwise("add", total, earlier)
