"""A product that is cut into many equal parts, as a recurrent cell's gates are, stays one.

    y[:, k * n : (k + 1) * n]   becomes   y.view(m, parts, n)[:, k]

Its gradient is then chosen among those of the parts, element by element, and is the factor of two
large products. As a product of its own, each part would have two.
"""

from __future__ import annotations

from fuser.ir.algebra.rearranging import alias_for
from fuser.ir.algebra.reindexing.positions import extents_of
from fuser.ir.algebra.reindexing.sources import Sources
from fuser.ir.graph.operations import Pointwise, Slice
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.reshaping import part_of, view_of
from fuser.ir.index.expr import ONE, expr

_PARTS = range(3, 9)  # two are better as an epilogue of two products


def sliced_products(graph: Graph) -> list[Node]:
    return [x for x in Sources(graph).after_product if _parts_of(x)]


def stack_slices(graph: Graph) -> None:
    for whole in sorted(sliced_products(graph), key=graph.live.place.__getitem__):
        dim, parts = _parts_of(whole) or (0, [])
        extents = extents_of(parts[0])
        stack = view_of(whole, [*extents[:dim], len(parts), *extents[dim:]])
        dims = (*range(dim), None, *range(dim, whole.ndim))
        for number, part in enumerate(parts):
            graph.redefine(part, alias_for(Use(part_of(stack, dim, expr(number), ONE), dims)))


def _parts_of(whole: Node) -> tuple[int, list[Node]] | None:
    """The dimension and the slices in their order, if only pointwise work reads those."""
    graph, parts = whole.graph, whole.consumers
    cuts = [x.operation for x in parts if isinstance(x.operation, Slice)]
    is_pointwise = all(isinstance(y.operation, Pointwise) for x in parts for y in x.consumers)
    if len(cuts) != len(parts) or len(parts) not in _PARTS or not is_pointwise:
        return None
    dim = cuts[0].dim
    length = extents_of(parts[0])[dim]
    by_start = {
        graph.resolve(cut.start): part
        for cut, part in zip(cuts, parts, strict=True)
        if (cut.dim, cut.step, extents_of(part)[dim]) == (dim, 1, length)
    }
    starts = [length * number for number in range(len(parts))]
    is_tiled = length * len(parts) == extents_of(whole)[dim] and by_start.keys() == set(starts)
    return (dim, [by_start[start] for start in starts]) if is_tiled else None
