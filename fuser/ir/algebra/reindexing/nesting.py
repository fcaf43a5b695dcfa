"""A gather from a gather as one gather.

    x[i][:, j]   becomes   x[i[:, None], j]
    x[i][j]      becomes   x[i[j]], if i is arithmetic on positions

A kernel gathers only from memory, so padding, rolling or repeating twice would take two.
"""

from __future__ import annotations

from fuser.ir.algebra.rearranging import aligned, arranged, composed, rearranges
from fuser.ir.algebra.reindexing.lifting import lift
from fuser.ir.algebra.reindexing.sources import Sources, only_factors
from fuser.ir.graph.arithmetic import common_dimensions, pointwise
from fuser.ir.graph.axes import BROADCAST
from fuser.ir.graph.operations import Gather
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.sameness import varying_dims


def join_gathers(graph: Graph) -> None:
    sources, lookups = Sources(graph), list[Node]()
    # The boxes of packed weights and their scales are found from one plain index at a time.
    packed = graph.live.leading_to(sources.unpacked & only_factors(graph))
    for gather in [tensor for tensor in graph.live.order if type(tensor.operation) is Gather]:
        if joined := _joined(gather, sources, gather in packed, lookups):
            graph.redefine(gather, joined)
    if lookups:
        lift(graph, lookups, Sources(graph))


def _with_indices(gather: Node, first: int) -> tuple[Use, dict[int, Use]]:
    """Its table, whose gathered dimensions are numbered from `first`, and the index into each."""
    table, *indices = gather.operation.uses
    numbered = dict(enumerate(indices, first))
    numbers = iter(numbered)
    dims = tuple(next(numbers) if dim is None else dim for dim in table.dims)
    return Use(table.tensor, dims), numbered


def _gather_of(table: Use, indices: dict[int, Use], rank: int) -> Gather:
    """The table's dimensions from `rank` on are gathered, each by the index of its number."""
    dims = list(dict.fromkeys(dim for dim in (*table.dims, *indices) if dim is not None))
    whole = Use(arranged(table, dims), tuple(None if dim in indices else dim for dim in dims))
    return Gather((whole, *(aligned(indices[d], rank) for d in dims if d in indices)), "gather")


def _joined(outer: Node, sources: Sources, is_packed: bool, lookups: list[Node]) -> Gather | None:
    """The gathers that it makes from the inner one's indices are added to the `lookups`."""
    rank = outer.ndim
    use, indices = _with_indices(outer, rank)
    while rearranges(use.tensor):
        use = composed(use.tensor.operation.uses[0], use.dims)
    if type((inner := use.tensor).operation) is not Gather:
        return None
    table, own = _with_indices(inner, inner.ndim)
    further = range(rank + len(indices), rank + len(indices) + len(own))
    moved = {dim: composed(x, use.dims) for dim, x in zip(further, own.values(), strict=True)}
    again = {dim: x for dim, x in moved.items() if not varying_dims(x).isdisjoint(indices)}
    if again and (is_packed or not all(sources.is_of_positions(x.tensor) for x in again.values())):
        return None
    table, served = composed(table, [*use.dims, *further]), set[int]()
    for dim, index in again.items():
        needed = {d: x for d, x in indices.items() if d in varying_dims(index)}
        lookups.append(_looked_up(index, needed, rank))
        moved[dim] = pointwise("sub", lookups[-1], 1).as_operand()
        served |= needed.keys() - set(table.dims)
    return _gather_of(table, {d: x for d, x in indices.items() if d not in served} | moved, rank)


def _looked_up(index: Use, indices: dict[int, Use], rank: int) -> Node:
    """One more than the index, so that the 0 of a place out of range stays out of range."""
    table = Use(pointwise("add", index.tensor, 1), index.dims)
    dimensions = common_dimensions([aligned(x, rank).tensor for x in indices.values()], "gather")
    kept = {d: x for d, x in zip(table.dims, table.tensor.visible(), strict=True) if x != BROADCAST}
    dimensions = [kept.get(dim, dimension) for dim, dimension in enumerate(dimensions)]
    graph, operation = index.tensor.graph, _gather_of(table, indices, rank)
    return graph.add(operation, dimensions, index.tensor.dtype, f"{index.tensor.name}_at")
