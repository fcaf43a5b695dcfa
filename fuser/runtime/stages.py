"""A call that is ready to run: it only allocates and launches."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuser.runtime.arguments import Shape
from fuser.runtime.building import Built
from fuser.runtime.kernel import Kernel, recordings
from fuser.runtime.launch import Executor, Launcher
from fuser.scheduler.call import dense_strides


@dataclass(frozen=True, slots=True)
class _Stage:
    """Buffers to allocate, a launch, and the buffers that nothing reads after it."""

    born: list[int]
    kernel: Kernel | None
    launcher: Launcher | None
    dead: list[int]


class Prepared:
    """All of a call that does not depend on addresses and scalars."""

    def __init__(
        self, built: Built, executor: Executor, has_outs: bool = False, is_trial: bool = False
    ) -> None:
        """The launches of a trial are not recorded."""
        plan, launches = built
        self.empty, self.results, self.count = executor.empty, plan.results, len(plan.buffers)
        self.forms = {n: _form(x.shape, x.dtype) for n, x in enumerate(plan.buffers, plan.inputs)}
        self.assumptions: list[tuple[Callable[[], object], object]] = []  # settings, as they were
        pairs = zip(launches, executor.prepare(launches), strict=True)
        stages = [_Stage([], None if is_trial else each.kernel, run, []) for each, run in pairs]
        self.stages = stages or [_Stage([], None, None, [])]
        is_simple = len(stages) == len(plan.buffers) == 1
        self.only_launcher = stages[0].launcher if is_simple else None
        users = plan.users([launch.step for launch in launches])
        for number in self.forms:
            uses = [self.stages[place] for place in users.get(number, ())] or self.stages
            if not (has_outs and number in plan.results):
                uses[0].born.append(number)
            if number not in plan.results:
                uses[-1].dead.append(number)

    def is_stale(self) -> bool:
        return any(read() is not then for read, then in self.assumptions)

    def returning(self, shapes: Sequence[Shape]) -> Prepared:
        """The same launches, whose new results have these shapes."""
        other, pairs = copy.copy(self), zip(self.results, shapes, strict=True)
        other.forms = self.forms | {n: _form(shape, self.forms[n][2]) for n, shape in pairs}
        return other

    def run(self, buffers: list[Any], outs: Sequence[torch.Tensor] = ()) -> Any:
        """`buffers` has each input's address, or its value if it is a number."""
        if self.only_launcher and not recordings:  # the usual call, in which the host's time shows
            result = outs[0] if outs else self.empty(*self.forms[self.results[0]])
            buffers.append(result.data_ptr())
            self.only_launcher(buffers)
            return result
        buffers += [0] * self.count
        tensors = {}
        for number, tensor in zip(self.results, outs, strict=True) if outs else ():
            tensors[number], buffers[number] = tensor, tensor.data_ptr()
        for stage in self.stages:
            for number in stage.born:
                tensors[number] = tensor = self.empty(*self.forms[number])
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


def _form(shape: Shape, dtype: torch.dtype) -> tuple[Shape, Shape, torch.dtype]:
    return tuple(shape), tuple(dense_strides(shape)), dtype
