"""Whatever the transforms, the loops visit every element once, and indices map there and back."""

import itertools
import math
import random

import pytest

from fuser.ir.graph.axes import (
    Digits,
    Dim,
    Dimension,
    Merge,
    Reversed,
    Space,
    coarsen,
    complement,
    split,
)
from fuser.ir.index.conditions import guards_in
from fuser.ir.index.expr import expr, variable

MAX_POINTS = 1500


def random_axes(rng, rank):
    axes = [Dim(number) for number in range(rank)]
    for _ in range(rng.randint(1, 6)):
        rng.shuffle(axes)
        step = rng.choice(["split", "split", "split", "merge", "band", "digits", "reverse"])
        if step == "split":
            axes += split(axes.pop(), rng.choice([1, 2, 3, 4]), inner=rng.random() < 0.7)
        elif step == "reverse":
            axes.append(Reversed(axes.pop()))
        elif len(axes) > 1:
            pair = axes.pop(), axes.pop()
            band = expr(rng.randint(2, 3) if step == "band" else 1)
            axes.append(Digits(pair) if step == "digits" else Merge(*pair, band))
    return axes


def check_round_trip(rng, symbolic):
    shape = [rng.randint(1, 7) for _ in range(rng.randint(1, 3))]
    sizes = {f"size{dim}": size for dim, size in enumerate(shape)}
    extents = [variable(name, 1000, low=1).expr for name in sizes] if symbolic else map(expr, shape)
    space, axes = Space(tuple(map(Dimension, extents))), random_axes(rng, len(shape))
    counts = [space.extent(axis).evaluate(sizes) for axis in axes]
    if math.prod(counts) > MAX_POINTS:
        return
    loops = [variable(f"loop{place}", space.extent(axis)) for place, axis in enumerate(axes)]
    values = space.values({axis: loop.expr for axis, loop in zip(axes, loops, strict=True)})
    index, guard = [values[Dim(dim)] for dim in range(len(shape))], guards_in(values.values())
    back = [space.value(axis, index) for axis in axes]

    visited = []
    for counters in itertools.product(*map(range, counts)):
        point = sizes | {loop.name: count for loop, count in zip(loops, counters, strict=True)}
        element = tuple(part.evaluate(point) for part in index)
        if guard.evaluate(point) and all(x < size for x, size in zip(element, shape, strict=True)):
            visited.append(element)
            assert tuple(value.evaluate(point) for value in back) == counters, (shape, axes)
    assert sorted(visited) == list(itertools.product(*map(range, shape))), (shape, axes)


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("seed", range(4))
def test_loops_visit_each_element_once_and_its_index_leads_back(seed, symbolic):
    rng = random.Random(seed)
    for _ in range(30):
        check_round_trip(rng, symbolic)


def test_the_complement_is_what_the_given_axes_leave():
    outer, inner = split(Dim(1), 4)
    assert complement([Merge(Dim(0), outer)], 3) == [inner, Dim(2)]


def test_coarsening_undoes_merges_and_whole_splits():
    rows, columns = split(Dim(0), 4), split(Dim(1), 8)
    axes = [Merge(rows[0], columns[0]), rows[1]]
    assert set(coarsen(axes)) == {Dim(0), columns[0]}
