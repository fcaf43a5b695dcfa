"""Small whole and half powers by products and roots. A general power takes some 70 instructions.

    x ** -0.5   becomes   rsqrt(x)          x ** 1.5   becomes   |x * sqrt(x)|

Gradients are taken first, since that of x * sqrt(x) is NaN at 0.
"""

from __future__ import annotations

import math
from functools import partial, reduce

import torch

from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.operations import Pointwise
from fuser.ir.graph.records import Graph, Node, Use

_GREATEST = 4
_BY_ONE_FUNCTION = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}  # as in torch, at -inf too

_wide = partial(pointwise, dtype=torch.float32)


def cheapen_powers(graph: Graph) -> None:
    for tensor in list(graph.live.order):
        match tensor.operation:
            case Pointwise((Use() as base, int(exponent) | float(exponent)), "pow"):
                is_small = 0 < abs(exponent) <= _GREATEST and 2 * exponent % 1 == 0
                if is_small and base.tensor.dtype.is_floating_point:
                    graph.redefine(tensor, _power(base, exponent))


def _power(base: Use, exponent: float) -> Pointwise:
    if function := _BY_ONE_FUNCTION.get(exponent):
        return Pointwise((base,), function)
    count, half = divmod(abs(exponent), 1)
    x = base.tensor
    if half:
        x = _wide("where", pointwise("eq", x, -math.inf), math.inf, x)
    factors: list[Node] = [x] * int(count) + ([_wide("sqrt", x)] if half else [])
    value = reduce(partial(_wide, "mul"), factors)
    value = _wide("abs", value) if half else value  # of -0
    result = Use(value, base.dims)
    if exponent < 0:
        return Pointwise((result,), "reciprocal")
    return Pointwise((result, 1.0), "rounded_mul")  # so that its bits are the same in any kernel
