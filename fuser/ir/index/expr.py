"""Integer expressions in one normal form, each knowing its range.

An expression is a sum of products of atoms. Division is floor division, and it simplifies by
range: with 0 <= i < 128, `(o * 128 + i) // 128` is `o`. Conditions are expressions worth 0 or 1.
What cannot be proved is left as it is, so a failed proof costs a guard, never a wrong index.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

UNBOUNDED = 2**62
MAX_EXTENT = 2**31 - 2**16  # leaves room for a tile's overhang in a 32-bit index
_remembered = lru_cache(maxsize=1 << 14)


class _Keyed:
    """Equal when spelled alike. The spelling also orders terms, so output is repeatable.

    It must hold every field: results are remembered from one kernel to the next.
    """

    @cached_property
    def key(self) -> str:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Keyed) and self.key == other.key)

    def __hash__(self) -> int:
        return hash(self.key)


class Atom(_Keyed):
    @property
    def arguments(self) -> tuple[Expr, ...]:
        return ()

    @cached_property
    def range(self) -> tuple[int, int]:
        raise NotImplementedError

    def rebuild(self, arguments: list[Expr]) -> Expr:
        """The same operation on other arguments, simplified."""
        raise NotImplementedError

    def evaluate(self, values: Mapping[str, int]) -> int:
        return _ON_THE_HOST[type(self)](*(x.evaluate(values) for x in self.arguments))

    def text(self, name_of: Callable[[Var], str]) -> str:
        if isinstance(self, Var):
            return name_of(self)
        texts = [argument.text(name_of) for argument in self.arguments]
        if isinstance(self, Quotient | Remainder):
            symbol = "//" if isinstance(self, Quotient) else "%"
            left, right = (f"({text})" if " " in text else text for text in texts)
            return f"({left} {symbol} {right})"
        return f"{type(self).__name__.lower()}({', '.join(texts)})"

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(argument.variables for argument in self.arguments))

    @cached_property
    def expr(self) -> Expr:
        return Expr((((self,), 1),), 0)


@dataclass(frozen=True, eq=False, repr=False)
class Var(Atom):
    """low <= value < limit. Deeper variables change more often, and come last in a sum."""

    name: str
    limit: Expr
    low: int = 0
    depth: int = 0

    @cached_property
    def key(self) -> str:
        return f"{self.name}<{self.low}:{self.limit.key}@{self.depth}>"

    @cached_property
    def range(self) -> tuple[int, int]:
        return self.low, max(self.low, self.limit.high - 1)

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset([self])

    def evaluate(self, values: Mapping[str, int]) -> int:
        return values[self.name]


@dataclass(frozen=True, eq=False, repr=False)
class _Pair(Atom):
    left: Expr
    right: Expr

    @cached_property
    def key(self) -> str:
        return f"{type(self).__name__}({self.left.key},{self.right.key})"

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return self.left, self.right

    def rebuild(self, arguments: list[Expr]) -> Expr:
        return _SIMPLIFIED[type(self)](*arguments)


class Quotient(_Pair):
    """left // right, for right >= 1."""

    @cached_property
    def range(self) -> tuple[int, int]:
        divisors = max(self.right.low, 1), max(self.right.high, 1)
        ends = [x // d for x in self.left.range for d in divisors]
        return min(ends), max(ends)


class Remainder(_Pair):
    """left % right, for right >= 1."""

    @cached_property
    def range(self) -> tuple[int, int]:
        top = max(self.right.high - 1, 0)
        return 0, min(top, self.left.high) if self.left.low >= 0 else top


class Guarded(_Pair):
    """`left`, in a statement that runs only where left < right."""

    @cached_property
    def range(self) -> tuple[int, int]:
        return self.left.low, max(self.left.low, min(self.left.high, self.right.high - 1))


class Xor(_Pair):
    @cached_property
    def range(self) -> tuple[int, int]:
        return 0, 2 ** max(self.left.high, self.right.high).bit_length() - 1


class Minimum(_Pair):
    """The lesser of two. Of two conditions it is their `and`."""

    @cached_property
    def range(self) -> tuple[int, int]:
        return min(self.left.low, self.right.low), min(self.left.high, self.right.high)


class Maximum(_Pair):
    """The greater of two. Of two conditions it is their `or`."""

    @cached_property
    def range(self) -> tuple[int, int]:
        return max(self.left.low, self.right.low), max(self.left.high, self.right.high)


class Less(_Pair):
    @cached_property
    def range(self) -> tuple[int, int]:
        return 0, 1


class Wide(_Pair):
    """`left` in 64 bits, so that what is computed from it has 64 bits too."""

    @cached_property
    def range(self) -> tuple[int, int]:
        return self.left.range


@dataclass(frozen=True, eq=False, repr=False)
class Fetch(Atom):
    """An integer read on the device: `pointer[offset]` where `valid`, else 0."""

    pointer: str
    offset: Expr
    valid: Expr
    low: int
    high: int

    @cached_property
    def key(self) -> str:
        return f"{self.pointer}[{self.offset.key}?{self.valid.key}]<{self.low}:{self.high}>"

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return self.offset, self.valid

    @cached_property
    def range(self) -> tuple[int, int]:
        return self.low, self.high

    def rebuild(self, arguments: list[Expr]) -> Expr:
        return Fetch(self.pointer, arguments[0], arguments[1], self.low, self.high).expr


Product = tuple[Atom, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Expr(_Keyed):
    """constant + the sum of coefficient * product."""

    terms: tuple[tuple[Product, int], ...]
    constant: int

    @cached_property
    def key(self) -> str:
        parts = [f"{scale}*{'*'.join(a.key for a in product)}" for product, scale in self.terms]
        return "+".join([*parts, str(self.constant)])

    @cached_property
    def range(self) -> tuple[int, int]:
        low = high = self.constant
        for product, scale in self.terms:
            ends = [scale]
            for atom in product:
                ends = [end * x for end in (min(ends), max(ends)) for x in atom.range]
            low, high = low + min(ends), high + max(ends)
        return low, high

    @property
    def low(self) -> int:
        return self.range[0]

    @property
    def high(self) -> int:
        return self.range[1]

    @property
    def value(self) -> int | None:
        """The number, if it is one."""
        return None if self.terms else self.constant

    @property
    def is_condition(self) -> bool:
        return self.low >= 0 and self.high <= 1

    @property
    def atom(self) -> Atom | None:
        """The atom, if it is exactly one."""
        match self.terms, self.constant:
            case (((atom,), 1),), 0:
                return atom
        return None

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(a.variables for product, _ in self.terms for a in product))

    def atoms(self) -> Iterator[Atom]:
        """Every atom, however deep."""
        for product, _ in self.terms:
            for atom in product:
                yield atom
                for argument in atom.arguments:
                    yield from argument.atoms()

    def __add__(self, other: Expr | int) -> Expr:
        other = expr(other)
        if not other.terms:
            return Expr(self.terms, self.constant + other.constant) if other.constant else self
        return _collect([*self.terms, *other.terms], self.constant + other.constant)

    def __mul__(self, other: Expr | int) -> Expr:
        other = expr(other)
        if other.terms:
            return _multiply(self, other) if self.terms else other * self.constant
        factor = other.constant
        terms = tuple((product, scale * factor) for product, scale in self.terms if factor)
        return self if factor == 1 else Expr(terms, self.constant * factor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr | int) -> Expr:
        return self + -expr(other)

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __floordiv__(self, other: Expr | int) -> Expr:
        return _divide(self, expr(other))[0]

    def __mod__(self, other: Expr | int) -> Expr:
        return _divide(self, expr(other))[1]

    def __xor__(self, other: Expr) -> Expr:
        if self.value is not None and other.value is not None:
            return expr(self.value ^ other.value)
        return self + other if 0 in (self.value, other.value) else Xor(self, other).expr

    def substitute(self, values: Mapping[Var, Expr]) -> Expr:
        if self.variables.isdisjoint(values):
            return self
        return total(
            math.prod((_substitute(atom, values) for atom in product), start=expr(scale))
            for product, scale in self.terms
        ) + self.constant  # fmt: skip

    def evaluate(self, values: Mapping[str, int]) -> int:
        """The value on the host, given every variable's by name."""
        return self.constant + sum(
            scale * math.prod(atom.evaluate(values) for atom in product)
            for product, scale in self.terms
        )

    def text(self, name_of: Callable[[Var], str] = lambda variable: variable.name) -> str:
        parts = [
            " * ".join([str(scale)] * (scale != 1) + [atom.text(name_of) for atom in product])
            for product, scale in self.terms
        ]
        return " + ".join(parts + [str(self.constant)] * bool(self.constant or not parts))

    def __repr__(self) -> str:
        return self.text()

    def is_multiple_of(self, factor: int) -> bool:
        return self.constant % factor == 0 and all(s % factor == 0 for _, s in self.terms)


def expr(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else Expr((), value)


ZERO, ONE = expr(0), expr(1)


def variable(name: str, limit: Expr | int, low: int = 0, depth: int = 0) -> Var:
    return Var(name, expr(limit), low, depth)


def total(parts: Iterable[Expr]) -> Expr:
    return _collect(term for part in parts for term in (*part.terms, ((), part.constant)))


def product_of(parts: Iterable[Expr]) -> Expr:
    return math.prod(parts, start=ONE)


def ceil_divide(a: Expr, b: Expr | int) -> Expr:
    return (a + b - 1) // b


def _collect(terms: Iterable[tuple[Product, int]], constant: int = 0) -> Expr:
    scales: dict[Product, int] = {}
    for product, scale in terms:
        scales[product] = scales.get(product, 0) + scale
    constant += scales.pop((), 0)
    kept = [term for term in scales.items() if term[1]]
    kept.sort(key=lambda term: [atom.key for atom in term[0]])
    return Expr(tuple(kept), constant)


@_remembered
def _multiply(first: Expr, second: Expr) -> Expr:
    return _collect(
        (tuple(sorted(p + q, key=lambda atom: atom.key)), a * b)
        for p, a in (*first.terms, ((), first.constant))
        for q, b in (*second.terms, ((), second.constant))
    )


def _substitute(atom: Atom, values: Mapping[Var, Expr]) -> Expr:
    if isinstance(atom, Var):
        return values.get(atom, atom.expr)
    if atom.variables.isdisjoint(values):
        return atom.expr
    return atom.rebuild([argument.substitute(values) for argument in atom.arguments])


@_remembered
def rewrite(whole: Expr, kind: type) -> Expr:
    """Spell out every Remainder as `a - b * (a // b)`, or drop every Guarded's promise."""

    def spell(atom: Atom) -> Expr:
        if not atom.arguments:
            return atom.expr
        parts = [rewrite(argument, kind) for argument in atom.arguments]
        if not isinstance(atom, kind):
            return atom.rebuild(parts)
        return parts[0] - parts[1] * (parts[0] // parts[1]) if kind is Remainder else parts[0]

    if not any(isinstance(atom, kind) for atom in whole.atoms()):
        return whole
    return total(product_of(map(spell, p)) * scale for p, scale in whole.terms) + whole.constant


# ---- Division ----


def _multiples(whole: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """(q, r) with whole = q * divisor + r, q holding the terms that visibly divide."""
    if whole == divisor:
        return ONE, ZERO
    if divisor.terms and (divisor.constant or len(divisor.terms) > 1):
        return ZERO, whole
    factors, size = divisor.terms[0] if divisor.terms else ((), divisor.constant)
    quotient, rest = [], []
    for product, scale in whole.terms:
        remaining = list(product)
        for factor in factors:
            if factor in remaining:
                remaining.remove(factor)
        if scale % size == 0 and len(remaining) == len(product) - len(factors):
            quotient.append((tuple(remaining), scale // size))
        else:
            rest.append((product, scale))
    carried, left = (0, whole.constant) if factors else divmod(whole.constant, size)
    return _collect(quotient, carried), Expr(tuple(rest), left)


def _small_remainder(whole: Expr, size: int) -> tuple[int, Expr, Expr] | None:
    """The largest g > 1 dividing `size` with whole = g * q + r and 0 <= r < g, as (g, q, r)."""
    for factor in sorted({math.gcd(scale, size) for _, scale in whole.terms}, reverse=True):
        if factor > 1:
            quotient, rest = _multiples(whole, expr(factor))
            if rest.low >= 0 and rest.high < factor:
                return factor, quotient, rest
    return None


@_remembered
def _divide(whole: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    if divisor.high <= 0:  # only an empty tensor has such an extent, and it is never indexed
        return ZERO, ZERO
    quotient, rest = _multiples(whole, divisor)
    more, remainder = _divide_rest(rest, divisor)
    return quotient + more, remainder


def _divide_rest(rest: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    if rest.low >= 0 and proves_less(rest, divisor):
        return ZERO, rest
    if (size := divisor.value) and rest.low // size == rest.high // size:
        return expr(rest.low // size), rest - rest.low // size * size
    if rest.high < 0 <= rest.low + divisor.low:
        return -ONE, rest + divisor
    common = math.gcd(divisor.constant, *(scale for _, scale in divisor.terms))
    if found := _small_remainder(rest, common):  # (g q + r) // (g d) = q // d
        factor, coarse, fine = found
        quotient, remainder = _divide(coarse, _multiples(divisor, expr(factor))[0])
        return quotient, remainder * factor + fine
    if (bare := rewrite(rest, Guarded)) != rest:
        return _divide(bare, divisor)
    match (rest - rest.constant).atom:
        case Quotient(left, right):  # (x // a + c) // d = (x + c a) // (a d)
            return (left + right * rest.constant) // (right * divisor), Remainder(
                rest, divisor
            ).expr
        case Remainder(left, right) if not rest.constant:
            times, uneven = _multiples(right, divisor)
            if uneven == ZERO:  # x % (t d) // d = x // d % t
                return left // divisor % times, left % divisor
    return Quotient(rest, divisor).expr, Remainder(rest, divisor).expr


# ---- Comparison ----


def _ceiling(atom: Atom) -> Expr:
    """An expression that the atom never exceeds."""
    match atom:
        case Var(limit=limit) | Remainder(right=limit) | Guarded(right=limit) if limit.terms:
            return limit - 1
        case Quotient(left, right) if (top := _raised(left)) != left:
            return top // right
    return atom.expr


def _raised(whole: Expr) -> Expr:
    return total(
        product_of(map(_ceiling, product)) * scale
        if scale > 0 and all(atom.range[0] >= 0 for atom in product)
        else Expr(((product, scale),), 0)
        for product, scale in whole.terms
    ) + whole.constant  # fmt: skip


@_remembered
def proves_less(a: Expr, b: Expr) -> bool:
    excess = a - b
    while excess.high >= 0:
        if excess.low >= 0 or (raised := _raised(excess)) == excess:
            return False
        excess = raised
    return True


def proves_equal(a: Expr, b: Expr) -> bool:
    if a == b or (a - b).range == (0, 0):
        return True
    excess = rewrite(a - b, Guarded)
    return excess.range == (0, 0) or rewrite(excess, Remainder).range == (0, 0)


@_remembered
def less(a: Expr | int, b: Expr | int) -> Expr:
    excess = expr(a) - b
    if excess.low >= 0:
        return ZERO
    if proves_less(excess, ZERO):
        return ONE
    if found := _small_remainder(excess, 0):  # g q + r < 0 exactly when q < 0
        return less(found[1], 0)
    right = _collect(((p, -s) for p, s in excess.terms if s < 0), max(-excess.constant, 0))
    return Less(excess + right, right).expr


def guarded(value: Expr, limit: Expr) -> Expr:
    return value if proves_less(value, limit) else Guarded(value, limit).expr


def widened(value: Expr) -> Expr:
    return value if all(isinstance(p[0], Wide) for p, _ in value.terms) else Wide(value, ZERO).expr


def minimum(a: Expr, b: Expr) -> Expr:
    if proves_less(a, b + 1):
        return a
    return b if proves_less(b, a + 1) else Minimum(a, b).expr


def maximum(a: Expr, b: Expr) -> Expr:
    if proves_less(a, b + 1):
        return b
    return a if proves_less(b, a + 1) else Maximum(a, b).expr


# What each pair computes: of expressions, and of numbers.
_OPERATORS: dict[type, Callable[..., Any]] = {
    Quotient: operator.floordiv,
    Remainder: operator.mod,
    Xor: operator.xor,
}
_SIMPLIFIED: dict[type, Callable[..., Expr]] = {
    **_OPERATORS,
    Minimum: minimum,
    Maximum: maximum,
    Less: less,
    Guarded: guarded,
    Wide: lambda value, _: widened(value),
}
_ON_THE_HOST: dict[type, Callable[..., int]] = {
    **_OPERATORS,
    Minimum: min,
    Maximum: max,
    Less: operator.lt,
    Guarded: lambda value, _: value,
}
