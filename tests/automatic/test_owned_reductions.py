"""Reductions along axes that blocks own: each tile stores its part, and another kernel merges."""

import pytest
import support
import torch

import fuser
from fuser import ops
from fuser.ir.algebra.partials import partials_of
from fuser.language.handles import graph_of
from fuser.scheduler import planning


class Torch:
    """The few operations that the cases use."""

    sum, max, mean, where = torch.sum, torch.amax, torch.mean, torch.where
    logsumexp, softmax, cast = torch.logsumexp, torch.softmax, torch.Tensor.to


def both_logsumexps(ops, y):
    return ops.logsumexp(y * 0.25, -1), ops.logsumexp(y * 0.25, -2)


def both_maxima(ops, y):
    return ops.max(y - 1000, -1), ops.max(y - 1000, -2)


def stored_with_column_sums(ops, y):
    return ops.sum(y + 1, -2), ops.cast(y + 1, torch.float16)


def stored_with_row_squares(ops, y):
    return ops.cast(y, torch.float16), ops.mean(y * y, -1)


def stored_with_row_variances(ops, y):
    deviations = y - ops.mean(y, -1, keepdim=True)
    return ops.cast(y, torch.float16), ops.mean(deviations * deviations, -1)


def batch_norm_statistics(ops, y):
    y = y + 30000  # whose squares would cancel
    mean = ops.mean(y, -2, keepdim=True)
    return ops.cast(y, torch.float16), mean, ops.mean((y - mean) ** 2, -2)


def total_and_counts(ops, y):
    return ops.sum(y + 1, list(range(y.ndim))), ops.sum(ops.cast(y >= 0, torch.int32), -2)


def masked_expectation(ops, y):
    s = ops.where(y > 12, y * 0.25, -torch.inf)  # whole pieces see nothing
    return ops.logsumexp(s, -1), ops.sum(ops.softmax(y * 0.25, -2) * y, -2)


def defined(case, shapes=([None, None], [None, None])):
    fusion = fuser.Fusion()
    x, w = (fusion.input(shape, torch.float16) for shape in shapes)
    for result in case(ops, ops.linear(x, w)):
        fusion.output(result)
    return fusion


@pytest.fixture
def in_pieces(monkeypatch):
    """Small calls would find other plans as quick."""
    found = planning.partial_choices

    def free(*arguments):
        return [planning.replace(x, us=x.us / 1000) for x in found(*arguments)]

    monkeypatch.setattr(planning, "partial_choices", free)


def check(case, arch, x_shape, w_shape, is_static=False):
    x, w = (
        support.integers(*shape, device=support.device_for(arch)) for shape in (x_shape, w_shape)
    )
    shapes = [list(t.shape) if is_static else [None] * t.ndim for t in (x, w)]
    program = fuser.compile(defined(case, shapes), arch=arch)
    assert "each tile reduces its own part" in " ".join(str(program.plan(x, w)).split())
    for ours, exact in zip(program(x, w), case(Torch, x.double() @ w.double().mT), strict=True):
        torch.testing.assert_close(ours, exact.to(ours.dtype), atol=1e-4, rtol=1e-4)


CASES = [both_logsumexps, both_maxima, stored_with_column_sums, stored_with_row_squares]
CASES += [batch_norm_statistics, total_and_counts, masked_expectation]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("case", CASES)
def test_ragged_tiles_give_the_right_values(in_pieces, case, arch):
    check(case, arch, (135, 16), (72, 16))


@pytest.mark.parametrize("arch", ["sm_70", "sm_100a"])
def test_other_layouts_of_the_sums(in_pieces, arch):
    check(both_logsumexps, arch, (135, 16), (40, 16))


@pytest.mark.parametrize("case", [both_logsumexps, total_and_counts])
def test_a_batch_of_products_smaller_than_a_tile(in_pieces, case):
    check(case, "sm_90a", (3, 21, 16), (3, 37, 16), is_static=True)


def test_the_results_of_rows_and_of_columns_may_be_added(in_pieces):
    def symmetric(ops, y):
        return ops.max(y, 0) + ops.max(y, 1), ops.sum(y, 1)

    check(symmetric, "sm_90a", (136, 16), (136, 16), is_static=True)


def test_a_sum_that_waits_for_the_other_axis_has_no_pieces():
    def weighted_by_row_maxima(ops, y):
        weights = ops.softmax(y, 0) * ops.max(y, 1, keepdim=True)
        return ops.sum(weights, 0), ops.logsumexp(y, 1)

    assert partials_of(graph_of(defined(weighted_by_row_maxima))) is None


@pytest.mark.parametrize(
    ("case", "rows", "columns", "depth"),
    [
        (both_logsumexps, 16384, 16384, 768),
        (stored_with_row_variances, 8192, 4096, 2048),
        (batch_norm_statistics, 65536, 1024, 1024),
        (stored_with_column_sums, 8192, 4096, 4096),
    ],
)
def test_a_large_product_is_computed_once_and_not_read_again(case, rows, columns, depth):
    program = fuser.compile(defined(case), arch="sm_90a")
    inputs = support.meta(rows, depth), support.meta(columns, depth)
    plan = program.plan(*inputs)
    assert [kernel.config.tile is not None for kernel in plan.kernels].count(True) == 1
    assert plan.scratch_bytes < rows * columns
    assert not any(kernel.spill_bytes for kernel in program.kernels(*inputs))
