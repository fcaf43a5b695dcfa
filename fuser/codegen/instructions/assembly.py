"""Device functions that wrap one PTX instruction whose operand list depends on its shape."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence

from fuser.codegen.analysis import functions
from fuser.codegen.analysis.elements import Elements
from fuser.codegen.kernel_ir import Load, Value
from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.records import Node
from fuser.ir.index.conditions import TRUE
from fuser.ir.index.expr import Expr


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


def word(
    elements: Elements, tensor: Node, low: Sequence[Expr], high: Sequence[Expr], reader: Node
) -> Value:
    """Two elements of a 16-bit tensor as one register: loaded as such if they lie so."""
    first, second = (elements.locate(tensor, index, reader) for index in (low, high))
    if (
        first
        and second
        and first.buffer.memory in (MemoryType.Local, MemoryType.Shared)
        and first.buffer.dtype is tensor.dtype
        and first.valid == second.valid == TRUE
        and first.offset.is_multiple_of(2)
        and second.offset == first.offset + 1
    ):
        return Load(first.buffer, first.offset, 2)
    values = [elements.read(tensor, index, reader) for index in (low, high)]
    return functions.pair(values[0], values[1], tensor.dtype)
