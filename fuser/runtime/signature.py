"""The size class of a launch: what its code may assume, so that other lengths compile nothing."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from fuser.codegen.interface import Placement, Quantity, Signature
from fuser.ir.axes import Kind
from fuser.ir.expr import Var
from fuser.ir.fusion import Fusion
from fuser.ir.tensor import Tensor
from fuser.runtime.arguments import is_scalar
from fuser.scheduler.call import Layout
from fuser.scheduler.plan import VECTOR_BYTES

_TILE_ROWS = 256
_TILE_ELEMENTS = 2**16


def signature_of(fusion: Fusion, layouts: Sequence[Layout], exact: Collection[int]) -> Signature:
    """`layouts` holds the inputs', then the outputs'. `exact` lists the symbols given by value."""
    arguments = list(zip([*fusion.inputs, *fusion.outputs], layouts, strict=True))
    vectors: dict[Var, int] = {}  # divisibility only matters where elements are adjacent
    for tensor, layout in arguments:
        for dimension, stride in zip(tensor._visible(), layout.strides, strict=True):
            for symbol in dimension.extent.variables if stride == 1 else ():
                vectors[symbol] = max(vectors.get(symbol, 1), _vector(tensor))
    extents = []
    for place, symbol in enumerate(s for s in fusion._symbols if s not in fusion._bindings):
        number, dim = fusion._symbols[symbol]
        size = layouts[number].shape[dim]
        if size == 0 or place in exact:
            extents.append(Quantity(value=size))
        else:
            extents.append(Quantity(multiple=math.gcd(size, vectors.get(symbol, 1))))
    placements = [None if is_scalar(t) else _placement(t, layout) for t, layout in arguments]
    if _longest_sum(fusion, layouts) >= 2**30:  # its counter can pass 32 bits where no offset does
        placements = [each and replace(each, is_wide=True) for each in placements]
    return Signature(tuple(extents), tuple(placements))


def _longest_sum(fusion: Fusion, layouts: Sequence[Layout]) -> int:
    sizes = {symbol.name: layouts[i].shape[dim] for symbol, (i, dim) in fusion._symbols.items()}
    return max(
        math.prod(d.extent.evaluate(sizes) for d in t._space.dimensions if d.kind is Kind.Reduction)
        for t in fusion._live.order
    )


def span(layout: Layout) -> int:
    """The number of elements from the first to the last."""
    steps = zip(layout.shape, layout.strides, strict=True)
    return 0 if 0 in layout.shape else 1 + sum((size - 1) * stride for size, stride in steps)


def _vector(tensor: Tensor) -> int:
    return VECTOR_BYTES // tensor.dtype.itemsize


def _placement(tensor: Tensor, layout: Layout) -> Placement:
    # A stride is exact where it follows from the fixed extents of a dense tensor.
    exact = {0, 1}
    for stride, dim in sorted((stride, dim) for dim, stride in enumerate(layout.strides)):
        if stride in exact and (size := tensor._visible()[dim].extent.value):
            exact.add(stride * size)
    multiple = math.gcd(_vector(tensor), *(s for s in layout.strides if s not in exact))
    strides = tuple(
        Quantity(value=stride) if stride in exact else Quantity(multiple=multiple)
        for stride in layout.strides
    )
    overhang = _TILE_ROWS * sum(sorted(layout.strides)[:2]) + _TILE_ELEMENTS
    is_wide = max([span(layout) + overhang, *layout.strides]) >= 2**31
    return Placement(strides, layout.alignment, is_wide)
