"""Hand schedules at the edges: overhanging tiles, spare threads, short loops, unaligned rows."""

import pytest
import support
import torch
from architectures.steps import by_schedule_matmul, matmul_fusion, pick

import fuser
from fuser import MemoryType, MmaLayout, MmaMacro, ParallelType, ops
from fuser.scheduler import GemmTile, MatmulParams, MatMulTileOptions, MmaBuilder, schedule_matmul

ARCH, MACRO = "sm_80", MmaMacro.Ampere_16_8_16


def integers(*shape, dtype=torch.float16):
    return support.integers(*shape, dtype=dtype, device=support.device_for(ARCH))


def check_product(fusion, m, n, k):
    a, b = integers(m, k), integers(n, k)
    support.assert_exact(fuser.compile(fusion, arch=ARCH)(a, b), a.float() @ b.float().T)


def tiled(block, warp, **options):
    fusion = matmul_fusion()
    builder = MmaBuilder(MACRO, MatMulTileOptions(GemmTile(*block), GemmTile(*warp)))
    schedule_matmul(*pick(fusion, "c a b"), MatmulParams(builder.layout(MmaLayout.TN), **options))
    return fusion


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_a_pipeline_may_be_longer_than_its_loop_and_rows_need_no_alignment(stages):
    options = {"async_gmem_load_operands": True, "double_buffer_smem_write": True}
    fusion = tiled((32, 16, 32), (16, 16, 32), smem_double_buffer_stage=stages, **options)
    for k in (0, 8, 65, 128):
        check_product(fusion, 33, 17, k)


@pytest.mark.parametrize("columns", [96, 160])
def test_a_tile_need_not_be_a_power_of_two(columns):
    check_product(tiled((64, columns, 32), (32, columns // 2, 32)), 137, 200, 72)


def test_a_tile_may_be_smaller_than_one_round_of_the_blocks_copy():
    check_product(tiled((32, 16, 16), (16, 8, 16)), 40, 24, 40)


def test_operands_may_lie_otherwise_than_the_layout_says():
    a, b = integers(40, 72).T, integers(24, 41)[:, 1:]
    program = fuser.compile(by_schedule_matmul(MACRO, MmaLayout.TN), arch=ARCH)
    support.assert_exact(program(a, b), a.float() @ b.float().T)


def summed(size):
    """A copy of the input, and its sum."""
    fusion = fuser.Fusion()
    x = fusion.input([size], torch.float32)
    fusion.output(total := ops.sum(x, [0]))
    return x.cache_after(), total


def check_sum(total, size):
    x = integers(size, dtype=torch.float32)
    support.assert_exact(fuser.compile(total.fusion, arch=ARCH)(x), x.sum())


@pytest.mark.parametrize("kind", [ParallelType.TIDx, ParallelType.BIDx])
def test_a_sum_may_have_more_threads_or_blocks_than_its_operand(kind):
    copy, total = summed(4)
    copy.axis(0).parallelize(kind)
    total.split(0, 8)
    total.axis(1).parallelize(kind)
    check_sum(total, 4)


def test_a_reader_may_overhang_a_reversed_buffer():
    copy, total = summed(5)
    copy.reverse(0)
    total.split(0, 4)
    check_sum(total, 5)


def test_a_thread_axis_of_extent_one_does_not_idle_its_producers_threads():
    copy, total = summed(16)
    total.split(0, 8)
    copy.compute_at(total, 1)
    total.split(1, 8)
    total.axis(1).parallelize(ParallelType.TIDx)
    copy.axis(1).parallelize(ParallelType.TIDx)
    copy.set_memory_type(MemoryType.Shared)
    check_sum(total, 16)


def test_a_merge_is_not_propagated_across_a_reduction():
    fusion = fuser.Fusion()
    y = fusion.input([6, 5], torch.float32) + 1
    fusion.output(ops.sum(y, [0]))
    y.merge(0)
    y.propagate()
    x = integers(6, 5, dtype=torch.float32)
    support.assert_exact(fuser.compile(fusion, arch=ARCH)(x), (x + 1).sum(0))


@pytest.mark.parametrize("axis", [0, 1])
def test_every_thread_holds_a_tensor_whose_thread_axis_has_extent_one(axis):
    copy, total = summed(4)
    copy.split(0, 1, inner=bool(axis))
    copy.axis(axis).parallelize(ParallelType.TIDx)
    total.axis(0).parallelize(ParallelType.TIDx)
    check_sum(total, 4)


def reversed_sum(summed):
    fusion = fuser.Fusion()
    total = ops.sum(fusion.input([None], torch.float32), 0)
    fusion.output(total)
    total.split(0, 32)
    total.reverse(0)
    total.split(0, 2)
    for tensor in (total.rfactor(summed), total):
        tensor.axis(-1).parallelize(ParallelType.TIDx)
    return fuser.compile(fusion)(torch.ones(70, device=support.device_for()))


def test_an_rfactor_of_reversed_tiles_keeps_the_threads_past_the_ragged_end():
    assert reversed_sum([0, 1]) == 70
    with pytest.raises(fuser.ScheduleError, match="only a part of a reversed axis"):
        reversed_sum([0])
