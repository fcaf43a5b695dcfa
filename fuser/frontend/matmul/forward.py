"""A matmul as a fusion of one product. Vectors become matrices and batches fold, by views alone."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from fuser.arch.mma import Formats
from fuser.errors import InputError
from fuser.frontend.batches import (
    Pattern,
    Shape,
    View,
    broadcast_shape,
    fold,
    pattern_of,
    with_rank,
)
from fuser.language import ops
from fuser.language.handles import Fusion
from fuser.runtime.program import Program, compile

_MOST_BATCHES = 3  # dimensions that TMA can take beside a matrix


class _LinedUp(NamedTuple):
    """A program, and how to view its operands and result. None is "as it is"."""

    program: Program
    a: View | None
    b: View | None
    shape: Shape | None


def multiply(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, arch: str | None
) -> torch.Tensor:
    program, view_a, view_b, shape = _line_up(
        a.shape, a.stride(), b.shape, b.stride(), (a.dtype, b.dtype), out_dtype, arch
    )
    c = program(a.as_strided(*view_a) if view_a else a, b.as_strided(*view_b) if view_b else b)
    return c if shape is None else c.view(shape)


def multiply_for_autograd(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, arch: str | None
) -> torch.Tensor:
    """By shapes alone, as each element of an expanded operand has a gradient of its own."""
    batch, shape = result_shape(tuple(a.shape), tuple(b.shape))
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if b.ndim == 2:
        a = a.flatten(0, -2)
    elif len(batch) > _MOST_BATCHES:
        a, b = (x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b))
    rank = max(a.ndim, b.ndim)
    a, b = (x if x.ndim == rank else x.view(with_rank(x.shape, rank)) for x in (a, b))
    batches = pattern_of(a.shape[:-2]), pattern_of(b.shape[:-2])
    c = _program(*batches, (a.dtype, b.dtype), out_dtype, arch)(a, b)
    return c if len(shape) == 2 and not batch else c.view(shape)


@functools.lru_cache(maxsize=1024)
def _line_up(
    a_shape: Shape,
    a_strides: Shape,
    b_shape: Shape,
    b_strides: Shape,
    formats: Formats,
    out_dtype: torch.dtype,
    arch: str | None,
) -> _LinedUp:
    given_a, given_b = View(tuple(a_shape), a_strides), View(tuple(b_shape), b_strides)
    batch, shape = result_shape(given_a.shape, given_b.shape)
    a = _as_row(given_a) if len(a_shape) == 1 else given_a
    b = _as_row(given_b).permuted(1, 0) if len(b_shape) == 1 else given_b
    a, b = _folded(a, b, batch)
    folded = tuple(map(max, a.shape[:-2], b.shape[:-2]))
    a_batch, b_batch = (view.part(0, -2).pattern(folded) for view in (a, b))
    return _LinedUp(
        _program(a_batch, b_batch, formats, out_dtype, arch),
        None if a == given_a else a,
        None if b == given_b else b,
        None if shape == (*folded, a.shape[-2], b.shape[-1]) else shape,
    )


def result_shape(a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """Its batch, and all of it. A vector gives it no rows, or no columns."""
    context = f"Cannot multiply a of shape {a} by b of shape {b}"
    if not (a and b):
        raise InputError(f"{context}: each needs at least one dimension.")
    rows = a[-2:-1]
    depth, *columns = b[-2:]
    if a[-1] != depth:
        raise InputError(f"{context}: the inner extents {a[-1]} and {depth} differ.")
    batch = broadcast_shape(a[:-2], b[:-2])
    if batch is None:
        raise InputError(f"{context}: their batch dimensions do not broadcast.")
    return batch, (*batch, *rows, *columns)


def _as_row(vector: View) -> View:
    (size,), (stride,) = vector
    return View((1, size), (size * stride, stride))


def _folded(a: View, b: View, batch: Shape) -> tuple[View, View]:
    a_batch, b_batch = fold([view.part(0, -2).expanded(batch) for view in (a, b)])
    a, b = a.part(-2, None), b.part(-2, None)
    if 0 in batch:
        nothing = View((0,), (0,))
        return nothing.followed_by(a), nothing.followed_by(b)
    if b_batch.strides[-1:] == (0,):  # one b for many a: taller matrices fill tiles better
        (rows,) = fold([a_batch.part(-1, None).followed_by(a.part(0, 1))])
        if len(rows.shape) == 1:
            a = rows.followed_by(a.part(1, None))
            a_batch, b_batch = a_batch.part(0, -1), b_batch.part(0, -1)
    # Where both are expanded, a keeps its extent, so that the result has it.
    dimensions = zip(a_batch.shape, a_batch.strides, b_batch.strides, strict=True)
    kept = tuple(1 if in_a == 0 and in_b != 0 else size for size, in_a, in_b in dimensions)
    return View(kept, a_batch.strides).followed_by(a), b_batch.collapsed().followed_by(b)


@functools.cache
def _program(
    a_batch: Pattern, b_batch: Pattern, formats: Formats, out_dtype: torch.dtype, arch: str | None
) -> Program:
    fusion = Fusion("matmul")
    a = fusion.input([*a_batch, None, None], formats[0], "a")
    b = fusion.input([*b_batch, None, None], formats[1], "b")
    product = ops.matmul(a, b).named("product")
    fusion.output(ops.cast(product, out_dtype).named("c"))
    return compile(fusion, arch=arch)
