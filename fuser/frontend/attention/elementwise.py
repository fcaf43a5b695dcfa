"""A mod's fusion, written for one score, as operations on all the scores: torch's vmap.

The rows that a mod reads from its tensors are short, so each of their elements becomes a tensor of
its own, and the attention's fusion gets nothing but gathers and pointwise operations:

    (chosen[i] == j).any()      becomes      (chosen[i, 0] == j) | (chosen[i, 1] == j)

A long reduction stays one, over a new dimension in front of the scores'.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fuser.ir.graph.functions import FUNCTIONS
from fuser.ir.graph.operations import (
    Detached,
    Extent,
    Gather,
    Iota,
    Pointwise,
    Reduce,
    Slice,
    View,
)
from fuser.ir.graph.order import Order
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.sources import constant, counting, extent_value
from fuser.ir.index.expr import expr
from fuser.language import ops
from fuser.language.handles import Tensor, node_of, tensor_of
from fuser.language.torchlike.table import converted

_MOST_TERMS = 32  # of a reduction that is written out
_FOLDED = frozenset({"add", "sub", "mul", "floor_divide", "remainder", "lt", "ge", "cast"})

Element = Any  # a tensor of the attention's fusion, or an integer that is known already
Index = tuple[Element, ...]


def for_every_score(result: Node, inputs: Sequence[Tensor]) -> Tensor:
    """`result` has one element, and `inputs` stand for those of its fusion."""
    elements = _Elements(dict(zip(result.graph.inputs, inputs, strict=True)))
    for node in Order([result]).order:  # producers first, so that a long chain is no deep recursion
        if not node.ndim:
            elements.at(node, ())
    return elements.as_tensor(elements.at(result, (0,) * result.ndim), result.dtype)


class _Elements:
    def __init__(self, inputs: dict[Node, Tensor]) -> None:
        self.inputs = inputs
        first = next(iter(inputs.values()))
        self.graph, self.rank = node_of(first).graph, first.ndim  # the scores'
        self.known: dict[tuple[Node, Index], Element] = {}
        self.constants: dict[tuple[int, torch.dtype], Tensor] = {}

    def as_tensor(self, x: Element, dtype: torch.dtype) -> Tensor:
        if isinstance(x, Tensor):
            return x
        if (x, dtype) not in self.constants:
            self.constants[x, dtype] = tensor_of(constant(self.graph, x, dtype))
        return self.constants[x, dtype]

    def at(self, node: Node, index: Index) -> Element:
        if (node, index) not in self.known:
            self.known[node, index] = self.compute(node, index)
        return self.known[node, index]

    def operand(self, use: Any, index: Sequence[Element]) -> Element:
        return self.at(use.tensor, tuple(_own_index(use, index))) if isinstance(use, Use) else use

    def compute(self, node: Node, index: Index) -> Element:
        if node.is_input:
            positions = [self.as_tensor(x, torch.int32) for x in index]
            return ops.gather(self.inputs[node], positions) if index else self.inputs[node]
        match operation := node.operation:
            case Iota(dim=dim):
                return index[dim]
            case Extent():
                return self.extent(node, operation)
            case Pointwise():
                return self.pointwise(node, operation, index)
            case Reduce():
                return self.reduced(node, operation, index)
            case Gather():
                return self.gathered(node, index)
            case Detached():
                value = self.operand(operation.uses[0], index)
                return ops.detach(value) if isinstance(value, Tensor) else value
        return self.at(node.producers[0], _rearranged(node, index))

    def extent(self, node: Node, operation: Extent) -> Element:
        extent = node.graph.resolve(operation.extent)
        if extent.value is not None:
            return extent.value
        places = {symbol: node.graph.symbols[symbol] for symbol in extent.variables}
        actual = {
            symbol: expr(self.inputs[node.graph.inputs[number]].shape[dim])
            for symbol, (number, dim) in places.items()
        }
        return tensor_of(extent_value(self.graph, extent.substitute(actual)))

    def pointwise(self, node: Node, operation: Pointwise, index: Index) -> Element:
        function, given = operation.function, operation.operands
        if function == "where" and isinstance(test := self.operand(given[0], index), int):
            chosen = self.operand(given[1] if test else given[2], index)  # as of a cat's parts
            if isinstance(chosen, Tensor) and chosen.dtype is node.dtype:
                return chosen
            function, operands = "cast", [chosen]
        else:
            operands = [self.operand(x, index) for x in given]
        if not any(isinstance(x, Tensor) for x in operands):
            if (number := _folded(function, operands, node.dtype)) is not None:
                return number
            if function == "cast":
                return tensor_of(constant(self.graph, operands[0], node.dtype))
            operands = [
                self.as_tensor(x, use.tensor.dtype) if isinstance(use, Use) else x
                for use, x in zip(given, operands, strict=True)
            ]
        return ops.pointwise(function, *operands, dtype=node.dtype)

    def gathered(self, node: Node, index: Index) -> Element:
        use, *others = node.operation.uses
        table, found, tests = use.tensor, _own_index(use, index), []
        dims = [dim for dim, place in enumerate(use.dims) if place is None]
        for dim, other in zip(dims, others, strict=True):
            found[dim] = position = self.operand(other, index)
            if not table.is_input:  # the gather of an input does this itself
                tests += [position >= 0, position < table.shape[dim]]
        if any(test is False for test in tests):
            return self.as_tensor(0, node.dtype)
        value = self.at(table, tuple(found))
        for test in tests:
            if test is not True:
                value = ops.pointwise("where", test, value, 0, dtype=node.dtype)
        return value

    def reduced(self, node: Node, operation: Reduce, index: Index) -> Element:
        dimensions, kept = node.space.dimensions, node.visible_dims()
        extents = {
            dim: each.extent.constant for dim, each in enumerate(dimensions) if dim not in kept
        }

        def term(inner: Sequence[Element]) -> Tensor:
            places = dict(zip([*kept, *extents], [*index, *inner], strict=True))
            whole = [places[dim] for dim in range(len(dimensions))]
            factors = [
                self.as_tensor(self.operand(x, whole), x.tensor.dtype) for x in operation.uses
            ]
            if len(factors) == 2:
                return ops.pointwise("mul", *factors, dtype=node.dtype)
            return converted(factors[0], node.dtype)

        is_maximum = operation.function == "max"
        if 0 < math.prod(extents.values()) <= _MOST_TERMS:
            terms = map(term, itertools.product(*map(range, extents.values())))
            return functools.reduce(ops.maximum if is_maximum else ops.add, terms)
        rank = max([self.rank, *(x.ndim for x in index if isinstance(x, Tensor))]) + len(extents)
        inner = [
            tensor_of(counting(self.graph, expr(extent), dim, rank))
            for dim, extent in enumerate(extents.values())
        ]
        whole = term(inner)
        for dim, position in enumerate(inner):
            if whole.ndim < rank or whole.shape[dim] == 1:  # it is the same all along
                whole = ops.where(position >= 0, whole, whole)
        return (ops.max if is_maximum else ops.sum)(whole, range(len(inner)))


def _folded(function: str, operands: list[Element], dtype: torch.dtype) -> int | None:
    """The arithmetic that gives positions in a row, where it surely does not wrap."""
    is_small = all(isinstance(x, int) and abs(x) < 2**15 for x in operands)
    is_wide = dtype in (torch.int32, torch.int64, torch.bool)
    if not (function in _FOLDED and is_small and is_wide):
        return None
    if function in ("floor_divide", "remainder") and operands[1] <= 0:
        return None
    on_indices = FUNCTIONS[function].on_indices
    assert on_indices is not None
    value = on_indices(*(expr(int(x)) for x in operands)).constant
    return bool(value) if dtype is torch.bool else value


def _own_index(use: Use, index: Sequence[Element]) -> list[Element]:
    """An operand's index, with 0 where it is broadcast or runs along none of its user's."""
    return [
        0 if place is None or extent == 1 else index[place]
        for place, extent in zip(use.dims, use.tensor.shape, strict=True)
    ]


def _rearranged(alias: Node, index: Index) -> Index:
    """Where an alias finds its element."""
    operation, source = alias.operation, alias.producers[0]
    found = _own_index(operation.uses[0], index)
    if isinstance(operation, Slice):
        found[operation.dim] = index[operation.dim] * operation.step + operation.start.constant
    for sources, results in operation.groups if isinstance(operation, View) else ():
        flat: Element = 0
        for dim in results:
            flat = flat * alias.shape[dim] + index[dim]
        for dim in reversed(sources[1:]):
            flat, found[dim] = flat // source.shape[dim], flat % source.shape[dim]
        found[sources[0]] = flat
    return tuple(found)
