"""Contests of matmuls, of fusions around them, and of kernels that only move memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import fuser
from fuser import ops
from fuser.benchmark.contest import Contenders, Contest
from fuser.benchmark.setting import Setting
from fuser.benchmark.timing import host_times


def matmul(
    setting: Setting, m: int, n: int, k: int, layout: str = "TN", autotune: bool = False
) -> Contest:
    """A is stored as [M, K] if T, else [K, M]; B as [K, N] if T, else [N, K]."""
    a = setting.randn(m, k) if layout[0] == "T" else setting.randn(k, m).T
    b = setting.randn(k, n) if layout[1] == "T" else setting.randn(n, k).T
    ours = partial(fuser.matmul, arch=setting.arch, autotune=autotune)
    return Contest(
        {"fuser": lambda: ours(a, b)},
        {"cuBLAS": lambda: torch.matmul(a, b)},
        lambda: a.float() @ b.float(),
        flop=2 * m * n * k,
    )


def matmul_on_the_host(setting: Setting) -> Contest:
    contest = matmul(setting, 128, 128, 128)
    peers = {"torch": contest.peers["cuBLAS"]}
    return Contest(contest.ours, peers, contest.expected, timer=host_times)


def _fused(
    setting: Setting,
    inputs: Sequence[torch.Tensor],
    define: Callable[..., Any],
    eager: Callable[..., torch.Tensor],
    peers: Contenders | None = None,
    **work: Any,
) -> Contest:
    """The first input may have any number of rows. Other extents are a model's, so fixed."""
    fusion = fuser.Fusion()
    shapes = [(None, *inputs[0].shape[1:]), *(t.shape for t in inputs[1:])]
    tensors = [fusion.input(shape, t.dtype) for shape, t in zip(shapes, inputs, strict=True)]
    fusion.output(ops.cast(define(*tensors), setting.dtype))
    peers = {"eager": partial(eager, *inputs), **(peers or {})}
    if setting.with_inductor:
        compiled = torch.compile(eager, mode="max-autotune-no-cudagraphs", dynamic=False)
        peers["Inductor"] = partial(compiled, *inputs)
    ours: Contenders = {"fuser": partial(fuser.compile(fusion, arch=setting.arch), *inputs)}
    return Contest(ours, peers, lambda: eager(*(t.float() for t in inputs)), **work)


def bias_gelu(setting: Setting, m: int, n: int, k: int) -> Contest:
    x, w, bias = inputs = setting.randn(m, k), setting.weights(n, k), setting.randn(n)
    return _fused(
        setting,
        inputs,
        lambda x, w, bias: ops.gelu(ops.linear(x, w, bias), "tanh"),
        lambda x, w, bias: functional.gelu(functional.linear(x, w, bias), approximate="tanh"),
        {"cuBLASLt": lambda: torch._addmm_activation(bias, x, w.T, use_gelu=True)},
        flop=2 * m * n * k,
    )


def swiglu(setting: Setting, m: int, n: int, k: int) -> Contest:
    return _fused(
        setting,
        (setting.randn(m, k), setting.weights(n, k), setting.weights(n, k)),
        lambda x, gate, up: ops.silu(ops.linear(x, gate)) * ops.linear(x, up),
        lambda x, gate, up: functional.silu(x @ gate.T) * (x @ up.T),
        flop=4 * m * n * k,
    )


def chain(setting: Setting, m: int, width: int, middle: int) -> Contest:
    weights = setting.weights(middle, width), setting.weights(width, middle)
    return _fused(
        setting,
        (setting.randn(m, width), *weights),
        lambda x, w1, w2: ops.linear(ops.cast(ops.relu(ops.linear(x, w1)), x.dtype), w2),
        lambda x, w1, w2: torch.relu(x @ w1.T) @ w2.T,
        flop=4 * m * width * middle,
    )


def int8_weights(setting: Setting, m: int, n: int, k: int) -> Contest:
    weights = (setting.randn(n, k) * 20).to(torch.int8)
    return _fused(
        setting,
        (setting.randn(m, k), weights, setting.randn(n)),
        lambda x, w, scale: ops.linear(x, ops.cast(w, x.dtype)) * scale,
        lambda x, w, scale: x @ w.to(x.dtype).T * scale,
        flop=2 * m * n * k,
    )


def prologue(setting: Setting, name: str, m: int, n: int, k: int) -> Contest:
    """One of the STREAMING functions, in front of a product."""
    ours, eager = STREAMING[name]
    return _fused(
        setting,
        (setting.randn(m, k), setting.randn(k), setting.weights(n, k)),
        lambda x, gain, w: ops.linear(ours(x, gain, gain), w),
        lambda x, gain, w: eager(x, gain, gain) @ w.T,
        flop=2 * m * n * k,
    )


# Each takes x and two vectors: (the fusion, the same in torch).
STREAMING: dict[str, tuple[Callable[..., Any], Callable[..., torch.Tensor]]] = {
    "scale-shift": (lambda x, w, b: x * w + b, lambda x, w, b: torch.addcmul(b, x, w)),
    "gelu": (
        lambda x, w, b: ops.gelu(x, "tanh"),
        lambda x, w, b: functional.gelu(x, approximate="tanh"),
    ),
    "softmax": (lambda x, w, b: ops.softmax(x, -1), lambda x, w, b: x.softmax(-1)),
    "rms-norm": (
        lambda x, w, b: ops.rms_norm(x, w, 1e-6),
        lambda x, w, b: functional.rms_norm(x, w.shape, w, 1e-6),
    ),
    "layer-norm": (ops.layer_norm, lambda x, w, b: functional.layer_norm(x, w.shape, w, b)),
}


def streaming(setting: Setting, name: str, rows: int, columns: int) -> Contest:
    inputs = setting.randn(rows, columns), setting.randn(columns), setting.randn(columns)
    return _fused(setting, inputs, *STREAMING[name], traffic=2 * inputs[0].nbytes)
