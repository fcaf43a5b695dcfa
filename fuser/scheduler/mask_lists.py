"""The fusions that list the tiles which a mask leaves, where the mask is read from tensors.

The lowering can bound a condition over a tile only if it loads nothing that changes within the
tile. So a first kernel finds, for each tile, the least and the greatest value of each part that
does, and looks at no more elements than that part's grain requires:

    table[i // 128, j // 128]     nothing to find
    doc[i] == doc[j]              of doc[i] and of doc[j], from 128 elements a tile
    mask[i, j]                    of the whole, from every element

A second kernel bounds the condition with these, and lists the tiles for `visit`. Both have only
the dimensions that the mask has, so heads that share it share their work.
"""

from __future__ import annotations

import math
from functools import cache, reduce

import torch

from fuser.ir import primitives
from fuser.ir.graph.arguments import add_input
from fuser.ir.graph.axes import dimension_of
from fuser.ir.graph.enums import ParallelType
from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.gathering import gathered
from fuser.ir.graph.numbers import range_of
from fuser.ir.graph.operations import Dealt, Listing, function_of, hiding_of
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.reductions import reduction
from fuser.ir.graph.sources import constant, counting, extent_value
from fuser.ir.index.expr import ONE, ceil_divide, expr, maximum
from fuser.language import ops
from fuser.language.handles import Tensor, node_of, tensor_of
from fuser.scheduler.kinds import is_source, only_rearranges
from fuser.scheduler.tiled.masks import Part, Repeated, hiding_masks
from fuser.scheduler.tiled.structure import first_products

_CONNECTIVES = ("and", "or", "not")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_INDEX_TYPES = (torch.int32, torch.int64)
_LANES = 32

Tile = tuple[int, ...]  # its size along each dimension of the scores


