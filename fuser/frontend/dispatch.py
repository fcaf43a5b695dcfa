"""What torch's modes ask of a call: casts under autocast, and an operator in place of a launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad

from fuser.ir.graph.dtypes import FLOAT_TYPES
from fuser.runtime.dispatch import is_watched, refuse_tangents, refuse_transforms
from fuser.runtime.training import requires_gradient


def is_plain_eager() -> bool:
    """Whether no mode is on that could change a call."""
    return not (is_watched() or _is_any_autocast_enabled() or forward_ad._current_level >= 0)


def as_autocast(x: Any) -> Any:
    """An operand of a product, in the type that torch.autocast asks for."""
    if isinstance(x, torch.Tensor) and x.dtype in FLOAT_TYPES:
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
    refuse_transforms()
    return requires_gradient(tensors)


def run_by_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compiler.assume_constant_result, which would spend seconds on importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
