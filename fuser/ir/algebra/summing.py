"""Writing reductions in the forms that tensor cores can take, or that read less."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import torch

from fuser.ir.algebra.rearranging import aligned, cast_operand, composed, looked_through, rearranges
from fuser.ir.algebra.reindexing.sources import is_product, sides_of
from fuser.ir.graph.axes import Dim, Dimension, Kind, Space
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.editing import become
from fuser.ir.graph.operations import Alias, Pointwise, Reduce, function_of
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.index.expr import product_of

_FEWEST = 8  # terms of a sum that is worth storing for another

Sides = tuple[set[int], set[int]]  # a product's rows and its columns


def find_products(graph: Graph) -> None:
    """sum(a * b) of 16-bit values becomes a product, if it is shaped like a matmul."""
    for tensor in [t for t in graph.live.order if function_of(t) == "sum"]:
        terms = looked_through(tensor.operation.uses[0])
        if function_of(terms.tensor) != "mul" or len(terms.tensor.operation.uses) < 2:
            continue
        a, b = (_unwidened(composed(use, terms.dims)) for use in terms.tensor.operation.uses)
        is_pair = a.tensor.dtype is b.tensor.dtype in HALF_TYPES
        if not (is_pair and is_rounded(a.tensor) and is_rounded(b.tensor)):
            continue
        dimensions, left, right = tensor.space.dimensions, varying_dims(a), varying_dims(b)
        if not (tensor.reduced_dims() <= left & right and left - right and right - left):
            continue
        operation = Reduce((aligned(a, len(dimensions)), aligned(b, len(dimensions))), "product")
        if tensor.dtype is torch.float32:
            graph.redefine(tensor, operation)
        else:  # a cast would round it
            product = graph.add(operation, dimensions, torch.float32, "product")
            become(tensor, Pointwise((product.as_operand(), 1.0), "mul"))


def _unwidened(use: Use) -> Use:
    use = looked_through(use)
    return (cast_operand(use) if use.tensor.dtype is torch.float32 else None) or use


def behind_views(tensor: Node) -> Node:
    while isinstance(tensor.operation, Alias):
        tensor = tensor.producers[0]
    return tensor


def is_rounded(tensor: Node) -> bool:
    """Whether its values have 16 bits or fewer, so that a product's rounding changes nothing."""
    tensor = behind_views(tensor)
    is_cast = tensor.is_input or function_of(tensor) == "cast"
    return tensor.dtype.itemsize == 1 or (tensor.dtype in HALF_TYPES and is_cast)


def join_short_sums(graph: Graph) -> None:
    """A sum of sums that are too short to be worth storing becomes one, of all their terms."""
    for total in [t for t in graph.live.order if function_of(t) == "sum"]:
        source = total.producers[0]
        while rearranges(source) and len(source.consumers) == 1:
            source = source.producers[0]
        is_own = function_of(source) == "sum" and len(source.consumers) == 1
        if not is_own or source.is_output or source.dtype is not total.dtype or _is_long(source):
            continue
        use, dimensions = looked_through(total.operation.uses[0]), total.space.dimensions
        reduced = sorted(source.reduced_dims())
        places = dict(zip(source.visible_dims(), use.dims, strict=True))
        places |= {dim: place for place, dim in enumerate(reduced, len(dimensions))}
        dimensions += tuple(source.space.dimensions[dim] for dim in reduced)
        terms = composed(source.operation.uses[0], [places[dim] for dim in sorted(places)])
        _become(total, Reduce((aligned(terms, len(dimensions)),), "sum"), dimensions)


def _is_long(total: Node) -> bool:
    count = product_of(total.space.dimensions[dim].extent for dim in total.reduced_dims())
    return (count.value or _FEWEST) >= _FEWEST


def reuse_sums(graph: Graph) -> None:
    """A sum goes on from one of the same terms along fewer dimensions, if that is far smaller."""
    groups: dict[Hashable, list[Node]] = {}
    for tensor in (t for t in graph.live.order if function_of(t) == "sum"):
        terms = looked_through(tensor.operation.uses[0])
        extents = tuple(dimension.extent for dimension in tensor.space.dimensions)
        groups.setdefault((terms.tensor, terms.dims, extents, tensor.dtype), []).append(tensor)
    for sums in groups.values():
        sums.sort(key=lambda x: -len(x.reduced_dims()))
        for place, total in enumerate(sums):
            if part := next((x for x in sums[place + 1 :] if _is_part_of(x, total)), None):
                rest = tuple(total.space.dimensions[dim] for dim in part.visible_dims())
                _become(total, Reduce((part.as_operand(),), "sum"), rest)


def _is_part_of(part: Node, total: Node) -> bool:
    return part.reduced_dims() < total.reduced_dims() and _is_long(part)


def reduce_columns_first(graph: Graph) -> None:
    """A reduction over both the rows and the columns of a product becomes one over each."""
    sides: dict[Node, Sides] = {}
    for tensor in graph.live.order:
        use = next((use for use in tensor.operation.uses if use.tensor in sides), None)
        if is_product(tensor):
            sides[tensor] = sides_of(tensor)
        elif use is not None:
            rows, columns = (
                {d for n in s if (d := use.dims[n]) is not None} for s in sides[use.tensor]
            )
            if rearranges(tensor) or isinstance(tensor.operation, Pointwise):
                sides[tensor] = rows, columns
            elif rows & tensor.reduced_dims() and columns & tensor.reduced_dims():
                reduce_first(tensor, columns & tensor.reduced_dims())


def reduce_first(tensor: Node, dims: set[int]) -> None:
    dimensions, later = tensor.space.dimensions, tensor.reduced_dims() - dims
    kinds = (Kind.Broadcast if d.extent.value == 1 else Kind.Iteration for d in dimensions)
    first = [
        replace(dimension, kind=kind) if dim in later else dimension
        for dim, (dimension, kind) in enumerate(zip(dimensions, kinds, strict=True))
    ]
    inner = tensor.graph.add(tensor.operation, first, tensor.dtype, f"{tensor.name}_rows")
    inner.origin = tensor.origin
    rest = tuple(dimension for dim, dimension in enumerate(dimensions) if dim not in dims)
    _become(tensor, Reduce((inner.as_operand(),), function_of(tensor)), rest)


def _become(tensor: Node, operation: Reduce, dimensions: tuple[Dimension, ...]) -> None:
    tensor.space = Space(dimensions)
    tensor.set_axes(map(Dim, range(len(dimensions))))
    tensor.graph.redefine(tensor, operation)
