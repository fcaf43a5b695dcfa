"""Python numbers as a tensor's type holds them."""

from __future__ import annotations

import math

import torch

from fuser.ir.index.expr import Range


def range_of(dtype: torch.dtype) -> Range:
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def nearest(number: float, dtype: torch.dtype) -> float:
    """Rounded to a floating type, with ties to even."""
    if number == 0 or not math.isfinite(number):
        return number
    info = torch.finfo(dtype)
    _, exponent = math.frexp(max(abs(number), info.smallest_normal))
    spacing = math.ldexp(info.eps, exponent - 1)
    size = round(abs(number) / spacing) * spacing
    return math.copysign(size if size <= info.max else math.inf, number)
