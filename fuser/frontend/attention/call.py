"""A call of attention whose options are checked: its operands lined up, and the forward pass."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from fuser.frontend.attention.definition import (
    LEAST_FACTOR,
    Argument,
    Arguments,
    Attention,
    Variant,
)
from fuser.frontend.attention.packed import attend_packed, set_apart_sequences
from fuser.frontend.attention.shapes import arrange
from fuser.frontend.attention.split import attend_in_parts, parts_for
from fuser.frontend.attention.tracing import Trace
from fuser.frontend.batches import Shape

Tensors = dict[str, torch.Tensor]  # by the name of the argument; captured ones are score_mod_0, ...


class Options(NamedTuple):
    """All of a call but its tensors."""

    score_mod: Trace | None
    mask_mod: Trace | None
    scale: float | None
    softcap: float | None
    dropout_p: float
    window_left: int | None
    window_right: int | None
    sink_tokens: int
    is_causal: bool
    is_bottom_right: bool
    enable_gqa: bool
    returns_lse: bool
    arch: str | None


class LinedUp(NamedTuple):
    variant: Variant
    arguments: Arguments
    scores: Shape  # [..., H, Sq, Sk], as the caller sees them
    shared_by: int  # how many query heads read each key head


def attend(tensors: Tensors, options: Options) -> Any:
    """The output, or the output and the LSE."""
    variant, arguments, scores, shared_by = line_up(tensors, options)
    if "cu_seqlens_q" in tensors:
        return attend_packed(variant, arguments)
    if (parts := parts_for(scores, shared_by, tensors["query"].device, options.arch)) > 1:
        results = attend_in_parts(variant, arguments, parts)
    else:
        results = Attention.run(variant, arguments)
    rows, size = scores[:-1], tensors["value"].shape[-1]
    if options.returns_lse:
        return _viewed(results[0], (*rows, size)), _viewed(results[1], rows)
    return _viewed(results, (*rows, size))


def _viewed(result: torch.Tensor, shape: Shape) -> torch.Tensor:
    return result if result.shape == shape else result.view(shape)


def line_up(given: Tensors, options: Options) -> LinedUp:
    tensors = dict(given)
    apart = set_apart_sequences(tensors) if "cu_seqlens_q" in tensors else {}
    apart |= {name: tensors.pop(name) for name in given if name == "seed" or "_mod_" in name}
    layouts = tuple((name, t.shape, t.stride()) for name, t in tensors.items())
    views, patterns, is_grouped, shared_by, scores = arrange(layouts, options.enable_gqa)
    arguments: Arguments = {
        Argument(name, t.dtype, pattern): t.as_strided(*view) if view else t
        for (name, t), view, pattern in zip(tensors.items(), views, patterns, strict=True)
    }
    for name, t in apart.items():
        if t.ndim == 0 and t.is_cpu and name != "seed":  # as in torch, it mixes with any device
            arguments[Argument(name, t.dtype)] = t.item()
        else:
            arguments[Argument(name, t.dtype, (None,) * t.ndim)] = t
    factor = _add_numbers(arguments, options, given["query"].shape[-1], sum(scores[-2:]))
    for trace in filter(None, (options.score_mod, options.mask_mod)):
        extents = (math.prod(scores[:-3]), *(1, *scores)[-3:])  # of b, h, i and j
        if "cu_seqlens_q" in apart:  # only the device knows how far i and j go
            extents = (len(apart["cu_seqlens_q"]) - 1, scores[0], 0, 0)
        trace.check_tables([t for name, t in apart.items() if trace.name in name], extents)
    variant = Variant(
        is_grouped,
        options.is_causal,
        options.is_bottom_right,
        factor >= LEAST_FACTOR,
        options.returns_lse,
        options.score_mod,
        options.mask_mod,
        options.arch,
    )
    return LinedUp(variant, arguments, scores, shared_by)


def _add_numbers(arguments: Arguments, options: Options, head_size: int, reach: int) -> float:
    """Returns the factor that is applied to the scores last."""
    scale = head_size**-0.5 if options.scale is None else options.scale
    reals = {"scale": scale}
    if options.softcap is not None:
        reals = {"scale": scale / options.softcap, "softcap": options.softcap}
    if p := options.dropout_p:
        reals |= {"dropout_p": p, "dropout_gain": 1 / (1 - p) if p < 1 else 0.0}
    for name, real in reals.items():
        arguments[Argument(name, torch.float32)] = real
    counts = {"window_left": options.window_left, "window_right": options.window_right}
    if options.sink_tokens and options.window_left is not None:
        counts["sink_tokens"] = options.sink_tokens
    for name, count in counts.items():
        if count is not None:  # one beyond the reach means the same, but could overflow
            arguments[Argument(name, torch.int32)] = min(count, reach)
    return options.softcap or scale
