"""The benchmark's rows, and how they are checked."""

import dataclasses
import math
from collections import Counter

import pytest
import support
import torch

from fuser.benchmark import attention, gradients, products, ragged, rows, torch_ops
from fuser.benchmark.contest import Contest, as_tuple, worst_error
from fuser.benchmark.setting import Setting
from fuser.benchmark.timing import kernel_times, race

SETTING = Setting(support.device_for("sm_80"), torch.float16, "sm_80")


def test_the_groups_have_all_their_rows():
    counts = Counter(map(rows.group_of, rows.select(["all"])))
    expected = {"matmul": 16, "attention": 12, "variant": 4, "decode": 3, "random": 30}
    expected |= {"fresh": 16, "layers": 25, "spelling": 12, "fields": 30, "unseen": 30}
    assert {group: counts[group] for group in expected} == expected
    assert {*counts, "check"} == set(rows.GROUPS)


def test_wrong_results_are_never_timed():
    right = torch.ones(4, 100)
    wrong, missing = right.clone(), right.clone()
    wrong[3, 99], missing[0, 0] = 1.1, torch.nan
    peers = {"right": right.clone, "wrong": wrong.clone, "absent": lambda: right @ right}
    contest = Contest({"fuser": right.clone}, peers, right.clone, timer=times)
    result = contest.run()
    assert (result.ours, result.peers, result.ratio) == ({"fuser": 5}, {"right": 10}, 2)
    assert result.note.startswith("wrong: off by 0.1; absent: ")
    for ours in (wrong, missing, right[0]):
        assert dataclasses.replace(contest, ours={"fuser": ours.clone}).run().has_failed


def test_errors_of_scalars_vectors_and_tuples():
    scalar, vector = torch.tensor(4.0), torch.tensor([0.0, 8.0])
    assert worst_error(scalar + 1, scalar) == 0.25
    assert worst_error((scalar, vector + 1), (scalar, vector)) == 0.125
    assert math.isnan(worst_error((scalar, vector * math.nan), (scalar, vector)))
    assert worst_error(scalar, (scalar, vector)) == math.inf


def test_each_written_layer_has_the_same_shapes_in_fuser_and_in_torch():
    for name, layer in rows.WRITTEN.items():
        fusion, inputs = rows.definition(name)
        results = as_tuple(layer.function(torch_ops, *inputs))
        assert [t.shape for t in fusion.outputs] == [t.shape for t in results], name


def times(calls):
    return {name: 5 if name == "fuser" else 10 for name in calls}


@pytest.mark.parametrize(
    "contest",
    [
        lambda: products.swiglu(SETTING, 24, 40, 32),
        lambda: products.streaming(SETTING, "rms-norm", 3, 64),
        lambda: attention.variant(SETTING, "window", (1, 1, 24, 64), window=5),
        lambda: rows.WRITTEN["layers/sum-of-squares"].at(m=8, n=8, k=16).training_contest(SETTING),
        lambda: rows.WRITTEN["layers/both-logsumexps"].at(m=24, n=40, k=32).contest(SETTING),
        lambda: ragged.packed(SETTING, 2, 20, heads=1),
        lambda: ragged.experts(SETTING, 3, 8, 2, 16, 32),
        lambda: gradients.sigmoid_attention(SETTING, (1, 1, 24, 32)),
    ],
    ids=[
        "swiglu",
        "rms-norm",
        "window",
        "trained",
        "two results",
        "packed",
        "experts",
        "gradients",
    ],
)
def test_small_contests_are_right(contest):
    result = contest().check()
    assert not result.has_failed, result.note


@pytest.mark.gpu
def test_race_tells_more_work_from_less():
    x = torch.ones(2**28, device="cuda")
    microseconds = race({"all": x.zero_, "little": x[:256].zero_})
    assert 0 < microseconds["little"] < microseconds["all"]


@pytest.mark.gpu
def test_kernels_are_timed_one_by_one():
    setting = Setting.here()
    large, small = (products.matmul(setting, n, n, n).ours["fuser"] for n in (4096, 128))
    (name, long), *_, (_, short) = kernel_times(lambda: (large(), small()))
    assert name.startswith("fuser_") and 0 < short < long
