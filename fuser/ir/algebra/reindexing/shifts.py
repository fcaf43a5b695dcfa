"""What the range of `iota + n` settles. The gradients of `cat` and of slices are full of these.

gather(t, iota(64) + 64)          becomes   t[64:128], if t is that long
where(iota(64) + 64 < 64, a, b)   becomes   b
"""

from __future__ import annotations

import operator
from typing import NamedTuple

import torch

from fuser.ir.algebra.rearranging import alias_for, arranged, composed, looked_through
from fuser.ir.algebra.reindexing.positions import extents_of
from fuser.ir.graph.editing import become
from fuser.ir.graph.operations import Gather, Iota, Pointwise, Reduce, Slice, function_of
from fuser.ir.graph.records import Graph, Node, Number, Use
from fuser.ir.graph.reshaping import part_of
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.index.expr import MAX_EXTENT, ONE, ZERO, expr

_TESTS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_SIGNS = {"add": 1, "sub": -1}


class _Count(NamedTuple):
    dim: int | None  # of its user
    values: range


def settle_shifts(graph: Graph) -> None:
    counts: dict[Node, _Count] = {}
    truths: dict[Node, bool | None] = {}

    def count_in(use: Use) -> _Count | None:
        root, dims = (use := looked_through(use)).tensor, use.dims
        own = counts.get(root)
        return own and own._replace(dim=None if own.dim is None else dims[own.dim])

    def truth_of(use: Use) -> bool | None:
        return truths.get(looked_through(use).tensor)

    for tensor in list(graph.live.order):
        match tensor.operation:
            case Iota(dim=dim) if length := extents_of(tensor)[dim].value:
                counts[tensor] = _Count(dim, range(length))
            case Pointwise((Use() as x, int(n)), name) if count := count_in(x):
                if name in _TESTS:
                    first, last = (_TESTS[name](count.values[end], n) for end in (0, -1))
                    truths[tensor] = first if first == last else None
                elif name in _SIGNS and tensor.dtype is x.tensor.dtype:
                    start, stop = (
                        x + _SIGNS[name] * n for x in (count.values[0], count.values.stop)
                    )
                    if max(-start, stop) <= MAX_EXTENT:  # or else it wraps
                        counts[tensor] = _Count(count.dim, range(start, stop))
            case Pointwise((Use() as a, Use() as b), "and"):
                both = {truth_of(a), truth_of(b)}
                truths[tensor] = False if False in both else both == {True} or None
            case Pointwise((Use() as test, *choices), "where") if truth_of(test) is not None:
                _choose(tensor, choices[not truth_of(test)])
            case Gather((Use() as table, Use() as index)) if count := count_in(index):
                _slice(tensor, table, count)
            case Slice() as part if _takes_all(tensor, part):
                graph.redefine(tensor, alias_for(tensor.producers[0].as_operand()))
            case Slice():
                _slice_the_choice(tensor)
            case Reduce((Use() as terms,), "sum"):
                _pick(tensor, terms)


def _takes_all(part: Node, operation: Slice) -> bool:
    is_as_long = part.visible() == part.producers[0].visible()
    return is_as_long and (operation.start, operation.step) == (ZERO, 1)


def _choose(where: Node, chosen: object) -> None:
    if not isinstance(chosen, Use) or where.is_output or chosen.tensor.dtype is not where.dtype:
        return
    if chosen.tensor.shape == where.shape:
        where.graph.redefine(where, alias_for(chosen))


def _slice(gather: Node, table: Use, count: _Count) -> None:
    place, values = table.dims.index(None), count.values
    is_inside = values.start >= 0 and values.stop <= (extents_of(table.tensor)[place].value or 0)
    is_plain = type(gather.operation) is Gather and count.dim not in (*table.dims, None)
    if is_inside and is_plain:
        part = part_of(table.tensor, place, expr(values.start), expr(len(values)))
        _slice_the_choice(part)
        dims = [count.dim if dim is None else dim for dim in table.dims]
        gather.graph.redefine(gather, alias_for(composed(part.as_operand(), dims)))


def _slice_the_choice(part: Node) -> None:
    """Of where(iota < n, a, b), if the slice lies on one side of n. It would be stored whole."""
    operation, whole = part.operation, part.producers[0]
    assert isinstance(operation, Slice)
    dim, first, count = operation.dim, operation.start.value, extents_of(part)[operation.dim].value
    if first is None or not count or function_of(whole) != "where":
        return
    last, source = first + (count - 1) * operation.step, whole.as_operand()
    while (step := _below(source, dim)) and not first < step[0] <= last:
        chosen = step[1] if last < step[0] else step[2]
        if not isinstance(chosen, Use) or chosen.tensor.dtype is not whole.dtype:
            break
        if chosen.tensor.shape != whole.shape or chosen.dims != source.dims:
            break
        source = chosen
    if source.tensor is not whole:
        part.graph.redefine(part, operation.reading({whole: source.tensor}))


def _pick(total: Node, terms: Use) -> None:
    """As in the gradient of `stack`."""
    dim, *others = total.reduced_dims()
    first, stop = 0, total.space.dimensions[dim].extent.value or 0
    while stop - first > 1 and (step := _below(terms := looked_through(terms), dim)):
        end, earlier, later = step
        if isinstance(earlier, Use) and later == 0:
            stop, terms = min(stop, end), composed(earlier, terms.dims)
        elif isinstance(later, Use) and earlier == 0:
            first, terms = max(first, end), composed(later, terms.dims)
        else:
            return
    is_whole = varying_dims(terms) == varying_dims(total.operation.uses[0])
    if stop - first == 1 and dim in varying_dims(terms) and is_whole and not others:
        part = part_of(terms.tensor, terms.dims.index(dim), expr(first), ONE)
        picked = arranged(Use(part, terms.dims), total.visible_dims())
        is_exact = picked.dtype is total.dtype or total.dtype is torch.float32
        if is_exact and picked.dtype.is_floating_point:
            become(total, Pointwise((picked.as_operand(), 1.0), "mul"))


def _below(use: Use, dim: int) -> tuple[int, Use | Number, Use | Number] | None:
    """n and the two choices, if it is where(iota < n, ...) along the user's dimension."""
    if function_of(use.tensor) != "where":
        return None
    test, earlier, later = use.tensor.operation.operands
    assert isinstance(test, Use)
    test = looked_through(composed(test, use.dims))
    match test.tensor.operation:
        case Pointwise((Use() as index, int(end)), "lt"):
            index = looked_through(composed(index, test.dims))
            if isinstance(index.tensor.operation, Iota) and varying_dims(index) == {dim}:
                return end, earlier, later
    return None
