"""Copies between global and shared memory by the tensor memory accelerator.

The Bulk axes are the box. The tensor map has the argument's own dimensions, so TMA's clipping is
the guard. A swizzled tile takes one instruction for each of its panels, and a gathered one for each
run that lies together in memory. The lanes of the warp look up one run each.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from fuser.arch import tma
from fuser.arch.targets import Target
from fuser.codegen import interface
from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Nest, Nests
from fuser.codegen.analysis.raw_tiles import RawHome
from fuser.codegen.analysis.storage import Place
from fuser.codegen.call_kinds import LoadBox
from fuser.codegen.instructions import clipping
from fuser.codegen.instructions.accumulation import add_or_overwrite
from fuser.codegen.instructions.assembly import definition
from fuser.codegen.kernel_ir import (
    ELECTED,
    THREAD,
    Address,
    Apply,
    Body,
    Call,
    If,
    Index,
    Overhang,
    Queue,
    Value,
    guard,
)
from fuser.codegen.traversal import repeat, substitute
from fuser.errors import InputError, ScheduleError
from fuser.ir.graph.axes import Dim
from fuser.ir.graph.enums import THREAD_TYPES, MemoryType, ParallelType
from fuser.ir.graph.operations import Accumulated
from fuser.ir.graph.records import Node
from fuser.ir.graph.segments import is_joined, ragged_of
from fuser.ir.index.bounds import extreme
from fuser.ir.index.conditions import TRUE, all_of, conjuncts
from fuser.ir.index.data import INT32, Fetch, chosen, fits
from fuser.ir.index.expr import (
    MAX_EXTENT,
    ONE,
    ZERO,
    Expr,
    Var,
    expr,
    less,
    maximum,
    minimum,
    product_of,
    variable,
)
from fuser.ir.index.runs import Run, run_along
from fuser.ir.index.segments import Drawn, Edge

FULL_BARRIER = variable("full_barrier", 2**18)  # a placeholder, until rings are assigned
_BEFORE_ALL = expr(-tma.LONGEST_SIDE)  # a box that starts here holds only zeros


def tma_statement(elements: Elements, tensor: Node, runs: Expr) -> Body:
    nest, is_load = elements.nests.of[tensor], tensor.memory is MemoryType.Shared
    operand, index, exists = elements.resolve(*elements.through(tensor, nest.index)[:2])
    if is_load:
        whole, tile, place = operand, tensor, elements.destination(tensor, nest.index)
    else:
        source = elements.source(tensor, nest.index)
        assert source is not None
        whole, tile, place, index = tensor, operand, source, nest.index
        if is_joined(tensor):
            index, rows_left = elements.joined_at(tensor, index)
    sides = [x.variable for x in nest.loops if x.kind is ParallelType.Bulk and x.variable]
    has_fixed_sides = bool(sides) and all(side.limit.value is not None for side in sides)
    is_only_bulk = all(x.is_printed or x.variable in sides for x in nest.loops if x.variable)
    is_one_load = is_load and not any(x.is_printed for x in nest.loops[nest.scope :])
    if has_fixed_sides and isinstance(home := elements.homes[tile], RawHome):
        (index, sides, place), exists = home.box(index, sides), TRUE
    is_whole = place.valid == nest.guard == TRUE and (exists == TRUE or is_one_load)
    is_verbatim = place.buffer.dtype is whole.dtype and not tile.swizzles
    if not (has_fixed_sides and is_only_bulk and is_whole and is_verbatim):
        raise ScheduleError(
            f"TMA cannot make {tensor}: it copies whole boxes, given by Bulk axes of fixed extent, "
            "with no rounding or XOR swizzle on the way, and through a slice only one box."
        )
    runs_of = {side: run_along(index, side) for side in sides}
    dims = _map_dimensions(elements, tensor, whole, index, runs_of)
    sides = list(dict.fromkeys([*(side for _, side in dims if side), *sides]))
    receivers = _receivers(elements, nest, index, sides) if is_load else _Receivers()
    pieces = _cut(elements, tile, {side: runs_of[side].length for side in sides}, receivers)
    start = _start(tensor, tile, whole, place, pieces)
    coordinates = [index[dim].substitute(pieces.corner) for dim, _ in dims]
    if not coordinates[0].is_multiple_of(tma.aligned_elements(whole.dtype.itemsize)):
        raise ScheduleError(
            f"TMA cannot make {tensor}: a box must start on a multiple of 16 bytes."
        )

    box = tuple(pieces.box[side] if side else 1 for _, side in dims)
    meaning = _tensor_map(elements, whole, [dim for dim, _ in dims], box, tile)
    looked_up, order = pieces.looking_up(coordinates), [dim for dim, _ in dims]
    cut = (_joined_rows(whole, order), rows_left) if is_joined(whole) else None
    if is_load:
        all_tests, exists = exists, _unclipped(elements, whole, index, order, exists)
        if exists != TRUE and not looked_up:
            cut = _rows_in_segment(elements, dims, pieces, all_tests)
    if cut:
        rows, left, exists = cut[0], cut[1].substitute(pieces.corner), TRUE
        meaning, coordinates = clipping.clipped(meaning, coordinates, rows, left, is_load)
    name = _parameter(elements, whole, meaning)
    if looked_up and len(dims) > 1:  # a run that does not exist is fetched from outside the tensor
        may_exist = extreme(exists.substitute(pieces.inside), pieces.within, greatest=True)
        coordinates[-1] = chosen(may_exist, coordinates[-1], _BEFORE_ALL)
        exists = all_of(filter(pieces.varies_inside, conjuncts(exists)))
    corner = map(_coordinate, coordinates)
    arguments: tuple[Value, ...] = (Address(place.buffer, start), Apply(name), *corner)
    if not is_load:
        place.buffer.is_read_asynchronously = True
        calls = (_store(len(coordinates), adds) for adds in (False, True))
        store, add = (
            pieces.each(replace(x, arguments=arguments, reads=(place.buffer,))) for x in calls
        )
        if isinstance(tensor.operation, Accumulated):
            store = add_or_overwrite(elements, tensor, add, store)
        store = _issue_store(elements.nests, store, coordinates, runs)
        # A team has one stage for its patches, and each wait for it invites ptxas to run ahead.
        return (Call("keep_apart"), *store) if elements.nests.teams > 1 else store
    place.buffer.arriving_bytes = _arriving_bytes(elements.nests, tensor, sides, coordinates)
    place.buffer.is_multicast = receivers.blocks > 1
    if exists != TRUE:
        place.buffer.overhang = Overhang(tuple(sides), place.offset, exists)
    call = _load(len(coordinates), receivers, tensor.evicts_first, elements.target)
    arguments = (*arguments, *call.arguments, Index(FULL_BARRIER.expr))
    call = replace(call, arguments=arguments, writes=(place.buffer,))
    return pieces.by_lanes(call, looked_up) if looked_up else (If(ELECTED, pieces.each(call)),)


def _rows_in_segment(
    elements: Elements, dims: list[tuple[int, Var | None]], pieces: _Pieces, exists: Expr
) -> tuple[int, Expr] | None:
    """The map's dimension along which a load may leave its segment, and the rows before that."""
    has_room = len(dims) + clipping.LOAD_DIMENSIONS <= tma.MOST_DIMENSIONS
    is_tried = not elements.target.has_tensor_memory  # Blackwell reads ahead in large maps
    if has_room and is_tried and not exists.kinds.isdisjoint((Drawn, Edge)):
        for place, (_, side) in list(enumerate(dims))[1:]:
            if (
                side
                and side in exists.variables
                and (left := clipping.rows_left(exists, side, pieces.box))
            ):
                return place, left - side.expr
    return None


