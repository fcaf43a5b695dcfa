"""One kernel's graph over the same memory, with axes that tile better.

Axes that play one part in a product are merged where their strides allow it, so x [B, S, K] times
w [N, K] has B * S rows. A factor that is a vector gets an axis of rows, of length 1 in every call.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from fuser.ir.algebra.reaxing import Merge, reaxed
from fuser.ir.graph.axes import Kind
from fuser.ir.graph.operations import Extent, Gather, Slice, View, function_of, is_scatter
from fuser.ir.graph.records import MAX_RANK, Graph, Node
from fuser.ir.graph.sameness import Axes, varying_dims
from fuser.ir.graph.segments import is_joined
from fuser.ir.index.expr import MAX_EXTENT, Expr, Var
from fuser.scheduler.call import Layout, dense_strides, layout_of

Places = tuple[int, ...]  # an argument's dimension for each axis of a family


@dataclass(frozen=True)
class _Family:
    """Axes that the graph does not tell apart, in the order of the outputs that have them."""

    axes: tuple[int, ...]
    places: dict[int, Places]  # by argument, inputs first
    is_stored: bool
    is_adjacent: bool  # in every output


@dataclass(frozen=True)
class _Folded:
    graph: Graph
    dims: dict[int, list[tuple[int, ...]]]  # of each changed argument: the old ones in each new one


class Folding:
    """Folds the calls of one unscheduled graph. Equal merges give the same Graph object."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.arguments = graph, [*graph.inputs, *graph.outputs]
        self.axes = Axes(dict.fromkeys([*graph.inputs, *graph.live.order]))
        self.families = [self._family(axes) for axes in _alike(graph, self.axes)]
        self.vectors = _vector_sources(graph)
        if any(is_joined(output) or is_scatter(output) for output in graph.outputs):
            self.families, self.vectors = [], []
        self.shapes = [[d.extent for d in output.visible()] for output in graph.outputs]
        self.folded: dict[tuple[Merge, ...], _Folded] = {}

    def fold(self, layouts: Sequence[Layout]) -> tuple[Graph, list[Layout]] | None:
        """From the inputs' layouts: the graph, and the layouts of its inputs and then its outputs.

        They are the same arguments, in the same order, and the outputs are still contiguous.
        """
        if not (self.families or self.vectors) or any(0 in layout.shape for layout in layouts):
            return None
        sizes = {s.name: layouts[i].shape[dim] for s, (i, dim) in self.graph.symbols.items()}
        shapes = [tuple(extent.evaluate(sizes) for extent in shape) for shape in self.shapes]
        given = [*layouts, *(Layout(shape, tuple(dense_strides(shape)), 16) for shape in shapes)]
        merges = tuple(merge for family in self.families for merge in _merges(family, given))
        if not (merges or self.vectors):
            return None
        if merges not in self.folded:
            graph, dims = reaxed(self.graph, self.axes, merges, self.vectors)
            changed = {
                number: dims[tensor]
                for number, tensor in enumerate(self.arguments)
                if tensor.is_output or dims[tensor] != [(dim,) for dim in range(tensor.ndim)]
            }
            self.folded[merges] = _Folded(graph, changed)
        folded = self.folded[merges]
        for number, groups in folded.dims.items():
            given[number] = _regrouped(given[number], groups, self.arguments[number])
        return folded.graph, given

    def _family(self, members: list[int]) -> _Family:
        visible = [[self.axes.of[t][dim] for dim in t.visible_dims()] for t in self.arguments]
        holders = {number: axes for number, axes in enumerate(visible) if members[0] in axes}
        stored = [axes for number, axes in holders.items() if number >= len(self.graph.inputs)]
        order = sorted(members, key=[*stored, *holders.values()][0].index)
        real = ([axis for axis in axes if axis is not None] for axes in stored)
        is_adjacent = all(axes[axes.index(order[0]) :][: len(order)] == order for axes in real)
        places = {number: tuple(map(axes.index, order)) for number, axes in holders.items()}
        return _Family(tuple(order), places, bool(stored), is_adjacent)


# ---- In the graph ----


def _products(graph: Graph) -> list[Node]:
    return [tensor for tensor in graph.live.order if function_of(tensor) == "product"]


def _alike(graph: Graph, axes: Axes) -> list[list[int]]:
    """Axes that the same tensors have and the same reduce, and that are more than a batch."""
    tiled = set()
    for product in _products(graph):
        a, b = map(varying_dims, product.operation.uses[:2])
        batch = a & b & set(product.visible_dims())
        tiled |= {axis for dim, axis in enumerate(axes.of[product]) if dim not in batch}
    holders: dict[int, list[tuple[Node, Kind]]] = {}
    for tensor, own in axes.of.items():
        for axis, dimension in zip(own, tensor.space.dimensions, strict=True):
            if axis is not None:
                holders.setdefault(axis, []).append((tensor, dimension.kind))
    distinguished = _distinguished(graph, axes)
    families: dict[tuple[tuple[Node, Kind], ...], list[int]] = {}
    for axis, held in holders.items():
        tensors = [tensor for tensor, _ in held]
        is_simple = len(set(tensors)) == len(tensors) and tensors[0].is_input
        if is_simple and axis in tiled and axis not in distinguished:
            families.setdefault(tuple(held), []).append(axis)
    return [family for family in families.values() if len(family) > 1]


