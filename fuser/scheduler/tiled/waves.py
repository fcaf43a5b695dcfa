"""Tiles that are cut to a product's size, so that its few waves are full.

On 132 processors, 2216 x 3672 takes three waves of 128 x 256 tiles, and two of 256 x 128 tiles only
just miss. For each height and each form of cluster, this finds the narrowest tile that needs no
more waves than the widest does, or one more.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fuser.scheduler.cost import usable
from fuser.scheduler.tiled.problem import WIDEST, Problem, ceil_div
from fuser.scheduler.tiled.structure import COLUMN, DEPTH, ROW

_HEIGHTS = {64: (1, 1), 128: (2, 1), 192: (3, 1), 256: (2, 1)}  # with their warpgroups
_CLUSTERS = {  # and how many tiles are offered for each
    (): 2,
    (ROW,): 2,
    (COLUMN,): 2,
    (ROW, COLUMN): 1,
    (ROW, ROW): 1,
    (COLUMN, COLUMN): 1,
    (ROW, ROW, COLUMN): 1,
    (ROW, COLUMN, COLUMN): 1,
}
_LEAST_WORK = 2**27  # multiply-adds; below this, the launch takes most of the time
_MOST_WAVES = 8
_NARROWEST = 32
_EDGE = 48  # loading one row of an operand takes about as long as so many results


class Fit(NamedTuple):
    load: int  # of the busiest processor, roughly
    rows: int
    columns: int
    groups: tuple[int, int]
    cluster: tuple[str, ...]


def has_few_waves(problem: Problem) -> bool:
    """Whether it is a product that is worth the tiles of its own."""
    results = problem.batch * problem.sizes[ROW] * problem.sizes[COLUMN]
    most = _MOST_WAVES * problem.call.processors * 128 * WIDEST
    is_plain = problem.all_by_tma(has_tma=True) and not (problem.has_fragments or problem.ragged)
    return is_plain and results <= most and results * problem.sizes[DEPTH] >= _LEAST_WORK


def fits_of(problem: Problem, holds: Callable[[int, tuple[int, int]], int]) -> Iterator[Fit]:
    """`holds` gives the most columns that the registers hold, of rows and warpgroups."""
    if has_few_waves(problem):
        widest = {rows: min(holds(rows, groups), WIDEST) for rows, groups in _HEIGHTS.items()}
        for cluster, count in _CLUSTERS.items():
            fits = {x for rows in widest for x in _fits(problem, rows, widest[rows], cluster)}
            yield from sorted(fits)[:count]


def _fits(problem: Problem, rows: int, widest: int, cluster: tuple[str, ...]) -> Iterator[Fit]:
    down, across = (1 << cluster.count(label) for label in (ROW, COLUMN))
    at_once = usable(problem.call.processors, down * across) // (down * across)
    lines = problem.batch * ceil_div(problem.sizes[ROW], rows * down)  # of clusters
    # Narrow panels of a transposed operand are slow, and each block loads whole groups of 8 rows.
    is_fine = all(load.is_k_major for load in problem.loads(has_tma=True))
    unit = 16 if is_fine and down <= 2 and not problem.has_wide_results else 32
    width, widest = ceil_div(problem.sizes[COLUMN], across), widest // unit * unit
    if widest < _NARROWEST:
        return
    fewest = ceil_div(lines * ceil_div(width, widest), at_once)
    for waves in (fewest, fewest + 1):
        columns = unit * ceil_div(max(ceil_div(width, waves * at_once // lines), _NARROWEST), unit)
        load = waves * (rows * columns + _EDGE * (rows // across + columns // down))
        yield Fit(load, rows, columns, _HEIGHTS[rows], cluster)
