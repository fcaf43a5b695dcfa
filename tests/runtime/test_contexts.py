"""A launch on a real GPU goes where torch's own would."""

import pytest
import torch
from programs import matmul
from support import assert_exact, integers
from torch.cuda import green_contexts

import fuser


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["current", "by its stream"])
def test_a_green_context(way):
    program, a, b = fuser.compile(matmul()), integers(2048, 256), integers(256, 2048)
    program(a, b)
    torch.cuda.synchronize()
    green = green_contexts.GreenContext.create(num_sms=16, device_id=0)

    def after_a_wait():
        torch.cuda._sleep(50_000_000)  # a launch on any other stream would overtake this
        a.neg_()
        results = program(a, b), program(a[:9], b)  # the second is loaded here
        torch.cuda.current_stream().synchronize()
        return results

    if way == "current":
        green.set_context()
        try:
            whole, rows = after_a_wait()
        finally:
            green.pop_context()
    else:
        with torch.cuda.stream(green.Stream()):
            whole, rows = after_a_wait()
    assert_exact(whole, a.float() @ b.float())
    assert_exact(rows, whole[:9])
    assert_exact(program(a[:9], b), rows)
