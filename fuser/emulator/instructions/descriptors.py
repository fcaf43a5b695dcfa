"""Matrix descriptors: how wgmma and tcgen05.mma find 32 bytes of K in shared memory."""

import functools

import numpy as np

from fuser.emulator.faults import Fault
from fuser.emulator.formats import DTYPES, Array, widen
from fuser.emulator.machine import Machine
from fuser.emulator.ordering import Accessor
from fuser.emulator.shared import RANK_SHIFT, swizzled

TCGEN05_VERSION = 1
# By the descriptor's top three bits.
_SWIZZLES = {0: 0, 2: 128, 4: 64, 6: 32}


@functools.lru_cache(maxsize=1024)
def _pieces(
    descriptor: int, rows: int, k_major: bool, version: int, halves: int
) -> tuple[int, int, Array]:
    """The operand's lowest address, its span, and the offsets from there of its 16-byte pieces:
    [row, half] if K-major, else [k, row // 8]."""
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    width = _SWIZZLES.get(descriptor >> 61)
    base_offset, absolute = descriptor >> 49 & 7, descriptor >> 52 & 1
    if width is None or descriptor >> 46 & 7 != version or (width and base_offset) or absolute:
        raise Fault(
            f"Bad matrix descriptor {descriptor:#018x}: the emulator needs {version} in bits 46 to "
            "48, no base offset, relative strides, and a swizzle of 16-byte pieces"
        )
    if k_major:
        row, half = np.indices((rows, halves))
        offsets = (
            (width or 16) * (row % 8) + stride * (row // 8) + (16 if width else leading) * half
        )
    else:
        k, piece = np.indices((16, rows // 8))
        if width:
            atom, within = np.divmod(piece, width // 16)
            offsets = 16 * within + leading * atom + width * (k % 8) + stride * (k // 8)
        else:
            offsets = stride * piece + 16 * (k % 8) + leading * (k // 8)
    addresses = swizzled(start + offsets.ravel(), width)
    lowest = int(addresses.min())
    return lowest, int(addresses.max()) + 16 - lowest, addresses - lowest


def read_pieces(
    machine: Machine,
    descriptors: list[int],
    who: Accessor,
    rows: int,
    k_major: bool,
    version: int = 0,
    beside: int = 0,
    halves: int = 2,
) -> Array:
    """Those of each issuer's operand, in its block or one `beside` it."""
    places = []
    for descriptor, thread in zip(descriptors, who.threads.tolist(), strict=True):
        lowest, span, offsets = _pieces(descriptor, rows, k_major, version, halves)
        block = thread // machine.block_threads
        address = block % machine.cluster_size + beside << RANK_SHIFT | lowest
        places.append(machine.shared.locate_range(block, address, span, 16) + offsets)
    return machine.shared.load(np.concatenate(places), 16, who.repeated(halves * rows))


def read_operands(
    machine: Machine,
    descriptors: list[int],
    who: Accessor,
    rows: int,
    type_: str,
    k_major: bool,
    version: int = 0,
    beside: int = 0,
) -> Array:
    """Each issuer's operand as numbers [issuer, M or N, K]."""
    pieces = read_pieces(machine, descriptors, who, rows, k_major, version, beside)
    numbers = widen(pieces.view(DTYPES[type_]), type_)
    if k_major:
        return numbers.reshape(len(descriptors), rows, -1)
    return numbers.reshape(-1, 16, rows).transpose(0, 2, 1)
