"""Hand schedules of FP8, int8 and float32 products."""

import pytest
import support
import torch
from architectures.group_schedules import tiled_matmul
from architectures.harness import run
from architectures.steps import DIMENSIONS, by_schedule_matmul, operand_shapes

import fuser
from fuser import MmaLayout, MmaMacro

E4M3, E5M2, INT8, FLOAT = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.float32


def check(fusion, arch, dtype, instruction, layout=MmaLayout.TN):
    shapes = operand_shapes(layout, 72, 24, 144 // dtype.itemsize)
    a, b = (support.integers(*shape, dtype=dtype, device="cpu") for shape in shapes)
    expected = torch.einsum("{1},{2}->mn".format(*DIMENSIONS[layout]), a.double(), b.double())
    support.assert_exact(run(fusion, arch, [a, b], [instruction]), expected)


@pytest.mark.parametrize(
    ("macro", "arch", "dtype", "layout", "instruction"),
    [
        (MmaMacro.Ampere_16_8_32, "sm_80", INT8, MmaLayout.TN, "s32.s8.s8.s32"),
        (MmaMacro.Ada_16_16_32, "sm_89", E5M2, MmaLayout.TT, "f32.e5m2.e5m2.f32"),
        (MmaMacro.Ampere_16_8_8, "sm_80", FLOAT, MmaLayout.NT, "cvt.rna.tf32"),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_warps(macro, arch, dtype, layout, instruction):
    check(by_schedule_matmul(macro, layout, dtype), arch, dtype, instruction, layout)


@pytest.mark.parametrize(
    ("macro", "arch", "dtype", "instruction"),
    [
        (MmaMacro.Hopper_64_32_32, "sm_90a", E4M3, "m64n32k32.f32.e4m3.e4m3"),
        (MmaMacro.Hopper_64_32_32, "sm_90a", INT8, "m64n32k32.s32.s8.s8"),
        (MmaMacro.Hopper_64_32_8, "sm_90a", FLOAT, "m64n32k8.f32.tf32.tf32"),
        (MmaMacro.Blackwell_128_32_32, "sm_100a", E4M3, "kind::f8f6f4"),
        (MmaMacro.Blackwell_128_32_8, "sm_100a", FLOAT, "kind::tf32"),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_from_shared_memory(macro, arch, dtype, instruction):
    check(tiled_matmul(macro, dtype=dtype), arch, dtype, instruction)


@pytest.mark.parametrize(
    ("layout", "arch", "words"),
    [
        (MmaLayout.TT, "sm_90a", "with K last unless they have 16 bits"),
        (MmaLayout.TN, "sm_100a", "sm_100a has no Hopper_64_128_32"),
    ],
)
def test_refusals(layout, arch, words):
    program = fuser.compile(tiled_matmul(MmaMacro.Hopper_64_128_32, layout, dtype=E4M3), arch=arch)
    with pytest.raises(fuser.ScheduleError, match=words):
        program.kernels(*[support.meta(128, 128, dtype=E4M3)] * 2)
