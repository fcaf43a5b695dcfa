"""The steps of docs/hopper.md: a matmul scheduled by hand, against the automatic kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

import fuser
from fuser import LoadStoreOp, MemoryType, MmaMacro, MmaOptions, Operand, ParallelType, ops
from fuser.benchmark.contest import Contest
from fuser.benchmark.results import Result
from fuser.benchmark.setting import Setting

_SIZE = 4096
_MACRO = MmaMacro.Hopper_64_256_16


def _tiled(blocks: ParallelType = ParallelType.BIDx, cluster: int = 1) -> fuser.Fusion:
    fusion = fuser.Fusion("by_hand")
    a, b = (fusion.input([None, None], torch.bfloat16, name) for name in "ab")
    sums = ops.linear(a, b).named("sums")
    fusion.output(ops.cast(sums, torch.bfloat16).named("c"))
    tiles = [x.cache_after(LoadStoreOp.Tma, name=f"{x.name}_tile") for x in (a, b)]

    sums.split(2, 64)
    sums.split(1, 256)
    sums.split(0, 128)
    sums.split(0, cluster)
    sums.reorder({3: 1, 5: 3})
    sums.merge(0, band=8)
    sums.axis(0).parallelize(blocks)
    if cluster > 1:
        sums.axis(1).parallelize(ParallelType.Cluster)
    sums.propagate(parallel=True)

    sums.split(5, 16)
    sums.split(3, 64)
    sums.reorder({6: 4})
    sums.axis(3).parallelize(ParallelType.TIDz)
    sums.axis(4).parallelize(ParallelType.Unroll)
    sums.configure_mma(_MACRO)
    sums.apply_mma_swizzle(MmaOptions(_MACRO))

    for tile in tiles:
        tile.set_memory_type(MemoryType.Shared)
        tile.set_storage(swizzle=128)
        tile.axis(-2).parallelize(ParallelType.Bulk)
        tile.axis(-1).parallelize(ParallelType.Bulk)
        tile.compute_at(sums, 3)
    return fusion


def _stored_from_registers(fusion: fuser.Fusion) -> fuser.Fusion:
    sums, c = fusion["sums"], fusion["c"]
    rounded = c.cache_before(name="rounded")
    sums.propagate(to=[rounded, c], parallel=True)
    c.axis(-1).parallelize(ParallelType.Vectorize)
    rounded.inline_at(-2)
    sums.inline_at(2)
    return fusion


def _with_a_ring(fusion: fuser.Fusion) -> fuser.Fusion:
    for name in ("a_tile", "b_tile"):
        fusion[name].circular_buffer(4)
    return fusion


def _with_a_loader(fusion: fuser.Fusion) -> fuser.Fusion:
    for name in ("a_tile", "b_tile"):
        fusion[name].specialize("loader")
    fusion["sums"].overlap()
    return _with_a_ring(fusion)


def _stored_by_tma(fusion: fuser.Fusion) -> fuser.Fusion:
    sums, c = fusion["sums"], fusion["c"]
    rounded = c.cache_before(name="rounded")
    patch = c.cache_before(LoadStoreOp.Tma, name="patch")
    patch.copy_with(LoadStoreOp.StMatrix)
    patch.set_memory_type(MemoryType.Shared)
    patch.set_storage(swizzle=128)
    patch.circular_buffer(2)

    patch.split(3, 64)
    patch.split(2, 64)
    patch.split(3, 16)
    patch.reorder({5: 4})
    patch.axis(2).parallelize(ParallelType.TIDz)
    patch.axis(3).parallelize(ParallelType.TIDy)
    patch.propagate(to=[c], parallel=True)
    c.axis(-2).parallelize(ParallelType.Bulk)
    c.axis(-1).parallelize(ParallelType.Bulk)

    patch.split(-1, 16)
    patch.reorder({-2: -3})
    patch.apply_mma_swizzle(MmaOptions(MmaMacro.Ampere_16_16_16, operand=Operand.A))
    patch.propagate(to=[rounded], parallel=True)
    patch.inline_at(5)
    rounded.inline_at(-2)
    sums.inline_at(2)
    return fusion


STEPS: dict[str, Callable[[], fuser.Fusion]] = {
    "1-wgmma": lambda: _stored_from_registers(_tiled()),
    "2-ring": lambda: _with_a_ring(_stored_from_registers(_tiled())),
    "3-loader": lambda: _with_a_loader(_stored_from_registers(_tiled())),
    "4-persistent": lambda: _with_a_loader(_stored_from_registers(_tiled(ParallelType.Persistent))),
    "5-tma-store": lambda: _with_a_loader(_stored_by_tma(_tiled(ParallelType.Persistent))),
    "6-cluster": lambda: _with_a_loader(_stored_by_tma(_tiled(ParallelType.Persistent, 2))),
}


def _contest(setting: Setting, step: str) -> Contest | Result:
    if setting.target != "sm_90a":
        return Result("needs sm_90a")
    a, b = setting.randn(_SIZE, _SIZE), setting.randn(_SIZE, _SIZE)
    return Contest(
        {"fuser": partial(fuser.compile(STEPS[step](), arch=setting.arch), a, b)},
        {
            "automatic": partial(fuser.matmul, a, b.T, arch=setting.arch),
            "cuBLAS": partial(torch.matmul, a, b.T),
        },
        lambda: a.float() @ b.float().T,
        flop=2 * _SIZE**3,
    )


ROWS = {f"hand/{step}": partial(_contest, step=step) for step in STEPS}
