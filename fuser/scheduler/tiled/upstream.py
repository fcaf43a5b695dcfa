"""What does not follow from a product: operands, their prologues, and work beside the epilogue."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import torch

from fuser.arch import tma
from fuser.ir import primitives
from fuser.ir.graph.dtypes import DTYPES
from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.operations import Dealt, Gather, Pointwise, Reduce, Slice, View, Window
from fuser.ir.graph.records import Node
from fuser.ir.graph.sameness import is_real
from fuser.ir.index.data import Fetch
from fuser.scheduler.kinds import is_product, is_reduction, is_source, only_rearranges
from fuser.scheduler.tiled.boxes import stored_as
from fuser.scheduler.tiled.labels import COLUMN, DEPTH, ROW, WIDTH, Labelling, Labels, require
from fuser.scheduler.tiled.raw_tiles import RawInputs, box_of, unit_dims

_TILE_TYPES = {*DTYPES} - {torch.int64, torch.bool}
_MOST_SOURCE_BYTES = 12  # for each element of a prologue; more would leave no room for stages


@dataclass(eq=False)
class Operand:
    """A tile that products read from shared memory. Only aliases lie between it and them."""

    root: Node
    labels: Labels
    products: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)  # of the root
    aliases: list[Node] = field(default_factory=list)
    prologue: list[Node] = field(default_factory=list)  # what computes the root, and the root
    in_registers: list[Node] = field(default_factory=list)  # its prologue, last step first
    is_factor: bool = True  # of the tiles that one prologue reads, the first stands for its result
    unit_dim: int | None = None  # if it arrives raw: its input's dimension of stride 1

    @property
    def itemsize(self) -> int:
        return self.root.dtype.itemsize

    def bytes_in(self, tile: dict[str, int]) -> int:
        free, summed = self.sides
        return self.itemsize * math.prod(self.box_in(tile) or (tile[free], tile[summed]))

    def box_in(self, tile: dict[str, int]) -> tuple[int, ...] | None:
        """Of its input, if it is raw and such a tile reads only one."""
        if self.unit_dim is None:
            return None
        lengths = tuple(tile[label] if label in self.sides else 1 for label in self.labels)
        return box_of(self.root, lengths, self.unit_dim)

    @property
    def sides(self) -> tuple[str, str]:
        """The product's free dimension in it, and the summed one."""
        real = [*compress(self.labels, self.root.space.are_real)]
        if WIDTH in real:
            return WIDTH, (ROW if ROW in real else COLUMN)
        return (ROW if ROW in real else COLUMN), DEPTH


class _Destination(NamedTuple):
    """Where one reading of a tensor ends up. A tensor with several is duplicated for each."""

    labels: Labels
    is_factor: bool  # only aliases lie between the tensor and a product
    operand: Operand | None  # or else the one whose prologue it is part of, if any


