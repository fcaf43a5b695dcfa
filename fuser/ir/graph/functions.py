"""All that the compiler knows of each pointwise function. To add a function, add a row.

The C that a row calls is in codegen/device.cuh.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, Flag, auto
from typing import Any

import torch

from fuser.ir.index.conditions import equal, negation
from fuser.ir.index.data import chosen
from fuser.ir.index.expr import ZERO, Expr, less, maximum, minimum


class Types(Flag):
    """The categories of types, from the lowest."""

    Booleans = auto()
    Integers = auto()
    Floats = auto()
    Bits = Booleans | Integers
    Numbers = Integers | Floats
    All = Booleans | Integers | Floats

    @staticmethod
    def of(dtype: torch.dtype) -> Types:
        if dtype.is_floating_point:
            return Types.Floats
        return Types.Booleans if dtype is torch.bool else Types.Integers


class Result(Enum):
    """How the result's type follows from the operands' common type."""

    Common = auto()
    Real = auto()  # float32, unless that type is floating
    Boolean = auto()
    Given = auto()  # by the caller


# (f, g, y, *operands): an operand's gradient, or None for 0, if g is that of the result y.
# Tensors take Python's operators, and f(name, *operands) applies any other function.
Derivative = Callable[..., Any]


@dataclass(frozen=True)
class Function:
    c: str = ""  # with a {} for each operand; the lowering spells casts and selections itself
    c_on_integers: str = ""  # where it differs from `c`; it may wrap, but only unsigned
    c_on_booleans: str = ""  # where it differs from `c_on_integers`
    c_near_zero: str = ""  # a quicker one, for an operand that is no larger than NEAR
    takes: Types = Types.Numbers
    result: Result = Result.Common
    selects: bool = False  # the first operand is a condition, and has no part in the common type
    is_exact: bool = False  # the last bit of an operand can decide it, so each gets the common type
    passes_on: bool = False  # the result is one of the operands
    on_indices: Callable[..., Expr] | None = None  # the same on index expressions
    at_zero: float | None = None  # of a function of one operand
    at_minus_infinity: float | None = None
    derivatives: tuple[Derivative, ...] = ()  # one for each operand; torch's at kinks and ties
    instructions: int = 1  # about how many ordinary ones a float32 element costs
    special_instructions: int = 0  # and how many of the special function unit (MUFU)
    choices: int = 0  # how many of its coefficients depend on the operand, so take registers

    def spelling(self, types: Types) -> str:
        on_integers = self.c_on_integers or self.c
        if types is Types.Booleans:
            return self.c_on_booleans or on_integers
        return on_integers if types is Types.Integers else self.c


def _same(f: Any, g: Any, *unused: object) -> Any:
    return g


def _flat(*unused: object) -> None:
    return None


def _is_number(operand: object) -> bool:
    return isinstance(operand, int | float)


def _if_chosen(loses: str, f: Any, g: Any, mine: Any, other: Any) -> Any:
    """Of a maximum or a minimum. Two tensors share a tie; a number is a clamp's bound."""
    share = g if _is_number(other) else g * f("where", f("eq", mine, other), 0.5, 1.0)
    return f("where", f(loses, mine, other), 0.0, share)


def _by_base(f: Any, g: Any, y: Any, base: Any, exponent: Any) -> Any:
    if _is_number(exponent):
        return g * exponent * base ** (exponent - 1) if exponent else None
    return f("where", f("eq", exponent, 0), 0.0, g * exponent * base ** (exponent - 1))


def _by_exponent(f: Any, g: Any, y: Any, base: Any, exponent: Any) -> Any:
    if not _is_number(base):
        return f("where", f("eq", base, 0) & (exponent >= 0), 0.0, g * y * f("log", base))
    if base > 0:
        return g * y * math.log(base)
    return g * y * (0.0 if base == 0 else math.nan)


