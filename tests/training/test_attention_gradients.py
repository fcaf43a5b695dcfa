"""Attention's gradients against autograd in float64. Options are combined, to compile little."""

import itertools
import math

import pytest
import support
import torch
from frontend.attention_reference import probabilities

import fuser


def leaf(*shape, arch=None, dtype=torch.float16):
    return support.random(*shape, dtype=dtype, device=support.device_for(arch)).requires_grad_()


def reference(q, k, v, **options):
    """The output and the LSE."""
    p, lse = probabilities(q, k, **options)
    if options.get("enable_gqa"):
        v = v.repeat_interleave(q.shape[-3] // v.shape[-3], -3)
    return p @ v.double(), lse


def assert_gradients(results, exact, leaves):
    """Within a few roundings of the 16-bit factors, in the norm and at the worst element."""
    grads = [support.random(*x.shape, dtype=x.dtype, device=x.device) for x in results]
    found = torch.autograd.grad(results, leaves, grads)
    wanted = torch.autograd.grad(exact[: len(grads)], leaves, [g.double() for g in grads])
    eps = torch.finfo(leaves[0].dtype).eps
    for number, (actual, expected) in enumerate(zip(found, wanted, strict=True)):
        assert (actual.shape, actual.dtype) == (leaves[number].shape, leaves[number].dtype)
        error, expected = actual.double() - expected, expected.double()
        assert error.norm() <= 2 * eps * expected.norm(), number
        assert error.abs().max() <= 3 * eps * expected.abs().max(), number
    return found


def check(q, k, v, *others, arch=None, return_lse=False, **options):
    results = fuser.attention(q, k, v, return_lse=return_lse, arch=arch, **options)
    results = results if return_lse else [results]
    leaves = [x for x in (q, k, v, *others) if x.requires_grad]
    return assert_gradients(results, reference(q, k, v, **options), leaves)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_causal(arch):
    q, k, v = (leaf(1, 2, length, 64, arch=arch) for length in (200, 136, 136))
    check(q, k, v, arch=arch, is_causal=True)


def test_groups_window_cap_slopes_sinks_and_the_lse():
    sizes = (37, 4), (59, 2), (59, 2)
    q, k, v = (leaf(2, length, heads, 32).transpose(1, 2) for length, heads in sizes)
    slopes = torch.tensor([0.5, 0.2, 0.1, 0.01], device=q.device, requires_grad=True)
    sinks = leaf(4, dtype=torch.float32)
    check(
        *(q, k, v, slopes, sinks),
        enable_gqa=True,
        align="bottom_right",
        window=(20, 3),
        sink_tokens=2,
        softcap=2.0,
        alibi_slopes=slopes,
        sink_logits=sinks,
        return_lse=True,
    )


def test_a_bias_even_where_it_swamps_a_whole_row():
    q, k, v = leaf(2, 2, 24, 32), leaf(1, 1, 40, 32), leaf(2, 2, 40, 16)
    bias = leaf(2, 24, 40, dtype=torch.float32)
    with torch.no_grad():
        bias[:, 3], bias[:, 5, 7:] = torch.finfo(torch.float32).min, -math.inf
    exact = (q.double() @ k.double().mT * -0.3 + bias).softmax(-1) @ v.double()
    assert_gradients([fuser.attention(q, k, v, bias, scale=-0.3)], [exact], [q, k, v, bias])


def test_an_expanded_bias_and_an_expanded_gradient():
    q, k, v = (leaf(1, 2, 24, 32).detach() for _ in range(3))
    bias = leaf(24, dtype=torch.float32).expand(2, 24, 24)
    (found,) = torch.autograd.grad(fuser.attention(q, k, v, bias).sum(), bias)
    (expected,) = torch.autograd.grad(reference(q, k, v, attn_mask=bias)[0].sum(), bias)
    assert (found - expected).norm() <= 2 * torch.finfo(q.dtype).eps * expected.norm()


def test_score_mod_and_the_tensors_that_it_captures():
    q, k, v = leaf(2, 2, 24, 32), leaf(2, 2, 40, 32).detach(), leaf(2, 2, 40, 32).detach()
    gain, table = leaf(dtype=torch.float32), leaf(50, 2)

    def score_mod(s, b, h, i, j):
        return torch.sigmoid(s) * gain + table[j, h] + s * torch.rsqrt((i - j + 1.0).abs())

    # Where j = i + 1 the slope is infinite, but masked.
    out, lse = fuser.attention(
        q, k, v, score_mod=score_mod, mask_mod=lambda b, h, i, j: j <= i, return_lse=True
    )
    exact, exact_lse = reference(
        q, k, v, score_mod=lambda s, b, h, i, j: score_mod(s, b, h, i, j.minimum(i)), is_causal=True
    )
    # From the output alone, the terms of the gain's gradient cancel down to their rounding.
    assert_gradients([out, lse.sum()], [exact, exact_lse.sum()], [q, gain, table])


def test_unused_keys_and_rows_that_see_nothing_get_zeros():
    q, k, v = leaf(3, 1, 24, 32), leaf(3, 1, 40, 32), leaf(3, 1, 40, 32)
    lengths = torch.tensor([40, 9, 0], dtype=torch.int32, device=q.device)
    is_used = (torch.arange(40, device=q.device) < lengths[:, None])[:, None, :, None]
    out = fuser.attention(
        q, k.where(is_used, math.nan), v.where(is_used, math.nan), kv_lengths=lengths
    )
    exact, _ = reference(q[:2], k[:2], v[:2], kv_lengths=lengths[:2])
    assert_gradients([out], [torch.cat([exact, torch.zeros_like(exact[:1])])], [q, k, v])


def test_dropout_drops_the_same_scores_both_ways():
    q, k, v = (leaf(1, 2, length, 32) for length in (24, 24, 24))
    identity = torch.eye(24, 32, dtype=q.dtype, device=q.device).repeat(1, 2, 1, 1)
    torch.manual_seed(1)
    is_kept = fuser.attention(q, k, identity, dropout_p=0.25)[..., :24] > 0
    torch.manual_seed(1)
    out = fuser.attention(q, k, v, dropout_p=0.25)
    exact = (probabilities(q, k)[0] * is_kept / 0.75) @ v.double()
    assert 0.7 < is_kept.float().mean() < 0.8
    assert_gradients([out], [exact], [q, k, v])


def test_packed_sequences():
    starts_q, starts_k = [0, 70, 70, 75, 100], [0, 80, 83, 90, 160]
    q, k, v = leaf(100, 2, 32), leaf(160, 1, 32), leaf(160, 1, 32)
    sinks, slopes = leaf(2, dtype=torch.float32), torch.tensor([0.2, 0.05], device=q.device)
    options = {"is_causal": True, "align": "bottom_right", "sink_logits": sinks}
    options["alibi_slopes"] = slopes.requires_grad_()
    offsets = [torch.tensor(x, dtype=torch.int32, device=q.device) for x in (starts_q, starts_k)]
    results = fuser.attention(
        q, k, v, cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1], return_lse=True, **options
    )
    parts = [
        reference(*(x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d])), **options)
        for (a, b), (c, d) in zip(*map(itertools.pairwise, (starts_q, starts_k)), strict=True)
    ]
    out, lse = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    assert_gradients(results, [out.transpose(0, 1), lse], [q, k, v, sinks, slopes])


