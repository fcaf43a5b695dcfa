"""Which views and slices to move, and which way."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto

from fuser.ir.algebra.rearranging import (
    alias_for,
    arranged,
    composed,
    looked_through,
    rearranges,
)
from fuser.ir.algebra.reindexing.lifting import lift
from fuser.ir.algebra.reindexing.positions import extents_of, is_regular
from fuser.ir.algebra.reindexing.sources import Sources, is_product, only_factors
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.editing import twin_of
from fuser.ir.graph.operations import Pointwise, Reduce, Slice, View, function_of
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.index.expr import ONE

Dims = tuple[int | None, ...]


class Passing(Enum):
    """What may move up through a product. Which is best depends on the sizes."""

    Slices = auto()  # each is a product of its own, and what joins them is their epilogue
    Rows = auto()  # only views of its rows, so that it stays one large product
    Columns = auto()  # views that split its columns too, so that a block can reduce each run


def passings_in(graph: Graph) -> list[Passing]:
    """Those that could differ: where a product's result is sliced, or viewed and then reduced."""
    followers, viewed = Sources(graph).after_product, set[Node]()
    for tensor in graph.live.order:
        is_after_view = not is_product(tensor) and not viewed.isdisjoint(tensor.producers)
        if is_after_view or (tensor in followers and _is_view(tensor)):
            viewed.add(tensor)
    found = {
        Passing.Slices: True,
        Passing.Rows: any(isinstance(tensor.operation, Slice) for tensor in followers),
        Passing.Columns: any(tensor.reduces for tensor in viewed),
    }
    return [passing for passing, could_differ in found.items() if could_differ]


def lift_views(graph: Graph, passing: Passing, keeps_cuts: bool = False) -> dict[Node, Node]:
    """Move the views and slices of computed tensors up, but for those that cost nothing."""
    sources, factors = Sources(graph, keeps_cuts), only_factors(graph)

    def should_move(tensor: Node) -> bool:
        if isinstance(tensor.operation, Slice):
            # One product for the queries, keys and values is better than three.
            keeps_one = tensor in factors or passing is Passing.Rows
            is_shared = len(_behind_views(tensor).consumers) > 1
            return not (is_shared and keeps_one and tensor in sources.after_product)
        return _is_view(tensor) and not _is_stored_as_it_is(tensor)

    movers = [t for t in graph.live.order if t not in sources.given and should_move(t)]
    return lift(graph, movers, sources, may_split_columns=passing is Passing.Columns)


def _is_view(tensor: Node) -> bool:
    return isinstance(tensor.operation, View) and is_regular(tensor)


def _behind_views(tensor: Node) -> Node:
    source = tensor.producers[0]
    while len(source.consumers) == 1 and (rearranges(source) or _is_view(source)):
        source = source.producers[0]
    return source


def _is_stored_as_it_is(view: Node) -> bool:
    """Whether it is only an output, which its operand can be stored as."""
    source = view.producers[0]
    is_computed = isinstance(source.operation, Pointwise | Reduce)
    return is_computed and not view.consumers and not source.is_output


# ---- Down ----


def sink_views(graph: Graph) -> dict[Node, Node]:
    """f(view(product)) becomes view(f(product)), so that f is an epilogue."""
    sources = Sources(graph)
    return _sink(graph, sources.after_product, sources)


def sink_views_of_norms(graph: Graph) -> dict[Node, Node]:
    """So that the kernel of a norm by groups or heads applies the gains and what follows too."""
    sources = Sources(graph)
    return _sink(graph, _normalised(graph) - sources.after_product, sources)


def _normalised(graph: Graph) -> set[Node]:
    """What spreads a sum or a maximum along its row again, and what is pointwise in that."""
    reduced, found = set[Node](), set[Node]()
    for tensor in (tensor for tensor in graph.live.order if not is_product(tensor)):
        after = [use for use in tensor.operation.uses if use.tensor in reduced]
        if after or tensor.reduces:
            reduced.add(tensor)
        own, is_pointwise = (
            varying_dims(tensor.as_operand()),
            isinstance(tensor.operation, Pointwise),
        )
        spreads = is_pointwise and any(varying_dims(use) < own for use in after)
        if spreads or not (tensor.reduces or found.isdisjoint(tensor.producers)):
            found.add(tensor)
    return found


