"""The operations that define a fusion, with torch's broadcasting and meaning.

16-bit values are computed in float32, and rounded at casts, at outputs and on entering a product.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ParamSpec

import torch

from fuser.errors import DefinitionError
from fuser.ir.arithmetic import common_dimensions, fusion_of, pointwise
from fuser.ir.axes import Dimension, Kind
from fuser.ir.expr import ONE, Expr, expr
from fuser.ir.fusion import HALF_TYPES, check_dtype
from fuser.ir.operations import Alias, Extent, Gather, Iota, Number, Reduce, Use, Window
from fuser.ir.reshaping import slice_of, view_of
from fuser.ir.tensor import Tensor

P = ParamSpec("P")
_BROADCAST = Dimension(ONE, Kind.Broadcast)


def _check_tensors(operation: str, *operands: object) -> None:
    fusion_of(operands, operation)
    if not all(isinstance(operand, Tensor) for operand in operands):
        raise DefinitionError(f"{operation} takes tensors, not numbers.")


def _check_list(operation: str, what: str, value: object) -> None:
    if not isinstance(value, list | tuple):
        raise DefinitionError(f"{operation} takes a list of {what}, not {value!r}.")


def _dims(t: Tensor, axes: int | Sequence[int], operation: str) -> list[int]:
    _check_tensors(operation, t)
    listed = list(axes) if isinstance(axes, Sequence) else [axes]
    for axis in listed:
        if type(axis) is not int or not -t.ndim <= axis < t.ndim:
            raise DefinitionError(
                f"{operation}: {t.name} has {t.ndim} dimensions, so no dimension {axis!r}."
            )
    dims = [axis % t.ndim for axis in listed]
    if len(set(dims)) < len(dims):
        raise DefinitionError(f"{operation}: the dimensions {listed} of {t.name} repeat.")
    return dims


def _notable(result: Tensor, function: str) -> Tensor:
    """Let the function have a say in the kernel's name."""
    result._origin = result._origin or function
    return result


