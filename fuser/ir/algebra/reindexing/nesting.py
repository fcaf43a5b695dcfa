"""A gather from a gather, along other dimensions, as one gather.

    x[i][:, j]   becomes   x[i[:, None], j]

A kernel gathers only from memory, so padding, rolling or repeating two axes would take two.
"""

from __future__ import annotations

from fuser.ir.algebra.rearranging import aligned, arranged, composed, rearranges
from fuser.ir.graph.operations import Gather
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.sameness import varying_dims


def join_gathers(graph: Graph) -> None:
    for tensor in graph.live.order:
        if type(tensor.operation) is Gather and (joined := _joined(tensor)):
            graph.redefine(tensor, joined)


def _with_indices(gather: Node, first: int) -> tuple[Use, dict[int, Use]]:
    """Its table, whose gathered dimensions are numbered from `first`, and the index into each."""
    table, *indices = gather.operation.uses
    numbered = dict(enumerate(indices, first))
    numbers = iter(numbered)
    dims = tuple(next(numbers) if dim is None else dim for dim in table.dims)
    return Use(table.tensor, dims), numbered


def _joined(outer: Node) -> Gather | None:
    rank = outer.ndim
    use, indices = _with_indices(outer, rank)
    while rearranges(use.tensor):
        use = composed(use.tensor.operation.uses[0], use.dims)
    if type((inner := use.tensor).operation) is not Gather:
        return None
    table, own = _with_indices(inner, inner.ndim)
    further = range(rank + len(indices), rank + len(indices) + len(own))
    inner_indices = [composed(index, use.dims) for index in own.values()]
    if any(not varying_dims(index).isdisjoint(indices) for index in inner_indices):
        return None
    indices |= dict(zip(further, inner_indices, strict=True))
    table = composed(table, [*use.dims, *further])
    dims = list(dict.fromkeys(dim for dim in (*table.dims, *indices) if dim is not None))
    whole = Use(arranged(table, dims), tuple(None if dim in indices else dim for dim in dims))
    return Gather((whole, *(aligned(indices[d], rank) for d in dims if d in indices)), "gather")
