"""A correct matmul of each generation, and the same with each barrier, wait and fence deleted."""

import numpy as np
import pytest

from emulator.harness import KERNELS, Mapped, integers, product, run
from fuser.errors import EmulationError


def ampere(source, **options):
    a, b, c = integers(70, 56), integers(56, 24), np.zeros((70, 24), np.float32)
    run(source, a, b, c, 70, 24, 56, arch="sm_80", grid=(2, 2), block=128, **options)
    return c, product(a, b)


def hopper(source, **options):
    a, b, c = integers(100, 88), integers(12, 88), np.zeros((100, 12), np.float32)
    maps = Mapped(a, [16, 64], 32), Mapped(b, [16, 8], 32), Mapped(c, [8, 64])
    run(source, *maps, 88, arch="sm_90a", grid=(2, 2), block=160, **options)
    return c, product(a, b.T)


def blackwell(source, **options):
    a, b, c = integers(128, 48), integers(16, 48), np.zeros((128, 16), np.float32)
    run(source, a, b, c, 48, arch="sm_100a", block=160, **options)
    return c, product(a, b.T)


GENERATIONS = ampere, hopper, blackwell


def lines_of(generation):
    return (KERNELS / f"{generation.__name__}.cu").read_text().splitlines()


def deletions():
    for generation in GENERATIONS:
        for index, line in enumerate(lines_of(generation)):
            if fault := line.partition("// else: ")[2]:
                yield pytest.param(
                    generation, index, fault, id=f"{generation.__name__}:{index + 1}"
                )


@pytest.mark.parametrize("generation", GENERATIONS)
def test_the_whole_kernel_is_exact(generation):
    np.testing.assert_array_equal(*generation("\n".join(lines_of(generation))))


@pytest.mark.parametrize(("generation", "index", "fault"), list(deletions()))
def test_each_deletion_is_caught(generation, index, fault):
    lines = lines_of(generation)
    lines[index] = ""
    with pytest.raises(EmulationError, match=fault):
        generation("\n".join(lines))


@pytest.mark.parametrize(
    ("generation", "deleted", "check"),
    [
        (ampere, "__syncwarp();", "race"),
        (ampere, "cp.async.wait_group", "wait"),
        (hopper, "wgmma.fence", "wgmma-fence"),
        (hopper, "fence_proxy();", "proxy-fence"),
        (blackwell, "fence_after();", "tcgen05-fence"),
    ],
)
def test_a_waived_check_lets_the_kernel_through(generation, deleted, check):
    lines = [line for line in lines_of(generation) if not (deleted in line and "else:" in line)]
    np.testing.assert_array_equal(*generation("\n".join(lines), waive=[check]))
