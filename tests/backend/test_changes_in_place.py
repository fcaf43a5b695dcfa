"""A change to what a compiled backward pass keeps leaves the gradient right, or is an error."""

import pytest
import support
import torch
from compiling import Compiled
from torch.nn import functional

import fuser

fused = fuser.fuse(lambda x: (x @ x.mT).softmax(-1) @ x)


def attend(x):
    return fuser.attention(x, x, x)


def gradient(function, changed=lambda x, results: []):
    """Of the first result's sum, once the tensors that `changed` picks have been overwritten."""
    torch.manual_seed(0)
    x = (support.random(1, 2, 16, 16) / 2).requires_grad_()
    results = function(x)
    total = results[0].float().sum()
    for each in changed(x, results):
        each.detach().fill_(7)
    return torch.autograd.grad(total, x)[0]


def assert_results_may_change(compiled, function):
    found = gradient(compiled, lambda x, results: results)
    support.assert_exact(found, gradient(compiled))
    torch.testing.assert_close(found, gradient(function), atol=1e-2, rtol=1e-2)


RETURNS = {
    "a view": lambda x: [attend(x).mT],
    "chunks": lambda x: attend(x).chunk(2, -1),
    "detached": lambda x: [(out := attend(x)).sum(), out.detach().mT],
    "grouped heads": lambda x: [fuser.attention(x.view(1, 4, 8, 16), x, x, enable_gqa=True)],
    "a fused function's": lambda x: [fused(x)[:, 1:]],
    "an operand": lambda x: [attend(y := x.sin()) * 2, y.mT],
}


@pytest.mark.parametrize("function", RETURNS.values(), ids=RETURNS)
def test_a_returned_view_may_be_changed(function):
    torch._dynamo.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_results_may_change(compiled, function)


def test_a_clone_that_inductor_drops_may_be_changed():
    def function(x):
        return [attend(x).clone().mT]

    assert_results_may_change(Compiled(function, with_inductor=True), function)


def test_so_may_those_of_sdpa_that_the_backend_takes():
    def function(x):
        y = x.sin()
        return [functional.scaled_dot_product_attention(y, y, y).mT, y.mT]

    compiled = Compiled(function, options={"emulate": True})
    assert_results_may_change(compiled, function)
    assert compiled.took("attention, with its backward") == 1


@pytest.mark.parametrize(
    "function",
    [lambda x: [attend(x)], lambda x: [attend(x).transpose(1, 2).flatten(2) @ x.view(32, 16)]],
    ids=["returned as it is", "projected"],
)
def test_other_graphs_get_no_copy(function):
    graphs = []
    torch._dynamo.reset()
    gradient(torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph))
    assert "attention" in graphs[0].code and "flip" not in graphs[0].code


def test_a_change_to_an_input_whose_view_is_kept_is_an_error():
    compiled = Compiled(lambda x: [fuser.matmul(x, x[0, 0])], with_inductor=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(compiled, lambda x, results: [x])


def test_so_is_one_to_an_input_whose_clone_inductor_drops():
    compiled = Compiled(lambda x: [attend(x.clone().mT)], with_inductor=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(compiled, lambda x, results: [x])
