"""The benchmark's rows, and how they are checked and run."""

import dataclasses
from collections import Counter

import pytest
import support
import torch

from fuser.benchmark import attention, products, rows, runner
from fuser.benchmark.contest import Contest
from fuser.benchmark.setting import Setting
from fuser.benchmark.timing import race

SETTING = Setting(support.device_for("sm_80"), torch.float16, "sm_80")


def test_the_groups_have_all_their_rows():
    counts = Counter(map(rows.group_of, rows.select(["all"])))
    expected = {"matmul": 13, "attention": 12, "variant": 4, "decode": 2, "random": 30}
    assert {group: counts[group] for group in expected} == expected
    assert {*counts, "check"} == set(rows.GROUPS)


def test_a_failing_row_stops_no_other():
    names = ["check/no-such-row", "check/37x51x65-TT"]
    failed, right = dict(runner.run(names, SETTING, timeout=300, jobs=2)).values()
    assert failed.has_failed and failed.note.startswith("FAILED: KeyError")
    assert not right.has_failed and right.error < 0.01


def test_a_row_that_takes_too_long_is_ended():
    ((_, result),) = runner.run(["check/chain"], SETTING, timeout=0.001)
    assert result.note == "FAILED: no result in 0.001 s"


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


def times(calls):
    return {name: 5 if name == "fuser" else 10 for name in calls}


@pytest.mark.parametrize(
    "contest",
    [
        lambda: products.swiglu(SETTING, 24, 40, 32),
        lambda: products.streaming(SETTING, "rms-norm", 3, 64),
        lambda: attention.variant(SETTING, "window", (1, 1, 24, 64), window=5),
    ],
    ids=["swiglu", "rms-norm", "window"],
)
def test_small_contests_are_right(contest):
    result = contest().check()
    assert not result.has_failed, result.note


@pytest.mark.gpu
def test_race_tells_more_work_from_less():
    x = torch.ones(2**28, device="cuda")
    microseconds = race({"all": x.zero_, "little": x[:256].zero_})
    assert 0 < microseconds["little"] < microseconds["all"]
