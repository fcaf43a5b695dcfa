"""A fused function under torch's gradient modes and default dtype."""

import pytest
import support
import torch
from torch.nn import functional

import fuser
from fuser import DefinitionError, ops


def leaf():
    return support.random(6, 8, dtype=torch.float32).requires_grad_()


def with_gradient(function, x):
    return (y := function(x)), *torch.autograd.grad(y, x, y.detach())


def scaled_by_its_greatest(x):
    with torch.no_grad():
        greatest = x.T[:3].abs().amax(0)
        greatest += 1
    return functional.relu(x / greatest[:, None], inplace=True)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_no_gradient_passes_through_no_grad(is_compiled):
    fused, x = fuser.fuse(scaled_by_its_greatest), leaf()
    if is_compiled:
        fused = torch.compile(fused, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        fused(x)  # whose trace must not serve the next call
    torch.testing.assert_close(with_gradient(fused, x), with_gradient(scaled_by_its_greatest, x))


def test_no_gradient_passes_through_ops_under_inference_mode():
    @fuser.fuse
    def function(x):
        with torch.inference_mode():
            turned, first, doubled = ops.permute(x, [1, 0]), ops.slice(x, 0, 0, 1), ops.add(x, x)
        return x + turned.T + first + doubled

    y, gradient = with_gradient(function, leaf())
    assert torch.equal(gradient, y)


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:Converting a tensor")
def test_a_new_tensor_takes_values_and_no_gradient():
    def function(x):
        copies = torch.tensor(x) + x.new_tensor(x) + torch.tensor([x[0, 0]], device=x.device)
        return copies + torch.as_tensor(x)

    x = leaf()
    torch.testing.assert_close(with_gradient(fuser.fuse(function), x), with_gradient(function, x))


def test_changing_a_tensor_with_a_gradient_under_no_grad_is_refused():
    def function(x):
        with torch.no_grad():
            x += 1
        return x

    with pytest.raises(DefinitionError, match="changes x in place under no_grad"):
        fuser.fuse(function)(leaf())


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient


def test_an_autograd_function_serves_only_without_gradients():
    fused, x = fuser.fuse(lambda x: Rounded.apply(x * 3)), leaf()
    with torch.no_grad():
        assert torch.equal(fused(x), (x * 3).round())
    with pytest.raises(DefinitionError, match=r"test_modes.py:\d+: .* of an autograd.Function"):
        fused(x)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


def test_an_autograd_function_that_computes_nothing_is_refused_too():
    with pytest.raises(DefinitionError, match=r"of an autograd\.Function"):
        fuser.fuse(lambda x: Reversed.apply(x * 3) + 1)(leaf())


def test_new_tensors_take_the_default_dtype():
    def function(x):
        made = torch.ones(8), torch.arange(0.0, 8), torch.linspace(0, 7, 8), torch.eye(8)[0]
        return [(x > 0) * 0.5, *(x + each for each in made)]

    x = support.integers(8, dtype=torch.bfloat16, device="cpu")
    torch.set_default_dtype(torch.bfloat16)
    try:
        torch.testing.assert_close(fuser.fuse(function)(x), function(x), atol=0, rtol=0)
    finally:
        torch.set_default_dtype(torch.float32)
