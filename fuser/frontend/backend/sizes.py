"""Asking earlier nodes for symbolic sizes, since a tensor inside a region never exists."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fuser.frontend.backend import aten
from fuser.frontend.backend.regions import kind_of, value_of
from fuser.frontend.backend.rehearsing import hint

_FARTHEST = 40  # steps up the graph
_GIVEN_SIZES = ("view", "reshape", "_unsafe_view", "expand")


def ask_sizes_early(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        for _ in range(_FARTHEST):
            tensor, dim = node.args
            if isinstance(size := _as_given(tensor, dim), fx.Node):
                node.replace_all_uses_with(size)
                graph.erase_node(node)
                break
            if (earlier := _holder_before(tensor, dim)) is None:
                break
            node.args = earlier


def _as_given(tensor: Any, dim: Any) -> object:
    """The argument from which a view has this size, unless that could be -1."""
    if aten.name_of(tensor.target) not in _GIVEN_SIZES:
        return None
    size = tensor.args[1][dim]
    is_known = isinstance(size, fx.Node) and isinstance(value_of(size), torch.SymInt)
    return size if is_known and (hint(value_of(size)) or 0) > 0 else None


def _holder_before(tensor: Any, dim: Any) -> tuple[fx.Node, int] | None:
    """An operand of the tensor's, and a dimension in which it has the same size."""
    wanted = str(value_of(tensor).shape[dim])
    for operand in tensor.all_input_nodes if kind_of(tensor) else ():
        value = operand.meta.get("val")
        if isinstance(value, torch.Tensor) and wanted in (sizes := list(map(str, value.shape))):
            return operand, sizes.index(wanted)
    return None
