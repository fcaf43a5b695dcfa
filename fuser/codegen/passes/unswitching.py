"""Taking tests out of unrolled loops, where a whole tile passes them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from fuser.codegen.kernel_ir import (
    Body,
    Call,
    Declare,
    For,
    If,
    Index,
    Load,
    Select,
    Shortcut,
    Statement,
    Store,
    condition,
    warp_vote,
)
from fuser.codegen.passes.unrolling import moves_memory, unrolled_size
from fuser.codegen.traversal import fold, map_children, map_parts, reads, walk, writes
from fuser.ir.graph.enums import MemoryType
from fuser.ir.index.bounds import extreme
from fuser.ir.index.conditions import FALSE, all_of, conjuncts, negation, tightest
from fuser.ir.index.data import Chosen
from fuser.ir.index.expr import Atom, Expr, Var, less, map_atoms

_WORTH_A_BRANCH = 4  # statements, from which testing a whole tile beats testing each element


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
            else isinstance(part, If | Declare | Store) or moves_memory(part)
            for part in parts
        )
        shared = (
            [b for b in writes(statement) if b.memory is MemoryType.Shared] if is_plain_nest else []
        )
        is_in_place = shared and set(shared) & set(reads(statement))
        if not (isinstance(statement, For) and is_plain_nest) or is_in_place:
            return map_parts(statement, lambda body: tuple(map(visit, body)))
        if unrolled_size(statement) < _WORTH_A_BRANCH:
            return statement
        inner = lanes.union(part.variable for part in parts if isinstance(part, For))
        quick = _without_tests(statement, inner)
        return _without_rare(quick, statement) if can_vote else quick

    return tuple(map(visit, body))


def _without_tests(nest: Statement, inner: frozenset[Var]) -> Statement:
    plain, always = _without_negatives(nest, inner)
    tests = (x.value for x in walk(plain) if isinstance(x, Index) and x.dtype is torch.bool)
    for test in (test for whole in tests for test in conjuncts(whole)):
        if (bound := extreme(test, inner, greatest=False)) != FALSE:
            always[test] = bound

    def passed(node: Any) -> Any:
        if isinstance(node, Index) and node.dtype is torch.bool:
            return condition(all_of(test for test in conjuncts(node.value) if test not in always))
        return fold(map_children(node, passed))

    has_shortcut = any(isinstance(part, Shortcut) for part in walk(nest))
    if not has_shortcut and all(test.variables.isdisjoint(inner) for test in always):
        return nest
    remark = "Where the whole tile passes, no element needs a test."
    return If(condition(tightest(always.values())), passed((plain,)), (nest,), remark=remark)


def _without_negatives(
    nest: Statement, inner: frozenset[Var]
) -> tuple[Statement, dict[Expr, Expr]]:
    """The nest for tiles where no index counts from the end, and a bound on each such test."""
    always: dict[Expr, Expr] = {}

    def unwrap(atom: Atom, arguments: list[Expr]) -> Expr:
        if isinstance(atom, Chosen) and arguments[0] == less(arguments[2], 0):
            test = negation(arguments[0])
            if (bound := extreme(test, inner, greatest=False)) != FALSE:
                always[test] = bound
                return arguments[2]
        return atom.rebuild(arguments)

    def has_choice(atom: Atom) -> bool:
        return Chosen in atom.kinds and not atom.variables.isdisjoint(inner)

    def visit(node: Any) -> Any:
        if isinstance(node, Expr):
            return map_atoms(node, has_choice, unwrap) if Chosen in node.kinds else node
        return map_children(node, visit)

    return visit(nest), always


def _without_rare(nest: Statement, plain: For) -> Statement:
    rare = [part for part in walk(nest) if isinstance(part, Select) and part.is_rare]
    flags = {part.condition.buffer for part in rare if isinstance(part.condition, Load)}
    if len(flags) != 1 or (flag := flags.pop()) in writes(nest):
        return nest
    if flag.memory is not MemoryType.Local or flag.size * flag.stages > 8:
        return nest

    def usual(node: Any) -> Any:
        is_dropped = isinstance(node, Select) and node.is_rare and isinstance(node.condition, Load)
        return usual(node.otherwise) if is_dropped else map_children(node, usual)

    if any(x.memory is MemoryType.Global for x in reads(plain)):  # few loads at a time
        plain = replace(plain, body=(Call("keep_apart"), *plain.body))
    return If(warp_vote(flag, ""), (plain,), usual((nest,)), remark="This is rare.")
