"""Which thread holds which element of a tensor core's tile.

A layout lists, from the lowest bit up, the step that each bit of the lane number and of the
element number makes in the tile. In the 16 x 8 accumulator, lane 5 holds four elements:

           n: 0 1 2 3 4 5 6 7
    m = 0     . . . . . . . .      lane = [n(2), n(4), m(1), m(2), m(4)]
    m = 1     . . 0 1 . . . .      element = [n(1), m(8)]
    m = 9     . . 2 3 . . . .
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Step(NamedTuple):
    dimension: str  # "m", "n" or "k"
    size: int


def m(*sizes: int) -> tuple[Step, ...]:
    return tuple(Step("m", size) for size in sizes)


def n(*sizes: int) -> tuple[Step, ...]:
    return tuple(Step("n", size) for size in sizes)


def k(*sizes: int) -> tuple[Step, ...]:
    return tuple(Step("k", size) for size in sizes)


@dataclass(frozen=True)
class Layout:
    lane: tuple[Step, ...]
    element: tuple[Step, ...]

    def __post_init__(self) -> None:
        assert len(self.lane) == 5 and len({*self.lane, *self.element}) == 5 + len(self.element)

    @property
    def dimensions(self) -> str:
        """Those of "mnk" along which it steps."""
        found = {step.dimension for step in (*self.lane, *self.element)}
        return "".join(name for name in "mnk" if name in found)
