"""A segment: some of a fusion's tensors, copied out as a fusion of their own.

A cut must not change the result. A 16-bit tensor is computed in float32 and rounded only by a
cast, an output or a product, so for any other reader it crosses the cut in float32.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import torch

from fuser.ir.graph.arguments import add_extent, add_input, add_output
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.extents import is_like_a_length
from fuser.ir.graph.naming import main_operations
from fuser.ir.graph.operations import (
    Alias,
    Collected,
    Copy,
    Extent,
    Input,
    Passed,
    Slice,
    View,
    function_of,
)
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.segments import (
    Ragged,
    Spans,
    is_joined,
    joined,
    ragged_of,
    segments_of,
)
from fuser.ir.index.expr import MAX_EXTENT, Expr, Var, variable
from fuser.scheduler.kinds import is_alias, is_product, is_reduction, rank_of, root_of
from fuser.scheduler.unpadded import packing_of, stored_dimensions


class Value(NamedTuple):
    """A tensor of the whole fusion as it lies in memory between two kernels."""

    tensor: Node
    is_unrounded: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.is_unrounded else self.tensor.dtype


def _is_cast(tensor: Node) -> bool:
    return function_of(tensor) == "cast"


def is_rounded(tensor: Node) -> bool:
    """Whether its type holds the value that it is computed with."""
    while isinstance(tensor.operation, Alias) or is_joined(tensor):
        tensor = tensor.producers[0]
    return tensor.dtype not in HALF_TYPES or tensor.is_input or _is_cast(tensor)


def needs_unrounded(reader: Node, operand: Node) -> bool:
    if is_rounded(root := root_of(operand)):
        return False
    if isinstance(reader.operation, Alias):
        return any(needs_unrounded(later, operand) for later in reader.consumers)
    keeps_type = _is_cast(reader) or isinstance(reader.operation, Copy)
    return not (is_product(reader) or (keeps_type and reader.dtype == root.dtype))


@dataclass(frozen=True)
class Segment:
    graph: Graph
    key: Hashable  # equal for segments of the same maths, whatever their names
    inputs: tuple[Value, ...]
    lengths: tuple[Expr, ...]  # of further inputs, which are extents
    outputs: tuple[Value, ...]


def cut_out(tensors: Sequence[Node], outputs: Sequence[Value], given: Collection[Node]) -> Segment:
    """The segment that computes these tensors, listed producers first.

    An alias that they read is copied along, unless it is among the `given`.
    """
    return _Copier(tensors, outputs, given).segment(outputs)


class _Copier:
    def __init__(
        self, tensors: Sequence[Node], outputs: Sequence[Value], given: Collection[Node]
    ) -> None:
        self.graph, self.inside, self.given = Graph(), set(tensors), given
        self.order: dict[Value, None] = {}  # all that is copied, producers first
        self.include(tensors)
        for output in outputs:
            self.include_spans(output.tensor)
        self.inputs = [value for value in self.order if self.is_given(value.tensor)]
        # Unless a view relates them, extents are independent, and each gets a plain symbol.
        self.relates_extents = any(
            isinstance(tensor.operation, View | Slice) and not self.is_given(tensor)
            for tensor, _ in self.order
        )
        self.symbols: dict[Expr, Var] = {}
        self.has_inputs = False
        self.aliases: dict[Hashable, Node] = {}
        self.copies: dict[Value, Node] = {}

    def include(self, tensors: Sequence[Node]) -> None:
        for tensor in tensors:
            for use in tensor.operation.uses:
                self.visit(self.read_by(tensor, use.tensor))
            self.order[Value(tensor)] = None

    def include_spans(self, stored: Node) -> None:
        if ragged := packing_of(stored):
            needed = [ragged.spans.start.producers[1], *ragged.spans]
            self.inside.update(needed)
            self.include(needed)

    def packing(self, stored: Node) -> Ragged | None:
        ragged = packing_of(stored)
        return ragged and ragged._replace(
            spans=Spans(*(self.copies[Value(x)] for x in ragged.spans))
        )

    def is_given(self, tensor: Node) -> bool:
        return tensor not in self.inside and (tensor in self.given or not is_alias(tensor))

    def read_by(self, reader: Node, operand: Node) -> Value:
        is_outside = root_of(operand) not in self.inside
        return Value(operand, is_outside and needs_unrounded(reader, operand))

    def visit(self, value: Value) -> None:
        if value not in self.order:
            if not self.is_given(value.tensor):
                self.visit(Value(value.tensor.producers[0], value.is_unrounded))
            else:
                self.include_spans(value.tensor)
            self.order[value] = None

    def extent(self, extent: Expr, is_a_length: bool = True) -> Expr:
        """Only a length may become a symbol, as that is taken to be positive."""
        if self.relates_extents or not (is_a_length or extent in self.symbols):
            known = sorted(extent.variables, key=lambda symbol: symbol.name)
            return extent.substitute({old: self.symbol(old.expr) for old in known})
        if not extent.terms:
            return extent
        is_new = self.has_inputs and extent not in self.symbols  # so it may keep its whole tiles
        unit = math.gcd(extent.constant, *(scale for _, scale in extent.terms)) if is_new else 1
        return self.symbol(extent // unit) * unit

    def symbol(self, extent: Expr) -> Expr:
        fresh = variable(f"size{len(self.symbols)}", MAX_EXTENT + 1)
        return self.symbols.setdefault(extent, fresh).expr

    def segment(self, outputs: Sequence[Value]) -> Segment:
        for value in self.inputs:
            tensor = value.tensor
            passed = (
                tensor.operation.passed if isinstance(tensor.operation, Input) else Passed.Tensor
            )
            extents = [self.extent(dimension.extent) for dimension in stored_dimensions(tensor)]
            self.copies[value] = add_input(
                self.graph, extents, value.dtype, self.free(tensor.name), passed
            )
        self.has_inputs = True
        for value in self.order:
            if value not in self.copies:
                self.copies[value] = self.copy(value)
            elif ragged := self.packing(value.tensor):
                self.copies[value] = segments_of(self.copies[value], ragged)
        for tensor, is_unrounded in outputs:
            result = self.copies[Value(tensor)]
            dtype = torch.float32 if is_unrounded else tensor.dtype
            ragged = self.packing(tensor)
            if is_joined(result) and result.dtype != dtype:
                result, ragged = result.producers[0], ragged_of(result)
            result = result if result.dtype == dtype else pointwise("cast", result, dtype=dtype)
            add_output(self.graph, joined(result, ragged) if ragged else result)
        whole = outputs[0].tensor.graph
        self.copy_constraints(whole)
        self.graph.name = _name(whole, self.graph)
        lengths = [old for old, new in self.symbols.items() if new not in self.graph.symbols]
        for old in lengths:
            add_extent(self.graph, self.free("length"), self.symbols[old].expr)
        self.graph.limits = {
            self.symbols[old.expr]: most
            for old, most in whole.limits.items()
            if old.expr in self.symbols
        }
        key = _structure(self.graph)
        return Segment(self.graph, key, tuple(self.inputs), tuple(lengths), tuple(outputs))

    def free(self, name: str) -> str:
        while name in self.graph.by_name:
            name += "_"
        return name

    def copy(self, value: Value) -> Node:
        tensor, operation = value.tensor, value.tensor.operation

        def operand(use: Use) -> Use:
            if is_alias(tensor):
                return Use(self.copies[Value(use.tensor, value.is_unrounded)], use.dims)
            source = self.copies[self.read_by(tensor, use.tensor)]
            if is_product(tensor) and source.dtype != use.tensor.dtype:
                source = pointwise("cast", source, dtype=use.tensor.dtype)
            return Use(source, use.dims)

        operands = tuple(operand(x) if isinstance(x, Use) else x for x in operation.operands)
        operation = replace(operation, operands=operands)
        if isinstance(operation, Slice):
            operation = replace(operation, start=self.extent(operation.start))
        if isinstance(operation, Extent):
            known = tensor.graph.resolve(operation.extent)
            operation = replace(operation, extent=self.extent(known, is_like_a_length(known)))
        dimensions = [replace(d, extent=self.extent(d.extent)) for d in tensor.space.dimensions]
        dtype = operation.uses[0].tensor.dtype if hasattr(operation, "label") else tensor.dtype
        if isinstance(operation, Collected) and operation.uses[0].tensor.is_input:  # the table
            return operation.uses[0].tensor
        if type(operation) is Alias:  # loops pass between the readers of one alias, not of two
            (use,) = operation.uses
            key = use.tensor, use.dims, len(dimensions)
            if key not in self.aliases:
                self.aliases[key] = self.graph.add(operation, dimensions, dtype, tensor.name)
            return self.aliases[key]
        copy = self.graph.add(operation, dimensions, dtype, tensor.name)
        copy.origin, copy.is_named = tensor.origin, tensor.is_named
        return copy

    def copy_constraints(self, whole: Graph) -> None:
        def is_used(extent: Expr) -> bool:
            parts = [s.expr for s in extent.variables] if self.relates_extents else [extent]
            return all(part in self.symbols or not part.terms for part in parts)

        for a, b, context in whole.constraints:
            if is_used(a := whole.resolve(a)) and is_used(b := whole.resolve(b)):
                self.graph.constraints.append((self.extent(a), self.extent(b), context))


def _name(whole: Graph, part: Graph) -> str:
    """It ends in what the part stores last, if that tells it from others: block_softmax_max."""
    last, ending = part.outputs[-1], None
    for tensor in part.live.order:
        if is_reduction(tensor) and not is_product(tensor) and rank_of(last) <= rank_of(tensor):
            word = tensor.name.rpartition("_")[2]  # which tells sum2 from sum
            ending = word if word.startswith(function_of(tensor)) else function_of(tensor)
    if whole.name and last.is_named:
        return f"{whole.name}_{last.name}"
    ending = last.name if last.is_named else ending
    words = [word for word in main_operations(part) if not (ending or "").startswith(word)]
    return "_".join(filter(None, [whole.name, *words, ending]))


def _structure(graph: Graph) -> Hashable:
    numbers = {tensor: number for number, tensor in enumerate(graph.by_name.values())}

    def described(tensor: Node) -> tuple[object, ...]:
        operation = tensor.operation
        operands = tuple(
            (numbers[x.tensor], x.dims) if isinstance(x, Use) else repr(x)
            for x in operation.operands
        )
        options = tuple(getattr(operation, field.name) for field in fields(operation)[1:])
        return type(operation), operands, options, tensor.dtype, tensor.space.dimensions

    constraints = tuple((a, b) for a, b, _ in graph.constraints)
    return tuple(map(described, numbers)), tuple(map(numbers.get, graph.outputs)), constraints
