"""Compile a small CUDA kernel and run it on the emulator, with numpy arrays for memory."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fuser import emulator
from fuser.runtime import nvrtc

KERNELS = Path(__file__).with_name("kernels")


@functools.cache
def compile_ptx(source, arch):
    release = next(x for x in nvrtc.releases() if x.builds(arch.replace("compute", "sm")))
    options = [f"-arch={arch}", "-std=c++17", "-lineinfo", f"-I{KERNELS}"]
    return release.compile(source, "test", options).ptx


def kernel(parameters, body, attributes=""):
    head = f'extern "C" __global__ void {attributes} test({parameters})'
    return f'#include "device.cuh"\n{head} {{\nconst u32 t = threadIdx.x;\n{body}\n}}'


@dataclass
class Mapped:
    """An array passed as a tensor map. `box` is innermost first."""

    array: np.ndarray
    box: list[int]
    swizzle: int = 0

    def encode(self):
        return emulator.encode_tensor_map(
            address=self.array.ctypes.data,
            element_bytes=self.array.itemsize,
            extents=self.array.shape[::-1],
            strides=self.array.strides[-2::-1],
            box=self.box,
            swizzle=self.swizzle,
        )


def launch(ptx, *arguments, grid=1, block=32, shared_bytes=0, unwritten=(), **options):
    """Arrays are passed by address and named `argument 0`, ...; `unwritten` lists such numbers."""
    params, memory = [], []
    for number, argument in enumerate(arguments):
        array = argument.array if isinstance(argument, Mapped) else argument
        if not isinstance(array, np.ndarray):
            params.append((np.int32(array) if isinstance(array, int) else array).tobytes())
            continue
        address, end = np.lib.array_utils.byte_bounds(array)
        initialized, writable = number not in unwritten, array.flags.writeable
        name = f"argument {number}"
        memory.append(emulator.Allocation(name, address, end - address, initialized, writable))
        params.append(np.uint64(address).tobytes() if array is argument else argument.encode())
    grid, block = ((*np.atleast_1d(size).tolist(), 1, 1)[:3] for size in (grid, block))
    return emulator.launch(
        ptx,
        grid=grid,
        block=block,
        shared_bytes=shared_bytes,
        params=params,
        memory=memory,
        **options,
    )


def run(source, *arguments, arch="sm_90a", **options):
    return launch(compile_ptx(source, arch), *arguments, source=source, **options)


def integers(*shape, dtype=np.float16):
    """Small ones, whose sums of products are exact."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)
