"""Defining reductions and products."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from fuser.arch.mma import sums_type
from fuser.errors import DefinitionError
from fuser.ir.graph.arithmetic import common_dimensions, pointwise
from fuser.ir.graph.axes import Kind
from fuser.ir.graph.dtypes import (
    FACTOR_TYPES,
    FLOAT8_TYPES,
    HALF_TYPES,
    for_arithmetic,
    promote_types,
)
from fuser.ir.graph.extents import equate
from fuser.ir.graph.naming import as_shorthand, notable
from fuser.ir.graph.operations import Reduce
from fuser.ir.graph.records import Node
from fuser.ir.graph.reshaping import broadcast_of, permutation_of


def reduction(
    function: str, operands: Sequence[Node], dims: Collection[int], dtype: torch.dtype
) -> Node:
    if not dims:
        raise DefinitionError(f"{function} of {operands[0].name} needs a dimension to reduce.")
    dimensions = [
        replace(dimension, kind=Kind.Reduction) if place in dims else dimension
        for place, dimension in enumerate(common_dimensions(operands, function))
    ]
    operation = Reduce(tuple(t.as_operand(len(dimensions) - t.ndim) for t in operands), function)
    result = operands[0].graph.add(operation, dimensions, for_arithmetic(dtype), function)
    return notable(result, function)


def are_a_pair(a: torch.dtype, b: torch.dtype) -> bool:
    """Whether tensor cores multiply these."""
    return (a is b and a in FACTOR_TYPES) or (a in FLOAT8_TYPES and b in FLOAT8_TYPES)


def check_factors(operation: str, a: Node, b: Node) -> None:
    for t in (a, b):
        if t.dtype not in FACTOR_TYPES:
            raise DefinitionError(
                f"The operands of {operation} must be float16, bfloat16, float32, FP8 or int8, but "
                f"{t.name} is {t.dtype}. Convert it with ops.cast."
            )
    if not are_a_pair(a.dtype, b.dtype) and not _is_scaled_beside_8_bits(a, b):
        raise DefinitionError(
            f"The operands of {operation} must have one type or both be FP8, but {a.name} is "
            f"{a.dtype} and {b.name} is {b.dtype}. Cast one of them."
        )


def _is_scaled_beside_8_bits(a: Node, b: Node) -> bool:
    """As in linear(x * scale, w), where x and w have 8 bits."""
    narrow, wide = sorted((a.dtype, b.dtype), key=lambda dtype: dtype.itemsize)
    return wide is torch.float32 and narrow in (*FLOAT8_TYPES, torch.int8)


def rounded_alike(a: Node, b: Node) -> tuple[Node, Node]:
    """A float32 factor, such as an earlier product, is rounded to its 16-bit partner's type."""
    if a.dtype is torch.float32 and b.dtype in HALF_TYPES:
        return pointwise("cast", a, dtype=b.dtype), b
    if b.dtype is torch.float32 and a.dtype in HALF_TYPES:
        return a, pointwise("cast", b, dtype=a.dtype)
    return a, b


def is_for_tensor_cores(a: Node, b: Node) -> bool:
    has_halves = a.dtype in HALF_TYPES or b.dtype in HALF_TYPES
    return has_halves or are_a_pair(a.dtype, b.dtype) or _is_scaled_beside_8_bits(a, b)


def product_of_factors(a: Node, b: Node, dims: Collection[int], operation: str) -> Node:
    check_factors(operation, a, b)
    if _is_scaled_beside_8_bits(a, b):
        wide = torch.float32
        a, b = (x if x.dtype is wide else pointwise("cast", x, dtype=wide) for x in (a, b))
    return reduction("product", [a, b], dims, sums_type(a.dtype))


def sum_of_products(a: Node, b: Node, dims: Collection[int], operation: str) -> Node:
    """A product for tensor cores, or plain arithmetic for the types that they lack."""
    if dims and is_for_tensor_cores(a, b):
        return product_of_factors(*rounded_alike(a, b), dims, operation)
    dtype = promote_types(a.dtype, b.dtype)
    dtype = torch.float32 if dtype.is_floating_point else dtype
    terms = pointwise("mul", a, b, dtype=dtype)
    if not dims:
        return terms
    total = reduction("sum", [terms], dims, dtype if dtype.is_floating_point else torch.int64)
    return total if total.dtype is dtype else pointwise("cast", total, dtype=dtype)


def matrix_product(a: Node, b: Node) -> Node:
    """torch.matmul. The product's axes are [..., M, N, K]."""
    return as_shorthand(a.graph, "matmul", lambda: contraction(a, b, max(b.ndim - 2, 0), "matmul"))


def contraction(a: Node, b: Node, depth_in_b: int, operation: str) -> Node:
    """Sum over the last dimension of a and dimension `depth_in_b` of b."""
    if not (a.ndim and b.ndim):
        raise DefinitionError(
            f"{operation} of {a.name} and {b.name} needs at least one dimension each."
        )
    with a.graph.defining():
        a, b = rounded_alike(a, b)
        if is_for_tensor_cores(a, b):  # while they have the user's names
            check_factors(operation, a, b)
        depths = a.visible()[-1].extent, b.visible()[depth_in_b].extent
        equate(a.graph, *depths, f"The inner dimension in {operation} of {a.name} and {b.name}")
        if depth_in_b != b.ndim - 1:
            b = permutation_of(b, [*range(b.ndim - 2), b.ndim - 1, b.ndim - 2])
        if a.ndim > 1 and b.ndim > 1:
            a = broadcast_of(a, [False] * (a.ndim - 1) + [True, False])
            b = broadcast_of(b, [False] * (b.ndim - 2) + [True, False, False])
        return sum_of_products(a, b, [max(a.ndim, b.ndim) - 1], operation)
