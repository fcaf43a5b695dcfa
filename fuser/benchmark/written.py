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
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel

import fuser
from fuser.benchmark import torch_ops
from fuser.benchmark.attention import BACKENDS
from fuser.benchmark.contest import Contenders, Contest, as_tuple
from fuser.benchmark.setting import Setting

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
        for result in as_tuple(results):
            fusion.output(fuser.ops.cast(result, dtype) if result.ndim > 1 else result)
        return fusion, inputs

    def contest(self, setting: Setting, peers: Callable[..., Contenders] | None = None) -> Contest:
        """Against torch, unless `peers` makes others of the inputs."""
        inputs = self.inputs(setting)
        program = fuser.compile(self.definition(setting.dtype)[0], arch=setting.arch)
        return Contest(
            {"fuser": partial(program, *inputs)},
            (peers or self._torch_peers)(*inputs),
            partial(self._expected, inputs),
        )

    def _torch_peers(self, *inputs: torch.Tensor) -> Contenders:
        # With fullgraph, what cannot be compiled is an error instead of eager under another name.
        compiled = partial(torch.compile, dynamic=False, fullgraph=True)
        peers: Contenders = {
            "eager": partial(self.function, torch_ops, *inputs),
            "torch.compile": partial(compiled(self.function), torch_ops, *inputs),
        }
        if self.by_sdpa:
            peers["compiled SDPA"] = partial(compiled(self.by_sdpa), *inputs)
            for name, backend in BACKENDS.items():
                peers[name] = partial(_with_backend, backend, self.by_sdpa, inputs)
        return peers

    def _expected(self, inputs: Sequence[torch.Tensor]) -> Any:
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            widened = (x.float() if x.is_floating_point() else x for x in inputs)
            return self.function(torch_ops, *widened)
        finally:
            torch.set_float32_matmul_precision(precision)


def _with_backend(backend: Any, function: Function, inputs: Sequence[torch.Tensor]) -> Any:
    with sdpa_kernel(backend):
        return function(*inputs)


def takes(*inputs: str | Input, by_sdpa: Function | None = None) -> Callable[[Function], Layer]:
    """Makes a function a layer. Axes alone stand for standard normal values."""
    described = tuple(Input(each) if isinstance(each, str) else each for each in inputs)
    return lambda function: Layer(function, described, by_sdpa)
