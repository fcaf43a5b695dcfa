"""The tensors that carry out a read: slices and views where they can, and else a gather."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch

from fuser.ir.algebra.rearranging import aligned, arranged
from fuser.ir.algebra.reindexing.positions import (
    ONLY,
    Along,
    Digit,
    Joined,
    Picked,
    Position,
    Read,
    Strided,
    extents_of,
    peeled,
    reader_extents,
    replaced,
    terms_in,
)
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.axes import dimension_of
from fuser.ir.graph.operations import Gather, Iota, View
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.reshaping import part_of
from fuser.ir.graph.sources import counting, extent_value, number_for
from fuser.ir.index.expr import MAX_EXTENT, ONE, ZERO, Expr, product_of


def can_be_read(read: Read) -> bool:
    """A gather's indices may only divide by numbers."""
    rest: Sequence[Position] = read
    while step := peeled(rest):
        rest = replaced(rest, *step)
    divisors = (r for term in terms_in(rest) if isinstance(term, Digit) for r in term.radices[1:])
    return all(radix.value for radix in divisors)


def read_from(tensor: Node, read: Read) -> Use:
    """These elements of the tensor, along the reader's dimensions."""
    indices = Indices(tensor.graph, read)
    if isinstance(tensor.operation, Iota):
        position = indices.value_of(read[tensor.operation.dim])
        if position.dtype is not torch.int32:
            position = pointwise("cast", position, dtype=torch.int32)
        return indices.use_of(position)
    rest: Sequence[Position] = read
    while step := peeled(rest):
        (dims, parts), term = step, rest[step[0][0]]
        if isinstance(term, Strided):
            tensor = part_of(tensor, dims[0], term.start, parts[0].extent, term.step)
        else:
            tensor = _viewed(tensor, dims, [part.extent for part in parts])
        rest = replaced(rest, dims, parts)
    plain: list[int | None] = []
    for term in rest:
        plain.append(term.dim if isinstance(term, Along) and term.dim not in plain else None)
    gathered = [dim for dim, term in enumerate(rest) if plain[dim] is None and term != ONLY]
    if not gathered:
        return Use(tensor, tuple(plain))
    kept = [dim for dim, term in enumerate(rest) if term != ONLY]
    table = Use(arranged(tensor.as_operand(), kept), tuple(plain[dim] for dim in kept))
    places = (
        aligned(indices.use_of(indices.value_of(rest[dim])), indices.rank) for dim in gathered
    )
    operation = Gather((table, *places), "gather")
    dimensions = map(dimension_of, indices.extents.values())
    return tensor.graph.add(operation, dimensions, tensor.dtype, f"{tensor.name}_at").as_operand()


def _viewed(tensor: Node, dims: Sequence[int], extents: Sequence[Expr]) -> Node:
    """These dimensions become others, in the place of the first."""
    first, stop = min(dims), min(dims) + len(dims)
    later = [dim for dim in range(first, tensor.ndim) if dim not in dims]
    tensor = arranged(tensor.as_operand(), [*range(first), *dims, *later])
    old = extents_of(tensor)
    new, shift = [*old[:first], *extents, *old[stop:]], len(extents) - len(dims)
    groups = (
        *(((dim,), (dim,)) for dim in range(first) if old[dim] != ONE),
        (tuple(range(first, stop)), tuple(range(first, stop + shift))),
        *(((dim,), (dim + shift,)) for dim in range(stop, len(old)) if old[dim] != ONE),
    )
    operation = View((Use(tensor, (None,) * tensor.ndim),), "view", groups)
    return tensor.graph.add(operation, map(dimension_of, new), tensor.dtype, f"{tensor.name}_view")


class Indices:
    """Positions as integer tensors, aligned with the reader's last dimension."""

    def __init__(self, graph: Graph, read: Read) -> None:
        self.graph, self.extents = graph, reader_extents(read)
        self.rank = len(self.extents)

    def use_of(self, value: Node) -> Use:
        return value.as_operand(self.rank - value.ndim)

    def value_of(self, term: Position) -> Node:
        graph = self.graph
        match term:
            case Along(dim=dim):
                return counting(graph, self.extents[dim], dim, self.rank)
            case Strided(parts=(part,)) if part == ONLY:
                return extent_value(graph, term.start)
            case Strided(parts=(part,)):
                value = self.value_of(part)
                value = pointwise("mul", value, term.step) if term.step > 1 else value
                if term.start == ZERO:
                    return value
                return pointwise("add", value, number_for(graph, term.start))
            case Joined(parts=parts):
                is_wide = term.extent.high > MAX_EXTENT
                first = self.value_of(parts[0])
                first = pointwise("cast", first, dtype=torch.int64) if is_wide else first
                return reduce(self._with_digit, parts[1:], first)
            case Digit(parts=(part,), place=place):
                value, weight = self.value_of(part), product_of(term.radices[place + 1 :])
                value = (
                    pointwise("floor_divide", value, weight.constant) if weight != ONE else value
                )
                return (
                    pointwise("remainder", value, term.radices[place].constant) if place else value
                )
            case Picked(parts=parts):
                dims = tuple(part.dim if isinstance(part, Along) else None for part in parts)
                return arranged(Use(term.index, dims), range(self.rank))
        return extent_value(graph, ZERO)

    def _with_digit(self, number: Node, digit: Position) -> Node:
        shifted = pointwise("mul", number, number_for(self.graph, digit.extent), dtype=number.dtype)
        return pointwise("add", shifted, self.value_of(digit), dtype=number.dtype)
