"""Which end of a masked kernel's rows sees more columns, and so should be started first."""

from __future__ import annotations

from functools import cache

from fuser.ir.graph.operations import Iota, function_of
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.sameness import is_real
from fuser.scheduler.tiled.structure import ROW, Structure

_FALLS_WITH = {"sub": 1, "gt": 1, "ge": 1, "lt": 0, "le": 0, "neg": 0, "not": 0}  # this operand


def last_rows_see_most(structure: Structure) -> bool:
    """Where the masks do not tell, the first product is taken for a lower triangle."""

    @cache
    def slopes(tensor: Node, dim: int) -> frozenset[int]:
        """The signs with which the index along a dimension goes into a formula."""
        if isinstance(tensor.operation, Iota):
            return frozenset([1] if tensor.operation.dim == dim and is_real(tensor, dim) else [])
        falling = _FALLS_WITH.get(function_of(tensor))
        return frozenset(
            -sign if place == falling else sign
            for place, operand in enumerate(tensor.operation.operands)
            if isinstance(operand, Use) and dim in operand.dims
            for sign in slopes(operand.tensor, operand.dims.index(dim))
        )

    signs = set()
    for mask in structure.masks:
        test, then, _ = mask.operation.operands
        assert isinstance(test, Use)
        found = slopes(test.tensor, test.dims.index(structure.labels[mask].index(ROW)))
        signs |= {sign if isinstance(then, Use) else -sign for sign in found}
    row, column = structure.dims
    return signs == {1} if len(signs) == 1 else row < column
