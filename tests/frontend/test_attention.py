"""fuser.attention without options: shapes, strides, types and targets."""

import math

import pytest
import support
import torch
from attention_reference import (
    MAIN_TARGETS,
    OTHER_TARGETS,
    QUICK,
    assert_lse,
    assert_rows,
    check,
    main_targets_or,
    operands,
    probabilities,
    ramp,
)

import fuser
from fuser.runtime.kernel import Kernel

main_targets = pytest.mark.parametrize("arch", MAIN_TARGETS)


@main_targets
@pytest.mark.parametrize("size, dtype", [(64, torch.float16), (128, torch.bfloat16)], ids=str)
def test_is_one_tensor_core_kernel(arch, size, dtype):
    (kernel,) = check(arch, *operands(arch, 140, 300, size, dtype=dtype))
    assert {"sm_90a": "wgmma.mma_async", "sm_80": "mma.sync"}[arch] in kernel.ptx
    on_its_own_target = Kernel(kernel._lowered, kernel.schedule, arch, built_for=arch)
    assert on_its_own_target.spill_bytes == 0


@pytest.mark.parametrize("arch", OTHER_TARGETS)
def test_other_targets(arch):
    size = {"sm_70": 32, "sm_86": 256, "sm_89": 64}.get(arch, 128)
    q, k, v = operands(arch, 140, 150, size, leading=(1, 1))
    (kernel,) = check(arch, q, k, v, is_causal=True, return_lse=True)
    assert kernel.arch == arch
    assert "mma" in kernel.cuda


@main_targets
@pytest.mark.parametrize("sizes", [(1, 1), (7, 7), (72, 72), (192, 128)], ids=str)
def test_head_sizes(arch, sizes):
    q, k, v = ramp(arch, 3, 5, *sizes)
    assert_rows(fuser.attention(q, k, v, arch=arch), [3, 3, 3])
    check(arch, torch.randn_like(q), k, torch.randn_like(v))  # the scale is the true size's


@main_targets_or("sm_90a")
def test_bshd_views_and_packed_qkv(arch):
    packed = support.random(2, 70, 3, 2, 64, device=support.device_for(arch))
    assert len(check(arch, *packed.permute(2, 0, 3, 1, 4))) == 1


@main_targets
def test_column_major_values(arch):
    q, k, v = operands(arch, keys=152)
    assert len(check(arch, q, k, v.mT.contiguous().mT)) == 1


@main_targets_or("sm_90a")
def test_unaligned_and_strided_operands(arch):
    q, k, v = operands(arch, 20, 40, 65, leading=(1, 1))
    check(arch, q[..., 1:], k[..., :64], v[..., ::2])


@main_targets_or("sm_80")
def test_one_tensor_as_query_key_and_value(arch):
    _, x, _ = operands(arch)
    assert len(check(arch, x, x, x)) == 1


@pytest.mark.parametrize("leading", [(), (2,), (2, 2, 2)], ids=str)
def test_any_number_of_leading_dimensions(leading):
    check(QUICK, *operands(QUICK, 9, 20, leading=leading), return_lse=True)


def test_batches_and_heads_broadcast():
    q, k, v = operands(QUICK, 9, 20, leading=(2, 2))
    check(QUICK, q, k[:1], v[:, :1])
    check(QUICK, q[:1], k, v[0, 0])


def test_batches_that_do_not_fold():
    q, k, v = operands(QUICK, 9, 20, leading=(2, 3, 1))
    check(QUICK, q, k[:, :1], v, mask_mod=lambda b, h, i, j: j >= b)


@main_targets_or("sm_90a")
@pytest.mark.parametrize("key_heads, queries", [(2, 20), (1, 20), (2, 1)])
def test_grouped_query_heads(arch, key_heads, queries):
    q, k, v = operands(arch, queries, 40, leading=(2, 4))
    check(arch, q, k[:, :key_heads], v[:, :key_heads], enable_gqa=True, return_lse=True)


@main_targets_or("sm_80")
def test_scales_of_any_sign(arch):
    q, k, v = operands(arch, 20, 150, leading=(1, 1))
    for scale in (0.3, 0.0, -0.1):
        check(arch, q, k, v, scale=scale, is_causal=True, align="bottom_right")


@main_targets_or("sm_90a")
def test_new_lengths_and_scales_compile_nothing(arch):
    def sources(queries, keys):
        q, k, v = operands(arch, queries, keys, leading=(1, 1))
        return [kernel.cuda for kernel in check(arch, q, k, v, scale=10 / keys)]

    assert sources(117, 203) == sources(123, 251)
    lengths = range(1, 2001, 3) if support.HAS_GPU else (1, 2, 16, 63, 64, 129, 300)
    assert len({source for keys in lengths for source in sources(5, keys)}) <= 6


@main_targets_or("sm_90a")
def test_no_keys(arch):
    out, lse = fuser.attention(*ramp(arch, 3, 0), return_lse=True, arch=arch)
    assert_rows(out, [0, 0, 0])
    assert_lse(lse, [-math.inf] * 3)


@pytest.mark.parametrize("leading, queries", [((0, 2), 5), ((2, 0), 5), ((1, 2), 0)], ids=str)
def test_no_rows(leading, queries):
    assert check(QUICK, *operands(QUICK, queries, 8, leading=leading), return_lse=True) == []


@main_targets_or("sm_90a")
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_scores(arch, sign):
    q, k, v = ramp(arch, 3, 4)
    assert_rows(fuser.attention(q.fill_(64), k.fill_(64 * sign), v, arch=arch), [2.5] * 3)


@main_targets_or("sm_90a")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_error_is_at_most_twice_torchs(arch, dtype):
    length = 2048 if support.HAS_GPU else 200
    q, k, v = operands(arch, length, length, leading=(1, 1), dtype=dtype)
    expected = probabilities(q, k)[0] @ v.double()
    ours = fuser.attention(q, k, v, arch=arch) - expected
    torchs = torch.nn.functional.scaled_dot_product_attention(q, k, v) - expected
    assert ours.abs().max() <= 2 * torchs.abs().max()
    assert ours.norm() <= 2 * torchs.norm()


@pytest.mark.gpu
@main_targets
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_large(arch, size, is_causal):
    q, k, v = operands(arch, 1500, 1700, size, leading=(3, 11), dtype=torch.bfloat16)
    assert len(check(arch, q, k, v, is_causal=is_causal, return_lse=True)) == 1


@pytest.mark.gpu
@main_targets
def test_batch_past_the_grid_limit(arch):
    check(arch, *operands(arch, 2, 3, 16, leading=(70_000, 1)))


@pytest.mark.gpu
@main_targets
def test_decode_from_a_long_cache_repeats_its_bits(arch):
    q, k, v = operands(arch, 1, 20_000, 128, leading=(3, 8), dtype=torch.bfloat16)
    lengths = torch.tensor([20_000, 5, 0], dtype=torch.int32, device=q.device)
    options = {"enable_gqa": True, "kv_lengths": lengths, "sink_logits": q[0, :, 0, 0].float()}
    check(arch, q, k[:, :2], v[:, :2], return_lse=True, **options)
    first, second = (fuser.attention(q, k[:, :2], v[:, :2], arch=arch, **options) for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.gpu
def test_memory_does_not_grow_with_the_scores():
    q, k, v = operands(QUICK, 16384, 16384, 128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = fuser.attention(q, k, v)
    assert torch.cuda.max_memory_allocated() - before < out.nbytes + 2**20
