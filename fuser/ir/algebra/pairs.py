"""Reductions over all pairs of two sets of points, in forms that store nothing for each pair.

d[i, j] = sum_c (x[i, c] - y[j, c]) ** 2    term by term, so that any kernel can repeat it
sum_j f(d[i, j]) * v[j, c]                  a sum for each c, and all of those share f
sum_ij f(d[i, j])                           along j first, as a thread's rows share each y[j]
"""

from __future__ import annotations

from collections.abc import Hashable

from fuser.ir.algebra.pooling import MOST_TERMS, is_plain, is_short, unroll
from fuser.ir.algebra.rearranging import arranged, composed, looked_through
from fuser.ir.algebra.reindexing.sources import Sources
from fuser.ir.algebra.summing import reduce_first
from fuser.ir.graph.editing import become
from fuser.ir.graph.gathering import concatenation
from fuser.ir.graph.operations import Pointwise, function_of
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.reductions import reduction
from fuser.ir.graph.reshaping import slice_of
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.index.expr import product_of

_MANY_PAIRS = 2**20  # that are worth a second launch


class _Terms:
    """The reduction's dimensions that each tensor varies along, in its pointwise work."""

    def __init__(self, total: Node) -> None:
        self.dims = varying_dims(total.operation.uses[0])
        self.computed: list[set[int]] = []
        self.read: list[set[int]] = []
        pending, seen = list(total.operation.uses), set[Hashable]()
        while pending:
            use = looked_through(pending.pop())
            if not isinstance(use.tensor.operation, Pointwise):
                self.read.append(varying_dims(use))
            elif (use.tensor, use.dims) not in seen:
                seen.add((use.tensor, use.dims))
                self.computed.append(varying_dims(use))
                pending += (composed(x, use.dims) for x in use.tensor.operation.uses)

    def pair_up(self, dims: set[int]) -> bool:
        """Whether nothing that they read has all of these dimensions."""
        return len(dims) > 1 and not any(dims <= own for own in self.read)


def _reductions(graph: Graph) -> list[tuple[Node, _Terms]]:
    """Those whose terms take little work, from inputs and from other reductions."""
    plain = [x for x in graph.live.order if is_plain(x) and len(x.space.dimensions) > 1]
    cheap = Sources(graph).cheap if plain else {}
    return [(total, _Terms(total)) for total in plain if total.producers[0] in cheap]


def unroll_coordinates(graph: Graph) -> None:
    for total, terms in _reductions(graph):
        if is_short(total) and terms.pair_up(terms.dims - total.reduced_dims()):
            unroll(total)


def reduce_over_pairs(graph: Graph) -> None:
    for total, terms in _reductions(graph):
        extents, reduced = [x.extent for x in total.space.dimensions], total.reduced_dims()
        few = {dim for dim in terms.dims if 0 < (extents[dim].value or 0) <= MOST_TERMS}
        pairs, count = terms.dims - few, product_of(extents[dim] for dim in reduced).value
        if len(few - reduced) == 1 and terms.pair_up(pairs) and pairs in terms.computed:
            (dim,) = few - reduced
            _reduce_each(total, dim, extents[dim].constant)
        elif terms.pair_up(pairs & reduced) and (count or _MANY_PAIRS) >= _MANY_PAIRS:
            reduce_first(total, {max(pairs & reduced), *(few & reduced)})


def _reduce_each(total: Node, dim: int, count: int) -> None:
    terms = arranged(total.operation.uses[0], range(len(total.space.dimensions)))
    function, reduced = function_of(total), total.reduced_dims()
    entries = (slice_of(terms, dim, n, n + 1, 1) for n in range(count))
    results = [reduction(function, [entry], reduced, total.dtype) for entry in entries]
    become(total, concatenation(results, total.visible_dims().index(dim), function).operation)
