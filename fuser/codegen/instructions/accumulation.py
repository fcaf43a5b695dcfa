"""Outputs that blocks add their pieces to, in global memory.

Ordered additions give the same bits on every run. The tiles that add to the same elements form a
*chain*, in the order in which the Queue hands them out. So a tile waits only for tiles that running
blocks have drawn, and the earliest unfinished one never waits. All walk their steps in one
direction, and each has a counter that says how far it and those before it have come:

    tile 2    2 3            for each step that it visits:
    tile 1    1 2 3              wait until the tile before has passed that step
    tile 0    0 1 2 3            add; wait until that has landed; count

A mask may hide any steps from any tile. Under a causal one, as here, no tile waits if the short
ones come first. The work would then end unevenly, so the last band of tiles keeps the schedule's
order, the longest first, and walks backwards: each starts where the one before it has just been.
"""

from __future__ import annotations

import torch

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Loop, Nests
from fuser.codegen.analysis.storage import Place
from fuser.codegen.kernel_ir import (
    ELECTED,
    THREAD,
    Address,
    Apply,
    Body,
    Call,
    If,
    Index,
    Landed,
    Let,
    Store,
    Value,
    condition,
    guard,
)
from fuser.codegen.traversal import fold
from fuser.errors import ScheduleError
from fuser.ir.graph.axes import Axis, Dim, Merge, Reversed, coarsen
from fuser.ir.graph.enums import ParallelType
from fuser.ir.graph.operations import Accumulated, Reduce
from fuser.ir.graph.records import Node
from fuser.ir.index.conditions import FALSE, TRUE, all_of, negation
from fuser.ir.index.data import chosen
from fuser.ir.index.digits import row_major
from fuser.ir.index.expr import (
    ZERO,
    Atom,
    Expr,
    less,
    map_atoms,
    maximum,
    proves_equal,
    proves_less,
)
from fuser.ir.index.intervals import Interval

_PIECE = Dim(0)


