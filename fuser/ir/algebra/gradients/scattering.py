"""Adding gradients into a table, at indices that many of them share.

An index that depends only on i - j, as a relative position does, takes two steps. The first adds up
each diagonal, at an index so plain that neighbours can be summed on chip. The second is small.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import torch

from fuser.ir.algebra.rearranging import arranged, composed, looked_through, remade
from fuser.ir.graph.arithmetic import common_dimensions, pointwise
from fuser.ir.graph.axes import BROADCAST, dimension_of
from fuser.ir.graph.editing import become
from fuser.ir.graph.functions import FUNCTIONS, Result
from fuser.ir.graph.operations import Collected, Gather, Iota, Pointwise, Scatter, function_of
from fuser.ir.graph.records import Graph, Node, Number, Use
from fuser.ir.graph.reductions import reduction
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.graph.sources import constant, counting, extent_value
from fuser.ir.index.expr import Expr

_BITS = 61  # of a fixed-point sum, with room for its sign and for the error of a logarithm


def scattered(values: Node, positions: Sequence[Node], extents: Sequence[Expr]) -> Node:
    """A table of these extents, whose element at each position is the sum of the values there."""
    graph, dimensions = values.graph, common_dimensions([values, *positions], "scatter")
    operands = [values, *positions, *(extent_value(graph, extent) for extent in extents)]
    uses = tuple(x.as_operand(len(dimensions) - x.ndim) for x in operands)
    dtype = torch.float32 if values.dtype.is_floating_point else values.dtype
    scatter = graph.add(Scatter(uses), dimensions, dtype, "scatter")
    operation = Collected((Use(scatter, (None,) * scatter.ndim),), "collect")
    return graph.add(operation, map(dimension_of, extents), dtype, "table")


# ---- Diagonals ----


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


# ---- The same bits on every run ----


def add_in_fixed_point(graph: Graph) -> None:
    """Integers give one sum in any order. Their unit follows from the greatest value.

    What is not finite goes into a table of its own, where the order does not matter either.
    """
    for table in [t for t in graph.live.order if isinstance(t.operation, Collected)]:
        scatter = table.producers[0]
        assert isinstance(scatter.operation, Scatter)
        values, *positions = (
            arranged(use, range(scatter.ndim))
            for use in (scatter.operation.uses[0], *scatter.operation.positions)
        )
        is_finite = pointwise("lt", pointwise("abs", values), math.inf)
        finite = pointwise("where", is_finite, values, 0.0, dtype=torch.float32)
        greatest = reduction("max", [pointwise("abs", finite)], range(finite.ndim), torch.float32)
        room = pointwise("sub", _BITS, pointwise("log2", pointwise("maximum", greatest, 1e-37)))
        for dimension in scatter.visible():
            room = pointwise("sub", room, pointwise("log2", extent_value(graph, dimension.extent)))
        power = pointwise("minimum", pointwise("floor", room), 126.0)
        units = pointwise("mul", finite, pointwise("exp2", power))
        whole = pointwise("cast", units, dtype=torch.int64)
        others = pointwise("where", is_finite, 0.0, values, dtype=torch.float32)
        extents = [dimension.extent for dimension in table.visible()]
        total, rest = (scattered(x, positions, extents) for x in (whole, others))
        total = pointwise("mul", total, pointwise("exp2", pointwise("neg", power)))
        become(table, Pointwise((total.as_operand(), rest.as_operand()), "add"))
