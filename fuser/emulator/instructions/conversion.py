"""cvt, between any two number types, and cvta and mapa, between kinds of address."""

from collections.abc import Callable

import numpy as np

from fuser.emulator.decoding import Operation, Run, decodes
from fuser.emulator.formats import DTYPES, STORED_FLOATS, Array, join, narrow, split, widen
from fuser.emulator.instructions.arithmetic import flush, saturate
from fuser.emulator.memory import WINDOW_SHIFT, WINDOWS
from fuser.emulator.shared import RANK_SHIFT

_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_LARGEST = {"f16": 65504.0, "bf16": float.fromhex("0x1.fep127"), "e4m3": 448.0, "e5m2": 57344.0}


@decodes("cvt")
def _convert(op: Operation) -> Run:
    result, source = op.need_type(), op.need_type()
    element = result.removesuffix("x2")
    if source.endswith("x2"):
        each = _with_floats(op, element, half := source.removesuffix("x2"))
        return op.elementwise(lambda x: join([*map(each, split(x, DTYPES[half]))]), result, source)
    if element not in STORED_FLOATS and source not in STORED_FLOATS:
        return op.elementwise(_between_integers(op, result, source), result, source)
    convert = _with_floats(op, element, source)
    if element == result:
        return op.elementwise(convert, result, source)
    return op.elementwise(
        lambda high, low: join([convert(low), convert(high)]), result, source, source
    )


def _between_integers(op: Operation, result: str, source: str) -> Callable[[Array], Array]:
    dtype = DTYPES[result]
    if not op.take("sat"):
        return lambda a: a.astype(dtype)
    to, origin = np.iinfo(dtype), np.iinfo(DTYPES[source])
    return lambda a: a.clip(max(to.min, origin.min), min(to.max, origin.max)).astype(dtype)


def _with_floats(op: Operation, result: str, source: str) -> Callable[[Array], Array]:
    rounding, whole = op.take("rn", "rna", "rz", "rm", "rp") or "rn", op.take(*_TO_WHOLE)
    flushes, saturates, rectifies = op.take("ftz"), op.take("sat"), op.take("relu")
    largest = _LARGEST[result] if result in _LARGEST and op.take("satfinite") else None

    def convert(value: Array) -> Array:
        numbers = widen(value, source)
        if source not in STORED_FLOATS:
            numbers = numbers.astype(np.float64 if value.itemsize < 8 else np.longdouble)
        numbers = flush(numbers) if flushes else numbers
        numbers = _TO_WHOLE[whole](numbers) if whole else numbers
        if result not in STORED_FLOATS:
            return _clamped_integers(numbers, DTYPES[result])
        numbers = saturate(numbers) if saturates else numbers
        numbers = np.maximum(numbers, 0) if rectifies else numbers
        return narrow(numbers.clip(-largest, largest) if largest else numbers, result, rounding)

    return convert


def _clamped_integers(numbers: Array, dtype: np.dtype) -> Array:
    limits = np.iinfo(dtype)
    integers = numbers.astype(dtype)
    integers[numbers >= float(limits.max)] = limits.max
    integers[numbers <= float(limits.min)] = limits.min
    integers[np.isnan(numbers)] = limits.min if dtype.itemsize == 8 else 0
    return integers


def take_space(op: Operation) -> str | None:
    """Consume the state space. Constants live in global memory here."""
    space = op.take(*WINDOWS, "const", "shared::cta", "shared::cluster", "param::entry")
    return "global" if space == "const" else space and space.partition(":")[0]


@decodes("cvta")
def _convert_address(op: Operation) -> Run:
    outward = not op.take("to")
    window = np.uint64(WINDOWS[take_space(op) or "global"] << WINDOW_SHIFT)
    op.need("u64")
    return op.elementwise(lambda a: a + window if outward else a - window, "u64", "u64")


@decodes("mapa")
def _map_to_rank(op: Operation) -> Run:
    op.take("shared::cluster")
    type_ = op.need("u32", "u64")
    others = ~np.array([0xFF << RANK_SHIFT], DTYPES[type_])
    return op.elementwise(lambda a, rank: a & others | rank << RANK_SHIFT, type_, type_, "u32")
