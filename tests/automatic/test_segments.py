"""Dimensions that are cut into segments on the device: grouped products, and users' own fusions."""

import itertools
import math
from dataclasses import replace

import pytest
import support
import torch
from support import assert_exact, integers, meta
from torch.testing import assert_close

import fuser
from fuser import ParallelType, grouped_matmul, ops

HALF, GREATEST = torch.float16, 2**31 - 1


def ends_of(values, arch=None, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=support.device_for(arch))


def bounds(cuts, total):
    rising = itertools.accumulate(cuts.tolist(), max, initial=0)
    return list(itertools.pairwise([*(min(cut, total) for cut in rising), total]))


def grouped(a, b, ends):
    *groups, (rest, _) = bounds(ends, len(a))
    parts = [a[start:end].float() @ b[g].float() for g, (start, end) in enumerate(groups)]
    return torch.cat([*parts, a.new_zeros(len(a) - rest, b.shape[2]).float()])


def operands(rows, groups, arch=None, depth=40, columns=24):
    device = support.device_for(arch)
    return integers(rows, depth, device=device), integers(groups, depth, columns, device=device)


@pytest.mark.parametrize("arch", ["sm_70", "sm_80", "sm_90a", "sm_100a"])
def test_groups_of_any_length(arch):
    a, b = operands(150, 4, arch)
    a[141:] = math.nan
    ends = ends_of([3, 3, 140, 141], arch)
    assert_exact(grouped_matmul(a, b, ends, arch=arch), grouped(a, b, ends))


@pytest.mark.parametrize(
    "values", [[90, 10, 95, 70], [-5, GREATEST, -GREATEST, 7], [0, 0, 0, 0], [150] * 4], ids=str
)
def test_ends_are_clamped_and_compile_nothing(values):
    a, b = operands(150, 4, "sm_90a")
    ends = ends_of(values, "sm_90a")
    with fuser.record() as launched:
        grouped_matmul(a, b, ends_of([1, 2, 3, 4], "sm_90a"), arch="sm_90a")
        assert_exact(grouped_matmul(a, b, ends, arch="sm_90a"), grouped(a, b, ends))
    assert launched[0] is launched[1]
    assert grouped_matmul.kernels(a, b, ends, arch="sm_90a")[0].cuda == launched[0].cuda


def test_two_blocks_share_the_rows_of_a_group(monkeypatch):
    monkeypatch.setattr(  # at this size they would share the weights
        "fuser.scheduler.tiled.shapes._in_pairs", lambda _, x: [replace(x, cluster=("column",))]
    )
    a, b = operands(200, 3, "sm_90a", depth=72, columns=520)
    a[190:], ends = math.nan, ends_of([130, 130, 190], "sm_90a")
    fusion, _ = grouped_matmul.fusion(a, b, ends)
    plan = grouped_matmul.plan(a, b, ends, arch="sm_90a")
    plan = plan.with_kernel(0, tile=(128, 256, 64), cluster=2)
    with fuser.record() as launched:
        found = fuser.compile(fusion, arch="sm_90a", plan=plan)(a, b, ends)
    assert "_to(a_segments_tile" in launched[0].cuda
    assert_exact(found, grouped(a, b, ends))


def test_more_groups_than_a_warp_has_lanes():
    a, b = operands(50, 70, "sm_90a", depth=16, columns=8)
    ends = torch.randint(50, (70, 2)).sort(0).values.to(a.device)[:, 1]
    assert_exact(grouped_matmul(a, b, ends, arch="sm_90a"), grouped(a, b, ends))


@pytest.mark.parametrize("rows, groups, depth", [(0, 2, 8), (5, 0, 8), (5, 2, 0)])
def test_nothing_to_multiply(rows, groups, depth):
    a, b = operands(rows, groups, depth=depth)
    ends = ends_of([2, 4][:groups])
    assert_exact(grouped_matmul(a, b, ends), grouped(a, b, ends))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_gradients_leave_out_neighbours_and_give_an_empty_group_zeros(arch):
    a, b = operands(90, 3, arch)
    seed, ends = integers(90, 24, device=a.device), ends_of([70, 70, 81], arch)
    a[81:] = seed[81:] = math.nan
    found, expected = (
        torch.autograd.grad(f(a.requires_grad_(), b.requires_grad_(), ends), (a, b), seed)
        for f in (lambda *x: grouped_matmul(*x, arch=arch), lambda *x: grouped(*x).half())
    )
    for pair in zip(found, expected, strict=True):
        assert_exact(*pair)


