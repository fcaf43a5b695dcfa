"""`torch.no_grad()` in a traced function: each operation inside it reads its operands detached."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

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
        _refuse_function()  # only autograd.Function turns both kinds of gradient off
    return True


@contextmanager
def without_functions() -> Iterator[None]:
    """Refuses even an autograd.Function that returns its argument, as a reversed gradient does.

    That runs no operation of ours, but torch numbers its node.
    """
    before = torch.autograd._get_sequence_nr()
    yield
    if torch.is_grad_enabled() and torch.autograd._get_sequence_nr() != before:
        _refuse_function()


def _refuse_function() -> NoReturn:
    raise DefinitionError(
        f"{users_line()}: a fused function cannot use the backward of an autograd.Function. "
        "Write its gradient with detach, or call it outside."
    )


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
