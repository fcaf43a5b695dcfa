"""A segment's start and length as integers of the kernel."""

from __future__ import annotations

from typing import NamedTuple

from fuser.ir.index.data import chosen
from fuser.ir.index.expr import ZERO, Expr, less, maximum, minimum
from fuser.ir.index.segments import Edge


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
