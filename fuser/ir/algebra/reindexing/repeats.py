"""Factors that are repeated along a batch dimension, as grouped attention's keys and values are.

    q [H, ...] @ repeat_interleave(k [H / G, ...], G)

becomes q [H / G, G, ...] @ k [H / G, 1, ...], and the dimension stays split in all that follows.
"""

from __future__ import annotations

from typing import NamedTuple

from fuser.ir.algebra.rearranging import (
    alias_for,
    rearranges,
)
from fuser.ir.algebra.reindexing.indices import unexpanded
from fuser.ir.algebra.reindexing.lifting import lift
from fuser.ir.algebra.reindexing.positions import (
    Digit,
    along,
    digits,
    extents_of,
    is_regular,
    joined,
    operand_positions,
    own_positions,
)
from fuser.ir.algebra.reindexing.reading import read_from
from fuser.ir.algebra.reindexing.sources import Sources, is_product, only_factors
from fuser.ir.graph.editing import become, twin_of
from fuser.ir.graph.operations import Pointwise, Reduce, View
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.index.expr import Expr


class Split(NamedTuple):
    dim: int
    extents: tuple[Expr, ...]


def split_repeated_batches(graph: Graph) -> dict[Node, Node]:
    """The last tensors to have the dimension are split and merged again. The split is lifted."""
    factors, live = only_factors(graph), graph.live
    splits: dict[Node, Split] = {}
    for tensor in live.order:
        repeat = _merged_repeat(tensor) if tensor in factors else None
        if split := repeat or _inherited(tensor, splits):
            splits[tensor] = split
    if not any(map(is_product, splits)):
        return {}
    lasts = [t for t in splits if t.is_output or not all(r in splits for r in live.readers[t])]
    others = [tensor for tensor in live.order if tensor not in splits and not rearranges(tensor)]
    twins = {twin_of(tensor, "split"): tensor for tensor in lasts}
    movers = [_split_and_merge(last, twin, splits[last]) for twin, last in twins.items()]
    models = lift(graph, movers, Sources(graph), others)
    return twins | {new: twins.get(old, old) for new, old in models.items()}


def _merged_repeat(view: Node) -> Split | None:
    """If it is a view that merges an expanded dimension with others: where, and of what."""
    if not isinstance(view.operation, View) or not is_regular(view):
        return None
    own = own_positions(view)
    (read,) = operand_positions(view, own)
    varying = varying_dims(unexpanded(view.producers[0].as_operand()))
    for dim, term in enumerate(read):
        if isinstance(term, Digit) and dim not in varying and term.parts[0] in own:
            return Split(own.index(term.parts[0]), term.radices)
    return None


def _inherited(tensor: Node, splits: dict[Node, Split]) -> Split | None:
    if not (rearranges(tensor) or isinstance(tensor.operation, Pointwise | Reduce)):
        return None
    uses, visible = tensor.operation.uses, tensor.visible_dims()
    found = [(x.dims[split.dim], split.extents) for x in uses if (split := splits.get(x.tensor))]
    if len({dim for dim, _ in found}) != 1:
        return None
    dim, extents = found[0]
    is_batch = not is_product(tensor) or all(dim in varying_dims(use) for use in uses)
    return Split(visible.index(dim), extents) if dim in visible and is_batch else None


def _split_and_merge(tensor: Node, twin: Node, split: Split) -> Node:
    """Defines the tensor as two views of its twin, and gives the first."""
    twin.origin, (dim, radices) = tensor.origin, split
    extents = extents_of(tensor)
    extents[dim : dim + 1] = radices
    parts, stop = [along(*pair) for pair in enumerate(extents)], dim + len(radices)
    there = read_from(twin, (*parts[:dim], joined(parts[dim:stop], radices), *parts[stop:])).tensor
    own = own_positions(tensor)
    back = read_from(there, (*own[:dim], *digits(own[dim], radices), *own[dim + 1 :]))
    become(tensor, alias_for(back))
    return there
