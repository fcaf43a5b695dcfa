"""Automatic schedules for the targets whose best instruction is mma.sync."""

import re

import pytest
import support
import torch

import fuser
from fuser.arch.targets import KIB, REGISTERS_PER_PROCESSOR, TARGETS

ARCHES = ["sm_80", "sm_86", "sm_120"]


def resident_warps(function, *inputs, arch, **options):
    (kernel,) = function.kernels(*inputs, arch=arch, **options)
    (launch,) = function.launches(*inputs, arch=arch, **options)
    warps, registers = launch.block[0] // 32, -(-kernel.registers // 8) * 8
    by_memory = (TARGETS[arch].shared_bytes + KIB) // (kernel.shared_bytes + KIB)
    assert kernel.spill_bytes == 0
    assert ("cp.async.bulk" in kernel.ptx) == (arch == "sm_120")
    return warps * min(by_memory, REGISTERS_PER_PROCESSOR // (32 * warps * registers))


@pytest.mark.parametrize("arch", ARCHES)
def test_a_processor_holds_eight_warps(arch):
    x, q = support.meta(4096, 4096), support.meta(4, 16, 4096, 128)
    assert resident_warps(fuser.matmul, x, x.T, arch=arch) >= 8
    assert resident_warps(fuser.attention, q, q, q, arch=arch, is_causal=True) >= 8


@pytest.mark.parametrize(("tile", "depth"), [((128, 128, 64), 136), ((64, 64, 32), 24)])
def test_fragments_cross_the_barrier_and_results_leave_in_vectors(tile, depth):
    a, b = support.integers(140, depth), support.integers(depth, 72)
    plan = fuser.matmul.plan(a, b, arch="sm_86").with_kernel(0, tile=tile, split=1)
    with fuser.record() as launched:
        support.assert_exact(fuser.matmul(a, b, plan=plan), a.float() @ b.float())
    steps = launched[0].cuda.partition("for (int step")[2]
    events = re.findall(r"__syncthreads|ldmatrix|mma_m16|cp_async<", steps)
    assert [*dict.fromkeys(events)] == ["__syncthreads", "ldmatrix", "mma_m16", "cp_async<"]
    assert set(re.findall(r"st\.global\.(\w+)", launched[0].ptx)) == {"v4"}
    rows, columns, deep = tile
    assert launched[0].shared_bytes == plan.kernels[0].config.stages * 2 * (rows + columns) * deep


@pytest.mark.parametrize("arch", ["sm_86", "sm_120"])
def test_attention_by_eight_warps_is_right(arch):
    q, k, v = (support.random(1, 2, 150, 64) for _ in "qkv")
    plan = fuser.attention.plan(q, k, v, is_causal=True, arch=arch)
    plan = plan.with_kernel(0, tile=(128, 64, 64), groups=8, split=1)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=True
    )
    out = fuser.attention(q, k, v, is_causal=True, plan=plan)
    torch.testing.assert_close(out.float(), expected, atol=2e-3, rtol=0)


def test_buffers_of_one_pool_cannot_be_in_use_at_once():
    fusion = fuser.Fusion()
    x, y = (fusion.input([32], torch.float16, name) for name in "xy")
    fusion.output(x + y)
    for cache in (x.cache_after(), y.cache_after()):
        cache.set_memory_type(fuser.MemoryType.Shared)
        cache.circular_buffer(1, pool="both")
    with pytest.raises(fuser.ScheduleError, match="in one pool, but are in use at once"):
        fuser.compile(fusion).kernels(support.meta(32), support.meta(32))
