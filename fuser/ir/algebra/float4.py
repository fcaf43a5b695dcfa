"""Products of FP4 factors as they lie in memory, for the MMAs that read them so.

    sum_k unpack(a)[k] * s[k // 16] * ...        sum_j a[j] * s[j // 8] * ...

In the second, the product of two pairs is the sum of their two products.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from fuser.ir.algebra.rearranging import arranged, looked_through, note_equal_extents
from fuser.ir.algebra.scales import depth_of
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.axes import Dimension
from fuser.ir.graph.editing import become
from fuser.ir.graph.gathering import gathered
from fuser.ir.graph.operations import Gather, Iota, Pointwise, Reduce, Slice, function_of
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.graph.sources import counting


def of_pairs(product: Node) -> Node | None:
    """The same sums as a new tensor, if both its scaled factors are unpacked along the depth."""
    operation, depth = product.operation, depth_of(product)
    if not isinstance(operation, Reduce) or depth is None or not operation.scales:
        return None
    a, b = (_packed(use, depth) for use in operation.terms)
    if not (a and b):
        return None
    dimensions, run = list(product.space.dimensions), operation.run // 2
    dimensions[depth] = replace(dimensions[depth], extent=_along(a, depth).extent)
    note_equal_extents(b, dimensions)
    block = pointwise("floor_divide", counting(product.graph, dimensions[depth].extent), run)
    first = pointwise("mul", block, operation.run)

    def of_each_pair(scale: Use) -> Use:
        scale = looked_through(scale)
        dim = scale.dims.index(depth)
        return Use(gathered(scale.tensor, {dim: first}, dim), scale.dims)

    uses = a, b, *map(of_each_pair, operation.scales)
    lined_up = tuple(arranged(use, range(len(dimensions))).as_operand() for use in uses)
    operation = replace(operation, operands=lined_up, run=run)
    return product.graph.add(operation, dimensions, torch.float32, f"{product.name}_pairs")


def take_place_of(product: Node, sums: Node) -> None:
    become(product, Pointwise((sums.as_operand(),), "cast"))


def _along(use: Use, dim: int) -> Dimension:
    return use.tensor.visible()[use.dims.index(dim)]


def _counts(use: Use, dim: int, function: str) -> bool:
    """Whether it is this function of the index along its user's dimension, and of 2."""
    use = looked_through(use)
    if function_of(use.tensor) != function or varying_dims(use) != {dim}:
        return False
    index, divisor = use.tensor.operation.operands
    is_index = isinstance(index, Use) and isinstance(looked_through(index).tensor.operation, Iota)
    return is_index and divisor == 2


def _packed(use: Use, dim: int, is_unpacked: bool = True) -> Use | None:
    """The pairs, through whatever picks among the other dimensions before or after unpacking."""
    use = looked_through(use)
    tensor, operation = use.tensor, use.tensor.operation
    if dim not in use.dims or not operation.uses:
        return None
    own, (table, *indices) = use.dims.index(dim), operation.uses
    if is_unpacked and function_of(tensor) == "unpack":
        found = _packed(table, own, False) if _counts(indices[0], own, "remainder") else None
        return found and Use(arranged(found, range(tensor.ndim)), use.dims)
    if not isinstance(operation, Gather | Slice):
        return None
    along = [index for index in indices if own in varying_dims(index)]
    if own in table.dims and not along:
        found = _packed(table.tensor.as_operand(), table.dims.index(own), is_unpacked)
        if found is None or (isinstance(operation, Slice) and operation.dim == own):
            return None
        table = Use(arranged(found, range(table.tensor.ndim)), table.dims)
    elif not is_unpacked and type(operation) is Gather and len(along) == 1:
        indexed = [place for place, to in enumerate(table.dims) if to is None]
        if own in table.dims or not _counts(along[0], own, "floor_divide"):
            return None
        place = indexed[indices.index(along[0])]
        indices.remove(along[0])
        table = Use(table.tensor, (*table.dims[:place], own, *table.dims[place + 1 :]))
        if tensor.visible()[own].extent != 2 * _along(table, own).extent:
            return None
        if not indices:
            return Use(arranged(table, range(tensor.ndim)), use.dims)
    else:
        return None
    dimensions = list(tensor.visible())
    dimensions[own] = _along(table, own)
    picked, name = replace(operation, operands=(table, *indices)), f"{table.tensor.name}_at"
    return Use(tensor.graph.add(picked, dimensions, table.tensor.dtype, name), use.dims)
