"""Copying loop structure from tensor to tensor, and computing one inside another's loops.

`compute_at` is a thin layer: it selects tensors, replays a prefix of axes along the graph's edges,
and then inlines each selected tensor behind that prefix.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fuser.errors import ScheduleError
from fuser.ir.axes import Axis, Digits, Dim, Gap, Part, complement
from fuser.ir.enums import INSTRUCTION_TYPES, ParallelType
from fuser.ir.operations import Carried, Reduce
from fuser.ir.printing import describe_axes, describe_axis
from fuser.ir.relations import downward, frozen_count, shared_loops, upward

if TYPE_CHECKING:
    from fuser.ir.tensor import Tensor

Translation = Callable[[Sequence[Axis]], list[Axis | None]]

# ---- Replay ----


def replay(target: Tensor, source_axes: list[Axis | None], position: int) -> int:
    """Make the target begin with the first `position` of these axes; return how many it has."""
    prefix = [axis for axis in source_axes[:position] if axis and target._can_have(axis)]
    if list(target._axes[: len(prefix)]) == prefix:
        return len(prefix)
    leaves = complement([*prefix, *target._absent], len(target._space.dimensions))
    for term in reversed([term for axis in target._axes for term in axis.history()]):
        sources = [source for source in term.sources if not isinstance(source, Gap)]
        if sources and all(
            source in leaves for source in sources
        ):  # a transform that still applies
            leaves = [leaf for leaf in leaves if leaf not in sources]
            leaves += [term, term.sibling] if isinstance(term, Part) else [term]
    involved = frozenset().union(*(axis.dims for axis in prefix))
    leftovers = [a for a in source_axes[position:] if a and a in leaves and a.dims <= involved]
    survivors = [axis for axis in target._axes if axis in leaves]
    axes = tuple(dict.fromkeys([*prefix, *leftovers, *survivors, *leaves]))
    frozen = frozen_count(target)
    if axes[:frozen] != target._axes[:frozen] or not set(target._fragment_axes) <= set(axes):
        raise ScheduleError(
            f"Cannot copy that loop structure to {target.name} {describe_axes(target)}: it would "
            "change axes that are inlined or laid out for an MMA. Transform before inlining."
        )
    target._set_axes(axes)
    return len(prefix)


def _edges(tensor: Tensor) -> Iterator[tuple[Tensor, bool, Translation]]:
    """Each neighbour, whether it is a consumer, and the map of axes towards it."""
    for consumer, use in tensor._uses():
        yield consumer, True, lambda axes, c=consumer, u=use: downward(axes, c, u)  # type: ignore[misc]
    for use in tensor._operation.uses:
        yield use.tensor, False, lambda axes, u=use: upward(axes, tensor, u)  # type: ignore[misc]


@contextmanager
def _undone_on_error() -> Iterator[Callable[[Tensor], None]]:
    """Gives a function to call once with each tensor, before its loops change."""
    saved = []
    try:
        yield lambda t: saved.append((t, t._axes, dict(t._parallel), t._position))
    except BaseException:
        for tensor, *state in saved:
            tensor._axes, tensor._parallel, tensor._position = state  # type: ignore[assignment]
        raise


def _walk(
    start: Tensor,
    position: int,
    may_cross: Callable[[Tensor, Tensor, bool], bool],
    save: Callable[[Tensor], None],
    parallel: bool = False,
) -> dict[Tensor, int]:
    """Replay outwards from `start`, each tensor once, by the route that keeps most dimensions."""
    behind = sorted(frozenset().union(*(axis.dims for axis in start._axes[:position])))
    positions = {start: position}
    frontier: list[tuple[int, int, Tensor, Tensor, Translation, list[Axis]]] = []
    serial = 0

    def expand(tensor: Tensor, dims: list[Axis]) -> None:
        nonlocal serial
        for other, is_consumer, translate in _edges(tensor):
            if other not in positions and may_cross(tensor, other, is_consumer):
                kept, serial = [axis for axis in translate(dims) if axis], serial + 1
                heapq.heappush(frontier, (-len(kept), serial, tensor, other, translate, kept))

    expand(start, [Dim(dim) for dim in behind])
    while frontier:
        _, _, source, target, translate, kept = heapq.heappop(frontier)
        if target in positions:
            continue
        save(target)
        translated = translate(source._axes)
        positions[target] = replay(target, translated, positions[source])
        if parallel:
            _copy_parallel_types(source, target, translated[: positions[source]])
        expand(target, kept)
    return positions


def _copy_parallel_types(source: Tensor, target: Tensor, translated: list[Axis | None]) -> None:
    for axis, counterpart in zip(source._axes, translated, strict=False):
        kind = source._parallel.get(axis)
        if kind and kind not in INSTRUCTION_TYPES and counterpart in target._axes:
            target._parallel[counterpart] = kind


def propagate(start: Tensor, position: int, to: Collection[Tensor] | None, parallel: bool) -> None:
    chosen = None if to is None else set(to)
    with _undone_on_error() as save:
        reached = _walk(
            start, position, lambda _, other, __: chosen is None or other in chosen, save, parallel
        )
        if missed := [tensor.name for tensor in to or () if tensor not in reached]:
            raise ScheduleError(
                f"Cannot propagate from {start.name} to {', '.join(missed)}: no path through the "
                "listed tensors leads there. List the tensors in between too."
            )


# ---- Inlining ----


def _needs_whole(tensor: Tensor, axis: Axis) -> Tensor | None:
    """A reduction along the axis whose result meets the tensor's elements again, as in softmax."""
    graph = tensor.fusion._live
    if len(tensor.consumers) < 2 or tensor not in graph.before_reductions:
        return None
    join = next(graph.joins(tensor), None)  # from there on, it is the one kept
    between = graph.reached_from([tensor], join)
    if not any(isinstance(t._operation, Reduce) for t in between - {tensor, join}):
        return None
    for digit in axis.digits if isinstance(axis, Digits) else [axis]:
        reductions, readers = _follow_axis(tensor, digit, between)
        for reduction in reductions:
            if not readers.isdisjoint(graph.reached_from(reduction.consumers, join) & between):
                return reduction
    return None


