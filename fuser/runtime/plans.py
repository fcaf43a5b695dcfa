"""`program.plan(...)`: what a call would do, in the user's terms."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, fields

from fuser.codegen.interface import Workspace
from fuser.pictures.plans import plan_picture
from fuser.runtime.launch import Launch
from fuser.scheduler import plan as planned
from fuser.scheduler.kinds import is_alias
from fuser.scheduler.threaded import Threaded
from fuser.scheduler.tiled import Tiled

_MOST_NAMES = 24  # of one kernel's tensors, in a printout


@dataclass(frozen=True)
class Config:
    """What the planner chose for one kernel. A field that does not apply to it is None."""

    tile: tuple[int, int, int] | None = None  # rows, columns and depth
    stages: int | None = None
    split: int | None = None  # the parts of its reduction
    groups: int | None = None  # of threads that multiply: warpgroups, or else warps
    cluster: int | None = None  # blocks that share their loads
    vector: int | None = None  # the elements that a thread moves at once
    stream_k: bool | None = None  # all blocks share the steps of the last wave's tiles

    def __repr__(self) -> str:
        chosen = ((field.name, getattr(self, field.name)) for field in fields(self))
        return f"Config({', '.join(f'{name}={x}' for name, x in chosen if x is not None)})"


@dataclass(frozen=True)
class PlannedKernel:
    name: str
    config: Config
    blocks: int
    estimated_us: float | None  # None for a hand schedule


class Plan:
    """The launches of one call, and the memory between them."""

    saved_bytes = 0  # of a backward pass: what the forward pass keeps besides inputs and outputs

    def __init__(self, plan: planned.Plan, launches: Sequence[Launch], processors: int) -> None:
        for launch in launches:
            if launch.lowered.is_persistent:
                launch.fit(processors)
        self.kernels = tuple(map(_planned_kernel, launches))
        self._tensors = [_tensors_of(launch.step) for launch in launches]
        self._cuts: list[list[planned.Buffer]] = [[] for _ in launches]  # that each one stores
        in_use = [_workspace_bytes(launch) for launch in launches]
        for number, users in plan.users([launch.step for launch in launches]).items():
            if number not in plan.results:
                buffer = plan.buffers[number - plan.inputs]
                self._cuts[users[0]].append(buffer)
                for place in range(users[0], users[-1] + 1):
                    in_use[place] += buffer.bytes
        self.scratch_bytes = max(in_use, default=0)

    def _heading(self) -> str:
        count = len(self.kernels)
        times = [kernel.estimated_us for kernel in self.kernels if kernel.estimated_us]
        facts = ["1 kernel" if count == 1 else f"{count} kernels"]
        facts += [f"about {_microseconds(sum(times))}"] if times else []
        return ", ".join([*facts, f"{_size(self.scratch_bytes)} of scratch"])

    def _notes(self, place: int) -> list[str]:
        kernel, names = self.kernels[place], self._tensors[place]
        blocks = "1 block" if kernel.blocks == 1 else f"{kernel.blocks} blocks"
        facts = (
            f"{kernel.config}, {blocks}, about {_microseconds(kernel.estimated_us)}"
            if kernel.estimated_us
            else f"scheduled by hand, {blocks}"
        )
        more = [f"and {len(names) - _MOST_NAMES} more"] if len(names) > _MOST_NAMES else []
        cuts = [f"stores {x.name} ({_size(x.bytes)}): {x.reason}" for x in self._cuts[place]]
        return [facts, f"computes {', '.join([*names[:_MOST_NAMES], *more])}", *cuts]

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


def _planned_kernel(launch: Launch) -> PlannedKernel:
    step = launch.step
    return PlannedKernel(launch.kernel.name, _config(step), math.prod(launch.grid), step.us or None)


def _config(step: planned.Step) -> Config:
    match recipe := step.recipe:
        case Tiled():
            return Config(
                tile=(recipe.rows, recipe.columns, recipe.depth),
                stages=max(load.stages for load in recipe.loads),
                split=step.parts,
                groups=math.prod(recipe.groups) * recipe.teams,
                cluster=1 if recipe.cluster is None else 2,
                stream_k=recipe.is_stream_k,
            )
        case Threaded():
            return Config(split=recipe.reduced_blocks, vector=recipe.vector)
    return Config()


def _tensors_of(step: planned.Step) -> Sequence[str]:
    own = [t.name for t in step.graph.live.order if not (t.is_input or is_alias(t))]
    return step.tensors or own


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