def test_inside_torch_compile():
    a, b = operands(150, 4)
    compiled, ends = (
        torch.compile(grouped_matmul, backend="eager", fullgraph=True),
        ends_of([3] * 4),
    )
    assert_exact(compiled(a, b, ends), grouped(a, b, ends))


def experts(x, tokens, w_in, w_out, counts, weights, product=ops.grouped_matmul):
    number = torch.arange(3, dtype=torch.int32, device=x.device)
    ends = (counts * (number <= number[:, None])).sum(-1)
    both = product(x[tokens], w_in, ends)
    hidden = (both[:, :16].relu() * both[:, 16:]).to(HALF)
    return product(hidden, w_out, ends) * weights[:, None] + 1


def test_an_expert_layer_with_ends_that_the_fusion_computes():
    device = support.device_for("sm_90a")
    x, w_in, w_out = (
        integers(*shape, device=device, limit=1) for shape in [(9, 64), (3, 64, 32), (3, 16, 8)]
    )
    tokens, weights = torch.randint(9, (40,)).to(device), torch.rand(40).to(device)
    inputs = x, tokens, w_in, w_out, ends_of([20, 0, 17], "sm_90a"), weights
    layer = fuser.fuse(lambda *x: experts(*x), arch="sm_90a")
    assert_close(layer(*inputs), experts(*inputs, product=grouped))
    assert sum(x.config.tile is not None for x in layer.plan(*inputs).kernels[-2:]) == 2


def test_a_gather_and_a_gate_join_the_kernel_and_no_padding_is_stored():
    @fuser.fuse(arch="sm_90a")
    def layer(x, tokens, gate, up, down, cuts, places):
        rows = ops.segments(x[tokens], cuts)
        hidden = ops.silu(rows @ gate) * (rows @ up)
        return ops.unsegment(hidden.to(HALF) @ down, cuts).to(HALF)[places].sum(1)

    tokens, cuts = meta(32768, dtype=torch.int32), meta(127, dtype=torch.int32)
    weights = meta(128, 2048, 1536), meta(128, 2048, 1536), meta(128, 1536, 2048)
    plan = layer.plan(meta(4096, 2048), tokens, *weights, cuts, tokens.view(4096, 8))
    assert len(plan.kernels) == 3
    assert plan.scratch_bytes == 32768 * (1536 + 2048) * 2


def test_reductions_and_pointwise_work_on_segments():
    @fuser.fuse
    def centred(x, cuts):
        rows = ops.segments(x, cuts)
        mean = rows.sum(1, keepdim=True) / ops.segment_lengths(x, cuts)
        return ops.unsegment(rows - mean, cuts), rows

    x, cuts = support.random(21, 8, dtype=torch.float32), ends_of([4, 4, 15])
    x[20] = math.nan
    found, padded = centred(x, cuts)
    parts = x.tensor_split(cuts.tolist())
    assert_close(found, torch.cat([part - part.mean(0) for part in parts]), equal_nan=True)
    for rows, part in zip(padded, parts, strict=True):
        assert_exact(rows, torch.cat([part, x.new_zeros(21 - len(part), 8)]))


def test_segments_can_be_sliced_and_gathered():
    @fuser.fuse
    def ends(x, cuts):
        rows, lengths = ops.segments(x, cuts), ops.segment_lengths(x, cuts)
        last = rows[torch.arange(len(cuts) + 1, device=x.device), lengths[:, 0, 0] - 1]
        return rows[:, 0] - last, (rows * rows[:, :1]).sum(1)

    x, cuts = integers(21, 8).float(), ends_of([4, 5, 15])
    parts = x.tensor_split(cuts.tolist())
    expected = [(part[0] - part[-1], (part * part[0]).sum(0)) for part in parts]
    assert_close(ends(x, cuts), tuple(map(torch.stack, zip(*expected, strict=True))))


