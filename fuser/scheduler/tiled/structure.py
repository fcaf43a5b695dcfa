"""Finding, by rule, the part that each dimension of a fusion plays in one tensor-core kernel.

The first products give ROW, COLUMN, DEPTH and the batch. Labels flow down through what follows
them, and up into everything else, which is duplicated where two uses disagree (x times its own
transpose). If something reduces along COLUMN the kernel *streams*: one block walks all columns of
its rows, and a second product over them brings a new dimension, WIDTH.

    relu(A B) C:    A [ROW, DEPTH]    B [DEPTH, COLUMN]    C [COLUMN, WIDTH]
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from fuser.ir import primitives
from fuser.ir.algebra.rolling import can_roll
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.operations import (
    Carried,
    Dealt,
    Gather,
    Reduce,
    Slice,
    View,
    Window,
    function_of,
)
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.sameness import Axes, is_real, varying_dims
from fuser.ir.index.expr import Expr
from fuser.scheduler.kinds import is_product, is_reduction, is_source, only_rearranges, reindexes
from fuser.scheduler.outputs import copy_in_registers

ROW, COLUMN, DEPTH, WIDTH = "row", "column", "depth", "width"
Labels = tuple[str | None, ...]  # by logical dimension; a batch dimension's is "batch" and a number


class DoesNotFit(Exception):
    """The fusion is not one tiled kernel."""


def require(condition: object) -> None:
    if not condition:
        raise DoesNotFit


def first_products(graph: Graph) -> list[Node]:
    """Those that depend on no other product."""
    products = list(filter(is_product, graph.live.order))
    later = graph.live.reached_from(reader for p in products for reader in p.consumers)
    return [product for product in products if product not in later]


def roll_maxima(graph: Graph, tile: int, slack: float) -> None:
    """Roll each maximum that follows a product and can be rolled."""
    after = graph.live.reached_from(first_products(graph))
    for tensor in [t for t in graph.live.order if t in after]:
        if function_of(tensor) == "max" and tensor in graph.live and can_roll(tensor):
            primitives.roll(tensor, tile, slack)


def names_to_split(graph: Graph, dims: tuple[int, int]) -> tuple[str, ...]:
    """The reductions along the columns, or without any the first products."""
    firsts, live = first_products(graph), graph.live
    followers = sorted(live.reached_from(firsts), key=live.place.__getitem__)
    axes = Axes(followers)
    sums = [
        tensor for tensor in followers if axes.of[firsts[0]][dims[1]] in axes.reduced_by(tensor)
    ]
    return tuple(tensor.name for tensor in sums or firsts)


@dataclass(eq=False)
class Operand:
    """A tile that products read from shared memory. Only aliases lie between it and them."""

    root: Node
    labels: Labels
    products: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)  # of the root
    aliases: list[Node] = field(default_factory=list)
    prologue: list[Node] = field(default_factory=list)  # what computes the root, and the root
    in_registers: list[Node] = field(default_factory=list)  # computed from its fragments

    @property
    def sides(self) -> tuple[str, str]:
        """The product's free dimension in it, and the summed one."""
        real = [label for dim, label in enumerate(self.labels) if is_real(self.root, dim)]
        if WIDTH in real:
            return WIDTH, COLUMN
        return (ROW if ROW in real else COLUMN), DEPTH


class _Destination(NamedTuple):
    """Where one reading of a tensor ends up. A tensor with several is duplicated for each."""

    labels: Labels
    is_factor: bool  # only aliases lie between the tensor and a product
    operand: Operand | None  # or else the one whose prologue it is part of, if any


