"""Rounding two neighbouring results with one instruction."""

from __future__ import annotations

from dataclasses import replace

import torch

from fuser.codegen.analysis import functions
from fuser.codegen.kernel_ir import (
    Apply,
    Body,
    Buffer,
    Constant,
    Declare,
    For,
    Load,
    Select,
    Statement,
    Store,
    Value,
)
from fuser.codegen.names import Names
from fuser.codegen.passes.tidying import forward_scalars
from fuser.codegen.traversal import map_statements, reads, repeat, substitute, writes
from fuser.ir.graph.dtypes import NARROW_TYPES
from fuser.ir.graph.enums import MemoryType
from fuser.ir.index.expr import ONE, ZERO


def _unrounded(value: Value) -> Value | None:
    """The float32 that a value is the rounding of, even if it is 0 past an edge."""
    if isinstance(value, Select) and value.otherwise == Constant(0, value.dtype):
        then = _unrounded(value.then)
        return then and replace(value, then=then, otherwise=Constant(0, torch.float32))
    if isinstance(value, Apply) and value.arguments:
        first = value.arguments[0]
        return first if value == functions.rounded(first, value.dtype) else None
    return None


def round_in_pairs(body: Body, names: Names) -> Body:
    """Two neighbouring narrow results in registers take one conversion and one register."""

    def paired(loop: Statement) -> Body:
        if not isinstance(loop, For) or loop.start != ZERO or (loop.stop.value or 1) % 2:
            return (loop,)
        *others, store = loop.body or (loop,)
        if not (
            isinstance(store, Store)
            and store.buffer.memory is MemoryType.Local
            and store.buffer.dtype in NARROW_TYPES
            and (unrounded := _unrounded(store.value)) is not None
            and store.buffer not in (*reads(loop), *writes(tuple(others)))
            and (store.offset - loop.variable.expr).is_multiple_of(2)
            and loop.variable not in (store.offset - loop.variable.expr).variables
        ):
            return (loop,)
        both = Buffer(names.fresh(store.buffer.name, "pair"), torch.float32, MemoryType.Local, 2)
        outer = replace(loop.variable, limit=loop.stop // 2)
        half = names.loop(2, depth=outer.depth + 1)
        exact = substitute(
            (*others, Store(both, half.expr, unrounded)),
            {loop.variable: 2 * outer.expr + half.expr},
        )
        match forward_scalars(exact):
            case (Store(value=Load() as value),):  # nothing to compute first
                first: Body = ()
            case _:
                first, value = (Declare(both), *repeat(half, *exact)), Load(both, half.expr)
        low, high = (substitute(value, {half: side}) for side in (ZERO, ONE))
        offset = store.offset.substitute({loop.variable: 2 * outer.expr})
        word = Store(store.buffer, offset, functions.pair(low, high, store.buffer.dtype), 2)
        return repeat(outer, *first, word, unroll=False)

    return map_statements(body, paired)
