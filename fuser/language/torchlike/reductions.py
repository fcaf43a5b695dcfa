"""Torch's reductions. No `dim`, or an empty list of them, means all dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.naming import as_shorthand
from fuser.ir.graph.records import Node
from fuser.ir.graph.sources import extent_value
from fuser.ir.index.expr import product_of
from fuser.language import ops
from fuser.language.handles import Tensor, node_of, tensor_of
from fuser.language.ops import dim_of
from fuser.language.torchlike.pointwise import real, truth
from fuser.language.torchlike.shapes import squeeze, unsqueeze
from fuser.language.torchlike.table import converted, extents_of, translate_all, translates

Dims = int | Sequence[int] | None


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def _dims(x: Tensor, dim: Dims, operation: str) -> list[int]:
    if dim is None or dim in ((), []) or (not extents_of(x) and dim in (0, -1)):
        return list(range(len(extents_of(x))))
    return ops.dims_of(x, dim, operation)


def _reduced(reduce: Callable[..., Tensor], x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    if dims := _dims(x, dim, reduce.__name__):
        return reduce(x, dims, keepdim)
    return reduce(unsqueeze(x, 0), [0], False)


@translates("sum")
def sum(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return converted(_reduced(ops.sum, converted(x, dtype), dim, keepdim), dtype)


@translates("mean")
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _reduced(ops.mean, converted(x, dtype), dim, keepdim)


@translates("amax")
def amax(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduced(ops.max, x, dim, keepdim)


@translates("amin")
def amin(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduced(ops.min, x, dim, keepdim)


def _place_of(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        if dim is not None and x.ndim:
            return find(x, dim, keepdim)
        place = find(ops.view(x, [-1]), 0)
        return ops.broadcast(place, [True] * x.ndim) if keepdim else place

    return apply


def _extreme(
    values: Callable[..., Tensor], find: Callable[..., Tensor], of_two: Callable[..., Tensor]
) -> Callable[..., Any]:
    """torch.max is three functions: of all elements, along a dimension, and of two tensors."""

    def apply(x: Any, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
        if other is not None or isinstance(dim, Tensor):
            return of_two(x, dim if other is None else other)
        if dim is None:
            return values(x)
        return Extremes(values(x, dim, keepdim), _place_of(find)(x, dim, keepdim))

    return apply


def _of_truths(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Only to `any` and `all` does an empty list mean no dimension."""

    def apply(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        result = truth(x) if dim in ((), []) else reduce(truth(x), dim, keepdim)
        return ops.cast(result, x.dtype) if x.dtype is torch.uint8 else result

    return apply


@translates("var")
def var(
    x: Tensor, dim: Any = None, unbiased: Any = None, keepdim: bool = False, correction: Any = None
) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 0 if unbiased is False else 1
    count = product_of(extents_of(x)[place] for place in _dims(x, dim, "var"))
    deviation = x - mean(x, dim, keepdim=True)
    squares = sum(deviation * deviation, dim, keepdim)
    if count.value is not None and isinstance(correction, int | float):
        return ops.div(squares, max(count.value - correction, 0))
    counted = real(tensor_of(extent_value(node_of(x).graph, count)))
    return ops.div(squares, ops.relu(counted - correction))


def _root(total: Tensor, p: float = 2.0) -> Tensor:
    """As in torch, a norm or a deviation of 0 has a gradient of 0."""
    return ops.where(ops.eq(total, 0.0), 0.0, ops.sqrt(total) if p == 2 else total ** (1 / p))


@translates("norm")
def norm(
    x: Tensor, p: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    x = converted(x, dtype)
    if isinstance(p, str) and p != "fro":
        raise DefinitionError(f"norm's p is a number or 'fro', not {p!r}.")
    p = 2.0 if p is None or isinstance(p, str) else float(p)
    if p == 2:
        return _root(sum(x * x, dim, keepdim))
    if math.isinf(p):
        return (amax if p > 0 else amin)(abs(x), dim, keepdim)
    if p == 0:
        return sum(ops.cast(truth(x), x.dtype), dim, keepdim)
    terms = abs(x) if p == 1 else abs(x) ** p
    if 0 < p < 1:  # as in torch, an element of 0 has no slope
        terms = ops.where(ops.eq(x, 0.0), 0.0, terms)
    total = sum(terms, dim, keepdim)
    if p < 0:
        return total ** (1 / p)
    return total if p == 1 else _root(total, p)


@translates("linalg_vector_norm")
def _vector_norm(
    x: Tensor, ord: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    return norm(x, ord, dim, keepdim, dtype)


@translates("linalg_norm")
def _linalg_norm(
    x: Tensor, ord: Any = None, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    if not isinstance(ord, str | None) and len(_dims(x, dim, "norm")) != 1:
        raise DefinitionError(f"Of a matrix's norms fuser knows only 'fro', not {ord!r}.")
    return norm(x, ord, dim, keepdim, dtype)


@translates("logsumexp", "special_logsumexp")
def logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    return _reduced(ops.logsumexp, real(x), dim, keepdim)


@translates("softmax", "special_softmax")
def softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Unlike ops.softmax, a row of all -inf gives NaN."""
    x = x if dtype is x.dtype else converted(x, dtype)
    if not x.ndim:
        return squeeze(softmax(unsqueeze(x, 0), dim))

    def define() -> Node:
        weights, total = ops.exponentials(x, dim_of(x, dim, "softmax"))
        return node_of(weights * ops.reciprocal(total))

    return tensor_of(as_shorthand(node_of(x).graph, "softmax", define))


@translates("log_softmax", "special_log_softmax")
def log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = converted(x, dtype)
    _dims(x, [dim] if x.ndim else dim, "log_softmax")
    top = amax(x, dim, keepdim=True)
    shifted = x - ops.where(ops.eq(top, -math.inf), 0.0, top)
    return shifted - ops.log(sum(ops.exp(shifted), dim, keepdim=True))


translate_all(
    {
        "argmax": _place_of(ops.argmax),
        "argmin": _place_of(ops.argmin),
        "max": _extreme(amax, ops.argmax, ops.maximum),
        "min": _extreme(amin, ops.argmin, ops.minimum),
        "any": _of_truths(amax),
        "all": _of_truths(amin),
        "count_nonzero": lambda x, dim=None: sum(truth(x), dim),
        "std": lambda *arguments, **keywords: _root(var(*arguments, **keywords)),
    }
)
