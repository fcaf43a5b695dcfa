"""Bounding an expression over a tile: `j <= i` may hold in it, or holds in all of it.

`j <= i + n` has no useful bound if the sum may wrap, and only the device knows `n`. So its bound is
that of the plain sum, together with a test that `n` is *tame*: too small to make anything wrap.
"""

from __future__ import annotations

from fuser.ir.index.conditions import all_of, negation
from fuser.ir.index.data import Chosen, Sealed, Wrapped, chosen, fits, is_within, sealed, wrapped
from fuser.ir.index.expr import (
    DEEPEST_PROOF,
    Atom,
    Expr,
    Guarded,
    Less,
    Maximum,
    Minimum,
    Quotient,
    Range,
    Var,
    expr,
    less,
    map_atoms,
    maximum,
    minimum,
    product_of,
    remembered,
    total,
)

TAME = 2**26
_LEFT_ALONE = (-2 * TAME, 2 * TAME)  # so that a sum of two tame numbers is not tamed again
ROOMY = (-(2**30), 2**30)  # two such values can be compared in 32 bits


@remembered
def extreme(whole: Expr, over: frozenset[Var], greatest: bool) -> Expr:
    """A bound on `whole` while the variables `over` run through their ranges.

    The least value of a condition says that it always holds; the greatest, that it may.
    """
    parts = [expr(whole.constant)]
    for term in whole.summands():
        ((product, scale),) = term.terms
        moving = [atom for atom in product if not atom.variables.isdisjoint(over)]
        if len(moving) == 1:
            rest = product_of(atom.expr for atom in product if atom is not moving[0]) * scale
            if rest.low >= 0 or rest.high <= 0:
                parts.append(rest * _extreme_atom(moving[0], over, greatest == (rest.low >= 0)))
                continue
        parts.append(_end_of(term.range, greatest) if moving else term)
    return total(parts)


def _end_of(ends: Range, greatest: bool) -> Expr:
    return expr(max(ends) if greatest else min(ends))


def _extreme_atom(atom: Atom, over: frozenset[Var], greatest: bool) -> Expr:
    match atom if atom.height <= DEEPEST_PROOF else None:
        case Var(limit=limit, low=low):
            return extreme(limit - 1, over, True) if greatest else expr(low)
        case Less(left, right):
            excess, is_tame = unwrapped(left - right, over)
            bound = less(extreme(excess, over, not greatest), 0)
            return maximum(bound, negation(is_tame)) if greatest else minimum(bound, is_tame)
        case Minimum() | Maximum() | Sealed():
            return atom.rebuild([extreme(side, over, greatest) for side in atom.arguments])
        case Chosen(test, then, otherwise):
            bounds = extreme(then, over, greatest), extreme(otherwise, over, greatest)
            if test.variables.isdisjoint(over):
                return chosen(test, *bounds)
            return maximum(*bounds) if greatest else minimum(*bounds)
        case Quotient(left, right) | Guarded(left, right) if right.variables.isdisjoint(over):
            bound = extreme(left, over, greatest)
            return bound // right if isinstance(atom, Quotient) else bound
    return _end_of(atom.range, greatest)


def tamed(whole: Expr, over: frozenset[Var], of_type: Range | None = None) -> tuple[Expr, Expr]:
    """The sum with a clamp on each large term that does not move, and the test that none acts.

    With a type, the two sums are equal only in that type's bits.
    """
    parts, tests = [expr(whole.constant)], []
    for term in whole.summands():
        if is_within(term.range, _LEFT_ALONE) or not term.variables.isdisjoint(over):
            parts.append(term)
            continue
        sign = 1 if term.terms[0][1] > 0 else -1
        value = wrapped(term * sign, of_type) if of_type else term * sign
        tests += [less(-TAME - 1, value), less(value, TAME + 1)]
        parts.append(minimum(maximum(value, expr(-TAME)), expr(TAME)) * sign)
    return total(parts), all_of(tests)


def unwrapped(whole: Expr, over: frozenset[Var]) -> tuple[Expr, Expr]:
    """`whole` with fewer wrapped sums of the variables `over`, and the test that it is the same."""
    tests = []

    def is_in_the_way(atom: Atom) -> bool:
        has_bounds = isinstance(atom, Wrapped | Sealed | Minimum | Maximum | Quotient | Chosen)
        return has_bounds and Wrapped in atom.kinds and not atom.variables.isdisjoint(over)

    def unwrap(atom: Atom, arguments: list[Expr]) -> Expr:
        if isinstance(atom, Wrapped):
            value, is_tame = tamed(arguments[0], over, atom.of_type)
            if fits(value, atom.of_type):
                tests.append(is_tame)
                return value if fits(value, ROOMY) else sealed(value)
        return atom.rebuild(arguments)

    return map_atoms(whole, is_in_the_way, unwrap), all_of(tests)
