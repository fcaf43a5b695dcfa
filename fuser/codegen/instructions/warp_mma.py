"""The mma.sync of Volta, Turing and Ampere, whose operands and sums are in a warp's registers."""

from __future__ import annotations

from fuser.arch.mma import Operand, sums_type
from fuser.codegen.call_kinds import Multiply, MultiplyExactly
from fuser.codegen.instructions.assembly import REGISTER_LETTERS, definition
from fuser.codegen.instructions.mma_tile import Tile, offsets_of
from fuser.codegen.kernel_ir import C_TYPES, Apply, Body, Load, Value, guard
from fuser.ir.index.expr import ZERO


def mma_statement(tile: Tile) -> tuple[Body, bool]:
    """The statement, which never overwrites the accumulator."""
    mma, calls = tile.mma, []
    shape = mma.shape or tile.macro.shape
    ptx = mma.spelled(shape, tile.formats)
    name = "_".join(part for part in ptx.split(".") if part not in ("sync", "aligned", "f32"))
    of_a, of_b, of_sums = (mma.fragments[operand] for operand in Operand)
    lane = offsets_of(of_sums.lane, tile.lane)
    for k in range(0, tile.macro.shape[2], shape[2]):
        for n in range(0, tile.macro.shape[1], shape[1]):
            at = {"n": ZERO + n, "k": ZERO + k}
            a, b = tile.words(tile.a, of_a, at), tile.words(tile.b, of_b, at)
            places = [
                tile.accumulator(at, lane, offsets_of(of_sums.element, ZERO + e))
                for e in range(2 ** len(of_sums.element))
            ]
            sums = [Load(place.buffer, place.offset) for place in places]
            kind = C_TYPES[sums_type(tile.formats[0])]
            text = _definition(name, ptx, kind, len(sums), len(a), len(b))
            multiply, function, factors = Multiply, name, [*a, *b]
            if mma.is_exact:
                multiply, function = MultiplyExactly, f"multiply_exactly<{name}>"
            elif mma.element_bytes == 4:
                factors = [*map(_as_tf32, factors)]
            written = (places[0].buffer,)
            calls.append(
                multiply(function, (*sums, *factors), writes=written, definition=text, cost=8)
            )
    return guard(tile.runs, *calls), False


def _as_tf32(value: Value) -> Value:
    return Apply("tf32_bits({})", (value,))


def _definition(name: str, ptx: str, kind: str, sums: int, a_words: int, b_words: int) -> str:
    ds = [f"d{number}" for number in range(sums)]
    factors = [f"a{i}" for i in range(a_words)] + [f"b{i}" for i in range(b_words)]
    again = ", ".join(f"%{number}" for number in range(sums))
    return definition(
        name,
        [*(f"{kind}& {d}" for d in ds), *(f"u32 {x}" for x in factors)],
        f"{ptx} ${sums}, ${a_words}, ${b_words}, {{{again}}};",
        [f'"+{REGISTER_LETTERS[kind]}"({d})' for d in ds],
        [f'"r"({x})' for x in factors],
        touches_memory=False,
    )
