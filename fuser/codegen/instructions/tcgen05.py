"""Blackwell's MMA, which one thread issues and which sums into tensor memory."""

from __future__ import annotations

import torch

from fuser.codegen.analysis.nests import data_index
from fuser.codegen.analysis.tensor_storage import TensorHome, address_of
from fuser.codegen.call_kinds import Multiply
from fuser.codegen.instructions.assembly import definition
from fuser.codegen.instructions.block_scales import Scales, scales_of
from fuser.codegen.instructions.descriptors import SharedOperand
from fuser.codegen.instructions.mma_tile import Tile
from fuser.codegen.kernel_ir import (
    ELECTED,
    IN_FIRST_WARP,
    Address,
    Body,
    If,
    Index,
    Queue,
    condition,
    guard,
)
from fuser.errors import ScheduleError
from fuser.ir.graph.dtypes import E8M0, HALF_TYPES
from fuser.ir.graph.enums import THREAD_TYPES, ParallelType
from fuser.ir.index.conditions import TRUE, all_of
from fuser.ir.index.expr import ZERO, Expr, expr, less, proves_equal, variable

_FLOAT32_SUMS = 1
_TYPE_CODES = {  # each within its kind
    torch.float8_e4m3fn: 0,
    torch.float8_e5m2: 1,
    torch.float4_e2m1fn_x2: 1,
    torch.float16: 0,
    torch.bfloat16: 1,
    torch.float32: 2,
}


def mma_statement(tile: Tile) -> tuple[Body, bool]:
    """The statement, and whether its first step overwrites the accumulator."""
    elements, tensor = tile.elements, tile.tensor
    home, (rows, columns, _) = elements.homes[tensor], tile.macro.shape
    if not isinstance(home, TensorHome):
        raise ScheduleError(
            f"{tile.macro.name} sums into tensor memory, but {tensor.name} is not there. Give it "
            "set_memory_type(MemoryType.Tensor), and a cache_after for its readers."
        )
    if any(loop.kind in THREAD_TYPES[: 2 if tensor.role else 3] for loop in tile.nest.loops):
        raise ScheduleError(
            f"One thread issues the MMA {tensor}: it can have no TID axis, but for TIDz in a role."
        )
    n = variable("tile_n#", columns).expr
    first = elements.destination(tensor, tile.index())
    each = elements.destination(tensor, tile.index({"n": n}))
    if not proves_equal(each.offset, first.offset + n) or each.valid != TRUE:
        raise ScheduleError(f"The N of {tensor} must be neighbouring columns of one dimension.")
    a, b = tile.shared_operands()
    in_lanes = [] if a else [_operand_in_tensor_memory(tile)]
    shared, scales = [a, b] if a else [b], scales_of(tile)
    leads = _first_of_pair(tile, a, b, scales) if tile.mma.blocks > 1 else TRUE
    name, text = _function(tile, a, b)
    continues, starts_itself = tile.continues()
    call = Multiply(
        name,
        (
            address_of(home.buffer, ZERO, first.offset),
            *in_lanes,
            *map(tile.descriptor, shared),
            *(x.columns for x in scales),
            *(Index(x.byte) for x in scales),
            condition(continues),
        ),
        reads=tuple(x.buffer for each in (in_lanes, shared, scales) for x in each),
        writes=(home.buffer,),
        queue=None if tensor.role else Queue.Tcgen05,  # a role's rings order its work
        definition=text,
        cost=8 * rows * columns // (32 if tensor.role else tile.nests.threads),
    )
    copies = (part for x in scales for part in x.copy(tile, call.queue))
    issues = all_of([tile.runs, leads, TRUE if tensor.role else IN_FIRST_WARP])
    return guard(issues, If(ELECTED, (*copies, call))), starts_itself


