"""The operators fuser::matmul and fuser::scaled_matmul."""

from __future__ import annotations

import torch
from torch.library import register_fake

from fuser.frontend.matmul.forward import multiply, multiply_for_autograd, result_shape
from fuser.frontend.matmul.scaled import scaled_matmul
from fuser.frontend.operators import as_own, define_operator, train_by


@define_operator("matmul", "(Tensor a, Tensor b, ScalarType out_dtype, str? arch) -> Tensor")
def matmul_operator(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, arch: str | None
) -> torch.Tensor:
    return as_own(multiply(a, b, out_dtype, arch))


scaled_operator = define_operator(
    "scaled_matmul",
    "(Tensor a, Tensor b, ScalarType out_dtype, str? arch, Tensor? scale_a, Tensor? scale_b) "
    "-> Tensor",
)(scaled_matmul)


def _empty_result(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype, *_: object) -> torch.Tensor:
    return a.new_empty(result_shape(tuple(a.shape), tuple(b.shape))[1], dtype=dtype)


for operator, trained in (
    (matmul_operator, multiply_for_autograd),
    (scaled_operator, scaled_matmul),
):
    register_fake(operator)(_empty_result)
    train_by(operator, trained)
