"""Integer expressions as C.

C divides negative numbers differently from Python, so `/` and `%` appear only where the dividend
is known not to be negative. A signed overflow is undefined, so data (ir/index/data.py) gets as many
bits as its range asks for, and what wraps is added up unsigned.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from fuser.codegen.cuda.lines import bare
from fuser.ir.index.conditions import TRUE, equal, joins_conditions
from fuser.ir.index.data import (
    INT32,
    INT64,
    Chosen,
    Fetch,
    Sealed,
    Wrapped,
    balanced,
    fits,
    is_data,
    is_within,
    wrapped_number,
)
from fuser.ir.index.expr import (
    MAX_EXTENT,
    ZERO,
    Atom,
    Expr,
    Guarded,
    Less,
    Maximum,
    Minimum,
    Product,
    Quotient,
    Range,
    Remainder,
    Var,
    Xor,
    expr,
    product_of,
    total,
)
from fuser.ir.index.segments import Edge

_TYPES = {INT32: "int", INT64: "long long", (-128, 127): "signed char", (0, 255): "unsigned char"}
_MOST_JOINED_WRAPS = 3

# Takes a term's factors and its scale, which is positive, and spells each.
Factors = Callable[[Product, int], list[str]]


def literal(value: int) -> str:
    if value == INT64[0]:
        return f"({value + 1}LL - 1)"  # C reads the digits before the sign
    return f"{value}LL" if abs(value) >= 2**31 else str(value)


def is_costly(atom: Atom) -> bool:
    """Whether it deserves a name, and to be worked out once."""
    if isinstance(atom, Quotient | Remainder):
        return not _is_power_of_two(atom.right)
    is_extremum = isinstance(atom, Minimum | Maximum)
    return isinstance(atom, Fetch | Wrapped | Chosen | Edge) or (
        is_extremum and not atom.expr.is_condition
    )


def is_long(whole: Expr) -> bool:
    """Whether it is data that takes 64 bits."""
    return is_data(whole) and not fits(whole, INT32)


def as_long(whole: Expr, text: str) -> str:
    """An operand's text, with a cast to 64 bits."""
    return f"widen({bare(text)})" if _is_short_wrap(whole) else f"(long long){text}"


def _is_short_wrap(whole: Expr) -> bool:
    """Such a number goes to 64 bits only through `widen`, for the reason that device.cuh gives."""
    return isinstance(atom := whole.atom, Wrapped) and atom.of_type != INT64


def _widened(whole: Expr, text: str) -> str:
    """For where C would widen it by itself."""
    return as_long(whole, text) if _is_short_wrap(whole) else text


def _alike(spell: Callable[[Expr], str], *sides: Expr) -> list[str]:
    """The operands of one operator, which C brings to the wider one's type."""
    if all(fits(side, INT32) for side in sides):
        return [spell(side) for side in sides]
    return [_widened(side, spell(side)) for side in sides]


def _is_power_of_two(divisor: Expr) -> bool:
    return divisor.value is not None and divisor.constant & (divisor.constant - 1) == 0


def _common_condition(whole: Expr) -> Atom | None:
    tests = Counter(
        atom
        for product, _ in whole.terms
        for atom in dict.fromkeys(product)
        if isinstance(atom, Less | Minimum | Maximum) and atom.expr.is_condition
    )
    return next((test for test, count in tests.most_common(1) if count > 1), None)


def _depth(term: tuple[Product, int]) -> int:
    return max((v.depth for atom in term[0] for v in atom.variables), default=0)


def _added_up(whole: Expr, factors: Factors) -> str:
    terms = sorted(whole.terms, key=_depth)
    if whole.constant or not terms:
        terms.append(((), whole.constant))
    text = ""
    for product, scale in terms:
        text += (" - " if scale < 0 else " + ") + " * ".join(factors(product, abs(scale)))
    return text[3:] if text[1] == "+" else f"-{text[3:]}"


