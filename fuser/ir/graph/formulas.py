"""Integers and conditions that are functions of the index and of the inputs, such as `j <= i`.

They need no buffer and no schedule: the lowering makes each an integer expression where it is read,
and so can tell from its range which tiles a mask hides.
"""

from __future__ import annotations

import torch

from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.functions import FUNCTIONS, Types
from fuser.ir.graph.operations import Alias, Extent, Iota, Pointwise
from fuser.ir.graph.records import Graph, Node, Number, Use

_LARGEST_FORMULA = 300  # operations, counted as a tree


def formulas_of(graph: Graph) -> set[Node]:
    sizes: dict[Node, int] = {}
    for tensor in graph.live.order:
        if tensor.memory is MemoryType.Local or tensor.is_input:
            sizes[tensor] = _size(tensor, sizes)
    return {tensor for tensor, size in sizes.items() if size}


def _size(tensor: Node, sizes_so_far: dict[Node, int]) -> int:
    operation = tensor.operation
    if tensor.dtype.is_floating_point:
        return 0
    if tensor.is_input or isinstance(operation, Iota | Extent):
        return 1
    sizes = [_operand_size(x, sizes_so_far) for x in operation.operands]
    if not all(sizes) or sum(sizes) > _LARGEST_FORMULA:
        return 0
    if isinstance(operation, Alias):
        return sum(sizes)
    if not isinstance(operation, Pointwise) or tensor.dtype in (torch.int8, torch.uint8):
        return 0
    types = [x.tensor.dtype for x in operation.uses]
    if operation.function == "cast" and tensor.dtype is torch.int32 and types == [torch.int64]:
        return 0
    row = FUNCTIONS[operation.function]
    if row.on_indices is None or (row.takes is Types.Bits and tensor.dtype is not torch.bool):
        return 0
    if row.takes is Types.Bits:
        return sum(sizes) * (2 if operation.function == "xor" else 1)
    if operation.function in ("floor_divide", "remainder"):
        divisor = operation.operands[1]
        return sum(sizes) + 1 if isinstance(divisor, int) and divisor > 0 else 0
    is_linear = operation.function in ("add", "sub", "lt", "le", "gt", "ge")
    repeats = 1 if is_linear or (operation.function == "mul" and 1 in sizes) else 2
    return repeats * sum(sizes)


def _operand_size(operand: Use | Number, sizes: dict[Node, int]) -> int:
    if isinstance(operand, Use):
        return sizes.get(operand.tensor, 0)
    return int(isinstance(operand, int))
