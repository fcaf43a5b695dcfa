"""A process that compiles rows ahead, keeps them, and times each when it is told to.

It does nothing between requests, so whoever makes them decides what shares the GPU.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple

import torch
from tqdm import tqdm

from fuser.benchmark.contest import Contest
from fuser.benchmark.results import Result
from fuser.benchmark.rows import CHECKS, ROWS
from fuser.benchmark.setting import Setting

Action = Literal["prepare", "measure"]


class Reply(NamedTuple):
    result: Result | None  # None if the row is kept, and has yet to be measured
    kept_bytes: int = 0  # of the GPU's memory
    is_lost: bool = False  # the process or its context, and with it every row that it kept


class Worker:
    """The parent's end. The process starts with the first request, and again after a loss."""

    def __init__(self, setting: Setting, timeout: float) -> None:
        self.setting, self.timeout = setting, timeout
        self.kept: dict[str, int] = {}  # bytes, for each prepared row
        self._process: multiprocessing.process.BaseProcess | None = None

    def ask(self, action: Action, name: str) -> None:
        if self._process is None:
            context = multiprocessing.get_context("forkserver")  # CUDA does not survive a fork
            context.set_forkserver_preload([__name__])
            self.pipe, far_end = context.Pipe()
            process = context.Process(target=_serve, args=(far_end, self.setting))
            process.start()
            self._process = process
            far_end.close()
        self.row, self.deadline = name, time.monotonic() + self.timeout
        with suppress(ConnectionError):  # `answer` finds that it has died
            self.pipe.send((action, name))

    def answer(self) -> Result | None:
        """Waits for it until the deadline."""
        reply = self._reply()
        self.kept.pop(self.row, None)
        if reply.is_lost:
            self.stop()
        elif reply.result is None:
            self.kept[self.row] = reply.kept_bytes
        return reply.result

    def _reply(self) -> Reply:
        try:
            if self.pipe.poll(max(0, self.deadline - time.monotonic())):
                return self.pipe.recv()
            cause = f"no result in {self.timeout:g} s"
        except (EOFError, ConnectionError):
            cause = "its process died"
        return Reply(Result(f"FAILED: {cause}", has_failed=True), is_lost=True)

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def stop(self) -> None:
        """Returns once the process has left the GPU."""
        if self._process:
            self._process.kill()
            self._process.join()
            self.pipe.close()
        self._process, self.kept = None, {}


def _serve(pipe: Connection, setting: Setting) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    tqdm.set_lock(threading.RLock())  # or Inductor's progress bars would leak a semaphore
    if not setting.with_inductor:  # a pool in each worker starts more slowly than it compiles
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    kept: dict[str, Contest] = {}
    with suppress(EOFError, ConnectionError):
        while True:
            action, name = pipe.recv()
            pipe.send(_reply_to(action, name, setting, kept))


def _reply_to(action: Action, name: str, setting: Setting, kept: dict[str, Contest]) -> Reply:
    if action == "prepare":
        gc.collect()  # takes tenths of a second, so it is done while the others work too
    before, result = _trimmed_bytes(), None
    try:
        result = (_prepare if action == "prepare" else _measure)(name, setting, kept)
        _synchronize()
    except Exception as error:
        if action == "measure" or _has_faulted():  # a capture that fails also spoils the process
            return Reply(_failure(error), is_lost=True)
        # On a crowded GPU that is no fault of the row's: it is tried again alone.
        if "out of memory" not in str(error).lower().replace("_", " "):
            kept.pop(name, None)
            result = _failure(error)
    return Reply(result, max(0, _trimmed_bytes() - before))


def _prepare(name: str, setting: Setting, kept: dict[str, Contest]) -> Result | None:
    contest = _built(name, setting)
    if isinstance(contest, Result):  # a row that is not for this GPU
        return contest
    if name in CHECKS:
        return contest.check()
    kept[name] = contest
    for call in contest.ours.values():
        call()
    _synchronize()
    for peer, call in contest.peers.items():
        # Max-autotune picks its kernels by timing them, so it waits until it is alone.
        if peer != "Inductor":
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                call()  # a refusal comes again, and is noted, when the row is measured
    return None


def _measure(name: str, setting: Setting, kept: dict[str, Contest]) -> Result:
    row = kept.pop(name, None) or _built(name, setting)
    if isinstance(row, Result):
        return row
    return row.check() if name in CHECKS else row.run(setting.with_kernels)


def _built(name: str, setting: Setting) -> Contest | Result:
    torch.manual_seed(0)
    return (ROWS | CHECKS)[name](setting)


def _failure(error: Exception) -> Result:
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = f"FAILED: {type(error).__name__} at {place.filename}:{place.lineno}: {error}"
    return Result(text[:1500], has_failed=True)


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _has_faulted() -> bool:
    try:
        _synchronize()
    except RuntimeError:
        return True
    return False


def _trimmed_bytes() -> int:
    """What this process holds of the GPU's memory, once it has given back what it can."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0
