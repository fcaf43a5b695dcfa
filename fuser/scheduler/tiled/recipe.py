"""Every decision of a tiled kernel, as a value. Each optimisation can be left out on its own.

An axis is *owned* if its tiles go to different blocks, *whole* if one tile holds it, and otherwise
*walked* by a loop. The batch is always owned.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

from fuser.arch.mma import Issuer, Mma
from fuser.ir.graph.enums import LoadStoreOp, ParallelType
from fuser.scheduler.tiled.raw_tiles import RawInputs
from fuser.scheduler.tiled.structure import COLUMN, DEPTH, ROW, WIDTH


@dataclass(frozen=True)
class Load:
    """How one operand reaches shared memory."""

    instruction: LoadStoreOp | None
    is_k_major: bool
    stages: int
    same_as: int | None = None  # the operand whose tile it reads, in place of one of its own
    transposes: bool = False  # it passes through fragments, as the MMA cannot read it as it lies
    is_turned: bool = False  # threads transpose it on its way there
    is_gathered: bool = False  # row by row, which loader warps can do with cp.async
    evicts_first: bool = False
    pace: int = 0  # the steps within which all blocks stay of each other


@dataclass(frozen=True)
class Staged:
    """A source of the pointwise work that arrives by TMA, in each step or for each patch."""

    name: str
    box: tuple[str, ...]  # its tile's sides, the one of stride 1 last
    pool: str = ""  # in an epilogue: the side of the operand whose stages it takes over
    columns: int = 0  # and how many of its columns one of those holds


@dataclass(frozen=True)
class Packing:
    """So many entries of an axis of the batch share the rows of each tile."""

    label: str
    count: int


@dataclass(frozen=True)
class Addition:
    """How each step's product over the rows is made, which is then added to global memory."""

    sides: tuple[str, str]  # of its MMAs: M and N
    shared: str  # the side that the warpgroups share out
    is_eager: bool  # a product may start while other factors are still in float32
    stages: int = 1  # of its result


@dataclass(frozen=True)
class Tiled:
    mma: Mma
    dims: tuple[int, int]  # of the first product: its rows and its columns
    rows: int  # these four are the tile
    columns: int
    depth: int
    width: int
    groups: tuple[int, int]  # of threads, along rows and along columns: warps, or warpgroups
    loads: tuple[Load, ...]
    stores_by_tma: tuple[bool, ...]
    stores_by_warps: tuple[tuple[int, int], ...] = ()  # an output's number, and its patch's vector
    owned: tuple[str, ...] = (ROW, COLUMN)
    bounded: tuple[str, ...] = ()  # the labels whose whole extent fits one tile
    packing: Packing | None = None
    addition: Addition | None = None
    blocks: ParallelType = ParallelType.BIDx
    band: int = 1  # so many rows of tiles, or batch entries if it streams, advance together
    last_rows_first: bool = False
    specializes: bool = False
    overlaps: bool = False
    patch_stages: int = 2  # a patch is the 16 rows by up to 64 columns that a warp stores at once
    plain_patch: int = 0  # the columns of one that is not swizzled, and so can have any number
    takes_turns: bool = False
    teams: int = 1
    cluster: tuple[str, ...] = ()  # each label doubles the blocks that work together along it
    row_blocks: int = 0  # or else so many of them hold whole rows
    fragment_stages: int = 1  # with two, a warp loads its next fragments under these MMAs
    rows_in_registers: bool = False  # an operand that stays is read from shared memory once
    prologue_in_registers: tuple[str, ...] = ()  # along these sides
    raw_inputs: RawInputs = ()  # of which its gathers' tiles hold only a box
    chains: bool = False  # each product starts from the sums of the one before
    pools_stages: bool = False  # and takes over its stages
    staged: tuple[Staged, ...] = ()
    spare_registers: int = field(default=255, compare=False)  # for what is loaded ahead
    side_stages: int = 0  # of each of those
    accumulators: int = 1  # of each first product in tensor memory; more need a warp that issues
    is_fitted: bool = field(default=False, compare=False)  # to the waves of one call, as a whole
    slack: float = 8.0  # of the rolling maximum

    @cached_property
    def tile(self) -> dict[str, int]:
        return {ROW: self.rows, COLUMN: self.columns, DEPTH: self.depth, WIDTH: self.width}

    @cached_property
    def held(self) -> dict[str, int]:
        """The part of the operands' tiles that one block holds."""
        return self.tile | {COLUMN: self.columns // self.mma.blocks}

    @cached_property
    def spans(self) -> dict[str, int]:
        """How far a tile reaches along each axis that it cuts."""
        if not (packing := self.packing):
            return self.tile
        return self.tile | {ROW: self.rows // packing.count, packing.label: packing.count}

    @property
    def warps(self) -> int:
        """That work on one tile."""
        return math.prod(self.groups) * (1 if self.mma.issuer is Issuer.Warp else 4)

    def together(self, label: str) -> int:
        """The blocks of a cluster along one axis."""
        return (label == COLUMN and self.row_blocks) or 1 << self.cluster.count(label)

    @property
    def cluster_size(self) -> int:
        return self.row_blocks or 1 << len(self.cluster)

    @property
    def walked(self) -> str:
        """The axis of its outermost loop, which a split shares out."""
        return DEPTH if COLUMN in self.owned else COLUMN

    @property
    def run(self) -> int:
        return self.tile[self.walked]

    @property
    def gathers(self) -> bool:
        """Whether its loader is a whole warpgroup, which copies some operand with cp.async."""
        return self.specializes and any(load.is_gathered for load in self.loads)

    @property
    def stages_patches(self) -> bool:
        """Whether sources of the epilogue follow the operands through their stages."""
        return any(each.pool for each in self.staged)

    @property
    def is_stream_k(self) -> bool:
        return self.blocks is ParallelType.StreamK

    def has_patches(self, output: int) -> bool:
        return self.stores_by_tma[output] or output in dict(self.stores_by_warps)

    def with_padded_rows(self, output: int) -> Tiled:
        """For an output whose rows turn out to start aligned, so that TMA can store its patches."""
        others = tuple(each for each in self.stores_by_warps if each[0] != output)
        if self.mma.issuer is not Issuer.Warpgroup or others == self.stores_by_warps:
            return self
        by_tma = tuple(x or number == output for number, x in enumerate(self.stores_by_tma))
        return replace(self, stores_by_tma=by_tma, stores_by_warps=others, patch_stages=1)

    def has_tiles_of(self, other: object) -> bool:
        names = "mma", "tile", "groups", "teams", "cluster", "is_stream_k"
        is_alike = all(getattr(self, name) == getattr(other, name) for name in names)
        return is_alike and isinstance(other, Tiled) and self.spans[ROW] == other.spans[ROW]
