"""Bounds and skipped tiles stay right where a mask's arithmetic may wrap."""

import itertools
import operator
import random

import pytest
import support
import torch

import fuser
from fuser import ops
from fuser.ir.graph.functions import FUNCTIONS
from fuser.ir.index.bounds import extreme
from fuser.ir.index.data import INT32, INT64, Given, exactly, wrapped_number
from fuser.ir.index.expr import expr, variable
from fuser.ir.index.intervals import solve

step, lane = variable("step", 4, depth=1), variable("lane", 3, depth=2)
row = variable("row", 2**20, depth=1)
n, m = (
    Given(name, expr(high + 1), low) for name, (low, high) in zip("nm", (INT32, INT64), strict=True)
)
NUMBERS = [0, 1, -1, 2, 5, -9, 2047, 2**26, 2**26 + 1, -(2**30), 2**31 - 1, 2**31 - 4, -(2**31)]
LONG_NUMBERS = [*NUMBERS, 2**32, -(2**40), 2**62, 2**63 - 1, 2**63 - 4, -(2**63)]
ARITHMETIC = "add add add sub sub sub mul neg abs floor_divide remainder maximum minimum where"
ON_NUMBERS = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "abs", "lt", "ge", "eq")
    },
    **{
        "floor_divide": operator.floordiv,
        "remainder": operator.mod,
        "maximum": max,
        "minimum": min,
    },
    **{"and": min, "or": max, "where": lambda test, a, b: a if test else b},
}


class Formulas:
    """Random ones of one type. Each is an expression, and its numbers at all the points."""

    def __init__(self, seed):
        self.choose = choose = random.Random(seed).choice
        self.of_type, self.numbers = choose([(INT32, NUMBERS), (INT64, LONG_NUMBERS)])
        self.points = [
            dict(outer, step=a, lane=b)
            for outer in [
                dict(n=choose(NUMBERS), m=choose(self.numbers), row=choose([0, 7, 2**20 - 1]))
                for _ in range(6)
            ]
            for a, b in itertools.product(range(4), range(3))
        ]

    def leaf(self, value):
        return value, [value.evaluate(point) for point in self.points]

    def apply(self, name, *operands):
        values, numbers = zip(*operands, strict=True)
        found = exactly(FUNCTIONS[name].on_indices, *values, of_type=self.of_type)
        return found, [wrapped_number(x, self.of_type) for x in map(ON_NUMBERS[name], *numbers)]

    def number(self, depth):
        choose = self.choose
        if depth == 0:
            given = m.expr if self.of_type == INT64 else n.expr
            column = step.expr * 3 + lane.expr
            return self.leaf(
                choose([column, column, row.expr, n.expr, given, expr(choose(self.numbers))])
            )
        a, b = self.number(depth - 1), self.number(choose(range(depth)))
        name = choose(ARITHMETIC.split())
        if name in ("floor_divide", "remainder"):
            b = self.leaf(expr(choose([3, 8, *(x for x in self.numbers if x > 0)])))
        operands = {"neg": [a], "abs": [a], "where": [self.condition(0), a, b]}.get(name, [a, b])
        return self.apply(name, *operands)

    def condition(self, depth):
        if self.choose([True, False]) and depth:
            return self.apply(
                self.choose(["and", "or"]), *(self.condition(depth - 1) for _ in "ab")
            )
        sides = self.number(depth), self.number(self.choose([0, depth]))
        return self.apply(self.choose(["lt", "ge", "lt", "ge", "eq"]), *sides)


def test_a_formula_has_its_wrapped_values_and_lies_within_its_bounds():
    for seed in range(100):
        formulas = Formulas(seed)
        for value, numbers in (formulas.number(3), formulas.condition(2)):
            low, high = (extreme(value, frozenset([lane]), greatest) for greatest in (False, True))
            for point, number in zip(formulas.points, numbers, strict=True):
                assert value.evaluate(point) == number, (seed, value)
                assert low.evaluate(point) <= number <= high.evaluate(point), (seed, value)


def test_intervals_hold_every_step_in_which_a_condition_is_true():
    narrowed = 0
    for seed in range(300):
        formulas = Formulas(seed)
        condition, truths = formulas.condition(seed % 3)
        intervals = solve(extreme(condition, frozenset([lane]), True), step, step.limit)
        for point, is_true in zip(formulas.points, truths, strict=True):
            is_inside = any(
                a.evaluate(point) <= point["step"] < b.evaluate(point) for a, b in intervals
            )
            assert is_inside or not is_true, (seed, condition)
            narrowed += not is_inside
    assert narrowed > 500


MASKS = {
    "offset rows": lambda i, j, n: j <= i + n,
    "offset columns": lambda i, j, n: j - n <= i,
    "difference": lambda i, j, n: j - i < n,
    "distance": lambda i, j, n: abs(i + n - j) < 20,
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.int32) for name in MASKS), ("offset rows", torch.int64)]
)
def test_a_mask_skips_tiles_and_is_right_where_it_wraps(name, dtype):
    fusion = fuser.Fusion()
    q, k, v = (fusion.input([None, 16], torch.float16) for _ in "qkv")
    scores = ops.linear(q, k)
    i, j = (ops.cast(ops.iota(scores, dim), dtype) for dim in (0, 1))
    masked = ops.where(MASKS[name](i, j, fusion.scalar(dtype)), scores, -torch.inf)
    fusion.output(ops.matmul(ops.cast(ops.softmax(masked, -1), torch.float16), v))
    program, info = fuser.compile(fusion), torch.iinfo(dtype)
    q, k, v = support.random(24, 16), support.random(300, 16), support.random(300, 16)
    i, j = (torch.arange(len(x), dtype=dtype, device=q.device) for x in (q, k))

    for n in (5, info.max - 9, info.min + 9):
        masked = (q.float() @ k.float().T).where(MASKS[name](i[:, None], j, n), -torch.inf)
        expected = masked.softmax(-1).nan_to_num() @ v.float()
        values = v.clone()
        if n == 5:
            values[256:] = torch.nan  # which a weight of 0 would not hide
        torch.testing.assert_close(program(q, k, values, n), expected, atol=3e-3, rtol=3e-3)