def _sink(graph: Graph, among: set[Node], sources: Sources) -> dict[Node, Node]:
    """The end of f is viewed as its start is and back again, and the first of those is lifted."""
    factors, live = only_factors(graph), graph.live
    followers = _followers(graph, among, sources)
    ends: dict[Node, Node] = {}
    for view in [tensor for tensor, (start, _) in followers.items() if tensor is start]:
        if view.producers[0].is_output or len(view.producers[0].consumers) > 1:
            continue
        end, least = view, _stored_bytes(looked_through(view.operation.uses[0]).tensor, factors)
        for join in live.joins(view):
            if join not in followers or _is_view(join):
                break
            if not rearranges(join) and _stored_bytes(join, factors) <= least:
                end, least = join, _stored_bytes(join, factors)
        if end is not view:
            ends[end] = view
    return _lift_ends(graph, {end: followers[end] for end in ends})


def _lift_ends(graph: Graph, ends: dict[Node, tuple[Node, Dims]]) -> dict[Node, Node]:
    twins = {twin_of(end, "flat"): end for end in ends}
    movers = [_view_there_and_back(end, twin, *ends[end]) for twin, end in twins.items()]
    models = lift(graph, movers, Sources(graph)) if movers else {}
    return twins | {new: twins.get(old, old) for new, old in models.items()}


def _followers(graph: Graph, among: set[Node], sources: Sources) -> dict[Node, tuple[Node, Dims]]:
    """What is pointwise in views among those and in inputs, with a view and its dimensions."""
    found: dict[Node, tuple[Node, Dims]] = {}
    for tensor in graph.live.order:
        if _is_view(tensor) and tensor in among:
            extents = enumerate(extents_of(tensor))
            found[tensor] = tensor, tuple(None if e == ONE else dim for dim, e in extents)
        elif rearranges(tensor) or isinstance(tensor.operation, Pointwise):
            uses = [
                x
                for x in tensor.operation.uses
                if x.tensor in found or x.tensor not in sources.cheap
            ]
            if not uses or not all(use.tensor in found for use in uses):
                continue
            seen = [composed(Use(*found[use.tensor]), use.dims) for use in uses]
            forms = {(x.tensor.producers[0].shape, x.tensor.shape, x.dims) for x in seen}
            rank = tensor.ndim - extents_of(tensor).count(ONE)
            if len(forms) == 1 and rank == len(set(seen[0].dims) - {None}):
                found[tensor] = seen[0].tensor, seen[0].dims
    return found


def _stored_bytes(tensor: Node, factors: set[Node]) -> int:
    """What a cut here adds for each element. Unless it is rounded anyway, 16 bits cross as 32."""
    if tensor.is_output:
        return 0
    is_rounded = function_of(tensor) == "cast" or tensor in factors
    return 4 if tensor.dtype in HALF_TYPES and not is_rounded else tensor.dtype.itemsize


def _view_there_and_back(end: Node, twin: Node, view: Node, dims: Dims) -> Node:
    graph, operation = end.graph, view.operation
    assert isinstance(operation, View)
    twin.origin = end.origin
    shaped = arranged(twin.as_operand(), dims)
    groups = tuple((results, sources) for sources, results in operation.groups)
    undoing = View((Use(shaped, (None,) * shaped.ndim),), "view", groups)
    there = graph.add(undoing, view.producers[0].visible(), end.dtype, twin.name)
    again = replace(operation, operands=(Use(there, (None,) * there.ndim),))
    back = graph.add(again, view.visible(), end.dtype, f"{end.name}_view")
    graph.redefine(end, alias_for(Use(back, dims)))
    return there
