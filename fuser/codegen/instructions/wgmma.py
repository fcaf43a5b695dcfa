"""Hopper's MMA, which four warps issue together and which runs in the background."""

from __future__ import annotations

from dataclasses import replace

from fuser.arch.mma import A_16x16, C_16x8
from fuser.codegen.instructions.assembly import definition
from fuser.codegen.instructions.mma_tile import Tile, offsets_of
from fuser.codegen.kernel_ir import (
    Address,
    Body,
    Call,
    For,
    Load,
    Queue,
    Registers,
    Statement,
    While,
    condition,
    guard,
)
from fuser.codegen.traversal import calls, map_statements, reads, writes
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import MemoryType, ParallelType

_SWIZZLE_BITS = {0: 0, 128: 1 << 30, 64: 2 << 30, 32: 3 << 30}


def mma_statement(tile: Tile) -> tuple[Body, bool]:
    """The statement, and whether its first step overwrites the accumulator."""
    tensor, columns = tile.tensor, tile.macro.shape[1]
    warp = {"m": tile.nests.hardware[ParallelType.TIDy] * 16}
    a, b = tile.shared(tile.a, "m"), tile.shared(tile.b, "n")
    words = [] if a else tile.words(tile.a, A_16x16, warp)
    if not b or not all(isinstance(value, Load) for value in words):
        raise ScheduleError(
            f"{tile.macro.name} takes B from Shared memory, and A from there or from registers "
            f"that hold rounded pairs along K. The operands of {tensor.name} are not so."
        )
    first = tile.accumulator(warp, offsets_of(C_16x8.lane, tile.lane))
    continues, starts_itself = tile.continues()
    shared = [operand for operand in (a, b) if operand]
    majors = [int(not operand.is_k_major) for operand in shared]
    name = f"wgmma_64x{columns}_{tile.type}_{'s' if a else 'r'}s_{''.join('kt'[m] for m in majors)}"
    factors = [("u64", "l", "a")] if a else [("u32", "r", f"a{number}") for number in range(4)]
    factors.append(("u64", "l", "b"))
    count = columns // 2
    text = definition(
        name,
        ["float* d", *(f"{kind} {x}" for kind, _, x in factors), "int continues"],
        f"{{ .reg .pred p; setp.ne.u32 p, %{count + len(factors)}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{tile.type}.{tile.type} "
        f"${count}, {'$' if a else '$4'}, $, p, 1, 1, {', '.join(map(str, majors))}; }}",
        [f'"+f"(d[{number}])' for number in range(count)],
        [*(f'"{constraint}"({x})' for _, constraint, x in factors), '"r"(continues)'],
        touches_memory=False,
    )
    operands = [*words, *(x.descriptor(_SWIZZLE_BITS[x.swizzle]) for x in shared)]
    arguments = (Address(first.buffer, first.offset), *operands, condition(continues))
    sources = (*reads(tuple(words)), *(operand.buffer for operand in shared))
    call = Call(name, arguments, sources, (first.buffer,), Queue.Wgmma, text, cost=4 * columns)
    return guard(tile.runs, call), starts_itself


def renew_register_operands(body: Body) -> Body:
    """Touch, in each iteration, the wgmma operands that a loop only reads; `renew` says why."""

    def renewed(loop: Statement) -> Statement:
        if not isinstance(loop, For | While) or (isinstance(loop, For) and loop.unroll):
            return loop
        products = tuple(call for call in calls(loop) if call.queue is Queue.Wgmma)
        kept = [
            b for b in reads(products) if b.memory is MemoryType.Local and b not in writes(loop)
        ]
        touches = (Call("renew", (Registers(buffer),), writes=(buffer,)) for buffer in kept)
        return replace(loop, body=(*touches, *loop.body))

    return map_statements(body, renewed)