class Structure:
    """Labels a fusion, given which dimensions of its first product are the rows and the columns.

    Gives every output and every product a copy in registers, and duplicates shared operands. With
    `in_registers`, a prologue along the rows works on fragments, so its input can arrive by TMA.
    """

    def __init__(self, graph: Graph, row: int, column: int, in_registers: bool = False) -> None:
        self.graph, self.dims = graph, (row, column)
        followers = self._followers()
        require(not any(map(reindexes, followers)) and followers.issuperset(graph.outputs))
        copy_in_registers(graph)
        self.firsts = first_products(graph)
        self.seconds = [t for t in graph.live.order if is_product(t) and t not in self.firsts]
        self.products = [*self.firsts, *self.seconds]
        self.results = {product: primitives.cache_after(product) for product in self.products}
        self.followers = self._followers()
        self.formulas = formulas_of(graph)
        self.labels: dict[Node, Labels] = {}
        self.extents: dict[str, Expr] = {}
        self.operands: list[Operand] = []
        self.sides: list[Node] = []  # computed in registers from sources alone
        self._label_followers(row, column)
        self._check_reductions()
        self._feeds: dict[Node, tuple[Node, ...]] = {}  # the products that an alias is a factor of
        self._owner: dict[Node, Operand] = {}  # the operand that a prologue's tensor goes into
        self._label_the_rest()
        for operand in self.operands if in_registers else ():
            self._move_to_registers(operand)

    @property
    def batch(self) -> list[str]:
        return [
            label for label in self.labels[self.firsts[0]] if label and label.startswith("batch")
        ]

    @property
    def is_masked(self) -> bool:
        """Whether a condition on both the row and the column may hide tiles."""
        return any(
            function_of(tensor) == "where"
            and (test := tensor.operation.uses[0]).tensor in self.formulas
            and {ROW, COLUMN} <= self.along(tensor, test)
            for tensor in self.followers
        )

    @property
    def has_scattered_stores(self) -> bool:
        """Whether the results leave as anything but one tile, row by row."""
        first, *others = self.graph.outputs
        return bool(others) or self.labels[first][-1:] != (COLUMN,)

    @property
    def can_split(self) -> bool:
        """Whether the axis that its blocks walk ends in reductions, and all are as long."""
        if self.streams:
            stores_columns = any(self.has(output, COLUMN) for output in self.graph.outputs)
            return bool(self.column_sums) and not (self.needs_whole_rows or stores_columns)
        return len({self.depth_of(product) for product in self.firsts}) == 1

    def depth_of(self, product: Node) -> Expr:
        return product.space.dimensions[self.labels[product].index(DEPTH)].extent

    def has(self, tensor: Node, label: str) -> bool:
        labels = self.labels[tensor]
        return any(label == found and is_real(tensor, dim) for dim, found in enumerate(labels))

    def labels_in(self, reader: Node, use: Use) -> Labels:
        """The labels that an operand has in one of its uses."""
        return tuple(None if dim is None else self.labels[reader][dim] for dim in use.dims)

    def along(self, reader: Node, use: Use) -> set[str | None]:
        """The reader's labels along which an operand varies."""
        return {self.labels[reader][dim] for dim in varying_dims(use)}

    def stays(self, operand: Operand) -> bool:
        """Whether a tile of it with the whole depth would serve all the columns that stream by."""
        return self.streams and operand.sides[0] == ROW

    # ---- Labelling ----

    def _followers(self) -> set[Node]:
        """The first products and all that depends on them."""
        live = self.graph.live
        starts = (t for t in live.order if is_product(t) or isinstance(t.operation, Carried))
        return live.reached_from(starts)

    def _label_followers(self, row: int, column: int) -> None:
        followers = [tensor for tensor in self.graph.live.order if tensor in self.followers]
        axes, anchor = Axes(followers, with_broadcasts=True), self.firsts[0]
        sides = {row: ROW, column: COLUMN}
        names = {axes.of[anchor][d]: sides.get(d, f"batch{d}") for d in anchor.visible_dims()}
        known = set(names)
        for product in self.products:
            own = [
                a for d, a in enumerate(axes.of[product]) if a not in known and is_real(product, d)
            ]
            require(len(own) == 1)
            names[own[0]] = DEPTH if product in self.firsts else WIDTH
        for tensor in followers:
            self._set_labels(tensor, tuple(map(names.get, axes.of[tensor])))
        for product in self.firsts:
            self._check_product(product, ROW, COLUMN, DEPTH)
        for product in self.seconds:
            self._check_product(product, ROW, WIDTH, COLUMN)

    def _set_labels(self, tensor: Node, labels: Labels) -> None:
        real = [label for dim, label in enumerate(labels) if is_real(tensor, dim)]
        require(None not in real and len(set(real)) == len(real))
        self.labels[tensor] = labels
        for dim, label in enumerate(labels):
            if label and is_real(tensor, dim):
                self.extents.setdefault(label, tensor.space.dimensions[dim].extent)

    def _check_product(self, product: Node, m: str, n: str, k: str) -> None:
        assert isinstance(product.operation, Reduce)
        labels = self.labels[product]
        require({m, n, k, *self.batch} == set(labels) and len(labels) == 3 + len(self.batch))
        require([labels[d] for d in range(len(labels)) if d not in product.visible_dims()] == [k])
        operands = {
            frozenset(self.along(product, use) & {m, n, k}): use.tensor
            for use in product.operation.terms
        }
        require(set(operands) == {frozenset({m, k}), frozenset({n, k})})
        require((operands[frozenset({m, k})] in self.followers) == (product in self.seconds))
        require(operands[frozenset({n, k})] not in self.followers)

    def _check_reductions(self) -> None:
        live, self.streams, self.needs_whole_rows = self.graph.live, False, False
        self.column_sums: list[Node] = []
        for tensor in self.labels:
            labels = self.labels[tensor]
            if not is_reduction(tensor) or tensor in self.firsts:
                continue
            summed = {label for d, label in enumerate(labels) if d not in tensor.visible_dims()}
            require(tensor.step or summed in ({COLUMN}, {WIDTH}))
            self.streams = True
            if summed == {COLUMN}:
                self.column_sums.append(tensor)
                self.needs_whole_rows |= any(self.has(t, COLUMN) for t in live.descendants(tensor))
        tiled = {ROW, *self.batch, *([] if self.streams else [COLUMN])}
        real = {label for label in tiled if self.has(self.firsts[0], label)}
        for tensor in self.followers:
            require({label for label in tiled if self.has(tensor, label)} == real)
            require(
                not (self.has(tensor, COLUMN) and self.has(tensor, WIDTH)) or tensor in self.seconds
            )

    def _label_the_rest(self) -> None:
        """Walk up from the followers, so that each tensor has one set of labels and one part."""
        for tensor in reversed(self.graph.live.order):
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
        self.formulas = formulas_of(self.graph)

    def _destinations(self, tensor: Node) -> dict[_Destination, list[Node]]:
        found: dict[_Destination, list[Node]] = {}
        for reader, use in tensor.uses():
            if reader in self.labels and not isinstance(reader.operation, Gather):
                is_factor = reader in self._feeds or is_product(reader)
                operand = None if is_factor else self._owner.get(reader)
                destination = _Destination(self.labels_in(reader, use), is_factor, operand)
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
        self._set_labels(tensor, destination.labels)
        if destination.operand is None:
            self.sides.append(tensor)
        else:
            self._owner[tensor] = destination.operand
            destination.operand.prologue.append(tensor)

    def _add_factor(self, tensor: Node, labels: Labels, readers: list[Node], is_free: bool) -> None:
        products = tuple(dict.fromkeys(p for r in readers for p in self._feeds.get(r, (r,))))
        if only_rearranges(tensor):
            self._set_labels(tensor, labels)
            self._feeds[tensor] = products
            return
        operand = Operand(tensor, labels, list(products), readers)
        operand.aliases = [alias for alias in self._feeds if _leads_from(alias, readers)]
        self.operands.append(operand)
        if not is_free:
            self._add_work(tensor, _Destination(labels, False, operand))

    def _tile_reads(self, tensors: list[Node]) -> dict[tuple[Node, Labels], list[Node]]:
        """The sources that these tensors read along both the rows and the depth, and who does."""
        found: dict[tuple[Node, Labels], list[Node]] = {}
        for tensor in tensors:
            for use in tensor.operation.uses:
                if is_source(use.tensor) and {ROW, DEPTH} <= self.along(tensor, use):
                    found.setdefault((use.tensor, self.labels_in(tensor, use)), []).append(tensor)
        return found

    def _move_to_registers(self, operand: Operand) -> None:
        """Make the one input that a prologue reads the operand."""
        reads = self._tile_reads(operand.prologue)
        if operand.sides[0] != ROW or len(reads) != 1:
            return
        ((root, labels),) = reads
        is_loaded = root.is_input or isinstance(root.operation, Window | Dealt)
        if not is_loaded or root.dtype not in HALF_TYPES:
            return
        work = operand.prologue
        operand.root, operand.labels, operand.prologue = root, labels, []
        operand.in_registers = work
        operand.readers = list(dict.fromkeys(self._tile_reads(work)[root, labels]))


def _leads_from(alias: Node, readers: list[Node]) -> bool:
    while alias not in readers and only_rearranges(alias):
        alias = alias.producers[0]
    return alias in readers
