"""One tile of scores that is summed along its rows and its columns, as in attention's gradients."""

import math
from dataclasses import replace

import pytest
import torch
from support import device_for
from torch.testing import assert_close

import fuser
from fuser import ops
from fuser.runtime import emulation
from fuser.scheduler import kernels

BF16 = torch.bfloat16


@pytest.fixture
def prefers_adding(monkeypatch):
    """At the emulator's sizes, as the planner does at real ones."""
    priced = kernels._priced

    def favouring(*arguments, **options):
        for choice in priced(*arguments, **options):
            yield replace(choice, us=0.0) if choice.recipe.addition else choice

    monkeypatch.setattr(kernels, "_priced", favouring)


def adds(launched):
    return [kernel for kernel in launched if "tma_add" in kernel.cuda]


def gradients(attend, *tensors):
    *leaves, grad_out = (x.detach().requires_grad_() for x in tensors)
    return torch.autograd.grad(attend(*leaves), leaves, grad_out.detach())


def written_out(q, k, v, visible=None, change=lambda s: s):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    s = change(q @ k.mT / math.sqrt(q.shape[-1]))
    i, j = (torch.arange(n, device=q.device) for n in s.shape[-2:])
    return (s.masked_fill(~visible(i[:, None], j), -math.inf) if visible else s).softmax(-1) @ v


def causal(i, j):
    return j <= i


VARIANTS = {  # head size, query heads, queries, keys, options, and the same written out
    "causal": (128, 1, 260, 260, {"is_causal": True}, {"visible": causal}),
    "unaligned": (64, 1, 131, 270, {}, {}),
    "grouped": (96, 2, 140, 140, {"is_causal": True, "enable_gqa": True}, {"visible": causal}),
    "capped band": (
        *(32, 1, 400, 400),
        {"mask_mod": lambda b, h, i, j: (j <= i) & (i < j + 70), "softcap": 2.0},
        {"visible": lambda i, j: (j <= i) & (i < j + 70), "change": lambda s: 2 * (s / 2).tanh()},
    ),
    "rising": (
        *(64, 1, 300, 300),
        {"mask_mod": lambda b, h, i, j: i <= j},
        {"visible": lambda i, j: i <= j},
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_attentions_gradients_in_five_products(variant, prefers_adding):
    size, heads, queries, keys, options, written = VARIANTS[variant]
    shapes = (heads, queries), (1, keys), (1, keys), (heads, queries)
    tensors = [torch.randn(1, *x, size).to(device_for("sm_90a"), BF16) for x in shapes]
    with fuser.record() as launched:
        found = gradients(lambda *x: fuser.attention(*x, arch="sm_90a", **options), *tensors)
    expected = gradients(lambda *x: written_out(*x, **written), *(x.double() for x in tensors))
    assert len(adds(launched)) == 1
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours.double(), theirs, rtol=2e-2, atol=2e-2)


def both_ways():
    fusion = fuser.Fusion()
    a, b, c, d = (fusion.input([None, 32], BF16, name) for name in "abcd")
    p = ops.cast(ops.relu(ops.linear(a, b)), BF16)
    fusion.output(ops.matmul(p, c))
    fusion.output(ops.relu(ops.matmul(ops.permute(p, [1, 0]), d)))
    return fusion


def test_any_such_fusion_has_the_same_bits_for_any_blocks(prefers_adding, monkeypatch):
    a, b, c, d = (torch.randn(n, 32).to(BF16) for n in (300, 400, 400, 300))
    p, runs = (a.float() @ b.float().T).relu().to(BF16).float(), []
    for blocks in (1, 4):
        monkeypatch.setattr(emulation, "_FEWEST_BLOCKS", blocks)
        with fuser.record() as launched:
            runs.append(fuser.compile(both_ways(), arch="sm_90a")(a, b, c, d))
        assert adds(launched)
    assert all(map(torch.equal, *runs))
    assert_close(runs[0], (p @ c.float(), (p.T @ d.float()).relu()), rtol=1e-2, atol=0.2)


def backward_plan(arch, size=128, change=lambda s: ops.softmax(s, -1), is_one_input=False):
    fusion = fuser.Fusion()
    inputs = [fusion.input([None, None, size], BF16) for _ in range(1 if is_one_input else 3)]
    q, k, v = inputs * 3 if is_one_input else inputs
    s = ops.linear(q, k)
    s = ops.where(ops.iota(s, -1) <= ops.iota(s, -2), s, -math.inf)
    fusion.output(ops.cast(ops.cast(change(s), BF16) @ v, BF16))
    meta = (torch.empty(64, 4096, size, dtype=BF16, device="meta").requires_grad_() for _ in inputs)
    return fuser.compile(fusion, arch=arch).backward_plan(*meta)


@pytest.mark.parametrize(
    ("arch", "options", "tiled"),
    [
        ("sm_90a", {}, 1),
        ("sm_90a", {"is_one_input": True}, 1),
        ("sm_90a", {"size": 256, "change": ops.sigmoid}, 3),
        ("sm_80", {"change": ops.sigmoid}, 2),
    ],
)
def test_no_plan_stores_the_scores(arch, options, tiled):
    plan = backward_plan(arch, **options)
    assert sum(kernel.config.tile is not None for kernel in plan.kernels) == tiled
    assert plan.scratch_bytes < 2**29  # they would take 2 GiB


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 96, 128])
def test_long_gradients_have_the_same_bits_on_every_run(size):
    tensors = [torch.randn(2, 8, 2048, size, device="cuda", dtype=BF16) for _ in range(4)]
    first, *later = (
        gradients(lambda *x: fuser.attention(*x, is_causal=True), *tensors) for _ in range(5)
    )
    expected = gradients(lambda *x: written_out(*x, causal), *(x.float() for x in tensors))
    assert all(all(map(torch.equal, first, again)) for again in later)
    assert_close([x.float() for x in first], expected, rtol=3e-2, atol=3e-2)
