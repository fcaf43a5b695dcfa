"""Keeping lines of C within a page's width."""

from __future__ import annotations

import re

WIDTH = 100
# Where a line may break, and how reluctantly. Inside brackets it is more reluctant still.
_BREAKS = {",": 0, "=": 0, "+=": 0, "*=": 0, ";": 0, "?": 1, ":": 1, "&": 2, "|": 2, "||": 2}
_BREAKS |= {"<": 3, "<=": 3, ">": 3, ">=": 3, "+": 4, "-": 4, "*": 5}
_NESTING = {"(": 1, "[": 1, ")": -1, "]": -1}
_TOKEN = re.compile(r"[()\[\]]|(?:[,;]|(?<= )[-+*=?:&|<>]+) ")


def wrapped(line: str) -> list[str]:
    """The line, continued after its outermost operators where it is too long."""
    indent = len(line) - len(line.lstrip())
    lines, depth = [], 0
    while len(line) > WIDTH and "//" not in line:
        places: list[tuple[int, int, int]] = []
        for token in _TOKEN.finditer(line):
            depth += _NESTING.get(token[0], 0)
            if token[0].strip() in _BREAKS and token.end() > len(line) - len(line.lstrip()) + 8:
                if places and token.end() > WIDTH + 1:
                    break
                reluctance = 6 * depth + _BREAKS[token[0].strip()]
                if token.end() < (indent + WIDTH) // 2:  # it would leave half a line empty
                    reluctance += 4
                places.append((reluctance, -token.end(), depth))
        if not places:
            break
        _, negated, depth = min(places)
        lines.append(line[:-negated].rstrip())
        line = " " * (indent + 4 * min(max(depth, 1), 3)) + line[-negated:]
    return [*lines, line]


def bare(text: str) -> str:
    """Without parentheses around the whole."""
    depth = 0
    for place, letter in enumerate(text):
        depth += _NESTING[letter] if letter in "()" else 0
        if depth == 0:
            return text[1:-1] if place == len(text) - 1 and place else text
    return text
