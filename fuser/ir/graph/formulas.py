"""Integers and conditions that are functions of the index and of the inputs, such as `j <= i`.

They need no buffer and no schedule: the lowering makes each an integer expression where it is read,
and so can tell from its range which tiles a mask hides.

That work is bounded. Pointwise operations share their operands, but an alias reads at an index of
its own, so k rounds of `i = gather(i, [i])` make 2^k loads. What is too large is no formula, and is
computed once like any other tensor.
"""

from __future__ import annotations

import torch

from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.functions import FUNCTIONS, Types
from fuser.ir.graph.operations import Alias, Extent, Gather, Iota, Pointwise, Span
from fuser.ir.graph.records import Graph, Node, Use

_LARGEST_FORMULA = 300  # operations
_COST_OF_A_GATHER = 4  # with its load and its tests

Parts = dict[Node, int]  # the tensors that are worked out at one index, and what each costs


def formulas_of(graph: Graph) -> set[Node]:
    formulas: dict[Node, Parts] = {}
    for tensor in graph.live.order:
        if isinstance(tensor.operation, Span):
            formulas |= {tensor: {tensor: _COST_OF_A_GATHER}} if _has_cuts_in_memory(tensor) else {}
        elif _may_be_formula(tensor) and all(source in formulas for source in tensor.producers):
            parts = _parts(tensor, formulas)
            if sum(parts.values()) <= _LARGEST_FORMULA:
                formulas[tensor] = parts
    return set(formulas)


def _has_cuts_in_memory(span: Node) -> bool:
    cuts = span.producers[0]
    while isinstance(cuts.operation, Alias) and cuts.memory is MemoryType.Local:
        cuts = cuts.producers[0]
    return cuts.is_input


def _may_be_formula(tensor: Node) -> bool:
    operation = tensor.operation
    if tensor.dtype.is_floating_point:
        return False
    if tensor.is_input:
        return True
    if tensor.memory is not MemoryType.Local:
        return False
    if not isinstance(operation, Pointwise):
        return isinstance(operation, Iota | Extent | Alias)
    row = FUNCTIONS[operation.function]
    if tensor.dtype in (torch.int8, torch.uint8):  # such data is better loaded in vectors
        return False
    if row.on_indices is None or any(isinstance(x, float) for x in operation.operands):
        return False
    if operation.function in ("floor_divide", "remainder"):
        divisor = operation.operands[1]
        return not isinstance(divisor, Use) and divisor > 0
    return row.takes is not Types.Bits or tensor.dtype is torch.bool


def _parts(tensor: Node, formulas: dict[Node, Parts]) -> Parts:
    uses, cost = tensor.operation.uses, 1
    if isinstance(tensor.operation, Alias):
        source, uses = uses[0], uses[1:]
        own = _COST_OF_A_GATHER if isinstance(tensor.operation, Gather) else 0
        cost = own + sum(formulas[source.tensor].values())
    parts = {tensor: cost}
    for use in uses:
        parts |= formulas[use.tensor]
    return parts
