"""sm_90a: wgmma, fed by TMA, and results that leave by stmatrix and TMA."""

import pytest
import support
import torch
from architectures.group_schedules import (
    chained,
    changed,
    check_chained,
    check_exact_matmul,
    check_refusal,
    check_scores,
    integers,
    issue_as,
    load_by_tma,
    scaled_scores,
    shared_tile,
    tiled_matmul,
)
from architectures.harness import ALL_LAYOUTS, run
from architectures.steps import arrange, bind, multiply

import fuser
from fuser import LoadStoreOp, MemoryType, MmaLayout, MmaMacro, MmaOptions, Operand, ops

ARCH, MACRO = "sm_90a", MmaMacro.Hopper_64_64_16
MMA, TMA = "wgmma.mma_async", "cp.async.bulk.tensor"


@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
def test_one_tile_of_scores(swizzle):
    check_scores(MmaMacro.Hopper_64_24_16, ARCH, [MMA], depth=64, swizzle=swizzle)


@ALL_LAYOUTS
def test_a_loading_warp_fills_the_ring(layout):
    fusion = tiled_matmul(MACRO, layout, loader="loader", blocks=fuser.ParallelType.Persistent)
    check_exact_matmul(fusion, ARCH, layout, [MMA, TMA])


@pytest.mark.parametrize("op", [LoadStoreOp.Tma, LoadStoreOp.CpAsync])
def test_the_main_threads_load_ahead(op):
    check_exact_matmul(tiled_matmul(MACRO, op=op), ARCH, MmaLayout.TN, [MMA, "cp.async"])


def test_a_product_feeds_another_from_registers():
    check_chained(chained(MACRO, MemoryType.Local), ARCH, ["_f16_rs_"])


def test_a_rolled_softmax():
    fusion = chained(MACRO, MemoryType.Local, softmax=True, groups=2)
    check_chained(fusion, ARCH, ["_f16_rs_"], softmax=True)


def stored_by_tma(order=None):
    """One tile, which overhangs the output, goes back through shared memory."""
    fusion = fuser.Fusion()
    a, b = fusion.input([40, 64], torch.float16, "a"), fusion.input([56, 64], torch.float16, "b")
    total = multiply(a, b)[0]
    fusion.output(c := ops.cast(total, torch.float16).named("c"))
    tiles = [shared_tile(x, 128, LoadStoreOp.Tma) for x in (a, b)]
    rounded = c.cache_before()
    staged = c.cache_before(LoadStoreOp.Tma)
    staged.copy_with(LoadStoreOp.StMatrix)
    staged.set_memory_type(MemoryType.Shared)
    staged.set_storage(order, swizzle=128)
    total.split(0, 64)
    total.split(2, 64)
    arrange(total, "MmNnk", "MNmnk")
    total.propagate()
    issue_as(total, MACRO)
    for tensor in (rounded, staged):
        tensor.split(-1, 16)
        arrange(tensor, "mNn", "Nmn")
        tensor.apply_mma_swizzle(MmaOptions(MACRO, operand=Operand.A))
    for tile in tiles:
        load_by_tma(tile)
    bind(c, Bulk=-2)
    bind(c, Bulk=-1)
    return fusion


def test_stmatrix_and_a_clipped_tma_store():
    a, b = integers((40, 64), (56, 64))
    c = run(stored_by_tma(), ARCH, [a, b], ["stmatrix", "tma_store"])
    support.assert_exact(c, a.float() @ b.float().T)


def test_a_stored_tile_lies_in_the_order_of_its_output():
    check_refusal(stored_by_tma(order=[1, 0]), ARCH, "in the order of c's strides")


@pytest.mark.parametrize("arch", ["sm_80", "sm_100a"])
def test_only_hopper_has_wgmma(arch):
    check_refusal(scaled_scores(MACRO), arch, f"{arch} has no Hopper_64_64_16")


def test_wgmma_reads_panels():
    fusion = scaled_scores(MACRO, swizzle=0)
    check_refusal(fusion, ARCH, "cannot read q_cache .* Use set_storage with a swizzle")


def test_wgmma_sums_into_registers():
    fusion = changed(scaled_scores(MACRO), "scores", "set_memory_type", MemoryType.Tensor)
    check_refusal(fusion, ARCH, "only a product with a Blackwell macro")


def test_only_work_for_one_thread_has_a_role():
    fusion = changed(tiled_matmul(MACRO), "c_local", "specialize", "issuer")
    check_refusal(fusion, ARCH, "c_local cannot have a role of its own")


def test_tma_needs_aligned_rows():
    program = fuser.compile(tiled_matmul(MACRO), arch=ARCH)
    with pytest.raises(fuser.InputError, match=r"moves a by TMA.*Pass an aligned copy"):
        program.kernels(support.meta(64, 100), support.meta(64, 100))
