"""sm_80: mma.sync.m16n8k16, fed by cp.async and ldmatrix."""

import pytest
import torch
from architectures import ampere_schedules
from architectures.harness import ALL_LAYOUTS, assert_close, check_matmul, halves, run
from architectures.steps import by_schedule_matmul, one_instruction

from fuser import MmaLayout, MmaMacro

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
    check_matmul(pipelined(MACRO, layout, stages), ARCH, layout, SIZE, ASYNCHRONOUS)


@ALL_LAYOUTS
@STAGES
def test_ampere_matmul_register_double_buffer(layout, stages):
    fusion = pipelined(MACRO, layout, stages, double_buffer_smem_read=True)
    check_matmul(fusion, ARCH, layout, SIZE, ASYNCHRONOUS)


@ALL_LAYOUTS
def test_ampere_matmul_large_load(layout):
    check_matmul(pipelined(WIDE_MACRO, layout, 4), ARCH, layout, SIZE, ASYNCHRONOUS)


def test_ampere_matmul_bfloat16():
    fusion = pipelined(WIDE_MACRO, MmaLayout.TT, 2, dtype=torch.bfloat16)
    check_matmul(fusion, ARCH, MmaLayout.TT, (136, 72, 104), ["bf16"], dtype=torch.bfloat16)


def test_ampere_matmul_tn_cp_async():
    fusion = ampere_schedules.with_cp_async()
    check_matmul(fusion, ARCH, MmaLayout.TN, (255, 511, 88), ASYNCHRONOUS)


def test_ampere_matmul_tn_swizzled():
    fusion = ampere_schedules.swizzled_and_double_buffered()
    instructions = ["mma.sync.aligned.m16n8k8.", "ldmatrix", "cp.async", "^"]
    check_matmul(fusion, ARCH, MmaLayout.TN, (257, 511, 136), instructions)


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
