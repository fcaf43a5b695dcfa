"""The limits of docs/limits.md that only an absurd schedule meets."""

import pytest
import torch
from support import assert_exact, device_for, integers, meta

import fuser
from fuser import MmaMacro, MmaOptions, ParallelType, ops
from fuser.runtime import limits, nvrtc


@pytest.fixture
def before_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc, "build", lambda *_: pytest.fail("NVRTC was called"))


def chain(shape, length):
    """A chain of tensors that are not inlined, so that each thread keeps all of each."""
    fusion = fuser.Fusion()
    x = fusion.input(shape, torch.float32)
    for _ in range(length):
        x = x + 1
    fusion.output(x)
    x.axis(0).parallelize(ParallelType.Serial)
    return fusion


def test_a_product_that_is_laid_out_needs_its_mma(before_nvrtc):
    fusion = fuser.Fusion()
    a, b = (fusion.input([64, 16], torch.float16) for _ in "ab")
    fusion.output(c := ops.linear(a, b).named("c"))
    c.cache_before(name="sums").apply_mma_swizzle(MmaOptions(MmaMacro.Hopper_64_64_16))
    with pytest.raises(fuser.ScheduleError, match=r"sums is laid out.*Call configure_mma"):
        fuser.compile(fusion)


def test_unrolled_statements(before_nvrtc):
    fuser.compile(chain([512], 38))
    with pytest.raises(fuser.ScheduleError, match=r"20,\d+ statements.*may make 20,000.*inline"):
        fuser.compile(chain([512], 40))


def test_a_threads_own_memory(before_nvrtc):
    fuser.compile(chain([4096], 33))
    with pytest.raises(fuser.ScheduleError, match=r"keeps 540,672 bytes, and may keep 524,288"):
        fuser.compile(chain([4096], 34))


def test_workspace(before_nvrtc):
    x = torch.zeros((), device=device_for()).expand(2**17, 2**16)
    with pytest.raises(fuser.InputError, match=r"needs 32 GiB.*may have 16\. Inline"):
        fuser.compile(chain([None, None], 2))(x)


def test_parameters(before_nvrtc, monkeypatch):
    """Two pointers and an extent, against a limit that 2,000 inputs would take long to reach."""
    monkeypatch.setattr(limits, "MAX_PARAMETER_BYTES", 24)
    fuser.compile(chain([None], 1))
    monkeypatch.setattr(limits, "MAX_PARAMETER_BYTES", 19)
    with pytest.raises(fuser.ScheduleError, match=r"take 2[04] bytes.*may take 19.*unscheduled"):
        fuser.compile(chain([None], 1))


def test_loop_axes():
    (out,) = (fusion := chain([5], 1)).outputs
    for _ in range(63):
        out.split(-1, 1)
    with pytest.raises(fuser.ScheduleError, match=r"split add again.*64 loop axes"):
        out.split(0, 2)
    x = integers(5, dtype=torch.float32)
    assert_exact(fuser.compile(fusion)(x), x + 1)


def test_the_steps_behind_an_axis():
    (out,) = chain([None], 1).outputs
    for _ in range(127):
        out.reverse(0)
    with pytest.raises(fuser.ScheduleError, match=r"reverse add again.*at most 128 steps"):
        out.reverse(0)


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_views_in_a_row(is_scheduled):
    def program(count):
        fusion = fuser.Fusion()
        x = fusion.input([None, None], torch.float16, "x")
        for _ in range(count):
            x = ops.permute(x, [1, 0])
        fusion.output(out := x + 1)
        if is_scheduled:
            out.axis(0).parallelize(ParallelType.BIDx)
        return fuser.compile(fusion)

    assert len(program(100).kernels(meta(2, 3))) == 1
    with pytest.raises(fuser.DefinitionError, match="x goes through more than 100 views"):
        program(101)
