"""torch.matmul for 16-bit operands, as a fusion of one product."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from fuser.arch.targets import target_named
from fuser.errors import InputError
from fuser.frontend.batches import Shape, View, broadcast_shape, fold
from fuser.frontend.checks import check_tensor
from fuser.frontend.dispatch import (
    as_autocast,
    is_distributed,
    is_plain_eager,
    needs_gradient,
    needs_operator,
)
from fuser.ir.graph.dtypes import FLOAT_TYPES, HALF_TYPES
from fuser.language import ops
from fuser.language.handles import Fusion
from fuser.runtime.program import Program, compile


class _Plan(NamedTuple):
    """A program, and how to view its operands and result. None is "as it is"."""

    program: Program
    a: View | None
    b: View | None
    shape: Shape | None


_matrix_programs: dict[tuple[object, ...], Program] = {}


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    arch: str | None = None,
) -> torch.Tensor:
    """`torch.matmul` for float16 or bfloat16, summed in float32 and rounded once to `out_dtype`."""
    if not is_plain_eager():
        a, b = as_autocast(a), as_autocast(b)
    else:
        try:  # two matrices need no views, and their program checks them
            is_trained = (a.requires_grad or b.requires_grad) and torch.is_grad_enabled()
            if a.ndim == b.ndim == 2 and not is_trained:
                result_dtype = a.dtype if out_dtype is None else out_dtype
                return _matrix_programs[a.dtype, result_dtype, arch]._run((a, b))
        except (AttributeError, KeyError, TypeError, InputError):
            pass  # a first call, or a mistake that is better worded below
    check_tensor("a", a, HALF_TYPES)
    check_tensor("b", b, (a.dtype,))
    if out_dtype is not None and out_dtype not in FLOAT_TYPES:
        raise InputError(f"out_dtype must be float16, bfloat16 or float32, not {out_dtype!r}.")
    if arch is not None:
        target_named(arch)
    if is_distributed(a, b):
        from fuser.frontend.sharding import sharded_matmul

        return sharded_matmul(matmul, a, b, out_dtype=out_dtype, arch=arch)
    if needs_gradient(a, b) or needs_operator(a, b):
        return torch.ops.fuser.matmul(a, b, out_dtype or a.dtype, arch)
    return multiply(a, b, out_dtype or a.dtype, arch)


def multiply(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, arch: str | None
) -> torch.Tensor:
    program, view_a, view_b, shape = _plan(
        a.shape, a.stride(), b.shape, b.stride(), a.dtype, out_dtype, arch
    )
    if a.ndim == b.ndim == 2:
        _matrix_programs[a.dtype, out_dtype, arch] = program
    c = program(a.as_strided(*view_a) if view_a else a, b.as_strided(*view_b) if view_b else b)
    return c if shape is None else c.view(shape)


@functools.lru_cache(maxsize=1024)
def _plan(
    a_shape: Shape,
    a_strides: Shape,
    b_shape: Shape,
    b_strides: Shape,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    arch: str | None,
) -> _Plan:
    given = a, b = View(tuple(a_shape), a_strides), View(tuple(b_shape), b_strides)
    context = f"Cannot multiply a of shape {a.shape} by b of shape {b.shape}"
    if not (a.shape and b.shape):
        raise InputError(f"{context}: each needs at least one dimension.")
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]  # nothing for a vector
    a = a if rows else _as_row(a)
    b = b if columns else View(*(entries[::-1] for entries in _as_row(b)))
    if a.shape[-1] != b.shape[-2]:
        raise InputError(f"{context}: the inner extents {a.shape[-1]} and {b.shape[-2]} differ.")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    if batch is None:
        raise InputError(f"{context}: their batch dimensions do not broadcast.")

    a, b = _folded(a, b, batch)
    folded = tuple(map(max, a.shape[:-2], b.shape[:-2]))
    patterns = [view.part(0, -2).pattern(folded) for view in (a, b)]
    shape = batch + rows + columns
    return _Plan(
        _program(*patterns, dtype, out_dtype, arch),
        None if a == given[0] else a,
        None if b == given[1] else b,
        None if shape == (*folded, a.shape[-2], b.shape[-1]) else shape,
    )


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
    sizes = zip(a_batch.shape, a_batch.strides, b_batch.strides, strict=True)
    kept = tuple(size if in_a or not in_b else 1 for size, in_a, in_b in sizes)
    return View(kept, a_batch.strides).followed_by(a), b_batch.collapsed().followed_by(b)


@functools.cache
def _program(
    a_batch: tuple[int | None, ...],
    b_batch: tuple[int | None, ...],
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    arch: str | None,
) -> Program:
    fusion = Fusion("matmul")
    a = fusion.input([*a_batch, None, None], dtype, "a")
    b = fusion.input([*b_batch, None, None], dtype, "b")
    product = ops.matmul(a, b).named("product")
    fusion.output(ops.cast(product, out_dtype).named("c"))
    return compile(fusion, arch=arch)
