"""fuser.grouped_matmul: a fusion of that one operation."""

from __future__ import annotations

import functools

import torch

from fuser.errors import InputError
from fuser.frontend.checks import check_tensor
from fuser.frontend.dispatch import as_autocast, run_by_dynamo
from fuser.frontend.matmul import check_factors, result_type
from fuser.frontend.steering import reachable
from fuser.language import ops
from fuser.language.handles import Fusion
from fuser.runtime.dispatch import call_operator
from fuser.runtime.program import Program, compile, text_of


def grouped_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    ends: torch.Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    arch: str | None = None,
) -> torch.Tensor:
    """Rows `ends[g - 1]` up to `ends[g]` of `a` times `b[g]`. Rows after the last end give 0.

    Only the device reads `ends`, and it clamps those that fall or exceed the rows.
    """
    a, b = as_autocast(a), as_autocast(b)
    check_factors(a, b, arch)
    check_tensor("ends", ends, (torch.int32, torch.int64))
    if (a.ndim, b.ndim, ends.ndim) != (2, 3, 1) or b.shape[:2] != (len(ends), a.shape[1]):
        raise InputError(
            f"grouped_matmul takes a [M, K], b [G, K, N] and ends [G], not {list(a.shape)}, "
            f"{list(b.shape)} and {list(ends.shape)}."
        )
    types = a.dtype, b.dtype, ends.dtype, result_type(a, out_dtype, False)
    if torch.compiler.is_dynamo_compiling():
        return call_operator(_definition(types, arch), (a, b, ends))
    return _program(types, arch)(a, b, ends)


reachable(grouped_matmul)


@run_by_dynamo
def _definition(types: tuple[torch.dtype, ...], arch: str | None) -> str:
    return text_of(_program(types, arch))


@functools.cache
def _program(types: tuple[torch.dtype, ...], arch: str | None) -> Program:
    fusion = Fusion("grouped_matmul")
    a, b, ends = map(fusion.input, ([None] * 2, [None] * 3, [None]), types, ("a", "b", "ends"))
    fusion.output(ops.cast(ops.grouped_matmul(a, b, ends), types[-1]).named("c"))
    return compile(fusion, arch=arch)
