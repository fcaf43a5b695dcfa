"""Indices that depend only on i - j, as relative positions do.

    t[bucket(i - j)]   becomes   u[i - j + n],   with u[d] = t[bucket(d - n)]

so an index that is no formula is worked out once for each diagonal, and not stored for each pair.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import torch

from fuser.ir.algebra.rearranging import arranged, composed, looked_through, remade
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.axes import BROADCAST, dimension_of
from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.functions import FUNCTIONS, Result
from fuser.ir.graph.operations import Gather, Iota, Pointwise, function_of
from fuser.ir.graph.records import Graph, Node, Number, Use
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.graph.sources import constant, counting, extent_value
from fuser.ir.index.expr import Expr


def gather_diagonals_first(graph: Graph) -> None:
    formulas = formulas_of(graph)
    for gather in [t for t in graph.live.order if type(t.operation) is Gather]:
        (table, *indices), row, column = gather.operation.uses, gather.ndim - 2, gather.ndim - 1
        varying = set[int]().union(*map(varying_dims, indices)).difference(table.dims)
        if not {row, column} <= varying or formulas.issuperset(x.tensor for x in indices):
            continue
        if all(is_of_difference(index, row, column) for index in indices):
            extents = [dimension.extent for dimension in gather.visible()]
            moved = [on_diagonals(index, row, column, extents) for index in indices]
            last = BROADCAST, dimension_of(extents[row] + extents[column])
            short = remade(gather, [table, *moved], [*gather.visible()[:row], *last])
            source = Use(arranged(short.as_operand(), [*range(row), column]), (*range(row), None))
            diagonal = diagonal_of(graph, row, column, extents)
            graph.redefine(gather, Gather((source, diagonal.as_operand()), "gather"))


def is_of_difference(index: Use, row: int, column: int) -> bool:
    """Whether it stays the same when both of these dimensions' indices grow by one."""

    def growth(operand: Use | Number) -> float:
        if not isinstance(operand, Use):
            return 0
        use = looked_through(operand)
        return of_tensor(use.tensor, use.dims) if {row, column} & varying_dims(use) else 0

    @cache
    def of_tensor(tensor: Node, dims: tuple[int | None, ...]) -> float:
        operation, function = tensor.operation, function_of(tensor)
        if isinstance(operation, Iota):
            return 1
        if type(operation) not in (Pointwise, Gather):
            return math.nan
        operands = operation.operands
        each = [growth(composed(x, dims) if isinstance(x, Use) else x) for x in operands]
        if function == "add" or (function == "cast" and tensor.dtype.itemsize >= 4):
            return sum(each)
        if function in ("sub", "neg"):
            return sum(each[:-1]) - each[-1]
        is_comparison = bool(function) and FUNCTIONS[function].result is Result.Boolean
        return 0 if not any(each) or (is_comparison and each[1:] == each[:1]) else math.nan

    return growth(index) == 0


def on_diagonals(index: Use, row: int, column: int, extents: Sequence[Expr]) -> Use:
    """Its value for each diagonal, which the column's dimension counts."""
    graph, rank = index.tensor.graph, len(extents)
    count = extents[row] + extents[column]
    difference = pointwise(
        "sub", counting(graph, count, column, rank), extent_value(graph, extents[column])
    )

    def moved(use: Use) -> Use:
        use = looked_through(use)
        is_moved = {row, column} & varying_dims(use)
        return of_tensor(use.tensor, use.dims).as_operand() if is_moved else use

    @cache
    def of_tensor(tensor: Node, dims: tuple[int | None, ...]) -> Node:
        if isinstance(tensor.operation, Iota):
            return difference if row in dims else constant(graph, 0, torch.int32)
        uses = [moved(composed(use, dims)) for use in tensor.operation.uses]
        dimensions = [BROADCAST] * rank
        for dim in set().union(*map(varying_dims, uses)):
            dimensions[dim] = dimension_of(count if dim == column else extents[dim])
        return remade(tensor, uses, dimensions)

    return moved(index)


def diagonal_of(graph: Graph, row: int, column: int, extents: Sequence[Expr]) -> Node:
    i, j = (counting(graph, extents[dim], dim, len(extents)) for dim in (row, column))
    return pointwise("add", pointwise("sub", i, j), extent_value(graph, extents[column]))
