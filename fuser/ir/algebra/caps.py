"""Giving a soft cap the hardware's tanh, where a bfloat16 rounding hides its error.

In `exp(c * tanh(s))` the tanh's error is multiplied by c, and then is a relative error of the
weight. Going backwards, each tensor gets the absolute error that its readers can bear.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from fuser.ir.algebra.exponents import log2_of_base
from fuser.ir.graph.operations import Alias, Pointwise, function_of
from fuser.ir.graph.records import Graph, Node, Use

_TANH_ERROR = 8e-6  # the greatest of tanh.approx, measured on an H100
_WEIGHT_ERROR = 2.0**-11  # an eighth of a rounding to bfloat16
_PASS_ON = {"add", "sub", "neg", "abs", "where", "max", "maximum", "cast"}


def coarsen_soft_caps(graph: Graph) -> None:
    if any(output.dtype is not torch.bfloat16 for output in graph.outputs):
        return
    bearable, may_cancel = dict[Node, float](), set[Node]()
    for tensor in reversed(graph.live.order):
        readers = graph.live.readers.get(tensor, [])
        is_rounded = function_of(tensor) == "cast" and tensor.dtype is torch.bfloat16
        if not is_rounded and any(function_of(x) == "sub" or x in may_cancel for x in readers):
            may_cancel.add(tensor)
        borne = [
            0.0 if x in may_cancel and log2_of_base(x) else _borne(x, bearable) for x in readers
        ]
        bearable[tensor] = 0.0 if tensor.is_output else min(borne, default=0.0)
    for tensor, error in bearable.items():
        operation = tensor.operation
        is_hidden = _TANH_ERROR <= error < math.inf
        if is_hidden and isinstance(operation, Pointwise) and operation.function == "tanh":
            graph.redefine(tensor, replace(operation, function="coarse_tanh"))


def _borne(reader: Node, bearable: dict[Node, float]) -> float:
    function, operands = function_of(reader), reader.operation.operands
    numbers = [abs(x) for x in operands if not isinstance(x, Use)]
    if rate := log2_of_base(reader):
        return _WEIGHT_ERROR / abs(rate * math.log(2))
    if function == "eq" and numbers == [math.inf]:  # the test for a row that is all masked
        return math.inf
    if function == "mul" and numbers and numbers[0]:
        return bearable[reader] / numbers[0]
    if function == "div" and not isinstance(operands[1], Use):
        return bearable[reader] * numbers[0]
    passes_on = function in _PASS_ON or isinstance(reader.operation, Alias)
    return bearable[reader] if passes_on and reader.dtype.is_floating_point else 0.0
