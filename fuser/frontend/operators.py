"""Defining torch.library operators, which autograd and torch.compile can hold.

Users see their names in graphs and profiles; their arguments are internal.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fuser.runtime.training import requires_gradient


def define_operator(name: str, schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Not torch's custom_op, whose first call spends seconds on importing the compiler."""

    def register(function: Callable[..., Any]) -> Any:
        torch.library.define(f"fuser::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
        torch.library.impl(f"fuser::{name}", "default", function)
        return getattr(torch.ops.fuser, name).default

    return register


def train_by(operator: Any, trained: Callable[..., Any]) -> None:
    """A call that needs gradients becomes this function's views and programs, which have them."""

    def dispatch(*arguments: Any) -> Any:
        if requires_gradient(tree_leaves(arguments)):
            return trained(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    torch.library.impl(operator.name(), "Autograd", dispatch)


def as_own(result: torch.Tensor) -> torch.Tensor:
    """A result that is a view of a new tensor, as a tensor that may be changed in place."""
    return torch.ops.aten._unsafe_view(result, result.shape) if result._is_view() else result
