"""python -m fuser, and the benchmark's own logic."""

import dataclasses
import json
import re
from collections import Counter
from pathlib import Path

import pytest
import support
import torch
from attention_reference import QUICK

from fuser.__main__ import main
from fuser.benchmark import attention, products, race, rows, runner
from fuser.benchmark.contest import Contest, Setting

SETTING = Setting(support.device_for(QUICK), torch.float16, QUICK)


def test_demo_shows_the_schedule_the_cuda_and_the_error(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "Kernel 1 of 1 was scheduled by" in printed
    assert ("PTX emulator" in printed) != support.HAS_GPU
    assert "Greatest error against torch" in printed
    assert "__global__" in Path(re.search(r"The CUDA: +(.*)", printed)[1]).read_text()


def test_info_names_nvrtc_and_every_target(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"NVRTC +1\d\.\d", printed)
    assert printed.count("  sm_") == 8
    assert printed.count("the default") == 1


def test_the_groups_have_all_their_rows():
    counts = Counter(map(rows.group_of, rows.select(["all"])))
    expected = {"matmul": 13, "attention": 12, "variant": 4, "decode": 2, "random": 30}
    assert {group: counts[group] for group in expected} == expected


def test_rows_are_chosen_by_group_or_pattern(capsys):
    assert main(["bench", "--list", "decode", "attention/*x256-causal"]) == 0
    listed = capsys.readouterr().out.split()
    assert listed == ["decode/1x65536", "decode/32x8192", "attention/4x8x4096x256-causal"]
    assert main(["bench", "--list", "gemm"]) == 1
    assert "No row matches 'gemm'. See --list; the groups are: matmul" in capsys.readouterr().err


@pytest.mark.skipif(support.HAS_GPU, reason="there is a GPU")
def test_the_benchmark_needs_a_gpu(capsys):
    assert main(["bench"]) == 1
    assert "needs a GPU that runs sm_90a" in capsys.readouterr().err


def test_a_failing_row_stops_no_other(capsys):
    names = ["check/no-such-row", "check/37x51x65-TT"]
    results = runner.run(names, SETTING, timeout=300)
    assert [result.has_failed for result in results.values()] == [True, False]
    assert re.search(r"no-such-row +FAILED: KeyError.*\n.*-TT +error", capsys.readouterr().out)


def test_a_row_that_takes_too_long_is_ended():
    (result,) = runner.run(["check/chain"], SETTING, timeout=0.001).values()
    assert result.text == "FAILED: no result in 0.001 s"


def test_wrong_results_are_never_timed():
    right = torch.ones(4, 100)
    wrong, missing = right.clone(), right.clone()
    wrong[3, 99], missing[0, 0] = 1.1, torch.nan
    peers = {"right": right.clone, "wrong": wrong.clone, "absent": lambda: right @ right}
    contest = Contest({"fuser": right.clone}, peers, right.clone, timer=times)
    result = contest.run()
    assert result.ratio == 2
    assert result.microseconds == {"fuser": 5, "right": 10}
    assert "(wrong: off by 0.1)  (absent: " in result.text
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
    assert not result.has_failed, result.text


@pytest.mark.gpu
def test_race_tells_more_work_from_less():
    x = torch.ones(2**28, device="cuda")
    microseconds = race({"all": x.zero_, "little": x[:256].zero_})
    assert 0 < microseconds["little"] < microseconds["all"]


@pytest.mark.gpu
def test_bench_writes_its_figures(tmp_path):
    path = tmp_path / "figures.json"
    assert main(["bench", "matmul/1024x", "--json", str(path)]) == 0
    figures = json.loads(path.read_text())
    assert torch.cuda.get_device_name() in figures["setting"]
    assert figures["rows"]["matmul/1024x1024x1024-TN"]["ratio"] > 0
