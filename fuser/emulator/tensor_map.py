"""Tensor maps: the emulator's own 128 bytes in place of the driver's opaque ones."""

import functools
import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fuser.emulator.faults import Fault
from fuser.emulator.formats import Array
from fuser.errors import EmulationError

_MARK = b"tensor\0\1"
_FORMAT = struct.Struct("<8sQ?2H5Q5Q5H17x")


@dataclass(frozen=True)
class TensorMap:
    """Innermost dimension first. `strides` is in bytes, and includes the innermost."""

    address: int
    rounds_to_tf32: bool
    swizzle: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]

    def addresses(self, corner: Sequence[int]) -> tuple[int, Array, Array]:
        """The box at `corner` in row-major pieces: their size, their global addresses, and which
        lie inside the tensor. Pieces have 16 bytes unless the tensor's edge cuts through one."""
        element = self.strides[0]
        if corner[0] * element % 16:
            raise Fault("Misaligned access: a box must start at a multiple of 16 bytes")
        cut = corner[0] + self.box[0] > self.extents[0] and self.extents[0] * element % 16
        size = element if cut else 16
        offsets, inside = _offsets(self.box, self.strides, size), np.ones((), bool)
        for axis, (first, extent) in enumerate(zip(corner, self.extents, strict=True)):
            indices = np.arange(first, first + self.box[axis], 1 if axis else size // element)
            inside = np.logical_and.outer((indices >= 0) & (indices < extent), inside)
        start = (
            self.address + sum(map(operator.mul, corner, self.strides)) + 2**63
        ) % 2**64 - 2**63
        return size, start + offsets, inside.ravel()


@functools.lru_cache(maxsize=64)
def _offsets(box: tuple[int, ...], strides: tuple[int, ...], size: int) -> Array:
    offsets = np.arange(0, box[0] * strides[0], size)
    for extent, stride in zip(box[1:], strides[1:], strict=True):
        offsets = np.add.outer(np.arange(extent) * stride, offsets).ravel()
    return offsets


def encode_tensor_map(
    *,
    address: int,
    element_bytes: int,
    extents: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int,
    rounds_to_tf32: bool = False,
) -> bytes:
    """Like cuTensorMapEncodeTiled, with zeros for what lies outside the tensor.

    Dimensions are innermost first; `strides` is in bytes and leaves out the innermost.
    """
    rank = len(extents)
    if not (1 <= rank <= 5 and len(box) == rank and len(strides) == rank - 1):
        raise EmulationError("A tensor map needs 1 to 5 extents, a box of each, one stride fewer.")
    rules = {
        "elements of 1, 2, 4 or 8 bytes": element_bytes in (1, 2, 4, 8),
        "an address that is a multiple of 16": address % 16 == 0,
        "extents from 1 to 2^32": all(1 <= extent <= 1 << 32 for extent in extents),
        "strides that are multiples of 16, below 2^40": all(
            0 <= stride < 1 << 40 and stride % 16 == 0 for stride in strides
        ),
        "box extents from 1 to 256": all(1 <= extent <= 256 for extent in box),
        "box rows that are multiples of 16 bytes": box[0] * element_bytes % 16 == 0,
        "a swizzle of 0, 32, 64 or 128 bytes": swizzle in (0, 32, 64, 128),
        "box rows no wider than the swizzle": not swizzle or box[0] * element_bytes <= swizzle,
    }
    for rule, holds in rules.items():
        if not holds:
            raise EmulationError(
                f"A tensor map needs {rule}; this has address {address:#x}, extents "
                f"{list(extents)}, strides {list(strides)}, box {list(box)}, swizzle {swizzle}."
            )
    unused = [0] * (5 - rank)
    vectors = [*extents, *unused, element_bytes, *strides, *unused, *box, *unused]
    return _FORMAT.pack(_MARK, address, rounds_to_tf32, rank, swizzle, *vectors)


@functools.lru_cache(maxsize=64)
def decode_tensor_map(encoded: bytes) -> TensorMap:
    mark, address, rounds_to_tf32, rank, swizzle, *vectors = _FORMAT.unpack(encoded)
    if mark != _MARK:
        raise Fault("Bad tensor map: these bytes did not come from encode_tensor_map")
    extents, strides, box = (tuple(vectors[first : first + rank]) for first in (0, 5, 10))
    if swizzle and box[0] * strides[0] != swizzle:
        raise Fault("Bad tensor map: the emulator models only box rows as wide as their swizzle")
    return TensorMap(address, rounds_to_tf32, swizzle, extents, strides, box)
