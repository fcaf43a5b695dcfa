"""The cheapest sequence of kernels, as a shortest path over the sets of values still needed."""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

from fuser.arch.costs import costs_of
from fuser.ir.graph.records import Node
from fuser.scheduler.call import Call
from fuser.scheduler.cost import least_time
from fuser.scheduler.segmentation.fans import oversized_scores
from fuser.scheduler.segmentation.nodes import MOST_PRODUCTS, Cut, Nodes
from fuser.scheduler.segmentation.offers import Offer, Offers
from fuser.scheduler.segmentation.regrouping import Price, regrouped
from fuser.scheduler.segmentation.segments import Value
from fuser.scheduler.threaded.frames import MAX_TENSORS

_BEAM = 4  # paths that go on from each latest value; this keeps the search linear in the graph
_TIE_US = 0.05  # for each operation, so that nothing is computed twice for no gain
_RELUCTANCE = 10  # so many times does reading oversized scores count
_LEEWAY = 0.3  # of the best offer's time, by which another may look worse and still be tried


@dataclass(frozen=True)
class _Path:
    needed: frozenset[Value]
    us: float  # of the kernels so far
    outlook: float  # and with the least that the rest could take
    left: frozenset[Node]  # the products that are still to come
    live: int  # and all such nodes, as bits
    cuts: tuple[Cut, _Path] | None = None  # the earliest kernel so far, and the path without it


def cheapest_cuts(nodes: Nodes, call: Call, price: Price, to_beat: float) -> list[Cut] | None:
    """In the order in which they run. None if nothing is quicker than `to_beat`."""
    price = cache(price)
    path, cuts = _Search(nodes, call, price, to_beat).run(), []
    while path and path.cuts:
        cut, path = path.cuts
        cuts.append(cut)
    return regrouped(cuts, nodes, call, price) or None


