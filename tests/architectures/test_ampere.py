"""sm_80: mma.sync.m16n8k16, fed by cp.async and ldmatrix."""

import pytest
import torch
from architectures import ampere_schedules
from architectures.harness import (
    ALL_LAYOUTS,
    assert_close,
    bank_conflicts,
    check_large_loads,
    check_matmul,
    cuda_of,
    fetches_ahead,
    halves,
    order_in_a_step,
    run,
)
from architectures.steps import by_schedule_matmul, one_instruction
from support import device_for, meta

import fuser
from fuser import MmaLayout, MmaMacro
from fuser.scheduler import GemmTile, MatMulTileOptions

ARCH, MACRO, WIDE_MACRO = "sm_80", MmaMacro.Ampere_16_8_16, MmaMacro.Ampere_16_16_16
INSTRUCTIONS = ["mma.sync.aligned.m16n8k16.", "ldmatrix"]
ASYNCHRONOUS = [*INSTRUCTIONS, "cp.async"]
SIZE = 504, 136, 248
STAGES = pytest.mark.parametrize("stages", [3, 4])


def pipelined(macro, layout, stages, **options):
    return by_schedule_matmul(
        macro,
        layout,
        async_gmem_load_operands=True,
        double_buffer_smem_write=True,
        smem_double_buffer_stage=stages,
        **options,
    )


@ALL_LAYOUTS
def test_ampere_mma(layout):
    fusion = one_instruction(MACRO, layout)
    check_matmul(fusion, ARCH, layout, MACRO.shape, INSTRUCTIONS, atol=4.5e-6, rtol=4.5e-8)


@ALL_LAYOUTS
def test_ampere_matmul(layout):
    check_matmul(pipelined(MACRO, layout, 4), ARCH, layout, SIZE, ASYNCHRONOUS)


@ALL_LAYOUTS
@STAGES
def test_ampere_matmul_pipeline_gmem(layout, stages):
    fusion = pipelined(MACRO, layout, stages)
    check_matmul(fusion, ARCH, layout, SIZE, ASYNCHRONOUS)
    cuda = cuda_of(fusion, ARCH, layout)
    order = order_in_a_step(
        cuda,
        wait=f"cp_async_wait<{stages - 2}>",
        barrier="__syncthreads",
        copy="cp_async<16>",
        commit="cp_async_commit",
        read="ldmatrix_",
        mma="mma_m16n8k16",
    )
    assert order == "wait barrier copy commit read mma" and not fetches_ahead(cuda)


@ALL_LAYOUTS
@STAGES
def test_ampere_matmul_register_double_buffer(layout, stages):
    fusion = pipelined(MACRO, layout, stages, double_buffer_smem_read=True)
    check_matmul(fusion, ARCH, layout, SIZE, ASYNCHRONOUS)
    assert fetches_ahead(cuda_of(fusion, ARCH, layout))


@ALL_LAYOUTS
def test_ampere_matmul_large_load(layout):
    fusion = pipelined(WIDE_MACRO, layout, 4)
    check_matmul(fusion, ARCH, layout, SIZE, ASYNCHRONOUS)
    check_large_loads(pipelined(MACRO, layout, 4), fusion, ARCH, layout)


def test_ampere_matmul_bfloat16():
    fusion = pipelined(WIDE_MACRO, MmaLayout.TT, 2, dtype=torch.bfloat16)
    check_matmul(fusion, ARCH, MmaLayout.TT, (136, 72, 104), ["bf16"], dtype=torch.bfloat16)


def test_ampere_matmul_tn_cp_async():
    fusion = ampere_schedules.with_cp_async()
    check_matmul(fusion, ARCH, MmaLayout.TN, (255, 511, 88), ASYNCHRONOUS)


def test_ampere_matmul_tn_swizzled():
    fusion = ampere_schedules.swizzled_and_double_buffered()
    instructions = ["mma.sync.aligned.m16n8k8.", "ldmatrix", "cp.async"]
    check_matmul(fusion, ARCH, MmaLayout.TN, (257, 511, 136), instructions)
    assert fetches_ahead(cuda_of(fusion, ARCH, MmaLayout.TN))
    assert conflicts_of(fusion) == 0 < conflicts_of(ampere_schedules.with_cp_async())


def conflicts_of(fusion):
    return bank_conflicts(fusion, ARCH, MmaLayout.TN, (128, 128, 64))


