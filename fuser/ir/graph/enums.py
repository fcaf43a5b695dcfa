"""The choices that a schedule records, spelled as nvFuser's users know them."""

from enum import Enum, auto

from fuser.arch.memories import MemoryType as MemoryType


class ParallelType(Enum):
    Serial = auto()
    BIDx = auto()
    BIDy = auto()
    BIDz = auto()
    TIDx = auto()
    TIDy = auto()
    TIDz = auto()
    Vectorize = auto()
    Unroll = auto()
    Mma = auto()  # inside one MMA instruction
    Bulk = auto()  # inside one TMA copy
    Persistent = auto()  # shared out, by stride, among as many blocks as the GPU holds at once
    Cluster = auto()  # over the blocks of a cluster, which share the TMA loads they have in common
    Queue = auto()  # as Persistent, but a block takes its next value from an atomic counter
    StreamK = auto()  # as Persistent, but all blocks share the steps of a ragged last wave
    Pair = auto()  # over two neighbours in a cluster, which each hold half of an MMA's B


THREAD_TYPES = (ParallelType.TIDx, ParallelType.TIDy, ParallelType.TIDz)
BLOCK_TYPES = (ParallelType.BIDx, ParallelType.BIDy, ParallelType.BIDz)
GRID_TYPES = (*BLOCK_TYPES, ParallelType.Cluster)
PERSISTENT_TYPES = (ParallelType.Persistent, ParallelType.Queue, ParallelType.StreamK)
INSTRUCTION_TYPES = (ParallelType.Vectorize, ParallelType.Mma, ParallelType.Bulk)


class LoadStoreOp(Enum):
    CpAsync = auto()
    LdMatrix = auto()
    LdMatrixTranspose = auto()
    StMatrix = auto()
    Tma = auto()


class Swizzle(Enum):
    XOR = auto()