class _Search:
    def __init__(self, nodes: Nodes, call: Call, price: Price, to_beat: float) -> None:
        self.nodes, self.call, self.price, self.to_beat = nodes, call, price, to_beat
        self.costs = costs_of(call.target)
        self.multiply_adds = {  # as so many of 16 bits
            product: math.prod(call.usual_sizes(product))
            * (product.producers[0].dtype.itemsize / 2)
            for product in nodes.products
        }
        self.paths: dict[int, dict[frozenset[Value], _Path]] = {}  # by the latest value's place
        self.oversized = oversized_scores(nodes, call)
        self.places: list[int] = []  # a heap, latest first
        self.best: _Path | None = None

    def run(self) -> _Path | None:
        outputs = self.nodes.graph.outputs
        left, live = frozenset(self.nodes.products), self.nodes.all_above(outputs)
        start = _Path(frozenset(map(Value, outputs)), 0.0, 0.0, left, live)
        self._add(start)
        if 0 < len(self.nodes.products) <= MOST_PRODUCTS and len(self.nodes.reads) <= MAX_TENSORS:
            self._try(start, [Offer(frozenset(self.nodes.reads), True)])
        while self.places:
            paths = self.paths.pop(-heapq.heappop(self.places)).values()
            for path in sorted(paths, key=self._likely_us)[:_BEAM]:
                if path.outlook < self.to_beat and not self._is_overtaken(path):
                    offers = Offers(self.nodes, self.call, path.needed)
                    for finishing, fans in offers.fans():
                        if finished := self._after_all(path, finishing):
                            self._try(finished, fans)
                    if not self._try(path, list(offers)):  # one operation is always a kernel
                        self._try(path, [Offer(frozenset([offers.root]), False)])
        return self.best

    def _likely_us(self, path: _Path) -> float:
        """About every other value or product that is still to come takes a launch of its own."""
        return path.outlook + self._least([], []) * (len(path.needed) + len(path.left)) / 2

    def _is_overtaken(self, path: _Path) -> bool:
        """Whether another has less to do, and got there sooner than this one could."""
        launch = self._least([], [])
        return any(
            other.us <= path.us + self._least(path.left - other.left, []) - launch
            for rivals in self.paths.values()
            for other in rivals.values()
            if not other.live & ~path.live and len(other.needed) <= len(path.needed)
        )

    def _add(self, path: _Path) -> None:
        if not path.needed:
            if path.us < self.to_beat:
                self.best, self.to_beat = path, path.us
            return
        place = max(self.nodes.place[value.tensor] for value in path.needed)
        if place not in self.paths:
            heapq.heappush(self.places, -place)
        rivals = self.paths.setdefault(place, {})
        if path.needed not in rivals or path.us < rivals[path.needed].us:
            rivals[path.needed] = path

    def _try(self, path: _Path, offers: list[Offer]) -> bool:
        """Go on by the offers that could win. False if none of them is a kernel."""
        steps = sorted((self._step(path, offer) for offer in offers), key=lambda step: step.bound)
        taken: list[tuple[_Step, float]] = []  # with the bound past which another is hopeless
        for step in steps:
            if step.bound >= self.to_beat:
                return True
            if any(step.bound > most and not step.gets_further_than(x) for x, most in taken):
                continue
            if longer := self._after(path, step):
                self._add(longer)
                leeway = _LEEWAY * (longer.us - path.us) + 2 * self._least([], [])
                taken.append((step, longer.outlook + leeway))
        return bool(taken)

    def _after(self, path: _Path, step: _Step) -> _Path | None:
        cut = self.nodes.cut(step.offer.members, step.stored, step.offer.is_tiled)
        if not step.stored or (us := self.price(cut)) is None:
            return None
        us += path.us + step.penalty + _TIE_US * len(step.offer.members)
        us += self.costs.launch / 1000 if path.cuts else 0  # which the host pays too
        return _Path(step.needed, us, us + step.rest, step.left, step.live, (cut, path))

    def _after_all(self, path: _Path | None, offers: list[Offer]) -> _Path | None:
        for offer in offers:
            path = path and self._after(path, self._step(path, offer))
        return path

    def _step(self, path: _Path, offer: Offer) -> _Step:
        nodes, members = self.nodes, offer.members
        read = nodes.values_read(members)
        earlier = nodes.all_above(value.tensor for value in read)  # which must be there already
        stored = [
            x for x in path.needed if x.tensor in members and not earlier & nodes.bits([x.tensor])
        ]
        if offer.is_tiled:  # it repeats a formula, and leaves the storing to a kernel of its own
            stored = [x for x in stored if x.tensor not in nodes.formulas]
        needed = path.needed.difference(stored) | read
        live = nodes.all_above(value.tensor for value in needed)
        left = [product for product in nodes.products if live >> nodes.place[product] & 1]
        rest = self._least(left, needed) if needed else 0.0
        own = self._least([p for p in members if p in self.multiply_adds], [*read, *stored])
        oversized = [value for value in read if value.tensor in self.oversized]
        penalty = _RELUCTANCE * self._least([], oversized) if oversized else 0.0
        bound = path.us + own + penalty + rest
        return _Step(offer, stored, needed, frozenset(left), live, rest, penalty, bound)

    def _least(self, products: Collection[Node], moved: Collection[Value]) -> float:
        multiply_adds = sum(self.multiply_adds[product] for product in products)
        size = sum(self.call.usual_elements(value.tensor) * value.dtype.itemsize for value in moved)
        return least_time(multiply_adds, size, self.costs, self.call.processors)


@dataclass(frozen=True)
class _Step:
    offer: Offer
    stored: list[Value]
    needed: frozenset[Value]  # before it
    left: frozenset[Node]  # the products that those depend on
    live: int
    rest: float  # the least that those could take
    penalty: float
    bound: float  # the least for the whole path

    def gets_further_than(self, other: _Step) -> bool:
        """So that its greater bound says little. Tiled offers are too dear to price for less."""
        if self.offer.is_tiled:
            return not other.left <= self.left
        return bool(other.live & ~self.live)
