"""device.cuh, of which a kernel's source gets only the paragraphs that it needs."""

from __future__ import annotations

import re
from functools import cache
from importlib import resources

_DEFINED = re.compile(r"^(?:#define |using |struct (?:\S+\) )?|.*INLINE \w+ )(\w+)", re.MULTILINE)


@cache
def helpers() -> dict[str, str]:
    """The paragraphs, by the name that each defines."""
    _, *paragraphs = (resources.files(__package__) / "device.cuh").read_text().strip().split("\n\n")
    return {_DEFINED.findall(text)[0]: text for text in paragraphs}


def words_of(code: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", re.sub("//.*", "", code)))


def with_helpers(code: str) -> str:
    needed, chosen = words_of(code), list[str]()
    for name, text in reversed(helpers().items()):
        if name in needed:
            chosen.insert(0, text)
            needed |= words_of(text)
    return "\n\n".join([*chosen, code])
