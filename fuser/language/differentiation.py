"""Reverse-mode differentiation of pointwise operations, as more operations of the same fusion.

    y = tanh(x * c)        gradient(y, g, x) is  g * (1 - y * y) * c

Nothing is summed. Where an operand is broadcast, its gradient keeps the result's shape and holds
what each element of the result contributes, so the caller chooses where and how to add those up.
At kinks and ties the slopes are torch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.operations import Pointwise
from fuser.ir.graph.order import Order
from fuser.ir.graph.records import Use
from fuser.language import ops
from fuser.language.handles import Tensor, tensor_of

# Takes the result's gradient, the result and the operands. None is a gradient of 0.
Rule = Callable[..., Tensor | None]


def _same(g: Tensor, *unused: object) -> Tensor:
    return g


def _flat(*unused: object) -> None:
    return None


def _if_chosen(g: Tensor, y: Tensor, mine: Tensor, other: Any) -> Tensor:
    """Of a maximum or a minimum. Two tensors share a tie; a number is a clamp's bound."""
    share = ops.where(ops.eq(mine, other), g * 0.5, g) if isinstance(other, Tensor) else g
    return ops.where(ops.eq(y, mine), share, 0.0)


def _by_base(g: Tensor, y: Tensor, base: Tensor, exponent: Any) -> Tensor | None:
    if isinstance(exponent, Tensor):
        return ops.where(ops.eq(exponent, 0), 0.0, g * exponent * base ** (exponent - 1))
    return g * exponent * base ** (exponent - 1) if exponent else None


def _by_exponent(g: Tensor, y: Tensor, base: Any, exponent: Tensor) -> Tensor:
    if not isinstance(base, Tensor):
        return g * y * (math.log(base) if base > 0 else 0.0 if base == 0 else math.nan)
    return ops.where(ops.eq(base, 0) & (exponent >= 0), 0.0, g * y * ops.log(base))


_CHOICE: tuple[Rule, ...] = (_if_chosen, lambda g, y, a, b: _if_chosen(g, y, b, a))
_RULES: dict[str, tuple[Rule, ...]] = {  # one for each operand
    "cast": (_same,),
    "floor": (_flat,),
    "ceil": (_flat,),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: ops.where(x > 0, g, ops.where(x < 0, -g, 0.0)),),
    "relu": (lambda g, y, x: ops.where(x > 0, g, 0.0),),
    "reciprocal": (lambda g, y, x: -g * y * y,),
    "exp": (lambda g, y, x: g * y,),
    "exp2": (lambda g, y, x: g * y * math.log(2),),
    "expm1": (lambda g, y, x: g * (y + 1),),
    "log": (lambda g, y, x: g / x,),
    "log2": (lambda g, y, x: g / (x * math.log(2)),),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "sqrt": (lambda g, y, x: g / (y * 2),),
    "rsqrt": (lambda g, y, x: g * y * y * y * -0.5,),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "sigmoid": (lambda g, y, x: g * y * (1 - y),),
    "erf": (lambda g, y, x: g * ops.exp(-x * x) * (2 / math.sqrt(math.pi)),),
    "sin": (lambda g, y, x: g * ops.cos(x),),
    "cos": (lambda g, y, x: -g * ops.sin(x),),
    "add": (_same, _same),
    "sub": (_same, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "floor_divide": (_flat, _flat),
    "remainder": (_same, lambda g, y, a, b: -g * (a // b)),
    "pow": (_by_base, _by_exponent),
    "maximum": _CHOICE,
    "minimum": _CHOICE,
    "where": (
        _flat,
        lambda g, y, test, a, b: ops.where(test, g, 0.0),
        lambda g, y, test, a, b: ops.where(test, 0.0, g),
    ),
}


def gradient(result: Tensor, seed: Tensor, source: Tensor) -> Tensor:
    """The float32 gradient of `source`, element by element, if `seed` is that of `result`."""
    order, varying = [tensor_of(node) for node in Order([result._node]).order], {source}
    for tensor in order:
        if tensor.dtype.is_floating_point and not varying.isdisjoint(tensor.producers):
            varying.add(tensor)
    found = {result: seed if seed.dtype is torch.float32 else ops.cast(seed, torch.float32)}
    for tensor in reversed(order):
        if tensor is source or tensor not in found or tensor not in varying:
            continue
        operation = tensor._node.operation
        if not isinstance(operation, Pointwise) or operation.function not in _RULES:
            raise DefinitionError(
                f"{tensor.name} lies between {source.name} and {result.name}, but only pointwise "
                "operations are differentiated. Write its gradient with fuser.ops."
            )
        operands = [tensor_of(x.tensor) if isinstance(x, Use) else x for x in operation.operands]
        for operand, rule in zip(operands, _RULES[operation.function], strict=True):
            if isinstance(operand, Tensor) and operand in varying:
                part = rule(found[tensor], tensor, *operands)
                if part is not None:
                    found[operand] = found[operand] + part if operand in found else part
    return found[source] if source in found else found[result] * 0.0
