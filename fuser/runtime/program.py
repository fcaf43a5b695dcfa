"""`fuser.compile`. A call looks up what was prepared for arguments of its form, and launches it.

On a miss it checks the arguments, plans the kernels, and lowers those whose size class is new.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fuser.arch.targets import Target, target_named, target_with
from fuser.codegen.interface import NeedsExactExtents
from fuser.errors import DefinitionError
from fuser.ir.algebra.precision import has_float32_products
from fuser.ir.graph.enums import LoadStoreOp
from fuser.ir.graph.operations import Copy, Reduce, is_extent, is_scalar
from fuser.ir.graph.records import Graph
from fuser.language.handles import Fusion, graph_of
from fuser.runtime import limits, nvrtc, plans
from fuser.runtime.arguments import Shape, allows_tf32, bind, check_scalar, holds_no_data
from fuser.runtime.dispatch import autocast_inputs, call_operator, refuse_tangents
from fuser.runtime.emulation import Emulator
from fuser.runtime.gpu import Gpu, gpu_numbered
from fuser.runtime.kernel import Kernel, recordings
from fuser.runtime.launch import Executor, Launch, Launcher
from fuser.runtime.lowering import Sources, remember
from fuser.runtime.pickling import Definition
from fuser.runtime.tracers import dispatch_modes, is_jit_tracing
from fuser.runtime.training import Training, requires_gradient
from fuser.runtime.tuning import Tuner
from fuser.scheduler.call import Call, dense_strides
from fuser.scheduler.plan import Buffer, Plan, one_kernel
from fuser.scheduler.planning import Planner

_REMEMBERED_CALLS = 256
_EASY_EXTENT = 256
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

_rehearsed_on: ContextVar[torch.device | None] = ContextVar("rehearsed_on", default=None)


def compile(fusion: Fusion, *, arch: str | None = None, autotune: bool = False) -> Program:
    """A callable that computes the fusion as it is now: as scheduled, or else automatically."""
    if not isinstance(fusion, Fusion):
        raise DefinitionError(f"fuser.compile takes a Fusion, not {type(fusion).__name__}.")
    graph = graph_of(fusion)
    if not graph.outputs:
        raise DefinitionError("The fusion has no outputs. Mark its results with fusion.output.")
    limits.check_fusion(graph)
    program = Program(Definition(graph.copy(), arch, autotune))
    if graph.calls:
        program._check_schedule()
    return program


class Program:
    """A compiled fusion. One output gives a tensor, several a tuple. Threads may share it."""

    def __init__(self, definition: Definition) -> None:
        graph, arch, autotune = self._definition = definition
        self._graph, self._target = graph, None if arch is None else target_named(arch)
        self._text = definition.as_text()  # now, since Dynamo can only read it
        self._tuner = Tuner() if autotune else None
        self._planner = None if graph.calls else Planner(graph)
        self._integers = [
            (place, tensor)
            for place, tensor in enumerate(graph.inputs)
            if is_scalar(tensor) and not tensor.dtype.is_floating_point
        ]
        self._extents = [place for place, tensor in enumerate(graph.inputs) if is_extent(tensor)]
        self._follows_precision = has_float32_products(graph)
        self._lock = threading.RLock()
        self._prepared: dict[Hashable, _Prepared] = {}
        self._sources = Sources()
        self._training = Training(graph, self, bool(graph.calls), partial(_like, definition))

    def __call__(self, *inputs: Any) -> Any:
        if is_dynamo_compiling() or is_jit_tracing() or dispatch_modes():
            return call_operator(self._text, inputs)
        if forward_ad._current_level >= 0:
            refuse_tangents(inputs)
        return self._run(inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_program, (self._text,)

    def _run(self, inputs: Sequence[Any]) -> Any:
        if requires_gradient(inputs):
            return self._training(inputs)
        form: list[Any] = []
        buffers = []
        try:
            for x in inputs:
                if type(x) in _PLAIN_TENSORS or (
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
            bind(self._graph, inputs)
            raise
        if self._extents:
            form += [
                x for place, x in enumerate(inputs) if place in self._extents and type(x) is int
            ]
        if self._follows_precision:
            form.append(allows_tf32())
        key = tuple(form)
        prepared = self._prepared.get(key)
        if prepared is None or (prepared.from_environment and prepared.is_stale()):
            if (cast := autocast_inputs(self._graph, inputs)) is not inputs:
                return self._run(cast)
            if holds_no_data(inputs):
                return self._run_without_data(inputs)
            with self._lock:
                prepared = remember(self._prepared, key, self._prepare(inputs), _REMEMBERED_CALLS)
        for place, tensor in self._integers:
            check_scalar(tensor, inputs[place])
        return prepared.run(buffers)

    def _run_without_data(self, inputs: Sequence[Any]) -> Any:
        if _rehearsed_on.get():
            self._prepare(inputs)
        return call_operator(self._text, inputs)

    def plan(self, *inputs: Any) -> plans.Plan:
        """What a call would do. It needs no GPU and no NVRTC, and meta tensors will do."""
        with self._lock:
            _, call, plan = self._plan(inputs, release=None)
            build = partial(self._sources.kernel, target=call.target, built_for=call.target.name)
            launches = [Launch(build(step), step) for step in plan.steps if step.has_work]
        return plans.Plan(plan, launches, call.processors)

    def backward_plan(self, *inputs: Any) -> plans.Plan:
        """That of the backward pass, for the inputs that require a gradient."""
        program, arguments, saved_bytes = self._training.backward_call(inputs)
        plan = program.plan(*arguments)
        plan.saved_bytes = saved_bytes
        return plan

    def kernels(self, *inputs: Any) -> list[Kernel]:
        """The kernels of a call, built for `arch` and not run. Meta tensors will do."""
        with self._lock:
            _, call, plan = self._plan(inputs, nvrtc.version())
            target = call.target
            kernels = [
                self._sources.kernel(s, target, target.name) for s in plan.steps if s.has_work
            ]
        if nvrtc.can_build(target.name):  # otherwise the source can still be read
            for kernel in kernels:
                kernel._binary  # noqa: B018
        return kernels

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
            self._sources.of(one_kernel(graph, call, None).steps[0], call.target)

    def _plan(
        self, inputs: Sequence[Any], release: tuple[int, int] | None
    ) -> tuple[torch.device, Call, Plan]:
        device, layouts = bind(self._graph, autocast_inputs(self._graph, inputs))
        executor = executor_for(device)
        target = self._target or executor.default_target()
        target = replace(target, nvrtc=release or target.nvrtc)
        rounds = self._follows_precision and allows_tf32()
        call = Call(layouts, target, executor.processors(target), allows_tf32=rounds)
        limits.check_types(self._graph, target)
        if self._planner is None:
            return device, call, one_kernel(self._graph, call, None)
        return device, call, self._planner.plan(call, partial(self._sources.of, target=call.target))

    def _prepare(self, inputs: Sequence[Any]) -> _Prepared:
        with self._lock:
            device, call, plan = self._plan(inputs, nvrtc.version())
            executor, target = executor_for(device), call.target
            build = partial(
                self._sources.kernel, target=target, built_for=executor.built_for(target)
            )
            if self._tuner and device.type != "meta" and isinstance(executor, Gpu):
                plan = self._tuner.tuned(plan, call, executor, inputs, build)
            launches = [Launch(build(step), step) for step in plan.steps if step.has_work]
            stages = _stages(plan, launches, executor.prepare(launches))
            follows = None if self._target or device.type == "cuda" else executor.default_target()
            return _Prepared(executor, stages, plan.results, len(plan.buffers), follows)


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


@contextmanager
def rehearsal(device: torch.device) -> Iterator[None]:
    """A call on meta tensors in the block does all that one on this device would, but launch.

    So it raises whatever the real call would, and leaves the kernels built for it.
    """
    token = _rehearsed_on.set(device)
    try:
        yield
    finally:
        _rehearsed_on.reset(token)


def executor_for(device: torch.device) -> Executor:
    if device.type == "meta":
        device = _rehearsed_on.get() or device
    return gpu_numbered(device.index) if device.type == "cuda" else Emulator()


@dataclass(frozen=True, slots=True)
class _Stage:
    """Buffers to allocate, a launch, and the buffers that nothing reads after it."""

    born: list[tuple[int, Shape, Shape, torch.dtype]]  # each one's number, shape and strides
    kernel: Kernel | None
    launcher: Launcher | None
    dead: list[int]


def _stages(plan: Plan, launches: Sequence[Launch], launchers: Sequence[Launcher]) -> list[_Stage]:
    stages = [
        _Stage([], each.kernel, run, []) for each, run in zip(launches, launchers, strict=True)
    ]
    stages = stages or [_Stage([], None, None, [])]
    users = plan.users([launch.step for launch in launches])
    for number, buffer in enumerate(plan.buffers, plan.inputs):
        uses = [stages[place] for place in users.get(number, ())] or stages
        shape, strides = tuple(buffer.shape), tuple(dense_strides(buffer.shape))
        uses[0].born.append((number, shape, strides, buffer.dtype))
        if number not in plan.results:
            uses[-1].dead.append(number)
    return stages


@dataclass(frozen=True, slots=True)
class _Prepared:
    """All of a call that does not depend on addresses and scalars."""

    executor: Executor
    stages: list[_Stage]
    results: tuple[int, ...]
    count: int  # of the plan's own buffers
    from_environment: Target | None  # the target, if FUSER_ARCH chose it

    def is_stale(self) -> bool:
        return self.from_environment is not Emulator().default_target()

    def run(self, buffers: list[Any]) -> Any:
        buffers += [0] * self.count
        tensors = {}
        for stage in self.stages:
            for number, shape, strides, dtype in stage.born:
                tensors[number] = tensor = self.executor.empty(shape, strides, dtype)
                buffers[number] = tensor.data_ptr()
            if stage.kernel and stage.launcher:
                stage.launcher(buffers)
                for launched in list(recordings.values()) if recordings else ():
                    launched.append(stage.kernel)
            for number in stage.dead:
                del tensors[number]
        if len(self.results) == 1:
            return tensors[self.results[0]]
        return tuple([tensors[number] for number in self.results])
