"""Products whose factors no strides show as matrices still run on tensor cores."""

import random

import pytest
import torch
from graphs import TORCH, define
from support import assert_exact, integers, meta

import fuser
from fuser.scheduler import operands


def contraction(left, right, result):
    """As `einsum`, but with all the summed axes left as they are."""
    letters = [*result, *(x for x in left if x not in result)]

    def laid_out(o, t, own):
        t = o.permute(t, [own.index(x) for x in letters if x in own])
        return o.broadcast(t, [x not in own for x in letters])

    depths = list(range(len(result), len(letters)))
    return lambda o, a, b: o.fused_multiply_sum(laid_out(o, a, left), laid_out(o, b, right), depths)


def planned(function, *shapes, symbolic=True):
    inputs = [meta(*shape) for shape in shapes]
    return fuser.compile(define(function, inputs, symbolic), arch="sm_90a").plan(*inputs)


def copies_in(plan):
    tiled = [kernel.config.tile is not None for kernel in plan.kernels]
    return tiled.index(True)


@pytest.fixture
def copies_anything(monkeypatch):
    monkeypatch.setattr(operands, "LARGE_PRODUCT", 0)
    monkeypatch.setattr(operands, "_LEAST_REUSE", 0)


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_axes_gives_the_same_sums(seed, copies_anything, free_launches):
    draw = random.Random(seed)
    sizes = {x: draw.choice([3, 8, 16]) for x in "jk"} | {"i": 24, "m": 200, "n": 264, "b": 2}
    shared = draw.choice(["ij", "ijk", "ijb"])
    left, right = (draw.sample(x + shared, len(shared) + 1) for x in "mn")
    result = "bmn" if "b" in shared else "mn"
    a, b = (integers(*map(sizes.get, x)) for x in (left, right))
    a = a.mT.contiguous().mT if seed % 3 == 0 else a
    program = fuser.compile(define(contraction(left, right, result), [a, b], symbolic=seed % 2))
    equation = f"{''.join(left)},{''.join(right)}->{result}"
    assert_exact(program(a, b), torch.einsum(equation, a.double(), b.double()))
    assert any(kernel.config.tile for kernel in program.plan(a, b).kernels)


@pytest.mark.parametrize(
    ("left", "right", "copies"),
    [
        ((128, 1536, 200), (128, 128, 200), 0),
        ((256, 512, 49), (256, 512, 49), 2),  # whose rows are no whole vectors
    ],
)
def test_the_gradient_of_a_weight_for_channels_first(left, right, copies):
    assert copies_in(planned(contraction("bik", "bjk", "ij"), left, right)) == copies


def test_a_view_that_would_be_read_element_by_element_is_copied():
    def product(o, a, b):
        return o.einsum("acd,dbc->ab", a, b)

    assert copies_in(planned(product, (384, 376, 384), (384, 376, 376))) == 1


def test_channels_first_need_no_copy_although_the_batch_is_the_longest_axis():
    def convolution(o, x, w):
        return o.einsum("bchw,oc->bohw", x, w)

    assert len(planned(convolution, (64, 256, 56, 56), (128, 256)).kernels) == 1


def test_a_plan_with_copies_serves_extents_that_would_get_none():
    function = contraction("bik", "bjk", "ij")
    plan = planned(function, (256, 512, 49), (256, 512, 49))
    a, b = (integers(3, rows, 8, device="meta") for rows in (24, 40))
    assert copies_in(fuser.compile(define(function, [a, b]), plan=plan).plan(a, b)) == 2


def summed_products(o, a, b):
    return o.sum(o.permute(o.matmul(a, b), [1, 0, 3, 2]), 1)


def test_a_sum_over_a_batch_of_shallow_products_is_one_deep_product():
    assert planned(summed_products, (64, 2, 1024, 32), (64, 2, 32, 1024)).scratch_bytes <= 2**24
    inputs = integers(3, 2, 40, 8), integers(3, 2, 8, 24)
    program = fuser.compile(define(summed_products, inputs))
    assert_exact(program(*inputs), summed_products(TORCH, *(x.double() for x in inputs)))


@pytest.mark.parametrize(
    ("columns", "symbolic", "copies"), [(256, False, 0), (32000, False, 1), (256, True, 1)]
)
def test_rows_that_no_strides_show_reach_the_tensor_cores(columns, symbolic, copies):
    def shifted(o, x, w):
        return o.linear(o.view(o.slice(x, 1, 0, -1), [-1, x.shape[2]]), w)

    assert (
        copies_in(planned(shifted, (8, 1024, 2048), (columns, 2048), symbolic=symbolic)) == copies
    )
