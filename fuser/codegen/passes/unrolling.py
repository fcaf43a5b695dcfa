"""Unrolling the loops over registers."""

from __future__ import annotations

from dataclasses import replace

from fuser.codegen.call_kinds import AddAt
from fuser.codegen.kernel_ir import (
    Address,
    Body,
    Call,
    Declare,
    For,
    If,
    Load,
    Queue,
    Statement,
    Store,
)
from fuser.codegen.traversal import map_statements, walk
from fuser.ir.graph.enums import MemoryType

_REGISTER_BYTES = 2048  # a larger local buffer is in memory whatever we do
_MOST_UNROLLED = 4096  # statements that one nest may become


def unrolled_size(statement: Statement) -> int:
    inner = sum(map(unrolled_size, getattr(statement, "body", ()))) or 1
    if isinstance(statement, For) and statement.unroll:
        return inner * statement.stop.constant
    return 0 if isinstance(statement, Declare) else inner


def unroll_register_loops(body: Body) -> Body:
    """A register can only be named by a constant, so unroll the loops that index one."""

    def decide(loop: Statement) -> Statement:
        if not isinstance(loop, For) or loop.stop.value is None or loop.start.value is None:
            return loop
        indexes_registers = any(
            isinstance(part, Load | Store | Address)
            and part.buffer.memory is MemoryType.Local
            and part.buffer.size * part.buffer.dtype.itemsize <= _REGISTER_BYTES
            and loop.variable in part.offset.variables
            for part in walk(loop)
        )
        is_short_copy = loop.stop.constant <= 16 and all(
            isinstance(part, For | If | Declare) or moves_memory(part)
            for part in walk(loop)
            if isinstance(part, Statement)
        )
        unrolled = replace(loop, unroll=loop.unroll or indexes_registers or is_short_copy)
        return (
            unrolled if unrolled_size(unrolled) <= _MOST_UNROLLED else replace(loop, unroll=False)
        )

    return map_statements(body, decide)


def moves_memory(statement: Statement) -> bool:
    if isinstance(statement, Call):
        return statement.queue is Queue.CpAsync or isinstance(statement, AddAt)
    return isinstance(statement, Store) and statement.width > 1
