"""Conditions are expressions worth 0 or 1, so `and` is their minimum and `or` their maximum."""

from __future__ import annotations

from collections.abc import Iterable

from fuser.ir.index.expr import (
    ONE,
    ZERO,
    Expr,
    Guarded,
    Less,
    Maximum,
    Minimum,
    expr,
    less,
    maximum,
    minimum,
    rewrite,
)

FALSE, TRUE = ZERO, ONE


def equal(a: Expr, b: Expr | int) -> Expr:
    return minimum(less(a, expr(b) + 1), less(b, a + 1))


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(both := condition.atom, Minimum):
        return conjuncts(both.left) + conjuncts(both.right)
    return [] if condition == TRUE else [condition]


def all_of(conditions: Iterable[Expr]) -> Expr:
    result = TRUE
    for condition in dict.fromkeys(part for whole in conditions for part in conjuncts(whole)):
        result = minimum(result, condition)
    return result


def negation(condition: Expr) -> Expr:
    match condition.atom:
        case Less(left, right):
            return less(right, left + 1)
        case Minimum(left, right):
            return maximum(negation(left), negation(right))
        case Maximum(left, right):
            return minimum(negation(left), negation(right))
    return 1 - condition


def guards_in(values: Iterable[Expr]) -> Expr:
    """The condition that makes every Guarded in these values keep its promise."""
    found = [atom for value in values for atom in value.atoms() if isinstance(atom, Guarded)]
    return all_of(less(rewrite(atom.left, Guarded), atom.right) for atom in found)
