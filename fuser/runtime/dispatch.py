"""What torch asks of a call besides a launch: an operator, and casts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fuser.errors import InputError
from fuser.ir.graph.dtypes import FLOAT_TYPES
from fuser.ir.graph.records import Graph

TENSOR, INTEGER, REAL = "t", "i", "r"  # what an argument is, in the operator's `kinds`

# A torch without TorchScript's tracer lacks the name, and is never tracing.
is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", lambda: False)
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


def is_watched() -> bool:
    """Tracers and dispatch modes see operators. Of a launch they would see only an empty result."""
    return is_dynamo_compiling() or dispatch_modes() > 0 or is_jit_tracing()


def call_operator(definition: str, inputs: Sequence[Any], unread: Sequence[Any] = ()) -> Any:
    """A call as one node that tracers can hold. Dynamo reads this function; see `operators`."""
    kinds, tensors, integers, reals = "", [], [], []
    for place, x in enumerate(inputs):
        if isinstance(x, torch.Tensor):
            kinds += TENSOR
            tensors.append(x)
        elif isinstance(x, (int, torch.SymInt, Integral)):
            kinds += INTEGER
            integers.append(x if isinstance(x, torch.SymInt) else int(x))
        elif isinstance(x, (float, torch.SymFloat, Real)):
            kinds += REAL
            reals.append(float(x))
        else:
            raise InputError(
                f"Argument {place} must be a torch.Tensor or a Python number, not "
                f"{type(x).__name__}."
            )
    results = torch.ops.fuser.program([*tensors, *unread], integers, reals, kinds, definition)
    return results[0] if len(results) == 1 else tuple(results)


def autocast_inputs(graph: Graph, inputs: Sequence[Any]) -> Sequence[Any]:
    """Under torch.autocast, floating tensors take their declared types. Else the same object."""
    cast = list(inputs)
    for place, (declared, x) in enumerate(zip(graph.inputs, inputs, strict=False)):
        is_float = isinstance(x, torch.Tensor) and x.dtype in FLOAT_TYPES
        if is_float and declared.dtype in FLOAT_TYPES and _is_autocast(x):
            cast[place] = x.to(declared.dtype)
    return inputs if all(new is old for new, old in zip(cast, inputs, strict=True)) else cast


def _is_autocast(x: torch.Tensor) -> bool:
    return x.device.type in ("cuda", "cpu") and torch.is_autocast_enabled(x.device.type)


def refuse_tangents(inputs: Sequence[Any]) -> None:
    for x in inputs:
        if isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise InputError(
                "fuser has no forward-mode derivatives. Use backward or autograd.grad."
            )


def refuse_transforms() -> None:
    if not is_dynamo_compiling() and torch._C._are_functorch_transforms_active():
        raise InputError(
            "fuser does not work under vmap or torch.func. Pass the batch as a leading dimension, "
            "and take gradients with backward or autograd.grad."
        )
