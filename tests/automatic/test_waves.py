"""Tiles and clusters that are cut to a product's size."""

import pytest
import support
import torch

import fuser
from fuser import ops
from fuser.scheduler.tiled import ordering, shapes

ROW, COLUMN = "row", "column"


def linear(bias=False):
    fusion = fuser.Fusion()
    x, w = (fusion.input([None, None], torch.float16, name) for name in "xw")
    product = ops.linear(x, w, fusion.input([None], torch.float16, "b") if bias else None)
    fusion.output(ops.cast(product, torch.float16))
    return fuser.compile(fusion, arch="sm_90a")


def meta(m, n, k):
    return [torch.empty(rows, k, dtype=torch.float16, device="meta") for rows in (m, n)]


@pytest.mark.parametrize(
    ("columns", "cluster", "size"),
    [
        (80, (ROW, COLUMN), (136, 168)),
        (48, (ROW, COLUMN, COLUMN), (72, 104)),
        (96, (ROW, ROW), (200, 88)),
        (176, (), (72, 184)),
    ],
)
def test_any_fit_is_exact(monkeypatch, columns, cluster, size):
    def only(problem, mma):
        return [shapes.Shape(mma, 64, columns, 64, (1, 1), cluster=cluster)]

    monkeypatch.setattr(shapes, "_for_warpgroups", only)
    monkeypatch.setattr(ordering, "_passes_through", lambda *_: True)
    x, w = (support.integers(rows, 72) for rows in size)
    bias = support.integers(size[1])
    with fuser.record() as launched:
        support.assert_exact(linear(bias=True)(x, w, bias), x.float() @ w.float().T + bias)
    assert ("multicast" in launched[0].ptx) == bool(cluster) and "cache_hint" in launched[0].ptx


@pytest.mark.parametrize("size", [(3696, 392, 15672), (1776, 2112, 2944), (656, 2400, 6072)])
def test_one_wave_is_nearly_full_and_spills_nothing(size):
    program = linear()
    (kernel,) = program.plan(*meta(*size)).kernels
    rows, columns, _ = kernel.config.tile
    assert size[0] * size[1] >= 0.7 * 132 * rows * columns and kernel.blocks <= 132
    assert program.kernels(*meta(*size))[0].spill_bytes == 0


@pytest.mark.parametrize(
    ("size", "loads"), [((16, 14336, 4096), 1), ((4096, 4096, 4096), 0), ((16, 32768, 8192), 0)]
)
def test_only_a_large_operand_that_is_read_once_leaves_the_cache_first(size, loads):
    assert linear().kernels(*meta(*size))[0].schedule.count("evict_first") == loads


def test_only_a_load_by_tma_can_evict_first():
    fusion = fuser.Fusion()
    fusion.output(y := ops.relu(fusion.input([None], torch.float16)))
    with pytest.raises(fuser.ScheduleError, match="needs a load by TMA"):
        y.evict_first()


def test_rows_that_start_inside_cache_lines_are_priced_so():
    program = linear()
    ragged, whole = (program.plan(*meta(288, 13712, k)).kernels[0] for k in (528, 576))
    assert ragged.estimated_us != whole.estimated_us


def test_a_bare_product_may_fill_the_registers():
    program, arguments = linear(), meta(2752, 9744, 3048)
    plan, (kernel,) = program.plan(*arguments), program.kernels(*arguments)
    assert plan.kernels[0].config.tile == (256, 208, 64) and kernel.spill_bytes == 0


@pytest.mark.parametrize("depth", [8, 88, 104, 128])
def test_the_last_step_multiplies_only_as_far_as_the_depth_reaches(depth):
    x, w = (support.integers(72, depth, device=support.device_for("sm_90a")) for _ in "xw")
    plan = fuser.matmul.plan(x, w.T, arch="sm_90a").with_kernel(0, tile=(64, 64, 64), split=1)
    with fuser.record() as launched:
        result = fuser.matmul(x, w.T, plan=plan)
    support.assert_exact(result, x.float() @ w.float().T)
    assert "Only the last step" in launched[0].cuda and "C75" not in launched[0].log


