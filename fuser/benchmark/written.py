"""A layer written once, over `fuser.ops` or `torch_ops`, and its contest against torch.

    @takes("mk", weight("nk"))
    def dense(ops, x, w):
        return ops.relu(ops.linear(x, w))

    dense.at(m=8192, n=4096, k=1024).contest(setting)

Each letter is an axis, and a digit is its own extent. Results of two or more dimensions are cast
to the inputs' type; vectors and scalars stay float32.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

import fuser
from fuser.benchmark import torch_ops
from fuser.benchmark.attention import BACKENDS, by_backend
from fuser.benchmark.contest import Contenders, Contest, as_rows, at_precision
from fuser.benchmark.setting import Setting
from fuser.runtime.training import as_tuple

Function = Callable[..., Any]


@dataclass(frozen=True)
class Input:
    """Normal values, or else indices along the axis `into`."""

    axes: str
    deviation: float = 1
    mean: float = 0
    is_weight: bool = False  # then a product over its last axis has that deviation
    into: str | None = None

    def made(self, sizes: Mapping[str, int], setting: Setting) -> torch.Tensor:
        shape = [int(axis) if axis.isdigit() else sizes[axis] for axis in self.axes]
        if self.into:
            return torch.randint(sizes[self.into], shape, device=setting.device)
        deviation = self.deviation / shape[-1] ** 0.5 if self.is_weight else self.deviation
        return setting.randn(*shape).mul_(deviation).add_(self.mean)


weight = partial(Input, is_weight=True)
gain = partial(Input, deviation=0.1, mean=1)


@dataclass(frozen=True)
class Layer:
    function: Function  # of a namespace of operations, and the inputs
    takes: tuple[Input, ...]
    by_sdpa: Function | None = None  # the same of the inputs alone, with torch's attention
    sizes: Mapping[str, int] = field(default_factory=dict)

    def at(self, **sizes: int) -> Layer:
        return dataclasses.replace(self, sizes={**self.sizes, **sizes})

    def inputs(self, setting: Setting) -> list[torch.Tensor]:
        return [each.made(self.sizes, setting) for each in self.takes]

    def definition(
        self, dtype: torch.dtype = torch.bfloat16
    ) -> tuple[fuser.Fusion, list[torch.Tensor]]:
        """The fusion, and meta tensors to plan it for."""
        fusion, inputs = fuser.Fusion(), self.inputs(Setting("meta", dtype))
        results = self.function(fuser.ops, *(fusion.input(x.shape, x.dtype) for x in inputs))
        result: Any
        for result in as_tuple(results):
            fusion.output(fuser.ops.cast(result, dtype) if result.ndim > 1 else result)
        return fusion, inputs

    def contest(self, setting: Setting, peers: Callable[..., Contenders] | None = None) -> Contest:
        """Against torch, unless `peers` makes others of the inputs."""
        inputs = self.inputs(setting)
        program = fuser.compile(self.definition(setting.dtype)[0], arch=setting.arch)
        by_torch: Contenders = {name: partial(x, *inputs) for name, x in self._by_torch().items()}
        return Contest(
            {"fuser": partial(program, *inputs)},
            peers(*inputs) if peers else by_torch,
            partial(self._in_float32, *inputs),
        )

    def training_contest(self, setting: Setting) -> Contest:
        """Both passes, with a gradient for every floating input. Each is checked as one row.

        A rounding can move a value past a kink or a tie, so eager's own error is allowed.
        """
        inputs = self.inputs(setting)
        program = fuser.compile(self.definition(setting.dtype)[0], arch=setting.arch)
        drawn = cache(lambda _, shape: setting.randn(*shape or [1]).view(shape))
        seed = cache(lambda number, shape, dtype: drawn(number, shape).to(dtype))

        def gradients(function: Function) -> Any:
            given = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
            results = as_tuple(function(*given))
            seeds = [seed(number, x.shape, x.dtype) for number, x in enumerate(results)]
            leaves = [x for x in given if x.requires_grad]
            return torch.autograd.grad(results, leaves, seeds, materialize_grads=True)

        def expected() -> Any:
            with at_precision("high"):
                return as_rows([x.float() for x in gradients(self._in_float32)])

        ours: Contenders = {"fuser": partial(gradients, program)}
        peers: Contenders = {name: partial(gradients, x) for name, x in self._by_torch().items()}
        return Contest(ours, peers, expected, as_tensor=as_rows, yardstick="eager")

    def _by_torch(self) -> dict[str, Function]:
        # With fullgraph, what cannot be compiled is an error instead of eager under another name.
        compiled = partial(torch.compile, dynamic=False, fullgraph=True)
        peers: dict[str, Function] = {
            "eager": partial(self.function, torch_ops),
            "torch.compile": partial(compiled(self.function), torch_ops),
        }
        if self.by_sdpa:
            peers["compiled SDPA"] = compiled(self.by_sdpa)
            peers |= {name: by_backend(name, self.by_sdpa) for name in BACKENDS}
        return peers

    def _in_float32(self, *inputs: torch.Tensor) -> Any:
        with at_precision("high"):
            widened = (x.float() if x.is_floating_point() else x for x in inputs)
            return self.function(torch_ops, *widened)


def takes(*inputs: str | Input, by_sdpa: Function | None = None) -> Callable[[Function], Layer]:
    """Makes a function a layer. Axes alone stand for standard normal values."""
    described = tuple(Input(each) if isinstance(each, str) else each for each in inputs)
    return lambda function: Layer(function, described, by_sdpa)
