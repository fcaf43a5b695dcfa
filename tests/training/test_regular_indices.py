"""Flips, rolls, pads and repeats have gradients that need no atomic additions."""

import os
import random

import pytest
import support
import torch
from interpreter import evaluate
from torch.nn import functional

import fuser
from fuser.ir.algebra.simplifying import simplified
from fuser.ir.graph.operations import is_scatter
from fuser.language.handles import graph_of

SEEDS = range(*map(int, os.environ.get("GRADIENT_SEEDS", "0 40").split()))


def a_step(draw):
    dim, number = draw.randrange(3), draw.randint(2, 3)
    sides = [0] * (4 - 2 * dim) + [draw.randint(0, 3), draw.randint(-1, 2)]
    shift, counts = draw.randint(-9, 9), [number if d == dim else 1 for d in range(3)]
    return draw.choice([
        lambda x: x.flip(dim),
        lambda x: torch.roll(x, shift, dim),
        lambda x: functional.pad(x, sides),
        lambda x: x.repeat_interleave(number, dim),
        lambda x: x.repeat(counts),
        lambda x: x * torch.roll(x, 1, dim) + x,
        lambda x: x * x.sum(dim, keepdim=True),
        lambda x: (x[..., None] * x[..., None, :]).flatten(2)[..., : 2 * x.shape[2]],
        lambda x: x.mT,
        lambda x: (x.mT * 2).reshape(x.shape),
    ])  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
def test_chains_of_them_are_right_in_both_passes(seed):
    draw = random.Random(seed)
    steps = [a_step(draw) for _ in range(draw.randint(1, 4))]

    def chain(x):
        for step in steps:
            x = step(x)
        return x * x

    x = support.random(*(draw.randint(3, 7) for _ in range(3)), dtype=torch.float32, device="cpu")
    fusion = fuser.Fusion()
    extents = [None if seed % 3 == 0 else size for size in x.shape]
    fusion.output(fuser.fuse(chain)(fusion.input(extents, x.dtype)))
    forward, backward = (
        simplified(graph_of(each)) for each in fuser.grad(fusion, x.requires_grad_())
    )
    assert not any(map(is_scatter, backward.live.order))
    exact = chain(wide := x.detach().double().requires_grad_())
    given = torch.randn(exact.shape)
    with torch.no_grad():
        results = evaluate(forward, [x], rounds=False)
        (found,) = evaluate(backward, [x, *results, given], rounds=False)
    torch.testing.assert_close(results[-1], exact)
    torch.testing.assert_close(found, *torch.autograd.grad(exact, wide, given))


def by_basis_functions(x, centres):
    return (x[..., None] - centres).square().flatten(-2) * 2


LAYERS = {
    "flipped": lambda x, w: (x.flip(0) * w).flip(1),
    "rolled": lambda x, w: torch.roll(x * w, (5, -3), (0, 1)),
    "upsampled": lambda x, w: (x * w).repeat_interleave(2, 0).repeat_interleave(3, 1),
    "tiled": lambda x, w: x * w[:8].repeat(5),
    "viewed": lambda x, w: by_basis_functions(x, w) + w.sum(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_nothing_is_added_atomically(name):
    inputs = support.integers(20, 40), support.integers(40)
    wide = [x.double().requires_grad_() for x in inputs]
    inputs = [x.float().requires_grad_() for x in inputs]
    fusion = fuser.Fusion()
    fusion.output(fuser.fuse(LAYERS[name])(*(fusion.input(x.shape, x.dtype) for x in inputs)))
    assert not any(map(is_scatter, graph_of(fuser.grad(fusion, *inputs)[1]).live.order))

    exact = LAYERS[name](*wide)
    seed = support.integers(*exact.shape, dtype=torch.float32)
    found = torch.autograd.grad(fuser.compile(fusion)(*inputs), inputs, seed)
    for ours, right in zip(found, torch.autograd.grad(exact, wide, seed), strict=True):
        support.assert_exact(ours, right)


def causal_convolution(x, w):
    padded, length = functional.pad(x, (0, 0, 3, 0)), x.shape[1]
    return functional.silu(sum(padded[:, n : n + length] * w[n] for n in range(4)))


def stencil(x, w):
    padded, (height, width, _) = functional.pad(x, (0, 0, 1, 1, 1, 1)), x.shape
    taps = (padded[n // 3 :, n % 3 :][:height, :width] * w[n] for n in range(9))
    return functional.gelu(sum(taps))


def test_a_stencil_s_gradients():
    inputs = [support.random(*x, dtype=torch.float32).requires_grad_() for x in [(5, 6, 8), (9, 8)]]
    seed = support.random(5, 6, 8, dtype=torch.float32)
    found, right = (
        torch.autograd.grad(f(*inputs), inputs, seed) for f in (fuser.fuse(stencil), stencil)
    )
    torch.testing.assert_close(found, right, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "taps", "copies"),
    [(causal_convolution, [4], 1), (stencil, [9], 1), (LAYERS["flipped"], [], 0)],
)
def test_the_shifts_of_a_gradient_share_what_is_stored(function, taps, copies):
    x, w = (support.meta(*shape, 1024).requires_grad_() for shape in ([128, 256], taps))
    plan = fuser.fuse(function, arch="sm_90a").backward_plan(x, w)
    assert plan.scratch_bytes < (copies + 0.1) * 4 * x.numel()


def log_probabilities(x, w, targets):
    return functional.linear(x, w).float().log_softmax(-1).gather(1, targets[:, None])


def test_a_pick_from_each_row_of_a_softmax_joins_the_row_s_gradient():
    x, w = (support.random(rows, 32).mul_(0.3).requires_grad_() for rows in (40, 24))
    targets, seed = torch.randint(24, [40], device=x.device), support.random(40, 1).float()
    with fuser.record() as launched:
        found = torch.autograd.grad(fuser.fuse(log_probabilities)(x, w, targets), [x, w], seed)
    right = torch.autograd.grad(log_probabilities(x.float(), w.float(), targets), [x, w], seed)
    torch.testing.assert_close(found, right, rtol=2e-3, atol=2e-3)
    assert not any("red.global" in kernel.ptx or "atom." in kernel.ptx for kernel in launched)
