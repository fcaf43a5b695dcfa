"""A segment: some of a fusion's tensors, copied out as a fusion of their own.

A cut must not change the result. A 16-bit tensor is computed in float32 and rounded only by a
cast, an output or a product, so for any other reader it crosses the cut in float32.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import torch

from fuser.ir import ops
from fuser.ir.expr import MAX_EXTENT, Expr, Var, variable
from fuser.ir.fusion import HALF_TYPES, Fusion
from fuser.ir.operations import Copy, Extent, Input, Slice, Use, View, function_of
from fuser.ir.printing import main_operations
from fuser.ir.tensor import Tensor
from fuser.scheduler.kinds import is_alias, is_product, is_reduction, rank_of, root_of


class Value(NamedTuple):
    """A tensor of the whole fusion as it lies in memory between two kernels."""

    tensor: Tensor
    is_unrounded: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.is_unrounded else self.tensor.dtype


def _is_cast(tensor: Tensor) -> bool:
    return function_of(tensor) == "cast"


def needs_unrounded(reader: Tensor, operand: Tensor) -> bool:
    root = root_of(operand)
    if root.dtype not in HALF_TYPES or root.is_input or _is_cast(root):
        return False
    keeps_type = _is_cast(reader) or isinstance(reader._operation, Copy)
    return not (is_product(reader) or (keeps_type and reader.dtype == root.dtype))


@dataclass(frozen=True)
class Segment:
    fusion: Fusion
    key: Hashable  # equal for segments of the same maths, whatever their names
    inputs: tuple[Value, ...]
    lengths: tuple[Expr, ...]  # of further inputs, never read, that only give a symbol its value
    outputs: tuple[Value, ...]


def cut_out(
    tensors: Sequence[Tensor], outputs: Sequence[Value], given: Collection[Tensor]
) -> Segment:
    """The segment that computes these tensors, listed producers first.

    An alias that they read is copied along, unless it is among the `given`.
    """
    return _Copier(tensors, given).segment(outputs)


class _Copier:
    def __init__(self, tensors: Sequence[Tensor], given: Collection[Tensor]) -> None:
        self.fusion, self.inside, self.given = Fusion(), set(tensors), given
        self.order: dict[Value, None] = {}  # all that is copied, producers first
        for tensor in tensors:
            for use in tensor._operation.uses:
                self.visit(self.read_by(tensor, use.tensor))
            self.order[Value(tensor)] = None
        self.inputs = [value for value in self.order if self.is_given(value.tensor)]
        # Unless a view relates them, extents are independent, and each gets a plain symbol.
        self.relates_extents = any(
            isinstance(tensor._operation, View | Slice) and not self.is_given(tensor)
            for tensor, _ in self.order
        )
        self.symbols: dict[Expr, Var] = {}
        self.copies: dict[Value, Tensor] = {}

    def is_given(self, tensor: Tensor) -> bool:
        return tensor not in self.inside and (tensor in self.given or not is_alias(tensor))

    def read_by(self, reader: Tensor, operand: Tensor) -> Value:
        is_outside = root_of(operand) not in self.inside
        return Value(operand, is_outside and needs_unrounded(reader, operand))

    def visit(self, value: Value) -> None:
        if value not in self.order:
            if not self.is_given(value.tensor):
                self.visit(Value(value.tensor.producers[0], value.is_unrounded))
            self.order[value] = None

    def extent(self, extent: Expr) -> Expr:
        if self.relates_extents:
            known = sorted(extent.variables, key=lambda symbol: symbol.name)
            return extent.substitute({old: self.symbol(old.expr) for old in known})
        return self.symbol(extent) if extent.terms else extent

    def symbol(self, extent: Expr) -> Expr:
        fresh = variable(f"size{len(self.symbols)}", MAX_EXTENT + 1)
        return self.symbols.setdefault(extent, fresh).expr

    def segment(self, outputs: Sequence[Value]) -> Segment:
        for value in self.inputs:
            tensor = value.tensor
            operation = tensor._operation if isinstance(tensor._operation, Input) else Input(())
            extents = [self.extent(dimension.extent) for dimension in tensor._visible()]
            self.copies[value] = self.add_input(operation, extents, value.dtype, tensor.name)
        for value in self.order:
            if value not in self.copies:
                self.copies[value] = self.copy(value)
        for tensor, is_unrounded in outputs:
            result = self.copies[Value(tensor)]
            dtype = torch.float32 if is_unrounded else tensor.dtype
            self.fusion.output(result if result.dtype == dtype else ops.cast(result, dtype))
        whole = outputs[0].tensor.fusion
        self.copy_constraints(whole)
        self.fusion.name = _name(whole, self.fusion)
        lengths = [old for old, new in self.symbols.items() if new not in self.fusion._symbols]
        for old in lengths:
            self.add_input(Input(()), [self.symbols[old].expr], torch.uint8, "length")
        key = _structure(self.fusion)
        return Segment(self.fusion, key, tuple(self.inputs), tuple(lengths), tuple(outputs))

    def add_input(self, kind: Input, extents: list[Expr], dtype: torch.dtype, name: str) -> Tensor:
        while name in self.fusion._by_name:
            name += "_"
        for dim, extent in enumerate(extents):
            if isinstance(extent.atom, Var):
                self.fusion._symbols.setdefault(extent.atom, (len(self.fusion.inputs), dim))
        return self.fusion._add_input(kind, extents, dtype, name)

    def copy(self, value: Value) -> Tensor:
        tensor, operation = value.tensor, value.tensor._operation

        def operand(use: Use) -> Use:
            if is_alias(tensor):
                return Use(self.copies[Value(use.tensor, value.is_unrounded)], use.dims)
            source = self.copies[self.read_by(tensor, use.tensor)]
            if is_product(tensor) and source.dtype != use.tensor.dtype:
                source = ops.cast(source, use.tensor.dtype)
            return Use(source, use.dims)

        operands = tuple(operand(x) if isinstance(x, Use) else x for x in operation.operands)
        operation = replace(operation, operands=operands)
        if isinstance(operation, Slice):
            operation = replace(operation, start=self.extent(operation.start))
        if isinstance(operation, Extent):
            known = tensor.fusion._resolve(operation.extent)
            operation = replace(operation, extent=self.extent(known))
        dimensions = [replace(d, extent=self.extent(d.extent)) for d in tensor._space.dimensions]
        dtype = operation.uses[0].tensor.dtype if hasattr(operation, "label") else tensor.dtype
        copy = self.fusion._add(operation, dimensions, dtype, tensor.name)
        copy._origin, copy._is_named = tensor._origin, tensor._is_named
        return copy

    def copy_constraints(self, whole: Fusion) -> None:
        def is_used(extent: Expr) -> bool:
            parts = [s.expr for s in extent.variables] if self.relates_extents else [extent]
            return all(part in self.symbols or not part.terms for part in parts)

        for a, b, context in whole._constraints:
            if is_used(a := whole._resolve(a)) and is_used(b := whole._resolve(b)):
                self.fusion._constraints.append((self.extent(a), self.extent(b), context))


def _name(whole: Fusion, part: Fusion) -> str:
    """It ends in what the part stores last, if that tells it from others: block_softmax_max."""
    last, ending = part.outputs[-1], None
    for tensor in part._live.order:
        if is_reduction(tensor) and not is_product(tensor) and rank_of(last) <= rank_of(tensor):
            ending = function_of(tensor)
    if whole.name and last._is_named:
        return f"{whole.name}_{last.name}"
    ending = last.name if last._is_named else ending
    return "_".join(filter(None, dict.fromkeys([whole.name, *main_operations(part), ending])))


def _structure(fusion: Fusion) -> Hashable:
    numbers = {tensor: number for number, tensor in enumerate(fusion._by_name.values())}

    def described(tensor: Tensor) -> tuple[object, ...]:
        operation = tensor._operation
        operands = tuple(
            (numbers[x.tensor], x.dims) if isinstance(x, Use) else repr(x)
            for x in operation.operands
        )
        options = tuple(getattr(operation, field.name) for field in fields(operation)[1:])
        return type(operation), operands, options, tensor.dtype, tensor._space.dimensions

    constraints = tuple((a, b) for a, b, _ in fusion._constraints)
    return tuple(map(described, numbers)), tuple(map(numbers.get, fusion.outputs)), constraints
