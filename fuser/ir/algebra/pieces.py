"""Working on the pieces of a cat, so that the whole is never made.

    cat([a, b])[:len(a)]   becomes   a
    sum(f(cat([a, b])))    becomes   sum(f(a)) + sum(f(b))

Attention whose scores are joined with sinks then has a softmax of the scores alone.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from fuser.ir.algebra.rearranging import aligned, arranged, looked_through, rearranges, remade
from fuser.ir.algebra.reindexing.positions import extents_of
from fuser.ir.algebra.reindexing.sources import Sources
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.axes import dimension_of
from fuser.ir.graph.editing import become
from fuser.ir.graph.operations import Alias, Extent, Gather, Iota, Pointwise, Slice, function_of
from fuser.ir.graph.records import Graph, Node, Number, Use
from fuser.ir.graph.reductions import reduction
from fuser.ir.graph.reshaping import broadcast_of, part_of
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.index.expr import ONE, ZERO, Expr, expr

_MERGES = {"sum": "add", "max": "maximum"}
_MOST_PIECES = 4  # for each of which the work behind a cat is written again


class Joined(NamedTuple):
    """A tensor as pieces along one dimension. They have its rank."""

    dim: int
    pieces: Sequence[Node]

    @property
    def lengths(self) -> list[Expr]:
        return [extents_of(piece)[self.dim] for piece in self.pieces]

    @property
    def spans(self) -> list[tuple[Expr, Expr]]:
        """The start and the length of each."""
        return list(zip(accumulate(self.lengths, initial=ZERO), self.lengths, strict=False))


def work_on_pieces(graph: Graph) -> None:
    """Past a cat of inputs only slices gain, since a kernel reads such a cat in place."""
    live = graph.live
    cats = {tensor: found for tensor in live.order if (found := as_cat(tensor))}
    after_product = Sources(graph).after_product if cats else set()
    rewrites: list[tuple[Node, list[Node]]] = []
    taken: set[Node] = set()
    for cat, joined in cats.items():
        pays = cat in after_product and len(joined.pieces) <= _MOST_PIECES
        behind = _only_in_pieces(cat, joined, live.readers) if pays else None
        if behind is None or not taken.isdisjoint(behind):
            slices = (x for x in live.readers[cat] if _piece_under(x, joined) is not None)
            behind = [tensor for tensor in slices if tensor not in taken]
        taken.update(behind)
        rewrites.append((cat, behind))
    for cat, behind in rewrites:
        known = {cat: cats[cat]}
        for tensor in sorted(behind, key=live.place.__getitem__):
            _rewrite(tensor, known, cats)


# ---- Reading a cat ----


def as_cat(tensor: Node) -> Joined | None:
    """Undoes graph/gathering.py's `concatenation`."""
    pieces, start, rest = [], ZERO, tensor.as_operand()
    if (first := _boundary(rest)) is None:
        return None
    dim, whole = first[0], extents_of(tensor)[first[0]]
    while (found := _boundary(rest)) and found[0] == dim and rest.tensor.dtype is tensor.dtype:
        _, earlier, rest = rest.tensor.operation.uses
        pieces.append(_piece(earlier, tensor, dim, start, found[1] - start))
        start = found[1]
    pieces.append(_piece(rest, tensor, dim, start, whole - start))
    found_all = [piece for piece in pieces if piece is not None]
    return Joined(dim, found_all) if len(found_all) == len(pieces) else None


def _boundary(use: Use) -> tuple[int, Expr] | None:
    """The dimension and the end, if the tensor is where(iota < end, one tensor, another)."""
    tensor, uses = use.tensor, use.tensor.operation.uses
    if function_of(tensor) != "where" or len(uses) < 3 or use.dims != tensor.as_operand().dims:
        return None
    test = uses[0].tensor
    if function_of(test) != "lt" or uses[0].dims != use.dims:
        return None
    index, end = test.operation.operands
    dim, length = _counted(index), _as_extent(end)
    return None if dim is None or length is None else (dim, length)


def _counted(index: Use | Number) -> int | None:
    if isinstance(index, Use) and isinstance(index.tensor.operation, Iota):
        return min(varying_dims(index), default=None)
    return None


def _as_extent(x: Use | Number) -> Expr | None:
    if isinstance(x, Use) and isinstance(x.tensor.operation, Extent):
        return x.tensor.graph.resolve(x.tensor.operation.extent)
    return expr(x) if type(x) is int else None


def _piece(use: Use, cat: Node, dim: int, start: Expr, length: Expr) -> Node | None:
    """The tensor of this length that an operand has moved to this start."""
    piece, operation = use.tensor, use.tensor.operation
    if use.dims != cat.as_operand().dims:
        return None
    if length != ONE:
        if type(operation) is not Gather or len(operation.uses) != 2:
            return None
        table, index = operation.uses
        in_place = tuple(None if place == dim else place for place in range(cat.ndim))
        if table.dims != in_place or index.dims != (dim,) or _first_at(index.tensor) != start:
            return None
        piece = table.tensor
    wanted = [length if place == dim else x for place, x in enumerate(extents_of(cat))]
    return piece if extents_of(piece) == wanted else None


