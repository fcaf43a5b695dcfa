"""Functions that are quick near zero, and elsewhere a call, such as the sine.

One test serves all the trips of a short loop, which can then overlap:

                                for i < 8: is_far |= abs(x[i]) > NEAR
for i < 8:              ->      if is_far: for i < 8: y[i] = sine(x[i])
    y[i] = sine(x[i])           else:      for i < 8: y[i] = near_sine(x[i])
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from fuser.codegen.kernel_ir import (
    Apply,
    Body,
    Buffer,
    Constant,
    Declare,
    For,
    If,
    Load,
    Statement,
    Store,
)
from fuser.codegen.names import Names
from fuser.codegen.traversal import declared, map_children, map_statements, reads, walk, writes
from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.functions import FUNCTIONS, NEAR
from fuser.ir.index.expr import ZERO

_MOST_TRIPS = 16


def _near_form(node: object) -> str:
    row = FUNCTIONS.get(node.function) if isinstance(node, Apply) else None
    return row.c_near_zero if row else ""


def _near(node: Any) -> Any:
    node = map_children(node, _near)
    return replace(node, template=form) if (form := _near_form(node)) else node


def branch_on_sizes(body: Body, names: Names) -> Body:
    def branched(loop: Statement) -> Body:
        if not (isinstance(loop, For) and (tests := _operands(loop))):
            return (loop,)
        flag = Buffer(names.fresh("is_far"), torch.bool, MemoryType.Local, 1)
        is_far, trip = Load(flag, ZERO), list[Statement]()
        for statement in tests:
            for call in filter(_near_form, walk(statement)):
                test = f"({{}} | (fabsf({{}}) > {NEAR}f))"
                trip.append(Store(flag, ZERO, Apply(test, (is_far, *call.arguments), torch.bool)))
            if statement is not tests[-1] and statement.buffer in declared(loop.body):
                trip.append(_near(statement))  # a far operand has set the flag already
        start = Declare(flag), Store(flag, ZERO, Constant(False, torch.bool))
        choice = If(is_far, (loop,), (_near(loop),), remark="This is rare.")
        return *start, replace(loop, body=tuple(trip)), choice

    return map_statements(body, branched)


def _operands(loop: For) -> list[Declare | Store]:
    """Its statements up to the last such call, if they can run ahead of the loop."""
    plain = [x for x in loop.body if isinstance(x, Declare | Store)]
    if len(plain) < len(loop.body) or (loop.stop.value or _MOST_TRIPS + 1) > _MOST_TRIPS:
        return []
    end = max((n + 1 for n, x in enumerate(plain) if any(map(_near_form, walk(x)))), default=0)
    own, calls = declared(loop.body), tuple(filter(_near_form, walk(tuple(plain[:end]))))
    needed = reads((*(x for x in plain[: max(end - 1, 0)] if x.buffer in own), *calls))
    return plain[:end] if set(writes(loop)).difference(own).isdisjoint(needed) else []
