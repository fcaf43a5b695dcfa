"""Copies between global and shared memory by the tensor memory accelerator.

The Bulk axes are the box. The tensor map has the argument's own dimensions, so TMA's clipping is
the guard. A swizzled tile takes one instruction for each of its panels.
"""

from __future__ import annotations

import math
from dataclasses import replace

from fuser.arch import tma
from fuser.codegen import interface
from fuser.codegen.analysis.elements import Elements
from fuser.codegen.instructions.assembly import definition
from fuser.codegen.kernel_ir import (
    ELECTED,
    Address,
    Apply,
    Body,
    Call,
    If,
    Index,
    Overhang,
    Queue,
    guard,
)
from fuser.codegen.traversal import repeat
from fuser.errors import InputError, ScheduleError
from fuser.ir.graph.axes import Dim
from fuser.ir.graph.enums import THREAD_TYPES, MemoryType, ParallelType
from fuser.ir.graph.records import Node
from fuser.ir.index.conditions import TRUE, all_of, conjuncts
from fuser.ir.index.expr import ONE, ZERO, Expr, Var, product_of, variable

FULL_BARRIER = variable("full_barrier", 2**18)  # a placeholder, until rings are assigned


def tma_statement(elements: Elements, tensor: Node, runs: Expr) -> Body:
    nests, nest = elements.nests, elements.nests.of[tensor]
    is_load = tensor.memory is MemoryType.Shared
    operand, index, exists = elements.resolve(*elements.through(tensor, nest.index)[:2])
    whole, tile, index = (operand, tensor, index) if is_load else (tensor, operand, nest.index)
    place = (
        elements.destination(tensor, nest.index) if is_load else elements.source(tensor, nest.index)
    )
    sides = [x.variable for x in nest.loops if x.kind is ParallelType.Bulk and x.variable]
    assert place is not None
    if (
        not sides
        or any(side.limit.value is None for side in sides)
        or any(x.variable and not x.is_printed and x.variable not in sides for x in nest.loops)
        or not place.valid == nest.guard == TRUE
        or (exists != TRUE and (not is_load or any(x.is_printed for x in nest.loops[nest.scope :])))
        or place.buffer.dtype is not whole.dtype
        or tile.swizzles
    ):
        raise ScheduleError(
            f"TMA cannot make {tensor}: it copies whole boxes, given by Bulk axes of fixed extent, "
            "with no rounding or XOR swizzle on the way, and through a slice only one box."
        )
    dims = _map_dimensions(elements, tensor, whole, index, sides)
    sides = [side for _, side in dims if side]

    # Cut the box into the pieces that one instruction takes.
    size, swizzle = whole.dtype.itemsize, tile.storage.swizzle
    rank, cluster = nests.hardware[ParallelType.Cluster], nests.cluster
    inputs = [*index, *(x for loop in nest.loops for x in (loop.trips or ZERO, loop.visited))]
    is_common = (
        is_load and cluster > 1 and all(rank.variables.isdisjoint(x.variables) for x in inputs)
    )
    multicast = is_common and len(sides) > 1 and sides[-1].limit.is_multiple_of(8 * cluster)
    box, pieces, corner, inside = {}, [], {}, {}
    for side in sides:
        is_shared_out = multicast and side is sides[-1]  # each block loads its part for all
        extent = side.limit.constant // (cluster if is_shared_out else 1)
        most = swizzle // size if swizzle and side is sides[0] else tma.LONGEST_SIDE
        box[side] = max(n for n in range(1, most + 1) if not extent % n)
        pieces.append(elements.arguments.names.loop(extent // box[side], "piece"))
        corner[side] = (
            pieces[-1].expr * box[side] * (extent > box[side]) + rank * extent * is_shared_out
        )
        inside[side] = corner[side] + replace(side, limit=ZERO + box[side]).expr
    start, dense, stride = place.plain.substitute(corner), ZERO, 1
    for side in sides:
        dense, stride = dense + (inside[side] - corner[side]) * stride, stride * box[side]
    row_bytes = box[sides[0]] * size
    if (
        place.plain.substitute(inside) != start + dense
        or not start.is_multiple_of(tma.SHARED_ALIGNMENT // size)
        or row_bytes % tma.ALIGNMENT
        or swizzle not in (0, row_bytes)
    ):
        raise ScheduleError(
            f"TMA cannot make {tensor}: {tile.name} must hold each box densely and in the order "
            f"of {whole.name}'s strides, from a multiple of 128 bytes, in rows of a multiple of "
            "16 bytes. Use set_storage."
        )
    coordinates = [index[dim].substitute(corner) for dim, _ in dims]
    if not coordinates[0].is_multiple_of(tma.aligned_elements(size)):
        raise ScheduleError(
            f"TMA cannot make {tensor}: a box must start on a multiple of 16 bytes."
        )

    boxes = tuple(box[side] if side else 1 for _, side in dims)
    name = _tensor_map(elements, whole, [dim for dim, _ in dims], boxes, swizzle * (swizzle > 16))
    arguments = (Address(place.buffer, start), Apply(name), *map(Index, coordinates))
    call = _instruction(is_load, len(dims), cluster if multicast else 1)
    if is_load:
        own = [x for x in nest.loops[nest.scope :] if x.variable]
        count = product_of(loop.extent for loop in own).value
        threaded = any(i.variables & nests.variables_of(*THREAD_TYPES) for i in coordinates)
        if count is None or threaded:
            raise ScheduleError(
                f"One thread issues the TMA load {tensor}: it can have no TID axis."
            )
        place.buffer.arriving_bytes, place.buffer.is_multicast = count * size, multicast
        if exists != TRUE:
            place.buffer.overhang = Overhang(tuple(sides), place.offset, exists)
        call = replace(
            call, arguments=(*arguments, Index(FULL_BARRIER.expr)), writes=(place.buffer,)
        )
    else:
        place.buffer.is_read_asynchronously = True
        call = replace(call, arguments=arguments, reads=(place.buffer,), queue=Queue.TmaStore)
    body: Body = (call,)
    for piece in pieces:
        body = repeat(piece, *body)
    if is_load:
        return (If(ELECTED, body),)
    lane = nests.variables_of(ParallelType.TIDx)
    if nests.block[0] == 32 and not any(i.variables & lane for i in coordinates):
        return guard(
            all_of(c for c in conjuncts(runs) if not c.variables & lane), If(ELECTED, body)
        )
    return guard(runs, *body)


def _map_dimensions(
    elements: Elements, copy: Node, whole: Node, index: tuple[Expr, ...], sides: list[Var]
) -> list[tuple[int, Var | None]]:
    """The tensor map's dimensions, innermost first, each with its side of the box if it has one."""
    argument, size = elements.arguments.globals[whole], whole.dtype.itemsize
    dims: list[tuple[int, Var | None]] = []
    for dim, position in enumerate(index):
        side = next((side for side in sides if side in position.variables), None)
        if whole.space.is_broadcast(Dim(dim)) or (argument.strides[dim] == ZERO and not side):
            continue
        if side and not (position - side.expr).variables.isdisjoint(sides):
            raise ScheduleError(f"Each Bulk axis of {copy} must be the inner part of a dimension.")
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
    elements: Elements, whole: Node, dims: list[int], box: tuple[int, ...], swizzle: int
) -> str:
    arguments, size = elements.arguments, whole.dtype.itemsize
    argument = arguments.globals[whole]
    extents = tuple(arguments.space(whole).extent(Dim(dim)) for dim in dims)
    strides = tuple(argument.strides[dim] * size for dim in dims[1:])
    assert math.prod(box) * size % tma.ALIGNMENT == 0
    meaning = interface.TensorMap(argument.argument, size, extents, strides, box, swizzle)
    for name, (_, other) in arguments.parameters.items():
        if other == meaning:
            return name
    name = arguments.names.fresh(argument.buffer.name, "map")
    arguments.parameters[name] = "const __grid_constant__ TensorMap", meaning
    return name


def _instruction(is_load: bool, rank: int, receivers: int) -> Call:
    coordinates = [f"i{number}" for number in range(rank)]
    parameters = ["u32 at", "const TensorMap& map", *(f"int {i}" for i in coordinates)]
    box = ['"l"(&map)', *(f'"r"({i})' for i in coordinates)]
    ptx = f"cp.async.bulk.tensor.{rank}d"
    if is_load:
        name, inputs = f"tma_load_{rank}d", ['"r"(at)', *box, '"r"(barrier)']
        ptx += ".shared::cluster.global.mbarrier::complete_tx::bytes"
        if receivers > 1:
            name, mask = f"{name}_to_{receivers}", f'"h"((unsigned short){2**receivers - 1})'
            ptx, inputs = f"{ptx}.multicast::cluster [$], [$, ${rank}], [$], $;", [*inputs, mask]
        else:
            ptx += f" [$], [$, ${rank}], [$];"
        parameters.append("u32 barrier")
    else:
        name, inputs = f"tma_store_{rank}d", [*box, '"r"(at)']
        ptx += f".global.shared::cta.bulk_group [$, ${rank}], [$];"
    return Call(name, definition=definition(name, parameters, ptx, [], inputs))
