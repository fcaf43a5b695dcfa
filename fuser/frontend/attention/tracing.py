"""Tracing a score_mod or mask_mod: it is called with stand-ins that note what is done to them.

That takes microseconds and is done on every call, so a closure may capture anything.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from fuser.errors import DefinitionError, InputError
from fuser.frontend.attention.traces import FUNCTIONS, PARAMETERS, Step, Trace, dtype_of

MAX_STEPS = 2000
_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: name for name in ("neg", "abs")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "pos": "positive",
    "truediv": "true_divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}


def trace(name: str, function: Callable[..., Any]) -> tuple[Trace, list[torch.Tensor]]:
    """The steps of a score_mod or mask_mod, and the tensors that it captures."""
    if not callable(function):
        hint = " Pass its mask_mod." if hasattr(function, "mask_mod") else ""  # a BlockMask
        raise InputError(f"{name} must be a function, not {type(function).__name__}.{hint}")
    tracer, parameters = _Tracer(name), PARAMETERS[name]
    arguments = [tracer.leaf("argument", place) for place in range(len(parameters))]
    if torch.compiler.is_compiling():
        function = _OnTensors(function, list(parameters.values())).call
    try:
        result = function(*arguments)
    except (TypeError, IndexError) as error:
        raise DefinitionError(
            f"{name}({', '.join(parameters)}) failed: {error}. It takes these arguments, each like "
            "a tensor of no dimensions, and may index torch tensors with them."
        ) from error
    return tracer.up_to(tracer.place_of(result)), tracer.tensors


class _Tracer:
    def __init__(self, name: str) -> None:
        self.name = name
        self.steps: dict[Step, int] = {}  # equal steps are one
        self.tensors: list[torch.Tensor] = []

    def up_to(self, result: int) -> Trace:
        return Trace(self.name, tuple(self.steps), result)

    def refuse(self, what: str) -> NoReturn:
        raise DefinitionError(f"{self.name} {what}")

    def add(self, step: Step) -> _Value:
        if len(self.steps) >= MAX_STEPS:
            self.refuse(f"has more than {MAX_STEPS} operations. Look values up in a tensor.")
        return _Value(self, self.steps.setdefault(step, len(self.steps)))

    def leaf(self, kind: str, value: object) -> _Value:
        return self.add(Step(kind, leaf=(type(value), value)))

    def capture(self, tensor: torch.Tensor) -> int:
        if all(known is not tensor for known in self.tensors):
            self.tensors.append(tensor)
        return self.leaf("tensor", [known is tensor for known in self.tensors].index(True)).place

    def place_of(self, x: object) -> int:
        if isinstance(x, _Value):
            if x.tracer is not self:
                self.refuse("uses a value kept from another call. Compute it from the arguments.")
            return x.place
        if isinstance(x, _Rows) or (isinstance(x, torch.Tensor) and x.ndim):
            shape = tuple((x.table if isinstance(x, _Rows) else x).shape)
            self.refuse(f"works on one score at a time: index every dimension of a {shape} tensor.")
        if isinstance(x, torch.Tensor):
            return self.capture(x)
        x = None if isinstance(x, torch.device) else x  # as in i.to(score.device)
        if not isinstance(x, int | float | str | torch.dtype | None):
            if not isinstance(x, numbers.Real):
                self.refuse(f"computes with tensors and Python numbers, not {type(x).__name__}.")
            x = int(x) if isinstance(x, numbers.Integral) else float(x)  # one of numpy's
        return self.leaf("constant", float(x) if isinstance(x, float) else x).place

    def apply(self, function: str, *operands: object, **keywords: object) -> Any:
        if function not in FUNCTIONS:
            self.refuse(f"calls {function}, but may use only: {', '.join(sorted(FUNCTIONS))}.")
        places = tuple(map(self.place_of, (*operands, *keywords.values())))
        return self.add(Step(function, places, tuple(keywords)))

    def index(self, table: torch.Tensor, indices: tuple[object, ...]) -> _Value | _Rows:
        if len(indices) > table.ndim:
            self.refuse(f"gives {len(indices)} indices to a tensor of shape {tuple(table.shape)}.")
        if len(indices) < table.ndim:
            return _Rows(self, table, indices)
        if not all(isinstance(x, _Value | torch.Tensor) or type(x) is int for x in indices):
            self.refuse("may index a tensor only by integers. Slice it outside the function.")
        if any(isinstance(index, int) for index in indices):
            table = table[tuple(x if isinstance(x, int) else slice(None) for x in indices)]
        source = self.capture(table)
        traced = [self.place_of(index) for index in indices if not isinstance(index, int)]
        places = [self.in_range(place, source, dim) for dim, place in enumerate(traced)]
        return self.add(Step("gather", (source, *places)))

    def in_range(self, place: int, source: int, dim: int) -> int:
        """An index that counts from the front, as a negative one does not."""
        if place < len(PARAMETERS[self.name]):  # an argument
            return place
        return self.add(Step("wrap", (place, source, self.place_of(dim)))).place


@dataclass(frozen=True, eq=False)
class _Rows:
    """A captured tensor with its first dimensions indexed, as in table[b][i]."""

    tracer: _Tracer
    table: torch.Tensor
    indices: tuple[object, ...]

    def __getitem__(self, index: object) -> _Value | _Rows:
        more = index if isinstance(index, tuple) else (index,)
        return self.tracer.index(self.table, self.indices + more)


class _Value:
    """Stands in for a tensor of no dimensions."""

    device = None

    def __init__(self, tracer: _Tracer, place: int) -> None:
        self.tracer, self.place = tracer, place

    @property
    def dtype(self) -> torch.dtype:
        tables = tuple((table.dtype, table.ndim) for table in self.tracer.tensors)
        return dtype_of(self.tracer.up_to(self.place), tables)

    def new_ones(self, size: object = (), dtype: object = None, device: object = None) -> Any:
        return True if dtype is torch.bool else 1

    def new_zeros(self, size: object = (), dtype: object = None, device: object = None) -> Any:
        return False if dtype is torch.bool else 0

    def where(self, condition: object, other: object) -> Any:
        return self.tracer.apply("where", condition, self, other)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *operands, **keywords: self.tracer.apply(name, self, *operands, **keywords)

    def __bool__(self) -> NoReturn:
        self.tracer.refuse(
            "cannot branch on its arguments or turn them into Python numbers. Use torch.where, "
            "&, | and ~ for if, and, or and not; torch's functions for math's; tensors for lists."
        )

    __index__ = __float__ = __bool__

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, operands: Any = (), keywords: Any = None
    ) -> Any:
        name, keywords = f"{function.__name__}", keywords or {}  # as text that Dynamo folds
        if name == "__getitem__":
            table, index = operands
            indices = index if isinstance(index, tuple) else (index,)
            return _tracer_of(indices).index(table, indices)
        tracer = _tracer_of((*operands, *keywords.values()))
        if name == "where" and function is not torch.where:  # as a method: a.where(condition, b)
            operands = (operands[1], operands[0], *operands[2:])
        return tracer.apply(_OPERATORS.get(name.strip("_"), name), *operands, **keywords)


class _OnTensors(TorchFunctionMode):
    """Dynamo follows few operators on objects, so there each value is dressed as a meta tensor."""

    def __init__(self, function: Callable[..., Any], dtypes: list[torch.dtype]) -> None:
        super().__init__()
        self.function, self.dtypes = function, dtypes
        self.known: list[tuple[torch.Tensor, Any]] = []

    def call(self, *arguments: _Value) -> Any:
        tensors = [self.dressed(*each) for each in zip(arguments, self.dtypes, strict=True)]
        with self:
            result = self.function(*tensors)
        return self.value_of(result)

    def dressed(self, value: Any, dtype: torch.dtype) -> torch.Tensor:
        self.known.append((torch.empty((), dtype=dtype, device="meta"), value))
        return self.known[-1][0]

    def value_of(self, x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple([self.value_of(entry) for entry in x])
        for tensor, value in self.known if isinstance(x, torch.Tensor) else ():
            if tensor is x:
                return value
        if isinstance(x, torch.Tensor) and x.is_meta:
            raise DefinitionError(
                "torch.compile hides one of Python's own functions, such as abs, from the trace of "
                "score_mod or mask_mod. Use torch's, such as torch.abs."
            )
        return x

    def __torch_function__(
        self, function: Any, types: object, operands: Any = (), keywords: Any = None
    ) -> Any:
        name, keywords = f"{function.__name__}", keywords or {}
        values = self.value_of(tuple(operands))
        named = {keyword: self.value_of(x) for keyword, x in keywords.items()}
        indices = values[1] if name == "__getitem__" and isinstance(values[1], tuple) else ()
        is_traced = any(
            isinstance(x, (_Value, _Rows)) for x in (*values, *named.values(), *indices)
        )
        if name == "__get__" or not is_traced:
            return function(*operands, **keywords)
        if name == "__getitem__" and isinstance(values[0], _Rows):
            return self.dressed(values[0][values[1]], operands[0].dtype)
        if name.startswith("__r") or name.startswith("new_"):
            method = getattr(_Value, "__rtruediv__" if name == "__rdiv__" else name)
            result = method(*values, **named)
        else:
            result = _Value.__torch_function__(function, types, values, named)
        if name == "__getitem__":
            return self.dressed(result, operands[0].dtype)
        shadows = [x.to("meta") if isinstance(x, torch.Tensor) else x for x in operands]
        return self.dressed(result, function(*shadows, **keywords).dtype)


def _tracer_of(operands: Sequence[object]) -> _Tracer:
    for operand in operands:
        if isinstance(operand, _Value):
            return operand.tracer
    raise DefinitionError("score_mod and mask_mod may use only torch's pointwise functions.")


def _define_operator(name: str, function: str) -> None:
    setattr(_Value, f"__{name}__", lambda x, *other: x.tracer.apply(function, x, *other))
    setattr(_Value, f"__r{name}__", lambda x, other: x.tracer.apply(function, other, x))


for _name, _function in _OPERATORS.items():
    _define_operator(_name, _function)
