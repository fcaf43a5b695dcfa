"""Reverse-mode differentiation of pointwise operations, as more operations of the same fusion.

    y = tanh(x * c)        gradient(y, g, x) is  g * (1 - y * y) * c

Nothing is summed. Where an operand is broadcast, its gradient keeps the result's shape and holds
what each element of the result contributes, so the caller chooses where and how to add those up.
At kinks and ties the slopes are torch's.
"""

from __future__ import annotations

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.functions import FUNCTIONS
from fuser.ir.graph.operations import Detached, Pointwise
from fuser.ir.graph.order import Order
from fuser.ir.graph.records import Use
from fuser.language import ops
from fuser.language.handles import Tensor, tensor_of


def gradient(result: Tensor, seed: Tensor, source: Tensor) -> Tensor:
    """The float32 gradient of `source`, element by element, if `seed` is that of `result`."""
    order, varying = [tensor_of(node) for node in Order([result._node]).order], {source}
    for tensor in order:
        is_detached = isinstance(tensor._node.operation, Detached)
        if (
            tensor.dtype.is_floating_point
            and not is_detached
            and not varying.isdisjoint(tensor.producers)
        ):
            varying.add(tensor)
    found = {result: seed if seed.dtype is torch.float32 else ops.cast(seed, torch.float32)}
    for tensor in reversed(order):
        if tensor is source or tensor not in found or tensor not in varying:
            continue
        operation = tensor._node.operation
        if not isinstance(operation, Pointwise) or not FUNCTIONS[operation.function].derivatives:
            raise DefinitionError(
                f"{tensor.name} lies between {source.name} and {result.name}, but only pointwise "
                "operations are differentiated. Write its gradient with fuser.ops."
            )
        operands = [tensor_of(x.tensor) if isinstance(x, Use) else x for x in operation.operands]
        derivatives = FUNCTIONS[operation.function].derivatives
        for operand, derivative in zip(operands, derivatives, strict=True):
            if isinstance(operand, Tensor) and operand in varying:
                part = derivative(ops.pointwise, found[tensor], tensor, *operands)
                if part is not None:
                    found[operand] = found[operand] + part if operand in found else part
    return found[source] if source in found else found[result] * 0.0
