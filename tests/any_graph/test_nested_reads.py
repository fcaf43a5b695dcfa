"""Gathers from gathers, and the gradients of joined and shared tensors, pass through no memory."""

import pytest
import torch
from support import assert_exact, integers, meta
from torch.nn import functional

import fuser

ROWS, COLUMNS = torch.tensor([3, 0, 3, 5]), torch.tensor([[1, 6], [0, 1], [2, 2]])

TWO_AXES = {
    "padded": lambda x, i, j: functional.pad(x, (0, 0, 1, 2, 2, -1)),
    "rolled": lambda x, i, j: x.roll((2, -3, 1), (0, 1, 2)),
    "repeated": lambda x, i, j: x.repeat_interleave(2, 0).repeat_interleave(3, 1),
    "expanded": lambda x, i, j: x[:, None, :, None].expand(6, 2, 7, 3, 8),
    "picked": lambda x, i, j: x[i][:, j],
    "turned": lambda x, i, j: x[:, j].permute(3, 1, 0, 2)[:, :, i],
    "blocks": lambda x, i, j: torch.cat([torch.cat([x, -x], 1), torch.cat([2 * x, x], 1)]),
}


@pytest.mark.parametrize("name", TWO_AXES)
def test_gathers_along_several_axes_are_one_kernel(name):
    x, function = integers(6, 7, 8), lambda *inputs: TWO_AXES[name](*inputs) + 1
    with fuser.record() as launched:
        result = fuser.fuse(function)(x, ROWS.to(x.device), COLUMNS.to(x.device))
    assert_exact(result, function(x, ROWS, COLUMNS))
    assert len(launched) == 1


def test_a_gather_among_gathered_rows_stays_apart():
    x = integers(6, 7, 8)
    rows, again = ROWS.to(x.device), torch.tensor([2, 2, 0], device=x.device)
    assert_exact(fuser.fuse(lambda x, i, j: x[i][j] + 1)(x, rows, again), x[rows][again] + 1)


def merged_patches(x, gain):
    corners = [x[:, row::2, column::2] for row in (0, 1) for column in (0, 1)]
    joined = torch.cat(corners, -1)
    return joined * joined.sum(-1, keepdim=True) * gain


def by_experts(x, w):
    return torch.einsum("besd,efd->besf", x, w)


@pytest.mark.parametrize(
    ("function", "small", "large", "most_mib"),
    [
        (merged_patches, [(2, 4, 6, 8), (32,)], [(32, 56, 56, 96), (384,)], 40),
        (by_experts, [(3, 2, 4, 32), (2, 32, 32)], [(8, 8, 16, 1024), (8, 1024, 1024)], 8),
    ],
)
def test_the_gradient_stores_no_copy_for_each_part(function, small, large, most_mib):
    fused = fuser.fuse(function, arch="sm_90a")
    plan = fused.backward_plan(*(meta(*shape).requires_grad_() for shape in large))
    assert plan.scratch_bytes <= most_mib << 20

    inputs = [integers(*shape).clamp(-1, 1).requires_grad_() for shape in small]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    seed = integers(*function(*wide).shape).clamp(-1, 1)
    found = torch.autograd.grad(fused(*inputs), inputs, seed)
    for ours, right in zip(found, torch.autograd.grad(function(*wide), wide, seed), strict=True):
        assert_exact(ours, right)


def test_a_factor_that_would_load_element_by_element_is_stored_first():
    product = fuser.fuse(lambda x, w, order: x[:, order] @ w, arch="sm_90a")
    plan = product.plan(meta(4096, 4096), meta(4096, 512), meta(4096, dtype=torch.int64))
    assert [bool(kernel.config.tile) for kernel in plan.kernels][:2] == [False, True]
