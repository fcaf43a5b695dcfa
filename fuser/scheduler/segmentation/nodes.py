"""The tensors of a fusion that could be stored between two kernels, and who reads each.

Aliases are no nodes, and nor is arithmetic on scalars: each reader copies them.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.operations import Gather, Pointwise, Reduce, Segment, Span
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.graph.segments import is_joined
from fuser.scheduler.call import Call
from fuser.scheduler.kinds import (
    is_alias,
    is_index,
    is_product,
    is_reduction,
    rank_of,
    reindexes,
    root_of,
)
from fuser.scheduler.segmentation.segments import Value, needs_unrounded
from fuser.scheduler.threaded.frames import MAX_TENSORS, addresses_of

MOST_MEMBERS = MAX_TENSORS // 2  # which leaves room for their aliases and copies
MOST_PRODUCTS = 6  # in one kernel
MOST_RECOMPUTED = 24  # operations on the inputs that a kernel repeats for itself


@dataclass(frozen=True)
class Cut:
    """What one kernel computes, producers first, and what it stores."""

    tensors: tuple[Node, ...]
    outputs: tuple[Value, ...]
    is_tiled: bool


class Nodes:
    """Sets of nodes are also kept as integers, with a bit for each place in the order."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.place, self.formulas = graph, graph.live.place, formulas_of(graph)
        self.copied: set[Node] = set()  # by every reader
        self.behind: dict[Node, list[Node]] = {}  # the copied segments that each tensor reads
        self.cones: dict[Node, set[Node]] = {}  # of those that are pointwise in the inputs
        self.reads: dict[Node, list[Node]] = {}  # of every node, in order
        self.reshapes: dict[Node, set[Node]] = {}  # what it reads through a view, slice or gather
        self.addresses: dict[Node, set[Node]] = {}
        self.readers: dict[Node, int] = {}
        self.above: dict[Node, int] = {}  # itself, and all nodes and inputs that it depends on
        self.block_scales = _block_scales(graph)
        for tensor in self.place:
            if not (tensor.is_input or is_alias(tensor)):
                self._add(tensor)
        self.products = [node for node in self.reads if is_product(node)]

    def _add(self, tensor: Node) -> None:
        roots = list(dict.fromkeys(map(root_of, tensor.producers)))
        computed = [root for root in roots if not root.is_input]
        self.behind[tensor] = [x for root in roots if root in self.copied for x in self._and(root)]
        if isinstance(tensor.operation, Segment | Span) and not tensor.is_output:
            self.copied.add(tensor)  # so that no padding is stored
            self.cones[tensor] = {tensor}
            return
        if type(tensor.operation) is Gather and tensor.dtype.is_floating_point:
            computed = [x for x in computed if x is not roots[0]]  # a table lies in memory anyway
        if not is_reduction(tensor) and all(root in self.cones for root in computed):
            cone = {tensor}.union(*(self.cones[root] for root in computed))
            if len(cone) <= MOST_RECOMPUTED or len(cone) <= _most_repeated(tensor, cone):
                self.cones[tensor] = cone
        if tensor in self.block_scales and tensor not in self.cones:  # its table is in memory
            self.cones[tensor] = {tensor}.union(
                *(self.cones[x] for x in computed if x in self.block_scales)
            )
        is_scalar = not tensor.ndim and isinstance(tensor.operation, Pointwise)
        is_small = is_scalar and tensor in self.cones and self.copied.issuperset(computed)
        if (is_index(tensor) or is_small) and not tensor.is_output:
            self.copied.add(tensor)
            return
        cut_up = [root_of(t) for reader in self.behind[tensor] for t in reader.producers]
        roots = list(dict.fromkeys([*roots, *cut_up]))
        computed = [root for root in roots if not root.is_input]
        self.addresses[tensor] = own = addresses_of(tensor, self.formulas)
        self.reads[tensor] = [
            root for root in computed if root not in self.copied and root not in own
        ]
        self.reshapes[tensor] = {
            root_of(t) for t in tensor.producers if reindexes(tensor) or _is_reindexed(t)
        }.union(cut_up, filter(is_joined, roots))
        self.readers[tensor] = 0
        self.above[tensor] = self.bits(
            [tensor, *(root for root in roots if root.is_input and root.ndim)]
        )
        for source in self.reads[tensor]:
            self.above[tensor] |= self.above[source]
            self.readers[source] |= self.bits([tensor])

    def _and(self, copied: Node) -> list[Node]:
        is_segment = isinstance(copied.operation, Segment | Span)
        return [copied, *self.behind[copied]] if is_segment else []

    def bits(self, tensors: Iterable[Node]) -> int:
        found = 0
        for tensor in tensors:
            found |= 1 << self.place[tensor]
        return found

    def all_above(self, nodes: Iterable[Node]) -> int:
        found = 0
        for node in nodes:
            found |= self.above[node]
        return found

    def upstream(
        self, roots: Iterable[Node], admits: Callable[[Node, dict[Node, None]], bool]
    ) -> dict[Node, None]:
        """The roots and, latest first, what they read, as far as `admits` lets it join them."""
        members, wanted = dict[Node, None](), set(roots)
        pending, reshaped = [-self.place[root] for root in wanted], set[Node]()
        seen, order = set(wanted), self.graph.live.order
        heapq.heapify(pending)
        while pending:
            node = order[-heapq.heappop(pending)]
            has_room = len(members) < MOST_MEMBERS
            if node in wanted or (has_room and node not in reshaped and admits(node, members)):
                members[node] = None
                reshaped |= self.reshapes[node]
                for source in self.reads[node]:
                    if source not in seen:
                        seen.add(source)
                        heapq.heappush(pending, -self.place[source])
        return members

    def closure(self, roots: Iterable[Node], stops: Collection[Node] = ()) -> set[Node]:
        """All the nodes that the roots need, once the stops are in memory."""
        found, pending = set[Node](), list(roots)
        while pending:
            if (node := pending.pop()) not in found and node not in stops:
                found.add(node)
                pending += self.reads[node]
        return found

    def sources(self, members: Collection[Node]) -> list[Node]:
        """The nodes that they read from memory, latest first."""
        found = {source for node in members for source in self.reads[node] if source not in members}
        return sorted(found, key=self.place.__getitem__, reverse=True)

    def nearest_products(self, readers: list[Node]) -> list[Node]:
        between = self.upstream(readers, lambda node, _: not is_product(node))
        reshaped = set().union(*(self.reshapes[node] for node in between))
        return [n for n in self.sources(between) if is_product(n) and n not in reshaped]

    def values_read(self, members: Collection[Node]) -> set[Value]:
        return {
            Value(root, needs_unrounded(reader, operand))
            for node in members
            for reader in (node, *self.behind[node])
            for operand in reader.producers
            if (root := root_of(operand)) in self.reads[node] and root not in members
        }

    def contents(self, members: Iterable[Node]) -> list[Node]:
        """The members with what is copied for them, and the aliases between those."""
        inside = set(members)
        inside.update(*(self.addresses[node] for node in list(inside)))
        pending = list(inside)
        while pending:
            for source in pending.pop().producers:
                root = root_of(source)
                if source not in inside and (root in inside or root in self.copied):
                    inside.add(source)
                    pending.append(source)
        return sorted(inside, key=self.place.__getitem__)

    def cut(self, members: Iterable[Node], outputs: Iterable[Value], is_tiled: bool) -> Cut:
        in_order = sorted(outputs, key=lambda x: (self.place[x.tensor], x.is_unrounded))
        return Cut(tuple(self.contents(members)), tuple(in_order), is_tiled)


