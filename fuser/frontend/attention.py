"""fuser.attention: its options become the arguments of a fusion, or a part of its key."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch

from fuser.arch.targets import target_named
from fuser.errors import InputError
from fuser.frontend.attention_fusion import LEAST_FACTOR, Argument, Variant, attention_fusion
from fuser.frontend.attention_shapes import arrange
from fuser.frontend.batches import Shape
from fuser.frontend.checks import check_tensor
from fuser.frontend.tracing import Trace, trace
from fuser.ir.fusion import DTYPES, HALF_TYPES
from fuser.runtime.program import Program, compile

_REAL_TYPES = (torch.float32, *HALF_TYPES)
_CAPTURED_TYPES = (torch.float32, *(dtype for dtype in DTYPES if dtype is not torch.float32))
_GREATEST_FLOAT = torch.finfo(torch.float32).max

Arguments = dict[Argument, Any]


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    align: str = "top_left",
    window: tuple[int | None, int | None] | None = None,
    sink_tokens: int = 0,
    sink_logits: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    softcap: float | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    kv_lengths: torch.Tensor | None = None,
    return_lse: bool = False,
    arch: str | None = None,
) -> Any:
    """softmax(scale * query @ key.mT) @ value, for [..., heads, length, head size] operands.

    The options up to `enable_gqa` are those of torch's scaled_dot_product_attention, and every
    option combines with every other; docs/attention.md defines them. A row that sees no key gives
    0. With `return_lse` the result is a pair: the output, and each row's float32 log-sum-exp.
    """
    check_tensor("query", query, HALF_TYPES)
    tensors = {"query": query}
    for name, tensor, dtypes in (
        ("key", key, (query.dtype,)),
        ("value", value, (query.dtype,)),
        ("attn_mask", attn_mask, (torch.bool, *_REAL_TYPES)),
        ("alibi_slopes", alibi_slopes, _REAL_TYPES),
        ("sink_logits", sink_logits, _REAL_TYPES),
        ("kv_lengths", kv_lengths, (torch.int32,)),
    ):
        if tensor is not None or name in ("key", "value"):
            tensors[name] = check_tensor(name, tensor, dtypes)
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        raise InputError(
            "Packed sequences (cu_seqlens_q, cu_seqlens_k) are not supported. Pad the batch and "
            "pass kv_lengths, or keep the sequences apart with a mask_mod."
        )
    if align not in ("top_left", "bottom_right"):
        raise InputError(f"align must be 'top_left' or 'bottom_right', not {align!r}.")
    if arch is not None:
        target_named(arch)

    layouts = tuple((name, t.shape, t.stride()) for name, t in tensors.items())
    views, patterns, is_grouped, scores = arrange(layouts, bool(enable_gqa))
    arguments: Arguments = {
        Argument(name, t.dtype, pattern): t.as_strided(*view) if view else t
        for (name, t), view, pattern in zip(tensors.items(), views, patterns, strict=True)
    }
    factor = _add_factors(arguments, query.shape[-1] ** -0.5 if scale is None else scale, softcap)
    _add_window(arguments, window, sink_tokens, reach=scores[-2] + scores[-1])
    score_trace = _add_traced(arguments, "score_mod", score_mod, scores)
    mask_trace = _add_traced(arguments, "mask_mod", mask_mod, scores)
    _add_dropout(arguments, dropout_p, query.device)
    variant = Variant(
        tuple(arguments),
        is_grouped,
        bool(is_causal),
        align == "bottom_right",
        factor >= LEAST_FACTOR,
        bool(return_lse),
        score_trace,
        mask_trace,
    )
    results = _program(variant, arch)(*arguments.values())
    rows = scores[:-1]
    if return_lse:
        return _viewed(results[0], (*rows, value.shape[-1])), _viewed(results[1], rows)
    return _viewed(results, (*rows, value.shape[-1]))


@functools.lru_cache(maxsize=512)
def _program(variant: Variant, arch: str | None) -> Program:
    return compile(attention_fusion(variant), arch=arch)


def _viewed(result: torch.Tensor, shape: Shape) -> torch.Tensor:
    return result if result.shape == shape else result.view(shape)


def _real(name: str, number: Any) -> float:
    if not isinstance(number, (float, numbers.Real)) or not abs(float(number)) <= _GREATEST_FLOAT:
        raise InputError(f"{name} must be a Python number, finite in float32; not {number!r}.")
    return float(number)


def _count(name: str, number: Any, limit: int, hint: str = "") -> int:
    if isinstance(number, bool) or not isinstance(number, (int, numbers.Integral)) or number < 0:
        raise InputError(f"{name} must be an integer of at least 0{hint}, not {number!r}.")
    return min(int(number), limit)  # a larger one means the same, but could overflow


def _add_factors(arguments: Arguments, scale: float, softcap: float | None) -> float:
    """Returns the factor that is applied last."""
    scale = _real("scale", scale)
    if softcap is None:
        arguments[Argument("scale", torch.float32)] = scale
        return scale
    softcap = _real("softcap", softcap)
    if softcap <= 0:
        raise InputError(f"softcap must be positive, or None for no cap; not {softcap}.")
    arguments[Argument("scale", torch.float32)] = _real("scale / softcap", scale / softcap)
    arguments[Argument("softcap", torch.float32)] = softcap
    return softcap


def _add_window(arguments: Arguments, window: object, sink_tokens: int, reach: int) -> None:
    sink_tokens = _count("sink_tokens", sink_tokens, reach)
    if window is None:
        return
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise InputError(f"window must be a pair (left, right), not {window!r}.")
    for side, bound in zip(("left", "right"), window, strict=True):
        if bound is not None:
            bound = _count(f"The window's {side} side", bound, reach, ", or None for no bound")
            arguments[Argument(f"window_{side}", torch.int32)] = bound
    if sink_tokens and window[0] is not None:
        arguments[Argument("sink_tokens", torch.int32)] = sink_tokens


def _add_traced(
    arguments: Arguments, name: str, function: Callable[..., Any] | None, scores: Shape
) -> Trace | None:
    if function is None:
        return None
    extents = (math.prod(scores[:-3]), *(1, *scores)[-3:])
    traced, captured = trace(name, function, (None, *extents) if name == "score_mod" else extents)
    for number, tensor in enumerate(captured):
        check_tensor(f"A tensor that {name} captures", tensor, _CAPTURED_TYPES)
        if tensor.ndim == 0 and tensor.is_cpu:  # as in torch, it mixes with any device
            arguments[Argument(f"{name}_{number}", tensor.dtype)] = tensor.item()
        else:
            arguments[Argument(f"{name}_{number}", tensor.dtype, (None,) * tensor.ndim)] = tensor
    return traced


def _add_dropout(arguments: Arguments, dropout_p: float, device: torch.device) -> None:
    dropout_p = _real("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise InputError(f"dropout_p must be from 0 to 1, not {dropout_p}.")
    if dropout_p:
        # Drawn on the device, so that each replay of a CUDA graph draws again.
        arguments[Argument("seed", torch.int64, ())] = torch.randint(2**62, (), device=device)
        arguments[Argument("dropout_p", torch.float32)] = dropout_p
        gain = 1 / (1 - dropout_p) if dropout_p < 1 else 0.0
        arguments[Argument("dropout_gain", torch.float32)] = gain
