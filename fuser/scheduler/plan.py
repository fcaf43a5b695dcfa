"""A plan: the kernels that answer one call, and the buffers that they pass on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fuser.ir.fusion import Fusion
from fuser.ir.tensor import Tensor
from fuser.scheduler.call import Call, Layout, Recipe

VECTOR_BYTES = 16


@dataclass(frozen=True)
class Argument:
    """What a kernel is given: a part of a buffer, or a scalar input."""

    buffer: int  # the call's inputs come first, then the plan's own buffers
    layout: Layout
    offset: int = 0  # in bytes


@dataclass(frozen=True)
class Step:
    """One launch."""

    fusion: Fusion
    recipe: Recipe | None  # None if the fusion is scheduled already
    arguments: tuple[Argument, ...]  # inputs, then outputs

    @property
    def has_work(self) -> bool:
        outputs = self.arguments[len(self.fusion.inputs) :]
        return any(0 not in output.layout.shape for output in outputs)

    def call(self, whole: Call) -> Call:
        """The call of this step's fusion."""
        inputs = self.arguments[: len(self.fusion.inputs)]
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
        count, buffers = len(step.fusion.inputs), list(self.buffers)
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


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape))]


def layout_of(
    shape: Sequence[int], strides: Sequence[int], address: int, dtype: torch.dtype
) -> Layout:
    """The layout in its normal form.

    The stride of a dimension of size 1 is never used, and torch leaves anything there. It becomes
    what a longer dimension would have, in whole vectors so that a tensor map accepts it.
    """
    if 0 in shape:
        strides, address = dense_strides(shape), 0
    normal, last = list(strides), len(shape) - 1
    spans = {dim: size * strides[dim] for dim, size in enumerate(shape) if size != 1}
    has_unit = any(strides[dim] == 1 for dim in spans)
    vector = VECTOR_BYTES // dtype.itemsize
    for dim in reversed(range(len(shape))):
        if dim in spans:
            continue
        if (not has_unit and dim >= last - 1) or (dim == last and strides[dim] == 1):
            normal[dim], has_unit = 1, True
        else:
            inner = [span for other, span in spans.items() if other > dim or dim == last]
            normal[dim] = -(-max([1, *inner]) // vector) * vector
    return Layout(tuple(shape), tuple(normal), math.gcd(address, VECTOR_BYTES))


def buffer_for(tensor: Tensor, call: Call) -> Buffer:
    shape = tuple(call.size(tensor.fusion, dimension.extent) for dimension in tensor._visible())
    return Buffer(shape, tensor.dtype)


def one_kernel(fusion: Fusion, call: Call, recipe: Recipe | None) -> Plan:
    buffers = tuple(buffer_for(output, call) for output in fusion.outputs)
    layouts = [*call.inputs, *(buffer.layout for buffer in buffers)]
    arguments = tuple(Argument(number, layout) for number, layout in enumerate(layouts))
    results = tuple(range(len(call.inputs), len(layouts)))
    return Plan(len(call.inputs), buffers, (Step(fusion, recipe, arguments),), results)
