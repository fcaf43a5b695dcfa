"""A well-formed fusion always compiles, and its plan gives its values."""

from unittest import mock

import pytest
import support
import torch
from graphs import as_tuple, check, define
from interpreter import evaluate
from random_graphs import REAL, SMALL, RandomGraph

import fuser
from fuser.arch.targets import TARGETS
from fuser.codegen.lower import lower
from fuser.scheduler import outlines, planning

HALF, BRAIN = torch.float16, torch.bfloat16


def half_types(arch):
    return (HALF, BRAIN) if TARGETS[arch].has_bfloat16 else (HALF,)


@pytest.fixture
def refusals(monkeypatch):
    """Why each choice of the planner's that had to be taken back was refused."""
    found, create = [], planning.Refusal.__init__

    def record(self, choice, error):
        found.append(str(error))
        create(self, choice, error)

    monkeypatch.setattr(planning.Refusal, "__init__", record)
    return found


@pytest.mark.parametrize("arch", TARGETS)
def test_random_graphs_of_real_sizes_compile(arch):
    first = 4 * list(TARGETS).index(arch)
    for seed in range(first, first + 4):
        case = RandomGraph(seed, REAL, "meta", half_types(arch))
        plan = fuser.compile(case.fusion, arch=arch).plan(*case.inputs)
        has_results = any(0 not in case.shape(output) for output in case.fusion.outputs)
        assert plan.kernels or not has_results, seed


@pytest.mark.parametrize("seed", range(12))
def test_small_random_graphs_are_right(seed, free_launches):
    arch = ("sm_90a", "sm_80", "sm_100a")[seed % 3]
    case = RandomGraph(seed, SMALL, support.device_for(arch))
    results = as_tuple(fuser.compile(case.fusion, arch=arch)(*case.inputs))
    rounded, exact = (evaluate(case.graph, case.inputs, rounds=x) for x in (True, False))
    for result, written, expected in zip(results, rounded, exact, strict=True):
        errors = (written - expected).abs() * 4 + expected.abs() * 1e-4
        allowed = max(errors.flatten().tolist(), default=0) + 1e-5
        torch.testing.assert_close(result.cpu().double(), expected, rtol=0, atol=allowed)


def _gated(o, x, gate, up):
    x = o.cast(x * 0.5, HALF)
    return o.silu(o.linear(x, gate)) * o.linear(x, up)


meta = support.meta


def _two_prologues(o, x, a, b):
    scores = o.linear(o.cast(a * b, HALF), x) + o.linear(o.cast(a * a, HALF), x)
    return o.matmul(o.cast(o.relu(scores), HALF), x)


ONCE_REFUSED = {
    "a broadcast result": (
        lambda o, a, b: o.cast(o.broadcast(a @ b, [False, True, False]), BRAIN),
        [meta(1024, 64), meta(64, 512)],
    ),
    "an operand that is an output": (
        lambda o, x, w: (y := o.cast(w, BRAIN), o.linear(x, y)),
        [meta(3, 2, 129, dtype=BRAIN), meta(1, 16, 129, dtype=torch.float32)],
    ),
    "a result's Gram matrix, in a third product": (
        lambda o, a, b, w: o.linear(o.cast(o.linear(y := o.cast(a @ b, HALF), y), HALF), w),
        [meta(80, 64), meta(64, 128), meta(80, 80)],
    ),
    "a log-sum-exp between products": (
        lambda o, a, b, c: o.cast((s := a @ b) - o.logsumexp(s, -1, True), HALF) @ c,
        [meta(4096, 64), meta(64, 63), meta(63, 128)],
    ),
    "a log-sum-exp of a second product, before a third": (
        lambda o, a, b, c, d: o.cast(o.logsumexp(o.cast(a @ b, HALF) @ c, -1), HALF) @ d,
        [meta(32, 1024, 64), meta(64, 512), meta(512, 63), meta(1024, 128)],
    ),
    "a squeezed result": (
        lambda o, a, b: o.cast(o.relu((a @ b)[0]), HALF),
        [meta(1, 1024, 4096), meta(4096, 4096)],
    ),
    "a product of one column, added to its factor": (
        lambda o, x, y, w: o.linear(z := o.cast(x * y, HALF), w) + z,
        [meta(256, 1000), meta(256, 1000), meta(1, 1000)],
    ),
    "a factor's scale of one element": (
        lambda o, x, scale, w: o.cast(x * scale, HALF) @ w,
        [meta(128, 4096), meta(1, 1), meta(4096, 4096)],
    ),
    "two prologues of one source": (
        _two_prologues,
        [meta(128, 64), meta(512, 64), meta(512, 64)],
    ),
    "two products of one vector": (_gated, [meta(128), meta(50257, 128), meta(50257, 128)]),
}


