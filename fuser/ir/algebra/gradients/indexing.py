"""The gradient of what a view, a slice or a gather reads, from the gradient of its result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from fuser.ir.algebra.gradients.inverting import Move, in_digits, move_of
from fuser.ir.algebra.gradients.responses import real_dims
from fuser.ir.algebra.gradients.scattering import scattered
from fuser.ir.algebra.rearranging import arranged, composed, looked_through
from fuser.ir.algebra.reindexing.diagonals import diagonal_of, is_of_difference, on_diagonals
from fuser.ir.algebra.reindexing.positions import extents_of
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.functions import FUNCTIONS
from fuser.ir.graph.gathering import expansion_of, gathered
from fuser.ir.graph.operations import (
    Extent,
    Gather,
    Iota,
    Joined,
    Pointwise,
    Segment,
    Slice,
    View,
    Window,
    function_of,
)
from fuser.ir.graph.order import Order
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.reductions import reduction
from fuser.ir.graph.reshaping import broadcast_of, part_of, view_of
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.graph.segments import joined, padded_dims, ragged_of, segments_of
from fuser.ir.graph.sources import constant, counting, number_for
from fuser.ir.index.expr import MAX_EXTENT, ONE, ZERO, Expr, expr, product_of, proves_less, variable

_DEEPEST = 16  # operations of an index that is read as a formula
_PLAIN = {"add", "sub", "mul", "neg", "cast", "where", "lt", "le", "gt", "ge", "maximum", "minimum"}
_MOST_COMPARED = 16  # indices with each element of a table, in the place of a scatter


def filled(gradient: Node, extents: Sequence[Expr], dims: Collection[int] | None = None) -> Node:
    """Repeated along these dimensions, or all, where it is constant."""
    own = extents_of(gradient)
    grows = [x == ONE and (dims is None or dim in dims) for dim, x in enumerate(own)]
    return expansion_of(gradient, [extents[d] if x else own[d] for d, x in enumerate(grows)])


def summed(gradient: Node, extents: Sequence[Expr], dims: Collection[int]) -> Node:
    """Over these dimensions, which stay with extent 1."""
    if not (dims := [dim for dim in dims if extents[dim] != ONE]):
        return gradient
    sides = [dim for dim in dims if dim >= gradient.ndim - 2]
    is_first_in_tiles = len(dims) > 1 and sides and is_of_scores(gradient)
    if is_first_in_tiles and gradient in padded_dims(Order([gradient]).order):
        sides.reverse()  # the padding of its rows is known to be 0, and so is not stored
    first = sides[:1] if is_first_in_tiles else dims
    total = reduction("sum", [filled(gradient, extents, first)], first, torch.float32)
    total = broadcast_of(total, [dim in first for dim in range(gradient.ndim)])
    return summed(total, extents, set(dims).difference(first))


def is_of_scores(gradient: Node) -> bool:
    """Whether it is pointwise in a batch of products, and so may be too large to store."""
    pending, seen = [gradient], set[Node]()
    while pending:
        root = looked_through(pending.pop().as_operand()).tensor
        if function_of(root) == "product" and len(real_dims(root)) > 2:
            a, b = map(varying_dims, root.operation.uses[:2])
            if a & b & set(root.visible_dims()):
                return True
        if isinstance(root.operation, Pointwise) and root not in seen:
            seen.add(root)
            pending += root.producers
    return False


def _of_view(view: Node, gradient: Node) -> Node:
    source = view.producers[0]
    if not real_dims(gradient):
        return view_of(gradient, [1] * source.ndim)
    return view_of(filled(gradient, extents_of(view)), extents_of(source))


def _of_slice(part: Node, gradient: Node) -> Node:
    operation, graph = part.operation, part.graph
    assert isinstance(operation, Slice)
    dim, step = operation.dim, operation.step
    whole, start = (
        extents_of(part.producers[0])[dim],
        number_for(graph, graph.resolve(operation.start)),
    )
    if extents_of(part)[dim] == ONE:  # it broadcasts, and so need not be stored first
        is_taken = pointwise("eq", counting(graph, whole, dim, part.ndim), start)
        return pointwise("where", is_taken, gradient, 0.0)
    place = pointwise("sub", counting(graph, whole), start)
    if step > 1:
        is_taken = pointwise("eq", pointwise("remainder", place, step), 0)
        place = pointwise("where", is_taken, pointwise("floor_divide", place, step), -1)
    return gathered(filled(gradient, extents_of(part), [dim]), {dim: place}, dim)


def _of_window(window: Node, gradient: Node) -> Node:
    (data, start, length), graph, rank = window.operation.uses, window.graph, window.ndim
    dim, extents, own = data.dims.index(None), extents_of(window), extents_of(data.tensor)
    place = counting(graph, own[dim], dim, rank)
    if _as_formula(start, extents) != ZERO or own[dim] != extents[dim]:
        place = pointwise("sub", place, arranged(start, range(rank)))
        places = [counting(graph, extent, d, rank) for d, extent in enumerate(extents)]
        gradient = gathered(filled(gradient, extents), dict(enumerate(places)) | {dim: place})
    is_taken = pointwise("lt", place, arranged(length, range(rank)))
    gradient = pointwise("where", is_taken, gradient, 0.0)
    return summed(gradient, extents, [d for d in range(rank) if d != dim and own[d] == ONE])


def _of_segments(segments: Node, gradient: Node) -> Node:
    ragged = ragged_of(segments)
    flat = joined(filled(gradient, extents_of(segments), ragged[1:]), ragged)
    return broadcast_of(flat, [dim == ragged.segment for dim in range(segments.ndim)])


def _of_joined(flat: Node, gradient: Node) -> Node:
    ragged = ragged_of(flat)
    along = flat.visible_dims().index(ragged.dim)
    return segments_of(filled(gradient, extents_of(flat), [along]), ragged)


def of_gather(gather: Node, gradient: Node, frame: Sequence[Expr] | None = None) -> Node:
    """The gradient may have the larger `frame` of a reader."""
    extents = list(frame or extents_of(gather))
    dims = range(len(extents) - gather.ndim, len(extents))
    table, *indices = (composed(use, dims) for use in gather.operation.uses)
    places = [place for place, dim in enumerate(table.dims) if dim is None]
    by_place = dict(zip(places, map(looked_through, indices), strict=True))
    return _added(gradient, extents, table, by_place)


def _added(gradient: Node, extents: list[Expr], table: Use, indices: dict[int, Use]) -> Node:
    """Into a table that these index. Where one only moves along a dimension, a gather will do."""
    graph, own, dims = gradient.graph, extents_of(table.tensor), list(table.dims)
    moves, others = dict[int, Move](), dict[int, Use]()
    for place, index in indices.items():
        position, (dim, *more) = _as_formula(index, extents), varying_dims(index) or [-1]
        move = None
        if dim >= 0 and not more and dim not in dims:
            move = move_of(position, _counter(dim, extents), extents[dim], own[place], graph)
        if move:
            dims[place], moves[place] = dim, move
        else:
            is_first = position == ZERO  # as in an expansion
            others[place] = constant(graph, 0, torch.int32).as_operand() if is_first else index
    varying = set[int]().union(*map(varying_dims, others.values()))
    kept = {dim for place, dim in enumerate(dims) if place in moves or own[place] != ONE}
    free, rank = sorted(varying - kept), gradient.ndim
    is_few = 0 < (product_of(extents[dim] for dim in free).value or 0) <= _MOST_COMPARED
    is_of_pairs = not is_few and free[-2:] == [rank - 2, rank - 1]
    if is_of_pairs and all(is_of_difference(x, *free[-2:]) for x in others.values()):
        # Each diagonal is summed first, at an index so plain that neighbours can be added on chip.
        rest = [dim for dim in range(rank - 2) if dim in kept | varying]
        positions = [counting(graph, extents[dim], dim, rank) for dim in rest]
        positions.append(diagonal_of(graph, rank - 2, rank - 1, extents))
        short = [*extents[:-2], ONE, extents[-2] + extents[-1]]
        sums = scattered(filled(gradient, extents), positions, [short[d] for d in (*rest, -1)])
        sums = arranged(Use(sums, (*rest, rank - 1)), range(rank))
        moved = {place: on_diagonals(x, rank - 2, rank - 1, extents) for place, x in others.items()}
        return _added(sums, extents_of(sums), table, indices | moved)
    unread = set(range(rank)) - kept - varying
    may_view = not (is_few or (is_of_pairs and is_of_scores(gradient)))
    if may_view and (digits := in_digits(others, own, extents, kept)):
        gradient = filled(summed(gradient, extents, unread), extents, varying)
        extents = [ONE if dim in unread else extent for dim, extent in enumerate(extents)]
        return _added(*digits.viewed(gradient, extents, table, indices))
    if not is_of_pairs:  # for which a sum over the batch would store all the scores
        gradient = summed(gradient, extents, unread)
    if not is_few:
        positions = [
            arranged(indices[place], range(rank))
            if dim is None
            else counting(graph, own[place], dim, rank)
            for place, dim in enumerate(table.dims)
        ]
        return scattered(filled(gradient, extents, None if is_of_pairs else ()), positions, own)
    sizes = [extents[dims[p] or 0] if p in moves else extent for p, extent in enumerate(own)]
    result = _by_comparing(gradient, dims, others, own, free)
    for place, move in moves.items():
        if move == Move(ZERO) and proves_less(own[place], sizes[place]):  # a slice can move up
            result = part_of(filled(result, sizes, [place]), place, ZERO, own[place])
            continue
        source = move.undone(graph, own[place])
        result = gathered(filled(result, sizes, [place]), {place: source}, place)
    return result


def _by_comparing(
    gradient: Node,
    dims: list[int | None],
    indices: dict[int, Use],
    own: Sequence[Expr],
    free: list[int],
) -> Node:
    """Each element of the table adds up the gradients whose indices equal its own."""
    graph, count = gradient.graph, gradient.ndim
    rank, dims = count + len(indices), dims.copy()
    gradient = arranged(gradient.as_operand(), range(rank))
    for dim, (place, index) in enumerate(indices.items(), count):
        dims[place], wanted = dim, arranged(index, range(rank))
        is_read = pointwise("eq", counting(graph, own[place], dim, rank), wanted)
        gradient = pointwise("where", is_read, gradient, 0.0)
    gradient = summed(gradient, extents_of(gradient), free)
    return arranged(gradient.as_operand(), dims)


def _counter(dim: int, extents: Sequence[Expr]) -> Expr:
    return variable(f"index{dim}", extents[dim]).expr


def _as_formula(index: Use, extents: Sequence[Expr]) -> Expr:
    """In terms of the reader's indices. What is read from a tensor is a variable of its own."""
    known: dict[object, Expr] = {}

    def value(use: Use, depth: int) -> Expr:
        tensor, dims = (use := looked_through(use)).tensor, use.dims
        if (key := (tensor, dims)) not in known:
            known[key] = worked_out(tensor, dims, depth)
        return known[key]

    def worked_out(tensor: Node, dims: Sequence[int | None], depth: int) -> Expr:
        match operation := tensor.operation:
            case Iota(dim=dim):
                return ZERO if (along := dims[dim]) is None else _counter(along, extents)
            case Extent(extent=extent):
                return tensor.graph.resolve(extent)
            case Pointwise(function=name) if name in _PLAIN and depth:
                types = {tensor.dtype, *(x.dtype for x in tensor.producers)}
                is_wide = types <= {
                    torch.int32,
                    torch.int64,
                    *([] if name == "cast" else [torch.bool]),
                }
                has_floats = any(isinstance(x, float) for x in operation.operands)
                if (function := FUNCTIONS[name].on_indices) and is_wide and not has_floats:
                    return function(*(
                        value(composed(x, dims), depth - 1) if isinstance(x, Use) else expr(int(x))
                        for x in operation.operands
                    ))  # fmt: skip
        low = 0 if tensor.dtype is torch.bool else -MAX_EXTENT
        return variable(f"data{len(known)}_{depth}", 2 if low == 0 else MAX_EXTENT, low).expr

    return value(index, _DEEPEST)


# (tensor, its gradient): the gradient of its first operand. Both may be constant along dimensions.
INVERSES: dict[Any, Callable[[Node, Node], Node]] = {
    View: _of_view,
    Slice: _of_slice,
    Gather: of_gather,
    Window: _of_window,
    Segment: _of_segments,
    Joined: _of_joined,
}
