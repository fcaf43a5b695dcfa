"""Roughly how many warp instructions a launch executes, so that the emulator can refuse early."""

from __future__ import annotations

from collections.abc import Iterable

from fuser.codegen.analysis.nests import Nests
from fuser.codegen.kernel_ir import Body, Call, For, If, Statement, While
from fuser.ir.graph.enums import GRID_TYPES
from fuser.ir.index.expr import ONE, Expr, product_of, total


def estimate_work(nests: Nests, main: Body, helpers: Iterable[Body]) -> Expr:
    blocks = product_of(nests.sizes[kind] for kind in GRID_TYPES)
    return (_of_a_warp(main) * -(-nests.threads // 32) + total(map(_of_a_warp, helpers))) * blocks


def _of_a_warp(body: Body) -> Expr:
    """Over all the tiles of a persistent loop."""

    def of(statement: Statement) -> Expr:
        if isinstance(statement, For):
            return statement.variable.limit * _of_a_warp(statement.body)
        if isinstance(statement, While):
            return statement.rounds * _of_a_warp(statement.body)
        if isinstance(statement, If):
            return _of_a_warp(statement.body or statement.otherwise)
        if isinstance(statement, Call) and statement.definition:
            return ONE * (statement.cost + statement.definition.count('"+f"'))
        return _of_a_warp(statement.body) if hasattr(statement, "body") else ONE * 2

    return total(map(of, body))
