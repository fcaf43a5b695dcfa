"""What a call of fuser.attention may say, and the words in which the rest is refused."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch

from fuser.arch.targets import target_named
from fuser.errors import InputError
from fuser.frontend.attention.definition import LEAST_FACTOR
from fuser.frontend.attention.mods import trace
from fuser.frontend.attention.shapes import SCALES
from fuser.frontend.attention.traces import Trace
from fuser.frontend.checks import check_tensor
from fuser.ir.graph.dtypes import DTYPES, FLOAT8_TYPES, FLOAT_TYPES, HALF_TYPES
from fuser.ir.index.expr import MAX_EXTENT

Tensors = dict[str, torch.Tensor]  # by the name of the argument; captured ones are score_mod_0, ...

_REAL_TYPES = (torch.float32, *HALF_TYPES)  # a message suggests the first
_CAPTURED_TYPES = (torch.float32, *(dtype for dtype in DTYPES if dtype is not torch.float32))
_OPERAND_TYPES = {  # key and value have the query's, or are FP8
    "query": FLOAT_TYPES,
    "attn_mask": (torch.bool, *_REAL_TYPES),
    **dict.fromkeys(("alibi_slopes", "sink_logits", *SCALES), _REAL_TYPES),
    **dict.fromkeys(("kv_lengths", "page_table", "cu_seqlens_q", "cu_seqlens_k"), (torch.int32,)),
}
_FLOAT32 = torch.finfo(torch.float32)
_GREATEST_SCALE = 1e24  # a product of float16 rows is below 2^40, so its score stays finite
_GREATEST_CAP = 1e30  # one above it changes no float32 score below 1e26


class Settings(NamedTuple):
    """The arguments that are not tensors, as they were given."""

    dropout_p: Any
    is_causal: Any
    scale: Any
    enable_gqa: Any
    align: Any
    window: Any
    sink_tokens: Any
    softcap: Any
    score_mod: Any
    mask_mod: Any
    return_lse: Any
    arch: Any


class Options(NamedTuple):
    """All of a call but its tensors, once it is checked."""

    score_mod: Trace | None = None
    mask_mod: Trace | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    window_left: int | None = None
    window_right: int | None = None
    sink_tokens: int = 0
    is_causal: bool = False
    is_bottom_right: bool = False
    enable_gqa: bool = False
    returns_lse: bool = False
    arch: str | None = None


def scales_of(**given: object) -> Tensors:
    """A number travels as a CPU tensor of no dimensions, which a kernel takes by value."""
    on_the_host = partial(torch.scalar_tensor, dtype=torch.float32, device="cpu")
    return {
        name: x if isinstance(x, torch.Tensor) else on_the_host(_real(name, x))
        for name, x in given.items()
        if x is not None
    }


def check_operands(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        check_tensor(
            name, tensor, _OPERAND_TYPES.get(name) or (tensors["query"].dtype, *FLOAT8_TYPES)
        )
    if "page_table" in tensors and "cu_seqlens_k" in tensors:
        raise InputError("With page_table, kv_lengths gives the keys' lengths, not cu_seqlens_k.")
    if ("cu_seqlens_q" in tensors) != ("cu_seqlens_k" in tensors) and "page_table" not in tensors:
        raise InputError(
            "Packed sequences need both cu_seqlens_q and cu_seqlens_k, or a page_table."
        )
    if hasattr(tensors.get("attn_mask"), "seq_len_kv"):  # importing its class would import Dynamo
        raise InputError(
            "attn_mask is a CausalBias, whose elements mean nothing. Pass is_causal=True, with "
            'align="bottom_right" for causal_lower_right.'
        )


def checked_options(tensors: Tensors, given: Settings) -> Options:
    """Adds to the tensors those that the mods capture, and dropout's seed."""
    if not isinstance(given.align, str) or given.align not in ("top_left", "bottom_right"):
        raise InputError(f"align must be 'top_left' or 'bottom_right', not {given.align!r}.")
    if given.arch is not None:
        target_named(given.arch)
    score_mod = _traced(tensors, "score_mod", given.score_mod)
    mask_mod = _traced(tensors, "mask_mod", given.mask_mod)
    scale = _scale(given.scale)
    window_left, window_right = _window(given.window)
    return Options(
        score_mod=score_mod,
        mask_mod=mask_mod,
        scale=scale,
        softcap=_softcap(given.softcap, scale),
        dropout_p=_dropout(tensors, given.dropout_p),
        window_left=window_left,
        window_right=window_right,
        sink_tokens=_count("sink_tokens", given.sink_tokens),
        is_causal=_flag("is_causal", given.is_causal),
        is_bottom_right=given.align == "bottom_right",
        enable_gqa=_flag("enable_gqa", given.enable_gqa),
        returns_lse=_flag("return_lse", given.return_lse),
        arch=given.arch,
    )


