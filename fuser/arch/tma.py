"""What the tensor memory accelerator accepts.

It copies a box between shared memory and a tensor that a map describes. The scheduler asks
`accepts` of a call's strides, and the lowering proves the same limits of its expressions.
"""

from __future__ import annotations

from collections.abc import Sequence

ALIGNMENT = 16  # bytes: of a tensor's address and outer strides, and of a box's start and rows
SHARED_ALIGNMENT = 128  # bytes, of a box in shared memory
MOST_DIMENSIONS = 5
LONGEST_SIDE = 256  # elements
LONGEST_STRIDE = 2**40 - 1  # bytes
MAP_BYTES = 128
EVICT_FIRST = 0x12F0 << 48  # the cache policy that createpolicy gives for L2::evict_first


def aligned_elements(element_bytes: int) -> int:
    """Strides, starts and rows are multiples of this many elements."""
    return ALIGNMENT // element_bytes


def is_aligned(strides: Sequence[int], alignment: int, element_bytes: int) -> bool:
    """Whether one stride is 1, and the address and the others are aligned."""
    unaligned = [stride for stride in strides if stride % aligned_elements(element_bytes)]
    return alignment >= ALIGNMENT and unaligned == [1]


def accepts(
    strides: Sequence[int], alignment: int, element_bytes: int, sides: Sequence[int]
) -> bool:
    """Whether it can copy boxes of a tensor. `sides` are the strides of the box's dimensions.

    Strides are in elements. A dimension of stride 0 stays out of the map, and so out of the box.
    """
    mapped = [stride for stride in strides if stride]
    return (
        is_aligned(mapped, alignment, element_bytes)
        and len(mapped) <= MOST_DIMENSIONS
        and max(mapped) * element_bytes <= LONGEST_STRIDE
        and min(sides) == 1
    )
