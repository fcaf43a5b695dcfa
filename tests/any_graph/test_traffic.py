"""Plans that move no more through memory than they must."""

import re

import pytest
import torch
from graphs import check, define
from support import integers, meta, random

import fuser
from fuser.scheduler import operands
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
    check(centred_channels, integers(2, 100, 72), exact=True)
    check(lambda o, x: o.softmax(x, 0), random(300, 40, dtype=torch.float32), symbolic=False)
