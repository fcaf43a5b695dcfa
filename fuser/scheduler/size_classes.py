"""The one call that stands for all of about its size, so that they share one search."""

from __future__ import annotations

import math
from dataclasses import replace

from fuser.ir.graph.operations import Slice
from fuser.ir.graph.records import Graph, Node
from fuser.ir.index.expr import MAX_EXTENT, Expr, Var
from fuser.scheduler.call import VECTOR_BYTES, Call, Layout, layout_of

_EXACT = 32  # extents up to this are classes of their own
_CLASSES_BITS = 2  # four for each doubling
_STEP = 64  # the usual one of a long reduction's loop


class SizeClasses:
    def __init__(self, graph: Graph) -> None:
        related = {symbol for extent in _related_extents(graph) for symbol in extent.variables}
        kept = {s for x in graph.outputs for extent in _extents(x) for s in extent.variables}
        self.is_free, self.is_reduced = (
            [[_is_symbol(x) and x.atom not in tied for x in _extents(t)] for t in graph.inputs]
            for tied in (related, related | kept)
        )
        self.dtypes = [tensor.dtype for tensor in graph.inputs]

    def typical(self, call: Call) -> Call:
        """Each symbolic extent that can change on its own is at the top of its class."""
        return replace(call, inputs=tuple(map(_typical, call.inputs, self.is_free)))

    def in_whole_steps(self, call: Call) -> Call:
        """Each extent that only reductions have is rounded up, as far as no kernel can tell.

        So a decoding loop, whose keys grow by one, seldom prices its kernels again.
        """
        dims = [pair for x in call.inputs for pair in zip(x.shape, x.strides, strict=True)]
        finely_strided = {size for size, stride in dims if stride % VECTOR_BYTES}

        def rounded(size: int) -> int:
            step = _STEP if size > 4 * _STEP else _STEP // 4
            top = -(-size // step) * step
            return top - math.gcd(size, _STEP) % _STEP if size in finely_strided else top

        inputs = []
        for layout, is_reduced, dtype in zip(
            call.inputs, self.is_reduced, self.dtypes, strict=True
        ):
            pairs = zip(layout.shape, is_reduced, strict=True)
            shape = tuple(rounded(n) if reduced and n > 2 * _STEP else n for n, reduced in pairs)
            if shape != layout.shape:
                layout = layout_of(shape, _strides_for(shape, layout), layout.alignment, dtype)
            inputs.append(layout)
        return replace(call, inputs=tuple(inputs))


def _extents(tensor: Node) -> list[Expr]:
    return [tensor.graph.resolve(dimension.extent) for dimension in tensor.visible()]


def _strides_for(shape: tuple[int, ...], old: Layout) -> list[int]:
    """A dimension that lay just past the end of another still does."""
    strides, moved = list(old.strides), dict[int, int]()
    for dim in sorted(range(len(shape)), key=strides.__getitem__):
        strides[dim] = moved.get(strides[dim], strides[dim])
        if shape[dim] > 1:
            moved[old.strides[dim] * old.shape[dim]] = strides[dim] * shape[dim]
    return strides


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
