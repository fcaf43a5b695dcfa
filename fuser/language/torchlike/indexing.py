"""`x[...]`, and torch's other ways to take some of a tensor's elements.

A negative index counts from the end. Where torch would raise at run time, for an index that is out
of range, the element is 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from fuser.errors import DefinitionError
from fuser.ir.graph.extents import equate
from fuser.ir.graph.gathering import gathered
from fuser.ir.graph.reshaping import part_of
from fuser.ir.graph.sources import constant, counting
from fuser.ir.index.expr import ONE, Expr, ceil_divide, less
from fuser.language import ops
from fuser.language.handles import Tensor, node_of, tensor_of
from fuser.language.operators import nodes_of
from fuser.language.ops import dim_of
from fuser.language.overwriting import note_view
from fuser.language.sizes import Size, extent_of
from fuser.language.torchlike.shapes import known, reshape, squeeze, unsqueeze
from fuser.language.torchlike.table import (
    checked_extent,
    extents_of,
    listed,
    translate_all,
    translates,
)


def _sliced(x: Tensor, dim: int, start: Any, stop: Any, step: Any = None) -> Tensor:
    """While tracing, comparisons of sizes have answers, so the extents need no min and max."""
    length, step = x.shape[dim], 1 if step is None else step
    step = int(step) if isinstance(step, Size) else step
    if start is None and stop is None and step == 1:
        return x
    bounds = (length, 0 if start is None else start, length if stop is None else stop)
    if not all(isinstance(n, Size | int) for n in bounds) or type(step) is not int or step < 1:
        return ops.slice(x, dim, start, stop, step)
    first, end = (max(n + length, 0) if n < 0 else min(n, length) for n in bounds[1:])
    count = ceil_divide(extent_of(max(end - first, 0)), step)
    return tensor_of(part_of(node_of(x), dim, extent_of(first), count, step))


def _check_index(x: Tensor, dim: int, index: Any) -> None:
    length = x.shape[dim]
    are_known = not isinstance(length, Expr) and not isinstance(index, Expr)
    if are_known and not -length <= index < length:
        raise DefinitionError(
            f"Dimension {dim} of {x.name} has {int(length)} elements, so no index {index}."
        )


@translates("select")
def select(x: Tensor, dim: int, index: Any) -> Tensor:
    dim = dim_of(x, dim, "select")
    _check_index(x, dim, index)
    if isinstance(index, Expr) or isinstance(x.shape[dim], Expr):
        given, length = extent_of(index), extents_of(x)[dim]
        first = given + less(given, 0) * length
        exists = less(-1, first) * less(first, length)
        equate(node_of(x).graph, exists, ONE, f"Whether {x.name} has an index {index} (1 if so)")
    else:
        first = extent_of(index + x.shape[dim] if index < 0 else index)
    return squeeze(tensor_of(part_of(node_of(x), dim, first, ONE)), dim)


def from_the_front(x: Tensor, dim: int, index: Any) -> Tensor:
    if isinstance(index, list | tuple | range):
        for each in index:
            if type(each) is not int:
                raise DefinitionError(f"A list that indexes {x.name} holds integers, not {each!r}.")
            _check_index(x, dim, each)
        graph = node_of(x).graph
        index = ops.stack([tensor_of(constant(graph, each, torch.int32)) for each in index])
    if index.dtype in (torch.bool, torch.uint8):
        raise DefinitionError(
            f"Indexing {x.name} by a mask gives a shape that depends on values. Use torch.where."
        )
    return ops.where(index < 0, index + ops.size(x, dim), index)


@translates("__getitem__")
def _getitem(x: Tensor, index: Any, under_vmap: bool = False) -> Tensor:
    entries = _spelled_out(x, index)
    tensors: dict[int, Any] = {}
    dim = 0
    for entry in entries:
        if isinstance(entry, int | Size | Expr):
            x = select(x, dim, entry)
            continue
        if entry is None:
            x = unsqueeze(x, dim)
        elif isinstance(entry, slice):
            x = _sliced(x, dim, entry.start, entry.stop, entry.step)
        else:
            tensors[dim] = entry
        dim += 1
    indices = {dim: from_the_front(x, dim, entry) for dim, entry in tensors.items()}
    return indexed(x, indices, under_vmap)


def indexed(x: Tensor, indices: dict[int, Tensor], under_vmap: bool) -> Tensor:
    """The indices' shape takes the place of their dimensions, or comes first if those are apart.

    Except under vmap, as in a mod, an index of no dimensions is an integer, and is taken first.
    """
    if not indices:
        return x
    left = [dim for dim in range(x.ndim) if under_vmap or dim not in indices or indices[dim].ndim]
    places = [place for place, dim in enumerate(left) if dim in indices]
    are_adjacent = places and places[-1] - places[0] == len(places) - 1
    return _at(x, indices, places[0] if are_adjacent else 0)


def _spelled_out(x: Tensor, index: Any) -> list[Any]:
    """The entries of an index, with a slice for each dimension under the ellipsis."""
    entries = list(index) if isinstance(index, tuple) else [index]
    for entry in entries:
        kinds = int | Size | Expr | slice | Tensor | list | tuple | range | None
        if isinstance(entry, bool) or not (entry is ... or isinstance(entry, kinds)):
            raise DefinitionError(
                f"{x.name} is indexed by integers, slices, None, ... and tensors, not {entry!r}."
            )
    ellipses = [place for place, entry in enumerate(entries) if entry is ...]
    used = len([entry for entry in entries if entry is not None and entry is not ...])
    if used > x.ndim or len(ellipses) > 1:
        raise DefinitionError(f"Too many indices for {x.name}, which has {x.ndim} dimensions.")
    for place in ellipses:
        entries[place : place + 1] = [slice(None)] * (x.ndim - used)
    return entries


def _at(x: Tensor, indices: dict[int, Tensor], place: int) -> Tensor:
    table, *positions = nodes_of([x, *indices.values()], "gather")
    return tensor_of(gathered(table, dict(zip(indices, positions, strict=True)), place))


@translates("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    dim = dim_of(x, dim, "index_select")
    return _at(x, {dim: reshape(index, [-1]) if index.ndim != 1 else index}, dim)


@translates("embedding")
def _embedding(
    x: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    if max_norm is not None or scale_grad_by_freq:
        raise DefinitionError("embedding takes neither max_norm nor scale_grad_by_freq.")
    rows = _at(weight, {0: x}, 0)
    if padding_idx is None:
        return rows
    padding = padding_idx + weight.shape[0] if padding_idx < 0 else padding_idx
    return ops.where(unsqueeze(ops.eq(x, padding), -1), ops.detach(rows), rows)


@translates("aten_embedding")
def _aten_embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False
) -> Tensor:
    padding = None if padding_idx < 0 else padding_idx
    return _embedding(indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq)


@translates("gather")
def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    dim = dim_of(x, dim, "gather")
    if index.ndim != x.ndim:
        raise DefinitionError(f"gather's index needs {x.ndim} dimensions, as {x.name} has.")
    for other, (mine, theirs) in enumerate(zip(x.shape, index.shape, strict=True)):
        are_known = not isinstance(mine, Expr) and not isinstance(theirs, Expr)
        if other != dim and are_known and theirs > mine:
            raise DefinitionError(f"gather's index is longer than {x.name} in dimension {other}.")
    return ops.gather(x, [index if d == dim else ops.iota(index, d) for d in range(x.ndim)])


@translates("take_along_dim")
def _take_along_dim(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return index_select(reshape(x, [-1]), 0, indices)
    dim = dim_of(x, dim, "take_along_dim")
    along = from_the_front(x, dim, indices)
    return ops.gather(x, [along if d == dim else ops.iota(x, d) for d in range(x.ndim)])


def _positions(x: Tensor, dim: int) -> Tensor:
    return tensor_of(counting(node_of(x).graph, extents_of(x)[dim]))


@translates("flip")
def _flip(x: Tensor, *places: Any, dims: Any = None) -> Tensor:
    for dim in ops.dims_of(x, listed(places, dims), "flip"):
        x = _at(x, {dim: -_positions(x, dim) + (x.shape[dim] - 1)}, dim)
    return x


@translates("roll")
def _roll(x: Tensor, shifts: Any, dims: Any = None) -> Tensor:
    if dims is None or dims in ((), []):
        return reshape(_roll(reshape(x, [-1]), shifts, 0), extents_of(x))
    if len(listed((shifts,))) != len(listed((dims,))):
        raise DefinitionError(f"roll needs one shift for each of {dims}, not {shifts}.")
    for shift, place in zip(listed((shifts,)), listed((dims,)), strict=True):
        dim = dim_of(x, place, "roll")
        if (length := x.shape[dim]) != 0:
            places = extent_of(shift) % extent_of(length)
            position = _positions(x, dim) - (places if places.value is None else places.value)
            x = _at(x, {dim: from_the_front(x, dim, position)}, dim)
    return x


@translates("diagonal")
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    rows, columns = ops.dims_of(x, [dim1, dim2], "diagonal")
    x = _sliced(x, columns, offset, None) if offset > 0 else _sliced(x, rows, -offset, None)
    position = _positions(_sliced(x, rows, 0, x.shape[columns]), rows)
    diagonal = _at(x, {rows: position, columns: position}, x.ndim - 2)
    note_view(node_of(diagonal), node_of(x))
    return diagonal


@translates("narrow")
def narrow(x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    dim = dim_of(x, dim, "narrow")
    part = _sliced(_sliced(x, dim, start, None), dim, 0, length)
    context = f"The length of a narrowed {x.name}"
    equate(node_of(x).graph, extents_of(part)[dim], checked_extent(length), context)
    return part


@translates("split_with_sizes")
def _pieces(x: Tensor, split_sizes: Sequence[Any], dim: int = 0) -> tuple[Tensor, ...]:
    dim, lengths = dim_of(x, dim, "split"), [checked_extent(n) for n in split_sizes]
    *starts, whole = accumulate(lengths, initial=extent_of(0))
    equate(node_of(x).graph, whole, extents_of(x)[dim], f"The sum of the pieces of {x.name}")
    pairs = zip(starts, lengths, strict=True)
    return tuple(tensor_of(part_of(node_of(x), dim, start, count)) for start, count in pairs)


@translates("split")
def _split(
    x: Tensor, split_size: Any = None, dim: int = 0, split_size_or_sections: Any = None
) -> tuple[Tensor, ...]:
    size = split_size_or_sections if split_size is None else split_size
    if isinstance(size, list | tuple):
        return _pieces(x, size, dim)
    length = x.shape[dim_of(x, dim, "split")]
    if length == 0:
        return (x,)
    checked_extent(size, 1)
    count = known((length + size - 1) // size, f"The count of pieces of {x.name}")
    return _pieces(x, [size] * (count - 1) + [length - size * (count - 1)], dim)


@translates("chunk")
def chunk(x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Of an extent that is opaque, all `chunks` pieces, although the last may be empty."""
    dim, chunks = dim_of(x, dim, "chunk"), known(chunks, "The count of chunks")
    checked_extent(chunks, 1)
    length = x.shape[dim]
    size = (length + chunks - 1) // chunks
    if isinstance(length, Expr) or length == 0:
        return tuple(_sliced(x, dim, size * n, size * (n + 1)) for n in range(chunks))
    if length % chunks == 0:
        each = extent_of(length // chunks)
        return tuple(tensor_of(part_of(node_of(x), dim, each * n, each)) for n in range(chunks))
    return _split(x, size, dim)


@translates("unbind")
def _unbind(x: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    count = known(x.shape[dim_of(x, dim, "unbind")], f"The count of pieces of {x.name}")
    return tuple(select(x, dim, index) for index in range(count))


@translates("pad")
def _pad(x: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Tensor:
    if mode != "constant" or len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise DefinitionError("pad takes the mode 'constant', and two numbers for each dimension.")
    for dim, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2], strict=False):
        length = x.shape[dim]
        whole = checked_extent(length + before + after)
        position = tensor_of(counting(node_of(x).graph, whole)) - before
        x = _at(x, {dim: position}, dim)
        if value is not None:
            column = ops.iota(x, dim) - before
            x = x.masked_fill((column < 0) | (column >= length), value)
    return x


def _triangle(x: Tensor, is_kept: Any) -> Tensor:
    return ops.where(is_kept, x, False if x.dtype is torch.bool else 0)


translate_all(
    {
        "tril": lambda x, diagonal=0: _triangle(x, ops.iota(x, -1) <= ops.iota(x, -2) + diagonal),
        "triu": lambda x, diagonal=0: _triangle(x, ops.iota(x, -1) >= ops.iota(x, -2) + diagonal),
    }
)
