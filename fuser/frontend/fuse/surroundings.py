"""What a function reads besides its arguments: globals, closures, and those of what it calls.

A trace has their values built in, so it serves only while they stay as they were. They are found
by the names in the code, which are all tried on every object. Each is read by a small function,
so that Dynamo guards it too.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import logging
import numbers
import sys
import types
from collections import UserDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from fuser.errors import DefinitionError
from fuser.frontend.fuse.classes import SHADOWS, Namespace
from fuser.frontend.fuse.forms import CONSTANTS, guarded, guarded_attribute, settled
from fuser.language.translations import is_library

_DEEPEST = 12  # attributes, items and calls in a row
_SEQUENCES = (tuple, list, deque)
_MAPPINGS = (dict, UserDict, types.MappingProxyType)
_SPECIAL_METHODS = ("__call__", "__getattr__", "__getitem__", "__iter__", "__len__")

Read = Callable[[], Any]
Watch = tuple[Read, Any]  # with the summary of what it gave
Outsider = tuple[int, Read]  # the place of a value, and what might be the same object


def are_unchanged(watches: tuple[Watch, ...]) -> bool:
    """Stops at the first change, behind which a read could fail."""
    for read, expected in watches:  # noqa: SIM110  (a generator would double the time)
        if _summary(read()) != expected:
            return False
    return True


def are_unchanged_for_dynamo(watches: tuple[Watch, ...]) -> bool:
    """It cannot compare `sum` by ==, and in torch 2.11 a class would use its instances' __eq__."""
    return all(_are_alike(_summary(read()), expected) for read, expected in watches)


def refuse_outsiders(outsiders: tuple[Outsider, ...], values: list[Any]) -> None:
    for place, read in outsiders:
        if values[place] is read():
            raise DefinitionError(
                f"A fused function uses `is`, and a {type(values[place]).__name__} that it was "
                "given is also one that it reads from outside. It would take them for two. Pass "
                "both as arguments."
            )


def _are_alike(found: Any, expected: Any) -> bool:
    if found is expected or isinstance(found, type) or isinstance(expected, type):
        return found is expected
    if isinstance(found, (tuple, list)) and isinstance(expected, (tuple, list)):
        return len(found) == len(expected) and all(map(_are_alike, found, expected))
    return bool(found == expected)


def _summary(value: Any) -> Any:
    if isinstance(value, (int, float)):
        return repr(settled(value))
    if isinstance(value, CONSTANTS):
        return (guarded(value),)
    if isinstance(value, torch.Tensor):  # whose values a trace may not use
        return value.dtype, value.device, value.shape
    if isinstance(value, _SEQUENCES):
        return len(value)
    if isinstance(value, (*_MAPPINGS, set, frozenset)):
        return list(value)
    if isinstance(value, numbers.Number):
        return repr(value)
    return type(value)


class _Found(NamedTuple):
    read: Read
    summary: Any
    holder: int | None  # the place of what it was found in


@dataclass
class _Object:
    value: Any
    read: Read
    place: int
    depth: int
    unread: set[str]  # of its attributes


class Surroundings:
    def __init__(self, shadow: Callable[[Namespace], None]) -> None:
        """`shadow` is given the globals of each function that asks for a class."""
        self._shadow = shadow
        self._found: list[_Found] = []
        self._functions: set[types.FunctionType] = set()
        self._objects: dict[int, _Object] = {}  # by their ids
        self._names: set[str] = set()  # of attributes; any function may be handed any object

    def watches(self) -> tuple[Watch, ...]:
        """After the trace. What it changed is the function's own state, such as a counter."""
        kept: dict[int | None, Watch] = {}
        for place, (read, summary, holder) in enumerate(self._found):
            if (holder is None or holder in kept) and _summary(read()) == summary:
                kept[place] = read, summary
        return tuple(kept.values())

    def tests_identity(self) -> bool:
        """Whether any function has an `is` with something other than a constant, such as None."""
        codes = (function.__code__ for function in self._functions)
        pairs = (pair for code in codes for pair in itertools.pairwise(_instructions(code)))
        return any(a.opname != "LOAD_CONST" and b.opname == "IS_OP" for a, b in pairs)

    def matched_classes(self) -> Iterator[tuple[str, Any]]:
        """The last name in each class pattern, with the global that it names, if any."""
        for function in self._functions:
            steps = [x for x in _instructions(function.__code__) if x.opname != "EXTENDED_ARG"]
            for load, step in zip(steps, steps[2:], strict=False):
                if step.opname == "MATCH_CLASS":
                    known = function.__globals__ if load.opname == "LOAD_GLOBAL" else {}
                    yield load.argval, known.get(load.argval)

    def add(self, constant: Any) -> None:
        """A function, a class or a module, before the trace uses it."""
        if isinstance(constant, types.FunctionType):
            self._enter(constant, None)
        elif _is_users_namespace(constant) and id(constant) not in self._objects:
            self._follow(_closure_of(constant), None)
        while pending := [x for x in self._objects.values() if x.unread & self._names]:
            for each in pending:
                self._follow_attributes(each, self._names)

    def _enter(self, function: types.FunctionType, holder: int | None) -> None:
        if function in self._functions or is_library(function.__globals__.get("__name__")):
            return
        self._functions.add(function)
        self._names |= _attribute_names(function)
        if SHADOWS.keys() & _names(function.__code__, "LOAD_GLOBAL"):
            self._shadow(function.__globals__)
        for read in _outer_variables(function):
            self._follow(read, holder)

    def _follow(self, read: Read, holder: int | None, depth: int = 0) -> None:
        try:
            value = read()
        except Exception:  # a variable that is not assigned yet, or a property that fails
            return
        is_a_library = isinstance(value, types.ModuleType) and not _is_users_namespace(value)
        if is_a_library or isinstance(value, logging.Logger):  # which Dynamo could not look at
            return
        if isinstance(value, functools._lru_cache_wrapper):  # nor at this
            return self._follow(_attribute(read, "__wrapped__"), holder, depth)
        if first := self._objects.get(id(value)):  # whose parts are watched by the first way to it
            is_constant = isinstance(value, CONSTANTS)
            self._watch(read if is_constant else _is_same(read, first.read), holder)
            return
        place = self._watch(read, holder)
        if isinstance(value, types.FunctionType):
            self._enter(value, place)
        if depth == _DEEPEST:
            return
        if attributes := _attributes(value):
            self._objects[id(value)] = each = _Object(value, read, place, depth, attributes)
            self._follow_attributes(each, _implied_attributes(value))
        for part in _parts(read, value):
            self._follow(part, place, depth + 1)
        if isinstance(value, types.MethodType) and (owner := self._objects.get(id(value.__self__))):
            self._follow_attributes(owner, _attribute_names(value.__func__))  # even a library's

    def _follow_attributes(self, owner: _Object, names: set[str]) -> None:
        wanted = sorted(owner.unread & names)
        owner.unread -= names
        for name in wanted:
            self._follow(_attribute(owner.read, name), owner.place, owner.depth + 1)

    def _watch(self, read: Read, holder: int | None) -> int:
        self._found.append(_Found(read, _summary(read()), holder))
        return len(self._found) - 1


