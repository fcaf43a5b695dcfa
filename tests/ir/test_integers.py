"""Integers have one meaning, torch's, whether they are lowered as formulas or as values."""

import operator
import random

import pytest
import support
import torch

import fuser
from fuser import ops

TYPES = [torch.int8, torch.uint8, torch.int32, torch.int64]
ROWS, COLUMNS = 7, 9
NUMBERS = [0, 1, -1, 2, 3, -7, 8, 97, 127, 128, 257, 1000003, 2**30, 2**31 - 1, -(2**31), 2**32 + 3]
NUMBERS += [2**40, 2**62 + 5, 2**63 - 1, -(2**63)]


def edges(dtype):
    info = torch.iinfo(dtype)
    near = [0, 1, 2, 3, 7, info.bits - 1, info.bits, 100, info.max // 2 + 1, info.max - 1, info.max]
    return sorted({*near, *(-x for x in near if info.min), info.min})


def run(define, *inputs):
    """`define` makes a list of outputs from a fusion's inputs. A pair is a scalar and its type."""
    fusion = fuser.Fusion()
    declared = [
        fusion.scalar(x[1]) if isinstance(x, tuple) else fusion.input([None] * x.ndim, x.dtype)
        for x in inputs
    ]
    for output in define(*declared):
        fusion.output(output)
    given = (x[0] if isinstance(x, tuple) else x.to(support.device_for()) for x in inputs)
    results = fuser.compile(fusion)(*given)
    return [x.cpu() for x in (results if isinstance(results, tuple) else [results])]


def as_value(x):
    """The same numbers, but no formula."""
    return x | 0


def binary_functions(m, a, b):
    results = [a + b, a - b, a * b, a & b, a | b, a ^ b, a << b, a >> b, a < b, a <= b]
    divisor = m.where(m.eq(b, 0), 1, b)
    results += [m.eq(a, b), m.maximum(a, b), m.minimum(a, b), a // divisor, a % divisor, a**b]
    return [*results, -a, abs(a), ~a, m.relu(a), abs(a) < 0, -a < 0, a + 1 > a, a - b < 0]


@pytest.mark.parametrize("dtype", TYPES)
def test_every_function_at_the_edges_of_a_type(dtype):
    numbers = torch.tensor(edges(dtype), dtype=dtype)
    a, b = torch.cartesian_prod(numbers, numbers).T.contiguous()
    expected = binary_functions(torch, a, b)

    def both_ways(a, b):
        return binary_functions(ops, a, b) + binary_functions(ops, as_value(a), as_value(b))

    torch.testing.assert_close(run(both_ways, a, b), 2 * expected, rtol=0, atol=0)


def test_a_hash_of_indices_wraps():
    def hashes(i, j, widen):
        return [(i * j * 1000003) % 97, (widen(i) * j * 1000003) % 97, (i * j * 1000003) // 97 < j]

    def define(x):
        return hashes(ops.iota(x, 0), ops.iota(x, 1), lambda i: ops.cast(i, torch.int64))

    i = torch.arange(70, dtype=torch.int32)
    expected = hashes(i[:, None], i[None], torch.Tensor.long)
    torch.testing.assert_close(run(define, torch.empty(70, 70)), expected, rtol=0, atol=0)


def test_a_wrapped_number_keeps_its_sign_in_a_wider_type():
    def widened(index, n, zeros, cast):
        sums = [index - n, as_value(index) - n, cast(index, torch.int8) - n]
        return [cast(x, torch.int64) + zeros for x in sums] + [x < zeros for x in sums]

    def define(x, zeros, n):
        return widened(ops.iota(x, 1), n, ops.cast(x, torch.int64) * zeros, ops.cast)

    x, zeros, n = torch.zeros(3, 9, dtype=torch.int8), torch.zeros(3, 9).long(), 2 - 2**31
    expected = widened(torch.arange(9, dtype=torch.int32), n, zeros, torch.Tensor.to)
    torch.testing.assert_close(run(define, x, zeros, (n, torch.int32)), expected, rtol=0, atol=0)


def test_int8_and_uint8_are_compared_but_not_added():
    a, b = torch.tensor([-1, 5], dtype=torch.int8), torch.tensor([255, 5], dtype=torch.uint8)
    for result in run(lambda a, b: [a < b, as_value(a) < b], a, b):
        assert result.tolist() == [True, False]
    with pytest.raises(fuser.DefinitionError, match="add of int8 and uint8 would be int16"):
        run(lambda a, b: [a + b], a, b)


def test_a_divisor_of_zero_gives_zero():
    x = torch.tensor([5, -5, 0], dtype=torch.int32)
    for result in run(lambda x, zero: [x // zero, x % zero, x // 0], x, x * 0):
        assert result.tolist() == [0, 0, 0]


def test_floats_are_truncated_and_saturate():
    inside = torch.tensor([0.9, -0.9, -1.5, 127.9, 300.7, -300.7, 2.0**31 - 128])
    found = run(lambda x: [ops.cast(x, dtype) for dtype in TYPES], inside)
    assert [x.tolist() for x in found] == [inside.long().to(dtype).tolist() for dtype in TYPES]
    beyond = torch.tensor([1e30, -1e30, torch.inf])
    for result in run(lambda x: [ops.cast(x, torch.int32), ops.cast(x, torch.int64)], beyond):
        info = torch.iinfo(result.dtype)
        assert result.tolist() == [info.max, info.min, info.max]


@pytest.mark.parametrize(
    "define",
    [lambda x: ops.clamp(x, max=1000), lambda x: ops.where(x > 0, x, -129), lambda x: x**257],
)
def test_a_number_that_torch_will_not_wrap_is_refused(define):
    with pytest.raises(fuser.DefinitionError, match=r"which torch\.int8 cannot hold"):
        define(fuser.Fusion().input([4], torch.int8))


class RandomGraph:
    """Each value is a pair: a fusion's tensor, and torch's."""

    def __init__(self, seed, leaves):
        self.random, self.values = random.Random(seed), list(leaves)

    def pick(self):
        integers = [pair for pair in self.values if pair[1].dtype is not torch.bool]
        return self.random.choice(integers[-4:] if self.random.random() < 0.5 else integers)

    def operand(self):
        return self.pick() if self.random.random() < 0.6 else (self.random.choice(NUMBERS),) * 2

    def compare(self):
        name, a, b = (
            self.random.choice(["lt", "le", "gt", "ge", "eq", "ne"]),
            self.pick(),
            self.operand(),
        )
        return getattr(ops, name)(a[0], b[0]), getattr(torch, name)(a[1], b[1])

    def step(self):
        choose, a = self.random.choice, self.pick()
        match choose("++++//<<uumwcg|"):
            case "+":
                return tuple(
                    map(choose([operator.add, operator.sub, operator.mul]), a, self.operand())
                )
            case "/":
                divisor = choose(
                    [1, 2, 3, 8, 97, 2**20 if a[1].itemsize > 1 else 64, 2**31 - 1, 2**40 + 1, -3]
                )
                return tuple(map(choose([operator.floordiv, operator.mod]), a, [divisor] * 2))
            case "<":
                return self.compare()
            case "u":
                return tuple(map(choose([operator.neg, operator.abs]), a))
            case "m":
                name, b = choose(["maximum", "minimum"]), self.pick()
                return getattr(ops, name)(a[0], b[0]), getattr(torch, name)(a[1], b[1])
            case "w":
                join = choose([operator.and_, operator.or_, operator.xor])
                test, b = tuple(map(join, self.compare(), self.compare())), self.pick()
                return ops.where(test[0], a[0], b[0]), torch.where(test[1], a[1], b[1])
            case "c":
                dtype, a = choose([*TYPES, *TYPES[2:]]), choose([a, self.values[-1]])
                return ops.cast(a[0], dtype), a[1].to(dtype)
            case "g":
                return self.gather(a)
        function = choose([operator.xor, operator.and_, operator.lshift, operator.rshift])
        return tuple(map(function, a, self.operand()))

    def gather(self, index):
        ours, theirs = self.values[0]
        position = index[1].long()
        inside = (position >= 0) & (position < COLUMNS)
        expected = theirs[position.clamp(0, COLUMNS - 1)] * inside
        return ops.gather(ours, [ops.cast(index[0], torch.int64)]), expected


def check_random_graph(seed):
    choose = random.Random(seed).choice

    def tensor(dtype, *shape):
        numbers = [choose(edges(dtype)) for _ in range(torch.Size(shape).numel())]
        return torch.tensor(numbers, dtype=dtype).view(shape)

    tensors = [
        tensor(torch.int32, COLUMNS),
        tensor(torch.int64),
        tensor(choose(TYPES), ROWS, COLUMNS),
    ]
    scalars = [(choose(edges(dtype)), dtype) for dtype in (torch.int32, choose(TYPES))]
    rows, columns = (torch.arange(n, dtype=torch.int32) for n in (ROWS, COLUMNS))
    given = [*tensors, *(torch.tensor(x, dtype=dtype) for x, dtype in scalars)]
    given += [rows[:, None], columns[None], torch.tensor(ROWS, dtype=torch.int32)]
    expected = []

    def define(*inputs):
        ours = [*inputs, ops.iota(inputs[2], 0), ops.iota(inputs[2], 1), ops.size(inputs[2], 0)]
        graph = RandomGraph(seed, zip(ours, given, strict=True))
        frame = ops.cast(inputs[2], torch.int64) * 0
        for _ in range(40):
            graph.values.append(graph.step())
        results = graph.values[len(ours) :]  # as outputs, they would be no formulas
        assert [x.dtype for x, _ in results] == [x.dtype for _, x in results]
        expected.extend(x.long().expand(ROWS, COLUMNS) for _, x in results)
        return [ops.cast(x, torch.int64) + frame for x, _ in results]

    found = run(define, *tensors, *scalars)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=False)


@pytest.mark.parametrize("seed", [0, 2, 31])
def test_random_graphs_agree_with_torch(seed):
    check_random_graph(seed)
