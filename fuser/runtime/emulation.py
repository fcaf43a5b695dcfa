"""Launching on the emulator, whose global memory is the CPU tensors' own."""

from __future__ import annotations

import ctypes
import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import torch

from fuser import emulator
from fuser.arch import tma
from fuser.arch.targets import TARGETS, Target
from fuser.codegen.interface import Integer, Pointer, Scalar, TensorMap, Workspace
from fuser.errors import EmulationError, InputError
from fuser.ir.graph.operations import is_extent, is_scalar
from fuser.runtime import nvrtc
from fuser.runtime.arguments import Shape
from fuser.runtime.launch import Launch, Launcher

MAX_WORK = 400_000_000  # warp instructions in one call: about a minute
MAX_STEPS = 10_000_000  # a lone warp is slow, as there is nothing to batch
_MARGIN = 10  # past this many times its estimate, a kernel is not long but faulty
# Few enough that a persistent kernel loops on a small problem. A large one gets more, since the
# emulator is faster with many blocks at once.
_FEWEST_BLOCKS = _WAVES = 3
_FEWEST_SHARING_BLOCKS = 7


class Emulator:
    def default_target(self) -> Target:
        arch = os.environ.get("FUSER_ARCH") or "sm_90a"
        if arch not in TARGETS:
            raise InputError(
                f"FUSER_ARCH={arch!r} is not a target. Choose one of: {', '.join(TARGETS)}."
            )
        return TARGETS[arch]

    def processors(self, target: Target) -> int:
        return target.processors

    def built_for(self, target: Target) -> str:
        return "sm_75" if target.name == "sm_70" and not nvrtc.can_build("sm_70") else target.name

    def empty(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")

    def prepare(self, launches: Sequence[Launch]) -> list[Launcher]:
        for launch in launches:
            if launch.lowered.is_persistent:
                fewest = _FEWEST_SHARING_BLOCKS if launch.lowered.shares_tiles else _FEWEST_BLOCKS
                launch.fit(max(fewest, -(-launch.grid[0] // _WAVES)))
        work = sum(x.lowered.work.instructions.evaluate(x.values) for x in launches)
        if work > MAX_WORK:
            raise EmulationError(
                f"CPU tensors run on the emulator, whose limit is {MAX_WORK:,} warp instructions "
                f"a call (about a minute), and this call needs about {work:,}. Move the tensors "
                "to a GPU, use smaller ones, or call program.kernels(...) to compile only."
            )
        if (steps := sum(map(_steps_of_a_block, launches))) > MAX_STEPS:
            raise EmulationError(
                f"CPU tensors run on the emulator, whose limit is {MAX_STEPS:,} steps for a block "
                f"(about a minute), and this call needs about {steps:,}. Spread the loops over "
                "more threads and blocks, use smaller tensors, or move them to a GPU."
            )
        return [functools.partial(_run, launch) for launch in launches]


def _steps_of_a_block(launch: Launch) -> int:
    return launch.lowered.work.steps.evaluate(launch.values) // math.prod(launch.grid)


def _run(launch: Launch, buffers: Sequence[Any]) -> None:
    graph, lowered = launch.step.graph, launch.lowered
    values = [buffers[argument.buffer] + argument.offset for argument in launch.step.arguments]
    memory, parameters, workspaces = [], [], []
    tensors = [*graph.inputs, *graph.outputs]
    inputs = zip(graph.inputs, values, strict=False)
    read = {address for x, address in inputs if not (is_scalar(x) or is_extent(x))}
    for number, (tensor, address) in enumerate(zip(tensors, values, strict=True)):
        is_overwritten = address in read and address in values[len(graph.inputs) :]
        if not (is_scalar(tensor) or is_extent(tensor) or (is_overwritten and tensor.is_input)):
            size, is_input = launch.bytes_of(number), tensor.is_input
            is_set = is_input or number in lowered.cleared or is_overwritten
            memory.append(emulator.Allocation(tensor.name, address, size, is_set, not is_input))
            elements = math.prod(launch.step.arguments[number].layout.shape)
            is_dense = size == elements * tensor.dtype.itemsize
            if is_dense and not (is_input or is_overwritten):  # so that none is right by chance
                ctypes.memset(address, 0 if is_set else 0xFF, size)
    for parameter in lowered.parameters:
        match parameter:
            case Pointer(argument=number):
                parameters.append(bytes(ctypes.c_uint64(values[number])))
            case Integer():
                parameters.append(bytes(launch.number(parameter)))
            case Scalar(argument=number):
                cell = launch.number(parameter)
                cell.value = buffers[launch.step.arguments[number].buffer]
                parameters.append(bytes(cell))
            case TensorMap(argument=number):
                parameters.append(_tensor_map(launch, parameter, values[number]))
            case Workspace(size=extent, zeroed=zeroed):
                size = extent.evaluate(launch.values)
                workspaces.append(torch.empty(size, dtype=torch.uint8, device="cpu"))
                address = workspaces[-1].data_ptr()
                ctypes.memset(address, 0, size)
                memory.append(emulator.Allocation("a workspace", address, size, zeroed))
                parameters.append(bytes(ctypes.c_uint64(address)))
    emulator.launch(
        launch.kernel.ptx,
        grid=launch.grid,
        block=(lowered.threads, 1, 1),
        shared_bytes=lowered.shared_bytes,
        params=parameters,
        memory=memory,
        source=lowered.cuda,
        step_budget=_MARGIN * _steps_of_a_block(launch) + emulator.STEP_BUDGET,
    )


def _tensor_map(launch: Launch, parameter: TensorMap, address: int) -> bytes:
    if not (geometry := launch.geometry(parameter)):
        return bytes(tma.MAP_BYTES)
    return emulator.encode_tensor_map(
        address=address + parameter.offset.evaluate(launch.values),
        element_bytes=parameter.element_bytes,
        extents=geometry[0],
        strides=geometry[1],
        box=parameter.box,
        swizzle=parameter.swizzle,
        rounds_to_tf32=parameter.rounds_to_tf32,
    )
