"""Integer expressions in one normal form, each knowing its range.

An expression is a sum of products of atoms. Division is floor division, and it simplifies by
range: with 0 <= i < 128, `(o * 128 + i) // 128` is `o`. Conditions are expressions worth 0 or 1.
What cannot be proved is left as it is, so a failed proof costs a guard, never a wrong index.

Atoms are shared: after a chain of views, an index is small as a graph and exponential as a tree. So
whatever looks inside atoms visits each once, and without recursion.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

UNBOUNDED = 2**62
MAX_EXTENT = 2**31 - 2**16  # leaves room for a tile's overhang in a 32-bit index
_LARGEST_DIVISOR = 2**61  # with which a dividend still fits 64 bits
DEEPEST_PROOF = 48  # of an atom that is nested deeper, a proof that recurses takes only the range
_LONGEST_KEY = 200
_DEEPEST_TEXT = 4

Range = tuple[int, int]  # the least and the greatest value
remembered = lru_cache(maxsize=1 << 14)


class _Keyed:
    """Equal when spelled alike. The spelling also orders terms, so output is repeatable."""

    key: str

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Keyed) and self.key == other.key)

    def __hash__(self) -> int:
        return hash(self.key)


class Atom(_Keyed):
    range: Range
    variables: frozenset[Var]
    kinds: frozenset[type]  # its own class, and those of all the atoms in it
    height: int  # how deep atoms are nested in it

    def __post_init__(self) -> None:
        inner = [atom for argument in self.arguments for atom in argument.outermost]
        vars(self).update(key=_shortened(self.spelling()))  # first, as a set needs its hash
        own = frozenset([self] if isinstance(self, Var) else [])
        vars(self).update(
            variables=own.union(*[atom.variables for atom in inner]),
            kinds=frozenset([type(self)]).union(*[atom.kinds for atom in inner]),
            height=1 + max([atom.height for atom in inner], default=0),
        )
        vars(self).update(range=self.ends())

    @cached_property
    def expr(self) -> Expr:
        return Expr((((self,), 1),), 0)

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return ()

    def spelling(self) -> str:
        """It must hold every field: results are remembered from one kernel to the next."""
        return f"{type(self).__name__}({','.join([part.key for part in self.arguments])})"

    def ends(self) -> Range:
        raise NotImplementedError

    def rebuild(self, arguments: list[Expr]) -> Expr:
        """The same operation on other arguments, simplified."""
        raise NotImplementedError

    def compute(self, *numbers: int) -> int:
        """The same operation on numbers."""
        raise NotImplementedError

    def text(self, name_of: Callable[[Var], str], depth: int) -> str:
        if isinstance(self, Var):
            return name_of(self)
        texts = [part.text(name_of, depth - 1) if depth else "..." for part in self.arguments]
        if isinstance(self, Quotient | Remainder):
            symbol = "//" if isinstance(self, Quotient) else "%"
            left, right = (f"({text})" if " " in text else text for text in texts)
            return f"({left} {symbol} {right})"
        return f"{type(self).__name__.lower()}({', '.join(texts)})"


def _shortened(spelling: str) -> str:
    if len(spelling) <= _LONGEST_KEY:
        return spelling
    return spelling[:_LONGEST_KEY] + hashlib.blake2b(spelling.encode(), digest_size=16).hexdigest()


@dataclass(frozen=True, eq=False, repr=False)
class Var(Atom):
    """low <= value < limit. Deeper variables change more often, and come last in a sum."""

    name: str
    limit: Expr
    low: int = 0
    depth: int = 0

    def spelling(self) -> str:
        return f"{self.name}<{self.low}:{self.limit.key}@{self.depth}>"

    def ends(self) -> Range:
        return self.low, max(self.low, self.limit.high - 1)


@dataclass(frozen=True, eq=False, repr=False)
class Bounded(Atom):
    """Some function of its arguments, of which only 0 <= value < limit is known."""

    limit: Expr

    def ends(self) -> Range:
        return 0, max(self.limit.high - 1, 0)


@dataclass(frozen=True, eq=False, repr=False)
class _Pair(Atom):
    left: Expr
    right: Expr

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return self.left, self.right


class Quotient(_Pair):
    """left // right, for right >= 1."""

    def ends(self) -> Range:
        divisors = max(self.right.low, 1), max(self.right.high, 1)
        ends = [x // d for x in self.left.range for d in divisors]
        low, high = min(ends), max(ends)
        if self.right.terms and self.height <= DEEPEST_PROOF and _raised(self.left) != self.left:
            # With i < m * n, i // n is less than m, however small n may be.
            high = max(low, min(high, (_raised(self.left) // self.right).high))
        return low, high

    def rebuild(self, arguments: list[Expr]) -> Expr:
        return arguments[0] // arguments[1]

    def compute(self, *numbers: int) -> int:
        return numbers[0] // numbers[1]


class Remainder(_Pair):
    """left % right, for right >= 1."""

    def ends(self) -> Range:
        top = max(self.right.high - 1, 0)
        return 0, min(top, self.left.high) if self.left.low >= 0 else top

    def rebuild(self, arguments: list[Expr]) -> Expr:
        return arguments[0] % arguments[1]

    def compute(self, *numbers: int) -> int:
        return numbers[0] % numbers[1]


class Guarded(_Pair):
    """`left`, in a statement that runs only where left < right."""

    def ends(self) -> Range:
        return self.left.low, max(self.left.low, min(self.left.high, self.right.high - 1))

    def rebuild(self, arguments: list[Expr]) -> Expr:
        return guarded(*arguments)

    def compute(self, *numbers: int) -> int:
        return numbers[0]


class Xor(_Pair):
    def ends(self) -> Range:
        return 0, 2 ** max(self.left.high, self.right.high).bit_length() - 1

    def rebuild(self, arguments: list[Expr]) -> Expr:
        return arguments[0] ^ arguments[1]

    def compute(self, *numbers: int) -> int:
        return numbers[0] ^ numbers[1]


class Minimum(_Pair):
    """The lesser of two. Of two conditions it is their `and`."""

    def ends(self) -> Range:
        return min(self.left.low, self.right.low), min(self.left.high, self.right.high)

    def rebuild(self, arguments: list[Expr]) -> Expr:
        return minimum(*arguments)

    def compute(self, *numbers: int) -> int:
        return min(numbers)


class Maximum(_Pair):
    """The greater of two. Of two conditions it is their `or`."""

    def ends(self) -> Range:
        return max(self.left.low, self.right.low), max(self.left.high, self.right.high)

    def rebuild(self, arguments: list[Expr]) -> Expr:
        return maximum(*arguments)

    def compute(self, *numbers: int) -> int:
        return max(numbers)


class Less(_Pair):
    def ends(self) -> Range:
        return 0, 1

    def rebuild(self, arguments: list[Expr]) -> Expr:
        return less(*arguments)

    def compute(self, *numbers: int) -> int:
        return int(numbers[0] < numbers[1])


Product = tuple[Atom, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Expr(_Keyed):
    """constant + the sum of coefficient * product."""

    terms: tuple[tuple[Product, int], ...]
    constant: int

    @cached_property
    def key(self) -> str:  # type: ignore[override]
        parts = [f"{scale}*{'*'.join([a.key for a in product])}" for product, scale in self.terms]
        return "+".join([*parts, str(self.constant)])

    @cached_property
    def range(self) -> Range:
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
    def outermost(self) -> list[Atom]:
        """The factors of all its terms."""
        return [atom for product, _ in self.terms for atom in product]

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*[atom.variables for atom in self.outermost])

    @cached_property
    def kinds(self) -> frozenset[type]:
        return frozenset().union(*[atom.kinds for atom in self.outermost])

    def summands(self) -> list[Expr]:
        """Each term on its own, without the constant."""
        return [Expr((term,), 0) for term in self.terms]

    def atoms(self) -> Iterator[Atom]:
        """Every atom, however deep, once, in the order of reading."""
        seen, pending = set(), self.outermost[::-1]
        while pending:
            if (atom := pending.pop()) not in seen:
                seen.add(atom)
                yield atom
                pending += reversed([x for part in atom.arguments for x in part.outermost])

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
        if factor in (0, 1):
            return self if factor else ZERO
        terms = tuple([(product, scale * factor) for product, scale in self.terms])
        return Expr(terms, self.constant * factor)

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
        changed = self.variables.intersection(values)
        return _substituted(self, frozenset([(v, values[v]) for v in changed])) if changed else self

    def evaluate(self, values: Mapping[str, int]) -> int:
        """The value on the host, given every variable's by name."""
        if not self.terms:
            return self.constant
        numbers: dict[Atom, int] = {}

        def add_up(whole: Expr) -> int:
            return whole.constant + sum(
                [math.prod([numbers[a] for a in p], start=scale) for p, scale in whole.terms]
            )

        for atom in self._in_order_of_evaluation:
            if isinstance(atom, Var):
                numbers[atom] = values[atom.name]
            else:
                numbers[atom] = atom.compute(*map(add_up, atom.arguments))
        return add_up(self)

    @cached_property
    def _in_order_of_evaluation(self) -> list[Atom]:
        return innermost_first([self])

    def text(
        self,
        name_of: Callable[[Var], str] = lambda variable: variable.name,
        depth: int = _DEEPEST_TEXT,
    ) -> str:
        parts = []
        for product, scale in self.terms:
            factors = [atom.text(name_of, depth) for atom in product]
            parts.append(" * ".join(factors if scale == 1 else [str(scale), *factors]))
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts)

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


@remembered
def _multiply(first: Expr, second: Expr) -> Expr:
    return _collect(
        (tuple(sorted(p + q, key=lambda atom: atom.key)), a * b)
        for p, a in (*first.terms, ((), first.constant))
        for q, b in (*second.terms, ((), second.constant))
    )


# ---- Rewriting ----


def innermost_first(
    wholes: Sequence[Expr], enters: Callable[[Atom], bool] = lambda atom: True
) -> list[Atom]:
    """The atoms that pass a test and lie in none that fails it, each after those in it."""
    order: list[Atom] = []
    seen: set[Atom] = set()
    pending = [(atom, False) for whole in reversed(wholes) for atom in whole.outermost]
    while pending:
        atom, is_ready = pending.pop()
        if is_ready:
            order.append(atom)
        elif atom not in seen and enters(atom):
            seen.add(atom)
            pending.append((atom, True))
            pending += [(inner, False) for part in atom.arguments for inner in part.outermost]
    return order


def map_atoms(
    whole: Expr, enters: Callable[[Atom], bool], change: Callable[[Atom, list[Expr]], Expr]
) -> Expr:
    """Replace the atoms that `innermost_first` finds. `change` gets each with its new arguments."""
    new: dict[Atom, Expr] = {}

    def rebuilt(part: Expr) -> Expr:
        if new.keys().isdisjoint(part.outermost):
            return part
        terms = [
            math.prod([new.get(atom, atom.expr) for atom in product], start=expr(scale))
            for product, scale in part.terms
        ]
        return total(terms) + part.constant

    for atom in innermost_first([whole], enters):
        new[atom] = change(atom, [rebuilt(part) for part in atom.arguments])
    return rebuilt(whole)


@remembered
def _substituted(whole: Expr, pairs: frozenset[tuple[Var, Expr]]) -> Expr:
    values = dict(pairs)

    def change(atom: Atom, arguments: list[Expr]) -> Expr:
        return values[atom] if isinstance(atom, Var) else atom.rebuild(arguments)

    return map_atoms(whole, lambda atom: not atom.variables.isdisjoint(values), change)


@remembered
def rewrite(whole: Expr, kind: type) -> Expr:
    """Spell out every Remainder as `a - b * (a // b)`, or drop every Guarded's promise."""

    def spell(atom: Atom, parts: list[Expr]) -> Expr:
        if not isinstance(atom, kind):
            return atom.rebuild(parts)
        return parts[0] - parts[1] * (parts[0] // parts[1]) if kind is Remainder else parts[0]

    def enters(atom: Atom) -> bool:
        return kind in atom.kinds and (kind is Guarded or atom.height <= DEEPEST_PROOF)

    return map_atoms(whole, enters, spell)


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


@remembered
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
        case Quotient(left, right) if (right * divisor).low < _LARGEST_DIVISOR:
            # (x // a + c) // d = (x + c a) // (a d)
            quotient = (left + right * rest.constant) // (right * divisor)
            return quotient, Remainder(rest, divisor).expr
        case Remainder(left, right) if not rest.constant:
            times, uneven = _multiples(right, divisor)
            if uneven == ZERO:  # x % (t d) // d = x // d % t
                return left // divisor % times, left % divisor
    return Quotient(rest, divisor).expr, Remainder(rest, divisor).expr


# ---- Comparison ----


@remembered
def _ceiling(atom: Atom) -> Expr:
    """An expression that the atom never exceeds."""
    match atom:
        case Var(limit=limit) | Remainder(right=limit) | Guarded(right=limit) if limit.terms:
            return limit - 1
        case Bounded(limit) if limit.terms:
            return limit - 1
        case Quotient(left, right) if atom.height <= DEEPEST_PROOF and _raised(left) != left:
            return _raised(left) // right
    return atom.expr


@remembered
def _raised(whole: Expr) -> Expr:
    return total(
        product_of(map(_ceiling, product)) * scale
        if scale > 0 and all(atom.range[0] >= 0 for atom in product)
        else Expr(((product, scale),), 0)
        for product, scale in whole.terms
    ) + whole.constant  # fmt: skip


@remembered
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


@remembered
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


def minimum(a: Expr, b: Expr) -> Expr:
    if proves_less(a, b + 1):
        return a
    return b if proves_less(b, a + 1) else Minimum(a, b).expr


def maximum(a: Expr, b: Expr) -> Expr:
    if proves_less(a, b + 1):
        return b
    return a if proves_less(b, a + 1) else Maximum(a, b).expr
