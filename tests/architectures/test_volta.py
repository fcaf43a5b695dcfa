"""sm_70: mma.sync.m8n8k4, fed by plain vector loads."""

from architectures import volta_schedules
from architectures.harness import ALL_LAYOUTS, check_matmul, cuda_of, fetches_ahead
from architectures.steps import by_schedule_matmul, one_instruction

from fuser import MmaLayout, MmaMacro

ARCH, MACRO = "sm_70", MmaMacro.Volta_16_16_4
MMA = {
    MmaLayout.TT: "mma.sync.aligned.m8n8k4.row.row",
    MmaLayout.TN: "mma.sync.aligned.m8n8k4.row.col",
    MmaLayout.NT: "mma.sync.aligned.m8n8k4.col.row",
    MmaLayout.NN: "mma.sync.aligned.m8n8k4.col.col",
}
SIZE = 264, 136, 248


@ALL_LAYOUTS
def test_volta_mma(layout):
    fusion = one_instruction(MACRO, layout)
    check_matmul(fusion, ARCH, layout, MACRO.shape, [MMA[layout]], atol=2.2e-6, rtol=2.2e-8)


@ALL_LAYOUTS
def test_volta_matmul(layout):
    check_matmul(by_schedule_matmul(MACRO, layout), ARCH, layout, SIZE, [MMA[layout]])


@ALL_LAYOUTS
def test_volta_matmul_register_double_buffer(layout):
    fusion = by_schedule_matmul(MACRO, layout, double_buffer_smem_read=True)
    check_matmul(fusion, ARCH, layout, SIZE, [MMA[layout]])
    assert fetches_ahead(cuda_of(fusion, ARCH, layout))
    assert not fetches_ahead(cuda_of(by_schedule_matmul(MACRO, layout), ARCH, layout))


def test_volta_matmul_tn_cross_warp():
    fusion = volta_schedules.split_k_across_warps()
    check_matmul(fusion, ARCH, MmaLayout.TN, (120, 264, 120), [MMA[MmaLayout.TN]])
    cuda = cuda_of(fusion, ARCH, MmaLayout.TN)
    assert "__syncthreads" in cuda[cuda.rindex("mma_m8n8k4") :] and "blockIdx.z" not in cuda


def test_volta_matmul_tn_cross_cta():
    fusion = volta_schedules.split_k_across_blocks()
    check_matmul(fusion, ARCH, MmaLayout.TN, (120, 264, 120), [MMA[MmaLayout.TN], "blockIdx.z"])
