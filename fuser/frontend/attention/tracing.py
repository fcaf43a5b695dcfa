"""score_mod and mask_mod, traced into a list of steps that any fusion can replay.

The function is called with stand-ins that note what is done to them:

    lambda b, h, i, j: doc[i] == doc[j]     0 argument b    4 tensor 0      6 gather 4, 3
                                            ...             5 gather 4, 2   7 eq 5, 6

Tracing takes microseconds and is done on every call, so a closure may capture anything. The steps
are the key of the program; the captured tensors are its inputs.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from fuser.errors import DefinitionError, InputError
from fuser.ir import ops
from fuser.ir.tensor import Tensor

MAX_STEPS = 2000
_INDICES = 4  # b, h, i and j are a function's last arguments


def _truth(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return bool(x)
    return x if x.dtype is torch.bool else ops.ne(x, 0)


def _to(x: Tensor, dtype: torch.dtype | Tensor) -> Tensor:
    return ops.cast(x, dtype.dtype if isinstance(dtype, Tensor) else dtype)


def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode not in (None, "floor"):
        raise DefinitionError(f"div rounds by None or 'floor', not {rounding_mode!r}.")
    return a // b if rounding_mode else a / b


def _with_identity(function: Callable[[Any, Any], Any], identity: bool) -> Callable[..., Any]:
    """FlexAttention's and_masks and or_masks start from a constant, which is best left out."""

    def apply(a: Any, b: Any) -> Any:
        is_mask = isinstance(b, Tensor) and b.dtype is torch.bool
        return b if a is identity and is_mask else function(a, b)

    return apply


def _softplus(x: Tensor) -> Tensor:
    is_positive = x > 0  # not relu and abs, whose slopes at 0 would add up to 0
    return ops.where(is_positive, x, 0.0) + ops.log1p(ops.exp(ops.where(is_positive, -x, x)))


_SAME_NAME = """
    abs add ceil clamp cos eq erf exp exp2 expm1 floor ge gelu gt isnan le log log1p log2 lt
    maximum minimum mul ne neg pow reciprocal relu rsqrt sigmoid silu sin sqrt sub tanh where
"""
_CASTS = {
    "float": torch.float32,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "int": torch.int32,
    "long": torch.int64,
    "bool": torch.bool,
}
# Torch's name for each function that can be traced, and its meaning in a fusion.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in _SAME_NAME.split()},
    **{name: (lambda x, dtype=dtype: ops.cast(x, dtype)) for name, dtype in _CASTS.items()},
    "to": _to,
    "type_as": _to,
    "div": _div,
    "true_divide": ops.div,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "bitwise_and": _with_identity(operator.and_, True),
    "bitwise_or": _with_identity(operator.or_, False),
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: _truth(a) ^ _truth(b),
    "logical_not": lambda a: ~_truth(a),
    "clip": ops.clamp,
    "clamp_min": ops.maximum,
    "clamp_max": ops.minimum,
    "max": ops.maximum,
    "min": ops.minimum,
    "masked_fill": lambda x, mask, value: ops.where(mask, value, x),
    "square": lambda x: x * x,
    "sign": lambda x: ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype),
    "log10": lambda x: ops.log2(x) * math.log10(2),
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
}
_INDEXING: dict[str, Callable[..., Tensor]] = {
    "gather": lambda table, *indices: ops.gather(table, indices),
    "wrap": lambda index, table, dim: ops.where(index < 0, index + ops.size(table, dim), index),
}
_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: name for name in ("neg", "abs")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "truediv": "true_divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}


class Step(NamedTuple):
    """A function of earlier steps, or a leaf: an "argument", a captured "tensor", a "constant"."""

    function: str
    operands: tuple[int, ...] = ()
    keywords: tuple[str, ...] = ()  # the names of the last operands
    leaf: tuple[type, Any] | None = None  # with its type, since 1 == 1.0 == True


