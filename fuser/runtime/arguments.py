"""Checking the arguments of a call against the fusion's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch

from fuser.errors import InputError
from fuser.ir.graph.extents import describe_extent
from fuser.ir.graph.operations import is_extent, is_scalar
from fuser.ir.graph.records import Graph, Node
from fuser.ir.index.expr import MAX_EXTENT, Expr
from fuser.scheduler.call import SCALAR, Layout, extent_layout, layout_of


def bind(graph: Graph, values: Sequence[Any]) -> tuple[torch.device, tuple[Layout, ...]]:
    """The device of a call and the layout of each argument, or an InputError."""
    if len(values) != len(graph.inputs):
        names = ", ".join(tensor.name for tensor in graph.inputs)
        raise InputError(
            f"The fusion takes {len(graph.inputs)} arguments ({names}), but got {len(values)}."
        )
    layouts, first = [], None
    for tensor, value in zip(graph.inputs, values, strict=True):
        if is_scalar(tensor):
            check_scalar(tensor, value)
            layouts.append(SCALAR)
            continue
        if is_extent(tensor):
            layouts.append(_extent_layout(tensor, value))
            continue
        layouts.append(_layout(tensor, value))
        first = first or (tensor.name, value.device)
        if value.device != first[1]:
            raise InputError(
                f"Argument {tensor.name} is on {value.device}, but {first[0]} is on {first[1]}. "
                "Move them to one device."
            )
    _check_extents(graph, layouts)
    return first[1] if first else torch.device("cpu"), tuple(layouts)


def check_scalar(tensor: Node, value: Any) -> None:
    dtype = tensor.dtype
    if not isinstance(value, Real if dtype.is_floating_point else Integral):
        wanted = "number" if dtype.is_floating_point else "bool" if dtype is torch.bool else "int"
        raise InputError(
            f"Argument {tensor.name} is a {dtype} scalar: pass a Python {wanted}, not "
            f"{type(value).__name__}."
        )
    if not dtype.is_floating_point:
        low, high = (0, 1)
        if dtype is not torch.bool:
            low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        if not low <= int(value) <= high:  # type: ignore[call-overload]
            raise InputError(
                f"Argument {tensor.name} is {value}, but {dtype} holds {low} to {high}. "
                "Declare the scalar with a wider type."
            )


def _extent_layout(tensor: Node, value: Any) -> Layout:
    if type(value) is not int or not 0 <= value <= MAX_EXTENT:
        raise InputError(
            f"Argument {tensor.name} is an extent: pass a Python int from 0 to {MAX_EXTENT}, not "
            f"{value!r}."
        )
    return extent_layout(value)


def _layout(tensor: Node, value: Any) -> Layout:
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


def _check_extents(graph: Graph, layouts: Sequence[Layout]) -> None:
    sizes = {symbol.name: layouts[i].shape[dim] for symbol, (i, dim) in graph.symbols.items()}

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

    for tensor, layout in zip(graph.inputs, layouts, strict=True):
        for dim, dimension in enumerate(tensor.visible()):
            if value(dimension.extent) != layout.shape[dim]:
                raise InputError(
                    f"Argument {tensor.name} has shape {list(layout.shape)}, but its dimension "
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
