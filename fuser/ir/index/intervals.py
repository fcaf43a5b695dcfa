"""Solving a condition for one variable: `step * 128 <= row` holds while step < row // 128 + 1.

Two intervals are kept apart, as sinks and a window need; more are joined.
"""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from fuser.ir.index.bounds import ROOMY, tamed, unwrapped
from fuser.ir.index.conditions import joins_conditions, negation
from fuser.ir.index.data import INT32, chosen, fits, is_data, sealed
from fuser.ir.index.expr import (
    DEEPEST_PROOF,
    ONE,
    ZERO,
    Expr,
    Less,
    Maximum,
    Minimum,
    Var,
    maximum,
    minimum,
    remembered,
)


class Interval(NamedTuple):
    """start <= value < stop."""

    start: Expr
    stop: Expr


Intervals = tuple[Interval, ...]


@remembered
def solve(condition: Expr, variable: Var, extent: Expr) -> Intervals:
    """One or two intervals that hold every value below `extent` for which the condition is true."""
    if variable not in condition.variables:
        return (Interval(ZERO, chosen(condition, extent, ZERO)),)
    atom = condition.atom
    match atom if atom and atom.height <= DEEPEST_PROOF else None:
        case Minimum(left, right) as both if joins_conditions(both):
            return _in_both(solve(left, variable, extent), solve(right, variable, extent))
        case Maximum(left, right) as either if joins_conditions(either):
            for varying, fixed in ((left, right), (right, left)):
                if variable not in fixed.variables:
                    return _or_all(fixed, solve(varying, variable, extent), extent)
            return _at_most_two(solve(left, variable, extent) + solve(right, variable, extent))
        case Less(left, right):
            excess, is_same = unwrapped(left - right, frozenset([variable]))
            return _or_all(negation(is_same), _where_negative(excess, variable, extent), extent)
    return (Interval(ZERO, extent),)


@remembered
def _where_negative(excess: Expr, variable: Var, extent: Expr) -> Intervals:
    moving = [term for term in excess.summands() if variable in term.variables]
    match [term.terms[0] for term in moving]:
        case [((Minimum() | Maximum() as extremum,), scale)] if extremum.height <= DEEPEST_PROOF:
            # max(a, b) < c is a < c and b < c, which solves abs(i - j) < w.
            first, second = (
                _where_negative(excess - moving[0] + side * scale, variable, extent)
                for side in extremum.arguments
            )
            needs_both = isinstance(extremum, Maximum) == (scale > 0)
            return _in_both(first, second) if needs_both else _at_most_two(first + second)
    rest = excess.substitute({variable: ZERO})
    slope = (excess - rest).substitute({variable: ONE})
    if slope.low <= 0 <= slope.high or excess != rest + variable.expr * slope:
        return (Interval(ZERO, extent),)
    rest, is_same = tamed(rest, frozenset([variable]))
    if not is_data(rest) and not (fits(rest - slope, INT32) and fits(slope - rest, INT32)):
        rest = sealed(rest)
    if slope.low > 0:
        interval = Interval(ZERO, minimum(extent, (slope - 1 - rest) // slope))
    else:
        start = maximum(ZERO, rest // -slope + 1)
        is_small = fits(start * slope, ROOMY)  # or the loop's indices would take 64 bits
        interval = Interval(start if is_small else minimum(start, extent), extent)
    return _or_all(negation(is_same), (interval,), extent)


def _or_all(condition: Expr, intervals: Intervals, extent: Expr) -> Intervals:
    """Everything, where a condition holds that does not depend on the variable."""
    return tuple(
        Interval(chosen(condition, ZERO, start), chosen(condition, extent, stop))
        for start, stop in intervals
    )


def _in_both(first: Intervals, second: Intervals) -> Intervals:
    overlaps = (
        Interval(maximum(a.start, b.start), minimum(a.stop, b.stop)) for a in first for b in second
    )
    return _at_most_two(tuple(overlaps))


def _at_most_two(intervals: Intervals) -> Intervals:
    are_apart = len(intervals) == 2 and intervals[0].start != intervals[1].start
    return intervals if are_apart else (hull(intervals),)


def hull(intervals: Intervals) -> Interval:
    starts, stops = zip(*intervals, strict=True)
    return Interval(reduce(minimum, starts), reduce(maximum, stops))
