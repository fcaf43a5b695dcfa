"""Pointwise operations: torch's broadcasting and type promotion."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.axes import BROADCAST, Dimension, Kind
from fuser.ir.graph.extents import equate
from fuser.ir.graph.operations import Pointwise
from fuser.ir.graph.records import Node, Number

COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "isnan"})
BITWISE = frozenset({"and", "or", "xor", "not", "shift_left", "shift_right"})
REAL_VALUED = frozenset(
    {"div", "reciprocal", "exp", "exp2", "log", "log2", "log1p", "expm1", "sqrt", "rsqrt"}
    | {"tanh", "sigmoid", "erf", "sin", "cos"}
)
_DEFINED_ON_BOOLEANS = (
    COMPARISONS | BITWISE | {"where", "cast", "mul", "add", "maximum", "minimum"}
) | REAL_VALUED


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

    def category(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else int(dtype is not torch.bool)

    ranks: list[list[torch.dtype]] = [[], [], []]
    for x in operands:
        if isinstance(x, int | float):
            ranks[2].append({bool: torch.bool, int: torch.int64}.get(type(x), torch.float32))
        else:
            ranks[x.ndim == 0].append(x.dtype)
    return max((reduce(torch.promote_types, dtypes) for dtypes in ranks if dtypes), key=category)


def pointwise(function: str, *operands: Node | Number, dtype: torch.dtype | None = None) -> Node:
    operands = tuple(float(x) if isinstance(x, float) else x for x in operands)
    if any(isinstance(x, int) and not -(2**63) < x < 2**63 for x in operands):
        raise DefinitionError(f"An integer in {function} does not fit in 64 bits.")
    if function == "pow" and type(operands[1]) in (int, float) and operands[1] in (2, 3):
        base = operands[0]
        if promoted(operands) is promoted([base]) is not torch.bool:  # the usual powers, cheaply
            return reduce(lambda a, b: pointwise("mul", a, b), [base] * int(operands[1]))  # type: ignore[arg-type, return-value]
    selects = function in ("where", "rarely")
    if selects and promoted(operands[:1]) is not torch.bool:
        raise DefinitionError("The condition of where must be boolean. Compare it with 0 first.")
    common = promoted(operands[selects:])
    if function in BITWISE and common.is_floating_point:
        raise DefinitionError(f"{function} takes integers or booleans, not {common}.")
    if common is torch.bool and function not in _DEFINED_ON_BOOLEANS:
        raise DefinitionError(f"{function} is not defined on booleans. Cast them first.")
    if function in COMPARISONS:
        common = torch.bool
    elif function in REAL_VALUED and not common.is_floating_point:
        common = torch.float32
    tensors = [x for x in operands if not isinstance(x, int | float)]
    dimensions = common_dimensions(tensors, function)
    uses = tuple(
        x if isinstance(x, int | float) else x.as_operand(len(dimensions) - x.ndim)
        for x in operands
    )
    return tensors[0].graph.add(Pointwise(uses, function), dimensions, dtype or common, function)
