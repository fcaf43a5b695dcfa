"""A frame: one list of dimensions that all the tensors of a kernel lie along.

For y = x / sum(x, 1, keepdim=True) * w, the frame is the sum's [rows, columns]:

    x, y: (0, 1)      sum: (0, 1), reducing 1      w: (1,)

Tensors that have a frame can share their loops, so they can be one kernel without tensor cores.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from networkx.utils import UnionFind

from fuser.ir.algebra.partials import summed_dims
from fuser.ir.graph.axes import Dimension, Kind
from fuser.ir.graph.operations import Alias, Gather, Segment
from fuser.ir.graph.records import Node
from fuser.ir.graph.sameness import Axes
from fuser.scheduler.kinds import is_index, is_reduction, rank_of, reindexes, root_of

MAX_TENSORS = 300  # in one kernel; compile time and registers grow with them
MAX_REDUCTIONS = 8

Places = tuple[int | None, ...]  # the frame's dimension for each of a tensor's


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
    in_pieces: Sequence[Node]  # sums down the rows, of which each block stores its own piece

    @property
    def dimensions(self) -> tuple[Dimension, ...]:
        return self.reference.space.dimensions

    def dims(self, kind: Kind) -> set[int]:
        return {dim for dim, dimension in enumerate(self.dimensions) if dimension.kind is kind}

    def spans(self, tensor: Node) -> set[int]:
        """The frame's dimensions along which the tensor varies, or that it reduces."""
        pairs = zip(self.places[tensor], tensor.space.dimensions, strict=True)
        return {p for p, dimension in pairs if p is not None and dimension.kind != Kind.Broadcast}

    @cached_property
    def walked(self) -> list[int]:
        """The dimensions that the sums in pieces go down."""
        return summed_dims(self.in_pieces[0]) if self.in_pieces else []

    def is_in_order(self, tensor: Node) -> bool:
        """Whether it has the frame's dimensions in their own places, or broadcasts there."""
        places = self.places[tensor]
        is_moved = any(place not in (dim, None) for dim, place in enumerate(places))
        return len(places) == len(self.dimensions) and not is_moved

    @cached_property
    def _waits(self) -> dict[Node, int]:
        """For how many reductions, one after another, each tensor along a row waits."""
        reduced, waits = self.dims(Kind.Reduction), dict[Node, int]()
        for tensor in self.computed:
            sources = (source for source in tensor.producers if source in waits)
            waits[tensor] = max(
                (waits[s] + 1 if s.reduces else waits[s] for s in sources), default=0
            )
        return {t: n for t, n in waits.items() if not reduced.isdisjoint(self.spans(t))}

    @property
    def passes(self) -> int:
        """How often the work goes along a row: again after each reduction that it waits for."""
        return 1 + max(self._waits.values(), default=0)

    @cached_property
    def rows_held(self) -> int:
        """The most tensors whose rows pass from one pass to a later one. Booleans become bits."""
        whole = self.spans(self.reference)
        rows = [t for t in self.places if self.spans(t) == whole and not t.reduces]
        rows = [t for t in rows if t.dtype is not torch.bool]
        last = {t: max((self._waits.get(x, 0) for x in t.consumers), default=0) for t in rows}
        first = {
            t: self._waits.get(t, min((self._waits.get(x, 0) for x in t.consumers), default=0))
            for t in rows
        }
        return max(sum(first[t] <= n < last[t] for t in rows) for n in range(self.passes))


def frame_of(
    computed: Sequence[Node], outputs: Collection[Node], must_be_connected: bool = True
) -> Frame | None:
    """The frame of these tensors, if they have one. All else that they read is in memory."""
    reductions = list(filter(is_reduction, computed))
    if len(computed) > MAX_TENSORS or len(reductions) > MAX_REDUCTIONS:
        return None
    in_pieces = [tensor for tensor in reductions if tensor.space.unreduced]
    reductions = [tensor for tensor in reductions if not tensor.space.unreduced]
    computed = _without_tables(computed, outputs)
    inside = set(computed)
    if any(reindexes(t) and not inside.isdisjoint(_computed_first(t)) for t in computed):
        return None
    loaded = _loaded(computed)
    axes = Axes(computed, sources=loaded)
    reference = max(reductions or outputs, key=rank_of)
    dims: dict[int | None, int] = {
        axis: dim for dim, axis in enumerate(axes.of[reference]) if axis is not None
    }
    places = {tensor: tuple(map(dims.get, own)) for tensor, own in axes.of.items()}
    frame = Frame(reference, places, computed, reductions, loaded, in_pieces)
    if not axes.are_distinct():
        return None
    if not _are_connected(computed, loaded):
        return None if must_be_connected else frame
    if not _lie_along(frame):
        return None
    kept, reduced = frame.dims(Kind.Iteration), frame.dims(Kind.Reduction)
    if any(axes.reduced_by(tensor) != axes.reduced_by(reference) for tensor in reductions):
        return None
    if not reduced.isdisjoint(frame.walked) or not all(
        frame.is_in_order(t) and summed_dims(t) == frame.walked and frame.spans(t) == kept | reduced
        for t in in_pieces
    ):
        return None
    # A smaller output would be written many times, or never if the frame is empty.
    return frame if all(frame.spans(t) in (kept, kept | reduced) for t in outputs) else None


def _computed_first(tensor: Node) -> Sequence[Node]:
    """Its producers, but for segments that it slices or gathers: it reads those where they lie."""
    if reindexes(tensor) and isinstance(root_of(tensor.producers[0]).operation, Segment):
        return tensor.producers[1:]
    return tensor.producers


def _without_tables(computed: Sequence[Node], outputs: Collection[Node]) -> list[Node]:
    needed = set(outputs)
    for tensor in reversed(computed):
        if tensor in needed or not isinstance(root_of(tensor).operation, Segment):
            needed.update([tensor, *_computed_first(tensor)])
    return [tensor for tensor in computed if tensor in needed]


def _loaded(computed: Sequence[Node]) -> list[Node]:
    """An alias does its own reading, and numbers and indices need none."""
    inside = set(computed)
    readers = (tensor for tensor in computed if not isinstance(tensor.operation, Alias))
    sources = dict.fromkeys(source for tensor in readers for source in tensor.producers)
    return [s for s in sources if s not in inside and rank_of(s) and not is_index(root_of(s))]


def _lie_along(frame: Frame) -> bool:
    """Whether each dimension that a tensor varies along is one of the frame's."""
    return all(
        place is not None or dimension.kind is not Kind.Iteration
        for tensor, places in frame.places.items()
        for place, dimension in zip(places, tensor.space.dimensions, strict=True)
    )


def _are_connected(computed: Sequence[Node], loaded: Sequence[Node]) -> bool:
    """Loops are copied from tensor to tensor."""
    members, joined = {*computed, *loaded}, UnionFind()
    for tensor in computed:
        joined.union(tensor, *members.intersection(tensor.producers))
    return len({joined[tensor] for tensor in members}) == 1
