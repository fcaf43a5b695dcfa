"""Tiled kernels with several first products, such as those of a backward pass.

    (f(A B', x) * (C D')) B        B is a factor twice, and x varies along the columns alone

Their sums nearly fill the registers, so no product overlaps the next step. In exchange one tile of
B serves both its products, and x waits in shared memory until the moment it is needed.
"""

from __future__ import annotations

from fuser.ir.graph.operations import function_of
from fuser.ir.graph.records import Use
from fuser.ir.graph.sameness import varying_dims
from fuser.scheduler.tiled.structure import COLUMN, ROW, WIDTH, Structure

_LESSER_SIDE = {"lt": 0, "le": 0, "gt": 1, "ge": 1}


def recomputes(structure: Structure) -> bool:
    """Whether it has a repeated factor, or sums down the columns of its first product."""
    labels = structure.labels[structure.firsts[0]]
    is_transposed = labels.index(COLUMN) < labels.index(ROW)
    return bool(repeated_factors(structure)) or (is_transposed and bool(structure.seconds))


def repeated_factors(structure: Structure) -> dict[int, int]:
    """For each operand of a second product that a first one reads too, that other's number."""
    operands = list(enumerate(structure.operands)) if len(structure.firsts) > 1 else []
    return {
        number: other
        for number, second in operands
        for other, first in operands
        if (first.sides[0], second.sides[0]) == (COLUMN, WIDTH)
        and first.root is second.root
        and first.labels.index(COLUMN) == second.labels.index(COLUMN)
    }


def first_rows_see_most(structure: Structure) -> bool:
    """Whether a mask such as `row <= column` shortens the later rows."""
    for mask in structure.followers:
        test = mask.operation.uses[0] if function_of(mask) == "where" else None
        if test and (side := _LESSER_SIDE.get(function_of(test.tensor))) is not None:
            operands, labels = test.tensor.operation.operands, structure.labels[mask]
            shift = len(labels) - test.tensor.ndim
            lesser, greater = (
                {labels[shift + d] for d in varying_dims(x)} if isinstance(x, Use) else set()
                for x in (operands[side], operands[1 - side])
            )
            if ROW in lesser and COLUMN in greater:
                return True
    return False
