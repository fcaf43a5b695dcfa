"""Loop axes as terms over a tensor's logical dimensions.

An axis is its own history. After `split(0, 128)` and `split(2, 64)` on [M, K], then a reorder and
a merge, the tensor's axes are

    Merge(Outer(Dim(0), 128), Outer(Dim(1), 64)), Inner(Dim(0), 128), Inner(Dim(1), 64)

so two axes are the same exactly when they are equal terms. `Space` gives terms their extents and
carries indices between the logical dimensions and any set of axes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from fuser.ir.index.data import chosen
from fuser.ir.index.digits import join_digits
from fuser.ir.index.expr import (
    ONE,
    ZERO,
    Expr,
    Var,
    ceil_divide,
    expr,
    guarded,
    less,
    maximum,
    minimum,
    product_of,
)


class Kind(Enum):
    Iteration = ""
    Broadcast = "b"
    Reduction = "r"
    Added = "+"  # loops take it for data, but all along it goes to one element of an output


@dataclass(frozen=True)
class Dimension:
    extent: Expr
    kind: Kind = Kind.Iteration
    is_hidden: bool = False  # from consumers, as the segments of a tensor that joins them are


BROADCAST = Dimension(ONE, Kind.Broadcast)


def dimension_of(extent: Expr) -> Dimension:
    return BROADCAST if extent == ONE else Dimension(extent)


class _Interned(type):
    """Equal terms are one object, so comparing and hashing them costs nothing."""

    terms: ClassVar[dict[tuple[object, ...], Any]] = {}

    def __call__(cls, *arguments: Any) -> Any:
        if (term := cls.terms.get(key := (cls, *arguments))) is None:
            new = super().__call__(*arguments)
            with_defaults = cls, *vars(new).values()
            term = cls.terms[key] = cls.terms.setdefault(with_defaults, new)
        return term


class Axis(metaclass=_Interned):
    @property
    def sources(self) -> tuple[Axis, ...]:
        return ()

    @cached_property
    def dims(self) -> frozenset[int]:
        """The logical dimensions behind this axis."""
        return frozenset().union(*(source.dims for source in self.sources))

    def history(self) -> Iterator[Axis]:
        yield self
        for source in self.sources:
            yield from source.history()


@dataclass(frozen=True, eq=False)
class Dim(Axis):
    number: int

    @cached_property
    def dims(self) -> frozenset[int]:
        return frozenset([self.number])


@dataclass(frozen=True, eq=False)
class Part(Axis):
    """One side of a split: whole = outer * extent(inner) + inner. The last tile may overhang."""

    whole: Axis
    factor: Expr
    is_inner: bool
    factor_is_inner: bool = True

    @property
    def sources(self) -> tuple[Axis, ...]:
        return (self.whole,)

    @property
    def sibling(self) -> Part:
        return Part(self.whole, self.factor, not self.is_inner, self.factor_is_inner)


@dataclass(frozen=True, eq=False)
class Merge(Axis):
    """Counts through `inner` for each `outer`; with a band, through that many outers first."""

    outer: Axis
    inner: Axis
    band: Expr = ONE

    @property
    def sources(self) -> tuple[Axis, ...]:
        return self.outer, self.inner


@dataclass(frozen=True, eq=False)
class Reversed(Axis):
    """Counts down."""

    whole: Axis

    @property
    def sources(self) -> tuple[Axis, ...]:
        return (self.whole,)


@dataclass(frozen=True, eq=False)
class Digits(Axis):
    """A mixed-radix number, highest digit first, such as a lane index.

    Unlike a merge it may mix kinds, and a digit that a tensor lacks leaves a Gap.
    """

    digits: tuple[Axis, ...]

    @property
    def sources(self) -> tuple[Axis, ...]:
        return self.digits


@dataclass(frozen=True, eq=False)
class Gap(Axis):
    """A digit that selects nothing: all its values hold the same element."""

    size: Expr


def split(whole: Axis, factor: Expr | int, inner: bool = True) -> tuple[Part, Part]:
    outer = Part(whole, expr(factor), False, inner)
    return outer, outer.sibling


def coarsen(axes: Iterable[Axis]) -> list[Axis]:
    """The simplest axes that fix the same elements: whole splits and all merges are undone."""
    pending, done = list(axes), list[Axis]()
    while pending:
        match axis := pending.pop(0):
            case Part() if axis.sibling in done:
                done.remove(axis.sibling)
                pending.append(axis.whole)
            case Dim() | Part():
                done.append(axis)
            case _:
                pending.extend(axis.sources)
    return done


def complement(axes: Iterable[Axis], rank: int) -> list[Axis]:
    """What is left of the dimensions once `axes` are taken out, in logical order."""
    used = dict.fromkeys(term for axis in axes for term in axis.history())
    left: list[Axis] = [Dim(number) for number in range(rank) if Dim(number) not in used]
    left += [term.sibling for term in used if isinstance(term, Part) and term.sibling not in used]
    return sorted(left, key=_significance)


def _significance(axis: Axis) -> tuple[int, ...]:
    match axis:
        case Dim(number):
            return (number,)
        case Part(whole, _, is_inner):
            return (*_significance(whole), is_inner)
    return max(map(_significance, axis.sources), default=(0,))


class Bands(NamedTuple):
    """Where one value of a merge with a band lies. The last band may be lower than the others."""

    band: Expr
    place_in_band: Expr
    band_row: Expr
    band_column: Expr


@dataclass(frozen=True)
class Space:
    """A tensor's dimensions. `unreduced` are pieces of a reduction that the tensor keeps apart."""

    dimensions: tuple[Dimension, ...]
    unreduced: frozenset[Axis] = frozenset()

    def extent(self, axis: Axis) -> Expr:
        match axis:
            case Dim(number):
                return self.dimensions[number].extent
            case Part(whole, factor, is_inner, factor_is_inner):
                return (
                    factor
                    if is_inner == factor_is_inner
                    else ceil_divide(self.extent(whole), factor)
                )
            case Gap(size):
                return size
        return product_of(map(self.extent, axis.sources))

    def substitute(self, values: Mapping[Var, Expr]) -> Space:
        if not any(symbol in values for d in self.dimensions for symbol in d.extent.variables):
            return self
        known = (replace(d, extent=d.extent.substitute(values)) for d in self.dimensions)
        return replace(self, dimensions=tuple(known))

    @cached_property
    def visible_dims(self) -> tuple[int, ...]:
        partial = frozenset().union(*(axis.dims for axis in self.unreduced))
        hidden = Kind.Reduction, Kind.Added
        numbered = ((n, d) for n, d in enumerate(self.dimensions) if not d.is_hidden)
        return tuple(n for n, d in numbered if d.kind not in hidden or n in partial)

    @cached_property
    def visible(self) -> tuple[Dimension, ...]:
        return tuple(self.dimensions[number] for number in self.visible_dims)

    @cached_property
    def are_real(self) -> tuple[bool, ...]:
        """For each dimension, whether it is no broadcast."""
        return tuple(dimension.kind is not Kind.Broadcast for dimension in self.dimensions)

    @cached_property
    def _kinds(self) -> dict[Axis, frozenset[Kind]]:
        kinds: dict[Axis, frozenset[Kind]] = {
            Dim(d): frozenset([x.kind]) for d, x in enumerate(self.dimensions)
        }
        return {**kinds, **dict.fromkeys(self.unreduced, frozenset([Kind.Iteration]))}

    def kinds(self, axis: Axis) -> frozenset[Kind]:
        if axis not in self._kinds:
            self._kinds[axis] = frozenset().union(*map(self.kinds, axis.sources))
        return self._kinds[axis]

    def is_broadcast(self, axis: Axis) -> bool:
        return self.kinds(axis) <= {Kind.Broadcast}

    def reduces(self, axis: Axis) -> bool:
        return Kind.Reduction in self.kinds(axis)

    def only_reduces(self, axis: Axis) -> bool:
        return self.reduces(axis) and not self.holds_data(axis)

    def holds_data(self, axis: Axis) -> bool:
        """Whether different values of the axis mean different elements of the result."""
        return not self.kinds(axis).isdisjoint((Kind.Iteration, Kind.Added))

    def value(self, axis: Axis, index: Sequence[Expr]) -> Expr:
        """Where the element at a logical index lies along an axis."""
        match axis:
            case Dim(number):
                return index[number]
            case Part(whole, _, is_inner):
                size = self.extent(axis if is_inner else axis.sibling)
                return (
                    self.value(whole, index) % size
                    if is_inner
                    else self.value(whole, index) // size
                )
            case Reversed(whole):
                return self.extent(whole) - 1 - self.value(whole, index)
            case Merge(outer, inner, band) if band != ONE:
                row = self.value(outer, index)
                top = row // band * band
                height = minimum(self.extent(outer) - top, band)
                return top * self.extent(inner) + self.value(inner, index) * height + row % band
        result = ZERO
        for source in axis.sources:
            result = join_digits(result, self.extent(source), self.value(source, index))
        return result

    def values(self, known: Mapping[Axis, Expr]) -> dict[Axis, Expr]:
        """The value of every term behind the `known` axes, back to the dimensions they cover."""
        values, pending = dict(known), list(known)
        while pending:
            axis = pending.pop()
            found = self._sources_of(axis, values)
            pending += [source for source in found if source not in values]
            values.update(found)
        return values

    def index(self, known: Mapping[Axis, Expr]) -> tuple[Expr, ...]:
        """The logical index of the element at these values of a complete set of axes."""
        values = self.values(known)
        return tuple(values[Dim(number)] for number in range(len(self.dimensions)))

    def bands(self, merge: Merge, value: Expr) -> Bands:
        size = merge.band * self.extent(merge.inner)
        band, place = value // size, value % size
        # Each divisor is known before the launch, which makes it a multiplication.
        rows = self.extent(merge.outer)
        is_whole, last = less((band + 1) * merge.band, rows + 1), maximum(rows % merge.band, ONE)
        row = chosen(is_whole, place % merge.band, place % last)
        return Bands(band, place, row, chosen(is_whole, place // merge.band, place // last))

    def _sources_of(self, axis: Axis, values: Mapping[Axis, Expr]) -> dict[Axis, Expr]:
        value = values[axis]
        match axis:
            case Part(whole) if axis.sibling in values and whole not in values:
                outer, inner = (axis.sibling, axis) if axis.is_inner else (axis, axis.sibling)
                value = join_digits(values[outer], self.extent(inner), values[inner])
                if not self.overhangs_past_the_end(whole):
                    value = guarded(value, self.extent(whole))
                return {whole: value}
            case Part():
                return {}
            case Reversed(whole):
                return {whole: _not_negative(self.extent(whole) - 1 - value, self.extent(whole))}
            case Merge(outer, inner, band) if band != ONE:
                at = self.bands(axis, value)
                return {
                    outer: at.band * band + at.band_row,
                    inner: at.band_column % self.extent(inner),
                }
        found = {}
        for source in reversed(axis.sources[1:]):
            found[source], value = value % self.extent(source), value // self.extent(source)
        if axis.sources and not self.overhangs_past_the_end(axis):  # division forgot the guard
            value = guarded(value, self.extent(axis.sources[0]))
        return found | dict.fromkeys(axis.sources[:1], value)

    def overhangs_past_the_end(self, axis: Axis) -> bool:
        """Whether too large a value leaves the tensor, rather than entering the next tile."""
        match axis:
            case Dim():
                return True
            case Part(whole, _, False):
                return self.overhangs_past_the_end(whole)
            case Merge(outer, _, band) if band == ONE and not self.is_broadcast(outer):
                return self.overhangs_past_the_end(outer)
        return False


def _not_negative(value: Expr, extent: Expr) -> Expr:
    """A value known to lie in [0, extent), in a form whose range says so."""
    return value if value.low >= 0 else value % extent


def axis_name(axis: Axis) -> str:
    """d0 is logical dimension 0; d0o and d0i are the outer and inner parts of its split."""
    match axis:
        case Dim(number):
            return f"d{number}"
        case Part(whole, _, is_inner):
            return axis_name(whole) + ("i" if is_inner else "o")
        case Merge(outer, inner):
            return f"({axis_name(outer)}*{axis_name(inner)})"
        case Reversed(whole):
            return f"-{axis_name(whole)}"
        case Digits():
            return "fragment"
    assert isinstance(axis, Gap)
    return "_"
