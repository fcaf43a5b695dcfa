"""Masks, biases, sinks, cache lengths and dropout."""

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
    operands,
    probabilities,
    ramp,
)

import fuser

main_targets = pytest.mark.parametrize("arch", MAIN_TARGETS)
LOG_2 = math.log(2)


def tensor(arch, values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=support.device_for(arch))


@main_targets_or("sm_80")
@pytest.mark.parametrize(
    "queries, keys, options, rows",
    [
        (2, 5, {"is_causal": True}, [1, 1.5]),
        (2, 5, {"is_causal": True, "align": "bottom_right"}, [2.5, 3]),
        (5, 2, {"is_causal": True, "align": "bottom_right"}, [0, 0, 0, 1, 1.5]),
        (8, 8, {"window": (1, 0), "sink_tokens": 3}, [1, 1.5, 2, 2.5, 3, 3.4, 3.8, 4.2]),
    ],
)
def test_ramp(arch, queries, keys, options, rows):
    assert_rows(fuser.attention(*ramp(arch, queries, keys), arch=arch, **options), rows)


@main_targets_or("sm_90a")
def test_ramp_with_a_sink_logit(arch):
    options = {"is_causal": True, "align": "bottom_right", "sink_logits": tensor(arch, [LOG_2])}
    out, lse = fuser.attention(*ramp(arch, 3, 2), return_lse=True, arch=arch, **options)
    assert_rows(out, [0, 1 / 3, 0.75])
    assert_lse(lse, [LOG_2, math.log(3), math.log(4)])


@main_targets_or("sm_80")
def test_ramp_with_alibi(arch):
    options = {"is_causal": True, "alibi_slopes": tensor(arch, [LOG_2])}
    out, lse = fuser.attention(*ramp(arch, 3, 3), return_lse=True, arch=arch, **options)
    assert_rows(out, [1, 5 / 3, 17 / 7])
    assert_lse(lse, [0, math.log(1.5), math.log(1.75)])


@main_targets_or("sm_90a")
def test_empty_rows_and_tiles(arch):
    mask = tensor(arch, [[False] * 130, [False] * 129 + [True], [True] * 130], torch.bool)
    out, lse = fuser.attention(*ramp(arch, 3, 130), mask, return_lse=True, arch=arch)
    assert_rows(out, [0, 130, 65.5])
    assert_lse(lse, [-math.inf, 0, math.log(130)])


@main_targets_or("sm_90a")
def test_a_finite_bias_is_no_mask(arch):
    bias = tensor(arch, [[torch.finfo(torch.float32).min] * 4, [-math.inf] * 4, [0, 0, 0, 1e30]])
    assert_rows(fuser.attention(*ramp(arch, 3, 4), bias, arch=arch), [2.5, 0, 4])


@main_targets
def test_nan_beyond_the_cache_length_stays_there(arch):
    q, k, v = ramp(arch, 2, 128, batch=2)
    k[0, :, 5:] = v[0, :, 5:] = k[1] = v[1] = math.nan
    out = fuser.attention(q, k, v, kv_lengths=tensor(arch, [5, 0], torch.int32), arch=arch)
    assert_rows(out[0], [3, 3])
    assert_rows(out[1], [0, 0])


def test_nan_beyond_the_cache_length_stays_there_if_a_window_skips_tiles():
    q, k, v = operands("sm_90a", 3, 400, leading=(1, 1))
    v[..., 300:, :] = math.nan
    options = {"is_causal": True, "align": "bottom_right", "window": (20, 0), "arch": "sm_90a"}
    out = fuser.attention(q, k, v, kv_lengths=tensor("sm_90a", [300], torch.int32), **options)
    assert out.isfinite().all()


@main_targets_or("sm_90a")
def test_the_diagonal_follows_each_cache_length(arch):
    q, k, v = operands(arch, 9, 200, leading=(4, 1))
    lengths = tensor(arch, [137, 4, 1000, -3], torch.int32)
    check(arch, q, k, v, kv_lengths=lengths, is_causal=True, align="bottom_right", return_lse=True)


@main_targets_or("sm_90a")
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"is_causal": True, "align": "bottom_right"},
        {"window": (20, 7)},
        {"window": (20, None), "align": "bottom_right"},
        {"window": (10, 0), "sink_tokens": 3, "align": "bottom_right"},
        {"softcap": 5.0, "is_causal": True},
    ],
    ids=str,
)
def test_over_several_tiles(arch, options):
    assert len(check(arch, *operands(arch, 270, 400, leading=(1, 1)), **options)) == 1


