"""The form of a call: all that a trace may know of its arguments. Dynamo reads this file.

A form is nested tuples of constants. What it leaves out, such as a tensor or a float, goes to a
list of values, and is known by its place there. A trace learns more by *steps* on that list:

    def scaled(self, x, p): return x * self.gain / (1 - p) if p < 1 else x

    values  [self, x, p]
    steps   constant 1;  lt 2 3;  take 4 -> "True";  read 0 "gain" -> a tensor's form;  sub 3 2

It serves every call of the same form whose steps give the same answers.
"""

from __future__ import annotations

import enum
import functools
import numbers
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling

from fuser.errors import InputError

Form = tuple[Any, ...]  # a kind, then its details
Step = tuple[Any, ...]  # likewise
ShapeOf = Callable[[torch.Tensor, int], Any]  # what a form says of the tensor at a place

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_OPERATORS = {name: getattr(operator, name) for name in (*ARITHMETIC, *COMPARISONS)}
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OF_TRACERS = (FakeTensor, FunctionalTensor)
CONSTANTS = (
    *(str, bytes, type(None), type(...), range, torch.dtype, torch.device, enum.Enum, type),
    *(types.FunctionType, types.BuiltinFunctionType, types.ModuleType),
)


class Missing:
    """Stands for an attribute that an object lacks."""


def form_of(value: Any, values: list[Any], shape_of: ShapeOf) -> Form:
    """Adds to `values` what the form leaves out."""
    if isinstance(value, torch.Tensor):
        same = _add_once(value, values)
        return same or ("tensor", value.dtype, value.device, shape_of(value, len(values) - 1))
    if isinstance(value, (float, torch.SymFloat)):
        values.append(float(value))
        return ("float",)
    if isinstance(value, torch.nn.Module):  # as any object, but sooner
        return _add_once(value, values) or ("object", type(value))
    if isinstance(value, types.MethodType):
        function = form_of(value.__func__, values, shape_of)
        return "method", function, form_of(value.__self__, values, shape_of)
    if type(value) in (dict, OrderedDict):
        return "dict", tuple(value), *[form_of(x, values, shape_of) for x in value.values()]
    if isinstance(value, (tuple, list)):
        return "sequence", type(value), *[form_of(x, values, shape_of) for x in value]
    if isinstance(value, (int, torch.SymInt, torch.SymBool)):
        value = settled(value)
        return "constant", value, type(value)  # since 1 == True
    if isinstance(value, CONSTANTS):
        return "constant", guarded(value), None
    if isinstance(value, functools.partial):
        return "partial", form_of((value.func, value.args, value.keywords), values, shape_of)
    if isinstance(value, slice):
        return "slice", form_of((value.start, value.stop, value.step), values, shape_of)
    if isinstance(value, numbers.Real):  # one of numpy's
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
        return form_of(number, values, shape_of)
    if not (hasattr(value, "__dict__") or hasattr(type(value), "__slots__")):
        raise InputError(
            f"A fused function cannot take {type(value).__name__}. Pass tensors, numbers and "
            "strings, or tuples, lists, dicts and modules of them."
        )
    return _add_once(value, values) or ("object", type(value))


def _add_once(value: Any, values: list[Any]) -> Form | None:
    """A function may ask `a is b`, so what comes again has the form of a reference."""
    for place, each in enumerate(values):
        if each is value:
            return "same", place
    values.append(value)
    return None


def constants_of(form: Form) -> list[Any]:
    if form[0] == "constant":
        return [form[1]]
    parts = {"sequence": form[2:], "dict": form[2:], "method": form[1:], "partial": form[1:]}
    return [constant for part in parts.get(form[0], ()) for constant in constants_of(part)]


def rebuilt(form: Form, leaf: Callable[[Form], Any]) -> Any:
    """A value of this form. `leaf` is asked, in order, for each thing that the form leaves out."""
    kind = form[0]
    if kind == "constant":
        return form[1]
    if kind == "sequence":
        items = [rebuilt(each, leaf) for each in form[2:]]
        is_named = form[1] not in (tuple, list) and hasattr(form[1], "_make")
        return form[1](*items) if is_named else form[1](items)
    if kind == "dict":
        return {key: rebuilt(form[2 + place], leaf) for place, key in enumerate(form[1])}
    if kind == "slice":
        return slice(*rebuilt(form[1], leaf))
    if kind == "method":
        return functools.partial(rebuilt(form[1], leaf), rebuilt(form[2], leaf))
    if kind == "partial":
        function, arguments, keywords = rebuilt(form[1], leaf)
        return functools.partial(function, *arguments, **keywords)
    return leaf(form)


