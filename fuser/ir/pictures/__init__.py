"""What a notebook shows for a fusion and for a tensor: SVG, drawn from the IR as it stands.

Nothing is checked here, so a schedule can be looked at after every call, even one that will be
refused when it is compiled.
"""

from __future__ import annotations

from fuser.ir.enums import MemoryType
from fuser.ir.fusion import Fusion
from fuser.ir.pictures.canvas import Canvas
from fuser.ir.pictures.graph import draw_graph
from fuser.ir.pictures.layouts import draw_banks, draw_threads
from fuser.ir.pictures.loops import Loops, draw_loops
from fuser.ir.tensor import Tensor


def fusion_picture(fusion: Fusion) -> str:
    canvas = Canvas()
    draw_graph(canvas, fusion)
    return canvas.svg()


def tensor_picture(tensor: Tensor) -> str:
    canvas, loops = Canvas(), Loops(tensor)
    draw_loops(canvas, loops, tensor)
    if tensor._fragment:
        draw_threads(canvas, tensor, tensor._fragment)
    if tensor._memory is MemoryType.Shared:
        draw_banks(canvas, loops, tensor)
    return canvas.svg()
