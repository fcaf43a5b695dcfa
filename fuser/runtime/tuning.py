"""Autotuning: race whole plans on the call's own inputs. First the cuts, then each kernel."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tqdm import tqdm

from fuser.errors import InputError, ScheduleError
from fuser.runtime import cache
from fuser.runtime.building import Builder, Pins, compile_together
from fuser.runtime.gpu import Gpu
from fuser.runtime.stages import Prepared
from fuser.scheduler.call import Call
from fuser.scheduler.steering import other_configs, other_cuts

_MOST_CUTS = 5
_CLEAR_WIN = 0.99  # less is noise


class Tuner:
    def __init__(self, builder: Builder) -> None:
        self.builder, self.winners = builder, dict[Any, Pins]()

    def winner(self, call: Call, gpu: Gpu, buffers: Sequence[Any] | None) -> Pins:
        """Of the call's class. Without the inputs' `buffers`, only one that is known already."""
        key = "winner", self.builder.text, gpu.name, call.target.name, _class_of(call)
        winner = self.winners[key] if key in self.winners else cache.recall(key)
        if winner is None and buffers is not None and not gpu.is_capturing():
            winner = _Race(self.builder, call, gpu, buffers).run()
            cache.keep(key, winner)
        if winner is None:
            return ()
        self.winners[key] = winner
        try:
            self.builder.build(call, gpu.built_for(call.target), winner)
        except ScheduleError:  # it cannot serve these extents
            return ()
        return winner


def _class_of(call: Call) -> tuple[Any, ...]:
    """Extents round up to powers of two. Of strides, only which is 1 counts."""
    rounded = (tuple((size - 1).bit_length() for size in x.shape) for x in call.inputs)
    adjacent = (tuple(stride == 1 for stride in x.strides) for x in call.inputs)
    return call.allows_tf32, *rounded, *adjacent


class _Race:
    def __init__(self, builder: Builder, call: Call, gpu: Gpu, buffers: Sequence[Any]) -> None:
        self.builder, self.call, self.gpu, self.buffers = builder, call, gpu, buffers
        self.untuned_us = 0.0

    def run(self) -> Pins:
        planner, call = self.builder.planner, self.call
        own = self.builder.plan(call)
        if planner is None or not own.pins or not all(step.has_work for step in own.steps):
            return ()
        lower = partial(self.builder.sources.of, target=call.target)
        name = self.builder.graph.name or "the fusion"
        with tqdm(desc=f"Tuning {name}", total=0, unit="plan") as self.progress:
            cuts = dict.fromkeys([own.pins, *map(tuple, other_cuts(planner, call, own, lower))])
            best = self._quickest(list(cuts)[:_MOST_CUTS])
            for place in range(len(best)):
                others = other_configs(planner, call, best, place)
                rivals = [(*best[:place], pin, *best[place + 1 :]) for pin in others]
                best = self._quickest(list(dict.fromkeys([best, *rivals])))
        return best

    def _quickest(self, rivals: list[Pins]) -> Pins:
        """The first stays unless another wins clearly."""
        if len(rivals) < 2:
            return rivals[0]
        self.progress.total += len(rivals)
        built, built_for = {}, self.gpu.built_for(self.call.target)
        for pins in rivals:
            with suppress(ScheduleError, InputError):
                plan = self.builder.plan(self.call, pins)
                built[pins] = self.builder.launches(plan, self.call, built_for)
            self.progress.update()
        compile_together([launch for each in built.values() for launch in each.launches])
        trials = [Prepared(each, self.gpu, is_trial=True) for each in built.values()]
        times = self.gpu.race([partial(self._run, trial) for trial in trials])
        place = times.index(min(times)) if min(times) < _CLEAR_WIN * times[0] else 0
        self.untuned_us = self.untuned_us or times[0]
        self.progress.set_postfix_str(f"{self.untuned_us:.1f} us untuned, {times[place]:.1f} tuned")
        return list(built)[place]

    def _run(self, prepared: Prepared) -> None:
        prepared.run(list(self.buffers))
