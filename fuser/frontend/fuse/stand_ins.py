"""What a traced function gets for floats, sizes and objects. Each notes the steps it causes."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from fuser.errors import DefinitionError
from fuser.frontend.fuse.forms import ARITHMETIC, COMPARISONS, Form, Step, rebuilt
from fuser.ir.graph.records import Node
from fuser.language.handles import Tensor
from fuser.language.sizes import Size

Ask = Callable[[list[Step]], Any]  # gives the answer to the last of the steps so far


class Steps:
    """The steps of one trace. None is taken twice."""

    def __init__(self, ask: Ask) -> None:
        self.ask = ask
        self.taken: list[Step] = []
        self._places = itertools.count()  # of the values to come
        self._outcomes: dict[str, Any] = {}

    def places_for(self, form: Form) -> Iterator[int]:
        """Those of the values that come with this form."""
        leaves: list[Form] = []
        rebuilt(form, leaves.append)
        return iter([next(self._places) for leaf in leaves if leaf[0] != "same"])

    def compute(self, *step: Any) -> int:
        """The place of the step's value."""
        return self._once(step, lambda: next(self._places))

    def take(self, place: int) -> str:
        return self._once(("take", place), lambda: self.ask(self.taken))

    def class_of(self, place: int) -> type:
        return self._once(("class", place), lambda: self.ask(self.taken))

    def read(self, place: int, name: str, stand_in: Callable[[Form, Iterator[int]], Any]) -> Any:
        def outcome() -> Any:
            form = self.ask(self.taken)
            return stand_in(form, self.places_for(form))

        return self._once(("read", place, name), outcome)

    def _once(self, step: Step, outcome: Callable[[], Any]) -> Any:
        if (key := repr(step)) not in self._outcomes:
            self.taken.append(step)
            self._outcomes[key] = outcome()
        return self._outcomes[key]


class Deferred:
    """A Python number that every call computes anew, and whose value is taken only if needed."""

    def __init__(self, steps: Steps, place: int) -> None:
        self._steps, self._place = steps, place

    def _like(self, place: int) -> Deferred:
        return Deferred(self._steps, place)

    def _combine(self, name: str, other: Any, is_swapped: bool) -> Any:
        if not isinstance(other, Deferred | int | float):
            return NotImplemented
        steps = self._steps
        theirs = other._place if isinstance(other, Deferred) else steps.compute("constant", other)
        places = (theirs, self._place) if is_swapped else (self._place, theirs)
        result = steps.compute(name, *places)
        return steps.take(result) == "True" if name in COMPARISONS else self._like(result)

    def __int__(self) -> int:
        return int(float(self))

    def __float__(self) -> float:
        return float(self._steps.take(self._place))

    def __bool__(self) -> bool:
        return self._combine("ne", 0, is_swapped=False)

    def __hash__(self) -> int:
        return hash(float(self))

    def __neg__(self) -> Any:
        return self._combine("mul", -1, is_swapped=False)

    def __abs__(self) -> Any:
        return -self if self._combine("lt", 0, is_swapped=False) else self


def _operator(name: str, is_swapped: bool = False) -> Callable[..., Any]:
    return lambda self, other: self._combine(name, other, is_swapped)


for _name in (*ARITHMETIC, *COMPARISONS):
    setattr(Deferred, f"__{_name}__", _operator(_name))
for _name in ARITHMETIC:
    setattr(Deferred, f"__r{_name}__", _operator(_name, is_swapped=True))


class Extent(Deferred):
    """A size of a tensor. It costs a step only once it is used."""

    def __init__(self, steps: Steps, tensor: int, dim: int) -> None:
        self._steps, self._step = steps, ("size", tensor, dim)

    @functools.cached_property
    def _place(self) -> int:  # type: ignore[override]
        return self._steps.compute(*self._step)


class Float(Deferred, Tensor):  # type: ignore[misc]
    """Among numbers it is one, in Python's precision. Among tensors it is a scalar input."""

    def __init__(self, steps: Steps, place: int, scalar_for: Callable[[int], Node]) -> None:
        super().__init__(steps, place)
        self._scalar_for = scalar_for

    def _like(self, place: int) -> Float:
        return Float(self._steps, place, self._scalar_for)

    def _combine(self, name: str, other: Any, is_swapped: bool) -> Any:
        if isinstance(other, Size):
            other = other.evaluate(other.extent)
        if isinstance(other, Deferred | int | float):
            return super()._combine(name, other, is_swapped)
        return getattr(Tensor, f"__r{name}__" if is_swapped else f"__{name}__")(self, other)

    @functools.cached_property
    def _node(self) -> Node:  # type: ignore[override]
        return self._scalar_for(self._place)


def place_of(number: Deferred) -> int:
    return number._place


# ---- Objects ----

_HOOKED = ("forward", "forward_pre", "backward", "backward_pre")
_OF_CONTAINERS = ("__bool__", "__len__", "__iter__", "__contains__", "__getitem__")
_NOT_FORWARDED = frozenset(
    {"__init__", "__new__", "__del__", "__init_subclass__", "__dir__", "__get__"}
    | {"__getattr__", "__getattribute__", "__setattr__", "__delattr__"}
)


def object_like(kind: type, read: Callable[[str], Any]) -> Any:
    """Passes for an object of this class, such as a module, and gets each attribute from `read`."""

    def attribute(self: Any, name: str) -> Any:
        found = read(name)
        if type(found) is types.BuiltinMethodType and isinstance(found.__self__, kind):
            refuse_builtin()
        return found

    def refuse_builtin(*arguments: Any) -> NoReturn:
        raise DefinitionError(
            f"A fused function can read the attributes of a {kind.__name__}, but not compare it or "
            "use its built-in methods. Do that outside, or pass a plain dict, list or tuple."
        )

    def is_equal(self: Any, other: Any) -> bool:
        may_be_equal = isinstance(other, kind) or kind.__eq__ is not object.__eq__
        if may_be_equal and other is not self and other is not None:
            refuse_builtin()
        return other is self

    def forwarded(name: str) -> Callable[..., Any]:
        return lambda self, *arguments, **keywords: read(name)(*arguments, **keywords)

    def refuse_change(self: Any, name: str, value: object = None) -> NoReturn:
        raise DefinitionError(
            f"A fused function cannot change {kind.__name__}.{name}, as its Python runs only when "
            "it is traced. Return the value, and assign it outside."
        )

    def call_module(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if any(getattr(self, f"_{stage}_hooks") for stage in _HOOKED):
            raise DefinitionError(
                f"A fused function calls a {kind.__name__} that has hooks, which a fusion cannot "
                "run. Remove them, or call the module outside."
            )
        return self.forward(*arguments, **keywords)

    members: dict[str, Any] = {"__eq__": is_equal, "__hash__": object.__hash__}
    members |= {name: refuse_builtin for name in _OF_CONTAINERS if name in dir(kind)}
    members |= {name: forwarded(name) for name in dir(kind) if _is_special_method(kind, name)}
    members |= {"__getattribute__": attribute, "__setattr__": refuse_change}
    members |= {"__delattr__": refuse_change}
    if issubclass(kind, torch.nn.Module):
        members["__call__"] = call_module
    return type(kind.__name__, (), members)()


def _is_special_method(kind: type, name: str) -> bool:
    """Such as __iter__, which Python looks up on the class."""
    is_special = name.startswith("__") and name not in _NOT_FORWARDED
    return is_special and isinstance(getattr(kind, name, None), types.FunctionType)
