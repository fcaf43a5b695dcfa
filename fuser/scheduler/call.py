"""What a heuristic knows of a call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fuser.arch.targets import Target
from fuser.ir.graph.axes import Kind
from fuser.ir.graph.operations import Gather, Slice, View, dimensions_in_memory
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.segments import is_joined, usual_extents
from fuser.ir.index.expr import Expr, Var
from fuser.scheduler.config import FREE, Config
from fuser.scheduler.kinds import is_alias
from fuser.scheduler.unpadded import padding_of

VECTOR_BYTES = 16


@dataclass(frozen=True)
class Layout:
    """An input as the caller holds it. Strides are in elements; a scalar has no dimensions."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int  # of its address, in bytes; at most 16


SCALAR = Layout((), (), 16)


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape))]


def layout_of(
    shape: Sequence[int], strides: Sequence[int], address: int, dtype: torch.dtype
) -> Layout:
    """The layout in its normal form.

    The stride of a dimension of size 1 is never used, and torch leaves anything there. It becomes
    what a longer dimension would have, in whole vectors so that a tensor map accepts it.
    """
    if 0 in shape:
        strides, address = dense_strides(shape), 0
    normal, last = list(strides), len(shape) - 1
    spans = {dim: size * strides[dim] for dim, size in enumerate(shape) if size != 1}
    has_unit = any(strides[dim] == 1 for dim in spans)
    vector = VECTOR_BYTES // dtype.itemsize
    for dim in reversed(range(len(shape))):
        if dim in spans:
            continue
        if (not has_unit and dim >= last - 1) or (dim == last and strides[dim] == 1):
            normal[dim], has_unit = 1, True
        else:
            inner = [span for other, span in spans.items() if other > dim or dim == last]
            normal[dim] = -(-max([1, *inner]) // vector) * vector
    return Layout(tuple(shape), tuple(normal), math.gcd(address, VECTOR_BYTES))


def distinct_shape(layout: Layout) -> list[int]:
    """The shape without the repeats of an expanded dimension."""
    return [size if step else 1 for size, step in zip(layout.shape, layout.strides, strict=True)]


def distinct_elements(layout: Layout) -> int:
    return math.prod(distinct_shape(layout))


def extent_layout(extent: int) -> Layout:
    """Of an input that is an extent."""
    return Layout((extent,), (0,), 16)


@dataclass(frozen=True)
class Call:
    inputs: tuple[Layout, ...]
    target: Target
    processors: int
    wanted: Config = FREE  # of its kernel, by the user
    allows_tf32: bool = False

    def size(self, graph: Graph, extent: Expr) -> int:
        """The value in this call of one of the fusion's extents."""
        if extent.value is not None:
            return extent.value
        if isinstance(symbol := extent.atom, Var):
            number, dim = graph.symbols[symbol]
            return self.inputs[number].shape[dim]
        places = {symbol.name: graph.symbols[symbol] for symbol in extent.variables}
        return extent.evaluate({s: self.inputs[i].shape[dim] for s, (i, dim) in places.items()})

    def elements(self, tensor: Node) -> int:
        return math.prod(self.size(tensor.graph, d.extent) for d in dimensions_in_memory(tensor))

    def usual_sizes(self, tensor: Node) -> list[int]:
        """Of its logical dimensions. Along segments, it is their mean length."""
        return [self.size(tensor.graph, x) for x in usual_extents(tensor, padding_of(tensor))]

    def usual_elements(self, tensor: Node) -> int:
        if is_joined(tensor) or not padding_of(tensor):
            return self.elements(tensor)
        return math.prod(map(self.usual_sizes(tensor).__getitem__, tensor.visible_dims()))

    def elements_read(self, tensor: Node) -> int:
        """At most. Of a table or a pool, gathers and slices read no more than they give."""
        readers, whole = tensor.consumers, self.elements(tensor)
        if tensor.is_input:
            whole = distinct_elements(self.inputs[tensor.graph.inputs.index(tensor)])
        is_table = all(isinstance(x.operation, Gather | Slice) for x in readers)
        if tensor.is_output or not is_table or any(x.producers[0] is not tensor for x in readers):
            return whole
        return min(whole, sum(map(self.elements_read, readers)))

    def adjacent_dim(self, tensor: Node) -> int | None:
        """The dimension with the least stride, of an argument or of an alias of one."""
        operation = tensor.operation
        dims = [d for d, each in enumerate(tensor.visible()) if each.kind is Kind.Iteration]
        if tensor.is_input:
            strides = self.inputs[tensor.graph.inputs.index(tensor)].strides
            return min(reversed(dims), key=lambda dim: strides[dim] or math.inf, default=None)
        if not is_alias(tensor):
            return max(dims, default=None)
        dim = self.adjacent_dim(operation.uses[0].tensor)
        if dim is None or isinstance(operation, Slice):
            return dim
        if isinstance(operation, View):
            return next((new[-1] for old, new in operation.groups if dim in old), None)
        return operation.uses[0].dims[dim]
