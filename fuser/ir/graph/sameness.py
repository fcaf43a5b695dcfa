"""Which dimensions of different tensors are one axis.

In y = x / sum(x, 1, keepdim=True), the rows of x, of the sum and of y are one axis, and so are
their columns, which the sum reduces. A broadcast dimension lies along no axis.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from networkx.utils import UnionFind

from fuser.ir.graph.axes import Dimension, Kind
from fuser.ir.graph.records import Node, Use
from fuser.ir.index.expr import ONE

Place = tuple[Node, int]  # a tensor, and one of its logical dimensions
_SUM_OF_ONE = Dimension(ONE, Kind.Reduction)


def is_real(tensor: Node, dim: int) -> bool:
    return tensor.space.dimensions[dim].kind is not Kind.Broadcast


def paired_dims(use: Use) -> Iterator[tuple[int, int]]:
    """Each logical dimension of an operand, with the user's that it runs along."""
    for mine, theirs in zip(use.tensor.visible_dims(), use.dims, strict=True):
        if theirs is not None:
            yield mine, theirs


def varying_dims(use: Use) -> set[int]:
    """The user's dimensions along which an operand varies."""
    return {theirs for mine, theirs in paired_dims(use) if is_real(use.tensor, mine)}


class Axes:
    """The axes of some tensors, as numbers.

    Only uses between these tensors count. Leave the inputs out, and the rows and the columns of
    `x @ x.T` stay two axes.
    """

    def __init__(
        self, tensors: Iterable[Node], sources: Iterable[Node] = (), with_broadcasts: bool = False
    ) -> None:
        """What the `sources` read does not count. Two broadcast dimensions may count as an axis."""
        readers = dict.fromkeys(tensors)
        members, same = readers | dict.fromkeys(sources), UnionFind()
        for tensor in readers:
            for use in tensor.operation.uses:
                for mine, theirs in paired_dims(use) if use.tensor in members else ():
                    is_alike = is_real(use.tensor, mine) == is_real(tensor, theirs)
                    if is_alike or tensor.space.dimensions[theirs] == _SUM_OF_ONE:
                        same.union((use.tensor, mine), (tensor, theirs))
        numbers: dict[Place, int] = {}

        def number(tensor: Node, dim: int) -> int | None:
            if with_broadcasts or is_real(tensor, dim):
                return numbers.setdefault(same[tensor, dim], len(numbers))
            return None

        self.of: dict[Node, tuple[int | None, ...]] = {
            tensor: tuple(number(tensor, dim) for dim in range(len(tensor.space.dimensions)))
            for tensor in members
        }

    def dim(self, tensor: Node, axis: int | None) -> int | None:
        """The tensor's logical dimension along an axis, if it has one."""
        axes = self.of.get(tensor, ())
        return axes.index(axis) if axis is not None and axis in axes else None

    def reduced_by(self, tensor: Node) -> set[int]:
        pairs = zip(self.of[tensor], tensor.space.dimensions, strict=True)
        return {axis for axis, d in pairs if axis is not None and d.kind is Kind.Reduction}

    def are_distinct(self, tensors: Collection[Node] | None = None) -> bool:
        """Whether no tensor has an axis twice, as y + y.T has."""
        each = ([a for a in self.of[t] if a is not None] for t in tensors or self.of)
        return all(len(set(axes)) == len(axes) for axes in each)
