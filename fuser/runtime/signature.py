"""The size class of a launch: what its code may assume, so that other lengths compile nothing."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from fuser.codegen.interface import Placement, Quantity, Signature
from fuser.ir.graph.axes import Kind
from fuser.ir.graph.operations import Extent, Iota, dimensions_in_memory, is_extent, is_scalar
from fuser.ir.graph.records import Graph, Node
from fuser.ir.index.bounds import TAME
from fuser.ir.index.expr import MAX_EXTENT, Var
from fuser.runtime.arguments import symbol_values
from fuser.scheduler.call import VECTOR_BYTES, Layout

_TILE_ROWS = 256
_TILE_ELEMENTS = 2**16
_LENGTHS = (2**20, TAME, MAX_EXTENT)  # the bounds that prove that arithmetic on indices cannot wrap


def signature_of(graph: Graph, layouts: Sequence[Layout], exact: Collection[int]) -> Signature:
    """`layouts` holds the inputs', then the outputs'. `exact` lists the symbols given by value."""
    arguments = list(zip([*graph.inputs, *graph.outputs], layouts, strict=True))
    vectors: dict[Var, int] = {}  # divisibility only matters where elements are adjacent
    for tensor, layout in arguments:
        for dimension, stride in zip(dimensions_in_memory(tensor), layout.strides, strict=True):
            for symbol in dimension.extent.variables if stride == 1 else ():
                vectors[symbol] = max(vectors.get(symbol, 1), _vector(tensor))
    has_indices = any(isinstance(t.operation, Iota | Extent) for t in graph.live.order)
    lengths = _LENGTHS if has_indices else (MAX_EXTENT,)
    extents = []
    for place, symbol in enumerate(s for s in graph.symbols if s not in graph.bindings):
        number, dim = graph.symbols[symbol]
        size = layouts[number].shape[dim]
        if size == 0 or place in exact:
            extents.append(Quantity(value=size))
        else:
            multiple = math.gcd(size, vectors.get(symbol, 1))
            at_most = next((most for most in lengths if size <= most), MAX_EXTENT)
            extents.append(Quantity(multiple=multiple, at_most=at_most))
    placements = [
        None if is_scalar(t) or is_extent(t) else _placement(t, layout) for t, layout in arguments
    ]
    if _longest_sum(graph, layouts) >= 2**30:  # its counter can pass 32 bits where no offset does
        placements = [each and replace(each, is_wide=True) for each in placements]
    return Signature(tuple(extents), tuple(placements))


def _longest_sum(graph: Graph, layouts: Sequence[Layout]) -> int:
    sizes = symbol_values(graph, [layout.shape for layout in layouts])
    return max(
        math.prod(d.extent.evaluate(sizes) for d in t.space.dimensions if d.kind is Kind.Reduction)
        for t in graph.live.order
    )


def span(layout: Layout) -> int:
    """The number of elements from the first to the last."""
    steps = zip(layout.shape, layout.strides, strict=True)
    return 0 if 0 in layout.shape else 1 + sum((size - 1) * stride for size, stride in steps)


def _vector(tensor: Node) -> int:
    return VECTOR_BYTES // tensor.dtype.itemsize


def _placement(tensor: Node, layout: Layout) -> Placement:
    # A stride is exact where it follows from the fixed extents of a dense tensor.
    exact = {0, 1}
    for stride, dim in sorted((stride, dim) for dim, stride in enumerate(layout.strides)):
        if stride in exact and (size := dimensions_in_memory(tensor)[dim].extent.value):
            exact.add(stride * size)
    multiple = math.gcd(_vector(tensor), *(s for s in layout.strides if s not in exact))
    strides = tuple(
        Quantity(value=stride) if stride in exact else Quantity(multiple=multiple)
        for stride in layout.strides
    )
    overhang = _TILE_ROWS * sum(sorted(layout.strides)[:2]) + _TILE_ELEMENTS
    is_wide = max([span(layout) + overhang, *layout.strides]) >= 2**31
    return Placement(strides, layout.alignment, is_wide)
