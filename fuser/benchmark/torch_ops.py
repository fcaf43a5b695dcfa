"""`fuser.ops` as torch spells it, so that one function defines a layer for both."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.nn import functional

Tensor = torch.Tensor

abs, clamp, where, eq, ne = torch.abs, torch.clamp, torch.where, torch.eq, torch.ne
exp, exp2, log, log1p, sqrt = torch.exp, torch.exp2, torch.log, torch.log1p, torch.sqrt
rsqrt, sin, cos, tanh, sigmoid = torch.rsqrt, torch.sin, torch.cos, torch.tanh, torch.sigmoid
relu, silu, linear, permute = torch.relu, functional.silu, functional.linear, torch.permute
sum, max, mean, view = torch.sum, torch.amax, torch.mean, torch.reshape
softmax, logsumexp = torch.softmax, torch.logsumexp


def cast(t: Tensor, dtype: torch.dtype) -> Tensor:
    return t.to(dtype)


def gelu(t: Tensor, approximate: str = "none") -> Tensor:
    return functional.gelu(t, approximate=approximate)


def rms_norm(t: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    return functional.rms_norm(t, t.shape[-1:], weight, eps)


def layer_norm(t: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    return functional.layer_norm(t, t.shape[-1:], weight, bias)


def slice(t: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return t.narrow(axis, start, stop - start)


def gather(t: Tensor, indices: Sequence[Tensor]) -> Tensor:
    return t[tuple(indices)]


def iota(t: Tensor, axis: int) -> Tensor:
    shape = [1] * t.ndim
    shape[axis] = t.shape[axis]
    return torch.arange(t.shape[axis], device=t.device).view(shape)
