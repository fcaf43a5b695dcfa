"""What each tensor is made from, as far as moving a read through it depends on that."""

from __future__ import annotations

from collections.abc import Iterable

from fuser.ir.graph.operations import Alias, Gather, Reduce, Slice, View, function_of, is_scatter
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.sameness import varying_dims

_MOST_REPEATED = 24  # pointwise operations on inputs that cost less than a trip through memory
_HALOS = range(-8, 9)
_MOST_WITH_INDICES = 96  # and with the arithmetic on indices alone, most of which folds away


class Sources:
    """With `keeps_cuts`, the views and slices of all that is not cheap count as inputs.

    So does such a tensor itself, if several shifts read it.
    """

    def __init__(self, graph: Graph, keeps_cuts: bool = False, cuts: Iterable[Node] = ()) -> None:
        self.given: set[Node] = set()  # in memory: the inputs, and views and slices of them
        self.in_place: set[Node] = set()  # those, and gathers of them
        self.cuts = set(cuts)  # those that count as inputs
        # Few pointwise operations make these from what is given, and from sums and maxima.
        self.cheap: dict[Node, frozenset[Node]] = {}
        self.after_product: set[Node] = set()  # products, and what is pointwise in one
        self.unpacked: set[Node] = set()  # what is made of integer or 8-bit inputs, with no sum
        self._indices: set[Node] = set()  # integers that no input goes into
        self.learnt = graph.live.reached_from(graph.inputs[place] for place in graph.learnt)
        for tensor in graph.live.order:
            is_view = isinstance(tensor.operation, View | Slice)
            if keeps_cuts and is_view and tensor.producers[0] not in self.cheap:
                self.cuts.add(tensor)
            self._add(tensor)
            if keeps_cuts and tensor not in self.cheap and shifts_of(tensor) > 1:
                self.cuts.add(tensor)
                self._add(tensor)

    def _add(self, tensor: Node) -> None:
        operation, producers = tensor.operation, tensor.producers
        is_alias = isinstance(operation, Alias) and not isinstance(operation, Gather)
        is_stored = tensor.is_input or tensor in self.cuts or is_scatter(tensor)
        if is_stored or (is_alias and producers[0] in self.given):
            self.given.add(tensor)
        if tensor in self.given or (isinstance(operation, Alias) and producers[0] in self.in_place):
            self.in_place.add(tensor)
        is_narrow = tensor.dtype.itemsize == 1 or not tensor.dtype.is_floating_point
        follows = not (tensor.reduces or self.unpacked.isdisjoint(producers))
        if follows or (tensor.is_input and is_narrow):
            self.unpacked.add(tensor)
        if not (is_stored or tensor.dtype.is_floating_point) and self._indices >= {*producers}:
            self._indices.add(tensor)
        if is_product(tensor):
            self.after_product.add(tensor)
        elif tensor in self.given or isinstance(operation, Reduce):
            self.cheap[tensor] = frozenset()
        elif all(producer in self.cheap for producer in producers):
            own = frozenset([tensor] if producers and not is_alias else [])
            work = own.union(*(self.cheap[producer] for producer in producers))
            if len(work - self._indices) <= _MOST_REPEATED and len(work) <= _MOST_WITH_INDICES:
                self.cheap[tensor] = work
        elif not self.after_product.isdisjoint(producers):
            self.after_product.add(tensor)

    def is_of_positions(self, index: Node) -> bool:
        """Whether it is a little arithmetic on them, which can be done for any others instead."""
        return index in self._indices and index in self.cheap

    def work_of(self, cheap: Node) -> int:
        return len(self.cheap[cheap] - self._indices)


def is_product(tensor: Node) -> bool:
    return function_of(tensor) == "product"


def is_shift(tensor: Node) -> bool:
    """Whether it is a gather of about as many elements as there are, as a stencil's are."""
    if type(tensor.operation) is not Gather or tensor.ndim != tensor.producers[0].ndim:
        return False
    pairs = zip(tensor.visible(), tensor.producers[0].visible(), strict=True)
    return all((new.extent - old.extent).value in _HALOS for new, old in pairs)


def shifts_of(table: Node) -> int:
    return sum(is_shift(x) and x.producers[0] is table for x in table.consumers)


def sides_of(product: Node) -> tuple[set[int], set[int]]:
    """Its rows and its columns, as visible dimensions. The columns' side has the last of them."""
    a, b = map(varying_dims, product.operation.uses[:2])
    visible = product.visible_dims()
    sides = ({visible.index(dim) for dim in own if dim in visible} for own in (a - b, b - a))
    rows, columns = sorted(sides, key=lambda side: max(side, default=-1))
    return rows, columns


def only_factors(graph: Graph) -> set[Node]:
    """The tensors that only products read, if through aliases."""
    found: set[Node] = set()
    for tensor in reversed(graph.live.order):
        if not tensor.is_output and all(
            is_product(reader) or (reader in found and isinstance(reader.operation, Alias))
            for reader in tensor.consumers
        ):
            found.add(tensor)
    return found
