"""A frame: one list of dimensions that all the tensors of a kernel lie along.

For y = x / sum(x, 1, keepdim=True) * w, the frame is the sum's [rows, columns]:

    x, y: (0, 1)      sum: (0, 1), reducing 1      w: (1,)

Tensors that have a frame can share their loops, so they can be one kernel without tensor cores.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fuser.ir.graph.axes import Dimension, Kind
from fuser.ir.graph.operations import Alias, Gather
from fuser.ir.graph.records import Node
from fuser.scheduler.call import Call
from fuser.scheduler.kinds import is_index, is_reduction, rank_of, reindexes, root_of

MAX_TENSORS = 300  # in one kernel; compile time and registers grow with them
MAX_REDUCTIONS = 8
_BLOCK_ELEMENTS = 2**17  # about what one block gets through in the time of two more launches

Places = tuple[int | None, ...]  # the frame's dimension for each of a tensor's
Link = tuple[Node, list[tuple[int, int]]]  # a neighbour, and pairs of my dimension and its


def addresses_of(tensor: Node, formulas: Collection[Node]) -> set[Node]:
    """The index arithmetic that a gather does for itself. It reads other indices from memory."""
    indices = tensor.operation.uses[1:] if isinstance(tensor.operation, Gather) else []
    found, pending = set(), [use.tensor for use in indices if use.tensor in formulas]
    while pending:
        if not (root := root_of(pending.pop())).is_input and root not in found:
            found.add(root)
            pending += root.producers
    return found


@dataclass(frozen=True)
class Frame:
    reference: Node  # has every dimension of the frame
    places: dict[Node, Places]
    computed: Sequence[Node]  # producers first
    reductions: Sequence[Node]
    loaded: list[Node]  # read from memory, element by element along the frame

    @property
    def dimensions(self) -> tuple[Dimension, ...]:
        return self.reference.space.dimensions

    def dims(self, kind: Kind) -> set[int]:
        return {dim for dim, dimension in enumerate(self.dimensions) if dimension.kind is kind}

    def spans(self, tensor: Node) -> set[int]:
        """The frame's dimensions along which the tensor varies, or that it reduces."""
        pairs = zip(self.places[tensor], tensor.space.dimensions, strict=True)
        return {p for p, dimension in pairs if p is not None and dimension.kind != Kind.Broadcast}

    @property
    def rereads(self) -> bool:
        """Whether anything goes along a row again once the row has been reduced."""
        reduced, late = self.dims(Kind.Reduction), set()
        for tensor in self.computed:
            if any(source in late or source in self.reductions for source in tensor.producers):
                late.add(tensor)
        return any(not reduced.isdisjoint(self.spans(tensor)) for tensor in late)

    def starves(self, call: Call) -> bool:
        """Whether a few blocks would do much work, since a row that is read again has only one."""
        sizes = [call.size(self.reference.graph, d.extent) for d in self.dimensions]
        kept, reduced = self.dims(Kind.Iteration), self.dims(Kind.Reduction)
        blocks = math.prod(sizes[dim] for dim in kept)
        if max(kept, default=-1) > max(reduced, default=-1):  # a block then takes many columns
            blocks = -(-blocks // 256)
        is_long = math.prod(sizes) > _BLOCK_ELEMENTS * blocks
        return is_long and 2 * blocks < call.processors and self.rereads


def frame_of(computed: Sequence[Node], outputs: Collection[Node]) -> Frame | None:
    """The frame of these tensors, if they have one. All else that they read is in memory."""
    reductions = list(filter(is_reduction, computed))
    if len(computed) > MAX_TENSORS or len(reductions) > MAX_REDUCTIONS:
        return None
    if (links := _links(computed)) is None:
        return None
    reference = reductions[0] if reductions else max(outputs, key=rank_of)
    places = _spread(reference, links)
    if len(places) < len(links) or not _agree(reference, places, links):
        return None
    frame = Frame(reference, places, computed, reductions, list(links)[len(computed) :])
    kept, reduced = frame.dims(Kind.Iteration), frame.dims(Kind.Reduction)
    for tensor in reductions:
        pairs = zip(places[tensor], tensor.space.dimensions, strict=True)
        summed = {place for place, dimension in pairs if dimension.kind is Kind.Reduction}
        if summed != reduced or frame.spans(tensor) != kept | reduced:
            return None
    # A smaller output would be written many times, or never if the frame is empty.
    return frame if all(frame.spans(t) in (kept, kept | reduced) for t in outputs) else None


def _links(computed: Sequence[Node]) -> dict[Node, list[Link]] | None:
    """Each tensor's neighbours. None if a computed one is read at indices of another shape."""
    inside = set(computed)
    links: dict[Node, list[Link]] = {tensor: [] for tensor in computed}
    for tensor in computed:
        operation = tensor.operation
        for use in operation.uses:
            source = use.tensor
            if source not in inside:
                if isinstance(operation, Alias) or not rank_of(source) or is_index(root_of(source)):
                    continue
            elif reindexes(tensor):
                return None
            dims = zip(use.dims, source.visible_dims(), strict=True)
            pairs = [(mine, theirs) for mine, theirs in dims if mine is not None]
            links[tensor].append((source, pairs))
            links.setdefault(source, []).append((tensor, [(b, a) for a, b in pairs]))
    return links


def _spread(reference: Node, links: dict[Node, list[Link]]) -> dict[Node, Places]:
    """Reach each tensor by the route that keeps the most dimensions, as `propagate` will."""
    places: dict[Node, Places] = {}
    everything: Places = tuple(range(len(reference.space.dimensions)))
    frontier, serial = [(0, 0, reference, everything)], 0
    while frontier:
        _, _, tensor, mine = heapq.heappop(frontier)
        if tensor in places:
            continue
        places[tensor] = mine
        for other, pairs in links[tensor]:
            if other not in places:
                known = {theirs: mine[dim] for dim, theirs in pairs if mine[dim] is not None}
                found = tuple(map(known.get, range(len(other.space.dimensions))))
                serial += 1
                heapq.heappush(frontier, (-len(known), serial, other, found))
    return places


def _agree(reference: Node, places: dict[Node, Places], links: dict[Node, list[Link]]) -> bool:
    frame = reference.space.dimensions
    graph = reference.graph
    equal = {frozenset(map(graph.resolve, (a, b))) for a, b, _ in graph.constraints}
    for tensor, mine in places.items():
        for place, dimension in zip(mine, tensor.space.dimensions, strict=True):
            if dimension.kind is Kind.Broadcast or (
                place is None and dimension.kind is Kind.Reduction
            ):
                continue  # the last is a stored result; the others' reductions are checked apart
            if place is None or frame[place].kind is Kind.Broadcast:
                return False
            extents = frozenset([dimension.extent, frame[place].extent])
            if len(extents) > 1 and extents not in equal:
                return False
        for other, pairs in links[tensor]:
            if any(mine[dim] != places[other][theirs] for dim, theirs in pairs):
                return False
    return True
