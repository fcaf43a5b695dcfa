"""How rows are shared among workers, and what a failure costs."""

import pytest
import support
import torch

from fuser.benchmark import rows, runner, worker
from fuser.benchmark.contest import Contest
from fuser.benchmark.results import Result
from fuser.benchmark.setting import Setting

SETTING = Setting(support.device_for("sm_80"), torch.float16, "sm_80")


def test_a_failing_row_stops_no_other():
    names = ["check/no-such-row", "check/37x51x65-TT"]
    failed, right = dict(runner.run(names, SETTING, timeout=300, jobs=2)).values()
    assert failed.has_failed and failed.note.startswith("FAILED: KeyError")
    assert not right.has_failed and right.error < 0.01


def test_a_row_for_another_gpu_says_so():
    reply = worker._reply_to("prepare", "hand/1-wgmma", SETTING, {})
    assert reply.result == Result("needs sm_90a")


def test_a_row_that_takes_too_long_is_ended():
    ((_, result),) = runner.run(["check/chain"], SETTING, timeout=0.001)
    assert result.note == "FAILED: no result in 0.001 s"


@pytest.fixture
def requests(monkeypatch):
    """Workers without processes. Each request is noted with how many others were unanswered."""
    noted, busy = [], set()

    def ask(self, action, name):
        noted.append((action, name, len(busy)))
        busy.add(self)
        self.action, self.row = action, name

    def reply(self):
        busy.remove(self)
        if self.action == "prepare":
            return worker.Reply(None)
        has_faulted = self.row == "matmul/fault"
        return worker.Reply(Result(self.row, has_faulted), is_lost=has_faulted)

    monkeypatch.setattr(worker.Worker, "ask", ask)
    monkeypatch.setattr(worker.Worker, "_reply", reply)
    monkeypatch.setattr(runner, "_first_to_answer", lambda workers: workers[0])
    return noted


def test_rows_compile_side_by_side_and_are_timed_alone_in_order(requests):
    names = [*(f"matmul/{n}" for n in range(30)), "growth/norms", "host/matmul"]
    assert [result.note for _, result in runner.run(names, Setting("cpu"), 1, jobs=3)] == names
    prepared = {name: others for action, name, others in requests if action == "prepare"}
    assert max(prepared.values()) == 2 and set(names) - set(prepared) == {"growth/norms"}
    assert [x[1:] for x in requests if x[0] == "measure"] == [(name, 0) for name in names]
    assert len(requests) == 2 * len(names) - 1


def test_the_rows_of_a_lost_worker_are_compiled_again(requests):
    names = ["matmul/fault", "matmul/a", "matmul/b", "matmul/c"]
    results = dict(runner.run(names, Setting("cpu"), 1, jobs=2))
    assert [name for name in names if results[name].has_failed] == ["matmul/fault"]
    assert [name for action, name, _ in requests if action == "prepare"] == [*names, "matmul/b"]


def test_a_row_is_built_once_and_waits_if_memory_is_short(monkeypatch):
    built, refusals, right = [], [torch.OutOfMemoryError("CUDA out of memory")], torch.ones(4)

    def ours():
        if refusals:
            raise refusals.pop()
        return right

    def row(setting):
        built.append(setting)
        return Contest({"fuser": ours}, {}, right.clone, timer=lambda calls: {"fuser": 5})

    monkeypatch.setitem(rows.ROWS, "matmul/x", row)
    kept = {}
    assert worker._reply_to("prepare", "matmul/x", SETTING, kept).result is None
    assert worker._reply_to("measure", "matmul/x", SETTING, kept).result.ours == {"fuser": 5}
    assert len(built) == 1 and not kept
