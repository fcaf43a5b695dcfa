"""Computing equal tensors once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields

from fuser.ir.algebra.rearranging import alias_for, cast_operand, looked_through, rearranges
from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.operations import Alias, Copy, Detached, Iota, function_of
from fuser.ir.graph.records import Graph, Node, Number, Use
from fuser.ir.index.expr import ONE, Expr

Identity = tuple[int, tuple[int | None, ...]]  # some values, and the dimensions that they run along
_COMMUTATIVE = ("add", "mul", "eq", "ne", "and", "or", "xor", "product")


class Numbering:
    """Gives equal identities to tensors of equal values, in a graph and in its copies."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}

    def of(self, graph: Graph) -> dict[Node, Identity]:
        found: dict[Node, Identity] = {}
        places = {tensor: place for place, tensor in enumerate(graph.inputs)}
        for tensor in graph.live.order:
            operation, visible = tensor.operation, tensor.visible()
            dims = tuple(dim for dim, d in enumerate(visible) if d.extent != ONE)
            key: Hashable
            if rearranges(tensor):
                found[tensor] = _seen(operation.uses[0], found)
                continue
            if (twice := _same_as(tensor)) in found:
                found[tensor] = found[twice]
                continue
            if tensor.is_input:
                key = places[tensor]
            elif isinstance(operation, Iota):
                key = Iota, visible[operation.dim].extent
            else:
                key = _definition(tensor, found)
            found[tensor] = self.numbers.setdefault(key, len(self.numbers)), dims
        return found

    def summary(self, graph: Graph) -> Hashable:
        """Equal if two graphs give the same results by the same work."""
        found = self.of(graph)
        work = [t for t in found if function_of(t) and (t.ndim or t.reduces)]
        work += [t for t in found if isinstance(t.operation, Detached)]
        return tuple(found[output] for output in graph.outputs), len(work)


def _same_as(tensor: Node) -> Node | None:
    """The x of -(-x), as in the minimum of negated scores, or what is rounded a second time."""
    if (cast := cast_operand(tensor.as_operand())) and function_of(cast.tensor) == "cast":
        is_in_place = cast.dims == looked_through(tensor.as_operand()).dims
        return cast.tensor if is_in_place and cast.tensor.dtype is tensor.dtype else None
    if function_of(tensor) == "neg" and function_of(inner := tensor.producers[0]) == "neg":
        source = inner.producers[0]
        return source if source.dtype == inner.dtype == tensor.dtype else None
    return None


def _seen(use: Use, found: dict[Node, Identity]) -> Identity:
    number, dims = found[use.tensor]
    return number, tuple(None if dim is None else use.dims[dim] for dim in dims)


def _definition(tensor: Node, found: dict[Node, Identity]) -> tuple[object, ...]:
    operation, graph = tensor.operation, tensor.graph

    def described(operand: Use | Number) -> Hashable:
        return _seen(operand, found) if isinstance(operand, Use) else repr(operand)

    operands = list(map(described, operation.operands))
    if isinstance(operation, Alias):  # it counts its operand's dimensions, those of extent 1 too
        first = operation.uses[0]
        operands[0] = found[first.tensor], first.dims
    elif function_of(tensor) in _COMMUTATIVE:
        operands.sort(key=repr)
    options = (getattr(operation, field.name) for field in fields(operation)[1:])
    resolved = tuple(graph.resolve(x) if isinstance(x, Expr) else x for x in options)
    # A tensor of no dimensions has less say in the type in which two are compared.
    ranks = tuple(sorted(str(use.tensor.dtype) for use in operation.uses if not use.tensor.ndim))
    return type(operation), tuple(operands), resolved, ranks, tensor.dtype, tensor.space.dimensions


def merge_equals(graph: Graph) -> dict[Node, Node]:
    """Gives the tensors that now stand for named ones, each with one of those.

    Formulas stay apart: they cost nothing, and one that two kernels shared might be stored.
    """
    found, formulas = Numbering().of(graph), formulas_of(graph)
    firsts: dict[tuple[Identity, int], Node] = {}
    stand_ins: dict[Node, Node] = {}
    for tensor in found:
        if not stand_ins.keys().isdisjoint(tensor.producers):
            graph.redefine(tensor, tensor.operation.reading(stand_ins))
        if rearranges(tensor) and rearranges(tensor.producers[0]):
            graph.redefine(tensor, alias_for(looked_through(tensor.as_operand())))
        if rearranges(tensor) and _is_same(tensor, tensor.producers[0], found):
            stand_ins[tensor] = tensor.producers[0]
        elif tensor not in formulas and not isinstance(tensor.operation, Copy):
            first = firsts.setdefault((found[tensor], tensor.ndim), tensor)
            if first is not tensor and _is_same(tensor, first, found):
                stand_ins[tensor] = first
    _move_outputs(graph, stand_ins)
    return {new: old for old, new in stand_ins.items() if old.is_named}


def _is_same(a: Node, b: Node, found: dict[Node, Identity]) -> bool:
    return found[a] == found[b] and a.visible() == b.visible()


def _move_outputs(graph: Graph, stand_ins: dict[Node, Node]) -> None:
    """Each output stays a tensor of its own."""
    outputs, taken = [], {*graph.inputs, *(t for t in graph.outputs if t not in stand_ins)}
    for output in graph.outputs:
        new = stand_ins.get(output, output)
        if new is not output and new in taken:
            new = graph.add(Copy((new.as_operand(),)), new.visible(), new.dtype, "copy")
        outputs.append(new)
        taken.add(new)
    graph.set_outputs(outputs)
