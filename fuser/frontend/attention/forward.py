"""Attention's forward pass: which program runs, and how its results are viewed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fuser.frontend.attention.arguments import Forms, line_up
from fuser.frontend.attention.definition import Attention, program_of
from fuser.frontend.attention.options import Options, Tensors
from fuser.frontend.attention.packed import Packed
from fuser.frontend.batches import Shape, View
from fuser.runtime.program import run_directly
from fuser.scheduler.tiled.problem import WIDEST

Forward = Callable[[Tensors], Any]  # gives the output, or a tuple of it and the `row_results`


def row_results(options: Options, has_sinks: bool) -> tuple[str, ...]:
    """The float32 values of each row that follow the output."""
    if options.is_trained:
        return ("lse", "peak", "log_sum", "sink_share") if has_sinks else ("lse", "peak", "log_sum")
    return ("lse",) if options.returns_lse else ()


@functools.lru_cache(maxsize=1024)
def forward_for(forms: Forms, options: Options) -> Forward:
    """Does now all that does not depend on where the tensors are or on what they hold."""
    call = line_up(forms, options)
    definition = Packed if call.is_packed else Attention
    usual = latent = program_of(definition, call.variant)
    if _could_be_in_keys(call.views["value"], call.views["key"]) and not options.is_trained:
        latent = program_of(definition, call.variant._replace(values_are_in_keys=True))
    rows = call.scores[:-1]
    shape = (*(rows[::-1] if call.is_packed else rows), call.views["value"].shape[-1])

    def forward(tensors: Tensors) -> Any:
        is_apart = latent is usual or tensors["value"].data_ptr() != tensors["key"].data_ptr()
        results = run_directly(usual if is_apart else latent, [*call.arguments(tensors).values()])
        if not isinstance(results, tuple):
            return _viewed(results, shape)
        out, *of_rows = results
        return _viewed(out, shape), *[_viewed(x, rows) for x in of_rows]

    return forward


def _could_be_in_keys(value: View, key: View) -> bool:
    """If both start at one address. Only a wide head's kernel then loads them together."""
    is_alike = value.strides == key.strides and value.shape[:-1] == key.shape[:-1]
    return is_alike and value.shape[-1] <= key.shape[-1] and key.shape[-1] > WIDEST


def _viewed(result: torch.Tensor, shape: Shape) -> torch.Tensor:
    return result if result.shape == shape else result.view(*shape)
