"""Layers that a user writes, forward and backward, against torch's best way to train them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fuser
from fuser.benchmark.contest import Contest, as_rows, leaf_gradients
from fuser.benchmark.setting import Setting

Function = Callable[..., torch.Tensor]
Shape = tuple[int, int, int, int]


def _contest(
    ours: Function, peers: dict[str, Function], plain: Function, tensors: Sequence[torch.Tensor]
) -> Contest:
    """The last tensor is the result's gradient. Each gradient is checked as one row."""
    return Contest(
        {"fuser": partial(leaf_gradients, ours, *tensors)},
        {name: partial(leaf_gradients, peer, *tensors) for name, peer in peers.items()},
        lambda: as_rows(leaf_gradients(plain, *(x.float() for x in tensors))),
        as_tensor=as_rows,
    )


def _against_inductor(setting: Setting, layer: Function, *tensors: torch.Tensor) -> Contest:
    ours = fuser.fuse(layer, arch=setting.arch)
    return _contest(ours, {"torch.compile": torch.compile(layer)}, layer, tensors)


def _causal(q: Any, k: Any, v: Any, bias: Any = None) -> torch.Tensor:
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = scores if bias is None else scores + bias
    is_visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    return scores.masked_fill(~is_visible, -math.inf).softmax(-1) @ v


def written_attention(setting: Setting, shape: Shape = (4, 16, 4096, 128)) -> Contest:
    peers: dict[str, Function] = {
        "fuser.attention": partial(fuser.attention, is_causal=True, arch=setting.arch)
    }
    tensors = [setting.randn(*shape) for _ in range(4)]
    return _contest(fuser.fuse(_causal, arch=setting.arch), peers, _causal, tensors)


def sigmoid_attention(setting: Setting, shape: Shape = (2, 16, 4096, 128)) -> Contest:
    def attend(q: Any, k: Any, v: Any) -> torch.Tensor:
        return torch.sigmoid(q @ k.mT * shape[3] ** -0.5 - math.log(shape[2])) @ v

    return _against_inductor(setting, attend, *(setting.randn(*shape) for _ in range(4)))


def relative_bias(setting: Setting, shape: Shape = (2, 16, 4096, 128)) -> Contest:
    """Causal. With its default of three stages, FlexAttention's backward does not fit an H100."""
    _, heads, length, _ = shape
    positions, flex = torch.arange(length, device=setting.device), torch.compile(flex_attention)
    mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, length, length, setting.device)

    def by_mod(attend: Function, q: Any, k: Any, v: Any, table: Any) -> torch.Tensor:
        return attend(q, k, v, score_mod=lambda s, b, h, i, j: s + table[h, i - j + length])

    def plain(q: Any, k: Any, v: Any, table: Any) -> torch.Tensor:
        return _causal(q, k, v, table[:, positions[:, None] - positions + length])

    ours = partial(fuser.attention, is_causal=True, arch=setting.arch)
    peer: Any = partial(flex, block_mask=mask, kernel_options={"num_stages": 2})
    q, k, v, seed = (setting.randn(*shape) for _ in range(4))
    tensors = q, k, v, setting.randn(heads, 2 * length).float(), seed
    return _contest(partial(by_mod, ours), {"FlexAttention": partial(by_mod, peer)}, plain, tensors)


def gated_block(setting: Setting, rows: int = 8192, size: int = 4096, wide: int = 14336) -> Contest:
    def block(x: Any, gain: Any, gate: Any, up: Any, down: Any) -> torch.Tensor:
        normed = functional.rms_norm(x, (size,), gain, 1e-6)
        hidden = functional.silu(functional.linear(normed, gate)) * functional.linear(normed, up)
        return functional.linear(hidden, down) + x

    x, seed = setting.randn(rows, size), setting.randn(rows, size)
    weights = (setting.randn(n, k) / k**0.5 for n, k in ((wide, size), (wide, size), (size, wide)))
    return _against_inductor(setting, block, x, setting.randn(size) / 10 + 1, *weights, seed)


def cross_entropy(
    setting: Setting, reduction: str, tokens: int = 8192, classes: int = 128256, size: int = 4096
) -> Contest:
    target = torch.randint(classes, [tokens], device=setting.device)

    def plain(x: Any, weight: Any) -> torch.Tensor:
        logits = functional.linear(x, weight).float()
        return functional.cross_entropy(logits, target, reduction=reduction)

    ours = partial(fuser.linear_cross_entropy, target=target, reduction=reduction)
    seed = torch.ones([tokens] if reduction == "none" else [], device=setting.device)
    tensors = setting.randn(tokens, size), setting.randn(classes, size) / size**0.5, seed
    contest = _contest(ours, {"torch.compile": torch.compile(plain)}, plain, tensors)
    return replace(contest, shows_peaks=True)


CONTESTS: dict[str, Callable[[Setting], Contest]] = {
    "written-attention": written_attention,
    "sigmoid-attention": sigmoid_attention,
    "relative-bias": relative_bias,
    "gated-block": gated_block,
    "cross-entropy-mean": partial(cross_entropy, reduction="mean"),
    "cross-entropy-each": partial(cross_entropy, reduction="none"),
}
