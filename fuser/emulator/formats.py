"""PTX's types as numpy's. Narrow floats travel as their bits and are computed on as float32."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **dict.fromkeys(("e4m3", "e5m2", "e2m1x2"), np.dtype("u1")),
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), np.dtype("u2")),
    **dict.fromkeys(("f16x2", "bf16x2"), np.dtype("u4")),
    **dict.fromkeys(("f32", "tf32"), np.dtype("f4")),
    "f32x2": np.dtype("u8"),
    "f64": np.dtype("f8"),
    "pred": np.dtype(bool),
}
FLOATS = ("f16", "bf16", "f32", "f64")
STORED_FLOATS = (*FLOATS, "e4m3", "e5m2", "tf32")  # the last three have no arithmetic

# One element of each access size, so that a gather moves a whole access at a time.
UNITS: dict[int, np.dtype[Any]] = {
    size: np.dtype(name)
    for size, name in {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16", 32: "V32"}.items()
}

_FLOAT_OF_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _e4m3_values() -> Array:
    exponent, mantissa = np.divmod(np.arange(127), 8)
    sizes = [*np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10), np.nan]
    return np.array([*sizes, *np.negative(sizes)], np.float32)


_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
_FLOAT_OF_BYTE = {
    "e4m3": _e4m3_values(),
    "e5m2": _FLOAT_OF_HALF[::256],
    "ue8m0": np.array([*np.ldexp(1.0, np.arange(-127, 128)), np.nan], np.float32),
}
_TF32_BITS = np.uint32(0xFFFFE000)


def widen(bits: Array, type_: str) -> Array:
    """The numbers that values of a float type stand for."""
    if type_ == "f16":
        return _FLOAT_OF_HALF.take(bits)
    if type_ == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if type_ == "tf32":  # its low bits are ignored
        return (bits.view(np.uint32) & _TF32_BITS).view(np.float32)
    if type_ == "e2m1x2":  # twice as many, the low bits first
        return _E2M1.take(np.stack([bits & 15, bits >> 4], -1)).reshape(*bits.shape[:-1], -1)
    return _FLOAT_OF_BYTE[type_].take(bits) if type_ in _FLOAT_OF_BYTE else bits


def narrow(numbers: Array, type_: str, rounding: str = "rn") -> Array:
    """`numbers` rounded to a float type."""
    if type_ == "tf32":
        bits = numbers.view(np.uint32)
        half = 0x1000 if rounding == "rna" else 0xFFF + (bits >> 13 & 1)
        return np.where(np.isnan(numbers), np.float32("nan"), widen(bits + half, type_))
    nearest = _nearest(numbers, type_)
    if rounding == "rn":
        return nearest
    rounded = widen(nearest, type_)
    bits = nearest.view(UNITS[nearest.itemsize])
    negative = np.signbit(numbers)
    outward = {"rz": np.zeros_like(negative), "rm": negative, "rp": ~negative}[rounding]
    too_large = ~outward & (np.abs(rounded) > np.abs(numbers))
    too_small = outward & (np.abs(rounded) < np.abs(numbers))
    return (bits - too_large + too_small).view(nearest.dtype)


def _nearest(numbers: Array, type_: str) -> Array:
    if type_ in _FLOAT_OF_BYTE:  # it saturates
        sizes = _FLOAT_OF_BYTE[type_][:128]
        sizes = sizes[np.isfinite(sizes)]
        ties = (sizes[:-1] + sizes[1:]) / 2
        down, up = (np.searchsorted(ties, np.abs(numbers), side) for side in ("left", "right"))
        codes = np.where(down % 2, up, down) + 128 * np.signbit(numbers)
        return np.where(np.isnan(numbers), 0x7F, codes).astype(np.uint8)
    if type_ == "f16":
        halves = numbers.astype(np.float16).view(np.uint16)
    elif type_ == "bf16":
        bits = numbers.astype(np.float32, copy=False).view(np.uint32)
        halves = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    else:
        return numbers.astype(DTYPES[type_], copy=False)
    halves[np.isnan(numbers)] = 0x7FFF
    return halves


def join(parts: list[Array]) -> Array:
    """Pack equally wide values into one, the first in the low bits."""
    size = parts[0].itemsize
    packed = np.empty((max(map(len, parts)), len(parts)), UNITS[size])
    for position, part in enumerate(parts):
        packed[:, position] = part.view(UNITS[size])
    return packed.view(UNITS[size * len(parts)]).ravel()


def split(packed: Array, dtype: np.dtype[Any]) -> Array:
    """The inverse of `join`: one row for each part."""
    return np.ascontiguousarray(packed.view(dtype).reshape(len(packed), -1).T)


def equal_units(left: Array, right: Array) -> Array:
    """Bitwise equality of two arrays of `UNITS`."""
    if left.itemsize <= 8:
        return left == right
    return np.asarray((left.view("u8") == right.view("u8")).reshape(len(left), -1).all(axis=1))
