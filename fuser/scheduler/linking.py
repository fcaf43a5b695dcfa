"""The plan of a fusion that is cut: a step for each segment, linked by buffers."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

import torch

from fuser.ir.graph.arguments import add_input, add_output
from fuser.ir.graph.operations import Copy, Slice, View
from fuser.ir.graph.records import Graph, Node
from fuser.scheduler import threaded, tiled
from fuser.scheduler.call import Call, Layout, extent_layout, layout_of
from fuser.scheduler.kinds import is_alias, reindexes, root_of
from fuser.scheduler.operands import as_copied, misaligned, padded
from fuser.scheduler.plan import Argument, Buffer, Plan, Step, buffer_for
from fuser.scheduler.recipes import Recipe
from fuser.scheduler.segmentation import segment
from fuser.scheduler.segmentation.groups import Cut
from fuser.scheduler.segmentation.segments import Segment, Value, cut_out


class Parts:
    """The segments of one fusion. Equal ones, in any of its calls, are one Fusion object."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.segments: dict[Hashable, Segment] = {}
        self.equals: dict[Hashable, Graph] = {}

    def plan(self, call: Call) -> Plan:
        plan = _Builder(self, call).build(merges=True) or _Builder(self, call).build(merges=False)
        assert plan is not None, "any one operation has a frame"
        return plan

    @cached_property
    def cuttable(self) -> Graph:
        """A copy for cutting, all of whose outputs are computed.

        Where an output is only a reshaped result, that result is stored in its place.
        """
        cuttable, stored = self.graph.copy(), dict[Node, None]()
        outputs = set(cuttable.outputs)
        for output in cuttable.outputs:
            source = output
            while is_alias(source) and _keeps_order(source):
                source = source.producers[0]
            is_taken = source is not output and (source in outputs or source in stored)
            if is_alias(source) or source.is_input or is_taken:
                copy = Copy((output.as_operand(),))
                source = cuttable.add(copy, output.visible(), output.dtype, f"{output.name}_copy")
            stored[source] = None
        cuttable.set_outputs(stored)
        return cuttable

    def segment(self, cut: Cut, given: frozenset[Node]) -> Segment:
        if (cut, given) not in self.segments:
            found = cut_out(cut.tensors, cut.outputs, given)
            graph = self.equals.setdefault(found.key, found.graph)
            self.segments[cut, given] = replace(found, graph=graph)
        return self.segments[cut, given]

    def copier(self, rank: int, dtype: torch.dtype) -> Graph:
        if (rank, dtype) not in self.equals:
            self.equals[rank, dtype] = graph = Graph()
            add_output(graph, add_input(graph, [None] * rank, dtype, "unaligned"))
        return self.equals[rank, dtype]


def _keeps_order(alias: Node) -> bool:
    dims = [dim for dim in alias.operation.uses[0].dims if dim is not None]
    return not isinstance(alias.operation, Slice) and dims == sorted(dims)


