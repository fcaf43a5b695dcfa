"""Which dimensions of different tensors are one axis.

In y = x / sum(x, 1, keepdim=True), the rows of x, of the sum and of y are one axis, and so are
their columns, which the sum reduces. A broadcast dimension lies along no axis.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from fuser.ir.graph.axes import Dimension, Kind
from fuser.ir.graph.records import Node, Use
from fuser.ir.index.expr import ONE

Place = tuple[Node, int]  # a tensor, and one of its logical dimensions
_SUM_OF_ONE = Dimension(ONE, Kind.Reduction)


def is_real(tensor: Node, dim: int) -> bool:
    return tensor.space.are_real[dim]


def paired_dims(use: Use) -> Iterator[tuple[int, int]]:
    """Each logical dimension of an operand, with the user's that it runs along."""
    for mine, theirs in zip(use.tensor.space.visible_dims, use.dims, strict=True):
        if theirs is not None:
            yield mine, theirs


def varying_dims(use: Use) -> set[int]:
    """The user's dimensions along which an operand varies."""
    return {theirs for mine, theirs in paired_dims(use) if is_real(use.tensor, mine)}


def _neighbours(readers: Iterable[Node], members: Collection[Node]) -> dict[Place, list[Place]]:
    """The places that some use makes one axis with each."""
    found: dict[Place, list[Place]] = defaultdict(list)
    for reader in readers:
        space = reader.space
        for use in (use for use in reader.operation.uses if use.tensor in members):
            operand, are_real = use.tensor, use.tensor.space.are_real
            for mine, theirs in paired_dims(use):
                is_alike = are_real[mine] == space.are_real[theirs]
                if is_alike or space.dimensions[theirs] == _SUM_OF_ONE:
                    found[operand, mine].append((reader, theirs))
                    found[reader, theirs].append((operand, mine))
    return found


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
        members = readers | dict.fromkeys(sources)
        neighbours = _neighbours(readers, members)
        found: dict[Node, list[int | None]] = {t: [None] * len(t.space.dimensions) for t in members}
        count = 0
        for first, axes in found.items():
            for start, counts in enumerate(first.space.are_real):
                if axes[start] is not None or not (counts or with_broadcasts):
                    continue
                pending = [(first, start)]
                while pending:
                    tensor, dim = place = pending.pop()
                    if with_broadcasts or is_real(tensor, dim):
                        found[tensor][dim] = count
                    pending += neighbours.pop(place, ())
                count += 1
        self.of = {tensor: tuple(axes) for tensor, axes in found.items()}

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
