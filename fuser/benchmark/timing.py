"""Timing on a GPU, in microseconds."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from fuser.runtime.kernel import Kernel, recordings

Calls = Mapping[str, Callable[[], object]]

_REPLAYS_IN_A_ROUND = 8
_FLUSHES_FOR_A_HEAD_START = 40
_PAUSE_SECONDS = 0.02  # so that no contender inherits the clocks of a chip that another has heated


def race(calls: Calls, rounds: int = 4, in_graphs: bool = True) -> dict[str, float]:
    """The median time of each call, replayed from a CUDA graph with a cold L2, in turns."""
    replays = {name: _captured(x).replay if in_graphs else x for name, x in calls.items()}
    flush = _larger_than_l2()
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, replay in replays.items():
            samples[name] += _round(replay, flush)
            time.sleep(_PAUSE_SECONDS)
    return {name: statistics.median(times) for name, times in samples.items()}


def host_times(calls: Calls, rounds: int = 9, count: int = 200) -> dict[str, float]:
    """The median time that each warm call takes to return. Its kernel must be the quicker."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(count):
                call()
            samples[name].append((time.perf_counter() - start) / count * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def kernel_times(call: Callable[[], object], rounds: int = 5) -> list[tuple[str, float]]:
    """The name and median time of each of fuser's kernels in one call, from a cold L2.

    A time runs from the end of the kernel before. A profiler would be more exact, but it stays
    attached to the process and slows the launches of later rows.
    """
    flush, samples = _larger_than_l2(), []
    for _ in range(rounds):
        for _ in range(_FLUSHES_FOR_A_HEAD_START):  # so that the GPU never waits for the host
            flush.zero_()
        launched = _TimedLaunches()
        recordings[id(launched)] = launched
        try:
            call()
        finally:
            del recordings[id(launched)]
        torch.cuda.synchronize()
        samples.append([a.elapsed_time(b) * 1e3 for a, b in itertools.pairwise(launched.events)])
    medians = map(statistics.median, zip(*samples, strict=True))
    return [(kernel.name, median) for kernel, median in zip(launched, medians, strict=True)]


class _TimedLaunches(list[Kernel]):
    """A recording with an event at its start, and one after each launch."""

    def __init__(self) -> None:
        self.events = [_event_now()]

    def append(self, kernel: Kernel) -> None:
        super().append(kernel)
        self.events.append(_event_now())


def _event_now() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _larger_than_l2() -> torch.Tensor:
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return torch.empty(max(3 * l2_bytes, 128 << 20), dtype=torch.uint8, device="cuda")


def _captured(call: Callable[[], object]) -> torch.cuda.CUDAGraph:
    call()  # compiles, which cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


def _round(replay: Callable[[], object], flush: torch.Tensor) -> list[float]:
    spans = [
        (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
        for _ in range(_REPLAYS_IN_A_ROUND)
    ]
    for start, end in spans:
        flush.zero_()
        start.record()
        replay()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in spans]
