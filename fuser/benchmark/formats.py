"""Contests in FP8, int8, float32 and 4-bit weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import fuser
from fuser import ops
from fuser.benchmark.contest import Contest, at_precision
from fuser.benchmark.setting import Setting

_BLOCK = 128
_FP8, _GREATEST = torch.float8_e4m3fn, 448


def scaled(setting: Setting, m: int, n: int, k: int, by: str) -> Contest:
    a, b = (setting.randn(rows, k).to(_FP8) for rows in (m, n))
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
    precisely = at_precision(precision)  # as a decorator, it is entered at every call
    return Contest(
        {"fuser": partial(precisely(fuser.matmul), a, b, arch=setting.arch)},
        {"cuBLAS": partial(precisely(torch.matmul), a, b)},
        lambda: a.double() @ b.double(),
        flop=2 * size**3,
        shows_errors=True,
    )


def _unpacked(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    values = torch.stack([packed & 15, packed >> 4], -1).view(*scales.shape, -1)
    return ((values.to(scales.dtype) - 8) * scales[..., None]).flatten(1)


def four_bits(setting: Setting, m: int, n: int, k: int) -> Contest:
    """The peer's weights were unpacked beforehand."""
    x, scales = setting.randn(m, k), setting.randn(n, k // _BLOCK)
    packed = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=x.device)
    weights = _unpacked(packed, scales)

    @fuser.fuse(arch=setting.arch)
    def layer(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, _unpacked(packed, scales))

    return Contest(
        {"fuser": partial(layer, x, packed, scales)},
        {"cuBLAS": partial(functional.linear, x, weights)},
        lambda: functional.linear(x.float(), weights.float()),
        flop=2 * m * n * k,
    )


def _attended(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """In float32, a head at a time. The heads that share their keys are the rows of one."""
    rows = q.reshape(*k.shape[:2], -1, q.shape[-1])
    heads = zip(*(x.flatten(0, 1) for x in (rows, k, v)), strict=True)
    scale = q.shape[-1] ** -0.5
    outs = [(a.float() @ b.float().T * scale).softmax(-1) @ c.float() for a, b, c in heads]
    return torch.stack(outs).view(q.shape)


def fp8_cache(setting: Setting, batch: int, keys: int) -> Contest:
    q = setting.randn(batch, 32, 1, 128)
    k, v = (setting.randn(batch, 8, keys, 128).to(_FP8) for _ in "kv")
    attend = partial(fuser.attention, q, enable_gqa=True, arch=setting.arch)
    return Contest(
        {"fuser": partial(attend, k, v)},
        {"fuser in 16 bits": partial(attend, k.to(q.dtype), v.to(q.dtype))},
        partial(_attended, q, k, v),
    )


def fp8_attention(setting: Setting, heads: int, length: int) -> Contest:
    """The values have a mean, or FP8's rounding of the weights would alone fail the check."""
    shape, dtype = (1, heads, length, 128), setting.dtype
    q, k, v = ((setting.randn(*shape) + mean).to(_FP8) for mean in (0, 0, 0.25))

    @fuser.fuse(arch=setting.arch)
    def attend(q: Any, k: Any, v: Any) -> Any:
        weights = (ops.linear(q, k) * q.shape[-1] ** -0.5).softmax(-1)
        return (ops.matmul((weights * _GREATEST).to(_FP8), v) / _GREATEST).to(dtype)

    wide = q.to(dtype), k.to(dtype), v.to(dtype)
    return Contest(
        {"fuser": partial(attend, q, k, v)},
        {"fuser in 16 bits": partial(fuser.attention, *wide, arch=setting.arch)},
        partial(_attended, q, k, v),
        flop=4 * q.numel() * length,
    )


def float32_attention(setting: Setting, shape: tuple[int, int, int, int]) -> Contest:
    q, k, v = (torch.randn(shape, device=setting.device) for _ in "qkv")
    return Contest(
        {"fuser": partial(fuser.attention, q, k, v, arch=setting.arch)},
        {"torch": partial(functional.scaled_dot_product_attention, q, k, v)},
        lambda: functional.scaled_dot_product_attention(q.double(), k.double(), v.double()),
        flop=4 * q.numel() * shape[2],
        shows_errors=True,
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
    **{
        f"formats/4-bit-{m}-rows": partial(four_bits, m=m, n=14336, k=4096)
        for m in (1, 16, 128, 4096)
    },
    "formats/fp8-cache": partial(fp8_cache, batch=32, keys=8192),
    "formats/fp8-attention": partial(fp8_attention, heads=16, length=16384),
    **{
        f"formats/float32-attention-{depth}": partial(float32_attention, shape=(2, 16, 2048, depth))
        for depth in (64, 128)
    },
}
