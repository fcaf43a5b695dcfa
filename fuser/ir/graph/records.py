"""A graph and its nodes: plain records of the maths, and of the schedule so far.

Users hold handles to these (fuser/language), and the primitives are functions of them. Operations
count a node's logical dimensions, without reduced ones. Primitives count its current loop axes.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.axes import Axis, Dim, Dimension, Kind, Space, axis_name
from fuser.ir.graph.calls import Call
from fuser.ir.graph.enums import MemoryType, ParallelType
from fuser.ir.graph.layouts import Fragment, Storage, XorSwizzle
from fuser.ir.graph.order import Order
from fuser.ir.index.expr import Expr, Var

MAX_RANK = 12
MAX_TENSORS = 20_000

Number = bool | int | float


@dataclass(frozen=True, eq=False)
class Use:
    """Dimension d of `tensor.shape` runs along the user's dimension dims[d], or along none."""

    tensor: Node
    dims: tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Operation:
    """What defines a node. operations.py has the kinds."""

    operands: tuple[Use | Number, ...]

    @cached_property
    def uses(self) -> tuple[Use, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, Use))

    @cached_property
    def tensors(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(use.tensor for use in self.uses))

    def reading(self, others: Mapping[Node, Node]) -> Self:
        """The same operation, with these nodes in the place of some operands."""
        operands = tuple(
            Use(others.get(x.tensor, x.tensor), x.dims) if isinstance(x, Use) else x
            for x in self.operands
        )
        return replace(self, operands=operands)


@dataclass(frozen=True)
class Lists:
    """The tiles that a mask leaves something of along `dim`, for each tile of its other dimensions.

    Each list is a count, and then twice each tile's number, plus 1 if nothing in it is hidden.
    """

    input: int  # the number of the input that holds them
    dim: int
    tile: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Node:
    """One tensor."""

    graph: Graph
    name: str
    dtype: torch.dtype
    space: Space
    operation: Operation
    is_input: bool = False
    is_named: bool = False  # by the user
    origin: str = ""  # the function of fuser.ops that made it, if it is a notable one
    successor: Node | None = None  # of a Carried tensor: what it holds in the next step

    # The schedule.
    axes: tuple[Axis, ...] = ()
    absent: tuple[Axis, ...] = ()  # reduced already, by the tensor that rfactor made
    parallel: dict[Axis, ParallelType] = field(default_factory=dict)
    position: int = 0  # so many leading axes are its consumers' loops
    step: Axis | None = None  # the rolling loop in whose every step it takes a new value
    memory: MemoryType = MemoryType.Local
    storage: Storage = field(default_factory=Storage)
    swizzles: tuple[XorSwizzle, ...] = ()
    fragment: Fragment | None = None
    stages: int = 1
    pool: str = ""  # tiles of one pool take the same stages, one after the other
    role: str = ""
    evicts_first: bool = False  # what it loads is the first to leave the L2 cache
    pace: int = 0  # so many of its loads make a lap, in which all blocks keep together
    lags: bool = False
    runs_after: tuple[str, ...] = ()  # the names of tensors that it need not wait for, but does
    takes_turns: bool = False
    teams: int = 1
    lists: Lists | None = None  # of a mask's condition

    def __post_init__(self) -> None:
        self.axes = tuple(map(Dim, range(len(self.space.dimensions))))

    def visible_dims(self) -> list[int]:
        """The logical dimensions that consumers see."""
        return list(self.space.visible_dims)

    def reduced_dims(self) -> set[int]:
        """The others."""
        return set(range(len(self.space.dimensions))).difference(self.space.visible_dims)

    def visible(self) -> tuple[Dimension, ...]:
        return self.space.visible

    @property
    def shape(self) -> tuple[int | Expr, ...]:
        return tuple(d.extent if d.extent.terms else d.extent.constant for d in self.visible())

    @property
    def ndim(self) -> int:
        return len(self.space.visible)

    @property
    def reduces(self) -> bool:
        return any(dimension.kind is Kind.Reduction for dimension in self.space.dimensions)

    @property
    def is_output(self) -> bool:
        return self.memory is MemoryType.Global and self in self.graph.outputs

    @property
    def producers(self) -> list[Node]:
        return list(self.operation.tensors)

    @property
    def consumers(self) -> list[Node]:
        return list(self.graph.live.readers.get(self, ()))

    def uses(self) -> list[tuple[Node, Use]]:
        """Each consumer, with each use that it makes of this tensor."""
        return [
            (reader, use)
            for reader in self.graph.live.readers.get(self, ())
            for use in reader.operation.uses
            if use.tensor is self
        ]

    def as_operand(self, offset: int = 0) -> Use:
        """A use whose dimensions are the user's, from `offset` on."""
        return Use(self, tuple(range(offset, offset + self.ndim)))

    @property
    def fragment_axes(self) -> tuple[Axis, ...]:
        return self.fragment.axes if self.fragment else ()

    def parallel_type(self, axis: Axis) -> ParallelType:
        return self.parallel.get(axis, ParallelType.Serial)

    def set_axes(self, axes: Iterable[Axis]) -> None:
        self.axes = tuple(axes)
        self.parallel = {axis: kind for axis, kind in self.parallel.items() if axis in self.axes}

    def describe_axis(self, axis: Axis) -> str:
        kind = "b" if self.space.is_broadcast(axis) else "" if self.space.holds_data(axis) else "r"
        size, parallel = self.space.extent(axis).value, self.parallel_type(axis)
        suffix = "" if parallel is ParallelType.Serial else f":{parallel.name}"
        return f"{kind}{axis_name(axis)}{'' if size is None else f'={size}'}{suffix}"

    def describe_axes(self) -> str:
        """The loop axes, with `/` at the inline position."""
        names = [self.describe_axis(axis) for axis in self.axes]
        if self.position:
            names.insert(self.position, "/")
        return f"[{' '.join(names)}]"

    def __repr__(self) -> str:
        return f"{self.name} {self.describe_axes()}"


