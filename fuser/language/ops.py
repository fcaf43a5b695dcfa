"""The operations that define a fusion, with torch's broadcasting and meaning.

16-bit values are computed in float32, and rounded at casts, at outputs and on entering a product.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import ParamSpec

import torch
from torch.utils._pytree import tree_leaves

from fuser.errors import DefinitionError
from fuser.ir.graph import arithmetic
from fuser.ir.graph.arithmetic import common_dimensions
from fuser.ir.graph.axes import dimension_of
from fuser.ir.graph.dtypes import FLOAT_TYPES, check_dtype
from fuser.ir.graph.extents import equate
from fuser.ir.graph.gathering import concatenation, gathered, unpacking_of
from fuser.ir.graph.naming import as_shorthand, notable
from fuser.ir.graph.operations import Window
from fuser.ir.graph.records import Node, Number, Use
from fuser.ir.graph.reductions import (
    check_factors,
    contraction,
    matrix_product,
    product_of_factors,
    reduction,
)
from fuser.ir.graph.reshaping import Bound, broadcast_of, permutation_of, slice_of, view_of
from fuser.ir.graph.segments import Ragged, joined, segments_of, spans_of
from fuser.ir.graph.sources import counting, extent_value
from fuser.ir.index.expr import Expr
from fuser.language.detaching import detached
from fuser.language.einsum import einsum_of
from fuser.language.handles import Tensor, tensor_of
from fuser.language.operators import nodes_of, operands_of
from fuser.language.sizes import extent_of, unwrapped
from fuser.language.translations import TRACINGS

__all__ = [
    "abs",
    "add",
    "argmax",
    "argmin",
    "broadcast",
    "cast",
    "cat",
    "ceil",
    "clamp",
    "cos",
    "detach",
    "div",
    "einsum",
    "eq",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "fused_multiply_sum",
    "gather",
    "ge",
    "gelu",
    "grouped_matmul",
    "gt",
    "iota",
    "isnan",
    "layer_norm",
    "le",
    "linear",
    "log",
    "log1p",
    "log2",
    "logsumexp",
    "lt",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mul",
    "ne",
    "neg",
    "permute",
    "pow",
    "reciprocal",
    "relu",
    "rms_norm",
    "rsqrt",
    "segment_lengths",
    "segments",
    "sigmoid",
    "silu",
    "sin",
    "size",
    "slice",
    "softmax",
    "sqrt",
    "stack",
    "sub",
    "sum",
    "tanh",
    "uniform",
    "unpack",
    "unsegment",
    "view",
    "where",
]

P = ParamSpec("P")
_LAST_INDEX = 2**31 - 1


def pointwise(
    function: str, *operands: Tensor | Number, dtype: torch.dtype | None = None
) -> Tensor:
    return tensor_of(arithmetic.pointwise(function, *operands_of(operands, function), dtype=dtype))


def _check_list(operation: str, what: str, value: object) -> None:
    if not isinstance(value, list | tuple):
        raise DefinitionError(f"{operation} takes a list of {what}, not {value!r}.")


def is_floating(x: object) -> bool:
    return isinstance(x, float) or (isinstance(x, Tensor) and x.dtype.is_floating_point)


def dim_of(t: Tensor, axis: int, operation: str, added: int = 0) -> int:
    """Counted from the front, among t's dimensions and `added` more."""
    rank = nodes_of([t], operation)[0].ndim + added
    if type(axis) is not int or not -rank <= axis < rank:
        raise DefinitionError(
            f"{operation}: {t.name} has {t.ndim} dimensions, so no dimension {axis!r}."
        )
    return axis % rank


def dims_of(t: Tensor, axes: int | Sequence[int], operation: str) -> list[int]:
    nodes_of([t], operation)
    listed = list(axes) if isinstance(axes, Sequence) else [axes]
    dims = [dim_of(t, axis, operation) for axis in listed]
    if len(set(dims)) < len(dims):
        raise DefinitionError(f"{operation}: the dimensions {listed} of {t.name} repeat.")
    return dims


