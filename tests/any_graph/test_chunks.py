"""Plans that save memory: repeated over chunks, and overwriting dead temporaries."""

import json
from itertools import pairwise

import pytest
import torch
from graphs import check, define
from support import assert_exact, integers, meta

import fuser
from fuser.scheduler import chunking, reusing

f16 = torch.float16


def gradients(o, x, w, shift):
    """As a loss's: a large result that is read along both of its axes, and sums over the rows."""
    y = o.cast(o.linear(x, w), f16)
    d = o.where(o.iota(y, 0) % 3 >= 1, y - o.max(y, 1, keepdim=True) + o.sum(shift, 0), 0.0)
    d = o.cast(d, f16)
    return o.matmul(d, w), o.matmul(o.permute(d, [1, 0]), x), o.sum(y, [0, 1]) + o.size(x, 0)


def test_any_number_of_rows_takes_about_a_gibibyte_in_a_plan_that_can_be_changed(tmp_path):
    for rows in (8192, 100_001):
        inputs = meta(rows, 4096), meta(128256, 4096), meta(rows)
        fusion = define(gradients, inputs)
        plan = fuser.compile(fusion, arch="sm_90a").plan(*inputs)
        assert plan.scratch_bytes < 1.1 * 2**30
        assert len({kernel.name for kernel in plan.kernels}) < 12
    place = next(n for n, kernel in enumerate(plan.kernels) if kernel.config.tile)
    plan.with_kernel(place, stages=2).save(tmp_path / "plan.json")
    program = fuser.compile(fusion, plan=fuser.Plan.load(tmp_path / "plan.json"))
    before, after = ([x.config for x in each.kernels] for each in (plan, program.plan(*inputs)))
    assert after.pop(place).stages == 2 != before.pop(place).stages and after == before


def test_chunks_give_the_same_results(monkeypatch):
    monkeypatch.setattr(chunking, "MOST_SCRATCH", -1)
    monkeypatch.setattr(chunking._Body, "_size", lambda *_: 40)
    monkeypatch.setattr(
        chunking.Chunker, "smaller", lambda self, _, *call: next(self._plans(*call))
    )
    inputs = (integers(*shape, limit=1) for shape in [(100, 16), (24, 16), (100,)])
    launched = check(gradients, *inputs, symbolic=False, exact=True)
    assert len(launched) > len(set(launched))


def centred(o, a):
    return a - o.max(a, 1, keepdim=True)


@pytest.mark.parametrize(
    ("middle", "shape", "buffers"),
    [
        (lambda o, a: a * 2, (40, 64), 1),
        (centred, (40, 64), 1),
        (centred, (1, 33000), 1),  # the row is read twice
        (lambda o, a: centred(o, o.permute(a, [1, 0])), (64, 64), 2),
    ],
)
def test_a_kernel_overwrites_what_it_has_read(middle, shape, buffers, monkeypatch, tmp_path):
    def chain(o, x):
        return middle(o, (x + 1).named("a")).named("b") - 3

    x, path = integers(*shape, dtype=torch.float32), tmp_path / "plan.json"
    fusion = define(chain, [x])
    fuser.compile(fusion).plan(x).save(path)
    saved, names = json.loads(path.read_text()), [[], ["a"], ["b"], [fusion.outputs[0].name]]
    cuts = [{"reads": a, "stores": b, "tensor_cores": False} for a, b in pairwise(names)]
    kernels = [saved["kernels"][0] | {"cut": cut, "config": {}} for cut in cuts]
    path.write_text(json.dumps(saved | {"kernels": kernels}))
    monkeypatch.setattr(reusing, "_LEAST_BYTES", 0)
    program = fuser.compile(fusion, plan=fuser.Plan.load(path))
    plan = program.plan(x)
    assert len(plan.kernels) == 3 and plan.scratch_bytes == buffers * x.nbytes
    assert_exact(program(x), fuser.compile(fusion)(x))
