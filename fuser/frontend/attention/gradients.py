"""The maths of attention's gradients. Each fusion recomputes the scores, so none are kept.

    delta = sum(dO * O) - dLSE        p = exp(s - LSE)        ds = p * (dO V' - delta)
    dQ = ds K                         dK = ds' Q              dV = p' dO

ds passes back through score_mod, the soft cap and the scale by differentiation. dQ sums over keys
and dK and dV over queries, so they are separate kernels, and neither needs atomics. Every result
has the scores' batch and heads, whether or not its operand was broadcast along them.
"""

from __future__ import annotations

import functools
import math

import torch

from fuser.frontend.attention.definition import Attention, as_column
from fuser.ir.graph.operations import Gather
from fuser.ir.graph.order import Order
from fuser.language import ops
from fuser.language.differentiation import gradient
from fuser.language.handles import Fusion, Tensor, node_of, tensor_of
from fuser.runtime.program import Program, compile

LOG2_E = math.log2(math.e)


@functools.cache
def row_values(
    rank: int, size: int, dtype: torch.dtype, has_grad_lse: bool, unit: float, arch: str | None
) -> Program:
    """Gives each row's delta, and its shift: the LSE times `unit`, or 0 if it sees nothing."""
    fusion, rows = Fusion("attention_grad_delta"), [None] * (rank - 1)
    out, grad_out = (fusion.input([*rows, size], dtype, name) for name in ("out", "grad_out"))
    lse = fusion.input(rows, torch.float32, "lse")
    delta = ops.sum(ops.cast(out, torch.float32) * grad_out, -1)
    delta = ops.where(ops.eq(lse, -math.inf), 0.0, delta)
    if has_grad_lse:
        delta = delta - fusion.input(rows, torch.float32, "grad_lse")
    fusion.output(delta.named("delta"))
    fusion.output(ops.where(ops.eq(lse, -math.inf), 0.0, lse * unit).named("shift"))
    return compile(fusion, arch=arch)


class Gradients(Attention):
    """Gives the gradients of the operands that `variant.results` names.

    A large bias, such as finfo.min on a whole row, leaves no bits of the LSE for the log of the
    sum. With `is_biased`, the result "excess" is what the row's exp(s - LSE) then adds up to.
    """

    def count_rows(self) -> None:
        super().count_rows()
        if "kv_lengths" in self.given:  # unused keys may be NaN, and are a factor of dQ
            self.take("key", -2, self.keys * 0, self.keys)

    def define(self) -> None:
        self.s = self.scores()
        self.p = ops.exp2(self.masked(self.exponent().named("exponent"))).named("probabilities")
        for name in self.variant.results:
            self.fusion.output(self.result(name))

    def exponent(self) -> Tensor:
        """In base 2. Without a bias or a cap it is one fused multiply-add from the product."""
        given = self.given
        if self.variant.is_biased:
            exponent = (self.s - given["shift"]) * LOG2_E
            return exponent - given["log_excess"] if "log_excess" in given else exponent
        if "softcap" in given or "alibi_slopes" in given:
            return self.s * LOG2_E - given["shift"]
        return self.qk * (given["scale"] * LOG2_E) - given["shift"]

    def result(self, name: str) -> Tensor:
        given = self.given
        if name == "excess":
            return ops.sum(self.p, -1).named(name)
        if name == "value":
            p = ops.where(self.is_kept, self.p, 0.0) if "seed" in given else self.p
            total = _over_queries(ops.cast(p, self.dtype).named("rounded"), given["grad_out"])
        elif name == "key":
            total = _over_queries(self.ds_rounded, given["query"])
        elif name == "query":
            total = ops.matmul(self.ds_rounded, given["key"])
        else:
            return self.of_bias(given[name]).named(f"grad_{name}")
        total.named(f"{name}_sum")
        # Plain factors wait until after the sum, where there are fewer elements.
        if name == "value" and "seed" in given:
            total = total * given["dropout_gain"]
        elif name != "value" and "softcap" not in given:
            total = total * given["scale"]
        return ops.cast(total, self.dtype).named(f"grad_{name}")

    @functools.cached_property
    def is_kept(self) -> Tensor:
        return self.kept()

    @functools.cached_property
    def ds(self) -> Tensor:
        given = self.given
        dp = ops.linear(given["grad_out"], given["value"]).named("grad_probabilities")
        if "seed" in given:
            dp = ops.where(self.is_kept, dp * given["dropout_gain"], 0.0)
        return (self.p * (dp - given["delta"])).named("grad_scores")

    def back_to(self, source: Tensor) -> Tensor:
        found = gradient(self.s, self.ds, source)
        if self.variant.score_mod:  # its slope may be infinite where nothing is visible
            return ops.where(ops.eq(self.p, 0.0), 0.0, found)
        return found

    @functools.cached_property
    def ds_rounded(self) -> Tensor:
        source = self.qk if "softcap" in self.given else self.scaled
        return ops.cast(self.back_to(source), self.dtype).named("grad_rounded")

    def of_bias(self, operand: Tensor) -> Tensor:
        """In float32, and summed over the keys, or else the queries, if it is alike for them."""
        readers = [t for t in Order([node_of(self.s)]).order if node_of(operand) in t.producers]
        source = next((tensor_of(t) for t in readers if isinstance(t.operation, Gather)), operand)
        found = self.back_to(source)
        queries, keys = (1, 1, *source.shape)[-2:]
        return ops.sum(found, -1 if keys == 1 else -2) if 1 in (queries, keys) else found


def _over_queries(weights: Tensor, rows: Tensor) -> Tensor:
    """weights.mT @ rows."""
    flags = [False] * (rows.ndim - 1) + [True, False]
    return ops.fused_multiply_sum(as_column(weights), ops.broadcast(rows, flags), -3)


@functools.cache
def log_of_excess(rank: int, sink_dtype: torch.dtype | None, arch: str | None) -> Program:
    fusion = Fusion("attention_grad_log_excess")
    excess = fusion.input([None] * rank, torch.float32, "excess")
    if sink_dtype:
        lse = fusion.input([None] * rank, torch.float32, "shift")
        excess = excess + ops.exp(fusion.input([None] * rank, sink_dtype, "sink_logits") - lse)
    fusion.output(ops.where(excess > 0, ops.log2(excess), 0.0).named("log_excess"))
    return compile(fusion, arch=arch)


@functools.cache
def of_sinks(dtype: torch.dtype, arch: str | None) -> Program:
    """Of [batch, heads, queries] values. A sink is a column whose dO V' is 0."""
    fusion = Fusion("attention_grad_sink_logits")
    lse, delta = (fusion.input([None] * 3, torch.float32, name) for name in ("lse", "delta"))
    sink = as_column(fusion.input([None], dtype, "sink_logits"))
    p = ops.where(ops.eq(lse, -math.inf), 0.0, ops.exp(sink - lse))
    fusion.output(ops.sum(-p * delta, [0, 2]).named("grad_sink_logits"))
    return compile(fusion, arch=arch)