def _first_at(index: Node) -> Expr | None:
    """n, if the index is iota - n."""
    if function_of(index) == "sub" and _counted(index.operation.operands[0]) is not None:
        return _as_extent(index.operation.operands[1])
    return None if _counted(index.as_operand()) is None else ZERO


# ---- What can do without the whole ----


def _only_in_pieces(
    cat: Node, joined: Joined, readers: dict[Node, list[Node]]
) -> list[Node] | None:
    """All that would run along the joined dimension, if it ends in reductions and in slices."""
    dims, pending = {cat: joined.dim}, [cat]
    ends: list[Node] = []
    while pending:
        if (tensor := pending.pop()).is_output:
            return None
        for reader in readers[tensor]:
            along = {
                use.dims[dims[tensor]] for use in reader.operation.uses if use.tensor is tensor
            }
            dim = along.pop()
            if _piece_under(reader, joined, dims[tensor]) is not None or _merges(reader, dim):
                ends.append(reader)
                continue
            is_plain = rearranges(reader) or isinstance(reader.operation, Pointwise)
            if dim is None or along or not is_plain or dims.get(reader, dim) != dim:
                return None
            if reader not in dims:
                dims[reader] = dim
                pending.append(reader)
    return [*list(dims)[1:], *ends]


def _merges(tensor: Node, dim: int | None) -> bool:
    """Whether it is a reduction over this dimension that can be made from those of the pieces."""
    is_reduced = dim is not None and dim not in tensor.visible_dims()
    return is_reduced and function_of(tensor) in _MERGES


def _piece_under(tensor: Node, joined: Joined, dim: int | None = None) -> int | None:
    """Of a slice that lies within one piece, which that is."""
    operation = tensor.operation
    if not isinstance(operation, Slice) or operation.dim != (joined.dim if dim is None else dim):
        return None
    first = tensor.graph.resolve(operation.start)
    end = first + (extents_of(tensor)[operation.dim] - 1) * operation.step + 1
    for number, (start, length) in enumerate(joined.spans):
        if (first - start).low >= 0 and (start + length - end).low >= 0:
            return number
    return None


# ---- Rewriting ----


def _rewrite(tensor: Node, known: dict[Node, Joined], cats: dict[Node, Joined]) -> None:
    use = next(use for use in tensor.operation.uses if use.tensor in known)
    source = known[use.tensor]
    if isinstance(tensor.operation, Slice):
        _slice_piece(tensor, tensor.operation, source)
        return
    dim = use.dims[source.dim]
    assert dim is not None
    operands = [_in_pieces(x, dim, source, ChainMap(known, cats)) for x in tensor.operation.uses]
    if tensor.reduces:
        _merge(tensor, operands[0])
        return
    pieces = []
    for length, *uses in zip(source.lengths, *operands, strict=True):
        dimensions = list(tensor.visible())
        dimensions[dim] = dimension_of(length)
        is_alias = rearranges(tensor)
        pieces.append(
            aligned(uses[0], tensor.ndim).tensor if is_alias else remade(tensor, uses, dimensions)
        )
    known[tensor] = Joined(dim, pieces)


def _in_pieces(use: Use, dim: int, like: Joined, known: Mapping[Node, Joined]) -> list[Use]:
    """An operand, cut in the same places along this dimension of its user's."""
    if dim not in varying_dims(use):
        return [use] * len(like.pieces)
    own, joined = use.dims.index(dim), known.get(use.tensor)
    if joined and (joined.dim, joined.lengths) == (own, like.lengths):
        return [Use(_in_type(piece, use.tensor), use.dims) for piece in joined.pieces]
    return [Use(part_of(use.tensor, own, *span), use.dims) for span in like.spans]


def _in_type(piece: Node, whole: Node) -> Node:
    return piece if piece.dtype is whole.dtype else pointwise("cast", piece, dtype=whole.dtype)


def _slice_piece(tensor: Node, operation: Slice, joined: Joined) -> None:
    number = _piece_under(tensor, joined)
    assert number is not None
    piece, (start, length) = _in_type(joined.pieces[number], tensor), joined.spans[number]
    first, count = tensor.graph.resolve(operation.start) - start, extents_of(tensor)[joined.dim]
    if (first, count, operation.step) != (ZERO, length, 1):
        piece = part_of(piece, joined.dim, first, count, operation.step)
    tensor.graph.redefine(tensor, Alias((piece.as_operand(),), "broadcast"))


def _merge(tensor: Node, terms: list[Use]) -> None:
    """The reduced dimensions stay until the end, as the readers mostly want them back."""
    function, rank, kept = function_of(tensor), len(tensor.space.dimensions), tensor.visible_dims()
    parts = []
    for use in terms:
        piece = arranged(looked_through(use), range(rank))
        dims = [d for d, extent in enumerate(extents_of(piece)) if d not in kept and extent != ONE]
        if dims:
            total = reduction(function, [piece], dims, tensor.dtype)
            piece = broadcast_of(total, [dim in dims for dim in range(rank)])
        parts.append(_in_type(piece, tensor))
    merged = reduce(lambda a, b: pointwise(_MERGES[function], a, b), parts)
    places = tuple(kept.index(dim) if dim in kept else None for dim in range(rank))
    become(tensor, Alias((Use(merged, places),), "squeeze"))
