"""What every schedule primitive has in common: its arguments are checked and its call recorded."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar, cast

from fuser.errors import ScheduleError
from fuser.ir.expr import MAX_EXTENT
from fuser.ir.printing import as_python

Method = TypeVar("Method", bound=Callable[..., Any])


def primitive(may_fail_midway: bool = False) -> Callable[[Method], Method]:
    """Record each successful call as Python. One that may fail midway is undone on error.

    The method belongs to a tensor, or to one of its loop axes.
    """

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(owner: Any, *arguments: Any, **keywords: Any) -> Any:
            tensor = getattr(owner, "tensor", owner)
            fusion, subject = tensor.fusion, as_python(tensor)
            for value in (tensor, *arguments, *keywords.values()):
                for x in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(x, type(tensor)) and fusion._by_name.get(x.name) is not x:
                        raise ScheduleError(f"{x.name} is not a tensor of this fusion.")
            if owner is not tensor:
                subject += f".axis({owner.number})"
            shown = [*map(as_python, arguments)]
            shown += [f"{name}={as_python(value)}" for name, value in keywords.items()]
            with fusion._all_or_nothing() if may_fail_midway else nullcontext():
                result = method(owner, *arguments, **keywords)
            fusion._calls.append(f"{subject}.{method.__name__}({', '.join(shown)})")
            return result

        return cast(Method, call)

    return decorate


def check_count(value: object, what: str, low: int = 1, high: int = MAX_EXTENT) -> None:
    if type(value) is not int or not low <= value <= high:
        raise ScheduleError(f"{what} must be an integer from {low} to {high}, not {value!r}.")


def check_list(value: object, what: str, kind: type, optional: bool = False) -> None:
    is_list = isinstance(value, list | tuple | range) and all(isinstance(x, kind) for x in value)
    if not is_list and not (optional and value is None):
        items = "integers" if kind is int else "tensors"
        raise ScheduleError(f"{what} must be a list of {items}, not {value!r}.")