def test_a_new_window_compiles_nothing():
    q, k, v = operands(QUICK, 20, 40, leading=(1, 1))
    windows = [(3, 1), (0, 0), (2**31 - 1, 10**30)]
    assert len({check(QUICK, q, k, v, window=window)[0].cuda for window in windows}) == 1


@main_targets_or("sm_80")
@pytest.mark.parametrize(
    "shape, dtype",
    [
        ((20, 150), torch.bool),
        ((2, 1, 1, 150), torch.bool),
        ((2, 20, 150), torch.float16),
        ((2, 1, 20, 1), torch.float32),
    ],
    ids=str,
)
def test_masks_and_biases_broadcast(arch, shape, dtype):
    q, k, v = operands(arch, 20, 150, leading=(2, 2))
    mask = support.random(*shape, dtype=torch.float32, device=q.device)
    mask = mask > 0 if dtype is torch.bool else mask.to(dtype)
    (kernel,) = check(arch, q, k, v, attn_mask=mask, return_lse=True)
    (again,) = check(arch, q, k, v, attn_mask=mask.expand(2, 2, 20, 150), return_lse=True)
    assert again.cuda == kernel.cuda


@pytest.mark.parametrize("arch", [*MAIN_TARGETS, "sm_75"] if support.HAS_GPU else ["sm_90a"])
def test_every_option_at_once(arch):
    sizes = (700, 1100) if support.device_for(arch) == "cuda" else (20, 150)
    q, k, v = operands(arch, *sizes, leading=(2, 4))
    check(arch, q, k[:, :2], v[:, :2], return_lse=True, **everything(arch, 2, 4, *sizes))


def dropped(arch, dropout_p, **options):
    """With the identity for V, the output is the probabilities after dropout."""
    q, k, _ = operands(arch, 40, 64, leading=(2, 2))
    q, k = q[:1, :1].expand_as(q) / 8, k[:1, :1].expand_as(k)
    identity = torch.eye(64, dtype=q.dtype, device=q.device)

    def call():
        return fuser.attention(q, k, identity, None, dropout_p, arch=arch, **options)

    return call, identity, *probabilities(q, k)


@main_targets_or("sm_90a")
def test_dropout_scales_what_it_keeps_and_spares_the_lse(arch):
    call, identity, p, expected_lse = dropped(arch, 0.25, return_lse=True)
    out, lse = call()
    kept = out != 0
    assert_near_product(out, p * kept / 0.75, identity)
    assert abs(kept.float().mean() - 0.75) < 0.02  # 4.7 standard deviations
    torch.testing.assert_close(lse, expected_lse.float())


def test_dropout_follows_torchs_generator():
    call, *_ = dropped(QUICK, 0.5)
    torch.manual_seed(1)
    first, second = call() != 0, call() != 0
    torch.manual_seed(1)
    assert torch.equal(call() != 0, first)
    pairs = [(first, second), *((first, first.roll(1, dim)) for dim in range(4))]
    for a, b in pairs:  # calls, batches, heads, rows and columns are all independent
        assert abs((a == b).float().mean() - 0.5) < 0.04


def test_dropout_of_everything_and_of_nothing():
    assert not dropped(QUICK, 1.0)[0]().any()
    call, identity, p, _ = dropped(QUICK, 0.0)
    state = torch.get_rng_state()
    assert_near_product(call(), p, identity)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
def test_dropout_differs_between_graph_replays():
    call, *_ = dropped(QUICK, 0.5)
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call()
    graph.replay()
    first = out != 0
    graph.replay()
    assert abs((first == (out != 0)).float().mean() - 0.5) < 0.04


@pytest.mark.gpu
def test_graph_replays_read_the_cache_lengths_again():
    q, k, v = ramp(QUICK, 1, 2000)
    lengths = tensor(None, [1], torch.int32)
    fuser.attention(q, k, v, kv_lengths=lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fuser.attention(q, k, v, kv_lengths=lengths)
    for length in range(1, 2001, 20):
        lengths.fill_(length)
        graph.replay()
        assert_rows(out, [(length + 1) / 2])
