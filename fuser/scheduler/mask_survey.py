"""Lists of the tiles that a mask leaves something of, where the mask is read from tensors.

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
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, reduce

import torch

from fuser.arch.costs import costs_of
from fuser.ir import primitives
from fuser.ir.graph.arguments import add_input
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.axes import dimension_of
from fuser.ir.graph.enums import ParallelType
from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.gathering import gathered
from fuser.ir.graph.naming import main_operations
from fuser.ir.graph.numbers import range_of
from fuser.ir.graph.operations import Listing, function_of, hiding_of
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.reductions import reduction
from fuser.ir.graph.sources import constant, counting, extent_value
from fuser.ir.index.expr import ONE, Expr, ceil_divide, expr, maximum
from fuser.scheduler.call import Call
from fuser.scheduler.cost import Work, least_time, time
from fuser.scheduler.kinds import only_rearranges
from fuser.scheduler.masks import Part, Parts, Reader, hiding_masks
from fuser.scheduler.plan import Argument, Buffer, Plan, Step, one_kernel
from fuser.scheduler.tiled import Tiled
from fuser.scheduler.tiled.structure import COLUMN, ROW, first_products

_SHARE_SEEN = 0.5  # of the tiles. Only the device knows, so this is what a plan expects.
_CONNECTIVES = ("and", "or", "not")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_LANES = 32

Tile = tuple[int, ...]  # its size along each dimension of the scores
PlanOf = Callable[[Graph, Call], Plan]


def with_lists(
    step: Step,
    call: Call,
    survey: Callable[[Graph, tuple[int, int], Tile], Survey | None],
    plan_of: PlanOf,
) -> Plan | None:
    """The plan that surveys the step's mask first, if it has one and that should be quicker."""
    recipe, costs = step.recipe, costs_of(call.target)
    assert isinstance(recipe, Tiled) and step.work
    if recipe.walked != COLUMN or COLUMN in recipe.bounded:
        return None
    saved = _saving(step.work, call)
    if saved <= least_time(0, 0, costs, call.processors):
        return None
    if (found := survey(step.graph, recipe.dims, _tile_of(step.graph, recipe))) is None:
        return None
    plan = found.ahead_of(step, call, plan_of)
    return plan if sum(each.us for each in plan.steps[:-1]) < saved else None


def _saving(work: Work, call: Call) -> float:
    """In microseconds, of a kernel that skips the tiles which it would otherwise visit."""
    steps, costs = work.steps * work.unevenness, costs_of(call.target)
    every, some = (
        time(replace(work, steps=steps * share, unevenness=1), costs, call.processors)
        for share in (1, _SHARE_SEEN)
    )
    return every - some


def _tile_of(graph: Graph, recipe: Tiled) -> Tile:
    sizes = {dim: recipe.spans[side] for dim, side in zip(recipe.dims, (ROW, COLUMN), strict=True)}
    if packing := recipe.packing:
        sizes[int(packing.label.removeprefix("batch"))] = packing.count
    return tuple(sizes.get(dim, 1) for dim in first_products(graph)[0].visible_dims())


def survey_of(graph: Graph, dims: tuple[int, int], tile: Tile) -> Survey | None:
    return Survey(graph, dims, tile) if _Mask(graph, dims, tile).loaded else None


