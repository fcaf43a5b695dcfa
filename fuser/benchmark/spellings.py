"""Attention written with `ops` in several ways, each against `fuser.attention`."""

from __future__ import annotations

import math
from functools import partial

import torch

import fuser
from fuser.benchmark.contest import Contenders, Contest
from fuser.benchmark.layers import T, scores, transposed
from fuser.benchmark.setting import Setting
from fuser.benchmark.written import Function, Layer, takes


def _softmax(ops: T, q: T, k: T, v: T, masked: Function) -> T:
    return ops.cast(ops.softmax(masked(scores(ops, q, k)), -1), v.dtype) @ v


def _exp2(ops: T, q: T, k: T, v: T, masked: Function) -> T:
    s = masked(q @ transposed(ops, k) * (math.log2(math.e) / math.sqrt(q.shape[-1])))
    p = ops.exp2(s - ops.max(s, -1, keepdim=True))
    return ops.cast(p / ops.sum(p, -1, keepdim=True), v.dtype) @ v


def _divided_last(ops: T, q: T, k: T, v: T, masked: Function) -> T:
    s = masked(q @ transposed(ops, k))
    p = ops.exp((s - ops.max(s, -1, keepdim=True)) / math.sqrt(q.shape[-1]))
    return (ops.cast(p, v.dtype) @ v) / ops.sum(p, -1, keepdim=True)


def _logsumexp(ops: T, q: T, k: T, v: T, masked: Function) -> T:
    s = masked(scores(ops, q, k))
    return ops.cast(ops.exp(s - ops.logsumexp(s, -1, keepdim=True)), v.dtype) @ v


def _layer(spelling: Function, is_causal: bool) -> Layer:
    @takes("bid", "bjd", "bjd")
    def attention(ops: T, q: T, k: T, v: T) -> T:
        def masked(s: T) -> T:
            return ops.where(ops.iota(s, 2) <= ops.iota(s, 1), s, -math.inf) if is_causal else s

        return spelling(ops, q, k, v, masked)

    return attention


_SPELLINGS = {
    "softmax": _softmax,
    "exp2": _exp2,
    "divided-last": _divided_last,
    "logsumexp": _logsumexp,
}
_SIZES = {
    "full": {"b": 32, "i": 4096, "j": 4096, "d": 128},
    "causal": {"b": 32, "i": 4096, "j": 4096, "d": 128},
    "decode": {"b": 8, "i": 4, "j": 32768, "d": 128},
}
LAYERS: dict[str, Layer] = {
    f"{work}-{name}": _layer(spelling, work == "causal").at(**sizes)
    for work, sizes in _SIZES.items()
    for name, spelling in _SPELLINGS.items()
}


def contest(setting: Setting, layer: Layer, is_causal: bool) -> Contest:
    def peers(*operands: torch.Tensor) -> Contenders:
        q, k, v = (x[:, None] for x in operands)
        attend = partial(fuser.attention, q, k, v, is_causal=is_causal, arch=setting.arch)
        return {"fuser.attention": lambda: attend()[:, 0]}

    return layer.contest(setting, peers)
