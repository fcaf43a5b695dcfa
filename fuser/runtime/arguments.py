"""Checking the arguments of a call against the fusion's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch._subclasses import FakeTensor

from fuser.errors import InputError
from fuser.ir.graph.extents import describe_extent
from fuser.ir.graph.numbers import range_of
from fuser.ir.graph.operations import is_extent, is_scalar
from fuser.ir.graph.records import Graph, Node
from fuser.ir.index.expr import MAX_EXTENT, Expr
from fuser.scheduler.call import SCALAR, Layout, extent_layout, layout_of

Shape = tuple[int, ...]


def bind(graph: Graph, values: Sequence[Any]) -> tuple[torch.device, tuple[Layout, ...]]:
    """The device of a call and the layout of each argument, or an InputError."""
    shapes = _shapes(graph, values)
    layouts = tuple(map(_layout, graph.inputs, values))
    _check_extents(graph, shapes)
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    return next(devices, torch.device("cpu")), layouts


def checked_shapes(graph: Graph, values: Sequence[Any]) -> list[Shape]:
    """For arguments without data. Sizes that are torch's symbols are checked at the launch."""
    shapes = _shapes(graph, values)
    if not any(isinstance(size, torch.SymInt) for shape in shapes for size in shape):
        _check_extents(graph, shapes)
    return shapes


def result_shapes(graph: Graph, values: Sequence[Any]) -> list[Shape]:
    sizes = symbol_values(graph, checked_shapes(graph, values))
    return [tuple(d.extent.evaluate(sizes) for d in output.visible()) for output in graph.outputs]


def holds_no_data(values: Sequence[Any]) -> bool:
    """Whether the tensors of a call are meta or fake ones."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return bool(tensors) and all(x.is_meta or isinstance(x, FakeTensor) for x in tensors)


def _shapes(graph: Graph, values: Sequence[Any]) -> list[Shape]:
    """Checks each argument's kind, type, rank and device."""
    if len(values) != len(graph.inputs):
        names = ", ".join(tensor.name for tensor in graph.inputs)
        raise InputError(
            f"The fusion takes {len(graph.inputs)} arguments ({names}), but got {len(values)}."
        )
    shapes: list[Shape] = []
    devices: dict[torch.device, str] = {}  # each with the first argument that is on it
    for tensor, value in zip(graph.inputs, values, strict=True):
        if is_scalar(tensor):
            check_scalar(tensor, value)
            shapes.append(())
        elif is_extent(tensor):
            _check_extent(tensor, value)
            shapes.append((value,))
        else:
            _check_tensor(tensor, value)
            shapes.append(tuple(value.shape))
            devices.setdefault(value.device, tensor.name)
    if len(devices) > 1:
        (first_device, first), (device, name), *_ = devices.items()
        raise InputError(
            f"Argument {name} is on {device}, but {first} is on {first_device}. "
            "Move them to one device."
        )
    return shapes


def check_scalar(tensor: Node, value: Any) -> None:
    dtype = tensor.dtype
    if isinstance(value, torch.SymInt):
        return
    if not isinstance(value, Real if dtype.is_floating_point else Integral):
        wanted = "number" if dtype.is_floating_point else "bool" if dtype is torch.bool else "int"
        raise InputError(
            f"Argument {tensor.name} is a {dtype} scalar: pass a Python {wanted}, not "
            f"{type(value).__name__}."
        )
    if not dtype.is_floating_point:
        low, high = range_of(dtype)
        if not low <= int(value) <= high:  # type: ignore[call-overload]
            raise InputError(
                f"Argument {tensor.name} is {value}, but {dtype} holds {low} to {high}. "
                "Declare the scalar with a wider type."
            )


def _check_extent(tensor: Node, value: Any) -> None:
    if isinstance(value, torch.SymInt):
        return
    if type(value) is not int or not 0 <= value <= MAX_EXTENT:
        raise InputError(
            f"Argument {tensor.name} is an extent: pass a Python int from 0 to {MAX_EXTENT}, not "
            f"{value!r}."
        )


