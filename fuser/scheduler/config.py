"""The choices of one kernel that a user can read and set."""

from __future__ import annotations

import operator
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from fuser.errors import ScheduleError

_MOST = {"tile": 1024, "stages": 32, "split": 2**31, "groups": 32, "cluster": 8, "vector": 16}


@dataclass(frozen=True)
class Config:
    """None leaves a field to the planner. In a plan, it marks one that does not apply."""

    tile: tuple[int, int, int] | None = None  # rows, columns and depth
    stages: int | None = None
    split: int | None = None  # the parts of its reduction
    groups: int | None = None  # of threads that multiply: warpgroups, or else warps
    cluster: int | None = None  # blocks that share their loads or their rows
    vector: int | None = None  # the elements that a thread moves at once
    stream_k: bool | None = None  # all blocks share the steps of the last wave's tiles

    def __post_init__(self) -> None:
        for name, value in self._given().items():
            if name == "stream_k":
                if type(value) is not bool:
                    raise ScheduleError(f"stream_k must be True, False or None, not {value!r}.")
            elif name != "tile":
                object.__setattr__(self, name, _check_count(name, value))
            elif isinstance(value, tuple | list) and len(value) == 3:
                object.__setattr__(self, name, tuple(_check_count(name, x) for x in value))
            else:
                raise ScheduleError(f"A tile is (rows, columns, depth), not {value!r}.")

    def _given(self) -> dict[str, Any]:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {name: value for name, value in values if value is not None}

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={x}' for name, x in self._given().items())})"


FREE = Config()


def plain_int(value: Any) -> int | None:
    """That of any integer, such as numpy's. None for anything else, and for a truth value."""
    if isinstance(value, bool) or getattr(value, "dtype", None) is torch.bool:
        return None
    try:
        return int(operator.index(value))
    except TypeError:
        return None


def _check_count(name: str, value: Any) -> int:
    count = plain_int(value)
    if count is None or not 1 <= count <= _MOST[name]:
        raise ScheduleError(f"{name} takes integers from 1 to {_MOST[name]}, not {value!r}.")
    return count


def changed(config: Config, values: dict[str, Any]) -> Config:
    names = [field.name for field in fields(Config)]
    if unknown := sorted(set(values).difference(names)):
        raise ScheduleError(f"A Config has no field {unknown[0]}, only {', '.join(names)}.")
    return replace(config, **values)


def unmet(wanted: Config, actual: Config) -> list[str]:
    """The fields in which they differ, of those that are wanted."""
    return [name for name, value in wanted._given().items() if getattr(actual, name) != value]
