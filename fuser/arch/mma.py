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
Formats = tuple[torch.dtype, torch.dtype]  # of A and of B
PTX_TYPES = {  # of factors
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float4_e2m1fn_x2: "e2m1",
    torch.int8: "s8",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "tf32",
}


def sums_type(factors: torch.dtype) -> torch.dtype:
    return torch.float32 if factors.is_floating_point else torch.int32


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
    ptx: str  # with places for {m}, {n}, {k}, and for the types of the {sums}, {a} and {b}
    macros: tuple[Shape, ...]
    formats: tuple[torch.dtype, ...]  # that the factors may have
    majors: tuple[MmaLayout, ...]  # in which it takes them
    issuer: Issuer
    memories: Mapping[Operand, tuple[MemoryType, ...]]  # where each may lie
    fragments: Mapping[Operand, Layout]  # how a warp holds each of those that may be Local
    shape: Shape | None = None  # of one instruction, if a macro repeats it
    # Its floating sums are cut to 13 bits, so after this depth they must move to float32.
    longest_run: int = 0
    is_exact: bool = False  # it parts each float32 into two TF32s, and makes three products
    # Its 8-bit A lies as sums do, which puts each 16 of the depth in another order.
    is_in_pairs: bool = False
    scale_format: torch.dtype | None = None  # if it scales each factor, by blocks along the depth
    scale_block: int = 0  # in elements, of which each pair of FP4 is one
    blocks: int = 1  # whose macros one instruction computes. Each of them holds a share of B.
    is_asynchronous: bool = False  # it runs in the background, and is waited for
    # A warp makes four products of 8 x 8. No ldmatrix fits them, and their sums are not laid out
    # as a next product's A.
    has_quad_pairs: bool = False
    descriptor_bits: Mapping[int, int] = field(default_factory=dict)  # of its high word, by swizzle

    def __repr__(self) -> str:
        """Each row's is its own, as the disk cache knows a recipe by its repr."""
        return f"<{self.family} MMA {MMAS.index(self)}>"

    @property
    def sums_in_tensor_memory(self) -> bool:
        return MemoryType.Tensor in self.memories[Operand.Accumulator]

    @property
    def element_bytes(self) -> int:
        return self.formats[0].itemsize

    def has_ldmatrix(self, is_k_major: bool) -> bool:
        """Whether that loads its fragments from a tile. It transposes only 16-bit elements."""
        fits = self.element_bytes == 2 or (self.element_bytes == 1 and is_k_major)
        return fits and not self.has_quad_pairs

    def spelled(self, shape: Shape, formats: Formats) -> str:
        a, b = (PTX_TYPES[dtype] for dtype in formats)
        sums = "f32" if formats[0].is_floating_point else "s32"
        return self.ptx.format(**dict(zip("mnk", shape, strict=True)), sums=sums, a=a, b=b)


_A, _B, _C = Operand.A, Operand.B, Operand.Accumulator
_LOCAL, _SHARED, _TENSOR = MemoryType.Local, MemoryType.Shared, MemoryType.Tensor
_HALF_TYPES = torch.float16, torch.bfloat16
_FLOAT8_TYPES = torch.float8_e4m3fn, torch.float8_e5m2
_FLOAT4 = (torch.float4_e2m1fn_x2,)
_IN_REGISTERS = dict.fromkeys(Operand, (_LOCAL,))
_TYPES = "{sums}.{a}.{b}.{sums}"

_A_16x8 = Layout(k(2, 4) + m(1, 2, 4), k(1) + m(8))
_A_16x16 = Layout(_A_16x8.lane, _A_16x8.element + k(8))
_B_8x8 = Layout(k(2, 4) + n(1, 2, 4), k(1))
_B_8x16 = Layout(_B_8x8.lane, k(1, 8))
_C_16x8 = Layout(n(2, 4) + m(1, 2, 4), n(1) + m(8))
_A_16x32 = Layout(k(4, 8) + m(1, 2, 4), k(1, 2) + m(8) + k(16))
_B_8x32 = Layout(k(4, 8) + n(1, 2, 4), k(1, 2, 16))
_A_TF32 = Layout(k(1, 2) + m(1, 2, 4), m(8) + k(4))
# Where both operands are in registers, any order of K will do. In this one, sums are the next A.
_A_TF32_IN_PAIRS = Layout(_A_16x8.lane, m(8) + k(1))
_A_16x32_IN_PAIRS = Layout(_A_16x8.lane, k(1, 8) + m(8) + k(16))
_B_8x32_IN_PAIRS = Layout(_B_8x8.lane, k(1, 8, 16))
DEPTH_IN_PAIRS = k(1, 8, 2, 4, 16)  # as the places of such an instruction's depth count it
_K_MAJOR = (MmaLayout.TN,)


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


def _of_a_warp(family: str, depth: int, formats: tuple[torch.dtype, ...], *a_b: Layout) -> Mma:
    return Mma(
        family,
        "mma.sync.aligned.m{m}n{n}k{k}.row.col." + _TYPES,
        macros=((16, 8, depth), (16, 16, depth)),
        shape=(16, 8, depth),
        formats=formats,
        majors=_K_MAJOR,
        issuer=Issuer.Warp,
        memories=_IN_REGISTERS,
        fragments=dict(zip(Operand, (*a_b, _C_16x8), strict=True)),
    )