def test_the_parts_of_a_deep_product_of_ragged_rows_share_both_operands():
    parts, _ = linear().plan(*meta(512, 512, 32792)).kernels
    assert parts.config.cluster == 4 and 100 < parts.blocks <= 120


@pytest.mark.parametrize("rows", [8, 72])
def test_a_transposed_float32_result_stays_on_tensor_cores(rows):
    def product(a, b):
        return (a @ b).mT.float()

    fused = fuser.fuse(product, arch="sm_90a")
    plan = fused.plan(support.meta(384, 128, 384), support.meta(384, 384, rows))
    assert all(kernel.config.tile for kernel in plan.kernels)
    a, b = support.integers(2, 72, 64), support.integers(2, 64, rows)
    support.assert_exact(fused(a, b), product(a.float(), b.float()))


def test_a_shallow_product_stores_one_tile_under_the_products_of_the_next():
    program, arguments = linear(), meta(5512, 7232, 592)
    (kernel,) = program.kernels(*arguments)
    assert "take_turns" in kernel.schedule and kernel.spill_bytes == 0


@pytest.mark.parametrize("cluster", [(ROW,), (COLUMN,)])
def test_teams_that_share_their_loads_are_exact(monkeypatch, cluster):
    def only(problem, mma):
        return [shapes.Shape(mma, 128, 128, 64, (1, 1), teams=2, cluster=cluster)]

    monkeypatch.setattr(shapes, "_for_warpgroups", only)
    x, w = (support.integers(rows, 136) for rows in (392, 264))
    with fuser.record() as launched:
        support.assert_exact(linear()(x, w), x.float() @ w.float().T)
    assert "multicast" in launched[0].ptx and "take_turns" in launched[0].schedule


@pytest.mark.parametrize(("rows", "columns", "groups"), [(192, 192, 3), (256, 160, 2)])
@pytest.mark.parametrize(("depth", "stages"), [(256, 3), (520, 4)])
def test_a_deep_product_trades_patches_for_a_stage(
    monkeypatch, rows, columns, groups, depth, stages
):
    def only(problem, mma):
        return [shapes.Shape(mma, rows, columns, 64, (groups, 1), is_fitted=True)]

    monkeypatch.setattr(shapes, "_for_warpgroups", only)
    program, (x, w) = linear(), (support.integers(n, depth) for n in (200, 168))
    assert program.plan(*meta(200, 168, depth)).kernels[0].config.stages == stages
    support.assert_exact(program(x, w), x.float() @ w.float().T)


def test_few_results_of_a_long_sum_are_split_into_large_tiles():
    parts, _ = linear().plan(*meta(512, 312, 12768)).kernels
    assert parts.config.split >= 4 and parts.config.tile[1] >= 64


@pytest.mark.parametrize(
    ("size", "loads"), [((8192, 128256, 4096), 1), ((4096, 4096, 4096), 0), ((16, 2**20, 8192), 0)]
)
def test_only_blocks_that_share_operands_for_long_keep_pace(size, loads):
    (kernel,) = linear().kernels(*meta(*size))
    assert kernel.schedule.count("keep_pace") == loads and kernel.spill_bytes == 0


def test_blocks_that_keep_pace_are_exact_in_every_call(monkeypatch):
    monkeypatch.setattr(ordering, "_drifts_apart", lambda *_: True)
    monkeypatch.setattr(ordering, "_LAP", 4)
    program, (x, w) = linear(bias=True), (support.integers(rows, 520) for rows in (328, 264))
    for bias in support.integers(2, 264):
        with fuser.record() as launched:
            support.assert_exact(program(x, w, bias), x.float() @ w.float().T + bias)
        assert "keep_pace<4>" in launched[0].cuda


def test_only_a_load_by_tma_can_keep_pace():
    fusion = fuser.Fusion()
    fusion.output(y := ops.relu(fusion.input([None], torch.float16)))
    with pytest.raises(fuser.ScheduleError, match="needs a load by TMA"):
        y.keep_pace()
