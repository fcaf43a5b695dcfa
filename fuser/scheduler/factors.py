"""The forms of a fusion in one call, where no strides show some product's factor as a matrix.

Depths that do not fold are viewed as one, as in the gradient of a weight that a batch shares.
Threads load such a view 16 bytes at a time. It is copied if they cannot, or if TMA would gain more.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache

from fuser.errors import DefinitionError
from fuser.ir.algebra.flattening import (
    copy_before,
    give_one_depth,
    has_several_depths,
    sum_in_the_product,
    summed_product,
)
from fuser.ir.algebra.rearranging import looked_through
from fuser.ir.algebra.reindexing.positions import extents_of
from fuser.ir.graph.operations import Slice, View
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.segments import padded_dims
from fuser.ir.index.expr import MAX_EXTENT, Var
from fuser.scheduler.call import VECTOR_BYTES, Call
from fuser.scheduler.kinds import is_product
from fuser.scheduler.linking import Linker, Parts
from fuser.scheduler.operands import is_worth_a_copy

Copies = tuple[tuple[str, tuple[int, ...]], ...]  # views, each with its source's order in memory


class SummedBatches:
    """A sum over a product's batch joins its depth, if the products would outgrow their factors."""

    def __init__(self, graph: Graph) -> None:
        pairs = ((total, summed_product(total)) for total in graph.live.order)
        self.products = {
            x.name: use.tensor for x, use in pairs if use and not _is_ragged(use.tensor)
        }
        self.graph, self.joined = graph, cache(self._joined)

    def forms_for(self, call: Call) -> list[Graph]:
        """The one to take first, and then others that a saved plan may follow."""
        large = tuple(name for name, x in self.products.items() if _outgrows_its_factors(x, call))
        return list(dict.fromkeys(map(self.joined, (large, (), tuple(self.products)))))

    def _joined(self, names: tuple[str, ...]) -> Graph:
        if not names:
            return self.graph
        graph = self.graph.copy()
        try:
            for name in names:
                sum_in_the_product(graph.by_name[name])
        except DefinitionError:  # it outgrew the greatest number of tensors
            return self.graph
        graph.drop_unused(list(graph.by_name.values()))
        return graph


def _outgrows_its_factors(product: Node, call: Call) -> bool:
    """In bytes: so it is no loss even if the factors must then be stored."""
    factors = (call.elements(x) * x.dtype.itemsize for x in product.producers)
    return call.elements(product) * product.dtype.itemsize > sum(factors)


class Factors:
    """Equal changes give the same Graph object."""

    def __init__(self, graph: Graph, parts: Callable[[Graph], Parts]) -> None:
        self.graph, self.parts = graph, parts
        self.changed, self.views_in = cache(self._changed), cache(_viewed_factors)
        deep = list(filter(has_several_depths, graph.live.order))
        self.deep = [product for product in deep if not _is_ragged(product)]

    def forms_for(self, call: Call) -> list[Graph]:
        """All that a saved plan may follow."""
        depths = self._unfoldable(call)
        copies = [(), *(self._copies(depths, call, x) for x in (False, True))]
        return list(dict.fromkeys([self.graph, *(self.changed(depths, x) for x in copies)]))

    def form_for(self, call: Call) -> Graph:
        depths = self._unfoldable(call)
        return self.changed(depths, self._copies(depths, call))

    def _changed(self, depths: tuple[str, ...], copies: Copies) -> Graph:
        if not (depths or copies):
            return self.graph
        graph = self.changed(depths, ()).copy() if copies else self.graph.copy()
        try:
            for name, order in copies:
                copy_before(graph.by_name[name], order)
            for name in () if copies else depths:
                give_one_depth(graph.by_name[name])
        except DefinitionError:  # it outgrew the greatest number of tensors
            return self.graph
        graph.drop_unused(list(graph.by_name.values()))
        return graph

    def _unfoldable(self, call: Call) -> tuple[str, ...]:
        def depth(product: Node) -> int:
            extents = (product.space.dimensions[dim].extent for dim in product.reduced_dims())
            return math.prod(call.size(self.graph, extent) for extent in extents)

        names = tuple(product.name for product in self.deep if 0 < depth(product) <= MAX_EXTENT)
        found = self._without_strides(self.changed(names, ()), call) if names else ()
        return tuple(dict.fromkeys(product.name for product, *_ in found if product.name in names))

    def _copies(self, depths: tuple[str, ...], call: Call, of_all: bool = False) -> Copies:
        found = {}
        for product, view, linker in self._without_strides(self.changed(depths, ()), call):
            dim, length = _adjacent(view, linker)
            is_in_vectors = length * view.dtype.itemsize % VECTOR_BYTES == 0
            is_in_rows = dim is not None and set(view.shape[dim + 1 :]) <= {1}
            # The lowering cannot bound the tiles of an extent like b * (s - 1), and so refuses TMA.
            is_bounded = all(extent.kinds <= {Var} for extent in extents_of(view))
            is_easy = is_in_vectors and is_in_rows and is_bounded
            if of_all or is_worth_a_copy(product, view, call, is_easy):
                found[view.name] = _memory_order(view.producers[0], linker)
        return tuple(found.items())

    def _without_strides(self, graph: Graph, call: Call) -> Iterator[tuple[Node, Node, Linker]]:
        """Each product with such a view."""
        if (pairs := self.views_in(graph)) and not any(0 in x.shape for x in call.inputs):
            linker = Linker(self.parts(graph), call)
            for names in pairs:
                product, view = (linker.graph.by_name[name] for name in names)
                if linker.layout_of(view) is None:
                    yield product, view, linker


def _is_ragged(product: Node) -> bool:
    return bool(padded_dims(product.graph.live.order).get(product))


def _viewed_factors(graph: Graph) -> list[tuple[str, str]]:
    return [
        (product.name, root.name)
        for product in filter(is_product, graph.live.order)
        for root in (looked_through(use).tensor for use in product.operation.uses[:2])
        if isinstance(root.operation, View) and not _is_ragged(product)
    ]


def _memory_order(tensor: Node, linker: Linker) -> tuple[int, ...]:
    """Its dimensions, the outermost first."""
    layout, (last, _) = linker.layout_of(tensor), _adjacent(tensor, linker)
    strides = layout.strides if layout else [dim != last for dim in range(tensor.ndim)]
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))


def _adjacent(tensor: Node, linker: Linker) -> tuple[int | None, int]:
    """The dimension whose elements are neighbours, and a length that divides each run of them."""
    if layout := linker.layout_of(tensor):
        long = [dim for dim, size in enumerate(layout.shape) if size > 1]
        dim = next((dim for dim in long if layout.strides[dim] == 1), None)
        steps = (layout.shape[x] if x == dim else layout.strides[x] for x in long)
        return dim, math.gcd(*steps, layout.alignment // tensor.dtype.itemsize)
    operation, (use,) = tensor.operation, tensor.operation.uses
    dim, length = _adjacent(use.tensor, linker)
    if dim is None or (isinstance(operation, Slice) and dim == operation.dim):
        return None, 1
    if not isinstance(operation, View):
        return use.dims[dim], length
    new = next((new[-1] for old, new in operation.groups if old[-1] == dim), None)
    size = 1 if new is None else linker.call.size(tensor.graph, tensor.visible()[new].extent)
    return new, math.gcd(length, size)
