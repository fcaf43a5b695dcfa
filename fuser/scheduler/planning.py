"""From an unscheduled fusion and a call to the plan that the cost model finds quickest.

The lowering alone says what is legal. Each kernel that the planner settles on is put to it, and
one that it refuses is planned again without that choice, so a well-formed fusion always compiles.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from math import inf

from fuser.arch.costs import costs_of
from fuser.errors import DefinitionError, InputError, ScheduleError
from fuser.ir.algebra.anchoring import anchored
from fuser.ir.algebra.partials import Partials, partials_down_rows, partials_of
from fuser.ir.algebra.precision import forms_in_formats
from fuser.ir.algebra.reindexing.storing import with_leading_units
from fuser.ir.algebra.simplifying import forms_of
from fuser.ir.graph.naming import main_operations
from fuser.ir.graph.records import Graph, Node
from fuser.scheduler import chunking, dividing, mask_survey, tiled
from fuser.scheduler.call import Call
from fuser.scheduler.config import FREE
from fuser.scheduler.cost import merging_time, time
from fuser.scheduler.factors import Factors, SummedBatches
from fuser.scheduler.folding import Folding
from fuser.scheduler.kernels import (
    AS_IT_STANDS,
    Choice,
    partial_choices,
    threaded_choices,
    threaded_in_pieces,
    tiled_choices,
)
from fuser.scheduler.kinds import is_alias
from fuser.scheduler.linking import Linker, Parts, copier
from fuser.scheduler.merging import with_merge
from fuser.scheduler.outlines import Outline, Outliner
from fuser.scheduler.pins import Pin, pin_of
from fuser.scheduler.plan import Plan, Step, buffer_for, one_kernel
from fuser.scheduler.recipes import pieces_of
from fuser.scheduler.restacking import Restacking, restacking_of
from fuser.scheduler.reusing import overwriting, scratch_bytes
from fuser.scheduler.segmentation.nodes import Cut
from fuser.scheduler.size_classes import SizeClasses
from fuser.scheduler.threaded.frames import MAX_TENSORS
from fuser.scheduler.tiled.structure import names_to_split
from fuser.scheduler.widening import without_padding_copies

_MOST_REFUSALS = 2  # of one fusion's tiled recipes, before all of them are given up
_MOST_SEARCHES = 16  # that a refusal may end; the next lowers each kernel as it prices it
_REMEMBERED_CLASSES = 256

Lower = Callable[[Step], object]  # raises if the lowering refuses the step


class Planner:
    """Plans the calls of one fusion. What it keeps between calls changes no plan."""

    def __init__(self, graph: Graph) -> None:
        self.written = graph
        self.parts = cache(Parts)
        self.in_formats = cache(forms_in_formats)
        self.for_tiles = cache(lambda segment: anchored(with_leading_units(segment)))
        self.chunker = cache(chunking.Chunker)
        self.folding = cache(Folding)
        self.summed_batches = cache(SummedBatches)
        self.factors = cache(partial(Factors, parts=self.parts))
        self.partials = cache(partials_of)
        self.partials_down_rows = cache(partials_down_rows)
        self.restacking = cache(restacking_of)
        self.size_classes = cache(SizeClasses)
        self.outline = lru_cache(_REMEMBERED_CLASSES)(self._outline)
        self.priced = lru_cache(_REMEMBERED_CLASSES)(self._priced)
        self.names_to_split = cache(names_to_split)
        self.split = cache(dividing.split_in_two)
        self.survey = cache(mask_survey.survey_of)

    @cached_property
    def forms(self) -> list[Graph]:
        return forms_of(self.written)

    def _summed_forms(self, call: Call) -> list[list[Graph]]:
        target, rounds = call.target, call.allows_tf32
        forms = (x for form in self.forms for x in self.in_formats(form, target, rounds))
        return [self.summed_batches(form).forms_for(call) for form in forms]

    def forms_for(self, call: Call) -> list[Graph]:
        summed = (form for forms in self._summed_forms(call) for form in forms)
        return [form for each in summed for form in self.factors(each).forms_for(call)]

    def form_for(self, call: Call) -> Graph:
        forms = [self.factors(first).form_for(call) for first, *_ in self._summed_forms(call)]

        def us(form: Graph) -> float:
            outline = self.outline(form, self.size_classes(form).typical(call))
            return outline.us * (AS_IT_STANDS if form is forms[0] else 1) if outline else inf

        return min(forms, key=us) if len(forms) > 1 else forms[0]

    def _outline(self, graph: Graph, call: Call) -> Outline | None:
        return Attempt(self, lambda step: None).outliner(graph, call).quickest()

    def _priced(self, graph: Graph, call: Call, dims: tuple[int, int] | None) -> list[Choice]:
        choices = tiled_choices(graph, call, dims)
        if not dims and (partials := self.partials(graph)):
            choices += partial_choices(graph, partials, call)
        return sorted(choices, key=lambda choice: choice.us)

    def plan(self, call: Call, lower: Lower = lambda step: None) -> Plan:
        plan = self.in_one_go(self.form_for(call), call, lower)
        if scratch_bytes(plan) <= chunking.MOST_SCRATCH:
            return plan
        plan_of = cache(partial(self.in_one_go, lower=lower))
        chunker = self.chunker(self.parts(self.form_for(call)))
        return chunker.smaller(plan, call, lambda _, graph, own: plan_of(graph, own))

    def in_one_go(self, graph: Graph, call: Call, lower: Lower) -> Plan:
        attempt = Attempt(self, lower)
        while True:
            try:
                if plan := attempt.plan(graph, call):
                    return overwriting(without_padding_copies(plan, lower))
            except Refusal as refusal:
                attempt.close(refusal)
            else:
                if attempt.refused:
                    raise attempt.refused[0].error
                name = graph.name or "_".join(main_operations(graph))
                raise ScheduleError(
                    f"The planner finds no kernels that compute {name} on {call.target.name}. "
                    "Compute a part of it in a fusion of its own, or schedule it by hand."
                )

    def in_one_piece(self, call: Call, lower: Lower) -> Iterator[Plan]:
        """A plan for each way in which the fusion is one kernel, or a split one, quickest first."""
        attempt, graph = Attempt(self, lower), self.form_for(call)
        for choice in attempt.ways(graph, call, True) or attempt.ways(graph, call, False):
            with suppress(Refusal):
                yield attempt.plan_of(graph, call, choice)


class Refusal(Exception):
    def __init__(self, choice: Choice, error: Exception) -> None:
        self.choice, self.error = choice, error


class Attempt:
    def __init__(self, planner: Planner, lower: Lower) -> None:
        self.planner, self.lower, self.refused = planner, lower, list[Refusal]()
        self.choices: dict[Hashable, Choice | None] = {}

    def close(self, refusal: Refusal) -> None:
        """The next search prices again only what this rules out."""
        self.refused.append(refusal)
        known = self.choices.items() if len(self.refused) < _MOST_SEARCHES else ()
        self.choices = {key: x for key, x in known if x is None or self._is_open(x)}

    def plan(self, graph: Graph, call: Call) -> Plan | None:
        outliner = self.outliner(graph, call)
        typical = self.planner.size_classes(graph).typical(call)
        outline = None if self.refused else self.planner.outline(graph, typical)
        if not (outline and outliner.suits(outline)) and not (outline := outliner.quickest()):
            return None
        return self.along(outliner, outline)

    def along(self, outliner: Outliner, outline: Outline) -> Plan:
        if not outline.cuts and outliner.whole:
            return self.plan_of(outliner.graph, outliner.call, outliner.whole)
        return self.linked(outliner, outline.cuts, self._kernel, outline.reason_to_store)

    def linked(
        self,
        outliner: Outliner,
        cuts: Sequence[Cut],
        kernel: Callable[[Graph, Call, bool], Plan],
        reason: Callable[[Node], str],
    ) -> Plan:
        linker = outliner.linker

        def named(graph: Graph, call: Call, cut: Cut) -> Plan:
            plan = kernel(graph, call, cut.is_tiled)
            return plan.pinned(pin_of(linker.parts.nodes, cut, plan.pins[0].config))

        for cut in cuts:
            linker.add(cut, partial(named, cut=cut), self._copy, reason)
        return linker.plan()

    def outliner(self, graph: Graph, call: Call) -> Outliner:
        return Outliner(graph, call, self.planner.parts, self._best)

    def _best(self, graph: Graph, call: Call, is_tiled: bool) -> Choice | None:
        key = graph, call.inputs, is_tiled
        if key not in self.choices:
            choices = filter(self._is_open, self.ways(graph, call, is_tiled))
            if len(self.refused) >= _MOST_SEARCHES:
                choices = filter(partial(self._lowers, graph, call), choices)
            self.choices[key] = next(choices, None)
        return self.choices[key]

    def _lowers(self, graph: Graph, call: Call, choice: Choice) -> bool:
        try:
            self.plan_of(graph, call, choice)
        except Refusal as refusal:
            self.refused.append(refusal)
            return False
        return True

    def ways(self, graph: Graph, call: Call, is_tiled: bool) -> list[Choice]:
        """The quickest first. Folding must win clearly, as its schedule replays on no fusion."""
        if not is_tiled:
            if (choices := threaded_choices(graph, call)) or len(graph.live.order) > MAX_TENSORS:
                runs = self._in_held_runs(graph, call) if choices else []
                return [*runs, *choices] if runs and runs[0].us < choices[0].us else choices
            partials = self.planner.partials_down_rows(graph)
            return threaded_in_pieces(graph, partials, call) if partials else []
        if (restacking := self.planner.restacking(graph)) and restacking.pays(call):
            copying, stacking = restacking.copying_us(call), self.ways(restacking.graph, call, True)
            return [replace(x, us=x.us + copying, restacking=restacking) for x in stacking]
        graph = self.planner.for_tiles(graph)
        choices = self._tiled(graph, call)
        if (found := self.planner.folding(graph).fold(call.inputs)) is None:
            return choices
        folded, layouts = found
        others = self._tiled(folded, replace(call, inputs=tuple(layouts[: len(call.inputs)])))
        return sorted(
            choices + others, key=lambda x: x.us * (AS_IT_STANDS if x.graph is graph else 1)
        )

    def _in_held_runs(self, graph: Graph, call: Call) -> list[Choice]:
        if not (count := dividing.runs_in_a_row(graph, call)):
            return []
        try:
            names = dividing.first_reductions(graph)
            halves = self.planner.split(graph, names, dividing.HELD_RUN, False)
        except DefinitionError:  # it outgrew the greatest rank, or number of tensors
            return []
        segment, own, _ = Linker(halves.parts, call, [count]).as_called(halves.first)
        found = threaded_choices(segment, own)[:1] if dividing.only_merges(halves) else []
        merged = sum(4 * own.elements(x) for x in segment.outputs)
        merging = merging_time(merged, costs_of(call.target))
        return [replace(x, graph=graph, call=call, us=x.us + merging, parts=count) for x in found]

    def _tiled(self, graph: Graph, call: Call, dims: tuple[int, int] | None = None) -> list[Choice]:
        rounded = self.planner.size_classes(graph).in_whole_steps(call)
        choices = self.planner.priced(graph, rounded, dims)
        return choices if rounded == call else [replace(x, call=call) for x in choices]

    def _is_open(self, choice: Choice) -> bool:
        """A refusal is seldom of one tile alone, so a second closes all of its kind."""
        of_its_kind = [x.choice.recipe for x in self.refused if x.choice.kind == choice.kind]
        return len(of_its_kind) < _MOST_REFUSALS and choice.recipe not in of_its_kind

    # ---- The plan of one choice ----

    def _copy(self, graph: Graph, call: Call) -> Plan:
        return _one_launch(threaded_choices(graph, replace(call, wanted=FREE))[0]).pinned(None)

    def _kernel(self, graph: Graph, call: Call, is_tiled: bool) -> Plan:
        choice = self._best(graph, call, is_tiled)
        assert choice is not None
        return self.plan_of(graph, call, choice)

    def plan_of(self, graph: Graph, call: Call, choice: Choice) -> Plan:
        try:
            if choice.restacking:
                plan = self._restacked(call, choice, choice.restacking)
            elif choice.partials:
                plan = self._in_pieces(choice, choice.partials)
            elif choice.parts > 1:
                plan = self._in_parts(choice)
            elif not choice.is_tiled:
                plan = self._checked(_one_launch(choice))
            else:
                plan = self._surveyed(_one_launch(choice), choice.call)
        except (ScheduleError, InputError) as error:
            raise Refusal(choice, error) from error
        return plan.returning([buffer_for(output, call) for output in graph.outputs])

    def _restacked(self, call: Call, choice: Choice, restacking: Restacking) -> Plan:
        stacking = self.plan_of(restacking.graph, call, replace(choice, restacking=None))
        (output,) = restacking.graph.outputs
        copying = partial(self._copy, copier(output.ndim, output.dtype))
        return restacking.after(stacking, call, copying)

    def _checked(self, plan: Plan) -> Plan:
        for step in plan.steps:
            if step.has_work:
                self.lower(step)
        return plan

    def _surveyed(self, plan: Plan, call: Call) -> Plan:
        """With lists of the tiles that its mask leaves, if finding them is likely to pay."""
        (step,) = plan.steps
        with suppress(ScheduleError, Refusal):
            if listed := mask_survey.with_lists(step, call, self.planner.survey, self._inner_plan):
                return self._checked(listed)
        return self._checked(plan)

    def _in_parts(self, whole: Choice) -> Plan:
        graph, call, count, recipe = whole.graph, whole.call, whole.parts, whole.recipe
        if isinstance(recipe, tiled.Tiled):
            names, run = self.planner.names_to_split(graph, recipe.dims), recipe.run
        else:
            names, run = dividing.first_reductions(graph), dividing.HELD_RUN
        parts, first, second = self.planner.split(graph, names, run, whole.is_tiled)
        name = graph.name or "_".join(main_operations(graph))

        def partial_results(segment: Graph, own: Call) -> Plan:
            segment.name = f"{name}_split"
            if not isinstance(recipe, tiled.Tiled):
                launch = self._checked(_one_launch(replace(whole, graph=segment, call=own)))
                (step,) = launch.steps
                return replace(
                    launch, steps=(replace(step, config=replace(step.config, split=count)),)
                )
            dims = recipe.dims[0] + 1, recipe.dims[1] + 1
            alike = self._tiled(segment, replace(own, wanted=replace(whole.config, split=1)), dims)
            choices = (x for x in alike if recipe.has_tiles_of(x.recipe))
            if (choice := next(choices, None)) is None:
                raise ScheduleError(f"The parts of {name} do not fit its tiles.")
            launch = _one_launch(replace(choice, parts=count, work=whole.work))
            return self._surveyed(launch, choice.call)

        def merged(segment: Graph, own: Call) -> Plan:
            segment.name = f"{name}_join"
            return self._inner_plan(segment, own)

        linker = Linker(parts, call, extents=[count, whole.runs] if whole.is_tiled else [count])
        reason = f"its reduction is split into {count} parts, to keep the processors busy"
        linker.add(first, partial_results, self._copy, lambda _: reason)
        linker.add(second, merged, self._copy, lambda _: reason)
        plan, live = linker.plan(), graph.live
        early = live.leading_to(graph.by_name[name] for name in names)
        computed = [t for t in live.order if not (t.is_input or is_alias(t))]
        before, after = (
            tuple(t.name for t in computed if (t in early) is x) for x in (True, False)
        )
        place = next(n for n, step in enumerate(plan.steps) if step.pin)
        joining = (replace(x, tensors=(*names, *after)) for x in plan.steps[place + 1 :])
        splitting = replace(plan.steps[place], tensors=before)
        return replace(plan, steps=(*plan.steps[:place], splitting, *joining))

    def _in_pieces(self, whole: Choice, partials: Partials) -> Plan:
        name = whole.graph.name or "_".join(main_operations(whole.graph))
        graph, call = partials.first(pieces_of(whole.recipe)), whole.call
        graph.name, partials.merging.name = f"{name}_split", f"{name}_join"
        first = self._checked(_one_launch(replace(whole, graph=graph)))
        return with_merge(first, partials, call, self._inner_plan)

    def _inner_plan(self, graph: Graph, call: Call) -> Plan:
        if (plan := self.plan(graph, replace(call, wanted=FREE))) is None:
            raise ScheduleError(f"No kernel computes {graph.name}.")
        return plan.pinned(None)


def _one_launch(choice: Choice) -> Plan:
    plan = one_kernel(choice.graph, choice.call, choice.recipe)
    costs = costs_of(choice.call.target, choice.work.is_bare)
    us = time(replace(choice.work, merged_bytes=0), costs, choice.call.processors)
    step = replace(plan.steps[0], us=us, work=choice.work, config=choice.config)
    step = replace(step, pin=Pin((), (), choice.is_tiled, choice.config))
    return replace(plan, steps=(step,))