class Graph:
    """The nodes of one fusion, and what is known of their extents."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        self.inputs: list[Node] = []
        self.outputs: list[Node] = []
        self.by_name: dict[str, Node] = {}
        self.shorthand = ""  # the one that is being expanded
        self.symbols: dict[Var, tuple[int, int]] = {}  # the input and dimension that set each
        self.bindings: dict[Var, Expr] = {}  # symbols found equal to something else
        self.constraints: list[tuple[Expr, Expr, str]] = []  # equalities left to the call
        self.limits: dict[Var, int] = {}  # upper bounds that the schedule relies on
        self.calls: list[Call] = []  # of the primitives applied
        self.unscheduled: Graph | None = None  # as it was before the first of them
        self.is_draft = False  # the compiler's own copy, which never needs that
        self.learnt: frozenset[int] = frozenset()  # the inputs whose gradients will be taken
        self._numbers: dict[str, int] = {}  # the last that each label was given to make it free
        self._live: Order[Node] | None = None
        self._readers: dict[Node, list[Node]] = {}  # all that ever read each tensor
        self._stand_ins: set[Var] = set()  # the symbols that others were bound to
        self._mentions: dict[Var, list[Node]] = {}  # the tensors whose extents use each symbol
        self._respaced: list[tuple[Node, Space]] = []  # to undo the definition under way

    @property
    def live(self) -> Order[Node]:
        """The tensors that the outputs need."""
        if self._live is None:
            self._live = Order(self.outputs or self.by_name.values())
        return self._live

    @property
    def tensors(self) -> list[Node]:
        """Every tensor, producers first."""
        return Order([*self.inputs, *self.by_name.values()]).order

    def readers_of(self, tensor: Node) -> Iterator[Node]:
        """Unlike its consumers, these need no new order after a rewrite, and some may be unused."""
        for reader in dict.fromkeys(self._readers.get(tensor, ())):
            if self.by_name.get(reader.name) is reader and tensor in reader.producers:
                yield reader

    # ---- Nodes ----

    def add(
        self, operation: Operation, dimensions: Iterable[Dimension], dtype: torch.dtype, label: str
    ) -> Node:
        """A new tensor, named `label` if that is free and else numbered."""
        space = Space(tuple(dimensions))
        space = space.substitute(self.bindings) if self.bindings else space
        if len(space.dimensions) > MAX_RANK:
            raise DefinitionError(
                f"A tensor may have {MAX_RANK} dimensions, not {len(space.dimensions)}."
            )
        if len(self.by_name) >= MAX_TENSORS:
            raise DefinitionError(f"A fusion may have {MAX_TENSORS} tensors. Cut it in parts.")
        is_alias = hasattr(operation, "label")  # which is named after its operand already
        name = self.free_name(
            f"{self.shorthand}_{label}" if self.shorthand and not is_alias else label
        )
        tensor = self.by_name[name] = Node(self, name, dtype, space, operation)
        tensor.origin = self.shorthand
        for symbol in frozenset().union(*(d.extent.variables for d in space.dimensions)):
            self._mentions.setdefault(symbol, []).append(tensor)
        self.redefine(tensor, operation)
        return tensor

    def redefine(self, tensor: Node, operation: Operation) -> None:
        tensor.operation, self._live = operation, None
        for use in operation.uses:
            self._readers.setdefault(use.tensor, []).append(tensor)

    def set_outputs(self, outputs: Iterable[Node]) -> None:
        former, self.outputs, self._live = self.outputs, list(outputs), None
        for output in former:
            output.memory = MemoryType.Global if output.is_input else MemoryType.Local
        for output in self.outputs:
            output.memory = MemoryType.Global

    def drop_unused(self, candidates: Iterable[Node]) -> None:
        """Forget tensors that a rewrite has cut off from the outputs, and what reads them."""
        dead = {t for t in candidates if t not in self.live and not t.is_input}
        for tensor in self.tensors:
            if tensor in dead or not dead.isdisjoint(tensor.producers):
                dead.add(self.by_name.pop(tensor.name))

    # ---- Names ----

    def free_name(self, label: str) -> str:
        name = label
        while name in self.by_name:
            self._numbers[label] = self._numbers.get(label, 1) + 1
            name = f"{label}{self._numbers[label]}"
        return name

    def rename(self, tensor: Node, name: str) -> None:
        self.by_name[name] = self.by_name.pop(tensor.name)
        tensor.name = name

    def claim(self, name: str) -> None:
        """Free a name for the user. A tensor that we had given it to gets another."""
        if not isinstance(name, str) or not name:
            raise DefinitionError(f"A tensor's name is a non-empty string, not {name!r}.")
        if name in self.by_name:
            if self.by_name[name].is_named or self.calls:
                raise DefinitionError(f"The fusion already has a tensor named {name!r}.")
            self.rename(self.by_name[name], self.free_name(name))

    # ---- Symbols ----

    def resolve(self, extent: Expr) -> Expr:
        bound = {s: self.bindings[s] for s in extent.variables if s in self.bindings}
        return extent.substitute(bound) if bound else extent

    def bind(self, symbol: Var, value: Expr) -> None:
        """From now on, the symbol stands for this value in every tensor's extents."""
        change = {symbol: value}
        if symbol in self._stand_ins:
            self.bindings = {s: extent.substitute(change) for s, extent in self.bindings.items()}
        self.bindings = self.bindings | change  # a new one, as `defining` may keep the old
        self._stand_ins |= value.variables
        mentions = self._mentions.get(symbol, [])
        for tensor in mentions:
            self._respaced.append((tensor, tensor.space))
            tensor.space = tensor.space.substitute(change)
        for other in value.variables:
            self._mentions.setdefault(other, []).extend(mentions)

    # ---- Copies, and undoing ----

    def copy(self) -> Graph:
        twin = Graph()
        vars(twin).update(_snapshot(self), _live=None, _readers={}, _respaced=[])
        twins = {tensor: copy.copy(tensor) for tensor in self.by_name.values()}
        for tensor in twins.values():
            tensor.graph, tensor.parallel = twin, dict(tensor.parallel)
            tensor.successor = tensor.successor and twins[tensor.successor]
            twin.redefine(tensor, tensor.operation.reading(twins))
        twin.by_name = {tensor.name: tensor for tensor in twins.values()}
        twin._mentions = {
            symbol: [twins[tensor] for tensor in tensors if tensor in twins]
            for symbol, tensors in self._mentions.items()
        }
        twin.inputs = [twins[tensor] for tensor in self.inputs]
        twin.outputs = [twins[tensor] for tensor in self.outputs]
        return twin

    def draft(self) -> Graph:
        """A copy for the compiler to schedule."""
        twin = self.copy()
        twin.is_draft = True
        return twin

    @contextmanager
    def defining(self) -> Iterator[None]:
        """If the block raises, forget the tensors that it added and the extents that it equated."""
        bindings, tensors = self.bindings, len(self.by_name)
        constraints, respaced = len(self.constraints), len(self._respaced)
        try:
            yield
        except BaseException:
            for tensor, space in reversed(self._respaced[respaced:]):
                tensor.space = space
            del self.constraints[constraints:], self._respaced[respaced:]
            while len(self.by_name) > tensors:
                self.by_name.popitem()
            self.bindings, self._live = bindings, None
            raise

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undo every change to the graph and its schedule if the block raises."""
        saved = [(owner, _snapshot(owner)) for owner in (self, *self.by_name.values())]
        try:
            yield
        except BaseException:
            for owner, state in saved:
                vars(owner).update(state)
            self._live = None
            raise


def _snapshot(owner: object) -> dict[str, Any]:
    return {
        name: value.copy() if isinstance(value, list | dict | set) else value
        for name, value in vars(owner).items()
    }
