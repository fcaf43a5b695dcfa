"""fuser.fuse: a function on torch tensors, run as a fusion that it writes for each form of call.

forms         what a trace may know of a call, and the steps by which it learns more
tracing       runs the function on `stand_ins`, with their `classes`, and notes its `surroundings`
eager         keeps the traces, and finds the one that serves a call
graphs        the way of a call that torch is tracing, whose sizes may be symbols
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
import types
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from fuser.arch.targets import target_named
from fuser.errors import DefinitionError
from fuser.frontend.fuse.eager import Traces
from fuser.frontend.fuse.forms import results_of
from fuser.frontend.fuse.graphs import call_in_graph, is_symbolic
from fuser.frontend.fuse.tracing import Source, is_tracing, parameter_names
from fuser.runtime.descriptions import Description
from fuser.runtime.kernel import Kernel
from fuser.runtime.plans import Plan, record_of
from fuser.runtime.program import Program

_DESCRIPTIONS = ("__wrapped__", "__name__", "__qualname__", "__code__")


def fuse(
    function: Callable[..., Any] | None = None,
    *,
    arch: str | None = None,
    autotune: bool = False,
    plan: Plan | None = None,
) -> Any:
    """Decorates a function of torch tensors, so that it runs as one fusion. See docs/fuse.md."""
    if arch is not None:
        target_named(arch)
    if plan is not None:
        record_of(plan)
    if function is None:
        return functools.partial(fuse, arch=arch, autotune=autotune, plan=plan)
    if not callable(function):
        raise DefinitionError(
            f"fuser.fuse takes a function, not {type(function).__name__}. Give its options by "
            "name, as in @fuser.fuse(arch=...)."
        )
    options = arch, autotune, plan
    if isinstance(function, types.MethodType):
        return _bound(function.__func__, options, function.__self__)
    if not isinstance(function, types.FunctionType | types.BuiltinFunctionType):
        return _bound(_called, options, function)  # a module's state is an argument too
    return functools.update_wrapper(_bound(function, options), function, updated=())


def _bound(function: Callable[..., Any], options: tuple[Any, ...], *owners: Any) -> Fused:
    is_method = not owners and _is_method(function)
    return (Method if is_method else Fused)(Traces(Source(function, *options)), owners)


def _is_method(function: Callable[..., Any]) -> bool:
    is_in_class = "." in function.__qualname__.rpartition("<locals>.")[2]
    return inspect.isfunction(function) and (is_in_class or "self" in parameter_names(function))


def _called(self: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    return self(*arguments, **keywords)


class Fused:
    """A fused function, or a method with its owner. Threads may share it."""

    def __init__(self, traces: Traces, owners: tuple[Any, ...]) -> None:
        self._traces, self._owners = traces, owners

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        arguments = self._owners + arguments
        if is_dynamo_compiling():
            return call_in_graph(self._traces.key, arguments, keywords)
        if is_tracing(*arguments, *keywords.values()):
            return self._traces.source.function(*arguments, **keywords)
        if is_symbolic():
            return call_in_graph(self._traces.key, arguments, keywords)
        entry, values = self._traces.find(arguments, keywords)
        outputs = entry.program(*[values[place] for place in entry.inputs])
        return outputs if entry.result[0] == "output" else results_of(entry.result, outputs, values)

    def plan(self, /, *arguments: Any, **keywords: Any) -> Plan:
        """What a call would do. It needs no GPU and no NVRTC, and meta tensors will do."""
        return self._ask(Program.plan, arguments, keywords)

    def backward_plan(self, /, *arguments: Any, **keywords: Any) -> Plan:
        """That of the backward pass, for the arguments that require a gradient."""
        return self._ask(Program.backward_plan, arguments, keywords)

    def kernels(self, /, *arguments: Any, **keywords: Any) -> list[Kernel]:
        """The kernels of a call, built for `arch` and not run. Meta tensors will do."""
        return self._ask(Program.kernels, arguments, keywords)

    def launches(self, /, *arguments: Any, **keywords: Any) -> list[Description]:
        """How to launch each of those kernels for these arguments, without fuser."""
        return self._ask(Program.launches, arguments, keywords)

    def _ask(self, method: Callable[..., Any], arguments: tuple, keywords: dict[str, Any]) -> Any:
        entry, values = self._traces.find(self._owners + arguments, keywords)
        return method(entry.program, *[values[place] for place in entry.inputs])

    def __getattr__(self, name: str) -> Any:
        """It describes itself as its function does, to help() and to torch.export."""
        if name not in _DESCRIPTIONS:
            raise AttributeError(f"A fused function has no attribute {name!r}.")
        function = self._traces.source.function
        wrapped = types.MethodType(function, *self._owners) if self._owners else function
        return wrapped if name == "__wrapped__" else getattr(wrapped, name)

    def __reduce__(self) -> Any:
        """Like a function, it is saved by name."""
        source = self._traces.source
        name = f"{source.function.__module__}:{source.function.__qualname__}"
        try:
            decorated = pkgutil.resolve_name(name)
        except (AttributeError, ImportError, ValueError):  # a local function
            decorated = None
        if not (isinstance(decorated, Fused) and decorated._traces is self._traces):
            options = source.arch, source.autotune, source.plan
            return _bound, (source.function, options, *self._owners)
        if self._owners:
            return Method.__get__, (decorated, *self._owners)
        return source.function.__qualname__

    def __repr__(self) -> str:
        return f"<fused {self._traces.source.function.__qualname__}>"


class Method(Fused):
    """A class apart, as in torch 2.11 Dynamo fails on a module's attribute that has __get__."""

    def __get__(self, owner: Any, kind: type | None = None) -> Fused:
        return self if owner is None else Fused(self._traces, (owner,))
