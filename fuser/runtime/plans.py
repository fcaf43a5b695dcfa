"""`program.plan(...)`: what a call would do, in the user's terms. It can be changed and saved."""

from __future__ import annotations

import math
import os
import textwrap
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import add
from pathlib import Path
from typing import Any, SupportsIndex

from fuser.codegen.interface import Workspace
from fuser.errors import InputError, ScheduleError
from fuser.pictures.plans import plan_picture
from fuser.runtime.building import Built, Pins
from fuser.runtime.launch import Launch
from fuser.runtime.plan_files import PlannedKernel, Record, from_text, to_text
from fuser.scheduler.config import Config, changed, plain_int
from fuser.scheduler.kinds import is_alias
from fuser.scheduler.plan import Buffer, Step
from fuser.scheduler.reusing import bytes_in_use

_MOST_NAMES = 24  # of one kernel's tensors, in a printout
_MOST_FILE_BYTES = 2**24
_YIELDING = ("stream_k", "cluster", "groups", "stages", "vector", "split")  # in turn; never a tile


class Plan:
    """The launches of one call, and the memory between them."""

    saved_bytes = 0  # of a backward pass: what the forward pass keeps besides inputs and outputs

    def __init__(
        self,
        record: Record,
        details: Sequence[list[str]] = (),
        replan: Callable[[Pins], Plan] | None = None,
    ) -> None:
        """A loaded plan has only its record."""
        self._record, self._replan, self._hash = record, replan, hash(record)
        self._details = details or [
            [f"stores {', '.join(pin.stores)}"] if pin and pin.stores else [] for pin in record.pins
        ]
        self.kernels, self.scratch_bytes = record.kernels, record.scratch_bytes

    def with_kernel(self, index: SupportsIndex, /, **fields: Any) -> Plan:
        """A plan with these fields of one kernel changed. Its others stay, where they still can."""
        count, pins = len(self.kernels), list(self._record.pins)
        if (place := plain_int(index)) is None or not -count <= place < count:
            raise ScheduleError(f"The plan has kernels 0 to {count - 1}, and no kernel {index!r}.")
        kernel, pin = self.kernels[place], pins[place]
        config = changed(kernel.config, fields)
        if config == kernel.config:
            return self
        if pin is None:
            why = (
                "is in a plan with empty results" if kernel.estimated_us else "is scheduled by hand"
            )
            why = "follows from the kernel that it serves or repeats" if any(pins) else why
            raise ScheduleError(f"{kernel.name} {why}, so its config cannot be changed.")
        if self._replan is None:  # compiling it will tell
            kernels = list(self.kernels)
            kernels[place] = replace(kernel, config=config)
            pins[place] = replace(pin, config=changed(pin.config, fields))
            return Plan(replace(self._record, kernels=tuple(kernels), pins=tuple(pins)))
        for config in _loosened(changed(pin.config, fields), fields):
            pins[place] = replace(pin, config=config)
            try:
                return self._replan(tuple(filter(None, pins)))
            except ScheduleError as error:
                refusal = error
        raise refusal

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON. An earlier file stays whole until the new one is."""
        target = Path(os.path.realpath(_as_path(path)))
        draft = target.parent / f".{uuid.uuid4().hex}"
        try:
            draft.write_text(to_text(self._record))
            draft.replace(target)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            raise InputError(f"Cannot save the plan as {path}: {error.strerror}.") from error

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        try:
            with _as_path(path).open("rb") as file:
                text = file.read(_MOST_FILE_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read the plan {path}: {error.strerror}.") from error
        if len(text) > _MOST_FILE_BYTES:
            raise InputError(f"{path} is over {_size(_MOST_FILE_BYTES)}, which no saved plan is.")
        return Plan(from_text(text, str(path)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._record == other._record

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self._record, self._details)

    def _heading(self) -> str:
        count = len(self.kernels)
        times = [kernel.estimated_us for kernel in self.kernels if kernel.estimated_us]
        facts = ["1 kernel" if count == 1 else f"{count} kernels"]
        facts += [f"about {_microseconds(sum(times))}"] if times else []
        return ", ".join([*facts, f"{_size(self.scratch_bytes)} of scratch"])

    def _notes(self, place: int) -> list[str]:
        kernel = self.kernels[place]
        blocks = "1 block" if kernel.blocks == 1 else f"{kernel.blocks} blocks"
        facts = (
            f"{kernel.config}, {blocks}, about {_microseconds(kernel.estimated_us)}"
            if kernel.estimated_us
            else f"scheduled by hand, {blocks}"
        )
        return [facts, *self._details[place]]

    def __repr__(self) -> str:
        lines = [self._heading()]
        for place, kernel in enumerate(self.kernels):
            lines.append(f"{place}: {kernel.name}")
            for note in self._notes(place):
                lines += textwrap.wrap(note, 100, initial_indent=" " * 3, subsequent_indent=" " * 5)
        return "\n".join(lines)

    def _repr_svg_(self) -> str:
        rows = [(x.name, x.estimated_us or 0, self._notes(n)) for n, x in enumerate(self.kernels)]
        return plan_picture(self._heading(), rows)


def record_of(plan: object) -> Record:
    if not isinstance(plan, Plan):
        raise InputError(
            f"plan must be a Plan, not {type(plan).__name__}. Read a file with fuser.Plan.load."
        )
    return plan._record


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"A plan's file is given by its path, not by {path!r}.")
    return Path(path)


def _loosened(config: Config, given: dict[str, Any]) -> Iterator[Config]:
    yield config
    for name in _YIELDING:
        if name not in given and getattr(config, name) is not None:
            yield (config := changed(config, {name: None}))


def plan_from(built: Built, digest: str, arch: str, replan: Callable[[Pins], Plan]) -> Plan:
    plan, launches = built
    cuts: list[list[Buffer]] = [[] for _ in launches]  # that each one stores
    steps = [launch.step for launch in launches]
    for number, users in plan.users(steps).items():
        if number not in plan.results:
            cuts[users[0]].append(plan.buffers[number - plan.inputs])
    in_use = map(add, bytes_in_use(plan, steps), map(_workspace_bytes, launches))
    kernels = tuple(
        PlannedKernel(x.kernel.name, x.step.config, math.prod(x.grid), round(x.step.us, 3) or None)
        for x in launches
    )
    is_whole = len(steps) == len(plan.steps)  # a call with empty results shows only some cuts
    pins = tuple(step.pin if is_whole else None for step in steps)
    record = Record(digest, arch, max(in_use, default=0), kernels, pins)
    return Plan(record, list(map(_details, steps, cuts)), replan)


def _details(step: Step, stored: list[Buffer]) -> list[str]:
    own = [t.name for t in step.graph.live.order if not (t.is_input or is_alias(t))]
    names = step.tensors or own
    more = [f"and {len(names) - _MOST_NAMES} more"] if len(names) > _MOST_NAMES else []
    cuts = [f"stores {x.name} ({_size(x.bytes)}): {x.reason}" for x in stored]
    return [f"computes {', '.join([*names[:_MOST_NAMES], *more])}", *cuts]


def _workspace_bytes(launch: Launch) -> int:
    workspaces = (each for each in launch.lowered.parameters if isinstance(each, Workspace))
    return sum(each.size.evaluate(launch.values) for each in workspaces)


def _microseconds(us: float) -> str:
    return f"{us:,.0f} µs" if us >= 10 else f"{us:.1f} µs"


def _size(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.4g} {unit}"
    return f"{count} bytes"
