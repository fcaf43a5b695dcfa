"""The gradient of a broadcast: a sum over what was repeated."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from fuser.frontend.batches import with_rank
from fuser.language import ops
from fuser.language.handles import Fusion
from fuser.runtime.program import Program, compile


def summed_to(
    x: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, arch: str | None
) -> torch.Tensor:
    """Sum a contiguous tensor, in float32, to a shape that broadcasts to its own."""
    rank = max(x.ndim, len(shape))
    summed: list[bool] = []  # of each run of dimensions that are all summed, or all kept
    sizes: list[int] = []
    for whole, kept in zip(with_rank(x.shape, rank), with_rank(shape, rank), strict=True):
        if whole == 1:
            continue
        is_summed = kept == 1
        if summed and summed[-1] == is_summed:
            sizes[-1] *= whole
        else:
            summed.append(is_summed)
            sizes.append(whole)
    if any(summed):
        return _summing(tuple(summed), x.dtype, dtype, arch)(x.view(sizes)).view(shape)
    return (x if x.dtype is dtype else rounded(x.view(-1), dtype, arch)).view(shape)


def rounded(x: torch.Tensor, dtype: torch.dtype, arch: str | None) -> torch.Tensor:
    return _summing((False,) * x.ndim, x.dtype, dtype, arch)(x)


@functools.cache
def _summing(
    summed: tuple[bool, ...], dtype: torch.dtype, out_dtype: torch.dtype, arch: str | None
) -> Program:
    fusion = Fusion("grad_sum" if any(summed) else "grad_cast")
    x = ops.cast(fusion.input([None] * len(summed), dtype, "parts"), torch.float32)
    if any(summed):
        x = ops.sum(x, [axis for axis, is_summed in enumerate(summed) if is_summed])
    fusion.output(ops.cast(x, out_dtype).named("total"))
    return compile(fusion, arch=arch)
