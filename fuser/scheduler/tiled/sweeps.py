"""Which pointwise results are kept for a whole tile, and which for one fragment at a time.

A *sweep* is one loop over a tile's fragments. A tensor with one reader joins that reader's sweep.
One with several would take a tile of registers, so their sweeps become one, unless one of them must
finish before another starts:

    r = sqrt(d); e = exp(-r); y = r * e + e        one sweep, and no tile but y
    s = d * c; m = max(s); y = exp(s - m)          s is kept, as y waits for m

A tensor is also kept if all that it was computed from ends with it. It then takes their registers,
and can be computed while a product runs that its readers must wait for.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import torch
from networkx.utils import UnionFind

from fuser.ir.graph.operations import function_of, is_scatter
from fuser.ir.graph.records import Node
from fuser.scheduler.kinds import is_product, is_reduction, only_rearranges
from fuser.scheduler.tiled.structure import COLUMN, ROW, WIDTH, Structure


def _is_factor(tensor: Node) -> bool:
    return any(is_product(x) or (only_rearranges(x) and _is_factor(x)) for x in tensor.consumers)


def _is_needed_whole(tensor: Node) -> bool:
    readers = tensor.consumers
    is_tested_each_step = function_of(tensor) == "rarely" and tensor.producers[0].step
    is_scattered = any(map(is_scatter, readers))  # which first sums its neighbours
    is_last = not readers or is_reduction(tensor)
    return bool(_is_factor(tensor) or tensor.step or is_tested_each_step or is_scattered or is_last)


def _is_small(structure: Structure, tensor: Node) -> bool:
    has_both = structure.has(tensor, ROW) and structure.has(tensor, COLUMN)
    return not has_both or tensor in structure.column_sums


class Sweeps:
    def __init__(self, structure: Structure) -> None:
        self.structure, self.live = structure, structure.graph.live
        self.whole: set[Node] = set()
        self.shared: set[Node] = set()  # which several readers find in one sweep
        self._same, self._later = UnionFind(), dict[Node, set[Node]]()  # readers of a sweep's tiles
        self._work = {*structure.followers, *structure.sides}
        has_passes = structure.streams or structure.passes_twice
        self._others = self._other_readers() if has_passes else {}
        for tensor in reversed(self.live.order):
            readers = tensor.consumers
            is_shared = has_passes and len(readers) > 1
            if _is_needed_whole(tensor) or (is_shared and self._is_kept(tensor)):
                self.whole.add(tensor)
                self._later[self._same[tensor]] = set(readers)
            else:
                later = set[Node]().union(*(self._later.pop(x) for x in self._of(readers)))
                self._same.union(tensor, *readers)
                self._later[self._same[tensor]] = later
                self.shared |= {tensor} if is_shared else set()

    @cached_property
    def extra(self) -> list[Node]:
        """The shared tiles that are kept, and cannot take the registers of an earlier one."""
        kept = (x for x in self.whole if len(x.consumers) > 1 and self._is_tile(x))
        return [x for x in kept if not (only_rearranges(x) or self._can_end_its_sources(x))]

    def are_one(self, first: Node, second: Node) -> bool:
        return bool(self._same[first] == self._same[second])

    def of(self, tensor: Node) -> Node:
        """One tensor that stands for its sweep."""
        same: Node = self._same[tensor]
        return same

    @cached_property
    def most_tiles(self) -> int:
        """That are kept at once between two sweeps. Each runs where its last tensor stands."""
        ends = {self.of(tensor): place for place, tensor in enumerate(self.live.order)}
        spans = [
            (ends[self.of(x)], max(ends[sweep] for sweep in self._of(x.consumers)))
            for x in self.whole
            if x.consumers and x in self._work and not _is_small(self.structure, x)
        ]
        return max((sum(a <= now < b for a, b in spans) for now, _ in spans), default=1)

    def _of(self, tensors: Iterable[Node]) -> set[Node]:
        return {self._same[tensor] for tensor in tensors}

    def _after(self, sweeps: set[Node]) -> set[Node]:
        """Those that must wait for one of these."""
        pending, reached = list(sweeps), set[Node]()
        while pending:
            sweep = pending.pop()
            found = self._of(self._later[sweep]) - reached - {sweep}
            reached |= found
            pending += found
        return reached

    def _is_tile(self, tensor: Node) -> bool:
        """Not a row's value, nor flags that can be made while the products run: those are bits."""
        structure = self.structure
        if tensor not in self._work:
            return False
        is_flag = tensor.dtype is torch.bool and structure.has(tensor, ROW)
        is_early = is_flag and structure.added and tensor not in structure.followers
        return not is_early and (structure.has(tensor, COLUMN) or structure.has(tensor, WIDTH))

    def _is_kept(self, tensor: Node) -> bool:
        is_in_place = tensor in self.structure.followers and not self._others[tensor]
        if is_in_place or not self._is_tile(tensor):
            return True
        sweeps = self._of(tensor.consumers)
        return len(sweeps) > 1 and not sweeps.isdisjoint(self._after(sweeps))

    def _can_end_its_sources(self, tensor: Node) -> bool:
        bits = self._others[tensor]
        others = self._of(x for x in self.live.order if bits and bits >> self.live.place[x] & 1)
        is_last = not others or others.isdisjoint(self._after(self._of([tensor])))
        return is_last and tensor in self.structure.followers

    def _other_readers(self) -> dict[Node, int]:
        """For each tensor, who else needs the tiles that it is computed from, as a set of bits."""
        place, above, readers = self.live.place, dict[Node, int](), dict[Node, int]()
        for tensor in self.live.order:
            above[tensor], readers[tensor] = 1 << place[tensor], 0
            for source in tensor.producers:
                above[tensor] |= above[source]
                if self._is_tile(source) and not is_reduction(tensor):
                    readers[tensor] |= readers[source]
                    readers[tensor] |= sum(1 << place[x] for x in set(source.consumers))
        return {tensor: bits & ~above[tensor] for tensor, bits in readers.items()}