def _joined_rows(output: Node, dims: list[int]) -> int:
    place = dims.index(ragged_of(output).dim)
    if not place or len(dims) + clipping.STORE_DIMENSIONS > tma.MOST_DIMENSIONS:
        raise ScheduleError(
            f"TMA can store the segments of {output.name} only if they are not cut along its last "
            f"dimension, and if it has fewer than {tma.MOST_DIMENSIONS}."
        )
    return place


def _unclipped(
    elements: Elements, whole: Node, index: tuple[Expr, ...], dims: list[int], exists: Expr
) -> Expr:
    """The tests that TMA does not make by itself."""
    space = elements.arguments.space(whole)
    clipped = {less(index[dim], space.extent(Dim(dim))) for dim in dims}
    clipped |= {less(-1, index[dim]) for dim in dims}
    return all_of(test for test in conjuncts(exists) if test not in clipped)


def _coordinate(position: Expr) -> Index:
    """In 32 bits, where a position that is outside the tensor must stay outside."""
    if Fetch in position.kinds and not fits(position, INT32):
        position = minimum(maximum(position, _BEFORE_ALL), expr(MAX_EXTENT))
    return Index(position)


class _Receivers(NamedTuple):
    """The blocks of a cluster that want one box. Each loads a part of it for all of them."""

    blocks: int = 1
    part: Expr = ZERO  # this block's
    mask: int = 1  # a bit for the rank of each, counted from the first's
    first: Expr = ZERO


