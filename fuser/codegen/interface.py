"""What the lowering may assume of a call, and what it tells the runtime about a kernel.

Expressions here are over the kernel's integer variables. `Lowered.variables` says how the host
gets each from the arguments, and `Expr.evaluate` does the rest.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fuser.ir.index.expr import MAX_EXTENT, ZERO, Expr


@dataclass(frozen=True)
class Quantity:
    """An extent or a stride: exactly `value`, or else some multiple of `multiple`."""

    value: int | None = None
    multiple: int = 1
    at_most: int = MAX_EXTENT  # of an extent


@dataclass(frozen=True)
class Placement:
    """How an argument lies in memory. Strides are in elements."""

    strides: tuple[Quantity, ...]
    alignment: int  # of its address, in bytes; at most 16
    is_wide: bool = False  # offsets into it need 64 bits


@dataclass(frozen=True)
class Signature:
    """Everything that a kernel's code may assume of its arguments, and nothing else.

    A symbolic extent without a value is at least 1, and at most what the schedule bounds it by.
    """

    extents: tuple[Quantity, ...]  # one for each of the fusion's free symbols, in their order
    arguments: tuple[Placement | None, ...]  # inputs, then outputs; None for a scalar


class NeedsExactExtents(Exception):
    """The schedule sizes threads or shared memory by these free symbols: give their values."""

    def __init__(self, symbols: frozenset[int]) -> None:
        self.symbols = symbols  # places in Signature.extents


@dataclass(frozen=True)
class Variable:
    """name = (the size or stride of an argument's dimension) // divisor."""

    name: str
    argument: int  # place among the inputs, then outputs
    dim: int
    is_stride: bool
    divisor: int


@dataclass(frozen=True)
class Pointer:
    argument: int


@dataclass(frozen=True)
class Scalar:
    """A scalar input, as float32 if `dtype` is floating, as int64 if it is that, else as int32."""

    argument: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Integer:
    value: Expr
    is_wide: bool  # 64 bits, else 32


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, passed by value. Dimensions are listed innermost first."""

    argument: int
    element_bytes: int
    extents: tuple[Expr, ...]
    strides: tuple[Expr, ...]  # in bytes, of all dimensions but the first
    box: tuple[int, ...]
    swizzle: int  # 0, 32, 64 or 128
    rounds_to_tf32: bool = False
    offset: Expr = ZERO  # in bytes, from the argument's address to the map's

    @property
    def element(self) -> str:
        """The end of its type's name in the driver."""
        if self.element_bytes == 4:  # only additions care which type of a size it is
            return "TFLOAT32" if self.rounds_to_tf32 else "FLOAT32"
        return f"UINT{8 * self.element_bytes}"


@dataclass(frozen=True)
class Workspace:
    """A pointer to global memory that belongs to one launch."""

    size: Expr  # in bytes; may use the variable "blocks", the number of blocks launched
    zeroed: bool
    is_left_zeroed: bool = False  # so a later launch can have it as it is
    holds: str = ""  # the name of a Local tensor that is too large for a thread


Parameter = Pointer | Scalar | Integer | TensorMap | Workspace


@dataclass(frozen=True)
class Effort:
    """About what one launch executes."""

    instructions: Expr  # counted once for each warp
    steps: Expr  # of the emulator, if it took the blocks one at a time


@dataclass(frozen=True)
class Lowered:
    name: str  # of the extern "C" function
    cuda: str
    variables: tuple[Variable, ...]
    parameters: tuple[Parameter, ...]
    grid: tuple[Expr, Expr, Expr]
    is_persistent: bool  # then grid[0] counts tiles; launch any number of blocks from 1 to that
    threads: int  # blocks are one-dimensional
    shared_bytes: int  # all dynamic
    work: Effort
    statements: int  # in its code, once loops are unrolled
    local_bytes: int  # that each thread declares
    cluster: int = 1  # grid[0] counts clusters of this many blocks
    may_start_early: bool = False  # as it waits for earlier kernels before it touches memory
    shares_tiles: bool = False  # or only the device can count them: launch all blocks that fit
    draws_tiles: bool = False  # from a queue, so each further block helps
    cleared: tuple[int, ...] = ()  # the arguments that it adds to, which must start as zeros
