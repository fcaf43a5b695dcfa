"""The ways in which one fusion can be one kernel, or one that is split, and their times."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fuser.arch.costs import costs_of
from fuser.ir.algebra.partials import Partials, Shares
from fuser.ir.algebra.splitting import LONGEST_PART, MOST_PARTS
from fuser.ir.graph.operations import function_of
from fuser.ir.graph.records import Graph
from fuser.scheduler import threaded, tiled
from fuser.scheduler.call import Call
from fuser.scheduler.config import Config
from fuser.scheduler.cost import Work, least_time, merging_time, time, usable
from fuser.scheduler.recipes import Recipe, config_of
from fuser.scheduler.restacking import Restacking
from fuser.scheduler.tiled.work import Counter

AS_IT_STANDS = 0.97  # the user's own graph as one kernel wins a near tie
_WAVES = (1, 2, 3, 4, 6, 8)  # that a split may aim to fill
_FEWEST_STEPS = 2  # of a part
_AT_MOST_BUSY = 0.75
_LITTLE_SCRATCH = 8 << 20  # a call that fills the GPU as it is takes no more for a split
_FITTED = 1.01  # a usual tile wins a near tie, as it may be compiled already
_MOST_SUMS = 128 * 256  # that a block has registers for
_NOTICEABLE_US = 0.5
_MARGIN = 1.02  # by which a split or stream-K must win, as it takes memory


@dataclass(frozen=True)
class Choice:
    graph: Graph
    call: Call
    us: float
    recipe: Recipe
    work: Work
    parts: int = 1
    runs: int = 0  # of the recipe's, in each part
    partials: Partials | None = None  # if it reduces along axes that blocks own
    restacking: Restacking | None = None  # if a copy puts its result in order

    @property
    def is_tiled(self) -> bool:
        return isinstance(self.recipe, tiled.Tiled)

    @property
    def config(self) -> Config:
        """Blocks that each reduce their own piece have no split to set."""
        follows = self.partials or (self.parts > 1 and not self.is_tiled)
        return config_of(self.recipe, None if follows else self.parts)

    @property
    def kind(self) -> tuple[Graph, type[Recipe], bool, bool, Partials | None]:
        is_stream_k = self.work.exchanged_bytes > 0
        return self.graph, type(self.recipe), self.parts > 1, is_stream_k, self.partials


def threaded_choices(graph: Graph, call: Call) -> list[Choice]:
    """The quickest first. Each other one is a kernel more to compile, so it must win clearly."""
    costs, found = costs_of(call.target), threaded.recipes_of(graph, call)
    choices = [
        Choice(graph, call, time(work, costs, call.processors), recipe, work)
        for recipe, work in found
    ]
    return sorted(
        choices, key=lambda x: x.us if x is choices[0] else x.us * _MARGIN + _NOTICEABLE_US
    )


def threaded_in_pieces(graph: Graph, partials: Partials, call: Call) -> list[Choice]:
    """Those that reduce along rows, and store each block's part of the sums down them."""
    merges = sum(x.reduces for x in partials.merging.live.order)
    further = (merges - 1) * least_time(0, 0, costs_of(call.target), call.processors)
    found = threaded_choices(partials.first(Shares()), call)
    return [replace(x, graph=graph, us=x.us + further, partials=partials) for x in found]


def tiled_choices(graph: Graph, call: Call, dims: tuple[int, int] | None = None) -> list[Choice]:
    """The quickest first. With `dims`, those are the rows and columns, and nothing is split."""
    orientations = tiled.orientations_of(graph, call, dims)
    choices = (x for each in orientations for x in _priced(graph, *each, can_split=dims is None))
    return sorted(choices, key=lambda choice: choice.us)


