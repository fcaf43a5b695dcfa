"""The gradients of a matmul: two more, each summed over the batch that shared its operand."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.frontend.batches import View, fold
from fuser.frontend.matmul import multiply
from fuser.frontend.sums import summed_to, summing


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
        grad = summing((False,) * grad.ndim, grad.dtype, a.dtype, arch)(grad)
    products = (grad, b.mT, a.shape), (a.mT, grad, b.shape)
    return [_product(*products[place], arch).view(shapes[place]) for place in wanted]


def _product(x: torch.Tensor, y: torch.Tensor, shape: torch.Size, arch: str | None) -> torch.Tensor:
    """x @ y, summed to a shape."""
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    own = ((1,) * len(batch) + shape)[len(shape) - 2 : -2]
    x, y = x.mT.expand(*batch, -1, -1), y.expand(*batch, -1, -1)
    for axis in reversed(range(len(batch))):
        if own[axis] != batch[axis] and (deeper := _deeper(x, y, axis)):
            x, y = deeper
    dtype = x.dtype if x.shape[:-2] == own else torch.float32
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
