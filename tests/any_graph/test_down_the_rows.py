"""Sums down the rows, as the gradients of biases and gains are."""

import pytest
import torch
from graphs import define
from support import assert_exact, integers, meta

import fuser

bf16, f32 = torch.bfloat16, torch.float32


def compiled(function, inputs, **options):
    return fuser.compile(define(function, inputs, symbolic=False), arch="sm_90a", **options)


def gated(o, gradient, x):
    y = gradient * o.relu(x)
    return y, o.sum(o.cast(y, f32), list(range(x.ndim - 1)))


@pytest.mark.parametrize("shape", [(8192, 4096), (200704, 96), (64, 784, 768)], ids=str)
def test_a_result_is_stored_and_summed_in_16_bytes_by_one_wave_of_blocks(shape):
    inputs = meta(*shape, dtype=bf16), meta(*shape, dtype=bf16)
    program = compiled(gated, inputs)
    ((planned,), (kernel,)) = program.plan(*inputs).kernels, program.kernels(*inputs)
    assert planned.config.vector == 8 and 1.75 * 132 < planned.blocks <= 2 * 132
    halves = [x for x in kernel.ptx.split() if ".global" in x and x.endswith("16")]
    assert not halves and kernel.spill_bytes == 0


@pytest.mark.parametrize(("shape", "split"), [((5, 131, 24), 3), ((2500, 3), 70)], ids=str)
def test_threads_share_the_gathering_of_any_number_of_parts(shape, split):
    inputs = integers(*shape), integers(*shape)
    plan = compiled(gated, inputs).plan(*inputs).with_kernel(0, split=split)
    y, total = compiled(gated, inputs, plan=plan)(*inputs)
    assert_exact(y, inputs[0] * inputs[1].relu())
    assert_exact(total, y.double().flatten(0, -2).sum(0).float())
