"""The loops around every tensor, and the tensor's logical index in terms of them.

A tensor's axes left of its position are its consumers' loops, so their values come from a
consumer's index. The other axes are loops of its own. A parallel axis is a loop that is never
printed: its variable is the thread's or block's index.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

from networkx.utils import UnionFind

from fuser.arch.targets import MAX_THREADS
from fuser.codegen.analysis.arguments import Arguments
from fuser.codegen.analysis.residence import Residence, is_tma
from fuser.codegen.analysis.tile_spaces import RAGGED_TYPES, TileSpace, tile_space_of
from fuser.errors import ScheduleError
from fuser.ir.graph.axes import Axis, Dim, Merge, Part, Reversed, Space, coarsen, complement
from fuser.ir.graph.enums import (
    BLOCK_TYPES,
    GRID_TYPES,
    INSTRUCTION_TYPES,
    PERSISTENT_TYPES,
    THREAD_TYPES,
    ParallelType,
)
from fuser.ir.graph.operations import Dealt, Final, Gather, Pieces, Slice, View
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.relations import depth, shared_loops
from fuser.ir.index.conditions import guards_in
from fuser.ir.index.data import chosen
from fuser.ir.index.digits import join_digits
from fuser.ir.index.expr import ONE, ZERO, Expr, Var, guarded, maximum, variable
from fuser.ir.index.intervals import Interval

Index = tuple[Expr, ...]
UNKNOWN = variable("unknown", 2**31).expr  # the index of a dimension that a reader cannot see
_HARDWARE_NAMES = dict(
    zip(THREAD_TYPES + GRID_TYPES, ("tx", "ty", "tz", "bx", "by", "bz", "rank"), strict=True)
)


@dataclass(eq=False)
class Loop:
    kind: ParallelType = ParallelType.Serial
    extent: Expr = ZERO
    value: Expr = ZERO
    variable: Var | None = None  # None if it is parallel or runs once
    trips: Expr | None = None  # with `visited`, when only some of its values need a visit
    visited: Expr = ZERO  # the value on trip number `trip`
    trip: Var | None = None  # if that is not `variable`, as in a loop over a list
    interval: Interval | None = None  # of those values, if they are one
    first: Expr | None = None  # of those values, if it is sure to visit one
    is_backward: Expr = ZERO  # a condition, on which it makes its trips from the last to the first
    turned: Expr = ZERO  # a Queue hands out so many of its first values in reverse

    @property
    def trip_in_order(self) -> Expr:
        """Which of its trips comes at the count in its variable."""
        count = self.trip.expr if self.trip else self.value
        return chosen(self.is_backward, (self.trips or ZERO) - 1 - count, count)

    @property
    def is_printed(self) -> bool:
        return self.variable is not None and self.kind not in INSTRUCTION_TYPES


@dataclass
class Nest:
    loops: list[Loop]  # from the outermost in, those of consumers included
    places: list[int | None]  # for each axis, its loop
    scope: int  # this many loops enclose the tensor's buffer
    known: dict[Axis, Expr] = field(default_factory=dict)
    values: dict[Axis, Expr] = field(default_factory=dict)
    index: Index = ()
    guard: Expr = ONE

    def loop(self, axis: int) -> Loop:
        place = self.places[axis]
        return Loop() if place is None else self.loops[place]


def operand_index(arguments: Arguments, tensor: Node, use: Use, index: Sequence[Expr]) -> Index:
    """The element of an operand that goes into this element; gathered dimensions are UNKNOWN."""
    operation, visible = tensor.operation, use.tensor.visible_dims()
    found = [UNKNOWN] * len(use.tensor.space.dimensions)
    for mine, theirs in zip(visible, use.dims, strict=True):
        if theirs is not None:
            found[mine] = index[theirs]
        elif not isinstance(operation, Gather):
            found[mine] = ZERO
    if isinstance(operation, Dealt):
        dim = use.dims.index(None)
        found[visible[dim]] = dealt_index(arguments, tensor, index, dim + 1, operation.run)
    if isinstance(operation, Pieces):  # any element of a piece stands for all of it
        rest = complement(operation.axes, len(found))
        known = {axis: found[min(axis.dims)] for axis in rest}
        return arguments.space(use.tensor).index(
            known | dict(zip(operation.axes, index, strict=False))
        )
    if isinstance(operation, Slice):
        start = operation.start.substitute(arguments.known)
        place = data_index(tensor.space, index)[operation.dim]  # a slice of one broadcasts
        found[visible[operation.dim]] = start + place * operation.step
    for sources, results in operation.groups if isinstance(operation, View) else ():
        flat = ZERO
        for dim in results:
            flat = join_digits(flat, arguments.space(tensor).extent(Dim(dim)), index[dim])
        for dim in reversed(sources[1:]):
            extent = arguments.space(use.tensor).extent(Dim(visible[dim]))
            found[visible[dim]], flat = flat % extent, flat // extent
        found[visible[sources[0]]] = flat
    return tuple(found)


def dealt_index(
    arguments: Arguments, tensor: Node, index: Sequence[Expr], dim: int, run: int
) -> Expr:
    """Where an element lay along a dimension, before it was dealt out to the first."""
    parts = arguments.space(tensor).extent(Dim(0))
    return (index[dim] // run * parts + index[0]) * run + index[dim] % run


def is_known(value: Expr) -> bool:
    return value.variables.isdisjoint(UNKNOWN.variables)


def data_index(space: Space, index: Sequence[Expr]) -> Index:
    """The index with 0 along broadcast dimensions, where all elements are one."""
    return tuple(ZERO if space.is_broadcast(Dim(d)) else value for d, value in enumerate(index))


def _first_tiles(tensor: Node, space: Space) -> list[Axis]:
    """What an rfactor has summed, as axes whose first tile lacks no element that another has."""
    terms = coarsen(tensor.absent)
    for term in (x for axis in terms for x in axis.history() if isinstance(x, Reversed)):
        for part in (x for x in term.history() if isinstance(x, Part)):
            if space.extent(part) * space.extent(part.sibling) != space.extent(part.whole):
                raise ScheduleError(
                    f"The rfactor of {tensor.name} takes only a part of a reversed axis, whose "
                    "last tile may overhang. Split before reversing, or rfactor all of it."
                )
    return terms


def _hint(tensor: Node, axis: Axis, loop: Loop) -> str:
    """What to call a loop's variable. Short loops are content with a letter."""
    if loop.kind in PERSISTENT_TYPES:
        return "tile"
    is_step = axis == tensor.step or (tensor.space.reduces(axis) and loop.extent.value is None)
    return "step" if is_step else ""


