"""What a kernel's masks say of how long its tiles take, and so of the order to take them in."""

from __future__ import annotations

from functools import cache

from fuser.ir.graph.operations import Iota, function_of, is_extent
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.sameness import is_real
from fuser.scheduler.tiled.structure import COLUMN, ROW, Structure

_FALLS_WITH = {"sub": 1, "gt": 1, "ge": 1, "lt": 0, "le": 0, "neg": 0, "not": 0}  # this operand


def has_own_lengths(structure: Structure) -> bool:
    """Whether the columns end where a tensor of lengths says, for each entry of the batch."""

    def is_bounded_by_one(tensor: Node) -> bool:
        test = tensor.operation.uses[0]
        along = structure.along(tensor, test)
        if function_of(test.tensor) not in ("lt", "le", "gt", "ge") or ROW in along:
            return False
        read = structure.graph.live.ancestors(test.tensor)
        is_loaded = any(x.is_input and x.ndim and not is_extent(x) for x in read)
        return is_loaded and {COLUMN} < along and test.tensor in structure.formulas

    return any(is_bounded_by_one(t) for t in structure.followers if function_of(t) == "where")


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
