"""Conditions are expressions worth 0 or 1, so `and` is their minimum and `or` their maximum."""

from __future__ import annotations

from collections.abc import Iterable

from fuser.ir.index.expr import (
    DEEPEST_PROOF,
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
    remembered,
    rewrite,
)

FALSE, TRUE = ZERO, ONE


def equal(a: Expr, b: Expr | int) -> Expr:
    return minimum(less(a, expr(b) + 1), less(b, a + 1))


def joins_conditions(atom: Minimum | Maximum) -> bool:
    """min(n, 1) is a condition too, but n is none."""
    return atom.left.is_condition and atom.right.is_condition


def conjuncts(condition: Expr) -> list[Expr]:
    parts, seen, pending = [], {TRUE}, [condition]
    while pending:
        if (part := pending.pop()) in seen:
            continue
        seen.add(part)
        if isinstance(both := part.atom, Minimum) and joins_conditions(both):
            pending += [both.right, both.left]
        else:
            parts.append(part)
    return parts


def all_of(conditions: Iterable[Expr]) -> Expr:
    result = TRUE
    for condition in dict.fromkeys(part for whole in conditions for part in conjuncts(whole)):
        result = minimum(result, condition)
    return result


def tightest(conditions: Iterable[Expr]) -> Expr:
    """All of them, with only the strictest of the comparisons that differ by a number."""
    kept: dict[object, tuple[int, Expr]] = {}
    for part in (part for whole in conditions for part in conjuncts(whole)):
        excess = part.atom.left - part.atom.right if isinstance(part.atom, Less) else None
        key, bound = (part, 0) if excess is None else (excess.terms, excess.constant)
        if key not in kept or kept[key][0] < bound:
            kept[key] = bound, part
    return all_of(part for _, part in kept.values())


@remembered
def negation(condition: Expr) -> Expr:
    match atom := condition.atom:
        case Less(left, right):
            return less(right, left + 1)
        case Minimum(left, right) if atom.height <= DEEPEST_PROOF and joins_conditions(atom):
            return maximum(negation(left), negation(right))
        case Maximum(left, right) if atom.height <= DEEPEST_PROOF and joins_conditions(atom):
            return minimum(negation(left), negation(right))
    return 1 - condition


def guards_in(values: Iterable[Expr]) -> Expr:
    """The condition that makes every Guarded in these values keep its promise."""
    atoms = (atom for value in values if Guarded in value.kinds for atom in value.atoms())
    found = [atom for atom in atoms if isinstance(atom, Guarded)]
    return all_of(less(rewrite(atom.left, Guarded), atom.right) for atom in found)
