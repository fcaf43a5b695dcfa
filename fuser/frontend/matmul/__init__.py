"""fuser.matmul: check the arguments here, then write the fusion and call it in `forward`.

A call that a tracer must follow gets there through `operators`.
"""

from __future__ import annotations

import torch

from fuser.arch.targets import target_named
from fuser.errors import InputError
from fuser.frontend.checks import check_tensor
from fuser.frontend.dispatch import (
    as_autocast,
    is_distributed,
    is_plain_eager,
    needs_gradient,
    needs_operator,
)
from fuser.frontend.matmul.forward import matrix_programs, multiply, multiply_for_autograd
from fuser.frontend.matmul.operators import matmul_operator
from fuser.ir.graph.dtypes import FLOAT_TYPES, HALF_TYPES
from fuser.runtime.program import run_directly


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    arch: str | None = None,
) -> torch.Tensor:
    """`torch.matmul` for float16 or bfloat16, summed in float32 and rounded once to `out_dtype`."""
    if is_plain_eager():
        try:  # two matrices need no views, and their program checks them
            is_trained = (a.requires_grad or b.requires_grad) and torch.is_grad_enabled()
            if a.ndim == b.ndim == 2 and not is_trained:
                result_dtype = a.dtype if out_dtype is None else out_dtype
                return run_directly(matrix_programs[a.dtype, result_dtype, arch], (a, b))
        except (AttributeError, KeyError, TypeError, InputError):
            pass  # a first call, or a mistake that is better worded below
    else:
        a, b = as_autocast(a), as_autocast(b)

    _check(a, b, out_dtype, arch)
    out_dtype = out_dtype or a.dtype
    if is_distributed(a, b):
        from fuser.frontend.sharding import MatmulShards  # DTensor takes a second to import

        shards = MatmulShards(a, b)
        return shards.joined(matmul(**shards.local_operands(), out_dtype=out_dtype, arch=arch))
    is_trained = needs_gradient(a, b)
    if needs_operator(a, b):
        return matmul_operator(a, b, out_dtype, arch)
    return (multiply_for_autograd if is_trained else multiply)(a, b, out_dtype, arch)


def _check(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None, arch: str | None
) -> None:
    check_tensor("a", a, HALF_TYPES)
    check_tensor("b", b, (a.dtype,))
    if out_dtype is not None and out_dtype not in FLOAT_TYPES:
        raise InputError(f"out_dtype must be float16, bfloat16 or float32, not {out_dtype!r}.")
    if arch is not None:
        target_named(arch)
