"""Reductions over all pairs of points, and others whose terms are far more than their inputs."""

import math

import pytest
import torch
from support import assert_exact, integers, meta, random

import fuser
from fuser.ir.algebra import pairs

f32 = torch.float32


def distances(x, y):
    return (x[:, None] - y).square().sum(-1)


LAYERS = {
    "nearest": lambda x, y: distances(x, y).amin(1),
    "both ways": lambda x, y: distances(x, y).amin(0).sum() + distances(x, y).amin(1).sum(),
    "forces": lambda x, y: ((x[:, None] - y) * (distances(x, y)[..., None] + 1) ** -1.5).sum(1),
    "all": lambda x, y: (distances(x, y) - 3).abs().sum(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_both_passes_are_right(name, monkeypatch):
    monkeypatch.setattr(pairs, "_MANY_PAIRS", 1000)
    inputs = [random(count, 3, dtype=f32).requires_grad_() for count in (70, 45)]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    ours, exact = fuser.fuse(LAYERS[name])(*inputs), LAYERS[name](*wide)
    seed = random(*exact.shape, dtype=f32)
    found = ours, *torch.autograd.grad(ours, inputs, seed)
    for result, right in zip(found, (exact, *torch.autograd.grad(exact, wide, seed)), strict=True):
        torch.testing.assert_close(result, right.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_nothing_is_stored_for_each_pair(name):
    plan = fuser.fuse(LAYERS[name], arch="sm_90a").plan(*[meta(16384, 3, dtype=f32)] * 2)
    assert plan.scratch_bytes < 4 << 20 and plan.kernels[0].blocks >= 128


STRIDED = {
    "a column": lambda x: x[:, 1].sum(),
    "two columns": lambda x: (x[:, 0] * x[:, 2]).amax(),
    "positions alone": lambda x: (torch.arange(x.shape[0], device=x.device) % 3).sum() + x[0, 0],
}


@pytest.mark.parametrize("name", STRIDED)
def test_a_reduction_without_neighbours_in_memory_fills_the_gpu(name):
    fused, x = fuser.fuse(STRIDED[name], arch="sm_90a"), integers(3001, 4, dtype=f32)
    assert max(kernel.blocks for kernel in fused.plan(meta(1 << 24, 4, dtype=f32)).kernels) >= 128
    assert_exact(fused(x), STRIDED[name](x))


@pytest.mark.parametrize("exponent", [-4, -2.5, -1.5, -1, -0.5, 0.5, 1, 1.5, 3.5, 4.0])
def test_small_powers_need_no_call(exponent):
    x = random(16, dtype=f32).exp()
    x[:8] = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -2.0, 1e-8, 1e8])
    with fuser.record() as launched:
        result = fuser.fuse(lambda x: x**exponent)(x)
    torch.testing.assert_close(result, x**exponent, equal_nan=True, atol=0, rtol=2e-6)
    assert "powf" not in launched[0].cuda


def test_the_gradient_of_a_half_power_is_0_at_0():
    x = integers(8, dtype=f32).abs().index_fill_(0, integers(1, limit=0).long(), 0).requires_grad_()
    (found,) = torch.autograd.grad(fuser.fuse(lambda x: x**1.5)(x).sum(), x)
    torch.testing.assert_close(found, 1.5 * x.sqrt())