@dataclass(frozen=True)
class Integers:
    named: Mapping[Atom, str]
    is_wide: bool  # products have 64 bits
    reciprocal: Callable[[Expr], str | None]  # the parameter that holds a divisor's, if one does
    unrolled: frozenset[Var]

    def numbers_in(self, whole: Expr) -> Expr:
        """The terms that are numbers once loops are unrolled, if there are others too.

        Spelled apart, the others take one register for all trips. NVRTC would mix the two kinds,
        and keep each trip's sum in a register of its own.
        """
        found = [x for x in whole.summands() if x.variables <= self.unrolled and not is_data(x)]
        return total(found) if len(found) < len(whole.terms) else ZERO

    def sum(self, whole: Expr) -> str:
        return self._in_64_bits(whole) if is_long(whole) else self._plain_sum(whole, self.atom)

    def offset(self, whole: Expr) -> str:
        """A sum that is used only where it fits: in 64 bits if `is_wide`, else in 32."""

        def spell(atom: Atom) -> str:  # an address has 64 bits in the end
            text = self._in_long_sum(atom)
            return f"(int){text}" if _is_short_wrap(atom.expr) else text

        return self._plain_sum(whole, spell)

    def _plain_sum(self, whole: Expr, spell: Callable[[Atom], str]) -> str:
        if whole.atom:
            return bare(spell(whole.atom))
        if test := _common_condition(whole):  # the normal form multiplies a selection out
            chosen = total(
                product_of(atom.expr for atom in product if atom != test) * scale
                for product, scale in whole.terms
                if test in product
            )
            rest = Expr(tuple(term for term in whole.terms if test not in term[0]), whole.constant)
            selection = f"{self.atom(test)} * {self.operand(chosen)}"
            return selection if rest == ZERO else f"{selection} + {self.summand(rest)}"

        def factors(product: Product, scale: int) -> list[str]:
            first, *others = self._factors(product, scale, spell)
            return [f"(long long){first}" if self.is_wide and others else first, *others]

        return _added_up(whole, factors)

    @staticmethod
    def _factors(product: Product, scale: int, spell: Callable[[Atom], str]) -> list[str]:
        texts = [spell(atom) for atom in product]
        return texts if texts and scale == 1 else [*texts, literal(scale)]

    def _in_long_sum(self, atom: Atom) -> str:
        return _widened(atom.expr, self.atom(atom))

    def _in_64_bits(self, whole: Expr) -> str:
        if not fits(whole, INT64):
            return self.in_type(whole, INT64)
        if whole.atom and is_long(whole):
            return bare(self.atom(whole.atom))

        def factors(product: Product, scale: int) -> list[str]:
            first, *others = self._factors(product, scale, self._in_long_sum)
            has_64_bits = not product or is_long(product[0].expr) or _is_short_wrap(product[0].expr)
            return [first if has_64_bits else f"(long long){first}", *others]

        return _added_up(whole, factors)

    def in_type(self, whole: Expr, of_type: Range) -> str:
        """The number of that type with the same low bits."""
        unsigned, signed = ("u64", INT64) if of_type == INT64 else ("u32", INT32)

        def factors(product: Product, scale: int) -> list[str]:
            spell = self._in_long_sum if of_type == INT64 else self.atom
            texts = [f"{unsigned}({bare(spell(atom))})" for atom in product]
            return texts if texts and scale == 1 else [*texts, f"{scale}u"]

        whole = self._with_one_wrap(whole, of_type, _MOST_JOINED_WRAPS)
        terms = tuple((product, wrapped_number(scale, signed)) for product, scale in whole.terms)
        low_bits = Expr(terms, wrapped_number(whole.constant, signed))
        return f"({_TYPES[of_type]})({_added_up(low_bits, factors)})"

    def _with_one_wrap(self, whole: Expr, of_type: Range, depth: int) -> Expr:
        """The same low bits: inner sums lose their own wrap, so that C can join constants."""
        parts = [expr(whole.constant)]
        for term in whole.summands():
            match term.terms:
                case (((Wrapped(value, own_type) as atom,), scale),) if (
                    depth and atom not in self.named and is_within(of_type, own_type)
                ):
                    parts.append(self._with_one_wrap(value, of_type, depth - 1) * scale)
                case _:
                    parts.append(term)
        return total(parts)

    def summand(self, whole: Expr) -> str:
        """Safe beside a `+` or a comparison."""
        return self.atom(whole.atom) if whole.atom else self.sum(whole)

    def operand(self, whole: Expr) -> str:
        if whole.atom:
            return self.atom(whole.atom)
        return self.sum(whole) if whole.low >= 0 and not whole.terms else f"({self.sum(whole)})"

    def atom(self, atom: Atom) -> str:
        """If it is data, it has 64 bits exactly when its range needs them."""
        if atom in self.named:
            return self.named[atom]
        text = self._spelled(atom)
        if isinstance(atom, Var | Fetch | Wrapped | Less) or not is_data(atom.expr):
            return text
        has_long_arguments = any(not fits(part, INT32) for part in atom.arguments)
        if is_within(atom.range, INT32):
            return f"((int){text})" if has_long_arguments else text
        return f"((long long){text})"

    def _spelled(self, atom: Atom) -> str:
        match atom:
            case Var(name):
                return name
            case Fetch(pointer, offset, valid) if valid == TRUE:
                return f"{pointer}[{self.offset(offset)}]"
            case Fetch(pointer, offset, valid):
                return f"load_if({self.sum(valid)}, {pointer}, {self.offset(offset)})"
            case Edge(limit, pointer, first, stride, count):
                numbers = ", ".join(map(self.sum, (first, stride, count, limit - 1)))
                return f"edge_of({pointer}, {numbers})"
            case Quotient() | Remainder():
                return self._shift(atom) if _is_power_of_two(atom.right) else self._division(atom)
            case Minimum() | Maximum():
                return self._extremum(atom)
            case Less(left, right):
                return self._comparison(left, right)
            case Xor(left, right):
                return f"({self.operand(left)} ^ {self.operand(right)})"
            case Chosen(test, then, otherwise):
                either = " : ".join(_alike(self.summand, then, otherwise))
                return f"({self.summand(test)} ? {either})"
            case Wrapped(value, of_type):
                return f"({self.in_type(value, of_type)})"
            case Sealed(value):
                return self.operand(value) if fits(value, INT32) else f"({self._in_64_bits(value)})"
        assert isinstance(atom, Guarded)
        return self.operand(atom.left)

    def _shift(self, atom: Quotient | Remainder) -> str:
        left, size = atom.left, atom.right.constant
        if isinstance(atom, Remainder):
            text, mask = _alike(self.operand, left, expr(size - 1))
            return f"({text} & {mask})"
        is_of_arguments = not is_data(left) and not any(v.depth for v in left.variables)
        if is_of_arguments and left.constant == size - 1 < MAX_EXTENT:
            return f"ceil_divide<{size}>({self.sum(left - left.constant)})"
        text = as_long(left, self.operand(left)) if size > 2**31 else self.operand(left)
        return f"({text} >> {size.bit_length() - 1})"

    def _division(self, atom: Quotient | Remainder) -> str:
        left, right, is_quotient = atom.left, atom.right, isinstance(atom, Quotient)
        needs_64_bits = self.is_wide or is_long(left) or right.low > INT32[1]
        signed, unsigned = ("long long", "u64") if needs_64_bits else ("int", "u32")
        if not needs_64_bits and (reciprocal := self.reciprocal(right)):
            sign = "<true>" if left.low < 0 else ""
            if is_quotient:
                return f"quotient_by{sign}({self.sum(left)}, {reciprocal})"
            return f"remainder_by{sign}({self.sum(left)}, {self.sum(right)}, {reciprocal})"
        if left.low >= 0:
            symbol = "/" if is_quotient else "%"
            return f"(({signed})({unsigned}({self.sum(left)}) {symbol} {self.operand(right)}))"
        function = "floor_divide" if is_quotient else "floor_remainder"
        if not is_quotient and left.low - right.high < INT32[0]:
            function = "integer_remainder"  # the other multiplies back, which could overflow
        dividend = _widened(left, self.sum(left)) if needs_64_bits else self.sum(left)
        return f"{function}<{signed}>({dividend}, {self.sum(right)})"

    def _extremum(self, atom: Minimum | Maximum) -> str:
        left, right, is_minimum = atom.left, atom.right, isinstance(atom, Minimum)
        if not joins_conditions(atom):
            return f"{'MIN' if is_minimum else 'MAX'}({', '.join(_alike(self.sum, left, right))})"
        if is_minimum and isinstance(upper := left.atom, Less):
            number, other = upper.left, upper.right - 1
            if equal(number, other) == atom.expr:
                return self._relation([(number, "==", other)])
        first = self.sum(left) if type(left.atom) is type(atom) else self.operand(left)
        return f"({first} {'&' if is_minimum else '|'} {self.operand(right)})"  # && would branch

    def _comparison(self, left: Expr, right: Expr) -> str:
        """The first spelling reads best: 127 < n as n >= 128, and i < j + 1 as i <= j."""
        excess, sums = left - right, (*left.summands(), *right.summands())
        numbers = self.numbers_in(excess) + excess.constant
        cannot_overflow = all(x.low >= 0 and not is_data(x) for x in sums)
        if numbers.terms and len((rest := numbers - excess).terms) > 1 and cannot_overflow:
            return f"({self.summand(numbers)} < {self.summand(rest)})"
        if not left.terms:
            spellings = [(right, ">", left), (right, ">=", left + 1)]
            is_inclusive = left.constant % 2 == 1
        else:
            spellings = [(left, "<", right), (left, "<=", right - 1)]
            is_inclusive = bool(right.terms) and right.constant == 1
        return self._relation(spellings[::-1] if is_inclusive else spellings)

    def _relation(self, spellings: list[tuple[Expr, str, Expr]]) -> str:
        """Of spellings that mean the same, the first of those that take the fewest bits."""
        left, symbol, right = spellings[0]
        if is_data(left) or is_data(right):
            fitting = (
                (sides[0], sign, sides[1])
                for of_type in (INT32, INT64)
                for a, sign, b in spellings
                if (sides := balanced(a, b, of_type))
            )
            left, symbol, right = next(fitting, spellings[0])
            first, second = _alike(self._exact, left, right)
            return f"({first} {symbol} {second})"
        return f"({self.summand(left)} {symbol} {self.summand(right)})"

    def _exact(self, side: Expr) -> str:
        """Beside data, a sum of indices may be of any size too."""
        if side.value is not None:
            return literal(side.value)
        return self.summand(side) if side.atom or fits(side, INT32) else self._in_64_bits(side)
