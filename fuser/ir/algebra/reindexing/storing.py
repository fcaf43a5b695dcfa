"""Computing a tensor in the order in which a view takes it, so that the view needs no copy.

That is how attention's heads are merged: [B, H, S, D] is stored as [B, S, H, D].
"""

from __future__ import annotations

from fuser.ir.algebra.rearranging import alias_for, composed, rearranges, remade
from fuser.ir.algebra.reindexing.positions import (
    ONLY,
    Along,
    Digit,
    Position,
    has,
    is_alias_of,
    is_regular,
    operand_positions,
    own_positions,
)
from fuser.ir.algebra.reindexing.reading import read_from
from fuser.ir.graph.operations import Pointwise, Reduce, View
from fuser.ir.graph.records import Graph, Node

_MOST_VIEWS = 3  # in a row


def store_in_viewed_order(graph: Graph) -> dict[Node, Node]:
    models, live = {}, graph.live
    for source in [t for t in live.order if isinstance(t.operation, Pointwise | Reduce)]:
        chain = _aliases_up_to_last_view(source, live.readers)
        if not chain:
            continue
        view, read = chain[-1], own_positions(chain[-1])
        for alias in reversed(chain):
            (read,) = operand_positions(alias, read)
        if not is_alias_of(read) or not (view.is_output or has(read, Digit)):
            continue
        dims = [dim for dim, term in enumerate(read) if term != ONLY]
        order = sorted(dims, key=lambda dim: _slowness(read[dim]))
        if order != dims:
            models[twin := _reordered(source, order)] = source
            graph.redefine(view, alias_for(read_from(twin, tuple(read[dim] for dim in order))))
    return models


def _aliases_up_to_last_view(source: Node, readers: dict[Node, list[Node]]) -> list[Node]:
    """Each is the only reader of the one before."""
    chain, views = [source], list[int]()
    while len(readers[chain[-1]]) == 1 and not chain[-1].is_output and len(views) < _MOST_VIEWS:
        (reader,) = readers[chain[-1]]
        if isinstance(reader.operation, View) and is_regular(reader):
            views.append(len(chain))
        elif not rearranges(reader):
            break
        chain.append(reader)
    return chain[1 : max(views, default=0) + 1]


def _slowness(term: Position) -> tuple[int, ...]:
    """It is less for an index that changes less often as the reader goes through its elements."""
    if isinstance(term, Along):
        return (term.dim,)
    outer = _slowness(term.parts[0])
    return (*outer, term.place) if isinstance(term, Digit) else outer


def _reordered(tensor: Node, order: list[int]) -> Node:
    visible, dimensions = tensor.visible_dims(), tensor.space.dimensions
    dims = [visible[dim] for dim in order]
    dims += [dim for dim in range(len(dimensions)) if dim not in visible]
    places = [dims.index(dim) if dim in dims else None for dim in range(len(dimensions))]
    uses = [composed(use, places) for use in tensor.operation.uses]
    return remade(tensor, uses, [dimensions[dim] for dim in dims])
