"""Where a reader finds its elements: for each dimension of a tensor, a term over the reader's.

If r = view(t, [M, 2, n])[:, 1], then r reads t at

    Along(dim=0), Strided(Along(dim=1), start=n, step=1)

Terms pass unchanged through pointwise operations, and grow through views and slices.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from fuser.ir.graph.operations import Gather, Slice, View
from fuser.ir.graph.records import Node, Use
from fuser.ir.index.expr import ONE, ZERO, Expr, expr, product_of


@dataclass(frozen=True)
class Position:
    """An index into a dimension of this extent."""

    extent: Expr
    parts: tuple[Position, ...]


@dataclass(frozen=True)
class Along(Position):
    """The reader's index along one of its dimensions."""

    dim: int


@dataclass(frozen=True)
class Strided(Position):
    """start + step * its part."""

    start: Expr
    step: int


@dataclass(frozen=True)
class Joined(Position):
    """The number whose digits are its parts, the slowest first."""


@dataclass(frozen=True)
class Digit(Position):
    """One digit of its part."""

    radices: tuple[Expr, ...]
    place: int


@dataclass(frozen=True)
class Picked(Position):
    """The element of a tensor of indices that is at its parts. It may be out of range."""

    index: Node


ONLY = Position(ONE, ())  # in a dimension of extent 1
Read = tuple[Position, ...]  # one for each visible dimension


def extents_of(tensor: Node) -> list[Expr]:
    return [dimension.extent for dimension in tensor.visible()]


def along(dim: int, extent: Expr) -> Position:
    return ONLY if extent == ONE else Along(extent, (), dim)


def terms_in(positions: Iterable[Position]) -> Iterator[Position]:
    for position in positions:
        yield position
        yield from terms_in(position.parts)


def reader_extents(read: Iterable[Position]) -> dict[int, Expr]:
    """The reader's dimensions that these positions vary along, in the order of their mention."""
    return {term.dim: term.extent for term in terms_in(read) if isinstance(term, Along)}


def whole(tensor: Node) -> Read:
    """Every element, where it is."""
    return normalised(tensor, own_positions(tensor))[0]


def own_positions(tensor: Node) -> Read:
    return tuple(along(dim, extent) for dim, extent in enumerate(extents_of(tensor)))


def normalised(tensor: Node, positions: Sequence[Position]) -> tuple[Read, list[int]]:
    """The read with its reader's dimensions numbered as they appear, and their old numbers."""
    numbers: dict[int, int] = {}

    def renumbered(term: Position) -> Position:
        if isinstance(term, Along):
            return Along(term.extent, (), numbers.setdefault(term.dim, len(numbers)))
        return replace(term, parts=tuple(map(renumbered, term.parts)))

    read = tuple(
        ONLY if extent == ONE else renumbered(replace(position, extent=extent))
        for position, extent in zip(positions, extents_of(tensor), strict=True)
    )
    return read, list(numbers)


# ---- Building terms ----


def strided(part: Position, start: Expr, step: int, extent: Expr) -> Position:
    if isinstance(part, Strided):
        return strided(part.parts[0], start + part.start * step, step * part.step, extent)
    if (start, step, extent) == (ZERO, 1, part.extent):
        return part
    return Strided(extent, (part,), start, 1 if part == ONLY else step)


def joined(parts: Sequence[Position], radices: Sequence[Expr]) -> Position:
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Digit) and list(parts) == digits(first.parts[0], radices):
        return first.parts[0]
    varying = [number for number, part in enumerate(parts) if not _is_fixed(part)]
    weights = [product_of(radices[n + 1 :]) for n in range(len(parts))]
    if len(varying) == 1 and (step := weights[varying[0]].value):
        start = ZERO
        for number, part in enumerate(parts):
            if number not in varying and isinstance(part, Strided):
                start += part.start * weights[number]
        return strided(parts[varying[0]], start, step, product_of(radices))
    sized = (replace(part, extent=radix) for part, radix in zip(parts, radices, strict=True))
    return Joined(product_of(radices), tuple(sized))


def _is_fixed(term: Position) -> bool:
    return isinstance(term, Strided) and term.parts == (ONLY,)


def digits(number: Position, radices: Sequence[Expr]) -> list[Position]:
    if len(radices) == 1:
        return [number]
    if isinstance(number, Joined) and [x.extent for x in number.parts[1:]] == list(radices[1:]):
        return list(number.parts)
    return [Digit(radix, (number,), tuple(radices), place) for place, radix in enumerate(radices)]


def regrouped(
    positions: Sequence[Position],
    groups: Iterable[tuple[Sequence[int], Sequence[int]]],
    viewed: Node,
    view: Node,
) -> Read:
    """The positions in a tensor, from those in a view of it. Groups pair their dimensions."""
    old, new = extents_of(viewed), extents_of(view)
    found = [ONLY] * len(old)
    for group in groups:
        sources, results = [d for d in group[0] if old[d] != ONE], group[1]
        if sources:
            results = [d for d in results if new[d] != ONE]
            number = joined([positions[d] for d in results], [new[d] for d in results])
            for dim, digit in zip(sources, digits(number, [old[d] for d in sources]), strict=True):
                found[dim] = digit
    return tuple(found)


