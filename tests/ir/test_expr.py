"""Every rule of the index arithmetic, held to plain integers at every point of small ranges."""

import itertools
import operator
import random
import re

import pytest

from fuser.ir.index import expr as E
from fuser.ir.index.bounds import extreme
from fuser.ir.index.conditions import TRUE, all_of, equal, guards_in, negation
from fuser.ir.index.digits import join_digits
from fuser.ir.index.expr import Guarded, Remainder, expr, variable

# `n` is an extent, `j` runs along it and `t` over its tiles of 4.
n = variable("n", 8, low=1)
i, o, s = variable("i", 4), variable("o", 3), variable("s", 2, low=-2)
j, t = variable("j", n.expr), variable("t", E.ceil_divide(n.expr, 4))
VARIABLES = (n, i, o, s, j, t)
POINTS = [
    dict(n=size, i=a, o=b, s=c, j=d, t=e)
    for size in (1, 2, 4, 5, 7)
    for a, b, c, d, e in itertools.product(
        range(4), range(3), range(-2, 2), range(size), range(-(-size // 4))
    )
]
SEEDS = range(3)
CASES_PER_SEED = 60


class Sample:
    """An expression beside the integers that it should have at some points."""

    def __init__(self, value, numbers):
        self.value, self.numbers = value, numbers

    def combine(self, other, symbolic, plain=None):
        numbers = list(map(plain or symbolic, self.numbers, other.numbers))
        return Sample(symbolic(self.value, other.value), numbers)


class Sampler:
    def __init__(self, seed, points=60):
        self.random = random.Random(seed)
        self.points = self.random.sample(POINTS, points)

    def of(self, value):
        return Sample(expr(value), [expr(value).evaluate(point) for point in self.points])

    def divisor(self):
        symbolic = [n.expr, n.expr * 2, n.expr + 1, E.ceil_divide(n.expr, 4), n.expr * n.expr]
        return self.of(self.random.choice([1, 2, 2, 3, 4, 4, 6, 8, 12, *symbolic]))

    def number(self, depth):
        choose = self.random.choice
        if depth == 0:
            return self.of(choose([*(v.expr for v in VARIABLES), self.random.randint(-5, 9)]))
        a, b = self.number(depth - 1), self.number(self.random.randrange(depth))
        match choose("++-**//%%ddmM<^x"):
            case "+":
                return a.combine(b, operator.add)
            case "-":
                return a.combine(b, operator.sub)
            case "*":
                return a.combine(self.divisor(), operator.mul).combine(b, operator.add)
            case "x":
                return a.combine(self.number(0), operator.mul)
            case "/":
                return a.combine(self.divisor(), operator.floordiv)
            case "%":
                return a.combine(self.divisor(), operator.mod)
            case "m":
                return a.combine(b, E.minimum, min)
            case "M":
                return a.combine(b, E.maximum, max)
            case "<":
                return a.combine(b, E.less, lambda x, y: int(x < y))
            case "^":
                four = self.of(4)
                return a.combine(four, operator.mod).combine(
                    b.combine(four, operator.mod), operator.xor
                )
        return self.digits(a)

    def digits(self, whole):
        """Cut a number into digits and join some of them, or others, again."""
        size, count = self.divisor(), self.divisor()
        high, low = whole.combine(size, operator.floordiv), whole.combine(size, operator.mod)
        if self.random.random() < 0.5:
            high = high.combine(count, operator.mod)
        size = size if self.random.random() < 0.8 else count
        numbers = map(lambda a, b, c: a * b + c, high.numbers, size.numbers, low.numbers)
        return Sample(join_digits(high.value, size.value, low.value), list(numbers))

    def condition(self, depth):
        if depth == 0:
            compare = self.random.choice([(E.less, operator.lt), (equal, operator.eq)])
            return self.number(2).combine(self.number(1), *compare)
        join = self.random.choice([(E.minimum, min), (E.maximum, max)])
        return self.condition(depth - 1).combine(self.condition(0), *join)

    def evaluate(self, value):
        return [value.evaluate(point) for point in self.points]


@pytest.fixture(params=SEEDS)
def sampler(request):
    return Sampler(request.param)


def test_simplifying_keeps_the_value_and_the_range_holds_it(sampler):
    for _ in range(CASES_PER_SEED):
        sample = sampler.number(4)
        assert sampler.evaluate(sample.value) == sample.numbers, sample.value
        assert sample.value.low <= min(sample.numbers) <= max(sample.numbers) <= sample.value.high
        assert sampler.evaluate(E.rewrite(sample.value, Remainder)) == sample.numbers
        for factor in (2, 3, 4):
            if sample.value.is_multiple_of(factor):
                assert not any(number % factor for number in sample.numbers)


def test_what_is_proved_is_true(sampler):
    proofs = 0
    for _ in range(4 * CASES_PER_SEED):
        a, b = sampler.number(2), sampler.number(sampler.random.randrange(3))
        if E.proves_less(a.value, b.value):
            proofs += 1
            assert all(map(operator.lt, a.numbers, b.numbers)), (a.value, b.value)
        for other in (b, sampler.digits(a)):
            if E.proves_equal(a.value, other.value):
                proofs += 1
                assert a.numbers == other.numbers, (a.value, other.value)
    assert proofs > CASES_PER_SEED


def test_conditions_negate_and_join(sampler):
    for _ in range(CASES_PER_SEED):
        first, second = sampler.condition(2), sampler.condition(1)
        assert sampler.evaluate(first.value) == first.numbers
        assert sampler.evaluate(negation(first.value)) == [not x for x in first.numbers]
        both = all_of([first.value, second.value])
        assert sampler.evaluate(both) == list(map(min, first.numbers, second.numbers))


def test_substituting_is_evaluating_elsewhere(sampler):
    for _ in range(CASES_PER_SEED):
        sample, new_i = sampler.number(3), sampler.number(2).value % 4
        replaced = sample.value.substitute({i: new_i, o: expr(2)})
        for point in sampler.points:
            elsewhere = point | {"i": new_i.evaluate(point), "o": 2}
            assert replaced.evaluate(point) == sample.value.evaluate(elsewhere), sample.value


def test_extremes_bound_the_value_and_lose_the_variables(sampler):
    for _ in range(2 * CASES_PER_SEED):
        sample = sampler.number(3) if sampler.random.random() < 0.5 else sampler.condition(1)
        over = frozenset(sampler.random.sample([i, o, s, j, t], 2))
        low, high = (extreme(sample.value, over, greatest) for greatest in (False, True))
        assert over.isdisjoint(low.variables | high.variables)
        assert all(map(operator.le, sampler.evaluate(low), sample.numbers)), sample.value
        assert all(map(operator.ge, sampler.evaluate(high), sample.numbers)), sample.value


def test_a_guarded_value_is_right_wherever_its_guard_holds(sampler):
    for _ in range(2 * CASES_PER_SEED):
        inner, limit, size = sampler.number(2), sampler.divisor(), sampler.divisor()
        promise = Sample(E.guarded(inner.value, limit.value), inner.numbers)
        whole = sampler.of(o.expr).combine(limit, operator.mul).combine(promise, operator.add)
        holds = list(map(operator.lt, inner.numbers, limit.numbers))
        assert sampler.evaluate(guards_in([promise.value])) == holds
        for function in (operator.floordiv, operator.mod):
            for result in (whole.combine(size, function), whole.combine(limit, function)):
                for value in (result.value, E.rewrite(result.value, Guarded)):
                    found = itertools.compress(sampler.evaluate(value), holds)
                    assert list(found) == list(itertools.compress(result.numbers, holds))


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ((o.expr * 4 + i.expr) // 4, o.expr),
        ((o.expr * 4 + i.expr) % 4, i.expr),
        ((o.expr * 4 + i.expr) // 8, o.expr // 2),
        ((o.expr * n.expr + j.expr) // n.expr, o.expr),
        (j.expr // 2 // 2, j.expr // 4),
        (j.expr % 4 % 2, j.expr % 2),
        (join_digits(j.expr // 3, expr(3), j.expr % 3), j.expr),
        (E.less(j.expr, n.expr), TRUE),
        (E.less(o.expr * 4 + i.expr, 12), TRUE),
        (E.less(o.expr * 4 + i.expr, 8), E.less(o.expr, 2)),
        (extreme(t.expr * 4 + i.expr, frozenset([i]), True), t.expr * 4 + 3),
    ],
)
def test_the_simplifications_that_indexing_relies_on(found, expected):
    assert found == expected


def test_quotients_of_quotients_keep_their_numbers_within_64_bits():
    place = variable("place", 30_030)
    whole, numbers = place.expr, list(range(0, 30_030, 1001))
    for _ in range(60):
        whole, numbers = (whole + 6) // 7, [(n + 6) // 7 for n in numbers]
    assert max(map(int, re.findall(r"\d+", str(whole)))) < 2**63
    assert [whole.evaluate({"place": n}) for n in range(0, 30_030, 1001)] == numbers