def _most_repeated(tensor: Node, cone: set[Node]) -> int:
    """More of arithmetic on indices, and of work on pairs, whose result would dwarf its inputs."""
    if not any(t.dtype.is_floating_point and t.ndim for t in cone):
        return MOST_MEMBERS
    read = (x for t in cone for x in t.producers if root_of(x) not in cone)
    is_of_pairs = rank_of(tensor) > max(map(rank_of, read), default=0)
    return 3 * MOST_RECOMPUTED if is_of_pairs else MOST_RECOMPUTED


def sides_of(product: Node, call: Call) -> list[int]:
    """The longest dimension that each operand has and the other lacks."""
    a, b = map(varying_dims, product.operation.uses[:2])
    extents = [call.size(product.graph, d.extent) for d in product.space.dimensions]
    return [max((extents[dim] for dim in own), default=1) for own in (a - b, b - a)]


def _block_scales(graph: Graph) -> set[Node]:
    """The gathers that spread a product's scales over their blocks, and are never worth storing."""
    operations = (t.operation for t in graph.live.order if isinstance(t.operation, Reduce))
    found = set()
    for use in (use for operation in operations for use in operation.scales):
        tensor = root_of(use.tensor)
        while isinstance(tensor.operation, Gather):
            found.add(tensor)
            tensor = root_of(tensor.producers[0])
    return found


def _is_reindexed(operand: Node) -> bool:
    while is_alias(operand):
        if reindexes(operand):
            return True
        operand = operand.producers[0]
    return False
