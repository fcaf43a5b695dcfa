"""A fusion's nodes, in groups that can be merged as long as they could still run in some order.

Aliases are no nodes, and nor is arithmetic on scalars: each reader copies them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import networkx

from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.operations import Pointwise
from fuser.ir.graph.records import Graph, Node
from fuser.scheduler.call import Call
from fuser.scheduler.frames import MAX_TENSORS, addresses_of
from fuser.scheduler.kinds import is_alias, is_index, is_reduction, root_of
from fuser.scheduler.segmentation.segments import Value, needs_unrounded

MOST_MEMBERS = MAX_TENSORS // 2  # which leaves room for their aliases and copies
MOST_RECOMPUTED = 24  # operations on the inputs that a product's kernel repeats for itself


@dataclass(frozen=True)
class Cut:
    """What one kernel computes, producers first, and what it stores."""

    tensors: tuple[Node, ...]
    outputs: tuple[Value, ...]
    is_tiled: bool


@dataclass(eq=False)
class Group:
    members: list[Node]
    mask: int  # a bit for each member
    above: int  # the masks of all the groups that must run before it
    is_plain: bool  # all members are plain, and of one shape
    is_tiled: bool = False
    recomputed: set[Node] = field(default_factory=set)  # nodes of others that it repeats


def _is_plain(node: Node) -> bool:
    """Whether it is pointwise, and reads all that is computed directly and in its own shape."""

    def fits(source: Node) -> bool:
        if not root_of(source).is_input:
            return source.shape == node.shape and isinstance(source.operation, Pointwise)
        pairs = zip(reversed(source.shape), reversed(node.shape), strict=False)
        return all(theirs in (1, mine) for theirs, mine in pairs)

    is_pointwise = isinstance(node.operation, Pointwise) and any(n != 1 for n in node.shape)
    return is_pointwise and all(map(fits, node.producers))


class Groups:
    """At first, each node is a group of its own."""

    def __init__(self, graph: Graph, call: Call) -> None:
        self.graph, self.call, self.results = graph, call, set(graph.outputs)
        self.place = graph.live.place
        self.formulas = formulas_of(graph)
        self.copied: set[Node] = set()  # by every reader
        self.cones: dict[Node, set[Node]] = {}  # of those that are pointwise in the inputs
        self.nodes: list[Node] = []
        self.operands: dict[Node, list[Node]] = {}  # aliases looked through
        for tensor in self.place:
            if not (tensor.is_input or is_alias(tensor)):
                self._classify(tensor)
        self.reads = {node: self._nodes_read_by(node) for node in self.nodes}
        self.readers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        self.of: dict[Node, Group] = {}
        for node in self.nodes:
            above = 0
            for source in self.reads[node]:
                self.readers[source].append(node)
                above |= self.of[source].mask | self.of[source].above
            self.of[node] = Group([node], 1 << self.place[node], above, _is_plain(node))

    def _classify(self, tensor: Node) -> None:
        roots = [root for root in map(root_of, tensor.producers) if not root.is_input]
        self.operands[tensor] = roots
        if not is_reduction(tensor) and all(root in self.cones for root in roots):
            cone = {tensor}.union(*(self.cones[root] for root in roots))
            is_cheap = not any(t.dtype.is_floating_point for t in cone)
            if len(cone) <= (MOST_MEMBERS if is_cheap else MOST_RECOMPUTED):
                self.cones[tensor] = cone
        is_scalar = not tensor.ndim and isinstance(tensor.operation, Pointwise)
        is_small = is_scalar and tensor in self.cones and self.copied.issuperset(roots)
        if (is_index(tensor) or is_small) and tensor not in self.results:
            self.copied.add(tensor)
        else:
            self.nodes.append(tensor)

    def addresses(self, node: Node) -> set[Node]:
        return addresses_of(node, self.formulas)

    def _nodes_read_by(self, node: Node) -> list[Node]:
        own = self.addresses(node)
        return [
            t for t in dict.fromkeys(self.operands[node]) if t not in self.copied and t not in own
        ]

    def elements(self, tensor: Node) -> int:
        return math.prod(self.call.size(self.graph, d.extent) for d in tensor.visible())

    def is_convex(self, members: Iterable[Node], mask: int) -> bool:
        """Whether no path leaves these nodes and comes back to them."""
        outside = (self.of[source] for node in members for source in self.reads[node])
        return not any(group.above & mask for group in outside if not group.mask & mask)

    def merge(self, parts: Sequence[Group], is_tiled: bool = False) -> Group:
        mask = above = 0
        for part in parts:
            mask, above = mask | part.mask, above | part.above
        members = [node for part in parts for node in part.members]
        is_plain = all(p.is_plain and p.members[0].shape == members[0].shape for p in parts)
        whole = Group(members, mask, above & ~mask, is_plain, is_tiled)
        self.of |= dict.fromkeys(members, whole)
        pending = [whole]
        while pending:  # where a group has these bits already, so has all that follows it
            readers = (reader for node in pending.pop().members for reader in self.readers[node])
            for group in {self.of[reader] for reader in readers}:
                if group is not whole and (above | mask) & ~group.above:
                    group.above |= above | mask
                    pending.append(group)
        return whole

    def contents(self, members: Iterable[Node]) -> list[Node]:
        """The members with what is copied for them, and the aliases between those."""
        inside = set(members)
        inside.update(tensor for node in list(inside) for tensor in self.addresses(node))
        pending = list(inside)
        while pending:
            for source in pending.pop().producers:
                root = root_of(source)
                if source not in inside and (root in inside or root in self.copied):
                    inside.add(source)
                    pending.append(source)
        return sorted(inside, key=self.place.__getitem__)

    def stored(self, members: Iterable[Node]) -> list[Node]:
        inside = dict.fromkeys(members)
        return [
            node
            for node in inside
            if node in self.results or any(reader not in inside for reader in self.readers[node])
        ]

    def cut(self, members: Sequence[Node], recomputed: Iterable[Node], is_tiled: bool) -> Cut:
        values, inside = [], set(members)
        for node in sorted(self.stored(members), key=self.place.__getitem__):
            forms = {False} if node in self.results else set()
            for reader in self.readers[node]:
                operands = (t for t in reader.producers if root_of(t) is node)
                forms |= {needs_unrounded(reader, t) for t in operands if reader not in inside}
            values += [Value(node, is_unrounded) for is_unrounded in sorted(forms)]
        return Cut(tuple(self.contents([*members, *recomputed])), tuple(values), is_tiled)

    def cuts(self) -> list[Cut]:
        order = networkx.DiGraph()
        for node in self.nodes:
            order.add_node(group := self.of[node])
            sources = (self.of[source] for source in self.reads[node])
            order.add_edges_from((source, group) for source in sources if source is not group)
        groups = networkx.lexicographical_topological_sort(order, key=lambda group: group.mask)
        return [self.cut(g.members, g.recomputed, g.is_tiled) for g in groups]

    def drop_unread(self) -> None:
        """Forget the nodes that all their readers now compute for themselves."""
        for node in reversed(self.nodes):
            if not self.readers[node] and node not in self.results:
                del self.readers[node]
                for source in self.reads[node]:
                    self.readers[source].remove(node)
        self.nodes = list(self.readers)
