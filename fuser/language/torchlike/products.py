"""Torch's products. A float32 operand beside a 16-bit one is rounded to that type.

So `(q @ k.mT).softmax(-1) @ v` works, although a product's result is float32.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.naming import as_shorthand
from fuser.ir.graph.operations import Alias, function_of
from fuser.ir.graph.records import Node
from fuser.ir.graph.reductions import check_factors, contraction
from fuser.language import ops
from fuser.language.handles import Tensor, node_of, tensor_of
from fuser.language.operators import nodes_of
from fuser.language.torchlike.pointwise import scaled, times
from fuser.language.torchlike.shapes import repeat_interleave, unsqueeze
from fuser.language.torchlike.table import converted, listed, shown, translate_all, translates
from fuser.language.translations import TRACINGS

_PRODUCT = {"is_product": True, "has_own_type": True}


def _before_widening(node: Node) -> Node | None:
    """The same values in 16 bits, if the tensor is a view of a cast from those."""
    if function_of(node) == "cast" and node.producers and node.dtype is torch.float32:
        return node.producers[0] if node.producers[0].dtype in HALF_TYPES else None
    if isinstance(node.operation, Alias) and (narrow := _before_widening(node.producers[0])):
        operation = node.operation.reading({node.producers[0]: narrow})
        return node.graph.add(operation, node.visible(), narrow.dtype, f"{narrow.name}_view")
    return None


def _factors(operation: str, operands: Sequence[Tensor]) -> tuple[list[Node], torch.dtype]:
    """The operands as they enter a product, and the type that torch gives its result."""
    graph = nodes_of(operands, operation)[0].graph
    nodes = [node_of(converted(x, x.dtype)) for x in operands]
    if halves := [node.dtype for node in nodes if node.dtype in HALF_TYPES]:
        return nodes, halves[0]
    narrow = [node for node in map(_before_widening, nodes) if node is not None]
    if len(narrow) == len(nodes) == 2 and narrow[0].dtype is narrow[1].dtype:
        return narrow, torch.float32  # as in q.float() @ k.float().mT, which loses nothing by it
    if graph not in TRACINGS and operation != "einsum":
        check_factors(operation, *nodes)
    return nodes, nodes[0].dtype


def _contracted(operation: str, x: Tensor, other: Tensor, depth_from_end: int) -> Tensor:
    (a, b), dtype = _factors(operation, [x, other])
    depth = max(b.ndim - depth_from_end, 0)
    product = as_shorthand(a.graph, operation, lambda: contraction(a, b, depth, operation))
    return shown(tensor_of(product), dtype)


@translates("matmul", "linalg_matmul", **_PRODUCT)
def matmul(x: Tensor, other: Tensor) -> Tensor:
    return _contracted("matmul", x, other, 2)


@translates("linear", **_PRODUCT)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _contracted("linear", x, weight, 1)
    return product if bias is None else shown(product + bias, product.dtype)


@translates("addmm", "baddbmm", **_PRODUCT)
def _addmm(x: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = matmul(mat1, mat2)
    result = scaled(product, alpha)
    if beta:  # else x is ignored, even its NaNs
        result = result + scaled(x, beta)
    return shown(result, product.dtype)


@translates("einsum", **_PRODUCT)
def _einsum(equation: str, *operands: Any) -> Tensor:
    nodes, dtype = _factors("einsum", listed(operands))
    result = ops.einsum(equation, *map(tensor_of, nodes))
    return shown(result, dtype)


@translates("dot", "vdot", has_own_type=True)
def _dot(x: Tensor, tensor: Tensor) -> Tensor:
    if x.ndim != 1 or tensor.ndim != 1:
        raise DefinitionError(f"dot takes vectors, not {x.ndim} and {tensor.ndim} dimensions.")
    return _einsum("i,i", x, tensor)


@translates("scaled_dot_product_attention", **_PRODUCT)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A row that sees no key gives 0."""
    if dropout_p:
        raise DefinitionError("Attention in a fusion takes no dropout_p. fuser.attention does.")
    if enable_gqa:
        key, value = (
            shown(repeat_interleave(x, query.size(-3) // x.size(-3), -3), x.dtype)
            for x in (key, value)
        )
    if scale is None:
        depth = query.size(-1)
        scale = (
            depth**-0.5 if isinstance(depth, int | torch.SymInt) else ops.size(query, -1) ** -0.5
        )
    s = times(_contracted("linear", query, key, 1), scale)
    if attn_mask is not None:
        is_boolean = attn_mask.dtype is torch.bool
        s = ops.where(attn_mask, s, -math.inf) if is_boolean else s + attn_mask
    if is_causal:
        s = ops.where(ops.iota(s, -1) <= ops.iota(s, -2), s, -math.inf)
    return matmul(ops.softmax(s, -1), value)


translate_all(
    {"mm bmm": lambda x, mat2: matmul(x, mat2), "mv": lambda x, vec: matmul(x, vec)}, **_PRODUCT
)
translate_all(
    {
        "outer": lambda x, vec2: unsqueeze(x, 1) * vec2,
        "linalg_vecdot": lambda x, y, dim=-1: ops.sum(x * y, dim),
    }
)
