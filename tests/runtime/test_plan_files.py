"""Changing, saving and following plans."""

import json
import pickle
from functools import partial
from pathlib import Path

import numpy
import pytest
import torch
from programs import by_hand, matmul
from support import assert_exact, device_for, integers, meta

import fuser
from fuser import Config, ops

SAMPLES = Path(__file__).parent / "plans"
LARGE = meta(4096, 4096), meta(4096, 4096)


def head(name="total"):
    fusion = fuser.Fusion("head")
    x, w = (fusion.input([None, 256], torch.float16, letter) for letter in "xw")
    normed = ops.cast(ops.rms_norm(x), torch.float16).named("normed")
    fusion.output(ops.logsumexp(ops.linear(normed, w), -1).named(name))
    return fusion


def head_plan(**names):
    return fuser.compile(head(**names), arch="sm_90a").plan(meta(128, 256), meta(60000, 256))


def check_head(program):
    x, w = (integers(rows, 256, device=device_for("sm_90a")) / 8 for rows in (70, 300))
    logits = torch.nn.functional.rms_norm(x.double(), [256]).half().double() @ w.double().T
    torch.testing.assert_close(program(x, w), logits.logsumexp(-1).float(), rtol=1e-3, atol=0)


CHANGES = [
    ("sm_90a", {"tile": (64, 80, 32)}),
    ("sm_90a", {"tile": (128, 128, 64), "stages": 2, "cluster": 2}),
    ("sm_90a", {"split": 3}),
    ("sm_90a", {"stream_k": True, "stages": 1}),
    ("sm_80", {"tile": (64, 32, 64), "groups": 2, "stages": 3}),
    ("sm_100a", {"stages": 2, "split": 2}),
]


@pytest.mark.parametrize(("arch", "fields"), CHANGES, ids=str)
def test_a_changed_plan_runs_at_other_extents(arch, fields):
    plan = fuser.compile(matmul(), arch=arch).plan(*LARGE).with_kernel(0, **fields)
    program = fuser.compile(matmul(), plan=plan)
    a, b = integers(136, 200, device=device_for(arch)), integers(200, 88, device=device_for(arch))
    for shown in (plan, program.plan(a, b)):
        assert {name: getattr(shown.kernels[0].config, name) for name in fields} == fields
    assert_exact(program(a, b), a.float() @ b.float())


def test_more_stages_go_to_the_keys_and_values_and_not_to_the_queries():
    q = meta(2, 8, 2048, 128)
    plan = fuser.attention.plan(q, q, q, arch="sm_90a")
    assert plan.with_kernel(0, tile=(128, 64, 128), stages=4).kernels[0].config.stages == 4


def test_a_plan_serves_empty_operands():
    program = fuser.compile(matmul(), plan=fuser.compile(matmul(), arch="sm_80").plan(*LARGE))
    assert program(integers(0, 16), integers(16, 8)).shape == (0, 8)
    assert not program(integers(4, 0), integers(0, 8)).any()


def test_what_is_no_plan_or_no_path_is_refused():
    for call in (partial(fuser.matmul, *LARGE), partial(fuser.fuse, torch.relu)):
        with pytest.raises(fuser.InputError, match="plan must be a Plan, not list"):
            call(plan=[])
    with pytest.raises(fuser.InputError, match="by its path, not by 0"):
        fuser.Plan.load(0)


def test_a_path_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "plan.json", tmp_path / ("long" * 99) / "plan.json"):
        with pytest.raises(fuser.InputError, match="Cannot save the plan"):
            fuser.matmul.plan(*LARGE).save(path)


def test_other_fields_stay_and_none_frees_one():
    plan = fuser.compile(matmul(), arch="sm_90a").plan(*LARGE)
    fewer = plan.with_kernel(0, stages=2)
    assert fewer.kernels[0].config.tile == plan.kernels[0].config.tile
    assert fewer != plan == fewer.with_kernel(0, stages=None)


def test_a_threaded_kernel_takes_a_split_and_a_vector():
    fusion = fuser.Fusion()
    fusion.output(ops.sum(fusion.input([None, None], torch.float32), 1))
    x = integers(3, 5000, dtype=torch.float32)
    plan = fuser.compile(fusion).plan(x).with_kernel(0, split=3, vector=2)
    assert plan.kernels[0].config == Config(split=3, vector=2)
    assert_exact(fuser.compile(fusion, plan=plan)(x), x.sum(1))
    with pytest.raises(fuser.ScheduleError, match="does not use tensor cores, so tile"):
        plan.with_kernel(0, tile=(64, 64, 64))


IMPOSSIBLE = [
    ({"stages": 9}, r"\d+ bytes of shared memory.* \d+"),
    ({"tile": (256, 256, 64)}, "256 registers .* may take 208"),
    ({"tile": (100, 128, 64)}, "rows must be a multiple of 64, not 100"),
    ({"tile": (64, 512, 64)}, "512 columns, and an MMA at most 256"),
    ({"tile": (128, 128)}, r"A tile is \(rows, columns, depth\)"),
    ({"split": 1000}, "up to 256 parts"),
    ({"cluster": 3}, "1, 2, 4 or 8 blocks"),
    ({"vector": 4}, "uses tensor cores, so vector does not apply"),
    ({"stages": 0}, "stages takes integers from 1"),
    ({"stages": True}, "stages takes integers from 1"),
    ({"stages": numpy.True_}, "stages takes integers from 1"),
    ({"stages": torch.tensor(True)}, "stages takes integers from 1"),
    ({"stages": 2.0}, "stages takes integers from 1"),
    ({"stagse": 2}, "no field stagse"),
]


