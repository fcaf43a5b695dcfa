"""What the benchmark found: a result for each row, on one machine. `--json` keeps it."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fuser.errors import InputError


@dataclass(frozen=True)
class Result:
    note: str = ""
    has_failed: bool = False
    error: float | None = None  # against float32, relative to a row's greatest magnitude
    ours: dict[str, float] = field(default_factory=dict)  # microseconds, for each way to ask
    peers: dict[str, float] = field(default_factory=dict)  # microseconds
    flop: float = 0
    traffic: float = 0  # bytes
    kernels: list[tuple[str, float]] = field(default_factory=list)  # ours, with microseconds

    @property
    def microseconds(self) -> float:
        return max(self.ours.values())

    @property
    def fastest_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over our slowest."""
        return self.peers[self.fastest_peer] / self.microseconds if self.peers else None


@dataclass(frozen=True)
class Figures:
    executor: str  # the GPU's name
    setting: str  # the target, the type and the libraries' versions
    rows: dict[str, Result] = field(default_factory=dict)

    @property
    def failures(self) -> int:
        return sum(result.has_failed for result in self.rows.values())

    def __str__(self) -> str:
        return f"{self.executor}: {self.setting}"


def to_json(figures: Figures) -> str:
    fields = dataclasses.asdict(figures)
    for name, result in figures.rows.items():
        fields["rows"][name]["ratio"] = result.ratio
    return json.dumps(fields, indent=1) + "\n"


def read(paths: Sequence[Path]) -> Figures:
    """The rows of all these files. A later file's row replaces an earlier one's."""
    first, *others = map(_read_one, paths)
    for path, other in zip(paths[1:], others, strict=True):
        if str(other) != str(first):
            raise InputError(
                f"{paths[0]} is from {first}, but {path} is from {other}. Show them one at a time."
            )
        first.rows.update(other.rows)
    return first


def _read_one(path: Path) -> Figures:
    try:
        saved = json.loads(path.read_text())
        rows = {name: _result(**fields) for name, fields in saved["rows"].items()}
        return Figures(str(saved["executor"]), str(saved["setting"]), rows)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a file that `bench --json` wrote: {error!r}.") from error


def _result(ratio: float | None, **fields: Any) -> Result:
    kernels = [(str(name), float(time)) for name, time in fields.pop("kernels", [])]
    result = Result(**fields, kernels=kernels)
    times = [*result.ours.values(), *result.peers.values()]
    if not all(0 < time < math.inf for time in times) or result.ratio != ratio:
        raise ValueError("times must be positive, and agree with their ratio")
    return result
