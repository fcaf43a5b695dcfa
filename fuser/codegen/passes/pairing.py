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
from fuser.codegen.passes.decoding import Decoder, decodes
from fuser.codegen.passes.tidying import forward_scalars
from fuser.codegen.traversal import declared, map_statements, reads, repeat, substitute, writes
from fuser.ir.graph.dtypes import HALF_TYPES, NARROW_TYPES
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


def _rounded_once(value: Value, dtype: torch.dtype, work: Body) -> Value:
    """A value that is about to be rounded, without the same rounding of what it only selects."""
    if isinstance(value, Select):
        then, otherwise = (_rounded_once(x, dtype, work) for x in (value.then, value.otherwise))
        return replace(value, then=then, otherwise=otherwise)
    for store in (x for x in work if isinstance(x, Store) and x.buffer in declared(work)):
        widened = functions.convert(Load(store.buffer, store.offset), torch.float32)
        if store.buffer.is_scalar and store.buffer.dtype is dtype and value == widened:
            return _unrounded(store.value) or value
    return value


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
        pair, dtype, word = _Pair(loop, store.buffer, names), store.buffer.dtype, None
        if not decodes(loop.body):
            unrounded = _rounded_once(unrounded, dtype, tuple(others))
        elif dtype in HALF_TYPES:
            decoder = Decoder(tuple(others), dtype, pair.halves)
            if (word := decoder.rounded(unrounded)) is None:
                pair.work, unrounded = map(decoder.without_conversions, (pair.work, unrounded))
        word = word or functions.pair(*pair.halves(unrounded), dtype)
        offset = store.offset.substitute({loop.variable: 2 * pair.outer.expr})
        body = *pair.ahead_of(word), Store(store.buffer, offset, word, 2)
        return repeat(pair.outer, *body, unroll=False)

    return map_statements(body, paired)


class _Pair:
    """Two trips of a loop, up to its last statement."""

    def __init__(self, loop: For, result: Buffer, names: Names) -> None:
        self.work, self.result, self.names = loop.body[:-1], result, names
        self.outer = replace(loop.variable, limit=loop.stop // 2)
        self.half = names.loop(2, depth=self.outer.depth + 1)
        self.trip = {loop.variable: 2 * self.outer.expr + self.half.expr}
        self.kept: list[Store] = []

    def halves(self, value: Value) -> tuple[Value, Value]:
        if isinstance(value, Constant):
            return value, value
        both = Buffer(self.names.fresh(self.result.name, "pair"), value.dtype, MemoryType.Local, 2)
        keep = Store(both, self.half.expr, value)
        match forward_scalars(substitute((*self.work, keep), self.trip)):
            case (Store(value=Load() as value),):  # nothing to compute first
                pass
            case _:
                self.kept.append(keep)
                value = Load(both, self.half.expr)
        return substitute(value, {self.half: ZERO}), substitute(value, {self.half: ONE})

    def ahead_of(self, word: Value) -> Body:
        kept = [store for store in self.kept if store.buffer in reads(word)]
        work: Body = tuple(kept)
        own = declared(self.work)
        for statement in reversed(self.work):
            needed = {*reads(work), *writes(work)}
            buffer = statement.buffer if isinstance(statement, Declare | Store) else None
            if buffer not in own or buffer in needed:
                work = statement, *work
        trips = repeat(self.half, *substitute(work, self.trip)) if kept else ()
        return *(Declare(store.buffer) for store in kept), *trips
