"""Searching and rebuilding the kernel IR, whatever its nodes."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from typing import Any, TypeVar

from fuser.codegen.kernel_ir import (
    Advance,
    Body,
    Buffer,
    Call,
    Declare,
    For,
    If,
    Index,
    Load,
    Node,
    Queue,
    Select,
    Statement,
    Store,
    select,
)
from fuser.ir.index.conditions import FALSE, TRUE
from fuser.ir.index.expr import ONE, ZERO, Expr, Var

N = TypeVar("N")


_BODIES = ("head", "body", "otherwise")
_READERS, _WRITERS = (Load, Call), (Store, Call, Advance)
_TRAVERSED = (tuple, Node, Expr)


def map_children(node: N, change: Callable[[Any], Any]) -> N:
    """Rebuild a node or a tuple from its changed parts. A statement may become a whole body."""
    if isinstance(node, tuple):
        parts = [change(part) for part in node]
        if _are_same(parts, node) and tuple not in map(type, parts):
            return node
        flat = tuple(x for part in parts for x in (part if isinstance(part, tuple) else (part,)))
        return node if _are_same(flat, node) else flat  # type: ignore[return-value]
    if not isinstance(node, Node):
        return node
    old = {name: part for name, part in vars(node).items() if isinstance(part, _TRAVERSED)}
    return _rebuilt(node, old, change)


def map_parts(statement: Statement, change: Callable[[Body], Body]) -> Statement:
    """Change the bodies that a statement has itself."""
    if "body" not in (fields := vars(statement)):  # as most have none
        return statement
    return _rebuilt(statement, {name: fields[name] for name in _BODIES if name in fields}, change)


def _rebuilt(node: Any, old: dict[str, Any], change: Callable[[Any], Any]) -> Any:
    """A node whose parts have not changed stays itself, and keeps what `walk` found in it."""
    new = {name: change(part) for name, part in old.items()}
    return node if _are_same(new.values(), old.values()) else dataclasses.replace(node, **new)


def _are_same(new: Collection[object], old: Collection[object]) -> bool:
    return len(new) == len(old) and all(map(operator.is_, new, old))


def walk(node: object) -> list[Any]:
    """The node and all inside it, down to whole expressions."""
    if isinstance(node, tuple):
        return [*chain.from_iterable(map(walk, node))]
    if not isinstance(node, Node):
        return [node]
    fields = vars(node)
    if "_inside" not in fields:
        fields["_inside"] = walk(tuple(x for x in fields.values() if isinstance(x, _TRAVERSED)))
    return [node, *fields["_inside"]]


def own_parts(statement: Statement) -> tuple[object, ...]:
    """What a statement holds besides its bodies."""
    parts = (part for name, part in vars(statement).items() if name not in _BODIES)
    return tuple(part for part in parts if isinstance(part, _TRAVERSED))


def integers_in(node: object) -> list[Expr]:
    return list(dict.fromkeys(part for part in walk(node) if isinstance(part, Expr)))


def fold(node: Any) -> Any:
    """Resolve a branch whose condition has become a constant."""
    match node:
        case Select(test, then, otherwise, is_rare):
            return select(test, then, otherwise, is_rare)
        case If(Index(test), body, otherwise) if test in (TRUE, FALSE):
            return body if test == TRUE else otherwise
    return node


def substitute(node: N, values: Mapping[Var, Expr]) -> N:
    if isinstance(node, Expr):
        return node.substitute(values)  # type: ignore[return-value]
    return fold(map_children(node, lambda part: substitute(part, values)))


def map_bodies(body: Body, change: Callable[[Body], Body]) -> Body:
    """Change every body, the innermost first."""
    return change(map_children(body, lambda s: map_parts(s, lambda x: map_bodies(x, change))))


def map_statements(body: Body, change: Callable[[Statement], Body | Statement]) -> Body:
    """Replace every statement by any number of others, the innermost first."""
    return map_bodies(body, lambda statements: map_children(statements, change))


def calls(node: object) -> list[Call]:
    return [part for part in walk(node) if isinstance(part, Call)]


def queues(node: object) -> set[Queue]:
    return {call.queue for call in calls(node) if call.queue}


def declared(body: Body) -> list[Buffer]:
    """The buffers whose scope is this body itself."""
    return [statement.buffer for statement in body if isinstance(statement, Declare)]


def variables(node: object) -> frozenset[Var]:
    return frozenset().union(*(part.variables for part in walk(node) if isinstance(part, Expr)))


def reads(node: object) -> list[Buffer]:
    return _distinct(
        (part.buffer,) if isinstance(part, Load) else part.reads
        for part in walk(node)
        if isinstance(part, _READERS)
    )


def writes(node: object) -> list[Buffer]:
    return _distinct(
        (part.buffer,) if isinstance(part, Store) else part.writes
        for part in walk(node)
        if isinstance(part, _WRITERS)
    )


def _distinct(groups: Iterable[tuple[Buffer, ...]]) -> list[Buffer]:
    return list(dict.fromkeys(buffer for group in groups for buffer in group))


def repeat(variable: Var, *body: Statement, unroll: bool = True, remark: str = "") -> Body:
    """A loop over the variable's whole range."""
    if variable.limit == ONE:
        return substitute(body, {variable: ZERO})
    return (For(variable, ZERO, variable.limit, body, unroll=unroll, remark=remark),)
