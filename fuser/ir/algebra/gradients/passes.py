"""The two graphs that a joint one is cut into, given the values that pass between them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace

import torch

from fuser.ir.algebra.gradients.joints import Joint
from fuser.ir.algebra.reindexing.positions import extents_of
from fuser.ir.graph.arguments import add_extent, add_input, add_output
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.editing import hand_over
from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.naming import main_operations
from fuser.ir.graph.operations import function_of
from fuser.ir.graph.order import Order
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.segments import (
    Ragged,
    Spans,
    as_seen,
    is_joined,
    joined,
    padded_dims,
    segments_of,
    unseen_padding,
)
from fuser.ir.graph.sources import constant
from fuser.ir.index.expr import Expr, Var

Saved = Mapping[Node, torch.dtype]  # each value that is kept, and the type in which


@dataclass(frozen=True)
class Backward:
    """Its arguments are some of the forward's inputs, its outputs and their gradients, in a row."""

    graph: Graph
    places: tuple[int, ...]  # of its first arguments in that row
    extents: tuple[tuple[int, int], ...]  # its last ones: an input of the forward, and a dimension
    gradients: tuple[int, ...]  # for each output, the input of the forward that it belongs to


def _inputs_of(joint: Joint) -> int:
    return len(joint.graph.inputs) - len(joint.seeds)


def unpadded(joint: Joint) -> dict[Node, Ragged]:
    """The tensors of segments that can be saved without their padding, as no result needs that."""
    graph = joint.graph
    padded, found = padded_dims(graph.tensors), unseen_padding(graph)
    for tensor in (t for t in padded if t not in graph.live):  # as the peak of a row is
        ragged, *others = padded[tensor].values()
        sources = [source for source in tensor.producers if source in padded]
        is_kept = {ragged.segment, ragged.dim} <= set(tensor.visible_dims())
        others = [x for x in others if x.dim in tensor.visible_dims()]
        if is_kept and not others and all(source in found for source in sources):
            found[tensor] = ragged
    return {t: as_seen(t, ragged) for t, ragged in found.items() if not is_joined(t)}


def saved_extents(tensor: Node, ragged: Ragged | None) -> list[Expr]:
    return [x for dim, x in enumerate(extents_of(tensor)) if not ragged or dim != ragged.segment]


def _in_copy(graph: Graph, ragged: Ragged) -> Ragged:
    return ragged._replace(spans=Spans(*(graph.by_name[x.name] for x in ragged.spans)))


def forward_of(joint: Joint, saved: Saved) -> Graph:
    """Its outputs are the saved values, and then the user's."""
    graph, flat = joint.graph.copy(), unpadded(joint)
    del graph.inputs[_inputs_of(joint) :]
    graph.name = graph.name or "_".join(main_operations(graph))
    for tensor, dtype in saved.items():
        value = graph.by_name[tensor.name]
        if value.dtype is not dtype or any(rounds_to(x, dtype) for x in value.consumers):
            value = pointwise("cast", value, dtype=dtype)
        add_output(graph, joined(value, _in_copy(graph, flat[tensor])) if tensor in flat else value)
    count = len(joint.graph.outputs)
    graph.set_outputs([*graph.outputs[count:], *graph.outputs[:count]])
    graph.symbols = {s: x for s, x in graph.symbols.items() if x[0] < len(graph.inputs)}
    return _tidied(graph)


def rounds_to(cast: Node, dtype: torch.dtype | None) -> bool:
    """If its operand is kept in that type, that serves in its place."""
    return function_of(cast) == "cast" and cast.dtype is dtype and dtype in HALF_TYPES


def put_in_computing_order(forward: Graph, count: int) -> list[int]:
    """The planner follows the outputs' order. What the user's do not need comes after those.

    The first so many are saved values. Gives the new place of each output.
    """
    outputs, needed = forward.outputs, Order(forward.outputs[count:])

    def is_extra(output: Node) -> bool:
        sources = output.producers if function_of(output) == "cast" else []  # a constant has none
        return not any(each in needed for each in (output, *sources))

    forward.set_outputs(sorted(outputs, key=is_extra))
    return list(map(forward.outputs.index, outputs))


