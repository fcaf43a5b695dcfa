"""Gathers at indices so plain that they need not be gathers."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from fuser.ir.algebra.rearranging import alias_for, aligned, cast_operand, composed, looked_through
from fuser.ir.algebra.reindexing.positions import extents_of
from fuser.ir.algebra.reindexing.sources import is_product, only_factors
from fuser.ir.graph.gathering import repetition_of
from fuser.ir.graph.operations import Extent, Gather, Iota, Pointwise
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.reshaping import broadcast_of, view_of
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.index.expr import ONE, Expr, expr, product_of


def simplify_indices(graph: Graph) -> None:
    """A dimension that is gathered at its own iota simply runs along the result's.

    A factor that is gathered at iota // n becomes a view of an expansion, as it may be written.
    """
    factors = only_factors(graph)
    for gather in [tensor for tensor in graph.live.order if type(tensor.operation) is Gather]:
        table, *indices = gather.operation.uses
        dims, extents = list(table.dims), extents_of(table.tensor)
        gathered = [place for place, dim in enumerate(dims) if dim is None]
        kept = []
        for place, index in zip(gathered, indices, strict=True):
            dim = _counted_dimension(index, extents[place])
            if dim is None or dim in dims:
                kept.append(index)
            else:
                dims[place] = dim
        use = Use(table.tensor, tuple(dims))
        if len(kept) == 1 and gather in factors and (repeated := _repeated(use, kept[0])):
            graph.redefine(gather, alias_for(repeated))
        elif len(kept) < len(indices):
            graph.redefine(gather, Gather((use, *kept), "gather") if kept else alias_for(use))


def _uncast(index: Use) -> Use:
    index = looked_through(index)
    while index.tensor.dtype in (torch.int32, torch.int64) and (operand := cast_operand(index)):
        index = operand
    return index


def _counted_dimension(index: Use, extent: Expr) -> int | None:
    """The user's dimension along which the index counts from 0 up to this extent, if it does."""
    index = _uncast(index)
    operation = index.tensor.operation
    if isinstance(operation, Iota) and extents_of(index.tensor)[operation.dim] == extent:
        return index.dims[operation.dim]
    return None


class IndexDigit(NamedTuple):
    """An index that is iota // weight % length, where the iota makes whole rounds of the table."""

    dim: int  # the user's, along which the iota counts
    weight: Expr
    rounds: Expr


def as_digit(index: Use, length: Expr) -> IndexDigit | None:
    index, wraps, weight = _uncast(index), False, ONE
    match index.tensor.operation:
        case Pointwise((Use() as whole, int(number)), "remainder") if number == length.value:
            index, wraps = _uncast(composed(whole, index.dims)), number > 0
    match index.tensor.operation:
        case Pointwise((Use() as whole, int(number)), "floor_divide") if number > 1:
            index, weight = composed(whole, index.dims), expr(number)
        case Pointwise((Use() as whole, Use(Node(operation=Extent(_, count)))), "floor_divide"):
            index, weight = composed(whole, index.dims), index.tensor.graph.resolve(count)
    span, extents = length * weight, extents_of(_uncast(index).tensor)
    rounds = product_of(extents) // span if wraps and span.value else ONE
    dim = _counted_dimension(index, span * rounds)
    return None if dim is None else IndexDigit(dim, weight, rounds)


def _repeated(table: Use, index: Use) -> Use | None:
    """The table with each element n times in a row, if the index is iota // n."""
    place, extents = table.dims.index(None), extents_of(table.tensor)
    digit = as_digit(index, extents[place])
    if not digit or digit.weight == ONE or digit.rounds != ONE or digit.dim in table.dims:
        return None
    dim, count = digit.dim, digit.weight
    extents[place] *= count
    spaced = broadcast_of(table.tensor, [n == place + 1 for n in range(len(extents) + 1)])
    view = view_of(repetition_of(spaced, place + 1, count), extents)
    return Use(view, tuple(dim if old is None else old for old in table.dims))


def unexpanded(use: Use) -> Use:
    """The same elements, from behind the gathers at iota * 0 that repeat them."""
    while True:
        use = looked_through(use)
        operation = use.tensor.operation
        if type(operation) is not Gather or not all(map(_is_zero, operation.uses[1:])):
            return use
        table = operation.uses[0]
        lengths = zip(table.tensor.shape, table.dims, strict=True)
        if any(length != 1 for length, dim in lengths if dim is None):
            return use
        use = composed(table, use.dims)


def _is_zero(index: Use) -> bool:
    match _uncast(index).tensor.operation:
        case Pointwise((Use(), int(0)), "mul"):
            return True
    return False


def drop_expansions(graph: Graph) -> None:
    """An operand need not be expanded along a dimension that another operand has."""
    for tensor in list(graph.live.order):
        operation = tensor.operation
        if not (isinstance(operation, Pointwise) or is_product(tensor)):
            continue
        operands = list(operation.operands)
        for number, use in enumerate(operands):
            if not isinstance(use, Use):
                continue
            plain = unexpanded(use)
            others = [x for n, x in enumerate(operands) if n != number and isinstance(x, Use)]
            covered = set(tensor.visible_dims()) & set().union(*map(varying_dims, others))
            lost = varying_dims(looked_through(use)) - varying_dims(plain)
            if lost and lost <= covered:
                operands[number] = aligned(plain, len(tensor.space.dimensions))
                graph.redefine(tensor, replace(operation, operands=tuple(operands)))
