"""ptxas may merge a `mul` into the `add` or `sub` that reads it, if neither names a rounding.

The sum then sees the product unrounded. Here that happens wherever both are in one run of
instructions, so a kernel that depends on the product's rounding fails as it could on a GPU.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from fuser.emulator.parser import Instruction

_REGISTER = re.compile(r"[%\w$]+")
# By the sum's opcode and the product's place in it. The last two are no PTX.
_MERGED = {
    ("add.f32", 1): "fma.rn.f32",
    ("add.f32", 2): "fma.rn.f32",
    ("sub.f32", 1): "product_minus.rn.f32",
    ("sub.f32", 2): "minus_product.rn.f32",
}


def contracted(instructions: list[Instruction], starts: Collection[int]) -> Iterator[Instruction]:
    """`starts` are the places that a jump leads to or follows."""
    written_at: dict[str, int] = {}

    def factors_of(register: str, reader: Instruction) -> list[str] | None:
        if (place := written_at.get(register)) is None:
            return None
        writer = instructions[place]
        is_product = writer.opcode == "mul.f32" and not writer.guard
        are_intact = all(written_at.get(factor, -1) < place for factor in writer.operands[1:])
        is_visible = writer.scope is reader.scope
        return writer.operands[1:] if is_product and are_intact and is_visible else None

    def merged(each: Instruction) -> Instruction:
        for side in (1, 2):
            opcode = _MERGED.get((each.opcode, side))
            if opcode and (factors := factors_of(each.operands[side], each)):
                operands = [each.operands[0], *factors, each.operands[3 - side]]
                return replace(each, opcode=opcode, operands=operands)
        return each

    for place, each in enumerate(instructions):
        if place in starts:
            written_at.clear()
        yield merged(each)
        written_at |= dict.fromkeys(_REGISTER.findall("".join(each.operands[:1])), place)
