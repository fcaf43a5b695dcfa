"""Contests of products in FP8, int8 and float32."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

import fuser
from fuser.benchmark.contest import Contest
from fuser.benchmark.setting import Setting

_BLOCK = 128


def scaled(setting: Setting, m: int, n: int, k: int, by: str) -> Contest:
    a, b = (setting.randn(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    b, steps = b.T, k // _BLOCK
    shapes = {
        "tensor": [(1, 1), (1, 1)],
        "rows": [(1, m), (n, 1)],
        "blocks": [(steps, m), (n // _BLOCK, steps)],
    }
    of_a, of_b = (torch.rand(shape, device=setting.device).T + 0.5 for shape in shapes[by])
    if by != "blocks":  # cuBLAS wants only those with their first dimension fastest
        of_a, of_b = (x.flatten().view(x.shape) for x in (of_a, of_b))

    def widened(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        for dim in (0, 1):
            scale = scale.repeat_interleave(x.shape[dim] // scale.shape[dim], dim)
        return x.float() * scale

    ours = partial(fuser.matmul, scale_a=of_a, scale_b=of_b, arch=setting.arch)
    return Contest(
        {"fuser": lambda: ours(a, b, out_dtype=setting.dtype)},
        {"cuBLAS": lambda: torch._scaled_mm(a, b, of_a, of_b, out_dtype=setting.dtype)},
        lambda: widened(a, of_a) @ widened(b, of_b),
        flop=2 * m * n * k,
    )


def int8(setting: Setting, size: int) -> Contest:
    a, b = ((setting.randn(size, size) * 20).to(torch.int8) for _ in "ab")
    return Contest(
        {"fuser": lambda: fuser.matmul(a, b.T, arch=setting.arch)},
        {"cuBLAS": lambda: torch._int_mm(a, b.T)},
        lambda: a.float() @ b.float().T,
        flop=2 * size**3,
    )


def float32(setting: Setting, size: int, precision: str, layout: str) -> Contest:
    a, b = (torch.randn(size, size, device=setting.device) for _ in "ab")
    b = b.T if layout == "TN" else b

    def at_precision(multiply: Callable[..., torch.Tensor]) -> torch.Tensor:
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(precision)
        try:
            return multiply(a, b)
        finally:
            torch.set_float32_matmul_precision(before)

    return Contest(
        {"fuser": partial(at_precision, partial(fuser.matmul, arch=setting.arch))},
        {"cuBLAS": partial(at_precision, torch.matmul)},
        lambda: a @ b,
        flop=2 * size**3,
    )


ROWS: dict[str, Callable[[Setting], Contest]] = {
    **{
        f"formats/fp8-{m}x{n}x{k}-{by}": partial(scaled, m=m, n=n, k=k, by=by)
        for m, n, k in ((4096, 4096, 4096), (8192, 8192, 8192), (16, 14336, 4096))
        for by in ("tensor", "rows", "blocks")
    },
    "formats/int8": partial(int8, size=4096),
    **{
        f"formats/float32-{precision}-{layout}": partial(
            float32, size=4096, precision=precision, layout=layout
        )
        for precision in ("high", "highest")
        for layout in ("TN", "TT")
    },
}
