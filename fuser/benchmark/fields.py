"""Layers from other fields than language models."""

from __future__ import annotations

import math

from torch.nn import functional

from fuser.benchmark.layers import T, scores, transposed
from fuser.benchmark.written import Input, Layer, gain, takes, weight


def _unit(ops: T, x: T) -> T:
    return x * ops.rsqrt(ops.sum(x * x, -1, keepdim=True) + 1e-12)


def _squared_distances(ops: T, x: T, y: T) -> T:
    return ops.sum(x * x, -1, keepdim=True) + ops.sum(y * y, -1) - 2 * ops.linear(x, y)


def _log_softmax(ops: T, x: T) -> T:
    return x - ops.logsumexp(x, -1, keepdim=True)


# ---- Retrieval ----


@takes(weight("bid"), weight("pjd"))
def late_interaction(ops: T, queries: T, passages: T) -> T:
    (b, i, d), (p, j, _) = queries.shape, passages.shape
    s = ops.linear(ops.view(queries, [b * i, d]), ops.view(passages, [p * j, d]))
    return ops.sum(ops.max(ops.view(s, [b, i, p, j]), 3), 1)


@takes("mk", "nk")
def cosine_scores(ops: T, queries: T, corpus: T) -> T:
    return ops.linear(_unit(ops, queries), _unit(ops, corpus))


@takes("bik", weight("nk"), "n", "bi1")
def splade(ops: T, hidden: T, w: T, bias: T, kept: T) -> T:
    return ops.max(ops.log1p(ops.relu(ops.linear(hidden, w, bias))) * (kept > -1), 1)


@takes(weight("mk"), weight("mk"), weight("nk"))
def info_nce(ops: T, queries: T, positives: T, keys: T) -> T:
    return (
        ops.logsumexp(ops.linear(queries, keys) / 0.05, -1)
        - ops.sum(queries * positives, -1) / 0.05
    )


# ---- Vision ----


@takes("bcypxp", Input("ncpp", 0.03), "n", "yxn")
def patch_embedding(ops: T, images: T, w: T, bias: T, places: T) -> T:
    b, _, y, _, x, _ = images.shape
    patches = ops.view(ops.permute(images, [0, 2, 4, 1, 3, 5]), [b, y, x, -1])
    return ops.linear(patches, ops.view(w, [w.shape[0], -1]), bias) + places


def _sdpa(q: T, k: T, v: T, bias: T = None) -> T:
    return functional.scaled_dot_product_attention(q, k, v, bias)


@takes(Input("bhid", 0.5), "bhid", "bhid", Input("1hii", 0.25), by_sdpa=_sdpa)
def window_attention(ops: T, q: T, k: T, v: T, bias: T) -> T:
    return ops.cast(ops.softmax(scores(ops, q, k) + bias, -1), v.dtype) @ v


@takes(Input("bhid", 0.5), "bhjd", "bhjd", by_sdpa=_sdpa)
def text_conditioning(ops: T, q: T, k: T, v: T) -> T:
    return ops.cast(ops.softmax(scores(ops, q, k), -1), v.dtype) @ v


@takes("mk", "mk", gain("k"), "k", weight("nk"), "n", weight("kn"), "k", gain("k"))
def convnext_mlp(ops: T, x: T, skip: T, g: T, b: T, w1: T, b1: T, w2: T, b2: T, gamma: T) -> T:
    hidden = ops.gelu(ops.linear(ops.layer_norm(x, g, b), w1, b1))
    return skip + gamma * ops.linear(ops.cast(hidden, x.dtype), w2, b2)


@takes("bik", gain("k"), "k", weight("ni"), "n", weight("in"), "i")
def token_mixing(ops: T, x: T, g: T, b: T, w1: T, b1: T, w2: T, b2: T) -> T:
    hidden = ops.gelu(ops.linear(transposed(ops, ops.layer_norm(x, g, b)), w1, b1))
    return x + transposed(ops, ops.linear(ops.cast(hidden, x.dtype), w2, b2))


@takes("bik", Input("b1k", 0.2), "b1k", weight("nk"), "n")
def modulated_mlp(ops: T, x: T, scale: T, shift: T, w: T, bias: T) -> T:
    return ops.gelu(ops.linear(ops.layer_norm(x) * (1 + scale) + shift, w, bias), "tanh")


@takes("bci")
def style_gram(ops: T, features: T) -> T:
    return features @ transposed(ops, features) / features.shape[-1]


@takes(weight("bid"), "bdj")
def mask_head(ops: T, queries: T, pixels: T) -> T:
    return ops.sigmoid(queries @ pixels)


# ---- Proteins ----


