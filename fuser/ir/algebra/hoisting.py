"""Moving a row's scale out of a sum, so that the sum need not wait for it.

    sum_k cast(x[k] * r * w[k]) * b[k]   becomes   r * sum_k cast(x[k] * w[k]) * b[k]

where r comes from a reduction, as in RMSNorm. Both reductions can then share one pass over x.
The cast then rounds a value that the user never rounded, which may leave the type's range. So only
a hand schedule does this, whose author knows the values.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.errors import ScheduleError
from fuser.ir.algebra.linearity import DIVISIONS, is_linear_in
from fuser.ir.graph.axes import Kind
from fuser.ir.graph.editing import become, twin_of
from fuser.ir.graph.operations import Pointwise, Reduce
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.relations import frozen_count

Dims = tuple[int | None, ...]  # for each dimension of a tensor, the sum's that it runs along
Factor = tuple[str, Use]  # "mul" or "div", and by what


def _seen_from_sum(use: Use, dims: Dims) -> Dims:
    return tuple(None if dim is None else dims[dim] for dim in use.dims)


def _is_late_row(use: Use, dims: Dims, summed: set[int]) -> bool:
    pairs = zip(_seen_from_sum(use, dims), use.tensor.visible(), strict=True)
    sources = (use.tensor, *use.tensor.graph.live.ancestors(use.tensor))
    return any(isinstance(source.operation, Reduce) for source in sources) and all(
        dim not in summed or dimension.kind is Kind.Broadcast for dim, dimension in pairs
    )


def _unscaled(
    tensor: Node, dims: Dims, summed: set[int], tried: set[tuple[Node, Dims]]
) -> tuple[Node, Factor] | None:
    """The tensor without one factor that is constant along the sum, and that factor."""
    operation = tensor.operation
    function = operation.function if isinstance(operation, Pointwise) else ""
    if tensor.reduces or function == "where" or (tensor, dims) in tried:
        return None
    tried.add((tensor, dims))
    for place, use in enumerate(operation.operands):
        if not isinstance(use, Use) or not is_linear_in(tensor, use):
            continue
        if function and use.tensor.shape != tensor.shape:
            continue
        other = operation.operands[place - 1]
        if other is not use and isinstance(other, Use) and _is_late_row(other, dims, summed):
            if use.tensor.dtype == tensor.dtype:
                return use.tensor, (function, Use(other.tensor, _seen_from_sum(other, dims)))
        elif found := _unscaled(use.tensor, _seen_from_sum(use, dims), summed, tried):
            twin = twin_of(tensor, "unscaled")
            operands = tuple(Use(found[0], x.dims) if x is use else x for x in operation.operands)  # type: ignore[union-attr]
            tensor.graph.redefine(twin, replace(operation, operands=operands))
            return twin, found[1]
    return None


def hoist_scale(tensor: Node) -> Node:
    operation, graph = tensor.operation, tensor.graph
    if not isinstance(operation, Reduce) or operation.function == "max" or operation.rescale:
        raise ScheduleError(f"Cannot hoist a scale out of {tensor.name}: it is not a plain sum.")
    if not graph.outputs or tensor.absent or any(map(frozen_count, graph.live.order)):
        raise ScheduleError(
            "Hoist a scale after marking the outputs, and before rfactor and inlining."
        )
    visible, before = tensor.visible_dims(), list(graph.live.order)
    summed = set(range(len(tensor.space.dimensions))) - set(visible)
    for use in operation.terms:
        if found := _unscaled(use.tensor, use.dims, summed, set()):
            core, (function, row) = found
            inner = twin_of(tensor, "unscaled")
            operands = tuple(Use(core, use.dims) if x is use else x for x in operation.operands)
            graph.redefine(inner, replace(operation, operands=operands))
            dims = tuple(visible.index(dim) if dim in visible else None for dim in row.dims)
            # A sum of no terms is 0, although its scale is then NaN.
            scaling = "div_unless_zero" if function in DIVISIONS else "mul_unless_zero"
            become(tensor, Pointwise((inner.as_operand(), Use(row.tensor, dims)), scaling))
            graph.drop_unused(before)
            return inner
    raise ScheduleError(
        f"Cannot hoist a scale out of {tensor.name}: no operand is multiplied or divided by the "
        "result of a reduction that is constant along the sum."
    )
