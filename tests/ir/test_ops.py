"""Every operation of fuser.ops gives torch's values, shape and type."""

import math
import operator

import pytest
import support
import torch
from torch.nn import functional as F

import fuser
from fuser import ops

SHAPE = (5, 12)
SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 30.0, -30.0, 1e-4, 0.5, 2.0]


def check(pairs, *inputs, exact=False):
    """`pairs` maps a name to our function and torch's. All are outputs of one fusion."""
    fusion = fuser.Fusion()
    operands = [fusion.input([None if n > 1 else n for n in x.shape], x.dtype) for x in inputs]
    for ours, _ in pairs.values():
        fusion.output(ours(*operands))
    results = fuser.compile(fusion)(*(x.to(support.device_for()) for x in inputs))
    results = results if len(pairs) > 1 else [results]
    actual = {name: result.cpu() for name, result in zip(pairs, results, strict=True)}
    expected = {name: theirs(*inputs) for name, (_, theirs) in pairs.items()}
    tolerance = {"atol": 0, "rtol": 0} if exact else {}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)


def namesakes(names):
    return {name: (getattr(ops, name), getattr(torch, name)) for name in names.split()}


def operators(names):
    return {name: (getattr(operator, name),) * 2 for name in names.split()}


def floats(dtype=torch.float32, shape=SHAPE):
    return support.random(*shape, dtype=dtype, device="cpu")


def with_special_values(dtype, turn=0):
    values = floats(dtype)
    values[0] = torch.tensor(SPECIAL).roll(turn)
    return values


def integers(dtype, shape=SHAPE):
    return support.integers(*shape, dtype=dtype, device="cpu", limit=9)


