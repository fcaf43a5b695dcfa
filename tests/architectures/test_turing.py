"""sm_75: mma.sync.m16n8k8, fed by ldmatrix."""

from architectures.harness import (
    ALL_LAYOUTS,
    check_large_loads,
    check_matmul,
    cuda_of,
    fetches_ahead,
)
from architectures.steps import by_schedule_matmul, one_instruction

from fuser import MmaLayout, MmaMacro

ARCH, MACRO, WIDE_MACRO = "sm_75", MmaMacro.Turing_16_8_16, MmaMacro.Turing_16_16_16
INSTRUCTIONS = ["mma.sync.aligned.m16n8k8.", "ldmatrix"]
SIZE = 504, 136, 248


@ALL_LAYOUTS
def test_turing_mma(layout):
    fusion = one_instruction(MACRO, layout)
    check_matmul(fusion, ARCH, layout, MACRO.shape, INSTRUCTIONS, atol=4.5e-6, rtol=4.5e-8)


@ALL_LAYOUTS
def test_turing_matmul(layout):
    check_matmul(by_schedule_matmul(MACRO, layout), ARCH, layout, SIZE, INSTRUCTIONS)


@ALL_LAYOUTS
def test_turing_matmul_large_load(layout):
    fusion = by_schedule_matmul(WIDE_MACRO, layout)
    check_matmul(fusion, ARCH, layout, SIZE, INSTRUCTIONS)
    check_large_loads(by_schedule_matmul(MACRO, layout), fusion, ARCH, layout)


def test_turing_matmul_double_buffers_without_cp_async():
    options = {"double_buffer_smem_write": True, "double_buffer_smem_read": True}
    fusion = by_schedule_matmul(MACRO, MmaLayout.TT, **options)
    check_matmul(fusion, ARCH, MmaLayout.TT, (136, 72, 104), INSTRUCTIONS)
    cuda = cuda_of(fusion, ARCH, MmaLayout.TT)
    assert fetches_ahead(cuda) and cuda.count("// 2 stages of") == 2 and "cp.async" not in cuda
