"""What a heuristic knows of a call, and what it returns."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

from fuser.arch.targets import Target
from fuser.ir.expr import Expr
from fuser.ir.fusion import Fusion


@dataclass(frozen=True)
class Layout:
    """An input as the caller holds it. Strides are in elements; a scalar has no dimensions."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int  # of its address, in bytes; at most 16


SCALAR = Layout((), (), 16)


def length_of(extent: int) -> Layout:
    """An input that is never read, and only gives a symbol its value."""
    return Layout((extent,), (0,), 16)


@dataclass(frozen=True)
class Call:
    inputs: tuple[Layout, ...]
    target: Target
    processors: int

    def size(self, fusion: Fusion, extent: Expr) -> int:
        """The value in this call of one of the fusion's extents."""
        places = {symbol.name: fusion._symbols[symbol] for symbol in extent.variables}
        return extent.evaluate({s: self.inputs[i].shape[dim] for s, (i, dim) in places.items()})


class Recipe(Hashable, Protocol):
    """A heuristic's decisions. It names no exact length, so calls of one size class share it."""

    def apply(self, fusion: Fusion) -> None:
        """Schedule the fusion, by calling public primitives only."""
