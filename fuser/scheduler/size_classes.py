"""The one call that stands for all of about its size, so that they share one search for cuts."""

from __future__ import annotations

from dataclasses import replace

from fuser.ir.graph.operations import Slice
from fuser.ir.graph.records import Graph
from fuser.ir.index.expr import MAX_EXTENT, Expr, Var
from fuser.scheduler.call import Call, Layout

_EXACT = 32  # extents up to this are classes of their own
_CLASSES_BITS = 2  # four for each doubling


class SizeClasses:
    def __init__(self, graph: Graph) -> None:
        related = {symbol for extent in _related_extents(graph) for symbol in extent.variables}
        self.is_free = [
            [_is_symbol(x) and x.atom not in related for x in map(graph.resolve, extents)]
            for extents in ([d.extent for d in tensor.visible()] for tensor in graph.inputs)
        ]

    def typical(self, call: Call) -> Call:
        """Each symbolic extent that can change on its own is at the top of its class."""
        return replace(call, inputs=tuple(map(_typical, call.inputs, self.is_free)))


def _is_symbol(extent: Expr) -> bool:
    return isinstance(extent.atom, Var)


def _related_extents(graph: Graph) -> list[Expr]:
    """Those that must fit each other by more than being equal."""
    found: list[Expr] = []
    for a, b, _ in graph.constraints:
        found += [] if _is_symbol(a) and _is_symbol(b) else [a, b]
    for tensor in graph.live.order:
        if isinstance(cut := tensor.operation, Slice):
            found += [cut.start, tensor.visible()[cut.dim].extent]
    return list(map(graph.resolve, found))


def _typical(layout: Layout, is_free: list[bool]) -> Layout:
    pairs = zip(layout.shape, is_free, strict=True)
    shape = tuple(_top(size) if free else size for size, free in pairs)
    if not any(free and size > _EXACT for size, free in zip(shape, is_free, strict=True)):
        return layout
    strides = list(layout.strides)
    dims = sorted((dim for dim in range(len(shape)) if strides[dim]), key=strides.__getitem__)
    dims.sort(key=lambda dim: shape[dim] == 1)
    span = strides[dims[0]] if dims else 0
    for dim in dims:
        strides[dim], span = span, span * max(shape[dim], 1)
    return Layout(shape, tuple(strides), layout.alignment)


def _top(size: int) -> int:
    if size <= _EXACT:
        return size
    unit = 1 << (size - 1).bit_length() - 1 - _CLASSES_BITS
    return min(-(-size // unit) * unit, MAX_EXTENT)
