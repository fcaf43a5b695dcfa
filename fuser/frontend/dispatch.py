"""What torch's modes ask of a call: casts under autocast, and an operator in place of a launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fuser.errors import InputError
from fuser.runtime.dispatch import is_watched, refuse_tangents

_CAST_BY_AUTOCAST = (torch.float32, torch.float16, torch.bfloat16)


def is_plain_eager() -> bool:
    """Whether no mode is on that could change a call."""
    return not (is_watched() or _is_any_autocast_enabled() or forward_ad._current_level >= 0)


def as_autocast(x: Any) -> Any:
    """An operand of a product, in the type that torch.autocast asks for."""
    if isinstance(x, torch.Tensor) and x.dtype in _CAST_BY_AUTOCAST:
        kind = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind):
            return x.to(torch.get_autocast_dtype(kind))
    return x


def is_distributed(*tensors: torch.Tensor) -> bool:
    """Whether any is a DTensor, whose module takes a second to import."""
    return any(hasattr(tensor, "device_mesh") for tensor in tensors)


def needs_gradient(*tensors: torch.Tensor) -> bool:
    """Refuses the ways to take one that fuser lacks."""
    if forward_ad._current_level >= 0:
        refuse_tangents(tensors)
    if not is_dynamo_compiling() and torch._C._are_functorch_transforms_active():
        raise InputError(
            "fuser does not work under vmap or torch.func. Pass the batch as a leading dimension, "
            "and take gradients with backward or autograd.grad."
        )
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def run_by_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compiler.assume_constant_result, which would spend seconds on importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
