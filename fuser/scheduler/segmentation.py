"""Cutting a fusion into groups of tensors that can each be one kernel.

Products go first, the one with the largest result before the others, since that is the result
most worth keeping on chip. Each takes as much of what follows it as a tensor-core recipe accepts.
Every other tensor then joins its producers' groups, and its siblings', while they have a frame.

Aliases belong to no group, and nor does arithmetic on scalars: each reader copies them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import networkx

from fuser.ir.axes import Kind
from fuser.ir.formulas import formulas_of
from fuser.ir.fusion import Fusion
from fuser.ir.operations import Pointwise
from fuser.ir.tensor import Tensor
from fuser.scheduler.call import Call
from fuser.scheduler.frames import MAX_TENSORS, addresses_of, frame_of
from fuser.scheduler.kinds import is_alias, is_index, is_product, is_reduction, reindexes, root_of
from fuser.scheduler.segments import Value, needs_unrounded

_MOST_PRODUCTS = 3  # that follow one another in a group
# Storing the result of a deeper product costs little beside its arithmetic, and less than giving
# whole rows to each block so that it can reduce them.
_DEEP = 512
_SIBLINGS = 3  # earlier readers of a tensor that each reader tries to join
_MOST_RECOMPUTED = 24  # operations on the inputs that a product's kernel repeats for itself


@dataclass(frozen=True)
class Cut:
    """What one kernel computes, producers first, and what it stores."""

    tensors: tuple[Tensor, ...]
    outputs: tuple[Value, ...]
    is_tiled: bool


@dataclass(eq=False)
class _Group:
    members: list[Tensor]
    mask: int  # a bit for each member
    above: int  # the masks of all the groups that must run before it
    is_tiled: bool = False


def segment(fusion: Fusion, call: Call, can_tile: Callable[[Cut], bool], merges: bool) -> list[Cut]:
    """The kernels in an order in which they can run. No output may be an alias or an input."""
    segmenter = _Segmenter(fusion, call)
    if len(segmenter.nodes) <= MAX_TENSORS and any(map(is_product, segmenter.nodes)):
        whole = segmenter.cut(segmenter.nodes, (), is_tiled=True)
        if can_tile(whole):
            return [whole]
    for product in sorted(
        filter(is_product, segmenter.nodes), key=segmenter.elements, reverse=True
    ):
        if not segmenter.groups[product].is_tiled:
            segmenter.grow_from(product, can_tile)
    segmenter.drop_unread()
    if merges:
        segmenter.join_producers()
        segmenter.join_siblings()
    return segmenter.cuts()


class _Segmenter:
    def __init__(self, fusion: Fusion, call: Call) -> None:
        self.fusion, self.call, self.results = fusion, call, set(fusion.outputs)
        self.place = {tensor: number for number, tensor in enumerate(fusion._live.order)}
        self.formulas = formulas_of(fusion)
        self.copied: set[Tensor] = set()  # by every reader
        self.cones: dict[Tensor, set[Tensor]] = {}  # of those that are pointwise in the inputs
        self.nodes: list[Tensor] = []
        self.operands: dict[Tensor, list[Tensor]] = {}  # aliases looked through
        for tensor in self.place:
            if not (tensor.is_input or is_alias(tensor)):
                self.classify(tensor)
        self.reads = {node: self.nodes_read_by(node) for node in self.nodes}
        self.readers: dict[Tensor, list[Tensor]] = {node: [] for node in self.nodes}
        self.groups: dict[Tensor, _Group] = {}
        for node in self.nodes:
            above = 0
            for source in self.reads[node]:
                self.readers[source].append(node)
                above |= self.groups[source].mask | self.groups[source].above
            self.groups[node] = _Group([node], 1 << self.place[node], above)
        self.recomputed: dict[_Group, set[Tensor]] = {}

    def classify(self, tensor: Tensor) -> None:
        roots = [root for root in map(root_of, tensor.producers) if not root.is_input]
        self.operands[tensor] = roots
        if not is_reduction(tensor) and all(root in self.cones for root in roots):
            cone = {tensor}.union(*(self.cones[root] for root in roots))
            is_cheap = not any(t.dtype.is_floating_point for t in cone)
            if len(cone) <= (MAX_TENSORS // 2 if is_cheap else _MOST_RECOMPUTED):
                self.cones[tensor] = cone
        is_scalar = not tensor.ndim and isinstance(tensor._operation, Pointwise)
        is_small = is_scalar and tensor in self.cones and self.copied.issuperset(roots)
        if (is_index(tensor) or is_small) and tensor not in self.results:
            self.copied.add(tensor)
        else:
            self.nodes.append(tensor)

    def addresses(self, node: Tensor) -> set[Tensor]:
        return addresses_of(node, self.formulas)

    def nodes_read_by(self, node: Tensor) -> list[Tensor]:
        own = self.addresses(node)
        return [
            t for t in dict.fromkeys(self.operands[node]) if t not in self.copied and t not in own
        ]

    def elements(self, tensor: Tensor) -> int:
        return math.prod(self.call.size(self.fusion, d.extent) for d in tensor._visible())

    # ---- Groups ----

    def is_convex(self, members: Iterable[Tensor], mask: int) -> bool:
        """Whether no path leaves these nodes and comes back to them."""
        outside = (self.groups[source] for node in members for source in self.reads[node])
        return not any(group.above & mask for group in outside if not group.mask & mask)

    def merge(self, parts: Sequence[_Group], is_tiled: bool = False) -> _Group:
        mask = above = 0
        for part in parts:
            mask, above = mask | part.mask, above | part.above
        members = [node for part in parts for node in part.members]
        whole = _Group(members, mask, above & ~mask, is_tiled)
        self.groups |= dict.fromkeys(members, whole)
        pending = [whole]
        while pending:  # where a group has these bits already, so has all that follows it
            for group in {
                self.groups[r] for node in pending.pop().members for r in self.readers[node]
            }:
                if group is not whole and (above | mask) & ~group.above:
                    group.above |= above | mask
                    pending.append(group)
        return whole

    def contents(self, members: Iterable[Tensor]) -> list[Tensor]:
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

    def stored(self, members: Iterable[Tensor]) -> list[Tensor]:
        inside = dict.fromkeys(members)
        return [
            node
            for node in inside
            if node in self.results or any(reader not in inside for reader in self.readers[node])
        ]

    def cut(self, members: Sequence[Tensor], recomputed: Iterable[Tensor], is_tiled: bool) -> Cut:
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
            order.add_node(group := self.groups[node])
            sources = (self.groups[source] for source in self.reads[node])
            order.add_edges_from((source, group) for source in sources if source is not group)
        groups = networkx.lexicographical_topological_sort(order, key=lambda group: group.mask)
        return [self.cut(g.members, self.recomputed.get(g, ()), g.is_tiled) for g in groups]

    # ---- Products ----

    def grow_from(self, product: Tensor, can_tile: Callable[[Cut], bool]) -> None:
        following = self.following(product)
        for end in reversed(list(self.good_ends(following))):
            for members, recomputed in self.variants(following[:end]):
                mask = sum(self.groups[node].mask for node in members)
                if self.is_convex(members, mask) and can_tile(self.cut(members, recomputed, True)):
                    group = self.merge([self.groups[node] for node in members], is_tiled=True)
                    self.recomputed[group] = recomputed
                    for node in members:
                        for source in recomputed.intersection(self.reads[node]):
                            self.reads[node].remove(source)
                            self.readers[source].remove(node)
                    return

    def following(self, product: Tensor) -> list[Tensor]:
        """The product, then in order those of its descendants that could share its kernel."""
        taken, mask, products = {product: None}, self.groups[product].mask, 1
        dimensions = (d for d in product._space.dimensions if d.kind is Kind.Reduction)
        depth = math.prod(self.call.size(self.fusion, d.extent) for d in dimensions)
        waiting = {self.place[node]: node for node in self.readers[product]}
        while waiting:
            node = waiting.pop(min(waiting))
            group = self.groups[node]
            if group.is_tiled or (is_reduction(node) and depth > _DEEP):
                continue
            if not self.is_convex([node], mask) or self.reshapes(node, taken):
                continue
            products += is_product(node)
            if products > _MOST_PRODUCTS or len(taken) >= MAX_TENSORS // 2:
                break
            taken[node], mask = None, mask | group.mask
            waiting |= {self.place[reader]: reader for reader in self.readers[node]}
        return list(taken)

    def reshapes(self, node: Tensor, members: Iterable[Tensor]) -> bool:
        """Whether it reads one of the members through a view, a slice or a gather."""
        for tensor in node.producers:
            found = reindexes(node)
            while is_alias(tensor):
                tensor, found = tensor.producers[0], found or reindexes(tensor)
            if found and tensor in members:
                return True
        return False

    def good_ends(self, following: Sequence[Tensor]) -> Iterator[int]:
        """Between one reduction and the next, the end that stores the fewest bytes."""
        starts = [place for place, node in enumerate(following) if is_reduction(node)]
        weights = {node: self.elements(node) for node in following}

        def stored_bytes(end: int) -> int:
            total = 0
            for node in self.stored(following[:end]):
                is_wide = any(needs_unrounded(reader, node) for reader in self.readers[node])
                total += weights[node] * (4 if is_wide else node.dtype.itemsize)
            return total

        for start, stop in zip(starts, [*starts[1:], len(following)], strict=True):
            best = min(range(stop, start, -1), key=stored_bytes)
            yield from [1, best] if best > 1 == start + 1 else [best]

    def variants(self, core: Sequence[Tensor]) -> Iterator[tuple[list[Tensor], set[Tensor]]]:
        """The core with what else it might compute, from most to least: members, and copies."""
        seen = []
        for members in (self.with_siblings(core), list(core)):
            for prologues in (True, False):
                readers = [node for node in members if prologues or not is_product(node)]
                sources = {source for node in readers for source in self.reads[node]}
                cones = (self.cones.get(source, ()) for source in sources.difference(members))
                variant = members, set[Tensor]().union(*cones)
                if variant not in seen:
                    seen.append(variant)
                    yield variant
        if (list(core), set()) not in seen:
            yield list(core), set()

    def with_siblings(self, core: Sequence[Tensor]) -> list[Tensor]:
        """Adds the products that share an operand with one of the core's, and feed only it."""
        members = dict.fromkeys(core)
        shared = {root_of(t) for node in core if is_product(node) for t in node.producers}
        for node in core:
            for source in self.reads[node]:
                side, pending = dict[Tensor, None](), [source]
                while pending and len(side) <= _MOST_RECOMPUTED:
                    if (
                        (t := pending.pop()) not in members
                        and t not in side
                        and t not in self.cones
                    ):
                        side[t] = None
                        pending += [] if is_reduction(t) else self.reads[t]
                fits = all(
                    not (self.groups[t].is_tiled or t in self.results)
                    and all(r in side or r in members for r in self.readers[t])
                    and (not is_reduction(t) or not shared.isdisjoint(map(root_of, t.producers)))
                    for t in side
                )
                if fits and not pending and not is_product(node):
                    members |= side
        return list(members)

    # ---- The rest ----

    def drop_unread(self) -> None:
        """Forget the nodes that all their readers now compute for themselves."""
        for node in reversed(self.nodes):
            if not self.readers[node] and node not in self.results:
                del self.readers[node]
                for source in self.reads[node]:
                    self.readers[source].remove(node)
        self.nodes = list(self.readers)

    def join_producers(self) -> None:
        for node in self.nodes:
            for source in sorted(self.reads[node], key=self.place.__getitem__, reverse=True):
                self.join(self.groups[source], self.groups[node])

    def join_siblings(self) -> None:
        """Groups that read one tensor can read it once."""
        latest: dict[Tensor, list[Tensor]] = {}
        for node in self.nodes:
            for source in node.producers:
                for sibling in latest.setdefault(source, [])[-_SIBLINGS:]:
                    self.join(self.groups[sibling], self.groups[node])
                latest[source].append(node)

    def join(self, theirs: _Group, mine: _Group) -> None:
        if mine is theirs or mine.is_tiled or theirs.is_tiled:
            return
        members = [*theirs.members, *mine.members]
        if len(members) > MAX_TENSORS // 2 or not self.is_convex(members, mine.mask | theirs.mask):
            return
        if self.plainly_fits(mine, theirs) or self.has_frame(members):
            self.merge([theirs, mine])

    def plainly_fits(self, mine: _Group, theirs: _Group) -> bool:
        """One pointwise operation on members of its own shape, and numbers, changes no frame."""
        node = mine.members[0]
        return (
            len(mine.members) == 1
            and isinstance(node._operation, Pointwise)
            and all(self.groups.get(t) is theirs and t.shape == node.shape for t in node.producers)
        )

    def has_frame(self, members: Sequence[Tensor]) -> bool:
        addresses = {tensor for node in members for tensor in self.addresses(node)}
        computed = [
            tensor
            for tensor in self.contents(members)
            if not is_index(root_of(tensor)) and root_of(tensor) not in addresses
        ]
        stored = self.stored(members)
        frame = frame_of(computed, stored) if set(stored) <= set(computed) else None
        return frame is not None and not frame.starves(self.call)
