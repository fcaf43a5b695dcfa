"""Tracing a score_mod or mask_mod: it is called with stand-ins that note what is done to them.

That takes microseconds and is done on every call, so a closure may capture anything.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch

from fuser.errors import DefinitionError
from fuser.frontend.attention.traces import IN_PLACE, PARAMETERS, Step, Trace, example_of
from fuser.language.torchlike import ENTRIES
from fuser.language.translations import OPERATORS, PROPERTIES, as_entry, translation_of

MAX_STEPS = 2000
_QUESTIONS = frozenset({"size", "dim", "ndimension", "numel", "nelement", "is_floating_point"})
_WITH_PARTS = frozenset({"chunk", "split", "split_with_sizes", "unbind", "max", "min"})


class Tracer:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device
        self.steps: dict[Step, int] = {}  # equal steps are one
        self.tensors: list[torch.Tensor] = []
        self.lacks_gradients = False  # at some step
        self.changes = 0  # made in place. No step after one is taken for a step before it.

    def up_to(self, result: int) -> Trace:
        return Trace(self.name, tuple(self.steps), result)

    def example(self, value: Value) -> Any:
        place = value.place  # which may capture a tensor
        tables = tuple((table.dtype, table.ndim) for table in self.tensors)
        return example_of(self.up_to(place), tables)

    def refuse(self, what: str) -> NoReturn:
        raise DefinitionError(f"{self.name} {what}")

    def add(self, step: Step) -> int:
        if len(self.steps) >= MAX_STEPS:
            self.refuse(f"has more than {MAX_STEPS} operations. Look values up in a tensor.")
        self.lacks_gradients = self.lacks_gradients or not torch.is_grad_enabled()
        if self.changes and step.operands:
            step = step._replace(text=f"{self.changes}")
        return self.steps.setdefault(step, len(self.steps))

    def leaf(self, kind: str, text: str) -> int:
        return self.add(Step(kind, (), (), text))

    def joined(self, kind: str, parts: Sequence[object]) -> int:
        return self.add(Step(kind, tuple([self.place_of(part) for part in parts])))

    def capture(self, tensor: torch.Tensor) -> int:
        if all(known is not tensor for known in self.tensors):
            self.tensors.append(tensor)
        return self.leaf("#tensor", f"{[known is tensor for known in self.tensors].index(True)}")

    def place_of(self, x: object) -> int:
        if isinstance(x, Value):
            if x.tracer is not self:
                self.refuse("uses a value kept from another call. Compute it from the arguments.")
            return x.place
        if isinstance(x, torch.Tensor):
            return self.look_up(x, ()) if x.ndim else self.capture(x)
        if isinstance(x, bool) or x is None or isinstance(x, torch.device):
            return self.leaf("#word", f"{x}" if isinstance(x, bool) else "None")
        if isinstance(x, int | float):
            return self.leaf("#int" if isinstance(x, int) else "#float", f"{x}")
        if x is ...:
            return self.leaf("#word", "...")
        if isinstance(x, torch.dtype):
            return self.leaf("#dtype", f"{x}")
        if isinstance(x, str):
            return self.leaf("#str", self.plain(x))
        if isinstance(x, tuple | list | range):
            return self.joined("#tuple" if isinstance(x, tuple) else "#list", x)
        if isinstance(x, slice):
            return self.joined("#slice", (x.start, x.stop, x.step))
        if not isinstance(x, numbers.Real):
            self.refuse(f"computes with tensors and Python numbers, not {type(x).__name__}.")
        return self.place_of(int(x) if isinstance(x, numbers.Integral) else float(x))  # numpy's

    def plain(self, text: str) -> str:
        """No operation takes text that JSON would have to escape."""
        if '"' in text or "\\" in text or not text.isprintable():
            self.refuse(f"passes {text!r}, which none of torch's operations takes.")
        return text

    def apply(self, function: str, *operands: object, **keywords: object) -> Value:
        translation_of(function)  # which refuses an unknown one
        is_pointwise = ENTRIES[function].is_pointwise
        given = (*operands, *keywords.values())
        places = tuple([self.place_of(x) for x in given])
        place = self.add(Step(function, places, tuple([self.plain(name) for name in keywords])))
        return Value(self, place, is_pointwise and all([_is_scalar(x) for x in given]))

    def change(self, operator: str, x: Value, other: object) -> Value:
        """`x += other` and its like."""
        place = self.joined(operator, (x, other))
        self.changes += 1
        return Value(self, place, x.is_scalar and _is_scalar(other))

    def parts(self, value: Value, count: int) -> list[Value]:
        places = [(value.place, self.place_of(number)) for number in range(count)]
        return [Value(self, self.add(Step("#part", pair))) for pair in places]

    def call(self, function: str, *operands: Any, **keywords: object) -> Any:
        """As `apply`, for any operation: some give Python values, or several tensors."""
        if function in _QUESTIONS:
            return getattr(self.example(operands[0]), function)(*operands[1:], **keywords)
        result = self.apply(function, *operands, **keywords)
        if function in _WITH_PARTS and isinstance(example := self.example(result), tuple):
            return getattr(example, "_make", tuple)(self.parts(result, len(example)))
        return result

    def index(self, table: torch.Tensor, indices: tuple[object, ...]) -> Value:
        if not all([isinstance(x, Value | torch.Tensor | int) and _is_scalar(x) for x in indices]):
            return Value(self, self.look_up(table, indices))
        if len(indices) < table.ndim:
            return Rows(self, table, indices)
        return Value(self, self.look_up(table, indices), is_scalar=True)

    def look_up(self, table: torch.Tensor, indices: tuple[object, ...]) -> int:
        """Torch takes the numbers and slices. Only the extents of rows become part of the trace."""
        if len(indices) == table.ndim and all([isinstance(x, Value) for x in indices]):
            return self.element(table, indices)
        used = len([x for x in indices if x is not None and x is not ...])
        if used > table.ndim:
            self.refuse(f"gives {used} indices to a tensor of shape {tuple(table.shape)}.")
        fixed: list[Any] = []  # torch's share
        traced: list[object] = []  # what indexes each dimension that it leaves
        for x in indices:
            is_ours = isinstance(x, _GATHERING)
            fixed.append(slice(None) if is_ours else x)
            if x is ...:
                traced += [None] * (table.ndim - used)
            elif is_ours or x is None or isinstance(x, slice):
                traced.append(x if is_ours else None)
        if not all([isinstance(x, _GATHERING) for x in indices]):
            table = table[tuple(fixed)]
        return self.element(table, traced + [None] * (table.ndim - len(traced)))

    def element(self, table: torch.Tensor, indices: Sequence[object]) -> int:
        """None stands for a whole dimension."""
        source, places = self.capture(table), []
        for dim, x in enumerate(indices):
            if not isinstance(x, Value | torch.Tensor):  # a list is checked against the extent too
                row = source, self.place_of(dim), self.place_of(table.shape[dim])
                whole = self.add(Step("#row", row))
            places.append(whole if x is None else self.in_range(x, source, dim))
        return self.add(Step("#lookup", (source, *places)))

    def in_range(self, index: object, source: int, dim: int) -> int:
        """An index that counts from the front, as a negative one does not."""
        place = self.place_of(index)
        if place < len(PARAMETERS[self.name]):  # an argument
            return place
        return self.add(Step("#wrap", (source, self.place_of(dim), place)))


def _is_scalar(x: object) -> bool:
    if isinstance(x, torch.Tensor):
        return x.ndim == 0
    return x.is_scalar if isinstance(x, Value) else True


class Value:
    """Stands in for a tensor. `is_scalar` is true if it surely has no dimensions."""

    def __init__(self, tracer: Tracer, place: int, is_scalar: bool = False) -> None:
        self.tracer, self._place, self.is_scalar = tracer, place, is_scalar

    @property
    def place(self) -> int:
        return self._place

    def where(self, condition: object, other: object) -> Any:
        return self.tracer.apply("where", condition, self, other)

    def __getitem__(self, index: object) -> Value:
        return self.tracer.apply("__getitem__", self, index)

    def __iter__(self) -> Iterator[Value]:
        return iter(self.tracer.call("unbind", self))

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "device":
            return self.tracer.device
        if name in ("dtype", "shape", "ndim", "is_cuda"):
            return getattr(self.tracer.example(self), name)
        if name in PROPERTIES:
            return self.tracer.apply(name, self)
        translation_of(name)
        return lambda *operands, **keywords: self.tracer.call(name, self, *operands, **keywords)

    def __bool__(self) -> NoReturn:
        self.tracer.refuse(
            "cannot branch on its arguments or turn them into Python numbers. Use torch.where, "
            "&, | and ~ for if, and, or and not; torch's functions for math's; tensors for lists; "
            "and start + torch.arange(n) for a slice."
        )

    __index__ = __float__ = __bool__
    __array_ufunc__ = None  # so numpy's numbers leave their operators to ours

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, operands: Any = (), keywords: Any = None
    ) -> Any:
        (name, operands), keywords = as_entry(function, tuple(operands)), keywords or {}
        tracer = tracer_of((operands, tuple(keywords.values())))
        assert tracer is not None
        if name == "__getitem__":
            return tracer.index(operands[0], as_indices(operands[1]))
        return tracer.call(name, *operands, **keywords)


class Rows(Value):
    """A captured tensor with its first dimensions indexed. In table[b][i] they are never read."""

    def __init__(self, tracer: Tracer, table: torch.Tensor, indices: tuple[object, ...]) -> None:
        self.tracer, self.table, self.indices, self.is_scalar = tracer, table, indices, False

    @property
    def place(self) -> int:
        return self.tracer.look_up(self.table, self.indices)

    def __getitem__(self, index: object) -> Value:
        more = as_indices(index)
        if all([isinstance(x, Value | int) and _is_scalar(x) for x in more]):
            return self.tracer.index(self.table, self.indices + more)
        return self.tracer.apply("__getitem__", self, index)


_GATHERING = (Value, torch.Tensor, list, tuple, range)  # the indices that torch takes as tensors


def as_indices(index: object) -> tuple[object, ...]:
    return index if isinstance(index, tuple) else (index,)


def tracer_of(x: object) -> Tracer | None:
    """That of the first stand-in, at any depth."""
    if isinstance(x, Value):
        return x.tracer
    for entry in x if isinstance(x, tuple | list) else ():
        if (tracer := tracer_of(entry)) is not None:
            return tracer
    return None


def _define_operator(name: str, function: str) -> None:
    setattr(Value, f"__{name}__", lambda x, *other: x.tracer.apply(function, x, *other))
    setattr(Value, f"__r{name}__", lambda x, other: x.tracer.apply(function, other, x))
    if (in_place := f"__i{name}__") in IN_PLACE:
        setattr(Value, in_place, lambda x, other: x.tracer.change(in_place, x, other))


for _name, _function in OPERATORS.items():
    _define_operator(_name, _function)
