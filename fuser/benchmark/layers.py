"""Ordinary layers of language models, as a user writes them with `ops`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn import functional

from fuser.benchmark.written import Input, Layer, gain, takes, weight

T = Any  # a tensor of a fusion or of torch, or the namespace of either's operations

# Milder than standard scores, whose rounding to bfloat16 would fail eager's check.
QUERIES = Input("bid", deviation=0.5)
# Spread so widely that a logsumexp which misses some columns is off by more than the tolerance.
_SHARP_WEIGHT = weight("nk", deviation=4)


def transposed(ops: T, t: T) -> T:
    return ops.permute(t, [*range(t.ndim - 2), t.ndim - 1, t.ndim - 2])


def scores(ops: T, q: T, k: T) -> T:
    return q @ transposed(ops, k) * q.shape[-1] ** -0.5


def sdpa(q: T, k: T, v: T) -> T:
    """Of three dimensions. torch's fast kernels want four."""
    return functional.scaled_dot_product_attention(q[None], k[None], v[None])[0]


@takes(QUERIES, "bjd", "bjd", by_sdpa=sdpa)
def attention(ops: T, q: T, k: T, v: T) -> T:
    return ops.cast(ops.softmax(scores(ops, q, k), -1), v.dtype) @ v


@takes(QUERIES, "bjd", "bjd", by_sdpa=sdpa)
def exp2_attention(ops: T, q: T, k: T, v: T) -> T:
    s = q @ transposed(ops, k) * (math.log2(math.e) / math.sqrt(q.shape[-1]))
    p = ops.exp2(s - ops.max(s, -1, keepdim=True))
    return ops.cast(p / ops.sum(p, -1, keepdim=True), v.dtype) @ v


def _differential_by_sdpa(q: T, k: T, q2: T, k2: T, v: T) -> T:
    return sdpa(q, k, v) - 0.5 * sdpa(q2, k2, v)


@takes(QUERIES, "bjd", QUERIES, "bjd", "bje", by_sdpa=_differential_by_sdpa)
def differential_attention(ops: T, q: T, k: T, q2: T, k2: T, v: T) -> T:
    p = ops.softmax(scores(ops, q, k), -1) - 0.5 * ops.softmax(scores(ops, q2, k2), -1)
    return ops.cast(p, v.dtype) @ v


def _normed_by_sdpa(q: T, k: T, v: T, q_gain: T, k_gain: T) -> T:
    q = functional.rms_norm(q, q_gain.shape, q_gain, 1e-6)
    return sdpa(q, functional.rms_norm(k, k_gain.shape, k_gain, 1e-6), v)


@takes("bid", "bjd", "bjd", gain("d", mean=0.5), gain("d"), by_sdpa=_normed_by_sdpa)
def normed_attention(ops: T, q: T, k: T, v: T, q_gain: T, k_gain: T) -> T:
    return attention.function(ops, ops.rms_norm(q, q_gain), ops.rms_norm(k, k_gain), v)


@takes("bid", "bid", "bid")
def linear_attention(ops: T, q: T, k: T, v: T) -> T:
    return ops.relu(q) @ ops.cast(transposed(ops, ops.relu(k)) @ v, v.dtype)


def _biased_by_sdpa(q: T, k: T, v: T, pair_bias: T, key_bias: T, gate: T) -> T:
    mixed = functional.scaled_dot_product_attention(q, k, v, pair_bias + key_bias)
    return mixed * torch.sigmoid(gate)


@takes(
    *(Input("bhid", 0.5), "bhid", "bhid"),
    *(Input("1hii", 0.25), Input("b11i", 0.25), Input("bhid", 0.5)),
    by_sdpa=_biased_by_sdpa,
)
def biased_attention(ops: T, q: T, k: T, v: T, pair_bias: T, key_bias: T, gate: T) -> T:
    p = ops.softmax(scores(ops, q, k) + pair_bias + key_bias, -1)
    return (ops.cast(p, v.dtype) @ v) * ops.sigmoid(gate)


@takes("mk", weight("nk"))
def product(ops: T, x: T, w: T) -> T:
    return ops.linear(x, w)


@takes("bmk", "bkn")
def batched_product(ops: T, a: T, b: T) -> T:
    return a @ b


@takes("mk", _SHARP_WEIGHT)
def logsumexp(ops: T, x: T, w: T) -> T:
    return ops.logsumexp(ops.linear(x, w), -1)


@takes("mk", _SHARP_WEIGHT)
def both_logsumexps(ops: T, x: T, w: T) -> T:
    logits = ops.linear(x, w)
    return ops.logsumexp(logits, 1), ops.logsumexp(logits, 0)


