"""The record of a call of a schedule primitive, and its spelling in Python."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from fuser.ir.graph.axes import Axis


@dataclass(frozen=True)
class Named:
    """A tensor, in any copy of its graph."""

    name: str


@dataclass(frozen=True)
class Call:
    tensor: str
    primitive: str
    arguments: tuple[tuple[str, Any], ...]  # each with its keyword, or "" if given by position
    result: str | None  # the tensor that it returned
    axes_before: tuple[Axis, ...]
    axes_after: tuple[Axis, ...]

    def method(self, spell: Callable[[Any], str]) -> str:
        """What follows the tensor, such as `.split(0, 8)`."""
        texts = [f"{key}={spell(x)}" if key else spell(x) for key, x in self.arguments]
        if self.primitive == "parallelize":  # a method of the axis
            return f".axis({self.arguments[0][1] % len(self.axes_before)}).parallelize({texts[1]})"
        return f".{self.primitive}({', '.join(texts)})"

    def __str__(self) -> str:
        return spelled(Named(self.tensor)) + self.method(spelled)


def spelled(value: Any, spell_part: Callable[[Any], str] | None = None) -> str:
    """As an expression, where `fusion` and fuser's public names are known."""
    spell = spell_part or spelled
    if isinstance(value, Named):
        return f"fusion[{value.name!r}]"
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, list):
        return f"[{', '.join(map(spell, value))}]"
    if not dataclasses.is_dataclass(value):
        return repr(value)
    parts = []
    for field in dataclasses.fields(value):
        if (part := getattr(value, field.name)) != field.default:
            keyword = "" if field.default is dataclasses.MISSING else f"{field.name}="
            parts.append(keyword + spell(part))
    return f"{type(value).__name__}({', '.join(parts)})"
