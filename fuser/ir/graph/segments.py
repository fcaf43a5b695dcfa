"""Ragged dimensions: one that is cut into segments becomes a batch of them, padded with zeros.

    x = [a b c d e], cuts = [2, 2]          segments    [a b 0 0 0]
                                                        [0 0 0 0 0]
                                                        [c d e 0 0]

Every element lies in one segment, so joining them again is the exact inverse. The padding is only
a way to define things. The analyses here let the compiler neither store nor compute it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import fields, replace
from typing import NamedTuple

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.axes import Dimension, Kind
from fuser.ir.graph.extents import equate
from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.operations import Alias, Copy, Dealt, Joined, Segment, Slice, Span, Window
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.reshaping import broadcast_of
from fuser.ir.graph.sameness import is_real, paired_dims
from fuser.ir.graph.sources import extent_value
from fuser.ir.index.expr import Expr, ceil_divide


class Spans(NamedTuple):
    """Two int32 vectors, with an entry for each segment."""

    start: Node
    length: Node

    @property
    def key(self) -> Hashable:
        """Equal for those of the same cuts, even if these were sliced twice."""
        cuts, total = self.start.producers
        steps: list[object] = []
        while isinstance(operation := cuts.operation, Alias) and len(operation.uses) == 1:
            options = (getattr(operation, field.name) for field in fields(operation)[1:])
            steps.append((*options, operation.uses[0].dims, cuts.shape))
            cuts = cuts.producers[0]
        return cuts, *steps, cuts.graph.resolve(vars(total.operation)["extent"])


class Ragged(NamedTuple):
    """Which logical dimension of a tensor counts the segments, and which runs along each."""

    spans: Spans
    segment: int
    dim: int

    def is_like(self, other: Ragged | None) -> bool:
        return other is not None and self[1:] == other[1:] and self.spans.key == other.spans.key


def spans_of(cuts: Node, total: Expr, operation: str) -> Spans:
    if cuts.ndim != 1 or cuts.dtype not in (torch.int32, torch.int64):
        raise DefinitionError(
            f"{operation} takes a vector of int32 or int64, but {cuts.name} is {cuts.dtype} with "
            f"{cuts.ndim} dimensions."
        )
    graph, source = cuts.graph, cuts
    while type(source.operation) in (Alias, Slice):
        source = source.producers[0]
    if isinstance(source.operation, Alias):  # the device reads them at one stride
        cuts = graph.add(Copy((cuts.as_operand(),)), cuts.visible(), cuts.dtype, "cuts")
    operands = Use(cuts, (None,)), extent_value(graph, total).as_operand()
    count = [Dimension(cuts.visible()[0].extent + 1)]
    return Spans(
        graph.add(Span(operands, is_length=False), count, torch.int32, "start"),
        graph.add(Span(operands, is_length=True), count, torch.int32, "length"),
    )


def segments_of(flat: Node, ragged: Ragged) -> Node:
    """It gains the dimension that counts the segments."""
    spans, segment, along = ragged
    whole = broadcast_of(flat, [dim == segment for dim in range(flat.ndim + 1)])
    dimensions = list(whole.visible())
    (dimensions[segment],) = spans.start.visible()
    data = Use(whole, tuple(None if dim == along else dim for dim in range(whole.ndim)))
    operation = Segment((data, *(Use(x, (segment,)) for x in spans)), "segments")
    return flat.graph.add(operation, dimensions, flat.dtype, f"{flat.name}_segments")


def joined(padded: Node, ragged: Ragged) -> Node:
    (spans, segment, along), graph = ragged, padded.graph
    dimensions, (count,) = list(padded.visible()), spans.start.visible()
    if dimensions[segment].kind is Kind.Broadcast:  # all segments have the same
        always = broadcast_of(
            pointwise("ge", spans.length, 0), [dim != segment for dim in range(padded.ndim)]
        )
        return joined(pointwise("where", always, padded, padded), ragged)
    context = f"The number of segments in {padded.name}, and one more than its cuts"
    equate(graph, dimensions[segment].extent, count.extent, context)
    dimensions[segment] = replace(count, is_hidden=True)
    operands = padded.as_operand(), *(Use(x, (segment,)) for x in spans)
    return graph.add(Joined(operands, dim=along), dimensions, padded.dtype, f"{padded.name}_joined")


def ragged_of(tensor: Node) -> Ragged:
    """Of a Segment or a Joined."""
    operation, (data, start, length) = tensor.operation, tensor.operation.uses
    (segment,) = start.dims
    assert segment is not None
    along = operation.dim if isinstance(operation, Joined) else data.dims.index(None)
    return Ragged(Spans(start.tensor, length.tensor), segment, along)


def is_joined(tensor: Node) -> bool:
    return isinstance(tensor.operation, Joined)


def beyond_one_kernel(graph: Graph) -> str:
    """Why the graph's segments need more than one kernel, if they do."""
    spans = [tensor for tensor in graph.live.order if isinstance(tensor.operation, Span)]
    for span in set(spans) - formulas_of(graph) if spans else ():
        return (
            f"The cuts {span.producers[0].name} must be an input of the kernel, or a slice of one. "
            "Compute them in another fusion."
        )
    for tensor in (tensor for tensor in graph.live.order if is_joined(tensor) and tensor.consumers):
        return (
            f"A kernel joins the segments of {tensor.name} as it stores them. Compute "
            f"{tensor.consumers[0].name} before unsegment, or in another fusion."
        )
    return ""


