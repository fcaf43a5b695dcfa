"""How the axes of a producer and a consumer relate. Replay, inlining and lowering all ask here.

Three things are kept apart. Equal extents are the fusion's business (`_equate`). The same index
belongs to one use of a tensor (`Use.dims`, and the maps below). The same loop follows from a
position (`shared_loops`).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce

from fuser.ir.graph.axes import Axis, Digits, Dim, Gap, Merge, Part, Reversed, Space, split
from fuser.ir.graph.operations import Final, Pieces, View
from fuser.ir.graph.records import Node, Use
from fuser.ir.index.expr import product_of


def links(consumer: Node, use: Use) -> list[tuple[Axis, Axis]]:
    """Pairs of a producer's axis and the consumer's that have the same index."""
    visible = use.tensor.visible_dims()
    pairs: list[tuple[Axis, Axis]] = [
        (Dim(mine), Dim(theirs))
        for mine, theirs in zip(visible, use.dims, strict=True)
        if theirs is not None
    ]
    if isinstance(consumer.operation, Pieces):
        pairs += [(axis, Dim(dim)) for dim, axis in enumerate(consumer.operation.axes)]
    if isinstance(consumer.operation, View):
        for sources, results in consumer.operation.groups:
            merged: list[Axis] = [Dim(visible[dim]) for dim in sources]
            rest = reduce(Merge, merged)
            for place, dim in enumerate(results[:-1]):
                below = product_of(consumer.space.extent(Dim(d)) for d in results[place + 1 :])
                outer, rest = split(rest, below)
                pairs.append((outer, Dim(dim)))
            pairs.append((rest, Dim(results[-1])))
    return pairs


def _translate(
    axes: Sequence[Axis], pairs: Iterable[tuple[Axis, Axis]], source: Space, down: bool
) -> list[Axis | None]:
    known: dict[Axis, Axis | None] = dict(pairs)  # it grows, as axes share much of their history

    def inside(term: Axis) -> Axis | None:
        if term not in known:
            known[term] = built(term)
        return known[term]

    def built(term: Axis) -> Axis | None:
        match term:
            case Part(whole, factor, is_inner, factor_is_inner):
                found = inside(whole)
                return found and Part(found, factor, is_inner, factor_is_inner)
            case Reversed(whole):
                found = inside(whole)
                return found and Reversed(found)
            case Merge(outer, inner, band):  # with a side missing, it stands for the other
                first, second = inside(outer), inside(inner)
                return Merge(first, second, band) if first and second else first or second
            case Digits(digits):
                each = [whole_axis(digit) or Gap(source.extent(digit)) for digit in digits]
                return Digits(tuple(each)) if any(digit.dims for digit in each) else None
        return None

    def whole_axis(term: Axis) -> Axis | None:
        reduced_away = down and source.reduces(term) and not isinstance(term, Digits)
        return None if reduced_away else inside(term)

    return [*map(whole_axis, axes)]


def upward(axes: Sequence[Axis], consumer: Node, use: Use) -> list[Axis | None]:
    """The producer's counterpart of each of the consumer's axes."""
    pairs = ((theirs, mine) for mine, theirs in links(consumer, use))
    return _translate(axes, pairs, consumer.space, down=False)


def downward(axes: Sequence[Axis], consumer: Node, use: Use) -> list[Axis | None]:
    """The consumer's counterpart of each of the producer's axes."""
    return _translate(axes, links(consumer, use), use.tensor.space, down=True)


def shared_loops(consumer: Node, use: Use, position: int | None = None) -> list[int | None] | None:
    """For each of the producer's axes left of its position, the consumer's axis in that loop.

    None if the two do not begin alike. A broadcast axis that a view drops has no counterpart.
    """
    producer = use.tensor
    prefix = producer.axes[: producer.position if position is None else position]
    if isinstance(consumer.operation, Final) and producer.step in prefix:
        prefix = prefix[: prefix.index(producer.step)]
    theirs = [(i, axis) for i, axis in enumerate(upward(consumer.axes, consumer, use)) if axis]
    found: list[int | None] = []
    for axis in prefix:
        if theirs and _are_alike(theirs[0][1], axis, producer.space):
            found.append(theirs.pop(0)[0])
        elif producer.space.is_broadcast(axis) and downward([axis], consumer, use) == [None]:
            found.append(None)
        else:
            return None
    return found


def _are_alike(a: Axis, b: Axis, space: Space) -> bool:
    """But for the broadcasts that are merged into them, which pick no element."""
    if a == b or space.is_broadcast(a):
        return a == b
    real = ((Dim(dim), Dim(dim)) for dim, is_real in enumerate(space.are_real) if is_real)
    first, second = _translate([a, b], real, space, down=False)
    return first == second


def depth(shared: Sequence[int | None] | None) -> int:
    """How many of the consumer's loops enclose the producer."""
    return max((place + 1 for place in shared or () if place is not None), default=0)


def frozen_count(tensor: Node) -> int:
    """How many leading axes are loops shared with another tensor."""
    inlined = (use for use in tensor.operation.uses if use.tensor.position)
    return max([tensor.position, *(depth(shared_loops(tensor, use)) for use in inlined)])
