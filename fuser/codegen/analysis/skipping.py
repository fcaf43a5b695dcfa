"""Visiting only the tiles that a mask leaves something of.

For a loop that does nothing but feed reductions, find each `where` whose constant, if it filled a
whole tile, would leave all of them as they were. Its condition, bounded over the tile, says for
which values of the loop's variable the tile may be visible. For causal attention with tiles of
128, `j <= i` becomes `j_tile < i_tile + 1`.

A mask that `visit` has given lists needs no bounds: its loop reads its tiles from those.
"""

from __future__ import annotations

from collections.abc import Iterator

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Loop, Nest, Nests
from fuser.codegen.analysis.storage import GlobalHome
from fuser.errors import ScheduleError
from fuser.ir.algebra.constants import Known, follow
from fuser.ir.graph.enums import GRID_TYPES, MemoryType, ParallelType
from fuser.ir.graph.operations import (
    Accumulated,
    Carried,
    Copy,
    Hiding,
    Pieces,
    Reduce,
    Scatter,
    Segment,
    function_of,
    hiding_of,
)
from fuser.ir.graph.records import Lists, Node, Use
from fuser.ir.index.bounds import extreme
from fuser.ir.index.conditions import TRUE, all_of, conjuncts, negation
from fuser.ir.index.data import INT32, Fetch, chosen
from fuser.ir.index.expr import (
    ONE,
    ZERO,
    Expr,
    Guarded,
    Var,
    less,
    maximum,
    minimum,
    proves_equal,
    proves_less,
    rewrite,
)
from fuser.ir.index.intervals import Interval, Intervals, hull, solve
from fuser.ir.index.segments import Drawn, Edge

_TESTS = ("and", "or", "lt", "le", "gt", "ge", "eq", "ne")  # no padding is known to pass these


def skip_hidden_tiles(elements: Elements) -> None:
    nests = elements.nests
    inside: dict[Loop, list[Node]] = {}
    rolling, unvisited = set(), {tensor for tensor in elements.residence.order if tensor.lists}
    has_segments = any(isinstance(t.operation, Segment) for t in elements.residence.order)
    for tensor, nest in nests.of.items():
        for loop in nest.loops:
            inside.setdefault(loop, []).append(tensor)
        if tensor.step in tensor.axes:
            rolling.add(nest.loop(tensor.axes.index(tensor.step)))
    for loop, tensors in inside.items():
        holds_products = sum(function_of(tensor) == "product" for tensor in tensors) > 1
        may_be_long = loop.extent.value is None or loop in rolling or holds_products
        may_be_long = may_be_long or bool(unvisited) or has_segments
        if not (loop.variable and loop.kind is ParallelType.Serial and may_be_long):
            continue
        hidings = {mask: hiding for mask in tensors if (hiding := hiding_of(mask))}
        masks = {
            mask: hiding
            for mask, hiding in hidings.items()
            if _changes_nothing(elements, loop, tensors, {mask: hiding.filler})
        }
        for mask, hiding in masks.items():
            test = _before_copies(hiding.test.tensor)
            if test.lists and _visit_listed(elements, loop, mask, test.lists):
                unvisited.discard(test)
        if loop.trip:
            continue
        zeroing: dict[Expr, dict[Node, float]] = {}  # together, as a mask and its gradient do
        for mask, hiding in hidings.items():
            if hiding.filler == 0 and mask not in masks and len(hidings) > 1:
                zeroing.setdefault(_visibility(elements, loop, mask, hiding), {})[mask] = 0
        tests = [_visibility(elements, loop, *each) for each in masks.items()]
        for condition, zeros in zeroing.items():
            tests += [condition] if _changes_nothing(elements, loop, tensors, zeros) else []
        visible = all_of([*tests, *_in_segments(elements, loop, tensors)])
        intervals = solve(visible, loop.variable, loop.extent)
        if intervals != (Interval(ZERO, loop.extent),):
            _visit_only(loop, loop.variable, intervals)
            if any(_starts_its_own_sums(x, nests.of[x], loop) for x in tensors):
                _visit_at_least_one(loop, loop.variable, hull(intervals))
            nests.arguments.names.suggest("first_visible", intervals[0].start)
            nests.arguments.names.suggest("visible_steps", loop.trips or ZERO)
    for test in unvisited:
        raise ScheduleError(
            f"No loop can follow the lists of {test.name}. One must walk just their tiles, and "
            "only feed reductions that a hidden tile would leave alone."
        )


def _outer_variables(nests: Nests, mask: Node, stop: int) -> frozenset[Var]:
    """Those of the blocks, and of so many of the mask's loops."""
    loops = nests.of[mask].loops[:stop]
    return nests.variables_of(*GRID_TYPES).union(x.variable for x in loops if x.variable)


def _anywhere(test: Expr, nests: Nests, tensor: Node, loop: Loop) -> Expr:
    """Whether the test may hold somewhere in the tensor's tile of this iteration."""
    outer = _outer_variables(nests, tensor, nests.of[tensor].loops.index(loop) + 1)
    inner = frozenset(v for v in test.variables if v.depth and v not in outer)
    return extreme(test, inner, greatest=True)


def _visibility(elements: Elements, loop: Loop, mask: Node, hiding: Hiding) -> Expr:
    """A condition without which this iteration is sure to change nothing."""
    test, nest = hiding.test, elements.nests.of[mask]
    if test.tensor not in elements.residence.formulas:
        return TRUE
    holds = elements.formula(test.tensor, elements.operand_index(mask, test, nest.index))
    return _anywhere(negation(holds) if hiding.where_true else holds, elements.nests, mask, loop)


