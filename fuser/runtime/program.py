"""`fuser.compile`. A call looks up what was prepared for arguments of its form, and launches it.

On a miss it checks the arguments, plans the kernels, and lowers those whose size class is new.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

from fuser.arch.targets import target_named, target_with
from fuser.codegen.interface import NeedsExactExtents
from fuser.errors import DefinitionError, InputError
from fuser.ir.algebra.precision import has_float32_products
from fuser.ir.graph.enums import LoadStoreOp
from fuser.ir.graph.operations import Copy, Reduce, is_extent, is_scalar
from fuser.ir.graph.records import Graph
from fuser.ir.graph.saving import graph_to_text
from fuser.language.handles import Fusion, graph_of
from fuser.runtime import destinations, limits, nvrtc, plan_files
from fuser.runtime.arguments import allows_tf32, bind, check_scalar, holds_no_data
from fuser.runtime.building import Builder, Built, Pins, compile_together
from fuser.runtime.descriptions import Description, described
from fuser.runtime.dispatch import (
    autocast_inputs,
    call_operator,
    is_watched,
    refuse_tangents,
    refuse_transforms,
)
from fuser.runtime.executors import executor_for, rehearsed_on
from fuser.runtime.gpu import Gpu
from fuser.runtime.kernel import Kernel
from fuser.runtime.lowering import remember
from fuser.runtime.pickling import Definition
from fuser.runtime.plans import Plan, plan_from, record_of
from fuser.runtime.stages import Prepared
from fuser.runtime.training import Training, requires_gradient
from fuser.runtime.tuning import Tuner
from fuser.scheduler.call import Call
from fuser.scheduler.plan import Buffer, one_kernel

_REMEMBERED_CALLS = 256
_EASY_EXTENT = 256
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

# While it is set, it gets each program and its inputs in place of a call.
diversion: ContextVar[Callable[..., Any] | None] = ContextVar("diversion", default=None)


class Run(NamedTuple):
    prepared: Prepared
    inputs: Sequence[Any]
    results: Any


# While it is set, it gains each call that launches.
watched_runs: ContextVar[list[Run] | None] = ContextVar("watched_runs", default=None)


def compile(
    fusion: Fusion, *, arch: str | None = None, autotune: bool = False, plan: Plan | None = None
) -> Program:
    """A callable that computes the fusion as it is now: as scheduled, or else by a plan."""
    if not isinstance(fusion, Fusion):
        raise DefinitionError(f"fuser.compile takes a Fusion, not {type(fusion).__name__}.")
    graph = graph_of(fusion)
    if not graph.outputs:
        raise DefinitionError("The fusion has no outputs. Mark its results with fusion.output.")
    limits.check_fusion(graph)
    definition = Definition(graph.copy(), arch, autotune)
    program = Program(definition if plan is None else _following(definition, plan))
    if graph.calls:
        program._check_schedule()
    return program


def _following(definition: Definition, plan: Plan) -> Definition:
    record = record_of(plan)
    if record.fusion != plan_files.digest_of(definition.graph):
        raise InputError(
            "The plan is for another fusion. "
            "Its operations, types and ranks must be the same; make one with `.plan(...)`."
        )
    if definition.arch not in (None, record.arch):
        raise InputError(f"The plan is for {record.arch}, not for arch={definition.arch!r}.")
    if definition.autotune:
        raise InputError("A plan leaves autotune nothing to choose. Give only one of them.")
    return definition._replace(arch=record.arch, plan=plan_files.to_text(record))


class Program:
    """A compiled fusion. One output gives a tensor, several a tuple. Threads may share it."""

    def __init__(self, definition: Definition) -> None:
        graph, arch, autotune, plan = self._definition = definition
        self._graph, self._target = graph, None if arch is None else target_named(arch)
        self._builder = Builder(graph, graph_to_text(graph))
        self._text = definition.as_text(self._builder.text)  # now, since Dynamo can only read it
        self._tuner = Tuner(self._builder) if autotune else None
        self._pins = tuple(filter(None, plan_files.from_text(plan, "It").pins)) if plan else ()
        self._integers = [
            (place, tensor)
            for place, tensor in enumerate(graph.inputs)
            if is_scalar(tensor) and not tensor.dtype.is_floating_point
        ]
        self._extents = [place for place, tensor in enumerate(graph.inputs) if is_extent(tensor)]
        self._follows_precision = has_float32_products(graph)
        self._lock = threading.RLock()
        self._prepared: dict[Hashable, Prepared] = {}
        is_fixed = bool(graph.calls or plan)
        self._training = Training(graph, self, is_fixed, partial(_like, definition))

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        if is_watched():
            results = call_operator(self._text, inputs)
            return results if out is None else destinations.copied_into(out, results)
        if forward_ad._current_level >= 0:
            refuse_tangents(inputs)
        return self._run(
            inputs, () if out is None else destinations.as_outs(self._graph, out, inputs)
        )

    def _as_operator(self, inputs: Sequence[Any], unread: Sequence[torch.Tensor]) -> Any:
        return call_operator(self._text, inputs, unread)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_program, (self._text,)

    def _run(self, inputs: Sequence[Any], outs: Sequence[torch.Tensor] = ()) -> Any:
        if divert := diversion.get():
            return divert(self, inputs)
        if requires_gradient(inputs):
            refuse_transforms()
            return self._training(inputs)
        form: list[Any] = []
        buffers = []
        try:
            for x in inputs:
                if type(x) in PLAIN_TENSORS or (
                    isinstance(x, torch.Tensor) and not isinstance(x, FakeTensor)
                ):
                    address = x.data_ptr()
                    offset = address % 16 if address else None
                    form += x.shape, x.stride(), x.dtype, x.device, offset, x.is_neg()
                    buffers.append(address)
                else:
                    form.append(type(x))
                    buffers.append(x)
        except RuntimeError:  # a tensor without an address or strides
            refuse_transforms()
            bind(self._graph, inputs)
            raise
        if self._extents:
            form += [
                x for place, x in enumerate(inputs) if place in self._extents and type(x) is int
            ]
        if self._follows_precision:
            form.append(allows_tf32())
        for x in outs:
            form += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16, x.is_neg()
        key = tuple(form)
        prepared = self._prepared.get(key)
        if prepared is None or (prepared.assumptions and prepared.is_stale()):
            if (cast := autocast_inputs(self._graph, inputs)) is not inputs:
                return self._run(cast, outs)
            if outs:
                destinations.check_forms(self._graph, outs, inputs)
            if holds_no_data(inputs):
                return self._run_without_data(inputs, outs)
            with self._lock:
                prepared = self._prepare(inputs, outs)
                remember(self._prepared, key, prepared, _REMEMBERED_CALLS)
        for place, tensor in self._integers:
            check_scalar(tensor, inputs[place])
        if outs:
            destinations.check_apart(self._graph, outs, inputs)
            torch.autograd.graph.increment_version(outs)
        results = prepared.run(buffers, outs)
        if (runs := watched_runs.get()) is not None:
            runs.append(Run(prepared, inputs, results))
        return results

    def _run_without_data(self, inputs: Sequence[Any], outs: Sequence[torch.Tensor]) -> Any:
        if rehearsed_on.get():
            self._prepare(inputs, outs)
        results = call_operator(self._text, inputs)
        return destinations.copied_into(outs, results) if outs else results

    def plan(self, *inputs: Any) -> Plan:
        """What a call would do. It needs no GPU and no NVRTC, and meta tensors will do."""
        with self._lock:
            return self._plan(self._call(inputs, release=None)[1], self._pins_for(inputs))

    def _plan(self, call: Call, pins: Pins) -> Plan:
        with self._lock:
            built = self._builder.launches(self._builder.plan(call, pins), call, call.target.name)
        digest, replan = plan_files.digest_of(self._graph), partial(self._plan, call)
        return plan_from(_fitted(built, call), digest, call.target.name, replan)

    def backward_plan(self, *inputs: Any) -> Plan:
        """That of the backward pass, for the inputs that require a gradient."""
        program, arguments, saved_bytes = self._training.backward_call(inputs)
        plan = program.plan(*arguments)
        plan.saved_bytes = saved_bytes
        return plan

    def kernels(self, *inputs: Any) -> list[Kernel]:
        """The kernels of a call, built for `arch` and not run. Meta tensors will do."""
        return [launch.kernel for launch in self._built_for_arch(inputs).launches]

    def launches(self, *inputs: Any) -> list[Description]:
        """How to launch each of those kernels for these arguments, without fuser."""
        plan, launches = self._built_for_arch(inputs)
        return [described(launch, plan, place) for place, launch in enumerate(launches)]

    def _built_for_arch(self, inputs: Sequence[Any]) -> Built:
        with self._lock:
            _, call = self._call(inputs, nvrtc.version())
            pins = self._pins_for(inputs)
            built = self._builder.build(call, call.target.name, pins, must_keep=True)
        compile_together(built.launches)
        return _fitted(built, call)

    def _check_schedule(self) -> None:
        """Refuse now what no arguments could make right, by lowering for the easiest ones."""
        graph = self._graph
        operations = [tensor.operation for tensor in graph.live.order]
        if any(isinstance(x, Copy) and x.instruction is LoadStoreOp.Tma for x in operations):
            return  # which layout is easiest then depends on the schedule
        macros = [x.macro for x in operations if isinstance(x, Reduce) and x.macro]
        target = self._target or target_with(macros)
        sizes = dict.fromkeys((symbol.name for symbol in graph.symbols), _EASY_EXTENT)
        with suppress(NeedsExactExtents, ZeroDivisionError):  # then only real extents can tell
            shapes = [tuple(d.extent.evaluate(sizes) for d in t.visible()) for t in graph.inputs]
            layouts = (Buffer(x, t.dtype).layout for x, t in zip(shapes, graph.inputs, strict=True))
            call = Call(tuple(layouts), replace(target, nvrtc=nvrtc.version()), target.processors)
            self._builder.sources.of(one_kernel(graph, call, None).steps[0], call.target)

    def _call(
        self, inputs: Sequence[Any], release: tuple[int, int] | None
    ) -> tuple[torch.device, Call]:
        device, layouts = bind(self._graph, autocast_inputs(self._graph, inputs))
        executor = executor_for(device)
        target = self._target or executor.default_target()
        target = replace(target, nvrtc=release or target.nvrtc)
        limits.check_types(self._graph, target)
        rounds = self._follows_precision and allows_tf32()
        return device, Call(layouts, target, executor.processors(target), allows_tf32=rounds)

    def _pins_for(self, inputs: Sequence[Any]) -> Pins:
        if self._tuner is None:
            return self._pins
        inputs = autocast_inputs(self._graph, inputs)
        if not isinstance(gpu := executor_for(bind(self._graph, inputs)[0]), Gpu):
            return ()
        _, call = self._call(inputs, nvrtc.version())
        buffers = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in inputs]
        return self._tuner.winner(call, gpu, None if holds_no_data(inputs) else buffers)

    def _prepare(self, inputs: Sequence[Any], outs: Sequence[torch.Tensor]) -> Prepared:
        with self._lock:
            device, call = self._call(inputs, nvrtc.version())
            executor, layouts = executor_for(device), destinations.layouts_of(self._graph, outs)
            built_for, pins = executor.built_for(call.target), self._pins_for(inputs)
            built = self._builder.build(call, built_for, pins, layouts, device.type == "meta")
            compile_together(built.launches)
            prepared = Prepared(built, executor, has_outs=bool(outs))
            if not (self._target or device.type == "cuda"):
                prepared.assumptions.append((executor.default_target, executor.default_target()))
            if self._follows_precision:
                prepared.assumptions.append((allows_tf32, call.allows_tf32))
            return prepared


def _fitted(built: Built, call: Call) -> Built:
    for launch in built.launches:
        if launch.lowered.is_persistent:
            launch.fit(call.processors)
    return built


def load_program(text: str) -> Program:
    return Program(Definition.from_text(text))


def _like(definition: Definition, graph: Graph) -> Program:
    return Program(Definition(graph, definition.arch, definition.autotune))


def training_of(program: Program) -> Training:
    return program._training


def definition_of(program: Program) -> Definition:
    return program._definition


def text_of(program: Program) -> str:
    """What stands for the program in a pickle or in a graph of torch's."""
    return program._text


run_directly = Program._run  # (program, inputs), for callers that know that nothing is tracing
