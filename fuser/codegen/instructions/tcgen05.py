"""Blackwell's MMA, which one thread issues and which sums into tensor memory."""

from __future__ import annotations

from fuser.codegen.analysis.tensor_storage import TensorHome, address_of
from fuser.codegen.instructions.assembly import definition
from fuser.codegen.instructions.mma_tile import Tile
from fuser.codegen.kernel_ir import ELECTED, WARP, Address, Body, Call, If, Queue, condition, guard
from fuser.errors import ScheduleError
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.enums import THREAD_TYPES
from fuser.ir.index.conditions import TRUE, all_of
from fuser.ir.index.expr import ZERO, less, proves_equal, variable

_VERSION_BIT = 1 << 14
_SWIZZLE_BITS = {0: 0, 128: 2 << 29, 64: 4 << 29, 32: 6 << 29}


def mma_statement(tile: Tile) -> tuple[Body, bool]:
    """The statement, and whether its first step overwrites the accumulator."""
    elements, tensor = tile.elements, tile.tensor
    home, (rows, columns, _) = elements.homes[tensor], tile.macro.shape
    if not isinstance(home, TensorHome):
        raise ScheduleError(
            f"{tile.macro.name} sums into tensor memory, but {tensor.name} is not there. Give it "
            "set_memory_type(MemoryType.Tensor), and a cache_after for its readers."
        )
    if any(loop.kind in THREAD_TYPES for loop in tile.nest.loops):
        raise ScheduleError(f"One thread issues the MMA {tensor}: it can have no TID axis.")
    n = variable("tile_n#", columns).expr
    first = elements.destination(tensor, tile.index())
    each = elements.destination(tensor, tile.index({"n": n}))
    if not proves_equal(each.offset, first.offset + n) or each.valid != TRUE:
        raise ScheduleError(f"The N of {tensor} must be neighbouring columns of one dimension.")
    a, b = tile.shared(tile.a, "m"), tile.shared(tile.b, "n")
    a_address = None if a else _operand_in_tensor_memory(tile)
    if not b or not (a or a_address):
        raise ScheduleError(
            f"{tile.macro.name} takes B from Shared memory, and A from there or from Tensor memory "
            f"with a lane for each row. The operands of {tensor.name} are not so."
        )

    kind = int(tile.type == "bf16")
    bits = 1 << 4 | kind << 7 | kind << 10 | columns >> 3 << 17 | rows >> 4 << 24
    a_is_transposed, b_is_transposed = bool(a and not a.is_k_major), not b.is_k_major
    bits |= a_is_transposed << 15 | b_is_transposed << 16
    majors = "kt"[a_is_transposed] + "kt"[b_is_transposed]
    name = f"tcgen05_mma_{rows}x{columns}_{tile.type}_{'s' if a else 't'}s_{majors}"
    text = definition(
        name,
        ["u32 d", f"{'u64' if a else 'u32'} a", "u64 b", "int continues"],
        "{ .reg .pred p; setp.ne.u32 p, %4, 0; "
        f"tcgen05.mma.cta_group::1.kind::f16 [$], {'$' if a else '[$]'}, $, $, p; }}",
        [],
        ['"r"(d)', '"l"(a)' if a else '"r"(a)', '"l"(b)', f'"r"({bits:#010x})', '"r"(continues)'],
    )
    shared = [operand for operand in (a, b) if operand]
    in_lanes = [a_address] if a_address else []
    descriptors = [x.descriptor(_VERSION_BIT | _SWIZZLE_BITS[x.swizzle]) for x in shared]
    continues, starts_itself = tile.continues()
    call = Call(
        name,
        (
            address_of(home.buffer, ZERO, first.offset),
            *in_lanes,
            *descriptors,
            condition(continues),
        ),
        (*(x.buffer for x in in_lanes), *(x.buffer for x in shared)),
        (home.buffer,),
        None if tensor.role else Queue.Tcgen05,  # a role's rings order its work
        text,
        cost=8 * rows * columns // (32 if tensor.role else tile.nests.threads),
    )
    issues = all_of([tile.runs, TRUE if tensor.role else less(WARP, 1)])
    return guard(issues, If(ELECTED, (call,))), starts_itself


def _operand_in_tensor_memory(tile: Tile) -> Address | None:
    elements, (rows, _, depth) = tile.elements, tile.macro.shape
    m, k = variable("tile_m#", rows), variable("tile_k#", depth)
    index = elements.operand_index(tile.tensor, tile.a, tile.index({"m": m.expr, "k": k.expr}))
    holder, found, _ = elements.resolve(tile.a.tensor, index)
    if not isinstance(home := elements.homes.get(holder), TensorHome):
        return None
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
    return address_of(place.buffer, ZERO, start) if fits else None
