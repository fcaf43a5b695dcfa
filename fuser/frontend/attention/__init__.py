"""fuser.attention: its options checked, and the call launched or handed to torch as an operator."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any

import torch

from fuser.arch.targets import target_named
from fuser.errors import InputError
from fuser.frontend.attention.call import Options, Tensors, attend
from fuser.frontend.attention.tracing import Trace, trace
from fuser.frontend.checks import check_tensor
from fuser.frontend.dispatch import as_autocast, is_distributed, is_plain_eager, needs_gradient
from fuser.ir.expr import MAX_EXTENT
from fuser.ir.fusion import DTYPES, HALF_TYPES

_REAL_TYPES = (torch.float32, *HALF_TYPES)
_CAPTURED_TYPES = (torch.float32, *(dtype for dtype in DTYPES if dtype is not torch.float32))
_OR_NO_BOUND = ", or None for no bound"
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
    if not is_plain_eager():
        query, key, value = as_autocast(query), as_autocast(key), as_autocast(value)
    check_tensor("query", query, HALF_TYPES)
    tensors = {"query": query}
    for name, tensor, dtypes in (
        ("key", key, (query.dtype,)),
        ("value", value, (query.dtype,)),
        ("attn_mask", attn_mask, (torch.bool, *_REAL_TYPES)),
        ("alibi_slopes", alibi_slopes, _REAL_TYPES),
        ("sink_logits", sink_logits, _REAL_TYPES),
        ("kv_lengths", kv_lengths, (torch.int32,)),
        ("cu_seqlens_q", cu_seqlens_q, (torch.int32,)),
        ("cu_seqlens_k", cu_seqlens_k, (torch.int32,)),
    ):
        if tensor is not None or name in ("key", "value"):
            tensors[name] = check_tensor(name, tensor, dtypes)
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        raise InputError("Packed sequences need both cu_seqlens_q and cu_seqlens_k.")
    if align not in ("top_left", "bottom_right"):
        raise InputError(f"align must be 'top_left' or 'bottom_right', not {align!r}.")
    if arch is not None:
        target_named(arch)
    if is_distributed(*tensors.values()):
        from fuser.frontend.sharding import sharded_attention

        attend_locally = functools.partial(
            attention,
            dropout_p=dropout_p,
            is_causal=is_causal,
            scale=scale,
            enable_gqa=enable_gqa,
            align=align,
            window=window,
            sink_tokens=sink_tokens,
            softcap=softcap,
            return_lse=return_lse,
            arch=arch,
        )
        return sharded_attention(attend_locally, tensors, score_mod, mask_mod)

    traces = _traced(tensors, "score_mod", score_mod), _traced(tensors, "mask_mod", mask_mod)
    is_trained = needs_gradient(*tensors.values())
    options = Options(
        *traces,
        *_factors(scale, softcap),
        _dropout(tensors, dropout_p),
        *_window(window),
        _count("sink_tokens", sink_tokens),
        bool(is_causal),
        align == "bottom_right",
        bool(enable_gqa),
        bool(return_lse) or is_trained,
        arch,
    )
    if not (is_trained or torch.compiler.is_compiling()):
        return attend(tensors, options)
    if is_trained:
        _check_gradients(tensors, options.score_mod)
    texts = ["" if traced is None else traced.as_text() for traced in traces]
    results = torch.ops.fuser.attention(
        [*tensors.values()], " ".join(tensors), *texts, *options[2:]
    )
    return results if return_lse else results[0]


def _check_gradients(tensors: Tensors, score_mod: Trace | None) -> None:
    """Refuse now what the backward pass could not give."""
    for name, tensor in tensors.items():
        if not tensor.requires_grad or name in ("query", "key", "value", "sink_logits"):
            continue
        if "cu_seqlens_q" in tensors:
            raise InputError(
                f"With cu_seqlens, only query, key, value and sink_logits get gradients, not "
                f"{name}. Detach it, or pad the batch and pass kv_lengths."
            )
        if score_mod is not None and name.startswith("score_mod_"):
            score_mod.plain_indices(int(name[len("score_mod_") :]))


def _real(name: str, number: Any) -> float:
    if not isinstance(number, (float, numbers.Real)) or not abs(float(number)) <= _GREATEST_FLOAT:
        raise InputError(f"{name} must be a Python number, finite in float32; not {number!r}.")
    return float(number)


def _count(name: str, number: Any, hint: str = "") -> int:
    if isinstance(number, bool) or not isinstance(number, (int, numbers.Integral)) or number < 0:
        raise InputError(f"{name} must be an integer of at least 0{hint}, not {number!r}.")
    return min(int(number), MAX_EXTENT)


def _factors(scale: float | None, softcap: float | None) -> tuple[float | None, float | None]:
    scale = None if scale is None else _real("scale", scale)
    if softcap is not None:
        softcap = _real("softcap", softcap)
        if softcap <= 0:
            raise InputError(f"softcap must be positive, or None for no cap; not {softcap}.")
        _real("scale / softcap", (1.0 if scale is None else scale) / softcap)
    return scale, softcap


def _window(window: object) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise InputError(f"window must be a pair (left, right), not {window!r}.")
    left, right = (
        None if bound is None else _count(f"The window's {side} side", bound, _OR_NO_BOUND)
        for side, bound in zip(("left", "right"), window, strict=True)
    )
    return left, right


def _traced(tensors: Tensors, name: str, function: Callable[..., Any] | None) -> Trace | None:
    """Adds what the function captures to the tensors. A mask has no slope."""
    if function is None:
        return None
    traced, captured = trace(name, function, values=int(name == "score_mod"))
    for number, tensor in enumerate(captured):
        check_tensor(f"A tensor that {name} captures", tensor, _CAPTURED_TYPES)
        is_detached = name == "mask_mod" and tensor.requires_grad
        tensors[f"{name}_{number}"] = tensor.detach() if is_detached else tensor
    return traced


def _dropout(tensors: Tensors, dropout_p: float) -> float:
    """Adds the seed to the tensors."""
    dropout_p = _real("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise InputError(f"dropout_p must be from 0 to 1, not {dropout_p}.")
    if dropout_p:
        # Drawn on the device, so that each replay of a CUDA graph draws again.
        tensors["seed"] = torch.randint(2**62, (), device=tensors["query"].device)
    return dropout_p
