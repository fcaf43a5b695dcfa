"""A gradient on its way back: a tensor, with the scalar factors and the masks that it still lacks.

    s = where(j <= i, (q k') * c, -inf)        gives q k' the term   (ds, factors c, masks j <= i)

The factors wait until after the next sum, where there are fewer elements, and so a 16-bit gradient
enters a product as it is. The masks wait until just before that sum, so that what they hide gives
exactly 0 even where a slope is infinite.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import torch

from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.functions import FUNCTIONS, Result
from fuser.ir.graph.records import Node, Number

Value = Node | Number
Mask = tuple[Node, bool]  # a condition, and what it is where the gradient passes


def _quotient(a: float, b: float) -> float:
    return a / b if b else a * math.inf


_ON_NUMBERS: dict[str, Callable[..., float]] = {  # those that `operator` lacks
    "cast": float,
    "div": _quotient,
    "reciprocal": lambda x: _quotient(1, x),
}


def computed(function: str, *operands: Value, dtype: torch.dtype | None = None) -> Value:
    """A pointwise function, in float32 unless told. What a factor of 1 makes plain is left out."""
    first, last = operands[0], operands[-1]
    if function == "where" and isinstance(first, bool):
        return operands[1 if first else 2]
    if function in ("mul", "rounded_mul", "div", "rounded_div") and _is_one(last):
        return first
    if function in ("mul", "rounded_mul") and _is_one(first):
        return last
    if not any(isinstance(x, Node) for x in operands):
        name = function.removeprefix("rounded_")
        return (_ON_NUMBERS.get(name) or getattr(operator, name))(*operands)
    is_condition = FUNCTIONS[function].result is Result.Boolean or function in ("and", "not")
    return pointwise(function, *operands, dtype=None if is_condition else dtype or torch.float32)


def tensor(function: str, *operands: Value) -> Node:
    result = computed(function, *operands)
    assert isinstance(result, Node)
    return result


def _is_one(x: Value) -> bool:
    return not isinstance(x, Node) and x == 1


def _operator(function: str, is_reflected: bool = False) -> Callable[..., Any]:
    return lambda *given: applied(function, *(given[::-1] if is_reflected else given))


@dataclass(frozen=True)
class Factor:
    """A tensor with Python's operators, as the derivatives in functions.py use them."""

    node: Node

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __rsub__, __rpow__ = _operator("sub", True), _operator("pow", True)
    __neg__, __pow__, __floordiv__ = map(_operator, ("neg", "pow", "floor_divide"))
    __lt__, __le__, __gt__, __ge__, __and__ = map(_operator, ("lt", "le", "gt", "ge", "and"))


def as_factor(x: Value) -> Factor | Number:
    return Factor(x) if isinstance(x, Node) else x


def _plain(x: Any) -> Value:
    return x.whole() if isinstance(x, Term) else x.node if isinstance(x, Factor) else x


def applied(function: str, *operands: Any) -> Any:
    """Any function of factors and numbers, or a choice among terms. None is a term that is 0."""
    if function == "where" and any(x is None or isinstance(x, Term) for x in operands):
        test, *choices = _plain(operands[0]), *operands[1:]
        terms = [x if isinstance(x, Term) else None for x in choices]
        if not isinstance(test, Node):
            return terms[0 if test else 1]
        parts = [x.masked(test, side) for x, side in zip(terms, (True, False), strict=True) if x]
        return sum(parts[1:], parts[0]) if parts else None
    return as_factor(computed(function, *map(_plain, operands)))


@dataclass(frozen=True)
class Term:
    """It has the rank of its tensor, and extent 1 along any dimension where it is constant."""

    core: Node
    number: float = 1.0
    scalars: tuple[tuple[str, Node], ...] = ()  # each with "mul" or "div"
    masks: tuple[Mask, ...] = ()
    met: tuple[Mask, ...] = ()  # the core is 0 already wherever these hide it
    inner: tuple[Node, float] | None = None  # it is that tensor times its gradient, times a number

    def __mul__(self, other: Any) -> Term:
        return self._scaled("mul", _plain(other))

    def __truediv__(self, other: Any) -> Term:
        return self._scaled("div", _plain(other))

    def __neg__(self) -> Term:
        return self * -1.0

    def _scaled(self, function: str, by: Value) -> Term:
        # A slope that may be infinite must not wait until after the mask that hides it.
        is_masked_slope = function == "mul" and self.masks and not self.core.ndim
        if isinstance(by, Node) and (by.ndim or is_masked_slope):
            return replace(self, core=tensor(function, self.core, by), met=(), inner=None)
        if isinstance(by, Node):
            return replace(self, scalars=(*self.scalars, (function, by)), inner=None)
        by = by if function == "mul" else _quotient(1, by)
        inner = self.inner and (self.inner[0], self.inner[1] * by)
        return replace(self, number=self.number * by, inner=inner)

    def masked(self, test: Node, side: bool) -> Term:
        masks = tuple(dict.fromkeys([*self.masks, (test, side)]))
        return replace(self, masks=masks, inner=None)

    def __add__(self, other: Term) -> Term:
        """What both still lack goes on waiting."""
        masks = tuple(mask for mask in self.masks if mask in other.masks)
        pairs = zip(self.scalars, other.scalars, strict=False)
        scalars = tuple(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        number = self.number if abs(self.number) == abs(other.number) else 1.0

        def rest(term: Term) -> tuple[Node, bool]:
            own = term.number / number if number else 1.0
            hidden = tuple(mask for mask in term.masks if mask not in masks)
            part = Term(term.core, abs(own), term.scalars[len(scalars) :], hidden, term.met)
            return part.whole(), own < 0

        (a, is_a_negative), (b, is_b_negative) = rest(self), rest(other)
        core = tensor("add" if is_a_negative == is_b_negative else "sub", a, b)
        return Term(core, -number if is_a_negative else number, scalars, masks)

    def with_core(self, core: Node) -> Term:
        """The same factors, on something that is linear in the core and has had the masks."""
        return Term(core, self.number, self.scalars)

    def masked_core(self) -> Node:
        core = self.core
        for test, side in (mask for mask in self.masks if mask not in self.met):
            choices = (core, 0.0) if side else (0.0, core)
            core = pointwise("where", test, *choices, dtype=core.dtype)
        return core

    def whole(self) -> Node:
        factor: Value = self.number
        for function, scalar in self.scalars:
            factor = computed(function, factor, scalar)
        is_negation = not isinstance(factor, Node) and factor == -1
        # What a mask hid stays 0 beside a divisor of 0, as in a mean over no rows.
        scaling = "mul_unless_zero" if "div" in dict(self.scalars) else "mul"
        core = tensor("neg", self.core) if is_negation else tensor(scaling, self.core, factor)
        is_finite = not isinstance(factor, Node) and math.isfinite(factor)
        return Term(core, masks=self.masks, met=self.met if is_finite else ()).masked_core()
