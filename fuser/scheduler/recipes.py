"""A heuristic's decisions. They name no exact length, so calls of one size class share them."""

from __future__ import annotations

from fuser.ir.graph.records import Graph
from fuser.scheduler import tiled
from fuser.scheduler.threaded import Threaded

Recipe = Threaded | tiled.Tiled


def apply(recipe: Recipe, graph: Graph) -> None:
    """Schedule the graph, by calling primitives only."""
    if isinstance(recipe, Threaded):
        recipe.apply(graph)
    else:
        tiled.apply(recipe, graph)
