"""The steps of one program's plans, lowered once for each size class."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from fuser.arch.targets import Target
from fuser.codegen.interface import Lowered, NeedsExactExtents
from fuser.codegen.lower import lower
from fuser.errors import InputError, ScheduleError
from fuser.ir.primitives.recording import schedule_text
from fuser.runtime import limits
from fuser.runtime.kernel import Kernel
from fuser.runtime.signature import signature_of
from fuser.scheduler import recipes
from fuser.scheduler.plan import Step

_REMEMBERED_KERNELS = 1024


class Source(NamedTuple):
    lowered: Lowered
    schedule: str
    kernels: dict[str, Kernel]  # by what they are built for


class Sources:
    def __init__(self) -> None:
        self._known: dict[Hashable, Source | ScheduleError | InputError] = {}
        self._exact: dict[Hashable, frozenset[int]] = {}  # the symbols that are given by value

    def of(self, step: Step, target: Target) -> Source:
        """Raises what the lowering did, which is as quick the second time."""
        schedule = step.graph, step.recipe, target
        exact = self._exact.get(schedule, frozenset())
        signature = signature_of(step.graph, [each.layout for each in step.arguments], exact)
        if (schedule, signature) not in self._known:
            try:
                graph = step.graph
                if step.recipe is not None:
                    recipes.apply(step.recipe, graph := graph.copy())
                lowered = lower(graph, signature, target)
                limits.check_kernel(lowered)
                if step.recipe is None:
                    limits.check_hand_schedule(lowered)
                found: Any = Source(lowered, schedule_text(graph), {})
            except NeedsExactExtents as needed:
                assert not needed.symbols <= exact, "the lowering was given these extents"
                self._exact[schedule] = exact | needed.symbols
                return self.of(step, target)
            except (ScheduleError, InputError) as refusal:
                found = refusal
            remember(self._known, (schedule, signature), found, _REMEMBERED_KERNELS)
        if isinstance(source := self._known[schedule, signature], Exception):
            raise type(source)(*source.args)
        return source

    def kernel(self, step: Step, target: Target, built_for: str) -> Kernel:
        lowered, schedule, kernels = self.of(step, target)
        if built_for not in kernels:
            kernels[built_for] = Kernel(lowered, schedule, target.name, built_for)
        return kernels[built_for]


def remember(table: dict[Hashable, Any], key: Hashable, value: Any, limit: int) -> Any:
    """The oldest entry makes room."""
    if len(table) >= limit:
        del table[next(iter(table))]
    table[key] = value
    return value