def _hopper(depth: int, formats: tuple[torch.dtype, ...], a: Layout) -> Mma:
    widths = (8, 24, *range(16, 257, 16)) if torch.int8 in formats else range(8, 257, 8)
    return Mma(
        "Hopper",
        "wgmma.mma_async.sync.aligned.m{m}n{n}k{k}.{sums}.{a}.{b}",
        macros=tuple(product([64], widths, [depth])),
        formats=formats,
        majors=tuple(MmaLayout) if formats == _HALF_TYPES else _K_MAJOR,
        issuer=Issuer.Warpgroup,
        is_asynchronous=True,
        memories={_A: (_SHARED, _LOCAL), _B: (_SHARED,), _C: (_LOCAL,)},
        fragments={_A: a, _C: _C_16x8},  # of every 8 columns
        descriptor_bits={0: 0, 128: 1 << 30, 64: 2 << 30, 32: 3 << 30},
    )


def _blackwell(depth: int, formats: tuple[torch.dtype, ...], kind: str) -> Mma:
    short, tall = range(8, 257, 8), range(16, 257, 16)
    return Mma(
        "Blackwell",
        f"tcgen05.mma.cta_group::1.kind::{kind}",
        macros=(*product([64], short, [depth]), *product([128], tall, [depth])),
        formats=formats,
        majors=tuple(MmaLayout) if formats == _HALF_TYPES else _K_MAJOR,
        issuer=Issuer.Thread,
        is_asynchronous=True,
        memories={_A: (_SHARED, _TENSOR), _B: (_SHARED,), _C: (_TENSOR,)},
        fragments={},
        # Bit 14 is the descriptor's version.
        descriptor_bits={0: 0x4000, 128: 0x40004000, 64: 0x80004000, 32: 0xC0004000},
    )


def _scaled(
    name: str, formats: tuple[torch.dtype, ...], kind: str, scales: torch.dtype, block: int
) -> Mma:
    """`block` counts numbers."""
    plain = _blackwell(32, formats, f"{kind}.block_scale.block{block}")
    return replace(
        plain,
        family=f"Blackwell{name}",
        macros=tuple(shape for shape in plain.macros if shape[0] == 128),
        scale_format=scales,
        scale_block=block // 2 if formats == _FLOAT4 else block,
    )


def _of_two_blocks(mma: Mma) -> Mma:
    macros = tuple(shape for shape in mma.macros if shape[0] == 128)
    ptx, memories = mma.ptx.replace("group::1", "group::2"), {**mma.memories, _A: (_SHARED,)}
    family = f"{mma.family}Pair"
    return replace(mma, family=family, ptx=ptx, macros=macros, memories=memories, blocks=2)


_BLACKWELL = (
    _scaled("Mxfp8", _FLOAT8_TYPES, "mxf8f6f4", torch.float8_e8m0fnu, 32),
    _scaled("Mxfp4", _FLOAT4, "mxf4", torch.float8_e8m0fnu, 32),
    _scaled("Nvfp4", _FLOAT4, "mxf4nvf4", torch.float8_e4m3fn, 16),
    _blackwell(8, (torch.float32,), "tf32"),
    _blackwell(32, _FLOAT8_TYPES, "f8f6f4"),
    _blackwell(16, _HALF_TYPES, "f16"),
)
_TF32 = _of_a_warp("Ampere", 8, (torch.float32,), _A_TF32_IN_PAIRS, _B_8x8)
_TURING = _of_a_warp("Turing", 8, (torch.float16,), _A_16x8, _B_8x8)
_IN_PAIRS = (
    _of_a_warp("AdaInPairs", 32, _FLOAT8_TYPES, _A_16x32_IN_PAIRS, _B_8x32_IN_PAIRS),
    replace(_hopper(32, _FLOAT8_TYPES, _A_16x32_IN_PAIRS), family="HopperInPairs"),
)
MMAS = (
    *(replace(mma, longest_run=128, is_in_pairs=True) for mma in _IN_PAIRS),
    *map(_volta, MmaLayout),
    replace(_TURING, macros=((16, 8, 16), (16, 16, 16))),
    replace(_TF32, family="Exact", is_exact=True),
    replace(_of_a_warp("Ada", 32, _FLOAT8_TYPES, _A_16x32, _B_8x32), longest_run=128),
    _TF32,
    _of_a_warp("Ampere", 32, (torch.int8,), _A_16x32, _B_8x32),
    _of_a_warp("Ampere", 16, _HALF_TYPES, _A_16x16, _B_8x16),
    _hopper(8, (torch.float32,), _A_TF32),
    replace(_hopper(32, (*_FLOAT8_TYPES, torch.int8), _A_16x32), longest_run=128),
    _hopper(16, _HALF_TYPES, _A_16x16),
    *map(_of_two_blocks, _BLACKWELL),
    *_BLACKWELL,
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