@takes("iic", "iic", "iic", "iic")
def triangle_update(ops: T, a: T, a_gate: T, b: T, b_gate: T) -> T:
    left = ops.permute(a * ops.sigmoid(a_gate), [2, 0, 1])
    right = ops.permute(b * ops.sigmoid(b_gate), [2, 1, 0])
    return ops.layer_norm(ops.permute(left @ right, [1, 2, 0]))


@takes("sic", "sic", Input("ncc", 0.3), "n")
def outer_product_mean(ops: T, a: T, b: T, w: T, bias: T) -> T:
    s, i, c = a.shape
    outer = transposed(ops, ops.view(a, [s, i * c])) @ ops.view(b, [s, i * c]) / s
    pairs = ops.permute(ops.view(ops.cast(outer, a.dtype), [i, c, i, c]), [0, 2, 1, 3])
    return ops.linear(ops.view(pairs, [i, i, c * c]), ops.view(w, [-1, c * c]), bias)


@takes("iik", weight("nk", 0.3), Input("n", 0.1))
def distogram(ops: T, pairs: T, w: T, bias: T) -> T:
    logits = ops.linear(pairs, w, bias)
    return ops.softmax(logits + ops.permute(logits, [1, 0, 2]), -1)


@takes("iik", weight("hk", 0.5), "hie", "hie")
def pair_averaging(ops: T, pairs: T, w: T, values: T, gate: T) -> T:
    shares = ops.softmax(ops.permute(ops.linear(ops.layer_norm(pairs), w), [2, 0, 1]), -1)
    return ops.sigmoid(gate) * (ops.cast(shares, values.dtype) @ values)


# ---- Kernel methods ----


@takes(weight("mk"), weight("nk"), "nr")
def rbf_product(ops: T, x: T, y: T, v: T) -> T:
    return ops.cast(ops.exp(-0.5 * _squared_distances(ops, x, y)), v.dtype) @ v


@takes(weight("mk", 0.5), weight("nk", 0.5))
def matern_gram(ops: T, x: T, y: T) -> T:
    r = math.sqrt(5) * ops.sqrt(ops.clamp(_squared_distances(ops, x, y), min=1e-12))
    return (1 + r + r * r / 3) * ops.exp(-r)


@takes("mk", weight("nk"), "n", weight("rn"))
def fourier_features(ops: T, x: T, frequencies: T, phases: T, w: T) -> T:
    return ops.linear(ops.cast(ops.cos(ops.linear(x, frequencies, phases)), x.dtype), w)


@takes(weight("mk", 2), weight("nk", 2), "n")
def sinkhorn_step(ops: T, x: T, y: T, potential: T) -> T:
    return -0.5 * ops.logsumexp((potential - _squared_distances(ops, x, y)) / 0.5, -1)


# ---- Losses ----


@takes(weight("mk"), weight("mk"))
def sigmoid_loss(ops: T, images: T, texts: T) -> T:
    logits = 10 * ops.linear(images, texts) - 3
    against = ops.where(ops.eq(ops.iota(logits, 0), ops.iota(logits, 1)), -logits, logits)
    return ops.mean(ops.sum(ops.log1p(ops.exp(against)), -1), 0)


@takes("mk", weight("nk", 2), "ml", weight("nl", 2))
def distillation(ops: T, student: T, student_head: T, teacher: T, teacher_head: T) -> T:
    log_q = _log_softmax(ops, ops.linear(student, student_head))
    targets = ops.linear(teacher, teacher_head)
    return ops.sum(ops.softmax(targets, -1) * (_log_softmax(ops, targets) - log_q), -1)


@takes("mk", weight("nk", 3), "n", Input("m", into="n"))
def smoothed_cross_entropy(ops: T, x: T, w: T, bias: T, labels: T) -> T:
    logits = ops.linear(x, w, bias)
    chosen = ops.gather(logits, [ops.iota(labels, 0), labels])
    return ops.logsumexp(logits, -1) - 0.9 * chosen - 0.1 * ops.mean(logits, -1)


@takes("mn", "mn")
def barlow_twins(ops: T, a: T, b: T) -> T:
    c = transposed(ops, a) @ b / a.shape[0]
    is_diagonal = ops.eq(ops.iota(c, 0), ops.iota(c, 1))
    return ops.sum(ops.where(is_diagonal, (c - 1) ** 2, 0.2 * c**2), [0, 1])


# ---- Small networks ----


@takes("mk", weight("nk"), "n", weight("nn"), "n", weight("rn"), "r")
def radiance_mlp(ops: T, x: T, w1: T, b1: T, w2: T, b2: T, w3: T, b3: T) -> T:
    for w, bias in ((w1, b1), (w2, b2)):
        x = ops.cast(ops.relu(ops.linear(x, w, bias)), x.dtype)
    return ops.sigmoid(ops.linear(x, w3, b3))


