"""The steps that rewrites of a graph are made of."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from fuser.ir.graph.axes import Axis, Dimension, Space
from fuser.ir.graph.enums import LoadStoreOp
from fuser.ir.graph.operations import Copy, Joined, Pieces
from fuser.ir.graph.records import Node, Operation, Use
from fuser.ir.graph.relations import downward


def hand_over(old: Node, new: Node, consumers: Collection[Node] | None = None) -> None:
    """Make the consumers of `old`, or just these, read `new`."""
    if consumers is None:
        consumers = [reader for reader in old.graph.readers_of(old) if reader is not new]
    for consumer in consumers:
        old.graph.redefine(consumer, consumer.operation.reading({old: new}))


def twin_of(tensor: Node, suffix: str, name: str | None = None) -> Node:
    """A new local tensor with the same definition and axes."""
    name = name or f"{tensor.name}_{suffix}"
    twin = tensor.graph.add(tensor.operation, tensor.space.dimensions, tensor.dtype, name)
    twin.space, twin.axes, twin.absent = tensor.space, tensor.axes, tensor.absent
    twin.parallel, twin.fragment = dict(tensor.parallel), tensor.fragment
    twin.step = tensor.step
    return twin


def in_pieces(tensor: Node, apart: Sequence[Axis], name: str) -> Node:
    """Make a reduction leave these axes unreduced, and give a tensor that begins with them."""
    kept, dimensions = tensor.visible_dims(), tensor.visible()
    tensor.space = Space(tensor.space.dimensions, frozenset(apart))
    places = (len(apart) + kept.index(d) if d in kept else None for d in tensor.visible_dims())
    operation = Pieces((Use(tensor, tuple(places)),), tuple(apart))
    counts = [Dimension(tensor.space.extent(axis)) for axis in apart]
    return tensor.graph.add(operation, [*counts, *dimensions], tensor.dtype, name)


def become(tensor: Node, operation: Operation) -> None:
    """Redefine a tensor without its reduction axes. Its other axes stay as they are."""
    before = Node(tensor.graph, tensor.name, tensor.dtype, tensor.space, tensor.operation)
    axes, parallel = tensor.axes, tensor.parallel
    tensor.space, tensor.absent, tensor.fragment = Space(tensor.visible()), (), None
    tensor.graph.redefine(tensor, operation)
    kept = dict(zip(axes, downward(axes, tensor, before.as_operand()), strict=True))
    tensor.parallel = {new: parallel[old] for old, new in kept.items() if new and old in parallel}
    tensor.set_axes(axis for axis in kept.values() if axis)


def make_copy_of_twin(tensor: Node, op: LoadStoreOp | None = None, name: str | None = None) -> Node:
    """Gives a local tensor that takes over the definition; this one becomes its copy."""
    twin = twin_of(tensor, "local", name)
    if isinstance(joining := tensor.operation, Joined):  # which only the store can do
        data, *spans = joining.uses
        twin.space = Space(tuple(replace(d, is_hidden=False) for d in tensor.space.dimensions))
        tensor.graph.redefine(twin, Copy((data,)))
        stored = replace(joining, operands=(twin.as_operand(), *spans), instruction=op)
        tensor.graph.redefine(tensor, stored)
        return twin
    become(tensor, Copy((twin.as_operand(),), op))
    return twin