def _check_tensor(tensor: Node, value: Any) -> None:
    subject = f"Argument {tensor.name}"
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{subject} must be a torch.Tensor, not {type(value).__name__}.")
    if value.device.type not in ("cuda", "cpu", "meta"):
        raise InputError(f"{subject} is on {value.device}. Move it to a CUDA device or the CPU.")
    if value.layout is not torch.strided or value.is_nested:
        raise InputError(f"{subject} is sparse or nested. Pass a dense tensor.")
    if value.dtype != tensor.dtype:
        raise InputError(
            f"{subject} must be {tensor.dtype}, not {value.dtype}. Cast it, or declare the input "
            "with that type."
        )
    if value.ndim != tensor.ndim:
        raise InputError(
            f"{subject} must have {tensor.ndim} dimensions, but its shape is {list(value.shape)}."
        )


def _layout(tensor: Node, value: Any) -> Layout:
    if is_scalar(tensor):
        return SCALAR
    if is_extent(tensor):
        return extent_layout(value)
    return layout_for(f"Argument {tensor.name}", value)


def layout_for(subject: str, value: torch.Tensor) -> Layout:
    if max(value.shape, default=0) > MAX_EXTENT:
        raise InputError(
            f"{subject} has shape {list(value.shape)}, but an extent may be at most {MAX_EXTENT}. "
            "View it with one more dimension."
        )
    if value.is_neg():
        raise InputError(f"{subject} is a lazily negated view. Call resolve_neg() on it.")
    address = int(value.storage_offset()) * value.itemsize if value.is_meta else _address(value)
    if address is None:
        raise InputError(
            f"{subject} is a {type(value).__name__} with no memory of its own. Pass the plain "
            "tensor that it wraps."
        )
    if address % value.itemsize:
        raise InputError(f"{subject} starts in the middle of an element. Pass a clone of it.")
    return layout_of(value.shape, value.stride(), address, value.dtype)


def _address(value: torch.Tensor) -> int | None:
    try:
        address = value.data_ptr()
    except RuntimeError:
        return None
    return address if address or not value.numel() else None


def symbol_values(graph: Graph, shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
    return {symbol.name: shapes[place][dim] for symbol, (place, dim) in graph.symbols.items()}


def _check_extents(graph: Graph, shapes: Sequence[Shape]) -> None:
    sizes = symbol_values(graph, shapes)

    def value(extent: Expr) -> int:
        try:
            return extent.evaluate(sizes)
        except ZeroDivisionError:
            raise InputError(
                f"The extent {describe_extent(graph, extent)} divides by an empty dimension. "
                "Give the view that extent in place of -1."
            ) from None

    def shown(extent: Expr) -> str:
        text = describe_extent(graph, extent)
        return f"{text} = {value(extent)}" if extent.terms else text

    for tensor, shape in zip(graph.inputs, shapes, strict=True):
        for dim, dimension in enumerate(tensor.visible()):
            if value(dimension.extent) != shape[dim]:
                raise InputError(
                    f"Argument {tensor.name} has shape {list(shape)}, but its dimension "
                    f"{dim} must be {shown(dimension.extent)}."
                )
    for a, b, context in graph.constraints:
        if value(a) != value(b):
            raise InputError(f"{context}: the extents {shown(a)} and {shown(b)} differ.")
    for symbol, limit in graph.limits.items():
        if value(symbol.expr) > limit:
            raise InputError(
                f"The schedule relies on at most {limit} elements, but {shown(symbol.expr)}. "
                "Raise the bound in the schedule."
            )
    extents = {d.extent for tensor in graph.live.order for d in tensor.space.dimensions}
    for extent in extents:
        if value(extent) > MAX_EXTENT:
            raise InputError(
                f"An extent may be at most {MAX_EXTENT}, but a view has {shown(extent)}. "
                "Keep it as two dimensions."
            )


def allows_tf32() -> bool:
    """What torch.set_float32_matmul_precision sets. Its getter refuses torch's newer switches."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
