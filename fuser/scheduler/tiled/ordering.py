"""The order in which blocks take their tiles, and what follows from it for the L2 cache."""

from __future__ import annotations

import math
from dataclasses import replace

from fuser.ir.graph.enums import LoadStoreOp, ParallelType
from fuser.ir.graph.sameness import is_real
from fuser.scheduler.tiled.boxes import stored_as
from fuser.scheduler.tiled.problem import Problem, ceil_div
from fuser.scheduler.tiled.recipe import Tiled
from fuser.scheduler.tiled.structure import COLUMN, DEPTH, ROW, WIDTH, Operand
from fuser.scheduler.tiled.trends import has_own_lengths, last_rows_see_most

SHARING_PARTS = 8  # of a split run together, so that they find their common rows in the cache
_L2_BYTES = 16 << 20  # what the blocks that run together may expect to find cached
_BAND_ROWS = 2048
_BYTES_IN_A_START = 2560  # that memory moves in the time between two blocks' starts
_LONG_SEGMENT = 4  # times the mean length; the long ones are most of the work
_LARGE_OPERAND = 8 << 20  # bytes; a smaller one may as well stay, for a later kernel
_DRIFT = 1536  # steps of one block, from which it pays to keep pace
_LAP = 8  # steps
_FEWEST_SHARERS = 4  # tiles along each side
_LONGEST_STREAM = 240 << 20  # bytes; evicting first saves some microseconds, but reads 5% slower


def ordered(problem: Problem, recipe: Tiled) -> Tiled:
    recipe = _in_order(problem, recipe)
    if _drifts_apart(problem, recipe):
        first, *others = recipe.loads
        recipe = replace(recipe, loads=(replace(first, pace=_LAP), *others))
    if problem.input_bytes > _LONGEST_STREAM:
        return recipe
    loads = (
        replace(load, evicts_first=True)
        if load.instruction is LoadStoreOp.Tma and _passes_through(problem, recipe, operand)
        else load
        for operand, load in zip(problem.structure.operands, recipe.loads, strict=True)
    )
    return replace(recipe, loads=tuple(loads))


def _drifts_apart(problem: Problem, recipe: Tiled) -> bool:
    """Whether its blocks share operands that the cache cannot keep, over many equal steps."""
    structure, sizes = problem.structure, problem.sizes
    is_fed = recipe.specializes and not (recipe.gathers or problem.ragged or structure.streams)
    if not is_fed or problem.input_bytes <= 2 * _L2_BYTES:
        return False
    down, across, steps = (ceil_div(sizes[x], recipe.spans[x]) for x in (ROW, COLUMN, DEPTH))
    are_shared = min(down, across) >= _FEWEST_SHARERS and not recipe.row_blocks
    return are_shared and problem.batch * down * across * steps >= _DRIFT * problem.call.processors


def _in_order(problem: Problem, recipe: Tiled) -> Tiled:
    """Blocks that run together should share operands, and long tiles should start first."""
    structure = problem.structure
    is_persistent = recipe.specializes and (WIDTH not in recipe.owned or WIDTH in recipe.cluster)
    is_persistent |= _is_quicker_than_a_start(problem, recipe)
    blocks = ParallelType.Persistent if is_persistent else ParallelType.BIDx
    if not structure.streams:
        return replace(recipe, blocks=blocks, band=_band(problem, recipe))
    if not (structure.is_masked or structure.added or problem.ragged):
        rows = [operand for operand in structure.operands if structure.stays(operand)]
        shares_rows = any(label not in x.labels for label in structure.batch[-1:] for x in rows)
        band = SHARING_PARTS if shares_rows and DEPTH not in recipe.bounded else 1
        is_uneven = not _is_one_wave(problem, recipe) and has_own_lengths(structure)
        if is_uneven and is_persistent and not recipe.cluster:
            blocks = ParallelType.Queue
        return replace(recipe, blocks=blocks, band=band)
    streamed = problem.sizes[COLUMN] * (recipe.depth + recipe.width) * 2
    streamed *= _LONG_SEGMENT if COLUMN in problem.ragged else 1
    band = 1 << max(min(_L2_BYTES // streamed, 64), 1).bit_length() - 1
    blocks = ParallelType.Queue if is_persistent and not recipe.cluster else blocks
    is_rising = structure.is_masked and last_rows_see_most(structure)
    return replace(recipe, blocks=blocks, band=band, last_rows_first=is_rising)


def _is_quicker_than_a_start(problem: Problem, recipe: Tiled) -> bool:
    """Whether memory could serve tiles faster than the GPU can start a block for each."""
    area, edges = recipe.rows * recipe.columns, recipe.rows + recipe.columns
    is_tiny = 2 * (area + edges * problem.sizes[DEPTH]) <= _BYTES_IN_A_START
    return is_tiny and not (problem.structure.streams or problem.ragged)


def _band(problem: Problem, recipe: Tiled) -> int:
    """Where the columns are the fewer and stay in the cache, a tile's neighbours share its rows."""
    rows, columns, depth = (problem.sizes[label] for label in (ROW, COLUMN, DEPTH))
    if recipe.row_blocks:
        return 1
    if columns < rows and (2 * columns * depth <= _L2_BYTES or _is_one_wave(problem, recipe)):
        return 1
    return max(_BAND_ROWS // recipe.rows // recipe.together(ROW), 1)


def _is_one_wave(problem: Problem, recipe: Tiled) -> bool:
    axes = (x for x in (*problem.structure.batch, *recipe.owned) if x in problem.sizes)
    tiles = math.prod(ceil_div(problem.sizes[x], recipe.spans.get(x, 1)) for x in axes)
    return tiles <= problem.call.processors


def _passes_through(problem: Problem, recipe: Tiled, operand: Operand) -> bool:
    """Whether it is large, and the blocks that read one part of it do so at the same time."""
    structure, sizes, side = problem.structure, problem.sizes, operand.sides[0]
    labels = [x for dim, x in enumerate(operand.labels) if x and is_real(operand.root, dim)]
    elements = math.prod(sizes.get(label, 1) for label in labels)
    if operand.unit_dim is not None and (stored := stored_as(operand.root)):
        elements = problem.call.elements(stored.input)
    if elements * operand.itemsize < _LARGE_OPERAND:
        return False
    is_of_batch = all(x in labels or sizes.get(x, 1) == 1 for x in structure.batch)
    if structure.streams:
        is_alone = is_of_batch and sizes[ROW] <= recipe.rows and WIDTH not in recipe.owned
        return is_alone and side != ROW
    if problem.ragged and sizes[ROW] > recipe.rows // 2:  # a segment's tiles may be a wave apart
        return False
    other = COLUMN if side == ROW else ROW
    if sizes[other] > min(sizes[side], sizes[DEPTH]):  # then it is not what fills the cache
        return False
    are_neighbours = recipe.band == 1 if side == ROW else sizes[ROW] <= _BAND_ROWS
    return _is_one_wave(problem, recipe) or (is_of_batch and are_neighbours)