UNARY = namesakes(
    "abs neg relu reciprocal exp exp2 expm1 log log2 log1p sqrt rsqrt tanh sigmoid erf sin cos "
    "floor ceil isnan"
) | {
    "silu": (ops.silu, F.silu),
    "clamp": (lambda x: ops.clamp(x, -0.5, 1), lambda x: x.clamp(-0.5, 1)),
}
COMPARISONS = namesakes("eq ne lt le gt ge")
BINARY = namesakes("add sub mul div pow maximum minimum") | COMPARISONS
WITH_NUMBERS = {
    "left": (lambda x: 2 - x,) * 2,
    "right": (lambda x: x * 1.5,) * 2,
    "quotient": (lambda x: 3 / x,) * 2,
    "square": (lambda x: x**2,) * 2,
    "floor_divide": (lambda x: x // 4,) * 2,
    "remainder": (lambda x: x % 4,) * 2,
    "negative remainder": (lambda x: x % -4,) * 2,
    "where": (lambda x: ops.where(x > 0, x, -1), lambda x: torch.where(x > 0, x, -1)),
}
REDUCTIONS = {
    "sum": (lambda x: ops.sum(x, [0]), lambda x: x.sum(0)),
    "sum of all": (lambda x: ops.sum(x, [0, 1], True), lambda x: x.sum((0, 1), True)),
    "max": (lambda x: ops.max(x, -1, keepdim=True), lambda x: x.amax(-1, keepdim=True)),
    "min": (lambda x: ops.min(x, [0]), lambda x: x.amin(0)),
}
PLACES = {
    "argmax": (lambda x: ops.argmax(x, 1), lambda x: (x * 1).argmax(1)),
    "argmin": (lambda x: ops.argmin(x, -1, True), lambda x: (x * 1).argmin(-1, True)),
}
NORMALISATIONS = {
    "mean": (lambda x, w, b: ops.mean(x, [1]), lambda x, w, b: x.mean(1)),
    "softmax": (lambda x, w, b: ops.softmax(x, 0), lambda x, w, b: x.softmax(0)),
    "logsumexp": (lambda x, w, b: ops.logsumexp(x, -1), lambda x, w, b: x.logsumexp(-1)),
    "rms_norm": (lambda x, w, b: ops.rms_norm(x, w), lambda x, w, b: F.rms_norm(x, [12], w, 1e-6)),
    "layer_norm": (ops.layer_norm, lambda x, w, b: F.layer_norm(x, [12], w, b)),
    "gelu": (lambda x, w, b: ops.gelu(x), lambda x, w, b: F.gelu(x)),
    "gelu by tanh": (
        lambda x, w, b: ops.gelu(x, "tanh"),
        lambda x, w, b: F.gelu(x, approximate="tanh"),
    ),
}


def gathered(x, rows):
    inside = (rows >= 0) & (rows < len(x))
    return x[rows.clamp(0, len(x) - 1), torch.arange(x.shape[1])] * inside


SHAPES = {
    "broadcast": (lambda x, i: ops.broadcast(x, [False, True, False]), lambda x, i: x[:, None]),
    "permute": (lambda x, i: ops.permute(x, [1, 0]), lambda x, i: x.T),
    "view": (lambda x, i: ops.view(x, [-1, 4]), lambda x, i: x.view(-1, 4)),
    "view of a transpose": (
        lambda x, i: ops.view(ops.permute(x, [1, 0]), [-1]),
        lambda x, i: x.T.flatten(),
    ),
    "slice": (lambda x, i: ops.slice(x, 1, 1, -2, 3), lambda x, i: x[:, 1:-2:3]),
    "gather": (lambda x, i: ops.gather(x, [i, ops.iota(x, 1)]), gathered),
    "cat": (
        lambda x, i: ops.cat([x, ops.slice(x, 1, 0, 0), i], 1),
        lambda x, i: torch.cat([x, x[:, :0], i], 1),
    ),
    "stack": (lambda x, i: ops.stack([x, -x], -1), lambda x, i: torch.stack([x, -x], -1)),
    "detach": (lambda x, i: ops.detach(x), lambda x, i: x),
    "iota": (lambda x, i: ops.iota(x, 0), lambda x, i: torch.arange(5).int()[:, None]),
    "size": (lambda x, i: ops.size(x, 1), lambda x, i: torch.tensor(12).int()),
}
PRODUCTS = {
    "matmul": (lambda a, b, v: ops.matmul(a, b), lambda a, b, v: a.float() @ b.float()),
    "matmul of a vector": (lambda a, b, v: v @ b, lambda a, b, v: v.float() @ b.float()),
    "linear": (
        lambda a, b, v: ops.linear(a, ops.permute(b, [1, 0]), ops.sum(b, [0])),
        lambda a, b, v: F.linear(a.float(), b.float().T, b.float().sum(0)),
    ),
    "einsum": (
        lambda a, b, v: ops.einsum("...k,kj->j...", a, b),
        lambda a, b, v: torch.einsum("...k,kj->j...", a.float(), b.float()),
    ),
    "fused_multiply_sum": (
        lambda a, b, v: ops.fused_multiply_sum(a, v, [0, 2]),
        lambda a, b, v: (a.float() * v).sum((0, 2)),
    ),
}
FLOAT_TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
INTEGER_TYPES = pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])


@FLOAT_TYPES
def test_unary_on_floats(dtype):
    check(UNARY, with_special_values(dtype))


@FLOAT_TYPES
def test_binary_on_floats(dtype):
    check(BINARY, with_special_values(dtype), with_special_values(dtype, turn=5))


def test_mixed_types_promote_and_shapes_broadcast():
    check(BINARY, integers(torch.int32, (5, 1)), floats(torch.float16, (12,)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_operators_take_python_numbers(dtype):
    check(WITH_NUMBERS, integers(dtype))


@INTEGER_TYPES
def test_integer_arithmetic(dtype):
    pairs = COMPARISONS | namesakes("maximum minimum")
    pairs |= operators("add sub mul floordiv mod and_ or_ xor")
    pairs |= {
        "shifts": (lambda a, b: (a << 3) >> abs(b % 3),) * 2,
        "invert": (lambda a, b: ~a - (-b),) * 2,
        "pow": (lambda a, b: a ** (b % 3),) * 2,
    }
    divisors = integers(dtype)
    check(pairs, integers(dtype), divisors.where(divisors != 0, 7), exact=True)


def test_logic():
    pairs = operators("and_ or_ xor add mul") | {"not": (lambda a, b: ~a,) * 2}
    check(pairs | COMPARISONS, floats() > 0, floats() > 0, exact=True)


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_cast(source):
    types = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.uint8, torch.bool]
    pairs = {str(t): (lambda x, t=t: ops.cast(x, t), lambda x, t=t: x.to(t)) for t in types}
    check(pairs, (floats().abs() * 50).to(source), exact=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32, torch.bool])
