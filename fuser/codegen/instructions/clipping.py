"""TMA copies of which only the first rows exist, where only the device knows how many.

TMA clips at the end of its map alone. So the box is pushed that far over the map's end, and one
more dimension, of the rows' stride, moves that end to where the rows stop:

    row = height - count        shift = first row + count        map's address = data - height rows

A store's map does start before the data. A load's would fault, so it has a third dimension, whose
stride times its coordinate wraps around 2^64 to the same distance.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import reduce

from fuser.codegen.cuda.integers import is_long
from fuser.codegen.interface import TensorMap
from fuser.ir.index.conditions import conjuncts
from fuser.ir.index.data import chosen
from fuser.ir.index.expr import ZERO, Expr, Less, Var, expr, maximum, minimum

LOAD_DIMENSIONS, STORE_DIMENSIONS = 2, 1  # that each adds to the map
_HEIGHT = 2**30  # of a load's map


def rows_left(exists: Expr, row: Var, sides: Collection[Var]) -> Expr | None:
    """How many rows of a box pass the tests, if those are its first and pass as a whole."""
    limits = []
    for test in conjuncts(exists):
        if test.variables.isdisjoint(sides):
            limits.append(chosen(test, row.limit, ZERO))
        elif isinstance(less := test.atom, Less):
            limits.append(less.right - less.left + row.expr)
        else:
            return None
    are_plain = all(x.variables.isdisjoint(sides) and not is_long(x) for x in limits)
    return reduce(minimum, limits) if limits and are_plain else None


def clipped(
    plain: TensorMap, corner: list[Expr], rows: int, left: Expr, is_load: bool
) -> tuple[TensorMap, list[Expr]]:
    """The map and the coordinates. `rows` is the dimension of which so many are `left`."""
    count = minimum(maximum(left, ZERO), expr(plain.box[rows]))
    height, stride = expr(_HEIGHT if is_load else plain.box[rows]), plain.strides[rows - 1]
    added = [(plain.extents[rows] + 1, stride, corner[rows] + count)]
    if is_load:
        added.append((height + 1, 2**64 // _HEIGHT - stride, height))
    extents, strides, places = zip(*added, strict=True)
    moved = replace(
        plain,
        extents=(*plain.extents[:rows], height, *plain.extents[rows + 1 :], *extents),
        strides=(*plain.strides, *strides),
        box=(*plain.box, *[1] * len(added)),
        offset=ZERO if is_load else -height * stride,
    )
    return moved, [*corner[:rows], height - count, *corner[rows + 1 :], *places]
