"""Rounding a tensor before its views and slices, where all of them are only rounded.

    q, k, v = (part.to(bfloat16) for part in linear(x, w).chunk(3, -1))

The product's kernel then stores 16 bits, which the next one reads in place.
"""

from __future__ import annotations

from fuser.ir.algebra.rearranging import alias_for, rearranges
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.operations import Pointwise, Reduce, Slice, View, function_of
from fuser.ir.graph.records import Graph, Node


def round_before_views(graph: Graph) -> dict[Node, Node]:
    models = {}
    for source in [t for t in graph.live.order if isinstance(t.operation, Pointwise | Reduce)]:
        aliases, ends = _aliases_and_their_readers(source)
        if all(map(rearranges, aliases)) or any(t.is_output for t in (source, *aliases)):
            continue
        dtype, *others = {end.dtype if function_of(end) == "cast" else None for end in ends}
        if others or dtype not in HALF_TYPES or source.dtype.itemsize <= 2:
            continue
        rounded = {source: pointwise("cast", source, dtype=dtype)}
        models[rounded[source]] = ends[0]
        for alias in aliases:
            operation = alias.operation.reading(rounded)
            rounded[alias] = graph.add(operation, alias.visible(), dtype, alias.name)
        for end in ends:
            graph.redefine(end, alias_for(end.operation.reading(rounded).uses[0]))
    return models


def _aliases_and_their_readers(source: Node) -> tuple[list[Node], list[Node]]:
    aliases, readers, pending = [], [], source.consumers.copy()
    while pending:
        reader = pending.pop()
        if rearranges(reader) or isinstance(reader.operation, View | Slice):
            aliases.append(reader)
            pending += reader.consumers
        else:
            readers.append(reader)
    return aliases, readers