@pytest.mark.parametrize(("fields", "words"), IMPOSSIBLE, ids=str)
def test_an_impossible_config_names_its_limit(fields, words):
    with pytest.raises(fuser.ScheduleError, match=words):
        fuser.compile(matmul(), arch="sm_90a").plan(*LARGE).with_kernel(0, **fields)


def test_any_integer_is_saved_as_a_plain_one(tmp_path):
    plan = fuser.compile(matmul(), arch="sm_90a").plan(*LARGE)
    tile = tuple(numpy.array([128, 128, 64]))
    plan.with_kernel(numpy.int8(0), tile=tile, stages=torch.tensor(2)).save(tmp_path / "any")
    plan.with_kernel(0, tile=(128, 128, 64), stages=2).save(tmp_path / "plain")
    assert (tmp_path / "any").read_text() == (tmp_path / "plain").read_text()
    assert type(Config(split=numpy.int64(3)).split) is int


def test_kernels_that_cannot_be_changed():
    with pytest.raises(fuser.ScheduleError, match="follows from the kernel that it serves"):
        head_plan().with_kernel(-1, split=2)
    with pytest.raises(fuser.ScheduleError, match="no kernel 7"):
        head_plan().with_kernel(7, split=2)
    with pytest.raises(fuser.ScheduleError, match="scheduled by hand"):
        fuser.compile(by_hand()).plan(torch.ones(2, 2)).with_kernel(0, split=2)


def test_a_saved_plan_comes_back_whole(tmp_path):
    name = 'x"); import os #\n\\ é'
    plan = head_plan(name=name).with_kernel(1, stages=2)
    plan.save(tmp_path / "head.json")
    loaded = fuser.Plan.load(tmp_path / "head.json")
    assert loaded == plan and loaded.kernels == plan.kernels
    program = pickle.loads(pickle.dumps(fuser.compile(head(name), plan=loaded)))
    assert program.plan(meta(128, 256), meta(60000, 256)) == plan
    check_head(program)


def test_the_sample_of_version_1_opens_and_runs():
    plan = fuser.Plan.load(SAMPLES / "version-1.json")
    program = fuser.compile(head(), plan=plan)
    product = program.plan(meta(128, 256), meta(60000, 256)).kernels[1].config
    assert (product.tile, product.stages) == ((128, 128, 256), 2)
    check_head(program)


def test_a_fused_function_follows_a_plan_and_trains():
    def layer(x, w):
        return torch.relu(x @ w)

    x, w = integers(72, 64).requires_grad_(), integers(64, 40)
    plan = fuser.fuse(layer).plan(x, w).with_kernel(0, stages=3)
    fused = fuser.fuse(layer, plan=plan)
    assert fused.plan(x, w).kernels[0].config.stages == 3
    (gradient,) = torch.autograd.grad(fused(x, w).sum(), x)
    assert_exact(gradient, (x.float() @ w.float() > 0).float() @ w.float().T)


def edited(**fields):
    return json.dumps(json.loads((SAMPLES / "version-1.json").read_text()) | fields)


BAD_FILES = {
    "truncated": (lambda: edited()[:90], "damaged"),
    "other": (lambda: "[1]", "not a saved plan"),
    "newer": (lambda: edited(version=2), "format version 2, and this fuser reads up to 1"),
    "deep": (lambda: "[" * 100_000, "damaged"),
    "types": (lambda: edited(kernels=[{"name": 3}]), "damaged: 'name'"),
    "range": (lambda: edited(scratch_bytes=10**400), "'scratch_bytes' is out of range"),
    "config": (lambda: edited().replace('"stages": 2', '"stages": "2"'), "damaged: stages"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_refused(kind, tmp_path):
    text, words = BAD_FILES[kind]
    (tmp_path / "plan").write_text(text())
    with pytest.raises(fuser.InputError, match=words):
        fuser.Plan.load(tmp_path / "plan")


def test_a_plan_that_does_not_belong_is_refused():
    plan = head_plan()
    with pytest.raises(fuser.InputError, match="for another fusion"):
        fuser.compile(matmul(), plan=plan)
    with pytest.raises(fuser.InputError, match="for sm_90a, not for arch='sm_80'"):
        fuser.compile(head(), arch="sm_80", plan=plan)
    with pytest.raises(fuser.ScheduleError, match=r"total, which do not cut this fusion"):
        check_head(fuser.compile(head("renamed"), plan=plan))


def test_matmul_follows_a_plan_and_still_trains():
    a, b = integers(2, 36, 64).requires_grad_(), integers(64, 40)
    plan = fuser.matmul.plan(a, b).with_kernel(0, stages=2)
    with fuser.record() as launched:
        c = fuser.matmul(a, b, plan=plan)
    assert launched[0].cuda == fuser.matmul.kernels(a, b, plan=plan)[0].cuda
    assert launched[0].cuda != fuser.matmul.kernels(a, b)[0].cuda
    assert_exact(torch.autograd.grad(c.sum(), a)[0], b.float().sum(1).expand_as(a))
