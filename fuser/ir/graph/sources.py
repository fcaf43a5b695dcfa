"""Tensors that are made from no others: constants, indices, and extents as values."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.ir.graph.axes import dimension_of
from fuser.ir.graph.operations import Extent, Iota, Pointwise
from fuser.ir.graph.records import Graph, Node, Number
from fuser.ir.index.expr import ONE, Expr


def constant(graph: Graph, value: Number, dtype: torch.dtype, shape: Sequence[Expr] = ()) -> Node:
    return graph.add(Pointwise((value,), "cast"), map(dimension_of, shape), dtype, "constant")


def constant_value(t: Node) -> Number | None:
    """The number that fills a constant; None for any other tensor."""
    match t.operation:
        case Pointwise((int(value) | float(value),), "cast"):
            return value
    return None


def counting(graph: Graph, extent: Expr, dim: int = 0, rank: int = 1) -> Node:
    """0, 1, 2 and so on along one dimension, in int32. The others have extent 1."""
    dimensions = [dimension_of(extent if place == dim else ONE) for place in range(rank)]
    return graph.add(Iota((), dim), dimensions, torch.int32, "iota")


def extent_value(graph: Graph, extent: Expr) -> Node:
    """An int32 of no dimensions."""
    return graph.add(Extent((), extent), [], torch.int32, "size")


def number_for(graph: Graph, extent: Expr) -> Node | int:
    return extent_value(graph, extent) if extent.value is None else extent.value
