"""Reading packed integers once, where a cat joins their fields.

    cat([q & 15, q >> 4])[k]        reads q[k % n] for both pieces

If n is longer than a step, a product that sums over k takes runs of each piece in turn.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.ir.algebra.pieces import Joined, as_cat
from fuser.ir.algebra.rearranging import aligned, looked_through
from fuser.ir.algebra.reindexing.sources import Sources, is_product
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.gathering import gathered
from fuser.ir.graph.operations import Gather
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.sources import counting

_RUN = 64  # so many 16-bit factors fill a line of the cache


def read_fields_together(graph: Graph) -> None:
    cats = {tensor: found for tensor in graph.live.order if (found := as_cat(tensor))}
    sources, turns = Sources(graph) if cats else None, {}
    for cat, joined in cats.items():
        assert sources is not None
        length, whole = joined.lengths[0].value, cat.visible()[joined.dim].extent
        if not (length and length > 1 and _are_fields(joined, sources)):
            continue
        position = pointwise("remainder", counting(graph, whole), length)
        for moved in graph.live.leading_to([cat]):
            if type(moved.operation) is Gather and moved.producers[0] in joined.pieces:
                table, index = moved.operation.uses
                graph.redefine(moved, Gather((table, Use(position, index.dims)), "gather"))
        for product in filter(is_product, graph.live.order):
            is_factor = any(cat in sources.cheap.get(x, ()) for x in product.producers)
            summed = [product.space.dimensions[dim].extent for dim in product.reduced_dims()]
            if is_factor and summed == [whole] and length > _RUN and length % _RUN == 0:
                turns[product] = length, len(joined.pieces)
    for product, (length, count) in turns.items():
        _take_turns(product, length, count)


def _are_fields(joined: Joined, sources: Sources) -> bool:
    """Whether the pieces are equally long, and pointwise in the same integers in memory."""
    if len(set(joined.lengths)) > 1 or not all(x in sources.cheap for x in joined.pieces):
        return False
    read = (
        {x for tensor in sources.cheap[piece] for x in tensor.producers if x in sources.given}
        for piece in joined.pieces
    )
    return any(not x.dtype.is_floating_point for x in set.intersection(*read))


def _take_turns(product: Node, length: int, count: int) -> None:
    (depth,), rank = product.reduced_dims(), len(product.space.dimensions)
    place = counting(product.graph, product.space.dimensions[depth].extent)
    run = pointwise("floor_divide", place, _RUN)
    piece = pointwise("mul", pointwise("remainder", run, count), length)
    start = pointwise("mul", pointwise("floor_divide", run, count), _RUN)
    position = pointwise("add", pointwise("add", piece, start), pointwise("remainder", place, _RUN))

    def permuted(use: Use) -> Use:
        use = looked_through(use)
        if depth not in use.dims:
            return aligned(use, rank)
        dim = use.dims.index(depth)
        return aligned(Use(gathered(use.tensor, {dim: position}, dim), use.dims), rank)

    factors = tuple(map(permuted, product.operation.uses))
    product.graph.redefine(product, replace(product.operation, operands=factors))
