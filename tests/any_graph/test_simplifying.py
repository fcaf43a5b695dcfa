"""The rewrites that come before planning keep every value, and take cuts away."""

import math

import pytest
import torch
from graphs import TORCH, as_tuple, define
from support import assert_exact, integers, meta, random

import fuser
from fuser import ops
from fuser.ir.algebra.simplifying import forms_of, simplified
from fuser.ir.graph.operations import Gather, View, function_of
from fuser.language.handles import fusion_of, graph_of
from fuser.scheduler.kinds import root_of

HALF = torch.float16


def rewritten(function, *inputs, symbolic=False):
    return simplified(graph_of(define(function, inputs, symbolic)))


def run(function, *inputs, symbolic=False):
    """Compare with torch, exactly. Returns the simplified graph and how many kernels it took."""
    graph = rewritten(function, *inputs, symbolic=symbolic)
    with fuser.record() as launched:
        results = as_tuple(fuser.compile(fusion_of(graph))(*inputs))
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    for result, reference in zip(results, as_tuple(function(TORCH, *wide)), strict=True):
        assert_exact(result, reference)
    return graph, len(launched)


def products(graph):
    return [t.shape for t in graph.live.order if function_of(t) == "product"]


def test_a_graph_with_nothing_to_gain_is_returned_itself():
    def layer(o, q, k, v, gain):
        scores = o.linear(o.view(q, [64, 32]), o.slice(k, 0, 0, 64)) * (gain * 2) * (gain * 2)
        scores = o.where(o.iota(scores, 1) <= o.iota(scores, 0), scores, -math.inf)
        return o.view(o.matmul(o.cast(o.softmax(scores, 1), HALF), v), [2, 32, 32])

    graph = graph_of(define(layer, [meta(2, 32, 32), meta(99, 32), meta(64, 32), 0.5], False))
    assert simplified(graph) is graph


def test_equal_subexpressions_are_computed_once():
    def twice(o, x, w):
        return o.relu(o.linear(x, w)) * o.linear(x, w), o.linear(x, w), o.linear(x, w)

    graph, kernels = run(twice, integers(20, 16), integers(24, 16), symbolic=True)
    assert len(products(graph)) == kernels == 1


def halves_by_slices(o, both):
    return o.slice(both, 1, 0, 24), o.slice(both, 1, 24, None)


