"""Running a function on stand-ins for a form of arguments, so that it writes a fusion."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten

from fuser.errors import DefinitionError
from fuser.frontend.batches import Pattern
from fuser.frontend.fuse.classes import classes_by
from fuser.frontend.fuse.forms import Form, Missing, Step, constants_of, rebuilt
from fuser.frontend.fuse.identities import check_patterns, refuse_twins
from fuser.frontend.fuse.stand_ins import Ask, Extent, Float, Steps, object_like, place_of
from fuser.frontend.fuse.surroundings import Outsider, Surroundings, Watch
from fuser.ir.graph.extents import describe_extent
from fuser.ir.graph.records import Node
from fuser.language.detaching import without_functions
from fuser.language.handles import Fusion, Tensor, graph_of, node_of
from fuser.language.sizes import Size
from fuser.language.torchlike import as_torch
from fuser.language.translations import Tracing, refuse_outside_tensor
from fuser.runtime.arguments import symbol_values
from fuser.runtime.plans import Plan
from fuser.runtime.program import compile, text_of

_is_under_way: ContextVar[bool] = ContextVar("is_under_way", default=False)
_CLASSES: dict[type, type] = {Tensor: torch.Tensor, Float: float, Size: int}


@dataclass(frozen=True)
class Source:
    """What `fuse` was given."""

    function: Callable[..., Any]
    arch: str | None
    autotune: bool
    plan: Plan | None


class Trace(NamedTuple):
    definition: str  # of its program
    steps: tuple[Step, ...]
    checks: tuple[Step, ...]  # more steps: that the extents which the fusion equates are equal
    inputs: tuple[int, ...]  # the place among the values of each of the fusion's
    patterns: dict[int, Pattern]  # of the tensors, by their place
    result: Form  # whose leaves are ("output",) in order, or ("value", place) for a float
    watches: tuple[Watch, ...]
    outsiders: tuple[Outsider, ...] | None  # None unless the function tests identities


def is_tracing(*arguments: Any) -> bool:
    """Whether a call is to add to a fusion: that of a fused function, or one written by hand."""
    return _is_under_way.get() or Tensor in map(type, arguments)


def trace(source: Source, call: Form, ask: Ask) -> Trace:
    """`call` is the form of the arguments and keywords, with the tensors' patterns.

    If the function fails, that may be for want of a true float or int. So it is tried again with
    the floats fixed, and then with ever more extents fixed, from the last dimension on.
    """
    fixed_dims, fixes_floats = 0, False
    while True:
        attempt = _Attempt(source, ask, fixed_dims, fixes_floats)
        try:
            return attempt.run(call)
        except Exception:
            if attempt.has_open_floats:
                fixes_floats = True
            elif attempt.has_open_extents:
                fixed_dims, fixes_floats = fixed_dims + 1, False
            else:
                raise


class _Attempt:
    def __init__(self, source: Source, ask: Ask, fixed_dims: int, fixes_floats: bool) -> None:
        self.source, self.steps = source, Steps(ask)
        name = source.function.__name__
        self.fusion = Fusion(name if name[0].isalpha() else None)  # not <lambda>
        self.graph = graph_of(self.fusion)
        self.fixed_dims, self.fixes_floats = fixed_dims, fixes_floats
        self.has_open_floats = self.has_open_extents = False
        self.inputs: list[int] = []
        self.shapes: list[Any] = []  # of the inputs
        self.patterns: dict[int, Pattern] = {}
        self.float_names: dict[int, str] = {}
        self.scalars: dict[int, Node] = {}
        self.contents: list[tuple[str, Any, Any]] = []  # of each argument and attribute, as given
        self.stand_ins: dict[int, Any] = {}  # for tensors and objects, by their place
        self.constant_tuples: dict[Form, Any] = {}
        self.tracing: Tracing
        self.surroundings: Surroundings

    def run(self, call: Form) -> Trace:
        with classes_by(self._class_of) as shadow:
            shadow(torch.is_tensor.__globals__)
            self.surroundings = Surroundings(shadow)
            result = self._write_fusion(call)
        has_open_numbers = self.has_open_floats or self.has_open_extents
        check_patterns(self.surroundings.matched_classes(), has_open_numbers)
        for name, stand_in, contents in self.contents:
            if _contents(stand_in) != contents:
                raise DefinitionError(
                    f"A fused function cannot change the items of {name}, as its Python runs only "
                    "when it is traced. Change a copy, and return that."
                )
        if not self.patterns or not self.graph.outputs:
            raise DefinitionError(
                f"{self.source.function.__name__} must take a tensor and return one, to be fused."
            )
        steps = tuple(self.steps.taken)
        self._check_extents()
        checks = tuple(self.steps.taken[len(steps) :])
        source = self.source
        program = compile(self.fusion, arch=source.arch, autotune=source.autotune, plan=source.plan)
        inputs, watches = tuple(self.inputs), self.surroundings.watches()
        outsiders = None
        if self.surroundings.tests_identity():
            # A module's empty tables of hooks are all alike, and only torch reads them.
            given = ((name, x) for name, x, _ in self.contents if not name.endswith("_hooks"))
            refuse_twins(given, (read() for read, _ in watches))
            outsiders = self._outsiders(watches)
        text = text_of(program)
        return Trace(text, steps, checks, inputs, self.patterns, result, watches, outsiders)

    def _outsiders(self, watches: tuple[Watch, ...]) -> tuple[Outsider, ...]:
        """A stand-in is never the global that its value may be."""
        return tuple(
            (place, read)
            for read, _ in watches
            for place, x in self.stand_ins.items()
            if isinstance(read(), torch.Tensor if place in self.patterns else x.__class__)
        )

    def _class_of(self, value: Any) -> type:
        """That which eager torch would have here."""
        for place, stand_in in self.stand_ins.items():
            if stand_in is value:
                return self.steps.class_of(place) if place in self.patterns else value.__class__
        return _CLASSES.get(type(value), type(value))

    def _write_fusion(self, call: Form) -> Form:
        function = self.source.function
        self.surroundings.add(function)
        token = _is_under_way.set(True)
        try:
            with as_torch(self.fusion, self.shapes, follows_modes=True) as self.tracing:
                arguments, keywords = self._arguments(call)
                with without_functions():
                    result = function(*arguments, **keywords)
                return self._result(result)
        finally:
            _is_under_way.reset(token)

    # ---- Arguments ----

    def _arguments(self, call: Form) -> tuple[list[Any], dict[str, Any]]:
        _, _, (_, _, *positional), (_, keys, *named) = call
        stand_in = functools.partial(self._stand_in, places=self.steps.places_for(call))
        names = itertools.chain(parameter_names(self.source.function), itertools.repeat("input"))
        arguments = list(map(stand_in, positional, names))
        return arguments, dict(zip(keys, map(stand_in, named, keys), strict=True))

    def _stand_in(self, form: Form, name: str, places: Iterator[int]) -> Any:
        def leaf(each: Form) -> Any:
            match each:
                case "tensor", dtype, device, pattern:
                    place = next(places)
                    self.stand_ins[place] = self._tensor(place, name, dtype, device, pattern)
                case "object", kind:
                    place = next(places)
                    self.stand_ins[place] = self._object(place, name, kind)
                case "same", place:
                    pass
                case _:
                    return self._float(next(places), name)
            return self.stand_ins[place]

        for constant in constants_of(form):
            self.surroundings.add(constant)
        stand_in = rebuilt(form, leaf)
        if form[:2] == ("sequence", tuple) and all(x[0] == "constant" for x in form[2:]):
            stand_in = self.constant_tuples.setdefault(form, stand_in)  # as Python may
        self.contents.append((name, stand_in, _contents(stand_in)))
        return stand_in

    def _tensor(
        self, place: int, name: str, dtype: torch.dtype, device: torch.device, pattern: Pattern
    ) -> Tensor:
        if not self.patterns:
            self.tracing.device = device
        self.patterns[place] = pattern
        declared, sizes = list(pattern), list[Any](pattern)
        for dim in (dim for dim, size in enumerate(pattern) if size is None):
            sizes[dim] = Extent(self.steps, place, dim)
            if dim >= len(pattern) - self.fixed_dims:
                declared[dim] = int(sizes[dim])
        self.has_open_extents = self.has_open_extents or None in declared
        self.inputs.append(place)
        self.shapes.append(sizes)
        return self.fusion.input(declared, dtype, self.graph.free_name(name))

    def _float(self, place: int, name: str) -> Float | float:
        self.float_names[place] = name
        self.has_open_floats = not self.fixes_floats
        number = Float(self.steps, place, self._scalar_for)
        return float(number) if self.fixes_floats else number

    def _scalar_for(self, place: int) -> Node:
        if place not in self.scalars:
            name = self.graph.free_name(self.float_names.get(place, "number"))
            self.scalars[place] = node_of(self.fusion.scalar(torch.float32, name))
            self.inputs.append(place)
            self.shapes.append(())
        return self.scalars[place]

    def _object(self, place: int, name: str, kind: type) -> Any:
        if kind is Tensor:
            raise DefinitionError(f"{name} holds a Fusion's tensors. Pass each as an argument.")

        def read(attribute: str) -> Any:
            if attribute == "__class__":
                self.surroundings.add(kind)
                return kind
            label = attribute if name == "self" else f"{name}_{attribute}"
            found = self.steps.read(
                place, attribute, lambda form, places: self._stand_in(form, label, places)
            )
            if found is Missing:
                raise AttributeError(f"{kind.__name__!r} object has no attribute {attribute!r}")
            return found

        return object_like(kind, read)

    # ---- Results ----

    def _result(self, value: Any) -> Form:
        if isinstance(value, Float):
            return "value", place_of(value)
        if isinstance(value, Tensor):
            self.fusion.output(value)
            return ("output",)
        if isinstance(value, tuple | list):
            return "sequence", type(value), *map(self._result, value)
        if isinstance(value, dict):
            return "dict", tuple(value), *map(self._result, value.values())
        if isinstance(value, torch.Tensor):
            refuse_outside_tensor(value)
        if not isinstance(value, Size | int | float | str | torch.dtype | None):
            raise DefinitionError(
                f"{self.source.function.__name__} returns {type(value).__name__}. A fused function "
                "returns tensors and numbers, or tuples, lists and dicts of them."
            )
        return "constant", int(value) if isinstance(value, Size) else value

    def _check_extents(self) -> None:
        """An extent that came out as 1 would have broadcast, had it been fixed."""
        graph = self.graph
        sizes = symbol_values(graph, self.shapes)
        equated = [(symbol.expr, extent) for symbol, extent in graph.bindings.items()]
        equated += [(a, b) for a, b, _ in graph.constraints]
        for a, b in equated:
            if a.evaluate(sizes) != b.evaluate(sizes):
                raise DefinitionError(
                    f"The extents {describe_extent(graph, a)} and {describe_extent(graph, b)} "
                    "differ."
                )


def _contents(stand_in: Any) -> Any:
    """Equal later unless a list or a dict has changed. Ids come first, as `==` adds a node."""
    leaves, nest = tree_flatten(stand_in)
    return nest, [(id(leaf), leaf) for leaf in leaves]


def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_varnames[: code.co_argcount] if code else ()
