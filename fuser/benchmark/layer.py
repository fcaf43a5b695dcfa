"""A whole transformer layer in plain torch, under torch.compile with and without fuser."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from fuser.benchmark.contest import Contest
from fuser.benchmark.setting import Setting


class Sizes(NamedTuple):
    """Llama 3's, with 8 billion parameters."""

    heads: int = 32
    key_heads: int = 8
    head_size: int = 128
    hidden: int = 14336


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def _causal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def _soft_capped(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    s = 50 * torch.tanh(q @ k.mT / math.sqrt(q.shape[-1]) / 50)
    visible = torch.ones(s.shape[-2:], dtype=torch.bool, device=s.device).tril()
    return s.masked_fill(~visible, -math.inf).softmax(-1) @ v


def _by_key_head(attend: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """For the reference, whose float32 scores would not fit in memory all at once."""
    parts = zip(*(t.chunk(k.shape[1], 1) for t in (q, k, v)), strict=True)
    return torch.cat([attend(*part) for part in parts], 1)


def _layer(attend: Any, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
    cos, sin, first_gain, second_gain, *projections, out, gate, up, down = parameters
    h = functional.rms_norm(x, first_gain.shape, first_gain, 1e-5)
    q, k, v = (
        functional.linear(h, w).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2)
        for w in projections
    )
    mixed = attend(_rotated(q, cos, sin), _rotated(k, cos, sin), v).transpose(1, 2).flatten(2)
    x = x + functional.linear(mixed, out)
    h = functional.rms_norm(x, second_gain.shape, second_gain, 1e-5)
    h = functional.silu(functional.linear(h, gate)) * functional.linear(h, up)
    return x + functional.linear(h, down)


def llama(
    setting: Setting, tokens: int, is_soft_capped: bool, sizes: Sizes | None = None
) -> Contest:
    heads, key_heads, head_size, hidden = sizes or Sizes()
    width, shared = heads * head_size, key_heads * head_size
    shapes = [(width, width), (shared, width), (shared, width), (width, width)]
    shapes += [(hidden, width), (hidden, width), (width, hidden)]
    angles = setting.randn(tokens, head_size // 2).repeat(1, 2)
    inputs = [setting.randn(1, tokens, width), angles.cos(), angles.sin()]
    inputs += [1 + 0.1 * setting.randn(width) for _ in range(2)]
    inputs += [setting.weights(*shape) for shape in shapes]
    attend = _soft_capped if is_soft_capped else _causal
    return Contest(
        {"fuser": partial(setting.compiled(_layer), attend, *inputs)},
        {"torch.compile": partial(torch.compile(_layer, dynamic=False), attend, *inputs)},
        lambda: _layer(partial(_by_key_head, attend), *(t.float() for t in inputs)),
        flop=2 * tokens * (sum(map(math.prod, shapes)) + tokens * width),
    )
