"""Runs rows in another process, so that one that faults or hangs its GPU context stops no other."""

from __future__ import annotations

import multiprocessing
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import partial

import torch
from tqdm import tqdm

from fuser.benchmark.contest import Contest
from fuser.benchmark.results import Result
from fuser.benchmark.rows import CHECKS, PEERLESS_GROUPS, ROWS, group_of
from fuser.benchmark.setting import Setting

_progress = partial(tqdm, unit="row", leave=False, disable=None)  # on stderr, if it is a terminal


def run(
    names: Sequence[str], setting: Setting, timeout: float, jobs: int = 1
) -> Generator[tuple[str, Result], None, None]:
    """Each row's name and result, as it finishes."""
    if jobs > 1 and len(names) > 1:
        _compile_ahead(names, setting, timeout, jobs)
    waiting = deque(names)
    with _progress(total=len(names)) as progress:
        while waiting:
            with _workers(1) as worker:
                while waiting:
                    progress.set_description(name := waiting.popleft())
                    result = _awaited(worker.submit(_measure, name, setting), timeout)
                    progress.update()
                    yield name, result
                    if result.has_failed:
                        break  # the context may be lost


def _awaited(row: futures.Future[Result], timeout: float) -> Result:
    try:
        return row.result(timeout)
    except TimeoutError:
        return Result(f"FAILED: no result in {timeout:g} s", has_failed=True)
    except futures.BrokenExecutor:
        return Result("FAILED: its process died", has_failed=True)


def _compile_ahead(names: Sequence[str], setting: Setting, timeout: float, jobs: int) -> None:
    """Fill the disk caches in parallel. What fails here fails again, in view, when it is timed."""
    contests = [name for name in names if group_of(name) not in PEERLESS_GROUPS]
    jobs = min(jobs, len(names))
    print(f"Compiling {len(contests)} rows in {jobs} processes...", file=sys.stderr)
    with _workers(jobs) as workers, suppress(TimeoutError):
        calls = [workers.submit(_call_once, name, setting) for name in contests]
        for _ in _progress(futures.as_completed(calls, timeout), "Compiling", len(calls)):
            pass


@contextmanager
def _workers(count: int) -> Iterator[futures.Executor]:
    context = multiprocessing.get_context("forkserver")  # CUDA does not survive a plain fork
    context.set_forkserver_preload([__name__])
    others = set(multiprocessing.active_children())
    pool = futures.ProcessPoolExecutor(count, context, _prepare_to_be_killed)
    try:
        yield pool
    finally:
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        pool.shutdown(cancel_futures=True)


def _prepare_to_be_killed() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    tqdm.set_lock(threading.RLock())  # or Inductor's progress bars would leak a semaphore


def _call_once(name: str, setting: Setting) -> None:
    contest = (ROWS | CHECKS)[name](setting)
    assert isinstance(contest, Contest)
    # Inductor picks its kernels by timing them, which it cannot do on a crowded GPU.
    slow = {x: call for x, call in contest.peers.items() if x in ("FlexAttention", "torch.compile")}
    for call in (contest.ours | slow).values():
        call()


def _measure(name: str, setting: Setting) -> Result:
    torch.manual_seed(0)
    try:
        row = (ROWS | CHECKS)[name](setting)
        if isinstance(row, Result):
            return row
        return row.check() if name in CHECKS else row.run()
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        text = f"FAILED: {type(error).__name__} at {place.filename}:{place.lineno}: {error}"
        return Result(text[:1500], has_failed=True)