def backward_of(
    joint: Joint, saved: Saved, seeded: Collection[int], takes_all: bool = False
) -> Backward:
    """Only the outputs at the `seeded` places have gradients.

    If it `takes_all`, it has the whole row of arguments, and gives the gradients that are 0 too.
    """
    graph, count = joint.graph.copy(), _inputs_of(joint)
    graph.name = f"{graph.name or '_'.join(main_operations(graph))}_backward"
    twin_of = {tensor: graph.by_name[tensor.name] for tensor in joint.graph.by_name.values()}
    flat = unpadded(joint)
    row: list[Node | None] = [*graph.inputs[:count]]
    for tensor, dtype in [*saved.items(), *((x, x.dtype) for x in joint.graph.outputs)]:
        ragged = _in_copy(graph, flat[tensor]) if tensor in flat else None
        row.append(_read_back(twin_of[tensor], dtype, ragged))
    row += [twin_of[seed] if place in seeded else None for place, seed in joint.seeds.items()]
    results = {place: twin_of[gradient] for place, gradient in joint.gradients.items()}
    absent = [twin_of[seed] for place, seed in joint.seeds.items() if place not in seeded]
    zeros = _drop_zeros(graph, list(results.values()), absent)
    results = {place: result for place, result in results.items() if result not in zeros}
    if takes_all:
        sources = {place: graph.inputs[place] for place in joint.wanted}
        results = {
            n: constant(graph, 0.0, x.dtype, extents_of(x)) for n, x in sources.items()
        } | results
    for output in graph.outputs:
        output.memory = MemoryType.Local
    graph.set_outputs(results.values())
    places = [n for n, x in enumerate(row) if x is not None and (takes_all or x in graph.live)]
    extents = _set_inputs(graph, [x for n in places if (x := row[n])])
    return Backward(_tidied(graph), tuple(places), extents, tuple(results))


def _read_back(tensor: Node, dtype: torch.dtype, ragged: Ragged | None) -> Node:
    """A new input, which takes the tensor's place and its name."""
    graph, name = tensor.graph, tensor.name
    readers = list(graph.readers_of(tensor))
    graph.rename(tensor, graph.free_name(name))
    stored = add_input(graph, saved_extents(tensor, ragged), dtype, name)
    given = segments_of(stored, ragged) if ragged else stored
    for cast in (x for x in readers if rounds_to(x, dtype)):
        hand_over(cast, given)
    if dtype is tensor.dtype:
        hand_over(tensor, given, readers)
    elif tensor.dtype is torch.float32:
        hand_over(tensor, pointwise("cast", given, dtype=tensor.dtype), readers)
    else:  # a 16-bit value that nothing has rounded yet
        hand_over(tensor, pointwise("mul", given, 1.0, dtype=tensor.dtype), readers)
    return stored


def _drop_zeros(graph: Graph, results: list[Node], absent: list[Node]) -> set[Node]:
    """The tensors that are 0 without these seeds. The others no longer read them.

    Gradients are linear in the seeds, so only a sum can read a 0 and not be 0 itself.
    """
    order, zeros = Order(results).order if absent else [], set(absent)
    for tensor in order:
        if zeros.isdisjoint(tensor.producers):
            continue
        operation, function = tensor.operation, function_of(tensor)
        is_zero = [isinstance(x, Use) and x.tensor in zeros for x in operation.operands]
        if function in ("add", "sub") and not all(is_zero):
            stand_ins = {
                x: constant(graph, 0.0, torch.float32, extents_of(x))
                for x in zeros.intersection(tensor.producers)
            }
            graph.redefine(tensor, operation.reading(stand_ins))
        else:
            zeros.add(tensor)
    return zeros


def _set_inputs(graph: Graph, inputs: list[Node]) -> tuple[tuple[int, int], ...]:
    """Extents that none of them has are passed as numbers. Gives where each comes from."""
    origins, needed = dict(graph.symbols), set[Var]()
    for tensor in [*inputs, *graph.live.order]:
        operation = tensor.operation
        options = {field.name: getattr(operation, field.name) for field in fields(operation)}
        if extents := {n: graph.resolve(x) for n, x in options.items() if isinstance(x, Expr)}:
            graph.redefine(tensor, replace(operation, **extents))  # type: ignore[arg-type]
        for extent in (*extents.values(), *(d.extent for d in tensor.space.dimensions)):
            needed |= extent.variables
    for unused in set(graph.inputs).difference(inputs):
        unused.is_input = False
    graph.inputs, graph.symbols = inputs, {}
    for number, tensor in enumerate(inputs):
        for dim, extent in enumerate(extents_of(tensor)):
            if isinstance(extent.atom, Var):
                graph.symbols.setdefault(extent.atom, (number, dim))
    missing = [symbol for symbol in origins if symbol in needed and symbol not in graph.symbols]
    for symbol in missing:
        add_extent(graph, graph.free_name("length"), symbol.expr)
    pairs = [(graph.resolve(a), graph.resolve(b), context) for a, b, context in graph.constraints]
    graph.constraints = [x for x in pairs if (x[0].variables | x[1].variables) <= needed]
    graph.bindings = {}
    return tuple(origins[symbol] for symbol in missing)


def _tidied(graph: Graph) -> Graph:
    for tensor in graph.by_name.values():
        tensor.is_input = tensor in graph.inputs
    graph.drop_unused(list(graph.by_name.values()))
    return graph.copy()
