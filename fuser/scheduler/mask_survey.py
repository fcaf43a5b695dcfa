"""The plan that surveys a kernel's mask first, so that it visits only the tiles which are left."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fuser.arch.costs import costs_of
from fuser.ir.graph.enums import ParallelType
from fuser.ir.graph.naming import main_operations
from fuser.ir.graph.records import Graph
from fuser.scheduler.call import Call
from fuser.scheduler.config import FREE
from fuser.scheduler.cost import Work, least_time, time
from fuser.scheduler.kernels import tiled_choices
from fuser.scheduler.mask_lists import Mask, Tile
from fuser.scheduler.plan import Argument, Buffer, Plan, Step, one_kernel
from fuser.scheduler.tiled import Tiled
from fuser.scheduler.tiled.masks import Repeated
from fuser.scheduler.tiled.structure import COLUMN, ROW, first_products

LISTS = "tile_lists"
_SHARE_SEEN = 0.5  # of the tiles. Only the device knows, so this is what a plan expects.


class Survey(NamedTuple):
    """Each fusion has the original's inputs, and then the outputs of the one before."""

    extremes: Graph
    listing: Graph
    visiting: Graph
    copying: Graph  # the same, with a copy of each of these sources
    copied: frozenset[str]


def survey_of(graph: Graph, dims: tuple[int, int], tile: Tile, repeated: Repeated) -> Survey | None:
    mask = partial(Mask, graph, dims, tile, repeated)
    if not (first := mask()).loaded:
        return None
    copied, extremes = frozenset(x.name for x in first.plainly_read()), first.finding_extremes()
    listing, name = mask().listing(extremes.outputs), graph.name or "_".join(main_operations(graph))
    extremes.name, listing.name = f"{name}_survey", f"{name}_lists"
    plain, copying = (mask().visiting(listing.outputs[0], copies=x) for x in (False, True))
    return Survey(extremes, listing, plain, copying, copied)


def with_lists(
    step: Step,
    call: Call,
    survey_for: Callable[..., Survey | None],
    plan_of: Callable[[Graph, Call], Plan],
) -> Plan | None:
    """None unless the step's mask is read from tensors, and its survey should save time."""
    graph, recipe, costs = step.graph, step.recipe, costs_of(call.target)
    assert isinstance(recipe, Tiled) and step.work
    walks_columns = recipe.walked == COLUMN and COLUMN not in recipe.bounded
    saved = _saving(step.work, call) if walks_columns else 0
    if saved <= least_time(0, 0, costs, call.processors):
        return None
    inputs = zip(graph.inputs, call.inputs, strict=True)
    repeated = frozenset((t.name, d) for t, x in inputs for d, n in enumerate(x.strides) if not n)
    if (survey := survey_for(graph, recipe.dims, _tile_of(graph, recipe), repeated)) is None:
        return None

    chain = _Chain(call)
    if survey.extremes.outputs:
        reason = "they bound the mask in each tile"
        chain.add(plan_of(survey.extremes, chain.call), "mask_extremes", reason)
    chain.add(one_kernel(survey.listing, chain.call, None), LISTS, "hidden tiles are skipped")
    us = least_time(0, chain.buffers[-1].bytes, costs, call.processors)
    chain.steps[-1] = replace(chain.steps[-1], us=us)
    if sum(each.us for each in chain.steps) >= saved:
        return None
    graph, recipe = _visiting(survey, recipe, chain.call)
    chain.add(one_kernel(graph, chain.call, recipe))
    last = replace(step, graph=graph, recipe=recipe, arguments=chain.steps.pop().arguments)
    results = tuple(x.buffer for x in chain.passed)
    return Plan(len(call.inputs), tuple(chain.buffers), (*chain.steps, last), results)


def _saving(work: Work, call: Call) -> float:
    """In microseconds, of a kernel that skips the tiles which it would otherwise visit."""
    steps, costs = work.steps * work.unevenness, costs_of(call.target)
    every, some = (
        time(
            replace(
                work, steps=steps * share, unevenness=1, memory_bytes=work.memory_bytes * share
            ),
            costs,
            call.processors,
        )
        for share in (1, _SHARE_SEEN)
    )
    return every - some


def _tile_of(graph: Graph, recipe: Tiled) -> Tile:
    sizes = {dim: recipe.spans[side] for dim, side in zip(recipe.dims, (ROW, COLUMN), strict=True)}
    if packing := recipe.packing:
        sizes[int(packing.label.removeprefix("batch"))] = packing.count
    return tuple(sizes.get(dim, 1) for dim in first_products(graph)[0].visible_dims())


def _visiting(survey: Survey, recipe: Tiled, call: Call) -> tuple[Graph, Tiled]:
    """Lists are uneven, so tiles queue. The loader brings the mask's sources, if it can all."""
    if recipe.blocks is ParallelType.Persistent and not recipe.cluster:
        recipe = replace(recipe, blocks=ParallelType.Queue)
    staged = {each.name for each in recipe.staged}
    if survey.copied <= staged:
        return survey.visiting, recipe
    for choice in tiled_choices(survey.copying, replace(call, wanted=FREE), recipe.dims):
        if (
            isinstance(other := choice.recipe, Tiled)
            and recipe.has_tiles_of(other)
            and {each.name for each in other.staged} >= staged | survey.copied
        ):
            stages = {name: getattr(other, name) for name in ("loads", "staged", "side_stages")}
            return survey.copying, replace(recipe, **stages)
    return survey.visiting, recipe


class _Chain:
    """Plans that each take the call's inputs, and the results of the one before."""

    def __init__(self, call: Call) -> None:
        self.call, self.inputs = call, [Argument(n, x) for n, x in enumerate(call.inputs)]
        self.buffers, self.steps, self.passed = list[Buffer](), list[Step](), list[Argument]()

    def _allocate(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.inputs) + len(self.buffers) - 1

    def add(self, plan: Plan, name: str = "", reason: str = "") -> None:
        made = (
            replace(plan.buffers[n - plan.inputs], name=name, reason=reason) for n in plan.results
        )
        outputs = [Argument(self._allocate(buffer), buffer.layout) for buffer in made]
        self.steps += plan.steps_on([*self.inputs, *self.passed, *outputs], self._allocate)
        self.passed = outputs
        self.call = replace(self.call, inputs=tuple(x.layout for x in (*self.inputs, *outputs)))
