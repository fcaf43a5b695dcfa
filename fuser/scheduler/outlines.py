"""Where a call's fusion is cut into kernels, and about how long those take."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from fuser.arch.costs import costs_of
from fuser.ir.graph.records import Graph, Node
from fuser.scheduler.call import Call, distinct_elements
from fuser.scheduler.cost import least_time
from fuser.scheduler.kernels import AS_IT_STANDS, Choice
from fuser.scheduler.kinds import is_product
from fuser.scheduler.linking import Linker, Parts
from fuser.scheduler.operands import has_reshaped, misaligned
from fuser.scheduler.segmentation.nodes import MOST_PRODUCTS, Cut
from fuser.scheduler.segmentation.search import cheapest_cuts
from fuser.scheduler.segmentation.segments import Value
from fuser.scheduler.threaded.frames import MAX_TENSORS

_MOST_BANNED = 4
_SLIPPAGE = 1.1  # by which a call may be slower than the largest of its class, and share its cuts

Best = Callable[[Graph, Call, bool], Choice | None]  # of the tiled kernels, or of the threaded ones


@dataclass(frozen=True)
class Outline:
    cuts: tuple[Cut, ...]  # none if the graph is one kernel as it stands
    us: float
    fusible: frozenset[Node] = frozenset()  # the tensors that some kernel could keep on chip

    def reason_to_store(self, tensor: Node) -> str:
        if tensor in self.fusible:
            return "storing it is quicker than computing it where it is read"
        return "no kernel can compute both it and its readers"


class Outliner:
    def __init__(
        self, graph: Graph, call: Call, parts: Callable[[Graph], Parts], best: Best
    ) -> None:
        self.graph, self.call, self.parts, self.best = graph, call, parts, best
        self.costs, self.fusible = costs_of(call.target), set[Node]()

    @cached_property
    def linker(self) -> Linker:
        return Linker(self.parts(self.graph), self.call)

    @cached_property
    def whole(self) -> Choice | None:
        """The graph itself as one kernel, so that its schedule replays on the user's fusion."""
        graph, call, order = self.graph, self.call, self.graph.live.order
        is_small = len(order) <= 2 * MAX_TENSORS
        can_tile = is_small and 0 < sum(map(is_product, order)) <= MOST_PRODUCTS
        can_tile = can_tile and not (has_reshaped(graph, call) or misaligned(graph, call))
        return (can_tile and self.best(graph, call, True)) or self.best(graph, call, False)

    def quickest(self) -> Outline | None:
        to_beat = self.whole.us * AS_IT_STANDS if self.whole else math.inf
        if to_beat > 2 * least_time(0, 0, self.costs, self.call.processors):
            nodes = self.linker.parts.nodes
            if cuts := cheapest_cuts(nodes, self.call, self._price, to_beat):
                fusible = frozenset(nodes.reads if self.whole else self.fusible)
                return Outline(tuple(cuts), self._total(tuple(cuts)), fusible)
        return Outline((), self.whole.us) if self.whole else None

    def rivals(self) -> Iterator[Outline]:
        """The quickest, the graph as one kernel, and the quickest without each large kernel."""
        if (best := self.quickest()) is None:
            return
        yield best
        if self.whole and best.cuts:
            yield Outline((), self.whole.us)
        nodes = self.linker.parts.nodes
        everything = nodes.cut(nodes.reads, map(Value, nodes.graph.outputs), True)
        cuts = sorted(best.cuts, key=lambda cut: -(self._price(cut) or 0)) or [everything]
        for banned in cuts[:_MOST_BANNED]:

            def price(cut: Cut, banned: Cut = banned) -> float | None:
                return None if cut == banned else self._price(cut)

            if others := cheapest_cuts(nodes, self.call, price, math.inf):
                yield Outline(tuple(others), self._total(tuple(others)))

    def suits(self, outline: Outline) -> bool:
        """Whether another call's cuts serve this one too."""
        return self._total(outline.cuts) <= outline.us * _SLIPPAGE

    def _total(self, cuts: tuple[Cut, ...]) -> float:
        prices = map(self._price, cuts) if cuts else [self.whole.us if self.whole else None]
        return sum(math.inf if us is None else us for us in prices)

    def _price(self, cut: Cut) -> float | None:
        nodes = self.linker.parts.nodes
        inside = [tensor for tensor in cut.tensors if tensor in nodes.reads]
        if self.whole and self.whole.is_tiled == cut.is_tiled and len(inside) == len(nodes.reads):
            return self.whole.us
        segment, own, copied = self.linker.as_called(cut)
        if (choice := self.best(segment, own, cut.is_tiled)) is None:
            return None
        self.fusible.update(set(inside).difference(value.tensor for value in cut.outputs))
        sizes = (4 * distinct_elements(layout) for layout in copied)  # 2 bytes in, and 2 out
        return choice.us + sum(least_time(0, x, self.costs, own.processors) for x in sizes)
