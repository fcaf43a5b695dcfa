"""A peer: `a @ b.T` in Triton, held to mma.sync. Its tile must divide the contiguous operands."""

import os
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl


@triton.jit
def _linear(  # type: ignore[no-untyped-def]
    a, b, c, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    """The grid is a tile's row within a band, its column, and the band."""
    rows = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    left = a + rows[:, None] * k + tl.arange(0, DEPTH)[None, :]
    right = b + columns[None, :] * k + tl.arange(0, DEPTH)[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(k // DEPTH):
        sums = tl.dot(tl.load(left), tl.load(right), sums)
        left += DEPTH
        right += DEPTH
    tl.store(c + rows[:, None] * n + columns[None, :], sums.to(c.dtype.element_ty))


def linear(
    a: torch.Tensor, b: torch.Tensor, tile: tuple[int, int, int], warps: int, stages: int
) -> tuple[torch.Tensor, Any]:
    """The result, and the compiled kernel. Triton counts its registers as one more stage."""
    (m, k), n, band = a.shape, len(b), 8
    c, grid = a.new_empty(m, n), (band, n // tile[1], m // tile[0] // band)
    with mock.patch.dict(os.environ, DISABLE_MMA_V3="1"):
        return c, _linear[grid](a, b, c, n, k, *tile, num_warps=warps, num_stages=stages + 1)
