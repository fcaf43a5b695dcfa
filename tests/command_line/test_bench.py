"""python -m fuser bench: its table, charts and files. The times here are made up."""

import dataclasses
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import support
import torch

from fuser.__main__ import main
from fuser.benchmark import chart, commands, results, runner
from fuser.benchmark.results import Figures, Result
from fuser.benchmark.setting import Setting

FAILED = Result("FAILED: its process died", has_failed=True)


def timed(ratio):
    return Result(ours={"fuser": 100}, peers={"slow": 900, "cuDNN": 100 * ratio}, flop=5e10)


def save(name, rows, gpu="Some GPU"):
    Path(name).write_text(results.to_json(Figures(gpu, "bfloat16", rows)))


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def measure(monkeypatch):
    """Runs two rows as if a GPU gave these outcomes."""

    def run(*outcomes, arguments=("--json", "a.json", "--chart", "a.svg")):
        def made_up(names, *_):
            for name, outcome in zip(names, outcomes, strict=True):
                if outcome is KeyboardInterrupt:
                    raise outcome
                yield name, outcome

        monkeypatch.setattr(runner, "run", made_up)
        monkeypatch.setattr(Setting, "here", lambda *_: Setting())
        monkeypatch.setattr(commands, "_no_figures_yet", lambda _: Figures("Some GPU", "bfloat16"))
        return main(["bench", "decode/1x", "decode/32x", *arguments])

    return run


def test_rows_are_chosen_by_group_or_pattern(capsys):
    assert main(["bench", "--list", "decode/1x", "attention/*x256-causal", "decode"]) == 0
    listed = capsys.readouterr().out.split()
    assert listed == [
        "decode/1x65536",
        "decode/32x8192",
        "decode/5x20000",
        "attention/4x8x4096x256-causal",
    ]
    assert main(["bench", "--list", "gemm"]) == 1
    assert "No row matches 'gemm'. See --list; the groups are: matmul" in capsys.readouterr().err


@pytest.mark.skipif(support.HAS_GPU, reason="there is a GPU")
def test_the_benchmark_needs_a_gpu(capsys):
    assert main(["bench", "--json", "a.json"]) == 1
    assert "needs a GPU that runs sm_90a" in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_the_table_and_the_files(measure, capsys):
    assert measure(timed(0.5), timed(8)) == 0
    printed = capsys.readouterr().out
    assert "  1x65536                 0.500     100.0  500 TFLOP/s      50.0  cuDNN (" in printed
    assert "  Geometric mean          2.000  2 rows, from 0.500 to 8.000" in printed
    assert sorted(map(str, Path().iterdir())) == ["a.json", "a.svg"]
    assert main(["bench", "--from", "a.json", "--chart", "b.svg"]) == 0
    assert capsys.readouterr().out == printed
    assert Path("b.svg").read_bytes() == Path("a.svg").read_bytes()


def test_kernels_are_shown_under_their_row_and_saved(measure, capsys):
    result = dataclasses.replace(timed(2), kernels=[("fuser_a", 70.0), ("fuser_a", 30.0)])
    assert measure(result, timed(1), arguments=["--kernels", "--json", "a.json"]) == 0
    assert re.search(r"1x65536 .*\n +70.0  fuser_a\n +30.0  fuser_a\n", capsys.readouterr().out)
    assert results.read([Path("a.json")]).rows["decode/1x65536"] == result


@pytest.mark.parametrize(("ending", "status"), [(KeyboardInterrupt, 130), (FAILED, 1)])
def test_a_run_that_ends_badly_loses_nothing(measure, capsys, ending, status):
    earlier = [Path("a.json"), Path("a.svg")]
    for path in earlier:
        path.write_text("earlier")
    assert measure(timed(1.5), ending) == status
    assert [path.read_text() for path in earlier] == ["earlier"] * 2
    assert "a.json.partial" in capsys.readouterr().err
    assert results.read([Path("a.json.partial")]).rows["decode/1x65536"] == timed(1.5)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--json nowhere/a.json", "Cannot write nowhere/a.json: No such file or directory"),
        ("--json folder.json", "folder.json: it is not a file"),
        ("--chart a.png", "a.png: its name must end in .svg"),
        ("--from absent.json", "Cannot read absent.json: No such file"),
        ("--from list.json", "list.json is not a file that `bench --json` wrote"),
        ("--from negative.json", "times must be positive"),
        ("--from a.json b.json", "a.json is from Some GPU: bfloat16, but b.json is from Another"),
    ],
)
def test_bad_paths_are_refused_before_measuring(measure, capsys, arguments, words):
    Path("folder.json").mkdir()
    Path("list.json").write_text("[]")
    save("negative.json", {"decode/x": timed(-1)})
    save("a.json", {})
    save("b.json", {}, gpu="Another")
    assert measure(arguments=arguments.split()) == 1
    assert words in capsys.readouterr().err


def test_a_chart_needs_a_peer(capsys):
    assert main(["bench", "memory", "--chart", "a.svg"]) == 1
    assert "None of these rows has a peer to chart" in capsys.readouterr().err


def test_saved_files_are_merged_and_rows_chosen_from_them():
    save("a.json", {"decode/x": FAILED, "host/x": timed(1)})
    save("b.json", {"decode/x": timed(2), "decode/y": timed(3)})
    assert main(["bench", "decode", "--from", "a.json", "b.json", "--json", "a.json"]) == 0
    assert results.read([Path("a.json")]).rows == {"decode/x": timed(2), "decode/y": timed(3)}


def test_a_loss_is_as_long_a_bar_as_the_same_win():
    rows = {"decode/lost": timed(0.5), "decode/won": timed(2), "decode/close": timed(0.99)}
    lost, won, close, *_ = chart.text(rows, columns=80).splitlines()
    assert len(re.search("▒+│", lost)[0]) == len(re.search("│█+", won)[0]) > 10
    assert " ▒│ " in close and len(lost) <= 80
    root = ElementTree.fromstring(chart.svg(Figures("Some GPU", "", rows)))
    loss, win, _ = (bar.attrib for bar in root.findall("{*}rect")[1:])
    assert (loss["class"], win["class"], loss["width"]) == ("loss", "win", win["width"])
    assert float(loss["x"]) + float(loss["width"]) == pytest.approx(float(win["x"]), abs=0.2)


def test_many_rows_are_charted_by_group_with_a_mark_each():
    rows = {f"random/{n}": timed(0.9 if n else 0.6) for n in range(20)}
    rows |= {"decode/x": timed(2), "decode/y": FAILED}
    assert "0.88x cuDNN  0.60 to 0.90" in chart.text(rows, columns=100)
    root = ElementTree.fromstring(chart.svg(Figures("</svg><script>", "", rows)))
    assert len(root.findall("{*}circle")) == 21
    words = " ".join(root.itertext())
    assert all(x in words for x in ("</svg><script>", "20 rows against cuDNN", "that failed: 1"))


@pytest.mark.gpu
def test_bench_writes_its_figures():
    assert main(["bench", "matmul/1024x", "--json", "a.json", "--chart", "a.svg"]) == 0
    assert json.loads(Path("a.json").read_text())["rows"]["matmul/1024x1024x1024-TN"]["ratio"] > 0
    assert torch.cuda.get_device_name() in Path("a.svg").read_text()
