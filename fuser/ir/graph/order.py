"""The tensors that some roots need, in order, and who reads each of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Generic, Protocol, Self, TypeVar


class Vertex(Protocol):
    @property
    def producers(self) -> Sequence[Self]: ...

    @property
    def successor(self) -> Self | None: ...

    @property
    def is_output(self) -> bool: ...

    @property
    def reduces(self) -> bool: ...


T = TypeVar("T", bound=Vertex)


class Order(Generic[T]):
    """`order` lists producers first. Valid until the next rewrite."""

    def __init__(self, roots: Iterable[T]) -> None:
        self.readers: dict[T, list[T]] = {}
        starts = list(roots)
        for start in starts:  # which grows, as a carried tensor needs its next value
            pending = [start]
            while pending:
                if (tensor := pending.pop()) in self.readers:
                    continue
                producers = tensor.producers
                if missing := [each for each in producers if each not in self.readers]:
                    pending += tensor, *reversed(missing)
                    continue
                self.readers[tensor] = []
                for producer in producers:
                    self.readers[producer].append(tensor)
                if (successor := tensor.successor) is not None:
                    starts.append(successor)
        self.order = list(self.readers)

    def __contains__(self, tensor: T) -> bool:
        return tensor in self.readers

    @cached_property
    def place(self) -> dict[T, int]:
        return {tensor: number for number, tensor in enumerate(self.order)}

    @cached_property
    def before_reductions(self) -> set[T]:
        reductions = (tensor for tensor in self.order if tensor.reduces)
        return self.leading_to(source for tensor in reductions for source in tensor.producers)

    def reached_from(self, starts: Iterable[T], end: T | None = None) -> set[T]:
        """These tensors and all that depends on them, without looking past `end` in the order."""

        def readers(tensor: T) -> Iterator[T]:
            for reader in self.readers[tensor]:
                if end is None or self.place[reader] <= self.place[end]:
                    yield reader

        return self._closure(starts, readers)

    def leading_to(self, ends: Iterable[T]) -> set[T]:
        """These tensors, and all that they depend on."""
        return self._closure(ends, lambda tensor: tensor.producers)

    def descendants(self, tensor: T) -> set[T]:
        return self.reached_from([tensor]) - {tensor}

    def ancestors(self, tensor: T) -> set[T]:
        return self.leading_to([tensor]) - {tensor}

    def _closure(self, starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
        found, pending = set(), [tensor for tensor in starts if tensor in self]
        while pending:
            if (tensor := pending.pop()) not in found:
                found.add(tensor)
                pending += neighbours(tensor)
        return found

    def joins(self, tensor: T) -> Iterator[T]:
        """The tensors that every path from this one to an output crosses, nearest first."""
        join = self._nearest_joins.get(tensor)
        while join is not None:
            yield join
            join = self._nearest_joins[join]

    @cached_property
    def _nearest_joins(self) -> dict[T, T | None]:
        nearest: dict[T, T | None] = {}
        for tensor in reversed(self.order):
            readers = [] if tensor.is_output else self.readers[tensor]
            join: T | None = readers[0] if readers else None
            other: T | None
            for other in readers[1:]:
                while join is not None and other is not None and join is not other:
                    if self.place[join] < self.place[other]:
                        join = nearest[join]
                    else:
                        other = nearest[other]
                join = join if join is other else None
            nearest[tensor] = join
        return nearest
