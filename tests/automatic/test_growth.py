"""Compiling takes work linear in the graph. Function calls are counted, as time is noisy."""

import cProfile
import pstats

import pytest
import torch

import fuser
from fuser import ops
from fuser.arch.targets import TARGETS
from fuser.benchmark.growth import FAMILIES
from fuser.language.handles import graph_of
from fuser.scheduler import recipes
from fuser.scheduler.call import Call
from fuser.scheduler.kernels import tiled_choices
from fuser.scheduler.plan import Buffer
from fuser.scheduler.planning import Planner


def squares(fusion, operations):
    """Where a search for a row's scale would follow both operands of every product."""
    x, w = (fusion.input([None, 64], torch.float16) for _ in "xw")
    x = x - ops.sum(x, 1, keepdim=True)
    for _ in range(operations):
        x = x * x
    fusion.output(ops.linear(x, w))


def graph_and_call(family, operations):
    (FAMILIES | {"squares": squares})[family](fusion := fuser.Fusion(), operations)
    shapes = (tuple(n if isinstance(n, int) else 4096 for n in x.shape) for x in fusion.inputs)
    layouts = tuple(
        Buffer(shape, x.dtype).layout for shape, x in zip(shapes, fusion.inputs, strict=True)
    )
    return graph_of(fusion), Call(layouts, TARGETS["sm_90a"], 132)


def planned(family, operations):
    graph, call = graph_and_call(family, operations)
    return Planner(graph).plan(call).steps


def assert_linear(work, small, large):
    calls = []
    for operations in (small, large):
        profile = cProfile.Profile()
        profile.runcall(work, operations)
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] / calls[0] < 1.15 * large / small


def test_defining_and_cutting():
    assert_linear(lambda operations: planned("inputs", operations), 320, 960)


@pytest.mark.parametrize("family", ["epilogue", "prologue", "scores"])
def test_scheduling_one_kernel(family):
    def schedule(operations):
        graph, call = graph_and_call(family, operations)
        recipes.apply(tiled_choices(graph, call)[0].recipe, graph)

    assert_linear(schedule, 9, 90)


def test_a_graph_is_not_searched_as_a_tree():
    assert_linear(lambda operations: planned("squares", operations), 4, 16)


def test_scheduling_by_hand_and_lowering():
    def lower(operations):
        FAMILIES["by-hand"](fusion := fuser.Fusion(), operations)
        fuser.compile(fusion)

    assert_linear(lower, 30, 300)
