"""A sum of squared deviations, such as a variance's, in parts that need not wait for its centre.

    sum (x - c) ** 2   =   sum (x - m) ** 2  +  n * (m - c) ** 2,     m the mean of the n values

Each part takes its own mean for m, and the same identity merges the parts. No square is expanded,
so nothing cancels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from fuser.ir.algebra.folds import named
from fuser.ir.algebra.linearity import is_constant_along
from fuser.ir.algebra.rearranging import arranged
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.editing import become
from fuser.ir.graph.operations import Pointwise, function_of
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.reductions import reduction
from fuser.ir.graph.reshaping import broadcast_of


@dataclass(frozen=True)
class Deviations:
    total: Node
    count: Node
    squares: Node  # about total / count
    broadcasts: tuple[Node, ...]  # by which the squares read the other two

    def about_the_whole_mean(self, parts: dict[Node, Node]) -> Node:
        """Each part's squares, so that their sum is that of the whole."""
        count = parts[self.count]
        own = pointwise("div", parts[self.total], count)
        moved = _moved(parts[self.squares], count, own, _mean(self.total, self.count))
        return pointwise("where", pointwise("eq", count, 0.0), 0.0, moved)


def find_deviations(sums: Sequence[Node]) -> Iterator[Deviations]:
    """Rewrite those whose centre is made from the sum of the same values."""
    for tensor in (tensor for tensor in sums if function_of(tensor) == "sum"):
        dims = sorted(tensor.reduced_dims())
        for values, centre in _differences(tensor):
            if not all(is_constant_along(centre, dim) for dim in dims):
                continue
            before = tensor.graph.live.leading_to([centre.tensor])
            totals = (x for x in sums if x in before and _sums_alike(x, tensor, values))
            if total := next(totals, None):
                yield _rewritten(tensor, total, arranged(centre, tensor.visible_dims()), dims)
                break


def _differences(tensor: Node) -> list[tuple[Node, Use]]:
    """If it sums squares of a difference: its two sides, in both orders."""
    square = _whole_operand(tensor)
    gap = _whole_operand(square) if square and function_of(square) == "mul" else None
    if not gap or function_of(gap) != "sub" or len(gap.operation.uses) < 2:
        return []
    sides = gap.operation.uses
    is_real = gap.dtype.is_floating_point
    return [(a.tensor, b) for a, b in (sides, sides[::-1]) if is_real and _is_whole(a, gap)]


def _is_whole(use: Use, reader: Node) -> bool:
    return use.dims == tuple(range(len(reader.space.dimensions)))


def _whole_operand(tensor: Node) -> Node | None:
    """The one tensor that all its operands are, element for element."""
    operands = tensor.operation.operands
    is_plain = all(isinstance(x, Use) and _is_whole(x, tensor) for x in operands)
    return tensor.producers[0] if is_plain and len(tensor.producers) == 1 else None


def _sums_alike(total: Node, tensor: Node, values: Node) -> bool:
    is_alike = function_of(total) == "sum" and total.space == tensor.space
    return is_alike and _whole_operand(total) is values


def _rewritten(tensor: Node, total: Node, centre: Node, dims: list[int]) -> Deviations:
    (values,) = total.producers
    ones = pointwise("where", pointwise("eq", values, 0.0), 1.0, 1.0)  # wherever the values lie
    count = named(reduction("sum", [ones], dims, torch.float32), "count")
    is_new = [dim in dims for dim in range(values.ndim)]
    broadcasts = broadcast_of(total, is_new), broadcast_of(count, is_new)
    gap = pointwise("sub", values, _mean(*broadcasts), dtype=torch.float32)
    squares = named(reduction("sum", [pointwise("mul", gap, gap)], dims, torch.float32), "squares")
    whole = _moved(squares, count, _mean(total, count), centre)
    become(tensor, Pointwise((whole.as_operand(), 1.0), "mul"))
    return Deviations(total, count, squares, broadcasts)


def _mean(total: Node, count: Node) -> Node:
    return pointwise("div", total, count, dtype=torch.float32)


def _moved(squares: Node, count: Node, mean: Node, centre: Node) -> Node:
    gap = pointwise("sub", mean, centre, dtype=torch.float32)
    return pointwise("multiply_add", pointwise("mul", gap, gap), count, squares)
