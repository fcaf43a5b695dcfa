"""Torch's pointwise functions, under the names and signatures that torch.*, F.* and ATen share."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.operations import Pointwise, function_of
from fuser.ir.graph.records import Use
from fuser.language import ops
from fuser.language.handles import Tensor, node_of, tensor_of
from fuser.language.torchlike import masks, table
from fuser.language.torchlike.factories import full
from fuser.language.torchlike.table import converted, shown

translates = functools.partial(table.translates, is_pointwise=True)
translate_all = functools.partial(table.translate_all, is_pointwise=True)

_SAFE_FACTOR = 1e20  # constants within this of 1 are combined; others might overflow if they were


def _binary(function: str) -> Callable[..., Tensor]:
    return lambda x, other: ops.pointwise(function, x, other)


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def real(x: Tensor) -> Tensor:
    return x if x.dtype.is_floating_point else ops.cast(x, torch.float32)


def truth(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return bool(x)
    return x if x.dtype is torch.bool else _ne(x, 0)


# ---- Arithmetic ----


@translates("mul", "multiply")
def times(x: Any, other: Any) -> Tensor:
    """Constant factors in a row become one, which a rolling softmax can put in its exponent."""
    if not isinstance(x, Tensor):
        x, other = other, x
    if not (isinstance(x, Tensor) and ops.is_floating(x) and isinstance(other, int | float)):
        return ops.mul(x, other)
    match node_of(x).operation:
        case Pointwise((Use(inner), float(factor)), "mul") if inner.dtype is node_of(x).dtype:
            if 1 / _SAFE_FACTOR < abs(factor * other) < _SAFE_FACTOR:
                x, other = tensor_of(inner), factor * other
    return x if other == 1 else ops.mul(x, float(other))


def scaled(x: Any, factor: Any) -> Any:
    if isinstance(factor, int | float) and factor == 1:
        return x
    return times(x, factor) if isinstance(x, Tensor) else x * factor


@translates("add")
def plus(x: Any, other: Any, alpha: Any = 1) -> Tensor:
    other = scaled(other, alpha)
    for scores, mask in ((x, other), (other, x)):
        keeps_type = isinstance(scores, Tensor) and node_of(scores).dtype is torch.float32
        if keeps_type and (is_visible := masks.left_visible(mask)) is not None:
            return ops.where(is_visible, scores, -math.inf)
    return ops.add(x, other)


def _quotient(x: Any, other: Any) -> Tensor:
    if isinstance(other, int | float) and 1 / _SAFE_FACTOR < abs(other) < _SAFE_FACTOR:
        return times(x, 1 / other) if ops.is_floating(x) else ops.div(x, other)
    match node_of(other).operation if isinstance(other, Tensor) else None:
        case Pointwise((Use(power), 1), "add") if function_of(power) == "exp":
            if function_of(exponent := power.producers[0]) == "neg":  # a sigmoid is cheaper
                return ops.mul(x, ops.sigmoid(tensor_of(exponent.producers[0])))
    return ops.div(x, other)


@translates("div", "divide", "true_divide")
def _div(x: Any, other: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode not in (None, "floor", "trunc"):
        raise DefinitionError(f"div rounds by None, 'floor' or 'trunc', not {rounding_mode!r}.")
    if rounding_mode is None:
        return _quotient(x, other)
    if rounding_mode == "floor":
        return x // other
    if not (ops.is_floating(x) or ops.is_floating(other)):
        return (x - _fmod(x, other)) // other
    quotient = ops.div(x, other)  # which on a GPU may fall just short of a whole number
    nearest = ops.floor(quotient + 0.5)
    return ops.where(ops.eq(nearest * other, x), nearest, _trunc(quotient))


@translates("fmod")
def _fmod(x: Any, other: Any) -> Tensor:
    remainder = ops.where(x < 0, -x, x) % abs(other)  # abs would have no slope at 0
    return ops.where(x < 0, -remainder, remainder)


@translates("trunc", "fix")
def _trunc(x: Tensor) -> Tensor:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


@translates("round")
def _round(x: Tensor, decimals: int = 0) -> Tensor:
    """Halves go to the even neighbour."""
    if not x.dtype.is_floating_point:
        return x
    if decimals:
        return ops.div(_round(x * 10.0**decimals), 10.0**decimals)
    below = ops.floor(x)
    excess, is_odd = x - below, ops.ne(ops.floor(below * 0.5) * 2, below)
    return ops.where((excess > 0.5) | (ops.eq(excess, 0.5) & is_odd), ops.ceil(x), below)


@translates("sign", "sgn")
def _sign(x: Tensor) -> Tensor:
    return x if x.dtype is torch.bool else ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)


@translates("sinh")
def _sinh(x: Tensor) -> Tensor:
    """From half of x, as exp(x) overflows before the result does."""
    half = real(x) * 0.5
    return (ops.expm1(half) - ops.expm1(-half)) * 0.5 * (ops.exp(half) + ops.exp(-half))


@translates("cosh")
def _cosh(x: Tensor) -> Tensor:
    half = real(x) * 0.5
    difference = ops.expm1(half) - ops.expm1(-half)
    return difference * 0.5 * difference + 1


@translates("logaddexp")
def _logaddexp(x: Tensor, other: Tensor) -> Tensor:
    distance = ops.where(ops.eq(x, other), 0.0, abs(x - other))  # equal infinities have none
    return ops.maximum(x, other) + ops.log1p(ops.exp(-distance))


def _as_stored(x: Tensor) -> Tensor:
    """For what asks whether a value has overflowed its 16-bit type."""
    return _cast(x, x.dtype) if x.dtype.is_floating_point else real(x)


@translates("nan_to_num")
def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    if not x.dtype.is_floating_point:
        return x
    x, greatest = _as_stored(x), torch.finfo(x.dtype).max
    x = ops.where(ops.eq(x, math.inf), greatest if posinf is None else posinf, x)
    x = ops.where(ops.eq(x, -math.inf), -greatest if neginf is None else neginf, x)
    return ops.where(ops.isnan(x), 0.0 if nan is None else nan, x)


@translates("masked_fill", has_own_type=True)
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    if x.dtype.is_floating_point:
        return shown(ops.where(mask, value, x), x.dtype)
    if ops.is_floating(value):  # beside which the integers would be rounded to float32
        value = full(node_of(x).graph, (), value, x.dtype)
    return converted(ops.where(mask, value, x), x.dtype)


@translates("clone")
def _clone(x: Tensor) -> Tensor:
    """Another tensor, which `+=` may change alone. Arithmetic would widen FP8."""
    return ops.cast(x, x.dtype) if x.dtype.itemsize == 1 else ops.mul(x, True)


@translates("lerp")
def _lerp(x: Tensor, end: Tensor, weight: Any) -> Tensor:
    """From the nearer end, so both are exact."""
    distance = end - x
    early, late = x + distance * weight, end - distance * (1 - weight)
    if isinstance(is_early := abs(weight) < 0.5, bool):
        return early if is_early else late
    return ops.where(is_early, early, late)


_SAME_NAME = """
    abs ceil cos erf exp exp2 expm1 floor isnan log log1p log2 neg reciprocal relu rsqrt sigmoid
    silu sin sqrt tanh
