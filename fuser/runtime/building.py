"""From a call to its launches: planned and lowered, unless the disk cache has them."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fuser.ir.graph.operations import Copy
from fuser.ir.graph.records import Graph
from fuser.runtime import cache, nvrtc
from fuser.runtime.launch import Launch
from fuser.runtime.lowering import Source, Sources
from fuser.scheduler.call import Call, Layout
from fuser.scheduler.destinations import into
from fuser.scheduler.pins import Pin
from fuser.scheduler.plan import Plan, Step, one_kernel
from fuser.scheduler.planning import Planner
from fuser.scheduler.steering import pinned_plan

Pins = tuple[Pin, ...]  # none leaves all to the planner


class Built(NamedTuple):
    plan: Plan
    launches: list[Launch]  # of the steps that have work


class Builder:
    """Not for several threads at once."""

    def __init__(self, graph: Graph, text: str) -> None:
        """The `text` stands for the graph in the disk cache."""
        self.graph, self.text, self.sources = graph, text, Sources()
        self.planner = None if graph.calls else Planner(graph)
        self._kept: set[tuple[str, ...]] = set()  # the kernels of plans that are on the disk

    def plan(self, call: Call, pins: Pins = ()) -> Plan:
        lower = partial(self.sources.of, target=call.target)
        if self.planner is None:
            return one_kernel(self.graph, call, None)
        if pins and not any(0 in layout.shape for layout in call.inputs):  # no tile would fit
            return pinned_plan(self.planner, call, pins, lower)
        return self.planner.plan(call, lower)

    def launches(self, plan: Plan, call: Call, built_for: str) -> Built:
        return _built(plan, self._sources_of(plan, call), call, built_for)

    def build(
        self,
        call: Call,
        built_for: str,
        pins: Pins = (),
        outs: tuple[Layout, ...] = (),
        must_keep: bool = False,
    ) -> Built:
        """It is kept only if its kernels are new here, or a growing length would fill a disk."""
        key = "call", self.text, call, pins, outs
        if kept := cache.recall(key):
            plan, sources = kept[0], [self.sources.named(name) for name in kept[1]]
            if all(sources):
                return _built(plan, list(filter(None, sources)), call, built_for)

        def clears(step: Step) -> bool:
            return bool(self.sources.of(step, call.target).lowered.cleared)

        plan = into(self.plan(call, pins), outs, call, clears)
        found = self._sources_of(plan, call)
        names = tuple(source.name for source in found)
        if must_keep or names not in self._kept:
            self._kept.add(names)
            steps = tuple(Step(_arguments_of(x.graph), None, x.arguments) for x in plan.steps)
            cache.keep(key, (replace(plan, steps=steps), names))
        return _built(plan, found, call, built_for)

    def _sources_of(self, plan: Plan, call: Call) -> list[Source]:
        return [self.sources.of(step, call.target) for step in plan.steps if step.has_work]


def _arguments_of(graph: Graph) -> Graph:
    """Their names and kinds are all that a launch needs, and much quicker to read."""
    bare = Graph()
    for tensor in graph.inputs:
        bare.inputs.append(bare.add(tensor.operation, [], tensor.dtype, tensor.name))
        bare.inputs[-1].is_input = True
    bare.set_outputs([bare.add(Copy(()), [], x.dtype, x.name) for x in graph.outputs])
    return bare


def _built(plan: Plan, sources: Sequence[Source], call: Call, built_for: str) -> Built:
    kernels = (source.kernel(call.target, built_for) for source in sources)
    return Built(plan, list(map(Launch, kernels, (x for x in plan.steps if x.has_work))))


def compile_together(launches: Sequence[Launch]) -> None:
    """NVRTC releases the interpreter."""
    kernels = {x.kernel for x in launches if nvrtc.can_build(x.kernel.built_for)}
    if len(pending := [kernel for kernel in kernels if "_binary" not in vars(kernel)]) > 1:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda kernel: kernel.cubin, pending))
    for kernel in pending:
        kernel.cubin  # noqa: B018
