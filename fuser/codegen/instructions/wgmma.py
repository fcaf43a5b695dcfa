"""Hopper's MMA, which four warps issue together and which runs in the background."""

from __future__ import annotations

from dataclasses import replace

from fuser.arch.mma import Operand, sums_type
from fuser.codegen.call_kinds import Multiply
from fuser.codegen.instructions.assembly import REGISTER_LETTERS, definition
from fuser.codegen.instructions.descriptors import SharedOperand
from fuser.codegen.instructions.mma_tile import Tile, offsets_of
from fuser.codegen.kernel_ir import (
    C_TYPES,
    Address,
    Apply,
    Body,
    Buffer,
    Call,
    Declare,
    For,
    Load,
    Queue,
    Registers,
    Statement,
    Store,
    While,
    condition,
    guard,
)
from fuser.codegen.traversal import calls, map_statements, reads, walk, writes
from fuser.ir.graph.axes import Dim
from fuser.ir.graph.enums import MemoryType, ParallelType
from fuser.ir.index.conditions import TRUE
from fuser.ir.index.expr import Expr, less, variable


def mma_statement(tile: Tile) -> tuple[Body, bool]:
    """The statement, and whether its first step overwrites the accumulator."""
    fragments, (rows, columns, _) = tile.mma.fragments, tile.macro.shape
    warp = {"m": tile.nests.hardware[ParallelType.TIDy] * 16}
    a, b = tile.shared_operands()
    words = [] if a else tile.words(tile.a, fragments[Operand.A], warp)
    if not all(isinstance(value, Load) for value in words):
        raise tile.misplaced_operands()
    first = tile.accumulator(warp, offsets_of(fragments[Operand.Accumulator].lane, tile.lane))
    continues, starts_itself = tile.continues()
    shared = [a, b] if a else [b]
    sources = f"ss_{a.major}{b.major}" if a else f"rs_{b.major}"
    name = f"wgmma_{rows}x{columns}_{tile.types}_{sources}"
    if tile.mma.element_bytes == 4:
        words = [Apply("__float_as_uint({})", (value,)) for value in words]
    operands = [*words, *map(tile.descriptor, shared)]
    call = Multiply(
        name,
        (Address(first.buffer, first.offset), *operands, condition(continues)),
        reads=(*reads(tuple(words)), *(operand.buffer for operand in shared)),
        writes=(first.buffer,),
        queue=Queue.Wgmma,
        definition=_definition(name, tile, len(words), shared),
        cost=4 * columns,
        holds_data=_holds_data(tile) if a else TRUE,
    )
    return guard(tile.runs, call), starts_itself


def _holds_data(tile: Tile) -> Expr:
    """Whether the macro starts before the end of the depth."""
    (dim, *others), k = tile.terms["k"].dims, variable("tile_k#", tile.macro.shape[2]).expr
    first = tile.index()[dim]
    if others or tile.index({"k": k})[dim] != first + k:
        return TRUE
    return less(first, tile.space.extent(Dim(dim)))


def _definition(name: str, tile: Tile, a_words: int, shared: list[SharedOperand]) -> str:
    factors = [("u32", "r", f"a{number}") for number in range(a_words)] or [("u64", "l", "a")]
    factors.append(("u64", "l", "b"))
    sums, a = tile.macro.shape[1] // 2, f"${a_words}" if a_words else "$"
    signs = ["1", "1"] if tile.formats[0].is_floating_point else []
    transposes = ["0" if x.is_k_major else "1" for x in shared if len(tile.mma.majors) > 1]
    ptx = tile.mma.spelled(tile.macro.shape, tile.formats)
    held = C_TYPES[sums_type(tile.formats[0])]
    return definition(
        name,
        [f"{held}* d", *(f"{kind} {x}" for kind, _, x in factors), "int continues"],
        f"{{ .reg .pred p; setp.ne.u32 p, %{sums + len(factors)}, 0; "
        f"{ptx} ${sums}, {a}, $, {', '.join(['p', *signs, *transposes])}; }}",
        [f'"+{REGISTER_LETTERS[held]}"(d[{number}])' for number in range(sums)],
        [*(f'"{constraint}"({x})' for _, constraint, x in factors), '"r"(continues)'],
        touches_memory=False,
    )


def renew_register_operands(body: Body) -> Body:
    """Touch, in each iteration, the wgmma operands that a loop only reads; `renew` says why."""

    def renewed(loop: Statement) -> Statement:
        if not isinstance(loop, For | While) or (isinstance(loop, For) and loop.unroll):
            return loop
        products = tuple(call for call in calls(loop) if call.queue is Queue.Wgmma)
        own = {x.buffer for x in walk(loop) if isinstance(x, Declare)}
        operands = [b for b in reads(products) if b.memory is MemoryType.Local and b not in own]
        kept = [b for b in operands if b not in writes(loop) or _is_copied_if_ever(b, loop)]
        touches = (Call("renew", (Registers(buffer),), writes=(buffer,)) for buffer in kept)
        return replace(loop, body=(*touches, *loop.body))

    return map_statements(body, renewed)


def _is_copied_if_ever(operand: Buffer, loop: For | While) -> bool:
    """In a loop that may not run, ptxas drops a plain copy, and then serialises the wgmmas."""
    stores = [x for x in walk(loop) if isinstance(x, Store) and x.buffer is operand]
    may_not_run = isinstance(loop, For) and (loop.stop - loop.start).low < 1
    are_copies = all(
        isinstance(x.value, Load) and x.value.buffer.memory is MemoryType.Local for x in stores
    )
    return may_not_run and bool(stores) and are_copies
