"""Correct tensor-core schedules, with the slips that someone editing them might make."""

import math
import re

import support
import torch
from architectures import ampere_schedules, volta_schedules
from architectures.steps import DIMENSIONS, matmul_fusion, operand_shapes, pick
from scheduling.random_schedules import Case

import fuser
from fuser import MmaLayout, MmaMacro, ops
from fuser.language.handles import graph_of
from fuser.scheduler import (
    GemmTile,
    MatmulParams,
    MatMulTileOptions,
    MmaBuilder,
    schedule_attention,
    schedule_matmul,
)

_WARP_MACROS = ["Volta_16_16_4", *(f"{x}_16_{n}_16" for x in ("Turing", "Ampere") for n in (8, 16))]
_GROUP_MACROS = {"Hopper_64": "sm_90a", "Blackwell_64": "sm_100a", "Blackwell_128": "sm_100a"}
_ALIKE = [
    ["TIDx", "TIDy", "TIDz", "BIDx", "Unroll", "Serial"],
    ["Persistent", "Queue", "BIDx"],
    ["LdMatrix", "LdMatrixTranspose"],
    ["Tma", "CpAsync"],
    ["Shared", "Local"],
    ["TT", "TN", "NT", "NN"],
]


def _slip(rng, calls):
    """Drop a call, move it, or change one of its numbers or names."""
    call = calls.pop(place := rng.randrange(len(calls)))
    numbers = list(re.finditer(r"(?<=[( {])-?\d+", call))
    names = [(f, group) for group in _ALIKE for n in group if (f := re.search(rf"\b{n}\b", call))]
    match rng.choice(["drop", "move", "number", "number", "name", "name"]):
        case "move":
            calls.insert(rng.randrange(len(calls)), call)
        case "name" if names:
            found, group = rng.choice(names)
            calls.insert(place, f"{call[: found.start()]}{rng.choice(group)}{call[found.end() :]}")
        case "number" | "name" if numbers:
            found = rng.choice(numbers)
            old = int(found.group())
            new = rng.choice([old - 1, old + 1, old * 2, old // 2])
            calls.insert(place, f"{call[: found.start()]}{new}{call[found.end() :]}")


def _with_slips(rng, scheduled):
    calls = list(map(str, graph_of(scheduled).calls))
    for _ in range(rng.choice([0, 1, 1, 1, 2])):
        _slip(rng, calls)
    return calls


def _operands(rng, layout, most=9):
    shapes = operand_shapes(layout, *(8 * rng.randint(1, most) for _ in range(3)))
    a, b = (support.integers(*shape, device="cpu") for shape in shapes)
    product = torch.einsum("{1},{2}->mn".format(*DIMENSIONS[layout]), a.double(), b.double())
    return [a, b], (product,)


def matmul_case(rng):
    """schedule_matmul, with random tiles and options."""
    layout = rng.choice(list(MmaLayout))
    macro = MmaMacro[rng.choice(_WARP_MACROS)]
    warp = GemmTile(*(max(size, 8) * rng.choice([1, 1, 2, 3]) for size in macro.shape))
    block = GemmTile(warp.m * rng.choice([1, 2]), warp.n * rng.choice([1, 2]), warp.k)
    builder = MmaBuilder(macro, MatMulTileOptions(block, warp, GemmTile(*macro.shape)))
    params = MatmulParams(builder.layout(layout), None, *(rng.random() < 0.5 for _ in range(3)))
    if params.async_gmem_load_operands:
        params.smem_double_buffer_stage = rng.randint(1, 4)
    scheduled = matmul_fusion(layout)
    schedule_matmul(*pick(scheduled, "c a b"), params)
    return Case(matmul_fusion(layout), _with_slips(rng, scheduled), *_operands(rng, layout))


def group_matmul_case(rng):
    """schedule_matmul with a macro that reads shared memory."""
    layout, (family, arch) = rng.choice(list(MmaLayout)), rng.choice([*_GROUP_MACROS.items()])
    builder = MmaBuilder(MmaMacro[f"{family}_{rng.choice([16, 48, 64])}_16"]).layout(layout)
    flags = "async_gmem_load_operands double_buffer_smem_write persistent use_smem_epilogue"
    params = MatmulParams(builder, **{flag: rng.random() < 0.6 for flag in flags.split()})
    scheduled = matmul_fusion(layout)
    schedule_matmul(*pick(scheduled, "c a b"), params)
    calls = _with_slips(rng, scheduled)
    return Case(matmul_fusion(layout), calls, *_operands(rng, layout, most=18), arch)


def hand_written_case(rng):
    schedules = [
        ampere_schedules.with_cp_async,
        ampere_schedules.swizzled_and_double_buffered,
        volta_schedules.split_k_across_warps,
        volta_schedules.split_k_across_blocks,
    ]
    calls = _with_slips(rng, rng.choice(schedules)())
    return Case(matmul_fusion(), calls, *_operands(rng, MmaLayout.TN, most=18))


def automatic_case(rng):
    """The automatic schedule of a product or of causal attention, on any generation."""
    arch = rng.choice(["sm_75", "sm_80", "sm_90a", "sm_90a", "sm_90a", "sm_100a"])
    fusion, tolerance = fuser.Fusion(), 0
    if rng.random() < 0.5:
        inputs, expected = _operands(rng, MmaLayout.TT, most=40)
        a, b = (fusion.input([None, None], torch.float16) for _ in inputs)
        fusion.output(ops.cast(a @ b, torch.float16))
    else:
        inputs = [support.integers(2, 150, 64, device="cpu") for _ in range(3)]
        q, k, v = (fusion.input([None, None, 64], torch.float16) for _ in inputs)
        scores = q @ ops.permute(k, [0, 2, 1]) * 0.125
        scores = ops.where(ops.iota(scores, 2) <= ops.iota(scores, 1), scores, -math.inf)
        fusion.output(ops.cast(ops.softmax(scores, -1), torch.float16) @ v)
        attend = torch.nn.functional.scaled_dot_product_attention
        expected = (attend(*(x.double() for x in inputs), is_causal=True),)
        tolerance = 3 * 2**-10  # values of up to 3, under weights that are rounded to float16
    scheduled = fusion.copy()
    schedule_attention(scheduled, *inputs, arch=arch)
    return Case(fusion, _with_slips(rng, scheduled), inputs, expected, arch, tolerance)
