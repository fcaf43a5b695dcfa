"""The masks that hide tiles of the scores, and the parts of their conditions.

`table[i // 128, j // 128]` has a *grain* of 128 along both axes: it changes only at multiples of
that. `doc[i]` has a grain of 1 along the rows, and none along the columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from fuser.ir.algebra.constants import Known, follow
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.gathering import gathered
from fuser.ir.graph.operations import Gather, Iota, Pointwise, Reduce, function_of, hiding_of
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.sources import constant
from fuser.scheduler.kinds import only_rearranges
from fuser.scheduler.tiled.structure import first_products, names_to_split


def hiding_masks(graph: Graph, dims: tuple[int, int]) -> list[Node]:
    """Each `where` over the scores whose constant leaves all sums along the walked axis alone."""
    live, scores = graph.live, first_products(graph)[0]
    followers = sorted(live.descendants(scores), key=live.place.__getitem__)
    sums = [graph.by_name[name].operation for name in names_to_split(graph, dims)]

    def hides(mask: Node, filler: float) -> bool:
        constants: dict[Node, Known] = {}

        def known(use: Use) -> Known:
            return constants.get(use.tensor)

        for tensor in followers:
            constants[tensor] = filler if tensor is mask else follow(tensor, known, strict=False)
        return all(isinstance(x, Reduce) and x.identity in map(known, x.terms) for x in sums)

    masks = ((tensor, hiding_of(tensor)) for tensor in followers if tensor.shape == scores.shape)
    return [mask for mask, hiding in masks if hiding and hides(mask, hiding.filler)]


class Parts:
    """Those of one graph. Each is made once, so that shared work is looked at once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Node, tuple[int | None, ...]], Part] = {}

    def of(self, use: Use, along: tuple[int | None, ...]) -> Part:
        """An operand of a tensor whose dimensions run along these of the scores."""
        pairs = zip(use.dims, use.tensor.shape, strict=True)
        dims = tuple(None if dim is None or size == 1 else along[dim] for dim, size in pairs)
        return self._known.setdefault((use.tensor, dims), Part(self, use.tensor, dims))


@dataclass(frozen=True, eq=False)
class Part:
    """A tensor in a condition, whose dimensions run along these of the scores."""

    parts: Parts
    tensor: Node
    dims: tuple[int | None, ...]

    @cached_property
    def operands(self) -> list[Part]:
        """A gather's table, and whatever else has none, is read as it lies in memory."""
        operation = self.tensor.operation
        is_open = isinstance(operation, Pointwise) or only_rearranges(self.tensor)
        uses = operation.uses if is_open else operation.uses[1:] if self._gathers else ()
        return [self.parts.of(use, self.dims) for use in uses]

    @property
    def _gathers(self) -> bool:
        return type(self.tensor.operation) is Gather

    @property
    def _table(self) -> Part:
        return self.parts.of(self.tensor.operation.uses[0], self.dims) if self._gathers else self

    @cached_property
    def grain(self) -> dict[int, int]:
        """For each dimension of the scores that it varies along."""
        if self._counts_in:
            return {dim: self._counts_in for dim in self.dims if dim is not None}
        is_read = self._gathers or not self.operands
        grain = {dim: 1 for dim in self._table.dims if is_read and dim is not None}
        for dim, size in (each for part in self.operands for each in part.grain.items()):
            grain[dim] = math.gcd(size, grain.get(dim, 0))
        return grain

    @cached_property
    def _counts_in(self) -> int:
        """n, if it is an index divided by n; else 0."""
        match self.tensor.operation:
            case Iota(run=0):
                return 1
            case Pointwise((Use(), int(size)), "floor_divide") if size > 0:
                return self.operands[0]._counts_in * size
        widens = function_of(self.tensor) == "cast" and self.tensor.dtype is torch.int64
        is_same = self.operands and (widens or only_rearranges(self.tensor))
        return self.operands[0]._counts_in if is_same else 0

    @cached_property
    def loaded_along(self) -> set[int]:
        """The dimensions of the scores along which it reads new values from memory."""
        if self._gathers or not (self.operands or isinstance(self.tensor.operation, Iota)):
            return set(self.grain)
        return set().union(*(part.loaded_along for part in self.operands))


class Reader:
    """Defines parts anew at other positions. No gather is left behind any of their work."""

    def __init__(
        self,
        positions: Mapping[int, Node],
        stand_in: Callable[[Part], Node | None] = lambda _: None,
    ) -> None:
        self.positions, self.stand_in = positions, stand_in
        self._known: dict[Part, Node] = {}

    def at(self, part: Part) -> Node:
        if part not in self._known:
            self._known[part] = self.stand_in(part) or self._define(part)
        return self._known[part]

    def _define(self, part: Part) -> Node:
        tensor, operation = part.tensor, part.tensor.operation
        if not tensor.ndim:
            return tensor
        operands = map(self.at, part.operands)
        if isinstance(operation, Pointwise) and part.operands:
            given = (next(operands) if isinstance(x, Use) else x for x in operation.operands)
            return pointwise(operation.function, *given, dtype=tensor.dtype)
        if only_rearranges(tensor):
            return next(operands)
        if isinstance(operation, Iota) and not operation.run:
            return self._position(tensor, part.dims[operation.dim])
        table = part._table
        is_indexed = (
            [part._gathers and dim is None for dim in operation.uses[0].dims]
            if part._gathers
            else [False] * tensor.ndim
        )
        indices = (
            next(operands) if indexed else self._position(tensor, dim)
            for indexed, dim in zip(is_indexed, table.dims, strict=True)
        )
        return gathered(table.tensor, dict(enumerate(indices)))

    def _position(self, tensor: Node, dim: int | None) -> Node:
        return constant(tensor.graph, 0, torch.int32) if dim is None else self.positions[dim]
