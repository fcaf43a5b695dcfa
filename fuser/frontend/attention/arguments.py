"""From a call's tensors and options to the arguments of a fusion.

Each argument is a number or a view of one tensor. Which view follows from shapes and strides alone,
so it is worked out once for all calls of one form.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fuser.frontend.attention.definition import LEAST_FACTOR, Argument, Arguments, Variant
from fuser.frontend.attention.options import Options, Tensors
from fuser.frontend.attention.shapes import arrange, set_apart_sequences
from fuser.frontend.batches import Shape, View


class Form(NamedTuple):
    """All of a tensor but its address and its contents."""

    name: str
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    device: torch.device


Forms = tuple[Form, ...]


def forms_of(tensors: Tensors) -> Forms:
    return tuple(Form(name, x.dtype, x.shape, x.stride(), x.device) for name, x in tensors.items())


class Viewed(NamedTuple):
    """The call's tensor of this name, with another shape and other strides."""

    name: str
    view: View


Sources = dict[Argument, Viewed | float]


class LinedUp(NamedTuple):
    variant: Variant
    sources: Sources
    scores: Shape  # [..., H, Sq, Sk], as the caller sees them
    shared_by: int  # how many query heads read each key head


@functools.lru_cache(maxsize=1024)
def line_up(forms: Forms, options: Options) -> LinedUp:
    views = _views_of(forms)
    apart = set_apart_sequences(views) if "cu_seqlens_q" in views else {}
    apart |= {name: views.pop(name) for name in list(views) if name == "seed" or "_mod_" in name}
    arranged, patterns, is_grouped, shared_by, scores = arrange(
        tuple(views.items()), options.enable_gqa
    )
    given = {form.name: form for form in forms}
    sources: Sources = {
        Argument(name, given[name].dtype, pattern): Viewed(name, view)
        for name, view, pattern in zip(views, arranged, patterns, strict=True)
    }
    for name, view in apart.items():
        # As in torch, a CPU tensor of no dimensions mixes with any device. It becomes a number.
        is_number = name != "seed" and not view.shape and given[name].device.type == "cpu"
        pattern = None if is_number else (None,) * len(view.shape)
        sources[Argument(name, given[name].dtype, pattern)] = Viewed(name, view)
    scale = views["query"].shape[-1] ** -0.5 if options.scale is None else options.scale
    sources |= _numbers(options, scale, reach=sum(scores[-2:]))
    _check_tables(options, apart, scores)
    variant = Variant(
        is_grouped,
        options.is_causal,
        options.is_bottom_right,
        (options.softcap or scale) >= LEAST_FACTOR,
        options.returns_lse,
        options.score_mod,
        options.mask_mod,
        options.arch,
    )
    return LinedUp(variant, sources, scores, shared_by)


def _views_of(forms: Forms) -> dict[str, View]:
    return {form.name: View(tuple(form.shape), form.strides) for form in forms}


def _numbers(options: Options, scale: float, reach: int) -> Sources:
    reals = {"scale": scale}
    if options.softcap is not None:
        reals = {"scale": scale / options.softcap, "softcap": options.softcap}
    if p := options.dropout_p:
        reals |= {"dropout_p": p, "dropout_gain": 1 / (1 - p) if p < 1 else 0.0}
    counts = {"window_left": options.window_left, "window_right": options.window_right}
    if options.sink_tokens and options.window_left is not None:
        counts["sink_tokens"] = options.sink_tokens
    sources: Sources = {Argument(name, torch.float32): real for name, real in reals.items()}
    for name, count in counts.items():
        if count is not None:  # one beyond the reach means the same, but could overflow
            sources[Argument(name, torch.int32)] = min(count, reach)
    return sources


def _check_tables(options: Options, apart: dict[str, View], scores: Shape) -> None:
    extents = (math.prod(scores[:-3]), *(1, *scores)[-3:])  # of b, h, i and j
    if "cu_seqlens_q" in apart:  # only the device knows how far i and j go
        extents = (apart["cu_seqlens_q"].shape[0] - 1, scores[0], 0, 0)
    for trace in filter(None, (options.score_mod, options.mask_mod)):
        shapes = [view.shape for name, view in apart.items() if name.startswith(trace.name)]
        trace.check_tables(shapes, extents)


def readers(sources: Sources, forms: Forms) -> list[Callable[[Tensors], Any]]:
    """For each argument, a function that makes it from the tensors of a call of this form."""
    given = _views_of(forms)

    def reader(argument: Argument, source: Viewed | float) -> Callable[[Tensors], Any]:
        if not isinstance(source, Viewed):
            return lambda tensors: source
        name, (shape, strides) = source
        if argument.shape is None:
            return lambda tensors: tensors[name].item()
        if source.view.expanded(shape) == given[name].expanded(given[name].shape):
            return operator.itemgetter(name)
        return lambda tensors: tensors[name].as_strided(shape, strides)

    return [reader(*each) for each in sources.items()]


def arguments_of(sources: Sources, tensors: Tensors) -> Arguments:
    values = [read(tensors) for read in readers(sources, forms_of(tensors))]
    return dict(zip(sources, values, strict=True))
