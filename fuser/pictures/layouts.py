"""Which thread holds each element of an MMA's tile, and which bank each element of a shared one.

Both evaluate the index expressions that the lowering uses. Neighbours in a row that stay together
share a cell, as in the figures of the PTX manual.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy

from fuser.arch.mma import mma_of
from fuser.errors import ScheduleError
from fuser.ir.graph import storage
from fuser.ir.graph.axes import Axis, axis_name, complement
from fuser.ir.graph.enums import THREAD_TYPES
from fuser.ir.graph.extents import describe_extent
from fuser.ir.graph.layouts import Fragment
from fuser.ir.graph.records import Node
from fuser.ir.index.digits import row_major
from fuser.ir.index.expr import ZERO, expr, variable
from fuser.ir.primitives.fragments import lane_axes
from fuser.pictures.canvas import FAINT, MARGIN, Canvas, shortened, width_of
from fuser.pictures.loops import Loop, Loops

_HUES = ("#ffc9c9", "#ffd8a8", "#fff3a3", "#c0eb9a", "#a8ecdc", "#b5dcff", "#d0c4ff", "#f6c6f0")
_ROW = 18
_BANKS, _WORD, _PIECE = 32, 4, 16  # a bank serves a word of 4 bytes; a thread moves 16 at most
_EXAMPLE_EXTENT = 64


class _Cell(NamedTuple):
    label: str
    detail: str
    hue: int


def draw_threads(canvas: Canvas, tensor: Node, fragment: Fragment) -> None:
    space, axes, kinds = tensor.space, list(fragment.axes), tensor.parallel
    is_held = not mma_of(fragment.macro).sums_in_tensor_memory or "k" not in fragment.tile
    if not is_held:
        axes, kinds = lane_axes({name: fragment.tile[name] for name in "mn"}, fragment.macro)
    title = f"{'holds' if is_held else 'reads'} each element of {fragment.macro.name}'s tile"
    canvas.heading(f"The thread that {title}")
    down, across = sorted(fragment.tile, key=lambda x: not space.holds_data(fragment.tile[x]))[:2]

    sizes = {axis: space.extent(axis).constant for axis in axes}
    names = {axis: variable(f"axis{n}", size) for n, (axis, size) in enumerate(sizes.items())}
    known = {axis: name.expr for axis, name in names.items()}
    threads = [axis for kind in THREAD_TYPES[::-1] for axis in axes if kinds.get(axis) is kind]
    own = [axis for axis in axes if axis not in threads and space.holds_data(axis)]
    values = space.values(known)
    wanted = [
        values[axis] if space.holds_data(axis) else ZERO
        for axis in (fragment.tile[down], fragment.tile[across])
    ] + [
        row_major([known[axis] for axis in group], [space.extent(axis) for axis in group])
        for group in (threads, own)
    ]
    grids: Any = numpy.indices(list(sizes.values())).reshape(len(sizes), -1)
    every = {name.name: grid for name, grid in zip(names.values(), grids, strict=True)}
    found = [(value.evaluate(every) + 0 * grids[0]).tolist() for value in wanted]
    holders: dict[tuple[int, int], set[int]] = defaultdict(set)
    element = {}
    for row, column, thread, number in zip(*found, strict=True):
        holders[row, column].add(thread)
        element[row, column] = number
    rows, columns = max(found[0]) + 1, max(found[1]) + 1
    step = math.gcd(columns, *(c for c in range(1, columns) if holders[0, c] != holders[0, c - 1]))

    def cell(row: int, column: int) -> _Cell:
        first, *others = sorted(holders[row, column])
        label = f"T{first}" + (f",{others[0]}" if len(others) == 1 else "…" * bool(others))
        return _Cell(
            label, _span(element[row, column], element[row, column + step - 1]), first // 4
        )

    cells = [[cell(r, c) for c in range(0, columns, step)[:8]] for r in range(min(rows, 32))]
    _draw_grid(canvas, cells, step, (down, across), (rows, columns))
    canvas.note("The small numbers count each thread's own elements.")
    if not is_held:
        canvas.note("The sums are in tensor memory, of which each warp can read a quarter.")


def draw_banks(canvas: Canvas, loops: Loops, tensor: Node) -> None:
    canvas.heading(f"The banks that hold {shortened(tensor.name)} in shared memory")
    graph = tensor.graph
    symbols = {symbol: graph.limits.get(symbol, _EXAMPLE_EXTENT) for symbol in graph.symbols}
    example = {symbol: expr(size) for symbol, size in symbols.items()}
    dimensions = (replace(d, extent=d.extent.substitute(example)) for d in tensor.space.dimensions)
    space = replace(tensor.space, dimensions=tuple(dimensions))
    kinds = [loops.kind(Loop(tensor, axis)) for axis in tensor.axes]
    fixed = storage.fixed_axes(tensor, kinds, tensor.position)
    stored = list(filter(space.holds_data, storage.shared_axes(tensor, fixed)))
    extents = [storage.covered_extent(tensor, space, term) for term in stored]
    sizes = [max(extent.substitute(example).constant, 1) for extent in extents]
    itemsize = storage.storage_types(loops.tensors)[tensor].itemsize

    rows, columns = math.prod(sizes[:-1]), math.prod(sizes[-1:])
    row, column = variable("row", rows).expr, variable("column", columns).expr
    digits = [row // math.prod(sizes[n + 1 : -1]) % size for n, size in enumerate(sizes[:-1])]
    known = dict.fromkeys([*fixed, *tensor.absent], ZERO)
    known |= dict.fromkeys(complement(known, len(space.dimensions)), ZERO)
    index = space.index(known | dict(zip(stored, [*digits, column], strict=False)))
    try:
        digits = storage.stored_digits(tensor, space, stored, index)
        panel = storage.panel_width(tensor, sizes, itemsize)
    except ScheduleError as error:
        canvas.note(shortened(str(error), 300))
        return
    room = storage.padded(tensor, sizes, itemsize)
    offset = storage.tile_offsets(digits, [*map(expr, room)], panel, itemsize)[0] * itemsize
    addresses = [
        [offset.substitute(example).evaluate({"row": r, "column": c}) for c in range(columns)[:128]]
        for r in range(min(rows, 16))
    ]
    breaks = (c for a in addresses for c in range(1, len(a)) if a[c] != a[c - 1] + itemsize)
    step = math.gcd(_PIECE // itemsize, columns, *breaks)

    def cell(address: int) -> _Cell:
        first, last = (x // _WORD % _BANKS for x in (address, address + step * itemsize - 1))
        return _Cell(_span(first, last), "", first // 4)

    cells = [[cell(address) for address in line[::step][:32]] for line in addresses]
    labels = "*".join(map(_label, stored[:-1])), "".join(map(_label, stored[-1:]))
    _draw_grid(canvas, cells, step, labels, (rows, columns))
    if step * itemsize == _PIECE and rows >= 8:
        passes = max(Counter(line[0].label for line in cells[:8]).values())
        verdict = f"{passes}-way bank conflicts" if passes > 1 else "no bank conflicts"
        canvas.note(f"Reading the first cell of 8 rows at once, as ldmatrix does, has {verdict}.")
    used = frozenset().union(*(tensor.space.extent(term).variables for term in stored))
    for symbol, size in symbols.items():
        if symbol in used:
            canvas.note(f"Drawn for {shortened(describe_extent(graph, symbol.expr))} = {size}.")


def _draw_grid(
    canvas: Canvas,
    cells: Sequence[Sequence[_Cell]],
    step: int,
    labels: tuple[str, str],
    shape: tuple[int, int],
) -> None:
    """The top left corner of a tile of this shape. A cell is `step` columns wide."""
    every = [cell for line in cells for cell in line]
    label_width = max(width_of(cell.label, 11) for cell in every)
    width = label_width + max(width_of(f" {c.detail}", 9) * bool(c.detail) for c in every) + 10
    heads = [_span(n * step, n * step + step - 1) for n in range(len(cells[0]))]
    width = max(width, width_of(heads[-1], 11) + 8)
    corner = f"{labels[0]} \\ {labels[1]}" if labels[0] else labels[1] or " "
    y = canvas.next_line(_ROW)
    left = canvas.text(MARGIN, y, corner, FAINT, 11)
    for number in range(len(cells[0])):
        canvas.text(left + number * width + 4, y, heads[number], FAINT, 11)
    for row, line in enumerate(cells):
        y = canvas.next_line(_ROW)
        canvas.text(left - width_of(f"{row} ", 11), y, str(row), FAINT, 11)
        for number, (label, detail, hue) in enumerate(line):
            x = left + number * width
            canvas.box(x, y - _ROW // 2, width - 1, _ROW - 1, _HUES[hue % len(_HUES)])
            canvas.text(x + 4, y, label, size=11)
            if detail:
                canvas.text(x + label_width + 9, y, detail, "#424a53", 9)
    canvas.y += 6
    if (drawn := (len(cells), len(cells[0]) * step)) != shape:
        canvas.note("These are the first {} x {} of {} x {} elements.".format(*drawn, *shape))


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


def _label(axis: Axis) -> str:
    return shortened(axis_name(axis), 16)
