"""The names that tensors and kernels get when the user gives none."""

from __future__ import annotations

import re
from collections.abc import Callable

from fuser.ir.graph.operations import Pointwise, Reduce
from fuser.ir.graph.records import Graph, Node


def notable(result: Node, function: str) -> Node:
    """Let the function have a say in the kernel's name."""
    result.origin = result.origin or function
    return result


def as_shorthand(graph: Graph, name: str, expand: Callable[[], Node]) -> Node:
    """Name the result after the shorthand, as in `softmax`, and its parts as in `softmax_max`."""
    if graph.shorthand:
        return expand()
    graph.shorthand = name
    try:
        with graph.defining():
            result = expand()
    finally:
        graph.shorthand = ""
    graph.rename(result, graph.free_name(name))
    return result


def main_operations(graph: Graph) -> list[str]:
    """The few shorthands, reductions and functions that best tell what a fusion does."""
    order = [tensor for tensor in graph.by_name.values() if tensor in graph.live]
    words = [tensor.origin for tensor in order if tensor.origin]
    plain = [t.operation.function for t in order if isinstance(t.operation, Pointwise | Reduce)]
    return list(dict.fromkeys(words or plain or ["copy"]))[:4]


def identifier(name: str) -> str:
    """A user's text cut down to letters, digits and single underscores, starting with a letter."""
    return re.sub(r"^(?![a-zA-Z])", "t", re.sub(r"[^a-zA-Z0-9]+", "_", name).strip("_"))[:48]
