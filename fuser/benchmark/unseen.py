"""Layers from yet other fields, which were written later to find what the first sets missed."""

from __future__ import annotations

import math

from torch.nn import functional

from fuser.benchmark.layers import T, scores, transposed
from fuser.benchmark.written import Input, Layer, gain, takes, weight


def _squares(ops: T, x: T) -> T:
    return ops.sum(x * x, -1, keepdim=True)


def _unit(ops: T, x: T) -> T:
    return x / ops.clamp(ops.sqrt(_squares(ops, x)), min=1e-6)


def _distances(ops: T, x: T, y: T) -> T:
    """Squared."""
    return _squares(ops, x) - 2 * (x @ transposed(ops, y)) + transposed(ops, _squares(ops, y))


def _softplus(ops: T, x: T) -> T:
    return ops.relu(x) + ops.log1p(ops.exp(-ops.abs(x)))


def _heads(ops: T, x: T, count: int) -> T:
    return ops.permute(ops.view(x, [*x.shape[:2], count, -1]), [0, 2, 1, 3])


# ---- Retrieval ----


@takes("bik", "bi1", weight("nk"), "n")
def sentence_embedding(ops: T, tokens: T, kept: T, w: T, bias: T) -> T:
    mask = ops.cast(kept > -0.5, tokens.dtype)
    pooled = ops.sum(tokens * mask, 1) / ops.clamp(ops.sum(mask, 1), min=1)
    return _unit(ops, ops.tanh(ops.linear(ops.cast(pooled, tokens.dtype), w, bias)))


@takes(weight("mk"), "nk", Input("n", into="m"))
def hardest_negative(ops: T, queries: T, corpus: T, owners: T) -> T:
    s = ops.linear(queries, corpus)
    return ops.max(ops.where(ops.eq(ops.iota(s, 0), owners), -1e4, s), -1)


@takes("msd", "scd")
def quantiser_tables(ops: T, queries: T, codebooks: T) -> T:
    return ops.permute(_distances(ops, ops.permute(queries, [1, 0, 2]), codebooks), [1, 0, 2])


# ---- Vision ----


@takes("bic", Input("c", 0.3), "c", weight("nc"), "n", "bin")
def response_norm(ops: T, x: T, gamma: T, beta: T, w: T, bias: T, skip: T) -> T:
    energy = ops.sqrt(ops.sum(x * x, 1, keepdim=True))
    x = ops.cast(gamma * x * (energy / ops.mean(energy, -1, keepdim=True)) + beta + x, x.dtype)
    return skip + ops.linear(x, w, bias)


@takes("bci", weight("rc", 8), "r", weight("cr"), "c")
def squeeze_excite(ops: T, x: T, w1: T, b1: T, w2: T, b2: T) -> T:
    hidden = ops.silu(ops.linear(ops.cast(ops.mean(x, -1), x.dtype), w1, b1))
    gate = ops.sigmoid(ops.linear(ops.cast(hidden, x.dtype), w2, b2))
    return x * ops.view(gate, [*gate.shape, 1])


@takes("by2x2c", gain("k"), "k", weight("nk"))
def patch_merging(ops: T, x: T, g: T, b: T, w: T) -> T:
    merged = ops.view(ops.permute(x, [0, 1, 3, 4, 2, 5]), [x.shape[0], -1, w.shape[1]])
    return ops.linear(ops.layer_norm(merged, g, b), w)


@takes("bhci", "bhci", "bhci", gain("h11"))
def channel_attention(ops: T, q: T, k: T, v: T, temperature: T) -> T:
    s = _unit(ops, q) @ transposed(ops, _unit(ops, k)) * temperature
    return ops.cast(ops.softmax(s, -1), v.dtype) @ v


@takes("bci", "bci", "i2")
def flow_matching(ops: T, first: T, second: T, places: T) -> T:
    s = transposed(ops, first) @ second / math.sqrt(first.shape[1])
    return ops.cast(ops.softmax(s, -1), places.dtype) @ places - places


