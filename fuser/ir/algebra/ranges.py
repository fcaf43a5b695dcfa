"""Keeping what a rewrite rounds to 16 bits within the type's range, at both ends.

The user rounds weights times factors. With the factors moved behind the sum, we round the bare
weights, whose greatest in a row lies from 2 ** lift to 2 ** (lift + slack).

- bfloat16 has float32's range, so the danger is the sum, which nothing has divided yet. A negative
  lift gives it room, and costs nothing: float32 has 16 more bits than bfloat16 to underflow into.
- float16 holds up to 2 ** 16. The lift puts our greatest weight no lower than the user's, so that
  nothing underflows earlier, and the slack gets the room that is left.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch

from fuser.ir.algebra.separating import Separation
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.operations import Alias, function_of
from fuser.ir.graph.records import Node, Number, Use

MOST_SLACK = 8
_FLOAT16_POWER = 15  # of the greatest power of 2 in float16
_BFLOAT16_LIFT = -16


class Range(NamedTuple):
    lift: int
    most_slack: int


def range_of(separation: Separation) -> Range | None:
    """None if no lift is safe, as when float16 would round a weight times an unknown number."""
    lifts, types = [0], set()
    for tensor, has_companions in _roundings(separation):
        types.add(tensor.dtype)
        if tensor.dtype is torch.float16:
            greatest = _greatest(tensor, separation)
            if has_companions and greatest is None:
                return None
            power = (
                _FLOAT16_POWER
                if greatest is None
                else math.ceil(math.log2(max(greatest, 1)) - 1e-9)
            )
            lifts.append(min(power, _FLOAT16_POWER))
    if types == {torch.bfloat16}:
        return Range(_BFLOAT16_LIFT, MOST_SLACK)
    return Range(max(lifts), min(MOST_SLACK, _FLOAT16_POWER - max(lifts)))


def _roundings(separation: Separation) -> list[tuple[Node, bool]]:
    """Each term that is rounded, and whether anything that stays with the weights scales it."""
    accompanied, found = set[Node](), []
    for tensor, link in separation.links.items():
        source, function = link.through.tensor, function_of(tensor)
        scales = function in ("mul", "rounded_mul", "div") and not link.moves_factor
        if scales or source in accompanied:
            accompanied.add(tensor)
        rounded = {"cast": tensor, "product": source}.get(function)
        if rounded is not None and rounded.dtype in HALF_TYPES:
            found.append((rounded, rounded in accompanied))
    return found


# ---- The greatest value that the user's graph rounds ----

_ON_NUMBERS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("cast", "max", "sum"), float),
    **dict.fromkeys(("mul", "rounded_mul"), operator.mul),
    "add": operator.add,
    "sub": operator.sub,
    "div": operator.truediv,
    "neg": operator.neg,
    "reciprocal": lambda x: 1 / x,
    "exp": math.exp,
    "exp2": math.exp2,
    "pow": math.pow,
    "log": math.log,
    "log2": math.log2,
}
_AT_MOST_ONE = ("sigmoid", "tanh", "erf", "sin", "cos", "uniform")
_DEEPEST = 64


def _greatest(term: Node, separation: Separation) -> float | None:
    """A term is greatest in a row of one score. It must then be the same for every score."""
    first, second = (_in_a_row_of(score, term, separation) for score in (0.0, 1.0))
    if first is None or second is None or not math.isclose(first, second):
        return None
    return abs(first) if math.isfinite(first) else None


def _in_a_row_of(score: float, term: Node, separation: Separation) -> float | None:
    known: dict[Node, float | None] = {separation.scores: score}

    def value(x: Use | Number, depth: int) -> float | None:
        if not isinstance(x, Use):
            return float(x)
        if x.tensor not in known:
            known[x.tensor] = computed(x.tensor, depth + 1) if depth < _DEEPEST else None
        return known[x.tensor]

    def computed(tensor: Node, depth: int) -> float | None:
        operands, function = tensor.operation.operands, function_of(tensor)
        if function in _AT_MOST_ONE or tensor.dtype is torch.bool:
            return 1.0
        if type(tensor.operation) is Alias:
            return value(operands[0], depth)
        if function in ("where", "maximum", "minimum"):  # guards of empty rows, masks and sinks
            choices = (x for x in operands[-2:] if isinstance(x, Use))
            return next((v for x in choices if (v := value(x, depth)) is not None), None)
        values = [value(x, depth) for x in operands]
        if function == "mul" and 0 in values:
            return 0.0
        if function == "add":  # another exponential in a denominator only makes the term smaller
            values = [
                0.0 if v is None and _is_exponential(x) else v
                for v, x in zip(values, operands, strict=True)
            ]
        if function not in _ON_NUMBERS or None in values:
            return None
        try:
            return _ON_NUMBERS[function](*values)
        except (ArithmeticError, ValueError):
            return None

    return computed(term, 0)


def _is_exponential(x: Use | Number) -> bool:
    return isinstance(x, Use) and function_of(x.tensor) in ("exp", "exp2")
