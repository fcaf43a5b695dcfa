"""Split-K: a deep product with few tiles becomes a batch of shallower ones, and their sum.

    c[m, n] = sum over k of a[m, k] b[n, k]
            = sum over p of (sum over j of a[p, m, j] b[p, n, j]),  where k = p * (K / parts) + j

The parts are float32 and are added in a fixed order, so every run gives the same bits.
"""

from __future__ import annotations

import math

from fuser.ir.graph.arguments import add_extent
from fuser.ir.graph.axes import Kind
from fuser.ir.graph.editing import hand_over
from fuser.ir.graph.records import Graph, Node
from fuser.ir.index.expr import expr
from fuser.language import ops
from fuser.language.handles import Tensor, node_of, tensor_of
from fuser.scheduler.call import Call
from fuser.scheduler.kinds import is_product, root_of

LEAST_DEPTH = 512  # of one part
_TILES = ((64, 64), (128, 128), (128, 256))
_SECOND_KERNEL = 6000  # cycles
_BYTES_PER_CYCLE = 13  # from memory, for each processor


def _candidate(graph: Graph) -> tuple[Node, int] | None:
    """The fusion's only product and its one summed dimension, if it multiplies two inputs."""
    products = list(filter(is_product, graph.live.order))
    if len(products) != 1 or not all(root_of(t).is_input for t in products[0].producers):
        return None
    (product,) = products
    summed = [d for d, x in enumerate(product.space.dimensions) if x.kind is Kind.Reduction]
    return (product, summed[0]) if len(summed) == 1 else None


def parts_for(graph: Graph, call: Call) -> int:
    """The best number of equal parts, each of whole vectors; 1 if splitting does not pay."""
    if not (found := _candidate(graph)):
        return 1
    product, summed = found
    sizes = [call.size(graph, dimension.extent) for dimension in product.space.dimensions]
    depth = sizes[summed]
    if depth < 8 * LEAST_DEPTH:
        return 1
    a, b = (
        {
            dim
            for dim, x in zip(use.dims, use.tensor.visible(), strict=True)
            if x.kind is Kind.Iteration
        }
        for use in product.operation.uses
    )
    if summed not in a & b:
        return 1
    short, long = sorted(math.prod(sizes[dim or 0] for dim in side) for side in (a - b, b - a))
    batch = math.prod(sizes[dim or 0] for dim in a & b) // depth
    bandwidth = _BYTES_PER_CYCLE * call.processors

    def cycles(parts: int) -> float:
        def with_tile(rows: int, columns: int) -> float:
            tiles = batch * parts * math.ceil(short / rows) * math.ceil(long / columns)
            step = max(rows * columns / 32, 2.35 * (rows + columns))  # of 64: arithmetic or loads
            return math.ceil(tiles / call.processors) * (depth / parts / 64 * step + 2000)

        streaming = 2 * batch * (short + long) * depth / bandwidth
        summing = _SECOND_KERNEL + 8 * parts * batch * short * long / bandwidth
        return max(min(with_tile(*tile) for tile in _TILES), streaming) + summing * (parts > 1)

    most = min(depth // LEAST_DEPTH, call.processors)
    best = min(
        [1, *(parts for parts in range(2, most + 1) if depth % (8 * parts) == 0)], key=cycles
    )
    return best if cycles(best) < 0.85 * cycles(1) else 1


def split(graph: Graph) -> Graph:
    """The same maths, with one more input whose length is the number of parts."""
    graph = graph.copy()
    found = _candidate(graph)
    assert found is not None
    product, summed = found
    rank = len(product.space.dimensions)
    parts = add_extent(graph, graph.free_name("parts"))

    def in_parts(operand: Tensor) -> Tensor:
        operand = ops.broadcast(operand, [dim < rank - operand.ndim for dim in range(rank)])
        shape = [expr(size) for size in operand.shape]
        cut = ops.view(
            operand, [*shape[:summed], parts, shape[summed] // parts, *shape[summed + 1 :]]
        )
        return ops.permute(cut, sorted(range(rank + 1), key=lambda dim: dim != summed))

    a, b = (in_parts(tensor_of(use.tensor)) for use in product.operation.uses)
    total = node_of(ops.sum(ops.fused_multiply_sum(a, b, [summed + 1]), 0))
    hand_over(product, total)
    graph.set_outputs(total if output is product else output for output in graph.outputs)
    return graph
