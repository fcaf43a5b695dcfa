"""One row of the benchmark: check every contender, time them, and say how fuser did."""

from __future__ import annotations

import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fuser.benchmark.results import Result
from fuser.benchmark.timing import Calls, race

TOLERANCE = 0.03  # of a row's greatest magnitude; a few roundings to bfloat16 stay below it

Contenders = dict[str, Callable[[], Any]]


@dataclass(frozen=True)
class Contest:
    ours: Contenders
    peers: Contenders
    expected: Callable[[], torch.Tensor]  # in float32
    flop: float = 0
    traffic: int = 0  # in bytes; if given, a plain copy that moves as many also competes
    timer: Callable[[Calls], dict[str, float]] = race
    as_tensor: Callable[[Any], torch.Tensor] = torch.as_tensor  # of a result, to check it

    def check(self) -> Result:
        expected = self.expected()
        errors = {
            name: worst_error(self.as_tensor(call()), expected) for name, call in self.ours.items()
        }
        if wrong := [name for name, error in errors.items() if not error < TOLERANCE]:
            return Result(f"WRONG: {wrong[0]} is off by {errors[wrong[0]]:.3g}", has_failed=True)
        return Result(error=max(errors.values()))

    def run(self) -> Result:
        if (checked := self.check()).has_failed:
            return checked
        peers, notes = self.working_peers()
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
        )

    def working_peers(self) -> tuple[Contenders, list[str]]:
        """Those that run here and are right, and a word on each of the others."""
        expected, peers, notes = self.expected(), {}, []
        for name, call in self.peers.items():
            try:
                with warnings.catch_warnings(action="ignore"):
                    error = worst_error(self.as_tensor(call()), expected)
            except Exception as refusal:  # many have no kernel for some shapes or GPUs
                notes.append(f"{name}: {textwrap.shorten(str(refusal), 80)}")
                continue
            if error < TOLERANCE:
                peers[name] = call
            else:
                notes.append(f"{name}: off by {error:.3g}")
        return peers, notes


def worst_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The greatest error, relative to the greatest magnitude in its row."""
    if actual.shape != expected.shape:
        return float("inf")
    scale = expected.abs().amax(-1).clamp_min(1e-6)
    return ((actual.float() - expected).abs_().amax(-1) / scale).max().item()
