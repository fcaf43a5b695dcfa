"""A fusion: a graph of tensors, what is known of their extents, and the schedule so far."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from fuser.errors import DefinitionError
from fuser.ir.axes import Dimension, Kind, Space
from fuser.ir.enums import MemoryType
from fuser.ir.expr import MAX_EXTENT, Expr, Var, expr, variable
from fuser.ir.graph import Graph
from fuser.ir.operations import Alias, Copy, Input, Operation, Use
from fuser.ir.printing import describe_extent, describe_fusion
from fuser.ir.tensor import Tensor

MAX_RANK = 12
MAX_TENSORS = 20_000
HALF_TYPES = (torch.float16, torch.bfloat16)
FLOAT_TYPES = (*HALF_TYPES, torch.float32)
DTYPES = (*FLOAT_TYPES, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)


def check_dtype(dtype: object) -> None:
    if dtype not in DTYPES:
        raise DefinitionError(
            f"{dtype} is not a supported type. Choose one of: {', '.join(map(str, DTYPES))}."
        )


class Fusion:
    """A graph of tensor operations, compiled as a whole. The `with` is optional.

    A profiler shows its kernels under its name, or else under those of its main operations.
    """

    def __init__(self, name: str | None = None) -> None:
        if not (name is None or (isinstance(name, str) and name)):
            raise DefinitionError(f"A fusion's name is a non-empty string, not {name!r}.")
        self.name = name
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self._by_name: dict[str, Tensor] = {}
        self._numbers: dict[str, int] = {}  # the last that each label was given to make it free
        self._shorthand = ""  # the one that is being expanded
        self._graph: Graph | None = None
        self._readers: dict[Tensor, list[Tensor]] = {}  # all that ever read each tensor
        self._symbols: dict[Var, tuple[int, int]] = {}  # the input and dimension that set each
        self._bindings: dict[Var, Expr] = {}  # symbols found equal to something else
        self._stand_ins: set[Var] = set()  # the symbols that others were bound to
        self._mentions: dict[Var, list[Tensor]] = {}  # the tensors whose extents use each symbol
        self._respaced: list[tuple[Tensor, Space]] = []  # to undo the definition under way
        self._constraints: list[tuple[Expr, Expr, str]] = []  # equalities left to the call
        self._limits: dict[Var, int] = {}  # upper bounds that the schedule relies on
        self._calls: list[str] = []  # the primitives applied, as Python

    def __enter__(self) -> Fusion:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def input(
        self, shape: Sequence[int | None], dtype: torch.dtype, name: str | None = None
    ) -> Tensor:
        """A tensor argument. An extent of None takes any value; an extent of 1 broadcasts."""
        if not isinstance(shape, Sequence) or not all(
            size is None or (type(size) is int and 0 <= size <= MAX_EXTENT) for size in shape
        ):
            raise DefinitionError(
                f"An input's shape is a list of None and integers from 0 to {MAX_EXTENT}, "
                f"not {shape!r}."
            )
        symbols = {
            dim: variable(f"size{len(self.inputs)}_{dim}", MAX_EXTENT + 1)
            for dim, size in enumerate(shape)
            if size is None
        }
        extents = [symbols[d].expr if size is None else expr(size) for d, size in enumerate(shape)]
        tensor = self._add_input(Input(()), extents, dtype, name)
        self._symbols |= {symbol: (len(self.inputs) - 1, dim) for dim, symbol in symbols.items()}
        return tensor

    def scalar(self, dtype: torch.dtype, name: str | None = None) -> Tensor:
        """An argument given as a Python number. A new value compiles nothing."""
        return self._add_input(Input((), is_scalar=True), [], dtype, name)

    def output(self, tensor: Tensor) -> None:
        """Make a tensor a result of the call."""
        if not isinstance(tensor, Tensor) or tensor.fusion is not self:
            raise DefinitionError(f"An output must be a tensor of this fusion, not {tensor!r}.")
        if tensor.is_input or tensor in self.outputs:  # results are always new tensors
            tensor = self._add(Copy((tensor._use(),)), tensor._visible(), tensor.dtype, "copy")
        tensor._memory = MemoryType.Global
        self.outputs.append(tensor)
        self._graph = None

    @property
    def tensors(self) -> list[Tensor]:
        """Every tensor, producers first."""
        return Graph([*self.inputs, *self._by_name.values()]).order

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._by_name:
            known = ", ".join(list(self._by_name)[:40])
            raise DefinitionError(f"The fusion has no tensor named {name!r}. It has: {known}.")
        return self._by_name[name]

    def copy(self) -> Fusion:
        """An independent fusion with the same maths, names and schedule."""
        twin = Fusion()
        vars(twin).update(_snapshot(self), _graph=None, _readers={}, _respaced=[])
        twins = {tensor: copy.copy(tensor) for tensor in self._by_name.values()}
        for tensor in twins.values():
            vars(tensor).update(_snapshot(tensor), fusion=twin)
            twin._redefine(tensor, _with_operands_replaced(tensor._operation, twins))
        twin._by_name = {tensor.name: tensor for tensor in twins.values()}
        twin._mentions = {
            symbol: [twins[tensor] for tensor in tensors if tensor in twins]
            for symbol, tensors in self._mentions.items()
        }
        twin.inputs = [twins[tensor] for tensor in self.inputs]
        twin.outputs = [twins[tensor] for tensor in self.outputs]
        return twin

    def __str__(self) -> str:
        return describe_fusion(self)

    def __repr__(self) -> str:
        return f"<Fusion {self.name or 'without a name'}, {len(self._by_name)} tensors>"

    def _repr_svg_(self) -> str:
        from fuser.ir.pictures import fusion_picture

        return fusion_picture(self)

    # ---- For the compiler ----

    @property
    def _live(self) -> Graph:
        if self._graph is None:
            self._graph = Graph(self.outputs or self._by_name.values())
        return self._graph

    @property
    def _schedule_text(self) -> str:
        lines = "".join(f"    {call}\n" for call in self._calls or ["pass"])
        return f"import fuser\n\n\ndef schedule(fusion):\n{lines}"

    def _add(
        self, operation: Operation, dimensions: Iterable[Dimension], dtype: torch.dtype, label: str
    ) -> Tensor:
        """A new tensor, named `label` if that is free and else numbered."""
        space = Space(tuple(replace(d, extent=self._resolve(d.extent)) for d in dimensions))
        if len(space.dimensions) > MAX_RANK:
            raise DefinitionError(
                f"A tensor may have {MAX_RANK} dimensions, not {len(space.dimensions)}."
            )
        if len(self._by_name) >= MAX_TENSORS:
            raise DefinitionError(f"A fusion may have {MAX_TENSORS} tensors. Cut it in parts.")
        is_inside = self._shorthand and not isinstance(operation, Alias)
        name = self._free_name(f"{self._shorthand}_{label}" if is_inside else label)
        tensor = self._by_name[name] = Tensor(self, name, dtype, space, operation)
        tensor._origin = self._shorthand
        for symbol in frozenset().union(*(d.extent.variables for d in space.dimensions)):
            self._mentions.setdefault(symbol, []).append(tensor)
        self._redefine(tensor, operation)
        return tensor

    def _add_input(
        self, operation: Input, extents: list[Expr], dtype: torch.dtype, name: str | None
    ) -> Tensor:
        check_dtype(dtype)
        if name is not None:
            self._claim(name)
        dimensions = [
            Dimension(e, Kind.Broadcast if e.value == 1 else Kind.Iteration) for e in extents
        ]
        tensor = self._add(operation, dimensions, dtype, name or f"in{len(self.inputs)}")
        tensor._memory, tensor._is_named = MemoryType.Global, name is not None
        self.inputs.append(tensor)
        return tensor

    def _free_name(self, label: str) -> str:
        name = label
        while name in self._by_name:
            self._numbers[label] = self._numbers.get(label, 1) + 1
            name = f"{label}{self._numbers[label]}"
        return name

    def _rename(self, tensor: Tensor, name: str) -> None:
        self._by_name[name] = self._by_name.pop(tensor.name)
        tensor.name = name

    def _claim(self, name: str) -> None:
        """Free a name for the user. A tensor that we had given it to gets another."""
        if not isinstance(name, str) or not name:
            raise DefinitionError(f"A tensor's name is a non-empty string, not {name!r}.")
        if name in self._by_name:
            if self._by_name[name]._is_named or self._calls:
                raise DefinitionError(f"The fusion already has a tensor named {name!r}.")
            self._rename(self._by_name[name], self._free_name(name))

    def _redefine(self, tensor: Tensor, operation: Operation) -> None:
        tensor._operation, self._graph = operation, None
        for use in operation.uses:
            self._readers.setdefault(use.tensor, []).append(tensor)

    def _readers_of(self, tensor: Tensor) -> Iterator[Tensor]:
        """Unlike its consumers, these need no new graph after a rewrite, and some may be unused."""
        for reader in dict.fromkeys(self._readers.get(tensor, ())):
            if self._by_name.get(reader.name) is reader and tensor in reader.producers:
                yield reader

    def _set_outputs(self, outputs: Iterable[Tensor]) -> None:
        self.outputs, self._graph = list(outputs), None

    def _drop_unused(self, candidates: Iterable[Tensor]) -> None:
        """Forget tensors that a rewrite has cut off from the outputs, and what reads them."""
        dead = {t for t in candidates if t not in self._live.consumers and not t.is_input}
        for tensor in self.tensors:
            if tensor in dead or not dead.isdisjoint(tensor.producers):
                dead.add(self._by_name.pop(tensor.name))

    def _resolve(self, extent: Expr) -> Expr:
        bound = {s: self._bindings[s] for s in extent.variables if s in self._bindings}
        return extent.substitute(bound) if bound else extent

    def _equate(self, a: Expr, b: Expr, context: str) -> None:
        """Require two extents to be equal: now if they are numbers, else at the call."""
        a, b = self._resolve(a), self._resolve(b)
        if a == b:
            return
        if (a - b).value is not None:
            shown = f"{describe_extent(self, a)} and {describe_extent(self, b)}"
            raise DefinitionError(f"{context}: the extents {shown} differ.")
        for old, new in sorted([(a, b), (b, a)], key=lambda pair: pair[0].key, reverse=True):
            if isinstance(symbol := old.atom, Var) and symbol not in new.variables:
                self._bind(symbol, new)
                return
        if not any((a, b) == known[:2] for known in self._constraints):
            self._constraints.append((a, b, context))

    def _bind(self, symbol: Var, value: Expr) -> None:
        change = {symbol: value}
        if symbol in self._stand_ins:
            self._bindings = {s: extent.substitute(change) for s, extent in self._bindings.items()}
        self._bindings = self._bindings | change  # a new one, as `_defining` may keep the old
        self._stand_ins |= value.variables
        mentions = self._mentions.get(symbol, [])
        for tensor in mentions:
            self._respaced.append((tensor, tensor._space))
            tensor._substitute(change)
        for other in value.variables:
            self._mentions.setdefault(other, []).extend(mentions)

    @contextmanager
    def _defining(self) -> Iterator[None]:
        """If the block raises, forget the tensors that it added and the extents that it equated."""
        bindings, tensors = self._bindings, len(self._by_name)
        constraints, respaced = len(self._constraints), len(self._respaced)
        try:
            yield
        except BaseException:
            for tensor, space in reversed(self._respaced[respaced:]):
                tensor._space = space
            del self._constraints[constraints:], self._respaced[respaced:]
            while len(self._by_name) > tensors:
                self._by_name.popitem()
            self._bindings, self._graph = bindings, None
            raise

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Undo every change to the fusion and its schedule if the block raises."""
        saved = [(owner, _snapshot(owner)) for owner in (self, *self._by_name.values())]
        try:
            yield
        except BaseException:
            for owner, state in saved:
                vars(owner).update(state)
            self._graph = None
            raise


def _snapshot(owner: object) -> dict[str, Any]:
    return {
        name: value.copy() if isinstance(value, list | dict | set) else value
        for name, value in vars(owner).items()
    }


def _with_operands_replaced(operation: Operation, others: dict[Tensor, Tensor]) -> Operation:
    return replace(
        operation,
        operands=tuple(
            Use(others.get(x.tensor, x.tensor), x.dims) if isinstance(x, Use) else x
            for x in operation.operands
        ),
    )
