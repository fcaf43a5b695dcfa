"""A loop over the tiles of segments, which visits only those that exist.

    out [(segment * (row tiles * column tiles)) ...]

If the outermost axis merges the segments with their tiles, and all results are joined, then each
segment's tiles are counted as if its dimension ended at its length. The host launches enough for
any lengths, and passes/segments.py finds each tile's segment.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fuser.codegen.analysis.arguments import Arguments, KnownSpace
from fuser.ir.graph.axes import Axis, Dim, Merge, Part, coarsen
from fuser.ir.graph.enums import ParallelType
from fuser.ir.graph.records import Node
from fuser.ir.graph.segments import Ragged, Spans
from fuser.ir.index.expr import ONE, Expr, Guarded, rewrite
from fuser.ir.index.segments import Drawn

RAGGED_TYPES = (ParallelType.BIDx, ParallelType.Persistent, ParallelType.Queue)


@dataclass(frozen=True)
class TileSpace:
    arguments: Arguments
    owners: dict[Node, Ragged]  # the tensors whose first axis is this loop, and not a reader's

    @property
    def spans(self) -> Spans:
        return self._model[1].spans

    @property
    def _model(self) -> tuple[Node, Ragged]:
        return next(iter(self.owners.items()))

    def _extents(self) -> tuple[Expr, Expr]:
        """The number of segments, and the sum of their lengths."""
        tensor, (_, segment, along) = self._model
        space = self.arguments.space(tensor)
        return space.extent(Dim(segment)), space.extent(Dim(along))

    def _space(self, tensor: Node, length: Expr) -> KnownSpace:
        space, along = self.arguments.space(tensor), self.owners[tensor].dim
        dimensions = list(space.dimensions)
        dimensions[along] = replace(dimensions[along], extent=length)
        return KnownSpace(tuple(dimensions), space.unreduced, space.known)

    def tiles_of(self, length: Expr, tensor: Node | None = None) -> Expr:
        """Of one segment."""
        tensor = tensor or self._model[0]
        return self._space(tensor, length).extent(tensor.axes[0].sources[1])

    @property
    def most_tiles(self) -> Expr:
        """Each cut can start a tile early."""
        segments, total = self._extents()
        return self.tiles_of(total) + (segments - 1) * self.tiles_of(ONE)

    def drawn(self, what: str, tile: Expr) -> Expr:
        segments, total = self._extents()
        if what == "place":
            return Drawn(self.tiles_of(self.drawn("length", tile)), what, tile).expr
        return Drawn(segments if what == "segment" else total + 1, what, tile).expr

    def terms(self, tensor: Node, tile: Expr) -> dict[Axis, Expr]:
        """What an owner's first axis fixes."""
        segment, tiles = tensor.axes[0].sources
        space = self._space(tensor, self.drawn("length", tile))
        values = space.values({tiles: self.drawn("place", tile)})
        found = {term: rewrite(values[term], Guarded) for term in coarsen([tiles])}
        return found | {segment: self.drawn("segment", tile)}


def tile_space_of(
    arguments: Arguments, owners: list[Node], unseen: dict[Node, Ragged]
) -> TileSpace | None:
    if not owners or not all(t in unseen and _merges_segments(t, unseen[t]) for t in owners):
        return None
    found = TileSpace(arguments, {tensor: unseen[tensor] for tensor in owners})
    kinds = {(x.spans.key, found.tiles_of(found._extents()[1], t)) for t, x in found.owners.items()}
    return found if len(kinds) == 1 else None


def _merges_segments(tensor: Node, ragged: Ragged) -> bool:
    match tensor.axes[0]:
        case Merge(Dim(ragged.segment), tiles, band) if band == ONE:
            along = [term for term in coarsen([tiles]) if ragged.dim in term.dims]
            return len(along) == 1 and _starts_with(along[0], ragged.dim)
    return False


def _starts_with(term: Axis, dim: int) -> bool:
    """Whether a shorter dimension only takes away the term's last values."""
    match term:
        case Part(whole, _, False, True):
            return _starts_with(whole, dim)
        case Merge(outer, inner, band) if band == ONE and dim not in inner.dims:
            return _starts_with(outer, dim)
    return term == Dim(dim)