@pytest.mark.parametrize("blocks", [ParallelType.BIDx, ParallelType.Persistent])
@pytest.mark.parametrize("is_merged_last", [True, False])
def test_a_hand_schedule(blocks, is_merged_last):
    fusion = fuser.Fusion()
    x, gains = (fusion.input([None, 32], torch.float32) for _ in range(2))
    cuts = fusion.input([None], torch.int32)
    scaled = ops.segments(x, cuts) * gains[:, None]
    fusion.output(out := ops.unsegment(scaled, cuts))
    out.split(1, 4)
    if not is_merged_last:
        out.reorder({0: 1})
    out.merge(0)
    out.axis(0).parallelize(blocks)
    out.axis(2).parallelize(ParallelType.TIDx)
    scaled.compute_at(out, 3)

    program, cuts = fuser.compile(fusion), ends_of([5, 5, 18])
    x, gains = (support.random(rows, 32, dtype=torch.float32) for rows in (22, 4))
    parts = x.tensor_split(cuts.tolist())
    assert_exact(program(x, gains, cuts), torch.cat([*map(torch.mul, parts, gains)]))
    if blocks is ParallelType.BIDx:
        assert program.plan(x, gains, cuts).kernels[0].blocks == (6 + 3 if is_merged_last else 24)


def test_the_schedule_of_a_gathered_grouped_product_serves_by_hand():
    fusion, types = fuser.Fusion(), (HALF, torch.int32, HALF, torch.int32)
    inputs = [
        meta(*shape, dtype=dtype)
        for shape, dtype in zip([(4096, 512), (8192,), (8, 512, 1024), (7,)], types, strict=True)
    ]
    x, tokens, weights, cuts = (fusion.input([None] * t.ndim, t.dtype) for t in inputs)
    products = ops.segments(x[tokens], cuts) @ weights
    fusion.output(ops.unsegment(ops.cast(ops.silu(products), HALF), cuts))
    (automatic,) = fuser.compile(fusion, arch="sm_90a").kernels(*inputs)
    exec(automatic.schedule, names := {})
    names["schedule"](fusion)
    (by_hand,) = fuser.compile(fusion, arch="sm_90a").kernels(*inputs)
    assert "SegmentWalk" in by_hand.cuda and by_hand.cuda == automatic.cuda


def test_refusals():
    a, b = operands(5, 2)
    with pytest.raises(fuser.InputError, match=r"b \[G, K, N\] and ends \[G\], not .* \[3\]"):
        grouped_matmul(a, b, ends_of([1, 2, 3]))
    with pytest.raises(fuser.InputError, match=r"ends is torch\.float32"):
        grouped_matmul(a, b, ends_of([1, 2]).float())

    fusion = fuser.Fusion()
    x, cuts = fusion.input([8, 32], HALF, "x"), fusion.input([2], torch.int32, "cuts")
    with pytest.raises(fuser.DefinitionError, match="vector of int32 or int64, but x is"):
        ops.segments(x, x)
    with pytest.raises(fuser.DefinitionError, match=r"number of segments .* 8 and 3 differ"):
        ops.unsegment(x, cuts)
    fusion.output(out := ops.unsegment(ops.segments(x, cuts), cuts) * 2)
    out.axis(1).parallelize(ParallelType.TIDx)
    with pytest.raises(fuser.ScheduleError, match="before unsegment"):
        fuser.compile(fusion)(a.new_zeros(8, 32), ends_of([1, 2]))


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_ends():
    a, b = operands(3000, 40, depth=256, columns=512)
    ends = ends_of([0] * 40)
    grouped_matmul(a, b, ends)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = grouped_matmul(a, b, ends)
    for _ in range(5):
        ends.copy_(torch.randint(3100, (40,)).sort().values)
        graph.replay()
        assert_exact(out, grouped(a, b, ends))


@pytest.mark.gpu
def test_a_result_of_over_4_gib():
    a, b = operands(2**18 + 300, 2, depth=16, columns=8192)
    out = grouped_matmul(a, b, ends_of([2**18 + 100, 2**18 + 250]))
    assert_exact(out[2**18 :], grouped(a[2**18 :], b, ends_of([100, 250])))