def _follow_axis(
    tensor: Tensor, axis: Axis, among: set[Tensor]
) -> tuple[list[Tensor], set[Tensor]]:
    """The tensors that reduce the axis, and all that read along it."""
    carrying, pending, reductions = {(tensor, axis)}, [(tensor, axis)], []
    while pending:
        producer, term = pending.pop()
        for consumer, use in producer._uses():
            (found,) = downward([term], consumer, use) if consumer in among else [None]
            if found and consumer._space.reduces(found):
                reductions.append(consumer)
            if found and consumer._space.holds_data(found) and (consumer, found) not in carrying:
                carrying.add((consumer, found))
                pending.append((consumer, found))
    return reductions, {reader for reader, _ in carrying}.union(reductions)


def _obstacle(tensor: Tensor, position: int) -> str | None:
    """Why the tensor's axis `position - 1` cannot be a loop shared with its consumers."""
    axis = tensor._axes[position - 1]
    if tensor._space.reduces(axis):
        return f"{tensor.name} is still being reduced there"
    if (kind := tensor._parallel.get(axis)) in INSTRUCTION_TYPES:
        return f"that axis is inside one instruction ({kind and kind.name})"
    if tensor._step in tensor._axes[: position - 1] and _holds_for_a_step(tensor):
        return f"{tensor.name} is computed once per step of a rolling loop"
    for consumer, use in tensor._uses():
        shared = shared_loops(consumer, use, position)
        if shared is None:
            return f"its consumer {consumer.name} {describe_axes(consumer)} has other loops"
        theirs = [consumer._parallel.get(consumer._axes[i]) for i in shared if i is not None]
        if any(kind in INSTRUCTION_TYPES for kind in theirs):
            return f"in its consumer {consumer.name} that axis is inside one instruction"
    if tensor._space.holds_data(axis) and (reduction := _needs_whole(tensor, axis)) is not None:
        return f"it must be kept whole until {reduction.name} has reduced it"
    return None


def _holds_for_a_step(tensor: Tensor) -> bool:
    operations = (other._operation for other in tensor.fusion._live.order)
    is_next = any(isinstance(x, Carried) and x.next == tensor.name for x in operations)
    return (
        is_next
        or isinstance(tensor._operation, Carried)
        or any(
            isinstance(consumer._operation, Reduce) and consumer._operation.rescale is use
            for consumer, use in tensor._uses()
        )
    )


def inline_at(tensor: Tensor, position: int, best_effort: bool = False) -> None:
    if tensor.is_input:
        return

    def step_left(end: int) -> int:
        while end and tensor._space.is_broadcast(axis := tensor._axes[end - 1]):
            if axis == tensor._step:
                break
            end -= 1
        return end

    position = step_left(position)
    for end in range(tensor._position + 1, position + 1):
        if obstacle := _obstacle(tensor, end):
            if best_effort:
                position = step_left(end - 1)
                break
            raise ScheduleError(
                f"Cannot compute {tensor.name} {describe_axes(tensor)} inside its axis {end - 1} "
                f"({describe_axis(tensor, tensor._axes[end - 1])}): {obstacle}. "
                f"Choose a position from 0 to {end - 1}."
            )
    tensor._position = max(tensor._position, position)


def _selection(producer: Tensor, consumer: Tensor) -> set[Tensor]:
    """The tensors between the producer and the first join of its paths at or after the consumer."""
    graph = producer.fusion._live
    is_live = consumer is not producer and consumer in graph.consumers
    if not (is_live and consumer in graph.reached_from([producer], consumer)):
        raise ScheduleError(
            f"Cannot compute {producer.name} at {consumer.name}, which does not depend on it."
        )
    join = next((t for t in graph.joins(producer) if graph.place[t] >= graph.place[consumer]), None)
    return {tensor for tensor in graph.reached_from([producer], join) - {join} if tensor._uses()}


def compute_at(producer: Tensor, consumer: Tensor, position: int) -> None:
    selected = _selection(producer, consumer)

    def may_cross(source: Tensor, target: Tensor, downwards: bool) -> bool:
        return (source if downwards else target) in selected or (downwards and target in selected)

    with _undone_on_error() as save:
        positions = _walk(consumer, position, may_cross, save)
        place = producer.fusion._live.place
        for tensor in sorted(selected.intersection(positions), key=place.__getitem__, reverse=True):
            inline_at(tensor, positions[tensor])


def check_parallel_type(tensor: Tensor, axis: Axis, kind: ParallelType) -> None:
    if not isinstance(kind, ParallelType):
        raise ScheduleError(f"parallelize takes a ParallelType, not {kind!r}.")
    if kind in INSTRUCTION_TYPES and axis in tensor._axes[: tensor._position]:
        raise ScheduleError(
            f"Cannot make axis {describe_axis(tensor, axis)} of {tensor.name} {kind.name}: it is "
            "a loop shared with another tensor. Inline further out."
        )
