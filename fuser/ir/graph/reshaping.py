"""Broadcasts, permutations, views and slices, whose extents may be symbolic."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fuser.errors import DefinitionError
from fuser.ir.graph.axes import BROADCAST, dimension_of
from fuser.ir.graph.extents import equate
from fuser.ir.graph.operations import Alias, Slice, View
from fuser.ir.graph.records import Node, Use
from fuser.ir.index.expr import (
    ONE,
    ZERO,
    Expr,
    ceil_divide,
    expr,
    less,
    maximum,
    minimum,
    product_of,
)

Group = tuple[tuple[int, ...], tuple[int, ...]]
Bound = int | Expr | None


def broadcast_of(t: Node, flags: Sequence[bool]) -> Node:
    """A new dimension of extent 1 wherever a flag is True."""
    old = [place for place, flag in enumerate(flags) if not flag]
    if len(old) != t.ndim:
        raise DefinitionError(
            f"broadcast of {t.name} needs one False for each of its {t.ndim} dimensions, "
            f"but the flags have {len(old)}."
        )
    mine = iter(t.visible())
    dimensions = [BROADCAST if flag else next(mine) for flag in flags]
    operation = Alias((Use(t, tuple(old)),), "broadcast")
    return t.graph.add(operation, dimensions, t.dtype, f"{t.name}_b")


def permutation_of(t: Node, order: Sequence[int]) -> Node:
    """Dimension i of the result is dimension order[i] of t."""
    operation = Alias((Use(t, tuple(map(order.index, range(t.ndim)))),), "permute")
    return t.graph.add(operation, [t.visible()[dim] for dim in order], t.dtype, f"{t.name}_t")


def _groups(old: list[Expr], new: list[Expr]) -> list[Group]:
    """The shortest runs of dimensions, ones aside, that hold equally many elements."""
    left = [dim for dim, extent in enumerate(old) if extent != ONE]
    right = [dim for dim, extent in enumerate(new) if extent != ONE]
    if ZERO in old and left and right:  # any run with a 0 would match any other
        return [(tuple(left), tuple(right))]

    def equal_runs(old_dims: list[int], new_dims: list[int]) -> Iterator[Group]:
        """Takes runs off the front of both lists for as long as something of each would stay."""
        while lengths := [
            (i, j)
            for i in range(1, len(old_dims))
            for j in range(1, len(new_dims))
            if product_of(old[d] for d in old_dims[:i]) == product_of(new[d] for d in new_dims[:j])
        ]:
            i, j = lengths[0]
            yield tuple(sorted(old_dims[:i])), tuple(sorted(new_dims[:j]))
            del old_dims[:i], new_dims[:j]

    head = list(equal_runs(left, right))
    left, right = left[::-1], right[::-1]
    tail = list(equal_runs(left, right))[::-1]
    middle = [(tuple(left[::-1]), tuple(right[::-1]))] if left and right else []
    return head + middle + tail


def view_of(t: Node, shape: Sequence[int | Expr]) -> Node:
    graph = t.graph
    valid = all(isinstance(x, Expr) or (type(x) is int and x >= -1) for x in shape)
    if not valid or sum(type(x) is int and x == -1 for x in shape) > 1:
        raise DefinitionError(
            f"A view of {t.name} takes extents, entries of a tensor's shape and at most one -1, "
            f"not {shape!r}."
        )
    old = [dimension.extent for dimension in t.visible()]
    new = [graph.resolve(expr(x)) for x in shape]
    given, rest = [], list(old)
    for extent in new:  # cancel what is plainly kept, so that -1 stays a simple expression
        if extent in rest:
            rest.remove(extent)
        elif extent.value != -1:
            given.append(extent)
    inferred = product_of(rest) // product_of(given)
    new = [inferred if extent.value == -1 else extent for extent in new]
    with graph.defining():
        groups = _groups(old, new)
        context = f"The number of elements in a view of {t.name}"
        for sources, results in groups:
            sizes = product_of(old[d] for d in sources), product_of(new[d] for d in results)
            equate(graph, *sizes, context)
        equate(graph, product_of(old), product_of(new), context)
        operation = View((Use(t, (None,) * t.ndim),), "view", tuple(groups))
        return graph.add(operation, map(dimension_of, new), t.dtype, f"{t.name}_view")


def slice_of(t: Node, dim: int, start: Bound, stop: Bound, step: int) -> Node:
    """As Python slices: a negative bound counts from the end, and both are clamped."""
    if type(step) is not int or step < 1 or {type(start), type(stop)} - {int, Expr, type(None)}:
        raise DefinitionError(
            f"A slice of {t.name} takes integer bounds and a positive step, not "
            f"{start!r}:{stop!r}:{step!r}."
        )
    extent = t.visible()[dim].extent

    def position(given: int | Expr, is_end: bool) -> Expr:
        """A start past the end leaves nothing to read, so it needs no limit."""
        bound = t.graph.resolve(expr(given))
        is_negative, from_end = less(bound, 0), maximum(extent + bound, ZERO)
        from_start = minimum(bound, extent) if is_end or extent.value is not None else bound
        return is_negative * from_end + (1 - is_negative) * from_start

    first = position(start or 0, is_end=False)
    end = extent if stop is None else position(stop, is_end=True)
    return part_of(t, dim, first, ceil_divide(maximum(end - first, ZERO), step), step)


def part_of(t: Node, dim: int, first: Expr, count: Expr, step: int = 1) -> Node:
    """A slice that is known to lie inside the tensor, or to be empty."""
    dimensions = list(t.visible())
    dimensions[dim] = dimension_of(t.graph.resolve(count))
    use = Use(t, tuple(None if place == dim else place for place in range(t.ndim)))
    operation = Slice((use,), "slice", dim, first, step)
    return t.graph.add(operation, dimensions, t.dtype, f"{t.name}_slice")
