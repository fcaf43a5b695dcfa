"""Integers that say where a segment lies. The device works them out from a tensor of cuts.

Neither is data: whatever the cuts hold, these lie between 0 and an extent.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fuser.ir.index.expr import Bounded, Expr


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