class Nests:
    def __init__(self, residence: Residence, arguments: Arguments) -> None:
        self.arguments = arguments
        self.tensors = [t for t in reversed(residence.order) if t not in residence.outside_loops]
        self.of: dict[Node, Nest] = {}
        self.hardware: dict[ParallelType, Expr] = dict.fromkeys(_HARDWARE_NAMES, ZERO)
        self.sizes: dict[ParallelType, Expr] = dict.fromkeys(_HARDWARE_NAMES, ONE)
        self.persistent: Loop | None = None
        self.tile_space: TileSpace | None = None
        self._share_loops()
        self._choose_kinds_and_extents(residence)
        self.counts_down = self._has_reversed_blocks()
        self._name_loops()
        for tensor in self.tensors:
            self._find_index(tensor)

    @property
    def block(self) -> tuple[int, int, int]:
        x, y, z = (self.sizes[kind].constant for kind in THREAD_TYPES)
        return x, y, z

    @property
    def threads(self) -> int:
        x, y, z = self.block
        return x * y * z

    @property
    def cluster(self) -> int:
        return self.sizes[ParallelType.Cluster].constant

    @property
    def place_in_pair(self) -> Expr:
        return self.hardware[ParallelType.Cluster] % 2

    @property
    def teams(self) -> int:
        """How many copies of the threads a block has, each taking its own tiles."""
        return max((tensor.teams for tensor in self.tensors), default=1)

    @property
    def tile(self) -> Expr:
        """The number of the one that a block works on."""
        return self.persistent.value if self.persistent else self.hardware[ParallelType.BIDx]

    def summing(self, tensor: Node) -> list[Loop]:
        """The loops of its axes that reduce."""
        nest, axes = self.of[tensor], enumerate(tensor.axes)
        return [nest.loop(number) for number, axis in axes if tensor.space.reduces(axis)]

    def variables_of(self, *kinds: ParallelType) -> frozenset[Var]:
        return frozenset().union(*(self.hardware[kind].variables for kind in kinds))

    def position(self, tensor: Node) -> int:
        return tensor.position if self._hosts(tensor) else 0

    def _hosts(self, tensor: Node) -> list[tuple[Node, Use]]:
        """The uses inside whose loops the tensor is computed."""
        return [use for use in tensor.uses() if not isinstance(use[0].operation, Final)]

    def _share_loops(self) -> None:
        same = UnionFind()
        for tensor in self.tensors:
            outer: list[Loop] | None = None
            places: list[int | None] = []
            for consumer, use in sorted(tensor.uses(), key=lambda u: u not in self._hosts(tensor)):
                shared, theirs = shared_loops(consumer, use), self.of[consumer]
                if shared is None:
                    raise ScheduleError(
                        f"{tensor} is inlined, but its consumer {consumer} begins with other "
                        "loops. Give both the same axes left of that position."
                    )
                found = [None if axis is None else theirs.places[axis] for axis in shared]
                loops = theirs.loops[: depth(found)]
                if outer is None:
                    outer, places = loops, found
                elif len(loops) != len(outer) and not isinstance(consumer.operation, Final):
                    raise ScheduleError(
                        f"The consumers of {tensor} put it at different depths of their loops. "
                        "Inline it further out, or duplicate it."
                    )
                for mine, other in zip(outer, loops, strict=False):
                    same.union(mine, other)
            outer = outer or []
            own = [Loop() for _ in tensor.axes[len(places) :]]
            places += range(len(outer), len(outer) + len(own))
            self.of[tensor] = Nest(outer + own, places, len(outer))
        first: dict[Loop, Loop] = {}
        for nest in self.of.values():
            nest.loops = [first.setdefault(same[loop], loop) for loop in nest.loops]
        outside: dict[Loop, list[Loop]] = {}
        for tensor, nest in self.of.items():
            for place, loop in enumerate(nest.loops):
                if outside.setdefault(loop, nest.loops[:place]) != nest.loops[:place]:
                    raise ScheduleError(f"The loops of {tensor} are nested in two ways.")

    def _choose_kinds_and_extents(self, residence: Residence) -> None:
        for tensor, nest in self.of.items():
            space = self.arguments.space(tensor)
            for number, axis in enumerate(tensor.axes):
                loop, kind = nest.loop(number), tensor.parallel.get(axis, ParallelType.Serial)
                is_own = number >= self.position(tensor)
                if tensor in residence.free and is_own:
                    kind = ParallelType.Serial
                if kind is not ParallelType.Serial and loop.kind is not kind:
                    if loop.kind is not ParallelType.Serial:
                        raise ScheduleError(
                            f"Axis {tensor.describe_axis(axis)} of {tensor.name} is one loop "
                            f"with an axis of another tensor that is {loop.kind.name}."
                        )
                    loop.kind = kind
                if is_own:
                    extent = ONE if space.is_broadcast(axis) else space.extent(axis)
                    loop.extent = maximum(loop.extent, extent)
        for tensor, nest in self.of.items():
            if tensor not in residence.free:
                self._check_kinds(tensor, nest)
        self._leave_out_padding(residence)
        for kind in _HARDWARE_NAMES:
            extents = [x.extent for n in self.of.values() for x in n.loops if x.kind is kind]
            size = self.sizes[kind] = reduce(maximum, extents, ONE)
            if kind not in BLOCK_TYPES:
                self.arguments.constant(size)
            if size != ONE:
                level = 1 if kind in GRID_TYPES else 2
                self.hardware[kind] = self.arguments.names.variable(
                    _HARDWARE_NAMES[kind], size, level
                ).expr
        if self.threads > MAX_THREADS:
            raise ScheduleError(
                f"The schedule needs blocks of {self.block} = {self.threads} threads, and a block "
                f"has at most {MAX_THREADS}. Split the axes that are bound to threads."
            )

    def _leave_out_padding(self, residence: Residence) -> None:
        """Every tensor must be in the loop over the segments' tiles, or else all are visited."""
        if not residence.unseen:
            return
        owners = [t for t in self.tensors if not (self.position(t) or t in residence.free)]
        owners = [t for t in owners if t.is_output or self._is_shared_out(t)]
        loops = [loop for tensor in owners for loop in self.of[tensor].loops[:1]]
        if {loop.kind for loop in loops} in [{kind} for kind in RAGGED_TYPES]:
            self.tile_space = tile_space_of(self.arguments, owners, residence.unseen)
        for loop in loops:
            loop.extent = self.tile_space.most_tiles if self.tile_space else loop.extent

    def _is_shared_out(self, tensor: Node) -> bool:
        return any(loop.kind in RAGGED_TYPES for loop in self.of[tensor].loops)

    def _check_kinds(self, tensor: Node, nest: Nest) -> None:
        kinds = [nest.loop(number).kind for number in range(len(tensor.axes))]
        for kind in (*_HARDWARE_NAMES, *PERSISTENT_TYPES, ParallelType.Pair):
            if kinds.count(kind) > 1:
                raise ScheduleError(f"{tensor} has two axes that are {kind.name}.")
        if any(loop.kind in INSTRUCTION_TYPES for loop in nest.loops[: nest.scope]) or any(
            kind in INSTRUCTION_TYPES and tensor.parallel.get(axis) is not kind
            for axis, kind in zip(tensor.axes, kinds, strict=True)
        ):
            raise ScheduleError(
                f"{tensor} is inlined into an axis that lies inside one instruction. Inline it "
                "further out."
            )

    def _has_reversed_blocks(self) -> bool:
        """Then `bx` counts from the grid's end, so that the reversal shows in no index."""
        kind = ParallelType.BIDx
        forms = {
            isinstance(axis, Reversed) and nest.loop(number).extent == self.sizes[kind]
            for tensor, nest in self.of.items()
            for number, axis in enumerate(tensor.axes)
            if nest.loop(number).kind is kind
        }
        return forms == {True} and self.cluster == 1

    def _name_loops(self) -> None:
        named: set[Loop] = set()
        for tensor, nest in self.of.items():
            for number, place in enumerate(nest.places):
                if place is None or (loop := nest.loops[place]) in named:
                    continue
                named.add(loop)
                if loop.kind is ParallelType.BIDx and self.counts_down:
                    loop.value = loop.extent - 1 - self.hardware[loop.kind]
                elif loop.kind in _HARDWARE_NAMES:
                    loop.value = self.hardware[loop.kind]
                elif loop.kind is ParallelType.Pair:
                    is_load = is_tma(tensor) and not tensor.is_output
                    if self.cluster % 2 or loop.extent.value != 2 or not is_load:
                        raise ScheduleError(
                            f"The Pair axis of {tensor} must cut a TMA load in two, and needs a "
                            "Cluster of an even number of blocks."
                        )
                    loop.value = self.place_in_pair
                elif loop.extent != ONE or loop.kind in PERSISTENT_TYPES:
                    hint = _hint(tensor, tensor.axes[number], loop)
                    loop.variable = self.arguments.names.loop(loop.extent, hint, 3 + place)
                    loop.value = loop.variable.expr
                if loop.kind in PERSISTENT_TYPES:
                    outer = [x for x in nest.loops[:place] if x.variable]
                    blocks = any(self.sizes[kind] != ONE for kind in BLOCK_TYPES)
                    if self.persistent or outer or blocks:
                        raise ScheduleError(
                            f"The persistent axis of {tensor} must be the kernel's one outermost "
                            "loop, with no other axis bound to blocks. Merge and inline them."
                        )
                    self.persistent = loop

    def _find_index(self, tensor: Node) -> None:
        nest, space, position = self.of[tensor], self.arguments.space(tensor), self.position(tensor)
        nest.known = dict.fromkeys(_first_tiles(tensor, space), ZERO)
        if position:
            consumer, use = self._hosts(tensor)[0]
            theirs = operand_index(self.arguments, consumer, use, self.of[consumer].index)
            visible = {v for loop in nest.loops[: nest.scope] for v in loop.value.variables}
            for term in coarsen(tensor.axes[:position]):
                wanted = space.value(term, theirs)
                inner = [v for v in wanted.variables if v.depth and v not in visible]
                value = wanted.substitute(dict.fromkeys(inner, ZERO))
                if (wanted - value).range != (0, 0) or not is_known(value):
                    if not space.is_broadcast(term):
                        raise ScheduleError(
                            f"{tensor} is inlined into {consumer}, but one iteration of the "
                            "shared loops does not pick one tile of it. Inline it further out."
                        )
                    value = ZERO
                nest.known[term] = value
        for number, axis in list(enumerate(tensor.axes))[position:]:
            value = nest.loop(number).value
            if space.extent(axis) == ONE and space.holds_data(axis):
                value = ZERO  # in every thread: no index would show that only the first has it
            nest.known[axis] = (
                value if space.is_broadcast(axis) else guarded(value, space.extent(axis))
            )
        if self.tile_space and tensor in self.tile_space.owners:
            del nest.known[tensor.axes[0]]
            nest.known |= self.tile_space.terms(tensor, self.tile)
        nest.values = space.values(nest.known)
        nest.index = tuple(nest.values[Dim(d)] for d in range(len(space.dimensions)))
        nest.guard = guards_in(v for term, v in nest.values.items() if not space.is_broadcast(term))
        self._suggest_names(space, nest.values)

    def _suggest_names(self, space: Space, values: dict[Axis, Expr]) -> None:
        for term, value in values.items():
            if isinstance(term, Merge) and term.band != ONE:
                for hint, part in space.bands(term, value)._asdict().items():
                    self.arguments.names.suggest(hint, part)
            elif len(term.dims) == 1:
                word = "index" if isinstance(term, Dim) else "tile"
                self.arguments.names.suggest(f"dim{min(term.dims)}_{word}", value)