def unseen_padding(graph: Graph) -> dict[Node, Ragged]:
    """The tensors whose padding reaches no result, since all that is made of it is joined."""
    found = {tensor: ragged_of(tensor) for tensor in filter(is_joined, graph.live.order)}
    reads = {tensor: tensor.uses() for tensor in graph.live.order} if found else {}
    for tensor in reads:
        if tensor.successor:  # a rolling loop makes a circle
            reads[tensor.successor].append((tensor, tensor.successor.as_operand()))
    candidates = [t for t in reversed(reads) if not (t.is_output or t.is_input or t in found)]
    count = 0
    while count != (count := len(found)):  # first what any reader says, then only what all do
        for tensor in (tensor for tensor in candidates if tensor not in found):
            if ragged := next(filter(None, (_in_operand(found, *x) for x in reads[tensor])), None):
                found[tensor] = ragged
    count = 0
    while count != (count := len(found)):
        for tensor in (tensor for tensor in candidates if tensor in found):
            if not all(found[tensor].is_like(_in_operand(found, *x)) for x in reads[tensor]):
                del found[tensor]
    return found


def _in_operand(found: dict[Node, Ragged], reader: Node, use: Use) -> Ragged | None:
    if (ragged := found.get(reader)) is None:
        return None
    mine = {theirs: dim for dim, theirs in paired_dims(use) if is_real(use.tensor, dim)}
    if ragged.segment not in mine or ragged.dim not in mine:
        return None
    return Ragged(ragged.spans, mine[ragged.segment], mine[ragged.dim])


def padded_dims(order: Iterable[Node]) -> dict[Node, dict[int, Ragged]]:
    """Each tensor's dimensions that run along segments."""
    found: dict[Node, dict[int, Ragged]] = {}
    for tensor in order:
        operation, own = tensor.operation, list[Ragged]()
        for use in (x for x in operation.uses if x.tensor in found and not is_joined(x.tensor)):
            dims = dict(paired_dims(use))
            if isinstance(operation, Window | Dealt | Slice) and use is operation.uses[0]:
                along = use.dims.index(None)
                dims[along] = along + isinstance(operation, Dealt)
            own += [
                Ragged(spans, dims[segment], dims[dim])
                for spans, segment, dim in found[use.tensor].values()
                if segment in dims and dim in dims
            ]
        own += [ragged_of(tensor)] if isinstance(operation, Segment | Joined) else []
        if own:
            found[tensor] = {ragged.dim: ragged for ragged in own}
    return found


def usual_extents(tensor: Node, padded: Mapping[int, Ragged]) -> list[Expr]:
    """Of its logical dimensions. Along segments, it is their mean length."""
    return [
        ceil_divide(d.extent, padded[dim].spans.start.visible()[0].extent)
        if dim in padded
        else d.extent
        for dim, d in enumerate(tensor.space.dimensions)
    ]


def as_seen(tensor: Node, ragged: Ragged) -> Ragged:
    """In the dimensions that its readers see."""
    visible = tensor.visible_dims()
    return Ragged(ragged.spans, visible.index(ragged.segment), visible.index(ragged.dim))