def _function(tile: Tile, a: SharedOperand | None, b: SharedOperand) -> tuple[str, str]:
    """The name and the definition of what wraps the instruction."""
    (rows, columns, _), mma = tile.macro.shape, tile.mma
    sources = f"ss_{a.major}{b.major}" if a else f"ts_k{b.major}"
    name = f"tcgen05_mma_{rows * mma.blocks}x{columns}_{tile.types}_{sources}"
    ptx = f"{mma.spelled(tile.macro.shape, tile.formats)} [$], {'$' if a else '[$]'}, $, $"
    parameters = ["u32 d", "u64 a" if a else "u32 a", "u64 b"]
    bits, scales = f"{_instruction_bits(tile, a, b):#010x}", []
    if mma.scale_block:
        name, ptx = f"{name}_block{mma.scale_block}", f"{ptx}, [$], [$]"
        parameters += ["u32 of_a", "u32 of_b", "int byte_of_a", "int byte_of_b"]
        bits, scales = f"{bits} | byte_of_a << 29 | byte_of_b << 4", ['"r"(of_a)', '"r"(of_b)']
    inputs = ['"r"(d)', '"l"(a)' if a else '"r"(a)', '"l"(b)', f'"r"({bits})', *scales]
    ptx = f"{{ .reg .pred p; setp.ne.u32 p, %{len(inputs)}, 0; {ptx}, p; }}"
    inputs.append('"r"(continues)')
    return name, definition(name, [*parameters, "int continues"], ptx, [], inputs)


def _first_of_pair(
    tile: Tile, a: SharedOperand | None, b: SharedOperand, scales: list[Scales]
) -> Expr:
    """Whether this is the block that issues for both, which must agree on all but their A."""
    nests, tensor = tile.nests, tile.tensor
    of_b = tile.elements.operand_index(tensor, tile.b, tile.index())
    common = [*data_index(tile.b.tensor.space, of_b), tile.runs, b.start, a.start if a else ZERO]
    common += [x.start for x in scales]
    common += [x for loop in tile.nest.loops for x in (loop.trips or ZERO, loop.visited)]
    ranks = [
        dict.fromkeys(nests.variables_of(ParallelType.Cluster), expr(rank))
        for rank in range(nests.cluster)
    ]
    values = [[x.substitute(rank) for x in common] for rank in ranks]
    if not (a and tensor.role) or values[::2] != values[1::2]:
        raise ScheduleError(
            f"{tile.macro.name} multiplies for two neighbours in a cluster. So {tensor.name} needs "
            "a role, A in Shared memory, and a Cluster axis along which they have the same B."
        )
    sums = tile.elements.homes[tensor].buffer
    for buffer in (a.buffer, b.buffer, sums, *(x.buffer for x in scales)):
        buffer.is_of_pair = True
    return less(nests.place_in_pair, 1)


def _instruction_bits(tile: Tile, a: SharedOperand | None, b: SharedOperand) -> int:
    """The ISA's instruction descriptor."""
    rows, columns, _ = tile.macro.shape
    by_lowest_bit = {
        4: 0 if tile.mma.scale_block else _FLOAT32_SUMS,
        7: _TYPE_CODES[tile.formats[0]],
        10: _TYPE_CODES[tile.formats[1]],
        15: 1 if a and not a.is_k_major else 0,
        16: 0 if b.is_k_major else 1,
        17: columns // 8,
        23: int(tile.mma.scale_format is E8M0),
        24: rows * tile.mma.blocks // 16,
    }
    return sum(value << bit for bit, value in by_lowest_bit.items())


def _operand_in_tensor_memory(tile: Tile) -> Address:
    elements, (rows, _, depth) = tile.elements, tile.macro.shape
    m, k = variable("tile_m#", rows), variable("tile_k#", depth)
    index = elements.operand_index(tile.tensor, tile.a, tile.index({"m": m.expr, "k": k.expr}))
    holder, found, _ = elements.resolve(tile.a.tensor, index)
    if not isinstance(home := elements.homes.get(holder), TensorHome):
        raise tile.misplaced_operands()
    place = elements.locate(tile.a.tensor, index, tile.tensor)
    assert place is not None
    start = place.offset.substitute({m: ZERO, k: ZERO})
    fits = (
        proves_equal(home.lane(found), m.expr // (rows // 4) * 32 + m.expr % (rows // 4))
        and proves_equal(place.offset, start + k.expr)
        and start.is_multiple_of(depth)
        and place.valid == TRUE
        and place.buffer.dtype in HALF_TYPES
    )
    if not fits:
        raise tile.misplaced_operands()
    return address_of(place.buffer, ZERO, start)
