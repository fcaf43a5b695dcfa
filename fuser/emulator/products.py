"""The arithmetic of one MMA.

An H100 lines up the products and the old sum at the greatest exponent among them, cuts each off
some bits below that, adds them, and cuts the total off too. For FP8 and TF32 this gives its very
bits. Sums of 16-bit products are rounded to nearest instead, which is ten times quicker.
"""

import numpy as np

from fuser.emulator.formats import Array

_LEAST_EXPONENTS = {"e4m3": -6, "e5m2": -14, "tf32": -126}  # which subnormal numbers have
_OF_ZERO = -1000
SHORT_SUMS, FULL_SUMS = 13, 25  # the bits that are kept


def multiply_add(
    left: Array, right: Array, before: Array, types: tuple[str, str], kept: int = FULL_SUMS
) -> Array:
    """[..., M, K] times [..., K, N], plus the sums so far. No bit depends on an element's place."""
    products = np.matmul(left, right, dtype=np.float64)
    if types[0] == "s8":
        return products.astype(np.int32) + before.view(np.int32)
    plain = products.astype(np.float32) + before
    if types[0] not in _LEAST_EXPONENTS:
        return plain
    a, b = left[..., None], right[..., None, :, :]
    top = (_exponents(a, types[0]) + _exponents(b, types[1])).max(axis=-2)
    unit = np.ldexp(1.0, np.maximum(top, _exponents(before, "tf32")).clip(-160) - kept)
    terms = a.astype(np.float64) * b
    terms /= unit[..., None, :]
    total = (np.trunc(terms, out=terms).sum(axis=-2) + np.trunc(before / unit)) * unit
    spacing = np.ldexp(1.0, np.maximum(np.frexp(total)[1] - 1 - min(kept, 23), -149))
    cut = (np.trunc(total / spacing) * spacing).astype(np.float32)
    return np.where(np.isfinite(products) & np.isfinite(before), cut, plain)


def _exponents(numbers: Array, type_: str) -> Array:
    own = np.maximum(np.frexp(numbers)[1] - 1, _LEAST_EXPONENTS[type_])
    return np.where(numbers == 0, _OF_ZERO, own).astype(np.int16)
