"""The masks that hide tiles of the scores, and the parts of their conditions.

`table[i // 128, j // 128]` has a *grain* of 128 along both axes: it changes only at multiples of
that. `doc[i]` has a grain of 1 along the rows, and none along the columns.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property

import torch

from fuser.ir.algebra.constants import Known, follow
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.gathering import gathered
from fuser.ir.graph.operations import Dealt, Gather, Iota, Pointwise, Reduce, function_of, hiding_of
from fuser.ir.graph.order import Order
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.sameness import Axes
from fuser.ir.graph.sources import constant, constant_value
from fuser.ir.index.expr import ONE
from fuser.scheduler.kinds import is_source, only_rearranges
from fuser.scheduler.tiled.structure import COLUMN, ROW, Structure, first_products, followers_of

_BLOCKS_SEEN = 0.25  # as a plan expects of a table of blocks
_DEEPEST = 100  # operations in a row, of a condition that is surveyed

Repeated = frozenset[tuple[str, int]]  # the inputs' expanded dimensions


def hiding_masks(graph: Graph, dims: tuple[int, int]) -> list[Node]:
    """Each `where` over the scores whose constant leaves all sums along these dimensions alone."""
    scores, followers = first_products(graph)[0], followers_of(graph)
    axes = Axes(followers)
    sides = {axes.of[scores][dim] for dim in dims}
    sums = [tensor.operation for tensor in followers if axes.reduced_by(tensor) & sides]

    def hides(mask: Node, filler: float) -> bool:
        constants: dict[Node, Known] = {}

        def known(use: Use) -> Known:
            return constants.get(use.tensor)

        for tensor in followers:
            constants[tensor] = filler if tensor is mask else follow(tensor, known, strict=False)
        return all(isinstance(x, Reduce) and x.identity in map(known, x.terms) for x in sums)

    along = [axes.of[scores][dim] for dim in scores.visible_dims()]
    masks = ((tensor, hiding_of(tensor)) for tensor in followers if [*axes.of[tensor]] == along)
    return [
        mask
        for mask, hiding in masks
        if hiding and hiding.test.tensor not in axes.of and _is_shallow(mask)
        if hides(mask, hiding.filler)
    ]


def _is_shallow(mask: Node) -> bool:
    """Whether its parts can be studied by recursion."""
    depths: dict[Node, int] = {}
    for tensor in Order(mask.producers[:1]).order:
        depths[tensor] = 1 + max(map(depths.__getitem__, tensor.producers), default=0)
    return max(depths.values()) <= _DEEPEST


def overreach(structure: Structure, spans: Mapping[str, int]) -> float:
    """How many times as many scores these tiles visit as tiles within a mask's blocks would."""
    blocks = 1.0  # that a tile touches
    for mask in filter(_is_shallow, structure.masks):
        for load in Part.test_of(mask).loads:
            grain = {structure.labels[mask][dim]: size for dim, size in load.grain.items()}
            sides = [(spans[side], grain.get(side, 1)) for side in (ROW, COLUMN)]
            if all(size > 1 for _, size in sides):
                touched = ((span - math.gcd(span, size)) / size + 1 for span, size in sides)
                blocks = max(blocks, math.prod(touched))
    return (1 - (1 - _BLOCKS_SEEN) ** blocks) / _BLOCKS_SEEN


@dataclass(frozen=True)
class Part:
    """A tensor in a condition, whose dimensions run along these of the scores."""

    tensor: Node
    dims: tuple[int | None, ...]
    repeated: Repeated = frozenset()
    _known: dict[Part, Part] = field(default_factory=dict, compare=False)  # each is studied once

    @staticmethod
    def test_of(mask: Node, repeated: Repeated = frozenset()) -> Part:
        return Part(mask, tuple(range(mask.ndim)), repeated).operand(mask.operation.uses[0])

    def operand(self, use: Use) -> Part:
        tensor, dims = use.tensor, [None if dim is None else self.dims[dim] for dim in use.dims]
        for dim, size in enumerate(tensor.shape):
            dims[dim] = None if size == 1 or (tensor.name, dim) in self.repeated else dims[dim]
        part = Part(tensor, tuple(dims), self.repeated, self._known)
        return self._known.setdefault(part, part)

    @cached_property
    def table(self) -> Part | None:
        """What it reads as that lies in memory: a gather's table, or itself."""
        operation = self.tensor.operation
        if type(operation) is Gather:
            return self.operand(operation.uses[0])
        is_open = isinstance(operation, Iota | Pointwise | Dealt) or only_rearranges(self.tensor)
        return None if is_open else self

    @cached_property
    def operands(self) -> list[Part]:
        """Besides the table."""
        uses = () if self.table is self else self.tensor.operation.uses
        if isinstance(self.tensor.operation, Dealt):
            return [self.operand(uses[0].tensor.as_operand(1))]
        return [self.operand(use) for use in uses[bool(self.table) :]]

    @cached_property
    def grain(self) -> dict[int, int]:
        """For each dimension of the scores that it varies along."""
        if self._counts_in:
            return {dim: self._counts_in for dim in self.dims if dim is not None}
        is_dealt = isinstance(self.tensor.operation, Dealt)
        own = self.table.dims if self.table else self.dims[:1] if is_dealt else ()
        grain = {dim: 1 for dim in own if dim is not None}
        for dim, size in (each for part in self.operands for each in part.grain.items()):
            grain[dim] = math.gcd(size, grain.get(dim, 0))
        return grain

    @cached_property
    def _counts_in(self) -> int:
        """n, if it is an index divided by n; else 0."""
        match self.tensor.operation:
            case Iota():
                return 1
            case Pointwise((Use(), int(size)), "floor_divide") if size > 0:
                return self.operands[0]._counts_in * size
        widens = function_of(self.tensor) == "cast" and self.tensor.dtype is torch.int64
        is_same = self.operands and (widens or only_rearranges(self.tensor))
        return self.operands[0]._counts_in if is_same else 0

    @cached_property
    def loads(self) -> dict[Part, None]:
        """The parts of it that read memory."""
        if self.table or is_source(self.tensor):
            return {self: None}
        return {load: None for part in self.operands for load in part.loads}

    def at(self, positions: Mapping[int, Node], stand_ins: Mapping[Part, Node]) -> Node:
        """Defined anew at these indices, as they were before any split dealt them out.

        No gather is left behind any work.
        """
        zero = constant(self.tensor.graph, 0, torch.int32, [ONE])

        @cache
        def define(part: Part) -> Node:
            tensor, operation = part.tensor, part.tensor.operation
            if part in stand_ins or not tensor.ndim:
                return stand_ins.get(part, tensor)
            operands = map(define, part.operands)
            if part.table:
                indices = [zero if dim is None else positions[dim] for dim in part.table.dims]
                for dim, place in enumerate(operation.uses[0].dims if part.operands else ()):
                    indices[dim] = next(operands) if place is None else indices[dim]
                return gathered(part.table.tensor, dict(enumerate(indices)))
            if isinstance(operation, Iota):
                return zero if (own := part.dims[operation.dim]) is None else positions[own]
            if not isinstance(operation, Pointwise):
                return next(operands)
            if (value := constant_value(tensor)) is not None:
                return constant(tensor.graph, value, tensor.dtype, [ONE])
            given = [next(operands) if isinstance(x, Use) else x for x in operation.operands]
            return pointwise(operation.function, *given, dtype=tensor.dtype)

        return define(self)
