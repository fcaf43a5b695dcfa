"""Visiting only the tiles that a mask leaves something of.

For a loop that does nothing but feed reductions, find each `where` whose constant, if it filled a
whole tile, would leave all of them as they were. Its condition, bounded over the tile, says for
which values of the loop's variable the tile may be visible. For causal attention with tiles of
128, `j <= i` becomes `j_tile < i_tile + 1`.
"""

from __future__ import annotations

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Loop
from fuser.codegen.analysis.padding import Known, follow
from fuser.ir.graph.enums import GRID_TYPES, ParallelType
from fuser.ir.graph.operations import Carried, Pointwise, Reduce
from fuser.ir.graph.records import Node, Use
from fuser.ir.index.bounds import extreme
from fuser.ir.index.conditions import TRUE, all_of, negation
from fuser.ir.index.data import chosen
from fuser.ir.index.expr import ZERO, Expr, Var, less, maximum, proves_less
from fuser.ir.index.intervals import Interval, Intervals, hull, solve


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
        intervals = solve(visible, loop.variable, loop.extent)
        if intervals != (Interval(ZERO, loop.extent),):
            _visit_only(loop, loop.variable, intervals)
            nests.arguments.names.suggest("first_visible", intervals[0].start)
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


def _in_order(intervals: Intervals) -> Intervals:
    """By their starts. Where it is not known which is first, they are joined."""
    if len(intervals) == 2:
        for first, second in (intervals[::-1], intervals):
            if proves_less(first.start, second.start + 1):
                return first, second
    return (hull(intervals),)


def _visit_only(loop: Loop, trip: Var, intervals: Intervals) -> None:
    (start, stop), *others = _in_order(intervals)
    loop.trips, loop.visited = maximum(stop - start, ZERO), start + trip.expr
    for later_start, later_stop in others:
        first, end = loop.trips, start + loop.trips
        resume = maximum(later_start, end)
        loop.trips = first + maximum(later_stop - resume, ZERO)
        loop.visited += chosen(less(trip.expr, first), ZERO, resume - end)