def _shorthand(expand: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Name the result after the shorthand, as in `softmax`, and its parts as in `softmax_max`."""

    @functools.wraps(expand)
    def define(*arguments: P.args, **keywords: P.kwargs) -> Tensor:
        given = (*arguments, *keywords.values())
        fusion = next((x.fusion for x in given if isinstance(x, Tensor)), None)
        if fusion is None or fusion._shorthand:
            return expand(*arguments, **keywords)
        fusion._shorthand = expand.__name__
        try:
            with fusion._defining():
                result = expand(*arguments, **keywords)
        finally:
            fusion._shorthand = ""
        fusion._rename(result, fusion._free_name(expand.__name__))
        return result

    return define


# ---- Shapes and indices ----


def broadcast(t: Tensor, flags: Sequence[bool]) -> Tensor:
    """Add a dimension of extent 1 wherever a flag is True."""
    _check_tensors("broadcast", t)
    _check_list("broadcast", "flags", flags)
    old = [place for place, flag in enumerate(flags) if not flag]
    if len(old) != t.ndim:
        raise DefinitionError(
            f"broadcast of {t.name} needs one False for each of its {t.ndim} dimensions, "
            f"but the flags have {len(old)}."
        )
    mine = iter(t._visible())
    dimensions = [_BROADCAST if flag else next(mine) for flag in flags]
    operation = Alias((Use(t, tuple(old)),), "broadcast")
    return t.fusion._add(operation, dimensions, t.dtype, f"{t.name}_b")


def permute(t: Tensor, dims: Sequence[int]) -> Tensor:
    """Dimension i of the result is dimension dims[i] of t."""
    order = _dims(t, dims, "permute")
    if len(order) != t.ndim:
        raise DefinitionError(f"permute must list all {t.ndim} dimensions of {t.name}: got {dims}.")
    operation = Alias((Use(t, tuple(map(order.index, range(t.ndim)))),), "permute")
    return t.fusion._add(operation, [t._visible()[dim] for dim in order], t.dtype, f"{t.name}_t")


def view(t: Tensor, shape: Sequence[int | Expr]) -> Tensor:
    """The same elements in another shape, given as integers, entries of `.shape` and one -1."""
    _check_tensors("view", t)
    _check_list("view", "extents", shape)
    return view_of(t, shape)


def slice(
    t: Tensor, axis: int, start: int | None = None, stop: int | None = None, step: int = 1
) -> Tensor:
    """t[start:stop:step] along one dimension."""
    return slice_of(t, _dims(t, axis, "slice")[0], start, stop, step)


def gather(t: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """t[indices[0], indices[1], ...] with one integer tensor per dimension; 0 if out of range."""
    _check_list("gather", "index tensors", indices)
    _check_tensors("gather", t, *indices)
    if not 0 < len(indices) == t.ndim:
        raise DefinitionError(f"gather needs {t.ndim} indices for {t.name}, not {len(indices)}.")
    if any(index.dtype not in (torch.int32, torch.int64) for index in indices):
        raise DefinitionError(f"The indices into {t.name} must be int32 or int64. Cast them.")
    dimensions = common_dimensions(indices, "gather")
    uses = (Use(t, (None,) * t.ndim), *(i._use(len(dimensions) - i.ndim) for i in indices))
    return t.fusion._add(Gather(uses, "gather"), dimensions, t.dtype, f"{t.name}_at")


def window(t: Tensor, axis: int, start: Tensor, length: Tensor, extent: int | Expr) -> Tensor:
    """Along one dimension, `extent` elements from `start` on, of which those past `length` are 0.

    Both are int32 tensors of t's rank, with extent 1 along that dimension. They may vary along the
    others, and t broadcasts against them: that is how packed sequences become a batch.
    """
    (dim,) = _dims(t, axis, "window")
    _check_tensors("window", t, start, length)
    if any(
        x.dtype is not torch.int32 or x.ndim != t.ndim or x.shape[dim] != 1 for x in (start, length)
    ):
        raise DefinitionError(
            f"The start and length of a window of {t.name} must be int32, with {t.ndim} "
            f"dimensions and extent 1 in dimension {dim}."
        )
    dimensions = common_dimensions([t, start, length], "window")
    dimensions[dim] = _BROADCAST if extent == 1 else Dimension(expr(extent))
    data = Use(t, tuple(None if place == dim else place for place in range(t.ndim)))
    operation = Window((data, start._use(), length._use()), "window")
    return t.fusion._add(operation, dimensions, t.dtype, f"{t.name}_window")


def iota(t: Tensor, axis: int) -> Tensor:
    """The int32 index along one dimension of t, with extent 1 in all the others."""
    (dim,) = _dims(t, axis, "iota")
    dimensions = [d if place == dim else _BROADCAST for place, d in enumerate(t._visible())]
    return t.fusion._add(Iota((), dim), dimensions, torch.int32, "iota")


def size(t: Tensor, axis: int) -> Tensor:
    """The extent of one dimension of t, as an int32 scalar."""
    (dim,) = _dims(t, axis, "size")
    return t.fusion._add(Extent((), t._visible()[dim].extent), [], torch.int32, "size")


# ---- Reductions ----


def _reduce(function: str, operands: list[Tensor], dims: list[int], dtype: torch.dtype) -> Tensor:
    if not dims:
        raise DefinitionError(f"{function} of {operands[0].name} needs a dimension to reduce.")
    dimensions = [
        replace(dimension, kind=Kind.Reduction) if place in dims else dimension
        for place, dimension in enumerate(common_dimensions(operands, function))
    ]
    operation = Reduce(tuple(t._use(len(dimensions) - t.ndim) for t in operands), function)
    return _notable(operands[0].fusion._add(operation, dimensions, dtype, function), function)


def _kept(result: Tensor, rank: int, dims: list[int], keepdim: bool) -> Tensor:
    return broadcast(result, [dim in dims for dim in range(rank)]) if keepdim else result


def sum(t: Tensor, axes: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """Floats are summed in float32, integers and booleans in int64."""
    dims = _dims(t, axes, "sum")
    dtype = t.dtype if t.dtype.is_floating_point else torch.int64
    return _kept(_reduce("sum", [t], dims, dtype), t.ndim, dims, keepdim)


def max(t: Tensor, axes: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """The greatest values. Of no elements, it is -inf or the type's least integer."""
    dims = _dims(t, axes, "max")
    return _kept(_reduce("max", [t], dims, t.dtype), t.ndim, dims, keepdim)


@_shorthand
def mean(t: Tensor, axes: int | Sequence[int], keepdim: bool = False) -> Tensor:
    result = sum(t, axes, keepdim)
    for dim in _dims(t, axes, "mean"):
        extent = t.shape[dim]
        result = result / (extent if isinstance(extent, int) else size(t, dim))
    return result


def _check_factors(operation: str, a: Tensor, b: Tensor) -> None:
    _check_tensors(operation, a, b)
    for t in (a, b):
        if t.dtype not in HALF_TYPES:
            raise DefinitionError(
                f"The operands of {operation} must be float16 or bfloat16, but {t.name} is "
                f"{t.dtype}. Round it with ops.cast."
            )
    if a.dtype != b.dtype:
        raise DefinitionError(
            f"The operands of {operation} must have one type, but {a.name} is {a.dtype} and "
            f"{b.name} is {b.dtype}. Cast one of them."
        )


def fused_multiply_sum(a: Tensor, b: Tensor, axes: int | Sequence[int]) -> Tensor:
    """The float32 sum of a * b over some dimensions, for 16-bit operands."""
    _check_factors("fused_multiply_sum", a, b)
    dims = _dims(a if a.ndim >= b.ndim else b, axes, "fused_multiply_sum")
    return _reduce("product", [a, b], dims, torch.float32)


@_shorthand
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """torch.matmul, in float32. The product's axes are [..., M, N, K]."""
    _check_factors("matmul", a, b)
    if not (a.ndim and b.ndim):
        raise DefinitionError(f"matmul of {a.name} and {b.name} needs at least one dimension each.")
    return _contract(a, b, b.ndim - 2 if b.ndim > 1 else 0, "matmul")


@_shorthand
def linear(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ w.T + bias, in float32."""
    _check_factors("linear", x, w)
    if not (x.ndim and w.ndim):
        raise DefinitionError(f"linear of {x.name} and {w.name} needs at least one dimension each.")
    product = _contract(x, w, w.ndim - 1, "linear")
    return product if bias is None else product + bias


def _contract(a: Tensor, b: Tensor, depth_in_b: int, operation: str) -> Tensor:
    """Sum over the last dimension of a and dimension `depth_in_b` of b."""
    fusion = a.fusion
    with fusion._defining():
        depths = a._visible()[-1].extent, b._visible()[depth_in_b].extent
        fusion._equate(*depths, f"The inner dimension in {operation} of {a.name} and {b.name}")
        if depth_in_b != b.ndim - 1:
            b = permute(b, [*range(b.ndim - 2), b.ndim - 1, b.ndim - 2])
        if a.ndim > 1 and b.ndim > 1:
            a = broadcast(a, [False] * (a.ndim - 1) + [True, False])
            b = broadcast(b, [False] * (b.ndim - 2) + [True, False, False])
        return fused_multiply_sum(a, b, [-1])


# ---- Pointwise ----


def cast(t: Tensor, dtype: torch.dtype) -> Tensor:
    check_dtype(dtype)
    return pointwise("cast", t, dtype=dtype)


def where(condition: Tensor, a: Tensor | Number, b: Tensor | Number) -> Tensor:
    return pointwise("where", condition, a, b)


def uniform(seed: Tensor | int, counter: Tensor) -> Tensor:
    """A float32 in [0, 1) that is a function of two integers, and looks random (Philox)."""
    if any(
        isinstance(x, float) or (isinstance(x, Tensor) and x.dtype.is_floating_point)
        for x in (seed, counter)
    ):
        raise DefinitionError("The seed and the counter of uniform must be integers.")
    fusion_of((seed, counter), "uniform")
    # Neighbours take the two words of one result, so a thread that holds both computes it once.
    return pointwise("uniform", seed, counter // 2, counter % 2, dtype=torch.float32)


def _unary(function: str) -> Callable[[Tensor], Tensor]:
    return lambda t: _notable(pointwise(function, t), function)


def _binary(function: str) -> Callable[[Tensor | Number, Tensor | Number], Tensor]:
    return lambda a, b: pointwise(function, a, b)


abs, neg, relu, reciprocal = map(_unary, ("abs", "neg", "relu", "reciprocal"))
exp, exp2, expm1, log, log2, log1p = map(_unary, ("exp", "exp2", "expm1", "log", "log2", "log1p"))
sqrt, rsqrt, tanh, sigmoid, erf = map(_unary, ("sqrt", "rsqrt", "tanh", "sigmoid", "erf"))
sin, cos, floor, ceil, isnan = map(_unary, ("sin", "cos", "floor", "ceil", "isnan"))
add, sub, mul, div, pow = map(_binary, ("add", "sub", "mul", "div", "pow"))
maximum, minimum = map(_binary, ("maximum", "minimum"))
eq, ne, lt, le, gt, ge = map(_binary, ("eq", "ne", "lt", "le", "gt", "ge"))


def clamp(
    t: Tensor, min: Tensor | Number | None = None, max: Tensor | Number | None = None
) -> Tensor:
    t = t if min is None else maximum(t, min)
    return t if max is None else minimum(t, max)


# ---- Shorthands ----


@_shorthand
def softmax(t: Tensor, axis: int) -> Tensor:
    """A row of all -inf gives 0, as in torch's scaled_dot_product_attention."""
    top = max(t, axis, keepdim=True)
    weights = exp(t - where(eq(top, -math.inf), 0.0, top))
    total = sum(weights, axis, keepdim=True)
    return weights * where(eq(total, 0.0), 0.0, reciprocal(total))


@_shorthand
def logsumexp(t: Tensor, axis: int, keepdim: bool = False) -> Tensor:
    dims = _dims(t, axis, "logsumexp")
    top = max(t, dims)
    shift = where(eq(abs(top), math.inf), 0.0, top)
    total = sum(exp(t - _kept(shift, t.ndim, dims, True)), dims)
    return _kept(log(total) + shift, t.ndim, dims, keepdim)


@_shorthand
def gelu(t: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise DefinitionError(f"gelu's approximate is 'none' or 'tanh', not {approximate!r}.")
    half = t * 0.5
    if approximate == "none":
        return half * erf(t * math.sqrt(0.5)) + half
    root = math.sqrt(2 / math.pi)
    return half * tanh(t * (t * t * (0.044715 * root) + root)) + half


@_shorthand
def silu(t: Tensor) -> Tensor:
    return t * sigmoid(t)


@_shorthand
def rms_norm(t: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Over the last dimension."""
    result = t * rsqrt(mean(t * t, -1, keepdim=True) + eps)
    return result if weight is None else result * weight


@_shorthand
def layer_norm(
    t: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Over the last dimension."""
    result = rms_norm(t - mean(t, -1, keepdim=True), weight, eps)
    return result if bias is None else result + bias