class _Mask:
    """All that hides scores in one graph, to which it adds the tensors that survey it."""

    def __init__(self, graph: Graph, dims: tuple[int, int], tile: Tile) -> None:
        scores = first_products(graph)[0]
        self.graph, self.tile, self.formulas = graph, tile, formulas_of(graph)
        self.extents = [dimension.extent for dimension in scores.visible()]
        self.walked = scores.visible_dims().index(dims[1])
        self.sides = {dim for dim, size in enumerate(tile) if size > 1}
        self._counter = cache(partial(counting, graph))
        # The second, with the dimensions of both. Work that shares it can share a kernel.
        self._along = cache(lambda a, b: pointwise("add", pointwise("mul", a, 0), b))
        parts, along = Parts(), tuple(range(scores.ndim))
        tests = {m: parts.of(m.operation.uses[0], along) for m in hiding_masks(graph, dims)}
        self.loaded = [mask for mask, test in tests.items() if test.loaded_along & self.sides]
        self.tests = {
            m: x for m, x in tests.items() if m in self.loaded or x.tensor in self.formulas
        }
        self.unbounded = [
            *dict.fromkeys(x for y in self.tests.values() for x in self._unbounded(y))
        ]

    def _samples(self, part: Part) -> dict[int, int]:
        """How many values it can take along each side of a tile."""
        tile, grain = self.tile, part.grain
        return {d: tile[d] // math.gcd(tile[d], grain[d]) for d in sorted(self.sides & {*grain})}

    def _is_bounded(self, part: Part) -> bool:
        """By the lowering, as it stands."""
        is_steady = all(self._samples(part).get(dim, 1) == 1 for dim in part.loaded_along)
        return is_steady and part.tensor in self.formulas

    def _is_coarse(self, part: Part) -> bool:
        return math.prod(self._samples(part).values()) <= max(self.tile)

    def _unbounded(self, part: Part) -> list[Part]:
        """The parts whose extremes must be found."""
        if self._is_bounded(part):
            return []
        tensor, function = part.tensor, function_of(part.tensor)
        compares_ranges = function in _COMPARISONS and all(
            x.tensor.dtype in (torch.int32, torch.int64)
            and (self._is_coarse(x) or self._is_bounded(x))
            for x in part.operands
        )
        joins = tensor.dtype is torch.bool and (function in _CONNECTIVES or only_rearranges(tensor))
        if self._is_coarse(part) or not (joins or compares_ranges):
            return [part]
        return [found for operand in part.operands for found in self._unbounded(operand)]

    def _place(self, part: Part, dim: int) -> int:
        """The dimension of a part's tables that counts the tiles along this one of the scores.

        All parts that have one side share a shape, and so a kernel.
        """
        return self.walked if [*self._samples(part)] == [dim] else dim

    def _count(self, dim: int) -> Expr:
        return ceil_divide(self.extents[dim], self.tile[dim])

    # ---- The first kernel ----

    def find_extremes(self) -> None:
        self.graph.set_outputs(x for part in self.unbounded for x in self._extremes(part))

    def _extremes(self, part: Part) -> list[Node]:
        """Its dimensions count tiles, and further ones count the samples in a tile."""
        samples, first, counter = self._samples(part), len(self.tile), self._counter
        rank, is_one_sided = first + max(len(samples), 1), len(samples) == 1
        positions = {d: counter(self.extents[d], d, rank) for d in part.grain if d not in samples}
        exists = [] if samples else [pointwise("ge", counter(ONE, first, rank), 0)]
        for place, (dim, count) in enumerate(samples.items(), first):
            tiles = reduce(maximum, map(self._count, self.sides if is_one_sided else [dim]))
            number = counter(tiles, self._place(part, dim), rank)
            sample = counter(expr(max(self.tile) if is_one_sided else count), place, rank)
            # A kernel's addresses and its values share no work.
            positions[dim], position = (
                _sampled(number, self.tile[dim], sample, count) for _ in "av"
            )
            exists.append(pointwise("lt", position, extent_value(self.graph, self.extents[dim])))
            exists.append(pointwise("lt", self._along(number, sample), count))
        value, dtype, inside = Reader(positions).at(part), part.tensor.dtype, _all(exists)
        least = False if dtype is torch.bool else range_of(dtype)[0]

        def greatest(values: Node) -> Node:
            values = pointwise("where", inside, values, least, dtype=dtype)
            return reduction("max", [values], range(first, rank), dtype)

        return [pointwise("not", greatest(pointwise("not", value))), greatest(value)]

    # ---- The second ----

    def list_tiles(self, tables: list[Node]) -> None:
        graph, rank = self.graph, len(self.tile)
        given = [add_input(graph, _open_shape(x), x.dtype) for x in tables]
        extremes = dict(zip(self.unbounded, zip(given[::2], given[1::2], strict=True), strict=True))
        positions = {d: counting(graph, extent, d, rank) for d, extent in enumerate(self.extents)}

        def with_the_same_bounds(part: Part) -> Node | None:
            """Its least value at the start of each tile, and its greatest in the rest."""
            if part not in extremes:
                return None
            index = dict.fromkeys(range(rank), constant(graph, 0, torch.int32))
            for dim in part.grain:
                number = pointwise("floor_divide", positions[dim], self.tile[dim])
                index[self._place(part, dim)] = number
            least, greatest = (gathered(table, index) for table in extremes[part])
            place = pointwise("remainder", positions[self.walked], self.tile[self.walked])
            if part.tensor.dtype is torch.bool:
                return pointwise("or", least, _all([greatest, pointwise("gt", place, 0)]))
            return pointwise("where", pointwise("gt", place, 0), greatest, least)

        reader, anywhere = (
            Reader(positions, with_the_same_bounds),
            pointwise("ge", positions[self.walked], 0),
        )
        shown = {mask: _shown(mask, reader.at(test)) for mask, test in self.tests.items()}
        visible, passes = (
            _all([anywhere, *map(shown.__getitem__, x)]) for x in (shown, self.loaded)
        )
        counts = [ONE if n == 1 else self._count(d) for d, n in enumerate(visible.shape)]
        del counts[self.walked]
        length = ceil_divide(self._count(self.walked) + 1, _LANES) * _LANES
        uses = tuple(Use(x, (None,) * rank) for x in (visible, passes))
        listing = Listing(uses, self.walked, self.tile)
        lists = graph.add(listing, map(dimension_of, [*counts, length]), torch.int32, "tile_lists")
        graph.set_outputs([lists])
        for _ in counts[1:]:
            primitives.merge(lists, 0)
        primitives.split(lists, 1, _LANES)
        primitives.parallelize(lists, 0, ParallelType.BIDx)
        primitives.parallelize(lists, 2, ParallelType.TIDx)

    # ---- The kernel itself ----

    def visit(self, lists: Node) -> None:
        given = add_input(self.graph, _open_shape(lists), torch.int32)
        self.graph.rename(given, self.graph.free_name("tile_lists"))
        for mask in self.loaded:
            primitives.visit(mask, self.walked, given, self.tile)


def _all(conditions: list[Node]) -> Node:
    return reduce(lambda a, b: pointwise("and", a, b), conditions)


def _sampled(number: Node, size: int, sample: Node, samples: int) -> Node:
    return pointwise(
        "add", pointwise("mul", number, size), pointwise("mul", sample, size // samples)
    )


def _shown(mask: Node, test: Node) -> Node:
    hiding = hiding_of(mask)
    return pointwise("not", test) if hiding and hiding.where_true else test


def _open_shape(tensor: Node) -> list[int | None]:
    return [1 if size == 1 else None for size in tensor.shape]


class Survey:
    """The three fusions. Each has the original's inputs, and then the outputs of the one before."""

    def __init__(self, original: Graph, dims: tuple[int, int], tile: Tile) -> None:
        first, second, third = (_Mask(original.copy(), dims, tile) for _ in range(3))
        first.find_extremes()
        second.list_tiles(first.graph.outputs)
        third.visit(second.graph.outputs[0])
        self.extremes, self.listing, self.visiting = first.graph, second.graph, third.graph
        name = original.name or "_".join(main_operations(original))
        self.extremes.name, self.listing.name = f"{name}_survey", f"{name}_lists"

    def ahead_of(self, step: Step, call: Call, plan_of: PlanOf) -> Plan:
        """The plan that surveys the mask, and then takes the step."""
        inputs = [Argument(number, layout) for number, layout in enumerate(call.inputs)]
        buffers: list[Buffer] = []
        steps: list[Step] = []
        passed: list[Argument] = []

        def allocate(buffer: Buffer) -> int:
            buffers.append(buffer)
            return len(inputs) + len(buffers) - 1

        def add(planner: Callable[[Call], Plan], name: str = "", reason: str = "") -> None:
            plan = planner(replace(call, inputs=tuple(x.layout for x in (*inputs, *passed))))
            made = (
                replace(plan.buffers[n - plan.inputs], name=name, reason=reason)
                for n in plan.results
            )
            outputs = [Argument(allocate(buffer), buffer.layout) for buffer in made]
            steps.extend(plan.steps_on([*inputs, *passed, *outputs], allocate))
            passed[:] = outputs

        recipe = step.recipe
        assert isinstance(recipe, Tiled)
        if recipe.blocks is ParallelType.Persistent and not recipe.cluster:  # lists are uneven
            recipe = replace(recipe, blocks=ParallelType.Queue)
        if self.extremes.outputs:
            add(
                lambda x: plan_of(self.extremes, x),
                "mask_extremes",
                "they bound the mask in each tile",
            )
        add(
            lambda x: one_kernel(self.listing, x, None),
            "tile_lists",
            "tiles that the mask hides are skipped",
        )
        steps[-1] = replace(
            steps[-1], us=least_time(0, buffers[-1].bytes, costs_of(call.target), call.processors)
        )
        add(lambda x: one_kernel(self.visiting, x, recipe))
        steps[-1] = replace(step, graph=self.visiting, recipe=recipe, arguments=steps[-1].arguments)
        return Plan(len(inputs), tuple(buffers), tuple(steps), tuple(x.buffer for x in passed))
