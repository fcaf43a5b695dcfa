"""Options and offsets at the ends of their ranges. The emulator refuses any stray access."""

import math
import random

import pytest
import support
import torch
from attention_reference import (
    QUICK,
    assert_near_product,
    check,
    main_targets_or,
    operands,
    probabilities,
)

import fuser

LEAST, GREATEST = -(2**31), 2**31 - 1


def small(**sizes):
    return operands(QUICK, **{"queries": 9, "keys": 20, "size": 16} | sizes)


@pytest.mark.parametrize("softcap", [1e-50, 1e-30, 1e-3, 1e20, 1e30, 3e38, 1e300])
def test_any_soft_cap(softcap):
    check(QUICK, *small(), softcap=softcap, return_lse=True)


def test_an_infinite_soft_cap_is_none():
    q, k, v = small()
    capped = fuser.attention(q, k, v, softcap=math.inf, arch=QUICK)
    support.assert_exact(capped, fuser.attention(q, k, v, arch=QUICK))


def test_a_huge_soft_cap_leaves_the_gradients_alone():
    q, k, v = small(dtype=torch.bfloat16)
    grad = torch.randn_like(q.requires_grad_()) * 1e12
    (found,) = torch.autograd.grad(fuser.attention(q, k, v, softcap=1e30, arch=QUICK), q, grad)
    (expected,) = torch.autograd.grad(probabilities(q, k)[0] @ v.double(), q, grad.double())
    assert (found.double() - expected).norm() <= 2**-6 * expected.double().norm()


@pytest.mark.parametrize("scale", [0, 1e-50, 1e-40, 1e-30, 1e9, 1e24, -1e-40, -1e9, -1e24])
def test_any_scale(scale):
    check(QUICK, *small(), scale=scale, return_lse=True)


@pytest.mark.parametrize("count", [GREATEST, 2**31, 10**30])
def test_a_window_or_sink_tokens_beyond_every_key(count):
    q, k, v = small()
    whole = probabilities(q, k)[0]
    for left in (count, 0):
        options = {"window": (left, count), "sink_tokens": count, "align": "bottom_right"}
        assert_near_product(fuser.attention(q, k, v, arch=QUICK, **options), whole, v)


@pytest.mark.parametrize("p, kept", [(1e-300, 1), (1 - 2**-53, 0), (1, 0)])
def test_dropout_of_nearly_all_or_nothing(p, kept):
    q, k, v = small()
    out = fuser.attention(q, k, v, dropout_p=p, arch=QUICK)
    assert_near_product(out, probabilities(q, k)[0] * kept, v)


def test_steep_slopes_pick_the_nearest_or_the_farthest_key():
    q, k, v = small(queries=9, keys=4, leading=(1, 5))
    slopes = torch.tensor([3e38, math.inf, -3e38, -math.inf, math.nan], device=q.device)
    out = fuser.attention(q, k, v, alibi_slopes=slopes, arch=QUICK)[0]
    support.assert_exact(out[:2], v[0, :2, [0, 1, 2, 3, 3, 3, 3, 3, 3]])
    support.assert_exact(out[2:4], v[0, 2:4, [3, 3, 0, 0, 0, 0, 0, 0, 0]])
    assert out[4].isnan().all()


def test_one_slope_for_all_heads():
    q, k, v = operands("sm_90a", 9, 20, 16)
    check("sm_90a", q, k, v, alibi_slopes=torch.full([1], 0.5, device=q.device))


def test_sinks_that_take_all_or_nothing():
    q, k, v = small(leading=(1, 5))
    sinks = torch.tensor([3e38, math.inf, -3e38, -math.inf, math.nan], device=q.device)
    out, lse = fuser.attention(q, k, v, sink_logits=sinks, return_lse=True, arch=QUICK)
    p, expected_lse = probabilities(q, k, sink_logits=sinks)
    assert not out[0, :2].any() and out[0, 4].isnan().all()
    assert_near_product(out[0, 2:4], p[0, 2:4], v[0, 2:4])
    torch.testing.assert_close(lse, expected_lse.float(), equal_nan=True)


def test_gradients_beside_sinks_that_take_all_or_nothing():
    q, k, v = small()
    sinks = torch.tensor([math.inf, -math.inf], device=q.device, requires_grad=True)
    out = fuser.attention(q, k, v.requires_grad_(), sink_logits=sinks, arch=QUICK)
    found, of_sinks = torch.autograd.grad(out.sum(), (v, sinks))
    assert not of_sinks.any() and not found[0, 0].any()
    assert_near_product(found[0, 1], probabilities(q, k)[0][0, 1].mT, torch.ones_like(out[0, 1]))


def wild(rng, count, total, device):
    """Values near the ends of int32 and of the tensor, and some inside it."""
    anchors = [LEAST, LEAST + 200, -(2**30), 0, total // 2, total, 2**30, GREATEST - 200, GREATEST]
    values = [rng.choice(anchors) + rng.randint(-3, 3) for _ in range(count)]
    return torch.tensor(values, device=device).clamp(LEAST, GREATEST).int()


def test_any_kv_lengths_are_clamped():
    rng, (q, k, v) = random.Random(0), small(leading=(12, 1))
    lengths = wild(rng, 12, 20, q.device)
    check(QUICK, q, k, v, kv_lengths=lengths, is_causal=True, align="bottom_right")


@main_targets_or("sm_90a")
def test_any_offsets_stay_inside_the_tensors(arch):
    """Rising offsets mean what they mean once clamped. Others mean nothing, but must run."""
    rng, total = random.Random(0), 24
    q, k, v = (x[0].requires_grad_() for x in operands(arch, 1, 1, 32, leading=(1, total)))
    bias = support.random(total, total, device=q.device)

    def attend(cu_q, cu_k, lengths):
        out = fuser.attention(
            *(q, k, v, bias),
            is_causal=True,
            align="bottom_right",
            cu_seqlens_q=cu_q,
            cu_seqlens_k=cu_k,
            kv_lengths=lengths,
            arch=arch,
        )
        return torch.cat([out, *torch.autograd.grad(out.sum(), (q, k, v))])

    wrapping = torch.tensor([0, GREATEST, LEAST], dtype=torch.int32, device=q.device)
    attend(wrapping, wrapping, wrapping[1:])
    for _ in range(4):
        cu_q, cu_k, lengths = (wild(rng, count, total, q.device) for count in (3, 3, 2))
        attend(cu_q, cu_k, lengths)
        rising = cu_q.sort().values, cu_k.sort().values, lengths
        support.assert_exact(attend(*rising), attend(*(x.clamp(0, total) for x in rising)))


def test_any_index_into_a_captured_table_reads_it_or_0():
    rng, (q, k, v) = random.Random(0), small()
    table = support.random(30, dtype=torch.float32, device=q.device)
    of_rows, of_keys = wild(rng, 9, 15, q.device), wild(rng, 20, 15, q.device)
    index = of_rows[:, None] + of_keys
    bias = table[index % 30].where((index >= -30) & (index < 30), 0.0)
    v.requires_grad_()
    out = fuser.attention(
        q, k, v, score_mod=lambda s, b, h, i, j: s + table[of_rows[i] + of_keys[j]], arch=QUICK
    )
    p, _ = probabilities(q, k, bias)
    assert_near_product(out, p, v)
    assert_near_product(*torch.autograd.grad(out.sum(), v), p.mT, torch.ones_like(out))
