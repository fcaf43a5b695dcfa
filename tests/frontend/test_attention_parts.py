"""Attention over parts of its operands: packed sequences, and a long cache split among blocks."""

import itertools
import math

import pytest
import support
import torch
from attention_reference import (
    MAIN_TARGETS,
    QUICK,
    assert_lse,
    assert_near_product,
    assert_rows,
    check,
    everything,
    main_targets_or,
    of_sequence,
    operands,
    probabilities,
    ramp,
)

import fuser

main_targets = pytest.mark.parametrize("arch", MAIN_TARGETS)


def offsets(arch, lengths):
    values = [0, *itertools.accumulate(lengths)]
    return torch.tensor(values, dtype=torch.int32, device=support.device_for(arch))


def packed(*tensors):
    return [t[0].transpose(0, 1).contiguous() for t in tensors]


def check_packed(arch, queries, keys, q, k, v, **options):
    """Each sequence must give what it gives alone."""
    cu_q, cu_k = offsets(arch, queries), offsets(arch, keys)
    with fuser.record() as launched:
        out, lse = fuser.attention(
            *packed(q, k, v),
            cu_seqlens_q=cu_q,
            cu_seqlens_k=cu_k,
            return_lse=True,
            arch=arch,
            **options,
        )
    assert out.is_contiguous()
    assert lse.shape == q.shape[1:3]
    for b in range(len(queries)):
        rows, columns = slice(*cu_q[b : b + 2]), slice(*cu_k[b : b + 2])
        own = of_sequence(options, b, rows, columns)
        p, expected = probabilities(q[:, :, rows], k[:, :, columns], **own)
        values = v[:, :, columns].repeat_interleave(q.shape[1] // v.shape[1], 1)
        assert_near_product(out[rows].transpose(0, 1), p[0], values[0])
        torch.testing.assert_close(lse[:, rows], expected[0].float(), rtol=1e-4, atol=1e-4)
    return [kernel.cuda for kernel in launched]


@main_targets_or("sm_90a")
def test_packed_sequences_of_any_lengths(arch):
    q, k, v = operands(arch, 300, 400)
    options = {"is_causal": True, "align": "bottom_right"}
    first = check_packed(arch, [170, 1, 0, 129], [200, 30, 170, 0], q, k, v, **options)
    assert check_packed(arch, [3, 256, 40, 1], [1, 140, 9, 250], q, k, v, **options) == first


@pytest.mark.parametrize("arch", [*MAIN_TARGETS, "sm_100a"])
def test_a_packed_neighbour_of_nan_stays_apart(arch):
    q, k, v = packed(*ramp(arch, 9, 128))
    q[3:] = k[5:] = v[5:] = math.nan
    cu_q, cu_k = offsets(arch, [3, 6]), offsets(arch, [5, 123])
    out = fuser.attention(q, k, v, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, arch=arch)
    assert_rows(out[:3, 0], [3, 3, 3])
    assert out[3:].isnan().all()


def test_rows_outside_every_sequence_see_nothing():
    cu_q, cu_k = offsets(QUICK, [1, 2]) + 1, offsets(QUICK, [3, 2])
    out, lse = fuser.attention(
        *packed(*ramp(QUICK, 6, 9)),
        cu_seqlens_q=cu_q,
        cu_seqlens_k=cu_k,
        return_lse=True,
        arch=QUICK,
    )
    assert_rows(out[:, 0], [0, 2, 4.5, 4.5, 0, 0])
    assert_lse(lse, [-math.inf, math.log(3), math.log(2), math.log(2), -math.inf, -math.inf])


@pytest.mark.parametrize("queries, keys", [([0, 0], [3, 2]), ([2, 1], [0, 0]), ([], [])], ids=str)
def test_nothing_packed(queries, keys):
    check_packed(QUICK, queries, keys, *operands(QUICK, sum(queries), sum(keys)))


@main_targets_or("sm_80")
def test_packed_with_every_option(arch):
    queries, keys = ([500, 131], [700, 400]) if support.HAS_GPU else ([11, 9], [90, 60])
    q, k, v = operands(arch, sum(queries), sum(keys), leading=(1, 4))
    options = everything(arch, 2, 4, sum(queries), sum(keys))
    check_packed(arch, queries, keys, q, k[:, :2], v[:, :2], **options)


@pytest.mark.gpu
@main_targets
def test_packed_sequences_split_their_keys(arch):
    q, k, v = operands(arch, 3, 20100, leading=(1, 2))
    options = {"is_causal": True, "align": "bottom_right"}
    first, *_ = check_packed(arch, [1, 0, 2], [20000, 30, 70], q, k[:, :1], v[:, :1], **options)
    assert "fuser_attention_packed_causal_split(" in first


def test_offsets_that_fall_or_overshoot_are_clamped():
    q, k, v = packed(*ramp(QUICK, 6, 9))
    cu_q, cu_k = (
        q.new_tensor(values, dtype=torch.int32)
        for values in ([-(2**31), 2, 1, 2**31 - 1], [-7, 3, 0, 2**31 - 1])
    )
    options = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "return_lse": True}
    out, _ = fuser.attention(q, k, v, arch=QUICK, **options)
    assert_rows(out[:, 0], [2, 2, 6.5, 6.5, 6.5, 6.5])


