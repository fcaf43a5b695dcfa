"""The tiles that a problem could have, the most promising first.

Nothing here knows a benchmark's shapes. Tiles come from what fits in registers, and are ranked by
a small model of waves, arithmetic and traffic.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from fuser.scheduler.tiled.problem import Problem, ceil_div, misalignment
from fuser.scheduler.tiled.structure import COLUMN, DEPTH, ROW, WIDTH

_TILES = [  # of a plain product on Hopper: rows and columns
    *((128, columns) for columns in (256, 224, 192, 128, 96)),
    *((256, columns) for columns in (192, 160, 128)),
    *((192, columns) for columns in (192, 128)),
    *((64, columns) for columns in (128, 96, 64)),
    (128, 64),
]
_FEW_TILES, _FAMILIAR_COST = 4, 1.25


@dataclass(frozen=True)
class Shape:
    rows: int
    columns: int
    depth: int
    groups: tuple[int, int]
    teams: int = 1
    cluster: str | None = None


@lru_cache(maxsize=1024)
def _tiles_used(*problem: object) -> set[Shape]:
    return set()


def plain_shapes(problem: Problem) -> list[Shape]:
    count = len(problem.structure.firsts)
    if not problem.is_hopper:
        tiles = [(128, 128), (128, 64), (64, 64), (32, 64)]
        shapes = [Shape(m, n, 32, (2, 2)) for m, n in tiles if m * n * count <= 16384]
        return sorted(shapes, key=partial(cycles, problem))
    depth = 128 if problem.sizes[ROW] <= 32 else 64  # few rows leave room for deeper stages
    shapes = [Shape(m, n, depth, (3 if m == 192 else min(m // 64, 2), 1)) for m, n in _TILES]
    if problem.all_by_tma(has_tma=True):
        if problem.epilogue > 2 and not problem.has_prologue:
            shapes += [Shape(m, n, 64, (1, 1), 2) for m, n in ((192, 128), (128, 96))]
        for shape in list(shapes):
            rows, columns = shape.rows, shape.columns * count
            if shape.teams == 1 and (problem.misalignment or rows * columns >= 128 * 128):
                pairs = [ROW] * (2 * columns > rows) + [COLUMN] * (2 * rows > columns)
                shapes += [replace(shape, cluster=label) for label in pairs]
    if problem.has_prologue:  # its fragments need registers too, and are worth many columns
        shapes = [s for s in shapes if s.rows <= 128 and s.cluster != COLUMN]
    most = {1: 192 * 128, 2: 256 * 192, 3: 192 * (192 if problem.epilogue < 2 else 128)}  # sums
    fitting = [s for s in shapes if s.rows * s.columns * count <= most[s.groups[0]]]
    return _familiar_first(problem, sorted(fitting, key=partial(cycles, problem)))


def _familiar_first(problem: Problem, shapes: list[Shape]) -> list[Shape]:
    """When only the rows change from call to call, settle on a few tiles. Bits are the same."""
    used = _tiles_used(
        problem.structure, problem.target, problem.sizes[COLUMN], problem.sizes[DEPTH]
    )
    affordable = _FAMILIAR_COST * cycles(problem, shapes[0])
    familiar = [s for s in shapes if s in used and cycles(problem, s) <= affordable]
    best = familiar[0] if familiar and len(used) >= _FEW_TILES else shapes[0]
    used.add(best)
    return [best, *(shape for shape in shapes if shape != best)]


def cycles(problem: Problem, shape: Shape) -> float:
    """Waves times the time of a tile, in a unit of which 128 x 256 x 64 takes about 1700.

    A step is bound by the tensor cores with their shared memory, or by loads. Loads and stores
    slow down as more processors make them, and where rows start inside a cache line. The
    constants are a least-squares fit to 53 tilings of 48 shapes on an H100.
    """
    count, sizes = len(problem.structure.firsts), problem.sizes
    sides = {ROW: shape.rows, COLUMN: shape.columns}
    pairs = {label: 1 + (label == shape.cluster) for label in sides}
    tiles = problem.batch * math.prod(
        ceil_div(sizes[x], sides[x] * pairs[x]) * pairs[x] for x in sides
    )
    waves = ceil_div(tiles, problem.call.processors)
    busy = tiles / waves / problem.call.processors
    area, streamed = shape.rows * shape.columns, shape.columns * count
    multiplying = area * count / 32 + 1.7 * (shape.rows + streamed)
    loading = (shape.rows / pairs[COLUMN] + streamed / pairs[ROW]) * (1 + 2 * busy)
    loading *= (0.73, 1.28, 2.23)[problem.misalignment]
    step = (multiplying**4 + loading**4) ** 0.25
    products = ceil_div(sizes[DEPTH], 64) * step + 400 * bool(shape.cluster)
    storing = (0.1, 0.117, 0.165)[misalignment(sizes[COLUMN])] + 0.012 * bool(shape.columns % 64)
    epilogue = area * (storing * (1 + 2.24 * busy) + problem.epilogue / 50)
    pace = 0.7 + 0.3 * busy  # idle processors leave power to the rest
    if shape.teams > 1:  # each epilogue runs under the next team's products
        return pace * (waves * max(products, (products + epilogue) / 2) + epilogue)
    return pace * waves * (products + epilogue)


def streaming_shapes(problem: Problem, fixed: dict[str, int]) -> Iterator[Shape]:
    structure, rows = problem.structure, problem.sizes[ROW]
    depth, carried = fixed.get(DEPTH, 64), fixed.get(WIDTH, 0) * len(structure.seconds) // 2
    if problem.is_hopper:  # rows, groups, the registers that sums may take, and relative speed
        options = [
            (256, 4, 80, 1.13),
            (192, 3, 128, 1.18),
            (128, 2, 208, 1.0),
            (64, 1, 208, 0.6),
        ]
    else:
        options = [(128, 4, 180, 1.0), (64, 4, 180, 0.75), (32, 2, 180, 0.45)]

    def cost(option: tuple[int, int, int, float]) -> float:
        height, speed = option[0], option[3]
        visited = problem.sizes[COLUMN] / 2 + height if structure.is_masked else 1
        return ceil_div(rows, height) * height * visited / speed

    for height, groups, budget, _ in sorted(options, key=cost):
        slabs = height // groups // (64 if problem.is_hopper else 16)
        is_narrow = len(structure.firsts) > 1 and (groups > 2 or problem.sizes[COLUMN] <= 64)
        widths = [128, 64, 32][is_narrow:] if problem.is_hopper else [64, 48, 32]
        for columns in [fixed[COLUMN]] if COLUMN in fixed else widths:
            scores = columns // 2 * len(structure.firsts)
            weights = columns // 4 * bool(structure.seconds) * problem.is_hopper
            weights *= not problem.repeated_factors(fixed)  # then they replace the scores
            weights += depth // 4 * problem.has_prologue
            is_last_resort = height == options[-1][0] and COLUMN in fixed
            fits = (carried + scores + weights) * slabs <= budget
            is_as_fast = height <= 128 or (columns >= 64 * (5 - groups) and COLUMN not in fixed)
            if (fits and is_as_fast) or is_last_resort:
                yield Shape(height, columns, depth, (groups, 1))