def _distinguished(graph: Graph, axes: Axes) -> set[int | None]:
    """The axes whose own index or length something needs. An iota has only one axis anyway."""
    found: set[int | None] = set()
    needed: list[Expr] = []  # and no longer known, if their axes were merged away
    lengths = [
        (axis, dimension.extent, tensor.is_input)
        for tensor, own in axes.of.items()
        for axis, dimension in zip(own, tensor.space.dimensions, strict=True)
    ]
    passed = {(axis, e) for axis, e, is_input in lengths if is_input and isinstance(e.atom, Var)}
    needed += [extent for axis, extent, _ in lengths if (axis, extent) not in passed]
    for tensor, own in axes.of.items():
        operation = tensor.operation
        if isinstance(operation, Extent):
            needed.append(graph.resolve(operation.extent))
        elif isinstance(operation, Slice):
            needed.append(graph.resolve(operation.start))
            found.add(own[operation.dim])
        elif isinstance(operation, View) or _is_special_gather(tensor):
            found.update(own)
        for use in operation.uses:
            pairs = zip(use.tensor.visible_dims(), use.dims, strict=True)
            found.update(axes.of[use.tensor][mine] for mine, theirs in pairs if theirs is None)
    symbols = frozenset().union(*(extent.variables for extent in needed))
    return found | {axis for axis, extent, _ in lengths if not symbols.isdisjoint(extent.variables)}


def _is_special_gather(tensor: Node) -> bool:
    return isinstance(tensor.operation, Gather) and type(tensor.operation) is not Gather


def _vector_sources(graph: Graph) -> list[Node]:
    """An input behind each factor of a first product that alone has no dimension of its own."""
    products, live = _products(graph), graph.live
    later = live.reached_from(reader for product in products for reader in product.consumers)
    vectors, matrices = [], []
    for product in (product for product in products if product not in later):
        a, b = product.operation.uses[:2]
        left, right = (varying_dims(use) & set(product.visible_dims()) for use in (a, b))
        for factor, mine, other in ((a.tensor, left, right), (b.tensor, right, left)):
            if mine - other:
                matrices.append(factor)
            elif other - mine:
                vectors.append(factor)
    shared, sources = live.leading_to(matrices), dict[Node, None]()
    for vector in vectors:
        behind = live.leading_to([vector]) - shared
        if not (inputs := [tensor for tensor in graph.inputs if tensor in behind and tensor.ndim]):
            return []
        sources[max(inputs, key=lambda t: (t.dtype is vector.dtype, _rank(t)))] = None
    changed = live.reached_from(sources)
    if any(_is_special_gather(t) or len(t.space.dimensions) == MAX_RANK for t in changed):
        return []
    return list(sources)


def _rank(tensor: Node) -> int:
    return sum(extent != 1 for extent in tensor.shape)


# ---- In a call ----


def _merges(family: _Family, layouts: Sequence[Layout]) -> list[Merge]:
    """The runs of axes whose strides fold in every argument. One of length 1 joins any run."""
    strides = [[layouts[n].strides[dim] for dim in dims] for n, dims in family.places.items()]
    first, dims = next(iter(family.places.items()))
    sizes = [layouts[first].shape[dim] for dim in dims]
    order = list(range(len(sizes)))
    if not family.is_stored:
        order.sort(key=lambda member: [-steps[member] for steps in strides])

    def folds(run: list[int]) -> bool:
        long = [member for member in run if sizes[member] > 1]
        return math.prod(sizes[member] for member in long) <= MAX_EXTENT and all(
            steps[outer] == steps[inner] * sizes[inner]
            for outer, inner in pairwise(long[-2:])
            for steps in strides
        )

    runs: list[list[int]] = [[]]
    for member in order:
        if folds([*runs[-1], member]):
            runs[-1].append(member)
        else:
            runs.append([member])
    merges = []
    for run in (run for run in runs if len(run) > 1):
        # An output stays contiguous if the merged axis lies where a long one did.
        kept = max(run) if family.is_adjacent else max(run, key=lambda n: (sizes[n] > 1, n))
        others = frozenset(family.axes[member] for member in run if member != kept)
        merges.append(Merge(family.axes[kept], others))
    return sorted(merges, key=lambda merge: merge.kept)


def _regrouped(layout: Layout, groups: Sequence[tuple[int, ...]], tensor: Node) -> Layout:
    shape, strides = [], []
    for group in groups:
        long = [dim for dim in group if layout.shape[dim] > 1] or group
        shape.append(math.prod(layout.shape[dim] for dim in long))
        strides.append(min((layout.strides[dim] for dim in long), default=0))
    strides = strides if tensor.is_input else dense_strides(shape)
    return layout_of(shape, strides, layout.alignment, tensor.dtype)