def is_regular(view: Node) -> bool:
    """Whether a view's groups show where all its elements go, without the call's constraints."""
    assert isinstance(view.operation, View)
    sides = extents_of(view.producers[0]), extents_of(view)
    groups = [
        [[dim for dim in dims if side[dim] != ONE] for dims, side in zip(group, sides, strict=True)]
        for group in view.operation.groups
    ]
    counts = [sum(len(group[n]) for group in groups) for n in (0, 1)]
    is_paired = all(bool(sources) == bool(results) for sources, results in groups)
    return is_paired and counts == [len(side) - side.count(ONE) for side in sides]


# ---- From a tensor to its operands ----


def seen_through(use: Use, positions: Sequence[Position]) -> Read:
    pairs = zip(use.dims, extents_of(use.tensor), strict=True)
    return tuple(ONLY if dim is None or extent == ONE else positions[dim] for dim, extent in pairs)


def operand_positions(tensor: Node, read: Read) -> list[Read]:
    """For each use. Reduced and gathered dimensions are whole, and numbered after the reader's."""
    operation, count = tensor.operation, len(reader_extents(read))
    logical = dict(zip(tensor.visible_dims(), read, strict=True))
    for dim, dimension in enumerate(tensor.space.dimensions):
        if dim not in logical:
            logical[dim], count = along(count, dimension.extent), count + 1
    found = [seen_through(use, [logical[d] for d in sorted(logical)]) for use in operation.uses]
    if isinstance(operation, View):
        return [regrouped(read, operation.groups, tensor.producers[0], tensor)]
    if not isinstance(operation, Slice | Gather):
        return found
    first, table = operation.uses[0], list(found[0])
    for dim, extent in enumerate(extents_of(first.tensor)):
        if first.dims[dim] is None and isinstance(operation, Slice):
            start = tensor.graph.resolve(operation.start)
            table[dim] = strided(read[dim], start, operation.step, extent)
        elif first.dims[dim] is None:
            table[dim], count = along(count, extent), count + 1
    return [tuple(table), *found[1:]]


def gathered_positions(gather: Node) -> Read:
    """Where a gather reads its first operand, when it is in range."""
    (table, *indices), read = gather.operation.uses, whole(gather)
    picks = (Picked(ONE, seen_through(index, read), index.tensor) for index in indices)
    plain = zip(table.dims, seen_through(table, read), strict=True)
    return tuple(next(picks) if dim is None else position for dim, position in plain)


# ---- Questions ----


def has(read: Iterable[Position], kind: type[Position]) -> bool:
    return any(isinstance(term, kind) for term in terms_in(read))


def peeled(read: Sequence[Position]) -> tuple[list[int], Sequence[Position]] | None:
    """Dimensions that one slice or view would replace, and the positions in what replaces them."""
    for dim, term in enumerate(read):
        if isinstance(term, Strided | Joined):
            return [dim], term.parts
        if isinstance(term, Digit):
            places = {
                other.place: number
                for number, other in enumerate(read)
                if isinstance(other, Digit)
                and (other.parts, other.radices) == (term.parts, term.radices)
            }
            if len(places) == len(term.radices):
                return [places[place] for place in sorted(places)], term.parts
    return None


def replaced(
    read: Sequence[Position], dims: Sequence[int], parts: Sequence[Position]
) -> list[Position]:
    """With the parts in the place of the first of these dimensions, and without the others."""
    later = [term for dim, term in enumerate(read) if dim > min(dims) and dim not in dims]
    return [*read[: min(dims)], *parts, *later]


def is_alias_of(read: Sequence[Position]) -> bool:
    """Whether slices, views and permutations can do it, so that it reads no element twice."""
    while step := peeled(read):
        read = replaced(read, *step)
    varying = [term for term in read if term != ONLY]
    is_plain = all(isinstance(term, Along) for term in varying)
    return is_plain and len(reader_extents(varying)) == len(varying)


def is_regular_read(read: Sequence[Position]) -> bool:
    """Whether, past slices and views, each position is one index or a digit of the reader's own."""
    while step := peeled(read):
        read = replaced(read, *step)
    return all(isinstance(term.parts[0], Along) for term in read if isinstance(term, Digit))


def fits_in_one(reads: Iterable[Read]) -> bool:
    """Whether they take no more elements together than the tensor has.

    It only decides what is cheaper, so it is enough to try symbols at a small and a large value.
    """
    slices = [{term for term in terms_in(read) if isinstance(term, Strided)} for read in reads]

    def share(term: Strided, value: int) -> Fraction:
        taken, length = (
            extent.substitute(dict.fromkeys(extent.variables, expr(value))).constant
            for extent in (term.parts[0].extent, term.extent)
        )
        return Fraction(taken, max(length, 1))

    return all(
        sum(math.prod(share(term, value) for term in terms) for terms in slices) <= 1
        for value in (24, 3 * 2**20)
    )