def _real(
    c: str,
    derivative: Derivative,
    *,
    at_zero: float,
    at_minus_infinity: float = math.nan,
    instructions: int,
    special: int,
) -> Function:
    """A function of one real number."""
    return Function(
        c,
        takes=Types.All,
        result=Result.Real,
        at_zero=at_zero,
        at_minus_infinity=at_minus_infinity,
        derivatives=(derivative,),
        instructions=instructions,
        special_instructions=special,
    )


def _wave(c: str, quarters: int, derivative: Derivative) -> Function:
    """A sine that is so many quarters of a turn ahead."""
    row = _real(c, derivative, at_zero=float(quarters), instructions=24, special=0)
    return replace(row, c_near_zero=f"near_sine<{quarters}>({{}})")


def _comparison(symbol: str, on_indices: Callable[..., Expr]) -> Function:
    c = f"({{}} {symbol} {{}})"
    return Function(c, takes=Types.All, result=Result.Boolean, is_exact=True, on_indices=on_indices)


def _differs(a: Expr, b: Expr) -> Expr:
    return negation(equal(a, b))


def _rounding(c: str) -> Function:
    return Function(c, "{}", at_zero=0.0, at_minus_infinity=-math.inf, derivatives=(_flat,))


def _choice(c: str, c_on_booleans: str, on_indices: Callable[..., Expr], loses: str) -> Function:
    derivatives = (
        lambda f, g, y, a, b: _if_chosen(loses, f, g, a, b),
        lambda f, g, y, a, b: _if_chosen(loses, f, g, b, a),
    )
    return Function(
        c,
        c_on_booleans=c_on_booleans,
        takes=Types.All,
        is_exact=True,
        passes_on=True,
        on_indices=on_indices,
        derivatives=derivatives,
    )


_OF_A_PRODUCT = lambda f, g, y, a, b: g * b, lambda f, g, y, a, b: g * a
_OF_A_QUOTIENT = lambda f, g, y, a, b: g / b, lambda f, g, y, a, b: -g * y / b
_WHERE = Function(
    takes=Types.All,
    selects=True,
    is_exact=True,
    passes_on=True,
    on_indices=chosen,
    derivatives=(
        _flat,
        lambda f, g, y, test, a, b: f("where", test, g, 0.0),
        lambda f, g, y, test, a, b: f("where", test, 0.0, g),
    ),
)
_ERF = _real(
    "erff({})", lambda f, g, y, x: g * f("exp", -x * x) * (2 / math.sqrt(math.pi)),
    at_zero=0.0, at_minus_infinity=-1.0, instructions=24, special=1,
)  # fmt: skip
_SIGMOID = _real(
    "logistic({} * 1.4426950408889634f)", lambda f, g, y, x: g * f("multiply_add", -y, y, y),
    at_zero=0.5, at_minus_infinity=0.0, instructions=2, special=2,
)  # fmt: skip
_TANH = _real(
    "tanhf({})", lambda f, g, y, x: g * (1 - y * y),
    at_zero=0.0, at_minus_infinity=-1.0, instructions=15, special=2,
)  # fmt: skip