def test_reductions(dtype):
    check(REDUCTIONS, integers(dtype), exact=True)


def test_a_maximum_keeps_nan():
    check({"max": REDUCTIONS["max"]}, with_special_values(torch.float32))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.bool])
def test_the_place_of_an_extreme_integer_is_the_first(dtype):
    values = integers(torch.int64) * (2**59 if dtype is torch.int64 else 2**27 + 1)
    check(PLACES, values.to(dtype), exact=True)


def test_the_place_of_an_extreme_float_is_the_first_or_the_first_nan():
    rows = [
        [-0.0, 0.0, 0.0],
        [0.0, -0.0, 0.0],
        [math.inf, -math.nan, math.nan],
        [-0.5, -0.25, -0.75],
    ]
    rows += [[-math.inf] * 3, [1.0, math.inf, -math.inf], [0.0, 1e-45, -1e-45]]
    check(PLACES, torch.tensor(rows), exact=True)


def test_a_symbolic_part_of_a_cat_may_be_empty_or_single():
    fusion = fuser.Fusion()
    fusion.output(ops.cat([fusion.input([None], torch.float32) for _ in range(3)]))
    program = fuser.compile(fusion)
    for lengths in [(3, 0, 1), (0, 1, 5), (0, 0, 0)]:
        parts = [support.random(length, dtype=torch.float32) for length in lengths]
        support.assert_exact(program(*parts), torch.cat(parts))


def test_a_constant_zero_keeps_its_sign():
    pair = (lambda x: 1 / torch.full_like(x, -0.0),) * 2
    check({"inverse": pair}, floats(torch.float16), exact=True)


def test_normalisations():
    check(NORMALISATIONS, floats(), floats(shape=(12,)), floats(shape=(12,)))


def test_softmax_of_a_hidden_row_is_zero():
    pair = (lambda x: ops.softmax(x, 1), torch.zeros_like)
    check({"softmax": pair}, torch.full(SHAPE, -math.inf))


def test_shapes_and_indices():
    check(SHAPES, floats(), integers(torch.int64), exact=True)


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name):
    a, b, v = (integers(torch.float16, shape) for shape in [(2, 5, 12), (12, 7), (12,)])
    check({name: PRODUCTS[name]}, a, b, v, exact=True)


def test_uniform_is_a_uniform_function_of_seed_and_counter():
    fusion = fuser.Fusion()
    fusion.output(ops.uniform(fusion.scalar(torch.int64), fusion.input([None], torch.int64)))
    program, counters = fuser.compile(fusion), torch.arange(4096, device=support.device_for())
    values = program(7, counters)
    assert torch.equal(values.flip(0), program(7, counters.flip(0)))
    assert (values != program(8, counters)).float().mean() > 0.99
    assert 0 <= values.min() <= values.max() < 1
    assert (values.sort().values - counters / 4096).abs().max() < 0.03  # Kolmogorov, p = 0.001
    for other in (
        values.roll(1),
        values.roll(2),
        program(8, counters),
        program(7 + 2**32, counters),
    ):
        assert torch.corrcoef(torch.stack([values, other]))[0, 1].abs() < 0.06  # 3.8 sigma


def test_no_operation_is_left_out():
    tested = {*UNARY, *BINARY, *WITH_NUMBERS, *REDUCTIONS, *NORMALISATIONS, *SHAPES, *PRODUCTS}
    with_their_own = {
        "cast",
        "uniform",
        "grouped_matmul",
        "segments",
        "segment_lengths",
        "unsegment",
        "unpack",
    }
    assert set(ops.__all__) - tested - set(PLACES) == with_their_own
