"""`is`, `type` and `isinstance` take the branch in a fused function that they take in eager."""

import dataclasses

import pytest
import support
import torch
from support import assert_exact
from torch import nn

import fuser

both_ways = pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])


def ones(*shape):
    return support.integers(*shape, dtype=torch.float32)


def check(function, is_compiled, *calls):
    torch._dynamo.reset()
    fused = fuser.fuse(function)

    def call(*arguments):
        return fused(*arguments)

    run = torch.compile(call, backend="eager", fullgraph=True) if is_compiled else call
    for arguments in calls:
        assert_exact(run(*arguments), function(*arguments))


@dataclasses.dataclass(eq=False)
class Holder:
    item: object = None


class Doubling(nn.ReLU):
    pass


DEFAULT = Holder()


@both_ways
def test_a_tensor_that_is_passed_twice_is_one(is_compiled):
    def function(query, gain, key, holder):
        return query * gain + key + 10 * (query is key) + 100 * (holder.item is key)

    a, b = ones(4), ones(4)
    pairs = (b, Holder(a)), (a, Holder(b)), (b, Holder(b)), (a, Holder(a)), (b, Holder(a))
    check(function, is_compiled, *[(a, 2.0, *pair) for pair in pairs])


@both_ways
@pytest.mark.parametrize("kind", [Holder, nn.ReLU])
def test_so_is_an_object(kind, is_compiled):
    x, a, b = ones(4), kind(), kind()
    check(lambda x, a, b: x + (a is b), is_compiled, (x, a, b), (x, a, a), (x, b, a))


def test_tied_weights_get_the_sum_of_their_gradients():
    def function(x, first, second):
        return (x * first.item * second.item).sum() * (2 if first.item is second.item else 1)

    x, weight = ones(4), ones(4).requires_grad_()
    arguments = x, Holder(weight), Holder(weight)
    results = (f(*arguments) for f in (fuser.fuse(function), function))
    assert_exact(*(torch.autograd.grad(result, weight)[0] for result in results))


@both_ways
def test_a_module_has_its_class(is_compiled):
    def function(x, module):
        return x + (type(module) is nn.ReLU) + 10 * {Doubling: 2}.get(type(module), 0)

    check(function, is_compiled, *[(ones(4), kind()) for kind in (nn.ReLU, Doubling, nn.Tanh)])
    assert not {"type", "isinstance"} & {*globals(), *vars(torch)}


@both_ways
def test_so_have_tensors_floats_and_sizes(is_compiled):
    def function(x, other):
        answers = (
            *(isinstance(other, kind) for kind in (torch.Tensor, nn.Parameter, float | int)),
            *(torch.is_tensor(other), type(other) is float, type(x + 1) is torch.Tensor),
            *(isinstance(x.shape[0], int), isinstance(Holder, type), type(Holder) is type),
        )
        return x + sum(answer << place for place, answer in enumerate(answers))

    others = ones(4), nn.Parameter(ones(4)), 0.5, None
    check(function, is_compiled, *[(ones(4), x) for x in others], (ones(5), None))


def test_an_argument_that_is_also_a_global_is_refused_only_beside_is():
    def function(x, options=DEFAULT):
        return x + (options is DEFAULT)

    x = ones(4)
    check(function, True, (x,), (x, Holder()))
    check(
        lambda x, options: x + (options.item is None and DEFAULT.item is None), False, (x, DEFAULT)
    )
    fused = fuser.fuse(function)
    assert_exact(fused(x, Holder()), x)
    with pytest.raises(fuser.DefinitionError, match="a Holder that it was given is also one"):
        fused(x, DEFAULT)
    with pytest.raises(Exception, match="a Holder that it was given is also one"):  # Dynamo's
        check(function, True, (x, Holder()), (x, DEFAULT))


SIZES = [1, 2]


def test_containers_that_may_be_one_are_refused_beside_is():
    def function(x, a, b):
        return x + (a is b) + 10 * (a is SIZES)

    x, shape = ones(4), (3, 4)
    check(function, False, (x, [3], [4]), (x, [x], [ones(4)]), (x, shape, shape), (x, {}, []))
    for twins in ([[x, 0.5]] * 2, [{"a": 1}] * 2, [(x,)] * 2, [SIZES, None]):
        with pytest.raises(fuser.DefinitionError, match="cannot tell whether"):
            fuser.fuse(function)(x, *twins)


def test_is_leaves_modules_with_equal_shapes_alone():
    def function(x, y, first, second):
        return first(x) * 0 + second(y) * 0 + (x is y)

    x, norms = ones(4), [nn.LayerNorm(4, device=support.device_for()) for _ in range(2)]
    with torch.no_grad():
        check(function, False, (x, x, *norms), (x, ones(4), *norms))


def test_class_patterns_match_numbers_and_are_refused_for_tensors():
    def of_numbers(x, scale):
        match scale, x.shape[0]:
            case float(), int():
                return x * scale
        return x

    def of_tensors(x, other):
        match other:
            case torch.Tensor():
                return x + other
        return x

    check(of_numbers, False, *[(ones(n), scale) for n in (4, 5, 6) for scale in (2.0, None)])
    with pytest.raises(fuser.DefinitionError, match=r"case Tensor\(\)"):
        fuser.fuse(of_tensors)(ones(4), ones(4))