# fmt: off
FUNCTIONS: dict[str, Function] = {
    "cast": Function(
        takes=Types.All, result=Result.Given, on_indices=lambda x: x,
        at_zero=0.0, at_minus_infinity=-math.inf, derivatives=(_same,),
    ),
    "detach": Function("{}", derivatives=(_flat,)),  # for ops.detach, while gradients are taken
    "where": _WHERE,
    "rarely": replace(_WHERE, on_indices=None, instructions=0),  # a `where` that is a branch

    # ---- Arithmetic ----
    "add": Function(
        "({} + {})", "(u64({}) + u64({}))", "({} | {})", takes=Types.All,
        on_indices=lambda a, b: a + b, derivatives=(_same, _same),
    ),
    "sub": Function(
        "({} - {})", "(u64({}) - u64({}))", on_indices=lambda a, b: a - b,
        derivatives=(_same, lambda f, g, y, a, b: -g),
    ),
    "mul": Function(
        "({} * {})", "(u64({}) * u64({}))", "({} & {})", takes=Types.All,
        on_indices=lambda a, b: a * b,
        derivatives=_OF_A_PRODUCT,
    ),
    "rounded_mul": Function(  # is never part of an FMA
        "__fmul_rn({}, {})", takes=Types.Floats, derivatives=_OF_A_PRODUCT,
    ),
    "multiply_add": Function("__fmaf_rn({}, {}, {})", takes=Types.Floats),
    "mul_unless_zero": Function("({0} == 0.0f ? 0.0f : {0} * {1})", takes=Types.Floats),
    "div_unless_zero": Function("({0} == 0.0f ? 0.0f : divide({0}, {1}))", takes=Types.Floats),
    "div": Function(
        "divide({}, {})", takes=Types.All, result=Result.Real,
        derivatives=_OF_A_QUOTIENT, instructions=7, special_instructions=1,
    ),
    "rounded_div": Function(  # ptxas divides by multiplying, and could make an FMA of that
        "__fadd_rn(divide({}, {}), 0.0f)", takes=Types.Floats,
        derivatives=_OF_A_QUOTIENT, instructions=8, special_instructions=1,
    ),
    "floor_divide": Function(
        "floor_divide({}, {})", "integer_divide({}, {})", on_indices=lambda a, b: a // b,
        derivatives=(_flat, _flat), instructions=60, special_instructions=3,
    ),
    "remainder": Function(
        "floor_remainder({}, {})", "integer_remainder({}, {})", is_exact=True,
        on_indices=lambda a, b: a % b,
        derivatives=(_same, lambda f, g, y, a, b: -g * (a // b)),
        instructions=40, special_instructions=1,
    ),
    "pow": Function(
        "power({}, {})", "integer_power({}, {})", derivatives=(_by_base, _by_exponent),
        instructions=70, special_instructions=2,
    ),
    "neg": Function(
        "(-{})", "(-u64({}))", on_indices=lambda x: -x, at_zero=0.0, at_minus_infinity=math.inf,
        derivatives=(lambda f, g, y, x: -g,), instructions=0,
    ),
    # The lowering takes it for a tile that is kept: NVRTC would keep it with both signs.
    "opaque_neg": Function("negated({})", takes=Types.Floats),
    "abs": Function(
        "fabsf({})", "({0} < 0 ? -u64({0}) : u64({0}))", on_indices=lambda x: maximum(x, -x),
        at_zero=0.0, at_minus_infinity=math.inf,
        derivatives=(lambda f, g, y, x: g * f("where", x > 0, 1.0, f("where", x < 0, -1.0, 0.0)),),
        instructions=0,
    ),
    "relu": Function(
        "greater({}, 0.0f)", "({0} < 0 ? 0 : {0})", on_indices=lambda x: maximum(x, ZERO),
        at_zero=0.0, at_minus_infinity=0.0,
        derivatives=(lambda f, g, y, x: f("where", y > 0, g, 0.0),),
    ),
    "maximum": _choice("greater({}, {})", "({} | {})", maximum, "lt"),
    "minimum": _choice("lesser({}, {})", "({} & {})", minimum, "gt"),
    "floor": _rounding("floorf({})"),
    "ceil": _rounding("ceilf({})"),
    "tf32_head": Function("tf32_head({})", takes=Types.Floats, at_zero=0.0, instructions=5),

    # ---- Comparisons ----
    "lt": _comparison("<", less),
    "le": _comparison("<=", lambda a, b: less(a, b + 1)),
    "gt": _comparison(">", lambda a, b: less(b, a)),
    "ge": _comparison(">=", lambda a, b: less(b, a + 1)),
    "eq": _comparison("==", equal),
    "ne": _comparison("!=", _differs),
    "isnan": Function("({0} != {0})", takes=Types.All, result=Result.Boolean),
    # An int32 that orders as the float does. The two zeros are equal, and NaN is the greatest.
    "rank": Function("rank_of({})", takes=Types.Floats, result=Result.Given, instructions=5),

    # ---- Bits. Their forms on indices are those of conditions. ----
    "and": Function("({} & {})", takes=Types.Bits, on_indices=minimum),
    "or": Function("({} | {})", takes=Types.Bits, on_indices=maximum),
    "xor": Function("({} ^ {})", takes=Types.Bits, on_indices=_differs),
    "not": Function("(~{})", c_on_booleans="(!{})", takes=Types.Bits, on_indices=negation),
    "shift_left": Function("shift_left({}, {})", takes=Types.Bits),
    "shift_right": Function("shift_right({}, {})", takes=Types.Bits),
    "unpack": Function(  # the first or the second of a pair of FP4, as FP8
        "float4_to_e4m3({}, {})", takes=Types.All, result=Result.Given, instructions=3,
    ),
    "uniform": Function(
        "philox_uniform({}, {}, {})", takes=Types.Bits, result=Result.Given, instructions=20,
    ),
    "draw": Function(  # 16 random bits, of four that share their work
        "philox_quarter({}, {}, {}, {})", takes=Types.Bits, result=Result.Given, instructions=7,
    ),

    # ---- Real functions ----
    "reciprocal": _real(
        "divide(1.0f, {})", lambda f, g, y, x: -g * y * y,
        at_zero=math.inf, at_minus_infinity=-0.0, instructions=5, special=1,
    ),
    "sqrt": _real(
        "square_root({})", lambda f, g, y, x: g / (y * 2), at_zero=0.0, instructions=3, special=1,
    ),
    "rsqrt": _real(
        "rsqrtf({})", lambda f, g, y, x: g * y * y * y * -0.5,
        at_zero=math.inf, instructions=3, special=1,
    ),
    "exp": _real(
        "power_of_2({} * 1.4426950408889634f)", lambda f, g, y, x: g * y,
        at_zero=1.0, at_minus_infinity=0.0, instructions=1, special=1,
    ),
    "exp2": _real(
        "power_of_2({})", lambda f, g, y, x: g * y * math.log(2),
        at_zero=1.0, at_minus_infinity=0.0, instructions=0, special=1,
    ),
    "expm1": _real(
        "expm1f({})", lambda f, g, y, x: g * (y + 1),
        at_zero=0.0, at_minus_infinity=-1.0, instructions=25, special=1,
    ),
    "log": _real(
        "logf({})", lambda f, g, y, x: g / x, at_zero=-math.inf, instructions=25, special=0,
    ),
    "log2": _real(
        "log2f({})", lambda f, g, y, x: g / (x * math.log(2)),
        at_zero=-math.inf, instructions=28, special=0,
    ),
    "log1p": _real(
        "log_1_plus({})", lambda f, g, y, x: g / (x + 1), at_zero=0.0, instructions=12, special=2,
    ),
    "sigmoid": _SIGMOID,
    "sigmoid2": replace(_SIGMOID, c="logistic({})", derivatives=()),  # 1 / (1 + 2 ** -x)
    "tanh": _TANH,
    # The lowering takes it for `tanh` where rounding to 16 bits hides its error.
    "coarse_tanh": replace(_TANH, c="coarse_tanh({})", instructions=0, special_instructions=1),
    "erf": replace(_ERF, choices=8),
    "coarse_erf": replace(_ERF, c="coarse_erf({})", instructions=12),  # likewise
    "sin": _wave("sine({})", 0, lambda f, g, y, x: g * f("cos", x)),
    "cos": _wave("cosine({})", 1, lambda f, g, y, x: -g * f("sin", x)),
}
# fmt: on

NEAR = 32768.0
COARSE = {"tanh": "coarse_tanh", "erf": "coarse_erf"}
