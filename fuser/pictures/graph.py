"""A fusion's graph, in layers from the inputs down to the outputs.

Each tensor sits as low as its consumers allow. An edge that skips layers keeps a narrow place in
each, so it never crosses a box. Every place is then pulled towards its neighbours, many times over.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import fmean

from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.extents import describe_extent
from fuser.ir.graph.records import Graph, Node
from fuser.ir.index.expr import Expr
from fuser.pictures.canvas import (
    FAINT,
    INK,
    MARGIN,
    MEMORY_COLOURS,
    PAPER,
    RULE,
    Canvas,
    free_tensors,
    operation_of,
    shortened,
    width_of,
)

_MOST_TENSORS, _MOST_ABREAST = 80, 3
_GAP, _DROP, _SWEEPS = 14, 18, 24
_GRAVITY = 0.85  # towards the middle, or a long chain would drift sideways


@dataclass(eq=False)
class _Place:
    """A tensor's box, or without `words` a point that its edges pass through."""

    tensor: Node
    words: tuple[str, ...] = ()  # the name, the type and shape, and the operation
    width: int = 0
    height: int = 0
    x: float = 0
    above: list[_Place] = field(default_factory=list)
    below: list[_Place] = field(default_factory=list)


def draw_graph(canvas: Canvas, graph: Graph) -> None:
    tensors, symbols, free = graph.tensors, dict[Expr, str](), free_tensors(graph)
    canvas.heading(f"Fusion {shortened(graph.name)}" if graph.name else "Fusion")
    read_first = (x for t in tensors if not t.is_input for x in (*t.producers, t))
    shown = list(dict.fromkeys([*read_first, *tensors]))[:_MOST_TENSORS]
    boxes = [_box(t, t in free, symbols) for t in tensors if t in shown]
    layers = _in_layers(boxes)
    _arrange(layers)
    ends: dict[_Place, int] = {}  # where the edges that leave each place start
    for layer in layers:
        aside = max((abs(place.x - x.x) for place in layer for x in place.above), default=0)
        top = canvas.y + (_DROP + min(round(aside / 10), _DROP)) * bool(ends)
        height = max(place.height for place in layer)
        for place in layer:
            y = top + (height - place.height) // 2
            _draw_edges(canvas, place, ends, top, y)
            ends[place] = y + place.height
            if place.words:
                _draw_box(canvas, place, y, place.tensor in free)
        canvas.y = top + height
    canvas.legend(shown)
    if not free.isdisjoint(shown):
        canvas.note("A dashed tensor needs no memory and no loop.")
    meanings = (f"{s} = {shortened(describe_extent(graph, x), 60)}" for x, s in symbols.items())
    canvas.note(", ".join(meanings))
    if len(shown) < len(tensors):
        canvas.note(f"These are the first {len(shown)} of {len(tensors)} tensors.")


def _box(tensor: Node, is_free: bool, symbols: dict[Expr, str]) -> _Place:
    name, operation = shortened(tensor.name), operation_of(tensor, lambda t: t.name, 32)
    if is_free:
        words = (f"{name} = {operation.split('(')[0]}" if tensor.is_named else name,)
        return _Place(tensor, words, width_of(words[0], 11) + 16, 18)
    sizes = [
        symbols.setdefault(size, f"s{len(symbols)}") if isinstance(size, Expr) else str(size)
        for size in tensor.shape
    ]
    kind = f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(sizes)}]"
    operation += " → output" * tensor.is_output
    width = max(width_of(f"{name} {kind}"), width_of(operation, 11)) + 16
    return _Place(tensor, (name, kind, operation), width, 38)


def _in_layers(boxes: list[_Place]) -> list[list[_Place]]:
    layers: dict[int, list[_Place]] = defaultdict(list)  # counted upwards
    readers: dict[Node, dict[_Place, int]] = defaultdict(dict)
    depths: dict[Node, int] = {}
    for box in boxes:
        depths[box.tensor] = max((depths.get(p, -1) + 1 for p in box.tensor.producers), default=0)
    for box in reversed(boxes):
        mine = readers[box.tensor]
        level = max(mine.values()) + 1 if mine else -depths[box.tensor]
        while sum(bool(place.words) for place in layers[level]) >= _MOST_ABREAST:
            level += 1
        layers[level].insert(0, box)
        for producer in box.tensor.producers:
            readers[producer][box] = level
        source, last = box, min(mine.values(), default=level)
        for step in reversed(range(last, level)):
            passing = [_Place(box.tensor)] if step > last else []
            layers[step] += passing
            source.below = [reader for reader, at in mine.items() if at == step] + passing
            for target in source.below:
                target.above.append(source)
            source = source.below[-1] if passing else source
    return [layers[level] for level in sorted(layers, reverse=True)]


