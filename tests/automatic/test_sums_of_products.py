"""Products that are only added up share one accumulator and one ring."""

import pytest
import support
import torch
from support import meta

import fuser
from fuser import ops

HALF = torch.float16
M, N = 150, 264


def fusion_of(define, arguments, is_symbolic=False):
    fusion = fuser.Fusion()
    shapes = ([None] * t.ndim if is_symbolic else list(t.shape) for t in arguments)
    fusion.output(define(ops.linear, *(fusion.input(shape, HALF) for shape in shapes)))
    return fusion


def exactly(x, w):
    return x.float() @ w.float().T


def two(product, x, w, t, b):
    return product(x, w) + product(t, b)


def scaled(product, x, w, t, b):
    return product(x, w) + 1.0 + 2.0 * product(t, b)


def in_pairs(product, x, w, t, b, y, v, u, c):
    return (two(product, x, w, t, b) + (product(y, v) + 3.0 + product(u, c))) * 2.0


def read_twice(product, x, w, t, b):
    first, second = product(x, w), product(t, b)
    return (first + second) * first + second


def both_scaled(product, x, w, t, b):
    return 2.0 * product(x, w) + 3.0 * product(t, b)


@pytest.mark.parametrize(
    ("define", "depths", "links", "arch", "is_symbolic"),
    [
        (two, [328, 16], 1, "sm_90a", False),
        (two, [16, 328], 1, "sm_90a", True),
        (two, [328, 20], 1, "sm_90a", False),  # whose rows TMA cannot load
        (two, [328, 16], 1, "sm_80", False),
        (two, [328, 16], 1, "sm_70", False),
        (scaled, [328, 16], 1, "sm_90a", False),
        (in_pairs, [16, 200, 32, 136], 3, "sm_90a", False),
        (read_twice, [328, 16], 0, "sm_90a", False),
        (both_scaled, [328, 16], 0, "sm_90a", False),
    ],
)
def test_each_product_starts_from_the_one_before(define, depths, links, arch, is_symbolic):
    device = support.device_for(arch)
    arguments = [support.integers(n, k, device=device) for k in depths for n in (M, N)]
    with fuser.record() as launched:
        result = fuser.compile(fusion_of(define, arguments, is_symbolic), arch=arch)(*arguments)
    support.assert_exact(result, define(exactly, *arguments))
    (kernel,) = launched
    assert kernel.schedule.count("start_from") == links


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_a_shallow_product_costs_the_deep_one_neither_tile_nor_stages(is_symbolic):
    def rounded(product, *arguments):
        return ops.cast(two(product, *arguments), HALF)

    arguments = [meta(n, k) for k in (4096, 16) for n in (8192, 14336)]
    program = fuser.compile(fusion_of(rounded, arguments, is_symbolic), arch="sm_90a")
    (planned,), (kernel,) = program.plan(*arguments).kernels, program.kernels(*arguments)
    rows, columns, _ = planned.config.tile
    assert rows * columns >= 128 * 256 and planned.config.stages >= 3
    assert kernel.spill_bytes == 0


# ---- By hand ----


def by_hand():
    fusion = fuser.Fusion()
    x, w = (fusion.input([None, None], HALF) for _ in range(2))
    addend = fusion.input([None, None], torch.float32)
    product = ops.linear(x, w)
    return fusion, product, addend


@pytest.mark.parametrize("depth", [0, 5])
def test_a_product_starts_from_any_tensor(depth):
    fusion, product, addend = by_hand()
    fusion.output(product + 1.0 + addend)
    product.start_from(addend)
    x, w = support.integers(3, depth), support.integers(4, depth)
    c = support.integers(3, 4, dtype=torch.float32)
    support.assert_exact(fuser.compile(fusion)(x, w, c), exactly(x, w) + 1 + c)


def test_a_product_cannot_start_from_what_is_not_added_to_it():
    fusion, product, addend = by_hand()
    fusion.output(product * 2.0 + addend)
    with pytest.raises(fuser.ScheduleError, match="must be added to that"):
        product.start_from(addend)


def test_tiles_that_are_read_together_cannot_share_a_pool():
    arguments = [meta(n, k) for k in (4096, 16) for n in (1024, 1024)]
    fusion = fusion_of(two, arguments)
    (kernel,) = fuser.compile(fusion, arch="sm_90a").kernels(*arguments)
    namespace = {}
    exec(kernel.schedule.replace("pool='column'", "pool='row'"), namespace)
    namespace["schedule"](fusion)
    with pytest.raises(fuser.ScheduleError, match="pool"):
        fuser.compile(fusion, arch="sm_90a").kernels(*arguments)
