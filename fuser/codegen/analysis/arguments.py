"""The kernel's view of its arguments: extents and strides as far as the signature fixes them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from fuser.codegen import interface
from fuser.codegen.interface import NeedsExactExtents, Parameter, Quantity, Signature, Variable
from fuser.codegen.kernel_ir import C_TYPES, Buffer
from fuser.codegen.names import Names
from fuser.ir.graph.axes import Axis, Space
from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.naming import identifier
from fuser.ir.graph.operations import is_extent, is_scatter
from fuser.ir.graph.records import Graph, Node
from fuser.ir.index.data import is_data
from fuser.ir.index.expr import (
    MAX_EXTENT,
    ONE,
    UNBOUNDED,
    ZERO,
    Expr,
    Maximum,
    Quotient,
    Var,
    expr,
    variable,
)

_MOST_RECIPROCALS = 16  # as the room for parameters is small
_SMALL_BOUND = 4096  # an extent bounded by this can size a buffer without being known exactly


@dataclass(frozen=True, eq=False)
class KnownSpace(Space):
    """A tensor's space in terms of the kernel's variables."""

    known: Mapping[Var, Expr] = field(default_factory=dict)
    _extents: dict[Axis, Expr] = field(default_factory=dict)

    def extent(self, axis: Axis) -> Expr:
        if axis not in self._extents:
            self._extents[axis] = super().extent(axis).substitute(self.known)
        return self._extents[axis]


@dataclass(frozen=True)
class GlobalTensor:
    argument: int
    buffer: Buffer
    strides: tuple[Expr, ...]


def _scalar_type(dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        return "float"
    return "long long" if dtype is torch.int64 else "int"


class Arguments:
    def __init__(self, graph: Graph, signature: Signature, names: Names) -> None:
        self.names = names
        self.variables: list[Variable] = []
        self.parameters: dict[str, tuple[str, Parameter]] = {}  # by name: C type and meaning
        self.globals: dict[Node, GlobalTensor] = {}
        self.scalars: dict[Node, str] = {}
        self.wide: set[Buffer] = set()
        self.cleared: list[int] = []  # the outputs that must start as zeros
        self._symbol_of: dict[Var, int] = {}
        self._reciprocals: dict[Expr, str] = {}
        self._spaces: dict[Node, KnownSpace] = {}

        self.known: dict[Var, Expr] = {}
        free = [symbol for symbol in graph.symbols if symbol not in graph.bindings]
        for place, (symbol, quantity) in enumerate(zip(free, signature.extents, strict=True)):
            argument, dim = graph.symbols[symbol]
            most = min(graph.limits.get(symbol, MAX_EXTENT), quantity.at_most)
            found = self._extent(graph.inputs[argument], argument, dim, quantity, most)
            self.known[symbol] = found
            self._symbol_of |= dict.fromkeys(found.variables, place)
        self.known |= {s: value.substitute(self.known) for s, value in graph.bindings.items()}

        tensors = [*graph.inputs, *graph.outputs]
        for argument, (tensor, placed) in enumerate(zip(tensors, signature.arguments, strict=True)):
            if is_extent(tensor):
                continue
            name = names.fresh(tensor.name)
            if placed is None:
                self.scalars[tensor] = name
                self.parameters[name] = (
                    _scalar_type(tensor.dtype),
                    interface.Scalar(argument, tensor.dtype),
                )
                continue
            buffer = Buffer(name, tensor.dtype, MemoryType.Global, label=tensor.name)
            buffer.alignment = placed.alignment
            strides = tuple(
                self._stride(tensor, argument, dim, stride, placed.is_wide)
                for dim, stride in enumerate(placed.strides)
            )
            if is_scatter(tensor):
                self.cleared.append(argument)
            else:
                given = dict(zip(tensor.visible_dims(), strides, strict=True))
                strides = tuple(given.get(d, ZERO) for d in range(len(tensor.space.dimensions)))
            self.globals[tensor] = GlobalTensor(argument, buffer, strides)
            if placed.is_wide:
                self.wide.add(buffer)
            const = "const " if tensor.is_input else ""
            pointer = f"{const}{C_TYPES[tensor.dtype]}* __restrict__"
            self.parameters[name] = pointer, interface.Pointer(argument)

    @property
    def is_wide(self) -> bool:
        """Whether any argument needs 64-bit offsets. Then all have them."""
        return any(argument.buffer in self.wide for argument in self.globals.values())

    def _extent(self, tensor: Node, argument: int, dim: int, extent: Quantity, most: int) -> Expr:
        if extent.value is not None:
            return expr(extent.value)
        name, unit = self._name(tensor, f"size{dim}", extent.multiple), extent.multiple
        return self._pass(Variable(name, argument, dim, is_stride=False, divisor=unit), 1, most)

    def _stride(
        self, tensor: Node, argument: int, dim: int, stride: Quantity, is_wide: bool
    ) -> Expr:
        if stride.value is not None:
            return expr(stride.value)
        name, unit = self._name(tensor, f"stride{dim}", stride.multiple), stride.multiple
        most = UNBOUNDED if is_wide else 2**31 - 1
        return self._pass(Variable(name, argument, dim, is_stride=True, divisor=unit), 0, most)

    def _name(self, tensor: Node, what: str, unit: int) -> str:
        name = f"{identifier(tensor.name)}_{what}"
        return self.names.fresh(f"{name}_by{unit}" if unit > 1 else name)

    def _pass(self, source: Variable, least: int, most: int) -> Expr:
        """A parameter that counts in units, so that the index algebra sees what divides it."""
        units, is_wide = (
            variable(source.name, most // source.divisor + 1, least).expr,
            most >= 2**31,
        )
        self.variables.append(source)
        kind = "long long" if is_wide else "int"
        self.parameters[source.name] = kind, interface.Integer(units, is_wide)
        return units * source.divisor

    def space(self, tensor: Node) -> KnownSpace:
        if tensor not in self._spaces:
            space = tensor.space
            self._spaces[tensor] = KnownSpace(space.dimensions, space.unreduced, self.known)
        return self._spaces[tensor]

    def constant(self, extent: Expr, or_bound: bool = False) -> int:
        """The value of an extent that must be known when compiling, or else a small bound."""
        if extent.value is not None or (or_bound and extent.high <= _SMALL_BOUND):
            return extent.high
        raise NeedsExactExtents(frozenset(self._symbol_of[v] for v in extent.variables))

    def reciprocal(self, divisor: Expr) -> str | None:
        """A parameter with 2^63 over the divisor, rounded up, if only the host knows that."""
        passed = {variable.name for variable in self.variables}
        is_known = not is_data(divisor) and all(v.name in passed for v in divisor.variables)
        has_room = len(self._reciprocals) < _MOST_RECIPROCALS
        if divisor.terms and is_known and has_room and divisor not in self._reciprocals:
            name = self._reciprocals[divisor] = self.names.fresh("reciprocal")
            value = Quotient(expr(2**63 - 1), Maximum(divisor, ONE).expr).expr + 1
            self.parameters[name] = "u64", interface.Integer(value, is_wide=True)
        return self._reciprocals.get(divisor)

    def workspace(
        self,
        label: str,
        dtype: torch.dtype,
        size: Expr,
        zeroed: bool = False,
        is_left_zeroed: bool = False,
        holds: str = "",
    ) -> Buffer:
        buffer = Buffer(self.names.fresh(label), dtype, MemoryType.Global, label=label)
        meaning = interface.Workspace(size * dtype.itemsize, zeroed, is_left_zeroed, holds)
        self.parameters[buffer.name] = f"{C_TYPES[dtype]}*", meaning
        self.wide.add(buffer)
        return buffer
