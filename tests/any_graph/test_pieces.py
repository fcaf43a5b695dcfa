"""Reductions and slices of a cat work on its pieces, and a maximum is found once."""

import math

import pytest
import support
import torch

import fuser
from fuser import ops
from fuser.ir.algebra.simplifying import simplified
from fuser.ir.graph.operations import Gather, function_of
from fuser.language.handles import graph_of


def beside_a_product(finish, width):
    """finish(cat([y, x @ w.T, y])), with y in another type."""
    fusion = fuser.Fusion()
    x, w = (fusion.input([None, 16], torch.float16) for _ in range(2))
    y = fusion.input([None, width], torch.float16)
    fusion.output(finish(ops.cat([y, ops.linear(x, w), y], -1)))
    return fusion


def count(fusion, test):
    return sum(map(test, simplified(graph_of(fusion)).live.order))


def joins(fusion):
    return count(fusion, lambda tensor: isinstance(tensor.operation, Gather))


@pytest.mark.parametrize(
    ("finish", "width", "columns", "is_whole"),
    [
        (lambda c: c.sum(-1), 1, 24, False),
        (lambda c: (c - 40).amax(-1), 3, 0, False),
        (lambda c: (c * c).mT.sum(), 3, 24, False),
        (lambda c: (c - c.amin(-1, True))[:, 3:-3].sum(0), 3, 24, True),
        (lambda c: (c + 1)[:, 1:3], 4, 24, False),
        (lambda c: c[:, 1:] - c.amax(-1, True), 2, 24, True),
        (lambda c: (c > 2).sum(-1), 1, 24, False),
        (lambda c: (c > 30).any(-1), 2, 24, False),
    ],
)
def test_the_pieces_give_what_the_whole_would(finish, width, columns, is_whole):
    fusion = beside_a_product(finish, width)
    x, w, y = support.integers(20, 16), support.integers(columns, 16), support.integers(20, width)
    whole = torch.cat([y, x @ w.T, y], -1).float()
    support.assert_exact(fuser.compile(fusion)(x, w, y), finish(whole))
    assert is_whole or not joins(fusion)


def test_two_cats_that_meet_are_cut_alike():
    def total(x, w, y):
        return (torch.cat([x @ w.T, y], -1) + torch.cat([-(x @ w.T), y * y], -1)).float().sum(-1)

    inputs = support.integers(20, 16), support.integers(24, 16), support.integers(20, 3)
    support.assert_exact(fuser.fuse(total)(*inputs), total(*inputs))


def with_sinks(q, k, v, sinks):
    joined = torch.cat([q @ k.mT / 8, sinks[:, None, None].expand(-1, q.shape[1], 1)], -1)
    joined = joined - joined.max(-1, keepdim=True).values
    return joined.softmax(-1, dtype=joined.dtype)[..., :-1] @ v


def with_sinks_first(q, k, v, sinks):
    joined = torch.cat([sinks[:, None, None].expand(-1, q.shape[1], 1), q @ k.mT / 8], -1)
    weights = (joined - joined.logsumexp(-1, True)).exp()
    return weights[..., 1:] @ v


@pytest.mark.parametrize("attend", [with_sinks, with_sinks_first])
def test_attention_with_sinks_is_one_kernel_that_stores_no_scores(attend):
    fused = fuser.fuse(attend)
    plan = fused.plan(*[support.meta(32, 4096, 64)] * 3, support.meta(32))
    assert len(plan.kernels) == 1 and plan.scratch_bytes < 2**20
    inputs = [support.random(3, length, 64) for length in (24, 150, 150)]
    inputs.append(torch.tensor([-math.inf, 4, 60]).to(inputs[0]))
    expected = attend(*(x.double() for x in inputs))
    torch.testing.assert_close(fused(*inputs).double(), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("function", "maxima"),
    [
        (lambda x: (x - x.amax(-1, True)).amax(-1), 1),
        (lambda x: (x - x.amax(-1, True).maximum(x.sum(-1, True))).amax(-1), 1),
        (lambda x: (x - x.amax(0, True)).amax(-1), 2),
        (lambda x: (x - x.amax(-1)).amax(-1), 2),
        (lambda x: x.amax(-1).where(x.ne(-math.inf).any(-1), 7.0), 1),
        (lambda x: x.amax(-1).where(x.ne(-math.inf).any(0), 7.0), 2),
    ],
)
def test_what_follows_from_a_maximum_has_the_same_bits(function, maxima):
    fusion = fuser.Fusion()
    fusion.output(function(fusion.input([None, None], torch.float32)))
    x = support.integers(6, 6, dtype=torch.float32)
    x[0], x[1, 2], x[2, 3], x[3, 1:] = -math.inf, math.nan, math.inf, -math.inf
    support.assert_exact(fuser.compile(fusion)(x), function(x))
    assert count(fusion, lambda tensor: function_of(tensor) == "max") == maxima