"""
translate_all({name: _unary(getattr(ops, name)) for name in _SAME_NAME.split()})
translate_all(
    {
        "sub subtract": lambda x, other, alpha=1: ops.sub(x, scaled(other, alpha)),
        "rsub": lambda x, other, alpha=1: ops.sub(other, scaled(x, alpha)),
        "pow": lambda x, exponent: ops.pow(x, exponent),
        "floor_divide": _binary("floor_divide"),
        "remainder": _binary("remainder"),
        "special_erf": _unary(ops.erf),
        "special_expit": _unary(ops.sigmoid),
        "absolute": _unary(ops.abs),
        "negative": _unary(ops.neg),
        "positive": lambda x: x,
        "square": lambda x: ops.pow(x, 2),
        "frac": lambda x: x - _trunc(x),
        "log10": lambda x: ops.log2(x) * math.log10(2),
        "tan": lambda x: ops.sin(x) / ops.cos(x),
        "fma": lambda x, other, addend: x * other + addend,
        "addcmul": lambda x, tensor1, tensor2, value=1: x + scaled(tensor1 * tensor2, value),
        "addcdiv": lambda x, tensor1, tensor2, value=1: x + scaled(tensor1 / tensor2, value),
        "maximum": _binary("maximum"),
        "minimum": _binary("minimum"),
        "clamp clip": lambda x, min=None, max=None: ops.clamp(x, min, max),
        "clamp_min": lambda x, min: ops.clamp(x, min),
        "clamp_max": lambda x, max: ops.clamp(x, None, max),
        "where": lambda condition, x, other: ops.where(condition, x, other),
    }
)

# ---- Comparisons and logic ----


def _logic(function: str, identity: bool) -> Callable[..., Any]:
    """`tril` of ones and FlexAttention's `and_masks` leave a constant that hides a mask's form."""

    def apply(x: Any, other: Any) -> Any:
        if x is identity:
            x, other = other, x
        is_mask = isinstance(x, Tensor) and x.dtype is torch.bool
        return x if other is identity and is_mask else ops.pointwise(function, x, other)

    return apply


def _comparison(function: str) -> Callable[..., Tensor]:
    def apply(x: Any, other: Any) -> Tensor:
        if isinstance(other, int | float) and other in (0, 1):
            mask = masks.compared(x, lambda value: getattr(operator, function)(value, other))
            if mask is not None:
                return mask
        return ops.pointwise(function, x, other)

    return apply


_ne = _comparison("ne")
_and, _or = _logic("and", True), _logic("or", False)
translate_all(
    {
        "eq": _comparison("eq"),
        "ne not_equal": _ne,
        "lt less": _comparison("lt"),
        "le less_equal": _comparison("le"),
        "gt greater": _comparison("gt"),
        "ge greater_equal": _comparison("ge"),
        "isinf": lambda x: ops.eq(abs(_as_stored(x)), math.inf),
        "isposinf": lambda x: ops.eq(_as_stored(x), math.inf),
        "isneginf": lambda x: ops.eq(_as_stored(x), -math.inf),
        "isfinite": lambda x: abs(_as_stored(x)) < math.inf,
        "bitwise_and": _and,
        "bitwise_or": _or,
        "bitwise_xor": _binary("xor"),
        "bitwise_not": lambda x: ops.pointwise("not", x),
        "bitwise_left_shift": _binary("shift_left"),
        "bitwise_right_shift": _binary("shift_right"),
        "logical_and": lambda x, other: _and(truth(x), truth(other)),
        "logical_or": lambda x, other: _or(truth(x), truth(other)),
        "logical_xor": lambda x, other: truth(x) ^ truth(other),
        "logical_not": lambda x: ~truth(x),
    }
)

# ---- Activations ----


@translates("softplus")
def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    z = scaled(x, beta)
    is_positive = z > 0  # not relu and abs, whose slopes at 0 would add up to 0
    smooth = ops.where(is_positive, z, 0.0) + ops.log1p(ops.exp(ops.where(is_positive, -z, z)))
    return ops.where(z > threshold, x, smooth / beta)


@translates("elu")
def _elu(x: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    return scaled(ops.where(x > 0, x, scaled(ops.expm1(scaled(x, input_scale)), alpha)), scale)


@translates("hardtanh")
def _hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """Unlike clamp, it has no slope at its bounds."""
    return ops.where(x >= max_val, max_val, ops.where(x <= min_val, min_val, x))


@translates("hardsigmoid")
def _hardsigmoid(x: Tensor) -> Tensor:
    return _hardtanh(x + 3, 0, 6) / 6


translate_all(
    {
        "gelu": lambda x, approximate="none": ops.gelu(x, approximate),
        "relu6": lambda x: _hardtanh(x, 0, 6),
        "hardswish": lambda x: x * _hardsigmoid(x),
        "leaky_relu": lambda x, negative_slope=0.01: ops.where(x > 0, x, x * negative_slope),
        "log_sigmoid": lambda x: -_softplus(-x),
        "mish": lambda x: x * ops.tanh(_softplus(x)),
        "softsign": lambda x: x / (abs(x) + 1),
    }
)

# ---- Types ----


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast to 16 bits rounds, even one that torch would skip: torch has rounded already."""
    if dtype is torch.bool:
        return truth(x)
    if dtype in HALF_TYPES and not x.is_input:
        return ops.cast(x, dtype)
    return converted(x, dtype)


