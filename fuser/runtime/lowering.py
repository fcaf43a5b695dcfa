"""The steps of one program's plans, lowered once for each size class."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fuser.arch.targets import Target
from fuser.codegen.interface import Lowered, NeedsExactExtents, Signature
from fuser.codegen.lower import lower
from fuser.errors import InputError, ScheduleError
from fuser.ir.graph.saving import graph_to_text
from fuser.ir.primitives.script import schedule_text
from fuser.runtime import cache, limits
from fuser.runtime.kernel import Kernel
from fuser.runtime.signature import signature_of
from fuser.scheduler import recipes
from fuser.scheduler.plan import Step

_REMEMBERED_KERNELS = 1024


@dataclass(frozen=True)
class Source:
    name: str  # in the disk cache
    lowered: Lowered
    schedule: str

    @cached_property
    def _kernels(self) -> dict[str, Kernel]:
        return {}

    def kernel(self, target: Target, built_for: str) -> Kernel:
        if built_for not in self._kernels:
            self._kernels[built_for] = Kernel(self.lowered, self.schedule, target.name, built_for)
        return self._kernels[built_for]


class Sources:
    def __init__(self) -> None:
        self._known: dict[Hashable, Source | ScheduleError | InputError] = {}
        self._named: dict[Hashable, Source] = {}
        self._exact: dict[Hashable, frozenset[int]] = {}  # the symbols that are given by value

    def of(self, step: Step, target: Target) -> Source:
        """Raises what the lowering did, which is as quick the second time."""
        schedule = step.graph, step.recipe, target
        exact = self._exact.get(schedule, frozenset())
        signature = signature_of(step.graph, [each.layout for each in step.arguments], exact)
        if (schedule, signature) not in self._known:
            name = cache.name_of((graph_to_text(step.graph), step.recipe, target, signature))
            try:
                found: Any = self.named(name) or self._lower(name, step, signature, target)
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

    def named(self, name: str) -> Source | None:
        """One that this process or an earlier one has lowered."""
        if name not in self._named and (source := cache.recall(name)):
            remember(self._named, name, source, _REMEMBERED_KERNELS)
        return self._named.get(name)

    def _lower(self, name: str, step: Step, signature: Signature, target: Target) -> Source:
        graph = step.graph
        if step.recipe is not None:
            recipes.apply(step.recipe, graph := graph.draft())
        lowered = lower(graph, signature, target)
        limits.check_kernel(lowered)
        if step.recipe is None:
            limits.check_hand_schedule(lowered)
        source = Source(name, lowered, schedule_text(graph))
        cache.keep(name, source)
        return remember(self._named, name, source, _REMEMBERED_KERNELS)


def remember(table: dict[Hashable, Any], key: Hashable, value: Any, limit: int) -> Any:
    """The oldest entry makes room."""
    if len(table) >= limit:
        del table[next(iter(table))]
    table[key] = value
    return value
