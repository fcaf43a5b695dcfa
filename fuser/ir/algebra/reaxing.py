"""A graph with some of its axes merged, or with one more, over the same memory."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser.ir.algebra.rearranging import aligned
from fuser.ir.graph.arguments import add_input
from fuser.ir.graph.axes import Dimension
from fuser.ir.graph.operations import Alias, Extent, Input, Iota, Slice, View
from fuser.ir.graph.records import Graph, Node, Operation, Use
from fuser.ir.graph.sameness import Axes
from fuser.ir.index.expr import MAX_EXTENT, Expr, product_of, variable

NEW = -1  # in a list of a tensor's old dimensions, the added one


class Merge(NamedTuple):
    """Axes that every tensor has all or none of. One takes the others' elements too."""

    kept: int
    others: frozenset[int]
    is_shortened: bool = False  # so that its extent is a new symbol, even if it was fixed


def reaxed(
    graph: Graph, axes: Axes, merges: Sequence[Merge], sources: Collection[Node]
) -> tuple[Graph, dict[Node, list[tuple[int, ...]]]]:
    """With these merges, and a new first dimension in the sources and all that depends on them.

    Also gives, for each old argument, the visible dimensions that went into each new one.
    """
    builder = _Builder(graph, axes, merges, graph.live.reached_from(sources))
    for tensor in axes.of:
        builder.add(tensor)
    twin = builder.twin
    twin.set_outputs(builder.twins[output] for output in graph.outputs)
    for a, b, context in graph.constraints:
        a, b = graph.resolve(a), graph.resolve(b)
        if (a.variables | b.variables).issubset(twin.symbols):
            twin.constraints.append((a, b, context))
    return twin, {tensor: builder.groups(tensor) for tensor in (*graph.inputs, *graph.outputs)}


class _Builder:
    def __init__(self, graph: Graph, axes: Axes, merges: Sequence[Merge], wider: set[Node]) -> None:
        self.graph, self.axes, self.twin = graph, axes, Graph(graph.name)
        self.twins: dict[Node, Node] = {}
        self.members: dict[int | None, set[int]] = {m.kept: {m.kept, *m.others} for m in merges}
        gone = {axis for merge in merges for axis in merge.others}
        self.dims = {  # the old logical dimension in the place of each new one
            tensor: ([NEW] if tensor in wider else [])
            + [dim for dim, axis in enumerate(own) if axis not in gone]
            for tensor, own in axes.of.items()
        }
        self.names = {symbol.name for symbol in graph.symbols}
        self.added = Dimension(self._symbol())
        self.extents: dict[int | None, Expr] = {  # of the merged axes
            merge.kept: self._symbol() for merge in merges if merge.is_shortened
        }

    def _symbol(self) -> Expr:
        name = f"folded{len(self.names)}"
        while name in self.names:
            name += "_"
        self.names.add(name)
        return variable(name, MAX_EXTENT + 1).expr

    def _dimension(self, tensor: Node, dim: int) -> Dimension:
        if dim == NEW:
            return self.added
        dimensions, own = tensor.space.dimensions, self.axes.of[tensor]
        if (axis := own[dim]) not in self.members:
            return dimensions[dim]
        if axis not in self.extents:
            extent = product_of(dimensions[own.index(each)].extent for each in self.members[axis])
            self.extents[axis] = self._symbol() if extent.value is None else extent
        return replace(dimensions[dim], extent=self.extents[axis])

    def _visible(self, tensor: Node) -> list[int]:
        """For each new visible dimension, the old visible one in its place."""
        old = tensor.visible_dims()
        return [NEW if d == NEW else old.index(d) for d in self.dims[tensor] if d in (NEW, *old)]

    def groups(self, tensor: Node) -> list[tuple[int, ...]]:
        own = [self.axes.of[tensor][dim] for dim in tensor.visible_dims()]

        def group(dim: int) -> tuple[int, ...]:
            members = self.members.get(own[dim])
            return tuple(sorted(map(own.index, members))) if members else (dim,)

        return [() if dim == NEW else group(dim) for dim in self._visible(tensor)]

    def add(self, tensor: Node) -> None:
        dimensions = [self._dimension(tensor, dim) for dim in self.dims[tensor]]
        if isinstance(tensor.operation, Input):
            extents = [dimension.extent for dimension in dimensions]
            twin = add_input(self.twin, extents, tensor.dtype, tensor.name, tensor.operation.passed)
        else:
            twin = self.twin.add(self._operation(tensor), dimensions, tensor.dtype, tensor.name)
        twin.origin, twin.is_named = tensor.origin, tensor.is_named
        self.twins[tensor] = twin

    def _operation(self, tensor: Node) -> Operation:
        places: dict[int | None, int] = {old: new for new, old in enumerate(self.dims[tensor])}

        def moved(use: Use) -> Use:
            olds = (NEW if dim == NEW else use.dims[dim] for dim in self._visible(use.tensor))
            new = Use(self.twins[use.tensor], tuple(map(places.get, olds)))
            is_aligned = new == new.tensor.as_operand(len(places) - new.tensor.ndim)
            is_lenient = isinstance(tensor.operation, Alias)  # the rewrites rely on the others
            return new if is_aligned or is_lenient else aligned(new, len(places))

        operands = tuple(moved(x) if isinstance(x, Use) else x for x in tensor.operation.operands)
        match operation := replace(tensor.operation, operands=operands):
            case Iota(dim=dim):
                return replace(operation, dim=places[dim])
            case Extent(extent=extent):
                return replace(operation, extent=self.graph.resolve(extent))
            case Slice(dim=dim, start=start):
                return replace(operation, dim=places[dim], start=self.graph.resolve(start))
            case View(operands=(Use(source),), groups=groups) if NEW in places:
                shifted = ((tuple(d + 1 for d in a), tuple(d + 1 for d in b)) for a, b in groups)
                whole = Use(source, (None,) * source.ndim)
                return replace(operation, operands=(whole,), groups=(((0,), (0,)), *shifted))
        return operation
