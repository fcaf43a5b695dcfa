"""Runs rows in another process, so that one that faults or hangs its GPU context stops no other."""

from __future__ import annotations

import itertools
import multiprocessing
import statistics
import traceback
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager

import torch

from fuser.benchmark.contest import Contest, Result, Setting
from fuser.benchmark.rows import CHECKS, ROWS, group_of

_UNCONTESTED = ("memory", "compile", "loss")  # these measure as they are built


def run(names: Sequence[str], setting: Setting, timeout: float, jobs: int = 1) -> dict[str, Result]:
    """Print each row as it finishes, and each group's summary after its last."""
    if jobs > 1 and len(names) > 1:
        _compile_ahead(names, setting, timeout, jobs)
    results: dict[str, Result] = {}
    outcomes = zip(names, _outcomes(names, setting, timeout), strict=True)
    for group, rows in itertools.groupby(outcomes, key=lambda row: group_of(row[0])):
        ratios = []
        for name, result in rows:
            print(f"{name:34}{result.text}", flush=True)
            results[name] = result
            ratios += [result.ratio] if result.ratio else []
        if len(ratios) > 1:
            mean, least = statistics.geometric_mean(ratios), min(ratios)
            summary = f"{mean:5.3f}x  geometric mean of {len(ratios)} rows; least {least:.3f}x"
            print(f"{group:34}{summary}\n", flush=True)
    return results


def _outcomes(names: Sequence[str], setting: Setting, timeout: float) -> Iterator[Result]:
    waiting = list(names)
    while waiting:
        with _workers(1) as worker:
            while waiting:
                try:
                    result = worker.submit(_measure, waiting.pop(0), setting).result(timeout)
                except TimeoutError:
                    result = Result(f"FAILED: no result in {timeout:g} s", has_failed=True)
                except futures.BrokenExecutor:
                    result = Result("FAILED: its process died", has_failed=True)
                yield result
                if result.has_failed:
                    break  # the context may be lost


def _compile_ahead(names: Sequence[str], setting: Setting, timeout: float, jobs: int) -> None:
    """Fill the disk caches in parallel. What fails here fails again, in view, when it is timed."""
    contests = [name for name in names if group_of(name) not in _UNCONTESTED]
    print(f"Compiling in {jobs} processes...", flush=True)
    with _workers(min(jobs, len(names))) as workers:
        futures.wait([workers.submit(_call_once, name, setting) for name in contests], timeout)


@contextmanager
def _workers(count: int) -> Iterator[futures.Executor]:
    context = multiprocessing.get_context("forkserver")  # CUDA does not survive a plain fork
    context.set_forkserver_preload([__name__])
    others = set(multiprocessing.active_children())
    pool = futures.ProcessPoolExecutor(count, context)
    try:
        yield pool
    finally:
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        pool.shutdown(cancel_futures=True)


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
