"""Which gathers to move up.

    logits[i, target[i]]   becomes   where(in range, sum_k x[i, k] * w[target[i], k], 0)

so that the logits need not be stored for it.
"""

from __future__ import annotations

import torch

from fuser.ir.algebra.rearranging import alias_for, cast_operand, composed, looked_through
from fuser.ir.algebra.reindexing.lifting import lift
from fuser.ir.algebra.reindexing.positions import extents_of
from fuser.ir.algebra.reindexing.sources import Sources, only_factors
from fuser.ir.graph.axes import dimension_of
from fuser.ir.graph.operations import Alias, Gather, Iota, Pointwise
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.reshaping import broadcast_of, view_of
from fuser.ir.index.expr import ONE, Expr, expr, product_of

_FAR_FEWER = 64  # tensor cores compute about so many elements in the time of one gathered one


def lift_gathers(graph: Graph, keeps_cuts: bool = False) -> dict[Node, Node]:
    sources = Sources(graph, keeps_cuts)

    def pays(gather: Node) -> bool:
        table = gather.producers[0]
        if table in sources.cheap:
            return table not in sources.given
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


def simplify_indices(graph: Graph) -> None:
    """A dimension that is gathered at its own iota simply runs along the result's.

    One that is gathered at iota // n is repeated, which tells products that they can share it.
    """
    factors = only_factors(graph)
    for gather in [tensor for tensor in graph.live.order if type(tensor.operation) is Gather]:
        table, *indices = gather.operation.uses
        dims, extents = list(table.dims), extents_of(table.tensor)
        gathered = [place for place, dim in enumerate(dims) if dim is None]
        kept = {}
        for place, index in zip(gathered, indices, strict=True):
            dim = _counted_dimension(index, extents[place])
            if dim is None or dim in dims:
                kept[place] = index
            else:
                dims[place] = dim
        use = Use(table.tensor, tuple(dims))
        if len(kept) == 1 and gather in factors and (repeated := _repeated(use, *kept.values())):
            graph.redefine(gather, alias_for(repeated))
        elif len(kept) < len(indices):
            rest = Gather((use, *kept.values()), "gather") if kept else alias_for(use)
            graph.redefine(gather, rest)


def _repeated(table: Use, index: Use) -> Use | None:
    """The table with each element n times in a row, if the index is iota // n."""
    index, place, extents = _uncast(index), table.dims.index(None), extents_of(table.tensor)
    match index.tensor.operation:
        case Pointwise((Use() as counter, int(count)), "floor_divide") if count > 1:
            dim = _counted_dimension(composed(counter, index.dims), extents[place] * count)
        case _:
            return None
    if dim is None or dim in table.dims:
        return None
    graph, dimensions = table.tensor.graph, list(table.tensor.visible())
    dimensions.insert(place + 1, dimension_of(expr(count)))
    spaced = broadcast_of(table.tensor, [n == place + 1 for n in range(len(dimensions))])
    wide = graph.add(Alias((spaced.as_operand(),), "expand"), dimensions, spaced.dtype, spaced.name)
    extents[place] *= count
    dims = tuple(dim if old is None else old for old in table.dims)
    return Use(view_of(wide, extents), dims)


def _uncast(index: Use) -> Use:
    index = looked_through(index)
    while index.tensor.dtype in (torch.int32, torch.int64) and (operand := cast_operand(index)):
        index = operand
    return index


def _counted_dimension(index: Use, extent: Expr) -> int | None:
    """The user's dimension along which the index counts from 0 up to this extent, if it does."""
    index = _uncast(index)
    operation = index.tensor.operation
    if isinstance(operation, Iota) and extents_of(index.tensor)[operation.dim] == extent:
        return index.dims[operation.dim]
    return None
