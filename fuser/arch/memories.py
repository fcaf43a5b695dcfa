"""Where a tensor can lie."""

from enum import Enum, auto


class MemoryType(Enum):
    Local = auto()
    Shared = auto()
    Global = auto()
    Tensor = auto()
