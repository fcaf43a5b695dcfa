"""Gradients where scores are so large that float32 has no bits left for the log of a row's sum."""

import math

import pytest
import support
import torch

import fuser

OPTIONS = {
    "plain": lambda device: {},
    "negative_scale": lambda device: {"scale": -0.3},
    "large_cap": lambda device: {"softcap": 1e12},
    "biases": lambda device: {
        "attn_mask": torch.full([1], 0.37, device=device),
        "alibi_slopes": torch.zeros(1, device=device),
        "score_mod": lambda s, b, h, i, j: (s * 0.7 + s * 0.1) / 3,
    },
}


def tied(size, arch):
    """Four queries and three keys, the last two equal. A second batch entry negates the keys."""
    device = support.device_for(arch)
    q = torch.full([2, 1, 4, 48], size, dtype=torch.bfloat16, device=device)
    k = support.random(1, 1, 3, 48, dtype=q.dtype, device=device)[:, :, [0, 1, 1]] * size
    v = support.random(2, 1, 3, 48, dtype=q.dtype, device=device)
    return q, torch.cat([k, -k]), v.requires_grad_()


def assert_shares(grad_value, q, k, sign=1):
    """With an output gradient of ones, the top keys share the four queries."""
    scores = sign * (q.double() @ k.double().mT)
    expected = (scores * 1e9).softmax(-1).sum(-2)[..., None].expand_as(grad_value)
    assert set(expected.unique().tolist()) == {0, 2, 4}
    support.assert_exact(grad_value, expected)


@pytest.mark.parametrize("name", OPTIONS)
def test_the_top_keys_share_the_gradient(name):
    arch = "sm_90a" if support.HAS_GPU else "sm_80"
    for size in (1000, 30000) if name == "large_cap" else (1000, 30000, 1e15):
        q, k, v = tied(size, arch)
        options = OPTIONS[name](q.device)
        fuser.attention(q, k, v, arch=arch, **options).sum().backward()
        assert_shares(v.grad, q, k, math.copysign(1, options.get("scale", 1)))


@pytest.mark.parametrize("size", [64, 128, 256] if support.HAS_GPU else [128])
def test_every_row_s_probabilities_add_up_to_1(size):
    """If the two passes gave a row's top score different bits, it would add 0 or inf."""
    length = 1000 if support.HAS_GPU else 200
    q, k, v = (support.random(1, 2, length, size, dtype=torch.bfloat16) for _ in range(3))
    out = fuser.attention(q * 1e6, k * 1e6, v.requires_grad_(), is_causal=True)
    (found,) = torch.autograd.grad(out.sum(), v)
    assert (found.double().sum(-2) == length).all()


def test_weights_that_no_sum_divides_are_1_at_the_top_in_both_passes():
    def attend(q, k, v):
        scores = q @ k.mT * 0.3
        return (scores - scores.amax(-1, keepdim=True)).exp().to(v.dtype) @ v

    q, k, v = (support.random(2, 200, 32, dtype=torch.bfloat16) for _ in range(3))
    out = fuser.fuse(attend)(q * 1e6, k * 1e6, v.requires_grad_())
    (found,) = torch.autograd.grad(out.sum(), v)
    assert (found.double().sum(-2) == 200).all()


def test_packed_sequences():
    q, k, v = tied(30000, "sm_80")
    cu_q, cu_k = (torch.tensor([0, n, 2 * n], dtype=torch.int32, device=q.device) for n in (4, 3))
    packed = [x.flatten(0, 2)[:, None] for x in (q, k, v)]
    out = fuser.attention(*packed, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, arch="sm_80")
    assert_shares(*torch.autograd.grad(out.sum(), v), q, k)


def test_a_sink_as_large_as_the_scores_takes_its_share():
    """Three keys and the sink all score 2^30, so each has a quarter."""
    q, k = (torch.full([1, n, 16], 2.0**14, device=support.device_for()).half() for n in (1, 3))
    v = torch.ones_like(k).requires_grad_()
    sink = torch.full([1], 2.0**30, device=q.device, requires_grad=True)
    fuser.attention(q, k, v, sink_logits=sink).sum().backward()
    support.assert_exact(v.grad, torch.full_like(v, 0.25))
    torch.testing.assert_close(sink.grad, torch.full_like(sink, -16 * 0.75 * 0.25))


def test_a_large_offset_common_to_a_row_changes_no_gradient():
    """Whole numbers, so that scores near 2^22 are exact and the keys compete."""
    q, k, v = (support.integers(1, n, 32, limit=1) for n in (24, 150, 150))
    grad = support.random(1, 24, 32)
    found = []
    for offset in (0, 2048):
        q[..., 0] = k[..., 0] = offset
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        gradients = torch.autograd.grad(fuser.attention(*leaves, scale=0.3), leaves, grad)
        found.append(torch.cat(gradients, 1)[..., 1:].double())
    assert (found[1] - found[0]).norm() <= 2**-10 * found[0].norm()


def test_one_row_of_huge_scores_changes_no_other_row_s_gradient():
    """Its head takes the branch that subtracts the peaks, and the other head does not."""
    q, k, v, grad = (support.random(1, 2, 70, 64, dtype=torch.bfloat16) for _ in range(4))
    grad[0, 1, 66] = 0
    found = []
    for size in (1, 1e12):
        q[0, 1, 66] *= size
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        found.append(torch.cat(torch.autograd.grad(fuser.attention(*leaves), leaves, grad)))
    assert torch.equal(*found)
