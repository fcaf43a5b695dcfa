"""Copying loop structure from tensor to tensor, and computing one inside another's loops.

`compute_at` is a thin layer: it selects tensors, replays a prefix of axes along the graph's edges,
and then inlines each selected tensor behind that prefix.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fuser.errors import ScheduleError
from fuser.ir.graph.axes import Axis, Digits, Dim, Gap, Merge, Part, complement
from fuser.ir.graph.enums import INSTRUCTION_TYPES
from fuser.ir.graph.operations import Carried, Reduce
from fuser.ir.graph.records import Node
from fuser.ir.graph.relations import downward, frozen_count, shared_loops, upward
from fuser.ir.primitives.recording import check_list, position_in, primitive

Translation = Callable[[Sequence[Axis]], list[Axis | None]]

# ---- Replay ----


def _can_have(tensor: Node, axis: Axis) -> bool:
    """Whether the axis is made of what rfactor has left there, and `merge` would allow it."""
    space = tensor.space
    merges = (term for term in axis.history() if isinstance(term, Merge))
    if any(space.reduces(m.outer) != space.reduces(m.inner) for m in merges):
        return False
    cut = (*tensor.absent, *space.unreduced)
    pieces = {*space.unreduced, *complement(cut, len(space.dimensions))}

    def fits(term: Axis) -> bool:
        is_gone = isinstance(term, Dim) or term in tensor.absent
        return term in pieces or (not is_gone and all(map(fits, term.sources)))

    return not cut or fits(axis)


def replay(target: Node, source_axes: list[Axis | None], position: int) -> int:
    """Make the target begin with the first `position` of these axes; return how many it has."""
    prefix = [axis for axis in source_axes[:position] if axis and _can_have(target, axis)]
    if list(target.axes[: len(prefix)]) == prefix:
        return len(prefix)
    leaves = complement([*prefix, *target.absent], len(target.space.dimensions))
    for term in reversed([term for axis in target.axes for term in axis.history()]):
        sources = [source for source in term.sources if not isinstance(source, Gap)]
        if sources and all(
            source in leaves for source in sources
        ):  # a transform that still applies
            leaves = [leaf for leaf in leaves if leaf not in sources]
            leaves += [term, term.sibling] if isinstance(term, Part) else [term]
    involved = frozenset().union(*(axis.dims for axis in prefix))
    leftovers = [a for a in source_axes[position:] if a and a in leaves and a.dims <= involved]
    survivors = [axis for axis in target.axes if axis in leaves]
    axes = tuple(dict.fromkeys([*prefix, *leftovers, *survivors, *leaves]))
    frozen = frozen_count(target)
    if axes[:frozen] != target.axes[:frozen] or not set(target.fragment_axes) <= set(axes):
        raise ScheduleError(
            f"Cannot copy that loop structure to {target.name} {target.describe_axes()}: it would "
            "change axes that are inlined or laid out for an MMA. Transform before inlining."
        )
    target.set_axes(axes)
    return len(prefix)


def _edges(tensor: Node) -> Iterator[tuple[Node, bool, Translation]]:
    """Each neighbour, whether it is a consumer, and the map of axes towards it."""
    for consumer, use in tensor.uses():
        yield consumer, True, lambda axes, c=consumer, u=use: downward(axes, c, u)  # type: ignore[misc]
    for use in tensor.operation.uses:
        yield use.tensor, False, lambda axes, u=use: upward(axes, tensor, u)  # type: ignore[misc]


@contextmanager
def _undone_on_error() -> Iterator[Callable[[Node], None]]:
    """Gives a function to call once with each tensor, before its loops change."""
    saved = []
    try:
        yield lambda t: saved.append((t, t.axes, dict(t.parallel), t.position))
    except BaseException:
        for tensor, *state in saved:
            tensor.axes, tensor.parallel, tensor.position = state  # type: ignore[assignment]
        raise


def _walk(
    start: Node,
    position: int,
    may_cross: Callable[[Node, Node, bool], bool],
    save: Callable[[Node], None],
    parallel: bool = False,
) -> dict[Node, int]:
    """Replay outwards from `start`, each tensor once, by the route that keeps most dimensions.

    Those of extent 1 count last, or a norm of one row would pass on its row and not its columns.
    """
    behind = sorted(frozenset().union(*(axis.dims for axis in start.axes[:position])))
    positions = {start: position}
    frontier: list[tuple[int, int, int, Node, Node, Translation, list[Axis], list[Axis]]] = []
    serial = 0

    def expand(tensor: Node, dims: list[Axis], long: list[Axis]) -> None:
        nonlocal serial
        for other, is_consumer, translate in _edges(tensor):
            if other not in positions and may_cross(tensor, other, is_consumer):
                kept, kept_long = (list(filter(None, translate(x))) for x in (dims, long))
                rank = -len(kept_long), -len(kept), (serial := serial + 1)
                heapq.heappush(frontier, (*rank, tensor, other, translate, kept, kept_long))

    every: list[Axis] = [Dim(dim) for dim in behind]
    expand(start, every, [dim for dim in every if not start.space.is_broadcast(dim)])
    while frontier:
        *_, source, target, translate, kept, kept_long = heapq.heappop(frontier)
        if target in positions:
            continue
        save(target)
        translated = translate(source.axes)
        positions[target] = replay(target, translated, positions[source])
        if parallel:
            _copy_parallel_types(source, target, translated[: positions[source]])
        expand(target, kept, kept_long)
    return positions


def _copy_parallel_types(source: Node, target: Node, translated: list[Axis | None]) -> None:
    for axis, counterpart in zip(source.axes, translated, strict=False):
        kind = source.parallel.get(axis)
        if kind and kind not in INSTRUCTION_TYPES and counterpart in target.axes:
            target.parallel[counterpart] = kind


@primitive()
def propagate(
    start: Node, position: int = -1, to: Sequence[Node] | None = None, parallel: bool = False
) -> None:
    check_list(to, "propagate's `to`", Node, optional=True)
    position = position_in(start, position)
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


def _needs_whole(tensor: Node, axis: Axis) -> Node | None:
    """A reduction along the axis whose result meets the tensor's elements again, as in softmax."""
    live = tensor.graph.live
    if len(tensor.consumers) < 2 or tensor not in live.before_reductions:
        return None
    join = next(live.joins(tensor), None)  # from there on, it is the one kept
    between = live.reached_from([tensor], join)
    if not any(isinstance(t.operation, Reduce) for t in between - {tensor, join}):
        return None
    for digit in axis.digits if isinstance(axis, Digits) else [axis]:
        reductions, readers = _follow_axis(tensor, digit, between)
        for reduction in reductions:
            if not readers.isdisjoint(live.reached_from(reduction.consumers, join) & between):
                return reduction
    return None


