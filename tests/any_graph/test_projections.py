"""Work on the parts of a projection, as attention's heads and rotary embeddings need it."""

import pytest
import torch
from support import assert_exact, integers, meta, random

import fuser

LOOKUPS = [(start, count) for start in (-3, 0, 5, 8, 9) for count in (8, 16)]


def attend(x, w, bias):
    batch, length, _ = x.shape
    parts = torch.nn.functional.linear(x, w, bias).view(batch, length, 3, 2, -1)
    q, k, v = parts.permute(2, 0, 3, 1, 4).unbind(0)
    return (q @ k.mT).relu() @ v


def rotate(x, w, cos, sin):
    heads = torch.nn.functional.linear(x, w).view(len(x), -1, 2 * cos.shape[-1])
    (a, b), cos, sin = heads.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rotate_neighbours(x, w, cos, sin):
    heads = torch.nn.functional.linear(x, w).view(len(x), -1, 2 * cos.shape[-1])
    a, b, cos, sin = heads[..., ::2], heads[..., 1::2], cos[:, None], sin[:, None]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def test_attention_reads_the_parts_of_one_rounded_product_in_place():
    plan = fuser.fuse(attend, arch="sm_90a").plan(meta(64, 200, 128), meta(384, 128), meta(384))
    assert len(plan.kernels) == 2
    assert plan.scratch_bytes <= 64 * 200 * 384 * 2 + 2**10


def test_the_parts_of_a_rounded_product_have_their_values():
    inputs = [integers(*shape).sign() for shape in ((2, 9, 2), (48, 2), (48,))]
    assert_exact(fuser.fuse(attend)(*inputs), attend(*(x.double() for x in inputs)))


@pytest.mark.parametrize("rotation", [rotate, rotate_neighbours])
def test_the_gradient_of_a_rotation_stores_only_that_of_its_projection(rotation):
    x, w = (meta(rows, 2048).requires_grad_() for rows in (8192, 2048))
    plan = fuser.fuse(rotation, arch="sm_90a").backward_plan(x, w, meta(8192, 64), meta(8192, 64))
    assert plan.scratch_bytes <= 8192 * 2048 * 2 + 2**12


@pytest.mark.parametrize("rotation", [rotate, rotate_neighbours])
def test_the_gradients_of_a_rotation_are_autograds(rotation):
    inputs = [integers(*shape).sign() for shape in ((9, 8), (32, 8), (9, 8), (9, 8))]
    seed = integers(9, 2, 16)

    def gradients(function, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, seed.to(dtype))

    ours, right = gradients(fuser.fuse(rotation), seed.dtype), gradients(rotation, torch.float64)
    for pair in zip(ours, right, strict=True):
        assert_exact(*pair)


def test_a_shifted_lookup_is_zero_just_where_it_leaves_its_table():
    fusion, table = fuser.Fusion(), integers(16) + 100
    values = fusion.input([16], table.dtype)
    for start, count in LOOKUPS:
        index = fuser.ops.iota(fuser.ops.slice(values, 0, 0, count), 0) + start
        found = fuser.ops.gather(values * 2, [index])
        fusion.output(fuser.ops.where((index >= 5) & (index < 16), found, -found))
    for (start, count), result in zip(LOOKUPS, fuser.compile(fusion)(table), strict=True):
        index = torch.arange(count, device=table.device) + start
        found = 2 * table[index % 16] * ((index >= 0) & (index < 16))
        assert_exact(result, torch.where((index >= 5) & (index < 16), found, -found))


def by_groups(x, gain, shift):
    return torch.nn.functional.silu(torch.nn.functional.group_norm(x, 4, gain, shift))


def by_flat_groups(x, gain, shift):
    normed = torch.nn.functional.rms_norm(x.view(len(x), 4, -1), [x[0].numel() // 4])
    return normed.view(x.shape) * gain[:, None, None] + shift[:, None, None]


@pytest.mark.parametrize("norm", [by_groups, by_flat_groups])
def test_a_norm_by_groups_applies_its_gains_in_the_same_kernel(norm):
    large = meta(32, 64, 32, 32), meta(64), meta(64)
    assert len(fuser.fuse(norm, arch="sm_90a").plan(*large).kernels) == 1
    inputs = [random(*shape, dtype=torch.float32) for shape in ((2, 8, 3, 5), (8,), (8,))]
    torch.testing.assert_close(fuser.fuse(norm)(*inputs), norm(*inputs))


def test_a_sum_that_a_mask_leaves_one_term_is_that_term():
    fusion, x = fuser.Fusion(), integers(5, 3, 8)
    values = fusion.input(x.shape, x.dtype)
    index = fuser.ops.iota(values, 1)
    for first, stop in ((0, 1), (1, 2), (2, 3), (0, 2), (2, 1)):
        later = fuser.ops.where(index < first, 0.0, values)
        fusion.output(fuser.ops.sum(fuser.ops.where(index < stop, later, 0.0), 1))
    right = x[:, 0], x[:, 1], x[:, 2], x[:, 0] + x[:, 1], x[:, 0] * 0
    for pair in zip(fuser.compile(fusion)(x), right, strict=True):
        assert_exact(*pair)
