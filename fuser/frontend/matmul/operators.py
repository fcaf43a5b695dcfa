"""The operators fuser::matmul and fuser::matmul_backward."""

from __future__ import annotations

from typing import Any

import torch
from torch.library import register_autograd, register_fake

from fuser.frontend.matmul.backward import matmul_backward
from fuser.frontend.matmul.forward import multiply
from fuser.frontend.operators import as_own, define_operator, refuse_second_derivative


@define_operator("matmul", "(Tensor a, Tensor b, ScalarType out_dtype, str? arch) -> Tensor")
def matmul_operator(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, arch: str | None
) -> torch.Tensor:
    return as_own(multiply(a, b, out_dtype, arch))


@register_fake(matmul_operator)
def _(a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, arch: str | None) -> torch.Tensor:
    return a.new_empty(torch.matmul(a, b).shape, dtype=out_dtype)


_backward = define_operator(
    "matmul_backward", "(Tensor grad, Tensor a, Tensor b, int[] wanted, str? arch) -> Tensor[]"
)(matmul_backward)


@register_fake(_backward)
def _(
    grad: torch.Tensor, a: torch.Tensor, b: torch.Tensor, wanted: list[int], arch: str | None
) -> list[torch.Tensor]:
    return [a.new_empty((a, b)[place].shape) for place in wanted]


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, b, _, ctx.arch = inputs
    ctx.save_for_backward(a, b)


def _differentiate(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    wanted = [place for place in (0, 1) if ctx.needs_input_grad[place]]
    found = dict(zip(wanted, _backward(grad, *ctx.saved_tensors, wanted, ctx.arch), strict=True))
    return found.get(0), found.get(1), None, None


register_autograd(matmul_operator, _differentiate, setup_context=_save_factors)
register_autograd(_backward, refuse_second_derivative)