def _follow_axis(tensor: Node, axis: Axis, among: set[Node]) -> tuple[list[Node], set[Node]]:
    """The tensors that reduce the axis, and all that read along it."""
    carrying, pending, reductions = {(tensor, axis)}, [(tensor, axis)], []
    while pending:
        producer, term = pending.pop()
        for consumer, use in producer.uses():
            (found,) = downward([term], consumer, use) if consumer in among else [None]
            if found and consumer.space.reduces(found):
                reductions.append(consumer)
            if found and consumer.space.holds_data(found) and (consumer, found) not in carrying:
                carrying.add((consumer, found))
                pending.append((consumer, found))
    return reductions, {reader for reader, _ in carrying}.union(reductions)


def _obstacle(tensor: Node, position: int) -> str | None:
    """Why the tensor's axis `position - 1` cannot be a loop shared with its consumers."""
    axis = tensor.axes[position - 1]
    if tensor.space.reduces(axis):
        return f"{tensor.name} is still being reduced there"
    if (kind := tensor.parallel.get(axis)) in INSTRUCTION_TYPES:
        return f"that axis is inside one instruction ({kind and kind.name})"
    if tensor.step in tensor.axes[: position - 1] and _holds_for_a_step(tensor):
        return f"{tensor.name} is computed once per step of a rolling loop"
    for consumer, use in tensor.uses():
        shared = shared_loops(consumer, use, position)
        if shared is None:
            return f"its consumer {consumer.name} {consumer.describe_axes()} has other loops"
        theirs = [consumer.parallel.get(consumer.axes[i]) for i in shared if i is not None]
        if any(kind in INSTRUCTION_TYPES for kind in theirs):
            return f"in its consumer {consumer.name} that axis is inside one instruction"
    if tensor.space.holds_data(axis) and (reduction := _needs_whole(tensor, axis)) is not None:
        return f"it must be kept whole until {reduction.name} has reduced it"
    return None


def _holds_for_a_step(tensor: Node) -> bool:
    is_next = any(other.successor is tensor for other in tensor.graph.live.order)
    return (
        is_next
        or isinstance(tensor.operation, Carried)
        or any(
            isinstance(consumer.operation, Reduce) and consumer.operation.rescale is use
            for consumer, use in tensor.uses()
        )
    )


@primitive()
def inline_at(tensor: Node, position: int, best_effort: bool = False) -> None:
    _inline(tensor, position_in(tensor, position), best_effort)


def _inline(tensor: Node, position: int, best_effort: bool = False) -> None:
    if tensor.is_input:
        return

    def step_left(end: int) -> int:
        while end and tensor.space.is_broadcast(axis := tensor.axes[end - 1]):
            if axis == tensor.step:
                break
            end -= 1
        return end

    position = step_left(position)
    for end in range(tensor.position + 1, position + 1):
        if obstacle := _obstacle(tensor, end):
            if best_effort:
                position = step_left(end - 1)
                break
            raise ScheduleError(
                f"Cannot compute {tensor.name} {tensor.describe_axes()} inside its axis {end - 1} "
                f"({tensor.describe_axis(tensor.axes[end - 1])}): {obstacle}. "
                f"Choose a position from 0 to {end - 1}."
            )
    tensor.position = max(tensor.position, position)


def _selection(producer: Node, consumer: Node) -> set[Node]:
    """The tensors between the producer and the first join of its paths at or after the consumer."""
    live = producer.graph.live
    is_live = consumer is not producer and consumer in live
    if not (is_live and consumer in live.reached_from([producer], consumer)):
        raise ScheduleError(
            f"Cannot compute {producer.name} at {consumer.name}, which does not depend on it."
        )
    join = next((t for t in live.joins(producer) if live.place[t] >= live.place[consumer]), None)
    return {tensor for tensor in live.reached_from([producer], join) - {join} if tensor.uses()}


@primitive()
def compute_at(producer: Node, consumer: Node, position: int) -> None:
    if not isinstance(consumer, Node):
        raise ScheduleError(f"compute_at takes a tensor to compute at, not {consumer!r}.")
    position, selected = position_in(consumer, position), _selection(producer, consumer)

    def may_cross(source: Node, target: Node, downwards: bool) -> bool:
        return (source if downwards else target) in selected or (downwards and target in selected)

    with _undone_on_error() as save:
        positions = _walk(consumer, position, may_cross, save)
        place = producer.graph.live.place
        for tensor in sorted(selected.intersection(positions), key=place.__getitem__, reverse=True):
            _inline(tensor, positions[tensor])
