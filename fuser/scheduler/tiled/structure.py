"""Finding, by rule, the part that each dimension of a fusion plays in one tensor-core kernel.

The first products give ROW, COLUMN, DEPTH and the batch. Labels flow down through what follows
them, and up into everything else, which is duplicated where two uses disagree (x times its own
transpose). If something reduces along COLUMN the kernel *streams*: one block walks all columns of
its rows, and a second product over them brings a new dimension, WIDTH.

    relu(A B) C:    A [ROW, DEPTH]    B [DEPTH, COLUMN]    C [COLUMN, WIDTH]

Blocks own the axes in `owned`, and the others are walked or whole. A later product that sums an
owned axis, as relu(A B)' D does, is *added* to global memory in each step. Where no product
follows, the blocks of a cluster may instead *hold* whole rows, and exchange their sums.
"""

from __future__ import annotations

import torch

from fuser.ir import primitives
from fuser.ir.algebra.rolling import can_roll
from fuser.ir.graph.axes import Dim, Kind
from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.operations import (
    Accumulated,
    Carried,
    Pieces,
    Reduce,
    function_of,
)
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.sameness import Axes, is_real
from fuser.ir.graph.segments import beyond_one_kernel, is_joined, ragged_of
from fuser.ir.index.expr import Expr
from fuser.scheduler.kinds import is_product, is_reduction, reindexes
from fuser.scheduler.outputs import copy_in_registers
from fuser.scheduler.tiled.labels import COLUMN, DEPTH, ROW, WIDTH, DoesNotFit, Labelling, require
from fuser.scheduler.tiled.raw_tiles import RawInputs
from fuser.scheduler.tiled.upstream import Operand, Upstream

__all__ = ["COLUMN", "DEPTH", "ROW", "WIDTH", "DoesNotFit", "Operand", "Structure"]

Sides = tuple[str, ...]


def first_products(graph: Graph) -> list[Node]:
    """Those that depend on no other product."""
    products = list(filter(is_product, graph.live.order))
    later = graph.live.reached_from(reader for p in products for reader in p.consumers)
    return [product for product in products if product not in later]


def followers_of(graph: Graph) -> list[Node]:
    """The first products and all that depends on them, in order."""
    return sorted(graph.live.reached_from(first_products(graph)), key=graph.live.place.__getitem__)


def roll_maxima(graph: Graph, tile: int, slack: float) -> None:
    """Roll each maximum of the scores that can be rolled. No loop walks what a second gives."""
    live, firsts = graph.live, first_products(graph)
    seconds = (t for t in live.order if is_product(t) and t not in firsts)
    after = live.reached_from(firsts) - live.reached_from(seconds)
    for tensor in [t for t in graph.live.order if t in after]:
        if function_of(tensor) == "max" and tensor in graph.live and can_roll(tensor):
            primitives.roll(tensor, tile, slack)


def accumulate_sums(graph: Graph, dims: tuple[int, int], rows: int) -> None:
    """Add the products that sum the rows to memory, if at least as many sum the columns."""
    firsts = first_products(graph)
    if not (later := [t for t in graph.live.order if is_product(t) and t not in firsts]):
        return
    axes = Axes(followers_of(graph))
    row, column = (axes.of[firsts[0]][dim] for dim in dims)
    down, along = ([t for t in later if axes.reduced_by(t) == {x}] for x in (row, column))
    for product in down:
        is_stored = product.is_output and product.dtype is torch.float32 and not product.consumers
        require(is_stored and len(down) <= len(along) and len(product.operation.uses) == 2)
        require(axes.of[product].count(row) == 1)  # as it is not in (x @ x.T) @ w
        tiles, _ = primitives.split(product, Dim(axes.of[product].index(row)), rows)
        primitives.accumulate(product, tiles)


def names_to_split(graph: Graph, dims: tuple[int, int]) -> tuple[str, ...]:
    """The reductions along the columns, or without any the first products."""
    firsts, followers = first_products(graph), followers_of(graph)
    axes = Axes(followers)
    sums = [t for t in followers if axes.of[firsts[0]][dims[1]] in axes.reduced_by(t)]
    return tuple(tensor.name for tensor in sums or firsts)