def _arrange(layers: list[list[_Place]]) -> None:
    """Sweep down and up to untangle the edges, then look both ways to shorten them."""
    for sweep in range(_SWEEPS):
        is_down, is_late = sweep % 2 == 0, sweep >= _SWEEPS // 4
        for layer in layers if is_down else reversed(layers):
            for place in layer:
                near = place.above * (is_down or is_late) + place.below * (not is_down or is_late)
                place.x = _GRAVITY * fmean(other.x for other in near or [place])
            layer.sort(key=lambda place: place.x)
            _spread(layer)
    _straighten(layers)
    left = min((place.x - place.width / 2 for layer in layers for place in layer), default=0)
    for place in (place for layer in layers for place in layer):
        place.x += MARGIN - left


def _spread(layer: list[_Place]) -> None:
    """Part places that overlap: the mean of pushing them all right and pushing them all left."""
    packed = [0.0, *accumulate((a.width + b.width) / 2 + _GAP for a, b in pairwise(layer))]
    slack = [place.x - least for place, least in zip(layer, packed, strict=True)]
    for number, place in enumerate(layer):
        place.x = packed[number] + (max(slack[: number + 1]) + min(slack[number:])) / 2


def _straighten(layers: list[list[_Place]]) -> None:
    """Let a long edge run straight down for as many layers as have room for it."""
    routes: dict[Node, list[tuple[list[_Place], int]]] = defaultdict(list)
    for layer in layers:
        for number, place in enumerate(layer):
            routes[place.tensor] += [] if place.words else [(layer, number)]
    for route in routes.values():
        run, low, high = list[_Place](), -math.inf, math.inf
        for layer, number in route:
            least = max((p.x + p.width / 2 + _GAP for p in layer[:number]), default=-math.inf)
            most = min((p.x - p.width / 2 - _GAP for p in layer[number + 1 :]), default=math.inf)
            if least > high or most < low:
                run, low, high = [], -math.inf, math.inf
            run, low, high = [*run, layer[number]], max(low, least), min(high, most)
            x = min(max(run[0].x, low), high)
            for place in run:
                place.x = x


def _draw_edges(canvas: Canvas, place: _Place, ends: dict[_Place, int], top: int, y: int) -> None:
    """They bend only between the layers: from `canvas.y` to `top`."""
    for number, source in enumerate(sorted(place.above, key=lambda other: other.x)):
        share = (number + 1) / (len(place.above) + 1) - 0.5
        reach = max(source.width / 2 - 12, 0)
        end = round(place.x + share * place.width)
        start = round(min(max(end, source.x - reach), source.x + reach))
        middle, level = (canvas.y + top) // 2 - 2, top - 4 * bool(place.words)
        curve = f"V{canvas.y}C{start} {middle} {end} {middle} {end} {level}V{y}"
        head = "m-3 -4l3 4l3 -4" if place.words else ""
        canvas.line(f"M{start} {ends[source]}{curve}{head}", FAINT)
        canvas.width = max(canvas.width, end)


def _draw_box(canvas: Canvas, place: _Place, y: int, is_free: bool) -> None:
    x, tensor = round(place.x - place.width / 2), place.tensor
    if is_free:
        canvas.box(x, y, place.width, place.height, PAPER, rx=9, stroke=RULE, stroke_dasharray=3)
        canvas.text(x + 8, y + 10, place.words[0], FAINT, 11)
        return
    name, kind, operation = place.words
    outline = INK if tensor.memory is MemoryType.Global else RULE
    fill = MEMORY_COLOURS[tensor.memory]
    canvas.box(x, y, place.width, place.height, fill, rx=5, stroke=outline)
    canvas.text(canvas.text(x + 8, y + 12, name, bold=True), y + 12, kind)
    canvas.text(x + 8, y + 27, operation, "#424a53", 11)
