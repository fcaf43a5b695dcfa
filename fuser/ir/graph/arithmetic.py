"""Pointwise operations: torch's broadcasting and type promotion."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.axes import BROADCAST, Dimension, Kind
from fuser.ir.graph.dtypes import (
    FLOAT4_PAIR,
    FLOAT8_TYPES,
    HALF_TYPES,
    for_arithmetic,
    packed_error,
    promote_types,
)
from fuser.ir.graph.extents import equate
from fuser.ir.graph.functions import FUNCTIONS, Result, Types
from fuser.ir.graph.numbers import nearest, range_of
from fuser.ir.graph.operations import Pointwise
from fuser.ir.graph.records import Node, Number
from fuser.ir.index.data import wrapped_number

_TYPES_OF_NUMBERS: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64}
_EXACT_IN_16_BITS = (torch.bool, torch.int8, torch.uint8)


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
    tensors = [x for x in operands if isinstance(x, Node)]
    numbers = [x for x in operands if not isinstance(x, Node)]
    by_priority = (
        [x.dtype for x in tensors if x.ndim > 0],
        [x.dtype for x in tensors if x.ndim == 0],
        [_TYPES_OF_NUMBERS.get(type(x), torch.float32) for x in numbers],
    )
    candidates = [reduce(promote_types, dtypes) for dtypes in by_priority if dtypes]
    return for_arithmetic(max(candidates, key=lambda dtype: Types.of(dtype).value))


def _one_float8_type(choices: Sequence[Node | Number]) -> torch.dtype | None:
    """A choice among values of one FP8 type, and 0, stays in that type."""
    types = {x.dtype if isinstance(x, Node) else None for x in choices if x != 0}
    return types.pop() if len(types) == 1 and types <= {*FLOAT8_TYPES, FLOAT4_PAIR} else None


def _common_type(function: str, operands: Sequence[Node | Number]) -> torch.dtype:
    """The type that the function works in."""
    row = FUNCTIONS[function]
    if function == "unpack":  # it works on the bits
        return torch.int32
    if row.selects and promoted(operands[:1]) is not torch.bool:
        raise DefinitionError("The condition of where must be boolean. Compare it with 0 first.")
    if row.selects and (kept := _one_float8_type(operands[1:])):
        return kept
    common = promoted(operands[1:] if row.selects else operands)
    if Types.of(common) not in row.takes:
        if common is torch.bool:
            raise DefinitionError(f"{function} is not defined on booleans. Cast them first.")
        raise DefinitionError(f"{function} takes integers or booleans, not {common}.")
    if common is torch.int16 and row.result is Result.Common:
        raise DefinitionError(
            f"{function} of int8 and uint8 would be int16, which is not supported. Cast to int32."
        )
    return torch.float32 if row.result is Result.Real and not common.is_floating_point else common


def _in_common_type(function: str, operand: Node | Number, common: torch.dtype) -> Node | Number:
    """An operand as torch takes it. A float16 that holds 0.1 equals 0.1, and 1000 is -24 in int8.

    It is written into the graph, so that it still holds once a kernel's operand is float32.
    """
    row = FUNCTIONS[function]
    if common in HALF_TYPES and row.is_exact:
        if isinstance(operand, int | float):
            rounded = nearest(nearest(operand, torch.float32), common)
            return operand if rounded == operand else rounded
        if operand.dtype is not common and operand.dtype not in _EXACT_IN_16_BITS:
            return pointwise("cast", operand, dtype=common)
    if (
        Types.of(common) is Types.Integers
        and row.result is not Result.Given
        and type(operand) is int
    ):
        _, greatest = range_of(common)
        if (row.passes_on or function == "pow") and not -greatest - 1 <= operand <= greatest:
            raise DefinitionError(
                f"{function} was given {operand}, which {common} cannot hold. Cast the tensor to a "
                "wider type."
            )
        return wrapped_number(operand, range_of(common))
    return operand


def _power_as_product(base: Node | Number, exponent: Node | Number) -> Node | None:
    """The usual powers, cheaply."""
    if not isinstance(base, Node) or type(exponent) not in (int, float) or exponent not in (2, 3):
        return None
    if base.dtype is torch.bool or promoted([base, exponent]) is not base.dtype:
        return None
    square = pointwise("mul", base, base)
    return square if exponent == 2 else pointwise("mul", square, base)


def pointwise(function: str, *operands: Node | Number, dtype: torch.dtype | None = None) -> Node:
    operands = tuple(_plain(x) for x in operands)
    if any(isinstance(x, int) and not -(2**63) <= x < 2**64 for x in operands):
        raise DefinitionError(f"An integer in {function} does not fit in 64 bits.")
    if function == "pow" and (product := _power_as_product(*operands)):
        return product
    common = _common_type(function, operands)
    if dtype is FLOAT4_PAIR and common is not dtype:
        raise packed_error("A cast")
    tensors = [x for x in operands if isinstance(x, Node)]
    dimensions = common_dimensions(tensors, function)
    converted = [_in_common_type(function, x, common) for x in operands]
    uses = [x.as_operand(len(dimensions) - x.ndim) if isinstance(x, Node) else x for x in converted]
    dtype = dtype or (torch.bool if FUNCTIONS[function].result is Result.Boolean else common)
    return tensors[0].graph.add(Pointwise(tuple(uses), function), dimensions, dtype, function)


def _plain(operand: Node | Number) -> Node | Number:
    """A number of a subclass, such as numpy.float64 or an IntEnum, as Python's own."""
    if isinstance(operand, Node | bool):
        return operand
    return float(operand) if isinstance(operand, float) else int(operand)
