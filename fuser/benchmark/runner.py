"""Runs rows in waves: workers compile many side by side, then time them one at a time.

While a row is timed, every other worker is idle, on the GPU and on the host. A row that faults or
hangs costs only its worker, whose other rows are compiled again in the next wave.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing import connection

import torch
from tqdm import tqdm

from fuser.benchmark.results import Result
from fuser.benchmark.rows import SOLITARY_GROUPS, group_of
from fuser.benchmark.setting import Setting
from fuser.benchmark.worker import Worker

_ROWS_FOR_A_JOB = 8  # in a wave: a longer one idles less at its end, but shows nothing for longer
# Of the GPU's memory. The rest is for first calls side by side, and then for one reference.
_SHARE_KEPT = 0.2
_BYTES_FOR_A_JOB = 8 * 10**9


def run(
    names: Sequence[str], setting: Setting, timeout: float, jobs: int = 1
) -> Generator[tuple[str, Result], None, None]:
    """Each row's name and result, in order."""
    room = float("inf")
    if setting.on_gpu:
        memory = torch.cuda.get_device_properties(0).total_memory
        room, jobs = _SHARE_KEPT * memory, min(jobs, memory // _BYTES_FOR_A_JOB)
    workers = [Worker(setting, timeout) for _ in range(max(1, jobs))]
    finished: dict[str, Result] = {}
    # On stderr, if it is a terminal.
    progress = tqdm(total=len(names), unit="row", leave=False, disable=None)
    try:
        for place, name in enumerate(names):
            if _is_unprepared(name, workers, finished):
                progress.set_description("Compiling")
                wave = [x for x in names[place:] if _is_unprepared(x, workers, finished)]
                finished |= _prepare(wave, workers, room)
            progress.set_description(name)
            result = finished.get(name) or _measure(name, workers)
            progress.update()
            yield name, result
    finally:
        progress.close()
        for worker in workers:
            worker.kill()  # all at once, since each takes a while to leave the GPU
        for worker in workers:
            worker.stop()


def _is_unprepared(name: str, workers: list[Worker], finished: dict[str, Result]) -> bool:
    is_kept = any(name in worker.kept for worker in workers)
    return not (is_kept or name in finished or group_of(name) in SOLITARY_GROUPS)


def _prepare(names: list[str], workers: list[Worker], room: float) -> dict[str, Result]:
    """Has the workers keep the first of these rows. Returns those that need no timing."""
    waiting = deque(names[: _ROWS_FOR_A_JOB * len(workers)])
    idle, finished = deque(workers), {}
    busy: list[Worker] = []
    while waiting or busy:
        while waiting and idle:
            busy.append(idle.popleft())
            busy[-1].ask("prepare", waiting.popleft())
        worker = _first_to_answer(busy)
        if result := worker.answer():
            finished[worker.row] = result
        busy.remove(worker)
        idle.append(worker)
        if sum(sum(each.kept.values()) for each in workers) > room:
            waiting.clear()
    return finished


def _first_to_answer(busy: list[Worker]) -> Worker:
    """Or else the first whose time is up."""
    oldest = min(busy, key=lambda worker: worker.deadline)
    ready = connection.wait([worker.pipe for worker in busy], oldest.deadline - time.monotonic())
    return next((worker for worker in busy if worker.pipe in ready), oldest)


def _measure(name: str, workers: list[Worker]) -> Result:
    worker = next((worker for worker in workers if name in worker.kept), workers[0])
    worker.ask("measure", name)
    result = worker.answer()
    assert result
    return result
