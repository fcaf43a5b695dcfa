"""A call: which program runs, and how its results are viewed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fuser.frontend.attention.arguments import Form, Forms, LinedUp, line_up
from fuser.frontend.attention.definition import Attention, program_of
from fuser.frontend.attention.options import Options, Tensors
from fuser.frontend.attention.packed import Packed
from fuser.frontend.attention.pages import POOLS
from fuser.frontend.batches import Shape, View
from fuser.runtime.program import run_directly
from fuser.scheduler.call import dense_strides
from fuser.scheduler.tiled.problem import WIDEST

_FACTORS = ("query", "key", "value")

Forward = Callable[[Tensors], Any]  # gives the output, or a tuple of it and the LSE


@functools.lru_cache(maxsize=1024)
def forward_for(forms: Forms, options: Options) -> Forward:
    """Does now all that does not depend on where the tensors are or on what they hold."""
    call = line_up(forms, options)
    definition = Packed if call.is_packed else Attention
    usual = latent = program_of(definition, call.variant)
    if _could_be_in_keys(call.views["value"], call.views["key"]):
        latent = program_of(definition, call.variant._replace(values_are_in_keys=True))
    shapes = _result_shapes(call)

    def forward(tensors: Tensors) -> Any:
        is_apart = latent is usual or tensors["value"].data_ptr() != tensors["key"].data_ptr()
        results = run_directly(usual if is_apart else latent, [*call.arguments(tensors).values()])
        return _in_shapes(results, shapes)

    return forward


def attend_for_autograd(tensors: Tensors, options: Options, is_traced: bool = False) -> Any:
    """By shapes alone, and with views whose gradients are views. A tracer's sizes are symbols."""
    tensors, forms = dict(tensors), []
    for name, x in tensors.items():
        if name == "attn_mask" and not x.requires_grad:  # so its repeats need no gradients
            tensors[name] = x = x[tuple(slice(None if step else 1) for step in x.stride())]
        shape = (*x.shape[:-1], int(x.shape[-1])) if name in _FACTORS else tuple(x.shape)
        if name in POOLS and "page_table" in tensors and x.ndim == 4:
            shape = (shape[0], int(shape[1]), *shape[2:])
        strides = tuple(dense_strides(shape))
        forms.append(Form(name, x.dtype, shape, strides, x.device, is_traced or x.requires_grad))
    call = (line_up.__wrapped__ if is_traced else line_up)(tuple(forms), options)
    arguments: dict[str, Any] = {**tensors, **call.numbers}
    for name, x in tensors.items():
        if name in call.scalars:
            arguments[name] = x.item()
        elif name in call.restrided:
            is_turned = call.is_packed and name in _FACTORS
            arguments[name] = _as_viewed(x.transpose(0, 1) if is_turned else x, call.views[name])
        elif not x.ndim:
            arguments[name] = x.to(call.device)
    program = program_of(Packed if call.is_packed else Attention, call.variant)
    return _in_shapes(program(*arguments.values()), _result_shapes(call))


def _as_viewed(x: torch.Tensor, view: View) -> torch.Tensor:
    """The view is of a dense tensor of its shape."""
    if 0 in view.shape:
        return x.flatten()[:0].view(view.shape)
    own = view.collapsed().shape
    return x.reshape(own) if own == view.shape else x.reshape(own).expand(view.shape)


def _result_shapes(call: LinedUp) -> tuple[Shape, Shape]:
    rows = call.scores[:-1]
    return (*(rows[::-1] if call.is_packed else rows), call.views["value"].shape[-1]), rows


def _in_shapes(results: Any, shapes: tuple[Shape, Shape]) -> Any:
    if isinstance(results, tuple):
        return tuple(map(_viewed, results, shapes))
    return _viewed(results, shapes[0])


def _could_be_in_keys(value: View, key: View) -> bool:
    """If both start at one address. Only a wide head's kernel then loads them together."""
    is_alike = value.strides == key.strides and value.shape[:-1] == key.shape[:-1]
    return is_alike and value.shape[-1] <= key.shape[-1] and key.shape[-1] > WIDEST


def _viewed(result: torch.Tensor, shape: Shape) -> torch.Tensor:
    return result if result.shape == shape else result.view(*shape)
