"""Pointwise operations: torch's broadcasting and type promotion."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.axes import BROADCAST, Dimension, Kind
from fuser.ir.graph.extents import equate
from fuser.ir.graph.functions import FUNCTIONS, Result, Types
from fuser.ir.graph.operations import Pointwise
from fuser.ir.graph.records import Node, Number


def common_dimensions(tensors: Sequence[Node], operation: str) -> list[Dimension]:
    """The shape that the tensors broadcast to, aligned at the last dimension."""
    rank = max(tensor.ndim for tensor in tensors)
    result = [BROADCAST] * rank
    pairs = []
    for tensor in tensors:
        for place, dimension in enumerate(tensor.visible(), rank - tensor.ndim):
            if result[place].kind is Kind.Broadcast:
                result[place] = dimension
            elif dimension.kind is not Kind.Broadcast and dimension.extent != result[place].extent:
                pairs.append((place, result[place].extent, dimension.extent))
    if pairs:
        graph, names = tensors[0].graph, " and ".join(tensor.name for tensor in tensors)
        with graph.defining():
            for place, a, b in pairs:
                equate(graph, a, b, f"Dimension {place} in {operation} of {names}")
    return result


def promoted(operands: Sequence[Node | Number]) -> torch.dtype:
    """As in torch, numbers and tensors of no dimensions only matter if of a higher category."""
    ranks: list[list[torch.dtype]] = [[], [], []]
    for x in operands:
        if isinstance(x, int | float):
            ranks[2].append({bool: torch.bool, int: torch.int64}.get(type(x), torch.float32))
        else:
            ranks[x.ndim == 0].append(x.dtype)
    candidates = [reduce(torch.promote_types, dtypes) for dtypes in ranks if dtypes]
    return max(candidates, key=lambda dtype: Types.of(dtype).value)


def _result_type(function: str, operands: Sequence[Node | Number]) -> torch.dtype:
    row = FUNCTIONS[function]
    if row.selects and promoted(operands[:1]) is not torch.bool:
        raise DefinitionError("The condition of where must be boolean. Compare it with 0 first.")
    common = promoted(operands[1:] if row.selects else operands)
    if Types.of(common) not in row.takes:
        if common is torch.bool:
            raise DefinitionError(f"{function} is not defined on booleans. Cast them first.")
        raise DefinitionError(f"{function} takes integers or booleans, not {common}.")
    if row.result is Result.Boolean:
        return torch.bool
    return torch.float32 if row.result is Result.Real and not common.is_floating_point else common


def pointwise(function: str, *operands: Node | Number, dtype: torch.dtype | None = None) -> Node:
    operands = tuple(float(x) if isinstance(x, float) else x for x in operands)
    if any(isinstance(x, int) and not -(2**63) < x < 2**63 for x in operands):
        raise DefinitionError(f"An integer in {function} does not fit in 64 bits.")
    if function == "pow" and type(operands[1]) in (int, float) and operands[1] in (2, 3):
        base = operands[0]
        if promoted(operands) is promoted([base]) is not torch.bool:  # the usual powers, cheaply
            return reduce(lambda a, b: pointwise("mul", a, b), [base] * int(operands[1]))  # type: ignore[arg-type, return-value]
    common = _result_type(function, operands)
    tensors = [x for x in operands if not isinstance(x, int | float)]
    dimensions = common_dimensions(tensors, function)
    uses = tuple(
        x if isinstance(x, int | float) else x.as_operand(len(dimensions) - x.ndim)
        for x in operands
    )
    return tensors[0].graph.add(Pointwise(uses, function), dimensions, dtype or common, function)
