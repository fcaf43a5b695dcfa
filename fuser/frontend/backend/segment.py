"""A part of a torch graph that fuser runs, and the operator that stands for it in the graph.

It is translated for the sizes and strides of each call, so symbolic shapes need no algebra here.
Calls whose dimensions have the same factors share a program.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.library import register_fake

from fuser.errors import DefinitionError, InputError, ScheduleError
from fuser.frontend.backend import aten
from fuser.frontend.backend.factors import Untranslatable, Varying
from fuser.frontend.backend.values import Builder, Value
from fuser.frontend.batches import Shape, View
from fuser.frontend.operators import define_operator
from fuser.runtime.program import Program, compile, run_directly
from fuser.runtime.training import as_tuple

_REMEMBERED_CALLS = 256
_REFUSALS = (Untranslatable, DefinitionError, InputError, ScheduleError)


@dataclass(frozen=True)
class Place:
    """An operand: the tensors come first, then the sizes, then the result of each step."""

    number: int


class Step(NamedTuple):
    target: Any
    args: Any
    kwargs: Any
    dtype: torch.dtype


class Names(NamedTuple):
    kernel: str
    tensors: dict[Place, str]


class Translation(NamedTuple):
    program: Program
    inputs: list[View]
    scalars: list[int]
    outputs: list[View]

    def arguments(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        views = [x.detach().as_strided(*view) for x, view in zip(tensors, self.inputs, strict=True)]
        return [*views, *self.scalars]


class Segment:
    def __init__(
        self,
        inputs: Sequence[tuple[torch.dtype, tuple[bool, ...]]],
        steps: Sequence[Step],
        outputs: Sequence[tuple[Place, Shape]],
        names: Names,
        rounded: Sequence[Place] = (),
    ) -> None:
        self.inputs = inputs  # the type of each, and which of its dimensions vary
        self.steps = steps
        self.outputs = outputs  # each with its dimensions in the order of memory
        self.names = names
        self.rounded = rounded  # the results that later steps read as they are stored
        self.programs: dict[Hashable, Program] = {}
        self._translated = functools.lru_cache(_REMEMBERED_CALLS)(self._translate)

    def _evaluate(self, operands: Sequence[Any], apply: Callable[[Step, Place], Any]) -> list[Any]:
        """`apply` gets each step with values for its operands, and the place of its result."""
        values = list(operands)
        for target, *arguments, dtype in self.steps:
            args, kwargs = fx.node.map_aggregate(
                arguments, lambda x: values[x.number] if isinstance(x, Place) else x
            )
            values.append(apply(Step(target, args, kwargs, dtype), Place(len(values))))
        return [values[place.number] for place, _ in self.outputs]

    def translation(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> Translation:
        return self._translated(tuple([(x.shape, x.stride()) for x in tensors]), tuple(sizes))

    def _translate(self, layouts: tuple[tuple[Shape, Shape], ...], sizes: Shape) -> Translation:
        builder, names = Builder(self.names.kernel), self.names.tensors
        operands: list[Value] = []
        for (dtype, varies), (shape, strides) in zip(self.inputs, layouts, strict=True):
            marked = (Varying(n) if flag else n for n, flag in zip(shape, varies, strict=True))
            name = names[Place(len(operands))]
            operands.append(builder.input(View(tuple(marked), strides), dtype, name))

        def translate(step: Step, place: Place) -> Value:
            value = aten.translate(builder, *step)
            value = builder.named(value, names[place]) if place in names else value
            return builder.rounded(value) if place in self.rounded else value

        results = self._evaluate([*operands, *map(Varying, sizes)], translate)
        outputs = [
            builder.output(value, order)
            for value, (_, order) in zip(results, self.outputs, strict=True)
        ]
        key, inputs = builder.settle()
        if key not in self.programs:
            self.programs[key] = compile(builder.define())
        return Translation(self.programs[key], inputs, builder.scalars, outputs)

    def launch(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
        translation = self.translation(tensors, sizes)
        results = as_tuple(run_directly(translation.program, translation.arguments(tensors)))
        return [x.as_strided(*view) for x, view in zip(results, translation.outputs, strict=True)]

    def run(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
        try:
            return self.launch(tensors, sizes)
        except _REFUSALS as reason:  # the sizes that it was traced with were a lucky case
            warnings.warn(f"fuser leaves a segment to eager PyTorch: {reason}", stacklevel=2)
            return self.run_in_torch(tensors, sizes)

    def run_in_torch(self, tensors: Sequence[Any], sizes: Sequence[Any]) -> list[torch.Tensor]:
        results = self._evaluate([*tensors, *sizes], lambda x, _: x.target(*x.args, **x.kwargs))
        return [
            torch.empty_permuted(t.shape, order, dtype=t.dtype, device=t.device).copy_(t)
            for t, (_, order) in zip(results, self.outputs, strict=True)
        ]


_segments: dict[int, Segment] = {}
_numbers: dict[str, int] = {}


def numbered(segment: Segment) -> tuple[int, Segment]:
    """The number by which a graph calls it.

    Equal segments, such as a model's layers, are one, which keeps the names of the first.
    """
    text = repr((segment.inputs, segment.steps, segment.outputs, segment.rounded))
    number = _numbers.setdefault(text, len(_numbers))
    return number, _segments.setdefault(number, segment)


@define_operator("segment", "(int number, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
def _operator(number: int, *arguments: Any) -> list[torch.Tensor]:
    return _segments[number].run(*arguments)


register_fake(_operator, lambda number, *arguments: _segments[number].run_in_torch(*arguments))
