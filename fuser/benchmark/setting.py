"""Where rows run, and in which type."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fuser.arch.targets import TARGETS, Target
from fuser.runtime.emulation import Emulator
from fuser.runtime.gpu import gpu_numbered


@dataclass(frozen=True)
class Setting:
    device: str = "cuda"
    dtype: torch.dtype = torch.bfloat16
    arch: str | None = None
    with_inductor: bool = False
    with_kernels: bool = False  # whether to time each of fuser's kernels too

    @staticmethod
    def here(
        arch: str | None = None, with_inductor: bool = False, with_kernels: bool = False
    ) -> Setting:
        """On this machine's GPU if it runs `arch`, else on the emulator."""
        has_gpu = torch.cuda.is_available()
        on_gpu = has_gpu and (arch is None or TARGETS[arch].runs_on(gpu_numbered(0).capability))
        dtype = torch.bfloat16 if _target(arch, on_gpu).has_bfloat16 else torch.float16
        return Setting("cuda" if on_gpu else "cpu", dtype, arch, with_inductor, with_kernels)

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def target(self) -> str:
        return _target(self.arch, self.on_gpu).name

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def weights(self, *shape: int) -> torch.Tensor:
        """A product over their last dimension has a deviation of 1."""
        return self.randn(*shape) * shape[-1] ** -0.5

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """By torch.compile, with fuser as its backend."""
        importlib.import_module("fuser.frontend.backend")  # a checkout has no entry point
        options: dict[str, Any] = {"emulate": self.device == "cpu"}
        return torch.compile(function, backend="fuser", dynamic=False, options=options)


def _target(arch: str | None, on_gpu: bool) -> Target:
    return TARGETS[arch] if arch else (gpu_numbered(0) if on_gpu else Emulator()).default_target()
