"""Reductions along axes that no block walks to their end.

Each warp reduces the piece of a tile that it holds, and stores that. Another kernel merges the
pieces in a fixed order, as folds.py and deviations.py say. Unlike a split, this leaves the product
as it is, so one result can be stored and reduced along its rows and its columns at once.

    y = x w';  sum(y, 0)        first: parts[p, n] = sum of y[m, n] over the m of piece p
                                merging: sum(parts, 0)

Likewise without a product: a block that reduces whole rows sums its own share of them down the
columns, as a normalisation's backward pass does for its gain.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import compress
from typing import NamedTuple

import torch

from fuser.ir.algebra.deviations import find_deviations
from fuser.ir.algebra.rounding import round_before_shifts
from fuser.ir.algebra.splitting import merge_parts, whole_folds
from fuser.ir.graph.arguments import add_input
from fuser.ir.graph.axes import Axis, Dim, Kind, Merge, split
from fuser.ir.graph.editing import in_pieces
from fuser.ir.graph.operations import Reduce, function_of
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.sameness import Axes, is_real
from fuser.ir.index.expr import Expr


class Level(NamedTuple):
    """One split of what the levels before it have left of an axis."""

    factor: int
    is_apart: bool = True  # its outer side tells pieces apart; else each piece spans it


class Shares(NamedTuple):
    """Even pieces of all that a reduction reduces, each made of whole runs."""

    pieces: int = 1
    run: int = 1


Levels = tuple[tuple[int, tuple[Level, ...]], ...]  # for some dimensions of the product


class Partials:
    """A fusion as two: `first` stores results and pieces, and `merging` computes the rest."""

    def __init__(self, graph: Graph, sums: dict[Node, dict[int, int]], readers: list[Node]) -> None:
        """`sums` has the product's dimension for each that a reduction reduces."""
        self._graph = graph.copy()
        self._sums = {tensor.name: dims for tensor, dims in sums.items()}
        self._readers = [tensor.name for tensor in readers]
        late = graph.live.reached_from(sums)
        self.is_merged = [output in late for output in graph.outputs]
        self.merging = graph
        self._firsts: dict[Levels | Shares, Graph] = {}

    def first(self, levels: Levels | Shares = ()) -> Graph:
        """Its outputs are those that are not merged, then each reduction's pieces."""
        if levels not in self._firsts:
            graph = self._firsts[levels] = self._graph.copy()
            stored = [x for x, late in zip(graph.outputs, self.is_merged, strict=True) if not late]
            sums = [(graph.by_name[name], dims) for name, dims in self._sums.items()]
            pieces = [_in_pieces(tensor, dims, levels) for tensor, dims in sums]
            for reader in map(graph.by_name.__getitem__, self._readers):
                _read_own_piece(reader)
            _keep_only(graph, [*stored, *pieces])
        return self._firsts[levels]


def partials_of(original: Graph) -> Partials | None:
    """None unless all that the merging kernel needs of the products is reductions of them."""
    if not _only_reduces_products(original):
        return None
    round_before_shifts(graph := original.copy())
    products = _products(graph)
    sums = _reductions_after(graph, products)
    late = graph.live.reached_from(x for tensor in sums for x in tensor.consumers)
    folds = whole_folds([tensor for tensor in sums if tensor not in late])
    deviations = list(find_deviations(_reductions_after(graph, products)))
    sums = _reductions_after(graph, products)
    # These may wait for some others, of which they read their own piece.
    own = {tensor: {fold.own_top} for fold in folds for tensor in fold.sums}
    own |= {x.squares: {x.total, x.count} for x in deviations}
    ready = [tensor for tensor in sums if _waits_for(tensor, sums) == own.get(tensor, set())]
    reduced = _product_dims(graph, products, ready)
    if reduced is None or not own.keys() <= reduced.keys():
        return None
    readers = [*(fold.greatest for fold in folds), *(b for x in deviations for b in x.broadcasts)]
    partials = Partials(graph, reduced, readers)
    parts = _add_parts(graph, reduced)
    merge_parts(folds, parts | {x.squares: x.about_the_whole_mean(parts) for x in deviations})
    _keep_only(graph, list(compress(graph.outputs, partials.is_merged)))
    return None if any(product in graph.live for product in products) else partials


def partials_down_rows(original: Graph) -> Partials | None:
    """Of the sums that keep their last dimension, if other reductions go along it.

    None unless only pointwise work on small tensors follows them.
    """
    reductions = [tensor for tensor in original.live.order if tensor.reduces]
    names = [tensor.name for tensor in reductions if _keeps_its_rows_length(tensor)]
    if not 0 < len(names) < len(reductions):
        return None
    round_before_shifts(graph := original.copy())
    sums = [graph.by_name[name] for name in names]
    reduced = {tensor: {dim: dim for dim in sorted(tensor.reduced_dims())} for tensor in sums}
    late = graph.live.reached_from(reader for tensor in sums for reader in tensor.consumers)
    if any(tensor.reduces or _rank(tensor) > _rank(sums[0]) for tensor in late):
        return None
    partials = Partials(graph, reduced, [])
    merge_parts([], _add_parts(graph, reduced))
    _keep_only(graph, list(compress(graph.outputs, partials.is_merged)))
    return partials if sum(tensor.reduces for tensor in graph.live.order) == len(sums) else None


