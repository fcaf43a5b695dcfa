"""The tensors that some roots need, in order, and who reads each of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from fuser.ir.operations import Carried, Reduce, Use

if TYPE_CHECKING:
    from fuser.ir.tensor import Tensor


class Graph:
    """`order` lists producers first. Valid until the next rewrite."""

    def __init__(self, roots: Iterable[Tensor]) -> None:
        self.consumers: dict[Tensor, list[tuple[Tensor, Use]]] = {}
        starts = list(roots)
        for start in starts:  # which grows, as a carried tensor needs its next value
            pending = [(start, False)]
            while pending:
                tensor, expanded = pending.pop()
                if tensor in self.consumers:
                    continue
                uses = tensor._operation.uses
                if not expanded:
                    pending += [(tensor, True), *((use.tensor, False) for use in reversed(uses))]
                    continue
                self.consumers[tensor] = []
                for use in uses:
                    self.consumers[use.tensor].append((tensor, use))
                if isinstance(tensor._operation, Carried):
                    starts.append(tensor.fusion[tensor._operation.next])
        self.order = list(self.consumers)

    @cached_property
    def place(self) -> dict[Tensor, int]:
        return {tensor: number for number, tensor in enumerate(self.order)}

    @cached_property
    def before_reductions(self) -> set[Tensor]:
        reductions = (tensor for tensor in self.order if isinstance(tensor._operation, Reduce))
        return self.leading_to(source for tensor in reductions for source in tensor.producers)

    def reached_from(self, starts: Iterable[Tensor], end: Tensor | None = None) -> set[Tensor]:
        """These tensors and all that depends on them, without looking past `end` in the order."""

        def readers(tensor: Tensor) -> Iterator[Tensor]:
            for reader, _ in self.consumers[tensor]:
                if end is None or self.place[reader] <= self.place[end]:
                    yield reader

        return self._closure(starts, readers)

    def leading_to(self, ends: Iterable[Tensor]) -> set[Tensor]:
        """These tensors, and all that they depend on."""
        return self._closure(ends, lambda t: (use.tensor for use in t._operation.uses))

    def descendants(self, tensor: Tensor) -> set[Tensor]:
        return self.reached_from([tensor]) - {tensor}

    def ancestors(self, tensor: Tensor) -> set[Tensor]:
        return self.leading_to([tensor]) - {tensor}

    def _closure(
        self, starts: Iterable[Tensor], neighbours: Callable[[Tensor], Iterable[Tensor]]
    ) -> set[Tensor]:
        found, pending = set(), [tensor for tensor in starts if tensor in self.consumers]
        while pending:
            if (tensor := pending.pop()) not in found:
                found.add(tensor)
                pending += neighbours(tensor)
        return found

    def joins(self, tensor: Tensor) -> Iterator[Tensor]:
        """The tensors that every path from this one to an output crosses, nearest first."""
        join = self._nearest_joins.get(tensor)
        while join is not None:
            yield join
            join = self._nearest_joins[join]

    @cached_property
    def _nearest_joins(self) -> dict[Tensor, Tensor | None]:
        nearest: dict[Tensor, Tensor | None] = {}
        for tensor in reversed(self.order):
            readers = [] if tensor.is_output else [reader for reader, _ in self.consumers[tensor]]
            join: Tensor | None = readers[0] if readers else None
            other: Tensor | None
            for other in readers[1:]:
                while join is not None and other is not None and join is not other:
                    if self.place[join] < self.place[other]:
                        join = nearest[join]
                    else:
                        other = nearest[other]
                join = join if join is other else None
            nearest[tensor] = join
        return nearest
