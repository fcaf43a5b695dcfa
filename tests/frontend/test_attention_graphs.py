"""Attention and its relatives written from `ops`: each is one kernel, by the same primitives."""

import pytest
import support
import torch
from attention_reference import (
    MAIN_TARGETS,
    assert_near_product,
    main_targets_or,
    operands,
    probabilities,
)

import fuser
from fuser import ops

main_targets = pytest.mark.parametrize("arch", MAIN_TARGETS)


def run(arch, define, *inputs, kernels=1):
    """Only the last dimension of each input is fixed."""
    with fuser.Fusion() as fusion:
        tensors = [fusion.input([None] * (t.ndim - 1) + [t.shape[-1]], t.dtype) for t in inputs]
        results = define(*tensors)
        for result in results if isinstance(results, tuple) else [results]:
            fusion.output(result)
    with fuser.record() as launched:
        outputs = fuser.compile(fusion, arch=arch)(*inputs)
    assert kernels is None or len(launched) == kernels
    return outputs


def half(t):
    return ops.cast(t, torch.float16)


def scores(q, k):
    return ops.matmul(q, ops.permute(k, [*range(k.ndim - 2), -1, -2])) * 0.125


def by_hand(s, axis):
    weights = ops.exp(s - ops.max(s, [axis], keepdim=True))
    return weights / ops.sum(weights, [axis], keepdim=True)


@pytest.mark.parametrize("softmax", [ops.softmax, by_hand])
@main_targets
def test_matmul_softmax_matmul(arch, softmax):
    q, k, v = operands(arch, leading=(2,))
    out = run(arch, lambda q, k, v: half(half(softmax(scores(q, k), -1)) @ v), q, k, v)
    assert_near_product(out, probabilities(q, k)[0], v)


@main_targets_or("sm_80")
def test_from_the_core_operations_with_a_float32_result(arch):
    def define(q, k, v):
        rows = ops.broadcast(q, [False, True, False])
        s = ops.fused_multiply_sum(rows, ops.broadcast(k, [True, False, False]), [2])
        return ops.matmul(half(ops.softmax(s * 0.125, -1)), v)

    q, k, v = operands(arch, leading=())
    out = run(arch, define, q, k, v)
    assert out.dtype is torch.float32
    assert_near_product(out.half(), probabilities(q, k)[0], v)


@main_targets
def test_one_input_as_query_key_and_value(arch):
    _, x, _ = operands(arch, leading=(2,))
    out = run(arch, lambda x: half(half(ops.softmax(scores(x, x), -1)) @ x), x)
    assert_near_product(out, probabilities(x, x)[0], x)


@main_targets
def test_logsumexp_of_a_product(arch):
    q, k, _ = operands(arch, 70, 400, leading=())
    lse = run(arch, lambda q, k: ops.logsumexp(scores(q, k), -1), q, k)
    torch.testing.assert_close(lse, probabilities(q, k)[1].float())


@main_targets
def test_relu_between_two_products(arch):
    device = support.device_for(arch)
    a, b, c = (support.integers(rows, 64, device=device) for rows in (70, 400, 400))
    out = run(arch, lambda a, b, c: half(ops.relu(ops.linear(a, b))) @ c, a, b, c)
    support.assert_exact(out, (a.double() @ b.double().T).relu() @ c.double())


@main_targets_or("sm_90a")
def test_sigmoid_attention(arch):
    q, k, v = operands(arch, leading=(2,))
    out = run(arch, lambda q, k, v: half(half(ops.sigmoid(scores(q, k))) @ v), q, k, v)
    assert_near_product(out, (q.double() @ k.double().mT * 0.125).sigmoid(), v)


@main_targets_or("sm_90a")
def test_a_scale_on_the_query_and_a_gate_on_the_output(arch):
    def define(q, k, v, gate):
        return half((half(ops.softmax(scores(q * 0.5, k), -1)) @ v) * gate)

    q, k, v = operands(arch, leading=(2,))
    gate = support.integers(*q.shape, device=q.device).sign().clamp(max=0) * 2 + 1
    out = run(arch, define, q, k, v, gate)
    assert_near_product(out * gate, probabilities(q * 0.5, k)[0], v)


@pytest.mark.parametrize("axis", [-1, -2])
@main_targets_or("sm_80")
def test_all_extents_equal_and_either_softmax_axis(arch, axis):
    def define(q, k, v):
        return half(half(ops.softmax(scores(q, k), axis)) @ v)

    q, k, v = operands(arch, 16, 16, 16, leading=(16,))
    p = (q.double() @ k.double().mT * 0.125).softmax(axis)
    assert_near_product(run(arch, define, q, k, v, kernels=None), p, v)


@main_targets_or("sm_90a")
def test_probabilities_as_an_output_too(arch):
    def define(q, k, v):
        p = ops.softmax(scores(q, k), -1)
        return half(half(p) @ v), p

    q, k, v = operands(arch, 20, 150, leading=(2,))
    out, p = run(arch, define, q, k, v, kernels=None)
    expected, _ = probabilities(q, k)
    torch.testing.assert_close(p, expected.float())
    assert_near_product(out, expected, v)
