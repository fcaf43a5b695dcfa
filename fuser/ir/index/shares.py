"""How stream-K deals out the tiles of a ragged last wave. The lowering and the planner both ask."""

from __future__ import annotations

from fuser.ir.index.expr import Expr, ceil_divide, maximum, minimum

# One block reads back all the parts of a tile, each in about two steps' time. So a share should be
# no shorter than sqrt(2 * steps), of which this line is a tangent.
_LEAST_STEPS, _STEPS_FOR_ONE_MORE = 8, 32
MOST_PARTS = _STEPS_FOR_ONE_MORE + 1  # of one tile


def share_of(tiles: Expr, steps: Expr, blocks: Expr) -> Expr:
    """How many (tile, step) pairs a block takes, of fewer tiles than blocks. At most `steps`."""
    least = minimum(steps // _STEPS_FOR_ONE_MORE + _LEAST_STEPS, steps)
    return maximum(ceil_divide(tiles * steps, blocks), least)
