"""Plans at real sizes, on meta tensors."""

import math

import pytest
import torch
from support import assert_exact, device_for, integers, meta

import fuser
from fuser import ops
from fuser.benchmark import rows

HALF = torch.float16


def program_of(function, inputs, symbolic=False, arch="sm_90a"):
    fusion = fuser.Fusion()
    shapes = [[None] * (x.ndim - 1) + [x.shape[-1]] if symbolic else x.shape for x in inputs]
    fusion.output(function(*(fusion.input(shape, HALF) for shape in shapes)))
    return fuser.compile(fusion, arch=arch)


def plan_of(function, *inputs, **options):
    return program_of(function, inputs, **options).plan(*inputs)


def configs(plan):
    return [(kernel.config, kernel.blocks) for kernel in plan.kernels]


def top(s):
    return ops.max(s, -1, keepdim=True)


def normalised(e):
    return e / ops.sum(e, -1, keepdim=True)


SPELLINGS = {
    "exp": lambda s: normalised(ops.exp(s * 0.1 - top(s * 0.1))),
    "exp2": lambda s: normalised(ops.exp2((s - top(s)) * (0.1 * math.log2(math.e)))),
    "added": lambda s: normalised(ops.exp(0.1 * (s + -top(s)))),
    "power": lambda s: normalised(math.exp(0.1) ** (s - top(s))),
    "minimum": lambda s: normalised(ops.exp((ops.min(-s, -1, keepdim=True) + s) / 10)),
    "logsumexp": lambda s: ops.exp(s * 0.1 - ops.logsumexp(s * 0.1, -1, keepdim=True)),
}


def attention(softmax):
    return lambda q, k, v: ops.cast(ops.cast(softmax(ops.linear(q, k)), HALF) @ v, HALF)


@pytest.mark.parametrize(("queries", "keys"), [(4096, 4096), (4, 32771)])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_equal_maths_gets_an_equal_plan(spelling, queries, keys):
    inputs = meta(16, queries, 128), meta(16, keys, 128), meta(16, keys, 128)
    usual = plan_of(attention(lambda s: ops.softmax(s * 0.1, -1)), *inputs)
    plan = plan_of(attention(SPELLINGS[spelling]), *inputs)
    assert configs(plan)[0] == configs(usual)[0] and len(plan.kernels) == len(usual.kernels)
    assert plan.kernels[0].config.tile and plan.scratch_bytes < 16 * queries * keys


LARGE_SCORES = {
    "row logsumexp": lambda s: ops.logsumexp(s, 1),
    "column logsumexp": lambda s: ops.logsumexp(s, 0),
    "both": lambda s: ops.sum(ops.logsumexp(s, 0), 0) + ops.sum(ops.logsumexp(s, 1), 0),
    "sum of all squares": lambda s: ops.sum(ops.sum(s * s, 1), 0),
    "argmin": lambda s: ops.argmin(s, 1),
    "entropy": lambda s: ops.sum(ops.softmax(s, 1) * (s - ops.logsumexp(s, 1, keepdim=True)), 1),
}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", LARGE_SCORES)
def test_no_temporary_is_as_large_as_the_scores(name, arch):
    reduce, inputs = LARGE_SCORES[name], (meta(8192, 256), meta(50257, 256))
    plan = plan_of(lambda x, w: reduce(ops.linear(x, w)), *inputs, arch=arch)
    assert plan.scratch_bytes < 8192 * 50257 / 2


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: ops.logsumexp(ops.linear(x, w), 1), [(64, 2048), (100_003, 2048)]),
        (ops.linear, [(256, 70_008), (320, 70_008)]),
        (attention(SPELLINGS["exp2"]), [(3, 1, 64), (3, 200_001, 64), (3, 200_001, 64)]),
        (lambda x: ops.sum(ops.sum(x * x, 1), 0), [(3, 2**24)]),
    ],
    ids=["few rows", "deep", "decoding", "one number"],
)
def test_a_large_call_fills_the_gpu(function, shapes):
    plan = plan_of(function, *(meta(*shape) for shape in shapes))
    assert max(plan.kernels, key=lambda kernel: kernel.estimated_us).blocks >= 100


def test_heavy_work_before_a_large_product_gets_its_own_kernel_and_before_a_small_one_none():
    def layer(x, w):
        return ops.linear(ops.cast(ops.gelu(x), HALF), w)

    assert len(plan_of(layer, meta(8192, 4096), meta(8192, 4096)).kernels) == 2
    assert len(plan_of(layer, meta(2**18, 128), meta(128, 128)).kernels) == 1


def test_a_plan_does_not_depend_on_earlier_calls():
    def layer(x, w):
        return ops.linear(ops.cast(ops.rms_norm(x), HALF), w)

    w, counts = meta(4096, 4096), [1, 40, 700, 769, 768, 5000, 4999, 8192]
    rising, falling = (program_of(layer, [w, w], symbolic=True) for _ in range(2))
    first = [str(rising.plan(meta(count, 4096), w)) for count in counts]
    assert first == [str(falling.plan(meta(count, 4096), w)) for count in counts[::-1]][::-1]


