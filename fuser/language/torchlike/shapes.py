"""Torch's views, and what may be asked of a tensor's shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.gathering import expansion_of, repetition_of
from fuser.ir.index.expr import ONE, Expr, product_of
from fuser.language import ops
from fuser.language.handles import Tensor, node_of, tensor_of
from fuser.language.ops import dim_of
from fuser.language.overwriting import note_view
from fuser.language.sizes import Size
from fuser.language.torchlike.table import (
    checked_extent,
    extents_of,
    listed,
    translate_all,
    translates,
)
from fuser.language.translations import TRACINGS


@translates("view", "reshape")
def reshape(x: Tensor, *extents: Any, shape: Any = None, size: Any = None) -> Tensor:
    wanted = [checked_extent(n, -1) for n in listed(extents, size if shape is None else shape)]
    if wanted == extents_of(x):
        return x
    return ops.view(x, [n if n.value is None else n.value for n in wanted])


@translates("permute")
def permute(x: Tensor, *order: Any, dims: Any = None) -> Tensor:
    wanted = listed(order, dims)
    return x if wanted == list(range(x.ndim)) else ops.permute(x, wanted)


@translates("transpose", "swapaxes", "swapdims")
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    a, b = dim_of(x, dim0, "transpose"), dim_of(x, dim1, "transpose")
    return permute(x, [{a: b, b: a}.get(dim, dim) for dim in range(x.ndim)])


@translates("movedim", "moveaxis")
def _movedim(x: Tensor, source: Any, destination: Any) -> Tensor:
    sources, places = ops.dims_of(x, source, "movedim"), ops.dims_of(x, destination, "movedim")
    if len(sources) != len(places):
        raise DefinitionError(f"movedim needs a place for each of {source}, not {destination}.")
    order = [dim for dim in range(x.ndim) if dim not in sources]
    for place, dim in sorted(zip(places, sources, strict=True)):
        order.insert(place, dim)
    return permute(x, order)


@translates("unsqueeze")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    new = dim_of(x, dim, "unsqueeze", added=1)
    return ops.broadcast(x, [place == new for place in range(x.ndim + 1)])


@translates("squeeze")
def squeeze(x: Tensor, dim: Any = None) -> Tensor:
    dims = range(x.ndim) if dim is None or not x.ndim else ops.dims_of(x, dim, "squeeze")
    return reshape(x, [n for dim, n in enumerate(x.shape) if dim not in dims or n != 1])


@translates("flatten")
def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    if not (extents := extents_of(x)):
        return unsqueeze(x, 0)
    first, last = dim_of(x, start_dim, "flatten"), dim_of(x, end_dim, "flatten")
    if first > last:
        raise DefinitionError(f"flatten's start_dim, {start_dim}, lies after its end_dim.")
    extents[first : last + 1] = [product_of(extents[first : last + 1])]
    return reshape(x, extents)


@translates("unflatten")
def unflatten(x: Tensor, dim: int, sizes: Sequence[Any]) -> Tensor:
    extents, dim = extents_of(x), dim_of(x, dim, "unflatten")
    return reshape(x, [*extents[:dim], *sizes, *extents[dim + 1 :]])


@translates("expand", "broadcast_to")
def expand(x: Tensor, *extents: Any, size: Any = None, implicit: bool = False) -> Tensor:
    wanted, own = [checked_extent(n, -1) for n in listed(extents, size)], extents_of(x)
    for place in range(-min(len(own), len(wanted)), 0):
        if wanted[place].value == -1:
            wanted[place] = own[place]
    if any(n.value == -1 for n in wanted):
        raise DefinitionError(f"expand of {x.name} needs an extent for each new dimension, not -1.")
    if wanted == own:
        return x
    note_view(expanded := expansion_of(node_of(x), wanted), node_of(x))
    return tensor_of(expanded)


@translates("repeat_interleave")
def repeat_interleave(x: Tensor, repeats: Any, dim: Any = None, output_size: Any = None) -> Tensor:
    if isinstance(repeats, Tensor):
        raise DefinitionError("repeat_interleave takes one number of repeats, not a tensor.")
    if dim is None:
        x, dim = flatten(x), 0
    dim = dim_of(x, dim, "repeat_interleave")
    if isinstance(repeats, Size) and extents_of(x)[dim] != ONE:
        repeats = int(repeats)  # an index is divided by it, which is cheap only for a number
    count = checked_extent(repeats)
    return x if count == ONE else tensor_of(repetition_of(node_of(x), dim, count))


@translates("repeat", "tile")
def _repeat(x: Tensor, *counts: Any, repeats: Any = None, dims: Any = None) -> Tensor:
    wanted = listed(counts, dims if repeats is None else repeats)
    while x.ndim < len(wanted):
        x = unsqueeze(x, 0)
    for dim, count in enumerate(wanted, x.ndim - len(wanted)):
        if checked_extent(count) != ONE:
            x = flatten(repeat_interleave(unsqueeze(x, dim), count, dim), dim, dim + 1)
    return x


@translates("cat", "concat", "concatenate")
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Torch lets an empty vector stand for no part, whatever the others' rank."""
    return ops.cat([x for x in tensors if node_of(x).shape != (0,)] or tensors, dim)


@translates("vstack")
def _vstack(tensors: Sequence[Tensor]) -> Tensor:
    return ops.cat([x if x.ndim > 1 else reshape(x, [1, -1]) for x in tensors])


@translates("hstack")
def _hstack(tensors: Sequence[Tensor]) -> Tensor:
    parts = [x if x.ndim else unsqueeze(x, 0) for x in tensors]
    return ops.cat(parts, 1 if parts and parts[0].ndim > 1 else 0)


@translates("__len__")
def length(x: Tensor) -> int:
    return known(x.shape[dim_of(x, 0, "len")], f"The length of {x.name}")


def known(extent: Any, what: str) -> int:
    if isinstance(extent, Expr):
        raise DefinitionError(f"{what} must be a number here. Declare that extent, not None.")
    return int(extent)


def _device(x: Tensor) -> torch.device | None:
    tracing = TRACINGS.get(node_of(x).graph)
    return tracing.device if tracing else None


translate_all(
    {
        "T t": lambda x: permute(x, list(range(x.ndim))[::-1]),
        "mT": lambda x: transpose(x, -2, -1),
        "stack": lambda tensors, dim=0: ops.stack(tensors, dim),
        "contiguous cuda cpu": lambda x: x,
        "detach data": lambda x: ops.detach(x),
    }
)
translate_all(
    {
        "view_as reshape_as": lambda x, other: x.reshape(extents_of(other)),
        "expand_as": lambda x, other: x.expand(extents_of(other)),
        "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim_of(x, dim, "size")],
        "dim ndimension": lambda x: x.ndim,
        "numel nelement": lambda x: math.prod(x.shape),
        "is_floating_point": lambda x: x.dtype.is_floating_point,
        "element_size": lambda x: x.dtype.itemsize,
        "device": _device,
        "is_cuda": lambda x: getattr(_device(x), "type", "cuda") == "cuda",
    },
    has_own_type=True,
)
