"""Visiting only the tiles that a mask leaves something of.

For a loop that does nothing but feed reductions, find each `where` whose constant, if it filled a
whole tile, would leave all of them as they were. Its condition, bounded over the tile, says for
which values of the loop's variable the tile may be visible. For causal attention with tiles of
128, `j <= i` becomes `j_tile < i_tile + 1`. Two intervals are kept apart, as sinks and a window
need; more are joined.
"""

from __future__ import annotations

from functools import reduce

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Loop
from fuser.codegen.analysis.padding import Known, follow
from fuser.ir.graph.enums import GRID_TYPES, ParallelType
from fuser.ir.graph.operations import Carried, Pointwise, Reduce
from fuser.ir.graph.records import Node, Use
from fuser.ir.index.bounds import ROOMY, extreme, tamed, unwrapped
from fuser.ir.index.conditions import TRUE, all_of, joins_conditions, negation
from fuser.ir.index.data import INT32, INT64, chosen, fits, is_data, sealed
from fuser.ir.index.expr import (
    DEEPEST_PROOF,
    ONE,
    ZERO,
    Expr,
    Less,
    Maximum,
    Minimum,
    Var,
    less,
    maximum,
    minimum,
    proves_less,
    remembered,
)

Interval = tuple[Expr, Expr]  # start <= value < stop


def skip_hidden_tiles(elements: Elements) -> None:
    nests = elements.nests
    inside: dict[Loop, list[Node]] = {}
    rolling = set()
    for tensor, nest in nests.of.items():
        for loop in nest.loops:
            inside.setdefault(loop, []).append(tensor)
        if tensor.step in tensor.axes:
            rolling.add(nest.loop(tensor.axes.index(tensor.step)))
    for loop, tensors in inside.items():
        may_be_long = loop.extent.value is None or loop in rolling
        if not (loop.variable and loop.kind is ParallelType.Serial and may_be_long):
            continue
        visible = all_of(_visibility(elements, loop, mask, tensors) for mask in tensors)
        intervals = _solve(visible, loop.variable, loop.extent)
        if intervals != [(ZERO, loop.extent)]:
            _visit_only(loop, loop.variable, intervals)
            nests.arguments.names.suggest("first_visible", intervals[0][0])
            nests.arguments.names.suggest("visible_steps", loop.trips or ZERO)


def _visibility(elements: Elements, loop: Loop, mask: Node, tensors: list[Node]) -> Expr:
    """A condition without which this iteration is sure to change nothing."""
    operation, nests = mask.operation, elements.nests
    if not isinstance(operation, Pointwise) or operation.function != "where":
        return TRUE
    test, then, otherwise = operation.operands
    hidden = otherwise if isinstance(then, Use) else then
    nest = nests.of[mask]
    if (
        isinstance(hidden, Use)
        or not isinstance(test, Use)
        or test.tensor not in elements.residence.formulas
        or not _changes_nothing(elements, loop, tensors, mask, float(hidden))
    ):
        return TRUE
    holds = elements.formula(test.tensor, elements.operand_index(mask, test, nest.index))
    outer = nests.variables_of(*GRID_TYPES).union(
        x.variable for x in nest.loops[: nest.loops.index(loop) + 1] if x.variable
    )
    inner = frozenset(v for v in holds.variables if v.depth and v not in outer)
    return extreme(holds if isinstance(then, Use) else negation(holds), inner, greatest=True)


def _changes_nothing(
    elements: Elements, loop: Loop, tensors: list[Node], mask: Node, hidden: float
) -> bool:
    constants: dict[Node, Known] = {}

    def known(use: Use) -> Known:
        return constants.get(use.tensor)

    for tensor in reversed(tensors):  # producers first
        constants[tensor] = hidden if tensor is mask else follow(tensor, known, strict=False)
        nest, operation = elements.nests.of[tensor], tensor.operation
        is_scratch = loop in nest.loops[: nest.scope] or tensor in elements.residence.free
        if isinstance(operation, Reduce) and (tensor.step or not is_scratch):
            # A rolling maximum that sees only -inf leaves what it carries alone.
            axes = [axis for n, axis in enumerate(tensor.axes) if nest.loop(n) is loop]
            sums_here = tensor.step or (axes and not tensor.space.holds_data(axes[0]))
            if not sums_here or all(known(use) != operation.identity for use in operation.terms):
                return False
        elif not (is_scratch or tensor.step or isinstance(operation, Carried)):
            return False
    return True


