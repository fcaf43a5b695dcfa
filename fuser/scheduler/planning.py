"""From an unscheduled fusion and a call to a plan: one kernel if it can be, else several."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from fuser.errors import DefinitionError
from fuser.ir.fusion import Fusion
from fuser.ir.operations import Copy, Slice, View
from fuser.ir.tensor import Tensor
from fuser.scheduler import mask_survey, split_k, threaded, tiled
from fuser.scheduler.call import Call, Layout, Recipe
from fuser.scheduler.frames import MAX_TENSORS
from fuser.scheduler.kinds import is_alias, is_product, reindexes, root_of
from fuser.scheduler.operands import as_copied, has_reshaped, misaligned, padded
from fuser.scheduler.plan import (
    Argument,
    Buffer,
    Plan,
    Step,
    buffer_for,
    layout_of,
    one_kernel,
)
from fuser.scheduler.segmentation import Cut, segment
from fuser.scheduler.segments import Segment, Value, cut_out
from fuser.scheduler.tiled import Tiled

_RIVALS = 5
_LONGEST_CHAIN = 100


class Planner:
    """Plans the calls of one fusion. Equal segments, in any of them, are one Fusion object."""

    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        chains: dict[Tensor, int] = {}
        for alias in filter(is_alias, fusion._live.order):
            chains[alias] = chains.get(alias.producers[0], 0) + 1
            if chains[alias] > _LONGEST_CHAIN:
                raise DefinitionError(
                    f"{root_of(alias).name} goes through more than {_LONGEST_CHAIN} views, slices, "
                    "permutes and broadcasts in a row. Combine some of them."
                )
        self.has_product = any(map(is_product, fusion._live.order))
        self.segments: dict[Hashable, Segment] = {}
        self.equals: dict[Hashable, Fusion] = {}
        self.splits: dict[Fusion, Planner] = {}
        self.surveys: dict[Hashable, tuple[mask_survey.Survey, Planner]] = {}

    def plan(self, call: Call) -> Plan:
        plan = self.unsplit(call)
        for step in plan.steps if self.has_product else ():
            parts = 1 if _is_threaded(step) else split_k.parts_for(step.fusion, step.call(call))
            if parts > 1:
                if step.fusion not in self.splits:
                    self.splits[step.fusion] = Planner(split_k.split(step.fusion))
                inputs = (*step.call(call).inputs, Layout((parts,), (0,), 16))
                inner = self.splits[step.fusion].in_parts(replace(call, inputs=inputs))
                plan = _replaced(plan, len(call.inputs), step, inner, len(inputs))
            elif mask_survey.pays(step.fusion, step.recipe, step.call(call)):
                assert isinstance(step.recipe, Tiled)
                key = step.fusion, step.recipe.dims, step.recipe.rows
                if key not in self.surveys:
                    survey = mask_survey.Survey(step.fusion, step.recipe)
                    self.surveys[key] = survey, Planner(survey.fusion)
                survey, measuring = self.surveys[key]
                inner = survey.ahead_of(step, measuring.plan(step.call(call)))
                plan = _replaced(plan, len(call.inputs), step, inner, len(step.fusion.inputs))
        return plan

    def unsplit(self, call: Call) -> Plan:
        fusion, recipe = self.fusion, None
        could_be_one = self.has_product and len(fusion._live.order) <= 2 * MAX_TENSORS
        if could_be_one and not (has_reshaped(fusion, call) or misaligned(fusion, call)):
            recipe = tiled.choose(fusion, call)
        if recipe is not None:
            return one_kernel(fusion, call, recipe)
        plan = self.in_parts(call) if self.has_product else None
        if plan and not all(map(_is_threaded, plan.steps)):
            return plan
        if (plain := threaded.choose(fusion, call)) is not None:
            return one_kernel(fusion, call, plain)
        return plan or self.in_parts(call)

    def in_parts(self, call: Call) -> Plan:
        plan = _Builder(self, call).build(merges=True) or _Builder(self, call).build(merges=False)
        assert plan is not None, "any one operation has a frame"
        return plan

    @cached_property
    def graph(self) -> Fusion:
        """A copy for cutting, all of whose outputs are computed.

        Where an output is only a reshaped result, that result is stored in its place.
        """
        graph = self.fusion.copy()
        for number, output in enumerate(graph.outputs):
            source = output
            while is_alias(source) and _keeps_order(source):
                source = source.producers[0]
            if is_alias(source) or source.is_input or (source != output and source.is_output):
                copy = Copy((output._use(),))
                source = graph._add(copy, output._visible(), output.dtype, f"{output.name}_copy")
            graph.outputs[number] = source
        graph._graph = None
        return graph

    def segment(self, cut: Cut, given: frozenset[Tensor]) -> Segment:
        if (cut, given) not in self.segments:
            found = cut_out(cut.tensors, cut.outputs, given)
            fusion = self.equals.setdefault(found.key, found.fusion)
            self.segments[cut, given] = replace(found, fusion=fusion)
        return self.segments[cut, given]

    def copier(self, rank: int, dtype: torch.dtype) -> Fusion:
        if (rank, dtype) not in self.equals:
            self.equals[rank, dtype] = fusion = Fusion()
            fusion.output(fusion.input([None] * rank, dtype, "unaligned"))
        return self.equals[rank, dtype]


def rivals_of(step: Step, call: Call) -> Sequence[Recipe]:
    """The few recipes worth timing for a step, its own first."""
    if step.recipe is None or _is_threaded(step) or not step.has_work:
        return []
    return tiled.candidates(step.fusion, step.call(call))[:_RIVALS]


def _is_threaded(step: Step) -> bool:
    return isinstance(step.recipe, threaded.Threaded)


def _replaced(plan: Plan, inputs: int, step: Step, inner: Plan, inner_inputs: int) -> Plan:
    """The plan with another plan, of the same arguments, in the place of one step."""
    count, buffers = len(step.fusion.inputs), list(plan.buffers)
    outer = dict(zip([*range(count), *inner.results], step.arguments, strict=True))
    for number, buffer in enumerate(inner.buffers, inner_inputs):
        if number not in outer:
            outer[number] = Argument(inputs + len(buffers), buffer.layout)
            buffers.append(buffer)

    def moved(argument: Argument) -> Argument:
        base = outer[argument.buffer]
        return Argument(base.buffer, argument.layout, base.offset + argument.offset)

    steps = [replace(each, arguments=tuple(map(moved, each.arguments))) for each in inner.steps]
    place = plan.steps.index(step)
    return Plan(
        tuple(buffers), (*plan.steps[:place], *steps, *plan.steps[place + 1 :]), plan.results
    )


def _keeps_order(alias: Tensor) -> bool:
    dims = [dim for dim in alias._operation.uses[0].dims if dim is not None]
    return not isinstance(alias._operation, Slice) and dims == sorted(dims)


class _Builder:
    """The plan of one call that needs several kernels."""

    def __init__(self, planner: Planner, call: Call) -> None:
        self.planner, self.call, self.graph = planner, call, planner.graph
        self.buffers: list[Buffer] = []
        self.steps: list[Step] = []
        self.numbers = {Value(tensor): number for number, tensor in enumerate(self.graph.inputs)}
        self.copies: dict[Argument, Argument] = {}
        self.recipes: dict[Hashable, Recipe | None] = {}

    def build(self, merges: bool) -> Plan | None:
        results = dict(
            zip(map(Value, self.graph.outputs), self.planner.fusion.outputs, strict=True)
        )
        for cut in segment(self.graph, self.call, self.can_tile, merges):
            found, arguments = self.bind(cut)
            for place in self.misaligned(found, arguments) if cut.is_tiled else ():
                arguments[place] = self.aligned(arguments[place], found.inputs[place].dtype)
            recipe = self.recipe(found.fusion, [each.layout for each in arguments], cut.is_tiled)
            if recipe is None:
                return None
            for value in found.outputs:
                shaped = Value(results[value]) if value in results else value
                self.numbers[value] = self.allocate(self.buffer(shaped))
                arguments.append(self.argument(value))
            self.steps.append(Step(found.fusion, recipe, tuple(arguments)))
        numbers = tuple(self.numbers[value] for value in results)
        return Plan(tuple(self.buffers), tuple(self.steps), numbers)

    def can_tile(self, cut: Cut) -> bool:
        found, arguments = self.bind(cut)
        layouts = [argument.layout for argument in arguments]
        for place in self.misaligned(found, arguments):
            layouts[place] = padded(layouts[place], found.inputs[place].dtype)[1]
        return self.recipe(found.fusion, layouts, is_tiled=True) is not None

    def recipe(self, fusion: Fusion, layouts: list[Layout], is_tiled: bool) -> Recipe | None:
        key = fusion, tuple(layouts), is_tiled
        if key not in self.recipes:
            choose = tiled.choose if is_tiled else threaded.choose
            self.recipes[key] = choose(fusion, replace(self.call, inputs=tuple(layouts)))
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
        found = self.planner.segment(cut, frozenset(given))
        lengths = (self.call.size(self.graph, length) for length in found.lengths)
        unread = [Argument(len(self.call.inputs), Layout((n,), (0,), 16)) for n in lengths]
        return found, [*map(self.argument, found.inputs), *unread]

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
        tensor, operation = value.tensor, value.tensor._operation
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
            offset += source.stride(operation.dim) * self.call.size(self.graph, operation.start)
        return source.as_strided(shape, strides, offset if math.prod(shape) else 0), alignment

    # ---- Operands that TMA cannot load ----

    def misaligned(self, found: Segment, arguments: list[Argument]) -> list[int]:
        layouts = tuple(argument.layout for argument in arguments)
        return sorted(misaligned(found.fusion, replace(self.call, inputs=layouts)))

    def aligned(self, source: Argument, dtype: torch.dtype) -> Argument:
        if source not in self.copies:
            elements, layout = padded(source.layout, dtype)
            self.copies[source] = copy = Argument(self.allocate(Buffer((elements,), dtype)), layout)
            sides = [replace(x, layout=as_copied(x.layout, source.layout)) for x in (source, copy)]
            fusion = self.planner.copier(len(layout.shape), dtype)
            recipe = self.recipe(fusion, [sides[0].layout], is_tiled=False)
            self.steps.append(Step(fusion, recipe, tuple(sides)))
        return self.copies[source]
