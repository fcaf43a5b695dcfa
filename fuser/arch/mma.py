"""Tensor-core instructions, and which thread holds which element of their tiles.

A layout lists, from the lowest bit up, the step that each bit of the lane number and of the
element number makes in the tile. In the 16 x 8 accumulator, lane 5 holds four elements:

           n: 0 1 2 3 4 5 6 7
    m = 0     . . . . . . . .      lane = [n(2), n(4), m(1), m(2), m(4)]
    m = 1     . . 0 1 . . . .      element = [n(1), m(8)]
    m = 9     . . 2 3 . . . .
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, NamedTuple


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


class MmaLayout(Enum):
    """TT is A[M,K] B[K,N]; TN is A[M,K] B[N,K]; NT is A[K,M] B[K,N]; NN is A[K,M] B[N,K]."""

    TT = "TT"
    TN = "TN"
    NT = "NT"
    NN = "NN"

    @property
    def _a_is_k_major(self) -> bool:
        return self.value[0] == "T"

    @property
    def _b_is_k_major(self) -> bool:
        return self.value[1] == "N"


class Operand(Enum):
    A = "A"
    B = "B"
    Accumulator = "Accumulator"


class Macro(Enum):
    """A macro is the tile of one MMA step, named Family_M_N_K."""

    @property
    def family(self) -> str:
        return self.name.split("_")[0]

    @property
    def shape(self) -> tuple[int, int, int]:
        rows, columns, depth = map(int, self.name.split("_")[1:])
        return rows, columns, depth


_NAMES = [
    "Volta_16_16_4",
    *(f"{family}_16_{width}_16" for family in ("Turing", "Ampere") for width in (8, 16)),
    *(f"Hopper_64_{width}_16" for width in range(8, 257, 8)),
    *(f"Blackwell_64_{width}_16" for width in range(8, 257, 8)),
    *(f"Blackwell_128_{width}_16" for width in range(16, 257, 16)),
]
MmaMacro: Any = Macro("MmaMacro", _NAMES, module=__name__)  # type: ignore[call-arg, arg-type, misc]


def macro_named(family: str, rows: int, columns: int, depth: int = 16) -> Macro:
    return MmaMacro[f"{family}_{rows}_{columns}_{depth}"]


@dataclass(frozen=True)
class WarpInstruction:
    """An mma.sync. A macro larger than `shape` repeats it."""

    ptx: str  # {type} is f16 or bf16
    shape: tuple[int, int, int]
    a: Layout
    b: Layout
    c: Layout


_ROWS_AND_DEPTH = k(2, 4) + m(1, 2, 4)
_COLUMNS_AND_DEPTH = k(2, 4) + n(1, 2, 4)
A_16x16 = Layout(_ROWS_AND_DEPTH, k(1) + m(8) + k(8))
B_8x16 = Layout(_COLUMNS_AND_DEPTH, k(1, 8))
B_16x16 = Layout(_COLUMNS_AND_DEPTH, k(1, 8) + n(8))
C_16x8 = Layout(n(2, 4) + m(1, 2, 4), n(1) + m(8))
C_16x16 = Layout(C_16x8.lane, C_16x8.element + n(8))

_M16N8K16 = WarpInstruction(
    "mma.sync.aligned.m16n8k16.row.col.f32.{type}.{type}.f32", (16, 8, 16), A_16x16, B_8x16, C_16x8
)
_M16N8K8 = WarpInstruction(
    "mma.sync.aligned.m16n8k8.row.col.f32.{type}.{type}.f32",
    (16, 8, 8),
    a=Layout(_ROWS_AND_DEPTH, k(1) + m(8)),
    b=Layout(_COLUMNS_AND_DEPTH, k(1)),
    c=C_16x8,
)


@cache
def _m8n8k4(layout: MmaLayout) -> WarpInstruction:
    """Four 8 x 8 products at once, one per quad pair, which we lay out as one of 16 x 16."""
    a_lanes, a_elements = (m(1, 2), k(1, 2)) if layout._a_is_k_major else (k(1, 2), m(1, 2))
    b_lanes, b_elements = (n(1, 2), k(1, 2)) if layout._b_is_k_major else (k(1, 2), n(1, 2))
    a_order = "row" if layout._a_is_k_major else "col"
    b_order = "col" if layout._b_is_k_major else "row"
    quad_pair = n(8) + m(8)
    return WarpInstruction(
        f"mma.sync.aligned.m8n8k4.{a_order}.{b_order}.f32.{{type}}.{{type}}.f32",
        (16, 16, 4),
        a=Layout(a_lanes + quad_pair + m(4), a_elements),
        b=Layout(b_lanes + quad_pair + n(4), b_elements),
        c=Layout(m(1) + n(2) + quad_pair + m(4), n(1) + m(2) + n(4)),
    )


def warp_instruction(macro: Macro, layout: MmaLayout) -> WarpInstruction:
    if macro.family == "Volta":
        return _m8n8k4(layout)
    return _M16N8K8 if macro.family == "Turing" else _M16N8K16


def fragment(macro: Macro, layout: MmaLayout, operand: Operand) -> Layout:
    """How one warp holds its part of a macro's tile: 16 rows, and on Hopper 8 columns of C."""
    if macro.family == "Volta":
        instruction = _m8n8k4(layout)
        return {Operand.A: instruction.a, Operand.B: instruction.b}.get(operand, instruction.c)
    wide = macro.shape[1] == 16 and macro.family != "Hopper"
    if operand is Operand.A:
        return A_16x16
    if operand is Operand.B:
        return B_16x16 if wide else B_8x16
    return C_16x16 if wide else C_16x8
