import pickle

import pytest
import support
import torch
from interpreter import evaluate
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import fuser
from fuser import ops
from fuser.language.handles import graph_of
from fuser.language.torchlike import as_torch

UNARY = "abs neg relu reciprocal exp exp2 expm1 tanh sigmoid erf sin cos floor ceil"
OF_POSITIVES = "log log2 log1p sqrt rsqrt"
# Each is written once, for `m` as torch or as fuser.ops.
FUNCTIONS = {
    **{name: lambda m, x, y, name=name: getattr(m, name)(x) for name in UNARY.split()},
    **{name: lambda m, x, y, name=name: getattr(m, name)(abs(x)) for name in OF_POSITIVES.split()},
    "sums": lambda m, x, y: (x + y) * (y - x) * (x - 2),
    "quotients": lambda m, x, y: x / y + y / x,
    "remainders": lambda m, x, y: x % y + y % x + x // y,
    "powers": lambda m, x, y: x**3 + x**0 + 2**x + abs(x) ** y + abs(y) ** x,
    "ties": lambda m, x, y: m.maximum(x, y) + 3 * m.minimum(y, x),
    "clamp at its bounds": lambda m, x, y: m.clamp(x, -1.5, 0.5),
    "kinks": lambda m, x, y: abs(x - 0.5) + m.relu(x + 1.5),
    "where": lambda m, x, y: m.where(x > y, x * x, -x),
    "unused": lambda m, x, y: y + 0 * (x > 0),
}


def test_every_rule_gives_the_slope_that_torch_does():
    fusion = fuser.Fusion()
    y = fusion.input([None], torch.float32)
    for function in FUNCTIONS.values():
        fusion.output(function(ops, fusion.input([None, None], torch.float32), y))
    y = torch.tensor([-1.5, -0.75, 0.5, 2.0], device=support.device_for())
    leaves = [y[:, None].repeat(1, 4).requires_grad_() for _ in FUNCTIONS]
    seed = support.random(4, 4, dtype=torch.float32)

    found = torch.autograd.grad(fuser.compile(fusion)(y, *leaves), leaves, [seed] * len(leaves))

    for (name, function), leaf, actual in zip(FUNCTIONS.items(), leaves, found, strict=True):
        if name == "remainders":  # torch has no slope for //
            result = leaf % y + y % leaf
        else:
            result = function(torch, leaf, y) + 0 * leaf
        (expected,) = torch.autograd.grad(result, leaf, seed)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, msg=name)


AT_KINKS = {
    "clamp by tensors": lambda x, y: x.clamp(y, y + 1) + x.clamp_min(y) + 2 * x.clamp_max(y),
    "hardtanh": lambda x, y: functional.hardtanh(x) + functional.relu6(3 * y),
    "hardswish": lambda x, y: functional.hardswish(1.5 * x) + functional.hardsigmoid(1.5 * y),
    "elu": lambda x, y: functional.elu(x) + functional.leaky_relu(y) + functional.softplus(x),
    "fmod": lambda x, y: torch.fmod(x, y + 0.25),
    "logaddexp": torch.logaddexp,
    "norms of 0": lambda x, y: (x * 0).norm(dim=1) + (y * 0).norm(3, dim=1) + (x * 0).std(1),
    "norm below 1": lambda x, y: x.norm(0.5, 1) + y.norm(0.5, 1),
    "normalize": lambda x, y: functional.normalize(x * 0) + functional.normalize(y),
}


@pytest.mark.parametrize("name", AT_KINKS)
def test_torch_s_functions_have_its_slopes_at_their_kinks(name):
    fusion, function = fuser.Fusion(), AT_KINKS[name]
    with as_torch(fusion, shapes=()):
        fusion.output(function(*(fusion.input([5, 5], torch.float32) for _ in "xy")))
    steps = torch.arange(-2.0, 3.0, dtype=torch.float64)
    inputs = [x.clone().requires_grad_() for x in torch.meshgrid(steps, steps, indexing="xy")]
    forward, backward = map(graph_of, fuser.grad(fusion))
    results = evaluate(forward, inputs, rounds=False)
    seed = torch.randn_like(results[-1])
    found = evaluate(backward, [*inputs, *results, seed], rounds=False)
    torch.testing.assert_close(found, list(torch.autograd.grad(function(*inputs), inputs, seed)))


def test_a_maximum_shares_among_ties():
    x = support.integers(5, 9, dtype=torch.float32, limit=1).requires_grad_()
    functions = fuser.fuse(lambda x: x.amax(1)), lambda x: x.amax(1)
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in functions))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[1].amax(),
        lambda x: (x * 0).norm(3),
        lambda x: (x * x, torch.zeros((), device=x.device)),
    ],
    ids=["the maximum of one number", "a hidden slope", "a constant result"],
)
def test_tensors_of_no_dimensions(function):
    x = support.integers(5, dtype=torch.float32).requires_grad_()
    losses = (tree_leaves(f(x))[0].sum() for f in (fuser.fuse(function), function))
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in losses))


def test_an_embedding_s_padding_row_has_no_gradient():
    def embedded(table):
        return torch.embedding(table, torch.arange(3, device=table.device), 1)

    table = support.integers(3, 2, dtype=torch.float32).requires_grad_()
    fuser.fuse(embedded)(table).sum().backward()
    assert table.grad.tolist() == [[1, 1], [0, 0], [1, 1]]


def test_nothing_passes_a_detached_tensor():
    x = support.integers(7, dtype=torch.float32).requires_grad_()
    fuser.fuse(lambda x: x * (x * x).detach())(x).sum().backward()
    support.assert_exact(x.grad, x.detach() ** 2)


def test_an_unused_output_adds_nothing_even_where_its_slope_is_infinite():
    x = torch.tensor([0.0, 1.0, 4.0], device=support.device_for(), requires_grad=True)
    square, _ = fuser.fuse(lambda x: (x * x, x.sqrt()))(x)
    square.sum().backward()
    support.assert_exact(x.grad, 2 * x.detach())


def test_a_hand_schedule_runs_forward_and_its_maths_is_differentiated():
    fusion = fuser.Fusion("by_hand")
    x = fusion.input([None, None], torch.float32)
    fusion.output(total := ops.logsumexp(x, 1))
    fusion["logsumexp_max"].roll(4)
    total.axis(0).parallelize(fuser.ParallelType.BIDx)
    fusion["logsumexp_sum_rolled"].split(1, 4)
    fusion["logsumexp_sum_rolled"].propagate()
    total.propagate(1, parallel=True)
    for tensor in reversed(fusion.tensors):
        if tensor.consumers and not tensor.is_input:
            tensor.inline_at(2, best_effort=True) if len(tensor.axes) > 1 else None
    program = pickle.loads(pickle.dumps(fuser.compile(fusion)))
    x = support.random(3, 10, dtype=torch.float32).requires_grad_()
    with fuser.record() as launched:
        program(x).sum().backward()
    assert launched[0].name == "fuser_by_hand" and program.backward_plan(x).saved_bytes == 0
    torch.testing.assert_close(x.grad, x.detach().softmax(1))


def test_a_second_derivative_is_refused_even_through_what_was_not_saved():
    x = support.integers(7, dtype=torch.float32).requires_grad_()
    (first,) = torch.autograd.grad(fuser.fuse(torch.exp)(x).sum(), x, create_graph=True)
    with pytest.raises(fuser.InputError, match="first derivatives only"):
        torch.autograd.grad(first.sum() + x.sum(), x)
