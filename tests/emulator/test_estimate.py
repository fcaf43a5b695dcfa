"""A call that the emulator accepts stays near its estimate, so it ends, and soon."""

import math

import pytest
import torch
from support import assert_exact, integers

import fuser
from fuser import ops
from fuser.runtime import emulation


def unaligned(*shape):
    return integers(math.prod(shape) + 1, device="cpu")[1:].view(shape)


def on_one_thread(tensor):
    tensor.split(0, 1)
    return tensor


CASES = {
    "serial copy": (lambda x, y: on_one_thread(x + y), "sm_80"),
    "serial sum": (lambda x, y: on_one_thread(ops.sum(x * y, 1)), "sm_80"),
    "serial functions": (lambda x, y: on_one_thread(ops.pow(ops.sin(x), y) % 0.3), "sm_80"),
    "transposed sum": (lambda x, y: ops.sum(x * y, 0), "sm_80"),
    **{arch: (ops.linear, arch) for arch in ("sm_75", "sm_80", "sm_90a", "sm_100a")},
}


@pytest.mark.parametrize("case", CASES)
def test_a_launch_takes_at_most_twice_its_estimate(case, monkeypatch):
    monkeypatch.setattr(emulation, "_MARGIN", 2)
    monkeypatch.setattr(fuser.emulator, "STEP_BUDGET", 0)
    define, arch = CASES[case]
    fusion = fuser.Fusion()
    fusion.output(define(*(fusion.input([None, None], torch.float16) for _ in "xy")))
    with fuser.record() as launched:
        fuser.compile(fusion, arch=arch)(unaligned(70, 3).T, unaligned(3, 70))
    assert launched


def test_an_awkward_product_runs_or_is_refused_before_it_starts():
    a, b = unaligned(4112, 100).T, unaligned(3, 4112).T
    fusion = fuser.Fusion()
    fusion.output(ops.matmul(*(fusion.input([None, None], torch.float16) for _ in "ab")))
    try:
        assert_exact(fuser.compile(fusion)(a, b), a.float() @ b.float())
    except fuser.EmulationError as error:
        assert "whose limit is" in str(error)