class Chain:
    """The order of the additions to one output."""

    def __init__(self, nests: Nests, output: Node) -> None:
        self.output, nest, arguments = output, nests.of[output], nests.arguments
        space, tiles = arguments.space(output), nests.persistent
        axis = next((x for n, x in enumerate(output.axes) if nest.loop(n) is tiles), None)
        path = _path_to_piece(axis) if axis else []
        if not (axis and path and tiles and tiles.kind is ParallelType.Queue):
            raise ScheduleError(
                f"Ordered additions to {output.name} wait for each other, so its first axis must "
                "be a Queue, or be merged into one. Or pass ordered=False to accumulate."
            )
        is_reversed = sum(isinstance(term, Reversed) for term in path) % 2
        self.count, piece = space.extent(_PIECE), nest.values[_PIECE]
        self.rank = self.count - 1 - piece if is_reversed else piece  # in the schedule's order

        # Turns are taken in the outermost loop in which each step has a sum of its own.
        self.tile_loops = nest.loops[: nest.loops.index(tiles) + 1]
        sums = nests.of[_partial_sums(output)]
        inner = [x for x in sums.loops[len(self.tile_loops) : sums.scope] if x.is_printed]
        self.steps = steps = inner[0] if inner and inner[0] in nest.loops else Loop()
        self.step_loops = nest.loops[: nest.loops.index(steps if steps.variable else tiles) + 1]
        self.skips_elsewhere = any(x.trips is not None for x in nest.loops if x is not steps)
        if self._shrinks() and isinstance(axis, Merge) and path[1] is axis.inner:
            bands = maximum(space.extent(axis.outer) // axis.band - 1, ZERO)
            tiles.turned = (
                ZERO if nests.tile_space else bands * axis.band * space.extent(axis.inner)
            )
        self.is_turned = less(tiles.value, tiles.turned)
        if steps.trips is not None:
            steps.is_backward = self.is_turned if is_reversed else negation(self.is_turned)
        self.place = chosen(self.is_turned, self.count - 1 - self.rank, self.rank)

        others = [term for term in coarsen([axis]) if term != _PIECE]
        number = row_major([nest.values[x] for x in others], [space.extent(x) for x in others])
        counters = arguments.workspace(
            f"{output.name}_turns", torch.int32, space.extent(axis), True
        )
        self.start = Let(arguments.names.variable("chain", 2**31, 3), Index(number * self.count))
        first = self.start.variable.expr
        self.first, self.own = Address(counters, first), Address(counters, first + self.place)
        self.ahead = arguments.names.variable("tiles_ahead", 2**31, 99)  # that may still add
        self.passed = arguments.names.variable("steps_passed", 2**31, 99)  # by all of those

    def _at(self, rank: Expr, value: Expr) -> Expr:
        """What it is for another tile of the chain."""

        def moved(atom: Atom, parts: list[Expr]) -> Expr:
            return rank if atom == self.rank.atom else atom.rebuild(parts) if parts else atom.expr

        return map_atoms(value, lambda _: True, moved)

    def _next_interval(self) -> Interval | None:
        own = self.steps.interval
        return own and Interval(*(self._at(self.rank + 1, end) for end in own))

    def _shrinks(self) -> bool:
        """Whether each tile's steps lie among those of the tile before, as under a causal mask."""
        own, later = self.steps.interval, self._next_interval()
        if not (own and later) or own == later:
            return False
        return proves_less(own.start, later.start + 1) and proves_less(later.stop, own.stop + 1)

    @property
    def comes_first(self) -> Expr | None:
        """Whether no earlier tile adds to this step's elements. None if some may get nothing."""
        steps, later = self.steps, self._next_interval()
        covers = steps.trips is None or proves_equal(self._at(ZERO, steps.trips), steps.extent)
        if not covers or self.skips_elsewhere or self.count == ZERO:
            return None
        is_shared = less(0, self.place)
        if later:
            is_inside = all_of([less(later.start, steps.value + 1), less(steps.value, later.stop)])
            is_shared = all_of([is_shared, chosen(self.is_turned, is_inside, TRUE)])
        return negation(is_shared)

    @property
    def position(self) -> Expr:
        """How many steps come before this one, hidden or not."""
        steps = self.steps
        return chosen(steps.is_backward, steps.extent - 1 - steps.value, steps.value)

    def join(self) -> Body:
        """A tile passes its first hidden steps at once, so that no later one waits for them."""
        starts = (self.ahead, Index(self.place)), (self.passed, Apply("0"))
        body = (*(Let(counter, value, is_counter=True) for counter, value in starts), self.start)
        if not (steps := self.steps).variable or steps.trips is None:
            return body
        first = self.position.substitute({steps.variable: steps.visited})
        for value in (steps.trip_in_order, ZERO):
            first = first.substitute({steps.trip or steps.variable: value})
        passing = (*self._await(first - 1), *self._publish("pass_turn", first))
        return (
            *body,
            *guard(all_of([less(0, steps.trips), less(0, first)]), *passing, is_uniform=True),
        )

    def await_turn(self) -> Body:
        return self._await(self.position)

    def _await(self, position: Expr) -> Body:
        numbers = self.ahead.expr, self.passed.expr, position
        return (Call("await_turn", (self.first, *map(Index, numbers))),)

    def pass_turn(self) -> Body:
        assert isinstance(self.output.operation, Accumulated)
        landing = (Call("tma_store_land"),) if self.output.operation.instruction else ()
        return (*landing, *self._publish("pass_turn", self.position + 1))

    def leave(self) -> Body:
        return self._publish("leave_chain", self.passed.expr)

    def _publish(self, function: str, steps: Expr) -> Body:
        call = Call(function, (self.own, Index(steps)))
        if self.output.role:  # ptxas uses no uniform registers for a warp that may stay parted
            return If(ELECTED, (call,)), Call("__syncwarp")
        return (Landed(), *guard(less(THREAD, 1), call))


def _path_to_piece(axis: Axis) -> list[Axis]:
    """The terms down to the pieces' dimension, if the axis grows or falls with that."""
    for source in axis.sources if isinstance(axis, Merge | Reversed) else ():
        if path := _path_to_piece(source):
            return [axis, *path]
    return [axis] if axis == _PIECE else []


def _partial_sums(tensor: Node) -> Node:
    while not isinstance(tensor.operation, Reduce):
        (tensor,) = tensor.producers
    return tensor


def find_chains(elements: Elements, idle: set[Node]) -> dict[Node, Chain]:
    """Also has the host clear each output that no first tile overwrites."""
    nests = elements.nests
    outputs = {t: t.operation for t in nests.tensors if isinstance(t.operation, Accumulated)}
    if misused := [t.name for t in outputs if not t.is_output or t.consumers]:
        raise ScheduleError(f"{misused[0]} is complete only after the kernel, so none may read it.")
    chains = {t: Chain(nests, t) for t, x in outputs.items() if x.is_ordered and t not in idle}
    for output in outputs:
        if output in chains and (comes_first := chains[output].comes_first) is not None:
            elements.overwrites[output] = comes_first
        else:
            nests.arguments.cleared.append(nests.arguments.globals[output].argument)
    return chains


def add_or_overwrite(elements: Elements, output: Node, add: Body, overwrite: Body) -> Body:
    found = fold(If(condition(elements.overwrites.get(output, FALSE)), overwrite, add))
    return found if isinstance(found, tuple) else (found,)


def addition(elements: Elements, output: Node, place: Place, value: Value) -> Body:
    add = Call("atomicAdd", (Address(place.buffer, place.offset), value))
    return add_or_overwrite(elements, output, (add,), (Store(place.buffer, place.offset, value),))
