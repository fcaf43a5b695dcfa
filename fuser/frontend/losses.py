"""fuser.linear_cross_entropy. The planner and differentiation make it fast and small."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn import functional

from fuser.errors import InputError
from fuser.frontend.checks import check_tensor
from fuser.frontend.dispatch import as_autocast
from fuser.frontend.fuse import fuse
from fuser.ir.graph.dtypes import FLOAT_TYPES
from fuser.language import ops


def linear_cross_entropy(
    x: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> torch.Tensor:
    """F.cross_entropy(F.linear(x, weight, bias).float(), target), for x of [..., features].

    With a `softcap` c, the logits are c * tanh(logits / c). A target out of range gives NaN.
    """
    x, weight, bias = as_autocast(x), as_autocast(weight), as_autocast(bias)
    _check_tensors(x, weight, target, bias)
    _check_options(ignore_index, reduction, label_smoothing, softcap)
    rows = x.reshape(target.numel(), x.shape[-1]), target.reshape(-1)
    smoothing = float(label_smoothing) if label_smoothing else 0  # an int is known when tracing
    cap = None if softcap is None else float(softcap)
    loss = cross_entropy(*rows, weight, bias, ignore_index, reduction, smoothing, cap)
    return loss.view(target.shape) if reduction == "none" else loss


@fuse
def cross_entropy(
    x: Any, target: Any, weight: Any, bias: Any, ignored: int, how: str, smoothing: Any, cap: Any
) -> Any:
    logits = ops.cast(ops.cast(ops.linear(x, weight, bias), x.dtype).named("logits"), torch.float32)
    scores: Any = logits if cap is None else ops.tanh(logits / cap) * cap
    return functional.cross_entropy(
        scores, target, ignore_index=ignored, reduction=how, label_smoothing=smoothing
    )


def _check_tensors(x: Any, weight: Any, target: Any, bias: Any) -> None:
    check_tensor("x", x, FLOAT_TYPES)
    check_tensor("weight", weight, (x.dtype,))
    check_tensor("target", target, (torch.int64, torch.int32))
    if not x.ndim or weight.shape[1:] != x.shape[-1:] or target.shape != x.shape[:-1]:
        raise InputError(
            "x must be [..., features], weight [classes, features] and target [...], not "
            f"{tuple(x.shape)}, {tuple(weight.shape)} and {tuple(target.shape)}."
        )
    if bias is not None:
        check_tensor("bias", bias, FLOAT_TYPES)
        if bias.shape != weight.shape[:1]:
            raise InputError(f"bias must have {weight.shape[0]} classes, not {tuple(bias.shape)}.")


def _check_options(ignore_index: Any, reduction: Any, label_smoothing: Any, softcap: Any) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    if not isinstance(ignore_index, int):
        raise InputError(f"ignore_index must be an int, not {ignore_index!r}.")
    if not isinstance(label_smoothing, int | float) or not 0 <= label_smoothing <= 1:
        raise InputError(f"label_smoothing must be from 0 to 1, not {label_smoothing!r}.")
    if softcap is not None and not (isinstance(softcap, int | float) and 0 < softcap < math.inf):
        raise InputError(f"softcap must be positive, or None for no cap; not {softcap!r}.")