@takes("mk", weight("nk", 0.5))
def softmax_over_rows(ops: T, x: T, w: T) -> T:
    return ops.softmax(ops.linear(x, w), 0)


@takes("mk", weight("nk"))
def sum_of_squares(ops: T, x: T, w: T) -> T:
    y = ops.linear(x, w)
    return ops.sum(y * y, [0, 1])


@takes("mk", weight("nk"), gain("n"))
def nearest_centre(ops: T, x: T, centres: T, norms: T) -> T:
    return ops.max(2 * ops.linear(x, centres) - norms, -1)


@takes("mk", "mk", weight("nk"))
def gated_product(ops: T, x: T, y: T, w: T) -> T:
    return ops.linear(ops.silu(x) * y, w)


@takes("mk", gain("k"), "k", weight("nk"))
def layer_norm_product(ops: T, x: T, scale: T, shift: T, w: T) -> T:
    return ops.linear(ops.layer_norm(x, scale, shift), w)


@takes("mk", weight("nk"))
def gelu_product(ops: T, x: T, w: T) -> T:
    return ops.linear(ops.gelu(x), w)


@takes("mk", weight("nk"), weight("rk"), weight("nr"))
def lora(ops: T, x: T, w: T, a: T, b: T) -> T:
    return ops.linear(x, w) + ops.linear(ops.cast(ops.linear(x, a), x.dtype), b)


@takes("mk", weight("nk"), "mn", gain("n"))
def residual_norm(ops: T, x: T, w: T, residual: T, scale: T) -> T:
    return ops.rms_norm(ops.linear(x, w) + residual, scale)


@takes("mk", weight("nk"))
def swiglu_of_halves(ops: T, x: T, w: T) -> T:
    y, n = ops.linear(x, w), w.shape[0]
    return ops.silu(ops.slice(y, 1, 0, n // 2)) * ops.slice(y, 1, n // 2, n)


@takes("mk", gain("k"), weight("nk"), weight("nk"))
def normed_swiglu(ops: T, x: T, scale: T, gate: T, up: T) -> T:
    h = ops.rms_norm(x, scale)
    return ops.silu(ops.linear(h, gate)) * ops.linear(h, up)


@takes(*normed_swiglu.takes, weight("kn"))
def gated_block(ops: T, x: T, scale: T, gate: T, up: T, down: T) -> T:
    hidden = normed_swiglu.function(ops, x, scale, gate, up)
    return x + ops.linear(ops.cast(hidden, x.dtype), down)


LAYERS: dict[str, Layer] = {
    "exp2-attention": exp2_attention.at(b=32, i=4096, j=4096, d=128),
    "decoding": attention.at(b=8, i=4, j=32768, d=128),
    **{f"logsumexp-{m}": logsumexp.at(m=m, n=128256, k=4096) for m in (128, 8192)},
    "gated-product": gated_product.at(m=8192, n=4096, k=14336),
    "lora": lora.at(m=8192, n=14336, k=4096, r=16),
    **{f"gated-block-{m}": gated_block.at(m=m, n=14336, k=4096) for m in (16, 512, 8192)},
    "odd-depth": product.at(m=512, n=512, k=32792),
    "residual-norm": residual_norm.at(m=8192, n=4096, k=4096),
    "swiglu-halves": swiglu_of_halves.at(m=8192, n=16384, k=2048),
    "nearest-centre": nearest_centre.at(m=65536, n=4096, k=128),
    "softmax-over-rows": softmax_over_rows.at(m=8192, n=8192, k=512),
    "sum-of-squares": sum_of_squares.at(m=8192, n=8192, k=1024),
    "differential": differential_attention.at(b=16, i=4096, j=4096, d=64, e=128),
    "normed-attention": normed_attention.at(b=32, i=4096, j=4096, d=128),
    "linear-attention": linear_attention.at(b=32, i=16384, d=64),
    "biased-attention": biased_attention.at(b=384, h=4, i=384, d=32),
    "tiny-products": batched_product.at(b=65536, m=16, n=16, k=16),
    "layer-norm-product": layer_norm_product.at(m=8192, n=4096, k=4096),
    "gelu-product": gelu_product.at(m=8192, n=4096, k=4096),
    "both-logsumexps": both_logsumexps.at(m=16384, n=16384, k=768),
    "head-size-512": attention.at(b=1, i=16384, j=16384, d=512),
    "one-row-swiglu": normed_swiglu.at(m=1, n=14336, k=4096),
}
