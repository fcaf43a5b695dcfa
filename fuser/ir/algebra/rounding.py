"""Values that two kernels must compute to the same bits, as when one subtracts the other's maximum.

Two choices otherwise depend on what else a kernel holds: whether NVRTC merges a product into the
sum that reads it, and whether the lowering takes the hardware's tanh.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.ir.graph.operations import Pointwise
from fuser.ir.graph.order import Order
from fuser.ir.graph.records import Node

_WITHOUT_A_CHOICE = {"mul": "rounded_mul", "tanh": "coarse_tanh"}


def make_repeatable(result: Node) -> None:
    """Leave no such choice in the tensor, or in any that it is computed from."""
    for tensor in Order([result]).order:
        operation = tensor.operation
        if isinstance(operation, Pointwise) and tensor.dtype.is_floating_point:
            function = _WITHOUT_A_CHOICE.get(operation.function, operation.function)
            tensor.graph.redefine(tensor, replace(operation, function=function))
