"""Bounding an expression over a tile: `j <= i` may hold in it, or holds in all of it."""

from __future__ import annotations

from fuser.ir.index.expr import (
    Atom,
    Expr,
    Guarded,
    Less,
    Maximum,
    Minimum,
    Quotient,
    Var,
    Wide,
    expr,
    less,
    product_of,
    total,
)


def extreme(whole: Expr, over: frozenset[Var], greatest: bool) -> Expr:
    """A bound on `whole` while the variables `over` run through their ranges.

    The least value of a condition says that it always holds; the greatest, that it may.
    """
    parts = [expr(whole.constant)]
    for product, scale in whole.terms:
        moving = [atom for atom in product if not atom.variables.isdisjoint(over)]
        factor = Expr(((product, scale),), 0)
        if len(moving) == 1:
            rest = product_of(atom.expr for atom in product if atom is not moving[0]) * scale
            if rest.low >= 0 or rest.high <= 0:
                parts.append(rest * _extreme_atom(moving[0], over, greatest == (rest.low >= 0)))
                continue
        parts.append(expr(factor.range[greatest]) if moving else factor)
    return total(parts)


def _extreme_atom(atom: Atom, over: frozenset[Var], greatest: bool) -> Expr:
    match atom:
        case Var(limit=limit, low=low):
            return extreme(limit - 1, over, True) if greatest else expr(low)
        case Less(left, right):
            return less(extreme(left - right, over, not greatest), 0)
        case Minimum() | Maximum() | Wide():
            return atom.rebuild([extreme(side, over, greatest) for side in atom.arguments])
        case Quotient(left, right) | Guarded(left, right) if right.variables.isdisjoint(over):
            bound = extreme(left, over, greatest)
            return bound // right if isinstance(atom, Quotient) else bound
    return expr(atom.range[greatest])
