"""A number that is made of symbolic sizes may be negative, although no size is."""

import math

import pytest
import support
import torch

import fuser


def shifted_mask(x, y):
    places = torch.arange(x.shape[0], device=x.device) + (x.shape[0] - y.shape[0])
    return torch.where(places[:, None] >= 0, x, 0.0), y.sum()


def scaled_scores(x, y):
    return (x @ y.T) * (x.shape[0] - y.shape[0])


def attention(x, y):
    hidden = torch.arange(y.shape[0], device=x.device) == 1
    return scaled_scores(x, y).masked_fill(hidden, -math.inf).softmax(-1) @ y, x.sum()


def logsumexp(x, y):
    return (scaled_scores(x, y).logsumexp(-1),)


@pytest.mark.parametrize("function", [shifted_mask, attention, logsumexp])
def test_a_number_made_of_sizes_keeps_its_sign(function):
    fused = fuser.fuse(function)
    fused.plan(support.integers(4, 16), support.integers(5, 16))  # the next lengths are symbolic
    x, y = support.integers(6, 16, limit=1), support.integers(70, 16, limit=1)
    expected = function(x.double(), y.double())[0].half()
    torch.testing.assert_close(fused(x, y)[0], expected, atol=2e-3, rtol=2e-3)
