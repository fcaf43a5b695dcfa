"""A matmul whose operands are multiplied by scales. The compiler moves those out of the way."""

from __future__ import annotations

import functools

import torch

from fuser.errors import InputError
from fuser.frontend.batches import Pattern, pattern_of
from fuser.frontend.dispatch import run_by_dynamo
from fuser.frontend.matmul.forward import result_shape
from fuser.ir.graph.dtypes import FLOAT4_PAIR
from fuser.ir.graph.gathering import gathered
from fuser.ir.graph.sources import counting
from fuser.language import ops
from fuser.language.handles import Fusion, Tensor, node_of, tensor_of
from fuser.runtime.dispatch import call_operator
from fuser.runtime.program import Program, compile, text_of

_WHOLE = 0  # a block that covers its dimension
NO_BLOCK = -1

# Plain tuples, which Dynamo can pass as constants.
_Scale = tuple[torch.dtype, tuple[int, ...]]  # with its block's length along each dimension
_Operand = tuple[torch.dtype, Pattern, _Scale | None]


def scaled_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    out_dtype: torch.dtype,
    arch: str | None,
    scale_a: torch.Tensor | None,
    scale_b: torch.Tensor | None,
) -> torch.Tensor:
    result_shape(tuple(a.shape), tuple(b.shape))
    operands = _described("a", a, scale_a, -1), _described("b", b, scale_b, max(b.ndim - 2, 0))
    inputs = [x for x in (a, b, scale_a, scale_b) if x is not None]
    if torch.compiler.is_dynamo_compiling():
        return call_operator(_definition(*operands, out_dtype, arch), inputs)
    return _program(*operands, out_dtype, arch)(*inputs)


def _described(name: str, x: torch.Tensor, scale: torch.Tensor | None, depth: int) -> _Operand:
    shape = list(x.shape)
    extents = (*pattern_of(shape[:-2]), *[None] * len(shape[-2:]))
    if scale is None:
        return x.dtype, extents, None
    if x.dtype is FLOAT4_PAIR:  # blocks count numbers
        shape[depth] *= 2
    blocks = [block_of(*pair) for pair in zip(shape[::-1], scale.shape[::-1], strict=False)]
    if scale.ndim not in (0, len(shape[-2:]), len(shape)) or NO_BLOCK in blocks:
        raise InputError(
            f"scale_{name} has shape {list(scale.shape)}, which does not fit {name}'s {shape}. It "
            f"needs no dimensions, or {name}'s. Along each, its extent is 1, {name}'s, or the "
            "number of blocks of a power-of-two size: for blocks of 128, "
            f"{[-(-size // 128) for size in shape[-2:]]}."
        )
    return x.dtype, extents, (scale.dtype, tuple(blocks[::-1]))


def block_of(size: int, count: int) -> int:
    """The length of a block, if so many cover the size."""
    if count == 1:
        return _WHOLE
    block = 1
    while count and block * count < size:
        block *= 2
    return block if (size + block - 1) // block == count else NO_BLOCK


@run_by_dynamo
def _definition(a: _Operand, b: _Operand, out_dtype: torch.dtype, arch: str | None) -> str:
    return text_of(_program(a, b, out_dtype, arch))


@functools.cache
def _program(a: _Operand, b: _Operand, out_dtype: torch.dtype, arch: str | None) -> Program:
    fusion = Fusion("scaled_matmul")
    x, y = (fusion.input(shape, dtype, name) for name, (dtype, shape, _) in (("a", a), ("b", b)))
    if x.dtype is FLOAT4_PAIR:
        x, y = ops.unpack(x), ops.unpack(y, max(y.ndim - 2, 0))
    product = ops.matmul(_scaled(x, "a", a), _scaled(y, "b", b)).named("product")
    fusion.output(ops.cast(product, out_dtype).named("c"))
    return compile(fusion, arch=arch)


def _scaled(x: Tensor, name: str, operand: _Operand) -> Tensor:
    wide, (dtype, _, described) = ops.cast(x, torch.float32), operand
    if described is None:
        return wide
    scale_type, blocks = described
    extents = [1 if block == _WHOLE else None for block in blocks]
    scale = x.fusion.input(extents, scale_type, f"scale_{name}")
    for dim, block in enumerate(blocks, -len(blocks)):
        if block > 1:
            index = tensor_of(counting(node_of(x).graph, node_of(x).visible()[dim].extent)) // block
            place = dim + scale.ndim
            scale = tensor_of(gathered(node_of(scale), {place: node_of(index)}, place))
    is_nvfp4 = (dtype, scale_type) == (FLOAT4_PAIR, torch.float8_e4m3fn)
    return wide * (ops.abs(scale) if is_nvfp4 else scale)  # that format's scales have no sign
