"""Masks that are spelled in floats become conditions, for which whole tiles can be skipped.

ones(n, n).tril() == 0        is      where(j <= i, False, True)
s + full(-inf).triu(1)        is      where(where(j > i, False, True), s, -inf)
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.operations import Alias, Gather, function_of
from fuser.ir.graph.records import Node, Number, Use
from fuser.ir.graph.sources import constant
from fuser.language.handles import Tensor, node_of, tensor_of

_DEEPEST = 8


def _parts(node: Node) -> tuple[Use | Number, ...] | None:
    """The operands whose values a floating tensor only passes on."""
    operation = node.operation
    if not node.dtype.is_floating_point or isinstance(operation, Gather):
        return None
    if isinstance(operation, Alias) or function_of(node) == "cast":
        return operation.operands
    return operation.operands[1:] if function_of(node) == "where" else None


def _holds_only(node: Node, values: tuple[float, ...], depth: int = _DEEPEST) -> bool:
    parts = _parts(node) if depth else None
    return parts is not None and all(
        _holds_only(x.tensor, values, depth - 1) if isinstance(x, Use) else x in values
        for x in parts
    )


def _tested(node: Node, test: Callable[[Number], bool]) -> Node:
    """The same selections and views, of booleans."""
    graph, operation = node.graph, node.operation
    parts = [_tested(x.tensor, test) if isinstance(x, Use) else test(x) for x in _parts(node) or ()]
    if function_of(node) == "where":
        return pointwise("where", operation.uses[0].tensor, *parts)
    if not isinstance(part := parts[0], Node):
        return constant(graph, part, torch.bool, [dimension.extent for dimension in node.visible()])
    if not isinstance(operation, Alias):
        return part
    alias = operation.reading({node.producers[0]: part})
    return graph.add(alias, node.visible(), torch.bool, "mask")


def compared(x: object, test: Callable[[Number], bool]) -> Tensor | None:
    """The test of each element, if x is a mask of zeros and ones."""
    if isinstance(x, Tensor) and _holds_only(node_of(x), (0, 1)):
        return tensor_of(_tested(node_of(x), test))
    return None


def left_visible(x: object) -> Tensor | None:
    """Where it is 0, if x is a mask of 0 and -inf."""
    if isinstance(x, Tensor) and _holds_only(node_of(x), (0, -math.inf)):
        return tensor_of(_tested(node_of(x), lambda value: value == 0))
    return None
