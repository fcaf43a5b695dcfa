"""Ratios as bars about the line where fuser and its peer tie, for a terminal or as SVG.

The axis is logarithmic, so twice as slow is as long a bar as twice as fast. A few rows get a bar
each. Of many, each group gets one, at its geometric mean, with a mark for each row.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from fuser.benchmark.results import Figures, Result
from fuser.benchmark.rows import GROUPS, group_of

_MOST_BARS = 16
_TICKS = [1, *(tick for factor in (1.25, 1.5, 2, 3, 5, 10, 100) for tick in (factor, 1 / factor))]


@dataclass(frozen=True)
class _Bar:
    name: str  # of a row or a group
    results: Sequence[Result]  # each with a peer

    @property
    def ratios(self) -> list[float]:
        return [result.ratio for result in self.results if result.ratio]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)

    @property
    def peers(self) -> str:
        return ", ".join(sorted({result.fastest_peer for result in self.results}))

    @property
    def spread(self) -> str:
        return f"{min(self.ratios):.2f} to {max(self.ratios):.2f}" if len(self.ratios) > 1 else ""


def _bars(rows: Mapping[str, Result]) -> list[_Bar]:
    rated = {name: result for name, result in rows.items() if result.ratio}
    members: dict[str, list[Result]] = {}
    for name, result in rated.items():
        members.setdefault(name if len(rated) <= _MOST_BARS else group_of(name), []).append(result)
    return [_Bar(name, results) for name, results in members.items()]


class _Axis:
    """Places ratios between `left` and `right`, always with room on both sides of 1."""

    def __init__(self, bars: Sequence[_Bar], left: float, right: float) -> None:
        ratios = [0.8, 1.25, *(ratio for bar in bars for ratio in bar.ratios)]
        self.least, self.greatest = min(ratios) / 1.05, max(ratios) * 1.05
        self.left = left
        self.scale = (right - left) / math.log(self.greatest / self.least)

    def place(self, ratio: float) -> float:
        return self.left + self.scale * math.log(ratio / self.least)

    def ticks(self, gap: float) -> dict[str, float]:
        """The label and place of those that are at least `gap` apart."""
        places: dict[str, float] = {}
        for tick in _TICKS:
            has_room = all(abs(self.place(tick) - other) >= gap for other in places.values())
            if self.least <= tick <= self.greatest and has_room:
                places[f"{round(tick, 2):g}"] = self.place(tick)
        return places


def text(rows: Mapping[str, Result], columns: int) -> str:
    """For a terminal of that width. It is empty if no row has a peer."""
    if not (bars := _bars(rows)):
        return ""
    tails = [f"{bar.mean:.2f}x {bar.peers}  {bar.spread}".rstrip() for bar in bars]
    margin = max(len(bar.name) for bar in bars) + 1
    width = min(max(columns - margin - max(map(len, tails)) - 2, 21), 61)
    axis = _Axis(bars, 0, width - 1)
    tie = round(axis.place(1))

    def cell(ratio: float) -> int:
        """Never on the wrong side of the line, nor under it unless the ratio reads 1.00."""
        steps = round(axis.place(ratio) - axis.place(1))
        side = (round(ratio, 2) > 1) - (round(ratio, 2) < 1)
        return min(max(tie + (steps or side), 0), width - 1)

    lines = []
    for bar, tail in zip(bars, tails, strict=True):
        cells = dict.fromkeys(map(cell, bar.ratios), "·")
        start, end = sorted([tie, cell(bar.mean)])
        cells |= dict.fromkeys(range(start, end + 1), "█" if bar.mean > 1 else "▒") | {tie: "│"}
        lines.append(
            f"{bar.name:{margin}}{''.join(cells.get(x, ' ') for x in range(width))} {tail}"
        )
    scale = ""
    for label, place in sorted(axis.ticks(gap=5).items(), key=lambda tick: tick[1]):
        scale = scale.ljust(margin + round(place) - len(label) // 2) + label
    return "\n".join([*lines, scale, "slower │ faster".rjust(margin + tie + 8), ""])


_WIDTH, _TOP, _PITCH = 840, 92, 38
_STYLE = """
svg { font: 13px system-ui, "Segoe UI", Helvetica, Arial, sans-serif }
text { fill: #1f2328 }  .faint { fill: #59636e; font-size: 11.5px }  .bold { font-weight: 600 }
.middle { text-anchor: middle }  .end { text-anchor: end }
.card { fill: #fff; stroke: #d1d9e0 }  .grid { stroke: #e4e8ec }  .tie { stroke: #1f2328 }
.win { fill: #2f81f7 }  .loss { fill: #e8690b }
rect.win, rect.loss { fill-opacity: 0.5 }  circle { stroke: #fff; stroke-width: 0.8 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc }  .faint { fill: #9198a1 }  .card { fill: #0d1117; stroke: #3d444d }
  .grid { stroke: #262c36 }  .tie { stroke: #f0f6fc }  circle { stroke: #0d1117 }
}
"""


def svg(figures: Figures) -> str:
    """On a background of its own, so that it reads on any page."""
    bars = _bars(figures.rows)
    axis, bottom = _Axis(bars, 270, 690), _TOP + _PITCH * len(bars)
    tie, height = axis.place(1), bottom + 56
    root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    root.attrib |= {"width": f"{_WIDTH}", "viewBox": f"0 0 {_WIDTH} {height}"}

    def add(tag: str, look: str = "", words: str | None = None, **places: float) -> None:
        attributes = {name: f"{round(value, 1):g}" for name, value in places.items()}
        attributes |= {"class": look} if look else {}
        ElementTree.SubElement(root, tag, attributes).text = words

    title = f"{figures.executor}: fuser against the fastest peer"
    add("title", words=title)
    add("style", words=_STYLE)
    add("rect", "card", x=0.5, y=0.5, width=_WIDTH - 1, height=height - 1, rx=6)
    add("text", "bold", title, x=20, y=30)
    add("text", "faint", figures.setting, x=20, y=48)
    add("text", "loss bold end", "← slower", x=tie - 8, y=_TOP - 10)
    add("text", "win bold", "faster →", x=tie + 8, y=_TOP - 10)
    for label, x in axis.ticks(gap=34).items():
        add("line", "grid", x1=x, x2=x, y1=_TOP, y2=bottom)
        add("text", "faint middle", label, x=x, y=bottom + 16)
    for number, bar in enumerate(bars):
        y, end = _TOP + _PITCH * (number + 0.5), axis.place(bar.mean)
        count = f"{len(bar.ratios)} rows " if len(bar.ratios) > 1 else ""
        add("text", "", GROUPS.get(bar.name, bar.name), x=20, y=y - 2)
        add("text", "faint", f"{count}against {bar.peers}", x=20, y=y + 12)
        add("line", "grid", x1=axis.left, x2=axis.place(axis.greatest), y1=y, y2=y)
        add("rect", _side(bar.mean), x=min(tie, end), y=y - 12, width=abs(end - tie), height=24)
        for rank, ratio in enumerate(bar.ratios):
            stagger = ((rank + 0.5) / len(bar.ratios) - 0.5) * 22  # so that equal marks all show
            add("circle", _side(ratio), cx=axis.place(ratio), cy=y + stagger, r=3.2)
        add("text", f"{_side(round(bar.mean, 2))} bold end", f"{bar.mean:.2f}", x=736, y=y + 4)
        add("text", "faint", bar.spread, x=746, y=y + 4)
    add("line", "tie", x1=tie, x2=tie, y1=_TOP - 22, y2=bottom)
    legend = "The peer's time over fuser's, on a logarithmic axis."
    if any(len(bar.ratios) > 1 for bar in bars):
        legend += " A dot is one row, and a bar their geometric mean."
    if figures.failures:
        legend += f" Rows that failed: {figures.failures}."
    add("text", "faint", legend, x=20, y=bottom + 40)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def _side(ratio: float) -> str:
    return "win" if ratio >= 1 else "loss"
