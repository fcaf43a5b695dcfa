"""What the forward pass keeps, and the backward pass's plan, at real sizes."""

import math

import pytest
import support
import torch
from interpreter import evaluate
from torch.nn import functional

import fuser
from fuser.language.handles import graph_of
from fuser.language.torchlike import as_torch


def meta(*shape, dtype=torch.bfloat16):
    return support.meta(*shape, dtype=dtype).requires_grad_()


def causal(s):
    return s.masked_fill(torch.ones(s.shape[-2:], device=s.device).tril() == 0, -math.inf)


def divided_last(s, v, sink):
    e = torch.exp2((s - s.amax(-1, keepdim=True)) * 1.5)
    return e.to(v.dtype) @ v / e.sum(-1, keepdim=True)


def without_a_maximum(s, v, sink):
    e = s.tanh().exp()
    return (e / e.sum(-1, keepdim=True)).to(v.dtype) @ v


def with_a_sink(s, v, sink):
    scores = torch.cat([s, sink[:, None, None].expand(*s.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., :-1].to(v.dtype) @ v


SPELLINGS = {
    "causal": lambda s, v, sink: causal(s).softmax(-1).to(v.dtype) @ v,
    "by the log-sum-exp": lambda s, v, sink: (s - s.logsumexp(-1, True)).exp().to(v.dtype) @ v,
    "divided last": divided_last,
    "without a maximum": without_a_maximum,
    "with a sink": with_a_sink,
    "sigmoid": lambda s, v, sink: (s - 8).sigmoid().to(v.dtype) @ v,
}


def attention(name):
    def attend(q, k, v, sink):
        return SPELLINGS[name](q @ k.mT * 0.125, v, sink).to(v.dtype)

    return attend


@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_in_any_spelling_passes_over_the_scores_once(name):
    q, k, v = (meta(4, 16, 4096, 128) for _ in range(3))
    sink = meta(16, dtype=torch.float32)
    plan = fuser.fuse(attention(name), arch="sm_90a").backward_plan(q, k, v, sink)
    assert plan.saved_bytes <= q.nbytes // 8 and plan.scratch_bytes < 3 * q.nbytes
    assert sum(kernel.config.tile is not None for kernel in plan.kernels) == 1


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_s_gradients_are_right_without_rounding(name):
    fusion, shapes = fuser.Fusion(), [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4), (3,)]
    with as_torch(fusion, shapes=()):
        fusion.output(attention(name)(*(fusion.input(x, torch.float16) for x in shapes)))
    inputs = [support.random(*shape, device="cpu").double().requires_grad_() for shape in shapes]
    forward, backward = map(graph_of, fuser.grad(fusion))
    results = evaluate(forward, inputs, rounds=False)
    seed = torch.randn_like(results[-1])
    found = evaluate(backward, [*inputs, *results, seed], rounds=False)
    exact = attention(name)(*inputs)
    expected = torch.autograd.grad(exact, inputs, seed, materialize_grads=True)
    torch.testing.assert_close(found, list(expected))


def test_a_row_s_sum_is_kept_in_float32():
    q, k, v = (meta(4, 16, 4096, 128) for _ in range(3))
    plan = fuser.attention.backward_plan(q.detach(), k.detach(), v, arch="sm_90a")
    assert plan.saved_bytes == 2 * 4 * (4 * 16 * 4096)


def test_a_gated_block_keeps_its_deep_products_in_16_bits():
    def block(x, gate, up, down):
        hidden = functional.silu(functional.linear(x, gate)) * functional.linear(x, up)
        return functional.linear(hidden, down)

    operands = meta(8192, 4096), meta(14336, 4096), meta(14336, 4096), meta(4096, 14336)
    plan = fuser.fuse(block, arch="sm_90a").backward_plan(*operands)
    assert plan.saved_bytes == 3 * 8192 * 14336 * 2
    assert sum(kernel.config.tile is not None for kernel in plan.kernels) == 5


def test_a_frozen_weight_costs_no_product_and_a_quantised_one_is_not_kept():
    def layer(x, weight, scale):
        return functional.linear(x, (weight * scale).to(x.dtype))

    weight, scale = support.meta(4096, 4096, dtype=torch.int8), meta(4096, 32).detach()[:, :1]
    plan = fuser.fuse(layer, arch="sm_90a").backward_plan(meta(8192, 4096), weight, scale)
    assert plan.saved_bytes == 0
    assert sum(kernel.config.tile is not None for kernel in plan.kernels) == 1


def test_many_packed_sequences_with_shared_heads_store_no_padding():
    q, k, v = (meta(32768, heads, 128) for heads in (16, 4, 4))
    cuts = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], support.meta(257, dtype=torch.int32))
    options = {"is_causal": True, "enable_gqa": True, "arch": "sm_90a"}
    slopes = meta(16, dtype=torch.float32)
    plan = fuser.attention.backward_plan(q, k, v, alibi_slopes=slopes, **cuts, **options)
    assert plan.saved_bytes == 2 * 4 * 32768 * 16 and plan.scratch_bytes < 5 * q.nbytes
