"""The maths of attention, with every option as ordinary operations.

Operands all have the scores' rank: [batch..., H, rows, columns], or with grouped query heads
[batch..., Hk, G, rows, columns], where the keys and values have 1 for G. The sink logits have
one dimension fewer, like every value of a row.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch

from fuser.errors import DefinitionError
from fuser.frontend.attention.traces import Trace
from fuser.language import ops
from fuser.language.handles import Fusion, Tensor, node_of
from fuser.runtime.program import Program, compile

# maximum(x, LEAST_FACTOR) shows that x is positive, so a schedule may fold it into the exponent.
LEAST_FACTOR = 1e-30
# The operands whose dimensions are those of the scores.
OF_QUERIES = ("query", "grad_out", "delta", "shift", "log_excess")
LINED_UP = (*OF_QUERIES, "key", "value", "attn_mask", "sink_logits", "alibi_slopes", "kv_lengths")


class Argument(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int | None, ...] | None = None  # None for a scalar


Arguments = dict[Argument, Any]


class Variant(NamedTuple):
    """What the graph depends on besides its arguments. An option with a value is an argument."""

    is_grouped: bool
    is_causal: bool
    is_bottom_right: bool
    has_positive_factor: bool  # the soft cap if there is one, else the scale
    returns_lse: bool
    score_mod: Trace | None
    mask_mod: Trace | None
    arch: str | None
    results: tuple[str, ...] = ()  # in the backward pass, the operands whose gradients it gives
    is_biased: bool = False  # in the backward pass, whether scores may be of any size


class Softmax(NamedTuple):
    """Each row's denominator is exp(top) * total."""

    weights: Tensor
    inverse: Tensor  # of the total, or 0
    top: Tensor
    total: Tensor

    @property
    def lse(self) -> Tensor:
        return (ops.log(self.total) + self.top).named("lse")


