"""Saying the same in fewer statements, for whoever reads the CUDA. Nothing is reordered.

float scaled
for o < 8:                                  for i < 64:
    for i < 8:                        ->        y[i] = exp2(x[i] * rate)
        scaled = x[8 o + i] * rate
        y[8 o + i] = exp2(scaled)
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from fuser.codegen.kernel_ir import (
    Access,
    Apply,
    Body,
    Declare,
    For,
    Load,
    Select,
    Statement,
    Store,
    Value,
)
from fuser.codegen.traversal import (
    declared,
    integers_in,
    map_bodies,
    map_children,
    reads,
    substitute,
    walk,
    writes,
)
from fuser.ir.graph.dtypes import FLOAT_TYPES
from fuser.ir.graph.enums import MemoryType
from fuser.ir.index.digits import join_digits
from fuser.ir.index.expr import ONE, ZERO, Expr, Quotient, Remainder, Var, expr

_LONGEST_VALUE = 12  # nodes; a longer one keeps its name
_MOST_MERGED_TRIPS = 128
_DIGITS = Var, Quotient, Remainder


def tidy(body: Body) -> Body:
    def in_body(statements: Body) -> Body:
        loops = (_without_repeats(_merged(s)) if isinstance(s, For) else s for s in statements)
        return forward_scalars(tuple(loops))

    return map_bodies(body, in_body)


def forward_scalars(body: Body) -> Body:
    """Put a value that only the next statement reads into it, and drop one that none reads."""
    if not declared(body):
        return body
    body = _declared_late(body)
    uses = Counter(part.buffer for part in walk(body) if isinstance(part, Access))
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, Store) and statement.declares and uses[statement.buffer] == 1:
            continue
        while result and isinstance(last := result[-1], Store) and isinstance(statement, Store):
            is_single_use = last.declares and uses[last.buffer] == 2
            if not is_single_use or last.buffer not in reads(statement):
                break
            if last.buffer in reads(joined := _forwarded(last, statement)):
                break
            statement = joined
            result.pop()
        result.append(statement)
    return tuple(result)


def _declared_late(body: Body) -> Body:
    """Declare registers just before their first use, and a scalar with its first value."""
    waiting = {buffer for buffer in declared(body) if buffer.memory is MemoryType.Local}
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, Declare) and statement.buffer.memory is MemoryType.Local:
            continue
        used = (
            (part.buffer for part in walk(statement) if isinstance(part, Access)) if waiting else ()
        )
        for buffer in [buffer for buffer in dict.fromkeys(used) if buffer in waiting]:
            waiting.remove(buffer)
            if buffer.is_scalar and isinstance(statement, Store) and statement.buffer is buffer:
                statement = replace(statement, declares=True)
            else:
                result.append(Declare(buffer))
        result.append(statement)
    return tuple(result)


def _forwarded(definition: Store, reader: Store) -> Store:
    buffer, value = definition.buffer, definition.value
    is_free = isinstance(value, Load) and value.buffer.memory is MemoryType.Local
    is_short = sum(isinstance(part, Value) for part in walk(value)) <= _LONGEST_VALUE
    if buffer.is_named or not is_short or not (value.dtype is buffer.dtype in FLOAT_TYPES):
        return reader

    def visit(node: Any) -> Any:
        if isinstance(node, Load) and node.buffer is buffer:
            return value
        # A select's arms may not be evaluated, and some functions spell an operand twice.
        is_unsafe = isinstance(node, Select) or (isinstance(node, Apply) and "{0}" in node.template)
        return node if is_unsafe and not is_free else map_children(node, visit)

    return visit(reader)


def _is_plain(loop: For) -> bool:
    is_whole = loop.unroll and loop.start == ZERO and loop.stop == loop.variable.limit
    return is_whole and all(isinstance(statement, Store) for statement in loop.body)


def _replaced(node: Any, integers: dict[Expr, Expr]) -> Any:
    if isinstance(node, Expr):
        return integers[node]
    return map_children(node, lambda part: _replaced(part, integers))


def _merged(outer: For) -> For:
    """Two unrolled loops as one, if their indices become no longer."""
    match outer:
        case For(start=start, body=(For() as inner,), unroll=True) if start == ZERO and _is_plain(
            inner
        ):
            both = replace(inner.variable, limit=outer.stop * inner.stop)
        case _:
            return outer
    if both.limit.constant > _MOST_MERGED_TRIPS:
        return outer
    digits = {outer.variable: both.expr // inner.stop, inner.variable: both.expr % inner.stop}
    joined = {}
    for old in integers_in(inner.body):
        new = joined[old] = join_digits(ZERO, ONE, old.substitute(digits))
        if len([*new.atoms()]) > len([*old.atoms()]):
            return outer
    return replace(outer, variable=both, stop=both.limit, body=_replaced(inner.body, joined))


def _without_repeats(loop: For) -> For:
    """A loop that only uses one digit of its variable need visit each value of that just once."""
    scratch = {s.buffer for s in loop.body if isinstance(s, Store) and s.declares}
    if not _is_plain(loop) or set(reads(loop)).intersection(writes(loop)) - scratch:
        return loop
    variable, integers = loop.variable, integers_in(loop.body)
    atoms = (atom for whole in integers for atom in whole.atoms() if atom.variables == {variable})
    digit = next(atoms, variable)
    if digit == variable or not all(isinstance(x, _DIGITS) for x in digit.expr.atoms()):
        return loop
    values = [digit.expr.evaluate({variable.name: trip}) for trip in range(loop.stop.constant)]
    if 1 not in values or set(values) != set(range(values[-1] + 1)):
        return loop
    step, fewer = values.index(1), replace(variable, limit=expr(values[-1] + 1))
    if any(x.substitute({variable: digit.expr * step}) != x for x in integers):
        return loop
    body = substitute(loop.body, {variable: fewer.expr * step})
    return replace(loop, variable=fewer, stop=fewer.limit, body=body)
