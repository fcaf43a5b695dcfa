"""Joining segments as late as possible, so that pointwise work can follow their products on chip.

    silu(unsegment(g)) * unsegment(u) * w   becomes   unsegment(silu(g) * u * segments(w))

Each element lies in exactly one segment, so this holds for any function.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.ir.algebra.rearranging import arranged, rearranges, remade
from fuser.ir.algebra.reindexing.sources import Sources
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.operations import Iota, Pointwise, Slice, View, function_of
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.reshaping import broadcast_of
from fuser.ir.graph.segments import Ragged, Spans, is_joined, joined, ragged_of, segments_of


def join_last(graph: Graph) -> None:
    live = graph.live
    if not any(map(is_joined, live.order)):
        return
    cheap = Sources(graph).cheap.keys() - live.reached_from(t for t in live.order if t.reduces)
    for tensor in live.order:
        is_summed = any(function_of(reader) in ("sum", "max") for reader in live.readers[tensor])
        if not isinstance(tensor.operation, Pointwise) or is_summed:
            continue
        behind = [_behind(use) for use in tensor.operation.uses if use.tensor.shape == tensor.shape]
        if found := next(filter(None, behind), None):
            source, dim = found
            others = [use.tensor for use in tensor.operation.uses if not _behind(use)]
            if live.descendants(source).isdisjoint(others):  # as a norm of its rows is not
                _Padder(ragged_of(source).spans, cheap).move_before_join(tensor, dim)


def _behind(use: Use) -> tuple[Node, int] | None:
    """The joined tensor that an operand is, or is a view of, and where its user has the rows."""
    tensor, operation = use.tensor, use.tensor.operation
    dim: int | None = None
    if is_joined(tensor):
        source, dim = tensor, tensor.visible_dims().index(ragged_of(tensor).dim)
    elif isinstance(operation, View) and (found := _behind(tensor.producers[0].as_operand())):
        alone = (new for old, new in operation.groups if old == (found[1],) and len(new) == 1)
        source, (dim,) = found[0], next(alone, (None,))
    elif isinstance(operation, Slice) or rearranges(tensor):
        source, dim = _behind(operation.uses[0]) or (tensor, None)
    return None if dim is None or (place := use.dims[dim]) is None else (source, place)


def _moved_up(dims: tuple[int | None, ...]) -> tuple[int | None, ...]:
    return tuple(None if dim is None else dim + 1 for dim in dims)


class _Padder:
    """Makes twins whose first dimension counts the segments. Their padding may hold anything."""

    def __init__(self, spans: Spans, cheap: set[Node]) -> None:
        self.spans, self.cheap = spans, cheap
        self.twins: dict[tuple[Node, int], Node] = {}

    def move_before_join(self, tensor: Node, dim: int) -> None:
        result = joined(self._computed(tensor, dim), Ragged(self.spans, 0, dim + 1))
        tensor.space, tensor.axes = result.space, result.axes
        tensor.graph.redefine(tensor, result.operation)

    def _computed(self, tensor: Node, dim: int) -> Node:
        uses = [self._operand(use, dim) for use in tensor.operation.uses]
        return remade(tensor, uses, [*self.spans.start.visible(), *tensor.visible()])

    def _operand(self, use: Use, dim: int) -> Use:
        if dim not in use.dims or use.tensor.shape[use.dims.index(dim)] == 1:
            return Use(use.tensor, _moved_up(use.dims))
        key = use.tensor, use.dims.index(dim)
        if key not in self.twins:
            self.twins[key] = self._twin(*key)
        return Use(self.twins[key], (0, *_moved_up(use.dims)))

    def _twin(self, tensor: Node, dim: int) -> Node:
        operation, found = tensor.operation, _behind(tensor.as_operand())
        if found and found[1] == dim and ragged_of(found[0]).spans.key == self.spans.key:
            return self._unjoined(tensor)
        if isinstance(operation, Iota):
            start = broadcast_of(self.spans.start, [False] + [True] * tensor.ndim)
            return pointwise("add", start, tensor)
        if tensor in self.cheap and isinstance(operation, Pointwise):
            return self._computed(tensor, dim)
        if tensor in self.cheap and rearranges(tensor):
            return arranged(self._operand(operation.uses[0], dim), range(tensor.ndim + 1))
        return segments_of(tensor, Ragged(self.spans, 0, dim + 1))

    def _unjoined(self, tensor: Node) -> Node:
        operation, (use, *_) = tensor.operation, tensor.operation.uses
        if is_joined(tensor):
            return arranged(use, [ragged_of(tensor).segment, *tensor.visible_dims()])
        dims = (None if isinstance(operation, View) else 0, *_moved_up(use.dims))
        operation = replace(operation, operands=(Use(self._unjoined(use.tensor), dims),))
        if isinstance(operation, Slice):
            operation = replace(operation, dim=operation.dim + 1)
        if isinstance(operation, View):
            groups = [tuple(map(_moved_up, group)) for group in operation.groups]
            operation = replace(operation, groups=(((0,), (0,)), *groups))  # type: ignore[arg-type]
        dimensions = [*self.spans.start.visible(), *tensor.visible()]
        return tensor.graph.add(operation, dimensions, tensor.dtype, tensor.name)
