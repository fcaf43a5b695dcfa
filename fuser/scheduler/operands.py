"""Preparing the operands of large products for TMA, which needs distinct, aligned rows."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, permutations
from typing import NamedTuple

import torch

from fuser.arch import tma
from fuser.ir.graph.operations import Reduce
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.sameness import varying_dims
from fuser.scheduler.call import (
    Call,
    Layout,
    dense_strides,
    distinct_shape,
    layout_of,
)
from fuser.scheduler.kinds import (
    SHORTEST_SIDE,
    is_alias,
    is_product,
    only_rearranges,
    reindexes,
    root_of,
)
from fuser.scheduler.tiled.formats import is_in_pairs
from fuser.scheduler.tiled.shapes import FEW

LARGE_PRODUCT = 2**27  # multiply-adds; past this, a copy of an operand pays for its launch
_LEAST_REUSE = 64  # if each of its elements is used this often
_REUSE_IF_INTERLEAVED = 16  # or this often, if a tile would take one element from each sector
_AMPLE_REUSE = 2048  # then it costs less than the third by which threads' loads slow a product
_LINE_BYTES, _SECTOR_BYTES = 128, 32


class Rows(NamedTuple):
    """How a copy is laid out."""

    order: tuple[int, ...]  # of its dimensions, the outermost first
    joined: int = 1  # so many of the last make up one row, as they will be folded


def _large_products(graph: Graph, call: Call) -> Iterator[tuple[Node, int]]:
    """Each with its multiply-adds."""
    for product in filter(is_product, graph.live.order if call.target.has_tma else ()):
        if (work := _multiply_adds(product, call)) > LARGE_PRODUCT:
            yield product, work


def _multiply_adds(product: Node, call: Call) -> int:
    return math.prod(call.size(product.graph, d.extent) for d in product.space.dimensions)


def is_worth_a_copy(product: Node, factor: Node, call: Call, is_in_vectors: bool) -> bool:
    """Of a factor that threads would load, in vectors or element by element."""
    if is_in_vectors and not call.target.has_tma:
        return False
    work, reuse = _multiply_adds(product, call), _AMPLE_REUSE if is_in_vectors else _LEAST_REUSE
    return work > LARGE_PRODUCT and work >= reuse * call.elements(factor)


def has_reshaped(graph: Graph, call: Call) -> bool:
    """Whether a large product, or its prologue, reads an input through a view or a slice."""
    live = graph.live
    followers = live.reached_from(filter(is_product, live.order))
    factors = (t for product, _ in _large_products(graph, call) for t in product.producers)
    read = live.leading_to(t for t in factors if t not in followers)
    return any(is_alias(t) and reindexes(t) and root_of(t).is_input and t.ndim > 1 for t in read)


def misaligned(graph: Graph, call: Call) -> dict[int, Rows]:
    """The inputs that are worth copying so that TMA can load them."""
    found = {}
    for product, work in _large_products(graph, call):
        turns, spared = _must_be_k_major(product), False
        for use in product.operation.uses[1::-1]:
            if not (root := root_of(use.tensor)).is_input or not root.ndim:
                continue
            layout, size = call.inputs[place := graph.inputs.index(root)], root.dtype.itemsize
            sides, order = _sides(product, use, layout), _memory_order(layout)
            joined = max(_folded_run(layout, order, dims) for dims in _parts(product, use))
            strides = [x for dim, x in enumerate(layout.strides) if dim not in order[-joined:-1]]
            is_aligned = tma.is_aligned(strides, layout.alignment, size)
            shape = _copied_shape(layout)
            is_expanded = any(not layout.strides[dim] and shape[dim] > 1 for dim in sides)
            is_interleaved = len(sides) == 2 and order[-1] not in sides and not is_expanded
            is_turned = turns and len(sides) == 2 and order[-1] != sides[0] and not is_expanded
            can_spare = size == 4 and not (
                spared or is_interleaved or call.target.has_tensor_memory
            )
            if is_turned and is_aligned and can_spare:
                spared = True  # one operand may pass through registers, which turns it for nothing
                continue
            is_turned |= _has_narrow_matrices(product, use, layout, sides) and not is_expanded
            reuse = _REUSE_IF_INTERLEAVED if is_interleaved else _LEAST_REUSE
            is_worth_it = work >= reuse * math.prod(shape)
            if is_worth_it and is_turned:
                found[place] = Rows(_with_last(_with_last(order, sides), sides[:1]))
            elif is_worth_it and is_interleaved:
                found[place] = Rows(_with_last(order, sides))
            elif is_worth_it and (is_expanded or not is_aligned):
                found[place] = Rows(order, joined)
    return found


def _must_be_k_major(product: Node) -> bool:
    assert isinstance(product.operation, Reduce)
    if is_in_pairs(product):  # its loader turns the tiles
        return False
    return product.producers[0].dtype.itemsize == 1 or product.operation.takes_tf32


def _has_narrow_matrices(product: Node, use: Use, layout: Layout, sides: list[int]) -> bool:
    """Whether many matrices of few columns meet one weight. Turned, several can fill a tile."""
    own, order = _parts(product, use)[1], _memory_order(layout)
    if len(sides) != 2 or order[-1] != sides[1] or _folded_run(layout, order, own) > 1:
        return False
    columns = layout.shape[sides[1]]
    return columns <= FEW and math.prod(layout.shape[dim] for dim in own) >= columns * FEW


def _parts(product: Node, use: Use) -> list[list[int]]:
    """The input's dimensions that are summed, and those that the other factor lacks."""
    (other,) = (x for x in product.operation.uses[:2] if x is not use)
    visible, mine = set(product.visible_dims()), varying_dims(use)
    return [_in_input(use, x) for x in (mine - visible, mine & visible - varying_dims(other))]


