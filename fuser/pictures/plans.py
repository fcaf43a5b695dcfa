"""A plan's kernels one after another, each as long as it is expected to take."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.ir.graph.enums import MemoryType
from fuser.pictures.canvas import MARGIN, MEMORY_COLOURS, RULE, Canvas, shortened

_WIDTH = 640
_MOST_KERNELS = 40


def plan_picture(heading: str, kernels: Sequence[tuple[str, float, list[str]]]) -> str:
    """Each kernel has a name, a time and some notes."""
    canvas, start = Canvas(), 0.0
    canvas.heading(heading)
    total = sum(us for _, us, _ in kernels) or 1.0
    for name, us, notes in kernels[:_MOST_KERNELS]:
        canvas.text(MARGIN, canvas.next_line(), shortened(name, 60), bold=True)
        y = canvas.next_line(12) - 4
        canvas.box(MARGIN, y, _WIDTH, 8, "none", stroke=RULE)
        left, width = (round(_WIDTH * share / total) for share in (start, us))
        canvas.box(MARGIN + left, y, max(width, 1), 8, MEMORY_COLOURS[MemoryType.Global])
        start += us
        for note in notes:
            canvas.note(note)
    if len(kernels) > _MOST_KERNELS:
        canvas.note(f"And {len(kernels) - _MOST_KERNELS} more.")
    return canvas.svg()
