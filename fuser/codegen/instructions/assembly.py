"""Device functions that wrap one PTX instruction whose operand list depends on its shape."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence

from fuser.codegen.analysis import functions
from fuser.codegen.analysis.elements import Elements
from fuser.codegen.kernel_ir import Apply, Load, Value
from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.records import Node
from fuser.ir.index.conditions import TRUE
from fuser.ir.index.expr import Expr

REGISTER_LETTERS = {"float": "f", "int": "r"}


def definition(
    name: str,
    parameters: Sequence[str],
    ptx: str,
    outputs: Sequence[str],
    inputs: Sequence[str],
    touches_memory: bool = True,
) -> str:
    """In `ptx`, `$` stands for the next operand and `$4` for the next four, in braces."""
    numbers = iter(range(len(outputs) + len(inputs)))

    def operands(found: re.Match[str]) -> str:
        listed = ", ".join(f"%{next(numbers)}" for _ in range(int(found[1] or 1)))
        return f"{{{listed}}}" if found[1] else listed

    text = textwrap.wrap(re.sub(r"\$(\d*)", operands, ptx), 88, drop_whitespace=False)
    lists = [outputs, inputs, *([['"memory"']] if touches_memory else [])]
    lines = [f'"{line}"' for line in text]
    lines += [
        line
        for x in lists
        for line in textwrap.wrap(f": {', '.join(x)}", 88, subsequent_indent="  ")
    ]
    head = textwrap.fill(
        f"INLINE void {name}({', '.join(parameters)}) {{", 100, subsequent_indent="    "
    )
    return f"{head}\n  asm volatile(\n      " + "\n      ".join(lines) + ");\n}"


def words(
    elements: Elements, tensor: Node, indices: Sequence[Sequence[Expr]], reader: Node
) -> list[Value]:
    """These elements, packed into 32-bit registers."""
    count = 4 // tensor.dtype.itemsize
    groups = (indices[first : first + count] for first in range(0, len(indices), count))
    return [_word(elements, tensor, group, reader) for group in groups]


def _word(
    elements: Elements, tensor: Node, indices: Sequence[Sequence[Expr]], reader: Node
) -> Value:
    """It is loaded as a whole, if its elements lie so."""
    places = [elements.locate(tensor, index, reader) for index in indices]
    if (
        (first := places[0])
        and first.buffer.memory in (MemoryType.Local, MemoryType.Shared)
        and first.buffer.dtype is tensor.dtype
        and first.offset.is_multiple_of(len(places))
        and all(x and (x.valid, x.offset) == (TRUE, first.offset + n) for n, x in enumerate(places))
    ):
        return Load(first.buffer, first.offset, len(places))
    values = tuple(elements.read(tensor, index, reader) for index in indices)
    if len(values) == 4:
        return Apply("join_bytes({}, {}, {}, {})", values, tensor.dtype)
    return functions.pair(values[0], values[1], tensor.dtype) if values[1:] else values[0]
