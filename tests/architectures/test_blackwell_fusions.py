"""sm_100a: gradients, segments, masks and reductions keep their issuing warps. On the emulator."""

import math

import pytest
import support
import torch
import torch.nn.functional as F

import fuser
from fuser import ops
from fuser.scheduler import mask_survey

ARCH = "sm_100a"
DEVICE = support.device_for(ARCH)


@pytest.fixture
def launched():
    with fuser.record() as kernels:
        yield kernels
    products = [kernel for kernel in kernels if "_mma" in kernel.cuda or "mma.sync" in kernel.cuda]
    assert products and all("Role: issuer" in kernel.cuda for kernel in products)
    assert not any(kernel.spill_bytes for kernel in kernels)


def normal(*shape):
    return support.random(*shape, device=DEVICE)


def assert_near(actual, expected, atol=3e-3):
    torch.testing.assert_close(actual.double(), expected.double(), atol=atol, rtol=3e-3)


def test_gradients_of_attention(launched):
    inputs = [normal(1, 1, 200, 64).requires_grad_() for _ in "qkv"]
    exact, seed = [x.detach().double().requires_grad_() for x in inputs], normal(1, 1, 200, 64)
    fuser.attention(*inputs, is_causal=True, arch=ARCH).backward(seed)
    F.scaled_dot_product_attention(*exact, is_causal=True).backward(seed.double())
    for ours, theirs in zip(inputs, exact, strict=True):
        assert_near(ours.grad, theirs.grad)


def test_experts_and_their_gradients(launched):
    """One has no rows, and the last rows have no expert."""
    x, w, seed = (support.integers(*s, device=DEVICE) for s in ((200, 72), (3, 72, 40), (200, 40)))
    ends = torch.tensor([70, 70, 190], dtype=torch.int32, device=DEVICE)
    exact = [each.float().requires_grad_() for each in (x, w)]
    layer = fuser.fuse(lambda *given: ops.grouped_matmul(*given).half(), arch=ARCH)
    (y := layer(x.requires_grad_(), w.requires_grad_(), ends)).backward(seed)
    pieces = exact[0][:70] @ exact[1][0], exact[0][70:190] @ exact[1][2], y.new_zeros(10, 40)
    (expected := torch.cat(pieces)).backward(seed.float())
    for ours, theirs in ((y, expected), (x.grad, exact[0].grad), (w.grad, exact[1].grad)):
        support.assert_exact(ours, theirs)


def test_packed_sequences(launched):
    q, k, v = (normal(170, 1, 64) for _ in "qkv")
    cuts = torch.tensor([0, 137, 137, 170], dtype=torch.int32, device=DEVICE)
    out = fuser.attention(q, k, v, is_causal=True, cu_seqlens_q=cuts, cu_seqlens_k=cuts, arch=ARCH)
    for rows in (slice(137), slice(137, 170)):
        own = (x[rows, 0].double() for x in (q, k, v))
        assert_near(out[rows, 0], F.scaled_dot_product_attention(*own, is_causal=True))


@pytest.mark.parametrize("is_additive", [False, True])
def test_a_mask_arrives_by_tma(is_additive, launched):
    q, k, v = (normal(1, 1, length, 64) for length in (136, 208, 208))
    mask = normal(136, 208) if is_additive else normal(136, 208) > 0
    exact = (x.double() if x.is_floating_point() else x for x in (q, k, v, mask))
    assert_near(fuser.attention(q, k, v, mask, arch=ARCH), F.scaled_dot_product_attention(*exact))
    assert "attn_mask_map" in launched[0].cuda


def test_a_mask_in_memory_lists_its_tiles(launched, monkeypatch):
    monkeypatch.setattr(mask_survey, "_saving", lambda work, call: math.inf)
    monkeypatch.setattr("fuser.scheduler.kernels._splits", lambda counter, recipe: ())
    q, k, v = (normal(1, 1, length, 64) for length in (136, 400, 400))
    mask = (normal(136, 400) > 0) & (torch.arange(400, device=DEVICE) < 256)
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask)
    v[..., 256:, :] = math.nan  # which a visit would show
    assert_near(fuser.attention(q, k, v, mask, arch=ARCH), expected)


def test_two_passes_over_a_tile_each_load_it(launched):
    x, w = support.integers(136, 64, device=DEVICE), support.integers(520, 64, device=DEVICE)
    with fuser.Fusion() as fusion:
        a, b = (fusion.input([None, None], torch.float16) for _ in "ab")
        fusion.output(ops.logsumexp(ops.linear(a, b) / 8, [1]))
    plan = fuser.compile(fusion, arch=ARCH).plan(
        support.meta(4096, 4096), support.meta(2**17, 4096)
    )
    expected = (x.double() @ w.double().T / 8).logsumexp(1)
    assert_near(fuser.compile(fusion, plan=plan)(x, w), expected, atol=1e-5)
    assert launched[0].cuda.count("tcgen05_ld_x32(&") == 2
