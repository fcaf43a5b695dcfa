"""Contests whose lengths only the device knows: packed sequences and grouped products."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import fuser
from fuser import ops
from fuser.benchmark.contest import Contest
from fuser.benchmark.setting import Setting


def _offsets(setting: Setting, count: int, total: int) -> torch.Tensor:
    """From 0 to the total. The longest stretch is up to five times the shortest."""
    shares = (torch.rand(count, generator=torch.Generator().manual_seed(0)) + 0.25).cumsum(0)
    ends = (shares / shares[-1] * total).round()
    return functional.pad(ends, (1, 0)).to(setting.device, torch.int32)


def _stretches(offsets: torch.Tensor) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))


def packed(setting: Setting, sequences: int, total: int, heads: int = 16) -> Contest:
    q, k, v = (setting.randn(total, heads, 128) for _ in range(3))
    offsets = _offsets(setting, sequences, total)
    longest = int(offsets.diff().max())

    def flash() -> torch.Tensor:
        lengths = offsets, offsets, longest, longest
        return torch.ops.aten._flash_attention_forward(q, k, v, *lengths, 0.0, True, False)[0]

    def alone(rows: slice) -> torch.Tensor:
        a, b, c = (x[rows].transpose(0, 1).float() for x in (q, k, v))
        return functional.scaled_dot_product_attention(a, b, c, is_causal=True).transpose(0, 1)

    options: dict[str, Any] = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "is_causal": True}
    return Contest(
        {"fuser": partial(fuser.attention, q, k, v, arch=setting.arch, **options)},
        {"flash": flash},
        lambda: torch.cat([*map(alone, _stretches(offsets))]),
        flop=2 * heads * 128 * float(offsets.diff().double().square().sum()),
    )


def _one_by_one(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return torch.cat([a[rows].float() @ b[g].float() for g, rows in enumerate(_stretches(offsets))])


def grouped(setting: Setting, groups: int, m: int, n: int, k: int) -> Contest:
    a, b = setting.randn(m, k), setting.weights(groups, n, k).mT
    offsets = _offsets(setting, groups, m)
    ends = offsets[1:].clone()
    return Contest(
        {"fuser": partial(fuser.grouped_matmul, a, b, ends, arch=setting.arch)},
        {"grouped_mm": partial(torch._grouped_mm, a, b, ends)},
        partial(_one_by_one, a, b, offsets),
        flop=2 * m * n * k,
    )


def weight_gradient(setting: Setting, groups: int, m: int, n: int, k: int) -> Contest:
    """The peer needs groups of a multiple of 8 rows."""
    a, grad = setting.randn(m, k), setting.randn(m, n)
    offsets = _offsets(setting, groups, m // 8) * 8
    ends = offsets[1:].clone()

    @fuser.fuse(arch=setting.arch)
    def ours(a: Any, grad: Any, cuts: Any) -> Any:
        return (ops.segments(a, cuts).mT @ ops.segments(grad, cuts)).to(setting.dtype)

    return Contest(
        {"fuser": partial(ours, a, grad, ends[:-1])},
        {"grouped_mm": partial(torch._grouped_mm, a.T, grad, ends)},
        lambda: torch.stack(
            [a[rows].T.float() @ grad[rows].float() for rows in _stretches(offsets)]
        ),
        flop=2 * m * n * k,
    )


def experts(
    setting: Setting, groups: int, tokens: int, chosen: int, hidden: int, k: int
) -> Contest:
    """From the tokens to each chosen expert's weighted result."""
    x, rows = setting.randn(tokens, k), tokens * chosen
    gate, up = (setting.weights(groups, hidden, k).mT for _ in range(2))
    down, offsets = setting.weights(groups, k, hidden).mT, _offsets(setting, groups, rows)
    order, weights = torch.randperm(rows, device=x.device) // chosen, setting.randn(rows, 1)
    inputs = x, order.int(), gate, up, down, weights

    def layer(product: Any, *given: Any) -> Any:
        x, order, gate, up, down, weights, ends = given
        routed = x[order]
        gated = functional.silu(product(routed, gate, ends)) * product(routed, up, ends)
        return (product(gated.to(x.dtype), down, ends) * weights).to(x.dtype)

    ours = fuser.fuse(lambda *given: layer(ops.grouped_matmul, *given), arch=setting.arch)
    ends = offsets[1:].clone()
    return Contest(
        {"fuser": partial(ours, *inputs, ends)},
        {"grouped_mm": partial(layer, torch._grouped_mm, *inputs, ends)},
        lambda: layer(_one_by_one, *inputs, offsets).float(),
        flop=6 * rows * hidden * k,
    )
