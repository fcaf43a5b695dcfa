"""Every tensor-core instruction, as a row of data.

A schedule names a macro, the tile of one step, such as Hopper_64_256_16. `mma_of` gives the row
that computes it. The rest of the compiler reads the row's fields, and never tests a family's name.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache
from itertools import product
from typing import Any

import torch

from fuser.arch.layouts import Layout, Step, k, m, n
from fuser.arch.memories import MemoryType

Shape = tuple[int, int, int]  # M, N and K
PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}


class MmaLayout(Enum):
    """TT is A[M,K] B[K,N]; TN is A[M,K] B[N,K]; NT is A[K,M] B[K,N]; NN is A[K,M] B[N,K]."""

    TT = "TT"
    TN = "TN"
    NT = "NT"
    NN = "NN"

    @classmethod
    def of(cls, a_is_k_major: bool, b_is_k_major: bool) -> MmaLayout:
        return cls(("T" if a_is_k_major else "N") + ("N" if b_is_k_major else "T"))

    @property
    def a_is_k_major(self) -> bool:
        return self.value[0] == "T"

    @property
    def b_is_k_major(self) -> bool:
        return self.value[1] == "N"


class Operand(Enum):
    A = "A"
    B = "B"
    Accumulator = "Accumulator"


class Issuer(Enum):
    """The threads that issue an MMA together."""

    Warp = auto()
    Warpgroup = auto()  # four warps, each with 16 of the rows
    Thread = auto()  # one, for the whole block


@dataclass(frozen=True, eq=False)
class Mma:
    family: str
    ptx: str  # with places for {m}, {n}, {k}, and for the types of the {sums} and the {factors}
    macros: tuple[Shape, ...]
    formats: tuple[torch.dtype, ...]  # that the factors may have
    majors: tuple[MmaLayout, ...]  # in which it takes them
    issuer: Issuer
    memories: Mapping[Operand, tuple[MemoryType, ...]]  # where each may lie
    fragments: Mapping[Operand, Layout]  # how a warp holds each of those that may be Local
    shape: Shape | None = None  # of one instruction, if a macro repeats it
    accumulator: torch.dtype = torch.float32
    is_asynchronous: bool = False  # it runs in the background, and is waited for
    # A warp makes four products of 8 x 8. No ldmatrix fits them, and their sums are not laid out
    # as a next product's A.
    has_quad_pairs: bool = False
    descriptor_bits: Mapping[int, int] = field(default_factory=dict)  # of its high word, by swizzle

    def __repr__(self) -> str:
        return f"<{self.family} MMA>"

    @property
    def sums_in_tensor_memory(self) -> bool:
        return MemoryType.Tensor in self.memories[Operand.Accumulator]

    def spelled(self, shape: Shape, factors: torch.dtype) -> str:
        sizes = dict(zip("mnk", shape, strict=True))
        return self.ptx.format(
            **sizes, sums=PTX_TYPES[self.accumulator], factors=PTX_TYPES[factors]
        )


_A, _B, _C = Operand.A, Operand.B, Operand.Accumulator
_LOCAL, _SHARED, _TENSOR = MemoryType.Local, MemoryType.Shared, MemoryType.Tensor
_HALF_TYPES = torch.float16, torch.bfloat16
_IN_REGISTERS = dict.fromkeys(Operand, (_LOCAL,))
_TYPES = "{sums}.{factors}.{factors}.{sums}"

_A_16x8 = Layout(k(2, 4) + m(1, 2, 4), k(1) + m(8))
_A_16x16 = Layout(_A_16x8.lane, _A_16x8.element + k(8))
_B_8x8 = Layout(k(2, 4) + n(1, 2, 4), k(1))
_B_8x16 = Layout(_B_8x8.lane, k(1, 8))
_C_16x8 = Layout(n(2, 4) + m(1, 2, 4), n(1) + m(8))


def _volta(majors: MmaLayout) -> Mma:
    """We lay its four products out as one of 16 x 16."""
    a_lanes, a_elements = (m(1, 2), k(1, 2)) if majors.a_is_k_major else (k(1, 2), m(1, 2))
    b_lanes, b_elements = (n(1, 2), k(1, 2)) if majors.b_is_k_major else (k(1, 2), n(1, 2))
    a_order = "row" if majors.a_is_k_major else "col"
    b_order = "col" if majors.b_is_k_major else "row"
    quad_pair = n(8) + m(8)
    return Mma(
        "Volta",
        f"mma.sync.aligned.m8n8k4.{a_order}.{b_order}.{_TYPES}",
        macros=((16, 16, 4),),
        formats=(torch.float16,),
        majors=(majors,),
        issuer=Issuer.Warp,
        memories=_IN_REGISTERS,
        fragments={
            _A: Layout(a_lanes + quad_pair + m(4), a_elements),
            _B: Layout(b_lanes + quad_pair + n(4), b_elements),
            _C: Layout(m(1) + n(2) + quad_pair + m(4), n(1) + m(2) + n(4)),
        },
        has_quad_pairs=True,
    )


MMAS = (
    *map(_volta, MmaLayout),
    Mma(
        "Turing",
        "mma.sync.aligned.m{m}n{n}k{k}.row.col." + _TYPES,
        macros=((16, 8, 16), (16, 16, 16)),
        shape=(16, 8, 8),
        formats=(torch.float16,),
        majors=(MmaLayout.TN,),
        issuer=Issuer.Warp,
        memories=_IN_REGISTERS,
        fragments={_A: _A_16x8, _B: _B_8x8, _C: _C_16x8},
    ),
    Mma(
        "Ampere",
        "mma.sync.aligned.m{m}n{n}k{k}.row.col." + _TYPES,
        macros=((16, 8, 16), (16, 16, 16)),
        shape=(16, 8, 16),
        formats=_HALF_TYPES,
        majors=(MmaLayout.TN,),
        issuer=Issuer.Warp,
        memories=_IN_REGISTERS,
        fragments={_A: _A_16x16, _B: _B_8x16, _C: _C_16x8},
    ),
    Mma(
        "Hopper",
        "wgmma.mma_async.sync.aligned.m{m}n{n}k{k}.{sums}.{factors}.{factors}",
        macros=tuple(product([64], range(8, 257, 8), [16])),
        formats=_HALF_TYPES,
        majors=tuple(MmaLayout),
        issuer=Issuer.Warpgroup,
        is_asynchronous=True,
        memories={_A: (_SHARED, _LOCAL), _B: (_SHARED,), _C: (_LOCAL,)},
        fragments={_A: _A_16x16, _C: _C_16x8},  # of every 8 columns
        descriptor_bits={0: 0, 128: 1 << 30, 64: 2 << 30, 32: 3 << 30},
    ),
    Mma(
        "Blackwell",
        "tcgen05.mma.cta_group::1.kind::f16",
        macros=(*product([64], range(8, 257, 8), [16]), *product([128], range(16, 257, 16), [16])),
        formats=_HALF_TYPES,
        majors=tuple(MmaLayout),
        issuer=Issuer.Thread,
        is_asynchronous=True,
        memories={_A: (_SHARED, _TENSOR), _B: (_SHARED,), _C: (_TENSOR,)},
        fragments={},
        # Bit 14 is the descriptor's version.
        descriptor_bits={0: 0x4000, 128: 0x40004000, 64: 0x80004000, 32: 0xC0004000},
    ),
)


class Macro(Enum):
    """A macro is the tile of one MMA step, named Family_M_N_K."""

    @property
    def family(self) -> str:
        return self.name.split("_")[0]

    @property
    def shape(self) -> Shape:
        rows, columns, depth = map(int, self.name.split("_")[1:])
        return rows, columns, depth


_NAMES = dict.fromkeys("{}_{}_{}_{}".format(x.family, *shape) for x in MMAS for shape in x.macros)
MmaMacro: Any = Macro("MmaMacro", [*_NAMES], module=__name__)  # type: ignore[call-arg, arg-type, misc]


def macro_named(family: str, rows: int, columns: int, depth: int = 16) -> Macro:
    return MmaMacro[f"{family}_{rows}_{columns}_{depth}"]


@cache
def mma_of(macro: Macro, layout: MmaLayout = MmaLayout.TN) -> Mma:
    """The row for these majors. If none takes them, the loads must transpose the operands."""
    rows = [x for x in MMAS if x.family == macro.family and macro.shape in x.macros]
    return next((row for row in rows if layout in row.majors), rows[0])


def fragment(macro: Macro, layout: MmaLayout, operand: Operand) -> Layout:
    """How a warp holds an operand of a macro: as of one instruction, repeated along K, then N."""
    mma = mma_of(macro, layout)
    once, repeats = mma.fragments[operand], list[Step]()
    for name in "kn":
        place = "mnk".index(name)
        size = (mma.shape or macro.shape)[place]
        while name in once.dimensions and size < macro.shape[place]:
            repeats.append(Step(name, size))
            size *= 2
    return replace(once, element=(*once.element, *repeats))
