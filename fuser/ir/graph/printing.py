"""Fusions and schedules as text."""

from __future__ import annotations

from collections.abc import Callable

from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.extents import describe_extent
from fuser.ir.graph.operations import Alias, Carried, Copy, Input, Joined, Pointwise, Reduce
from fuser.ir.graph.records import Graph, Node, Use


def describe_operation(tensor: Node, name_of: Callable[[Node], str] = lambda t: t.name) -> str:
    operation = tensor.operation
    operands = [name_of(x.tensor) if isinstance(x, Use) else repr(x) for x in operation.operands]
    match operation:
        case Input(passed=passed):
            name = passed.value
        case Pointwise(function=name) | Alias(label=name):
            pass
        case Reduce(function=function):
            name = "fused_multiply_sum" if function == "product" else function
        case Joined():
            name = "unsegment"
        case Copy(instruction=instruction):
            name = instruction.name if instruction else "copy"
        case Carried(initial=initial) if tensor.successor:
            name, operands = "previous", [tensor.successor.name, f"initial={initial}"]
        case _:
            name = type(operation).__name__.lower()
    return f"{name}({', '.join(operands)})"


def describe_fusion(graph: Graph) -> str:
    lines = []
    for tensor in graph.tensors:
        shape = ", ".join(describe_extent(graph, d.extent) for d in tensor.visible())
        notes = [tensor.describe_axes()]
        if tensor.memory is not MemoryType.Local:
            notes.append("output" if tensor.is_output else tensor.memory.name)
        notes += [f"{tensor.stages} stages"] if tensor.stages > 1 else []
        notes += [f"role {tensor.role}"] if tensor.role else []
        dtype = str(tensor.dtype).removeprefix("torch.")
        lines.append(f"{tensor.name}: {dtype}[{shape}] = {describe_operation(tensor)}")
        lines.append(f"    {', '.join(notes)}")
    return "\n".join(lines)
