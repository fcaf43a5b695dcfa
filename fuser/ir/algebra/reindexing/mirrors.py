"""A product's result that meets its own transpose, as in `s + s.mT`.

No tile holds both, so the result would pass through memory. Here the transpose becomes a second
product, of transposed operands. The planner weighs that against the first form.
"""

from __future__ import annotations

from functools import cache

from fuser.ir.algebra.rearranging import aligned, composed, looked_through, rearranges, remade
from fuser.ir.algebra.reindexing.sources import is_product
from fuser.ir.graph.axes import Kind
from fuser.ir.graph.operations import Pointwise
from fuser.ir.graph.records import Graph, Node, Use

_LONGEST_EPILOGUE = 5  # of the operations that are repeated, one behind another


def multiply_for_each_order(graph: Graph) -> None:
    followers = graph.live.reached_from(filter(is_product, graph.live.order))
    turned = (t for t in followers if rearranges(t) and _is_permuted(t.operation.uses[0]))
    readers = graph.live.reached_from(turned)
    for tensor in graph.live.order:
        if tensor not in readers or not isinstance(tensor.operation, Pointwise):
            continue
        uses = tensor.operation.uses
        products = [_products_behind(use, tensor.ndim, _LONGEST_EPILOGUE) for use in uses]
        straight = {x.tensor for each in products for x in each if not _is_permuted(x)}
        for use, behind in zip(uses, products, strict=True):
            if behind and all(x.tensor in straight and _is_permuted(x) for x in behind):
                twin = _made_in_order(use, tensor.ndim)
                graph.redefine(tensor, tensor.operation.reading({use.tensor: twin}))


def _is_permuted(use: Use) -> bool:
    dims = [dim for dim in use.dims if dim is not None]
    return dims != sorted(dims)


def _products_behind(use: Use, rank: int, depth: int) -> set[Use]:
    """Those of the same rank from which pointwise work makes it, along its reader's dimensions."""
    use = looked_through(use)
    if None in use.dims or len(use.dims) != rank or not depth:
        return set()
    if not isinstance(use.tensor.operation, Pointwise):
        return {use} if is_product(use.tensor) else set()
    operands = (composed(x, use.dims) for x in use.tensor.operation.uses)
    return {product for x in operands for product in _products_behind(x, rank, depth - 1)}


def _made_in_order(whole: Use, rank: int) -> Node:
    @cache
    def made(use: Use) -> Use:
        if not _products_behind(use, rank, _LONGEST_EPILOGUE):
            return use
        tensor, dims = use.tensor, list(use.dims)
        dimensions = [tensor.visible()[dims.index(dim)] for dim in range(rank)]
        for place, dimension in enumerate(tensor.space.dimensions):
            if dimension.kind is Kind.Reduction:
                dims.insert(place, len(dimensions))
                dimensions.append(dimension)
        operands = [looked_through(composed(x, dims)) for x in tensor.operation.uses]
        uses = operands if is_product(tensor) else list(map(made, operands))
        return remade(tensor, uses, dimensions).as_operand()

    return aligned(made(looked_through(whole)), rank).tensor