class Upstream:
    """Labels all but the followers, which have their labels, and duplicates what is shared."""

    def __init__(self, labelling: Labelling, followers: set[Node]) -> None:
        self.labelling, self.followers = labelling, followers
        self.formulas = formulas_of(labelling.graph)
        self.operands: list[Operand] = []
        self.sides: list[Node] = []  # computed in registers from sources alone
        self._feeds: dict[Node, tuple[Node, ...]] = {}  # the products that an alias is a factor of
        self._owner: dict[Node, Operand] = {}  # the operand that a prologue's tensor goes into
        self._label_the_rest()

    def _label_the_rest(self) -> None:
        """Walk up from the followers, so that each tensor has one set of labels and one part."""
        for tensor in reversed(self.labelling.graph.live.order):
            if tensor in self.followers:
                continue
            is_free = is_source(tensor) or tensor in self.formulas  # read wherever it is needed
            if isinstance(tensor.operation, Gather):
                require(is_source(tensor) and self.formulas.issuperset(tensor.producers[1:]))
            require(
                is_free or not (is_reduction(tensor) or isinstance(tensor.operation, View | Slice))
            )
            for destination, twin, readers in self._one_for_each_destination(tensor, is_free):
                if destination.is_factor:
                    self._add_factor(twin, destination.labels, readers, is_free)
                else:
                    self._add_work(twin, destination)

    def _destinations(self, tensor: Node) -> dict[_Destination, list[Node]]:
        found: dict[_Destination, list[Node]] = {}
        for reader, use in tensor.uses():
            if reader in self.labelling.labels and not isinstance(reader.operation, Gather):
                is_factor = reader in self._feeds or is_product(reader)
                if isinstance(reader.operation, Reduce) and use in reader.operation.scales:
                    require(is_source(tensor))
                    continue
                operand = None if is_factor else self._owner.get(reader)
                destination = _Destination(
                    self.labelling.labels_in(reader, use), is_factor, operand
                )
                found.setdefault(destination, []).append(reader)
        return found

    def _one_for_each_destination(
        self, tensor: Node, is_free: bool
    ) -> list[tuple[_Destination, Node, list[Node]]]:
        """A free tensor matters only as a factor, and needs a twin only if it is an alias."""
        destinations = self._destinations(tensor)
        wanted = [each for each in destinations if each.is_factor or not is_free]
        if is_free:
            copied = wanted if len(destinations) > 1 and only_rearranges(tensor) else []
        else:
            copied = wanted[:-1]
        twins = {each: primitives.duplicate(tensor, destinations[each]) for each in copied}
        return [(each, twins.get(each, tensor), destinations[each]) for each in wanted]

    def _add_work(self, tensor: Node, destination: _Destination) -> None:
        self.labelling.set_labels(tensor, destination.labels)
        if destination.operand is None:
            self.sides.append(tensor)
        else:
            self._owner[tensor] = destination.operand
            destination.operand.prologue.append(tensor)

    def _add_factor(self, tensor: Node, labels: Labels, readers: list[Node], is_free: bool) -> None:
        products = tuple(dict.fromkeys(p for r in readers for p in self._feeds.get(r, (r,))))
        if only_rearranges(tensor):
            self.labelling.set_labels(tensor, labels)
            self._feeds[tensor] = products
            return
        operand = Operand(tensor, labels, list(products), readers)
        operand.aliases = [alias for alias in self._feeds if _leads_from(alias, readers)]
        self.operands.append(operand)
        if not is_free:
            self._add_work(tensor, _Destination(labels, False, operand))

    # ---- Prologues on fragments ----

    def _reads(self, operand: Operand) -> dict[tuple[Node, Labels], list[Node]]:
        """What its prologue reads from outside along both its sides, and who does."""
        labelling, work = self.labelling, operand.prologue
        found: dict[tuple[Node, Labels], list[Node]] = {}
        for tensor in work:
            for use in tensor.operation.uses:
                if use.tensor not in work and {*operand.sides} <= labelling.along(tensor, use):
                    readers = found.setdefault((use.tensor, labelling.labels_in(tensor, use)), [])
                    readers += [] if tensor in readers else [tensor]
        return found

    def _sources_behind(self, operand: Operand, tensor: Node, labels: Labels) -> dict[Node, Labels]:
        """Of both sides, behind rearrangements and integer arithmetic."""
        found, seen, pending = {}, set(), [(tensor, labels)]
        while pending:
            tensor, labels = pending.pop()
            real = {label for dim, label in enumerate(labels) if is_real(tensor, dim)}
            if tensor in seen or not {*operand.sides} <= real:
                continue
            seen.add(tensor)
            if only_rearranges(tensor) or isinstance(tensor.operation, Pointwise):
                for use in tensor.operation.uses:
                    own = tuple(None if dim is None else labels[dim] for dim in use.dims)
                    pending.append((use.tensor, own))
            else:
                found[tensor] = labels
        return found

    def move_to_registers(self, operand: Operand, raw_inputs: RawInputs) -> None:
        """Make an operand of each tile that a prologue reads."""
        work, sources = operand.prologue, dict[Node, Labels]()
        for read in self._reads(operand):
            sources |= self._sources_behind(operand, *read)
        tiles = set(filter(_is_in_memory, sources))
        units = unit_dims({t: x for t, x in sources.items() if t not in tiles}, raw_inputs)
        tiles |= units.keys()
        has_formats = all(tile.dtype in _TILE_TYPES for tile in tiles)
        size = sum(tile.dtype.itemsize for tile in tiles)
        if not has_formats or not 0 < size <= _MOST_SOURCE_BYTES:
            return
        while between := [
            (source, labels, readers)
            for (source, labels), readers in self._reads(operand).items()
            if source not in tiles
            and not tiles.isdisjoint(self._sources_behind(operand, source, labels))
        ]:
            for source, labels, readers in between:
                work.append(primitives.duplicate(source, readers))
                self.labelling.set_labels(work[-1], labels)
        first, *others = (
            Operand(root, labels, operand.products, readers, operand.aliases, [], work, False)
            for (root, labels), readers in self._reads(operand).items()
            if root in tiles
        )
        for each in (first, *others):
            each.unit_dim = units.get(each.root)
        first.is_factor = True
        self.operands[self.operands.index(operand)] = first
        self.operands += others


def _is_in_memory(source: Node) -> bool:
    """As whole rows of its own shape, such as those of a page."""
    if (stored := stored_as(source)) and any(Fetch in x.kinds for x in stored.corner):
        return max(run.length for run in stored.runs) == tma.LONGEST_SIDE
    while isinstance(source.operation, Window | Dealt) or only_rearranges(source):
        source = source.producers[0]
    return source.is_input


def _leads_from(alias: Node, readers: list[Node]) -> bool:
    while alias not in readers and only_rearranges(alias):
        alias = alias.producers[0]
    return alias in readers
