"""Torch's functions that make a tensor from numbers. It is computed in the kernel, never stored."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.dtypes import check_dtype
from fuser.ir.graph.operations import is_scalar
from fuser.ir.graph.records import Graph
from fuser.ir.graph.sources import constant, counting, extent_value
from fuser.ir.index.expr import Expr
from fuser.language import ops
from fuser.language.handles import Tensor, node_of, tensor_of
from fuser.language.sizes import Size, extent_of
from fuser.language.torchlike.table import (
    checked_extent,
    converted,
    extents_of,
    listed,
    shown,
    translate_all,
    translates,
)
from fuser.language.translations import TRACINGS

_LONGEST_LIST = 256  # each entry costs the kernel a selection


def _floating(graph: Graph) -> torch.dtype:
    return TRACINGS[graph].default_dtype if graph in TRACINGS else torch.float32


def _type_of(graph: Graph, *numbers: Any) -> torch.dtype:
    if any(map(ops.is_floating, numbers)):
        return _floating(graph)
    return torch.bool if all(isinstance(x, bool) for x in numbers) else torch.int64


@translates("full", is_factory=True, has_own_type=True)
def full(graph: Graph, size: Any, fill_value: Any, dtype: torch.dtype | None = None) -> Tensor:
    shape, dtype = [checked_extent(n) for n in size], dtype or _type_of(graph, fill_value)
    check_dtype(dtype)
    if isinstance(fill_value, Size | Expr):
        fill_value = tensor_of(extent_value(graph, extent_of(fill_value)))
    if isinstance(fill_value, Tensor):
        everywhere = tensor_of(constant(graph, True, torch.bool, shape))
        return converted(ops.where(everywhere, fill_value, fill_value), dtype)
    if not isinstance(fill_value, int | float):
        raise DefinitionError(f"A tensor is filled with a number, not {fill_value!r}.")
    if dtype.is_floating_point or dtype is torch.bool:
        number = bool(fill_value) if dtype is torch.bool else float(fill_value)
    elif torch.iinfo(dtype).min <= fill_value <= torch.iinfo(dtype).max:
        number = int(fill_value)
    else:
        raise DefinitionError(f"{fill_value} does not fit in {dtype}.")
    return tensor_of(constant(graph, number, dtype, shape))


def _filled(number: float) -> Callable[..., Tensor]:
    def make(graph: Graph, *extents: Any, size: Any = None, dtype: Any = None) -> Tensor:
        return full(graph, listed(extents, size), number, dtype)

    return make


@translates("tensor", "scalar_tensor", is_factory=True, has_own_type=True)
def _tensor(graph: Graph, data: Any, dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(data, Tensor):
        if is_scalar(node_of(data)):  # a Python float, which now gets a type of its own
            return ops.cast(data, dtype or _floating(graph))
        return converted(shown(ops.detach(data), data.dtype), dtype)
    if not isinstance(data, list | tuple):
        return full(graph, (), data, dtype)
    if len(data) > _LONGEST_LIST:
        raise DefinitionError(f"Pass a tensor of more than {_LONGEST_LIST} numbers as an argument.")
    if not data:
        return full(graph, (0,), 0.0, dtype)
    return ops.stack([_tensor(graph, each, dtype) for each in data])


@translates("as_tensor", is_factory=True, has_own_type=True)
def _as_tensor(graph: Graph, data: Any, dtype: torch.dtype | None = None) -> Tensor:
    is_tensor = isinstance(data, Tensor) and not is_scalar(node_of(data))
    return converted(data, dtype) if is_tensor else _tensor(graph, data, dtype)


@translates("arange", is_factory=True, has_own_type=True)
def _arange(
    graph: Graph, start: Any = 0, end: Any = None, step: Any = 1, dtype: Any = None
) -> Tensor:
    if end is None:
        start, end = 0, start
    start, end, step = (float(x) if isinstance(x, Tensor) else x for x in (start, end, step))
    if step == 0:
        raise DefinitionError("arange's step cannot be 0.")
    natural = _type_of(graph, start, end, step, 0)
    if is_real := natural.is_floating_point:
        count = math.ceil((end - start) / step)
    elif step > 0:
        count = (end - start + step - 1) // step
    else:
        count = (start - end - step - 1) // -step
    if count < 0:
        raise DefinitionError(f"arange cannot get from {start} to {end} in steps of {step}.")
    position = tensor_of(counting(graph, extent_of(count)))
    values = ops.cast(position, torch.float32 if is_real else natural)
    if not (isinstance(step, int) and step == 1):
        values = values * step
    if not (isinstance(start, int) and start == 0):
        values = values + start
    return converted(values, dtype or natural)


@translates("linspace", is_factory=True, has_own_type=True)
def _linspace(graph: Graph, start: Any, end: Any, steps: Any, dtype: Any = None) -> Tensor:
    """Each half is counted from its own end, so both ends are exact."""
    position, last = tensor_of(counting(graph, checked_extent(steps))), max(steps - 1, 1)
    count, step = ops.cast(position, torch.float32), (end - start) / last
    values = ops.where(2 * position < last, count * step + start, (count - last) * step + end)
    return converted(values, dtype or _floating(graph))


@translates("eye", is_factory=True, has_own_type=True)
def _eye(graph: Graph, n: Any, m: Any = None, dtype: Any = None) -> Tensor:
    rows = tensor_of(counting(graph, checked_extent(n), 0, 2))
    columns = tensor_of(counting(graph, checked_extent(n if m is None else m), 1, 2))
    return converted(ops.eq(rows, columns), dtype or _floating(graph))


@translates("full_like", has_own_type=True)
def _full_like(x: Tensor, fill_value: Any, dtype: torch.dtype | None = None) -> Tensor:
    return _new_full(x, extents_of(x), fill_value, dtype)


@translates("new_full", has_own_type=True)
def _new_full(x: Tensor, size: Any, fill_value: Any, dtype: torch.dtype | None = None) -> Tensor:
    return full(node_of(x).graph, size, fill_value, dtype or x.dtype)


def _new_filled(number: float) -> Callable[..., Tensor]:
    def make(x: Tensor, *extents: Any, size: Any = None, dtype: Any = None) -> Tensor:
        return _new_full(x, listed(extents, size), number, dtype)

    return make


def _random(*unused: Any, **keywords: Any) -> Tensor:
    raise DefinitionError(
        "A fusion has no random numbers but ops.uniform's. Draw them outside, as an argument."
    )


translate_all(
    {"zeros empty": _filled(0.0), "ones": _filled(1.0), "rand randn randint randperm": _random},
    is_factory=True,
    has_own_type=True,
)
translate_all(
    {
        "zeros_like empty_like": lambda x, dtype=None: _full_like(x, 0, dtype),
        "ones_like": lambda x, dtype=None: _full_like(x, 1, dtype),
        "new_zeros new_empty": _new_filled(0.0),
        "new_ones": _new_filled(1.0),
        "new_tensor": lambda x, data, dtype=None: _tensor(node_of(x).graph, data, dtype or x.dtype),
    },
    has_own_type=True,
)
