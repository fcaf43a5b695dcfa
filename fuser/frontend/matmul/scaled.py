"""A matmul whose operands are multiplied by scales. The compiler moves those out of the way."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from fuser.errors import InputError
from fuser.frontend.checks import check_tensor
from fuser.frontend.matmul.forward import result_shape
from fuser.ir.graph.gathering import gathered
from fuser.ir.graph.sources import counting
from fuser.language import ops
from fuser.language.handles import Fusion, Tensor, node_of, tensor_of
from fuser.runtime.program import Program, compile

_WHOLE = 0  # a block that covers its dimension


class _Operand(NamedTuple):
    dtype: torch.dtype
    extents: tuple[int | None, ...]  # 1 where it is broadcast
    blocks: tuple[int, ...] | None  # how many elements share a scale, along each dimension of that


def scaled_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor | None,
    scale_b: torch.Tensor | None,
    out_dtype: torch.dtype,
    arch: str | None,
) -> torch.Tensor:
    result_shape(tuple(a.shape), tuple(b.shape))
    program = _constant_program(
        _described("a", a, scale_a), _described("b", b, scale_b), out_dtype, arch
    )
    return program(a, b, *[scale for scale in (scale_a, scale_b) if scale is not None])


def _described(name: str, x: torch.Tensor, scale: torch.Tensor | None) -> _Operand:
    batch = [1 if size == 1 else None for size in x.shape[:-2]]
    extents = (*batch, *[None] * min(x.ndim, 2))
    if scale is None:
        return _Operand(x.dtype, extents, None)
    check_tensor(f"scale_{name}", scale, (torch.float32,))
    blocks = [
        _block(size, count) for size, count in zip(x.shape[::-1], scale.shape[::-1], strict=False)
    ]
    if scale.ndim not in (0, min(x.ndim, 2), x.ndim) or -1 in blocks:
        matrix = list(x.shape[-2:])
        raise InputError(
            f"scale_{name} has shape {list(scale.shape)}, which does not fit {name}'s "
            f"{list(x.shape)}. It needs no dimensions, or {name}'s. Along each, its extent is 1, "
            f"{name}'s, or the number of blocks of a power-of-two size: for blocks of 128, "
            f"{[-(-size // 128) for size in matrix]}."
        )
    return _Operand(x.dtype, extents, tuple(blocks[::-1]))


def _block(size: int, count: int) -> int:
    """The length of a block, if so many cover the size; else -1."""
    if count == 1:
        return _WHOLE
    block = 1
    while count and block * count < size:
        block *= 2
    return block if (size + block - 1) // block == count else -1


@torch.compiler.assume_constant_result
def _constant_program(
    a: _Operand, b: _Operand, out_dtype: torch.dtype, arch: str | None
) -> Program:
    return _program(a, b, out_dtype, arch)


@functools.cache
def _program(a: _Operand, b: _Operand, out_dtype: torch.dtype, arch: str | None) -> Program:
    fusion = Fusion("scaled_matmul")
    x, y = fusion.input(a.extents, a.dtype, "a"), fusion.input(b.extents, b.dtype, "b")
    product = ops.matmul(_scaled(x, "a", a.blocks), _scaled(y, "b", b.blocks)).named("product")
    fusion.output(ops.cast(product, out_dtype).named("c"))
    return compile(fusion, arch=arch)


def _scaled(x: Tensor, name: str, blocks: tuple[int, ...] | None) -> Tensor:
    wide = ops.cast(x, torch.float32)
    if blocks is None:
        return wide
    extents = [1 if block == _WHOLE else None for block in blocks]
    scale = x.fusion.input(extents, torch.float32, f"scale_{name}")
    for dim, block in enumerate(blocks, -len(blocks)):
        if block > 1:
            index = tensor_of(counting(node_of(x).graph, node_of(x).visible()[dim].extent)) // block
            place = dim + scale.ndim
            scale = tensor_of(gathered(node_of(scale), {place: node_of(index)}, place))
    return wide * scale
