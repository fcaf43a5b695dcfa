"""A second product that is wider than an accumulator: blocks own parts of its width."""

import pytest
import support
import torch
from torch.nn import functional

import fuser
from fuser import ops
from fuser.scheduler import schedule_attention


def attention(depth, width, is_latent=False, is_causal=False):
    """Gives the output, and a value of each row, which lacks the width."""
    fusion = fuser.Fusion()
    q, k = (fusion.input([None, None, depth], torch.float16, name) for name in "qk")
    if is_latent:
        v = ops.slice(k, 2, 0, width)
    else:
        v = fusion.input([None, None, width], torch.float16, "v")
    s = ops.linear(q, k) * depth**-0.5
    if is_causal:
        s = ops.where(ops.iota(s, 2) <= ops.iota(s, 1), s, -torch.inf)
    fusion.output(ops.cast(ops.cast(ops.softmax(s, -1), torch.float16) @ v, torch.float16))
    fusion.output(ops.logsumexp(s, -1))
    return fusion


def check(results, q, k, v, is_causal=False):
    s = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    if is_causal:
        s = s.masked_fill(torch.ones_like(s).triu(1).bool(), -torch.inf)
    torch.testing.assert_close(results[0].float(), s.softmax(-1) @ v.float(), atol=3e-3, rtol=3e-3)
    torch.testing.assert_close(results[1], s.logsumexp(-1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("arch", "depth", "width", "is_causal"),
    [
        ("sm_90a", 264, 320, False),
        ("sm_90a", 32, 520, True),
        ("sm_80", 40, 300, True),
        ("sm_100a", 32, 320, False),
    ],
)
def test_one_kernel_computes_a_wide_head(arch, depth, width, is_causal):
    device = support.device_for(arch)
    shapes = (1, 70, depth), (1, 140, depth), (1, 140, width)
    inputs = [support.random(*shape, device=device) for shape in shapes]
    fusion = attention(depth, width, is_causal=is_causal)
    schedule_attention(fusion, *inputs, arch=arch)
    check(fuser.compile(fusion, arch=arch)(*inputs), *inputs, is_causal)


def test_latent_attention_is_split_along_its_keys():
    device = support.device_for("sm_90a")
    q, k = (support.random(1, length, 576, device=device) for length in (16, 520))
    program = fuser.compile(attention(576, 512, is_latent=True), arch="sm_90a")
    assert program.plan(q, k).kernels[0].config.split > 1
    check(program(q, k), q, k, k[..., :512])


@pytest.mark.parametrize("heads", [16, 128])
def test_latent_decoding_stores_no_scores(heads):
    program = fuser.compile(attention(576, 512, is_latent=True), arch="sm_90a")
    inputs = support.meta(32, heads, 576), support.meta(32, 8192, 576)
    first, *merges = program.plan(*inputs).kernels
    assert first.blocks >= 128
    assert all(kernel.config.tile is None for kernel in merges)
    assert not any(kernel.spill_bytes for kernel in program.kernels(*inputs))


def test_a_sum_along_the_width_is_not_shared_out():
    fusion = fuser.Fusion()
    x, a, b = (fusion.input(shape, torch.float16) for shape in ([40, 16], [16, 24], [24, 320]))
    fusion.output(ops.sum(ops.relu(x @ a) @ b, -1))
    x, a, b = support.integers(40, 16), support.integers(16, 24), support.integers(24, 320)
    expected = ((x.float() @ a.float()).relu() @ b.float()).sum(-1)
    support.assert_exact(fuser.compile(fusion)(x, a, b), expected)


def test_a_softmax_along_the_width_is_one_kernel():
    fusion = fuser.Fusion()
    x, a, b = (fusion.input(shape, torch.float16) for shape in ([40, 16], [16, 200], [200, 8]))
    fusion.output(ops.logsumexp(ops.cast(x @ a, torch.float16) @ b, -1))
    device = support.device_for("sm_90a")
    x, a, b = (support.integers(*t.shape, device=device) for t in (x, a, b))
    schedule_attention(fusion, x, a, b, arch="sm_90a")
    expected = (x.float() @ a.float() @ b.float()).logsumexp(-1)
    torch.testing.assert_close(fuser.compile(fusion, arch="sm_90a")(x, a, b), expected)


def test_attention_and_its_gradients_at_a_large_head_size():
    shapes = (1, 1, 12, 576), (1, 1, 20, 576), (1, 1, 20, 512)
    ours = [support.random(*shape).requires_grad_() for shape in shapes]
    exact = [x.detach().float().requires_grad_() for x in ours]
    out = fuser.attention(*ours, is_causal=True)
    expected = functional.scaled_dot_product_attention(*exact, is_causal=True)
    grad = support.random(*out.shape)
    out.backward(grad)
    expected.backward(grad.float())
    for x, y in [(out, expected), *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True))]:
        torch.testing.assert_close(x.float(), y, atol=1e-2, rtol=1e-2)
