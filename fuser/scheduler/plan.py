"""A plan: the kernels that answer one call, and the buffers that they pass on."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fuser.ir.graph.records import Graph, Node
from fuser.scheduler.call import Call, Layout, dense_strides, layout_of
from fuser.scheduler.recipes import Recipe


@dataclass(frozen=True)
class Argument:
    """What a kernel is given: a part of a buffer, or a scalar input."""

    buffer: int  # the call's inputs come first, then the plan's own buffers
    layout: Layout
    offset: int = 0  # in bytes


@dataclass(frozen=True)
class Step:
    """One launch."""

    graph: Graph
    recipe: Recipe | None  # None if the fusion is scheduled already
    arguments: tuple[Argument, ...]  # inputs, then outputs

    @property
    def has_work(self) -> bool:
        outputs = self.arguments[len(self.graph.inputs) :]
        return any(0 not in output.layout.shape for output in outputs)

    def call(self, whole: Call) -> Call:
        """The call of this step's fusion."""
        inputs = self.arguments[: len(self.graph.inputs)]
        return replace(whole, inputs=tuple(argument.layout for argument in inputs))


@dataclass(frozen=True)
class Buffer:
    """A new contiguous tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def layout(self) -> Layout:
        return layout_of(self.shape, dense_strides(self.shape), 0, self.dtype)


@dataclass(frozen=True)
class Plan:
    inputs: int  # how many the call has; its own buffers are numbered from there on
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # the buffers that the call returns

    def replacing(self, step: Step, inner: Plan) -> Plan:
        """This plan with another, of the same arguments, in the place of one step."""
        count, buffers = len(step.graph.inputs), list(self.buffers)
        outer = dict(zip([*range(count), *inner.results], step.arguments, strict=True))
        for number, buffer in enumerate(inner.buffers, inner.inputs):
            if number not in outer:
                outer[number] = Argument(self.inputs + len(buffers), buffer.layout)
                buffers.append(buffer)

        def moved(argument: Argument) -> Argument:
            base = outer[argument.buffer]
            return Argument(base.buffer, argument.layout, base.offset + argument.offset)

        new = [replace(each, arguments=tuple(map(moved, each.arguments))) for each in inner.steps]
        place = self.steps.index(step)
        steps = (*self.steps[:place], *new, *self.steps[place + 1 :])
        return replace(self, buffers=tuple(buffers), steps=steps)


def buffer_for(tensor: Node, call: Call) -> Buffer:
    shape = tuple(call.size(tensor.graph, dimension.extent) for dimension in tensor.visible())
    return Buffer(shape, tensor.dtype)


def one_kernel(graph: Graph, call: Call, recipe: Recipe | None) -> Plan:
    buffers = tuple(buffer_for(output, call) for output in graph.outputs)
    layouts = [*call.inputs, *(buffer.layout for buffer in buffers)]
    arguments = tuple(Argument(number, layout) for number, layout in enumerate(layouts))
    results = tuple(range(len(call.inputs), len(layouts)))
    return Plan(len(call.inputs), buffers, (Step(graph, recipe, arguments),), results)
