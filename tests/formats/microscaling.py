"""Operands with a scale for each short block, whose products are exact in float32."""

import torch

from fuser import ops

E4M3, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
KINDS = {"mxfp8": (E4M3, E8M0), "mxfp4": (FP4, E8M0), "nvfp4": (FP4, E4M3)}
BLOCKS = {E8M0: 32, E4M3: 16}


def quantised(kind, *shape):
    """The stored numbers, their scales, and what they stand for."""
    (dtype, scale_type), (*rows, depth) = KINDS[kind], shape
    codes = torch.randint(0, 16, shape, dtype=torch.uint8)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long() & 7]
    numbers = torch.where(codes < 8, sizes, -sizes)
    stored = (
        (codes[..., ::2] | codes[..., 1::2] << 4).view(FP4) if dtype is FP4 else numbers.to(E4M3)
    )
    scales = 2.0 ** torch.randint(-1, 2, (*rows, -(-depth // BLOCKS[scale_type])))
    each = scales.repeat_interleave(BLOCKS[scale_type], -1)[..., :depth]
    return stored, scales.to(scale_type), numbers * each


def spread(scales):
    each = scales.repeat_interleave(BLOCKS[scales.dtype], -1)
    return each.abs() if scales.dtype is E4M3 else each


def scaled(x, scales):
    return (ops.unpack(x) if x.dtype is FP4 else x) * spread(scales)


def linear(a, of_a, b, of_b):
    return ops.linear(scaled(a, of_a), scaled(b, of_b))
