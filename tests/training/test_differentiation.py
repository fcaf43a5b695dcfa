import pytest
import support
import torch

import fuser
from fuser import ops
from fuser.language.differentiation import gradient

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
    x, seed = (fusion.input([None, None], torch.float32) for _ in range(2))
    y = fusion.input([None], torch.float32)
    for function in FUNCTIONS.values():
        fusion.output(gradient(function(ops, x, y), seed, x))
    y = torch.tensor([-1.5, -0.75, 0.5, 2.0], device=support.device_for())
    x, seed = y[:, None].repeat(1, 4), support.random(4, 4, dtype=torch.float32)

    found = fuser.compile(fusion)(x, seed, y)

    for (name, function), actual in zip(FUNCTIONS.items(), found, strict=True):
        leaf = x.clone().requires_grad_()
        if name == "remainders":  # torch has no slope for //
            result = leaf % y + y % leaf
        else:
            result = function(torch, leaf, y) + 0 * leaf
        (expected,) = torch.autograd.grad(result, leaf, seed)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, msg=name)


def test_a_broadcast_operand_gets_what_each_element_contributes():
    fusion = fuser.Fusion()
    x, bias = fusion.input([None, None], torch.float16), fusion.input([None], torch.float16)
    result = ops.cast(x * bias, torch.bfloat16)
    fusion.output(ops.sum(gradient(result, x, bias), 0))
    x = support.integers(5, 7)
    support.assert_exact(fuser.compile(fusion)(x, x[0]), (x.float() ** 2).sum(0))


def test_nothing_passes_a_detached_tensor():
    fusion = fuser.Fusion()
    x = fusion.input([None], torch.float32)
    fusion.output(gradient(x * ops.detach(x * x), x, x))
    x = support.integers(7, dtype=torch.float32)
    support.assert_exact(fuser.compile(fusion)(x), x**3)


def test_a_reduction_is_refused():
    x = fuser.Fusion().input([None], torch.float32, "x")
    total = ops.sum(x, 0).named("total")
    with pytest.raises(fuser.DefinitionError, match=r"total lies between x and .*only pointwise"):
        gradient(total * 2, total, x)
