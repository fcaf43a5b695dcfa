"""A short reduction along a product's rows or columns, such as a pooling, term by term.

    max(y.view(m, n, 2), 2)        becomes        maximum(y[:, 0::2], y[:, 1::2])

The slices then move to the factors, so one kernel has a product for each term and never stores y.
The planner weighs that against the first form.
"""

from __future__ import annotations

import math
from functools import partial, reduce

from fuser.ir.algebra.rearranging import arranged, rearranges
from fuser.ir.algebra.reindexing.sources import is_product, sides_of
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.editing import become
from fuser.ir.graph.operations import Alias, Pointwise, View, function_of
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.reshaping import slice_of

MOST_TERMS = 4
_OF_TWO = {"sum": "add", "max": "maximum"}


def pool_term_by_term(graph: Graph) -> None:
    sides: dict[Node, set[int]] = {}  # the dimensions that run along some product's rows or columns
    for tensor in graph.live.order:
        operation = tensor.operation
        if is_product(tensor):
            sides[tensor] = set().union(*sides_of(tensor))
        elif use := next((use for use in operation.uses if use.tensor in sides), None):
            theirs = sides[use.tensor]
            along = {place for dim in theirs if (place := use.dims[dim]) is not None}
            if isinstance(operation, View):
                groups = (new for old, new in operation.groups if theirs.issuperset(old))
                sides[tensor] = set().union(*groups)
            elif rearranges(tensor) or isinstance(operation, Pointwise):
                sides[tensor] = along
            elif is_short(tensor) and tensor.reduced_dims() <= along:
                unroll(tensor)


def _lengths(tensor: Node) -> dict[int, int]:
    """Of the reduced dimensions; 0 for a symbolic one."""
    return {d: tensor.space.dimensions[d].extent.value or 0 for d in sorted(tensor.reduced_dims())}


def is_plain(tensor: Node) -> bool:
    return function_of(tensor) in _OF_TWO and tensor.producers[0].dtype.is_floating_point


def is_short(tensor: Node) -> bool:
    return is_plain(tensor) and 1 < math.prod(_lengths(tensor).values()) <= MOST_TERMS


def unroll(tensor: Node) -> None:
    rank, kept = len(tensor.space.dimensions), tensor.visible_dims()
    terms = [arranged(tensor.operation.uses[0], range(rank))]
    for dim, length in _lengths(tensor).items():
        terms = [slice_of(x, dim, n, n + 1, 1) for x in terms for n in range(length)]
    value = reduce(partial(pointwise, _OF_TWO[function_of(tensor)], dtype=tensor.dtype), terms)
    dims = tuple(kept.index(dim) if dim in kept else None for dim in range(rank))
    become(tensor, Alias((Use(value, dims),), "squeeze"))
