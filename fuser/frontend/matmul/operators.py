"""The operator fuser::matmul."""

from __future__ import annotations

import torch
from torch.library import register_fake

from fuser.frontend.matmul.forward import multiply, multiply_for_autograd, result_shape
from fuser.frontend.operators import as_own, define_operator, train_by


@define_operator("matmul", "(Tensor a, Tensor b, ScalarType out_dtype, str? arch) -> Tensor")
def matmul_operator(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, arch: str | None
) -> torch.Tensor:
    return as_own(multiply(a, b, out_dtype, arch))


@register_fake(matmul_operator)
def _(a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, arch: str | None) -> torch.Tensor:
    return a.new_empty(result_shape(tuple(a.shape), tuple(b.shape))[1], dtype=out_dtype)


train_by(matmul_operator, multiply_for_autograd)
