"""One row of the benchmark: check every contender, time them, and say how fuser did."""

from __future__ import annotations

import functools
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fuser.benchmark.results import Result
from fuser.benchmark.timing import Calls, kernel_times, race
from fuser.runtime.kernel import record
from fuser.runtime.training import as_tuple

TOLERANCE = 0.03  # of a row's greatest magnitude; a few roundings to bfloat16 stay below it

Contenders = dict[str, Callable[[], Any]]


@dataclass(frozen=True)
class Contest:
    ours: Contenders
    peers: Contenders
    expected: Callable[[], Any]  # a tensor or a tuple of them, in float32
    flop: float = 0
    traffic: int = 0  # in bytes; if given, a plain copy that moves as many also competes
    timer: Callable[[Calls], dict[str, float]] = race
    as_tensor: Callable[[Any], Any] = lambda result: result  # to check it
    shows_errors: bool = False  # of every contender, where they compete in accuracy too
    shows_peaks: bool = False  # and in memory
    yardstick: str | None = None  # a peer whose error ours may have; all peers then compete

    @functools.cached_property
    def _tolerance(self) -> float:
        theirs = self._error(self.peers[self.yardstick]) if self.yardstick else 0
        return min(max(TOLERANCE, 1.1 * theirs), 10 * TOLERANCE)

    @functools.cached_property
    def _reference(self) -> Any:
        return self.expected()

    def _error(self, call: Callable[[], Any]) -> float:
        return worst_error(self.as_tensor(call()), self._reference)

    def check(self) -> Result:
        errors = {name: self._error(call) for name, call in self.ours.items()}
        if wrong := [name for name, error in errors.items() if not error < self._tolerance]:
            return Result(f"WRONG: {wrong[0]} is off by {errors[wrong[0]]:.3g}", has_failed=True)
        return Result(error=max(errors.values()))

    def run(self, with_kernels: bool = False) -> Result:
        with record() as launched:
            checked = self.check()
        if checked.has_failed:
            return checked
        peers, notes = self.working_peers()
        spilling = (kernel for kernel in dict.fromkeys(launched) if kernel.spill_bytes)
        notes += [f"{kernel.name} spills {kernel.spill_bytes} bytes" for kernel in spilling]
        if self.shows_errors:
            errors = (f"{name} {self._error(x):.1e}" for name, x in (self.ours | peers).items())
            notes.append(f"errors: {', '.join(errors)}")
        if self.shows_peaks:
            peaks = (f"{name} {_peak_gib(x):.2f}" for name, x in (self.ours | peers).items())
            notes.append(f"peak GiB: {', '.join(peaks)}")
        if self.traffic:
            source, target = torch.ones(2, self.traffic // 2, dtype=torch.uint8, device="cuda")
            peers["copy"] = lambda: target.copy_(source)
        times = self.timer(self.ours | peers)
        return Result(
            "; ".join(notes),
            error=checked.error,
            ours={name: times[name] for name in self.ours},
            peers={name: times[name] for name in peers},
            flop=self.flop,
            traffic=self.traffic,
            kernels=kernel_times(self.ours["fuser"]) if with_kernels else [],
        )

    def working_peers(self) -> tuple[Contenders, list[str]]:
        """Those that run here and are right, and a word on each of the others."""
        peers, notes = {}, []
        for name, call in self.peers.items():
            try:
                with warnings.catch_warnings(action="ignore"):
                    error = self._error(call)
            except Exception as refusal:  # many have no kernel for some shapes or GPUs
                notes.append(f"{name}: {textwrap.shorten(str(refusal), 80)}")
                continue
            if error < TOLERANCE or self.yardstick:
                peers[name] = call
            else:
                notes.append(f"{name}: off by {error:.3g}")
        return peers, notes


def _peak_gib(call: Callable[[], Any]) -> float:
    """With its results, and without its arguments."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


@contextmanager
def at_precision(precision: str) -> Iterator[None]:
    """Of float32 products."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def leaf_gradients(function: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> Any:
    """Of every tensor but the last, which is the gradient of the function's result."""
    *leaves, seed = (x.detach().requires_grad_() for x in tensors)
    return torch.autograd.grad(function(*leaves), leaves, seed.detach())


def as_rows(found: Sequence[torch.Tensor]) -> Any:
    return tuple(x.flatten() for x in found)


def worst_error(actual: Any, expected: Any) -> float:
    """The greatest error in any result, relative to the greatest magnitude in its row.

    A vector, a column or a scalar is one row.
    """
    actual, expected = as_tuple(actual), as_tuple(expected)
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return math.inf
    errors = []
    for pair in zip(actual, expected, strict=True):
        x, right = (each.squeeze(-1) for each in pair)
        greatest = right.abs().amax(-1).clamp_min(1e-6)
        errors.append(((x.float() - right).abs_().amax(-1) / greatest).max())
    return torch.stack(errors).max().item()  # which, unlike Python's max, keeps a NaN
