"""The normalisations and losses of torch.nn.functional."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.extents import equate
from fuser.ir.graph.sources import counting
from fuser.language import ops
from fuser.language.handles import Tensor, node_of, tensor_of
from fuser.language.torchlike import reductions
from fuser.language.torchlike.indexing import chunk
from fuser.language.torchlike.shapes import flatten, reshape, unflatten, unsqueeze
from fuser.language.torchlike.table import (
    checked_extent,
    extents_of,
    shown,
    translate_all,
    translates,
)

# ---- Normalisations ----


def _last_dims(x: Tensor, normalized_shape: Any, operation: str) -> list[int]:
    shape = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    dims = ops.dims_of(x, range(-len(shape), 0), operation)
    for dim, extent in zip(dims, shape, strict=True):
        context = f"Dimension {dim} of {x.name} and {operation}'s normalized_shape"
        equate(node_of(x).graph, extents_of(x)[dim], checked_extent(extent), context)
    return dims


def _normalised(x: Tensor, dims: list[int], eps: Any) -> Tensor:
    if dims == [x.ndim - 1]:
        return ops.rms_norm(x, None, eps)
    return x * ops.rsqrt(ops.mean(x * x, dims, keepdim=True) + eps)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@translates("rms_norm", has_own_type=True)
def _rms_norm(x: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    result = _normalised(x, _last_dims(x, normalized_shape, "rms_norm"), eps)
    return shown(_affine(result, weight), x.dtype)


@translates("layer_norm", has_own_type=True)
def _layer_norm(
    x: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Tensor:
    dims = _last_dims(x, normalized_shape, "layer_norm")
    result = _normalised(x - ops.mean(x, dims, keepdim=True), dims, eps)
    return shown(_affine(result, weight, bias), x.dtype)


@translates("group_norm", has_own_type=True)
def _group_norm(
    x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Tensor:
    groups = unflatten(x, 1, [num_groups, -1])
    dims = list(range(2, groups.ndim))
    result = _normalised(groups - ops.mean(groups, dims, keepdim=True), dims, eps)
    channels = [-1] + [1] * (x.ndim - 2)
    weight, bias = (None if each is None else reshape(each, channels) for each in (weight, bias))
    return shown(_affine(flatten(result, 1, 2), weight, bias), x.dtype)


@translates("normalize")
def _normalize(x: Tensor, p: float = 2.0, dim: Any = 1, eps: Any = 1e-12) -> Tensor:
    return x * ops.reciprocal(ops.maximum(reductions.norm(x, p, dim, keepdim=True), eps))


@translates("cosine_similarity")
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: Any = 1e-8) -> Tensor:
    both = extents_of(x1 * x2)
    first, second = (_normalize(x.expand(both), 2, dim, eps) for x in (x1, x2))
    return ops.sum(first * second, dim)


@translates("glu")
def _glu(x: Tensor, dim: int = -1) -> Tensor:
    values, gates = chunk(x, 2, dim)
    return values * ops.sigmoid(gates)


@translates("dropout")
def _dropout(x: Tensor, p: Any = 0.5, training: bool = True, train: bool = True) -> Tensor:
    if training and train and p:
        raise DefinitionError("dropout in training draws random numbers. Use ops.uniform.")
    return x


# ---- Losses ----


@translates("one_hot")
def _one_hot(x: Tensor, num_classes: Any = -1) -> Tensor:
    if type(num_classes) is int and num_classes < 0:
        raise DefinitionError("one_hot needs num_classes: a shape cannot depend on values.")
    classes = tensor_of(counting(node_of(x).graph, checked_extent(num_classes)))
    return ops.cast(ops.eq(unsqueeze(x, -1), classes), torch.int64)


def _total(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise DefinitionError(f"reduction is 'none', 'sum' or 'mean', not {reduction!r}.")
    if reduction == "none":
        return losses
    if reduction == "sum":
        return reductions.sum(losses)
    if weights is None:
        return reductions.mean(losses)
    return reductions.sum(losses) / reductions.sum(weights)


class _Classes:
    """A target for each row of scores, whose classes lie along dimension 1, or 0 of a vector."""

    def __init__(self, scores: Tensor, target: Tensor, weight: Any, ignore_index: int) -> None:
        if target.dtype.is_floating_point or target.ndim != scores.ndim - 1:
            raise DefinitionError(
                f"The target of {scores.name} must hold integers, in {scores.ndim - 1} dimensions."
            )
        self.dim, self.counts = min(scores.ndim - 1, 1), ops.ne(target, ignore_index)
        self.is_target = ops.eq(unsqueeze(target, self.dim), ops.iota(scores, self.dim))
        self.is_valid = (target >= 0) & (target < ops.size(scores, self.dim))
        self.weight = 1.0 if weight is None else ops.gather(weight, [target])

    def picked(self, scores: Tensor) -> Tensor:
        """As a sum, which can run beside the other reductions of a row."""
        return ops.sum(ops.where(self.is_target, scores, 0.0), self.dim)

    def total(self, losses: Tensor, reduction: str) -> Tensor:
        """A target out of range gives NaN, never a plausible loss."""
        losses = ops.where(self.counts, ops.where(self.is_valid, losses, math.nan), 0.0)
        return _total(losses, reduction, ops.where(self.counts, self.weight, 0.0))


@translates("nll_loss")
def _nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    classes = _Classes(x, target, weight, ignore_index)
    return classes.total(-classes.picked(x) * classes.weight, reduction)


@translates("cross_entropy")
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: Any = 0.0,
) -> Tensor:
    dim = min(x.ndim - 1, 1)
    smooths = isinstance(label_smoothing, Tensor) or label_smoothing != 0
    weights = None if weight is None else reshape(weight, [-1] + [1] * (x.ndim - dim - 1))
    if target.dtype.is_floating_point:  # probabilities
        if smooths:
            target = target * (1 - label_smoothing) + label_smoothing / ops.size(x, dim)
        terms = _affine(reductions.log_softmax(x, dim) * target, weights)
        return _total(-ops.sum(terms, dim), reduction)
    classes, log_total = _Classes(x, target, weight, ignore_index), ops.logsumexp(x, dim)
    losses = (log_total - classes.picked(x)) * classes.weight
    if smooths:
        mean_weight = 1.0 if weight is None else ops.mean(weight, 0)
        spread = log_total * mean_weight - ops.mean(_affine(x, weights), dim)
        losses = losses * (1 - label_smoothing) + spread * label_smoothing
    return classes.total(losses, reduction)


def _distance(error: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def loss(
        x: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None
    ) -> Tensor:
        return _total(_affine(error(x - target), weight), reduction, weight)

    return loss


translate_all({"l1_loss": _distance(abs), "mse_loss": _distance(lambda error: error * error)})


@translates("binary_cross_entropy_with_logits")
def _binary_cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    surprise = -x.log_sigmoid()
    if pos_weight is not None:
        surprise = surprise * ((pos_weight - 1) * target + 1)
    return _total(_affine((1 - target) * x + surprise, weight), reduction)


@translates("kl_div")
def _kl_div(
    x: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    if log_target:
        terms = ops.exp(target) * (target - x)
    else:
        terms = ops.where(ops.eq(target, 0), 0.0, target * ops.log(target)) - target * x
    if reduction != "batchmean":
        return _total(terms, reduction)
    return reductions.sum(terms) / (x.shape[0] if x.ndim else 1)