def halves_by_view(o, both):
    both = o.view(both, [both.shape[0], 2, both.shape[1] // 2])
    return [o.view(o.slice(both, 1, i, i + 1), [both.shape[0], both.shape[2]]) for i in (0, 1)]


def halves_interleaved(o, both):
    both = o.view(both, [both.shape[0], both.shape[1] // 2, 2])
    return [o.view(o.slice(both, 2, i, i + 1), both.shape[:2]) for i in (0, 1)]


@pytest.mark.parametrize(
    ("halves", "symbolic"),
    [(halves_by_slices, False), (halves_by_view, True), (halves_interleaved, False)],
)
def test_a_gate_on_two_halves_of_a_product_is_one_kernel(halves, symbolic):
    def gated(o, x, w, bias):
        gate, up = halves(o, o.linear(x, w) + bias)
        return o.relu(gate) * up

    graph, kernels = run(gated, integers(20, 16), integers(48, 16), integers(48), symbolic=symbolic)
    assert (len(products(graph)), kernels) == (2, 1)


def test_a_slice_computes_only_its_rows():
    def last(o, x, w, w2):
        hidden = o.cast(o.linear(x, w), HALF)
        return o.slice(hidden + o.linear(o.relu(hidden), w2), 1, -1, None)

    graph, _ = run(last, integers(3, 9, 16), integers(16, 16), integers(16, 16))
    assert products(graph) == [(3, 16), (3, 16)]


@pytest.mark.parametrize("symbolic", [False, True])
def test_overlapping_slices_do_not_repeat_a_product(symbolic):
    def steps(o, x, w):
        y = o.cast(o.linear(x, w), HALF)
        return o.slice(y, 0, 1, None) - o.slice(y, 0, None, -1)

    graph = graph_of(define(steps, [meta(64, 16), meta(32, 16)], symbolic))
    assert simplified(graph) is graph


def test_a_gather_from_a_product_stores_no_logits_and_gives_0_out_of_range():
    with fuser.Fusion() as fusion:
        x, w = fusion.input([None, 16], HALF), fusion.input([None, 16], HALF)
        target = fusion.input([None], torch.int64)
        logits = ops.linear(x, w) + 1
        rows = ops.view(ops.iota(logits, 0), [-1])
        fusion.output(ops.max(logits, 1) - ops.gather(logits, [rows, target]))
    graph = simplified(graph_of(fusion))
    (gather,) = (t for t in graph.live.order if isinstance(t.operation, Gather))
    assert gather.producers[0] is graph.inputs[1]

    a, b = integers(5, 16), integers(40, 16)
    chosen = torch.tensor([3, -100, 39, 40, 2**40], device=a.device)
    scores = a.float() @ b.float().T + 1
    taken = scores[range(5), chosen.clamp(0, 39)] * ((chosen >= 0) & (chosen < 40))
    assert_exact(fuser.compile(fusion_of(graph))(a, b, chosen), scores.amax(1) - taken)


def test_a_gather_moves_through_cheap_work():
    def rotated(o, x, cos):
        y = x * cos + 1
        return y + o.gather(y, [o.iota(y, 0), (o.iota(y, 1) + 8) % 16])

    assert run(rotated, integers(9, 16), integers(16))[1] == 1


@pytest.mark.parametrize("shape", [[6, 2, 8], [96], [4, 24]])
def test_a_view_between_pointwise_operations_is_no_cut(shape):
    def layer(o, x, bias, y):
        return o.view(o.relu(x + bias) + o.iota(x, 1), shape) * o.abs(y)

    assert run(layer, integers(6, 16), integers(16), integers(*shape))[1] == 1


def test_work_on_heads_becomes_an_epilogue():
    def layer(o, x, w, gain):
        return o.cast(o.relu(o.view(o.linear(x, w), [20, 4, 8]) * gain), HALF)

    graph, kernels = run(layer, integers(20, 16), integers(32, 16), integers(8))
    assert products(graph) == [(20, 32)]
    assert isinstance(graph.outputs[0].operation, View)
    assert kernels == 1


@pytest.mark.parametrize("is_last", [False, True])
def test_a_new_dimension_of_extent_1_leaves_the_epilogue_whole(is_last):
    def layer(o, x, w):
        y = o.linear(x, w)
        y = o.cast(o.relu(y if is_last else o.view(y, [20, 1, 32])), HALF)
        return o.broadcast(y, [False, True, False]) if is_last else y

    assert run(layer, integers(20, 16), integers(32, 16))[1] == 1


def test_a_view_of_rows_moves_to_the_operand():
    def layer(o, x, w):
        return o.max(o.view(o.linear(x, w), [-1, 24]), 1)

    assert run(layer, integers(2, 10, 16), integers(24, 16))[1] == 1


def test_heads_are_split_and_merged_without_copies():
    def layer(o, x, w_in, w_out):
        packed = o.cast(o.linear(x, w_in), HALF)
        q, k, v = (
            o.permute(o.view(o.slice(packed, 2, n, n + 256), [2, 512, 4, 64]), [0, 2, 1, 3])
            for n in (0, 256, 512)
        )
        weights = o.softmax(o.matmul(q, o.permute(k, [0, 1, 3, 2])), -1)
        heads = o.cast(o.matmul(o.cast(weights, HALF), v), HALF)
        return o.linear(o.view(o.permute(heads, [0, 2, 1, 3]), [2, 512, 256]), w_out)

    inputs = meta(2, 512, 1024), meta(768, 1024), meta(1024, 256)
    program = fuser.compile(fusion_of(rewritten(layer, *inputs)), arch="sm_90a")
    kernels = program.kernels(*inputs)
    assert len(kernels) == 3
    assert not any("cp.async.c" in kernel.ptx for kernel in kernels)


def grouped_attention(o, q, k, v, w):
    def repeated(t):
        return o.gather(t, [o.iota(t, 0), o.iota(q, 1) // 2, o.iota(t, 2), o.iota(t, 3)])

    scores = o.matmul(q, o.permute(repeated(k), [0, 1, 3, 2]))
    heads = o.cast(o.matmul(o.cast(o.relu(scores), HALF), repeated(v)), HALF)
    return o.linear(o.view(o.permute(heads, [0, 2, 1, 3]), [2, -1, w.shape[1]]), w)


def test_repeated_keys_are_shared_by_their_queries():
    shapes = (2, 4, 8, 16), (2, 2, 8, 16), (2, 2, 8, 16), (8, 64)
    graph, _ = run(grouped_attention, *(integers(*shape, limit=1) for shape in shapes))
    assert products(graph) == [(2, 2, 2, 8, 8), (2, 2, 2, 8, 16), (2, 8, 8)]
    assert not any(isinstance(t.operation, Gather) for t in graph.live.order)


@pytest.mark.parametrize("reduction", ["sum", "max"])
def test_a_reduction_of_a_whole_product_takes_its_columns_first(reduction):
    def total(o, x, w):
        return getattr(o, reduction)(o.abs(o.linear(x, w)), [0, 1])

    graph, _ = run(total, integers(20, 16), integers(24, 16))
    assert [t.shape for t in graph.live.order if function_of(t) == reduction] == [(20,), ()]


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_a_sum_of_products_is_a_product_and_is_not_rounded(dtype):
    def layer(o, a, b):
        a, b = o.broadcast(o.cast(a, dtype), [False, True, False]), o.cast(b, dtype)
        return o.sum(a * b, 2) - 4096

    graph, _ = run(layer, integers(20, 16) + 16, integers(24, 16) + 16)
    assert products(graph) == [(20, 24)]


def test_unrounded_factors_do_not_become_a_product():
    def layer(o, a, b):
        return o.sum(o.broadcast(a * 1.001, [False, True, False]) * b, 2)

    assert not products(rewritten(layer, random(20, 16), random(24, 16)))


def test_rotary_embedding_and_expanded_keys_add_no_copies():
    def rotated(x, cos, sin):
        first, second = x.chunk(2, -1)
        return (x * cos + torch.cat([-second, first], -1) * sin).half()

    def layer(o, x, wq, k, cos, sin):
        q = o.linear(x, wq).half().view(2, 512, 8, 64).transpose(1, 2)
        k = k[:, :, None].expand(2, 2, 4, 512, 64).reshape(2, 8, 512, 64)
        return ((rotated(q, cos, sin) @ k.mT).softmax(-1).half() @ k).half()

    inputs = meta(2, 512, 512), meta(512, 512), meta(2, 2, 512, 64), meta(512, 64), meta(512, 64)
    graph = rewritten(layer, *inputs)
    assert products(graph)[1:] == [(2, 2, 4, 512, 512), (2, 2, 4, 512, 64)]
    gathers = [t for t in graph.live.order if isinstance(t.operation, Gather)]
    assert [root_of(t.producers[0]).shape for t in gathers] == [(2, 512, 512)] * 2


def test_names_survive():
    def layer(o, x, w):
        hidden = o.relu(o.linear(x, w).named("scores")).named("hidden")
        return o.slice(hidden + 1, 0, 0, 8).named("first")

    graph = rewritten(layer, meta(20, 16), meta(24, 16))
    named = {t.name: t.shape for t in graph.live.order if t.is_named}
    assert named == dict.fromkeys(["scores", "hidden", "first"], (8, 24))


def test_a_long_chain_needs_no_recursion():
    def chain(o, x):
        for step in range(1250):
            x = o.view(o.slice(o.view(x + step, [-1, 2]), 0, 1, None), [-1])
        return x + 1

    graph = rewritten(chain, meta(5000))
    assert {t.shape for t in graph.live.order if function_of(t)} <= {(2500,), (1250, 2)}


@pytest.mark.parametrize("order", [[1, 0, 2], [2, 1, 0], [1, 2, 0]])
def test_a_product_that_meets_its_transpose_may_be_made_twice(order):
    def symmetric(o, pairs, w, bias):
        logits = o.relu(o.linear(pairs, w, bias))
        return logits - 2 * o.permute(logits, order)

    inputs = integers(24, 24, 16), integers(24, 16), integers(24)
    usual, mirrored = forms_of(graph_of(define(symmetric, inputs, False)))
    assert (len(products(usual)), len(products(mirrored))) == (1, 2)
    expected = symmetric(TORCH, *(x.double() for x in inputs))
    assert_exact(fuser.compile(fusion_of(mirrored))(*inputs), expected)


def test_symmetric_logits_are_not_stored():
    def symmetric(o, pairs, w):
        logits = o.linear(pairs, w)
        return o.cast(o.softmax(logits + o.permute(logits, [1, 0, 2]), -1), HALF)

    inputs = meta(500, 500, 96), meta(48, 96)
    assert not fuser.compile(define(symmetric, inputs, True)).plan(*inputs).scratch_bytes
