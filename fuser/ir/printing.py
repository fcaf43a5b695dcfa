"""Fusions and schedules as text."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from enum import Enum
from typing import TYPE_CHECKING

from fuser.ir.axes import Axis, Digits, Dim, Gap, Merge, Part, Reversed
from fuser.ir.enums import MemoryType, ParallelType
from fuser.ir.expr import Expr, Var
from fuser.ir.operations import Alias, Carried, Copy, Input, Pointwise, Reduce, Use

if TYPE_CHECKING:
    from fuser.ir.fusion import Fusion
    from fuser.ir.tensor import Tensor


def describe_extent(fusion: Fusion, extent: Expr) -> str:
    def name_of(symbol: Var) -> str:
        number, dim = fusion._symbols[symbol]
        return f"{fusion.inputs[number].name}.shape[{dim}]"

    return extent.text(name_of)


def axis_name(axis: Axis) -> str:
    """d0 is logical dimension 0; d0o and d0i are the outer and inner parts of its split."""
    match axis:
        case Dim(number):
            return f"d{number}"
        case Part(whole, _, is_inner):
            return axis_name(whole) + ("i" if is_inner else "o")
        case Merge(outer, inner):
            return f"({axis_name(outer)}*{axis_name(inner)})"
        case Reversed(whole):
            return f"-{axis_name(whole)}"
        case Digits():
            return "fragment"
    assert isinstance(axis, Gap)
    return "_"


def describe_axis(tensor: Tensor, axis: Axis) -> str:
    space = tensor._space
    kind = "b" if space.is_broadcast(axis) else "" if space.holds_data(axis) else "r"
    size = space.extent(axis).value
    parallel = tensor._parallel.get(axis, ParallelType.Serial)
    suffix = "" if parallel is ParallelType.Serial else f":{parallel.name}"
    return f"{kind}{axis_name(axis)}{'' if size is None else f'={size}'}{suffix}"


def describe_axes(tensor: Tensor) -> str:
    """The loop axes, with `/` at the inline position."""
    names = [describe_axis(tensor, axis) for axis in tensor._axes]
    if tensor._position:
        names.insert(tensor._position, "/")
    return f"[{' '.join(names)}]"


def describe_operation(tensor: Tensor, name_of: Callable[[Tensor], str] = lambda t: t.name) -> str:
    operation = tensor._operation
    operands = [name_of(x.tensor) if isinstance(x, Use) else repr(x) for x in operation.operands]
    match operation:
        case Input(is_scalar=is_scalar):
            name = "scalar" if is_scalar else "input"
        case Pointwise(function=name) | Alias(label=name):
            pass
        case Reduce(function=function):
            name = "fused_multiply_sum" if function == "product" else function
        case Copy(instruction=instruction):
            name = instruction.name if instruction else "copy"
        case Carried(initial=initial, next=following):
            name, operands = "previous", [following, f"initial={initial}"]
        case _:
            name = type(operation).__name__.lower()
    return f"{name}({', '.join(operands)})"


def describe_fusion(fusion: Fusion) -> str:
    lines = []
    for tensor in fusion.tensors:
        shape = ", ".join(describe_extent(fusion, d.extent) for d in tensor._visible())
        notes = [describe_axes(tensor)]
        if tensor._memory is not MemoryType.Local:
            notes.append("output" if tensor.is_output else tensor._memory.name)
        notes += [f"{tensor._stages} stages"] if tensor._stages > 1 else []
        notes += [f"role {tensor._role}"] if tensor._role else []
        dtype = str(tensor.dtype).removeprefix("torch.")
        lines.append(f"{tensor.name}: {dtype}[{shape}] = {describe_operation(tensor)}")
        lines.append(f"    {', '.join(notes)}")
    return "\n".join(lines)


def as_python(value: object) -> str:
    """An argument of a primitive, as source text inside `schedule(fusion)`."""
    if hasattr(value, "fusion"):
        return f"fusion[{value.name!r}]"  # type: ignore[attr-defined]
    if isinstance(value, Enum):
        return f"fuser.{type(value).__name__}.{value.name}"
    if dataclasses.is_dataclass(value):
        fields = (as_python(getattr(value, field.name)) for field in dataclasses.fields(value))
        return f"fuser.{type(value).__name__}({', '.join(fields)})"
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(map(as_python, value))}]"
    return repr(value)


def main_operations(fusion: Fusion) -> list[str]:
    """The few shorthands, reductions and functions that best tell what a fusion does."""
    order = [tensor for tensor in fusion._by_name.values() if tensor in fusion._live.consumers]
    words = [tensor._origin for tensor in order if tensor._origin]
    plain = [t._operation.function for t in order if isinstance(t._operation, Pointwise | Reduce)]
    return list(dict.fromkeys(words or plain or ["copy"]))[:4]


def identifier(name: str) -> str:
    """A user's text cut down to letters, digits and single underscores, starting with a letter."""
    return re.sub(r"^(?![a-zA-Z])", "t", re.sub(r"[^a-zA-Z0-9]+", "_", name).strip("_"))[:48]
