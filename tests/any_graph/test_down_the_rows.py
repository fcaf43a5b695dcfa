"""Sums down the rows, as the gradients of biases and gains are."""

import pytest
import torch
from graphs import check, define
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


def norm_backward(o, gradient, x, gain, scale):
    """The gain's gradient keeps the dimensions that the gain has."""
    rows = [dim for dim in range(x.ndim - 1) if gain.ndim == 1 or gain.shape[dim] == 1]
    normed, scaled = x * scale, gradient * gain
    along = o.sum(scaled * normed, -1, keepdim=True)
    dx = scale * (scaled - o.sum(scaled, -1, keepdim=True) - normed * along)
    return o.sum(gradient * normed, rows) * 2, dx, o.sum(gradient, rows, keepdim=True)


def norm_inputs(make, shape, gain):
    return make(*shape, dtype=f32), make(*shape), make(*gain), make(*shape[:-1], 1, dtype=f32)


@pytest.mark.parametrize(
    ("shape", "gain"),
    [((8192, 4096), (4096,)), ((448, 448, 128), (128,)), ((32, 256, 1152), (32, 1, 1152))],
    ids=str,
)
def test_a_norms_backward_pass_reads_its_rows_once(shape, gain):
    inputs = norm_inputs(meta, shape, gain)
    program = compiled(norm_backward, inputs)
    plan, kernels = program.plan(*inputs), program.kernels(*inputs)
    assert ["cp_async<16>" in kernel.cuda for kernel in kernels] == [True, False, False]
    assert plan.scratch_bytes < inputs[0].numel() and not any(x.spill_bytes for x in kernels)


@pytest.mark.parametrize(
    ("shape", "gain", "symbolic", "arch"),
    [
        ((37, 1160), (1160,), False, "sm_90a"),
        ((5, 131, 24), (24,), True, "sm_90a"),
        ((3, 35, 200), (3, 1, 200), True, "sm_80"),
        ((1, 141, 67), (67,), False, "sm_90a"),
        ((70, 264), (264,), True, "sm_75"),
    ],
    ids=str,
)
def test_sums_along_the_rows_and_down_them_in_one_pass(shape, gain, symbolic, arch, monkeypatch):
    monkeypatch.setattr("fuser.scheduler.outlines.AS_IT_STANDS", 0)  # as it wins for large inputs
    inputs = norm_inputs(integers, shape, gain)
    kernels = check(norm_backward, *inputs, symbolic=symbolic, arch=arch, exact=True)
    assert kernels[0].name.endswith("_split") and len(kernels) == 3
