"""Long pointwise work between products, as backward passes have it."""

import re

import pytest
import support
import torch
from interpreter import evaluate
from support import meta

import fuser
from fuser import ops
from fuser.language.handles import graph_of

HALF, FLOAT = torch.bfloat16, torch.float32


def matern(x, y, v, seed, rows, columns):
    """Its results are each read several times, as the tile `seed` is."""
    r = ops.sqrt(ops.clamp(rows + columns - 2 * ops.linear(x, y), min=0.5))
    e = ops.exp(-r)
    slope = (seed * (1 + r + r * r / 3) * e - seed * e * r - seed * e) / r
    return [ops.cast(slope, HALF) @ v, ops.sum(slope, -1)]


def of_columns(x, y, v, seed, rows, columns):
    spread = ops.sqrt(columns * columns + 1)
    s = ops.linear(x, y)
    return [ops.cast((s - spread) * spread * columns + rows * seed / spread, HALF) @ v]


def twice_masked(x, y, v, *unused):
    s = ops.linear(x, y)
    is_seen = ops.iota(s, 1) <= ops.iota(s, 0)
    gate = ops.sigmoid(s)
    return [ops.cast(ops.where(is_seen, each, 0.0), HALF) @ v for each in (s * gate, s - gate)]


def written(layer, m, n, make):
    shapes = [(m, 64), (n, 64), (n, 64), (m, n), (m, 1), (n,)]
    arguments = [make(*x, dtype=HALF if place < 4 else FLOAT) for place, x in enumerate(shapes)]
    fusion = fuser.Fusion()
    for result in layer(*(fusion.input(list(x.shape), x.dtype) for x in arguments)):
        fusion.output(result)
    return fusion, arguments


def small(*shape, dtype):
    return support.random(*shape, dtype=dtype) / 4


def assert_near(found, exact):
    for mine, theirs in zip(found, exact, strict=True):
        assert (mine.cpu().double() - theirs).norm() < 2**-7 * theirs.norm()


@pytest.mark.parametrize("layer", [matern, of_columns])
def test_shared_results_take_no_tiles(layer):
    fusion, arguments = written(layer, 30000, 6000, meta)
    kernels = fuser.compile(fusion, arch="sm_90a").kernels(*arguments)
    (kernel,) = (x for x in kernels if "wgmma" in x.cuda)
    assert kernel.spill_bytes == 0 and "in3_tile" in kernel.cuda


@pytest.mark.parametrize("layer", [matern, twice_masked])
def test_one_sweep_is_right(layer):
    fusion, arguments = written(layer, 100, 136, small)
    exact = evaluate(graph_of(fusion), [x.cpu() for x in arguments])
    assert_near(fuser.compile(fusion)(*arguments), exact)


def test_two_masks_of_one_condition_skip_tiles_together():
    fusion, arguments = written(twice_masked, 32768, 32768, meta)
    (kernel,) = fuser.compile(fusion, arch="sm_90a").kernels(*arguments)
    steps = re.findall(r"ROLLED for \(int \w+ = [01]; \w+ < (.*);", kernel.cuda)
    assert steps and all("tile" in count or "visible" in count for count in steps)


def attending(scores):
    def layer(x, y, v, seed, rows, columns):
        weights = ops.softmax(scores(ops.linear(x, y), rows, columns), -1)
        return [ops.cast(weights, HALF) @ v]

    return layer


def filled(s, rows, columns):
    return ops.where(ops.iota(s, 1) > ops.iota(s, 0), -torch.inf, s + rows)


def nearest(s, rows, columns):
    return -(rows - s + columns) / 64


@pytest.mark.parametrize("scores", [filled, nearest])
def test_a_softmax_keeps_one_tile_of_scores(scores):
    fusion, arguments = written(attending(scores), 50688, 8192, meta)
    (kernel,) = fuser.compile(fusion, arch="sm_90a").kernels(*arguments)
    has_hidden_copy = re.search(r"masked\[[^]]*] = -INF;", kernel.cuda)
    assert kernel.spill_bytes == 0 and not has_hidden_copy
    fusion, arguments = written(attending(scores), 200, 136, small)
    exact = evaluate(graph_of(fusion), [x.cpu() for x in arguments])
    assert_near([fuser.compile(fusion)(*arguments)], exact)