@takes("mk", "mn", "mn", weight("4nk"), weight("4nn"), "4n")
def lstm_cell(ops: T, x: T, hidden: T, cell: T, w: T, u: T, bias: T) -> T:
    n = cell.shape[1]
    gates = ops.linear(x, ops.view(w, [4 * n, -1]), ops.view(bias, [-1]))
    gates = gates + ops.linear(hidden, ops.view(u, [4 * n, n]))
    i, f, g, o = (ops.slice(gates, 1, part * n, (part + 1) * n) for part in range(4))
    cell = ops.sigmoid(f) * cell + ops.sigmoid(i) * ops.tanh(g)
    return ops.sigmoid(o) * ops.tanh(cell), cell


# ---- Graphs and recommenders ----


@takes("bid")
def feature_interaction(ops: T, embeddings: T) -> T:
    return embeddings @ transposed(ops, embeddings)


@takes("mk", "mk", weight("rk"), weight("kr"), "k")
def cross_layer(ops: T, first: T, x: T, v: T, u: T, bias: T) -> T:
    return first * ops.linear(ops.cast(ops.linear(x, v), x.dtype), u, bias) + x


@takes("vk", Input("mj1", into="v"), "mk", weight("nk"), weight("nk"), "n")
def graph_sage(ops: T, table: T, neighbours: T, own: T, w: T, u: T, bias: T) -> T:
    around = ops.mean(ops.gather(table, [neighbours, ops.iota(table, 1)]), 1)
    return ops.relu(ops.linear(own, w, bias) + ops.linear(ops.cast(around, own.dtype), u))


@takes("hid", Input("hi1", 0.3), Input("h1i", 0.3), "ii")
def graph_attention(ops: T, features: T, source: T, target: T, adjacency: T) -> T:
    e = source + target
    e = ops.where(adjacency > 1, ops.where(e > 0, e, 0.2 * e), -9e15)
    return ops.cast(ops.softmax(e, -1), features.dtype) @ features


LAYERS: dict[str, Layer] = {
    "late-interaction": late_interaction.at(b=32, i=32, p=1000, j=180, d=128),
    "cosine-scores": cosine_scores.at(m=256, n=200000, k=768),
    "splade": splade.at(b=16, i=256, n=30522, k=768),
    "info-nce": info_nce.at(m=4096, n=65536, k=128),
    "patch-embedding": patch_embedding.at(b=128, c=3, y=14, x=14, p=16, n=768),
    "window-attention": window_attention.at(b=2048, h=6, i=49, d=32),
    "text-conditioning": text_conditioning.at(b=16, h=8, i=4096, j=77, d=40),
    "convnext-mlp": convnext_mlp.at(m=200704, n=384, k=96),
    "token-mixing": token_mixing.at(b=128, i=196, n=384, k=768),
    "modulated-mlp": modulated_mlp.at(b=32, i=256, n=4608, k=1152),
    "style-gram": style_gram.at(b=8, c=256, i=16384),
    "mask-head": mask_head.at(b=4, i=100, j=60800, d=256),
    "triangle-update": triangle_update.at(i=384, c=128),
    "outer-product-mean": outer_product_mean.at(s=128, i=256, c=32, n=128),
    "distogram": distogram.at(i=613, n=64, k=128),
    "pair-averaging": pair_averaging.at(i=384, k=128, h=8, e=8192),
    "rbf-product": rbf_product.at(m=20000, n=20000, k=64, r=16),
    "matern-gram": matern_gram.at(m=10000, n=6000, k=32),
    "fourier-features": fourier_features.at(m=100000, n=2048, k=90, r=32),
    "sinkhorn-step": sinkhorn_step.at(m=12000, n=15000, k=50),
    "sigmoid-loss": sigmoid_loss.at(m=8192, k=1152),
    "distillation": distillation.at(m=2048, n=32000, k=1024, l=2048),
    "smoothed-entropy": smoothed_cross_entropy.at(m=4096, n=21841, k=1024),
    "barlow-twins": barlow_twins.at(m=2048, n=8192),
    "radiance-mlp": radiance_mlp.at(m=786432, n=64, k=32, r=3),
    "lstm-cell": lstm_cell.at(m=1024, n=1024, k=512),
    "feature-interaction": feature_interaction.at(b=16384, i=27, d=128),
    "cross-layer": cross_layer.at(m=8192, k=3456, r=512),
    "graph-sage": graph_sage.at(v=500000, m=50000, j=10, n=256, k=100),
    "graph-attention": graph_attention.at(h=8, i=2708, d=64),
}
