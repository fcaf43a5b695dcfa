"""Autotuning: race the heuristic's best few recipes on the call's own inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from fuser.runtime import cache
from fuser.runtime.gpu import Gpu
from fuser.runtime.kernel import Kernel
from fuser.runtime.launch import Launch
from fuser.scheduler.call import Call
from fuser.scheduler.plan import Plan, Step
from fuser.scheduler.planning import rivals_of


class Tuner:
    """Winners are kept, here and on disk, for all shapes that round to the same powers of two."""

    def __init__(self) -> None:
        self.winners: dict[str, int] = {}

    def tuned(
        self,
        plan: Plan,
        call: Call,
        gpu: Gpu,
        inputs: Sequence[Any],
        build: Callable[[Step], Kernel],
    ) -> Plan:
        steps = list(plan.steps)
        for number, step in enumerate(plan.steps):
            rivals = [replace(step, recipe=recipe) for recipe in rivals_of(step, call)]
            if len(rivals) < 2:
                continue
            shapes = [[size.bit_length() for size in each.layout.shape] for each in step.arguments]
            key = repr((gpu.properties.name, build(step).cuda, [x.recipe for x in rivals], shapes))
            winner = self.winners.get(key, cache.load(key))
            if winner is None and not gpu.is_capturing():
                winner = _race(
                    rivals, replace(plan, steps=tuple(steps[:number])), gpu, inputs, build
                )
                self.winners[key] = winner
                cache.store(key, winner)
            steps[number] = rivals[winner or 0]
        return replace(plan, steps=tuple(steps))


def _race(
    rivals: list[Step],
    before: Plan,
    gpu: Gpu,
    inputs: Sequence[Any],
    build: Callable[[Step], Kernel],
) -> int:
    """The fastest rival's place. The steps before it run first, to give it real data."""
    kernels = [build(rival) for rival in rivals]
    progress = tqdm(desc=f"Tuning {kernels[0].name}", total=len(kernels), unit="kernel")
    with ThreadPoolExecutor() as pool:  # NVRTC releases the interpreter
        for _ in pool.map(lambda kernel: kernel.cubin, kernels):
            progress.update()
    tensors = [torch.empty(x.shape, dtype=x.dtype, device=gpu.device) for x in before.buffers]
    buffers = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in (*inputs, *tensors)]
    for run in gpu.prepare([Launch(build(step), step) for step in before.steps if step.has_work]):
        run(buffers)
    runs = gpu.prepare(list(map(Launch, kernels, rivals)))
    times = gpu.race([partial(run, buffers) for run in runs])
    progress.set_postfix_str(f"{times[0]:.1f} us untuned, {min(times):.1f} tuned", refresh=False)
    progress.close()
    return times.index(min(times))
