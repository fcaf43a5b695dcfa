"""Moves, logic, shifts and bit fields."""

import numpy as np

from fuser.emulator.decoding import Operation, Run, decodes, elements
from fuser.emulator.formats import DTYPES, UNITS, Array, join, split
from fuser.emulator.machine import Machine


@decodes("mov")
def _move(op: Operation) -> Run:
    type_ = op.need_type()
    target, source = op.operands
    parts = max(len(elements(target)), len(elements(source)))
    if parts == 1:
        to, origin = op.target_slot(elements(target)[0]), op.slot(elements(source)[0], type_)
        op.step.carries = True

        def copy(machine: Machine) -> None:
            machine.registers[to] = machine.registers[origin]

        return copy
    part = f"b{8 * DTYPES[type_].itemsize // parts}"
    if source[0] == "{":
        write, readers = op.target(target, type_), op.sources(source, part)
        return lambda machine: write(
            machine.registers, join([read(machine.registers) for read in readers])
        )
    writers, read = op.targets(target, part), op.source(source, type_)

    def unpack(machine: Machine) -> None:
        for write, value in zip(writers, split(read(machine.registers), DTYPES[part]), strict=True):
            write(machine.registers, value)

    return unpack


@decodes("and", "or", "xor", "not")
def _logic(op: Operation) -> Run:
    type_ = op.need_type()
    function = getattr(np, f"bitwise_{op.name}")
    return op.elementwise(function, type_, *[type_] * function.nin)


@decodes("lop3")
def _lookup_logic(op: Operation) -> Run:
    op.need("b32")

    def look_up(a: Array, b: Array, c: Array, table: Array) -> Array:
        result = np.zeros(1, np.uint32)
        for row in range(8):
            if table[0] >> row & 1:
                term = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
                result = result | term
        return result

    return op.elementwise(look_up, "b32", "b32", "b32", "b32", "b32")


@decodes("shl", "shr")
def _shift(op: Operation) -> Run:
    type_ = op.need_type()
    shift = np.left_shift if op.name == "shl" else np.right_shift

    def shifted(a: Array, count: Array) -> Array:
        if count.dtype is not a.dtype:  # numpy, like PTX, shifts everything out past the width
            count = np.minimum(count, 64).astype(a.dtype)
        return np.asarray(shift(a, count))

    return op.elementwise(shifted, type_, type_, "u32")


@decodes("shf")
def _funnel_shift(op: Operation) -> Run:
    left, clamps = op.need("l", "r") == "l", op.need("clamp", "wrap") == "clamp"
    op.need("b32")

    def shifted(low: Array, high: Array, count: Array) -> Array:
        both, count = join([low, high]), np.minimum(count, 32) if clamps else count & 31
        return (both << count >> 32 if left else both >> count).astype(np.uint32)

    return op.elementwise(shifted, "b32", "b32", "b32", "u32")


def _low_bits(count: Array, dtype: np.dtype) -> Array:
    return ~(~np.zeros(1, dtype) << count.astype(dtype))


@decodes("bfe")
def _extract_field(op: Operation) -> Run:
    type_ = op.need_type()

    def extract(a: Array, start: Array, length: Array) -> Array:
        start, length = (start & 255).astype(a.dtype), (length & 255).astype(a.dtype)
        mask = _low_bits(length, a.dtype)
        field = a >> start & mask
        if type_[0] == "s":
            return np.where(
                (length > 0) & (a >> start >> length - 1 & 1 != 0), field | ~mask, field
            )
        return field

    return op.elementwise(extract, type_, type_, "u32", "u32")


@decodes("bfi")
def _insert_field(op: Operation) -> Run:
    type_ = op.need_type()

    def insert(field: Array, into: Array, start: Array, length: Array) -> Array:
        start = (start & 255).astype(into.dtype)
        mask = _low_bits(length & 255, into.dtype) << start
        return into & ~mask | field << start & mask

    return op.elementwise(insert, type_, type_, type_, "u32", "u32")


@decodes("prmt")
def _permute_bytes(op: Operation) -> Run:
    op.need("b32")

    def permute(a: Array, b: Array, selectors: Array) -> Array:
        both, chosen = join([a, b]), []
        for position in range(4):
            selector = selectors >> 4 * position
            byte = (both >> 8 * (selector & 7)).astype(np.uint8)
            chosen.append(np.where(selector & 8, (byte >> 7) * 255, byte))
        return join(chosen)

    return op.elementwise(permute, "b32", "b32", "b32", "b32")


def _population(a: Array) -> Array:
    return np.unpackbits(a.view(np.uint8)).reshape(len(a), -1).sum(axis=1, dtype=np.uint32)


def _bit_length(a: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return _population(a)


@decodes("popc")
def _count_ones(op: Operation) -> Run:
    return op.elementwise(_population, "u32", op.need("b32", "b64"))


@decodes("clz")
def _count_leading_zeros(op: Operation) -> Run:
    return op.elementwise(lambda a: 8 * a.itemsize - _bit_length(a), "u32", op.need("b32", "b64"))


@decodes("bfind")
def _find_top_bit(op: Operation) -> Run:
    as_shift = op.take("shiftamt")

    def find(a: Array) -> Array:
        top = _bit_length(a) - 1
        return np.where(a == 0, top, 8 * a.itemsize - 1 - top) if as_shift else top

    return op.elementwise(find, "u32", op.need("u32", "u64"))


@decodes("brev")
def _reverse_bits(op: Operation) -> Run:
    def reverse(a: Array) -> Array:
        bits = np.unpackbits(a.byteswap().view(np.uint8))
        return np.packbits(bits, bitorder="little").view(UNITS[a.itemsize])

    type_ = op.need("b32", "b64")
    return op.elementwise(reverse, type_, type_)
