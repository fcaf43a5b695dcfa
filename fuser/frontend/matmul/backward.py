"""The gradients of a matmul: two more, each summed over the batch that shared its operand."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.frontend.batches import View, fold, with_rank
from fuser.frontend.matmul.forward import multiply
from fuser.frontend.sums import rounded, summed_to


def matmul_backward(
    grad: torch.Tensor, a: torch.Tensor, b: torch.Tensor, wanted: Sequence[int], arch: str | None
) -> list[torch.Tensor]:
    """The contiguous gradient of a for each 0 in `wanted`, and of b for each 1."""
    shapes = a.shape, b.shape
    if b.ndim == 1:
        b, grad = b[:, None], grad[..., None]
    if a.ndim == 1:
        a, grad = a[None], grad[..., None, :]
    if grad.dtype is not a.dtype:  # tensor cores take two factors of one 16-bit type
        grad = rounded(grad, a.dtype, arch)
    products = (grad, b.mT, a.shape), (a.mT, grad, b.shape)
    return [_product(*products[place], arch).view(shapes[place]) for place in wanted]


def _product(x: torch.Tensor, y: torch.Tensor, shape: torch.Size, arch: str | None) -> torch.Tensor:
    """x @ y, summed to a shape."""
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    own_batch = with_rank(shape[:-2], len(batch))
    x, y = x.mT.expand(*batch, -1, -1), y.expand(*batch, -1, -1)
    for axis in reversed(range(len(batch))):
        if own_batch[axis] != batch[axis] and (deeper := _deeper(x, y, axis)):
            x, y = deeper
    needs_sum = x.shape[:-2] != own_batch
    dtype = torch.float32 if needs_sum else x.dtype
    return summed_to(multiply(x.mT, y, dtype, arch), shape, x.dtype, arch)


def _deeper(x: torch.Tensor, y: torch.Tensor, axis: int) -> list[torch.Tensor]:
    """Both with a batch dimension folded into their rows, if strides allow: one sum does both."""
    sizes = x.shape[axis], x.shape[-2]
    rows = fold([View(sizes, (t.stride(axis), t.stride(-2))) for t in (x, y)])
    if len(rows[0].shape) != 1:
        return []
    folded = []
    for t, ((size,), (stride,)) in zip((x, y), rows, strict=True):
        shape, strides = list(t.shape), list(t.stride())
        shape[axis], shape[-2], strides[-2] = 1, size, stride
        folded.append(t.as_strided(shape, strides))
    return folded
