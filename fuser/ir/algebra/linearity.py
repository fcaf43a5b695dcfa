"""Which operations a factor passes through, and what is known of a factor's sign and size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cache

import torch

from fuser.ir.graph.dtypes import FLOAT8_TYPES
from fuser.ir.graph.extents import is_like_a_length
from fuser.ir.graph.operations import Alias, Extent, function_of
from fuser.ir.graph.order import Order
from fuser.ir.graph.records import Node, Number, Use
from fuser.ir.graph.sameness import varying_dims

# f(c * x) = c * f(x), where x is the operand at one of these places.
_LINEAR_IN = {
    "mul": (0, 1),
    "rounded_mul": (0, 1),
    "div": (0,),
    "rounded_div": (0,),
    "neg": (0,),
    "cast": (0,),
    "where": (1, 2),  # if the other is 0
    "sum": (0,),
    "product": (0, 1),
}
DIVISIONS = ("div", "rounded_div")
SCALINGS = ("mul", "rounded_mul", *DIVISIONS)
ROUNDED = {"mul": "rounded_mul", "div": "rounded_div"}  # these never become part of a multiply-add

# The result is positive if all, or any, of the operands are.
_KEEPS_POSITIVE = {
    **dict.fromkeys((*SCALINGS, "add", "sqrt", "rsqrt", "reciprocal", "minimum"), all),
    "maximum": any,
}
_MODERATE = 1e-30, 1e30  # a number beyond these could make a product 0 or infinite

_AT_MOST_ONE = ("sigmoid", "tanh", "coarse_tanh", "erf", "sin", "cos", "uniform")
# The most that the result's magnitude can be, given the most for each operand.
_BOUNDS: dict[str, Callable[[Iterable[float]], float]] = {
    **dict.fromkeys(("cast", "neg", "abs", "relu", "where", "maximum", "minimum"), max),
    **dict.fromkeys(("mul", "rounded_mul"), math.prod),
    **dict.fromkeys(("add", "sub"), sum),
}


def is_linear_in(tensor: Node, use: Use, may_saturate: bool = False) -> bool:
    operation, function = tensor.operation, function_of(tensor)
    if type(operation) is Alias:
        return True
    if function == "cast" and tensor.dtype in FLOAT8_TYPES:
        return may_saturate
    place = operation.operands.index(use)
    if function == "where" and place > 0 and operation.operands[3 - place] != 0:
        return False
    return tensor.dtype.is_floating_point and place in _LINEAR_IN.get(function, ())


def is_constant_along(operand: Use | Number, dim: int) -> bool:
    return not isinstance(operand, Use) or dim not in varying_dims(operand)


def is_positive(x: Use | Number) -> bool:
    def holds(operand: Use | Number) -> bool:
        if isinstance(operand, Use):
            return of_tensor(operand.tensor)
        return _MODERATE[0] <= operand <= _MODERATE[1]

    @cache
    def of_tensor(tensor: Node) -> bool:
        operands, function = tensor.operation.operands, function_of(tensor)
        if isinstance(tensor.operation, Extent):  # an empty tensor has nothing to scale
            return is_like_a_length(tensor.operation.extent)
        if not tensor.dtype.is_floating_point:  # integers wrap
            return False
        if function == "pow":
            return holds(operands[0]) and not isinstance(operands[1], Use) and abs(operands[1]) <= 1
        if function == "cast" or type(tensor.operation) is Alias:
            is_exact = function != "cast" or tensor.dtype.itemsize == 4
            return is_exact and holds(operands[0])
        return function in _KEEPS_POSITIVE and _KEEPS_POSITIVE[function](map(holds, operands))

    return holds(x)


def bound_of(x: Use | Number) -> float:
    """The most that its magnitude can be, or inf."""
    bounds: dict[Node, float] = {}

    def known(operand: Use | Number) -> float:
        return bounds[operand.tensor] if isinstance(operand, Use) else abs(operand)

    for tensor in Order([x.tensor]).order if isinstance(x, Use) else ():
        function, bound = function_of(tensor), math.inf
        if function in _AT_MOST_ONE or tensor.dtype is torch.bool:
            bound = 1.0
        elif isinstance(tensor.operation, Alias):
            bound = known(tensor.operation.operands[0])
        elif function in _BOUNDS and tensor.dtype.is_floating_point:
            bound = _BOUNDS[function](map(known, tensor.operation.operands))
        bounds[tensor] = math.inf if math.isnan(bound) else bound
    return known(x)
