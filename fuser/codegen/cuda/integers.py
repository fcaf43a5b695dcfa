"""Integer expressions as C.

C divides negative numbers differently from Python, so `/` and `%` appear only where the dividend
is known not to be negative.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from fuser.codegen.cuda.lines import bare
from fuser.ir.index.conditions import TRUE, equal
from fuser.ir.index.expr import (
    MAX_EXTENT,
    ZERO,
    Atom,
    Expr,
    Fetch,
    Guarded,
    Less,
    Maximum,
    Minimum,
    Product,
    Quotient,
    Remainder,
    Var,
    Wide,
    Xor,
    product_of,
    total,
)


def literal(value: int) -> str:
    return f"{value}LL" if abs(value) >= 2**31 else str(value)


def is_costly(atom: Atom) -> bool:
    """Whether it deserves a name, and to be worked out once."""
    if isinstance(atom, Quotient | Remainder):
        return not _is_power_of_two(atom.right)
    is_extremum = isinstance(atom, Minimum | Maximum)
    return isinstance(atom, Fetch) or (is_extremum and not atom.expr.is_condition)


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


@dataclass(frozen=True)
class Integers:
    named: Mapping[Atom, str]
    is_wide: bool  # products have 64 bits

    def sum(self, whole: Expr) -> str:
        def depth(term: tuple[Product, int]) -> int:
            return max((v.depth for atom in term[0] for v in atom.variables), default=0)

        if whole.atom:
            return bare(self.atom(whole.atom))
        if test := _common_condition(whole):  # the normal form multiplies a selection out
            chosen = total(
                product_of(atom.expr for atom in product if atom != test) * scale
                for product, scale in whole.terms
                if test in product
            )
            rest = Expr(tuple(term for term in whole.terms if test not in term[0]), whole.constant)
            selection = f"{self.atom(test)} * {self.operand(chosen)}"
            return selection if rest == ZERO else f"{selection} + {self.summand(rest)}"
        text = ""
        for product, scale in sorted(whole.terms, key=depth):
            factors = [
                *map(self.atom, product),
                *([literal(abs(scale))] if abs(scale) != 1 else []),
            ]
            cast = "(long long)" if self.is_wide and len(factors) > 1 else ""
            text += (" - " if scale < 0 else " + ") + cast + " * ".join(factors)
        if whole.constant or not text:
            text += (" - " if whole.constant < 0 else " + ") + literal(abs(whole.constant))
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    def summand(self, whole: Expr) -> str:
        """Safe beside a `+` or a comparison."""
        return self.atom(whole.atom) if whole.atom else self.sum(whole)

    def operand(self, whole: Expr) -> str:
        if whole.atom:
            return self.atom(whole.atom)
        return self.sum(whole) if whole.low >= 0 and not whole.terms else f"({self.sum(whole)})"

    def atom(self, atom: Atom) -> str:
        if atom in self.named:
            return self.named[atom]
        match atom:
            case Var(name):
                return name
            case Fetch(pointer, offset, valid) if valid == TRUE:
                return f"{pointer}[{self.sum(offset)}]"
            case Fetch(pointer, offset, valid):
                return f"load_if({self.sum(valid)}, {pointer}, {self.sum(offset)})"
            case Quotient() | Remainder():
                return self._division(atom)
            case Minimum() | Maximum():
                return self._extremum(atom)
            case Less(left, right):
                return self._comparison(left, right)
            case Xor(left, right):
                return f"({self.operand(left)} ^ {self.operand(right)})"
            case Wide(left):
                return f"(long long){self.operand(left)}"
        assert isinstance(atom, Guarded)
        return self.operand(atom.left)

    def _division(self, atom: Quotient | Remainder) -> str:
        left, right, is_quotient = atom.left, atom.right, isinstance(atom, Quotient)
        if _is_power_of_two(right):
            size = right.constant
            if not is_quotient:
                return f"({self.operand(left)} & {size - 1})"
            if left.constant == size - 1 < MAX_EXTENT and not any(v.depth for v in left.variables):
                return f"ceil_divide<{size}>({self.sum(left - left.constant)})"
            return f"({self.operand(left)} >> {size.bit_length() - 1})"
        is_long = self.is_wide or any(isinstance(x, Wide | Fetch) for x in left.atoms())
        signed, unsigned = ("long long", "u64") if is_long else ("int", "u32")
        if left.low >= 0:
            symbol = "/" if is_quotient else "%"
            return f"(({signed})({unsigned}({self.sum(left)}) {symbol} {self.operand(right)}))"
        function = "floor_divide" if is_quotient else "floor_remainder"
        return f"{function}<{signed}>({self.sum(left)}, {self.sum(right)})"

    def _extremum(self, atom: Minimum | Maximum) -> str:
        left, right, is_minimum = atom.left, atom.right, isinstance(atom, Minimum)
        if not (left.is_condition and right.is_condition):
            return f"{'MIN' if is_minimum else 'MAX'}({self.sum(left)}, {self.sum(right)})"
        if is_minimum and isinstance(upper := left.atom, Less):
            number, other = upper.left, upper.right - 1
            if equal(number, other) == atom.expr:
                return f"({self.summand(number)} == {self.summand(other)})"
        first = self.sum(left) if type(left.atom) is type(atom) else self.operand(left)
        return f"({first} {'&' if is_minimum else '|'} {self.operand(right)})"  # && would branch

    def _comparison(self, left: Expr, right: Expr) -> str:
        side = self.summand
        if not left.terms:
            if left.constant % 2:  # 127 < n reads better as n >= 128
                return f"({side(right)} >= {side(left + 1)})"
            return f"({side(right)} > {side(left)})"
        if right.terms and right.constant == 1:
            return f"({side(left)} <= {side(right - 1)})"
        return f"({side(left)} < {side(right)})"
