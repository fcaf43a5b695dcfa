"""The mma.sync of Volta, Turing and Ampere, whose operands and sums are in a warp's registers."""

from __future__ import annotations

from fuser.arch.mma import warp_instruction
from fuser.codegen.instructions.assembly import definition
from fuser.codegen.instructions.mma_tile import Tile, offsets_of
from fuser.codegen.kernel_ir import Body, Call, Load, guard
from fuser.ir.index.expr import ZERO


def mma_statement(tile: Tile) -> tuple[Body, bool]:
    """The statement, which never overwrites the accumulator."""
    instruction = warp_instruction(tile.macro, tile.operation.layout)
    ptx, calls = instruction.ptx.format(type=tile.type), []
    name = "_".join(part for part in ptx.split(".") if part not in ("sync", "aligned", "f32"))
    lane = offsets_of(instruction.c.lane, tile.lane)
    for k in range(0, tile.macro.shape[2], instruction.shape[2]):
        for n in range(0, tile.macro.shape[1], instruction.shape[1]):
            at = {"n": ZERO + n, "k": ZERO + k}
            a, b = tile.words(tile.a, instruction.a, at), tile.words(tile.b, instruction.b, at)
            places = [
                tile.accumulator(at, lane, offsets_of(instruction.c.element, ZERO + e))
                for e in range(2 ** len(instruction.c.element))
            ]
            sums = [Load(place.buffer, place.offset) for place in places]
            ds = [f"d{number}" for number in range(len(sums))]
            factors = [f"a{i}" for i in range(len(a))] + [f"b{i}" for i in range(len(b))]
            again = ", ".join(f"%{number}" for number in range(len(ds)))
            text = definition(
                name,
                [*(f"float& {d}" for d in ds), *(f"u32 {x}" for x in factors)],
                f"{ptx} ${len(ds)}, ${len(a)}, ${len(b)}, {{{again}}};",
                [f'"+f"({d})' for d in ds],
                [f'"r"({x})' for x in factors],
                touches_memory=False,
            )
            calls.append(Call(name, (*sums, *a, *b), (), (places[0].buffer,), None, text, cost=8))
    return guard(tile.runs, *calls), False