class _Builder:
    """The plan of one call that needs several kernels."""

    def __init__(self, parts: Parts, call: Call) -> None:
        self.parts, self.call, self.cuttable = parts, call, parts.cuttable
        self.buffers: list[Buffer] = []
        self.steps: list[Step] = []
        self.numbers = {Value(tensor): number for number, tensor in enumerate(self.cuttable.inputs)}
        self.copies: dict[Argument, Argument] = {}
        self.recipes: dict[Hashable, Recipe | None] = {}

    def build(self, merges: bool) -> Plan | None:
        results = dict(
            zip(map(Value, self.cuttable.outputs), self.parts.graph.outputs, strict=True)
        )
        for cut in segment(self.cuttable, self.call, self.can_tile, merges):
            found, arguments = self.bind(cut)
            for place in self.misaligned(found, arguments) if cut.is_tiled else ():
                arguments[place] = self.aligned(arguments[place], found.inputs[place].dtype)
            recipe = self.recipe(found.graph, [each.layout for each in arguments], cut.is_tiled)
            if recipe is None:
                return None
            for value in found.outputs:
                shaped = Value(results[value]) if value in results else value
                self.numbers[value] = self.allocate(self.buffer(shaped))
                arguments.append(self.argument(value))
            self.steps.append(Step(found.graph, recipe, tuple(arguments)))
        numbers = tuple(self.numbers[value] for value in results)
        return Plan(len(self.call.inputs), tuple(self.buffers), tuple(self.steps), numbers)

    def can_tile(self, cut: Cut) -> bool:
        found, arguments = self.bind(cut)
        layouts = [argument.layout for argument in arguments]
        for place in self.misaligned(found, arguments):
            layouts[place] = padded(layouts[place], found.inputs[place].dtype)[1]
        return self.recipe(found.graph, layouts, is_tiled=True) is not None

    def recipe(self, graph: Graph, layouts: list[Layout], is_tiled: bool) -> Recipe | None:
        key = graph, tuple(layouts), is_tiled
        if key not in self.recipes:
            choose = tiled.choose if is_tiled else threaded.choose
            self.recipes[key] = choose(graph, replace(self.call, inputs=tuple(layouts)))
        return self.recipes[key]

    def allocate(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.call.inputs) + len(self.buffers) - 1

    def buffer(self, value: Value) -> Buffer:
        return replace(buffer_for(value.tensor, self.call), dtype=value.dtype)

    # ---- Arguments ----

    def bind(self, cut: Cut) -> tuple[Segment, list[Argument]]:
        """The segment and its inputs. Views and slices of them are done here, where possible."""
        inside, given = set(cut.tensors), set()
        for operand in {t for tensor in cut.tensors for t in tensor.producers} - inside:
            while is_alias(operand):
                if reindexes(operand) and self.aliased(Value(operand)):
                    given.add(operand)
                    break
                operand = operand.producers[0]
        found = self.parts.segment(cut, frozenset(given))
        lengths = (self.call.size(self.cuttable, length) for length in found.lengths)
        extents = [Argument(len(self.call.inputs), extent_layout(n)) for n in lengths]
        return found, [*map(self.argument, found.inputs), *extents]

    def argument(self, value: Value) -> Argument:
        number = self.numbers.get(Value(root_of(value.tensor), value.is_unrounded), -1)
        if is_alias(value.tensor):
            view = self.aliased(value)
            assert view is not None
            offset = int(view[0].storage_offset()) * value.dtype.itemsize
            layout = layout_of(view[0].shape, view[0].stride(), view[1] + offset, value.dtype)
            return Argument(number, layout, offset)
        if value.tensor.is_input:
            return Argument(number, self.call.inputs[number])
        return Argument(number, self.buffer(value).layout)

    def aliased(self, value: Value) -> tuple[torch.Tensor, int] | None:
        """An alias as a meta tensor, if strides can express it, and the alignment of its root."""
        tensor, operation = value.tensor, value.tensor.operation
        if not is_alias(tensor):
            layout = self.argument(value).layout
            meta = torch.empty_strided(
                layout.shape, layout.strides, dtype=torch.uint8, device="meta"
            )
            return meta, layout.alignment
        if not (found := self.aliased(Value(tensor.producers[0], value.is_unrounded))):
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
            offset += source.stride(operation.dim) * self.call.size(self.cuttable, operation.start)
        return source.as_strided(shape, strides, offset if math.prod(shape) else 0), alignment

    # ---- Operands that TMA cannot load ----

    def misaligned(self, found: Segment, arguments: list[Argument]) -> list[int]:
        layouts = tuple(argument.layout for argument in arguments)
        return sorted(misaligned(found.graph, replace(self.call, inputs=layouts)))

    def aligned(self, source: Argument, dtype: torch.dtype) -> Argument:
        if source not in self.copies:
            elements, layout = padded(source.layout, dtype)
            self.copies[source] = copy = Argument(self.allocate(Buffer((elements,), dtype)), layout)
            sides = [replace(x, layout=as_copied(x.layout, source.layout)) for x in (source, copy)]
            graph = self.parts.copier(len(layout.shape), dtype)
            recipe = self.recipe(graph, [sides[0].layout], is_tiled=False)
            self.steps.append(Step(graph, recipe, tuple(sides)))
        return self.copies[source]
