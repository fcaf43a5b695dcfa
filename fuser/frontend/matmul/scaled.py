"""A matmul whose operands are multiplied by scales. The compiler moves those out of the way."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from fuser.errors import InputError
from fuser.frontend.batches import Shape, pattern_of
from fuser.frontend.matmul.forward import result_shape
from fuser.ir.graph.dtypes import FLOAT4_PAIR
from fuser.ir.graph.gathering import gathered
from fuser.ir.graph.sources import counting
from fuser.language import ops
from fuser.language.handles import Fusion, Tensor, node_of, tensor_of
from fuser.runtime.program import Program, compile

_WHOLE = 0  # a block that covers its dimension
NO_BLOCK = -1


class _Operand(NamedTuple):
    dtype: torch.dtype
    extents: tuple[int | None, ...]  # 1 where it is broadcast
    blocks: tuple[int, ...] | None  # how many elements share a scale, along each dimension of that
    scale_type: torch.dtype | None


def scaled_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    out_dtype: torch.dtype,
    arch: str | None,
    scale_a: torch.Tensor | None,
    scale_b: torch.Tensor | None,
) -> torch.Tensor:
    given = a, b, scale_a, scale_b
    shapes = (None if x is None else x.shape for x in given)
    types = tuple(None if x is None else x.dtype for x in given)
    program = _program_for(types, out_dtype, arch, *shapes)
    return program(*(x for x in given if x is not None))


@functools.lru_cache(maxsize=1024)
def _program_for(
    types: tuple[Any, ...],
    out_dtype: torch.dtype,
    arch: str | None,
    a: Shape,
    b: Shape,
    scale_a: Shape | None,
    scale_b: Shape | None,
) -> Program:
    result_shape(tuple(a), tuple(b))
    if types[0] is FLOAT4_PAIR:  # blocks count numbers
        depth = max(len(b) - 2, 0)
        a, b = (*a[:-1], 2 * a[-1]), (*b[:depth], 2 * b[depth], *b[depth + 1 :])
    operands = _described("a", a, scale_a, *types[::2]), _described("b", b, scale_b, *types[1::2])
    return _program(*operands, out_dtype, arch)


def _described(
    name: str, shape: Shape, scale: Shape | None, dtype: torch.dtype, scale_type: torch.dtype | None
) -> _Operand:
    extents = (*pattern_of(shape[:-2]), *[None] * len(shape[-2:]))
    if scale is None:
        return _Operand(dtype, extents, None, None)
    blocks = [block_of(*pair) for pair in zip(shape[::-1], scale[::-1], strict=False)]
    if len(scale) not in (0, len(shape[-2:]), len(shape)) or NO_BLOCK in blocks:
        raise InputError(
            f"scale_{name} has shape {list(scale)}, which does not fit {name}'s {list(shape)}. It "
            f"needs no dimensions, or {name}'s. Along each, its extent is 1, {name}'s, or the "
            "number of blocks of a power-of-two size: for blocks of 128, "
            f"{[-(-size // 128) for size in shape[-2:]]}."
        )
    return _Operand(dtype, extents, tuple(blocks[::-1]), scale_type)


def block_of(size: int, count: int) -> int:
    """The length of a block, if so many cover the size."""
    if count == 1:
        return _WHOLE
    block = 1
    while count and block * count < size:
        block *= 2
    return block if (size + block - 1) // block == count else NO_BLOCK


@functools.cache
def _program(a: _Operand, b: _Operand, out_dtype: torch.dtype, arch: str | None) -> Program:
    fusion = Fusion("scaled_matmul")
    x, y = fusion.input(a.extents, a.dtype, "a"), fusion.input(b.extents, b.dtype, "b")
    if a.dtype is FLOAT4_PAIR:
        x, y = ops.unpack(x), ops.unpack(y, max(y.ndim - 2, 0))
    product = ops.matmul(_scaled(x, "a", a), _scaled(y, "b", b)).named("product")
    fusion.output(ops.cast(product, out_dtype).named("c"))
    return compile(fusion, arch=arch)


def _scaled(x: Tensor, name: str, operand: _Operand) -> Tensor:
    wide, blocks = ops.cast(x, torch.float32), operand.blocks
    if blocks is None or operand.scale_type is None:
        return wide
    extents = [1 if block == _WHOLE else None for block in blocks]
    scale = x.fusion.input(extents, operand.scale_type, f"scale_{name}")
    for dim, block in enumerate(blocks, -len(blocks)):
        if block > 1:
            index = tensor_of(counting(node_of(x).graph, node_of(x).visible()[dim].extent)) // block
            place = dim + scale.ndim
            scale = tensor_of(gathered(node_of(scale), {place: node_of(index)}, place))
    is_nvfp4 = (operand.dtype, operand.scale_type) == (FLOAT4_PAIR, torch.float8_e4m3fn)
    return wide * (ops.abs(scale) if is_nvfp4 else scale)  # that format's scales have no sign
