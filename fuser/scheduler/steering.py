"""Plans that follow a user's pins, and the pins that are worth racing against each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from fuser.errors import ScheduleError
from fuser.ir.algebra.splitting import MOST_PARTS
from fuser.ir.graph.records import Graph
from fuser.scheduler.call import Call
from fuser.scheduler.config import FREE, unmet
from fuser.scheduler.kernels import Choice
from fuser.scheduler.pins import Phase, Pin, cuts_of
from fuser.scheduler.plan import Plan
from fuser.scheduler.planning import Attempt, Lower, Planner, Refusal
from fuser.scheduler.reusing import overwriting
from fuser.scheduler.segmentation.segments import Value
from fuser.scheduler.widening import without_padding_copies

_MOST_TRIES = 3  # of the kernels that have one config
_RIVAL_CONFIGS = 6
_WORTH_RACING = 1.3  # times the estimate of the model's own choice


def pinned_plan(planner: Planner, call: Call, pins: Sequence[Pin], lower: Lower) -> Plan:
    plans, errors = [], []
    for form in planner.forms_for(call):
        try:
            plans.append(_Pinned(planner, lower).following(form, call, pins))
        except ScheduleError as error:
            errors.append(error)
    if found := [plan for plan in plans if plan]:
        return min(found, key=lambda plan: plan.us)
    raise errors[0] if errors else _no_cuts(pins)


def _no_cuts(pins: Sequence[Pin]) -> ScheduleError:
    names = ", ".join(name for pin in pins for name in pin.stores) or "nothing"
    return ScheduleError(f"The plan stores {names}, which do not cut this fusion into kernels.")


def other_cuts(planner: Planner, call: Call, own: Plan, lower: Lower) -> Iterator[Sequence[Pin]]:
    """The best of each form, and the best without each of its kernels."""
    is_chunked = own.pins[0].phase is not None  # to save memory, which no race would show
    for form in () if is_chunked else planner.forms_for(call):
        attempt = Attempt(planner, lower)
        for outline in attempt.outliner(form, call).rivals():
            if outline.us <= _WORTH_RACING * own.us:
                with suppress(Refusal):
                    yield attempt.along(attempt.outliner(form, call), outline).pins


def other_configs(planner: Planner, call: Call, pins: Sequence[Pin], place: int) -> list[Pin]:
    """The model's best few for one kernel, which may split it or not."""
    if not pins[place].is_tiled:
        return []
    freed = replace(pins[place], config=FREE)
    attempt = _Pinned(planner, lambda step: None)
    for form in planner.forms_for(call):
        with suppress(ScheduleError):
            if attempt.following(form, call, [*pins[:place], freed, *pins[place + 1 :]]):
                configs = dict.fromkeys(choice.config for choice in attempt.unpinned)
                return [replace(freed, config=x) for x in list(configs)[:_RIVAL_CONFIGS]]
    return []


class _Pinned(Attempt):
    def __init__(self, planner: Planner, lower: Lower) -> None:
        super().__init__(planner, lower)
        self.unpinned: list[Choice] = []  # of the latest kernel whose config was left free

    def following(self, graph: Graph, call: Call, pins: Sequence[Pin]) -> Plan | None:
        """None if the pins do not name this form's tensors."""
        if (phase := pins[0].phase) is None:
            return self._in_one_go(graph, call, pins)

        def part(phase: Phase, segment: Graph, own: Call) -> Plan:
            if not (its := [pin for pin in pins if pin.phase == phase]):
                return self.planner.in_one_go(segment, own, self.lower)
            if (plan := self._in_one_go(segment, own, its)) is None:
                raise _no_cuts(its)
            return plan

        chunker = self.planner.chunker(self.planner.parts(graph))
        return chunker.along((phase.product, phase.dim), call, part)

    def _in_one_go(self, graph: Graph, call: Call, pins: Sequence[Pin]) -> Plan | None:
        outliner, first = self.outliner(graph, call), pins[0]
        is_whole = len(pins) == 1 and not first.stores
        if is_whole and outliner.whole and outliner.whole.is_tiled == first.is_tiled:
            return overwriting(self._as_pinned(graph, call, first))
        nodes = outliner.linker.parts.nodes
        outputs = map(Value, nodes.graph.outputs)
        cuts = (
            [nodes.cut(nodes.reads, outputs, first.is_tiled)] if is_whole else cuts_of(nodes, pins)
        )
        if cuts is None:
            return None
        pending = iter(pins)

        def kernel(segment: Graph, own: Call, _: bool) -> Plan:
            return self._as_pinned(segment, own, next(pending))

        plan = self.linked(outliner, cuts, kernel, lambda _: "the plan says so")
        return overwriting(without_padding_copies(plan, self.lower))

    def _as_pinned(self, graph: Graph, call: Call, pin: Pin) -> Plan:
        wanted = pin.config
        ways = self.ways(graph, replace(call, wanted=wanted), pin.is_tiled)
        self.unpinned = ways if wanted == FREE else self.unpinned
        errors = []
        for choice in [x for x in ways if not unmet(wanted, x.config)][:_MOST_TRIES]:
            try:
                return self.plan_of(graph, call, choice)
            except Refusal as refusal:
                errors.append(str(refusal.error))
        reason = errors[0] if errors else self._why_not(graph, call, pin, ways)
        raise ScheduleError(f"{graph.name or 'The kernel'} cannot have {wanted}. {reason}")

    def _why_not(self, graph: Graph, call: Call, pin: Pin, ways: list[Choice]) -> str:
        if not (ways := ways or self.ways(graph, call, pin.is_tiled)):
            return "At these extents, no one kernel computes its tensors."
        nearest = min((x.config for x in ways), key=lambda x: len(unmet(pin.config, x)))
        name = unmet(pin.config, nearest)[0]
        if not pin.is_tiled and name not in ("split", "vector"):
            return f"It does not use tensor cores, so {name} does not apply."
        if pin.is_tiled and name == "vector":
            return "It uses tensor cores, so vector does not apply."
        if pin.config.stream_k and (pin.config.split or 1) > 1:
            name = "stream_k"
        return f"{_LIMITS[name]} The nearest is {nearest}."


_LIMITS = {
    "tile": "A tile must hold all of an axis that no loop walks.",
    "stages": "Its operands cannot be loaded that far ahead.",
    "split": f"A reduction that nothing in the kernel waits for has up to {MOST_PARTS} parts.",
    "groups": "The groups must divide the tile among them.",
    "cluster": "A cluster has 1, 2, 4 or 8 blocks, which share operands that TMA loads.",
    "vector": "A thread moves a power of two of elements, up to 16 bytes.",
    "stream_k": "Stream-K takes a plain product on Hopper, whose tiles are not split.",
}