def test_ampere_matmul_tn_padded_rows():
    fusion = ampere_schedules.with_cp_async(
        MatMulTileOptions(GemmTile(128, 128, 64), GemmTile(64, 64, 64)), padding=16
    )
    check_matmul(fusion, ARCH, MmaLayout.TN, (136, 72, 104), [*ASYNCHRONOUS, "half[128][72]"])
    assert conflicts_of(fusion) == 0


@pytest.mark.parametrize("options", [{"padding": 1}, {"padding": 16, "swizzle": 64}])
def test_padding_takes_whole_elements_and_no_swizzle(options):
    tile = fuser.Fusion().input([8, 32], torch.float16) + 1
    with pytest.raises(fuser.ScheduleError, match="only by whole elements, and only if it has no"):
        tile.set_storage(**options)


def test_ampere_matmul_tn_cp_async_128_by_256():
    fusion = ampere_schedules.with_cp_async(MatMulTileOptions(GemmTile(128, 256, 32)))
    tiles = ["half[128][32]", "half[256][32]", "__launch_bounds__(256"]
    check_matmul(fusion, ARCH, MmaLayout.TN, (136, 264, 88), [*ASYNCHRONOUS, *tiles])


def test_ampere_strided_batched_matmul_tn():
    a, b = halves((3, 511, 5, 88), (3, 123, 5, 88))
    actual = run(ampere_schedules.strided_batch(), ARCH, [a, b], INSTRUCTIONS)
    assert_close(actual, torch.einsum("xmyk,xnyk->xmny", a.double(), b.double()), 1e-4)


def test_ampere_view_matmul_tn():
    a, b = halves((511, 11, 8), (257, 88))
    actual = run(ampere_schedules.view_in_front(), ARCH, [a, b], INSTRUCTIONS)
    assert_close(actual, a.double().view(511, 88) @ b.double().T, 1e-4)


def test_matmul_matmul_ampere():
    x, y, z = halves((512, 128), (128, 128), (256, 128))
    fusion = ampere_schedules.schedule_chain(ampere_schedules.chain_fusion(512, 256, 128, 128))
    actual = run(fusion, ARCH, [x, y, z], INSTRUCTIONS)
    # The fusion rounds the first product to float16, and this reference does not.
    assert_close(actual, x.double() @ y.double().T @ z.double().T, 0.1)


def test_matmul_softmax_matmul_ampere():
    q, k, v = halves((32, 64), (128, 64), (64, 128))
    fusion = ampere_schedules.attention_fusion(32, 128, 64)
    actual = run(ampere_schedules.schedule_attention_by_rows(fusion), ARCH, [q, k, v], INSTRUCTIONS)
    assert_close(actual, (q.double() @ k.double().T).softmax(-1) @ v.double().T, 1e-3)


def test_a_softmax_masked_by_a_large_negative_bias():
    q, k, v = halves((32, 64), (128, 64), (64, 128))
    mask = (torch.rand(32, 128) < 0.5).half()
    fusion = ampere_schedules.attention_fusion(32, 128, 64, is_masked=True)
    fusion = ampere_schedules.schedule_attention_by_rows(fusion)
    scores = (q.double() @ k.double().T).masked_fill(mask == 0, -torch.inf)
    actual = run(fusion, ARCH, [q, k, v, mask], INSTRUCTIONS)
    assert_close(actual, scores.softmax(-1) @ v.double().T, 2e-3)


@pytest.mark.parametrize("keys", [128, 2048])
def test_attention_that_returns_its_probabilities_stores_no_scores(keys):
    def program(queries, keys):
        fusion = ampere_schedules.attention_fusion(queries, keys, 64)
        fusion.output(fusion["rounded"])
        return fuser.compile(fusion, arch=ARCH)

    queries = 2**22 // keys * 4
    plan = program(queries, keys).plan(meta(queries, 64), meta(keys, 64), meta(64, keys))
    assert plan.scratch_bytes < queries * keys  # less than a byte for each score

    q, k, v = (x.to(device_for(ARCH)) for x in halves((32, 64), (keys // 8, 64), (64, keys // 8)))
    out, probabilities = program(32, keys // 8)(q, k, v)
    expected = (q.double() @ k.double().T).softmax(-1)
    assert_close(probabilities.float(), expected, 1e-3)
    assert_close(out, expected @ v.double().T, 2e-3)
