"""Graphs that need several kernels."""

import random as dice
from unittest.mock import patch

import pytest
import torch
from graphs import check, define
from support import device_for, integers, meta, random

import fuser
from fuser.arch.targets import TARGETS
from fuser.ir.graph.printing import describe_fusion
from fuser.language.handles import graph_of
from fuser.runtime.arguments import bind
from fuser.scheduler.call import Call
from fuser.scheduler.kernels import threaded_choices
from fuser.scheduler.kinds import is_product
from fuser.scheduler.outlines import Outliner
from fuser.scheduler.planning import Planner

f16, f32 = torch.float16, torch.float32

GRAPHS = {
    "both_axes": (lambda o, x: x - o.max(x, 0) - o.max(x, 1, keepdim=True), 2),
    "sum_of_sums": (lambda o, x: o.sum(o.relu(o.sum(x, 1)), 0), 2),
    "result_and_its_transpose": (lambda o, x: (y := x * x) + o.permute(y, [1, 0]), 2),
    "slices_of_a_result": (lambda o, x: o.slice(y := x + 1, 1, 0, 9) * o.slice(y, 1, 9, 18), 1),
    "unrelated_outputs": (lambda o, x: (o.slice(x, 0, 0, 3) + 1, x * 2), 2),
    "siblings": (lambda o, x: (o.sum(x, 1), o.max(x, 0), o.max(x, 1), o.sum(x, 0)), 2),
    "iota_alone": (lambda o, x: (o.iota(x, 1) * 2, o.sum(x, 1)), 2),
    "gather_of_a_result": (lambda o, x: o.gather(o.sum(x, 1), [o.cast(x * x, torch.int32)]), 2),
    "diamond_around_a_cut": (lambda o, x: (y := x + 1) * o.sum(o.sum(y, 0), 0) + y, 3),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graph_is_cut(name):
    function, kernels = GRAPHS[name]
    assert len(check(function, integers(18, 18), exact=True)) == kernels


def test_a_cut_does_not_round():
    def function(o, x):
        large = x + 4096  # float16 cannot tell these apart
        return large - o.permute(large, [1, 0])

    assert len(check(function, integers(12, 12, limit=1), exact=True)) == 2


def test_a_cut_rounds_for_a_product_only():
    def function(o, x, w):
        y = x * 2048 + o.max(x, 0)
        return o.matmul(o.cast(y, f16), w), y - o.permute(y, [1, 0])

    check(function, integers(16, 16), integers(16, 16), exact=True)


def test_empty_intermediate():
    check(lambda o, x: o.sum(o.sum(x, 1), 0) + o.sum(x, 0), integers(0, 5), exact=True)


@pytest.mark.parametrize(("shape", "axis"), [((140_000,), 0), ((9000, 16), 0)], ids=str)
def test_few_long_rows_are_normalised_by_many_blocks(shape, axis):
    x = integers(*shape, dtype=f32)
    reducing, _ = check(lambda o, x: x - o.sum(x, axis), x, exact=True)
    assert "BIDy" in reducing.schedule


def mlp(o, x, *weights):
    for w in weights:
        x = o.cast(o.relu(o.linear(x, w)) * 0.125, f16)
    return x


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_products_keep_their_epilogues(arch):
    device = device_for(arch)
    inputs = [integers(40, 72, device=device, limit=1)]
    inputs += [
        integers(80, 72, device=device, limit=1),
        integers(1032, 80, device=device, limit=1),
    ]
    launched = check(mlp, *inputs, arch=arch, exact=True)
    assert len(launched) == 2 and all("mma" in kernel.ptx for kernel in launched)


def layer(o, x, gain, wq, wk, wv, wo, w1, w2, w3, heads=2):
    def split(t):
        return o.permute(o.view(o.cast(t, f16), [t.shape[0], heads, -1]), [1, 0, 2])

    h = o.cast(o.rms_norm(x, gain), f16)
    q, k, v = (split(o.linear(h, w)) for w in (wq, wk, wv))
    scores = o.matmul(q, o.permute(k, [0, 2, 1])) * 0.125
    scores = o.where(o.iota(scores, 1) >= o.iota(scores, 2), scores, float("-inf"))
    mixed = o.cast(o.matmul(o.cast(o.softmax(scores, -1), f16), v), f16)
    x = o.cast(x + o.linear(o.view(o.permute(mixed, [1, 0, 2]), [x.shape[0], -1]), wo), f16)
    h = o.cast(o.rms_norm(x, gain), f16)
    return o.cast(x + o.linear(o.cast(o.silu(o.linear(h, w1)) * o.linear(h, w2), f16), w3), f16)


def transformer(layers, tokens=512, width=1024):
    fusion = fuser.Fusion()
    shapes = [(width,), *[(width, width)] * 4, *[(2 * width, width)] * 2, (width, 2 * width)]
    x, inputs = fusion.input([None, width], f16), [meta(tokens, width)]
    for _ in range(layers):
        x = layer(fuser.ops, x, *(fusion.input(shape, f16) for shape in shapes), heads=width // 64)
        inputs += [meta(*shape) for shape in shapes]
    fusion.output(x)
    return fusion, inputs


def test_transformer_layer():
    from graphs import TORCH

    inputs = [random(40, 128), random(128), *(random(128, 128) / 12 for _ in range(7))]
    result = fuser.compile(define(layer, inputs, symbolic=False))(*inputs)
    reference = layer(TORCH, *(x.double() for x in inputs))
    # A value next to a rounding boundary may fall either way at each of the layer's casts.
    torch.testing.assert_close(result.double(), reference, rtol=4e-3, atol=8e-3)


def test_500_operations_price_few_kernels_and_equal_segments_are_one():
    fusion, inputs = transformer(layers=7)
    operations = len(fusion.tensors) - len(inputs)
    call = Call(bind(graph_of(fusion), inputs)[1], TARGETS["sm_90a"], 132)
    with patch.object(Outliner, "_price", autospec=True, side_effect=Outliner._price) as priced:
        steps = Planner(graph_of(fusion)).plan(call).steps
    assert operations >= 500 and priced.call_count < 2 * operations
    assert len(steps) <= 7 * 10 and len({(step.graph, step.recipe) for step in steps}) <= 9
    attentions = [step for step in steps if describe_fusion(step.graph).count("= exp(")]
    assert [describe_fusion(step.graph).count("fused_multiply_sum") for step in attentions] == [
        2
    ] * 7


def test_equal_segments_compile_once():
    def function(o, x, w):
        for _ in range(4):
            x = o.cast(o.relu(o.linear(x, w)) * 0.125, f16)
        return x

    x, w = (integers(1032, 1032, limit=1) for _ in "xw")
    kernels = fuser.compile(define(function, [x, w], symbolic=False), arch="sm_80").kernels(x, w)
    assert len(kernels) == 4 and len(set(kernels)) == 1


def test_long_chain():
    def function(o, x):
        for step in range(250):
            x = o.abs(x - step % 3)
        return x

    assert len(check(function, integers(3, 40), exact=True)) <= 4


def test_large_unaligned_operand_is_copied_for_tma():
    inputs = meta(1024, 1025), meta(1025, 1024)
    fusion = define(lambda o, a, b: o.matmul(a, b), inputs)
    copy, product = fuser.compile(fusion, arch="sm_90a").kernels(*inputs)
    assert "mma" not in copy.ptx and "cp.async.bulk.tensor" in product.ptx
    assert len(fuser.compile(fusion, arch="sm_80").kernels(*inputs)) == 1


def test_slices_of_large_operands_are_taken_on_the_host():
    def function(o, a, b):
        return o.linear(o.slice(a, 1, 512, 1024), o.view(b, [-1, 512]))

    inputs = meta(1024, 2048), meta(8, 128, 512)
    (kernel,) = fuser.compile(define(function, inputs), arch="sm_90a").kernels(*inputs)
    assert "cp.async.bulk.tensor" in kernel.ptx


def only_copies(graph, call):
    return [] if any(map(is_product, graph.live.order)) else threaded_choices(graph, call)


def test_copies_and_host_views_give_the_same_result(monkeypatch):
    monkeypatch.setattr("fuser.scheduler.planning.threaded_choices", only_copies)
    monkeypatch.setattr("fuser.scheduler.operands.LARGE_PRODUCT", 0)
    device = device_for("sm_90a")
    a, b = integers(2, 70, 90, device=device), integers(1, 65, 67, device=device)
    b = b.expand(2, -1, -1).mT

    def function(o, a, b):
        return o.matmul(o.slice(a, 2, 3, 70), b)

    assert len(check(function, a, b, arch="sm_90a", exact=True)) == 3


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_deep_narrow_product_is_split(arch, without_stream_k):
    device = device_for(arch)
    a, b = integers(20, 4160, device=device), integers(4160, 24, device=device)
    bias = integers(24, device=device)
    parts, total = check(
        lambda o, a, b, c: o.relu(o.matmul(a, b) + c), a, b, bias, arch=arch, exact=True
    )
    assert "mma" in parts.ptx and "mma" not in total.ptx


def test_split_product_gives_the_same_bits_and_compiles_once(without_stream_k):
    program = fuser.compile(define(lambda o, a, b: o.linear(a, b), [meta(2, 2)] * 2))
    a, b = random(8, 4096), random(16, 4096)
    assert torch.equal(program(a, b), program(a, b))
    depths = range(16384, 65536, 5632)
    kernels = [program.kernels(meta(512, k), meta(512, k)) for k in depths]
    assert {len(each) for each in kernels} == {2} and len({k for x in kernels for k in x}) <= 5
    assert len(program.kernels(meta(4096, 8192), meta(4096, 8192))) == 1


@pytest.mark.parametrize("seed", range(12))
def test_random_graph(seed):
    def function(o, *inputs):
        chance, pool = dice.Random(seed), list(inputs)
        for _ in range(9):
            x, y, axis = chance.choice(pool[-3:]), chance.choice(pool), chance.randrange(2)
            steps = [
                lambda: x + y,  # noqa: B023
                lambda: o.maximum(x, -y),  # noqa: B023
                lambda: o.permute(x, [1, 0]) - y,  # noqa: B023
                lambda: o.max(x, axis, keepdim=True) - y,  # noqa: B023
                lambda: o.sum(x, axis, keepdim=True),  # noqa: B023
                lambda: o.where(o.iota(x, axis) < 5, x, y),  # noqa: B023
                lambda: o.view(o.view(x, [-1]) + 1, [x.shape[1], x.shape[0]]),  # noqa: B023
            ]
            pool.append(chance.choice(steps)())
        return pool[-1], pool[-3]

    inputs = [integers(*shape, dtype=f32) for shape in [(1, 12), (12, 12), (12, 12)]]
    check(function, *inputs, symbolic=seed % 2 == 0, exact=True)
