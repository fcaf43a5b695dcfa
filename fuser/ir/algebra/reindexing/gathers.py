"""Which gathers to move up.

    logits[i, target[i]]   becomes   where(in range, sum_k x[i, k] * w[target[i], k], 0)

so that the logits need not be stored for it.
"""

from __future__ import annotations

from fuser.ir.algebra.reindexing.indices import unexpanded
from fuser.ir.algebra.reindexing.lifting import lift
from fuser.ir.algebra.reindexing.positions import extents_of
from fuser.ir.algebra.reindexing.sources import Sources
from fuser.ir.graph.operations import Gather
from fuser.ir.graph.records import Graph, Node
from fuser.ir.index.expr import ONE, product_of

_FAR_FEWER = 64  # tensor cores compute about so many elements in the time of one gathered one


def lift_gathers(graph: Graph, keeps_cuts: bool = False) -> dict[Node, Node]:
    sources = Sources(graph, keeps_cuts)

    def pays(gather: Node) -> bool:
        table = gather.producers[0]
        if table in sources.cheap or unexpanded(gather.as_operand()).tensor is not gather:
            return table not in sources.in_place
        return table in sources.after_product and _takes_few(gather)

    movers = [t for t in graph.live.order if type(t.operation) is Gather and pays(t)]
    return lift(graph, movers, sources)


def _takes_few(gather: Node) -> bool:
    taken, there = (
        [extent for extent in extents_of(tensor) if extent != ONE]
        for tensor in (gather, gather.producers[0])
    )
    has_fewer_dimensions = len(taken) < len(there)
    for extent in list(taken):
        if extent in there:
            taken.remove(extent)
            there.remove(extent)
    few, many = product_of(taken).value, product_of(there).value
    if few is None or many is None:
        return has_fewer_dimensions or (few is not None and few <= _FAR_FEWER and len(there) > 1)
    return few < many if has_fewer_dimensions else few * _FAR_FEWER <= many