class Attention:
    """The definition for whole sequences. A subclass may lay other parts of them in the scores."""

    layout = ""  # for the kernel's name

    # Set by `place`: the scores, the sequence that each lies in, and where.
    qk: Tensor
    b: Tensor
    i: Tensor
    j: Tensor
    queries: Tensor
    keys: Tensor

    @classmethod
    @functools.lru_cache(maxsize=512)
    def program(cls, variant: Variant, arguments: tuple[Argument, ...]) -> Program:
        return compile(cls(variant, arguments).fusion, arch=variant.arch)

    @classmethod
    def run(cls, variant: Variant, arguments: Arguments) -> Any:
        return cls.program(variant, tuple(arguments))(*arguments.values())

    def __init__(self, variant: Variant, arguments: tuple[Argument, ...]) -> None:
        self.variant, self.fusion = variant, Fusion(_kernel_name(self.layout, variant, arguments))
        self.given = given = {
            name: self.fusion.scalar(dtype, name)
            if shape is None
            else self.fusion.input(shape, dtype, name)
            for name, dtype, shape in arguments
        }
        self.dtype, rank = given["query"].dtype, given["query"].ndim
        self.head_axes = range(rank - 3 - variant.is_grouped, rank - 2)
        self.conditions: list[Tensor] = []  # under which a key is visible
        self.place()
        self.define()

    def define(self) -> None:
        given = self.given
        row = softmax(self.masked(self.scores()), given.get("sink_logits"))
        p = (row.weights * as_column(row.inverse)).named("probabilities")
        if "seed" in given:
            p = ops.where(self.kept(), p, 0.0).named("surviving")
        out = ops.matmul(ops.cast(p, self.dtype).named("rounded"), given["value"]).named("attended")
        self.finish(out * given["dropout_gain"] if "seed" in given else out, row)

    def place(self) -> None:
        given = self.given
        self.count_rows()
        self.multiply()
        self.b = self.flat_index(range(self.head_axes.start)).named("b")
        if "kv_lengths" in given:
            # A weight of 0 would not stop a NaN in the unused part of the cache.
            self.take("value", -2, self.keys * 0, self.keys)
            self.conditions.append(self.j < self.keys)

    def finish(self, out: Tensor, row: Softmax) -> None:
        self.fusion.output(ops.cast(out, self.dtype).named("out"))
        if self.variant.returns_lse:
            self.fusion.output(row.lse)

    def count_rows(self) -> None:
        self.queries = ops.size(self.given["query"], -2).named("queries")
        self.keys = ops.size(self.given["key"], -2).named("keys")
        if "kv_lengths" in self.given:
            self.keys = ops.clamp(self.given["kv_lengths"], 0, self.keys).named("used_keys")

    def take(self, name: str, axis: int, start: Tensor, length: Tensor, extent: Any = None) -> None:
        """Narrow an operand to a window, unless it is absent or broadcast along the axis."""
        if (whole := self.given.get(name)) is not None and whole.shape[axis] != 1:
            self.given[name] = ops.window(whole, axis, start, length, extent or whole.shape[axis])

    def multiply(self) -> None:
        self.qk = ops.linear(self.given["query"], self.given["key"]).named("scores")
        self.i, self.j = ops.iota(self.qk, -2).named("i"), ops.iota(self.qk, -1).named("j")

    def flat_index(self, axes: range) -> Tensor:
        index = ops.iota(self.qk, axes[0])
        for axis in axes[1:]:
            index = index * ops.size(self.qk, axis) + ops.iota(self.qk, axis)
        return index

    @functools.cached_property
    def h(self) -> Tensor:
        return self.flat_index(self.head_axes).named("h")

    @functools.cached_property
    def diagonal(self) -> Tensor:
        if not self.variant.is_bottom_right:
            return self.i
        return (self.i + (self.keys - self.queries)).named("diagonal")

    def scores(self) -> Tensor:
        given, s = self.given, self.qk
        factor = given["scale"]
        if "softcap" in given:  # the scale arrives divided by the cap
            s, factor = ops.tanh(s * factor).named("capped"), given["softcap"]
        if self.variant.has_positive_factor:
            factor = ops.maximum(factor, LEAST_FACTOR).named("positive")
        s = self.scaled = (s * factor).named("scaled")
        if "attn_mask" in given and given["attn_mask"].dtype is not torch.bool:
            s = (s + given["attn_mask"]).named("biased")
        if "alibi_slopes" in given:
            distance = ops.abs(ops.cast(self.diagonal - self.j, torch.float32)).named("distance")
            s = (s - given["alibi_slopes"] * distance).named("sloped")
        if self.variant.score_mod:
            modified = self.as_scores(self.replayed(self.variant.score_mod, s))
            s = modified if node_of(modified).is_named else modified.named("modified")
        return s

    def as_scores(self, x: object) -> Tensor:
        if not isinstance(x, Tensor | int | float):
            raise DefinitionError(f"score_mod must return a score, not {x!r}.")
        if isinstance(x, bool) or (isinstance(x, Tensor) and x.dtype is torch.bool):
            raise DefinitionError("score_mod must return a score, not a boolean. Use mask_mod.")
        if not isinstance(x, Tensor) or x.shape != self.qk.shape:  # it ignores the score
            return ops.where(self.j >= 0, x, self.qk)
        return x if x.dtype is torch.float32 else ops.cast(x, torch.float32)

    def replayed(self, trace: Trace, *score: Tensor) -> Any:
        captured = [t for name, t in self.given.items() if name.startswith(trace.name)]
        return trace.replay([*score, self.b, self.h, self.i, self.j], captured)

    def masked(self, s: Tensor) -> Tensor:
        given, j, conditions = self.given, self.j, self.conditions
        if self.variant.is_causal:
            conditions.append(j <= self.diagonal)
        if "window_right" in given:
            conditions.append(j <= self.diagonal + given["window_right"])
        if "window_left" in given:
            near = j >= self.diagonal - given["window_left"]
            conditions.append(near | (j < given["sink_tokens"]) if "sink_tokens" in given else near)
        if "attn_mask" in given and given["attn_mask"].dtype is torch.bool:
            conditions.append(given["attn_mask"])
        if self.variant.mask_mod:
            conditions += self.as_conditions(self.replayed(self.variant.mask_mod))
        for condition in conditions:  # apart, so that each can hide tiles whatever the others are
            s = ops.where(condition, s, -math.inf)
        return s.named("masked") if conditions else s

    def as_conditions(self, x: object) -> list[Tensor]:
        if isinstance(x, bool):
            return [] if x else [self.j < 0]
        if not isinstance(x, Tensor) or x.dtype is not torch.bool:
            shown = x.dtype if isinstance(x, Tensor) else repr(x)
            raise DefinitionError(f"mask_mod must return a boolean, True if visible; not {shown}.")
        return [x]

    def kept(self) -> Tensor:
        """Each row has its own seed and each key its counter, whatever the schedule."""
        row = ops.cast(self.b, torch.int64)
        for axis in self.head_axes:
            row = row * ops.size(self.qk, axis) + ops.iota(self.qk, axis)
        row = row * ops.size(self.fusion["query"], -2) + self.i
        draw = ops.uniform((self.given["seed"] + row).named("row_seed"), self.j)
        return (draw >= self.given["dropout_p"]).named("kept")


def _kernel_name(layout: str, variant: Variant, arguments: tuple[Argument, ...]) -> str:
    """Such as attention_causal_softcap, or attention_packed_grad_query."""
    given = {argument.name: argument.dtype for argument in arguments}
    options = {
        "causal": variant.is_causal,
        "window": "window_left" in given or "window_right" in given,
        "masked": variant.mask_mod or given.get("attn_mask") is torch.bool,
        "bias": given.get("attn_mask", torch.bool) is not torch.bool,
        "alibi": "alibi_slopes" in given,
        "softcap": "softcap" in given,
        "score_mod": variant.score_mod,
        "dropout": "seed" in given,
    }
    words = ["grad", *variant.results] if variant.results else [*filter(options.get, options)][:3]
    return "_".join(filter(None, ["attention", layout, *words]))


def softmax(s: Tensor, sink: Tensor | None = None, counts: Tensor | None = None) -> Softmax:
    """Along the last axis. A sink is one more column; a column may count several times."""
    top = ops.max(s, -1).named("row_max")
    if sink is not None:
        top = ops.maximum(top, sink)
    shift = ops.where(ops.eq(top, -math.inf), 0.0, top).named("row_shift")
    weights = ops.exp(s - as_column(shift)).named("weights")
    if counts is not None:
        weights = weights * counts
    total = ops.sum(weights, -1).named("row_sum")
    if sink is not None:
        total = total + ops.exp(sink - shift)
    inverse = ops.where(ops.eq(total, 0.0), 0.0, ops.reciprocal(total)).named("inverse_sum")
    return Softmax(weights, inverse, top, total)


def as_column(row_values: Tensor) -> Tensor:
    return ops.broadcast(row_values, [False] * row_values.ndim + [True])
