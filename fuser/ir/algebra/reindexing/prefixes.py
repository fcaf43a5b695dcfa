"""Keeping a later product's factor with the earlier one's of which it is the first part.

    softmax(q @ kv') @ kv[:, :512]        the slice becomes a gather at 0, 1, ... 511

A slice would move to the inputs, and become an argument of its own. The gather stays where it is,
so a kernel can see that one tile serves both products.
"""

from __future__ import annotations

from fuser.ir.algebra.rearranging import composed, looked_through, rearranges
from fuser.ir.algebra.reindexing.sources import Sources, is_product, only_factors
from fuser.ir.graph.operations import Gather, Iota, Slice
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.sources import counting
from fuser.ir.index.expr import ZERO


def is_prefix(tensor: Node) -> bool:
    operation = tensor.operation
    is_plain = type(operation) is Gather and len(operation.uses) == 2
    return is_plain and isinstance(operation.uses[1].tensor.operation, Iota)


def keep_prefixes(graph: Graph) -> None:
    live, factors, in_place = graph.live, only_factors(graph), Sources(graph).in_place
    for tensor in [t for t in live.order if t in factors and t in in_place]:
        match tensor.operation:
            case Slice((Use() as use,), dim=dim, start=start, step=1) if start == ZERO:
                index = counting(graph, tensor.visible()[dim].extent, dim, tensor.ndim).as_operand()
            case Gather((Use() as use, Use() as index)) if is_prefix(tensor):
                pass
            case _:
                continue
        while rearranges(use.tensor):
            use = composed(use.tensor.operation.uses[0], use.dims)
        if use.dims.count(None) == 1 and _follows_a_product_of(tensor, use.tensor):
            graph.redefine(tensor, Gather((use, index), "gather"))


def _follows_a_product_of(part: Node, whole: Node) -> bool:
    live = part.graph.live
    products = list(filter(is_product, live.order))
    earlier = (
        p for p in products if any(looked_through(x).tensor is whole for x in p.operation.uses)
    )
    later = live.reached_from(reader for product in earlier for reader in product.consumers)
    own = (p for p in products if any(looked_through(x).tensor is part for x in p.operation.uses))
    return any(product in later for product in own)
