"""Integers that say where a segment lies. The device works them out from a tensor of cuts.

Neither is data: whatever the cuts hold, these lie between 0 and an extent.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from fuser.ir.index.data import chosen
from fuser.ir.index.expr import ZERO, Bounded, Expr, less, maximum, minimum


@dataclass(frozen=True, eq=False, repr=False)
class Edge(Bounded):
    """The greatest of `count` cuts, from `pointer[first]` on, clamped to below the limit."""

    pointer: str
    first: Expr
    stride: Expr
    count: Expr

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return self.first, self.stride, self.count, self.limit

    def spelling(self) -> str:
        return f"{self.pointer}:{super().spelling()}"

    def rebuild(self, arguments: list[Expr]) -> Expr:
        first, stride, count, limit = arguments
        return Edge(limit, self.pointer, first, stride, count).expr


@dataclass(frozen=True, eq=False, repr=False)
class Drawn(Bounded):
    """Of one tile of a ragged loop: its segment, its place in that, or that's start or length."""

    what: str
    tile: Expr

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return (self.tile,)

    def spelling(self) -> str:
        return f"{self.what}<{self.limit.key}:{super().spelling()}"

    def rebuild(self, arguments: list[Expr]) -> Expr:
        return replace(self, tile=arguments[0]).expr


class Cuts(NamedTuple):
    """Where they lie in memory, and the extent that they cut."""

    pointer: str
    first: Expr
    stride: Expr
    number: Expr
    total: Expr

    def start(self, segment: Expr) -> Expr:
        before = minimum(segment, self.number)
        if before == ZERO:
            return ZERO
        return Edge(self.total + 1, self.pointer, self.first, self.stride, before).expr

    def length(self, segment: Expr) -> Expr:
        last = chosen(less(segment, self.number + 1), self.total, ZERO)
        end = chosen(less(segment, self.number), self.start(segment + 1), last)
        return maximum(end - self.start(segment), ZERO)
