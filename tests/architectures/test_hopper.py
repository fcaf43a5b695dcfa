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
from architectures.harness import ALL_LAYOUTS, cuda_of, order_in_a_step, run
from architectures.steps import arrange, bind, matmul_fusion, multiply, pick

import fuser
from fuser import LoadStoreOp, MemoryType, MmaLayout, MmaMacro, MmaOptions, Operand, ops
from fuser.scheduler import GemmTile, MatmulParams, MatMulTileOptions, MmaBuilder, schedule_matmul

ARCH, MACRO = "sm_90a", MmaMacro.Hopper_64_64_16
MMA, TMA = "wgmma.mma_async", "cp.async.bulk.tensor"


@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
def test_one_tile_of_scores(swizzle):
    check_scores(MmaMacro.Hopper_64_24_16, ARCH, [MMA], depth=64, swizzle=swizzle)


@ALL_LAYOUTS
def test_a_loading_warp_fills_the_ring(layout):
    fusion = tiled_matmul(MACRO, layout, loader="loader", blocks=fuser.ParallelType.Persistent)
    check_exact_matmul(fusion, ARCH, layout, [MMA, TMA, "Role: loader", "tile += blocks"])


@pytest.mark.parametrize(
    ("op", "call"), [(LoadStoreOp.Tma, "tma_load_2d"), (LoadStoreOp.CpAsync, "cp_async<16>")]
)
def test_the_main_threads_load_ahead(op, call):
    fusion = tiled_matmul(MACRO, op=op)
    check_exact_matmul(fusion, ARCH, MmaLayout.TN, [MMA, "3 stages of"])
    cuda = cuda_of(fusion, ARCH, MmaLayout.TN)
    assert order_in_a_step(cuda, load=call, mma="wgmma_64x64") == "load mma"
    assert "Fill the first stages" in cuda and "Role" not in cuda


def test_a_product_feeds_another_from_registers():
    check_chained(chained(MACRO, MemoryType.Local), ARCH, ["_f16_rs_"])


def test_a_rolled_softmax():
    fusion = chained(MACRO, MemoryType.Local, softmax=True, groups=2)
    check_chained(fusion, ARCH, ["_f16_rs_"], softmax=True)


def stored_by_tma(order=None, held_as=Operand.A):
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
        if held_as is Operand.A:
            tensor.split(-1, 16)
            arrange(tensor, "mNn", "Nmn")
        tensor.apply_mma_swizzle(MmaOptions(MACRO, operand=held_as))
    bind(staged, Vectorize=-1)
    for tile in tiles:
        load_by_tma(tile)
    bind(c, Bulk=-2)
    bind(c, Bulk=-1)
    return fusion


@pytest.mark.parametrize(("held_as", "matrices"), [(Operand.A, 4), (Operand.Accumulator, 1)])
def test_stmatrix_and_a_clipped_tma_store(held_as, matrices):
    a, b = integers((40, 64), (56, 64))
    c = run(stored_by_tma(held_as=held_as), ARCH, [a, b], [f"stmatrix_x{matrices}", "tma_store"])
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


def by_helper(rows=128, **options):
    fusion, macro = matmul_fusion(), MmaMacro.Hopper_64_256_16
    tiles = GemmTile(rows, 256, 64), GemmTile(64, 256, 64), GemmTile(*macro.shape)
    builder = MmaBuilder(macro, MatMulTileOptions(*tiles)).layout(MmaLayout.TN)
    options |= {"async_gmem_load_operands": True, "double_buffer_smem_write": True}
    schedule_matmul(*pick(fusion, "c a b"), MatmulParams(builder, persistent=True, **options))
    return fusion


def test_overlapped_mmas_stay_in_flight_beside_a_tma_store():
    program = fuser.compile(by_helper(use_smem_epilogue=True), arch=ARCH)
    (kernel,) = program.kernels(support.meta(512, 512), support.meta(512, 512))
    assert "wgmma_wait<1>" in kernel.cuda and "tma_store_2d" in kernel.cuda
    assert "serialized" not in kernel.log and kernel.spill_bytes == 0


def test_a_tile_too_large_for_the_registers():
    check_refusal(by_helper(rows=192), ARCH, "needs 154 registers a thread, but 512 threads")


def test_sums_in_registers_have_one_stage():
    fusion = changed(by_helper(), "c_local", "circular_buffer", 2)
    check_refusal(fusion, ARCH, "cannot have 2 stages. .* use take_turns")


def test_a_team_is_one_warpgroup():
    fusion = changed(by_helper(), "c_local", "take_turns", 2)
    check_refusal(fusion, ARCH, "Teams are single warpgroups, but this tile takes 256 threads")


def test_a_kernel_names_the_scores_that_a_forgotten_roll_sends_through_memory():
    fusion, x = fuser.Fusion(), support.meta(4, 8192, dtype=torch.float32)
    scores = ops.sin(fusion.input([None, 8192], torch.float32)).named("scores")
    fusion.output(total := ops.sum(ops.exp(scores - ops.max(scores, 1, keepdim=True)), 1))
    assert not any(kernel.in_workspace for kernel in fuser.compile(fusion, arch=ARCH).kernels(x))
    bind(total, BIDx=0)
    scores.compute_at(total, 1)
    (kernel,) = fuser.compile(fusion, arch=ARCH).kernels(x)
    assert "scores" in kernel.in_workspace and "scores in global memory" in repr(kernel)