# ---- Audio ----


@takes("mw", weight("fw"), weight("fw"), Input("nf", 0.002, 0.01))
def log_mel(ops: T, frames: T, cosines: T, sines: T, filters: T) -> T:
    power = ops.linear(frames, cosines) ** 2 + ops.linear(frames, sines) ** 2
    return ops.log(ops.clamp(ops.linear(ops.cast(power, frames.dtype), filters), min=1e-5))


@takes("bt1k", "b1uk", weight("nk"), "n")
def transducer_joint(ops: T, encoded: T, predicted: T, w: T, bias: T) -> T:
    logits = ops.linear(ops.tanh(encoded + predicted), w, bias)
    return logits - ops.logsumexp(logits, -1, keepdim=True)


@takes(Input("bic", 0.5), "bic", "bic", weight("cc"), "c")
def speech_attention(ops: T, q: T, k: T, v: T, w: T, bias: T) -> T:
    weights = ops.softmax(scores(ops, _heads(ops, q, 8), _heads(ops, k, 8)), -1)
    mixed = ops.cast(ops.cast(weights, v.dtype) @ _heads(ops, v, 8), v.dtype)
    return ops.linear(ops.view(ops.permute(mixed, [0, 2, 1, 3]), q.shape), w, bias)


@takes("bci", weight("rc"), weight("cr"))
def attentive_pooling(ops: T, x: T, w1: T, w2: T) -> T:
    shares = ops.softmax(w2 @ ops.cast(ops.tanh(w1 @ x), x.dtype), -1)
    mean = ops.sum(shares * x, -1)
    return mean, ops.sqrt(ops.clamp(ops.sum(shares * x * x, -1) - mean * mean, min=1e-4))


# ---- Proteins ----


@takes("iic", gain("c"), "c", weight("nc"), weight("nc"), weight("cn"))
def pair_transition(ops: T, pairs: T, g: T, b: T, gate: T, up: T, down: T) -> T:
    x = ops.layer_norm(pairs, g, b)
    hidden = ops.silu(ops.linear(x, gate)) * ops.linear(x, up)
    return pairs + ops.linear(ops.cast(hidden, pairs.dtype), down)


def _columns_by_sdpa(q: T, k: T, v: T, gate: T) -> T:
    mixed = functional.scaled_dot_product_attention(*(t.permute(1, 2, 0, 3) for t in (q, k, v)))
    return gate.sigmoid() * mixed.permute(2, 0, 1, 3)


@takes(Input("sihd", 0.5), "sihd", "sihd", "sihd", by_sdpa=_columns_by_sdpa)
def column_attention(ops: T, q: T, k: T, v: T, gate: T) -> T:
    q, k, v = (ops.permute(t, [1, 2, 0, 3]) for t in (q, k, v))
    mixed = ops.cast(ops.softmax(scores(ops, q, k), -1), v.dtype) @ v
    return ops.sigmoid(gate) * ops.permute(mixed, [2, 0, 1, 3])


@takes(Input("bhid", 0.5), "bhid", Input("bhip", 0.5), Input("bhip", 0.5), "bhii", "bhie")
def point_attention(ops: T, q: T, k: T, q_points: T, k_points: T, bias: T, v: T) -> T:
    s = scores(ops, q, k) + bias - 0.12 * _distances(ops, q_points, k_points)
    return ops.cast(ops.softmax(s * 3**-0.5, -1), v.dtype) @ v


# ---- Kernel methods ----


@takes(weight("mk"), weight("nk"))
def mean_discrepancy(ops: T, x: T, y: T) -> T:
    d = _distances(ops, x, y)
    return ops.mean(ops.exp(-d / 0.5) + ops.exp(-d / 2) + ops.exp(-d / 8), [0, 1])


@takes("mk", weight("nk"), "n", "1")
def polynomial_svm(ops: T, x: T, supports: T, duals: T, bias: T) -> T:
    return ops.sum((0.5 * ops.linear(x, supports) + 1) ** 3 * duals, -1) + bias


