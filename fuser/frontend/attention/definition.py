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
from fuser.frontend.attention.pages import POOLS, from_pages
from fuser.frontend.attention.traces import Trace
from fuser.frontend.batches import Pattern
from fuser.ir.algebra.rounding import make_tanh_coarse
from fuser.language import ops
from fuser.language.handles import Fusion, Tensor, node_of
from fuser.runtime.program import Program, compile

# maximum(x, LEAST_FACTOR) shows that x is positive, so a schedule may fold it into the exponent.
LEAST_FACTOR = 1e-30
_GREATEST_FLOAT = torch.finfo(torch.float32).max
_STEEPEST_SLOPE = 2.0**96  # times any distance, it is finite


class Parameter(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: Pattern | None = None  # None for a scalar


class Variant(NamedTuple):
    """All that the fusion depends on. An option with a value is a parameter."""

    parameters: tuple[Parameter, ...]
    is_grouped: bool
    is_causal: bool
    is_bottom_right: bool
    has_positive_factor: bool  # the soft cap if there is one, else the scale
    returns_lse: bool
    is_trained: bool
    score_mod: Trace | None
    mask_mod: Trace | None
    arch: str | None
    values_are_in_keys: bool = False  # as their first elements, so that `value` need not be read


@functools.lru_cache(maxsize=512)
def program_of(definition: type[Attention], variant: Variant) -> Program:
    return compile(definition(variant).fusion, arch=variant.arch)


class Softmax:
    """Along the last axis. A sink is one more column.

    Each row's denominator is exp(top) * total.
    """

    def __init__(self, s: Tensor, sink: Tensor | None = None) -> None:
        self.sink = sink
        self.top = ops.max(s, -1).named("row_max")
        if sink is not None:  # one of inf takes the whole row, where inf - inf would be NaN
            self.top = ops.detach(ops.minimum(ops.maximum(self.top, sink), _GREATEST_FLOAT))
        shift = ops.where(ops.eq(self.top, -math.inf), 0.0, self.top).named("row_shift")
        self.weights = ops.exp(s - shift[..., None]).named("weights")
        self.total = ops.sum(self.weights, -1).named("row_sum")
        if sink is not None:
            self.total = self.total + ops.exp(ops.minimum(sink - shift, 0.0))
        is_empty = ops.eq(self.total, 0.0)
        self.inverse = ops.where(is_empty, 0.0, ops.reciprocal(self.total)).named("inverse_sum")

    @property
    def lse(self) -> Tensor:
        top = self.top if self.sink is None else ops.maximum(self.top, ops.detach(self.sink))
        return ops.log(self.total) + top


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

    def __init__(self, variant: Variant) -> None:
        self.variant, self.fusion = variant, Fusion(_kernel_name(self.layout, variant))
        self.given = {parameter.name: self.declared(parameter) for parameter in variant.parameters}
        self.dtype, rank = self.given["query"].dtype, self.given["query"].ndim
        self.head_axes = range(rank - (4 if variant.is_grouped else 3), rank - 2)
        self.conditions: list[Tensor] = []  # under which a key is visible
        self.place()
        self.define()

    def declared(self, parameter: Parameter) -> Tensor:
        name, dtype, shape = parameter
        if shape is None:
            return self.fusion.scalar(dtype, name)
        return self.fusion.input(shape, dtype, name)

    def define(self) -> None:
        given, s = self.given, self.scores()
        if not self.variant.returns_lse:  # an exact soft cap costs more than the softmax
            make_tanh_coarse(node_of(s))
        row = Softmax(self.masked(s), given.get("sink_logits"))
        p = (row.weights * row.inverse[..., None]).named("probabilities")
        if "seed" in given:
            p = ops.where(self.kept, p, 0.0).named("surviving")
        rounded = ops.cast(p, self.dtype).named("rounded")
        out = ops.matmul(rounded, self.widened("value")).named("attended")
        out = out * given["value_scale"] if "value_scale" in given else out
        out = out * given["dropout_gain"] if "seed" in given else out
        self.output(ops.cast(out, self.dtype), "out")
        if self.variant.returns_lse:
            self.output(row.lse, "lse")

    def place(self) -> None:
        given = self.given
        if "page_table" in given:
            self.look_up_pages(ops.iota(given["query"], 0))
        self.count_rows()
        self.find_values()
        self.multiply()
        self.b = self.flat_index(range(self.head_axes.start)).named("b")
        if "kv_lengths" in given:
            self.conditions.append(self.j < self.keys)

    def find_values(self) -> None:
        given, are_in_keys = self.given, self.variant.values_are_in_keys
        # A weight of 0 would not stop a NaN in the cache's unused part.
        if "kv_lengths" in given or "cu_seqlens_q" in given:
            self.take("key" if are_in_keys else "value", -2, self.keys * 0, self.keys)
            if self.variant.is_trained:  # the keys are a factor of the queries' gradient
                self.take("key", -2, self.keys * 0, self.keys)
        if are_in_keys:
            given["value"] = given["key"][..., : given["value"].shape[-1]]

    def output(self, result: Tensor, name: str) -> None:
        self.fusion.output(result.named(name))

    def look_up_pages(self, b: Tensor) -> None:
        given = self.given
        for name in POOLS:
            given[name] = from_pages(given[name], given["page_table"], b).named(f"paged_{name}")

    def count_rows(self) -> None:
        self.queries = ops.size(self.given["query"], -2).named("queries")
        self.keys = ops.size(self.given["key"], -2).named("keys")
        if "kv_lengths" in self.given:
            self.keys = ops.clamp(self.given["kv_lengths"], 0, self.keys).named("used_keys")

    def take(self, name: str, axis: int, start: Tensor, length: Tensor) -> None:
        """Narrow an operand to a window, unless it is absent or broadcast along the axis."""
        if (whole := self.given.get(name)) is not None and whole.shape[axis] != 1:
            self.given[name] = ops.window(whole, axis, start, length, whole.shape[axis])

    def widened(self, name: str) -> Tensor:
        given = self.given[name]
        return given if given.dtype is self.dtype else ops.cast(given, self.dtype)

    def multiply(self) -> None:
        self.qk = ops.linear(self.given["query"], self.widened("key")).named("scores")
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
        s = s * given["key_scale"] if "key_scale" in given else s
        factor = given["scale"]
        if "softcap" in given:  # the scale arrives divided by the cap
            s, factor = ops.tanh(s * factor).named("capped"), given["softcap"]
        if self.variant.has_positive_factor:
            factor = ops.maximum(factor, LEAST_FACTOR).named("positive")
        s = (s * factor).named("scaled")
        if "attn_mask" in given and given["attn_mask"].dtype is not torch.bool:
            s = (s + given["attn_mask"]).named("biased")
        if "alibi_slopes" in given:
            slopes = ops.cast(given["alibi_slopes"], torch.float32)
            slopes = ops.clamp(slopes, -_STEEPEST_SLOPE, _STEEPEST_SLOPE)
            distance = ops.abs(ops.cast(self.diagonal - self.j, torch.float32)).named("distance")
            s = (s - slopes * distance).named("sloped")
        if self.variant.score_mod:
            s = self.as_scores(self.replayed(self.variant.score_mod, s))
            if not node_of(s).is_named:
                s.named("modified")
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
        if "window_right" in given:  # a distance fits int32, where the window's end might not
            conditions.append(j - self.diagonal <= given["window_right"])
        if "window_left" in given:
            near = self.diagonal - j <= given["window_left"]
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

    @functools.cached_property
    def kept(self) -> Tensor:
        head = ops.cast(self.b, torch.int64)
        for axis in self.head_axes:
            head = head * ops.size(self.qk, axis) + ops.iota(self.qk, axis)
        return is_kept(self.given["seed"] + head, self.i, self.j, self.given["dropout_p"]).named(
            "kept"
        )


def is_kept(seed: Tensor, i: Tensor, j: Tensor, chance: Tensor | float) -> Tensor:
    """By dropout, as a function of a score's place. Each matrix of scores has its own seed.

    One thread holds scores that are 8 rows and 8 columns apart, so those four share a draw.
    """
    (row, below), (column, beside) = ((x // 16 * 8 + x % 8, x // 8 % 2) for x in (i, j))
    draw = ops.pointwise("draw", seed, row, column, below * 2 + beside, dtype=torch.int32)
    least = chance * 2**16 + 0.5
    least = ops.cast(least, torch.int32) if isinstance(least, Tensor) else int(least)
    return draw >= least


def _kernel_name(layout: str, variant: Variant) -> str:
    """Such as attention_causal_softcap."""
    given = {parameter.name: parameter.dtype for parameter in variant.parameters}
    options = {
        "paged": "page_table" in given,
        "causal": variant.is_causal,
        "window": "window_left" in given or "window_right" in given,
        "masked": variant.mask_mod or given.get("attn_mask") is torch.bool,
        "bias": given.get("attn_mask", torch.bool) is not torch.bool,
        "alibi": "alibi_slopes" in given,
        "softcap": "softcap" in given,
        "score_mod": variant.score_mod,
        "dropout": "seed" in given,
    }
    chosen = [option for option, is_on in options.items() if is_on]
    return "_".join(filter(None, ["attention", layout, *chosen[:3]]))
