"""Where the elements of a source lie in its input, behind any gathers and windows.

    pool[table[b, j // 16], j % 16, d]        j takes runs of 16 rows, and d is whole

The lowering proves the same of each tile's addresses. This says beforehand which route to ask for.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuser.arch import tma
from fuser.ir.graph.functions import FUNCTIONS
from fuser.ir.graph.operations import Dealt, Gather, Iota, Pointwise, Slice, Window, function_of
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.sameness import is_real
from fuser.ir.index.data import INT32, Fetch
from fuser.ir.index.expr import ONE, ZERO, Expr, expr, total, variable
from fuser.ir.index.runs import Run, run_along
from fuser.scheduler.kinds import only_rearranges

Index = Sequence[Expr]
_DEEPEST = 8  # operations of an index that are followed


class Stored(NamedTuple):
    input: Node
    runs: tuple[Run, ...]  # along each dimension of the source, of at most a box's longest side
    corner: tuple[Expr, ...]  # where in the input a tile starts

    def run(self, dim: int) -> int:
        return self.runs[dim].length


def stored_as(source: Node) -> Stored | None:
    """None unless only gathers and rearrangements lie between it and an input."""
    if source.is_input:
        runs = tuple(Run(dim, tma.LONGEST_SIDE) for dim in range(source.ndim))
        return Stored(source, runs, (ZERO,) * source.ndim)
    if not _is_looked_through(source):
        return None
    sides = [variable(f"side{dim}", tma.LONGEST_SIDE) for dim in range(source.ndim)]
    index: Index = [_unknown(side.name) * side.limit + side.expr for side in sides]
    source, index = located(source, index)
    if not source.is_input:
        return None
    corner = tuple(position.substitute(dict.fromkeys(sides, ZERO)) for position in index)
    return Stored(source, tuple(run_along(tuple(index), side) for side in sides), corner)


def located(source: Node, index: Index) -> tuple[Node, Index]:
    """The element behind all gathers and rearrangements."""
    while _is_looked_through(source):
        source, index = source.producers[0], _through(source, index)
    return source, index


def _is_looked_through(tensor: Node) -> bool:
    return isinstance(tensor.operation, Gather) or only_rearranges(tensor) or _is_front(tensor)


def _is_front(tensor: Node) -> bool:
    """Whether it is the first few entries along a dimension, as the groups among segments are."""
    operation = tensor.operation
    return isinstance(operation, Slice) and (operation.start, operation.step) == (ZERO, 1)


def _unknown(name: str) -> Expr:
    return variable(f"{name}?", 2**20).expr


def _through(alias: Node, index: Index, depth: int = _DEEPEST) -> Index:
    operation, (use, *others) = alias.operation, alias.operation.uses
    positions = [_value(other, index, depth) for other in others]
    if isinstance(operation, Dealt):  # whose runs are whole tiles
        positions = [index[use.dims.index(None) + 1]]
    elif isinstance(operation, Slice):
        positions = [index[operation.dim]]
    elif isinstance(operation, Window):
        positions = [positions[0] + index[use.dims.index(None)]]
    gathered = iter(positions)
    return [next(gathered, ZERO) if dim is None else index[dim] for dim in use.dims]


def _value(use: Use, index: Index, depth: int) -> Expr:
    """An index's element. Of what is loaded or far back, only what it varies with is known."""
    tensor, operation = use.tensor, use.tensor.operation
    pairs = zip(tensor.visible_dims(), use.dims, strict=True)
    own = [index[d] if d is not None and is_real(tensor, mine) else ZERO for mine, d in pairs]
    if isinstance(operation, Iota):
        return own[operation.dim]
    if depth and only_rearranges(tensor):
        return _value(operation.uses[0], own, depth - 1)
    if depth and isinstance(operation, Gather):
        own = list(_through(tensor, own, depth - 1))
    is_integer = isinstance(operation, Pointwise) and not tensor.dtype.is_floating_point
    if depth and is_integer and (function := FUNCTIONS[function_of(tensor)].on_indices):
        operands = (
            _value(x, own, depth - 1) if isinstance(x, Use) else expr(int(x))
            for x in operation.operands
        )
        return function(*operands)
    place = total(position * _unknown(f"stride{dim}") for dim, position in enumerate(own))
    return Fetch(tensor.name, place, ONE, INT32).expr
