"""The plan of a fusion that is cut: the plans of its segments, linked by buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache

import torch

from fuser.ir.algebra.rounding import round_before_shifts
from fuser.ir.graph.arguments import add_input, add_output
from fuser.ir.graph.operations import Copy, Slice, View
from fuser.ir.graph.records import Graph, Node
from fuser.scheduler.call import Call, Layout, extent_layout, layout_of
from fuser.scheduler.kinds import is_alias, reindexes, root_of
from fuser.scheduler.operands import Rows, as_copied, misaligned, padded
from fuser.scheduler.plan import Argument, Buffer, Plan, Step, buffer_for
from fuser.scheduler.segmentation.nodes import Cut, Nodes
from fuser.scheduler.segmentation.segments import Segment, Value, cut_out
from fuser.scheduler.unpadded import packing_of, stored_dimensions


class Parts:
    """The segments of one fusion. Equal ones, in any of its calls, are one Graph object."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, Nodes(_with_computed_outputs(graph))
        self.segments: dict[Hashable, Segment] = {}
        self.equals: dict[Hashable, Graph] = {}

    def segment(self, cut: Cut, given: frozenset[Node]) -> Segment:
        key = cut.tensors, cut.outputs, given
        if key not in self.segments:
            found = cut_out(cut.tensors, cut.outputs, given)
            self.segments[key] = replace(
                found, graph=self.equals.setdefault(found.key, found.graph)
            )
        return self.segments[key]


@cache
def copier(rank: int, dtype: torch.dtype) -> Graph:
    graph = Graph()
    add_output(graph, add_input(graph, [None] * rank, dtype, "unaligned"))
    return graph


def _with_computed_outputs(graph: Graph) -> Graph:
    """A copy for cutting. Where an output only reshapes a result, that result takes its place."""
    graph, stored = graph.copy(), dict[Node, None]()
    round_before_shifts(graph)  # a kernel cannot see that what it subtracts is a maximum
    outputs = set(graph.outputs)
    for output in graph.outputs:
        source = output
        while is_alias(source) and _keeps_order(source):
            source = source.producers[0]
        is_taken = source is not output and (source in outputs or source in stored)
        if is_alias(source) or source.is_input or is_taken:
            copy = Copy((output.as_operand(),))
            source = graph.add(copy, output.visible(), output.dtype, f"{output.name}_copy")
        stored[source] = None
    graph.set_outputs(stored)
    return graph


def _keeps_order(alias: Node) -> bool:
    dims = [dim for dim in alias.operation.uses[0].dims if dim is not None]
    return not isinstance(alias.operation, Slice) and dims == sorted(dims)