class Structure(Labelling):
    """Labels a fusion, given which dimensions of its first product are the rows and the columns.

    Gives every output and every product a copy in registers, and duplicates shared operands. A
    prologue along a side that is `in_registers` works on fragments, so its sources arrive raw.
    """

    def __init__(
        self,
        graph: Graph,
        row: int,
        column: int,
        in_registers: Sides = (),
        raw: RawInputs = (),
        holds_rows: bool = False,
    ) -> None:
        super().__init__(graph)
        self.dims, self.raw_inputs, self.holds_rows = (row, column), raw, holds_rows
        followers = self._followers()
        require(not any(map(reindexes, followers)) and followers.issuperset(graph.outputs))
        require(not beyond_one_kernel(graph))
        copy_in_registers(graph)
        self.firsts = first_products(graph)
        self.later = [t for t in graph.live.order if is_product(t) and t not in self.firsts]
        self.accumulated = [t for t in graph.outputs if isinstance(t.operation, Accumulated)]
        self.added = [output.producers[0].producers[0] for output in self.accumulated]
        self.seconds = [product for product in self.later if product not in self.added]
        self.products = [*self.firsts, *self.seconds, *self.added]
        self.results = {t: primitives.cache_after(t) for t in (*self.firsts, *self.seconds)}
        self.followers = self._followers()
        self.of_sums = graph.live.reached_from(self.added)
        pieces = (t for t in graph.live.order if isinstance(t.operation, Pieces))
        self.pieces = [tensor for tensor in pieces if tensor not in self.of_sums]
        self.partials = [tensor.producers[0] for tensor in self.pieces]  # along owned axes
        self._label_followers(row, column)
        self._check_reductions()
        upstream = Upstream(self, self.followers)
        self.operands, self.sides = upstream.operands, upstream.sides
        self.formulas = formulas_of(graph)
        self.in_registers = in_registers
        for operand in [x for x in self.operands if x.sides[0] in in_registers]:
            upstream.move_to_registers(operand, () if self.streams else raw)

    @property
    def batch(self) -> list[str]:
        labels = (x for x in self.labels[self.firsts[0]] if x and x.startswith("batch"))
        return sorted(labels, key=lambda label: label != self.segments)

    @property
    def segments(self) -> str | None:
        """The axis of the batch that the results hide, as they join their segments."""
        output = self.graph.outputs[0]
        label = self.labels[output][ragged_of(output).segment] if is_joined(output) else None
        return label if label and label.startswith("batch") else None

    @property
    def owned(self) -> tuple[str, ...]:
        """The axes of the first products whose tiles go to different blocks."""
        return (ROW,) if self.streams else (ROW, COLUMN)

    @property
    def across(self) -> str:
        """The axis that the last products' results have beside the rows."""
        return WIDTH if self.streams else COLUMN

    @property
    def can_share_width(self) -> bool:
        """Whether blocks could each own a part of the width, and compute the scores again."""
        sums = (t for t in self.followers if is_reduction(t) and t not in self.seconds)
        return len(self.extents_of(WIDTH)) == 1 and not any(self.has(t, WIDTH) for t in sums)

    @property
    def passes_twice(self) -> bool:
        """Whether a reduction of a tile waits for another, as a sum for its maximum."""
        return self.holds_rows or any(len(tensor.consumers) > 1 for tensor in self.partials)

    @property
    def is_masked(self) -> bool:
        return bool(self.masks)

    @property
    def masks(self) -> list[Node]:
        """Each `where` whose condition, on both the row and the column, may hide tiles."""
        return [
            tensor
            for tensor in self.followers
            if function_of(tensor) == "where"
            and (test := tensor.operation.uses[0]).tensor in self.formulas
            and {ROW, COLUMN} <= self.along(tensor, test)
            and not self._only_picks(tensor)
        ]

    def _only_picks(self, where: Node) -> bool:
        """As a loss picks its target's score, beside sums that need every tile."""
        is_summed = all(x.reduces and not is_product(x) for x in where.consumers)
        return is_summed and not self.graph.live.reached_from([where]).issuperset(self.column_sums)

    @property
    def has_scattered_stores(self) -> bool:
        """Whether the results leave as anything but one tile, row by row."""
        first, *others = self.graph.outputs
        return bool(others or self.pieces) or self.labels[first][-1:] != (COLUMN,)

    @property
    def can_split(self) -> bool:
        """Whether the axis that its blocks walk ends in reductions, and all are as long."""
        if self.streams:
            stores_columns = any(self.has(output, COLUMN) for output in self.graph.outputs)
            return bool(self.column_sums) and not (self.needs_whole_rows or stores_columns)
        return not (self.pieces or self.holds_rows) and len(self.extents_of(DEPTH)) == 1

    def extents_of(self, label: str) -> set[Expr]:
        """In all the products that have the axis."""
        return {
            product.space.dimensions[self.labels[product].index(label)].extent
            for product in self.products
            if label in self.labels[product]
        }

    def reduced_by(self, tensor: Node) -> set[str | None]:
        pairs = zip(self.labels[tensor], tensor.space.dimensions, strict=True)
        return {label for label, dimension in pairs if dimension.kind is Kind.Reduction}

    def stays(self, operand: Operand) -> bool:
        """Whether a tile of it with the whole depth would serve all the columns that stream by."""
        return self.streams and ROW in operand.sides

    def factor_of(self, product: Node) -> Node:
        """The operand of a later product that follows from the first ones."""
        assert isinstance(product.operation, Reduce)
        terms = (use.tensor for use in product.operation.terms)
        return next(t for t in terms if self.has(t, ROW) and self.has(t, COLUMN))

    def same_tiles(self) -> dict[int, int]:
        """For each operand of a later product that a first one reads too, that other's number."""
        return {
            number: other
            for number, later in enumerate(self.operands)
            for other, first in enumerate(self.operands)
            if first.root is later.root
            and first.labels == tuple(DEPTH if x == WIDTH else x for x in later.labels)
            and WIDTH in later.labels
        }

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
        names |= {axes.of[output][0]: ROW for output in self.accumulated}  # which counts its tiles
        listed = self.graph.live.reached_from(self.pieces)
        for tensor in followers:
            if tensor in listed:  # it takes its loops from its reduction
                self.labels[tensor] = (None,) * tensor.ndim
            else:
                self.set_labels(tensor, tuple(map(names.get, axes.of[tensor])))
        for product in self.firsts:
            self._check_product(product, ROW, COLUMN, DEPTH)
        for product in self.seconds:
            self._check_product(product, ROW, WIDTH, COLUMN)
        for product in self.added:
            self._check_product(product, COLUMN, WIDTH, ROW)

    def _check_product(self, product: Node, m: str, n: str, k: str) -> None:
        assert isinstance(product.operation, Reduce)
        labels = self.labels[product]
        require({m, n, k, *self.batch} == set(labels) and len(labels) == 3 + len(self.batch))
        require(self.reduced_by(product) == {k})
        operands = {
            frozenset(self.along(product, use) & {m, n, k}): use.tensor
            for use in product.operation.terms
        }
        require(set(operands) == {frozenset({m, k}), frozenset({n, k})})
        require((operands[frozenset({m, k})] in self.followers) == (product in self.later))
        require(operands[frozenset({n, k})] not in self.followers)

    def _check_reductions(self) -> None:
        live, self.streams, self.needs_whole_rows = self.graph.live, False, False
        self.column_sums: list[Node] = []
        for tensor in self.labels:
            labels = self.labels[tensor]
            if tensor in self.partials:
                require(self.reduced_by(tensor) & {ROW, COLUMN})
            if not is_reduction(tensor) or tensor in (*self.firsts, *self.partials, *self.added):
                continue
            summed = {label for d, label in enumerate(labels) if d not in tensor.visible_dims()}
            require(tensor.step or summed in ({COLUMN}, {WIDTH}))
            self.streams = not self.holds_rows
            if summed == {COLUMN}:
                self.column_sums.append(tensor)
                self.needs_whole_rows |= any(self.has(t, COLUMN) for t in live.descendants(tensor))
        tiled = {*self.batch, *((ROW,) if self.holds_rows else self.owned)}
        real = {label for label in tiled if self.has(self.firsts[0], label)}
        for tensor in self.followers - live.reached_from(self.partials) - self.of_sums:
            require({label for label in tiled if self.has(tensor, label)} == real)
            require(
                not (self.has(tensor, COLUMN) and self.has(tensor, WIDTH)) or tensor in self.seconds
            )
