"""A call: which program runs, and how its results are viewed."""

from __future__ import annotations

from typing import Any

import torch

from fuser.frontend.attention.arguments import Form, forms_of, line_up
from fuser.frontend.attention.options import Options, Tensors
from fuser.frontend.attention.pages import POOLS
from fuser.frontend.attention.shapes import FACTORS
from fuser.frontend.batches import View
from fuser.runtime.program import run_directly
from fuser.scheduler.call import dense_strides


def attend(tensors: Tensors, options: Options) -> Any:
    """The output, or a tuple of it and the LSE."""
    call = line_up(forms_of(tensors), options)
    is_latent = call.values_may_be_in_keys and _start_together(tensors["key"], tensors["value"])
    program = call.latent_program if is_latent else call.program
    return call.as_seen(run_directly(program, [*call.arguments(tensors).values()]))


def _start_together(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Every meta tensor's storage is at address 0."""
    is_apart = a.is_meta and a.untyped_storage() is not b.untyped_storage()
    return a.data_ptr() == b.data_ptr() and not is_apart


def attend_for_autograd(tensors: Tensors, options: Options, is_traced: bool = False) -> Any:
    """By shapes alone, and with views whose gradients are views. A tracer's sizes are symbols."""
    tensors, forms = dict(tensors), []
    for name, x in tensors.items():
        if name == "attn_mask" and not x.requires_grad:  # so its repeats need no gradients
            tensors[name] = x = x[tuple(slice(None if step else 1) for step in x.stride())]
        shape = (*x.shape[:-1], int(x.shape[-1])) if name in FACTORS else tuple(x.shape)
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
            is_turned = call.is_packed and name in FACTORS
            arguments[name] = _as_viewed(x.transpose(0, 1) if is_turned else x, call.views[name])
        elif not x.ndim:
            arguments[name] = x.to(tensors["query"].device)
    return call.as_seen(call.program(*arguments.values()))


def _as_viewed(x: torch.Tensor, view: View) -> torch.Tensor:
    """The view is of a dense tensor of its shape."""
    if 0 in view.shape:
        return x.flatten()[:0].view(view.shape)
    own = view.collapsed().shape
    return x.reshape(own) if own == view.shape else x.reshape(own).expand(view.shape)
