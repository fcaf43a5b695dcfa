"""The gradient of a broadcast: a sum over what was repeated."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import torch

from fuser.language import ops
from fuser.language.handles import Fusion
from fuser.runtime.program import Program, compile


def summed_to(
    x: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, arch: str | None
) -> torch.Tensor:
    """Sum a contiguous tensor, in float32, to a shape that broadcasts to its own."""
    aligned = itertools.zip_longest(reversed(x.shape), reversed(shape), fillvalue=1)
    pairs = [(whole, kept) for whole, kept in aligned if whole != 1][::-1]
    runs = [
        (is_summed, math.prod(whole for whole, _ in run))
        for is_summed, run in itertools.groupby(pairs, lambda pair: pair[1] == 1)
    ]
    summed, sizes = zip(*runs or [(False, 1)], strict=True)
    if any(summed) or x.dtype is not dtype:
        x = summing(summed, x.dtype, dtype, arch)(x.view(sizes))
    return x.view(shape)


@functools.cache
def summing(
    summed: tuple[bool, ...], dtype: torch.dtype, out_dtype: torch.dtype, arch: str | None
) -> Program:
    fusion = Fusion("grad_sum" if any(summed) else "grad_cast")
    x = ops.cast(fusion.input([None] * len(summed), dtype, "parts"), torch.float32)
    if any(summed):
        x = ops.sum(x, [axis for axis, is_summed in enumerate(summed) if is_summed])
    fusion.output(ops.cast(x, out_dtype).named("total"))
    return compile(fusion, arch=arch)
