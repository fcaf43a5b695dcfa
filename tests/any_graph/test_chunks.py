"""Plans that save memory: repeated over chunks, and overwriting dead temporaries."""

import torch
from graphs import check, define
from support import integers, meta

import fuser
from fuser.scheduler import chunking, reusing

f16 = torch.float16


def gradients(o, x, w, shift):
    """As a loss's: a large result that is read along both of its axes, and sums over the rows."""
    y = o.cast(o.linear(x, w), f16)
    d = o.where(o.iota(y, 0) % 3 >= 1, y - o.max(y, 1, keepdim=True) + o.sum(shift, 0), 0.0)
    d = o.cast(d, f16)
    return o.matmul(d, w), o.matmul(o.permute(d, [1, 0]), x), o.sum(y, [0, 1]) + o.size(x, 0)


def test_any_number_of_rows_takes_about_a_gibibyte():
    for rows in (8192, 100_001):
        inputs = meta(rows, 4096), meta(128256, 4096), meta(rows)
        plan = fuser.compile(define(gradients, inputs), arch="sm_90a").plan(*inputs)
        assert plan.scratch_bytes < 1.1 * 2**30
        assert len({kernel.name for kernel in plan.kernels}) < 12


def test_chunks_give_the_same_results(monkeypatch, free_launches):
    monkeypatch.setattr(chunking, "MOST_SCRATCH", 50_000)
    monkeypatch.setattr(chunking, "_SLOWEST", 100)
    monkeypatch.setattr(reusing, "_LEAST_BYTES", 0)
    inputs = (integers(*shape, limit=1) for shape in [(100, 1040), (520, 1040), (100,)])
    launched = check(gradients, *inputs, symbolic=False, exact=True)
    assert len(launched) > len(set(launched))
