"""The maths of attention's gradients. Each fusion recomputes the scores, so none are kept.

    delta = sum(dO * O) - dLSE        p = softmax(s)          ds = p * (dO V' - delta)
    dQ = ds K                         dK = ds' Q              dV = p' dO

ds passes back through score_mod, the soft cap and the scale by differentiation. dQ sums over keys
and dK and dV over queries, so they are separate kernels, and neither needs atomics. Every result
has the scores' batch and heads, whether or not its operand was broadcast along them.
"""

from __future__ import annotations

import functools
import math

import torch

from fuser.frontend.attention.definition import LOG2_E, Attention, as_column
from fuser.ir.algebra.rounding import make_repeatable, make_tanh_coarse
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.operations import Gather
from fuser.ir.graph.order import Order
from fuser.language import ops
from fuser.language.differentiation import gradient
from fuser.language.handles import Fusion, Tensor, node_of, tensor_of
from fuser.runtime.program import Program, compile


@functools.cache
def deltas(
    rank: int, size: int, dtype: torch.dtype, has_grad_lse: bool, arch: str | None
) -> Program:
    fusion, rows = Fusion("attention_grad_delta"), [None] * (rank - 1)
    out, grad_out = (fusion.input([*rows, size], dtype, name) for name in ("out", "grad_out"))
    lse = fusion.input(rows, torch.float32, "lse")
    delta = ops.sum(ops.cast(out, torch.float32) * grad_out, -1)
    delta = ops.where(ops.eq(lse, -math.inf), 0.0, delta)
    if has_grad_lse:
        delta = delta - fusion.input(rows, torch.float32, "grad_lse")
    fusion.output(delta.named("delta"))
    return compile(fusion, arch=arch)


@functools.cache
def finding_peaks(rank: int, arch: str | None) -> Program:
    """Counts each head's rows whose scores are so large that they have kept their peak."""
    fusion = Fusion("attention_grad_peaks")
    peak = fusion.input([None] * rank, torch.float32, "peak")
    fusion.output(ops.sum(ops.where(ops.eq(peak, 0.0), 0.0, 1.0), -1).named("peaks"))
    return compile(fusion, arch=arch)


class Gradients(Attention):
    """Gives the gradients of the operands that `variant.gradients` names."""

    def count_rows(self) -> None:
        super().count_rows()
        if "kv_lengths" in self.given:  # unused keys may be NaN, and are a factor of dQ
            self.take("key", -2, self.keys * 0, self.keys)

    def define(self) -> None:
        self.s = self.scores()
        raw, factor = self.factored(self.s)
        exponent = self.centred(raw) * (factor * LOG2_E) - self.given["log_sum"]
        self.p = ops.exp2(self.masked(exponent.named("exponent"))).named("probabilities")
        for name in self.variant.gradients:
            self.output(self.result(name), f"grad_{name}")
        make_repeatable(node_of(raw))  # the peak must cancel the greatest score exactly
        make_tanh_coarse(node_of(raw))

    def centred(self, raw: Tensor) -> Tensor:
        """raw - peak, behind a branch that a head skips if all its peaks are 0."""
        difference = raw - self.given["peak"]
        if "peaks" not in self.given:
            return difference
        choice = self.given["peaks"] > 0, difference, raw
        return tensor_of(pointwise("rarely", *map(node_of, choice))).named("centred")

    def result(self, name: str) -> Tensor:
        """Plain factors wait until after the sum, where there are fewer elements."""
        given = self.given
        if name == "value":
            p = ops.where(self.kept, self.p, 0.0) if "seed" in given else self.p
            total = _over_queries(ops.cast(p, self.dtype).named("rounded"), given["grad_out"])
            factor = given.get("dropout_gain")
        elif name == "key":
            total, factor = _over_queries(self.ds_rounded, given["query"]), self.scale
        elif name == "query":
            total, factor = ops.matmul(self.ds_rounded, given["key"]), self.scale
        else:
            return self.of_bias(given[name])
        total.named(f"{name}_sum")
        return ops.cast(total if factor is None else total * factor, self.dtype)

    @property
    def scale(self) -> Tensor:
        """As the caller gave it."""
        given = self.given
        return given["scale"] * given["softcap"] if "softcap" in given else given["scale"]

    @functools.cached_property
    def ds(self) -> Tensor:
        given = self.given
        dp = ops.linear(given["grad_out"], given["value"]).named("grad_probabilities")
        if "seed" in given:
            dp = ops.where(self.kept, dp * given["dropout_gain"], 0.0)
        return (self.p * (dp - given["delta"])).named("grad_scores")

    def back_to(self, source: Tensor) -> Tensor:
        found = gradient(self.s, self.ds, source)
        if self.variant.score_mod:  # its slope may be infinite where nothing is visible
            return ops.where(ops.eq(self.p, 0.0), 0.0, found)
        return found

    @functools.cached_property
    def ds_rounded(self) -> Tensor:
        ds = self.back_to(self.scaled)
        if "softcap" in self.given:  # the cap cancels, and on the way it could overflow
            ds = ds * (1 - self.unscaled * self.unscaled)
        return ops.cast(ds, self.dtype).named("grad_rounded")

    def of_bias(self, operand: Tensor) -> Tensor:
        """In float32, and summed over the keys, or else the queries, if it is alike for them."""
        readers = [t for t in Order([node_of(self.s)]).order if node_of(operand) in t.producers]
        lookups = [tensor_of(t) for t in readers if isinstance(t.operation, Gather)]
        source = lookups[0] if lookups else operand
        found = self.back_to(source)
        *_, queries, keys = 1, 1, *source.shape
        if keys == 1:
            return ops.sum(found, -1)
        return ops.sum(found, -2) if queries == 1 else found


def _over_queries(weights: Tensor, rows: Tensor) -> Tensor:
    """weights.mT @ rows."""
    flags = [False] * (rows.ndim - 1) + [True, False]
    return ops.fused_multiply_sum(as_column(weights), ops.broadcast(rows, flags), -3)


@functools.cache
def of_sinks(arch: str | None) -> Program:
    """Of [batch, heads, queries] values. A sink is a column whose dO V' is 0."""
    fusion = Fusion("attention_grad_sink_logits")
    p, delta = (fusion.input([None] * 3, torch.float32, name) for name in ("sink_share", "delta"))
    fusion.output(ops.sum(-p * delta, [0, 2]).named("grad_sink_logits"))
    return compile(fusion, arch=arch)
