"""How far an index stays in one straight line of a tensor, as a TMA box must.

pool[table[j // 16], j % 16]        steps along dimension 1, in runs of 16 values of j
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fuser.ir.index.data import INT32, INT64, Sealed, Wrapped
from fuser.ir.index.expr import Expr, Var, remembered, variable


class Run(NamedTuple):
    dim: int | None  # None if each element lies on its own
    length: int


@remembered
def run_along(index: tuple[Expr, ...], side: Var) -> Run:
    """The longest aligned runs of a variable that move one position by 1, and no other."""
    count = side.limit.constant
    for length in (n for n in range(count, 1, -1) if not count % n):
        step = variable("in_run#", length)
        start = replace(side, limit=side.limit // length).expr * length
        moved = [_unwrapped(x).substitute({side: start + step.expr}) for x in index]
        moving = [dim for dim, position in enumerate(moved) if step in position.variables]
        if len(moving) == 1 and step not in (moved[moving[0]] - step.expr).variables:
            return Run(moving[0], length)
    return Run(None, 1)


def _unwrapped(position: Expr) -> Expr:
    """A run that wraps around lies outside every tensor, both before and after it does."""
    while True:
        match position.atom:
            case Sealed(value):
                position = value
            case Wrapped(value, of_type) if of_type in (INT32, INT64):
                position = value
            case _:
                return position