class Mask:
    """All that hides scores in a copy of a graph, of which one method makes one fusion."""

    def __init__(self, graph: Graph, dims: tuple[int, int], tile: Tile, repeated: Repeated) -> None:
        self.graph = graph = graph.copy()
        scores, self.tile, self.formulas = first_products(graph)[0], tile, formulas_of(graph)
        self.extents = [dimension.extent for dimension in scores.visible()]
        self.counts = list(map(ceil_divide, self.extents, tile))
        self.walked = scores.visible_dims().index(dims[1])
        self.is_split = any(isinstance(t.operation, Dealt) for t in graph.live.order)
        self.sides = {dim for dim, size in enumerate(tile) if size > 1}
        tests = {mask: Part.test_of(mask, repeated) for mask in hiding_masks(graph, dims)}
        self.loaded = [m for m, test in tests.items() if any(map(self._samples, test.loads))]
        self.tests = {
            m: x for m, x in tests.items() if m in self.loaded or x.tensor in self.formulas
        }
        self.unbounded = self._unbounded()
        self._counter = cache(lambda *place: tensor_of(counting(graph, *place)))
        self._along_both = cache(lambda tile, sample: tile * 0 + sample)

    def _samples(self, part: Part) -> dict[int, int]:
        """How many values it can take along each side of a tile."""
        tile, grain = self.tile, part.grain
        return {d: tile[d] // math.gcd(tile[d], grain[d]) for d in sorted(self.sides & {*grain})}

    def _is_bounded(self, part: Part) -> bool:
        """By the lowering, as it stands."""
        is_steady = all(math.prod(self._samples(x).values()) == 1 for x in part.loads)
        return is_steady and part.tensor in self.formulas

    def _is_coarse(self, part: Part) -> bool:
        return math.prod(self._samples(part).values()) <= max(self.tile)

    def _can_be_bounded_by_operands(self, part: Part) -> bool:
        """Arithmetic on two ranges could wrap, so only comparisons and logic will do."""
        if function_of(part.tensor) in _COMPARISONS:
            are_integers = all(x.tensor.dtype in _INDEX_TYPES for x in part.operands)
            are_cheap = all(self._is_coarse(x) or self._is_bounded(x) for x in part.operands)
            return are_integers and are_cheap
        is_logic = function_of(part.tensor) in _CONNECTIVES or only_rearranges(part.tensor)
        return is_logic and part.tensor.dtype is torch.bool

    def _unbounded(self) -> list[Part]:
        """The parts whose extremes must be found."""
        parts, found = list(dict.fromkeys(self.tests.values())), []
        for part in (x for x in parts if not self._is_bounded(x)):  # which grow
            if self._is_coarse(part) or not self._can_be_bounded_by_operands(part):
                found.append(part)
            else:
                parts += [x for x in dict.fromkeys(part.operands) if x not in parts]
        return found

    def _place(self, part: Part, dim: int) -> int:
        """Where its tables count the tiles. Parts of one side share a shape, and so a kernel."""
        return self.walked if [*self._samples(part)] == [dim] else dim

    def _extent(self, dim: int) -> Tensor:
        return tensor_of(extent_value(self.graph, self.extents[dim]))

    def _at(self, part: Part, positions: dict[int, Tensor], stand_ins: dict[Part, Node]) -> Tensor:
        if self.is_split and (j := positions.get(self.walked)) is not None:
            run, parts = self.tile[self.walked], self._extent(0)
            positions = positions | {self.walked: (j // run * parts + positions[0]) * run + j % run}
        return tensor_of(part.at({dim: node_of(x) for dim, x in positions.items()}, stand_ins))

    def finding_extremes(self) -> Graph:
        self.graph.set_outputs(node_of(x) for part in self.unbounded for x in self._extremes(part))
        return self.graph

    def _extremes(self, part: Part) -> list[Tensor]:
        """Further dimensions count the samples in a tile, and are reduced."""
        samples, first, counter = self._samples(part), len(self.tile), self._counter
        rank, is_one_sided = first + max(len(samples), 1), len(samples) == 1
        positions = {dim: counter(self.extents[dim], dim, rank) for dim in part.grain}
        exists = counter(ONE, first, rank) >= 0
        for place, (dim, count) in enumerate(samples.items(), first):
            tiles = reduce(
                maximum, (self.counts[d] for d in (self.sides if is_one_sided else [dim]))
            )
            number = counter(tiles, self._place(part, dim), rank)
            sample = counter(expr(max(self.tile) if is_one_sided else count), place, rank)
            size, end = self.tile[dim], self._extent(dim)
            # Twice, as a kernel's addresses share no work with its values.
            positions[dim], position = (number * size + sample * (size // count) for _ in range(2))
            exists = exists & (position < end) & (self._along_both(number, sample) < count)
        value = self._at(part, positions, {})
        within = range(first, rank)
        if value.dtype is torch.bool:  # one count is quicker than two votes
            ones = node_of(ops.cast(value & exists, torch.int32))
            held = tensor_of(reduction("sum", [ones], within, torch.int32))
            return [held >= math.prod(samples.values()), held > 0]
        least = range_of(value.dtype)[0]
        low, high = (ops.max(ops.where(exists, x, least), within) for x in (~value, value))
        return [~low, high]

    def listing(self, tables: list[Node]) -> Graph:
        graph, rank = self.graph, len(self.tile)
        positions = [self._counter(extent, dim, rank) for dim, extent in enumerate(self.extents)]
        given = [add_input(graph, _open_shape(table), table.dtype) for table in tables]
        # A part gives way to what has the same bounds: its least value, and then its greatest.
        is_later, stand_ins = positions[self.walked] % self.tile[self.walked] > 0, {}
        for part, *extremes in zip(self.unbounded, given[::2], given[1::2], strict=True):
            index = dict.fromkeys(range(rank), constant(graph, 0, torch.int32))
            index |= {
                self._place(part, d): node_of(positions[d] // self.tile[d]) for d in part.grain
            }
            low, high = (tensor_of(gathered(table, index)) for table in extremes)
            is_condition = low.dtype is torch.bool
            stand_ins[part] = node_of(
                low | high & is_later if is_condition else ops.where(is_later, high, low)
            )
        visible = passes = positions[self.walked] >= 0
        for mask, test in self.tests.items():
            holds = self._at(test, dict(enumerate(positions)), stand_ins)
            shows = ~holds if (hiding := hiding_of(mask)) and hiding.where_true else holds
            visible, passes = visible & shows, passes & shows if mask in self.loaded else passes

        counts = [ONE if n == 1 else self.counts[dim] for dim, n in enumerate(visible.shape)]
        length = ceil_divide(counts.pop(self.walked) + 1, _LANES) * _LANES
        uses = tuple(Use(node_of(x), (None,) * rank) for x in (visible, passes))
        dimensions = map(dimension_of, [*counts, length])
        lists = graph.add(Listing(uses, self.walked, self.tile), dimensions, torch.int32, "lists")
        graph.set_outputs([lists])
        for _ in counts[1:]:
            primitives.merge(lists, 0)
        primitives.split(lists, 1, _LANES)
        primitives.parallelize(lists, 0, ParallelType.BIDx)
        primitives.parallelize(lists, 2, ParallelType.TIDx)
        return graph

    def visiting(self, lists: Node, copies: bool = False) -> Graph:
        """A copy of what partial tiles read is no formula, and so may go through the pipeline."""
        given = add_input(self.graph, _open_shape(lists), torch.int32)
        self.graph.rename(given, self.graph.free_name("tile_lists"))
        for mask in self.loaded:
            primitives.visit(mask, self.walked, given, self.tile)
        for source in self.plainly_read() if copies else ():
            primitives.cache_after(source)
        return self.graph

    def plainly_read(self) -> list[Node]:
        """The sources that change within a step."""
        read = (part for mask in self.loaded for part in self.tests[mask].loads)
        changing = (x.tensor for x in read if self._samples(x).get(self.walked, 1) > 1)
        return [*dict.fromkeys(x for x in changing if is_source(x) and x in self.formulas)]


def _open_shape(tensor: Node) -> list[int | None]:
    return [1 if size == 1 else None for size in tensor.shape]
