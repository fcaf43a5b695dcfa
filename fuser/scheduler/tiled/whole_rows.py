"""Tiles for a norm or softmax of a product's rows, which the blocks of a cluster share out.

Each block keeps its columns in registers while the rows' sums go round, so nothing is stored twice.
"""

from __future__ import annotations

from collections import defaultdict

from fuser.arch.mma import Issuer
from fuser.arch.targets import MAX_CLUSTER
from fuser.scheduler.kinds import is_source, root_of
from fuser.scheduler.tiled.problem import WIDEST, Problem, ceil_div
from fuser.scheduler.tiled.shapes import Shape
from fuser.scheduler.tiled.structure import COLUMN, ROW

_LONGEST = MAX_CLUSTER * WIDEST
_PANEL = 64  # columns of a patch
_TILES = [(128, 256), (128, 192), (128, 128), (64, 128)]  # at their widest


def can_hold_rows(problem: Problem) -> bool:
    structure, mma = problem.structure, problem.mmas.get(Issuer.Warpgroup)
    if not mma or structure.later or structure.pieces or problem.ragged:
        return False
    is_fed = problem.all_by_tma(has_tma=True) and not problem.has_runs(mma)
    return is_fed and 0 not in problem.sizes.values() and bool(problem.whole(COLUMN, _LONGEST))


def _tiles_in_registers(problem: Problem) -> float:
    """NVRTC also keeps what threads load for several sweeps, which takes about half a tile."""
    structure, sweeps = problem.structure, problem.sweeps
    staged = (x.source for x in problem.stageable.values() if ROW in x.dims)
    arriving, readers = set(() if problem.has_fragments else staged), defaultdict(set)
    for tensor in structure.followers.union(structure.sides).difference(structure.firsts):
        for use in tensor.operation.uses:
            is_loaded = is_source(use.tensor) and use.tensor not in arriving
            if is_loaded and COLUMN in structure.along(tensor, use):
                readers[root_of(use.tensor)].add(sweeps.of(tensor))
    kept = sum(len(each) > 1 for each in readers.values())
    is_crowded = problem.is_transposed or problem.tile_bytes > 4  # with their many addresses
    return max(problem.accumulators, sweeps.most_tiles + kept / 2 + is_crowded / 4)


def shapes_of_whole_rows(problem: Problem) -> list[Shape]:
    mma, length = problem.mmas[Issuer.Warpgroup], problem.whole(COLUMN, _LONGEST)
    assert length is not None
    shapes, tiles = [], _tiles_in_registers(problem)
    for rows, widest in _TILES:
        panels = max(min(int(WIDEST / tiles), widest) // _PANEL, 1)
        blocks = ceil_div(length, panels * _PANEL)
        columns = length if length < _PANEL else _PANEL * ceil_div(length, _PANEL * blocks)
        shapes.append(Shape(mma, rows, columns, 64, (rows // 64, 1), row_blocks=blocks))
    return [shape for shape in dict.fromkeys(shapes) if shape.row_blocks <= MAX_CLUSTER]
