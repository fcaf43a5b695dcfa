"""Indices so regular that the gradient of their gather needs no scatter.

t[i + 3], t[9 - i], t[(i - 3) % n]     a *move*, which another gather undoes
t[i // 2], t[i % 8]                    *digits* of i, which a view makes dimensions
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from itertools import accumulate
from typing import NamedTuple

from fuser.ir.algebra.rearranging import composed
from fuser.ir.algebra.reindexing.indices import as_digit
from fuser.ir.algebra.reindexing.positions import extents_of
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.records import MAX_RANK, Graph, Node, Use
from fuser.ir.graph.reshaping import view_of
from fuser.ir.graph.sources import counting, number_for
from fuser.ir.index.data import Chosen, chosen
from fuser.ir.index.expr import ONE, Expr, less


class Move(NamedTuple):
    """The reader's own index plus an offset, or the offset less it."""

    offset: Expr
    is_reversed: bool = False
    wraps: bool = False  # a negative one counts from the end

    def undone(self, graph: Graph, length: Expr) -> Node:
        """For each element of the table, the reader's index that takes it."""
        place, offset = counting(graph, length), number_for(graph, self.offset)
        if self.is_reversed:
            return pointwise("sub", offset, place)
        source = pointwise("sub", place, offset)
        if not self.wraps:
            return source
        end = number_for(graph, length)
        is_inside = pointwise("lt", source, end)
        return pointwise("where", is_inside, source, pointwise("sub", source, end))


def move_of(position: Expr, counter: Expr, extent: Expr, length: Expr, graph: Graph) -> Move | None:
    """The reader counts up to `extent`, and the table is `length` long."""
    moves = [Move(position - counter), Move(position + counter, is_reversed=True)]
    if isinstance(position.atom, Chosen) and extent == length:
        plain = position.atom.otherwise
        if position == chosen(less(plain, 0), plain + length, plain):
            moves.append(Move(plain - counter, wraps=True))
    return next((move for move in moves if move.offset.variables <= graph.symbols.keys()), None)


class Run(NamedTuple):
    """A part of one of the reader's dimensions, and the table's dimension that it counts along."""

    extent: Expr
    place: int | None = None


class Digits(NamedTuple):
    runs: dict[int, list[Run]]  # of some of the reader's dimensions, the slowest first

    def viewed(
        self, gradient: Node, extents: list[Expr], table: Use, indices: dict[int, Use]
    ) -> tuple[Node, list[Expr], Use, dict[int, Use]]:
        """The same gather for a reader that has each run as a dimension."""

        def split(sizes: Sequence[Expr]) -> list[list[Run]]:
            return [self.runs.get(dim, [Run(size)]) for dim, size in enumerate(sizes)]

        runs = [run for each in split(extents) for run in each]
        starts = list(accumulate(map(len, split(extents)), initial=0))
        indices = {place: composed(index, starts) for place, index in indices.items()}
        for dim, (extent, place) in enumerate(runs):
            if place is not None:
                indices[place] = counting(gradient.graph, extent).as_operand(dim)
        own = [run.extent for each in split(extents_of(gradient)) for run in each]
        return view_of(gradient, own), [x.extent for x in runs], composed(table, starts), indices


def in_digits(
    indices: dict[int, Use],
    lengths: Sequence[Expr],
    extents: Sequence[Expr],
    kept: Set[object],
) -> Digits | None:
    """If each index is a digit of its own, of a dimension that is not among the `kept`."""
    found = {place: x for place, index in indices.items() if (x := as_digit(index, lengths[place]))}
    runs: dict[int, list[Run]] = {}
    left = dict(enumerate(extents))  # below the digits so far
    for place in sorted(found, key=lambda place: -found[place].weight.high):
        (dim, weight, _), length = found[place], lengths[place]
        span = weight * length
        above = left[dim] // span if span.value else ONE
        if dim in kept or length == ONE or above * span != left[dim]:
            return None
        runs.setdefault(dim, []).extend([Run(above), Run(length, place)])
        left[dim] = weight
    runs = {d: [x for x in (*own, Run(left[d])) if x.extent != ONE] for d, own in runs.items()}
    rank = len(extents) + sum(len(own) - 1 for own in runs.values())
    return Digits(runs) if found and len(found) == len(indices) and rank <= MAX_RANK else None
