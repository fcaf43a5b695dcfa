"""`type` and `isinstance` that give, for a stand-in, the answers of what it stands for.

No object can answer `type` for itself, and torch's C++ would take for a tensor whatever passed
`isinstance`. So while a function is traced, its module has these two among its globals.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from fuser.language.handles import Tensor

Namespace = dict[str, Any]

_class_of: ContextVar[Callable[[Any], type]] = ContextVar("class_of", default=type)
_lock = threading.Lock()
_traces: Counter[int] = Counter()  # that are under way in each namespace, by its id


def _isinstance(value: Any, kinds: Any, /) -> bool:
    if isinstance(value, kinds):
        return True
    if _class_of.get() is not type and type(value) is Tensor and issubclass(torch.Tensor, kinds):
        return True  # whatever its own class is, to ask for which would cost each call a step
    kind = _class_of.get()(value)
    return kind is not type(value) and issubclass(kind, kinds)


class _AsType(type):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        kind = _class_of.get()(*arguments) if len(arguments) == 1 else type(*arguments, **keywords)
        return cls if kind is type else kind

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type)


SHADOWS = {"isinstance": _isinstance, "type": _AsType("type", (type,), {})}


@contextmanager
def classes_by(class_of: Callable[[Any], type]) -> Iterator[Callable[[Namespace], None]]:
    """Gives a function that shadows the two in a namespace, until the block ends."""
    namespaces: list[Namespace] = []

    def shadow(namespace: Namespace) -> None:
        with _lock:
            namespaces.append(namespace)
            _traces[id(namespace)] += 1
            for name, ours in SHADOWS.items():
                namespace.setdefault(name, ours)

    token = _class_of.set(class_of)
    try:
        yield shadow
    finally:
        _class_of.reset(token)
        with _lock:
            for namespace in namespaces:
                _traces[id(namespace)] -= 1
                for name, ours in SHADOWS.items():
                    if not _traces[id(namespace)] and namespace.get(name) is ours:
                        del namespace[name]
