"""The integers that a user's formula computes, which may be of any size.

An index of our own fits 32 bits whatever its range says, because the call's size class sees to it.
Nothing sees to that for `table[i] * 1000003 + n`. An expression with one of the atoms here in it
*is data*: it is printed in as many bits as its range asks for, so that C computes it exactly.
Where a tensor's type cannot hold the exact value, `Wrapped` gives what torch would.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fuser.ir.index.conditions import FALSE, TRUE, negation
from fuser.ir.index.expr import (
    Atom,
    Expr,
    Less,
    Maximum,
    Range,
    Var,
    expr,
    innermost_first,
    maximum,
    minimum,
)

INT32: Range = (-(2**31), 2**31 - 1)
INT64: Range = (-(2**63), 2**63 - 1)
_MOST_FACTORS = 48  # in all the terms of one sum


class Given(Var):
    """A scalar argument."""

    def spelling(self) -> str:
        return f"{super().spelling()}given"


@dataclass(frozen=True, eq=False, repr=False)
class Fetch(Atom):
    """An integer read on the device: `pointer[offset]` where `valid`, else 0."""

    pointer: str
    offset: Expr
    valid: Expr
    of_type: Range

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return self.offset, self.valid

    def spelling(self) -> str:
        return f"{self.pointer}[{self.offset.key}?{self.valid.key}]{self.of_type}"

    def ends(self) -> Range:
        return self.of_type

    def rebuild(self, arguments: list[Expr]) -> Expr:
        return Fetch(self.pointer, arguments[0], arguments[1], self.of_type).expr


@dataclass(frozen=True, eq=False, repr=False)
class Wrapped(Atom):
    """The number of a type that has the same low bits as `value`."""

    value: Expr
    of_type: Range

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return (self.value,)

    def spelling(self) -> str:
        return f"Wrapped({self.value.key}){self.of_type}"

    def ends(self) -> Range:
        return self.value.range if is_within(self.value.range, self.of_type) else self.of_type

    def rebuild(self, arguments: list[Expr]) -> Expr:
        (value,) = arguments
        return Wrapped(value, self.of_type).expr if value.terms else wrapped(value, self.of_type)

    def compute(self, *numbers: int) -> int:
        return wrapped_number(numbers[0], self.of_type)


@dataclass(frozen=True, eq=False, repr=False)
class Sealed(Atom):
    """`value`, as data, and with its terms kept from those around it."""

    value: Expr

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return (self.value,)

    def ends(self) -> Range:
        return self.value.range

    def rebuild(self, arguments: list[Expr]) -> Expr:
        return sealed(arguments[0])

    def compute(self, *numbers: int) -> int:
        return numbers[0]


@dataclass(frozen=True, eq=False, repr=False)
class Chosen(Atom):
    """`then` where the test holds, else `otherwise`."""

    test: Expr
    then: Expr
    otherwise: Expr

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return self.test, self.then, self.otherwise

    def ends(self) -> Range:
        return min(self.then.low, self.otherwise.low), max(self.then.high, self.otherwise.high)

    def rebuild(self, arguments: list[Expr]) -> Expr:
        return chosen(*arguments)

    def compute(self, *numbers: int) -> int:
        return numbers[1] if numbers[0] else numbers[2]


_KINDS_OF_DATA = frozenset({Given, Fetch, Wrapped, Sealed})


def is_data(whole: Expr) -> bool:
    return not _KINDS_OF_DATA.isdisjoint(whole.kinds)


def is_within(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def reach(whole: Expr) -> Range:
    """The range of all that arises in adding up the terms, in any order."""
    low, high = min(whole.constant, 0), max(whole.constant, 0)
    greatest_product = 0
    for term in whole.summands():
        low, high = low + min(term.low, 0), high + max(term.high, 0)
        ((_, scale),) = term.terms
        if scale < 0:  # it is multiplied out before it is subtracted
            greatest_product = max(greatest_product, -term.low)
    return low, max(high, greatest_product)


def fits(whole: Expr, of_type: Range) -> bool:
    return is_within(reach(whole), of_type)


def wrapped_number(number: int, of_type: Range) -> int:
    low, high = of_type
    return (number - low) % (high - low + 1) + low


def wrapped(value: Expr, of_type: Range) -> Expr:
    if value.value is not None:
        return expr(wrapped_number(value.value, of_type))
    if fits(value, of_type):
        return value
    match value.atom:
        case Maximum(x, other) if other == -x and fits(x, of_type):  # |least| is the least again
            return maximum(x, wrapped(other, of_type))
    return Wrapped(value, of_type).expr


def sealed(value: Expr) -> Expr:
    is_one_piece = not value.terms or isinstance(value.atom, Given | Fetch | Wrapped | Sealed)
    return value if is_one_piece else Sealed(value).expr


def chosen(test: Expr, then: Expr, otherwise: Expr) -> Expr:
    if test == TRUE or then == otherwise:
        return then
    if test == FALSE:
        return otherwise
    if then.is_condition and otherwise.is_condition:
        return maximum(minimum(test, then), minimum(negation(test), otherwise))
    return Chosen(test, then, otherwise).expr


def balanced(left: Expr, right: Expr, of_type: Range) -> tuple[Expr, Expr] | None:
    """Two sides with the same difference, which both fit: `i < j + n` may be `i - j < n`."""
    excess = left - right
    candidates = [(left, right)]
    for term in filter(is_data, excess.summands()):
        candidates += [(term, term - excess), (excess - term, -term)]
    return next(((a, b) for a, b in candidates if fits(a, of_type) and fits(b, of_type)), None)


def exactly(function: Callable[..., Expr], *operands: Expr, of_type: Range = INT64) -> Expr:
    """The function's value in a type, in a form that is short and that no step of C overflows in.

    The normal form multiplies out, and moves terms across `<` and into `//`. Where that goes too
    far, the operands are sealed first.
    """
    value = function(*operands)
    if value in operands:
        return value
    if not _is_printable(value, operands):
        value = function(*map(sealed, operands))
    value = wrapped(value, of_type)
    return value if is_data(value) or fits(value, INT32) else sealed(value)


def _is_printable(value: Expr, operands: tuple[Expr, ...]) -> bool:
    """Of the atoms that are new in it. The operands are printable, whatever their ranges say."""
    old_atoms = {atom for whole in operands for atom in whole.outermost}
    old_sums = {*operands, *(part for atom in old_atoms for part in atom.arguments)}

    def is_exact(whole: Expr) -> bool:
        return whole in old_sums or fits(whole, INT64 if is_data(whole) else INT32)

    def has_exact_arguments(atom: Atom) -> bool:
        if not isinstance(atom, Less):
            return all(map(is_exact, atom.arguments))
        left, right = atom.left, atom.right
        if is_data(atom.expr):
            return any(balanced(left, side, INT64) for side in (right, right - 1))
        return is_exact(left) and is_exact(right - 1 if right.constant == 1 else right)

    new_atoms = innermost_first([value], lambda atom: atom not in old_atoms)
    return len(value.outermost) <= _MOST_FACTORS and all(map(has_exact_arguments, new_atoms))
