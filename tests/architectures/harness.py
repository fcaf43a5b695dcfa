"""Running a case: the architecture guard, the real cubin, and the comparison with torch."""

import re
from itertools import groupby
from unittest import mock

import pytest
import support
import torch
from architectures.steps import DIMENSIONS, operand_shapes

import fuser
from fuser import MmaLayout, emulator
from fuser.runtime import nvrtc

ALL_LAYOUTS = pytest.mark.parametrize("layout", list(MmaLayout), ids=lambda layout: layout.name)


def run(fusion, arch, inputs, instructions=()):
    """The result, from the GPU if it has the instructions of `arch` and else from the emulator.

    The kernel must contain each of `instructions`, and build to a cubin for `arch` itself.
    """
    program = fuser.compile(fusion, arch=arch)
    (kernel,) = program.kernels(*(x.to("meta") for x in inputs))
    for instruction in instructions:
        assert instruction in kernel.cuda
    assert kernel.built_for == arch
    if arch != "sm_70" or nvrtc.can_build(arch):  # NVRTC 13 dropped it
        assert kernel.cubin.startswith(b"\x7fELF")
    return program(*(x.to(support.device_for(arch)) for x in inputs)).cpu()


def cuda_of(fusion, arch, layout):
    shapes = operand_shapes(layout, 512, 512, 512)
    (kernel,) = fuser.compile(fusion, arch=arch).kernels(*(support.meta(*x) for x in shapes))
    return kernel.cuda


def order_in_a_step(cuda, **patterns):
    """The names of what the loop over K does, once for each run of the same."""
    step = cuda[cuda.rindex("for (int step") :]
    found = re.finditer("|".join(f"(?P<{name}>{x})" for name, x in patterns.items()), step)
    return " ".join(name for name, _ in groupby(match.lastgroup for match in found))


def fetches_ahead(cuda):
    """Whether fragments go to one half of their registers while MMAs read the other."""
    order = order_in_a_step(
        cuda, next=r"\(\(\w \+ 1\) & 1\) \*", mma=r"mma_m\w+\([^;]*\[(?:\(\w & 1\)|\w) \*"
    )
    return order == "next mma"


def bank_conflicts(fusion, arch, layout, size):
    """As the emulator counts them, on any machine."""
    reports, launch = [], emulator.launch
    with mock.patch.object(emulator, "launch", lambda *a, **k: reports.append(launch(*a, **k))):
        fuser.compile(fusion, arch=arch)(*halves(*operand_shapes(layout, *size)))
    (report,) = reports
    return report.bank_conflicts


def check_large_loads(narrow, wide, arch, layout):
    """A macro of 16 columns loads B as it does A, four matrices at once."""
    assert "ldmatrix.sync.aligned.m8n8.x2" in cuda_of(narrow, arch, layout)
    loads = set(re.findall(r"ldmatrix\.sync\.aligned\.m8n8\.(x\d)", cuda_of(wide, arch, layout)))
    assert loads == {"x4"}


def halves(*shapes, dtype=torch.float16):
    return [support.random(*shape, dtype=dtype, device="cpu") for shape in shapes]


def assert_close(actual, expected, atol, rtol=None):
    """`expected` is float64, so that none of the tolerance goes to its own rounding."""
    assert actual.dtype is torch.float32
    torch.testing.assert_close(actual.double(), expected, atol=atol, rtol=rtol or atol)


def check_matmul(
    fusion, arch, layout, size, instructions=(), atol=1e-4, rtol=None, dtype=torch.float16
):
    """`size` is (M, N, K)."""
    a, b = halves(*operand_shapes(layout, *size), dtype=dtype)
    expected = torch.einsum("{1},{2}->mn".format(*DIMENSIONS[layout]), a.double(), b.double())
    assert_close(run(fusion, arch, [a, b], instructions), expected, atol, rtol)
