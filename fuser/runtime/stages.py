"""A call that is ready to run: it only allocates and launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuser.arch.targets import Target
from fuser.runtime.arguments import Shape
from fuser.runtime.building import Built
from fuser.runtime.emulation import Emulator
from fuser.runtime.kernel import Kernel, recordings
from fuser.runtime.launch import Executor, Launcher
from fuser.scheduler.call import dense_strides


@dataclass(frozen=True, slots=True)
class _Stage:
    """Buffers to allocate, a launch, and the buffers that nothing reads after it."""

    born: list[tuple[int, Shape, Shape, torch.dtype]]  # each one's number, shape and strides
    kernel: Kernel | None
    launcher: Launcher | None
    dead: list[int]


class Prepared:
    """All of a call that does not depend on addresses and scalars."""

    __slots__ = ("count", "executor", "from_environment", "results", "stages")

    def __init__(
        self, built: Built, executor: Executor, has_outs: bool = False, is_trial: bool = False
    ) -> None:
        """The launches of a trial are not recorded."""
        plan, launches = built
        self.executor, self.results, self.count = executor, plan.results, len(plan.buffers)
        self.from_environment: Target | None = None  # the target, if FUSER_ARCH chose it
        pairs = zip(launches, executor.prepare(launches), strict=True)
        stages = [_Stage([], None if is_trial else each.kernel, run, []) for each, run in pairs]
        self.stages = stages or [_Stage([], None, None, [])]
        users = plan.users([launch.step for launch in launches])
        for number, buffer in enumerate(plan.buffers, plan.inputs):
            uses = [self.stages[place] for place in users.get(number, ())] or self.stages
            shape, strides = tuple(buffer.shape), tuple(dense_strides(buffer.shape))
            if not (has_outs and number in plan.results):
                uses[0].born.append((number, shape, strides, buffer.dtype))
            if number not in plan.results:
                uses[-1].dead.append(number)

    def is_stale(self) -> bool:
        return self.from_environment is not Emulator().default_target()

    def run(self, buffers: list[Any], outs: Sequence[torch.Tensor] = ()) -> Any:
        """`buffers` has each input's address, or its value if it is a number."""
        buffers += [0] * self.count
        tensors = {}
        for number, tensor in zip(self.results, outs, strict=True) if outs else ():
            tensors[number], buffers[number] = tensor, tensor.data_ptr()
        for stage in self.stages:
            for number, shape, strides, dtype in stage.born:
                tensors[number] = tensor = self.executor.empty(shape, strides, dtype)
                buffers[number] = tensor.data_ptr()
            if stage.launcher:
                stage.launcher(buffers)
            if recordings and stage.kernel:
                for launched in list(recordings.values()):
                    launched.append(stage.kernel)
            for number in stage.dead:
                del tensors[number]
        if len(self.results) == 1:
            return tensors[self.results[0]]
        return tuple([tensors[number] for number in self.results])
