"""Filling a tile's rows from two axes, where one alone is too short.

With 4 queries in each of 8 heads that share their keys, a tile's rows are (head, query) pairs. The
two axes need not be one in memory, and masks and biases may tell them apart.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import compress

from fuser.ir.graph.operations import Dealt, Segment
from fuser.scheduler.kinds import only_rearranges
from fuser.scheduler.tiled.labels import ROW
from fuser.scheduler.tiled.problem import Problem, ceil_div
from fuser.scheduler.tiled.recipe import Packing, Tiled


def packable_axis(problem: Problem) -> str | None:
    """The longest axis of the batch that only the rows' operands have."""
    structure = problem.structure
    found = [label for label in structure.batch if _is_of_rows(problem, label)]
    is_plain = not (
        structure.partials
        or structure.added
        or (structure.same_tiles() and len(structure.firsts) > 1)
    )
    return max(found, key=problem.sizes.__getitem__) if found and is_plain else None


def has_batch_of_columns(problem: Problem) -> bool:
    """Whether some axis of the batch could be packed, if rows and columns changed places."""
    structure = problem.structure
    rows = (operand for operand in structure.operands if operand.sides[0] == ROW)
    of_rows = {label for x in rows for label in compress(x.labels, x.root.space.are_real)}
    return any(problem.sizes.get(x, 1) > 1 and x not in of_rows for x in structure.batch)


def _is_of_rows(problem: Problem, label: str) -> bool:
    structure = problem.structure
    if problem.sizes.get(label, 1) == 1 or label == structure.segments:
        return False
    for operand, load in zip(structure.operands, problem.loads(has_tma=True), strict=True):
        root, is_of_rows = operand.root, operand.sides[0] == ROW
        pairs = zip(operand.labels, root.shape, strict=True)
        if any(own == label and size != 1 for own, size in pairs) != is_of_rows:
            return False
        if not is_of_rows:
            continue
        source = root
        while isinstance(source.operation, Dealt | Segment) or only_rearranges(source):
            source = source.producers[0]
        if not (source.is_input and load.is_k_major):
            return False
        if not problem.strides_of(root)[operand.labels.index(label)]:
            return False
    of_rows = (x.labels for x in structure.operands if x.sides[0] == ROW)
    if len({labels.index(label) < labels.index(ROW) for labels in of_rows}) > 1:
        return False  # their boxes would have the rows in different orders
    # Work along only one of the two has no layout of its own, and must go where its reader does.
    lopsided = (t for t in structure.sides if structure.has(t, label) != structure.has(t, ROW))
    return all(len(tensor.consumers) == 1 for tensor in lopsided)


def packed(problem: Problem, recipe: Tiled, label: str) -> Tiled | None:
    """The recipe with as few tiles as the two axes allow, if that is clearly fewer."""

    is_ragged = ROW in problem.ragged  # then some may be short, whatever their mean length

    def tiles(count: int) -> int:
        rows = 1 if is_ragged else ceil_div(problem.sizes[ROW], recipe.rows // count)
        return rows * ceil_div(problem.sizes[label], count)

    is_power_of_two = recipe.rows.bit_count() == 1
    count = min((1 << bit for bit in range(recipe.rows.bit_length() - 1)), key=tiles)
    if recipe.mma.scale_block:
        return None
    if ROW in recipe.cluster or not is_power_of_two or 3 * tiles(count) > 2 * tiles(1):
        return None
    # A warp's 16 rows are no longer one box.
    stores = (False,) * len(recipe.stores_by_tma)
    return replace(recipe, packing=Packing(label, count), stores_by_tma=stores, stores_by_warps=())
