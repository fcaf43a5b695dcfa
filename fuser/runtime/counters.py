"""Counters that no launch has to clear, for kernels that leave them at zero.

The launches of one stream run one after another, so they can share a set. A CUDA graph may be
replayed on any stream at any time, so each capture gets sets of its own, and keeps them for good.
"""

from __future__ import annotations

import threading

from cuda.bindings import driver

_WORDS = 256  # in one set
_SETS = 2048


class Counters:
    """Those of one context."""

    def __init__(self) -> None:
        self._first: int | None = None
        self._sets: dict[tuple[int, ...], int] = {}
        self._lock = threading.Lock()

    def lend(self, stream: int, words: int) -> int | None:
        """The address of zeros for the stream's next launch, or None if it must bring its own."""
        failed, status = driver.cuStreamIsCapturing(stream)
        if failed or words > _WORDS:
            return None
        is_captured = status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
        owner: tuple[int, ...]
        if is_captured:
            failed, _, capture, *_ = driver.cuStreamGetCaptureInfo(stream)
            owner = () if failed else (int(capture), stream)
        else:
            failed, number = driver.cuStreamGetId(stream)  # a handle may be reused, but never this
            owner = () if failed else (int(number),)
        with self._lock:
            if self._first is None and not is_captured:
                self._first = _zeros(stream)
            is_full = owner not in self._sets and len(self._sets) == _SETS
            if failed or self._first is None or is_full:
                return None
            return self._first + 4 * _WORDS * self._sets.setdefault(owner, len(self._sets))


def _zeros(stream: int) -> int | None:
    """Not from torch, which may be filling a graph's private pool."""
    failed, address = driver.cuMemAlloc(4 * _WORDS * _SETS)
    failed = failed or driver.cuMemsetD32Async(address, 0, _WORDS * _SETS, stream)[0]
    failed = failed or driver.cuStreamSynchronize(stream)[0]
    return None if failed else int(address)
