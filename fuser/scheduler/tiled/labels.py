"""The parts that a dimension can play in a tensor-core kernel, and which plays which."""

from __future__ import annotations

from itertools import compress

from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.sameness import is_real, varying_dims
from fuser.ir.index.expr import Expr

ROW, COLUMN, DEPTH, WIDTH = "row", "column", "depth", "width"
Labels = tuple[str | None, ...]  # by logical dimension; a batch dimension's is "batch" and a number


class DoesNotFit(Exception):
    """The fusion is not one tiled kernel."""


def require(condition: object) -> None:
    if not condition:
        raise DoesNotFit


class Labelling:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.labels: dict[Node, Labels] = {}
        self.extents: dict[str, Expr] = {}

    def set_labels(self, tensor: Node, labels: Labels) -> None:
        real = [label for dim, label in enumerate(labels) if is_real(tensor, dim)]
        require(None not in real and len(set(real)) == len(real))
        self.labels[tensor] = labels
        for dim, label in enumerate(labels):
            if label and is_real(tensor, dim):
                self.extents.setdefault(label, tensor.space.dimensions[dim].extent)

    def has(self, tensor: Node, label: str) -> bool:
        return label in compress(self.labels[tensor], tensor.space.are_real)

    def labels_in(self, reader: Node, use: Use) -> Labels:
        """The labels that an operand has in one of its uses."""
        return tuple(None if dim is None else self.labels[reader][dim] for dim in use.dims)

    def along(self, reader: Node, use: Use) -> set[str | None]:
        """The reader's labels along which an operand varies."""
        return {self.labels[reader][dim] for dim in varying_dims(use)}
