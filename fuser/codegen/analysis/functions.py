"""Pointwise functions and conversions: as values of the kernel IR, and in formulas."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fuser.codegen.kernel_ir import C_TYPES, Apply, Constant, Index, Select, Value
from fuser.ir.graph.arithmetic import promoted
from fuser.ir.graph.dtypes import E8M0, FLOAT4_PAIR, HALF_TYPES, NARROW_TYPES
from fuser.ir.graph.functions import FUNCTIONS, Result, Types
from fuser.ir.graph.numbers import range_of
from fuser.ir.graph.operations import Pointwise
from fuser.ir.graph.records import Node, Use
from fuser.ir.index.conditions import conjuncts, equal, negation
from fuser.ir.index.data import exactly, is_within, wrapped
from fuser.ir.index.expr import ZERO, Expr

_ON_BITS = {"uniform": torch.int64, "draw": torch.int64, "unpack": torch.int32}
_HELD_AS_BITS = (*NARROW_TYPES, E8M0)
# C leaves a float beyond the integers undefined. These saturate, as torch does on a GPU.
_TRUNCATIONS = {
    torch.int64: "__float2ll_rz({})",
    torch.int32: "__float2int_rz({})",
    torch.int8: "(signed char)__float2int_rz({})",
    torch.uint8: "(unsigned char)__float2ll_rz({})",
}


def working_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


def common_type(tensor: Node) -> torch.dtype:
    """That to which the operands of a pointwise tensor are brought."""
    operation = tensor.operation
    assert isinstance(operation, Pointwise)
    if FUNCTIONS[operation.function].result is Result.Boolean or operation.function == "rank":
        common = promoted([x.tensor if isinstance(x, Use) else x for x in operation.operands])
        return torch.int32 if common is torch.int16 else common  # of int8 and uint8
    return _ON_BITS.get(operation.function, tensor.dtype)


def _has_no_bits(number: float) -> bool:
    return number == 0 and math.copysign(1, number) > 0


def convert(value: Value, dtype: torch.dtype) -> Value:
    if value.dtype is dtype:
        return value
    if isinstance(value, Constant) and (dtype not in _HELD_AS_BITS or _has_no_bits(value.value)):
        number = value.value
        if dtype.is_floating_point or not isinstance(number, float):
            return Constant(float(number) if dtype.is_floating_point else number, dtype)
    if value.dtype is FLOAT4_PAIR:  # only to be unpacked
        return Apply("int({})", (value,), dtype)
    if value.dtype in _HELD_AS_BITS:
        widened = Apply(f"from_{C_TYPES[value.dtype]}({{}})", (value,), torch.float32, "cast")
        return convert(widened, dtype)
    if dtype in _HELD_AS_BITS:
        return rounded(convert(value, torch.float32), dtype)
    if dtype is torch.int64 and Types.of(value.dtype) is Types.Integers:
        return (
            Index(value.value, dtype)
            if isinstance(value, Index)
            else Apply("widen({})", (value,), dtype, "cast")
        )
    if value.dtype.is_floating_point and dtype in _TRUNCATIONS:
        return Apply(_TRUNCATIONS[dtype], (value,), dtype)
    return Apply(f"({C_TYPES[dtype]})({{}})", (value,), dtype, "cast")


def rounded(value: Value, dtype: torch.dtype) -> Apply:
    return Apply(f"to_{C_TYPES[dtype]}({{}})", (value,), dtype, "cast")


def pair(low: Value, high: Value, dtype: torch.dtype) -> Value:
    """Two values as the halves of a word, in this narrow type."""
    if low.dtype is dtype:
        return Apply("join_halves({}, {})", (low, high), dtype)
    return Apply(f"to_{C_TYPES[dtype]}_pair({{}}, {{}})", (low, high), dtype)


def apply(
    function: str, operands: Sequence[Value], common: torch.dtype, result: torch.dtype
) -> Value:
    """The function of operands that are first brought to their common type."""
    common = working_type(common)
    row = FUNCTIONS[function]
    if row.selects:
        test, then, otherwise = operands[0], *(convert(x, common) for x in operands[1:])
        if isinstance(test, Index) and test.value.value is not None:
            return then if test.value.value else otherwise
        is_fill = function == "where" and isinstance(then, Constant)
        if is_fill and type(test) is Index and len(conjuncts(test.value)) == 1:
            # A mask's test should hold where it hides nothing, as such tiles get a copy without it.
            return Select(Index(negation(test.value), torch.bool), otherwise, then)
        return Select(test, then, otherwise, is_rare=function == "rarely")
    template = row.spelling(Types.of(common))
    if result is common and not result.is_floating_point:  # C has widened it
        template = f"({C_TYPES[result]}){template}"
    arguments = tuple(convert(x, common) for x in operands)
    return Apply(template, arguments, working_type(result), function)


def apply_to_formulas(tensor: Node, operands: Sequence[Expr]) -> Expr:
    """The same for a pointwise tensor that is a formula."""
    operation = tensor.operation
    assert isinstance(operation, Pointwise)
    function, common = FUNCTIONS[operation.function].on_indices, common_type(tensor)
    assert function is not None
    if common is not torch.bool:
        operands = [
            wrapped(value, range_of(common)) if _is_narrowed(operand, common) else value
            for operand, value in zip(operation.operands, operands, strict=True)
        ]
    if tensor.dtype is not torch.bool:
        return exactly(function, *operands, of_type=range_of(tensor.dtype))
    value = exactly(function, *operands)
    return value if value.is_condition else negation(exactly(equal, value, ZERO))


def _is_narrowed(operand: object, dtype: torch.dtype) -> bool:
    """As by a cast, or where it has no dimensions. Numbers were converted with the definition."""
    return isinstance(operand, Use) and not is_within(
        range_of(operand.tensor.dtype), range_of(dtype)
    )
