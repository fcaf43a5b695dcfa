"""Calling a score_mod or mask_mod to trace it, also while torch.compile traces the caller."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fuser.errors import DefinitionError, InputError
from fuser.frontend.attention.traces import IN_PLACE, PARAMETERS, Trace
from fuser.frontend.attention.tracing import Tracer, Value, as_indices, tracer_of
from fuser.language.torchlike.reductions import Extremes
from fuser.language.translations import OPERATORS, as_entry
from fuser.runtime.training import requires_gradient

# Dynamo shows `x += y` as x.add_(y), and only some of its like under their own names.
_CHANGES = {f"{OPERATORS[name[3:-2]]}_": name for name in IN_PLACE} | {x: x for x in IN_PLACE}


def trace(
    name: str, function: Callable[..., Any], operands: dict[str, torch.Tensor]
) -> tuple[Trace, list[torch.Tensor]]:
    """The steps of a score_mod or mask_mod, and the tensors that it captures."""
    if not callable(function):
        hint = " Pass its mask_mod." if hasattr(function, "mask_mod") else ""  # a BlockMask
        raise InputError(f"{name} must be a function, not {type(function).__name__}.{hint}")
    device = operands["query"].device
    tracer, parameters = Tracer(name, device), PARAMETERS[name]
    places = [tracer.leaf("#argument", f"{number}") for number in range(len(parameters))]
    arguments = [Value(tracer, place, is_scalar=True) for place in places]
    if torch.compiler.is_compiling():
        function = _OnTensors(function, list(parameters.values()), device).call
    elif name == "score_mod" and torch.is_grad_enabled():
        function = _NoticingFunctions(function, tracer).call
    try:
        result = function(*arguments)
    except (TypeError, IndexError) as error:
        raise DefinitionError(
            f"{name}({', '.join(parameters)}) failed: {error}. It takes these arguments, each like "
            "a tensor of no dimensions, and may index torch tensors with them."
        ) from error
    is_cut = name == "score_mod" and tracer.lacks_gradients
    if is_cut and requires_gradient([*operands.values(), *tracer.tensors]):
        raise DefinitionError(
            "score_mod computes under no_grad or in an autograd.Function, which its gradient "
            "cannot follow. Write that with detach."
        )
    return tracer.up_to(tracer.place_of(result)), tracer.tensors


class _NoticingFunctions(TorchFunctionMode):
    """An autograd.Function that returns its argument adds no step, but torch numbers its node."""

    def __init__(self, function: Callable[..., Any], tracer: Tracer) -> None:
        super().__init__()
        self.function, self.tracer = function, tracer
        self.of_captured = set[int]()  # the numbers of the nodes that work on captured tensors

    def call(self, *arguments: Value) -> Any:
        first = torch.autograd._get_sequence_nr()
        with self:
            result = self.function(*arguments)
        if not self.of_captured.issuperset(range(first, torch.autograd._get_sequence_nr())):
            self.tracer.lacks_gradients = True
        return result

    def __torch_function__(
        self, function: Any, types: object, operands: Any = (), keywords: Any = None
    ) -> Any:
        is_in_a_function = not torch._C._is_fwd_grad_enabled()  # whose node is the latest
        first = torch.autograd._get_sequence_nr() - is_in_a_function
        result = function(*operands, **(keywords or {}))
        self.of_captured.update(range(first, torch.autograd._get_sequence_nr()))
        return result


class _OnTensors(TorchFunctionMode):
    """Dynamo follows few operators on objects, so there each value is dressed as a meta tensor."""

    def __init__(
        self, function: Callable[..., Any], dtypes: list[torch.dtype], device: torch.device
    ) -> None:
        super().__init__()
        self.function, self.dtypes, self.device = function, dtypes, device
        self.known: list[tuple[torch.Tensor, Any]] = []

    def call(self, *arguments: Value) -> Any:
        pairs = zip(arguments, self.dtypes, strict=True)
        tensors = [self.dressed(value, (), dtype) for value, dtype in pairs]
        with self:
            result = self.function(*tensors)
        return self.value_of(result)

    def dressed(self, value: Any, shape: Any, dtype: torch.dtype) -> torch.Tensor:
        self.known.append((torch.empty(shape, dtype=dtype, device="meta"), value))
        return self.known[-1][0]

    def value_of(self, x: Any) -> Any:
        if isinstance(x, tuple | list):
            values = [self.value_of(entry) for entry in x]
            return values if isinstance(x, list) else tuple(values)
        for tensor, value in self.known if isinstance(x, torch.Tensor) else ():
            if tensor is x:
                return value
        if isinstance(x, torch.Tensor) and x.is_meta:
            raise DefinitionError(
                "torch.compile hides one of Python's own functions or an attribute, such as abs, "
                ".T or .device, from the trace of a mod. Use torch.abs, torch.transpose, or a "
                "device from outside the mod."
            )
        return x

    def __torch_function__(
        self, function: Any, types: object, operands: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        name, values = as_entry(function, self.value_of(tuple(operands)))
        named = {keyword: self.value_of(x) for keyword, x in keywords.items()}
        tracer = tracer_of((values, tuple(named.values())))
        if tracer is None:
            if isinstance(device := keywords.get("device"), torch.device) and device.type == "meta":
                keywords = {**keywords, "device": self.device}  # as in arange(4, device=i.device)
            return function(*operands, **keywords)
        if name == "device":
            return self.device
        if name == "__getitem__":
            table, indices = values[0], as_indices(values[1])
            value = table[indices] if isinstance(table, Value) else tracer.index(table, indices)
            like = _shadow(operands[0])[tuple([_index(x) for x in as_indices(operands[1])])]
            return self.dressed(value, like.shape, like.dtype)
        like = function(*_shadow(operands), **{key: _shadow(x) for key, x in keywords.items()})
        if name in _CHANGES and isinstance(values[0], Value) and not keywords:
            return self.dressed(tracer.change(_CHANGES[name], *values), like.shape, like.dtype)
        if isinstance(like, torch.Tensor):
            return self.dressed(tracer.apply(name, *values, **named), like.shape, like.dtype)
        if name in ("shape", "size") or not isinstance(like, tuple):
            return like
        parts = tracer.parts(tracer.apply(name, *values, **named), len(like))
        tensors: list[Any] = [
            self.dressed(x, y.shape, y.dtype) for x, y in zip(parts, like, strict=True)
        ]
        return Extremes(*tensors) if name in ("max", "min") else tuple(tensors)


def _shadow(x: Any) -> Any:
    if isinstance(x, tuple | list):
        return tuple([_shadow(entry) for entry in x])
    if isinstance(x, torch.device):
        return "meta"
    return x.to("meta") if isinstance(x, torch.Tensor) else x


def _index(x: Any) -> Any:
    """Torch would ask an index of no dimensions for its value."""
    if not isinstance(x, torch.Tensor):
        return x
    return x.to("meta") if x.ndim else 0