class Trace(NamedTuple):
    name: str
    steps: tuple[Step, ...]
    result: int

    def replay(self, arguments: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        """The function's result on a fusion's tensors: one more of them, or a number."""
        values: list[Any] = []
        for step in self.steps:
            if step.leaf:
                places = {"argument": arguments, "tensor": tensors}.get(step.function)
                values.append(step.leaf[1] if places is None else places[step.leaf[1]])
                continue
            operands = [values[place] for place in step.operands]
            count = len(operands) - len(step.keywords)
            keywords = dict(zip(step.keywords, operands[count:], strict=True))
            function = _INDEXING.get(step.function) or _FUNCTIONS[step.function]
            try:
                values.append(function(*operands[:count], **keywords))
            except (TypeError, DefinitionError) as error:
                raise DefinitionError(f"In {self.name}, {step.function}: {error}") from error
        return values[self.result]

    def _lookups(self) -> list[tuple[int, list[int | None]]]:
        """Each read of a captured tensor: which, and its indices as 0 to 3 for b, h, i, j."""
        first = sum(step.function == "argument" for step in self.steps) - _INDICES
        return [
            (
                self.steps[step.operands[0]].leaf[1],  # type: ignore[index]
                [x - first if first <= x < first + _INDICES else None for x in step.operands[1:]],
            )
            for step in self.steps
            if step.function == "gather"
        ]

    def check_tables(self, tensors: Sequence[torch.Tensor], extents: Sequence[int]) -> None:
        """Refuse a captured tensor that b, h, i or j, below these extents, would run past."""
        for number, indices in self._lookups() if tensors else ():
            shape = tuple(tensors[number].shape)
            for dim, index in enumerate(indices):
                if index is not None and extents[index] > shape[dim]:
                    raise InputError(
                        f"{self.name} indexes dimension {dim} of a tensor of shape {shape} up to "
                        f"{extents[index] - 1}. Capture a tensor that covers every index."
                    )

    def plain_indices(self, number: int) -> list[int]:
        """Which of b, h, i and j index a captured tensor whose gradient is wanted."""
        lookups = [indices for table, indices in self._lookups() if table == number]
        plain = [index for indices in lookups for index in indices if index is not None]
        if len(lookups) > 1 or (lookups and len(set(plain)) < len(lookups[0])):
            raise InputError(
                f"A tensor that {self.name} captures gets a gradient only if it is read once, at "
                "b, h, i or j themselves. Detach it, or index it outside and pass an attn_mask."
            )
        return plain

    def as_text(self) -> str:
        """For an operator's schema, in a way that torch.compile can follow."""
        text = f"{self.result}"
        for function, operands, keywords, leaf in self.steps:
            shown = None if leaf is None else f"{leaf[1]!r}"
            text += f", {(function, operands, keywords, shown)!r}"
        return text


@functools.lru_cache(maxsize=512)
def parse(name: str, text: str) -> Trace | None:
    """The trace that has this text, or None for no text."""

    def leaf(shown: str) -> tuple[type, Any]:
        if shown.startswith("torch."):
            return torch.dtype, getattr(torch, shown.removeprefix("torch."))
        value = float(shown) if shown in ("inf", "-inf", "nan") else ast.literal_eval(shown)
        return type(value), value

    if not text:
        return None
    result, *steps = ast.literal_eval(text)
    parsed = (Step(*step[:3])._replace(leaf=step[3] and leaf(step[3])) for step in steps)
    return Trace(name, tuple(parsed), result)


def trace(name: str, function: Callable[..., Any], values: int) -> tuple[Trace, list[torch.Tensor]]:
    """Call a function whose arguments are so many values, and then b, h, i and j."""
    if not callable(function):
        raise InputError(f"{name} must be a function, not {type(function).__name__}.")
    tracer = _Tracer(name, values)
    arguments = [tracer.leaf("argument", place) for place in range(values + _INDICES)]
    if torch.compiler.is_compiling():
        function = _OnTensors(function, values).call
    result = tracer.place_of(function(*arguments))
    return Trace(name, tuple(tracer.steps), result), tracer.tensors


class _Tracer:
    def __init__(self, name: str, values: int) -> None:
        self.name, self.first_index = name, values
        self.steps: dict[Step, int] = {}  # equal steps are one
        self.tensors: list[torch.Tensor] = []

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
        if not isinstance(x, int | float | str | torch.dtype | None):
            self.refuse(f"computes with tensors and Python numbers, not {type(x).__name__}.")
        return self.leaf("constant", float(x) if isinstance(x, float) else x).place

    def apply(self, function: str, *operands: object, **keywords: object) -> Any:
        if function not in _FUNCTIONS:
            self.refuse(f"calls {function}, but may use only: {', '.join(sorted(_FUNCTIONS))}.")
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
        if self.first_index <= place < self.first_index + _INDICES:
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
    def dtype(self) -> _Value:
        return self  # unknown until the replay; `to` takes a tensor in place of its type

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

    def __init__(self, function: Callable[..., Any], values: int) -> None:
        super().__init__()
        self.function, self.dtypes = function, [torch.float32] * values + [torch.int32] * _INDICES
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