def _in_segments(elements: Elements, loop: Loop, tensors: list[Node]) -> Iterator[Expr]:
    """Conditions without which the iteration loads only a segment's padding, and adds nothing."""
    loads: dict[Expr, dict[Node, float]] = {}
    for copy in (tensor for tensor in tensors if type(tensor.operation) is Copy):
        nest = elements.nests.of[copy]
        *_, exists = elements.resolve(*elements.through(copy, nest.index)[:2])
        for test in filter(_is_about_segments, conjuncts(exists)):
            loads.setdefault(_anywhere(test, elements.nests, copy, loop), {})[copy] = 0
    return (x for x, zeros in loads.items() if _changes_nothing(elements, loop, tensors, zeros))


def _is_about_segments(test: Expr) -> bool:
    """Not about a tile's own place, as the tiles that are drawn exist."""
    if Fetch in test.kinds or test.kinds.isdisjoint((Drawn, Edge)):
        return False
    return not any(isinstance(atom, Drawn) and atom.what == "place" for atom in test.atoms())


def _before_copies(tensor: Node) -> Node:
    while not tensor.lists and isinstance(tensor.operation, Copy):
        tensor = tensor.producers[0]
    return tensor


def _visit_listed(elements: Elements, loop: Loop, mask: Node, lists: Lists) -> bool:
    """Whether this is the loop that the lists are for. No entry leads outside its extent."""
    nest, arguments = elements.nests.of[mask], elements.arguments
    owned = [index // size for index, size in zip(nest.index, lists.tile, strict=False)]
    if len(nest.index) != len(lists.tile) or not proves_equal(owned.pop(lists.dim), loop.value):
        return False
    home = GlobalHome(mask.graph.inputs[lists.input], arguments)
    outer = _outer_variables(elements.nests, mask, nest.loops.index(loop))

    def entry(number: Expr, exists: Expr) -> Expr:
        place = home.place([*(rewrite(x, Guarded) for x in owned), number])
        fetch = Fetch(home.buffer.name, place.offset, all_of([place.valid, exists]), INT32)
        return ZERO if fetch.valid == ZERO else maximum(fetch.expr, ZERO)

    trips = minimum(entry(ZERO, TRUE), loop.extent)
    if any(v.depth and v not in outer for v in trips.variables):
        raise ScheduleError(
            f"One tile of {mask} lies in several of {list(lists.tile)}, and so has no one list."
        )
    if loop.trips not in (None, trips):
        raise ScheduleError(f"The loop around {mask.name} has two masks with different lists.")
    assert loop.variable
    loop.trip = loop.trip or arguments.names.loop(loop.extent, "step", loop.variable.depth)
    listed = entry(loop.trip.expr + 1, less(loop.trip.expr, trips))
    loop.trips, loop.visited = trips, minimum(listed // 2, loop.extent - 1)
    elements.hides_nothing[mask] = less(0, listed % 2)
    tests = mask.graph.live.leading_to(mask.producers[:1])
    elements.in_partial_tiles |= {test for test in tests if function_of(test) in _TESTS}
    for hint, value in (("listed_steps", trips), ("entry", listed), ("visited", loop.visited)):
        arguments.names.suggest(hint, value)
    return True


def _changes_nothing(
    elements: Elements, loop: Loop, tensors: list[Node], fillers: dict[Node, float]
) -> bool:
    constants: dict[Node, Known] = {}

    def known(use: Use) -> Known:
        return constants.get(use.tensor)

    for tensor in reversed(tensors):  # producers first
        is_hidden = tensor in fillers
        constants[tensor] = fillers[tensor] if is_hidden else follow(tensor, known, strict=False)
        nest, operation = elements.nests.of[tensor], tensor.operation
        is_scratch = loop in nest.loops[: nest.scope] or tensor in elements.residence.free
        if isinstance(operation, Reduce) and (tensor.step or not is_scratch):
            # A rolling maximum that sees only -inf leaves what it carries alone.
            axes = [axis for n, axis in enumerate(tensor.axes) if nest.loop(n) is loop]
            sums_here = tensor.step or (axes and not tensor.space.holds_data(axes[0]))
            if not sums_here or all(known(use) != operation.identity for use in operation.terms):
                return False
        elif is_scratch and (tensor.space.unreduced or isinstance(operation, Pieces)):
            constants[tensor] = 0.0 if 0 in map(known, operation.uses) else None
        elif isinstance(operation, Accumulated | Scatter):
            if known(operation.uses[0]) != 0:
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
    loop.interval = None if others else Interval(start, stop)
    for later_start, later_stop in others:
        first, end = loop.trips, start + loop.trips
        resume = maximum(later_start, end)
        loop.trips = first + maximum(later_stop - resume, ZERO)
        loop.visited += chosen(less(trip.expr, first), ZERO, resume - end)


def _starts_its_own_sums(tensor: Node, nest: Nest, loop: Loop) -> bool:
    """Whether it is a first product whose issuer runs ahead of those who could clear its sums."""
    if not (
        tensor.role and tensor.memory is MemoryType.Tensor and loop in nest.loops[nest.scope :]
    ):
        return False
    earlier = tensor.graph.live.ancestors(tensor) - {tensor}
    return all(function_of(x) != "product" for x in earlier)


def _visit_at_least_one(loop: Loop, trip: Var, interval: Interval) -> None:
    loop.first = start = minimum(interval.start, loop.extent - 1)
    loop.trips, loop.visited = maximum(interval.stop - start, ONE), start + trip.expr
    loop.interval = Interval(start, start + loop.trips)
