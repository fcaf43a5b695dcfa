"""Torch's pointwise functions in a fusion, under the names that torch.* and ATen share."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from fuser.language import ops
from fuser.language.handles import Tensor


def _truth(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return bool(x)
    return x if x.dtype is torch.bool else ops.ne(x, 0)


def _without(identity: bool, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`tril` of ones and FlexAttention's `and_masks` leave a constant that hides a mask's form."""

    def apply(a: Any, b: Any) -> Any:
        if a is identity:
            a, b = b, a
        is_mask = isinstance(a, Tensor) and a.dtype is torch.bool
        return a if b is identity and is_mask else function(a, b)

    return apply


_and, _or = _without(True, operator.and_), _without(False, operator.or_)
_SAME_NAME = """
    abs add ceil clamp cos eq erf exp exp2 expm1 floor ge gt isnan le log log1p log2 lt maximum
    minimum mul ne neg pow reciprocal relu rsqrt sigmoid sin sqrt sub tanh where
"""
POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in _SAME_NAME.split()},
    "remainder": operator.mod,
    "clamp_min": ops.maximum,
    "clamp_max": ops.minimum,
    "bitwise_and": _and,
    "bitwise_or": _or,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "logical_and": lambda a, b: _and(_truth(a), _truth(b)),
    "logical_or": lambda a, b: _or(_truth(a), _truth(b)),
    "logical_xor": lambda a, b: _truth(a) ^ _truth(b),
    "logical_not": lambda a: ~_truth(a),
}