def _shorthand(expand: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Name the result after the shorthand, as in `softmax`, and its parts as in `softmax_max`."""

    @functools.wraps(expand)
    def define(*arguments: P.args, **keywords: P.kwargs) -> Tensor:
        given = tree_leaves((arguments, keywords))
        graph = next((x._node.graph for x in given if isinstance(x, Tensor)), None)
        if graph is None:
            return expand(*arguments, **keywords)  # which refuses them
        name = expand.__name__
        return tensor_of(as_shorthand(graph, name, lambda: expand(*arguments, **keywords)._node))

    return define


# ---- Shapes and indices ----


def broadcast(t: Tensor, flags: Sequence[bool]) -> Tensor:
    """Add a dimension of extent 1 wherever a flag is True."""
    (node,) = nodes_of([t], "broadcast")
    _check_list("broadcast", "flags", flags)
    return tensor_of(broadcast_of(node, flags))


def permute(t: Tensor, dims: Sequence[int]) -> Tensor:
    """Dimension i of the result is dimension dims[i] of t."""
    order = dims_of(t, dims, "permute")
    if len(order) != t.ndim:
        raise DefinitionError(f"permute must list all {t.ndim} dimensions of {t.name}: got {dims}.")
    return tensor_of(permutation_of(nodes_of([t], "permute")[0], order))


def view(t: Tensor, shape: Sequence[int | Expr]) -> Tensor:
    """The same elements in another shape, given as integers, entries of `.shape` and one -1."""
    (node,) = nodes_of([t], "view")
    _check_list("view", "extents", shape)
    return tensor_of(view_of(node, [unwrapped(extent) for extent in shape]))


def slice(t: Tensor, axis: int, start: Bound = None, stop: Bound = None, step: int = 1) -> Tensor:
    """t[start:stop:step] along one dimension."""
    dim, (node,) = dim_of(t, axis, "slice"), nodes_of([t], "slice")
    return tensor_of(slice_of(node, dim, unwrapped(start), unwrapped(stop), step))


def gather(t: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """t[indices[0], indices[1], ...] with one integer tensor per dimension; 0 if out of range."""
    _check_list("gather", "index tensors", indices)
    table, *positions = nodes_of([t, *indices], "gather")
    if not 0 < len(indices) == t.ndim:
        raise DefinitionError(f"gather needs {t.ndim} indices for {t.name}, not {len(indices)}.")
    return tensor_of(gathered(table, dict(enumerate(positions))))


def _parts(operation: str, tensors: Sequence[Tensor]) -> list[Node]:
    _check_list(operation, "tensors", tensors)
    parts = nodes_of(tensors, operation)
    if len({part.ndim for part in parts}) > 1:
        ranks = ", ".join(f"{part.name} has {part.ndim}" for part in parts)
        raise DefinitionError(f"The parts of {operation} need equally many dimensions: {ranks}.")
    return parts


@_shorthand
def cat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """One after the other along a dimension."""
    parts = _parts("cat", tensors)
    return tensor_of(concatenation(parts, dim_of(tensors[0], axis, "cat"), "cat"))


@_shorthand
def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """One after the other along a new dimension."""
    parts = _parts("stack", tensors)
    rank = parts[0].ndim + 1
    if type(axis) is not int or not -rank <= axis < rank:
        raise DefinitionError(f"stack gives {rank} dimensions, so no dimension {axis!r}.")
    flags = [dim == axis % rank for dim in range(rank)]
    layers = [broadcast_of(part, flags) for part in parts]
    return tensor_of(concatenation(layers, axis % rank, "stack"))


def detach(t: Tensor) -> Tensor:
    """The same values, through which no gradient passes."""
    return tensor_of(detached(*nodes_of([t], "detach")))


def window(t: Tensor, axis: int, start: Tensor, length: Tensor, extent: int | Expr) -> Tensor:
    """Along one dimension, `extent` elements from `start` on, of which those past `length` are 0.

    Both are int32 tensors of t's rank, with extent 1 along that dimension. They may vary along the
    others, and t broadcasts against them: that is how packed sequences become a batch.
    """
    dim = dim_of(t, axis, "window")
    whole, *bounds = nodes_of([t, start, length], "window")
    if any(
        x.dtype is not torch.int32 or x.ndim != t.ndim or x.shape[dim] != 1 for x in (start, length)
    ):
        raise DefinitionError(
            f"The start and length of a window of {t.name} must be int32, with {t.ndim} "
            f"dimensions and extent 1 in dimension {dim}."
        )
    dimensions = common_dimensions([whole, *bounds], "window")
    dimensions[dim] = dimension_of(extent_of(extent))
    data = Use(whole, tuple(None if place == dim else place for place in range(t.ndim)))
    operation = Window((data, *(bound.as_operand() for bound in bounds)), "window")
    return tensor_of(whole.graph.add(operation, dimensions, t.dtype, f"{t.name}_window"))


def _ragged(flat: Node, cuts: Tensor, dim: int, operation: str) -> Ragged:
    (vector,) = nodes_of([cuts], operation)
    return Ragged(spans_of(vector, flat.visible()[dim].extent, operation), 0, dim)


def segments(t: Tensor, cuts: Tensor, axis: int = 0) -> Tensor:
    """torch.tensor_split at cuts that only the device knows, as a batch that is padded with 0.

    n cuts give [n + 1, *t.shape]. One that falls counts as the one before it.
    """
    dim, (flat, _) = dim_of(t, axis, "segments"), nodes_of([t, cuts], "segments")
    return tensor_of(segments_of(flat, _ragged(flat, cuts, dim, "segments")._replace(dim=dim + 1)))


def segment_lengths(t: Tensor, cuts: Tensor, axis: int = 0) -> Tensor:
    """Those of segments(t, cuts, axis), in int32 and with extent 1 in all other dimensions."""
    dim, (flat, _) = dim_of(t, axis, "segments"), nodes_of([t, cuts], "segment_lengths")
    length = _ragged(flat, cuts, dim, "segment_lengths").spans.length
    return tensor_of(broadcast_of(length, [False] + [True] * t.ndim))


def unsegment(t: Tensor, cuts: Tensor, axis: int = 0) -> Tensor:
    """The inverse of `segments`: along that dimension of the result, one after the other."""
    padded, _ = nodes_of([t, cuts], "unsegment")
    if type(axis) is not int or not 1 - t.ndim <= axis < t.ndim - 1:
        raise DefinitionError(
            f"unsegment of {t.name} has {t.ndim - 1} dimensions, so no dimension {axis!r}."
        )
    return tensor_of(joined(padded, _ragged(padded, cuts, axis % (t.ndim - 1) + 1, "unsegment")))


def iota(t: Tensor, axis: int) -> Tensor:
    """The int32 index along one dimension of t, with extent 1 in all the others."""
    dim = dim_of(t, axis, "iota")
    return tensor_of(counting(t._node.graph, t._node.visible()[dim].extent, dim, t.ndim))


def size(t: Tensor, axis: int) -> Tensor:
    """The extent of one dimension of t, as an int32 scalar."""
    dim = dim_of(t, axis, "size")
    return tensor_of(extent_value(t._node.graph, t._node.visible()[dim].extent))


# ---- Reductions ----


def _reduce(function: str, operands: list[Tensor], dims: list[int], dtype: torch.dtype) -> Tensor:
    return tensor_of(reduction(function, nodes_of(operands, function), dims, dtype))


def _kept(result: Tensor, rank: int, dims: list[int], keepdim: bool) -> Tensor:
    return broadcast(result, [dim in dims for dim in range(rank)]) if keepdim else result


def sum(t: Tensor, axes: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """Floats are summed in float32, integers and booleans in int64."""
    dims = dims_of(t, axes, "sum")
    dtype = t._node.dtype if t.dtype.is_floating_point else torch.int64
    return _kept(_reduce("sum", [t], dims, dtype), t.ndim, dims, keepdim)


def max(t: Tensor, axes: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """The greatest values. Of no elements, it is -inf or the type's least integer."""
    dims = dims_of(t, axes, "max")
    return _kept(_reduce("max", [t], dims, t._node.dtype), t.ndim, dims, keepdim)


def _reversed(t: Tensor) -> Tensor:
    """Values in the opposite order. Doing it twice gives the first ones back."""
    return pointwise("neg" if t.dtype.is_floating_point else "not", t)


@_shorthand
def min(t: Tensor, axes: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """The least values. Of no elements, it is inf or the type's greatest integer."""
    dims = dims_of(t, axes, "min")
    return _kept(_reversed(max(_reversed(t), dims)), t.ndim, dims, keepdim)


def _first_greatest(t: Tensor, dim: int) -> Tensor:
    """One maximum, of keys that hold a value's rank above its index, counted backwards."""
    if t.shape[dim] == 0:
        raise DefinitionError(f"Dimension {dim} of {t.name} is empty, so has no index to give.")
    countdown = _LAST_INDEX - iota(t, dim)
    if t.dtype is torch.int64:  # which leaves no room for an index
        key = where(eq(t, max(t, dim, keepdim=True)), countdown, 0)
        return _LAST_INDEX - cast(max(key, dim), torch.int64)
    rank = pointwise("rank", t, dtype=torch.int32) if t.dtype.is_floating_point else t
    key = (cast(rank, torch.int64) << 32) | countdown
    return ~max(key, dim) & _LAST_INDEX


@_shorthand
def argmax(t: Tensor, axis: int, keepdim: bool = False) -> Tensor:
    """The int64 index of the first greatest value, or of the first NaN."""
    dim = dim_of(t, axis, "argmax")
    return _kept(_first_greatest(t, dim), t.ndim, [dim], keepdim)


@_shorthand
def argmin(t: Tensor, axis: int, keepdim: bool = False) -> Tensor:
    """The int64 index of the first least value, or of the first NaN."""
    dim = dim_of(t, axis, "argmin")
    return _kept(_first_greatest(_reversed(t), dim), t.ndim, [dim], keepdim)


@_shorthand
def mean(t: Tensor, axes: int | Sequence[int], keepdim: bool = False) -> Tensor:
    result = sum(t, axes, keepdim)
    for dim in dims_of(t, axes, "mean"):
        extent = t.shape[dim]
        result = result / (extent if isinstance(extent, int) else size(t, dim))
    return result


def _as_autocast(t: Tensor) -> Tensor:
    """An operand of a product in a traced function, in the type that torch.autocast asks for."""
    tracing = TRACINGS.get(t._node.graph) if isinstance(t, Tensor) else None
    dtype = tracing.autocast if tracing else None
    if dtype is None or t._node.dtype is dtype or t.dtype not in FLOAT_TYPES:
        return t
    return cast(t, dtype)


def fused_multiply_sum(a: Tensor, b: Tensor, axes: int | Sequence[int]) -> Tensor:
    """The sum of a * b over some dimensions: in int32 for int8, and else in float32."""
    x, y = nodes_of([_as_autocast(a), _as_autocast(b)], "fused_multiply_sum")
    dims = dims_of(a if a.ndim >= b.ndim else b, axes, "fused_multiply_sum")
    return tensor_of(product_of_factors(x, y, dims, "fused_multiply_sum"))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """torch.matmul, in float32. The product's axes are [..., M, N, K]."""
    factors = nodes_of([_as_autocast(a), _as_autocast(b)], "matmul")
    check_factors("matmul", *factors)
    return tensor_of(matrix_product(*factors))


@_shorthand
def linear(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ w.T + bias, in float32."""
    rows, weight = nodes_of([_as_autocast(x), _as_autocast(w)], "linear")
    check_factors("linear", rows, weight)
    product = tensor_of(contraction(rows, weight, weight.ndim - 1, "linear"))
    return product if bias is None else product + bias


@_shorthand
def grouped_matmul(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Rows ends[g - 1] up to ends[g] of a times b[g], in float32. Those after the last give 0."""
    rows, weights, cuts = nodes_of([_as_autocast(a), _as_autocast(b), ends], "grouped_matmul")
    if (rows.ndim, weights.ndim, cuts.ndim) != (2, 3, 1):
        raise DefinitionError(
            f"grouped_matmul takes [M, K], [G, K, N] and [G], but {a.name}, {b.name} and "
            f"{ends.name} have {a.ndim}, {b.ndim} and {ends.ndim} dimensions."
        )
    context = f"The number of groups in grouped_matmul of {b.name} and {ends.name}"
    equate(rows.graph, weights.visible()[0].extent, cuts.visible()[0].extent, context)
    groups = segments(tensor_of(rows), ends)  # the last has the rows that are left over
    group = counting(rows.graph, groups._node.visible()[0].extent)
    product = matmul(groups, tensor_of(gathered(weights, {0: group})))
    return unsegment(where(iota(product, 0) < size(ends, 0), product, 0), ends)


@_shorthand
def einsum(equation: str, *operands: Tensor) -> Tensor:
    """torch.einsum. Each pair of operands is a product, in float32 or int32."""
    if not isinstance(equation, str):
        raise DefinitionError(f"einsum takes an equation, such as 'ik,kj->ij', not {equation!r}.")
    return tensor_of(einsum_of(equation, nodes_of([*map(_as_autocast, operands)], "einsum")))


# ---- Pointwise ----


def cast(t: Tensor, dtype: torch.dtype) -> Tensor:
    check_dtype(dtype)
    return pointwise("cast", t, dtype=dtype)


def unpack(t: Tensor, axis: int = -1) -> Tensor:
    """The numbers in a float4_e2m1fn_x2 as float8_e4m3fn: twice as many, the low bits first."""
    dim = dim_of(t, axis, "unpack")
    return tensor_of(unpacking_of(t._node, dim))


def where(condition: Tensor, a: Tensor | Number, b: Tensor | Number) -> Tensor:
    return pointwise("where", condition, a, b)


def uniform(seed: Tensor | int, counter: Tensor) -> Tensor:
    """A float32 in [0, 1) that is a function of two integers, and looks random (Philox)."""
    if is_floating(seed) or is_floating(counter):
        raise DefinitionError("The seed and the counter of uniform must be integers.")
    operands_of((seed, counter), "uniform")
    # Neighbours take the two words of one result, so a thread that holds both computes it once.
    return pointwise("uniform", seed, counter // 2, counter % 2, dtype=torch.float32)


def _unary(function: str) -> Callable[[Tensor], Tensor]:
    return lambda t: tensor_of(notable(pointwise(function, t)._node, function))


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
    for choose, bound in ((maximum, min), (minimum, max)):
        if isinstance(bound, Tensor) and is_floating(t):  # at a tie, all the gradient is t's
            t = where(eq(t, bound), t, choose(t, bound))
        elif bound is not None:
            t = choose(t, bound)
    return t


# ---- Shorthands ----


def exponentials(t: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """A softmax's numerators and denominators."""
    top = max(t, axis, keepdim=True)
    weights = exp(t - where(eq(top, -math.inf), 0.0, top))
    return weights, sum(weights, axis, keepdim=True)


@_shorthand
def softmax(t: Tensor, axis: int) -> Tensor:
    """A row of all -inf gives 0, as in torch's scaled_dot_product_attention."""
    weights, total = exponentials(t, axis)
    return weights * where(eq(total, 0.0), 0.0, reciprocal(total))


@_shorthand
def logsumexp(t: Tensor, axis: int, keepdim: bool = False) -> Tensor:
    dims = dims_of(t, axis, "logsumexp")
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