@remembered
def _solve(visible: Expr, variable: Var, extent: Expr) -> list[Interval]:
    """One or two intervals that hold every value for which the condition is true."""
    atom = visible.atom
    if atom is None or atom.height > DEEPEST_PROOF:
        return [(ZERO, extent)]
    match atom:
        case Minimum(left, right) if joins_conditions(atom):
            return _at_most_two(
                [
                    (maximum(a, c), minimum(b, d))
                    for a, b in _solve(left, variable, extent)
                    for c, d in _solve(right, variable, extent)
                ]
            )
        case Maximum(left, right) if joins_conditions(atom):
            for varying, fixed in ((left, right), (right, left)):
                if variable not in fixed.variables:
                    return _or_all(fixed, _solve(varying, variable, extent), extent)
            return _at_most_two(_solve(left, variable, extent) + _solve(right, variable, extent))
        case Less(left, right):
            return _where_negative(left - right, variable, extent)
    return [(ZERO, extent)]


def _where_negative(excess: Expr, variable: Var, extent: Expr) -> list[Interval]:
    moving = frozenset([variable])
    excess, is_unwrapped = unwrapped(excess, moving)
    rest = excess.substitute({variable: ZERO})
    slope = (excess - rest).substitute({variable: ONE})
    if slope.low <= 0 <= slope.high or excess != rest + variable.expr * slope:
        return [(ZERO, extent)]
    is_tame = TRUE
    if not (fits(rest - slope, INT64) and fits(slope - rest, INT64)):
        rest, is_tame = tamed(rest, moving)
    if not is_data(rest) and not (fits(rest - slope, INT32) and fits(slope - rest, INT32)):
        rest = sealed(rest)
    if slope.low > 0:
        interval = ZERO, minimum(extent, (slope - 1 - rest) // slope)
    else:
        start = maximum(ZERO, rest // -slope + 1)
        if not fits(start * slope, ROOMY):  # every index in the loop would take 64 bits
            start = minimum(start, extent)
        interval = start, extent
    return _or_all(negation(all_of([is_unwrapped, is_tame])), [interval], extent)


def _or_all(condition: Expr, intervals: list[Interval], extent: Expr) -> list[Interval]:
    """The intervals, but the whole loop where a condition holds that is the same all through it."""
    return [
        (chosen(condition, ZERO, start), chosen(condition, extent, stop))
        for start, stop in intervals
    ]


def _at_most_two(intervals: list[Interval]) -> list[Interval]:
    if len(intervals) == 1 or (len(intervals) == 2 and intervals[0][0] != intervals[1][0]):
        return intervals
    return [
        (reduce(minimum, (a for a, _ in intervals)), reduce(maximum, (b for _, b in intervals)))
    ]


def _visit_only(loop: Loop, trip: Var, intervals: list[Interval]) -> None:
    if len(intervals) == 2 and proves_less(intervals[1][0], intervals[0][0] + 1):
        intervals = intervals[::-1]
    if len(intervals) == 2 and not proves_less(intervals[0][0], intervals[1][0] + 1):
        intervals = _at_most_two([*intervals, intervals[0]])
    (start, stop), *others = intervals
    loop.trips, loop.visited = maximum(stop - start, ZERO), start + trip.expr
    for later_start, later_stop in others:
        first, end = loop.trips, start + loop.trips
        resume = maximum(later_start, end)
        loop.trips = first + maximum(later_stop - resume, ZERO)
        loop.visited += less(first, trip.expr + 1) * (resume - end)
