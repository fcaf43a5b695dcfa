"""What a notebook shows for a fusion and for a tensor: SVG, drawn from the IR as it stands.

Nothing is checked here, so a schedule can be looked at after every call, even one that will be
refused when it is compiled.
"""

from __future__ import annotations

from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.records import Graph, Node
from fuser.pictures.canvas import Canvas
from fuser.pictures.graph import draw_graph
from fuser.pictures.layouts import draw_banks, draw_threads
from fuser.pictures.loops import Loops, draw_loops


def fusion_picture(graph: Graph) -> str:
    canvas = Canvas()
    draw_graph(canvas, graph)
    return canvas.svg()


def tensor_picture(tensor: Node) -> str:
    canvas, loops = Canvas(), Loops(tensor)
    draw_loops(canvas, loops, tensor)
    if tensor.fragment:
        draw_threads(canvas, tensor, tensor.fragment)
    if tensor.memory is MemoryType.Shared:
        draw_banks(canvas, loops, tensor)
    return canvas.svg()
