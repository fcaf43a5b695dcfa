"""Moving views, slices and gathers towards the inputs.

    relu(x @ w)[:, :n]   becomes   relu(x @ w[:, :n])

A sweep from the outputs finds the reads that are wanted of each tensor, and which of them it passes
on to its operands. A read that would stop half way only moves its cut to a worse place, so it is
held back, and the sweep is made again. Then each tensor is made anew for each read that it passes.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import cache, partial, reduce
from typing import NamedTuple

import torch

from fuser.ir.algebra.rearranging import (
    alias_for,
    aligned,
    arranged,
    composed,
    looked_through,
    note_equal_extents,
    remade,
)
from fuser.ir.algebra.reindexing.positions import (
    ONLY,
    Along,
    Picked,
    Read,
    Strided,
    extents_of,
    fits_in_one,
    gathered_positions,
    has,
    is_alias_of,
    is_regular,
    is_regular_read,
    normalised,
    operand_positions,
    reader_extents,
    terms_in,
    whole,
)
from fuser.ir.algebra.reindexing.reading import can_be_read, read_from
from fuser.ir.algebra.reindexing.sources import Sources, is_product, sides_of
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.axes import Kind, dimension_of
from fuser.ir.graph.operations import Alias, Gather, Pointwise, Reduce, View, function_of
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.graph.sources import number_for
from fuser.ir.index.expr import ONE

_MOST_READS = 16  # of one tensor
_MOST_TERMS = 48  # in one read
_MOST_SWEEPS = 6


class Part(NamedTuple):
    """Some elements of a tensor."""

    tensor: Node
    read: Read


class Need(NamedTuple):
    """An operand of a part, whose read's dimensions run along these of the part's."""

    part: Part
    dims: list[int]


def lift(
    graph: Graph,
    movers: Collection[Node],
    sources: Sources,
    ends: Collection[Node] = (),
    may_split_columns: bool = False,
) -> dict[Node, Node]:
    """Move these views, slices and gathers, as far as the inputs or the `ends`.

    Gives each new tensor, with the one that it is made after.
    """
    if not movers:
        return {}
    sweep = _Sweep(graph, set(movers), sources, {*ends, *sources.cuts}, may_split_columns)
    for _ in range(_MOST_SWEEPS):
        if not sweep.holds_back():
            break
        sweep.run()
    return _build(sweep)


class _Sweep:
    def __init__(
        self,
        graph: Graph,
        movers: set[Node],
        sources: Sources,
        ends: set[Node],
        may_split_columns: bool,
    ) -> None:
        self.graph, self.movers, self.sources, self.ends = graph, movers, sources, ends
        self.order = graph.live.order
        self.wholes = {tensor: whole(tensor) for tensor in self.order}
        self.held: set[Part] = set()
        # Most parts come up in every sweep.
        self.needs_of = cache(partial(_needs_of, may_split_columns=may_split_columns))
        self.run()

    def run(self) -> None:
        self.wanted: dict[Node, dict[Read, None]] = {tensor: {} for tensor in self.order}
        self.needs: dict[Part, list[Need]] = {}  # of the parts that are passed on
        for output in self.graph.outputs:
            self._want_whole(output)
        for tensor in reversed(self.order):
            wanted, entire = self.wanted[tensor], self.wholes[tensor]
            for read in self._passed(tensor):
                self._pass(Part(tensor, read), self.needs_of(Part(tensor, read)) or [])
            if any(Part(tensor, read) not in self.needs for read in wanted):
                self._want_whole(tensor)
                self._compute_whole(Part(tensor, entire))

    def _want_whole(self, tensor: Node) -> None:
        self.wanted[tensor][self.wholes[tensor]] = None

    def _compute_whole(self, part: Part) -> None:
        tensor = part.tensor
        others = tensor.producers
        if tensor in self.movers and part not in self.held:
            if isinstance(tensor.operation, Gather):
                self._pass(part, _needs(tensor, [gathered_positions(tensor)]))
            else:
                self._pass(part, _needs(tensor, operand_positions(tensor, part.read)))
            others = [use.tensor for use in tensor.operation.uses[1:]]
        for operand in others:
            self._want_whole(operand)

    def _pass(self, part: Part, needs: list[Need]) -> None:
        self.needs[part] = needs
        for need in needs:
            self.wanted[need.part.tensor][need.part.read] = None

    def _passed(self, tensor: Node) -> list[Read]:
        """The reads that are better served by computing the tensor anew for each."""
        wanted, operation = self.wanted[tensor], tensor.operation
        reads = [read for read in wanted if read != self.wholes[tensor]]
        if not reads or len(reads) > _MOST_READS or tensor in self.ends:
            return []
        possible = [read for read in reads if self._can_pass(Part(tensor, read))]
        is_alias = isinstance(operation, Alias) and not isinstance(operation, Gather)
        if is_alias or (tensor in self.sources.cheap and not tensor.reduces):
            return possible
        if picks := [read for read in possible if has(read, Picked)]:
            return picks if tensor in self.sources.after_product else []
        is_all = len(possible) == len(wanted) and all(map(is_alias_of, possible))
        return possible if is_all and fits_in_one(possible) else []

    def _can_pass(self, part: Part) -> bool:
        is_open = not (part in self.held or self._would_grow(part) or self._would_scatter(part))
        return is_open and self.needs_of(part) is not None

    def holds_back(self) -> bool:
        """Hold back the parts that gain nothing by being passed on. Whether there were any."""
        arrives: set[Part] = set()  # at the inputs, with no cut on the way
        saves: set[Part] = set()  # some of a product's work, or a cut behind it
        count = len(self.held)
        for tensor in self.order:
            for read in self.wanted[tensor]:
                part = Part(tensor, read)
                operands = [need.part for need in self.needs.get(part, ())]
                if not operands:
                    if read == self.wholes[tensor] or self._is_read_freely(part):
                        arrives.add(part)
                    continue
                takes_less = has(read, Strided) or has(read, Picked)
                if takes_less and (is_product(tensor) or not saves.isdisjoint(operands)):
                    saves.add(part)
                is_mover = tensor in self.movers and read == self.wholes[tensor]
                is_good = part in saves or (is_mover and not saves.isdisjoint(operands))
                if is_good or arrives.issuperset(operands) or _only_moves_rows(part):
                    arrives.add(part)
                else:
                    self.held.add(part)
        return len(self.held) > count

    def _is_read_freely(self, part: Part) -> bool:
        """Whether reading it in that way makes no cut."""
        tensor = part.tensor
        is_gather = isinstance(tensor.operation, Gather) and tensor in self.sources.in_place
        is_end = tensor in self.sources.given or tensor in self.ends
        is_joined = is_gather and not (self._would_grow(part) or self._looks_up_again(part))
        return (is_joined or is_end or not tensor.producers) and not self._would_scatter(part)

    def _would_scatter(self, part: Part) -> bool:
        """Whether it takes a new kind of index, whose gradient could only be added atomically."""
        tensor, read = part
        if tensor not in self.sources.learnt or not tensor.dtype.is_floating_point:
            return False
        is_gather = isinstance(tensor.operation, Gather)
        if is_gather and not has(read, Picked):
            made = set[int]().union(*map(varying_dims, tensor.operation.uses[1:]))
            return any(read[dim].parts for dim in made)
        is_end = is_gather or tensor in self.sources.given or tensor in self.ends
        return is_end and not is_regular_read(read)

    def _looks_up_again(self, part: Part) -> bool:
        """Whether it picks along a dimension that loaded indices made. No one gather does both."""
        indices = part.tensor.operation.uses[1:]
        loaded = (index for index in indices if not self.sources.is_of_positions(index.tensor))
        return has((part.read[dim] for index in loaded for dim in varying_dims(index)), Picked)

    def _would_grow(self, part: Part) -> bool:
        """Whether a view joins a gathered dimension to another, so that the table would repeat.

        That might then be stored. Packed weights take the risk, as they gain most from moving.
        """
        if type(part.tensor.operation) is not Gather or part.tensor in self.sources.unpacked:
            return False
        table, *_ = operand_positions(part.tensor, part.read)
        return is_alias_of(part.read) and not is_alias_of(table)


def _needs(tensor: Node, positions: list[Read]) -> list[Need]:
    needs = []
    for use, places in zip(tensor.operation.uses, positions, strict=False):
        read, dims = normalised(use.tensor, places)
        needs.append(Need(Part(use.tensor, read), dims))
    return needs


def _needs_of(part: Part, may_split_columns: bool) -> list[Need] | None:
    """What it takes to compute just these elements. None if that cannot be done, or not well."""
    (tensor, read), operation = part, part.tensor.operation
    if not isinstance(operation, Alias | Pointwise | Reduce):
        return None
    if isinstance(operation, View) and not is_regular(tensor):
        return None
    if isinstance(operation, Gather) and (type(operation) is not Gather or has(read, Picked)):
        return None
    positions = operand_positions(tensor, read)
    if any(len(list(terms_in(each))) > _MOST_TERMS or not can_be_read(each) for each in positions):
        return None
    if is_product(tensor) and not has(read, Picked):
        columns = [read[dim] for dim in sides_of(tensor)[1]]
        splits_columns = len(reader_extents(columns)) > len(columns)
        if (splits_columns and not may_split_columns) or not all(map(is_alias_of, positions)):
            return None
    return _needs(tensor, positions)


def _only_moves_rows(part: Part) -> bool:
    """Whether it is a product without a batch, whose operand can as well be viewed in memory."""
    if not is_product(part.tensor):
        return False
    rows, columns = sides_of(part.tensor)
    return all(dim in rows | columns or term == ONLY for dim, term in enumerate(part.read))


def _build(sweep: _Sweep) -> dict[Node, Node]:
    values: dict[Part, Use] = {}
    models: dict[Node, Node] = {}
    for tensor in sweep.order:
        entire = sweep.wholes[tensor]
        for read in sorted(sweep.wanted[tensor], key=lambda read: read == entire):
            part = Part(tensor, read)
            uses = [composed(values[need.part], need.dims) for need in sweep.needs.get(part, ())]
            if read == entire:
                dims = tuple(term.dim if isinstance(term, Along) else None for term in read)
                values[part] = Use(tensor, dims)
                if uses:
                    _replace(tensor, uses[0], dims)
            elif part not in sweep.needs:
                values[part] = read_from(tensor, read)
            elif isinstance(tensor.operation, Pointwise | Reduce | Gather):
                values[part] = _computed(part, uses).as_operand()
                models[values[part].tensor] = tensor
            else:
                values[part] = uses[0]
    return models


def _computed(part: Part, uses: list[Use]) -> Node:
    tensor = part.tensor
    dimensions = [dimension_of(extent) for extent in reader_extents(part.read).values()]
    if isinstance(tensor.operation, Gather):
        rank, gathered = len(dimensions), tensor.operation.uses[0].dims.count(None)
        dims = [dim for dim in uses[0].dims if dim is not None]
        dims += [dim for dim in range(rank, rank + gathered) if dim not in dims]
        in_order = iter(range(rank, rank + gathered))
        dims = [dim if dim < rank else next(in_order) for dim in dims]
        uses[0] = Use(arranged(uses[0], dims), tuple(dim if dim < rank else None for dim in dims))
    reduced = [d for d in tensor.space.dimensions if d.kind is Kind.Reduction]
    return remade(tensor, uses, dimensions + reduced)


def _replace(mover: Node, value: Use, dims: tuple[int | None, ...]) -> None:
    """Define a view, slice or gather by the elements that were computed for it."""
    graph, operation = mover.graph, mover.operation
    value = composed(value, [place for place, dim in enumerate(dims) if dim is not None])
    note_equal_extents(value, mover.visible())
    if not isinstance(operation, Gather):
        graph.redefine(mover, alias_for(value))
        return
    table, *indices = operation.uses
    lengths = [
        e for e, dim in zip(extents_of(table.tensor), table.dims, strict=True) if dim is None
    ]
    source = looked_through(table).tensor
    is_unpacked = function_of(source) == "unpack" and type(source.producers[0].operation) is Gather
    if is_unpacked and ONE not in lengths:  # its pairs are gathered, and so 0 out of range
        graph.redefine(mover, alias_for(value))
        return
    tests = []
    for use, length in zip(indices, lengths, strict=True):
        index = aligned(use, mover.ndim).tensor
        tests += [pointwise("ge", index, 0), pointwise("lt", index, number_for(graph, length))]
    in_range = reduce(lambda a, b: pointwise("and", a, b), tests)
    zero = False if mover.dtype is torch.bool else 0
    operands = in_range.as_operand(), aligned(value, mover.ndim), zero
    graph.redefine(mover, Pointwise(operands, "where"))
