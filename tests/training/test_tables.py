"""The gradients of tensors that are read at computed indices."""

import math

import pytest
import support
import torch

import fuser

INDICES = {
    "relative": lambda i, j: i - j + 69,
    "from the end": lambda i, j: j - i,
    "buckets": lambda i, j: ((i - j).abs().float() + 1.5).log2().long() + 8 * (i > j),
    "of both": lambda i, j: (3 * i + j) % 17,
}


def biased(index):
    def attend(q, k, v, table):
        i, j = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
        scores = q @ k.mT * 0.2 + table[:, index(i[:, None], j)]
        return scores.masked_fill(j > i[:, None] + 9, -math.inf).softmax(-1).to(v.dtype) @ v

    return attend


def assert_table_s_gradient(function, table, *others, limit=3e-3):
    table.requires_grad_()
    out = fuser.fuse(function)(*others, table)
    seed = support.random(*out.shape, dtype=out.dtype)
    exact = function(*(x.double() if x.is_floating_point() else x for x in others), table.double())
    (found,), (expected,) = (torch.autograd.grad(y, table, seed.to(y)) for y in (out, exact))
    assert (found - expected).norm() <= limit * expected.norm()
    return found


@pytest.mark.parametrize("name", INDICES if support.HAS_GPU else ["buckets"])
def test_a_bias_of_the_scores(name):
    q, k, v = (support.random(2, 2, length, 32) for length in (40, 70, 70))
    table = support.random(2, 140, dtype=torch.float32)
    assert_table_s_gradient(biased(INDICES[name]), table, q, k, v)


@pytest.mark.parametrize("name", INDICES)
def test_no_scores_are_stored_for_it(name):
    q, k, v = (support.meta(4, 16, 4096, 128, dtype=torch.bfloat16) for _ in range(3))
    table = support.meta(16, 8192, dtype=torch.float32)
    inputs = [x.requires_grad_() for x in (q, k, v, table)]
    plan = fuser.fuse(biased(INDICES[name]), arch="sm_90a").backward_plan(*inputs)
    assert plan.scratch_bytes + plan.saved_bytes < 6 * q.nbytes


@pytest.mark.parametrize("rows", [0, 50])
def test_an_embedding(rows):
    tokens = torch.randint(9, [3, rows], device=support.device_for())
    table = support.random(11, 24, dtype=torch.float32)
    assert_table_s_gradient(lambda tokens, table: table[tokens].tanh(), table, tokens, limit=1e-5)


def test_deterministic_algorithms_add_in_any_order_alike():
    tokens = torch.randint(4, [200], device=support.device_for())
    seed = support.random(200, 8, dtype=torch.float32) * torch.logspace(-4, 0, 8).to(tokens.device)
    seed[tokens == 3, 0], order = math.inf, torch.randperm(200)
    table = support.random(4, 8, dtype=torch.float32).requires_grad_()
    lookup = fuser.fuse(lambda tokens, table: table[tokens])
    torch.use_deterministic_algorithms(True)
    try:
        found = [
            torch.autograd.grad(lookup(tokens[x], table), table, seed[x])[0] for x in (order, ...)
        ]
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(*found)
    expected = torch.zeros_like(table).double().index_add(0, tokens, seed.double())
    torch.testing.assert_close(found[0], expected.float(), rtol=1e-6, atol=0)


def test_a_row_s_sum_of_a_product_is_added_once():
    """Several threads hold each, as the fragments of the product did."""
    x, weight = support.random(48, 64), support.random(24, 64)
    gains = support.random(3, dtype=torch.float32)

    def layer(x, weight, gains):
        row = torch.arange(x.shape[0], device=x.device) % 3
        return (x @ weight.T) * gains[row][:, None]

    assert_table_s_gradient(layer, gains, x, weight)