@pytest.mark.parametrize("name", ONCE_REFUSED)
def test_the_planner_proposes_nothing_that_the_lowering_refuses(name, refusals):
    function, inputs = ONCE_REFUSED[name]
    for arch, is_symbolic in [("sm_90a", False), ("sm_80", True), ("sm_100a", False)]:
        assert fuser.compile(define(function, inputs, is_symbolic), arch=arch).plan(*inputs).kernels
        assert not refusals, (arch, is_symbolic)


def test_two_prologues_of_one_source_are_one_kernel():
    inputs = (support.integers(rows, 64, limit=1) for rows in (100, 150, 150))
    assert len(check(_two_prologues, *inputs, symbolic=False, exact=True)) == 1


def test_the_gradient_of_a_batch_of_one_is_planned_without_refusals(refusals):
    layer = fuser.fuse(lambda x, w: torch.einsum("bchw,oc->bohw", x, w).relu(), arch="sm_90a")
    layer.backward_plan(meta(1, 256, 56, 56).requires_grad_(), meta(256, 256))
    assert not refusals


def test_many_refusals_cost_few_searches(monkeypatch):
    def chain(o, x):
        for _ in range(12):
            x = o.relu(x) * x - 1
        return x

    def lower_only_short_kernels(graph, *others):
        if len(graph.live.order) > 12:
            raise fuser.ScheduleError("It is too long.")
        return lower(graph, *others)

    searches = mock.Mock(wraps=outlines.cheapest_cuts)
    monkeypatch.setattr(planning, "_MOST_SEARCHES", 3)
    monkeypatch.setattr(outlines, "cheapest_cuts", searches)
    monkeypatch.setattr("fuser.runtime.lowering.lower", lower_only_short_kernels)
    assert len(check(chain, support.integers(40, dtype=torch.float32, limit=1), exact=True)) > 1
    assert searches.call_count <= 5


def test_a_batch_of_one_that_is_squeezed_takes_no_kernel():
    def layer(o, x, w):
        y = o.relu(x @ w)
        return y.squeeze(0), o.sum(y, -1)

    assert len(check(layer, support.integers(1, 2, 70, 32), support.integers(32, 64))) == 1


def test_two_products_of_one_vector_are_one_kernel():
    inputs = (support.integers(*shape) for shape in ([72], [300, 72], [300, 72]))
    assert len(check(_gated, *inputs)) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.tensor(2.0).expand(x.shape),
        lambda x: torch.tensor(2.0).expand(3, 5),
        lambda x: (x + 1, torch.tensor(2.0).expand(x.shape) * 3),
        lambda x: torch.tensor(2.0).expand(x.shape).sum(0) + x.sum().expand(4, 1),
        lambda x: torch.ones(()).expand(x.shape).softmax(-1),
    ],
)
def test_one_value_everywhere(function):
    x = support.integers(6, 8, dtype=torch.float32)
    results, references = as_tuple(fuser.fuse(function)(x)), as_tuple(function(x.cpu()))
    for result, expected in zip(results, references, strict=True):
        support.assert_exact(result, expected)