def perform(step: Step, values: list[Any], shape_of: ShapeOf) -> Any:
    """The step's answer, if it is a question. Any other adds one value."""
    kind = step[0]
    if kind == "read":
        return form_of(getattr(values[step[1]], step[2], Missing), values, shape_of)
    if kind == "class":
        return _class_of(values[step[1]])
    if kind == "take":
        return repr(settled(values[step[1]]))  # as text, NaN equals itself and -0.0 is not 0.0
    if kind == "constant":
        values.append(step[1])
    elif kind == "size":
        values.append(values[step[1]].shape[step[2]])
    else:
        values.append(_OPERATORS[kind](values[step[1]], values[step[2]]))
    return None


def _class_of(tensor: torch.Tensor) -> type:
    """For a tracer's, that of the tensor behind it."""
    if type(tensor) in _OF_TRACERS:
        return torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor
    return type(tensor)


def settled(number: Any) -> Any:
    """A Python number for one of torch's symbols. Torch then compiles again if it changes."""
    if is_dynamo_compiling() or isinstance(number, _SYMBOLS):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(number)
    return number


def guarded(constant: Any) -> Any:
    """Dynamo takes two closures with the same code for one, unless it is told otherwise."""
    if is_dynamo_compiling() and isinstance(constant, types.FunctionType):
        torch._dynamo.comptime.comptime(_guard_identity)
    return constant


def _guard_identity(context: Any) -> None:
    variable = context.get_local("constant")._i_will_not_complain_if_bc_breaks_VariableTracker()
    guards = torch._dynamo.guards
    if variable.source:
        guards.install_guard(variable.source.make_guard(guards.GuardBuilder.ID_MATCH))


def guarded_attribute(owner: Any, name: str) -> Any:
    """In torch 2.11, Dynamo takes a number or a text in a class to be there for good."""
    if is_dynamo_compiling():
        torch._dynamo.comptime.comptime(_guard_attribute)
    return getattr(owner, name)


def _guard_attribute(context: Any) -> None:
    owner = context.get_local("owner")._i_will_not_complain_if_bc_breaks_VariableTracker()
    name, dynamo = context.get_local("name").as_python_constant(), torch._dynamo
    is_a_class = owner.source and isinstance(owner, dynamo.variables.UserDefinedClassVariable)
    if is_a_class and dynamo.variables.ConstantVariable.is_literal(getattr(owner.value, name)):
        source = dynamo.source.AttrSource(owner.source, name)
        dynamo.guards.install_guard(source.make_guard(dynamo.guards.GuardBuilder.CONSTANT_MATCH))


def guard_apart(values: list[Any]) -> None:
    """Dynamo sees to it that one object stays one, but not that two stay two."""
    if is_dynamo_compiling():
        torch._dynamo.comptime.comptime(_guard_apart)


def _guard_apart(context: Any) -> None:
    values = context.get_local("values")._i_will_not_complain_if_bc_breaks_VariableTracker()
    dynamo = torch._dynamo
    objects = (x for x in values.items if isinstance(x, dynamo.variables.UserDefinedObjectVariable))
    sources = list({id(x.value): x.source for x in objects if x.source}.values())

    def apart(builder: Any, guard: Any) -> None:
        ids = ", ".join(f"id({builder.arg_ref(source.name)})" for source in sources)
        code = [f"len({{{ids}}}) == {len(sources)}"]
        builder.add_python_lambda_leaf_guard_to_root(code, code)

    if len(sources) > 1:
        dynamo.guards.install_guard(sources[0].make_guard(apart))


def rank_of(tensor: torch.Tensor, place: int) -> int:
    return tensor.ndim


def static_shape_of(tensor: torch.Tensor, place: int) -> tuple[int | None, ...]:
    """None for each size that torch traces as a symbol."""
    return tuple([int(settled(size)) if _is_static(size) else None for size in tensor.shape])


def _is_static(size: Any) -> bool:
    if is_dynamo_compiling() or isinstance(size, torch.SymInt):
        return torch.fx.experimental.symbolic_shapes.has_static_value(size)
    return True


def results_of(form: Form, outputs: Any, values: Sequence[Any]) -> Any:
    """What a function returned, given a program's outputs. See `Trace.result`."""
    pending = list(outputs) if isinstance(outputs, tuple) else [outputs]
    return rebuilt(form, lambda leaf: pending.pop(0) if leaf[0] == "output" else values[leaf[1]])
