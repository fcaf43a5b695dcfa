"""The schedules of other targets, timed on this GPU with their shared memory imposed.

That is only a stand-in. The tiles are chosen by the target's rates, and run at this GPU's.
"""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

import torch
from cuda.bindings import driver

import fuser
from fuser.arch.targets import KIB, TARGETS
from fuser.benchmark import attention
from fuser.benchmark.contest import Contest
from fuser.benchmark.setting import Setting
from fuser.runtime.gpu import gpu_numbered

_CARVEOUT = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
# Rows, columns, depth, warps, and blocks on a processor.
_TRITON_TILES = [(128, 256, 64, 8, 1), (128, 256, 32, 8, 1), (128, 128, 64, 8, 1)]
_TRITON_TILES += [(128, 128, 32, 4, 2)]


def _percent(arch: str) -> int:
    """Of this GPU's shared memory. The driver rounds it up to a size that the hardware has."""
    whole = torch.cuda.get_device_properties(0).shared_memory_per_multiprocessor
    return min(100 * (TARGETS[arch].shared_bytes + KIB) // whole, 100)


def impose(call: Any, arch: str) -> None:
    """Let a processor hold no more blocks of the call's kernels than the target's would."""
    gpu = gpu_numbered(0)
    with fuser.record() as launched:
        call()
    for kernel in launched:
        driver.cuKernelSetAttribute(_CARVEOUT, _percent(arch), gpu.load(kernel), gpu.handle)


def by_triton(a: torch.Tensor, b: torch.Tensor, arch: str, tile: tuple[int, ...]) -> torch.Tensor:
    from fuser.benchmark import triton_matmul  # Triton comes only with torch's GPU builds

    rows, columns, depth, warps, blocks = tile
    room = (TARGETS[arch].shared_bytes + KIB) // blocks - KIB
    stages = min(room // (2 * (rows + columns) * depth), 4)
    result, kernel = triton_matmul.linear(a, b, (rows, columns, depth), warps, stages)
    if kernel.metadata.shared > room or "mma.sync" not in kernel.asm["ptx"]:
        raise RuntimeError(f"this is no kernel for {arch}")
    driver.cuFuncSetAttribute(driver.CUfunction(kernel.function), _CARVEOUT, _percent(arch))
    return result


def matmul(setting: Setting, arch: str, m: int, n: int, k: int) -> Contest:
    a, b = setting.randn(m, k), setting.randn(n, k)
    ours = partial(fuser.matmul, a, b.T, arch=arch)
    if setting.on_gpu:
        impose(ours, arch)
    peers: Any = {
        f"Triton {'x'.join(map(str, tile[:3]))}": partial(by_triton, a, b, arch, tile)
        for tile in _TRITON_TILES
    }
    return Contest({"fuser": ours}, peers, lambda: a.float() @ b.float().T, flop=2 * m * n * k)


def attend(setting: Setting, arch: str, shape: tuple[int, ...], is_causal: bool) -> Contest:
    """FlashAttention-2 keeps all of this GPU's shared memory, and the tiles that it has for it."""
    setting = dataclasses.replace(setting, arch=arch)
    contest = attention.plain(setting, shape, is_causal, peers=("FlashAttention-2",))
    if setting.on_gpu:
        impose(contest.ours["fuser"], arch)
    return contest


_ARCHES = "sm_80", "sm_86", "sm_89", "sm_120"
ROWS = {
    **{
        f"stand-in/{arch}-{m}x{n}x{k}": partial(matmul, arch=arch, m=m, n=n, k=k)
        for arch in _ARCHES
        for m, n, k in ((4096, 4096, 4096), (8192, 4096, 512))
    },
    **{
        f"stand-in/{arch}-attention-{mask}": partial(
            attend, arch=arch, shape=(4, 16, 4096, 128), is_causal=mask == "causal"
        )
        for arch in ("sm_80", "sm_86", "sm_120")  # sm_89 has the kernels of sm_86
        for mask in ("full", "causal")
    },
}
