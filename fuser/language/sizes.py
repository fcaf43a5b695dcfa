"""A symbolic extent as a traced function sees it: an int, whose value is taken only if needed.

    n = x.shape[-1]     n // 2, x[:, :n], torch.arange(n)     stay symbolic
                        if n > 1, range(n), n ** -0.5         take this call's value

A trace serves only the shapes for which all that was taken comes out the same.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from fuser.ir.index.conditions import equal
from fuser.ir.index.expr import Expr, expr, less


def _arithmetic(function: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[..., Any]:
    def apply(self: Size, other: Any) -> Any:
        a, b = (other, self) if swapped else (self, other)
        if not isinstance(other, Size | int | float):
            return NotImplemented
        divides = function in (operator.floordiv, operator.mod)
        is_symbolic = function not in (operator.truediv, operator.pow)
        if is_symbolic and not isinstance(other, float) and (not divides or b > 0):
            return sized(function(extent_of(a), extent_of(b)), self.evaluate)
        return function(_number(a), _number(b))

    return apply


def _comparison(
    on_numbers: Callable[[Any, Any], bool], on_extents: Callable[[Expr, Expr], Expr]
) -> Callable[..., Any]:
    def apply(self: Size, other: object) -> Any:
        if isinstance(other, float):
            return on_numbers(int(self), other)
        if not isinstance(other, Size | int):
            return NotImplemented
        return bool(int(self.evaluate(on_extents(self.extent, extent_of(other)))))

    return apply


class Size(torch.SymInt):
    """Torch's functions pass a SymInt on to us without asking for its value."""

    def __init__(self, extent: Expr, evaluate: Callable[[Expr], Any]) -> None:
        """`evaluate` gives an int, or a number that is computed at each call until `int` asks."""
        self.extent, self.evaluate = extent, evaluate

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __lt__ = _comparison(operator.lt, less)
    __le__ = _comparison(operator.le, lambda a, b: less(a, b + 1))
    __gt__ = _comparison(operator.gt, lambda a, b: less(b, a))
    __ge__ = _comparison(operator.ge, lambda a, b: less(b, a + 1))
    __eq__ = _comparison(operator.eq, equal)
    __ne__ = _comparison(operator.ne, lambda a, b: 1 - equal(a, b))

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        return int(self.evaluate(self.extent))

    __index__ = __int__

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(self.extent)


def _on_the_value(name: str) -> Callable[..., Any]:
    return lambda size, *others: getattr(int(size), name)(*map(_number, others))


for _name in ("and", "or", "xor", "lshift", "rshift", "divmod"):
    setattr(Size, f"__{_name}__", _on_the_value(f"__{_name}__"))
    setattr(Size, f"__r{_name}__", _on_the_value(f"__r{_name}__"))
for _name in ("__pos__", "__ceil__", "__floor__", "__trunc__", "__round__", "bit_length"):
    setattr(Size, _name, _on_the_value(_name))


def _number(x: Any) -> Any:
    return int(x) if isinstance(x, Size) else x


def sized(extent: Expr, evaluate: Callable[[Expr], Any]) -> int | Size:
    return Size(extent, evaluate) if extent.value is None else extent.value


def unwrapped(x: Any) -> Any:
    """The expression in the place of a Size. Whoever gets anything else checks it."""
    return x.extent if isinstance(x, Size) else x


def extent_of(x: int | Size | Expr) -> Expr:
    return expr(unwrapped(x))
