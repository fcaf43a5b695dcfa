"""Attention's forward pass: which fusions run, and how their results are viewed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fuser.frontend.attention.arguments import Forms, line_up, readers
from fuser.frontend.attention.definition import Attention
from fuser.frontend.attention.options import Options, Tensors
from fuser.frontend.attention.packed import Slots
from fuser.frontend.attention.split import in_parts, parts_for
from fuser.frontend.batches import Shape

Forward = Callable[[Tensors], Any]  # gives the output, or the output and the LSE


@functools.lru_cache(maxsize=1024)
def forward_for(forms: Forms, options: Options) -> Forward:
    """Does now all that does not depend on where the tensors are or on what they hold."""
    variant, sources, scores, shared_by = line_up(forms, options)
    given = {form.name: form for form in forms}
    if "cu_seqlens_q" in given:
        named = dict(zip(sources, readers(sources, forms), strict=True))
        return lambda tensors: Slots.run(variant, {a: read(tensors) for a, read in named.items()})

    if (parts := parts_for(scores, shared_by, given["query"].device, options.arch)) > 1:
        run, sources = in_parts(variant, sources, parts)
    else:
        run = Attention.program(variant, tuple(sources))
    reads, rows = readers(sources, forms), scores[:-1]
    shape = (*rows, given["value"].shape[-1])

    def forward(tensors: Tensors) -> Any:
        results = run(*[read(tensors) for read in reads])
        if options.returns_lse:
            return _viewed(results[0], shape), _viewed(results[1], rows)
        return _viewed(results, shape)

    return forward


def _viewed(result: torch.Tensor, shape: Shape) -> torch.Tensor:
    return result if result.shape == shape else result.view(*shape)
