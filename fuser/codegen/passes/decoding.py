"""Making 16-bit floats of small integers and of FP8 cheaply, with the bits that were asked for.

    round((float(q & 15) - 8) * s)        (128 + (q & 15) - 136) * s, in both halves of a word

A small integer, added to the bits of a float whose last place is 1, needs no conversion. Packed
arithmetic rounds each result, so it serves where a result is exact or would be rounded anyway.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fuser.codegen.analysis import functions
from fuser.codegen.kernel_ir import (
    C_TYPES,
    Apply,
    Body,
    Buffer,
    Constant,
    Index,
    Load,
    Select,
    Store,
    Value,
)
from fuser.codegen.traversal import declared, map_children, walk
from fuser.ir.graph.dtypes import FLOAT8_TYPES
from fuser.ir.graph.functions import FUNCTIONS
from fuser.ir.graph.numbers import nearest, range_of
from fuser.ir.index.data import is_within
from fuser.ir.index.expr import Range, expr, variable

_BYTES = (*FLOAT8_TYPES, torch.int8, torch.uint8)
_SMALL: Range = (-(2**21), 2**21)  # float32's bits have room for these, around 1.5 * 2 ** 23
_MOST_OPERATIONS = 100  # behind a value, counting shared ones each time
_ON_RANGES = ("cast", "add", "sub", "mul", "neg", "floor_divide", "remainder")

Halves = Callable[[Value], tuple[Value, Value]]  # a value, for each element of a pair


class _Whole(NamedTuple):
    """A value as an int32 and a number that is added to it."""

    part: Value
    range: Range  # of that part
    offset: int = 0
    sum: Value | None = None  # what the part stands for, if that adds or subtracts two others

    @property
    def value(self) -> Value:
        offset = Constant(self.offset, torch.int32)
        return Apply("({} + {})", (self.part, offset)) if self.offset else self.part

    @property
    def numbers(self) -> Range:
        return self.range[0] + self.offset, self.range[1] + self.offset


class _Field(NamedTuple):
    source: Value
    shift: Value
    is_byte: bool


def _function(value: Value) -> str:
    return value.function if isinstance(value, Apply) else ""


def _holds(dtype: torch.dtype, numbers: Range) -> bool:
    if dtype.is_floating_point:
        return max(map(abs, numbers)) * torch.finfo(dtype).eps <= 2 and is_within(numbers, _SMALL)
    return is_within(numbers, range_of(dtype)) and is_within(numbers, _SMALL)


def decodes(body: Body) -> bool:
    """Whether it only defines scalars, and some of them from bytes or fields of bits."""
    sizes: dict[Buffer, int] = {}
    for store in (s for s in body if isinstance(s, Store)):
        loads = (x.buffer for x in walk(store.value) if isinstance(x, Load))
        sizes[store.buffer] = 1 + sum(sizes.get(buffer, 0) for buffer in loads)
    scalars = [buffer for buffer in declared(body) if buffer.is_scalar and buffer in sizes]
    is_plain = len(body) == 2 * len(scalars) + 1 and max(sizes.values()) <= _MOST_OPERATIONS
    values = (part for part in walk(body) if isinstance(part, Value))
    return is_plain and any(x.dtype in _BYTES or _function(x) == "shift_right" for x in values)


class Decoder:
    """Of the values that follow these definitions of scalars, for one 16-bit type."""

    def __init__(self, definitions: Body, dtype: torch.dtype, halves: Halves) -> None:
        self.dtype, self.halves = dtype, halves
        self.definitions: dict[Buffer, Value] = {}
        self.ranges: dict[Buffer, Range] = {}
        for store in (s for s in definitions if isinstance(s, Store)):
            self.definitions[store.buffer] = self._defined(store.value)
            if not store.buffer.dtype.is_floating_point:
                self.ranges[store.buffer] = self._range(store.value)

    def _defined(self, value: Value) -> Value:
        return self.definitions.get(value.buffer, value) if isinstance(value, Load) else value

    # ---- Whole numbers ----

    def _range(self, value: Value) -> Range:
        """Of an integer."""
        everything, function = range_of(value.dtype), _function(value)
        found = everything
        match value:
            case Constant(number):
                found = int(number), int(number)
            case Index(whole):
                found = whole.range
            case Load(buffer):
                found = self.ranges.get(buffer, everything)
            case Select(_, then, otherwise):
                ends = (*self._range(then), *self._range(otherwise))
                found = min(ends), max(ends)
            case Apply(_, operands) if not any(x.dtype.is_floating_point for x in operands):
                found = _range_of(function, [*map(self._range, operands)]) or everything
        return found if is_within(found, everything) else everything

    def _whole(self, value: Value) -> _Whole | None:
        found = None
        match defined := self._defined(value):
            case Constant(number) if float(number).is_integer() and repr(number) != "-0.0":
                found = _Whole(Constant(0, torch.int32), (0, 0), int(number))
            case Apply(_, (operand,), function="cast"):
                found = self._whole(operand)
            case Apply(_, (x, y), function="add" | "sub" as function):
                if (a := self._whole(x)) and (b := self._whole(y)):
                    found = _added(defined, function, a, b)
            case Select(test, x, y):
                if (a := self._whole(x)) and (b := self._whole(y)):
                    offset = a.offset if a.offset == b.offset else 0
                    a, b = (each._replace(offset=each.offset - offset) for each in (a, b))
                    ends = (*a.numbers, *b.numbers)
                    found = _Whole(Select(test, a.value, b.value), (min(ends), max(ends)), offset)
        if not (found and _holds(value.dtype, found.numbers)) and not value.dtype.is_floating_point:
            found = _Whole(functions.convert(value, torch.int32), self._range(value))
        return found if found and _holds(value.dtype, found.numbers) else None

    def _field(self, value: Value, bits: int) -> _Field:
        """Where its lowest bits come from, without the masks on the way."""
        mask = 2**bits - 1
        match self._defined(value):
            case Apply(_, (x,), dtype, "cast") if dtype is not torch.bool and bits <= 8:
                return self._field(x, bits)
            case Apply(_, (x, Constant(kept)), function="and") if int(kept) & mask == mask:
                return self._field(x, bits)
            case Apply(_, (x, count), function="shift_right"):
                least, most = self._range(count)
                if (
                    least >= 0
                    and most + bits <= 8
                    and (byte := self._field(x, most + bits)).is_byte
                ):
                    shift = Apply("({} + {})", (byte.shift, functions.convert(count, torch.int32)))
                    return byte._replace(shift=shift)
            case Select(test, x, y):
                a, b = self._field(x, bits), self._field(y, bits)
                source = Select(test, a.source, b.source)
                return _Field(source, Select(test, a.shift, b.shift), a.is_byte and b.is_byte)
        if is_byte := value.dtype.itemsize == 1 and bits <= 8:
            value = functions.convert(value, torch.uint8)
        return _Field(functions.convert(value, torch.int32), Constant(0, torch.int32), is_byte)

    def without_conversions(self, node: Any) -> Any:
        """The same in float32, for what cannot be done in pairs."""
        is_computed = isinstance(node, Apply) and node.dtype is torch.float32
        if is_computed and (whole := self._whole(node)):
            return Apply("from_small({})", (whole.value,), torch.float32)
        return map_children(node, self.without_conversions)

    # ---- Pairs ----

    def rounded(self, value: Value) -> Value | None:
        """A word with the roundings of both elements, if 16-bit arithmetic gives just those."""
        value = self._defined(value)
        return self._exact(value) or self._in_one_step(value, self.rounded)

    def _exact(self, value: Value) -> Value | None:
        """The same, of a value that needs no rounding."""
        value, dtype = self._defined(value), self.dtype
        if isinstance(value, Constant) and value.dtype is torch.float32:
            return self._number(value.value) if nearest(value.value, dtype) == value.value else None
        whole = self._whole(value)
        is_whole = whole is not None and _holds(dtype, whole.numbers)
        if whole and is_whole and (word := self._from_integers(whole)):
            return word
        if value.dtype in FLOAT8_TYPES:
            word = self._call(f"{C_TYPES[value.dtype]}_to_half_pair", value)
            return word if dtype is torch.float16 else self._applied("half_to_bfloat_pair", word)
        operand = value.arguments[0] if isinstance(value, Apply) and value.arguments else value
        if value.dtype is dtype:
            is_cast = _function(value) == "cast"
            return (is_cast and self.rounded(operand)) or self._call("join_halves", value)
        if _function(value) == "cast" and value.dtype is torch.float32:
            return self._exact(operand) if operand.dtype.is_floating_point else None
        return (
            self._in_one_step(value, self._exact) if is_whole or isinstance(value, Select) else None
        )

    def _in_one_step(
        self, value: Value, of_choices: Callable[[Value], Value | None]
    ) -> Value | None:
        if isinstance(value, Select):
            mask = Select(value.condition, Constant(0xFFFF, torch.int32), Constant(0, torch.int32))
            parts = [of_choices(value.then), of_choices(value.otherwise)]
            return self._applied("choose_halves", self._call("join_halves", mask), *parts)
        function = _function(value)
        if not isinstance(value, Apply) or function not in ("add", "sub", "mul"):
            return None
        first, second = map(self._defined, value.arguments)
        if function == "mul":
            return self._multiply_add(self._exact(first), self._exact(second), self._number(-0.0))
        if function == "add" and value.dtype is torch.float32:
            for term, other in ((first, second), (second, first)):
                if isinstance(term, Apply) and term.function == "mul":
                    return self._multiply_add(*map(self._exact, (*term.arguments, other)))
        sign = self._number(1.0 if function == "add" else -1.0)
        return self._multiply_add(self._exact(second), sign, self._exact(first))

    def _from_integers(self, whole: _Whole) -> Value | None:
        (low, high), unit = whole.range, round(1 / torch.finfo(self.dtype).eps)
        bits = max(high, -low - 1).bit_length() + (low < 0)
        sign, mask = (1 << bits - 1) * (low < 0) if bits else 0, (1 << bits) - 1
        if whole.sum and _holds(self.dtype, whole.range):
            word, excess = self._in_one_step(whole.sum, self._exact), 0
        elif mask < unit:
            field = self._field(whole.part, bits)
            parts = (*self.halves(field.source), *self.halves(field.shift))
            numbers = (Constant(x, torch.int32) for x in (mask, _bits(unit, self.dtype) | sign))
            word = self._applied(f"fields_to_halves<{int(field.is_byte)}>", *parts, *numbers)
            excess = unit + sign
        elif bits == 8:
            excess = 0 if sign else -128
            word = self._call("bytes_to_bfloat_pair", whole._replace(offset=excess).value)
        else:
            return None
        if not (rest := whole.offset - excess):
            return word
        is_exact = _holds(self.dtype, (rest, rest))
        return self._multiply_add(word, self._number(1), self._number(rest)) if is_exact else None

    def _multiply_add(self, *words: Value | None) -> Value | None:
        return self._applied(f"multiply_add_{C_TYPES[self.dtype]}_pairs", *words)

    def _number(self, number: float) -> Value:
        return Apply(f"{_bits(number, self.dtype) * 0x10001:#x}u")

    def _call(self, function: str, value: Value) -> Value | None:
        return self._applied(function, *self.halves(value))

    @staticmethod
    def _applied(function: str, *arguments: Value | None) -> Value | None:
        known = tuple(x for x in arguments if x is not None)
        call = Apply(f"{function}({', '.join(['{}'] * len(known))})")
        return replace(call, arguments=known) if len(known) == len(arguments) else None


def _added(value: Value, function: str, a: _Whole, b: _Whole) -> _Whole | None:
    if b.range == (0, 0):
        return a._replace(offset=a.offset + (b.offset if function == "add" else -b.offset))
    numbers = _range_of(function, [a.numbers, b.numbers])
    return numbers and _Whole(Apply(FUNCTIONS[function].c, (a.value, b.value)), numbers, 0, value)


def _bits(number: float, dtype: torch.dtype) -> int:
    return int(torch.tensor(number, dtype=dtype, device="cpu").view(torch.uint16))


def _range_of(function: str, operands: list[Range]) -> Range | None:
    """Of a function of integers, before it wraps."""
    highs = [high for low, high in operands if low >= 0]
    if function == "and" and highs:
        return 0, min(highs)
    if function in ("or", "xor") and len(highs) == 2:
        return 0, 2 ** max(highs).bit_length() - 1
    if function == "shift_right":
        (low, high), least = operands[0], min(max(operands[1][0], 0), 64)
        return min(low >> least, 0), max(high >> least, 0)
    is_by_number = len(highs) > 0 and operands[-1][0] == operands[-1][1] > 0
    if function not in _ON_RANGES or (function in _ON_RANGES[-2:] and not is_by_number):
        return None
    on_indices = FUNCTIONS[function].on_indices
    assert on_indices is not None
    numbers = (
        expr(low) if low == high else variable(f"operand{n}#", high + 1, low).expr
        for n, (low, high) in enumerate(operands)
    )
    return on_indices(*numbers).range