class Linker:
    """Puts together the plan of one call, from the first segment to the last."""

    def __init__(self, parts: Parts, call: Call, extents: Sequence[int] = ()) -> None:
        """The `extents` are further inputs, which the planner has added and the call lacks."""
        self.inputs = len(call.inputs)
        call = replace(call, inputs=(*call.inputs, *map(extent_layout, extents)))
        self.parts, self.call, self.graph = parts, call, parts.nodes.graph
        self.results = dict(zip(map(Value, self.graph.outputs), parts.graph.outputs, strict=True))
        self.buffers: list[Buffer] = []
        self.steps: list[Step] = []
        self.numbers = {Value(tensor): number for number, tensor in enumerate(self.graph.inputs)}
        self.copies: dict[Hashable, Argument] = {}

    def as_called(self, cut: Cut) -> tuple[Graph, Call, list[Layout]]:
        """The segment and its call, and the inputs that would first be copied for TMA."""
        segment, arguments = self._bind(cut)
        layouts, copied = [argument.layout for argument in arguments], []
        for place, rows in self._misaligned(cut, segment, arguments).items():
            copied.append(layouts[place])
            layouts[place] = padded(layouts[place], rows, segment.inputs[place].dtype)[1]
        return segment.graph, replace(self.call, inputs=tuple(layouts)), copied

    def add(
        self,
        cut: Cut,
        plan_of: Callable[[Graph, Call], Plan],
        copying: Callable[[Graph, Call], Plan],
        reason: Callable[[Node], str],
    ) -> None:
        segment, arguments = self._bind(cut)
        for place, rows in self._misaligned(cut, segment, arguments).items():
            arguments[place] = self._aligned(arguments[place], rows, segment.inputs[place], copying)
        assert all(argument.buffer >= 0 for argument in arguments), "an earlier cut stores each"
        inner = plan_of(
            segment.graph, replace(self.call, inputs=tuple(x.layout for x in arguments))
        )
        for value in segment.outputs:
            shaped = Value(self.results[value]) if value in self.results else value
            buffer = replace(
                self._buffer(shaped), name=value.tensor.name, reason=reason(value.tensor)
            )
            self.numbers[value] = self._allocate(buffer)
            arguments.append(self._argument(value))
        names = tuple(t.name for t in cut.tensors if not is_alias(t))
        steps = inner.steps_on(arguments, self._allocate)
        self.steps += [replace(step, tensors=step.tensors or names) for step in steps]

    def plan(self) -> Plan:
        numbers = tuple(self.numbers[value] for value in self.results)
        return Plan(self.inputs, tuple(self.buffers), tuple(self.steps), numbers)

    def _allocate(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return self.inputs + len(self.buffers) - 1

    def _buffer(self, value: Value) -> Buffer:
        extents = (dimension.extent for dimension in stored_dimensions(value.tensor))
        return Buffer(tuple(self.call.size(value.tensor.graph, x) for x in extents), value.dtype)

    # ---- Arguments ----

    def _bind(self, cut: Cut) -> tuple[Segment, list[Argument]]:
        """The segment and its inputs. Views and slices of them are done here, where possible."""
        inside, given = set(cut.tensors), set()
        for operand in {t for tensor in cut.tensors for t in tensor.producers} - inside:
            while is_alias(operand):
                is_plain = reindexes(operand) and not packing_of(root_of(operand))
                if is_plain and self._aliased(Value(operand)):
                    given.add(operand)
                    break
                operand = operand.producers[0]
        segment = self.parts.segment(cut, frozenset(given))
        lengths = (self.call.size(self.graph, length) for length in segment.lengths)
        extents = [Argument(0, extent_layout(n)) for n in lengths]  # in no buffer, so any will do
        return segment, [*map(self._argument, segment.inputs), *extents]

    def _argument(self, value: Value) -> Argument:
        number = self.numbers.get(Value(root_of(value.tensor), value.is_unrounded), -1)
        if is_alias(value.tensor):
            view = self._aliased(value)
            assert view is not None
            offset = int(view[0].storage_offset()) * value.dtype.itemsize
            layout = layout_of(view[0].shape, view[0].stride(), view[1] + offset, value.dtype)
            return Argument(number, layout, offset)
        if value.tensor.is_input:
            return Argument(number, self.call.inputs[number])
        return Argument(number, self._buffer(value).layout)

    def layout_of(self, tensor: Node) -> Layout | None:
        """As a kernel would be given it. None for an alias that no strides express."""
        return self._argument(Value(tensor)).layout if self._aliased(Value(tensor)) else None

    def _aliased(self, value: Value) -> tuple[torch.Tensor, int] | None:
        """An alias as a meta tensor, if strides can express it, and the alignment of its root."""
        tensor, operation = value.tensor, value.tensor.operation
        if not is_alias(tensor):
            layout = self._argument(value).layout
            meta = torch.empty_strided(
                layout.shape, layout.strides, dtype=torch.uint8, device="meta"
            )
            return meta, layout.alignment
        if not (found := self._aliased(Value(tensor.producers[0], value.is_unrounded))):
            return None
        (source, alignment), shape = found, buffer_for(tensor, self.call).shape
        if isinstance(operation, View):
            try:
                return source.view(shape), alignment
            except RuntimeError:
                return None
        moved = dict(zip(operation.uses[0].dims, source.stride(), strict=True))
        strides, offset = [moved.get(dim, 0) for dim in range(len(shape))], source.storage_offset()
        if isinstance(operation, Slice):
            strides[operation.dim] = source.stride(operation.dim) * operation.step
            offset += source.stride(operation.dim) * self.call.size(self.graph, operation.start)
        return source.as_strided(shape, strides, offset if math.prod(shape) else 0), alignment

    # ---- Operands that TMA cannot load ----

    def _misaligned(self, cut: Cut, segment: Segment, arguments: list[Argument]) -> dict[int, Rows]:
        call = replace(self.call, inputs=tuple(argument.layout for argument in arguments))
        return misaligned(segment.graph, call) if cut.is_tiled else {}

    def _aligned(
        self,
        source: Argument,
        rows: Rows,
        value: Value,
        copying: Callable[[Graph, Call], Plan],
    ) -> Argument:
        if (key := (source, rows)) not in self.copies:
            elements, layout = padded(source.layout, rows, value.dtype)
            buffer = Buffer(
                (elements,),
                value.dtype,
                value.tensor.name,
                "TMA needs dense rows that are aligned to 16 bytes",
            )
            self.copies[key] = copy = Argument(self._allocate(buffer), layout)
            sides = [
                replace(x, layout=as_copied(x.layout, source.layout, rows.order))
                for x in (source, copy)
            ]
            graph = copier(len(layout.shape), value.dtype)
            (step,) = copying(graph, replace(self.call, inputs=(sides[0].layout,))).steps
            self.steps.append(replace(step, arguments=tuple(sides), tensors=(value.tensor.name,)))
        return self.copies[key]