def _is_users_namespace(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return not is_library(value.__name__)
    return isinstance(value, type) and not is_library(value.__module__)


def _attributes(value: Any) -> set[str]:
    """Those that could change, and that a trace may use."""
    if isinstance(value, types.FunctionType):
        return set(vars(value))
    if isinstance(value, type):
        names = (x for x in dir(value) if x[:2] != "__" and _is_users_namespace(value))
        return {x for x in names if not inspect.ismemberdescriptor(getattr(value, x, None))}
    has_state = hasattr(value, "__dict__") or bool(getattr(type(value), "__slots__", ()))
    is_opaque = isinstance(value, torch.Tensor | types.MethodType)
    return set(dir(value)) if has_state and not is_opaque else set()


def _implied_attributes(value: Any) -> set[str]:
    """Those that a call, an index or a loop reads, although no code names them."""
    if isinstance(value, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return {"forward", "_modules"}
    if isinstance(value, nn.Module):
        return {"forward"}
    methods = {name: getattr(type(value), name, None) for name in _SPECIAL_METHODS}
    written = {name: x for name, x in methods.items() if isinstance(x, types.FunctionType)}
    return {"__wrapped__", *(name for name, x in written.items() if not is_library(x.__module__))}


def _parts(read: Read, value: Any) -> list[Read]:
    if isinstance(value, _SEQUENCES):
        return [_item(read, place) for place in range(len(value))]
    if isinstance(value, _MAPPINGS):
        return [_item(read, key) for key in value]
    if isinstance(value, types.MethodType):
        return [_attribute(read, "__func__"), _attribute(read, "__self__")]
    if isinstance(value, functools.partial):
        return [_attribute(read, name) for name in ("func", "args", "keywords")]
    if isinstance(value, numpy.ndarray):
        contents = value.tobytes()
        return [lambda: read().tobytes() == contents]
    return []


def _is_same(read: Read, other: Read) -> Read:
    return lambda: read() is other()


def _item(read: Read, key: Any) -> Read:
    return lambda: read()[key]


def _attribute(read: Read, name: str) -> Read:
    return lambda: guarded_attribute(read(), name)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """With those of its lambdas and comprehensions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _names(code: types.CodeType, *operations: str) -> tuple[str, ...]:
    return tuple(sorted({each.argval for each in _instructions(code) if each.opname in operations}))


def _attribute_names(function: Any) -> set[str]:
    code = getattr(function, "__code__", None)
    return set(_names(code, "LOAD_ATTR", "LOAD_METHOD") if code else ())


def _outer_variables(function: types.FunctionType) -> Iterator[Read]:
    """For each, a function that shares the variable and returns it."""
    for name in _names(function.__code__, "LOAD_GLOBAL"):
        if name not in SHADOWS or function.__globals__[name] is not SHADOWS[name]:
            yield types.FunctionType(_GLOBAL.replace(co_names=(name,)), function.__globals__)
    for cell in function.__closure__ or ():
        yield types.FunctionType(_CELL, globals(), closure=(cell,))
    for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        if not isinstance(default, numbers.Number | str | None):
            yield _closure_of(default)


def _closure_of(variable: object) -> Read:
    return lambda: variable


_GLOBAL = (lambda: sys).__code__
_CELL = _closure_of(None).__code__