@takes(Input("mk", 0.3))
def student_forces(ops: T, y: T) -> T:
    q = 1 / (1 + _distances(ops, y, y))
    pushes = q * q
    return ops.sum(pushes, -1, keepdim=True) * y - ops.cast(pushes, y.dtype) @ y


# ---- Losses ----


@takes("mk", "nk", Input("m1", into="n"))
def margin_softmax(ops: T, faces: T, centres: T, labels: T) -> T:
    cosines = ops.linear(_unit(ops, faces), _unit(ops, centres))
    is_label = ops.eq(ops.iota(cosines, 1), labels)
    logits = 30 * ops.where(is_label, cosines - 0.35, cosines)
    return ops.logsumexp(logits, -1) - ops.sum(ops.where(is_label, logits, 0.0), -1)


@takes("mk", weight("nk"), "n", "mn")
def focal_loss(ops: T, x: T, w: T, bias: T, targets: T) -> T:
    logits = ops.linear(x, w, bias)
    against = ops.where(targets > 2, -logits, logits)
    return ops.sum(ops.sigmoid(against) ** 2 * _softplus(ops, against), -1)


@takes("bik", weight("nk"), "n", "bin", "bi")
def masked_reconstruction(ops: T, hidden: T, w: T, bias: T, patches: T, noise: T) -> T:
    errors = ops.mean((ops.linear(hidden, w, bias) - ops.layer_norm(patches)) ** 2, -1)
    return ops.mean(ops.where(noise > -0.67, errors, 0.0), [0, 1])


# ---- Graphs and recommenders ----


@takes("vk", Input("e1", into="v"), Input("e1", into="v"), weight("nk"), weight("nk"), "n")
def edge_messages(ops: T, nodes: T, sources: T, targets: T, w: T, u: T, bias: T) -> T:
    own, other = (ops.gather(nodes, [ends, ops.iota(nodes, 1)]) for ends in (sources, targets))
    return ops.silu(ops.linear(own, w, bias) + ops.linear(other - own, u))


@takes("bic", weight("nc"), "bii")
def graph_pooling(ops: T, x: T, w: T, adjacency: T) -> T:
    shares = ops.cast(ops.softmax(ops.linear(x, w), -1), x.dtype)
    spread = ops.cast(adjacency @ shares, x.dtype)
    return transposed(ops, shares) @ x, transposed(ops, shares) @ spread


@takes("bjd", "b1d", weight("nd"), weight("nd"), "n", weight("n"))
def interest_pooling(ops: T, history: T, item: T, w: T, u: T, bias: T, v: T) -> T:
    hidden = ops.sigmoid(ops.linear(history * item, w, bias) + ops.linear(history - item, u))
    return ops.sum(ops.sum(hidden * v, -1, keepdim=True) * history, 1)


@takes(Input("bhid", 0.3), "bhid", "bhie", "bhie")
def sequential_transducer(ops: T, q: T, k: T, v: T, gate: T) -> T:
    s = q @ transposed(ops, k)
    weights = ops.where(ops.iota(s, 3) <= ops.iota(s, 2), ops.silu(s) / s.shape[-1], 0.0)
    return ops.layer_norm(ops.cast(weights, v.dtype) @ v) * gate


# ---- State spaces ----


@takes("b1in", weight("b1in"), Input("bhi1", 0.3), "bhip")
def chunk_scan(ops: T, c: T, b: T, decays: T, x: T) -> T:
    s = (c @ transposed(ops, b)) * ops.exp(decays - transposed(ops, decays))
    return ops.cast(ops.where(ops.iota(s, 2) >= ops.iota(s, 3), s, 0.0), x.dtype) @ x


@takes("bhpn", "bhp1", Input("bh11", 0.3), "b11n", "b11n")
def state_step(ops: T, state: T, x: T, step: T, b: T, c: T) -> T:
    step = _softplus(ops, step)
    state = state * ops.exp(-step) + step * x * b
    return ops.sum(state * c, -1), state


