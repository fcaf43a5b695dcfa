"""What a tensor holds past its end, and in tiles that a mask hides.

An MMA reads whole tiles, so what overhangs along K must be zero after any prologue. Loads fill
with zeros; constants are followed through the graph from there, and where they are lost the last
computed tensor before the MMA is made to mask itself. The same following tells a reduction that it
needs no mask of its own, and a loop that a hidden tile would add nothing.
"""

from __future__ import annotations

from fuser.codegen.analysis.elements import Elements
from fuser.errors import ScheduleError
from fuser.ir.algebra.constants import Known, follow
from fuser.ir.graph.axes import Dim
from fuser.ir.graph.dtypes import E8M0
from fuser.ir.graph.operations import Alias, Copy, Pointwise, Reduce
from fuser.ir.graph.records import Node, Number, Use
from fuser.ir.index.conditions import FALSE
from fuser.ir.index.expr import variable


def reduced_dims(tensor: Node) -> list[int]:
    return [d for d in range(len(tensor.space.dimensions)) if tensor.space.reduces(Dim(d))]


class Padding:
    def __init__(self, elements: Elements) -> None:
        self.elements = elements
        self.masked: dict[Node, set[int]] = {}  # these store 0 past the end of these dimensions
        self._known: dict[tuple[Node, int], Known] = {}
        sums = [
            (tensor, operation, dim)
            for tensor in elements.residence.order
            if isinstance(operation := tensor.operation, Reduce)
            for dim in reduced_dims(tensor)
        ]
        for tensor, operation, dim in sums:
            if operation.macro:
                self._zero_operands(tensor, operation, dim)
        for _, operation, dim in sums:
            for use in operation.terms:
                self.of_operand(use, dim)
        for (tensor, dim), value in self._known.items():
            if value:
                elements.fills.setdefault(tensor, {})[dim] = value

    def of_operand(self, use: Use, dim: int) -> Known:
        """What an operand holds where its user's index along `dim` is past the end."""
        own = self._own_dim(use, dim)
        return None if own is None else self.of(use.tensor, own)

    @staticmethod
    def _own_dim(use: Use, dim: int) -> int | None:
        if dim not in use.dims:
            return None
        own = use.tensor.visible_dims()[use.dims.index(dim)]
        return None if use.tensor.space.is_broadcast(Dim(own)) else own

    def of(self, tensor: Node, dim: int) -> Known:
        pending = [(tensor, dim)]  # a chain of operations may be deeper than Python's stack
        while pending:
            count, last = len(pending), pending[-1]
            value = self._known[last] if last in self._known else self._work_out(*last, pending)
            if len(pending) == count:
                self._known[pending.pop()] = value
        return self._known[tensor, dim]

    def _work_out(self, tensor: Node, dim: int, pending: list[tuple[Node, int]]) -> Known:
        """The answer, unless it adds to `pending` some operands that must come first."""

        def known(use: Use) -> Known:
            if (own := self._own_dim(use, dim)) is None:
                return None
            if (use.tensor, own) not in self._known:
                pending.append((use.tensor, own))
            return self._known.get((use.tensor, own))

        operation = tensor.operation
        if tensor.dtype is E8M0:  # which has no zero
            return None
        if tensor.is_input or dim in self.masked.get(tensor, ()):
            return 0.0
        if isinstance(operation, Alias) and dim not in operation.uses[0].dims:
            return 0.0
        if isinstance(operation, Pointwise) and operation.function == "where":
            test, _, otherwise = operation.operands
            if not isinstance(otherwise, Use) and self._fails_past_the_end(tensor, test, dim):
                return float(otherwise)
        return follow(tensor, known, strict=True)

    def _fails_past_the_end(self, tensor: Node, test: Use | Number, dim: int) -> bool:
        elements = self.elements
        if not isinstance(test, Use) or test.tensor not in elements.residence.formulas:
            return False
        if tensor in elements.hides_nothing:  # in a full tile, the test is not made
            return False
        index = [variable(f"any{d}", 2**31).expr for d in range(tensor.ndim)]
        index[dim] += elements.arguments.space(tensor).extent(Dim(dim))
        return elements.formula(test.tensor, elements.operand_index(tensor, test, index)) == FALSE

    def _zero_operands(self, product: Node, operation: Reduce, dim: int) -> None:
        for use in operation.terms:
            if self.of_operand(use, dim) == 0:
                continue
            tensor, own = use.tensor, self._own_dim(use, dim)
            while own is not None and self._only_moves(tensor):
                (use,) = tensor.operation.uses
                tensor, own = use.tensor, self._own_dim(use, own)
            if own is None or isinstance(tensor.operation, Reduce):
                raise ScheduleError(
                    f"The MMA {product.name} needs zeros past the end of {tensor.name}, which "
                    "is a reduction or is broadcast along K. Put a cache_after between them."
                )
            self.masked.setdefault(tensor, set()).add(own)
            self._known.clear()

    def _only_moves(self, tensor: Node) -> bool:
        operation = tensor.operation
        if isinstance(operation, Copy):
            is_last_chance = isinstance(tensor.producers[0].operation, Reduce)
            return operation.instruction is not None or not is_last_chance
        return isinstance(operation, Alias) and tensor in self.elements.residence.free
