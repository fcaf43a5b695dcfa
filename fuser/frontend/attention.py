"""fuser.attention: its options become the arguments of a fusion, or a part of its key."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch

from fuser.arch.targets import target_named
from fuser.errors import InputError
from fuser.frontend.attention_fusion import LEAST_FACTOR, Argument, Arguments, Attention, Variant
from fuser.frontend.attention_packed import attend_packed, set_apart_sequences
from fuser.frontend.attention_shapes import arrange
from fuser.frontend.attention_split import attend_in_parts, parts_for
from fuser.frontend.batches import Shape
from fuser.frontend.checks import check_tensor
from fuser.frontend.tracing import Trace, trace
from fuser.ir.fusion import DTYPES, HALF_TYPES

_REAL_TYPES = (torch.float32, *HALF_TYPES)
_CAPTURED_TYPES = (torch.float32, *(dtype for dtype in DTYPES if dtype is not torch.float32))
_GREATEST_FLOAT = torch.finfo(torch.float32).max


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
    if align not in ("top_left", "bottom_right"):
        raise InputError(f"align must be 'top_left' or 'bottom_right', not {align!r}.")
    if arch is not None:
        target_named(arch)

    is_packed = cu_seqlens_q is not None or cu_seqlens_k is not None
    per_sequence = set_apart_sequences(tensors, cu_seqlens_q, cu_seqlens_k) if is_packed else {}
    layouts = tuple((name, t.shape, t.stride()) for name, t in tensors.items())
    views, patterns, is_grouped, shared_by, scores = arrange(layouts, bool(enable_gqa))
    arguments: Arguments = {
        Argument(name, t.dtype, pattern): t.as_strided(*view) if view else t
        for (name, t), view, pattern in zip(tensors.items(), views, patterns, strict=True)
    }
    arguments |= {Argument(name, t.dtype, (None,) * t.ndim): t for name, t in per_sequence.items()}
    factor = _add_factors(arguments, query.shape[-1] ** -0.5 if scale is None else scale, softcap)
    _add_window(arguments, window, sink_tokens, reach=scores[-2] + scores[-1])
    extents = (math.prod(scores[:-3]), *(1, *scores)[-3:])  # of b, h, i and j
    if is_packed:  # only the device knows how far i and j go
        extents = (len(per_sequence["cu_seqlens_q"]) - 1, scores[0], 0, 0)
    variant = Variant(
        is_grouped,
        bool(is_causal),
        align == "bottom_right",
        factor >= LEAST_FACTOR,
        bool(return_lse),
        _add_traced(arguments, "score_mod", score_mod, (None, *extents)),
        _add_traced(arguments, "mask_mod", mask_mod, extents),
        arch,
    )
    _add_dropout(arguments, dropout_p, query.device)

    if is_packed:
        return attend_packed(variant, arguments)
    if (parts := parts_for(scores, shared_by, query.device, arch)) > 1:
        results = attend_in_parts(variant, arguments, parts)
    else:
        results = Attention.run(variant, arguments)
    rows = scores[:-1]
    if return_lse:
        return _viewed(results[0], (*rows, value.shape[-1])), _viewed(results[1], rows)
    return _viewed(results, (*rows, value.shape[-1]))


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
    arguments: Arguments,
    name: str,
    function: Callable[..., Any] | None,
    extents: tuple[int | None, ...],
) -> Trace | None:
    if function is None:
        return None
    traced, captured = trace(name, function, extents)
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
