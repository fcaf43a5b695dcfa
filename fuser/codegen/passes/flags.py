"""A thread's many booleans as the bits of words. Left alone, each would take a register."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from fuser.codegen.kernel_ir import (
    Access,
    Apply,
    Body,
    Buffer,
    Constant,
    Declare,
    Index,
    Load,
    Store,
)
from fuser.codegen.traversal import map_children, walk
from fuser.ir.graph.enums import MemoryType
from fuser.ir.index.expr import ZERO

_FEWEST, _MOST = 16, 128


def pack_flags(body: Body) -> Body:
    accesses = [part for part in walk(body) if isinstance(part, Access)]
    as_bytes = {x.buffer for x in accesses if not isinstance(x, Load | Store) or x.width > 1}
    flags = {x.buffer for x in accesses if _are_many_flags(x.buffer)} - as_bytes
    words = {x: replace(x, dtype=torch.int32, size=-(-x.size // 32)) for x in flags}

    def packed(node: Any) -> Any:
        match node := map_children(node, packed):
            case Declare(buffer) if buffer in words:
                word, zero = words[buffer], Constant(0, torch.int32)
                return Declare(word), *(Store(word, ZERO + n, zero) for n in range(word.size))
            case Load(buffer, offset) if buffer in words:
                place = Load(words[buffer], offset // 32), Index(offset % 32)
                return Apply("bit_of({}, {})", place, torch.bool)
            case Store(buffer, offset, value) if buffer in words:
                place = Load(words[buffer], offset // 32), Index(offset % 32)
                changed = Apply("with_bit({}, {}, {})", (*place, value))
                return Store(words[buffer], offset // 32, changed)
        return node

    return packed(body) if words else body


def _are_many_flags(buffer: Buffer) -> bool:
    is_in_registers = buffer.memory is MemoryType.Local and buffer.stages == 1
    return is_in_registers and buffer.dtype is torch.bool and _FEWEST <= buffer.size <= _MOST
