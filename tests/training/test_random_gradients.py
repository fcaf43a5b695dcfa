"""The gradients of random fusions, against autograd through the float64 interpreter."""

import os

import pytest
import support
import torch
from any_graph.random_graphs import SMALL, RandomGraph
from interpreter import evaluate

import fuser
from fuser.language.handles import graph_of

SEEDS = range(*map(int, os.environ.get("GRADIENT_SEEDS", "0 60").split()))


def leaves_of(case):
    """Most of the floating arguments take a gradient, and at least the first."""
    is_float = [isinstance(x, torch.Tensor) and x.is_floating_point() for x in case.inputs]
    chosen = [flag and (not n or case.chance(0.8)) for n, flag in enumerate(is_float)]
    return [
        x.detach().requires_grad_() if c else x for x, c in zip(case.inputs, chosen, strict=True)
    ]


def exact_gradients(case, inputs, seeds):
    doubles = [
        x.detach().cpu().double().requires_grad_() if getattr(x, "requires_grad", False) else x
        for x in inputs
    ]
    outputs = evaluate(case.graph, doubles, rounds=False)
    total = sum((y * seed.cpu()).sum() for y, seed in zip(outputs, seeds, strict=True))
    wanted = [x for x in doubles if getattr(x, "requires_grad", False)]
    total = total + 0 * sum(x.sum() for x in wanted)  # as an output may depend on none
    return torch.autograd.grad(total, wanted)


def seeds_for(outputs):
    return [torch.randn(y.shape).to(y.device, y.dtype) for y in outputs]


@pytest.mark.parametrize("seed", SEEDS)
def test_both_passes_are_right_without_rounding(seed):
    case = RandomGraph(seed, SMALL, "cpu")
    inputs = leaves_of(case)
    forward, backward = map(graph_of, fuser.grad(case.fusion, *inputs))
    with torch.no_grad():
        results = evaluate(forward, inputs, rounds=False)
        seeds = seeds_for(results[-len(case.graph.outputs) :])
        found = evaluate(backward, [*inputs, *results, *seeds], rounds=False)
    torch.testing.assert_close(
        found, list(exact_gradients(case, inputs, seeds)), rtol=1e-6, atol=1e-7
    )


@pytest.mark.parametrize(
    "seed", SEEDS if support.HAS_GPU or "GRADIENT_SEEDS" in os.environ else [3, 5, 6, 7, 9, 104]
)
def test_a_program_s_gradients_are_close(seed):
    case = RandomGraph(seed, SMALL, support.device_for(), half_types=[torch.float16])
    inputs = leaves_of(case)
    outputs = fuser.compile(case.fusion)(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    seeds = seeds_for(outputs)
    found = torch.autograd.grad(
        outputs, [x for x in inputs if getattr(x, "requires_grad", False)], seeds
    )
    expected = exact_gradients(case, inputs, seeds)
    scale = max(x.norm() for x in expected)  # as some cancel to nothing
    for actual, exact in zip(found, expected, strict=True):
        assert (actual.cpu() - exact).norm() <= 0.02 * exact.norm() + 0.002 * scale + 1e-3