def _priced(
    graph: Graph, recipes: list[tiled.Tiled], counter: Counter, can_split: bool
) -> Iterator[Choice]:
    call = counter.problem.call
    processors = call.processors
    can_split = can_split and counter.structure.can_split
    widest = {x.rows: x.columns for x in sorted(recipes, key=lambda x: x.columns)}
    best = math.inf
    for recipe in recipes:
        work = counter.work(recipe)
        costs = costs_of(call.target, work.is_bare)
        # So that growing lengths do not compile a kernel for each width.
        is_narrow = counter.structure.streams and recipe.columns < widest[recipe.rows]
        handicap = costs.launch / 2000 if is_narrow else 0
        whole = time(work, costs, processors) * (_MARGIN if recipe.is_stream_k else 1) + handicap
        whole *= _FITTED if recipe.is_fitted else 1
        # Where blocks can walk the columns instead, they are about as fast and need no cluster.
        whole *= _MARGIN if recipe.row_blocks and not counter.structure.needs_whole_rows else 1
        best = min(best, whole)
        yield Choice(graph, call, whole, recipe, work, 1, counter.runs(recipe, 1))
        is_splittable = can_split and not (recipe.is_stream_k or recipe.is_fitted)
        sums = len(counter.structure.firsts) * recipe.rows * recipe.columns
        is_splittable &= not recipe.chains or sums <= _MOST_SUMS  # the parts keep products apart
        for parts in _splits(counter, recipe) if is_splittable else ():
            scratch = counter.merged_bytes(parts)
            to_gain = best - whole * _busy_share(work.tiles, processors)
            is_wasteful = work.tiles > processors and scratch > _LITTLE_SCRATCH
            is_in_vain = is_wasteful or merging_time(scratch, costs) >= to_gain
            if is_in_vain and not call.wanted.split:
                break
            work_in_parts = counter.work(recipe, parts)
            us = time(work_in_parts, costs, processors) * _MARGIN + handicap
            yield Choice(graph, call, us, recipe, work_in_parts, parts, counter.runs(recipe, parts))


def _busy_share(tiles: int, processors: int) -> float:
    """A split can win back only the time for which processors are idle, or a little cache."""
    return tiles / processors / -(-tiles // processors) * _AT_MOST_BUSY


def partial_choices(graph: Graph, partials: Partials, call: Call) -> Iterator[Choice]:
    """Those in which each tile stores its part of the reductions, for other kernels to merge."""
    merges = {(x.space, function_of(x)) for x in partials.merging.live.order if x.reduces}
    further = (len(merges) - 1) * least_time(0, 0, costs_of(call.target), call.processors)
    others = zip(graph.inputs, partials.merging.inputs, strict=False)
    reduced = partials.merging.live.leading_to(x for x in partials.merging.live.order if x.reduces)
    if read := sum(
        call.elements_read(x) * x.dtype.itemsize for x, twin in others if twin in reduced
    ):
        further += least_time(0, read, costs_of(call.target), call.processors)  # beside the parts
    first = partials.first()
    if padding := sum(call.elements(x) - call.usual_elements(x) for x in first.outputs):
        further += least_time(0, 4 * padding, costs_of(call.target), call.processors)  # of segments
    for choice in tiled_choices(first, call):
        yield replace(choice, graph=graph, us=(choice.us + further) * _MARGIN, partials=partials)


def _splits(counter: Counter, recipe: tiled.Tiled) -> Iterator[int]:
    """The numbers of parts that fill whole waves, each without a part that has nothing to do."""
    tiles, steps = counter.tiles(recipe), counter.steps(recipe)
    if parts := counter.problem.call.wanted.split:
        if 1 < parts <= MOST_PARTS and -(-steps // parts) * recipe.run <= LONGEST_PART:
            yield parts
        return
    most = min(steps // _FEWEST_STEPS, MOST_PARTS)
    at_once = usable(counter.problem.call.processors, recipe.cluster_size)
    for wanted in dict.fromkeys(min(n * at_once // tiles, most) for n in _WAVES):
        if wanted > 1 and counter.runs(recipe, wanted) * recipe.run <= LONGEST_PART:
            yield -(-steps // -(-steps // wanted))
