"""Plans that move no more through memory than they must."""

import math
import re

import pytest
import torch
from graphs import check, define
from support import integers, meta, random

import fuser
from fuser.ir.algebra.simplifying import forms_of
from fuser.scheduler import dividing, operands, planning
from fuser.scheduler.threaded import choice

f16 = torch.float16


def planned(function, *shapes):
    inputs = [meta(*shape) for shape in shapes]
    return fuser.compile(define(function, inputs, symbolic=False), arch="sm_90a").plan(*inputs)


def convolution(o, x, w):
    """Of 1 x 1, with channels first."""
    x, w = o.permute(x, [0, 2, 3, 1]), o.broadcast(w, [True, False, True, True, False])
    return o.fused_multiply_sum(o.broadcast(x, [False, True, False, False, False]), w, [4])


def summed_convolution(o, x, w):
    return convolution(o, o.cast(o.sum(x, 0), f16), w)


@pytest.mark.parametrize(("side", "scratch"), [(28, 0), (14, 2 * 128 * 512 * 256)])
def test_rows_that_fold_are_padded_as_one(side, scratch):
    assert planned(convolution, (128, 512, side, side), (128, 512)).scratch_bytes == scratch


@pytest.mark.parametrize(("function", "terms"), [(convolution, ()), (summed_convolution, (3,))])
def test_folded_rows_are_read_where_they_were_padded(function, terms, monkeypatch, free_launches):
    monkeypatch.setattr(operands, "LARGE_PRODUCT", 0)
    x, w = integers(*terms, 2, 64, 6, 10), integers(512, 64)
    plan = fuser.compile(define(function, [x, w], symbolic=False)).plan(x, w)
    assert plan.scratch_bytes == 2 * 2 * 64 * 64 and len(plan.kernels) == 2
    check(function, x, w, symbolic=False, exact=True)


def gated_norm(o, x, w, u):
    y = o.linear(x, w)
    return y * o.rsqrt(o.sum(y * y, 1, keepdim=True)) * o.linear(x, u)


def test_an_epilogue_normalises_a_stored_product():
    plan = planned(gated_norm, (8192, 2048), (2048, 2048), (2048, 2048))
    assert plan.kernels[-1].config.tile and plan.scratch_bytes < 1.1 * 4 * 8192 * 2048


def nested_sums(o, x):
    return o.sum(x, [0, 1]), o.sum(x, 0)


def test_a_sum_goes_on_from_a_smaller_one():
    first, second = planned(nested_sums, (128, 196, 768)).kernels
    assert second.estimated_us < first.estimated_us / 3
    check(nested_sums, integers(9, 5, 24), exact=True)


def centred_channels(o, x):
    return x - o.max(x, 1, keepdim=True)


def test_a_row_that_is_not_adjacent_stays_in_registers():
    x = meta(32, 192, 3136)
    (kernel,) = fuser.compile(define(centred_channels, [x], False), arch="sm_90a").kernels(x)
    assert len(re.findall(r"\bin0\[", kernel.cuda)) == 1


def test_held_rows_may_end_anywhere(monkeypatch):
    monkeypatch.setattr(choice, "_RUNS", ())
    check(centred_channels, integers(2, 141, 72), exact=True)
    check(lambda o, x: o.softmax(x, 0), random(300, 40, dtype=torch.float32), symbolic=False)


def spread_and_total(o, x):
    return o.logsumexp(x, 1), o.sum(x * 2, 1)


def test_a_long_row_is_read_once_for_its_logsumexp(tmp_path):
    x = meta(4096, 128256)
    fusion = define(spread_and_total, [x])
    plan = fuser.compile(fusion, arch="sm_90a").plan(x)
    assert plan.kernels[0].config.split == 16
    plan.save(tmp_path / "plan.json")
    program = fuser.compile(fusion, plan=fuser.Plan.load(tmp_path / "plan.json"))
    assert program.plan(meta(4096, 151936)).kernels[0].config.split == 19


def test_the_runs_of_a_long_row_merge(monkeypatch, free_launches):
    monkeypatch.setattr(dividing, "HELD_RUN", 64)
    monkeypatch.setattr(choice, "_HELD_ELEMENTS", 8)
    x = integers(4, 5003, dtype=torch.float32) * 30
    x[0, :200], x[1], x[2, 77] = -math.inf, -math.inf, math.inf
    assert check(spread_and_total, x)[0].name.endswith("_split")


def test_many_short_walks_take_small_blocks():
    def both_sums(o, x):
        return o.sum(x, 2), o.sum(x, 1)

    x = meta(8192, 128, 128)
    (kernel, *_) = fuser.compile(define(both_sums, [x], False), arch="sm_90a").kernels(x)
    assert "__launch_bounds__(64" in kernel.cuda


def test_a_thread_takes_a_tiny_row_whole():
    def pooled(o, x):
        return o.sum(x, [1, 3])

    assert planned(pooled, (4096, 2, 32, 2)).kernels[0].blocks == 4096 * 32 // 128
    check(pooled, integers(5, 2, 7, 2), symbolic=False, exact=True)


def pooled_maxima(o, x, w):
    y = o.relu(o.linear(x, w))
    return o.cast(o.max(o.view(y, [x.shape[0] // 2, 2, w.shape[0] // 2, 2]), [1, 3]), f16)


def sums_of_three(o, x, w):
    y = o.linear(x, w)
    return o.sum(y * y, 1)


@pytest.mark.parametrize(
    ("function", "large", "small"),
    [(pooled_maxima, (65536,), (72,)), (sums_of_three, (65536, 3), (40, 3))],
)
def test_a_short_reduction_of_a_product_stores_no_terms(function, large, small, monkeypatch):
    plan = planned(function, (*large, 256), (256, 256))
    assert len(plan.kernels) == 1 and plan.kernels[0].config.tile
    monkeypatch.setattr(planning, "forms_of", lambda graph: forms_of(graph)[-1:])
    check(function, integers(*small, 32, limit=1), integers(48, 32), symbolic=False, exact=True)


def test_a_weight_s_gradient_is_not_stored_for_each_pair_of_rows():
    def layer(x, w):
        return torch.nn.functional.gelu(x @ w.T).view(16, 2048, 2, 512).mean(2)

    x, w = (meta(*shape, dtype=torch.bfloat16) for shape in [(16, 4096, 512), (512, 512)])
    plan = fuser.fuse(layer, arch="sm_90a").backward_plan(x, w.requires_grad_())
    assert len(plan.kernels) <= 3 and plan.scratch_bytes < 2**27