@translates("to", "type_as", has_own_type=True)
def _to(x: Tensor, *targets: Any, dtype: Any = None, other: Any = None) -> Tensor:
    """To a type, or to another tensor's. A device means nothing here."""
    for target in (*targets, dtype, other):
        if isinstance(target, torch.dtype | Tensor):
            return _cast(x, target.dtype if isinstance(target, Tensor) else target)
        if isinstance(target, type) or (isinstance(target, str) and target.endswith("Tensor")):
            raise DefinitionError(f"Name a type as in torch.float16, not as {target!r}.")
    return x


@translates("type", has_own_type=True)
def _type(x: Tensor, dtype: Any = None, non_blocking: bool = False) -> Tensor:
    if dtype is None:
        raise DefinitionError("type() gives no name of a type here. Read dtype.")
    return _to(x, dtype)


_CASTS = {
    "float": torch.float32,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "double": torch.float64,  # which is refused with the list of types
    "long": torch.int64,
    "int": torch.int32,
    "char": torch.int8,
    "byte": torch.uint8,
    "bool": torch.bool,
}
translate_all(
    {name: functools.partial(_cast, dtype=dtype) for name, dtype in _CASTS.items()},
    has_own_type=True,
)


@translates("__assign__", has_own_type=True)
def _assigned(x: Tensor, result: Tensor) -> Tensor:
    """What `x += y` leaves in x: the sum, in the type that x had."""
    if not torch.can_cast(result.dtype, x.dtype):
        raise DefinitionError(f"A result of {result.dtype} cannot be put in {x.name}, a {x.dtype}.")
    return shown(result, x.dtype) if x.dtype.is_floating_point else converted(result, x.dtype)
