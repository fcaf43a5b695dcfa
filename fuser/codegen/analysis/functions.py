"""Pointwise functions as C, on values, and as integer expressions, on formulas."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from fuser.codegen.kernel_ir import C_TYPES, Apply, Constant, Index, Select, Value
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.index.conditions import equal, negation
from fuser.ir.index.expr import Expr, less, maximum, minimum

_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_INFIX |= {"shift_left": "<<", "shift_right": ">>"}
_ON_ANY_TYPE = {name: f"({{}} {symbol} {{}})" for name, symbol in _INFIX.items()} | {
    "neg": "(-{})",
    "floor_divide": "floor_divide({}, {})",
    "remainder": "floor_remainder({}, {})",
    "maximum": "greater({}, {})",
    "minimum": "lesser({}, {})",
    "isnan": "({0} != {0})",
}
_ON_FLOATS = (
    _ON_ANY_TYPE
    | {name: f"{name}f({{}})" for name in ("log", "log2", "log1p", "expm1", "erf")}
    | {name: f"{name}f({{}})" for name in ("floor", "ceil", "rsqrt", "tanh")}
    | {
        "abs": "fabsf({})",
        "relu": "greater({}, 0.0f)",
        "div": "divide({}, {})",
        "reciprocal": "divide(1.0f, {})",
        "rounded_mul": "__fmul_rn({}, {})",
        "sin": "sine({})",
        "cos": "cosine({})",
        "pow": "power({}, {})",
        "sqrt": "square_root({})",
        "exp": "power_of_2({} * 1.4426950408889634f)",
        "exp2": "power_of_2({})",
        "sigmoid": "logistic({})",
        "coarse_tanh": "coarse_tanh({})",
    }
)
_ON_INTEGERS = _ON_ANY_TYPE | {
    "abs": "({0} < 0 ? -{0} : {0})",
    "relu": "({0} < 0 ? 0 : {0})",
    "not": "(~{})",
    "floor": "{}",
    "ceil": "{}",
    "pow": "integer_power({}, {})",
    "uniform": "philox_uniform({}, {}, {})",
}
_ON_BOOLEANS = _ON_INTEGERS | {"not": "(!{})"}

ON_FORMULAS: dict[str, Callable[..., Expr]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "abs": lambda a: maximum(a, -a),
    "relu": lambda a: maximum(a, a * 0),
    "floor_divide": lambda a, b: a // b,
    "remainder": lambda a, b: a % b,
    "minimum": minimum,
    "maximum": maximum,
    "and": minimum,
    "or": maximum,
    "xor": lambda a, b: negation(equal(a, b)),
    "not": negation,
    "lt": less,
    "le": lambda a, b: less(a, b + 1),
    "gt": lambda a, b: less(b, a),
    "ge": lambda a, b: less(b, a + 1),
    "eq": equal,
    "ne": lambda a, b: negation(equal(a, b)),
    "where": lambda test, a, b: test * a + negation(test) * b,
    "cast": lambda a: a,
}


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
    if function in ("where", "rarely"):
        test, then, otherwise = operands[0], *(convert(x, common) for x in operands[1:])
        if isinstance(test, Index) and test.value.value is not None:
            return then if test.value.value else otherwise
        return Select(test, then, otherwise, is_rare=function == "rarely")
    table = _ON_FLOATS if common.is_floating_point else _ON_INTEGERS
    template = (_ON_BOOLEANS if common is torch.bool else table)[function]
    if result in (torch.int8, torch.uint8) or (result is common is torch.bool):
        template = f"({C_TYPES[result]}){template}"
    return Apply(template, tuple(convert(x, common) for x in operands), working_type(result))
