"""The maths of attention, with every option as ordinary operations.

Operands all have the scores' rank: [batch..., H, rows, columns], or with grouped query heads
[batch..., Hk, G, rows, columns], where the keys and values have 1 for G. The sink logits have
one dimension fewer, like every value of a row.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

import torch

from fuser.errors import DefinitionError
from fuser.frontend.tracing import Trace
from fuser.ir import ops
from fuser.ir.fusion import Fusion
from fuser.ir.tensor import Tensor

# maximum(x, LEAST_FACTOR) shows that x is positive, so a schedule may fold it into the exponent.
LEAST_FACTOR = 1e-30


class Argument(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int | None, ...] | None = None  # None for a scalar


class Variant(NamedTuple):
    """All that the graph depends on. An option with a value is on if it has an argument."""

    arguments: tuple[Argument, ...]
    is_grouped: bool
    is_causal: bool
    is_bottom_right: bool
    has_positive_factor: bool  # the soft cap if there is one, else the scale
    returns_lse: bool
    score_mod: Trace | None
    mask_mod: Trace | None


def attention_fusion(variant: Variant) -> Fusion:
    return _Definition(variant).fusion


class _Definition:
    def __init__(self, variant: Variant) -> None:
        self.variant, self.fusion = variant, Fusion()
        self.given = given = {
            name: self.fusion.scalar(dtype, name)
            if shape is None
            else self.fusion.input(shape, dtype, name)
            for name, dtype, shape in variant.arguments
        }
        query, key, value = given["query"], given["key"], given["value"]
        self.qk = ops.linear(query, key).named("qk")
        self.i, self.j = ops.iota(self.qk, -2).named("i"), ops.iota(self.qk, -1).named("j")
        self.length = ops.size(key, -2).named("keys")
        if "kv_lengths" in given:
            self.length = ops.clamp(given["kv_lengths"], 0, self.length).named("length")
            # A weight of 0 would not stop a NaN in the unused part of the cache.
            value = ops.where(ops.iota(value, -2) < self.length, value, 0.0).named("used_value")

        p, lse = self.softmax(self.masked(self.scores()))
        if "seed" in given:
            p = ops.where(self.kept(), p, 0.0).named("p_kept")
        out = ops.matmul(ops.cast(p, value.dtype).named("p_rounded"), value).named("pv")
        if "seed" in given:
            out = out * given["dropout_gain"]
        self.fusion.output(ops.cast(out, value.dtype).named("out"))
        if variant.returns_lse:
            self.fusion.output(lse)

    @functools.cached_property
    def diagonal(self) -> Tensor:
        if not self.variant.is_bottom_right:
            return self.i
        return (self.i + (self.length - ops.size(self.qk, -2))).named("diagonal")

    @functools.cached_property
    def indices(self) -> list[Tensor]:
        """b, h, i and j."""
        first_head = self.qk.ndim - 3 - self.variant.is_grouped
        b = self.flat_index(range(first_head), torch.int32).named("b")
        h = self.flat_index(range(first_head, self.qk.ndim - 2), torch.int32).named("h")
        return [b, h, self.i, self.j]

    def flat_index(self, axes: range, dtype: torch.dtype) -> Tensor:
        index = ops.iota(self.qk, axes[0])
        index = index if dtype is index.dtype else ops.cast(index, dtype)
        for axis in axes[1:]:
            index = index * ops.size(self.qk, axis) + ops.iota(self.qk, axis)
        return index

    def scores(self) -> Tensor:
        given, s = self.given, self.qk
        factor = given["scale"]
        if "softcap" in given:  # the scale arrives divided by the cap
            s, factor = ops.tanh(s * factor).named("capped"), given["softcap"]
        if self.variant.has_positive_factor:
            factor = ops.maximum(factor, LEAST_FACTOR).named("factor")
        s = (s * factor).named("scaled")
        if "attn_mask" in given and given["attn_mask"].dtype is not torch.bool:
            s = (s + given["attn_mask"]).named("biased")
        if "alibi_slopes" in given:
            distance = ops.abs(ops.cast(self.diagonal - self.j, torch.float32)).named("distance")
            s = (s - given["alibi_slopes"] * distance).named("sloped")
        if self.variant.score_mod:
            s = self.as_scores(self.replayed(self.variant.score_mod, [s, *self.indices]))
        return s

    def as_scores(self, x: object) -> Tensor:
        if not isinstance(x, Tensor | int | float):
            raise DefinitionError(f"score_mod must return a score, not {x!r}.")
        if not isinstance(x, Tensor) or x.shape != self.qk.shape:  # it ignores the score
            return ops.where(self.j >= 0, x, self.qk)
        return x if x.dtype is torch.float32 else ops.cast(x, torch.float32)

    def replayed(self, trace: Trace, arguments: list[Tensor]) -> Any:
        captured = [t for name, t in self.given.items() if name.startswith(trace.name)]
        return trace.replay(arguments, captured)

    def masked(self, s: Tensor) -> Tensor:
        given, j, conditions = self.given, self.j, []
        if self.variant.is_causal:
            conditions.append(j <= self.diagonal)
        if "window_right" in given:
            conditions.append(j <= self.diagonal + given["window_right"])
        if "window_left" in given:
            near = j >= self.diagonal - given["window_left"]
            conditions.append(near | (j < given["sink_tokens"]) if "sink_tokens" in given else near)
        if "kv_lengths" in given:
            conditions.append(j < self.length)
        if "attn_mask" in given and given["attn_mask"].dtype is torch.bool:
            conditions.append(given["attn_mask"])
        if self.variant.mask_mod:
            conditions += self.as_conditions(self.replayed(self.variant.mask_mod, self.indices))
        if not conditions:
            return s
        return ops.where(functools.reduce(operator.and_, conditions), s, -math.inf).named("masked")

    def as_conditions(self, x: object) -> list[Tensor]:
        if isinstance(x, bool):
            return [] if x else [self.j < 0]
        if not isinstance(x, Tensor) or x.dtype is not torch.bool:
            shown = x.dtype if isinstance(x, Tensor) else repr(x)
            raise DefinitionError(f"mask_mod must return a boolean, True if visible; not {shown}.")
        return [x]

    def softmax(self, s: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities and the log of their denominator, a sink's column included."""
        sink = self.given.get("sink_logits")
        top = ops.max(s, -1).named("row_max")
        if sink is not None:
            top = ops.maximum(top, sink)
        shift = ops.where(ops.eq(top, -math.inf), 0.0, top).named("shift")
        weights = ops.exp(s - _as_column(shift)).named("weights")
        total = ops.sum(weights, -1).named("row_sum")
        if sink is not None:
            total = total + ops.exp(sink - shift)
        inverse = ops.where(ops.eq(total, 0.0), 0.0, ops.reciprocal(total)).named("inverse")
        return (weights * _as_column(inverse)).named("p"), (ops.log(total) + shift).named("lse")

    def kept(self) -> Tensor:
        counter = self.flat_index(range(self.qk.ndim), torch.int64).named("counter")
        return (ops.uniform(self.given["seed"], counter) >= self.given["dropout_p"]).named("kept")


def _as_column(row_values: Tensor) -> Tensor:
    return ops.broadcast(row_values, [False] * row_values.ndim + [True])
