"""An SVG that grows downwards.

It has its own background, so it reads the same on a dark page, and no style sheet, which GitHub
would strip. The font is monospaced, so the width of a text follows from its length.
"""

from __future__ import annotations

import html
import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterable

from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.operations import Alias
from fuser.ir.graph.printing import describe_operation
from fuser.ir.graph.records import Graph, Node

MARGIN, LINE = 14, 22
INK, FAINT, RULE, PAPER, ACCENT = "#1f2328", "#656d76", "#afb8c1", "#fff", "#cf222e"
MEMORY_COLOURS = {
    MemoryType.Global: "#cfe3ff",
    MemoryType.Shared: "#c9f0d0",
    MemoryType.Local: "#fff0bf",
    MemoryType.Tensor: "#ebd7ff",
}
_FONT, _SIZE, _ADVANCE = "Menlo,Consolas,DejaVu Sans Mono,monospace", 12, 0.605


def free_tensors(graph: Graph) -> set[Node]:
    """Those drawn lightly or not at all: views, broadcasts and formulas of the index."""
    aliases = {t for t in graph.by_name.values() if isinstance(t.operation, Alias)}
    return {t for t in aliases | formulas_of(graph) if t.memory is MemoryType.Local}


def shortened(text: str, most: int = 28) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def operation_of(tensor: Node, name_of: Callable[[Node], str], most: int) -> str:
    """With dots for the operands if their names would not fit."""
    for text in (describe_operation(tensor, name_of), describe_operation(tensor, lambda _: "·")):
        text = re.sub(r"(?<= )(-?\d+\.\d{3})\d+(?=[,)])", r"\1…", text.removesuffix("()"))
        if len(text) <= most:
            break
    return shortened(text, most)


def width_of(text: str, size: int = _SIZE) -> int:
    columns = sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
    return round(columns * size * _ADVANCE)


class Canvas:
    def __init__(self) -> None:
        self.y, self.width = MARGIN, 0
        self.elements: list[str] = []
        self._headings: list[str] = []

    def box(self, x: int, y: int, width: int, height: int, fill: str, **more: object) -> None:
        self.width = max(self.width, x + width)
        self._add("rect", x=x, y=y, width=width, height=height, fill=fill, **more)

    def line(self, path: str, stroke: str, **more: object) -> None:
        self._add("path", d=path, fill="none", stroke=stroke, **more)

    def text(
        self, x: int, y: int, text: str, colour: str = INK, size: int = _SIZE, bold: bool = False
    ) -> int:
        """Write on the line whose middle is at y. Returns where the next word would begin."""
        self.width = max(self.width, x + width_of(text, size))
        style = {"fill": colour != INK and colour, "font_size": size != _SIZE and size}
        style["font_weight"] = bold and "bold"
        style = {name: value for name, value in style.items() if value}
        self._add("text", text, x=x, y=y + size // 3, **style)
        return x + width_of(text + " ", size)

    def chip(self, x: int, y: int, text: str, fill: str, size: int = 11, bold: bool = False) -> int:
        """A word on a coloured ground."""
        width = width_of(text, size) + 10
        self.box(x, y - 9, width, 18, fill, rx=4)
        self.text(x + 5, y, text, size=size, bold=bold)
        return x + width + 5

    def next_line(self, height: int = LINE) -> int:
        """Take a line, and return its middle."""
        self.y += height
        return self.y - height // 2

    def heading(self, text: str) -> None:
        self.y += 14 * bool(self._headings)
        self._headings.append(text)
        self.text(MARGIN, self.next_line(), text, size=13, bold=True)
        self.y += 4

    def note(self, text: str) -> None:
        for line in textwrap.wrap(text, max(72, self.width // width_of("x", 11) - 4)):
            self.text(MARGIN, self.next_line(16), line, FAINT, 11)

    def legend(self, tensors: Iterable[Node]) -> None:
        used = {tensor.memory for tensor in tensors}
        self.y += 8
        y = self.next_line()
        x = self.text(MARGIN, y, "Memory:" if used else "No tensors yet.", FAINT, 11)
        for memory in filter(used.__contains__, MEMORY_COLOURS):
            x = self.chip(x, y, memory.name, MEMORY_COLOURS[memory])

    def svg(self) -> str:
        width, height = self.width + MARGIN, self.y + MARGIN
        return (
            f"<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' "
            f"viewBox='0 0 {width} {height}' font-family='{_FONT}' font-size='{_SIZE}' "
            f"fill='{INK}' role='img' aria-label='{_escaped('. '.join(self._headings))}'>"
            f"<rect x='.5' y='.5' width='{width - 1}' height='{height - 1}' rx='6' "
            f"fill='{PAPER}' stroke='#d0d7de'/>{''.join(self.elements)}</svg>"
        )

    def _add(self, tag: str, text: str = "", /, **attributes: object) -> None:
        listed = "".join(f" {name.replace('_', '-')}='{x}'" for name, x in attributes.items())
        ending = f">{_escaped(text)}</{tag}>" if text else "/>"
        self.elements.append(f"<{tag}{listed}{ending}")


def _escaped(text: str) -> str:
    return html.escape("".join(c if c.isprintable() else "?" for c in text))  # XML has no \0