def _folded_run(layout: Layout, order: Sequence[int], dims: Collection[int]) -> int:
    """How many of the innermost dimensions are among these, and follow each other without a gap."""
    for count, (inner, outer) in enumerate(pairwise(reversed(order)), 1):
        is_dense = layout.strides[outer] == layout.strides[inner] * layout.shape[inner] > 0
        if not (is_dense and inner in dims and outer in dims):
            return count
    return max(len(order), 1)


def _sides(product: Node, use: Use, layout: Layout) -> list[int]:
    """The input's dimensions that a tile would span: the summed one, and its own best."""
    summed, own = _parts(product, use)
    lengths = {dim: layout.shape[dim] for dim in own}
    for inner, outer in permutations(reversed(own), 2):  # those that will be folded count as one
        if layout.strides[outer] == layout.strides[inner] * lengths[inner]:
            lengths[inner] *= layout.shape[outer]
    adjacent = [dim for dim in own if layout.strides[dim] == 1 and lengths[dim] >= SHORTEST_SIDE]
    return [*summed, *sorted(adjacent or own, key=lengths.__getitem__)[-1:]]


def _in_input(use: Use, of_product: Iterable[int]) -> list[int]:
    dims = sorted(of_product)
    while True:
        dims = [use.dims.index(dim) for dim in dims if dim in use.dims]
        if not only_rearranges(use.tensor):
            return dims if use.tensor.is_input else []
        use = use.tensor.operation.uses[0]


def _copied_shape(layout: Layout) -> list[int]:
    """A box cannot span an expanded dimension, so only those of the batch stay expanded."""
    shape = distinct_shape(layout)
    has_matrices = sum(size > 1 for size in shape) >= 2
    return [*shape[:-2], *layout.shape[-2:]] if has_matrices else list(layout.shape)


def _memory_order(layout: Layout) -> tuple[int, ...]:
    """Outermost first. An expanded dimension goes outside, unless it is the last."""
    shape, (*outer, last) = _copied_shape(layout), layout.strides
    strides = [*(stride or math.inf for stride in outer), last]
    return tuple(sorted(range(len(shape)), key=lambda dim: (shape[dim] > 1, -strides[dim])))


def _with_last(order: Sequence[int], sides: list[int]) -> tuple[int, ...]:
    """The batch goes outside the matrices, where it was inside, as channels last are."""
    return tuple(sorted(order, key=lambda dim: dim in sides))


def padded(layout: Layout, rows: Rows, dtype: torch.dtype) -> tuple[int, Layout]:
    """The elements and the layout of a copy whose rows start cache lines, or share them evenly."""
    shape = _copied_shape(layout)
    sizes = [shape[dim] for dim in rows.order]
    outer, row = sizes[: -rows.joined], sizes[-rows.joined :]
    enough = 1 << (math.prod(row) * dtype.itemsize - 1).bit_length()
    line = min(max(enough, _SECTOR_BYTES), _LINE_BYTES) // dtype.itemsize
    sizes = [*outer, -(-math.prod(row) // line) * line]
    dense = dict(zip(rows.order, [*dense_strides(sizes)[:-1], *dense_strides(row)], strict=True))
    strides = [dense[dim] if size > 1 else 0 for dim, size in enumerate(shape)]
    return math.prod(sizes), layout_of(layout.shape, strides, 0, dtype)


def as_copied(layout: Layout, source: Layout, order: Sequence[int]) -> Layout:
    """One side of the copy as its kernel sees it: in the copy's order."""
    shape = _copied_shape(source)
    strides = tuple(layout.strides[dim] for dim in order)
    return replace(layout, shape=tuple(shape[dim] for dim in order), strides=strides)
