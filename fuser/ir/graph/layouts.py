"""How a schedule has laid out a tile: in shared memory, or over the threads of an MMA."""

from __future__ import annotations

from dataclasses import dataclass

from fuser.arch.mma import Macro
from fuser.ir.graph.axes import Axis


@dataclass(frozen=True)
class Storage:
    """The layout of a shared tile: dimensions from slowest to fastest, in panels of some bytes."""

    order: tuple[int, ...] | None = None
    swizzle: int = 0
    padding: int = 0  # bytes after each row
    is_in_pairs: bool = False  # each 16 of a row are in the order 0 1 8 9 2 3 10 11 ...
    box: tuple[int, ...] = ()  # of the input that it gathers from, if it holds just that
    is_of_scales: bool = False  # in the order of `scale_offset`


@dataclass(frozen=True)
class XorSwizzle:
    """Among `axes`, the element at (x, y) is stored at (x, x ^ y)."""

    axes: tuple[Axis, ...]
    x: Axis
    y: Axis


@dataclass(frozen=True)
class Fragment:
    """The axes that were an instruction's tile, by "m", "n" and "k", and what became of them."""

    macro: Macro
    tile: dict[str, Axis]
    axes: tuple[Axis, ...]
