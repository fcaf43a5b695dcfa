"""A heuristic's decisions. They name no exact length, so calls of one size class share them."""

from __future__ import annotations

from fuser.ir.algebra.partials import Levels, Shares
from fuser.ir.graph.records import Graph
from fuser.scheduler import tiled
from fuser.scheduler.config import Config
from fuser.scheduler.threaded import Threaded
from fuser.scheduler.tiled.bending import groups_of, stages_of

Recipe = Threaded | tiled.Tiled


def apply(recipe: Recipe, graph: Graph) -> None:
    """Schedule the graph, by calling primitives only."""
    if isinstance(recipe, Threaded):
        recipe.apply(graph)
    else:
        tiled.apply(recipe, graph)


def pieces_of(recipe: Recipe) -> Levels | Shares:
    """How it deals out what its blocks only reduce in part."""
    if isinstance(recipe, Threaded):
        return Shares(recipe.pieces, recipe.kept_threads)
    return tiled.levels_of(recipe)


def config_of(recipe: Recipe, parts: int | None) -> Config:
    if isinstance(recipe, Threaded):
        return Config(split=parts and recipe.reduced_blocks, vector=recipe.vector)
    return Config(
        tile=(recipe.rows, recipe.columns, recipe.depth),
        stages=stages_of(recipe),
        split=parts,
        groups=groups_of(recipe),
        cluster=recipe.cluster_size,
        stream_k=recipe.is_stream_k,
    )