def test_packed_dropout_differs_between_sequences():
    q = torch.zeros(128, 1, 64, dtype=torch.float16, device=support.device_for())
    v, cu = torch.eye(64).to(q).repeat(2, 1)[:, None], offsets(QUICK, [64, 64])
    first, second = fuser.attention(
        q, q, v, None, 0.5, cu_seqlens_q=cu, cu_seqlens_k=cu, arch=QUICK
    ).split(64)
    assert first.unique().tolist() == [0, 1 / 32]
    assert abs((first == second).float().mean() - 0.5) < 0.04


@pytest.mark.gpu
@main_targets
def test_many_packed_sequences(arch):
    queries, keys = torch.randint(900, (2, 40)).tolist()
    q, k, v = operands(arch, sum(queries), sum(keys), 128, leading=(1, 8), dtype=torch.bfloat16)
    check_packed(arch, queries, keys, q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)


@main_targets_or("sm_90a")
def test_decode_is_split_and_repeats_its_bits(arch):
    q, k, v = operands(arch, 1, 4100, leading=(1, 4))
    k, v = k[:, :1], v[:, :1]
    assert len(check(arch, q, k, v)) == 2
    assert torch.equal(*(fuser.attention(q, k, v, arch=arch) for _ in range(2)))


@main_targets_or("sm_90a")
def test_empty_parts_and_one_sink(arch):
    q, k, v = ramp(arch, 1, 4096, batch=3)
    k[:, :, 300:] = v[:, :, 300:] = math.nan
    lengths = torch.tensor([300, 5, 0], dtype=torch.int32, device=q.device)
    sink = torch.zeros(1, device=q.device)
    out, lse = fuser.attention(
        q, k, v, kv_lengths=lengths, sink_logits=sink, return_lse=True, arch=arch
    )
    assert_rows(out[:, 0, 0], [150, 2.5, 0])
    assert_lse(lse[:, 0, 0], [math.log(301), math.log(6), 0])


def test_parts_of_extreme_scores_weigh_by_their_lengths():
    q, k, v = ramp(QUICK, 2, 4096, batch=2)
    lengths = torch.tensor([130, 0], dtype=torch.int32, device=q.device)
    bias = torch.full([1], torch.finfo(torch.float32).min, device=q.device)
    out = fuser.attention(q, k, v, bias, kv_lengths=lengths, arch=QUICK)
    assert_rows(out[0], [65.5, 65.5])
    assert_rows(out[1], [0, 0])


@main_targets_or("sm_80")
def test_split_with_every_option(arch):
    q, k, v = operands(arch, 2, 4100, leading=(2, 4))
    options = everything(arch, 2, 4, 2, 4100)
    if not support.HAS_GPU:
        options["kv_lengths"] //= 10
    check(arch, q, k[:, :2], v[:, :2], return_lse=True, **options)
