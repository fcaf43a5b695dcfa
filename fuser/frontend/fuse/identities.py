"""What stand-ins would answer wrongly, and no shadow can mend: `is` of containers, and `match`."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from fuser.errors import DefinitionError
from fuser.frontend.fuse.stand_ins import Float

_CONTAINERS = (tuple, list, dict)
_OUTER = "one that it reads from outside"
_OF_TENSORS = ("Tensor", "Parameter")
_OF_NUMBERS = ("int", "float", "Number", "Complex", "Real", "Rational", "Integral")


def refuse_twins(given: Iterable[tuple[str, Any]], outer: Iterable[Any]) -> None:
    """A container is copied each time it is met, so two that are alike may have been one."""
    copies = [(name, each) for name, value in given for each in _containers_in(value)]
    originals = [(_OUTER, x) for x in outer if isinstance(x, _CONTAINERS)]
    pairs = itertools.chain(itertools.combinations(copies, 2), itertools.product(copies, originals))
    for (name, a), (other, b) in pairs:
        if a is not b and _are_alike(a, b, is_outer=other is _OUTER):
            raise DefinitionError(
                f"A fused function uses `is`, and cannot tell whether a {type(a).__name__} in "
                f"{name} is {other}, which is like it. Test that outside, and pass the answer."
            )


def _containers_in(value: Any) -> Iterator[Any]:
    if issubclass(type(value), _CONTAINERS):
        yield value
        for item in _items(value):
            yield from _containers_in(item)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _are_alike(a: Any, b: Any, is_outer: bool) -> bool:
    """`a` is a stand-in. An outer `b` is a true value, for which any tensor or object may stand."""
    if issubclass(type(a), _CONTAINERS):
        is_same_kind = isinstance(b, type(a)) and len(a) == len(b)
        return is_same_kind and all(
            _are_alike(*pair, is_outer) for pair in zip(_items(a), _items(b), strict=True)
        )
    if type(a) in (Float, float):
        return type(b) in (Float, float)
    if type(a) in (int, bool, str, type(None)):
        return type(a) is type(b) and a == b
    return a is b or is_outer


def check_patterns(classes: Iterable[tuple[str, Any]], has_open_numbers: bool) -> None:
    """Each class comes with its name, or is only named. A refusal has the numbers fixed."""
    for name, kind in classes:
        is_known = isinstance(kind, type)
        is_tensor = issubclass(kind, torch.Tensor) if is_known else name in _OF_TENSORS
        is_number = issubclass(kind, numbers.Number) if is_known else name in _OF_NUMBERS
        if is_tensor or (is_number and has_open_numbers):
            raise DefinitionError(f"A fused function cannot use `case {name}()`. Use isinstance.")
