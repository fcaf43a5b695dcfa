"""Outputs that blocks add their pieces to, in global memory.

Ordered additions give the same bits on every run. The tiles that add to the same elements form a
*chain*, in the order in which the Queue hands them out. So a tile waits only for tiles that running
blocks have drawn, and the earliest unfinished one never waits. All walk their steps in one
direction, and each has a counter that says how far it and those before it have come:

    tile 0    3 2 1 0        for each step that it visits:
    tile 1      3 2 1            wait until the tile before has passed that step
    tile 2        3 2            add; wait until that has landed; count

A mask may hide any steps from any tile.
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
from fuser.ir.index.conditions import FALSE
from fuser.ir.index.digits import row_major
from fuser.ir.index.expr import ZERO, Atom, Expr, less, map_atoms, proves_equal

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
        count, piece = space.extent(_PIECE), nest.values[_PIECE]
        self.place = count - 1 - piece if is_reversed else piece
        others = [term for term in coarsen([axis]) if term != _PIECE]
        number = row_major([nest.values[x] for x in others], [space.extent(x) for x in others])
        counters = arguments.workspace(f"{output.name}_turns", torch.int32, tiles.extent, True)
        self.start = Let(arguments.names.variable("chain", 2**31, 3), Index(number * count))
        first = self.start.variable.expr
        self.first, self.own = Address(counters, first), Address(counters, first + self.place)
        self.ahead = arguments.names.variable("tiles_ahead", 2**31, 99)  # that may still add
        self.passed = arguments.names.variable("steps_passed", 2**31, 99)  # by all of those

        # Turns are taken in the outermost loop in which each step has a sum of its own.
        self.tile_loops = nest.loops[: nest.loops.index(tiles) + 1]
        sums = nests.of[_partial_sums(output)]
        inner = [x for x in sums.loops[len(self.tile_loops) : sums.scope] if x.is_printed]
        steps = inner[0] if inner and inner[0] in nest.loops else None
        self.step_loops = nest.loops[: nest.loops.index(steps) + 1] if steps else self.tile_loops
        self.steps = steps
        if steps:  # so that under a causal mask, a tile starts where the one before has just been
            steps.is_backward = not is_reversed
        self.first_covers_all = count != ZERO and all(map(self._first_visits_all, nest.loops))

    def _first_visits_all(self, loop: Loop) -> bool:
        def of_the_first(atom: Atom, parts: list[Expr]) -> Expr:
            return ZERO if atom == self.place.atom else atom.rebuild(parts) if parts else atom.expr

        return loop.trips is None or proves_equal(
            map_atoms(loop.trips, lambda _: True, of_the_first), loop.extent
        )

    @property
    def position(self) -> Expr:
        """How many steps come before this one, hidden or not."""
        if (steps := self.steps) is None or steps.trips is None:
            return steps.value if steps else ZERO
        return steps.extent - 1 - steps.value if steps.is_backward else steps.value

    def join(self) -> Body:
        starts = (self.ahead, Index(self.place)), (self.passed, Apply("0"))
        return (*(Let(counter, value, is_counter=True) for counter, value in starts), self.start)

    def await_turn(self) -> Body:
        numbers = self.ahead.expr, self.passed.expr, self.position
        return (Call("await_turn", (self.first, *map(Index, numbers))),)

    def pass_turn(self) -> Body:
        assert isinstance(self.output.operation, Accumulated)
        landing = (Call("tma_store_land"),) if self.output.operation.instruction else ()
        return (*landing, *self._publish("pass_turn", self.position + 1))

    def leave(self) -> Body:
        return self._publish("leave_chain", self.passed.expr)

    def _publish(self, function: str, steps: Expr) -> Body:
        call = Call(function, (self.own, Index(steps)))
        if self.output.role:
            return (If(ELECTED, (call,)),)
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
        if output in chains and chains[output].first_covers_all:
            elements.overwrites[output] = less(chains[output].place, 1)
        else:
            nests.arguments.cleared.append(nests.arguments.globals[output].argument)
    return chains


def add_or_overwrite(elements: Elements, output: Node, add: Body, overwrite: Body) -> Body:
    found = fold(If(condition(elements.overwrites.get(output, FALSE)), overwrite, add))
    return found if isinstance(found, tuple) else (found,)


def addition(elements: Elements, output: Node, place: Place, value: Value) -> Body:
    add = Call("atomicAdd", (Address(place.buffer, place.offset), value))
    return add_or_overwrite(elements, output, (add,), (Store(place.buffer, place.offset, value),))
