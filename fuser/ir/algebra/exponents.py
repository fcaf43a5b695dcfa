"""An exponential's exponent as an affine function of some tensor, along one dimension.

    exp2(s * c - m * c)   is 2 ** f(s),   with f(s) = slope * s + a row's value

So for any r of the row, 2 ** f(s) = 2 ** (slope * (s - r)) * 2 ** f(r). The last factor is the
user's own expression with r in the place of s, so it is exactly 1 where theirs is.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fuser.ir.algebra.linearity import DIVISIONS, ROUNDED, SCALINGS, is_constant_along
from fuser.ir.graph.axes import BROADCAST
from fuser.ir.graph.operations import Pointwise, function_of
from fuser.ir.graph.records import Node, Use

_MOST_STEPS = 16  # between a tensor and its exponential


def log2_of_base(tensor: Node) -> float | None:
    """If the tensor is an exponential, b ** x."""
    function = function_of(tensor)
    if function == "pow" and tensor.dtype.is_floating_point:
        base = tensor.operation.operands[0]
        return math.log2(base) if not isinstance(base, Use) and 0 < base < math.inf else None
    return {"exp": math.log2(math.e), "exp2": 1.0}.get(function)


@dataclass(frozen=True)
class Exponent:
    exponential: Node
    dim: int
    scores: Node  # the tensor that it is affine in
    steps: tuple[Node, ...] = ()  # from the reader of the scores up to the exponent itself
    slope: float = 1.0  # the numbers' share of it
    scales: tuple[tuple[str, Use], ...] = ()  # and the tensors that multiply or divide

    @property
    def rate(self) -> float:
        """The slope in powers of 2."""
        return self.slope * (log2_of_base(self.exponential) or 0.0)

    def at(self, row_values: Node) -> Node:
        """The exponent, if the scores were these."""
        value = row_values
        for source, step in zip((self.scores, *self.steps), self.steps, strict=False):
            function = function_of(step)
            # As part of a multiply-add, it would not cancel the user's equal product.
            value = self._on_row(step, ROUNDED.get(function, function), source, value)
        return value

    def raised(self, exponent: Node) -> Node:
        """The exponential, of another exponent."""
        source = self.steps[-1] if self.steps else self.scores
        return self._on_row(self.exponential, function_of(self.exponential), source, exponent)

    def _on_row(self, step: Node, function: str, source: Node, value: Node) -> Node:
        operation = Pointwise(step.operation.reading({source: value}).operands, function)
        row = [BROADCAST if dim == self.dim else d for dim, d in enumerate(step.visible())]
        return step.graph.add(operation, row, torch.float32, function)


def exponents_of(exponential: Node, dim: int) -> Iterator[Exponent]:
    """The exponent in terms of itself, and then of each tensor further up that it is affine in."""
    if log2_of_base(exponential) is None:
        return
    exponent: Exponent | None = Exponent(exponential, dim, exponential.operation.uses[0].tensor)
    while exponent and len(exponent.steps) < _MOST_STEPS:
        yield exponent
        exponent = _one_step_up(exponent)


def _one_step_up(exponent: Exponent) -> Exponent | None:
    step, function = exponent.scores, function_of(exponent.scores)
    operands = step.operation.operands
    varying = [use for use in step.operation.uses if not is_constant_along(use, exponent.dim)]
    if len(varying) != 1 or not isinstance(step.operation, Pointwise):
        return None
    (use,), is_first = varying, varying[0] is operands[0]
    source = use.tensor
    if source.shape != step.shape or use.dims != source.as_operand().dims:
        return None
    if not (source.dtype.is_floating_point and step.dtype.is_floating_point):
        return None
    up = replace(exponent, scores=source, steps=(step, *exponent.steps))
    if function == "neg" or (function == "sub" and not is_first):
        return replace(up, slope=-up.slope)
    if function in ("add", "sub") or (function == "cast" and step.dtype is torch.float32):
        return up
    if function not in SCALINGS or (function in DIVISIONS and not is_first):
        return None
    factor = operands[1] if is_first else operands[0]
    if isinstance(factor, Use):
        return replace(up, scales=(*up.scales, ("div" if function in DIVISIONS else "mul", factor)))
    if not 0 < abs(factor) < math.inf:
        return None
    return replace(up, slope=up.slope / factor if function in DIVISIONS else up.slope * factor)
