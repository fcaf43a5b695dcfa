"""fuser.matmul: check the arguments here, then write the fusion and call it in `forward`.

A call that a tracer must follow gets there through `operators`.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from fuser.arch.targets import target_named
from fuser.errors import InputError
from fuser.frontend.checks import check_tensor
from fuser.frontend.dispatch import as_autocast, is_distributed, is_plain_eager, needs_gradient
from fuser.frontend.matmul.forward import multiply, multiply_for_autograd
from fuser.frontend.matmul.operators import matmul_operator
from fuser.frontend.matmul.scaled import scaled_matmul
from fuser.frontend.shortcuts import repeated
from fuser.frontend.steering import reachable, steered
from fuser.ir.graph.dtypes import E8M0, FACTOR_TYPES, FLOAT4_PAIR, FLOAT8_TYPES, FLOAT_TYPES
from fuser.runtime.dispatch import is_watched
from fuser.runtime.plans import Plan


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    arch: str | None = None,
    out: Any = None,
    plan: Plan | None = None,
    autotune: bool = False,
) -> torch.Tensor:
    """`torch.matmul`, summed in float32 (int32 for int8) and rounded once to `out_dtype`.

    Each operand is first multiplied by its scale: one for the tensor, or for each of its
    rows, columns or blocks.
    """
    call = partial(_multiply, a, b, scale_a, scale_b, out_dtype, arch)
    if out is not None or plan is not None or autotune:
        call = partial(steered, call, out, plan, autotune)
    if not is_plain_eager():
        return call()
    tensors = [a, b]
    if scale_a is not None or scale_b is not None:
        tensors += [scale for scale in (scale_a, scale_b) if scale is not None]
    return repeated(call, [matmul, scale_a is None, out_dtype, arch, plan, autotune], tensors, out)


reachable(matmul)


def _multiply(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor | None,
    scale_b: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    arch: str | None,
) -> torch.Tensor:
    if scale_a is not None or scale_b is not None or getattr(a, "dtype", None) is FLOAT4_PAIR:
        check_factors(a, b, arch)
        for name, scale in (("scale_a", scale_a), ("scale_b", scale_b)):
            if scale is not None:
                check_tensor(name, scale, (torch.float32, E8M0, torch.float8_e4m3fn))
        return scaled_matmul(a, b, result_type(a, out_dtype, True), arch, scale_a, scale_b)
    if not is_plain_eager():
        a, b = as_autocast(a), as_autocast(b)
    check_factors(a, b, arch)
    out_dtype = result_type(a, out_dtype, False)
    if is_distributed(a, b):
        from fuser.frontend.sharding import MatmulShards  # DTensor takes a second to import

        shards = MatmulShards(a, b)
        return shards.joined(matmul(**shards.local_operands(), out_dtype=out_dtype, arch=arch))
    is_trained = needs_gradient(a, b)
    if is_watched():
        return matmul_operator(a, b, out_dtype, arch)
    return (multiply_for_autograd if is_trained else multiply)(a, b, out_dtype, arch)


def result_type(a: torch.Tensor, asked: torch.dtype | None, is_scaled: bool) -> torch.dtype:
    is_whole = a.dtype is torch.int8 and not is_scaled
    if asked is None:
        return torch.int32 if is_whole else a.dtype if a.dtype in FLOAT_TYPES else torch.bfloat16
    if asked not in (*FLOAT_TYPES, *FLOAT8_TYPES) and not (is_whole and asked is torch.int32):
        others = "FP8 or int32" if is_whole else "or FP8"
        raise InputError(f"out_dtype must be float16, bfloat16, float32, {others}, not {asked!r}.")
    return asked


def check_factors(a: torch.Tensor, b: torch.Tensor, arch: str | None) -> None:
    check_tensor("a", a, (*FACTOR_TYPES, FLOAT4_PAIR))
    check_tensor("b", b, FLOAT8_TYPES if a.dtype in FLOAT8_TYPES else (a.dtype,))
    if arch is not None:
        target_named(arch)
