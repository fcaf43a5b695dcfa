"""The ways in which one fusion can be one kernel, or one that is split, and their times."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fuser.arch.costs import costs_of
from fuser.ir.algebra.splitting import LONGEST_PART, MOST_PARTS
from fuser.ir.graph.records import Graph
from fuser.scheduler import threaded, tiled
from fuser.scheduler.call import Call
from fuser.scheduler.cost import Work, least_time, time
from fuser.scheduler.recipes import Recipe
from fuser.scheduler.tiled.work import Counter

_WAVES = (1, 2, 3, 4, 6, 8)  # that a split may aim to fill
_FEWEST_STEPS = 2  # of a part
_NOTICEABLE_US = 0.5
_MARGIN = 1.03  # by which a split must win, as it takes memory and a second launch


@dataclass(frozen=True)
class Choice:
    graph: Graph
    call: Call
    us: float
    recipe: Recipe
    work: Work
    parts: int = 1
    runs: int = 0  # of the recipe's, in each part

    @property
    def kind(self) -> tuple[Graph, type[Recipe], bool]:
        return self.graph, type(self.recipe), self.parts > 1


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


def tiled_choices(graph: Graph, call: Call, dims: tuple[int, int] | None = None) -> list[Choice]:
    """The quickest first. With `dims`, those are the rows and columns, and nothing is split."""
    if (orientation := tiled.orientation_of(graph, call, dims)) is None:
        return []
    counter, costs, choices = orientation.counter, costs_of(call.target), []
    merged_bytes = counter.partial_bytes() if dims is None and counter.structure.can_split else 0
    for recipe in orientation.recipes:
        for parts in [1, *(_splits(counter, recipe) if merged_bytes else ())]:
            work = counter.work(recipe, parts)
            us = time(work, costs, call.processors)
            if parts > 1:
                merging = least_time(
                    0, parts * merged_bytes + counter.written, costs, call.processors
                )
                us = (us + merging) * _MARGIN
            choices.append(
                Choice(graph, call, us, recipe, work, parts, -(-counter.steps(recipe) // parts))
            )
    return sorted(choices, key=lambda choice: choice.us)


def _splits(counter: Counter, recipe: tiled.Tiled) -> Iterator[int]:
    """The numbers of parts that fill whole waves, each without a part that has nothing to do."""
    tiles, steps = counter.tiles(recipe), counter.steps(recipe)
    most = min(steps // _FEWEST_STEPS, MOST_PARTS)
    for wanted in dict.fromkeys(
        min(n * counter.problem.call.processors // tiles, most) for n in _WAVES
    ):
        if wanted > 1 and -(-steps // wanted) * recipe.run <= LONGEST_PART:
            yield -(-steps // -(-steps // wanted))
