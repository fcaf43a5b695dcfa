"""From an unscheduled fusion and a call to a plan: one kernel if it can be, else several."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from fuser.ir.graph.records import Graph
from fuser.scheduler import mask_survey, split_k, threaded, tiled
from fuser.scheduler.call import Call, extent_layout
from fuser.scheduler.frames import MAX_TENSORS
from fuser.scheduler.kinds import is_product
from fuser.scheduler.linking import Parts
from fuser.scheduler.operands import has_reshaped, misaligned
from fuser.scheduler.plan import Plan, Step, one_kernel
from fuser.scheduler.recipes import Recipe

_RIVALS = 5


class Planner:
    """Plans the calls of one fusion."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.parts = graph, Parts(graph)
        self.has_product = any(map(is_product, graph.live.order))
        self.splits: dict[Graph, Parts] = {}
        self.surveys: dict[Hashable, tuple[mask_survey.Survey, Planner]] = {}

    def plan(self, call: Call) -> Plan:
        plan = self._fewest_kernels(call)
        for step in plan.steps:
            if isinstance(recipe := step.recipe, tiled.Tiled):
                own = step.call(call)
                if inner := self._split(step, own) or self._surveyed(step, recipe, own):
                    plan = plan.replacing(step, inner)
        return plan

    def _fewest_kernels(self, call: Call) -> Plan:
        graph, recipe = self.graph, None
        could_be_one = self.has_product and len(graph.live.order) <= 2 * MAX_TENSORS
        if could_be_one and not (has_reshaped(graph, call) or misaligned(graph, call)):
            recipe = tiled.choose(graph, call)
        if recipe is not None:
            return one_kernel(graph, call, recipe)
        plan = self.parts.plan(call) if self.has_product else None
        if plan and any(isinstance(step.recipe, tiled.Tiled) for step in plan.steps):
            return plan
        if (plain := threaded.choose(graph, call)) is not None:
            return one_kernel(graph, call, plain)
        return plan or self.parts.plan(call)

    def _split(self, step: Step, call: Call) -> Plan | None:
        if (count := split_k.parts_for(step.graph, call)) == 1:
            return None
        if step.graph not in self.splits:
            self.splits[step.graph] = Parts(split_k.split(step.graph))
        inputs = (*call.inputs, extent_layout(count))
        return self.splits[step.graph].plan(replace(call, inputs=inputs))

    def _surveyed(self, step: Step, recipe: tiled.Tiled, call: Call) -> Plan | None:
        if not mask_survey.pays(step.graph, recipe, call):
            return None
        key = step.graph, recipe.dims, recipe.rows
        if key not in self.surveys:
            survey = mask_survey.Survey(step.graph, recipe)
            self.surveys[key] = survey, Planner(survey.graph)
        survey, measuring = self.surveys[key]
        return survey.ahead_of(step, measuring.plan(call))


def rivals_of(step: Step, call: Call) -> Sequence[Recipe]:
    """The few recipes worth timing for a step, its own first."""
    if not isinstance(step.recipe, tiled.Tiled) or not step.has_work:
        return []
    return tiled.candidates(step.graph, step.call(call))[:_RIVALS]
