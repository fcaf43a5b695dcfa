"""Contests of attention: against cuDNN and FlashAttention-2, and its variants against Flex."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fuser
from fuser.benchmark.contest import Contenders, Contest
from fuser.benchmark.results import Result
from fuser.benchmark.setting import Setting
from fuser.benchmark.timing import host_times, race

BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
_SCORES_AT_ONCE = 2**27

Mod = Callable[..., torch.Tensor]
Operands = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _causal(b: Any, h: Any, i: Any, j: Any) -> torch.Tensor:
    return j <= i


def _expected(
    operands: Operands, score_mod: Mod | None = None, mask_mod: Mod | None = None
) -> torch.Tensor:
    """In float32, a head and some rows at a time."""
    q, k, v = operands
    batch, heads, length, depth = q.shape
    out = torch.empty(q.shape, device=q.device)
    j = torch.arange(k.shape[2], device=q.device)
    step = max(1, _SCORES_AT_ONCE // (batch * len(j)))
    for h in range(heads):
        keys, values = (t[:, h * k.shape[1] // heads].float() for t in (k, v))
        for start in range(0, length, step):
            rows = slice(start, start + step)
            i = torch.arange(length, device=q.device)[rows, None]
            s = (q[:, h, rows].float() / math.sqrt(depth)) @ keys.mT
            s = score_mod(s, None, h, i, j) if score_mod else s
            s = s.masked_fill_(~mask_mod(None, h, i, j), -math.inf) if mask_mod else s
            out[:, h, rows] = s.softmax(-1) @ values
    return out


def by_backend(name: str, function: Callable[..., Any] = sdpa) -> Callable[..., Any]:
    return sdpa_kernel(BACKENDS[name])(function)  # as a decorator, it is entered at every call


def torch_peers(operands: Operands, names: tuple[str, ...], **options: Any) -> Contenders:
    return {name: partial(by_backend(name), *operands, **options) for name in names}


def _operands(setting: Setting, *shape: int) -> Operands:
    return setting.randn(*shape), setting.randn(*shape), setting.randn(*shape)


def plain(
    setting: Setting,
    shape: tuple[int, ...],
    is_causal: bool,
    peers: tuple[str, ...] = (*BACKENDS,),
) -> Contest:
    operands = _operands(setting, *shape)
    return Contest(
        {"fuser": partial(fuser.attention, *operands, is_causal=is_causal, arch=setting.arch)},
        torch_peers(operands, peers, is_causal=is_causal),
        partial(_expected, operands, mask_mod=_causal if is_causal else None),
        flop=4 * math.prod(shape) * shape[2] / (1 + is_causal),
    )


def on_the_host(setting: Setting) -> Contest:
    operands = _operands(setting, 1, 2, 128, 64)
    return Contest(
        {"fuser": partial(fuser.attention, *operands, arch=setting.arch)},
        {"torch": partial(sdpa, *operands)},
        partial(_expected, operands),
        timer=host_times,
    )


def decode(setting: Setting, batch: int, keys: int) -> Contest:
    k, v = setting.randn(batch, 8, keys, 128), setting.randn(batch, 8, keys, 128)
    operands = setting.randn(batch, 32, 1, 128), k, v
    return Contest(
        {"fuser": partial(fuser.attention, *operands, enable_gqa=True, arch=setting.arch)},
        torch_peers(operands, (*BACKENDS,), enable_gqa=True),
        partial(_expected, operands),
    )


VARIANTS = ("plain", "softcap", "alibi", "window")


def variant(setting: Setting, name: str, shape: tuple[int, ...], window: int = 1024) -> Contest:
    """A causal variant, asked for by option and by score_mod and mask_mod."""
    operands, heads = _operands(setting, *shape), shape[1]
    slopes = torch.exp2(-8 / heads * torch.arange(1, heads + 1, device=setting.device))
    ways: dict[str, tuple[dict[str, Any], Mod | None, Mod]] = {
        "plain": ({}, None, _causal),
        "softcap": ({"softcap": 30.0}, lambda s, b, h, i, j: 30 * torch.tanh(s / 30), _causal),
        "alibi": ({"alibi_slopes": slopes}, lambda s, b, h, i, j: s + slopes[h] * (j - i), _causal),
        "window": ({"window": (window, 0)}, None, lambda b, h, i, j: (j <= i) & (i - j <= window)),
    }
    options, score_mod, mask_mod = ways[name]
    attend = partial(fuser.attention, *operands, arch=setting.arch)
    return Contest(
        {
            "fuser": partial(attend, is_causal=True, **options),
            "fuser by mods": partial(attend, score_mod=score_mod, mask_mod=mask_mod),
        },
        {"FlexAttention": _flex(operands, score_mod, mask_mod)},
        partial(_expected, operands, score_mod, mask_mod),
    )


def masked(setting: Setting, shape: tuple[int, ...], is_boolean: bool) -> Contest:
    """A dense mask in memory, shared by the batch: a bias, or booleans that hide no whole tile."""
    operands, bias = _operands(setting, *shape), setting.randn(1, shape[1], shape[2], shape[2])
    mask = bias > -1 if is_boolean else bias

    def score_mod(s: torch.Tensor, b: Any, h: int, i: Any, j: Any) -> torch.Tensor:
        return s.where(mask[0, h, i, j], -math.inf) if is_boolean else s + mask[0, h, i, j]

    return Contest(
        {"fuser": partial(fuser.attention, *operands, mask, arch=setting.arch)},
        torch_peers(operands, ("cuDNN",), attn_mask=mask),
        partial(_expected, operands, score_mod),
    )


def documents(setting: Setting, shape: tuple[int, ...], length: int) -> Contest:
    operands = _operands(setting, *shape)
    document = torch.arange(shape[2], device=setting.device) // length

    def mask_mod(b: Any, h: Any, i: Any, j: Any) -> torch.Tensor:
        return (j <= i) & (document[i] == document[j])

    return Contest(
        {"fuser": partial(fuser.attention, *operands, mask_mod=mask_mod, arch=setting.arch)},
        {"FlexAttention": _flex(operands, None, mask_mod)},
        partial(_expected, operands, None, mask_mod),
    )


def dropout(setting: Setting, shape: tuple[int, ...]) -> Contest:
    """With flat scores and values near 1, a long row's result hardly depends on what is dropped."""
    q, k, v = _operands(setting, *shape)
    operands = q / 4, k, v / 8 + 1
    return Contest(
        {"fuser": partial(fuser.attention, *operands, dropout_p=0.1, arch=setting.arch)},
        torch_peers(operands, (*BACKENDS,), dropout_p=0.1),
        partial(_expected, operands),
    )


def _flex(operands: Operands, score_mod: Mod | None, mask_mod: Mod) -> Callable[[], Any]:
    # Imported here because it loads torch's compiler, which takes seconds.
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length = operands[0].shape[2]
    blocks = create_block_mask(mask_mod, None, None, length, length, device=operands[0].device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return partial(compiled, *operands, score_mod=score_mod, block_mask=blocks)


def growth(setting: Setting, length: int) -> Result:
    """Peak memory beyond the inputs and the output, and time, at a length and at ten times it."""
    parts = []
    times: dict[str, float] = {}
    for size in (length, 10 * length):
        contest = plain(setting, (1, 16, size, 128), is_causal=False)
        if (checked := contest.check()).has_failed:
            return checked
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        output_bytes = contest.ours["fuser"]().nbytes
        extra = torch.cuda.max_memory_allocated() - before - output_bytes
        times |= race({f"{size} keys": contest.ours["fuser"]}, rounds=1)
        parts.append(f"{size} keys: {extra} extra bytes, {times[f'{size} keys']:.0f} µs")
    short, long = times.values()
    parts.append(f"{long / short:.0f} times as long for 100 times the arithmetic")
    return Result("; ".join(parts))
