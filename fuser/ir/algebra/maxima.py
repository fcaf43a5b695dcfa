"""Reductions that follow from a row's maximum, and so need no pass of their own.

    max(x - m)        becomes   max(x) - m,     where m is at least max(x)
    any(x != -inf)    becomes   max(x) != -inf

Both give the same bits. The first is in a softmax of scores whose maximum was taken off already,
and the second in torch's softmax for rows that may see nothing.
"""

from __future__ import annotations

import math

import torch

from fuser.ir.algebra.rearranging import arranged, cast_operand, composed, looked_through
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.editing import become
from fuser.ir.graph.operations import Alias, Pointwise, function_of
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.reshaping import broadcast_of
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.graph.sources import extent_value
from fuser.ir.index.expr import product_of

_DEEPEST = 8  # maxima of two, between a shift and the row's own maximum


def reuse_maxima(graph: Graph) -> None:
    tops = [tensor for tensor in graph.live.order if function_of(tensor) == "max"]
    by_source: dict[Node, list[Node]] = {}
    for top in tops:
        by_source.setdefault(_plain(top.operation.uses[0]).tensor, []).append(top)
    for tensor in tops:
        terms = _plain(tensor.operation.uses[0])
        if value := _shifted(tensor, terms, by_source) or _sees_any(tensor, terms, by_source):
            kept = tensor.visible_dims()
            dims = tuple(kept.index(dim) if dim in kept else None for dim in range(value.ndim))
            become(tensor, Alias((Use(value, dims),), "squeeze"))


def _plain(use: Use) -> Use:
    """From behind rearrangements, and the casts that change no value."""
    use = looked_through(use)
    while use.tensor.dtype is torch.float32 and (operand := cast_operand(use)):
        if not operand.tensor.dtype.is_floating_point:
            break
        use = operand
    return use


def _operands(use: Use) -> list[Use]:
    return [_plain(composed(operand, use.dims)) for operand in use.tensor.operation.uses]


def _maximum_of(x: Use, tensor: Node, by_source: dict[Node, list[Node]]) -> Node | None:
    """The graph's maximum of x, over the dimensions that this tensor reduces."""
    for top in by_source.get(x.tensor, ()):
        is_alike = function_of(top) == "max" and top.space.dimensions == tensor.space.dimensions
        if is_alike and _plain(top.operation.uses[0]).dims == x.dims:
            return top
    return None


def _in_full_rank(top: Node) -> Node:
    kept = top.visible_dims()
    return broadcast_of(top, [dim not in kept for dim in range(len(top.space.dimensions))])


def _shifted(tensor: Node, terms: Use, by_source: dict[Node, list[Node]]) -> Node | None:
    if function_of(terms.tensor) != "sub" or len(operands := _operands(terms)) < 2:
        return None
    (x, shift), dimensions, kept = operands, tensor.space.dimensions, tensor.visible_dims()
    top = _maximum_of(x, tensor, by_source)
    if top is None or not tensor.dtype.is_floating_point or not varying_dims(shift) <= {*kept}:
        return None
    if not _is_at_least(shift, looked_through(Use(top, tuple(kept))), _DEEPEST):
        return None
    amount = arranged(shift, range(len(dimensions)))
    value = pointwise("sub", _in_full_rank(top), amount, dtype=tensor.dtype)
    count = product_of(d.extent for dim, d in enumerate(dimensions) if dim not in kept)
    if count.low > 0:
        return value
    return pointwise(
        "where", pointwise("gt", extent_value(tensor.graph, count), 0), value, -math.inf
    )


def _is_at_least(shift: Use, top: Use, depth: int) -> bool:
    if (shift.tensor, shift.dims) == (top.tensor, top.dims):
        return True
    is_greater = function_of(shift.tensor) == "maximum" and depth > 0
    return is_greater and any(_is_at_least(x, top, depth - 1) for x in _operands(shift))


def _sees_any(tensor: Node, terms: Use, by_source: dict[Node, list[Node]]) -> Node | None:
    comparison = "ne"
    if function_of(terms.tensor) == "not":
        comparison, (terms,) = "eq", _operands(terms)
    match terms.tensor.operation:
        case Pointwise((Use(), float(number)), function) if function == comparison:
            top = _maximum_of(_operands(terms)[0], tensor, by_source)
            if top is not None and top.dtype.is_floating_point and number == -math.inf:
                return pointwise("ne", _in_full_rank(top), -math.inf)
    return None