@takes("mk", weight("rk"), weight("kr"), "k")
def selective_steps(ops: T, x: T, down: T, up: T, bias: T) -> T:
    return _softplus(ops, ops.linear(ops.cast(ops.linear(x, down), x.dtype), up, bias)) * x


# ---- Small networks ----


@takes("mk", weight("nk"), "n", weight("nn"), "n", weight("rn"), weight("1n"))
def actor_critic(ops: T, x: T, w1: T, b1: T, w2: T, b2: T, actor: T, critic: T) -> T:
    for w, bias in ((w1, b1), (w2, b2)):
        x = ops.cast(ops.tanh(ops.linear(x, w, bias)), x.dtype)
    return ops.softmax(ops.linear(x, actor), -1), ops.linear(x, critic)


@takes("mk", weight("nk"), "n", weight("kn"), "k", gain("k"), "k")
def bottleneck_adapter(ops: T, x: T, down: T, b1: T, up: T, b2: T, g: T, b: T) -> T:
    hidden = ops.cast(ops.gelu(ops.linear(x, down, b1)), x.dtype)
    return ops.layer_norm(x + ops.linear(hidden, up, b2), g, b)


LAYERS: dict[str, Layer] = {
    "sentence-embedding": sentence_embedding.at(b=512, i=128, k=768, n=512),
    "hardest-negative": hardest_negative.at(m=2048, n=100000, k=384),
    "quantiser-tables": quantiser_tables.at(m=10000, s=32, c=256, d=24),
    "response-norm": response_norm.at(b=64, i=784, c=768, n=192),
    "squeeze-excite": squeeze_excite.at(b=128, c=672, i=196, r=28),
    "patch-merging": patch_merging.at(b=128, y=28, x=28, c=96, k=384, n=192),
    "channel-attention": channel_attention.at(b=8, h=4, c=48, i=16384),
    "flow-matching": flow_matching.at(b=8, c=128, i=4800),
    "log-mel": log_mel.at(m=96000, w=400, f=201, n=80),
    "transducer-joint": transducer_joint.at(b=8, t=250, u=60, k=640, n=1025),
    "speech-attention": speech_attention.at(b=16, i=1500, c=512),
    "attentive-pooling": attentive_pooling.at(b=128, c=1536, i=200, r=128),
    "pair-transition": pair_transition.at(i=448, c=128, n=512),
    "column-attention": column_attention.at(s=512, i=256, h=8, d=32),
    "point-attention": point_attention.at(b=8, h=12, i=512, d=16, p=12, e=40),
    "mean-discrepancy": mean_discrepancy.at(m=10000, n=10000, k=256),
    "polynomial-svm": polynomial_svm.at(m=10000, n=14000, k=784),
    "student-forces": student_forces.at(m=20000, k=16),
    "margin-softmax": margin_softmax.at(m=512, n=93431, k=512),
    "focal-loss": focal_loss.at(m=65536, n=1203, k=256),
    "masked-reconstruction": masked_reconstruction.at(b=256, i=196, k=512, n=768),
    "edge-messages": edge_messages.at(v=100000, e=600000, k=128, n=128),
    "graph-pooling": graph_pooling.at(b=128, i=500, c=64, n=100),
    "interest-pooling": interest_pooling.at(b=4096, j=100, d=64, n=80),
    "sequential-transducer": sequential_transducer.at(b=32, h=4, i=2048, d=64, e=64),
    "chunk-scan": chunk_scan.at(b=64, h=32, i=256, n=128, p=64),
    "state-step": state_step.at(b=64, h=80, p=64, n=128),
    "selective-steps": selective_steps.at(m=16384, k=3072, r=96),
    "actor-critic": actor_critic.at(m=131072, k=376, n=256, r=17),
    "bottleneck-adapter": bottleneck_adapter.at(m=32768, k=1024, n=64),
}