@pytest.mark.parametrize(("queries", "keys"), [(0, 8), (8, 0)])
def test_nothing_to_attend_gives_zeros(queries, keys):
    operands = leaf(2, queries, 32), leaf(2, keys, 32), leaf(2, keys, 32)
    fuser.attention(*operands).sum().backward()
    for operand in operands:
        support.assert_exact(operand.grad, torch.zeros_like(operand))


def test_tables_at_relative_positions_and_at_both_ends():
    q, k, v = leaf(2, 2, 24, 32), leaf(2, 2, 40, 32).detach(), leaf(2, 2, 40, 32).detach()
    relative, level = leaf(2, 70, dtype=torch.float32), leaf(40, dtype=torch.float32)

    def score_mod(s, b, h, i, j):
        return s + relative[h, i - j] + (level[i] - level[j])

    check(q, k, v, relative, level, score_mod=score_mod, return_lse=True)


def test_wide_heads_compile_where_the_scores_gradient_is_stored_too():
    lengths = 1100, 1300, 1300
    operands = [support.meta(2, 12, n, 256, dtype=torch.bfloat16).requires_grad_() for n in lengths]
    with fuser.building_for("H100") as built:
        out = fuser.attention(*operands)
        out.backward(torch.empty_like(out))
    assert len(built) > 1 and not any("serialized" in kernel.log for kernel in built)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 80, 128, 256])
@pytest.mark.parametrize("is_causal", [False, True])
def test_many_tiles_give_the_same_bits_on_every_run(size, is_causal):
    q, k, v = (leaf(2, 12, length, size, dtype=torch.bfloat16) for length in (1100, 1300, 1300))
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(check(q, k, v, is_causal=is_causal))
    assert all(map(torch.equal, *runs))


@pytest.mark.gpu
def test_memory_is_linear_in_the_length():
    q, k, v = (leaf(1, 2, 32768, 64) for _ in range(3))
    bias = leaf(32768, dtype=torch.float32)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = fuser.attention(q, k, v, bias, is_causal=True)
    torch.autograd.grad(out, (q, k, v, bias), out.detach())
    # The output, three gradients, the queries' sums in float32, and a few values for each row.
    assert torch.cuda.max_memory_allocated() - before < 6.5 * q.nbytes
