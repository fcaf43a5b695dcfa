"""Mending the cuts that the search found, which saw the graph in one order only.

It cannot know that a kernel which it has yet to choose will store the same value, or pass over the
same tensor. So each kernel then reads what an earlier one stores anyway, and two that have work in
common become one, wherever that is quicker.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from fuser.ir.graph.records import Node
from fuser.scheduler.call import Call
from fuser.scheduler.kinds import is_product, root_of
from fuser.scheduler.segmentation.nodes import MOST_MEMBERS, MOST_PRODUCTS, Cut, Nodes
from fuser.scheduler.segmentation.segments import Value

_REACH = 12  # kernels, over which one looks back for a partner; this keeps the work linear
_MOST_PARTNERS = 3  # that it tries
_LEAST_GAIN = 0.15  # of the shorter one's time, as a kernel of two jobs is the harder to foresee

Price = Callable[[Cut], float | None]  # a kernel's microseconds, or None if there is no such kernel


class _Kernel(NamedTuple):
    cut: Cut
    members: set[Node]
    reads: set[Value]
    us: float


def regrouped(cuts: list[Cut], nodes: Nodes, call: Call, price: Price) -> list[Cut]:
    grouping = _Grouping(nodes, call, price)
    kernels = grouping.without_repeats(cuts)
    place = 1
    while place < len(kernels):
        if found := grouping.with_partner(kernels, place):
            kernels, place = found
        else:
            place += 1
    return [kernel.cut for kernel in kernels]


class _Grouping:
    def __init__(self, nodes: Nodes, call: Call, price: Price) -> None:
        self.nodes, self.call, self.price = nodes, call, price
        self.results = set(map(Value, nodes.graph.outputs))

    def _kernel(
        self, allowed: Collection[Node], stored: Iterable[Value], is_tiled: bool
    ) -> _Kernel:
        """It computes those of the allowed nodes that its stores need."""
        nodes, values = self.nodes, set(stored)
        members = nodes.closure((x.tensor for x in values), nodes.sources(allowed))
        cut = nodes.cut(members, values, is_tiled)
        return _Kernel(cut, members, nodes.values_read(members), self._us(cut))

    def _us(self, cut: Cut) -> float:
        return math.inf if (us := self.price(cut)) is None else us

    def without_repeats(self, cuts: list[Cut]) -> list[_Kernel]:
        kernels, there = list[_Kernel](), set[Value]()
        for cut in cuts:
            if stored := set(cut.outputs) - there:
                members = self.nodes.reads.keys() & cut.tensors
                fewer = members - {x.tensor for x in there} | {x.tensor for x in stored}
                found = [self._kernel(each, stored, cut.is_tiled) for each in (fewer, members)]
                found.append(_Kernel(cut, members, self.nodes.values_read(members), self._us(cut)))
                possible = (kernel for kernel in found if kernel.reads <= there)
                kernels.append(min(possible, key=lambda kernel: kernel.us))
                there |= stored
        return self._without_unread(kernels)

    def _without_unread(self, kernels: list[_Kernel]) -> list[_Kernel]:
        kept, needed = [], set(self.results)
        for kernel in reversed(kernels):
            if stored := needed.intersection(kernel.cut.outputs):
                if len(stored) < len(kernel.cut.outputs):
                    less = self._kernel(kernel.members, stored, kernel.cut.is_tiled)
                    kernel = min(less, kernel, key=lambda each: each.us)
                kept.append(kernel)
                needed |= kernel.reads
        return kept[::-1]

    def with_partner(self, kernels: list[_Kernel], place: int) -> tuple[list[_Kernel], int] | None:
        """The kernels once this one has joined an earlier one, and the place of the two."""
        later, earlier = kernels[place], range(max(place - _REACH, 0), place)
        shares = {n: self._shared(kernels[n], later) for n in earlier}
        partners = sorted(filter(shares.get, earlier), key=lambda n: (-shares[n], -n))
        for first in partners[:_MOST_PARTNERS]:
            pair, free, waiting = (kernels[first], later), list[_Kernel](), list[_Kernel]()
            for kernel in kernels[first + 1 : place]:
                (waiting if _waits(kernel, [pair[0], *waiting]) else free).append(kernel)
            members = pair[0].members | later.members
            fits = len(members) <= MOST_MEMBERS and sum(map(is_product, members)) <= MOST_PRODUCTS
            if not fits or _waits(later, waiting):
                continue
            before, after = [*kernels[:first], *free], [*waiting, *kernels[place + 1 :]]
            needed = self.results.union(*(kernel.reads for kernel in after))
            stored = needed.intersection(pair[0].cut.outputs + later.cut.outputs)
            is_tiled = any(kernel.cut.is_tiled for kernel in pair)
            both = self._kernel(members, stored, is_tiled)
            short, long = sorted(kernel.us for kernel in pair)
            if both.us < long + (1 - _LEAST_GAIN) * short:
                found = self._without_unread([*before, both, *after])
                return found, max(len(found) - len(after) - 1, 1)
        return None

    def _shared(self, earlier: _Kernel, later: _Kernel) -> int:
        """The elements that the two would move or compute only once."""
        common = earlier.members & later.members
        passed = {value.tensor for value in later.reads.intersection(earlier.cut.outputs)}
        if later.cut.is_tiled:  # what comes before a product, the search has weighed
            found = set(filter(is_product, common))
        elif earlier.cut.is_tiled:
            found = passed
        else:
            found = passed | (_operands(earlier.cut) & _operands(later.cut))
        return sum(self.call.usual_elements(tensor) for tensor in found if tensor.ndim)


def _operands(cut: Cut) -> set[Node]:
    return {root_of(x) for tensor in cut.tensors for x in tensor.producers}.difference(cut.tensors)


def _waits(kernel: _Kernel, others: list[_Kernel]) -> bool:
    return any(not kernel.reads.isdisjoint(other.cut.outputs) for other in others)
