"""`torch.no_grad()` in a traced function: each operation inside it reads its operands detached."""

from __future__ import annotations

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.operations import Detached, is_scalar
from fuser.ir.graph.records import Node
from fuser.language.translations import TRACINGS, users_line


def detached(node: Node) -> Node:
    operation = Detached((node.as_operand(),), "detach")
    return node.graph.add(operation, node.visible(), node.dtype, f"{node.name}_detached")


def loses_gradient(node: Node) -> bool:
    """Whether it has one, which an operation at this point of the function would not pass on."""
    tracing = TRACINGS.get(node.graph)
    if not (tracing and tracing.drops_gradients and _has_gradient(node)):
        return False
    if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
        raise DefinitionError(  # only autograd.Function turns both kinds of gradient off
            f"{users_line()}: a fused function cannot use the backward of an autograd.Function. "
            "Write its gradient with detach, or call it outside."
        )
    return True


def _has_gradient(node: Node) -> bool:
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        if node.dtype.is_floating_point and not isinstance(node.operation, Detached):
            if node.is_input and not is_scalar(node):
                return True
            pending += set(node.producers) - seen
            seen.update(node.producers)
    return False
