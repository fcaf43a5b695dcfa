"""A cat of the builder's values, and the slice that takes one of its pieces out again."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from fuser.frontend.backend.factors import Dim, Untranslatable, Varying, dim_of, leaves
from fuser.frontend.backend.values import Builder, Value, as_operand, common_dims, unexpanded
from fuser.ir.graph.gathering import expansion_of
from fuser.ir.graph.reshaping import part_of
from fuser.ir.graph.sources import constant
from fuser.ir.index.expr import ONE, expr
from fuser.language import ops
from fuser.language.handles import Tensor, graph_of, node_of, tensor_of


def joined(builder: Builder, pieces: Sequence[Value], axis: int, dtype: torch.dtype) -> Value:
    """One after the other."""
    lengths = [x.shape[axis] for x in pieces]
    varies = any(isinstance(length, Varying) for length in lengths)
    whole = dim_of(Varying(sum(lengths)) if varies else sum(lengths))
    dims = common_dims([_replaced(x.dims, axis, whole) for x in pieces])
    builder.pieces[whole] = pieces, axis

    def build() -> Tensor:
        place = _only_place(dims, axis)
        return ops.cat(_alike([_as_piece(builder, x, axis) for x in pieces], place), place)

    return builder.add(Value(dims, dtype, build))


def piece(builder: Builder, x: Value, axis: int, taken: range) -> Value:
    """The part of a joined dimension that one of its pieces gave."""
    pieces, along = builder.pieces.get(x.dims[axis], ((), 0))
    ends = itertools.accumulate((each.shape[along] for each in pieces), initial=0)
    spans = [range(*span) for span in itertools.pairwise(ends)]
    if taken not in spans or len(taken) == 1:
        raise Untranslatable("a slice takes something else than a piece of a cat")
    number = spans.index(taken)

    def build() -> Tensor:
        *before, own = (
            _as_piece(builder, each, along).shape[_only_place(each.dims, along)]
            for each in pieces[: number + 1]
        )
        start, place = expr(sum(before)), _only_place(x.dims, axis)
        return tensor_of(part_of(node_of(as_operand(x, x.dims)), place, start, expr(own)))

    dims = _replaced(x.dims, axis, pieces[number].dims[along])
    return builder.add(Value(dims, x.dtype, build))


def _as_piece(builder: Builder, x: Value, axis: int) -> Tensor:
    """With one dimension for this axis, even if its length is 1."""
    dims = _replaced(x.dims, axis, x.dims[axis] or dim_of(2))
    place = _only_place(dims, axis)
    if x.choices and x.is_constant and not x.dims[axis]:
        number = constant(graph_of(builder.fusion), x.choices[0], x.dtype)
        return ops.broadcast(tensor_of(number), [True] * len(leaves(*dims)))
    return unexpanded(as_operand(x, dims), [place] if x.dims[axis] else [])


def _replaced(dims: tuple[Dim, ...], axis: int, dim: Dim) -> tuple[Dim, ...]:
    return (*dims[:axis], dim, *dims[axis + 1 :])


def _only_place(dims: Sequence[Dim], axis: int) -> int:
    if len(leaves(dims[axis])) > 1:
        raise Untranslatable("a reshape cuts a dimension along which tensors are joined")
    return len(leaves(*dims[:axis]))


def _alike(pieces: Sequence[Tensor], place: int) -> list[Tensor]:
    """Expanded to one shape, but for this dimension."""
    columns = zip(*(x.shape for x in pieces), strict=True)
    shape = [next((expr(n) for n in column if n != 1), ONE) for column in columns]
    shapes = ([*shape[:place], expr(x.shape[place]), *shape[place + 1 :]] for x in pieces)
    return [tensor_of(expansion_of(node_of(x), own)) for x, own in zip(pieces, shapes, strict=True)]
