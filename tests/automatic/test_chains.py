"""Chains of views, gathers and divisions: right values, from linear work and source."""

import cProfile
import pstats
import random

import pytest
import support
import torch

import fuser
from fuser import ops
from fuser.runtime import nvrtc

SIZE = 2 * 3 * 5 * 7


def lookup(table, index):
    return table[index.clamp(0, len(table) - 1).long()] * ((index >= 0) & (index < len(table)))


def reshuffle(choose, x, table):
    """Each step takes and gives pairs: a fusion's tensor, and torch's."""
    rows = choose([2, 3, 5, 6, 7, 10, 14, 15])
    ours = ops.view(ops.permute(ops.view(x[0], [rows, -1]), [1, 0]), [-1])
    return ours, x[1].view(rows, -1).T.flatten()


def look_up(choose, x, table):
    ours = ops.gather(table[0], [ops.where(x[0] < 0, x[0] + SIZE, x[0])])
    return ours, lookup(table[1], torch.where(x[1] < 0, x[1] + SIZE, x[1]))


def reorder(choose, x, table):
    return ops.gather(x[0], [table[0]]), lookup(x[1], table[1])


def jump(choose, x, table):
    return ops.gather(x[0], [x[0]]), lookup(x[1], x[1])


def divide(choose, x, table):
    a, b = choose([2, 3, 4, 7]), choose([5, 8, 11])
    return tuple((each // a + each % b * 19) % SIZE for each in x)


def square(choose, x, table):
    return tuple(each * each - each for each in x)


STEPS = {"views": [reshuffle], "tables": [look_up], "orders": [reorder], "divisions": [divide]}
STEPS |= {"squares": [square], "mixed": [reshuffle, look_up, reorder, divide]}


def chain(steps, length, seed=0):
    choose, fusion = random.Random(seed).choice, fuser.Fusion()
    data = torch.randperm(SIZE, generator=torch.Generator().manual_seed(seed)).int()
    x = table = fusion.input([SIZE], torch.int32), data
    for _ in range(length):
        x = choose(steps)(choose, x, table)
    fusion.output(x[0])
    return fuser.compile(fusion), data.to(support.device_for()), x[1]


@pytest.mark.parametrize("name", STEPS)
def test_work_and_source_grow_linearly(name, monkeypatch):
    monkeypatch.setattr(nvrtc, "can_build", lambda target: False)

    def cost(length, seed):
        program, data, _ = chain(STEPS[name], length, seed)
        kernels = (profile := cProfile.Profile()).runcall(program.kernels, data)
        return pstats.Stats(profile).total_calls, sum(len(kernel.cuda) for kernel in set(kernels))

    (calls, size), (more_calls, more_size) = cost(8, seed=1), cost(32, seed=2)
    assert more_calls < 6 * calls
    assert more_size < 6 * size
    assert more_size < 32 * 1000


@pytest.mark.parametrize(
    ("steps", "length"), [([reshuffle], 12), ([jump], 9), ([*STEPS["mixed"], jump, square], 24)]
)
def test_a_chain_gives_what_torch_does(steps, length):
    program, data, expected = chain(steps, length)
    support.assert_exact(program(data), expected)
    assert sum(len(kernel.cuda) for kernel in program.kernels(data)) < 40_000


def test_long_runs_of_aliases_and_of_arithmetic_need_no_deep_stack():
    for steps, length in (([reorder], 100), ([reshuffle], 33), ([look_up], 60), ([square], 200)):
        program, data, _ = chain(steps, length)
        assert program.kernels(data)


@pytest.mark.parametrize("part", [lambda n: slice(1, -1), lambda n: slice(n - 90, -1)])
def test_slices_of_a_symbolic_extent(part):
    fusion = fuser.Fusion()
    x = fusion.input([None], torch.float32)
    for n in range(30):
        x = x[part(n)]
    fusion.output(x)
    program = fuser.compile(fusion)
    for length in (100, 45, 7):
        expected = data = support.random(length, dtype=torch.float32)
        for n in range(30):
            expected = expected[part(n)]
        support.assert_exact(program(data), expected)
    assert len(program.kernels(support.random(100, dtype=torch.float32))[0].cuda) < 10_000
