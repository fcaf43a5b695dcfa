"""Integer and floating-point arithmetic, comparison and selection."""

import functools
from collections.abc import Callable

import numpy as np

from fuser.emulator.decoding import Operation, Run, decodes, elements
from fuser.emulator.faults import Unknown
from fuser.emulator.formats import DTYPES, FLOATS, Array, join, narrow, split, widen
from fuser.emulator.machine import Machine

Function = Callable[..., Array]


def _quotient(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b  # numpy rounds down, PTX toward zero


_ON_INTEGERS: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "div": _quotient,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
}
_ROUNDED_ONCE: dict[str, Function] = {
    "fma": lambda a, b, c: a * b + c,
    "mad": lambda a, b, c: a * b + c,
    "product_minus": lambda a, b, c: a * b - c,
    "minus_product": lambda a, b, c: c - a * b,
}
_ON_FLOATS: dict[str, Function] = _ROUNDED_ONCE | {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "min": lambda *values: functools.reduce(np.fmin, values),
    "max": lambda *values: functools.reduce(np.fmax, values),
    "copysign": lambda sign, size: np.copysign(size, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_KEEPING_NAN: dict[str, Function] = {
    "min": lambda *values: functools.reduce(np.minimum, values),
    "max": lambda *values: functools.reduce(np.maximum, values),
}
_COMPARISONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
_FLOAT_COMPARISONS: dict[str, Function] = _COMPARISONS | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_CONNECTIVES: dict[str, Function] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def flush(numbers: Array) -> Array:
    """Subnormal float32 numbers become zeros of the same sign."""
    return np.asarray(numbers * (np.abs(numbers) >= 2.0**-126))


def saturate(numbers: Array) -> Array:
    return np.asarray(np.fmin(np.fmax(numbers, 0), 1))


@decodes(*_ON_INTEGERS, *_ON_FLOATS)
def _arithmetic(op: Operation) -> Run:
    type_ = op.need_type()
    types = [type_] * (len(op.operands) - 1)
    if type_.removesuffix("x2") in FLOATS and op.name in _ON_FLOATS:
        return op.elementwise(_float_function(op, type_), type_, *types)
    if op.name in ("mul", "mad"):
        return _integer_product(op, type_)
    if op.name not in _ON_INTEGERS:
        raise Unknown
    return op.elementwise(_ON_INTEGERS[op.name], type_, *types)


def _of_sizes(function: Function, a: Array, b: Array) -> Array:
    """With the sign of their product."""
    size = function(np.abs(a), np.abs(b))
    return np.where(np.signbit(a) ^ np.signbit(b), -size, size)


def _float_function(op: Operation, type_: str) -> Function:
    element = type_.removesuffix("x2")
    exact = (_KEEPING_NAN if op.name in _KEEPING_NAN and op.take("NaN") else _ON_FLOATS)[op.name]
    if op.take("xorsign") and op.take("abs"):
        exact = functools.partial(_of_sizes, exact)
    rounding = op.take("rn", "rz", "rm", "rp") or "rn"
    op.take("approx", "full")
    flushes = op.take("ftz") and element in ("f32", "bf16")
    saturates, rectifies = op.take("sat"), op.take("relu")
    # A wider type stands in for the unrounded result.
    needs_room = rounding != "rn" or op.name in _ROUNDED_ONCE
    wide = np.longdouble if element == "f64" else np.float64
    if type_ in ("f32", "f64") and not (needs_room or flushes or saturates):
        return exact

    def compute(*values: Array) -> Array:
        first, *others = [widen(value, element) for value in values]
        if flushes and op.name != "ex2":
            first, others = flush(first), [flush(other) for other in others]
        result = exact(first.astype(wide) if needs_room else first, *others)
        result = flush(result) if flushes else result
        result = saturate(result) if saturates else result
        return narrow(np.maximum(result, 0) if rectifies else result, element, rounding)

    def compute_pairs(*values: Array) -> Array:
        halves = [split(value, DTYPES[element]) for value in values]
        return join([compute(*(half[index] for half in halves)) for index in (0, 1)])

    return compute if element == type_ else compute_pairs


def _integer_product(op: Operation, type_: str) -> Run:
    part, bits = op.need("lo", "hi", "wide"), int(type_[1:])
    doubled = f"{type_[0]}{2 * bits}"

    def product(a: Array, b: Array) -> Array:
        if part == "lo":
            return a * b
        whole = a.astype(DTYPES.get(doubled, object)) * b.astype(DTYPES.get(doubled, object))
        return whole if part == "wide" else (whole >> bits).astype(a.dtype)

    result = doubled if part == "wide" else type_
    if op.name == "mul":
        return op.elementwise(product, result, type_, type_)
    return op.elementwise(lambda a, b, c: product(a, b) + c, result, type_, type_, result)


@decodes("dp2a", "dp4a")
def _dot_product(op: Operation) -> Run:
    """c + the halves or bytes of a, times as many bytes of b."""
    count = int(op.name[2])
    first = 2 * (count == 2 and op.need("lo", "hi") == "hi")
    left, right = op.need("u32", "s32"), op.need("u32", "s32")

    def dot(a: Array, b: Array, c: Array) -> Array:
        def part(whole: Array, number: int, bits: int) -> Array:
            return ((whole << (32 - bits * (number + 1))) >> (32 - bits)).astype(np.uint32)

        return c + sum(part(a, i, 32 // count) * part(b, first + i, 8) for i in range(count))

    return op.elementwise(dot, "u32", left, right, "u32")


@decodes("add.cc", "sub.cc", "mad.lo.cc", "mad.hi.cc", "addc", "subc", "madc")
def _with_carry(op: Operation) -> Run:
    """The links of a wider sum. Python's integers hold what overflows."""
    name, *own = op.name.split(".")
    op.modifiers += own
    carries_in, carries_out, type_ = name.endswith("c"), op.take("cc"), op.need_type()
    part, bits = op.take("lo", "hi"), int(type_[1:])
    write = op.target(op.operands[0], type_)
    readers = [op.source(operand, type_) for operand in op.operands[1:]]
    flag = op.slots.number("carry", DTYPES["pred"])
    op.step.reads += [flag] if carries_in else []
    op.step.writes += [flag] if carries_out else []

    def run(machine: Machine) -> None:
        registers = machine.registers
        a, *factor, b = [read(registers).astype(object) for read in readers]
        if factor:
            a = a * factor[0] >> (bits if part == "hi" else 0)
        a, b = a % (1 << bits), b % (1 << bits)
        if carries_in:
            b = b + registers[flag].view(DTYPES["pred"])
        total = a - b if name.startswith("sub") else a + b
        write(registers, (total % (1 << bits)).astype(DTYPES[f"u{bits}"]))
        if carries_out:
            registers[flag] = total >> bits != 0

    return run


def _comparison(op: Operation, type_: str) -> Function:
    table = _FLOAT_COMPARISONS if type_ in FLOATS else _COMPARISONS
    compare = table[op.need(*table)]
    if op.take("ftz"):
        return lambda a, b: compare(flush(widen(a, type_)), flush(widen(b, type_)))
    if type_ in ("f16", "bf16"):
        return lambda a, b: compare(widen(a, type_), widen(b, type_))
    return compare


@decodes("setp")
def _set_predicate(op: Operation) -> Run:
    if (type_ := op.need_type()).endswith("x2"):
        raise Unknown
    compare, connective = _comparison(op, type_), op.take(*_CONNECTIVES)
    if connective is None and len(elements(op.operands[0])) == 1:
        return op.elementwise(compare, "pred", type_, type_)
    writers = op.targets(op.operands[0], "pred")
    a, b = op.source(op.operands[1], type_), op.source(op.operands[2], type_)
    other = op.source(op.operands[3] if connective else "1", "pred")
    connect = _CONNECTIVES[connective or "and"]

    def run(machine: Machine) -> None:
        registers = machine.registers
        holds, condition = compare(a(registers), b(registers)), other(registers)
        for write, value in zip(writers, (holds, ~holds), strict=False):
            write(registers, connect(value, condition))

    return run


@decodes("set")
def _set(op: Operation) -> Run:
    result, type_ = op.need("u32", "s32", "f32"), op.need("u32", "s32", "u64", "s64", *FLOATS)
    compare, true = _comparison(op, type_), np.array([1 if result == "f32" else -1])
    return op.elementwise(
        lambda a, b: (compare(a, b) * true).astype(DTYPES[result]), result, type_, type_
    )


@decodes("selp")
def _select(op: Operation) -> Run:
    type_ = op.need_type()

    def select(a: Array, b: Array, first: Array) -> Array:
        return np.where(first, a, b)

    return op.elementwise(select, type_, type_, type_, "pred")


@decodes("testp")
def _test_float(op: Operation) -> Run:
    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "notanumber": np.isnan,
        "number": lambda a: a == a,
    }
    return op.elementwise(tests[op.need(*tests)], "pred", op.need("f32", "f64"))
