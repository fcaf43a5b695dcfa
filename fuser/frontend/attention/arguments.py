"""From a call's tensors and options to the arguments of a fusion.

Each argument is a number or a view of one tensor. Which view follows from shapes and strides alone,
so it is worked out once for all calls of one form.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fuser.frontend.attention.definition import (
    LEAST_FACTOR,
    Attention,
    Parameter,
    Variant,
    program_of,
)
from fuser.frontend.attention.options import Options, Tensors
from fuser.frontend.attention.packed import Packed
from fuser.frontend.attention.pages import POOLS, pattern_of_pool, set_apart_pools
from fuser.frontend.attention.shapes import SCALES, arrange, set_apart_sequences
from fuser.frontend.batches import Shape, View, with_rank
from fuser.runtime.program import Program
from fuser.runtime.training import as_tuple
from fuser.scheduler.tiled.problem import WIDEST

Arguments = dict[str, Any]  # in the order of the fusion's parameters


class Form(NamedTuple):
    """All of a tensor but its address and its contents."""

    name: str
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    device: torch.device
    takes_gradient: bool = False


Forms = tuple[Form, ...]


def forms_of(tensors: Tensors) -> Forms:
    return tuple(Form(name, x.dtype, x.shape, x.stride(), x.device) for name, x in tensors.items())


@dataclass(frozen=True)
class LinedUp:
    """What all calls of one form share."""

    variant: Variant
    views: dict[str, View]  # how the fusion sees each tensor
    restrided: tuple[str, ...]  # the tensors that it does not see as they were given
    scalars: tuple[str, ...]  # the tensors that it takes as numbers
    numbers: dict[str, float]  # from the options
    scores: Shape  # [..., H, Sq, Sk], as the caller sees them

    @property
    def is_packed(self) -> bool:
        return "cu_seqlens_q" in self.views

    @functools.cached_property
    def program(self) -> Program:
        return program_of(Packed if self.is_packed else Attention, self.variant)

    @functools.cached_property
    def latent_program(self) -> Program:
        return replace(self, variant=self.variant._replace(values_are_in_keys=True)).program

    @functools.cached_property
    def values_may_be_in_keys(self) -> bool:
        """If both start at one address. Only a wide head's kernel then loads them together."""
        key, value = self.views["key"], self.views["value"]
        is_alike = value.strides == key.strides and value.shape[:-1] == key.shape[:-1]
        return is_alike and value.shape[-1] <= key.shape[-1] and key.shape[-1] > WIDEST

    def as_seen(self, results: Any) -> Any:
        """The program's results in the caller's shapes."""
        rows, size = self.scores[:-1], self.views["value"].shape[-1]
        shapes = (*(rows[::-1] if self.is_packed else rows), size), rows
        out, *lse = (
            x if x.shape == shape else x.view(*shape)
            for x, shape in zip(as_tuple(results), shapes, strict=False)
        )
        return (out, *lse) if lse else out

    def arguments(self, tensors: Tensors) -> Arguments:
        arguments: Arguments = {**tensors, **self.numbers}
        for name in self.restrided:
            arguments[name] = tensors[name].as_strided(*self.views[name])
        for name in self.scalars:
            arguments[name] = tensors[name].item()
        return arguments


@functools.lru_cache(maxsize=1024)
def line_up(forms: Forms, options: Options) -> LinedUp:
    given = {form.name: View(tuple(form.shape), form.strides) for form in forms}
    operands = dict(given)
    tables = set_apart_pools(operands) if "page_table" in given else {}
    tables |= set_apart_sequences(operands) if "cu_seqlens_q" in given else {}
    # As in torch, a CPU tensor of no dimensions mixes with any device.
    on_the_host = (
        x.name for x in forms if not (x.shape or x.takes_gradient) and x.device.type == "cpu"
    )
    scalars = tuple(name for name in on_the_host if _is_captured(name) or name in SCALES)
    apart = (name for name in given if name in ("seed", *scalars) or _is_captured(name))
    tables |= {name: operands.pop(name) for name in apart}
    arranged = arrange(operands, options.enable_gqa, is_packed="cu_seqlens_q" in given)
    _check_captured(options, tables, arranged.scores)

    views = arranged.views | tables
    patterns = arranged.patterns | {name: (None,) * len(x.shape) for name, x in tables.items()}
    patterns |= {name: pattern_of_pool(tables[name]) for name in POOLS if name in tables}
    scale = given["query"].shape[-1] ** -0.5 if options.scale is None else options.scale
    reals, counts = _reals(options, scale), _counts(options, reach=sum(arranged.scores[-2:]))
    parameters = (
        *(
            Parameter(x.name, x.dtype, None if x.name in scalars else patterns[x.name])
            for x in forms
        ),
        *(Parameter(name, torch.float32) for name in reals),
        *(Parameter(name, torch.int32) for name in counts),
    )
    variant = Variant(
        parameters,
        is_grouped=arranged.is_grouped,
        is_causal=options.is_causal,
        is_bottom_right=options.is_bottom_right,
        has_positive_factor=options.softcap is not None or scale >= LEAST_FACTOR,
        returns_lse=options.returns_lse,
        is_trained=any(form.takes_gradient for form in forms),
        score_mod=options.score_mod,
        mask_mod=options.mask_mod,
        arch=options.arch,
    )
    return LinedUp(
        variant,
        views,
        restrided=tuple(name for name in given if not views[name].is_like(given[name])),
        scalars=scalars,
        numbers={**reals, **counts},
        scores=arranged.scores,
    )


def _is_captured(name: str) -> bool:
    return name.startswith(("score_mod_", "mask_mod_"))


def _reals(options: Options, scale: float) -> dict[str, float]:
    reals = {"scale": scale}
    if options.softcap is not None:
        reals = {"scale": scale / options.softcap, "softcap": options.softcap}
    if p := options.dropout_p:
        reals |= {"dropout_p": p, "dropout_gain": 1 / (1 - p) if p < 1 else 0.0}
    return reals


def _counts(options: Options, reach: int) -> dict[str, int]:
    """One beyond the reach means the same as the reach, but could overflow."""
    counts = {"window_left": options.window_left, "window_right": options.window_right}
    if options.sink_tokens and options.window_left is not None:
        counts["sink_tokens"] = options.sink_tokens
    return {name: min(count, reach) for name, count in counts.items() if count is not None}


def _check_captured(options: Options, tables: dict[str, View], scores: Shape) -> None:
    *batch, heads, queries, keys = with_rank(scores, 3)
    extents = math.prod(batch), heads, queries, keys  # of b, h, i and j
    if "cu_seqlens_q" in tables:  # only the device knows how far i and j go
        extents = tables["cu_seqlens_q"].shape[0] - 1, heads, 0, 0
    for trace in filter(None, (options.score_mod, options.mask_mod)):
        shapes = [view.shape for name, view in tables.items() if name.startswith(trace.name)]
        trace.check_tables(shapes, extents)
