"""A plan: the kernels that answer one call, and the buffers that they pass on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from fuser.ir.graph.operations import dimensions_in_memory, is_extent
from fuser.ir.graph.records import Graph, Node
from fuser.scheduler.call import Call, Layout, dense_strides, layout_of
from fuser.scheduler.config import FREE, Config
from fuser.scheduler.cost import Work
from fuser.scheduler.pins import Pin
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
    us: float = 0.0  # by the cost model
    work: Work | None = None
    config: Config = FREE
    tensors: tuple[str, ...] = ()  # of the user's fusion, if the step has only some
    pin: Pin | None = None  # unless it only serves another step, as a copy or a join does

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
    name: str = ""  # of the tensor that it holds
    reason: str = ""  # for which that passes through memory

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def layout(self) -> Layout:
        return layout_of(self.shape, dense_strides(self.shape), 0, self.dtype)


@dataclass(frozen=True)
class Plan:
    inputs: int  # how many the call has; its own buffers are numbered from there on
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # the buffers that the call returns

    @property
    def us(self) -> float:
        return sum(step.us for step in self.steps)

    @property
    def pins(self) -> tuple[Pin, ...]:
        return tuple(step.pin for step in self.steps if step.pin)

    def pinned(self, pin: Pin | None) -> Plan:
        """The plan of one cut under that pin. With None, all of it only serves another."""
        steps = (replace(step, pin=pin) if step.pin else step for step in self.steps)
        return replace(self, steps=tuple(steps))

    def returning(self, results: Sequence[Buffer]) -> Plan:
        """The same plan, whose results have the same bytes in these shapes."""
        shaped = dict(zip(self.results, results, strict=True))
        buffers = (shaped.get(number, x) for number, x in enumerate(self.buffers, self.inputs))
        return replace(self, buffers=tuple(buffers))

    def users(self, steps: Sequence[Step]) -> dict[int, list[int]]:
        """For each of its own buffers, the places among these steps of those that are given it."""
        found: dict[int, list[int]] = {}
        for place, step in enumerate(steps):
            tensors = (*step.graph.inputs, *step.graph.outputs)
            for tensor, argument in zip(tensors, step.arguments, strict=True):
                if argument.buffer >= self.inputs and not is_extent(tensor):
                    found.setdefault(argument.buffer, []).append(place)
        return found

    def steps_on(
        self, arguments: Sequence[Argument], allocate: Callable[[Buffer], int]
    ) -> list[Step]:
        """The steps as part of a larger plan, which gives them their inputs, then their outputs."""
        outer = dict(zip([*range(self.inputs), *self.results], arguments, strict=True))
        for number, buffer in enumerate(self.buffers, self.inputs):
            if number not in outer:
                outer[number] = Argument(allocate(buffer), buffer.layout)

        def moved(argument: Argument) -> Argument:
            base = outer[argument.buffer]
            return Argument(base.buffer, argument.layout, base.offset + argument.offset)

        return [replace(step, arguments=tuple(map(moved, step.arguments))) for step in self.steps]


def buffer_for(tensor: Node, call: Call) -> Buffer:
    shape = tuple(call.size(tensor.graph, d.extent) for d in dimensions_in_memory(tensor))
    return Buffer(shape, tensor.dtype)


def one_kernel(graph: Graph, call: Call, recipe: Recipe | None) -> Plan:
    buffers = tuple(buffer_for(output, call) for output in graph.outputs)
    layouts = [*call.inputs, *(buffer.layout for buffer in buffers)]
    arguments = tuple(Argument(number, layout) for number, layout in enumerate(layouts))
    results = tuple(range(len(call.inputs), len(layouts)))
    return Plan(len(call.inputs), buffers, (Step(graph, recipe, arguments),), results)
