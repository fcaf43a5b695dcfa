"""Passes that make loops over registers cheap: unrolled, in pairs, and without needless tests."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from fuser.codegen import functions
from fuser.codegen.arguments import Names
from fuser.codegen.kernel_ir import (
    Address,
    Apply,
    Body,
    Buffer,
    Call,
    Constant,
    Declare,
    For,
    If,
    Index,
    Load,
    Queue,
    Select,
    Statement,
    Store,
    Value,
    While,
    condition,
    fold,
    map_bodies,
    map_children,
    reads,
    repeat,
    substitute,
    walk,
    warp_vote,
    writes,
)
from fuser.ir.bounds import extreme
from fuser.ir.enums import MemoryType
from fuser.ir.expr import FALSE, ZERO, Expr, Var, all_of, conjuncts
from fuser.ir.fusion import HALF_TYPES

_REGISTER_BYTES = 2048  # a larger local buffer is in memory whatever we do
_MOST_UNROLLED = 4096  # statements that one nest may become
_WORTH_A_BRANCH = 4  # statements, from which testing a whole tile beats testing each element


def _unrolled_size(statement: Statement) -> int:
    inner = sum(map(_unrolled_size, getattr(statement, "body", ()))) or 1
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
            isinstance(part, For | If | Declare) or _moves_memory(part)
            for part in walk(loop)
            if isinstance(part, Statement)
        )
        unrolled = replace(loop, unroll=loop.unroll or indexes_registers or is_short_copy)
        return (
            unrolled if _unrolled_size(unrolled) <= _MOST_UNROLLED else replace(loop, unroll=False)
        )

    return map_bodies(body, lambda statements: tuple(map(decide, statements)))


def _moves_memory(statement: Statement) -> bool:
    if isinstance(statement, Call):
        return statement.queue is Queue.CpAsync
    return isinstance(statement, Store) and statement.width > 1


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
    """Two neighbouring 16-bit results in registers take one conversion and one register."""

    def paired(loop: Statement) -> Body:
        if not isinstance(loop, For) or loop.start != ZERO or (loop.stop.value or 1) % 2:
            return (loop,)
        *others, store = loop.body or (loop,)
        if not (
            isinstance(store, Store)
            and store.buffer.memory is MemoryType.Local
            and store.buffer.dtype in HALF_TYPES
            and (unrounded := _unrounded(store.value)) is not None
            and store.buffer not in (*reads(loop), *writes(tuple(others)))
            and (store.offset - loop.variable.expr).is_multiple_of(2)
            and loop.variable not in (store.offset - loop.variable.expr).variables
        ):
            return (loop,)
        both = Buffer(names.fresh(f"{store.buffer.name}pair"), torch.float32, MemoryType.Local, 2)
        outer = replace(loop.variable, limit=loop.stop // 2)
        half = names.variable(f"{outer.name}_half", 2, outer.depth + 1)
        exact = (*others, Store(both, half.expr, unrounded))
        word = functions.pair(Load(both, ZERO), Load(both, ZERO + 1), store.buffer.dtype)
        each = repeat(half, *substitute(exact, {loop.variable: 2 * outer.expr + half.expr}))
        offset = store.offset.substitute({loop.variable: 2 * outer.expr})
        return repeat(
            outer, Declare(both), *each, Store(store.buffer, offset, word, 2), unroll=False
        )

    return map_bodies(body, lambda statements: tuple(x for s in statements for x in paired(s)))


def unswitch(body: Body, lanes: frozenset[Var], can_vote: bool) -> Body:
    """Give each unrolled nest a second copy without its tests, for tiles that pass them all.

    That is how only the tiles on an edge or a diagonal pay for guards and masks. `lanes` are the
    variables that differ within a warp.
    """

    def visit(statement: Statement) -> Statement:
        parts = [part for part in walk(statement) if isinstance(part, Statement)]
        is_plain_nest = isinstance(statement, For) and all(
            part.unroll
            if isinstance(part, For)
            else isinstance(part, If | Declare | Store) or _moves_memory(part)
            for part in parts
        )
        shared = (
            [b for b in writes(statement) if b.memory is MemoryType.Shared] if is_plain_nest else []
        )
        if not is_plain_nest or set(shared) & set(reads(statement)):
            names = [name for name in ("body", "otherwise") if name in vars(statement)]
            return replace(
                statement, **{n: tuple(map(visit, getattr(statement, n))) for n in names}
            )  # type: ignore[type-var]
        if _unrolled_size(statement) < _WORTH_A_BRANCH:
            return statement
        inner = lanes.union(part.variable for part in parts if isinstance(part, For))
        statement = _without_tests(statement, inner)
        return _without_rare(statement) if can_vote else statement

    return tuple(map(visit, body))


def _without_tests(nest: Statement, inner: frozenset[Var]) -> Statement:
    tests = (x.value for x in walk(nest) if isinstance(x, Index) and x.dtype is torch.bool)
    always: dict[Expr, Expr] = {}
    for test in (test for whole in tests for test in conjuncts(whole)):
        if (bound := extreme(test, inner, greatest=False)) != FALSE:
            always[test] = bound

    def passed(node: Any) -> Any:
        if isinstance(node, Index) and node.dtype is torch.bool:
            return condition(all_of(test for test in conjuncts(node.value) if test not in always))
        return fold(map_children(node, passed))

    if all(test.variables.isdisjoint(inner) for test in always):
        return nest
    return If(condition(all_of(always.values())), passed((nest,)), (nest,))


def _without_rare(nest: Statement) -> Statement:
    rare = [part for part in walk(nest) if isinstance(part, Select) and part.is_rare]
    flags = {part.condition.buffer for part in rare if isinstance(part.condition, Load)}
    if len(flags) != 1 or (flag := flags.pop()) in writes(nest):
        return nest
    if flag.memory is not MemoryType.Local or flag.size * flag.stages > 8:
        return nest

    def usual(node: Any) -> Any:
        is_dropped = isinstance(node, Select) and node.is_rare and isinstance(node.condition, Load)
        return usual(node.otherwise) if is_dropped else map_children(node, usual)

    return If(warp_vote(flag, ""), (nest,), usual((nest,)))


def renew_register_operands(body: Body) -> Body:
    """Touch, in each iteration, the wgmma operands that a loop only reads; `renew` says why."""

    def renewed(loop: Statement) -> Statement:
        if not isinstance(loop, For | While) or (isinstance(loop, For) and loop.unroll):
            return loop
        products = tuple(x for x in walk(loop) if isinstance(x, Call) and x.queue is Queue.Wgmma)
        kept = [
            b for b in reads(products) if b.memory is MemoryType.Local and b not in writes(loop)
        ]
        touches = (Call("renew", (Apply(buffer.name),), writes=(buffer,)) for buffer in kept)
        return replace(loop, body=(*touches, *loop.body))

    return map_bodies(body, lambda statements: tuple(map(renewed, statements)))
