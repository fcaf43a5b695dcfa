"""Computing a tensor in the shape and order in which it is best stored."""

from __future__ import annotations

from fuser.ir.algebra.rearranging import alias_for, composed, looked_through, rearranges, remade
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
from fuser.ir.algebra.reindexing.sources import Sources, is_product, only_factors
from fuser.ir.graph.editing import become
from fuser.ir.graph.operations import Pointwise, Reduce, View
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.sameness import Axes, is_real, varying_dims

_MOST_VIEWS = 3  # in a row


def add_units_last(graph: Graph) -> dict[Node, Node]:
    """An epilogue gains no dimension of extent 1 on the product. An output views it with them."""
    models, live, followers = {}, graph.live, Sources(graph).after_product

    def gains_units(tensor: Node) -> bool:
        sources = (looked_through(use).tensor for use in tensor.operation.uses)
        return any(t in followers and t.shape.count(1) < tensor.shape.count(1) for t in sources)

    for tensor in [tensor for tensor in live.order if tensor in followers]:
        if isinstance(tensor.operation, Pointwise) and gains_units(tensor):
            order = [dim for dim, extent in enumerate(tensor.shape) if extent != 1]
            models[twin := _reordered(tensor, order)] = tensor
            followers.add(twin)
            graph.redefine(tensor, alias_for(Use(twin, tuple(order))))
        if tensor.is_output and rearranges(tensor) and gains_units(tensor):
            use = looked_through(tensor.as_operand())
            is_shared = live.readers[tensor] or use.tensor.is_output
            if alias_for(use).label != "permute" and not is_shared:
                groups = tuple(((d,), (to,)) for d, to in enumerate(use.dims) if to is not None)
                source = Use(use.tensor, (None,) * use.tensor.ndim)
                graph.redefine(tensor, View((source,), "view", groups))
    return models


def with_leading_units(graph: Graph) -> Graph:
    """The same graph, or a copy whose aliases pass a batch of 1 on, so that its loops can pass."""
    aliases = filter(rearranges, graph.live.order)
    changes = {x.name: dims for x in aliases if (dims := _passed_on(x)) != x.operation.uses[0].dims}
    graph = graph.copy() if changes else graph
    for name, dims in changes.items():
        alias = graph.by_name[name]
        graph.redefine(alias, alias_for(Use(alias.producers[0], dims)))
    return graph


def _passed_on(alias: Node) -> tuple[int | None, ...]:
    (use,) = alias.operation.uses
    dims = list(use.dims)
    for dim, extents in enumerate(zip(use.tensor.shape, alias.shape, strict=False)):
        if extents != (1, 1):
            break
        if dims[dim] is None and dim not in dims:
            dims[dim] = dim
    return tuple(dims)


def drop_units_first(graph: Graph) -> dict[Node, Node]:
    """If a product's result loses a dimension of extent 1 on its way, it never has one."""
    live, models = graph.live, {}
    products = [t for t in live.order if is_product(t) and 1 in t.shape]
    squeezed = (product for product in products if _loses_a_unit(product))
    followers = live.reached_from(squeezed)
    for tensor in [t for t in live.order if t in followers and 1 in t.shape]:
        if isinstance(tensor.operation, Pointwise | Reduce):
            order = [dim for dim, extent in enumerate(tensor.shape) if extent != 1]
            models[twin := _reordered(tensor, order)] = tensor
            become(tensor, alias_for(Use(twin, tuple(order))))
    return models


def _loses_a_unit(product: Node) -> bool:
    """Whether a reader stretches one, or drops it from a tensor with all the other dimensions."""
    live = product.graph.live
    followers = sorted(live.reached_from([product]), key=live.place.__getitem__)
    axes = Axes(followers, with_broadcasts=True)
    units = {axes.of[product][d] for d in product.visible_dims() if not is_real(product, d)}
    rank = product.ndim - len(units)
    for tensor in followers:
        is_whole = tensor.ndim - tensor.shape.count(1) >= rank > 1
        for reader, use in tensor.uses():
            pairs = zip(tensor.visible_dims(), use.dims, strict=True)
            places = [to for dim, to in pairs if axes.of[tensor][dim] in units]
            if None in places and is_whole and rearranges(reader):
                return True
            if any(to is not None and is_real(reader, to) for to in places):
                return True
    return False


def store_in_viewed_order(graph: Graph) -> dict[Node, Node]:
    """So that the view needs no copy: attention's [B, H, S, D] is stored as [B, S, H, D]."""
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


def store_factors_as_matrices(graph: Graph) -> dict[Node, Node]:
    """A computed factor whose last dimension is the product's batch gets that first."""
    models, factors, followers = {}, only_factors(graph), Sources(graph).after_product
    for product in filter(is_product, graph.live.order):
        uses = [looked_through(use) for use in product.operation.uses[:2]]
        batch = set(product.visible_dims()).intersection(*map(varying_dims, uses))
        for factor, dims in ((use.tensor, use.dims) for use in uses):
            real = [dim for dim, place in enumerate(dims) if place is not None]
            order = sorted(real, key=lambda dim: dims[dim] not in batch)
            is_computed = isinstance(factor.operation, Pointwise) and factor not in followers
            is_interleaved = sum(dims[d] not in batch for d in real) > 1 and dims[real[-1]] in batch
            if is_computed and is_interleaved and factor in factors:
                models[twin := _reordered(factor, order)] = factor
                graph.redefine(factor, alias_for(Use(twin, tuple(order))))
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
    uses = [looked_through(composed(use, places)) for use in tensor.operation.uses]
    return remade(tensor, uses, [dimensions[dim] for dim in dims])
