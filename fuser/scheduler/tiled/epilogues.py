"""Whole tiles that an epilogue reads, such as a residual or a saved activation.

Behind a deep product, the loader brings them some columns at a time, into the stages that the
operands have left. So they take no shared memory of their own, and are on their way during the last
steps. A shallow product is mostly epilogue: its operands give up stages for a ring of such tiles.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.arch.mma import Issuer
from fuser.scheduler.tiled.problem import Problem
from fuser.scheduler.tiled.recipe import Staged, Tiled
from fuser.scheduler.tiled.shapes import Shape
from fuser.scheduler.tiled.structure import COLUMN, DEPTH, ROW
from fuser.scheduler.tiled.tiling import patch_columns

_SHALLOW = 64  # a product's depth, for each byte that its epilogue reads of an element


def in_a_ring(problem: Problem, shape: Shape, room: int) -> tuple[Staged, ...]:
    """All that a shallow product's epilogue reads along the columns, if a stage has the room."""
    is_shallow = problem.sizes[DEPTH] <= _SHALLOW * problem.tile_bytes
    if not (is_shallow and _can_stage(problem, shape)):
        return ()
    staged = [x for x, read in problem.stageable.items() if read.source.dtype.is_floating_point]
    fits = problem.staged_bytes(staged, {ROW: shape.rows, COLUMN: shape.columns}) <= room
    return tuple(staged) if fits and any(ROW in each.box for each in staged) else ()


def with_staged_patches(problem: Problem, recipe: Tiled) -> Tiled:
    """Each of the two operands takes in one source, if a column of its patches fits a stage."""
    if not _has_free_stages(problem, recipe):
        return recipe
    structure = problem.structure
    patch = patch_columns(recipe, structure.graph, COLUMN)
    room = {operand.sides[0]: operand.bytes_in(recipe.tile) for operand in structure.operands}
    staged, most = [], recipe.columns
    for each, read in problem.stageable.items():
        size = read.bytes_in({ROW: recipe.rows, COLUMN: patch})
        hosts = [side for side in room if size <= room[side]]
        if hosts and ROW in read.dims and read.source.dtype.is_floating_point:
            staged.append(replace(each, pool=max(hosts, key=room.__getitem__)))
            most = min(most, room.pop(staged[-1].pool) // size * patch)
    # The fewer stages they take, the sooner the next tile's operands can follow.
    columns = max((n for n in range(patch, most + 1, patch) if recipe.columns % n == 0), default=0)
    staged = [replace(each, columns=columns or patch) for each in staged]
    return replace(recipe, staged=tuple(staged), side_stages=recipe.loads[0].stages)


def _has_free_stages(problem: Problem, recipe: Tiled) -> bool:
    """Whether one ring feeds one product's loop, whose result is then stored patch by patch."""
    if problem.sizes[DEPTH] <= recipe.depth or recipe.staged or not _can_stage(problem, recipe):
        return False
    has_one_ring = recipe.loads[0].stages == recipe.loads[1].stages > 1
    has_patches = (any(recipe.stores_by_tma) or recipe.row_blocks > 0) and not recipe.plain_patch
    return has_one_ring and has_patches and not (problem.structure.partials or recipe.packing)


def _can_stage(problem: Problem, tile: Shape | Tiled) -> bool:
    """Whether TMA feeds one product, and each warpgroup has whole rows of every tile."""
    structure, loads = problem.structure, problem.loads(has_tma=True)
    if not problem.tile_bytes or structure.streams or problem.ragged or len(loads) != 2:
        return False
    is_fed = problem.all_by_tma(has_tma=True) and not any(load.is_gathered for load in loads)
    by_warpgroups = tile.mma.issuer is Issuer.Warpgroup and tile.groups[1] == tile.teams == 1
    return is_fed and by_warpgroups and not problem.has_fragments
