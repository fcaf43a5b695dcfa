import pytest
import support
import torch

import fuser


def leaves(*shapes):
    return [support.integers(*shape, limit=2).requires_grad_() for shape in shapes]


def assert_gradients(operands, out_dtype=None, grad=None):
    c = fuser.matmul(*operands, out_dtype=out_dtype)
    grad = support.integers(*c.shape, dtype=c.dtype, limit=2) if grad is None else grad
    wanted = [x for x in operands if x.requires_grad]
    exact = torch.autograd.grad(operands[0].double() @ operands[1].double(), wanted, grad.double())
    for actual, expected in zip(torch.autograd.grad(c, wanted, grad), exact, strict=True):
        support.assert_exact(actual, expected)


@pytest.mark.parametrize(
    "shapes",
    [
        ((40, 24), (24, 56)),
        ((2, 3, 40, 24), (24, 56)),
        ((2, 1, 40, 24), (3, 24, 56)),
        ((24,), (3, 24, 56)),
        ((24,), (24,)),
        ((0, 40, 24), (24, 56)),
        ((40, 0), (0, 56)),
    ],
    ids=str,
)
def test_gradients_are_exact_on_small_integers(shapes):
    assert_gradients(leaves(*shapes))


def test_a_float32_result_and_an_expanded_gradient():
    grad = support.integers(1, 1, dtype=torch.float32).expand(40, 56)
    assert_gradients(leaves((40, 24), (24, 56)), torch.float32, grad)


def test_a_shared_weight_takes_one_kernel_and_a_frozen_operand_none():
    x, weight = support.integers(2, 3, 40, 24), *leaves((24, 56))
    c = fuser.matmul(x, weight)
    with fuser.record() as launched:
        c.backward(torch.ones_like(c))
    assert len(launched) == 1
    support.assert_exact(weight.grad, x.double().sum((0, 1, 2))[:, None].expand(24, 56))


def test_the_result_may_be_changed_in_place():
    x, weight = leaves((2, 3, 40, 24), (24, 56))
    fuser.matmul(x, weight).mul_(2).backward(x.new_ones(2, 3, 40, 56))
    support.assert_exact(x.grad, 2 * weight.detach().double().sum(1).expand(x.shape))


def test_a_second_derivative_is_refused():
    a, b = leaves((40, 24), (24, 56))
    c = fuser.matmul(a, b)
    (first,) = torch.autograd.grad(c, a, torch.ones_like(c), create_graph=True)
    with pytest.raises(fuser.InputError, match="first derivatives only"):
        first.sum().backward()


def test_a_forward_derivative_is_refused():
    a = support.integers(8, 8)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(a, a)
        with pytest.raises(fuser.InputError, match="no forward-mode derivatives"):
            fuser.matmul(dual, a)
