"""Pointwise functions and conversions as values of the kernel IR."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.codegen.kernel_ir import C_TYPES, Apply, Constant, Index, Select, Value
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.functions import FUNCTIONS, Types


def working_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


def convert(value: Value, dtype: torch.dtype) -> Value:
    if value.dtype is dtype:
        return value
    if isinstance(value, Constant) and (dtype not in HALF_TYPES or value.value == 0):
        number = value.value
        if dtype.is_floating_point or not isinstance(number, float):
            return Constant(float(number) if dtype.is_floating_point else number, dtype)
    if value.dtype in HALF_TYPES:
        return convert(Apply(f"from_{C_TYPES[value.dtype]}({{}})", (value,), torch.float32), dtype)
    if dtype in HALF_TYPES:
        return rounded(convert(value, torch.float32), dtype)
    return Apply(f"({C_TYPES[dtype]})({{}})", (value,), dtype)


def rounded(value: Value, dtype: torch.dtype) -> Apply:
    return Apply(f"to_{C_TYPES[dtype]}({{}})", (value,), dtype)


def pair(low: Value, high: Value, dtype: torch.dtype) -> Value:
    """Two values as the halves of a 32-bit word of this 16-bit type."""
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
        return Select(test, then, otherwise, is_rare=function == "rarely")
    template = row.spelling(Types.of(common))
    if result in (torch.int8, torch.uint8) or (result is common is torch.bool):
        template = f"({C_TYPES[result]}){template}"
    return Apply(template, tuple(convert(x, common) for x in operands), working_type(result))