def test_a_split_takes_little_memory_once_the_gpu_is_full():
    def causal(s):
        return ops.softmax(ops.where(ops.iota(s, 2) <= ops.iota(s, 1), s, -math.inf), -1)

    assert plan_of(attention(causal), *[meta(2, 32768, 64)] * 3).scratch_bytes < 1024


def test_the_printout_and_the_picture_name_each_kernel_and_what_it_stores():
    def layer(x, w):
        return ops.linear(ops.cast(ops.layer_norm(x), HALF).named("<normed>"), w)

    plan = plan_of(layer, meta(8192, 4096), meta(4096, 4096))
    assert plan.scratch_bytes == 64 * 2**20 and "stores <normed> (64 MiB)" in str(plan)
    assert all(x.name in str(plan) and x.name in plan._repr_svg_() for x in plan.kernels)
    assert "&lt;normed&gt;" in plan._repr_svg_()


@pytest.mark.parametrize("name", [name for name in rows.WRITTEN if name.startswith("layers/")][::3])
def test_ordinary_layers_do_not_spill(name):
    fusion, inputs = rows.definition(name)
    assert not any(x.spill_bytes for x in fuser.compile(fusion, arch="sm_90a").kernels(*inputs))


def test_small_results_are_spread_over_the_scores_where_they_are_read():
    def gaussian(x, y, v):
        norms = ops.sum(x * x, 1, keepdim=True) + ops.sum(y * y, 1)
        return ops.cast(ops.exp(2 * ops.linear(x, y) - norms), HALF) @ v

    assert (
        plan_of(gaussian, meta(20000, 64), meta(30000, 64), meta(30000, 16)).scratch_bytes < 2**23
    )


def test_a_reduction_along_the_shorter_of_two_axes_stores_no_scores():
    def late_interaction(q, d):
        return ops.sum(ops.max(ops.einsum("qid,pjd->qpij", q, d), 3), 2)

    assert plan_of(late_interaction, meta(32, 32, 128), meta(900, 180, 128)).scratch_bytes < 2**24


def test_channels_last_matrices_are_copied_for_tma_and_back(monkeypatch, free_launches):
    def triangle(a, b):
        return ops.cast(ops.einsum("ikc,jkc->ijc", a, b), HALF)

    inputs = meta(384, 384, 128), meta(384, 384, 128)
    *copies, product, last = program_of(triangle, inputs).kernels(*inputs)
    assert len(copies) == 2 and "mma" not in last.ptx
    assert "tma_load" in product.cuda and "tma_store" in product.cuda

    for name in "operands.LARGE_PRODUCT", "operands._LEAST_REUSE", "restacking._LEAST_ELEMENTS":
        monkeypatch.setattr(f"fuser.scheduler.{name}", 0)
    a, b = (integers(rows, 200, 3, device=device_for("sm_90a")) for rows in (70, 136))
    with fuser.record() as launched:
        result = program_of(triangle, (a, b))(a, b)
    assert_exact(result, torch.einsum("ikc,jkc->ijc", a.double(), b.double()))
    assert [kernel.name for kernel in launched].count("fuser_copy") == 3


def test_a_view_that_splits_the_columns_for_a_reduction_stores_no_scores():
    def best_of_each_run(q, d):
        return ops.max(ops.view(ops.linear(q, d), [1024, 900, 180]), 2)

    assert plan_of(best_of_each_run, meta(1024, 128), meta(900 * 180, 128)).scratch_bytes < 2**23


def test_more_slices_than_a_kernel_has_accumulators_leave_the_product_whole():
    def gates(x, h, w, u):
        y = ops.linear(x, w) + ops.linear(h, u)
        return math.prod(ops.tanh(ops.slice(y, 1, 640 * n, 640 * (n + 1))) for n in range(6))

    inputs = meta(2048, 512), meta(2048, 640), meta(3840, 512), meta(3840, 640)
    assert [kernel.config.tile is None for kernel in plan_of(gates, *inputs).kernels] == [0, 1]


def test_work_on_channels_last_factors_also_transposes_them():
    def gated(a, b):
        return ops.einsum("ikc,jkc->cij", ops.relu(a), ops.relu(b))

    inputs = meta(256, 320, 64), meta(256, 320, 64)
    *before, product = program_of(gated, inputs).kernels(*inputs)
    assert len(before) == 2 and "tma_load" in product.cuda


@pytest.mark.parametrize(
    "after",
    [
        lambda y, z: ops.softmax(y + ops.permute(y, [1, 0, 2]), -1),
        lambda y, z: ops.sum(ops.softmax(y, -1) * ops.log(ops.softmax(z, -1)), -1),
    ],
    ids=["symmetric", "cross-entropy"],
)
def test_what_no_epilogue_can_take_is_one_kernel(after):
    def layer(x, w, u):
        return after(ops.linear(x, w) + 1, ops.linear(x, u) + 1)

    plan = plan_of(layer, meta(64, 64, 512), meta(30000, 512), meta(30000, 512))
    assert sum(not x.config.tile and x.estimated_us > 50 for x in plan.kernels) <= 1


def test_a_fusion_without_any_kernel_is_refused_in_words(monkeypatch):
    monkeypatch.setattr("fuser.scheduler.planning.Attempt.ways", lambda *_: [])
    with pytest.raises(fuser.ScheduleError, match="finds no kernels that compute exp on sm_90a"):
        plan_of(ops.exp, meta(4, 8))
