"""Defining reductions and products."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.arithmetic import common_dimensions, pointwise
from fuser.ir.graph.axes import Kind
from fuser.ir.graph.dtypes import HALF_TYPES, for_arithmetic, promote_types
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


def check_factors(operation: str, a: Node, b: Node) -> None:
    for t in (a, b):
        if t.dtype not in HALF_TYPES:
            raise DefinitionError(
                f"The operands of {operation} must be float16 or bfloat16, but {t.name} is "
                f"{t.dtype}. Round it with ops.cast."
            )
    if a.dtype != b.dtype:
        raise DefinitionError(
            f"The operands of {operation} must have one type, but {a.name} is {a.dtype} and "
            f"{b.name} is {b.dtype}. Cast one of them."
        )


def rounded_alike(a: Node, b: Node) -> tuple[Node, Node]:
    """A float32 factor, such as an earlier product, is rounded to its 16-bit partner's type."""
    if a.dtype is torch.float32 and b.dtype in HALF_TYPES:
        return pointwise("cast", a, dtype=b.dtype), b
    if b.dtype is torch.float32 and a.dtype in HALF_TYPES:
        return a, pointwise("cast", b, dtype=a.dtype)
    return a, b


def sum_of_products(a: Node, b: Node, dims: Collection[int], operation: str) -> Node:
    """A product for tensor cores if a factor has 16 bits; else plain arithmetic, of any type."""
    if dims and (a.dtype in HALF_TYPES or b.dtype in HALF_TYPES):
        a, b = rounded_alike(a, b)
        check_factors(operation, a, b)
        return reduction("product", [a, b], dims, torch.float32)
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
        depths = a.visible()[-1].extent, b.visible()[depth_in_b].extent
        equate(a.graph, *depths, f"The inner dimension in {operation} of {a.name} and {b.name}")
        if depth_in_b != b.ndim - 1:
            b = permutation_of(b, [*range(b.ndim - 2), b.ndim - 1, b.ndim - 2])
        if a.ndim > 1 and b.ndim > 1:
            a = broadcast_of(a, [False] * (a.ndim - 1) + [True, False])
            b = broadcast_of(b, [False] * (b.ndim - 2) + [True, False, False])
        return sum_of_products(a, b, [max(a.ndim, b.ndim) - 1], operation)
