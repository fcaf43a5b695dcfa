"""Adding gradients into a table, at indices that many of them share."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fuser.ir.algebra.rearranging import arranged
from fuser.ir.graph.arithmetic import common_dimensions, pointwise
from fuser.ir.graph.axes import dimension_of
from fuser.ir.graph.editing import become
from fuser.ir.graph.operations import Collected, Pointwise, Scatter
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.reductions import reduction
from fuser.ir.graph.sources import extent_value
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
