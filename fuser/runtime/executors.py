"""Where a call runs. One on meta tensors runs nowhere, but can be built for a GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import torch

from fuser.arch.targets import GPUS
from fuser.errors import InputError
from fuser.runtime.emulation import Emulator
from fuser.runtime.gpu import Card, gpu_numbered
from fuser.runtime.kernel import Kernel
from fuser.runtime.launch import Executor, Launch, Launcher

rehearsed_on: ContextVar[Executor | None] = ContextVar("rehearsed_on", default=None)


def executor_for(device: torch.device) -> Executor:
    if device.type == "cuda":
        return gpu_numbered(device.index)
    return (device.type == "meta" and rehearsed_on.get()) or Emulator()


def rehearsal(device: torch.device) -> AbstractContextManager[None]:
    """A call on meta tensors in the block does all that one on this device would, but launch.

    So it raises whatever the real call would, and leaves the kernels built for it.
    """
    return _rehearsing(executor_for(device))


@contextmanager
def _rehearsing(executor: Executor) -> Iterator[None]:
    token = rehearsed_on.set(executor)
    try:
        yield
    finally:
        rehearsed_on.reset(token)


@contextmanager
def building_for(gpu: str, *, processors: int | None = None) -> Iterator[list[Kernel]]:
    """Calls on meta tensors in the block fill the disk cache for that GPU. Gives their kernels."""
    if not isinstance(gpu, str) or gpu not in GPUS:
        raise InputError(f"{gpu!r} is not a GPU that fuser knows. Choose from: {', '.join(GPUS)}.")
    if processors is not None and (type(processors) is not int or processors < 1):
        raise InputError(f"processors must be a positive int, not {processors!r}.")
    capability, usual = GPUS[gpu]
    absent = AbsentGpu(gpu, capability, processors or usual)
    with _rehearsing(absent):
        yield absent.built


class AbsentGpu(Card, Emulator):
    def __init__(self, name: str, capability: int, processors: int) -> None:
        super().__init__(name, capability, processors)
        self.built: list[Kernel] = []

    def prepare(self, launches: Sequence[Launch]) -> list[Launcher]:
        for kernel in (launch.kernel for launch in launches):
            if kernel.cubin and kernel not in self.built:
                self.built.append(kernel)
        return [lambda buffers: None for _ in launches]
