"""Reading a tensor at computed indices, and repeating and joining, which are such reading.

cat([a, b])[i] = a[i] if i < len(a) else b[i - len(a)]
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import accumulate

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.arithmetic import common_dimensions, pointwise
from fuser.ir.graph.dtypes import FLOAT4_PAIR, promote_types
from fuser.ir.graph.extents import equate
from fuser.ir.graph.operations import Gather
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.reshaping import broadcast_of
from fuser.ir.graph.sources import counting, number_for
from fuser.ir.index.expr import ONE, ZERO, Expr, expr


def gathered(table: Node, indices: Mapping[int, Node], place: int = 0) -> Node:
    """Index some dimensions. The indices' common shape stands at `place` among the others."""
    if any(index.dtype not in (torch.int32, torch.int64) for index in indices.values()):
        raise DefinitionError(f"The indices into {table.name} must be int32 or int64. Cast them.")
    positions = [indices[dim] for dim in sorted(indices)]
    made = common_dimensions(positions, "gather")
    kept = [dim for dim in range(table.ndim) if dim not in indices]
    dimensions = [table.visible()[dim] for dim in kept]
    dimensions[place:place] = made
    places = [*range(place), *range(place + len(made), len(dimensions))]
    moved = dict(zip(kept, places, strict=True))
    uses = (
        Use(table, tuple(map(moved.get, range(table.ndim)))),
        *(index.as_operand(place + len(made) - index.ndim) for index in positions),
    )
    return table.graph.add(Gather(uses, "gather"), dimensions, table.dtype, f"{table.name}_at")


def repetition_of(t: Node, dim: int, count: Expr) -> Node:
    """Each element so many times in a row."""
    graph, length = t.graph, t.visible()[dim].extent
    position = counting(graph, length * count)
    if length == ONE:
        return gathered(t, {dim: pointwise("mul", position, 0)}, dim)
    return gathered(t, {dim: pointwise("floor_divide", position, number_for(graph, count))}, dim)


def unpacking_of(pairs: Node, dim: int) -> Node:
    """The two FP4 numbers of each element side by side, in a type that holds them all."""
    if pairs.dtype is not FLOAT4_PAIR:
        raise DefinitionError(f"unpack takes {FLOAT4_PAIR}, but {pairs.name} is {pairs.dtype}.")
    twice = repetition_of(pairs, dim, expr(2))
    place = counting(pairs.graph, twice.visible()[dim].extent, dim, pairs.ndim)
    return pointwise("unpack", twice, pointwise("remainder", place, 2), dtype=torch.float8_e4m3fn)


def expansion_of(t: Node, shape: Sequence[Expr]) -> Node:
    """Dimensions of extent 1, and new leading ones, repeat their one element."""
    graph, name = t.graph, t.name
    if len(shape) < t.ndim:
        raise DefinitionError(f"{name} has {t.ndim} dimensions, so cannot expand to {len(shape)}.")
    with graph.defining():
        if added := len(shape) - t.ndim:
            t = broadcast_of(t, [True] * added + [False] * t.ndim)
        for dim, extent in enumerate(shape):
            if (own := t.visible()[dim].extent) == ONE != extent:
                t = repetition_of(t, dim, extent)
            else:
                equate(graph, own, extent, f"Dimension {dim} in expand of {name}")
        return t


def concatenation(parts: Sequence[Node], dim: int, operation: str) -> Node:
    """Of tensors of one rank, in their common type."""
    graph, first = parts[0].graph, parts[0]
    for part in parts[1:]:
        for other in set(range(first.ndim)) - {dim}:
            context = f"Dimension {other} in {operation} of {first.name} and {part.name}"
            equate(graph, first.visible()[other].extent, part.visible()[other].extent, context)
    dtype = reduce(promote_types, [part.dtype for part in parts])
    parts = [part for part in parts if part.visible()[dim].extent != ZERO] or [first]
    if len(parts) == 1:
        return pointwise("cast", parts[0], dtype=dtype)
    lengths = [part.visible()[dim].extent for part in parts]
    *starts, whole = accumulate(lengths, initial=ZERO)
    position, column = counting(graph, whole), counting(graph, whole, dim, first.ndim)

    def moved(part: Node, start: Expr, length: Expr) -> Node:
        if length == ONE:  # it broadcasts
            return part
        index = position if start == ZERO else pointwise("sub", position, number_for(graph, start))
        return gathered(part, {dim: index}, dim)

    *earlier, result = map(moved, parts, starts, lengths)
    for part, end in reversed(list(zip(earlier, starts[1:], strict=True))):
        result = pointwise(
            "where", pointwise("lt", column, number_for(graph, end)), part, result, dtype=dtype
        )
    return result
