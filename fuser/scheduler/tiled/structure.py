"""Finding, by rule, the part that each dimension of a fusion plays in one tensor-core kernel.

The first products give ROW, COLUMN, DEPTH and the batch. Labels flow down through what follows
them, and up into everything else, which is duplicated where two uses disagree (x times its own
transpose). If something reduces along COLUMN the kernel *streams*: one block walks all columns of
its rows, and a second product over them brings a new dimension, WIDTH.

    relu(A B) C:    A [ROW, DEPTH]    B [DEPTH, COLUMN]    C [COLUMN, WIDTH]
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from fuser.errors import ScheduleError
from fuser.ir import primitives
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.operations import Carried, Gather, Reduce, Slice, View, Window, function_of
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.sameness import is_real, varying_dims
from fuser.ir.index.expr import Expr
from fuser.scheduler.kinds import is_product, is_reduction, is_source, only_rearranges, reindexes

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


def roll_softmax(graph: Graph, tile: int, slack: float) -> None:
    """Roll the first maximum that follows a product and can be rolled."""
    after = graph.live.reached_from(first_products(graph))
    for tensor in graph.live.order:
        if tensor in after and function_of(tensor) == "max":
            with contextlib.suppress(ScheduleError):
                primitives.roll(tensor, tile, slack)
                return


def _hoist_scales(graph: Graph) -> None:
    for product in first_products(graph):
        if any(map(is_reduction, graph.live.ancestors(product))):
            with contextlib.suppress(ScheduleError):
                primitives.hoist_scale(product)


@dataclass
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


class Structure:
    """Labels a fusion, given which dimensions of its first product are the rows and the columns.

    Gives every output and every product a copy in registers, and duplicates shared operands. With
    `in_registers`, a prologue along the rows works on fragments, so its input can arrive by TMA.
    """

    def __init__(self, graph: Graph, row: int, column: int, in_registers: bool = False) -> None:
        self.graph, self.dims = graph, (row, column)
        if in_registers:
            _hoist_scales(graph)
        followers = self._followers()
        require(not any(map(reindexes, followers)) and followers.issuperset(graph.outputs))
        for output in graph.outputs:
            primitives.cache_before(output)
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
        self.row_sums = Operand(self.firsts[0], ())  # its prologue: other sums along DEPTH
        self._label_the_rest()
        for operand in self.operands if in_registers else ():
            self._move_to_registers(operand)
        require(not self.row_sums.prologue)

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
        anchor, order = self.firsts[0], self.graph.live.order
        named = {row: ROW, column: COLUMN}
        found: dict[Node, dict[int, str]] = {tensor: {} for tensor in self.followers}
        found[anchor] = {d: named.get(d, f"batch{d}") for d in anchor.visible_dims()}
        pairs = [
            ((use.tensor, mine), (tensor, theirs))
            for tensor in order
            if tensor in self.followers
            for use in tensor.operation.uses
            if use.tensor in self.followers
            for mine, theirs in zip(use.tensor.visible_dims(), use.dims, strict=True)
            if theirs is not None and is_real(use.tensor, mine) == is_real(tensor, theirs)
        ]

        def spread() -> None:
            count = -1
            while count != (count := sum(map(len, found.values()))):
                for pair in pairs:
                    for (source, known), (target, dim) in (pair, pair[::-1]):
                        if (label := found[source].get(known)) and is_real(source, known):
                            require(found[target].setdefault(dim, label) == label)
                        elif label:
                            found[target].setdefault(dim, label)

        spread()
        for product in self.products:
            dims = range(len(product.space.dimensions))
            new = [dim for dim in dims if dim not in found[product] and is_real(product, dim)]
            require(len(new) == 1)
            found[product][new[0]] = DEPTH if product in self.firsts else WIDTH
        spread()
        for tensor, labels in found.items():
            self._set_labels(tensor, tuple(map(labels.get, range(len(tensor.space.dimensions)))))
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
        for tensor in self.followers:
            labels = self.labels[tensor]
            if not is_reduction(tensor) or tensor in self.firsts:
                continue
            summed = {label for d, label in enumerate(labels) if d not in tensor.visible_dims()}
            require(tensor.step or summed in ({COLUMN}, {WIDTH}))
            self.streams = True
            if summed == {COLUMN}:
                self.needs_whole_rows |= any(self.has(t, COLUMN) for t in live.descendants(tensor))
        tiled = {ROW, *self.batch, *([] if self.streams else [COLUMN])}
        real = {label for label in tiled if self.has(self.firsts[0], label)}
        for tensor in self.followers:
            require({label for label in tiled if self.has(tensor, label)} == real)
            require(
                not (self.has(tensor, COLUMN) and self.has(tensor, WIDTH)) or tensor in self.seconds
            )

    def _label_the_rest(self) -> None:
        """Walk up from the followers. Each tensor has one set of labels and one destination."""
        feeds: dict[Node, tuple[Node, ...]] = {}  # the products that an alias is an operand of
        owner: dict[Node, Operand] = {}  # the operand that a tensor of a prologue goes into
        for tensor in reversed(self.graph.live.order):
            if tensor in self.followers:
                continue
            wishes: dict[tuple[Labels, str | int], list[Node]] = {}
            for reader, use in tensor.uses():
                if reader in self.labels and not isinstance(reader.operation, Gather):
                    labels = self.labels_in(reader, use)
                    is_factor = reader in feeds or is_product(reader)
                    destination: str | int = "factor" if is_factor else id(owner.get(reader))
                    wishes.setdefault((labels, destination), []).append(reader)
            is_free = is_source(tensor) or tensor in self.formulas
            if isinstance(tensor.operation, Gather):
                require(is_source(tensor) and self.formulas.issuperset(tensor.producers[1:]))
            wanted = [
                (key, readers)
                for key, readers in wishes.items()
                if key[1] == "factor" or not is_free
            ]
            require(is_free or not isinstance(tensor.operation, View | Slice))
            for number, ((labels, destination), readers) in enumerate(wanted):
                is_root = not only_rearranges(tensor)
                is_shared = len(wishes) > 1 if is_free else number < len(wanted) - 1
                twin = (
                    primitives.duplicate(tensor, readers)
                    if is_shared and not (is_free and is_root)
                    else tensor
                )
                if is_reduction(twin):
                    require(len(wanted) == 1 and destination == id(None))
                    require(len(twin.space.dimensions) == twin.ndim + 1)
                    kept = dict(zip(twin.visible_dims(), labels, strict=True))
                    self._set_labels(twin, tuple(kept.get(d, DEPTH) for d in range(twin.ndim + 1)))
                    owner[twin] = self.row_sums
                    self.row_sums.prologue.append(twin)
                    continue
                if destination != "factor":
                    self._set_labels(twin, labels)
                    if operand := owner.get(readers[0]):
                        owner[twin] = operand
                    (operand.prologue if operand else self.sides).append(twin)
                    continue
                products = tuple(dict.fromkeys(p for r in readers for p in feeds.get(r, (r,))))
                if not is_root:
                    self._set_labels(twin, labels)
                    feeds[twin] = products
                    continue
                operand = Operand(twin, labels, list(products), readers)
                operand.aliases = [alias for alias in feeds if _leads_from(alias, readers)]
                self.operands.append(operand)
                if not is_free:
                    self._set_labels(twin, labels)
                    owner[twin] = operand
                    operand.prologue.append(twin)
        self.formulas = formulas_of(self.graph)

    def _tile_reads(self, tensors: list[Node]) -> dict[tuple[Node, Labels], list[Node]]:
        """The sources that these tensors read along both the rows and the depth, and who does."""
        found: dict[tuple[Node, Labels], list[Node]] = {}
        for tensor in tensors:
            for use in tensor.operation.uses:
                if is_source(use.tensor) and {ROW, DEPTH} <= self.along(tensor, use):
                    found.setdefault((use.tensor, self.labels_in(tensor, use)), []).append(tensor)
        return found

    def _move_to_registers(self, operand: Operand) -> None:
        """Make the one input that a prologue reads the operand, with any sums along its rows."""
        reads = self._tile_reads(operand.prologue)
        if operand.sides[0] != ROW or len(reads) != 1:
            return
        ((root, labels),) = reads
        is_loaded = root.is_input or isinstance(root.operation, Window)
        if not is_loaded or root.dtype not in HALF_TYPES:
            return
        work, sums = operand.prologue, self.row_sums.prologue
        if set(self._tile_reads(sums)) == set(reads) and not self.streams:
            require(not any(self.has(tensor, COLUMN) for tensor in sums))
            work, self.row_sums.prologue = work + sums, []
        operand.root, operand.labels, operand.prologue = root, labels, []
        operand.in_registers = work
        operand.readers = list(dict.fromkeys(self._tile_reads(work)[root, labels]))


def _leads_from(alias: Node, readers: list[Node]) -> bool:
    while alias not in readers and only_rearranges(alias):
        alias = alias.producers[0]
    return alias in readers
