"""Whole tiles that an epilogue reads, such as a residual or a saved activation.

The loader brings them a column of patches at a time, into the stages that the operands have left.
So they take no shared memory of their own, and are on their way during the last steps.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.arch.mma import Issuer
from fuser.scheduler.tiled.problem import Problem
from fuser.scheduler.tiled.recipe import Tiled
from fuser.scheduler.tiled.structure import COLUMN, DEPTH, ROW
from fuser.scheduler.tiled.tiling import patch_columns


def with_staged_patches(problem: Problem, recipe: Tiled) -> Tiled:
    """Each of the two operands takes in one source, if that fits a stage of it."""
    structure = problem.structure
    if not (problem.tile_bytes and _has_free_stages(problem, recipe)):
        return recipe
    patches = {ROW: recipe.rows, COLUMN: patch_columns(recipe, structure.graph, COLUMN)}
    room = {operand.sides[0]: operand.bytes_in(recipe.tile) for operand in structure.operands}
    staged = []
    for each, read in problem.stageable.items():
        hosts = [side for side, size in room.items() if read.bytes_in(patches) <= size]
        if hosts and ROW in read.dims and read.source.dtype.is_floating_point:
            staged.append(replace(each, pool=min(hosts, key=room.__getitem__)))
            del room[staged[-1].pool]
    return replace(recipe, staged=tuple(staged), side_stages=recipe.loads[0].stages)


def _has_free_stages(problem: Problem, recipe: Tiled) -> bool:
    """Whether one ring feeds one product's loop, whose result is then stored patch by patch."""
    structure = problem.structure
    if problem.sizes[DEPTH] <= recipe.depth:
        return False
    has_one_ring = len(recipe.loads) == 2 and recipe.loads[0].stages == recipe.loads[1].stages > 1
    is_fed = recipe.specializes and not (recipe.gathers or problem.has_fragments)
    is_plain = not (structure.streams or structure.partials or problem.ragged or recipe.packing)
    has_patches = any(recipe.stores_by_tma) and not recipe.plain_patch and recipe.teams == 1
    by_warpgroups = recipe.mma.issuer is Issuer.Warpgroup and recipe.groups[1] == 1
    return has_one_ring and is_fed and is_plain and has_patches and by_warpgroups