def _receivers(
    elements: Elements, nest: Nest, index: tuple[Expr, ...], sides: list[Var]
) -> _Receivers:
    """The most that differ only in one digit of their rank, on which the box does not depend."""
    rank, cluster = elements.nests.hardware[ParallelType.Cluster], elements.nests.cluster
    if cluster == 1 or len(sides) < 2 or not elements.target.has_multicast:
        return _Receivers()
    inputs = [*index, *(x for loop in nest.loops for x in (loop.trips or ZERO, loop.visited))]
    wanted = [
        [x.substitute(dict.fromkeys(rank.variables, expr(number))) for x in inputs]
        for number in range(cluster)
    ]
    for blocks in (n for n in range(cluster, 1, -1) if cluster % n == 0):
        others = cluster // blocks
        for stride in (1, others) if sides[-1].limit.is_multiple_of(8 * blocks) else ():
            firsts = [number - number // stride % blocks * stride for number in range(cluster)]
            if all(wanted[first] == own for first, own in zip(firsts, wanted, strict=True)):
                mask = sum(1 << stride * number for number in range(blocks))
                part = rank // stride % blocks
                first = rank // blocks * blocks if stride == 1 else rank % stride
                return _Receivers(blocks, part, mask, first)
    return _Receivers()


@dataclass(frozen=True)
class _Pieces:
    """A box, cut into what one instruction takes. The fastest side comes first."""

    box: dict[Var, int]  # a piece's length along each side
    corner: dict[Var, Expr]  # where along each side it starts
    loops: list[Var]

    @property
    def steps(self) -> dict[Var, Expr]:
        """Along each side, from a piece's corner to one of its elements."""
        return {
            side: replace(side, limit=expr(length)).expr if length > 1 else ZERO
            for side, length in self.box.items()
        }

    @property
    def inside(self) -> dict[Var, Expr]:
        return {side: self.corner[side] + step for side, step in self.steps.items()}

    @property
    def within(self) -> frozenset[Var]:
        return frozenset().union(*(step.variables for step in self.steps.values()))

    def varies_inside(self, test: Expr) -> bool:
        return not self.within.isdisjoint(test.substitute(self.inside).variables)

    def looking_up(self, coordinates: list[Expr]) -> Var | None:
        """The loop over pieces whose places are read from memory."""
        loaded = (atom for x in coordinates for atom in x.atoms() if isinstance(atom, Fetch))
        needed = frozenset().union(*(atom.variables for atom in loaded))
        return next((loop for loop in reversed(self.loops) if loop in needed), None)

    def each(self, call: Call, but: Var | None = None) -> Body:
        body: Body = (call,)
        for loop in (loop for loop in self.loops if loop is not but):
            body = repeat(loop, *body)
        return body

    def by_lanes(self, call: Call, loop: Var) -> Body:
        """So that all the look-ups take one latency."""
        rounds = replace(loop, limit=expr(-(-loop.limit.constant // 32)))
        piece = rounds.expr * 32 + THREAD % 32
        issue = substitute(self.each(call, but=loop), {loop: piece % loop.limit})
        return repeat(rounds, *guard(less(piece, loop.limit), *issue))


def _cut(elements: Elements, tile: Node, runs: dict[Var, int], receivers: _Receivers) -> _Pieces:
    pieces, panel = _Pieces({}, {}, []), tile.storage.swizzle // tile.dtype.itemsize
    sides = list(runs)
    for side in sides:
        extent, first = side.limit.constant, ZERO
        if side is sides[-1]:
            extent //= receivers.blocks
            first = receivers.part * extent
        most = panel if panel and side is sides[0] else tma.LONGEST_SIDE
        length = pieces.box[side] = max(
            n for n in range(1, most + 1) if not extent % n and not runs[side] % n
        )
        pieces.loops.append(loop := elements.arguments.names.loop(extent // length, "piece"))
        pieces.corner[side] = first if length == extent else first + loop.expr * length
    return pieces


def _start(copy: Node, tile: Node, whole: Node, place: Place, pieces: _Pieces) -> Expr:
    """A piece's offset in shared memory, where it must lie as TMA writes and reads it."""
    dense, stride = ZERO, 1
    for side, step in pieces.steps.items():
        dense, stride = dense + step * stride, stride * pieces.box[side]
    start, size = place.plain.substitute(pieces.corner), whole.dtype.itemsize
    row_bytes = next(iter(pieces.box.values())) * size
    if (
        place.plain.substitute(pieces.inside) != start + dense
        or not start.is_multiple_of(tma.SHARED_ALIGNMENT // size)
        or row_bytes % tma.ALIGNMENT
        or tile.storage.swizzle not in (0, row_bytes)
    ):
        raise ScheduleError(
            f"TMA cannot make {copy}: {tile.name} must hold each box densely and in the order "
            f"of {whole.name}'s strides, from a multiple of 128 bytes, in rows of a multiple of "
            "16 bytes. Use set_storage."
        )
    return start


def _arriving_bytes(nests: Nests, load: Node, sides: list[Var], coordinates: list[Expr]) -> int:
    nest = nests.of[load]
    boxes = [loop.extent for loop in nest.loops[nest.scope :] if loop.is_printed]
    count = product_of([*boxes, *(side.limit for side in sides)]).value
    if count is None or any(i.variables & nests.variables_of(*THREAD_TYPES) for i in coordinates):
        raise ScheduleError(f"One thread issues the TMA load {load}: it can have no TID axis.")
    return count * load.dtype.itemsize


def _issue_store(nests: Nests, body: Body, coordinates: list[Expr], runs: Expr) -> Body:
    """By one elected lane, if all the lanes of a warp would store the same box."""
    lane = nests.variables_of(ParallelType.TIDx)
    if nests.block[0] != 32 or any(i.variables & lane for i in coordinates):
        return guard(runs, *body)
    return guard(all_of(c for c in conjuncts(runs) if not c.variables & lane), If(ELECTED, body))


def _map_dimensions(
    elements: Elements, copy: Node, whole: Node, index: tuple[Expr, ...], runs: dict[Var, Run]
) -> list[tuple[int, Var | None]]:
    """The tensor map's dimensions, innermost first, each with its side of the box if it has one."""
    argument, size = elements.arguments.globals[whole], whole.dtype.itemsize
    dims: list[tuple[int, Var | None]] = []
    gathered = frozenset().union(*(x.variables for x in index if Fetch in x.kinds))
    sides = [side for side, run in runs.items() if run.length > 1]
    if any(run.length == 1 and side not in gathered for side, run in runs.items()):
        raise ScheduleError(f"Each Bulk axis of {copy} must be the inner part of a dimension.")
    for dim in range(len(index)):
        side = next((side for side in sides if runs[side].dim == dim), None)
        if not whole.space.is_broadcast(Dim(dim)) and (side or argument.strides[dim] != ZERO):
            dims.append((dim, side))
    dims.sort(key=lambda found: (not found[1], argument.strides[found[0]] != ONE, -found[0]))
    strides = [argument.strides[dim] for dim, _ in dims]
    if (
        sorted(s.name for _, s in dims if s) != sorted(s.name for s in sides)
        or len(dims) > tma.MOST_DIMENSIONS
    ):
        raise ScheduleError(
            f"TMA cannot make {copy}: it takes at most {tma.MOST_DIMENSIONS} dimensions, and one "
            "Bulk axis for each at most."
        )
    if (
        strides[0] != ONE
        or not dims[0][1]
        or argument.buffer.alignment < tma.ALIGNMENT
        or not all(
            stride != ZERO and stride.is_multiple_of(tma.aligned_elements(size))
            for stride in strides[1:]
        )
    ):
        raise InputError(
            f"The schedule moves {whole.name} by TMA, which needs stride 1 along a side of the "
            "box, and an address and other strides that are positive multiples of 16 bytes. "
            "Pass an aligned copy."
        )
    return dims


def _tensor_map(
    elements: Elements, whole: Node, dims: list[int], box: tuple[int, ...], tile: Node
) -> interface.TensorMap:
    arguments, size = elements.arguments, whole.dtype.itemsize
    argument = arguments.globals[whole]
    extents = tuple(arguments.space(whole).extent(Dim(dim)) for dim in dims)
    strides = tuple(argument.strides[dim] * size for dim in dims[1:])
    assert math.prod(box) * size % tma.ALIGNMENT == 0
    swizzle, rounds = tile.storage.swizzle, tile in elements.residence.tf32
    permuted = swizzle if swizzle > 16 else 0  # panels of 16 bytes have nothing to permute
    return interface.TensorMap(argument.argument, size, extents, strides, box, permuted, rounds)


def _parameter(elements: Elements, whole: Node, meaning: interface.TensorMap) -> str:
    arguments = elements.arguments
    for name, (_, other) in arguments.parameters.items():
        if other == meaning:
            return name
    name = arguments.names.fresh(arguments.globals[whole].buffer.name, "map")
    arguments.parameters[name] = "const __grid_constant__ TensorMap", meaning
    return name


def _operands(rank: int) -> tuple[list[str], list[str]]:
    """The parameters of a copy's function, and the inputs that name its box."""
    coordinates = [f"i{number}" for number in range(rank)]
    parameters = ["u32 at", "const TensorMap& map", *(f"int {i}" for i in coordinates)]
    return parameters, ['"l"(&map)', *(f'"r"({i})' for i in coordinates)]


def _load(rank: int, receivers: _Receivers, evicts_first: bool, target: Target) -> Call:
    """With those of its arguments that lie between the box's corner and the barrier."""
    parameters, box = _operands(rank)
    name, inputs = f"tma_load_{rank}d", ['"r"(at)', *box, '"r"(barrier)']
    space = "cta" if receivers.blocks == 1 and target.has_tma_to_own_block else "cluster"
    opcode = f"cp.async.bulk.tensor.{rank}d.shared::{space}.global.mbarrier::complete_tx::bytes"
    operands, arguments = f"[$], [$, ${rank}], [$]", list[Value]()
    if receivers.blocks > 1:
        name, opcode, operands = f"{name}_to", f"{opcode}.multicast::cluster", f"{operands}, $"
        parameters.append("unsigned short ranks")
        inputs.append('"h"(ranks)')
        arguments.append(Apply(f"{receivers.mask} << {{}}", (Index(receivers.first),)))
    if evicts_first:
        name, opcode, operands = f"{name}_once", f"{opcode}.L2::cache_hint", f"{operands}, $"
        inputs.append(f'"l"({tma.EVICT_FIRST:#x}ull)')
    text = definition(name, [*parameters, "u32 barrier"], f"{opcode} {operands};", [], inputs)
    return LoadBox(name, tuple(arguments), definition=text, rank=rank)


def into_cache(load: LoadBox) -> Call:
    """Asks for the same box to be brought as far as L2."""
    (parameters, box), name = _operands(load.rank), f"tma_prefetch_{load.rank}d"
    ptx = f"cp.async.bulk.prefetch.tensor.{load.rank}d.L2.global [$, ${load.rank}];"
    text = definition(name, parameters[1:], ptx, [], box)
    return Call(name, load.arguments[1 : 2 + load.rank], definition=text)


def _store(rank: int, adds: bool) -> Call:
    (parameters, box), name = _operands(rank), f"tma_{'add' if adds else 'store'}_{rank}d"
    opcode, sum_ = ("cp.reduce", ".add") if adds else ("cp", "")
    ptx = f"{opcode}.async.bulk.tensor.{rank}d.global.shared::cta{sum_}.bulk_group"
    ptx += f" [$, ${rank}], [$];"
    text = definition(name, parameters, ptx, [], [*box, '"r"(at)'])
    return Call(name, queue=Queue.TmaStore, definition=text)
