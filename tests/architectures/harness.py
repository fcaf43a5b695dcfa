"""Running a case: the architecture guard, the real cubin, and the comparison with torch."""

import pytest
import support
import torch
from architectures.steps import DIMENSIONS, operand_shapes

import fuser
from fuser import MmaLayout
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