def _keeps_its_rows_length(tensor: Node) -> bool:
    real = [dim for dim in range(len(tensor.space.dimensions)) if is_real(tensor, dim)]
    return function_of(tensor) == "sum" and bool(real) and real[-1] not in tensor.reduced_dims()


def _rank(tensor: Node) -> int:
    return sum(is_real(tensor, dim) for dim in tensor.visible_dims())


def _add_parts(graph: Graph, reduced: dict[Node, dict[int, int]]) -> dict[Node, Node]:
    """An input that lists the pieces of each reduction."""
    counts: dict[frozenset[int], Expr] = {}  # of the pieces, by what is reduced
    parts = {}
    for tensor, dims in reduced.items():
        key, name = frozenset(dims.values()), graph.free_name(f"{tensor.name}_parts")
        shape = [counts.get(key), *(dimension.extent for dimension in tensor.visible())]
        parts[tensor] = add_input(graph, shape, _partial_type(tensor), name)
        counts[key] = parts[tensor].visible()[0].extent
    return parts


def _products(graph: Graph) -> list[Node]:
    return [tensor for tensor in graph.live.order if function_of(tensor) == "product"]


def _only_reduces_products(graph: Graph) -> bool:
    """Whether all outputs follow from products, some through reductions, and no product does."""
    products = _products(graph)
    sums = _reductions_after(graph, products)
    is_plain = bool(sums) and set(sums).isdisjoint(products)
    return is_plain and graph.live.reached_from(products).issuperset(graph.outputs)


def _reductions_after(graph: Graph, products: list[Node]) -> list[Node]:
    after = graph.live.reached_from(reader for product in products for reader in product.consumers)
    return [t for t in graph.live.order if t in after and isinstance(t.operation, Reduce)]


def _waits_for(tensor: Node, sums: list[Node]) -> set[Node]:
    return tensor.graph.live.leading_to(tensor.producers).intersection(sums)


def _product_dims(
    graph: Graph, products: list[Node], sums: list[Node]
) -> dict[Node, dict[int, int]] | None:
    """What follows the sums does not count: it may add those of rows to those of columns."""
    between = graph.live.reached_from(products) & graph.live.leading_to([*products, *sums])
    axes = Axes(tensor for tensor in graph.live.order if tensor in between)
    places = {axes.of[products[0]][dim]: dim for dim in products[0].visible_dims()}
    found = {}
    for tensor in sums:
        reduced = sorted(tensor.reduced_dims())
        if any(axes.of[tensor][dim] not in places for dim in reduced):
            return None
        found[tensor] = {dim: places[axes.of[tensor][dim]] for dim in reduced}
    return found


def _partial_type(tensor: Node) -> torch.dtype:
    return torch.float32 if tensor.dtype.is_floating_point else tensor.dtype


def _in_pieces(tensor: Node, dims: dict[int, int], levels: Levels | Shares) -> Node:
    """Make the reduction stop at its pieces, and give a tensor that lists them."""
    if isinstance(levels, Shares):
        each: list[Axis] = [Dim(dim) for dim in summed_dims(tensor)]
        runs, _ = split(reduce(Merge, each), levels.run)
        apart: list[Axis] = [split(runs, levels.pieces, inner=False)[0]]
    else:
        of = dict(levels)
        apart = [x for dim, place in dims.items() for x in _apart(Dim(dim), of.get(place, ()))]
    tensor.dtype = _partial_type(tensor)
    return in_pieces(tensor, apart, f"{tensor.name}_parts")


def summed_dims(tensor: Node) -> list[int]:
    """As `Shares` merges them. Those of length 1 come last, as the first takes the overhang."""
    dimensions = tensor.space.dimensions
    dims = (dim for dim, each in enumerate(dimensions) if each.kind is Kind.Reduction)
    return sorted(dims, key=lambda dim: dimensions[dim].extent.value == 1)


def _apart(axis: Axis, levels: Sequence[Level]) -> list[Axis]:
    """Without levels, each index is a piece."""
    found, rest = list[Axis](), axis
    for level in levels:
        outer, rest = split(rest, level.factor)
        found += [outer] if level.is_apart else []
    return found or [axis]


def _read_own_piece(broadcast: Node) -> None:
    """A reduction in pieces has all its operand's dimensions, as the broadcast of it has."""
    (tensor,) = broadcast.producers
    broadcast.graph.redefine(
        broadcast, replace(broadcast.operation, operands=(tensor.as_operand(),))
    )


def _keep_only(graph: Graph, outputs: list[Node]) -> None:
    graph.set_outputs(outputs)
    graph.drop_unused(list(graph.by_name.values()))
