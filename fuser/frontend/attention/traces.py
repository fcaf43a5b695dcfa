"""A score_mod or mask_mod as a list of steps, which any fusion can replay.

    lambda b, h, i, j: doc[i] == doc[j]     0 argument b    4 tensor 0      6 gather 4, 3
                                            ...             5 gather 4, 2   7 eq 5, 6

The steps are part of the key of a program, and the captured tensors are among its inputs.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fuser.errors import DefinitionError, InputError
from fuser.frontend.batches import Shape
from fuser.frontend.pointwise import POINTWISE
from fuser.language import ops
from fuser.language.handles import Fusion, Tensor

_INDICES = dict.fromkeys("bhij", torch.int32)
PARAMETERS = {"score_mod": {"score": torch.float32, **_INDICES}, "mask_mod": _INDICES}


def _to(x: Tensor, dtype: torch.dtype | Tensor | None = None) -> Tensor:
    """A device arrives as None."""
    if dtype is None:
        return x
    return ops.cast(x, dtype.dtype if isinstance(dtype, Tensor) else dtype)


def _full_like(x: Tensor, fill_value: float, dtype: torch.dtype | None = None) -> Tensor:
    return ops.cast(ops.where(ops.eq(x, 0), fill_value, fill_value), dtype or x.dtype)


def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode not in (None, "floor"):
        raise DefinitionError(f"div rounds by None or 'floor', not {rounding_mode!r}.")
    return a // b if rounding_mode else a / b


def _softplus(x: Tensor) -> Tensor:
    is_positive = x > 0  # not relu and abs, whose slopes at 0 would add up to 0
    return ops.where(is_positive, x, 0.0) + ops.log1p(ops.exp(ops.where(is_positive, -x, x)))


_CASTS = {
    "float": torch.float32,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "int": torch.int32,
    "long": torch.int64,
    "bool": torch.bool,
}
# Torch's name for each function that can be traced, and its meaning in a fusion.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **POINTWISE,
    **{name: functools.partial(ops.cast, dtype=dtype) for name, dtype in _CASTS.items()},
    "to": _to,
    "type_as": _to,
    "positive": lambda x: x,
    "full_like": _full_like,
    "zeros_like": lambda x, dtype=None: _full_like(x, 0, dtype),
    "ones_like": lambda x, dtype=None: _full_like(x, 1, dtype),
    "div": _div,
    "true_divide": ops.div,
    "floor_divide": operator.floordiv,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
    "clip": ops.clamp,
    "max": ops.maximum,
    "min": ops.minimum,
    "masked_fill": lambda x, mask, value: ops.where(mask, value, x),
    "square": lambda x: x * x,
    "sign": lambda x: ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype),
    "log10": lambda x: ops.log2(x) * math.log10(2),
    "gelu": ops.gelu,
    "silu": ops.silu,
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
}
_INDEXING: dict[str, Callable[..., Tensor]] = {
    "gather": lambda table, *indices: ops.gather(table, indices),
    "wrap": lambda index, table, dim: ops.where(index < 0, index + ops.size(table, dim), index),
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
            function = _INDEXING.get(step.function) or FUNCTIONS[step.function]
            try:
                values.append(function(*operands[:count], **keywords))
            except (TypeError, DefinitionError) as error:
                raise DefinitionError(f"In {self.name}, {step.function}: {error}") from error
        return values[self.result]

    def _lookups(self) -> list[tuple[int, list[int | None]]]:
        """Each read of a captured tensor: which, and its indices as 0 to 3 for b, h, i, j."""
        end = len(PARAMETERS[self.name])
        first = end - len(_INDICES)
        return [
            (
                self.steps[step.operands[0]].leaf[1],  # type: ignore[index]
                [x - first if first <= x < end else None for x in step.operands[1:]],
            )
            for step in self.steps
            if step.function == "gather"
        ]

    def check_tables(self, shapes: Sequence[Shape], extents: Shape) -> None:
        """Refuse a captured tensor that b, h, i or j, below these extents, would run past."""
        for number, indices in self._lookups():
            shape = shapes[number]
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


@functools.lru_cache(maxsize=512)
def dtype_of(trace: Trace, tables: tuple[tuple[torch.dtype, int], ...]) -> torch.dtype:
    """Of a trace's result, given the type and the rank of each tensor that it captures."""
    fusion = Fusion()
    arguments = [fusion.input([None], dtype) for dtype in PARAMETERS[trace.name].values()]
    tensors = [fusion.input([None] * rank, dtype) for dtype, rank in tables]
    return trace.replay(arguments, tensors).dtype