def _flag(name: str, flag: Any) -> bool:
    if not isinstance(flag, (bool, int, numpy.bool_, torch.SymBool)):
        raise InputError(f"{name} must be True or False, not {_shown(flag)}.")
    return bool(flag)


def _real(name: str, number: Any) -> float:
    if isinstance(number, bool) or not isinstance(number, (float, numbers.Real)):
        raise InputError(f"{name} must be a Python number, not {_shown(number)}.")
    try:
        return float(number)
    except OverflowError:
        return -math.inf if number < 0 else math.inf


def _count(name: str, number: Any, hint: str = "") -> int:
    if isinstance(number, bool) or not isinstance(number, (int, numbers.Integral)) or number < 0:
        raise InputError(f"{name} must be an integer of at least 0{hint}, not {_shown(number)}.")
    return min(int(number), MAX_EXTENT)


def _shown(x: object) -> str:
    return "a tensor" if isinstance(x, torch.Tensor) else repr(x)


def _scale(given: object) -> float | None:
    if given is None:
        return None
    scale = _real("scale", given)
    if not abs(scale) <= _GREATEST_SCALE:
        raise InputError(
            f"scale must be from {-_GREATEST_SCALE} to {_GREATEST_SCALE}, or float32 scores could "
            f"overflow; not {scale}."
        )
    return scale


def _softcap(given: object, scale: float | None) -> float | None:
    if given is None:
        return None
    softcap = _real("softcap", given)
    if not softcap > 0:
        raise InputError(f"softcap must be positive, or None for no cap; not {softcap}.")
    if softcap > _GREATEST_CAP:
        return None
    softcap = max(softcap, LEAST_FACTOR)  # below which the keys weigh the same anyway
    if scale and not _FLOAT32.tiny <= abs(scale) / softcap <= _FLOAT32.max:
        raise InputError(f"scale / softcap must be within float32's range, not {scale} / {given}.")
    return softcap


def _window(window: object) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise InputError(f"window must be a pair (left, right), not {window!r}.")
    hint = ", or None for no bound"
    left, right = (
        None if bound is None else _count(f"The window's {side} side", bound, hint)
        for side, bound in zip(("left", "right"), window, strict=True)
    )
    return left, right


def _traced(tensors: Tensors, name: str, function: Callable[..., Any] | None) -> Trace | None:
    if function is None:
        return None
    traced, captured = trace(name, function, tensors)
    for number, tensor in enumerate(captured):
        check_tensor(f"A tensor that {name} captures", tensor, _CAPTURED_TYPES)
        is_detached = name == "mask_mod" and tensor.requires_grad  # a mask has no slope
        tensors[f"{name}_{number}"] = tensor.detach() if is_detached else tensor
    return traced


def _dropout(tensors: Tensors, dropout_p: float) -> float:
    dropout_p = _real("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise InputError(f"dropout_p must be from 0 to 1, not {dropout_p}.")
    if dropout_p:
        # Drawn on the device, so that each replay of a CUDA graph draws again.
        tensors["seed"] = torch.randint(2**62, (), device=tensors["query"].device)
    return dropout_p
