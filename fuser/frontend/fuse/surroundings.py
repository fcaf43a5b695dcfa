"""What a function reads besides its arguments: globals, closures, and those of what it calls.

A trace has their values built in, so it serves only while they stay as they were. They are found
by the names in the code. Each is read by a small function, so that Dynamo guards it too.
"""

from __future__ import annotations

import dis
import functools
import logging
import numbers
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fuser.frontend.fuse.forms import CONSTANTS, guarded, settled
from fuser.language.translations import is_library

_DEEPEST = 12  # attributes, items and calls in a row

Names = tuple[str, ...]  # of the attributes that some code reads
Read = Callable[[], Any]
Watch = tuple[Read, Any]  # with the summary of what it gave


def are_unchanged(watches: tuple[Watch, ...]) -> bool:
    """Stops at the first change, behind which a read could fail."""
    for read, expected in watches:  # noqa: SIM110  (a generator would double the time)
        if _summary(read()) != expected:
            return False
    return True


def _summary(value: Any) -> Any:
    if isinstance(value, (int, float)):
        return repr(settled(value))
    if isinstance(value, CONSTANTS):
        return (guarded(value),)
    if isinstance(value, torch.Tensor):  # whose values a trace may not use
        return value.dtype, value.device, value.shape
    if isinstance(value, (tuple, list)):
        return len(value)
    if isinstance(value, (dict, set, frozenset)):
        return list(value)
    if isinstance(value, numbers.Number):
        return repr(value)
    return type(value)


class _Found(NamedTuple):
    read: Read
    summary: Any
    holder: int | None  # the place of what it was found in


class Surroundings:
    def __init__(self) -> None:
        self._found: list[_Found] = []
        self._functions: set[types.FunctionType] = set()
        self._objects: dict[tuple[int, Names], tuple[object, Read]] = {}  # by their ids

    def watches(self) -> tuple[Watch, ...]:
        """After the trace. What it changed is the function's own state, such as a counter."""
        kept: dict[int | None, Watch] = {}
        for place, (read, summary, holder) in enumerate(self._found):
            if (holder is None or holder in kept) and _summary(read()) == summary:
                kept[place] = read, summary
        return tuple(kept.values())

    def add(self, function: Any, holder: int | None = None) -> None:
        """Before the function runs."""
        if not isinstance(function, types.FunctionType) or function in self._functions:
            return
        if is_library(function.__globals__):
            return
        self._functions.add(function)
        names = _attribute_names(function.__code__)
        for read in _outer_variables(function):
            self._follow(read, names, holder)

    def _follow(self, read: Read, names: Names, holder: int | None, depth: int = 0) -> None:
        try:
            value = read()
        except Exception:  # a variable that is not assigned yet, or a property that fails
            return
        is_a_library = isinstance(value, types.ModuleType) and is_library(vars(value))
        if is_a_library or isinstance(value, logging.Logger):  # which Dynamo could not look at
            return
        if isinstance(value, types.MethodType):
            names = _attribute_names(getattr(value.__func__, "__code__", None))
        elif (id(value), names) in self._objects:  # whose parts are watched by the first way to it
            _, first = self._objects[id(value), names]
            self._found.append(_Found(_is_same(read, first), _summary(True), holder))
            return
        elif hasattr(value, "__dict__") and not isinstance(
            value, types.FunctionType | torch.Tensor
        ):
            self._objects[id(value), names] = value, read
        place = len(self._found)
        self._found.append(_Found(read, _summary(value), holder))
        self.add(value, place)
        if depth < _DEEPEST:
            for part in _parts(read, value, names):
                self._follow(part, names, place, depth + 1)


def _parts(read: Read, value: Any, names: Names) -> list[Read]:
    """The items of a value, or those of its attributes that could be read."""
    if isinstance(value, tuple | list | dict):
        keys = value if isinstance(value, dict) else range(len(value))
        return [_item(read, key) for key in keys]
    if isinstance(value, types.MethodType):
        return [_attribute(read, "__func__"), _attribute(read, "__self__")]
    if isinstance(value, functools.partial):
        return [_attribute(read, name) for name in ("func", "args", "keywords")]
    if isinstance(value, torch.Tensor) or not hasattr(value, "__dict__"):
        return []
    called = ["forward"] if isinstance(value, torch.nn.Module) else ["__wrapped__"]
    present = set(dir(value))
    return [_attribute(read, name) for name in (*names, *called) if name in present]


def _is_same(read: Read, other: Read) -> Read:
    return lambda: read() is other()


def _item(read: Read, key: Any) -> Read:
    return lambda: read()[key]


def _attribute(read: Read, name: str) -> Read:
    return lambda: getattr(read(), name)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """With those of its lambdas and comprehensions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _names(code: types.CodeType, *operations: str) -> tuple[str, ...]:
    return tuple(sorted({each.argval for each in _instructions(code) if each.opname in operations}))


def _attribute_names(code: types.CodeType | None) -> Names:
    return _names(code, "LOAD_ATTR", "LOAD_METHOD") if code else ()


def _outer_variables(function: types.FunctionType) -> Iterator[Read]:
    """For each, a function that shares the variable and returns it."""
    for name in _names(function.__code__, "LOAD_GLOBAL"):
        yield types.FunctionType(_GLOBAL.replace(co_names=(name,)), function.__globals__)
    for cell in function.__closure__ or ():
        yield types.FunctionType(_CELL, globals(), closure=(cell,))


def _closure_of(variable: object) -> Read:
    return lambda: variable


_GLOBAL = (lambda: sys).__code__
_CELL = _closure_of(None).__code__
