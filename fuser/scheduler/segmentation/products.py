"""Growing a group from a product, over as much of what follows as a tiled recipe accepts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from fuser.ir.graph.axes import Kind
from fuser.ir.graph.records import Node
from fuser.scheduler.kinds import is_alias, is_product, is_reduction, reindexes, root_of
from fuser.scheduler.segmentation.groups import MOST_MEMBERS, MOST_RECOMPUTED, Cut, Groups
from fuser.scheduler.segmentation.segments import needs_unrounded

_MOST_PRODUCTS = 3  # that follow one another in a group
# Storing the result of a deeper product costs little beside its arithmetic, and less than giving
# whole rows to each block so that it can reduce them.
_DEEP = 512


def grow_from(groups: Groups, product: Node, can_tile: Callable[[Cut], bool]) -> None:
    following = _following(groups, product)
    for end in reversed(list(_good_ends(groups, following))):
        for members, recomputed in _variants(groups, following[:end]):
            mask = sum(groups.of[node].mask for node in members)
            if groups.is_convex(members, mask) and can_tile(groups.cut(members, recomputed, True)):
                group = groups.merge([groups.of[node] for node in members], is_tiled=True)
                group.recomputed = recomputed
                for node in members:
                    for source in recomputed.intersection(groups.reads[node]):
                        groups.reads[node].remove(source)
                        groups.readers[source].remove(node)
                return


def _following(groups: Groups, product: Node) -> list[Node]:
    """The product, then in order those of its descendants that could share its kernel."""
    taken, mask, products = {product: None}, groups.of[product].mask, 1
    dimensions = (d for d in product.space.dimensions if d.kind is Kind.Reduction)
    depth = math.prod(groups.call.size(groups.graph, d.extent) for d in dimensions)
    waiting = {groups.place[node]: node for node in groups.readers[product]}
    while waiting:
        node = waiting.pop(min(waiting))
        group = groups.of[node]
        if group.is_tiled or (is_reduction(node) and depth > _DEEP):
            continue
        if not groups.is_convex([node], mask) or _reshapes(node, taken):
            continue
        products += is_product(node)
        if products > _MOST_PRODUCTS or len(taken) >= MOST_MEMBERS:
            break
        taken[node], mask = None, mask | group.mask
        waiting |= {groups.place[reader]: reader for reader in groups.readers[node]}
    return list(taken)


def _reshapes(node: Node, members: Iterable[Node]) -> bool:
    """Whether it reads one of the members through a view, a slice or a gather."""
    for tensor in node.producers:
        found = reindexes(node)
        while is_alias(tensor):
            tensor, found = tensor.producers[0], found or reindexes(tensor)
        if found and tensor in members:
            return True
    return False


def _good_ends(groups: Groups, following: Sequence[Node]) -> Iterator[int]:
    """Between one reduction and the next, the end that stores the fewest bytes."""
    starts = [place for place, node in enumerate(following) if is_reduction(node)]
    weights = {node: groups.elements(node) for node in following}

    def stored_bytes(end: int) -> int:
        total = 0
        for node in groups.stored(following[:end]):
            is_wide = any(needs_unrounded(reader, node) for reader in groups.readers[node])
            total += weights[node] * (4 if is_wide else node.dtype.itemsize)
        return total

    for start, stop in zip(starts, [*starts[1:], len(following)], strict=True):
        best = min(range(stop, start, -1), key=stored_bytes)
        yield from [1, best] if best > 1 == start + 1 else [best]


def _variants(groups: Groups, core: Sequence[Node]) -> Iterator[tuple[list[Node], set[Node]]]:
    """The core with what else it might compute, from most to least: members, and copies."""
    seen = []
    for members in (_with_siblings(groups, core), list(core)):
        for prologues in (True, False):
            readers = [node for node in members if prologues or not is_product(node)]
            sources = {source for node in readers for source in groups.reads[node]}
            cones = (groups.cones.get(source, ()) for source in sources.difference(members))
            variant = members, set[Node]().union(*cones)
            if variant not in seen:
                seen.append(variant)
                yield variant
    if (list(core), set()) not in seen:
        yield list(core), set()


def _with_siblings(groups: Groups, core: Sequence[Node]) -> list[Node]:
    """Adds the products that share an operand with one of the core's, and feed only it."""
    members = dict.fromkeys(core)
    shared = {root_of(t) for node in core if is_product(node) for t in node.producers}
    for node in core:
        for source in groups.reads[node]:
            side, pending = dict[Node, None](), [source]
            while pending and len(side) <= MOST_RECOMPUTED:
                t = pending.pop()
                if not (t in members or t in side or t in groups.cones):
                    side[t] = None
                    pending += [] if is_reduction(t) else groups.reads[t]
            fits = all(
                not (groups.of[t].is_tiled or t in groups.results)
                and all(r in side or r in members for r in groups.readers[t])
                and (not is_reduction(t) or not shared.isdisjoint(map(root_of, t.producers)))
                for t in side
            )
            if fits and not pending and not is_product(node):
                members |= side
    return list(members)
