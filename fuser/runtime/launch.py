"""What a launch needs besides addresses, worked out once for each shape of call."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from fuser.arch.targets import MAX_GRID, Target
from fuser.codegen.interface import Integer, Scalar, TensorMap, Workspace
from fuser.errors import InputError
from fuser.runtime.arguments import Shape
from fuser.runtime.kernel import Kernel
from fuser.runtime.signature import span
from fuser.scheduler.cost import usable
from fuser.scheduler.plan import Step

MAX_WORKSPACE_BYTES = 2**34

# Takes the address of each buffer, or the number where it is a scalar input.
Launcher = Callable[[Sequence[Any]], None]


class Launch:
    """A kernel, and the values that its variables have in one step of a plan."""

    def __init__(self, kernel: Kernel, step: Step) -> None:
        self.kernel, self.step, self.lowered = kernel, step, kernel._lowered
        self.values = {}
        for variable in self.lowered.variables:
            layout = step.arguments[variable.argument].layout
            whole = (layout.strides if variable.is_stride else layout.shape)[variable.dim]
            self.values[variable.name] = whole // variable.divisor
        # Even a sum of nothing has to be written.
        x, y, z = (max(size.evaluate(self.values), 1) for size in self.lowered.grid)
        x *= self.lowered.cluster
        self.grid = x, y, z
        self.values["blocks"] = x * y * z
        for name, size, limit in zip("xyz", self.grid, MAX_GRID, strict=True):
            if size > limit:
                raise InputError(
                    f"These arguments need {size} blocks along BID{name} of {kernel.name}, and a "
                    f"grid has at most {limit}. Use larger tiles, or merge the axis into BIDx."
                )
        least = self.values | {"blocks": 1} if self.lowered.is_persistent else self.values
        workspaces = (each for each in self.lowered.parameters if isinstance(each, Workspace))
        if (size := sum(each.size.evaluate(least) for each in workspaces)) > MAX_WORKSPACE_BYTES:
            raise InputError(
                f"For these arguments, {kernel.name} needs {size / 2**30:,.0f} GiB for tensors "
                f"that are too large for registers, and may have {MAX_WORKSPACE_BYTES >> 30}. "
                "Inline them further in: each thread keeps its own copy of what is not inlined."
            )

    def fit(self, room: int, clusters: int | None = None) -> None:
        """Give a persistent kernel the fewest blocks that need no more waves than `room` do."""
        (blocks, y, z), cluster = self.grid, self.lowered.cluster
        at_once = clusters or usable(room, cluster) // cluster
        tiles, most = blocks // cluster, max(at_once // (y * z), 1)
        waves = -(-tiles // most)
        enough = min(most, tiles) if self.lowered.draws_tiles else -(-tiles // waves)
        self.grid = (most if self.lowered.shares_tiles else enough) * cluster, y, z
        self.values["blocks"] = self.grid[0] * y * z

    def bytes_of(self, argument: int) -> int:
        """From its first element to the end of its last."""
        tensor = [*self.step.graph.inputs, *self.step.graph.outputs][argument]
        return span(self.step.arguments[argument].layout) * tensor.dtype.itemsize

    def number(self, parameter: Scalar | Integer) -> Any:
        """A C value of the parameter's type. An Integer's is filled in."""
        if isinstance(parameter, Integer):
            kind = ctypes.c_int64 if parameter.is_wide else ctypes.c_int32
            return kind(parameter.value.evaluate(self.values))
        if parameter.dtype.is_floating_point:
            return ctypes.c_float()
        return ctypes.c_int64() if parameter.dtype is torch.int64 else ctypes.c_int32()

    def geometry(self, parameter: TensorMap) -> tuple[list[int], list[int]] | None:
        """The extents and strides of a tensor map. An empty tensor has none, and is never read."""
        extents = [extent.evaluate(self.values) for extent in parameter.extents]
        strides = [stride.evaluate(self.values) for stride in parameter.strides]
        return None if 0 in extents else (extents, strides)


class Executor(Protocol):
    """A GPU, or the emulator."""

    def default_target(self) -> Target: ...

    def processors(self, target: Target) -> int: ...

    def built_for(self, target: Target) -> str:
        """What NVRTC must build for, to run the target's instructions here."""

    def prepare(self, launches: Sequence[Launch]) -> list[Launcher]: ...

    def empty(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
        """A new tensor. The strides are the contiguous ones."""
