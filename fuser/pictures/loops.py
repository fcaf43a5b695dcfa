"""The loops of a fusion as the schedule has them, with one tensor's spelled out.

Each tensor is a line, and so is each loop around the one being looked at. Other loops are chips:
after the tensor if they are its own, and on a line above if several tensors share them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import networkx

from fuser.ir.graph.axes import Axis, Merge, Part, Reversed, axis_name
from fuser.ir.graph.enums import GRID_TYPES, PERSISTENT_TYPES, THREAD_TYPES, ParallelType
from fuser.ir.graph.extents import describe_extent
from fuser.ir.graph.operations import Alias, macro_of
from fuser.ir.graph.records import Node
from fuser.ir.graph.relations import depth, shared_loops
from fuser.pictures.canvas import (
    ACCENT,
    FAINT,
    MARGIN,
    MEMORY_COLOURS,
    RULE,
    Canvas,
    free_tensors,
    operation_of,
    shortened,
)

_MOST_LINES, _MOST_LOOPS, _INDENT, _WRAP = 64, 24, 16, 780
_SERIAL, _BLOCKS, _THREADS, _INSTRUCTION = "#eaeef2", "#ffd8b5", "#bdeef5", "#ffd3eb"


class Loop(NamedTuple):
    """Named by one of the tensors that it belongs to."""

    tensor: Node
    axis: Axis


class Loops:
    """The loops around every tensor of a fusion, from the outermost in."""

    def __init__(self, focus: Node) -> None:
        self.tensors = list(dict.fromkeys([*focus.graph.tensors, focus]))
        self._same = networkx.utils.UnionFind()
        around: dict[Node, list[Loop]] = {}
        self.scope: dict[Node, int] = {}  # how many of its loops are its consumers'
        for tensor in reversed(self.tensors):
            outer: list[Loop] = []
            for consumer, use in tensor.uses() if tensor.position else ():
                shared = shared_loops(consumer, use) or []
                theirs = around.get(consumer, [])
                for axis, number in zip(tensor.axes, shared, strict=False):
                    if number is not None:
                        self._same.union(Loop(tensor, axis), Loop(consumer, consumer.axes[number]))
                if count := depth(shared):
                    last = self._same[Loop(consumer, consumer.axes[count - 1])]
                    ends = [n + 1 for n, loop in enumerate(theirs) if self._same[loop] == last]
                    theirs = theirs[: max(ends, default=0)]
                    for pair in zip(outer, theirs, strict=False):
                        self._same.union(*pair)
                    outer = max(outer, theirs, key=len)
            own = [Loop(tensor, axis) for axis in tensor.axes[tensor.position if outer else 0 :]]
            around[tensor], self.scope[tensor] = outer + own, len(outer)
        named: dict[Loop, Loop] = {}
        every = (Loop(t, axis) for t in (focus, *around) for axis in t.axes)
        for loop in sorted(every, key=lambda loop: loop.tensor.space.is_broadcast(loop.axis)):
            named.setdefault(self._same[loop], loop)
        self.around = {t: [named[self._same[x]] for x in around[t]] for t in self.tensors}
        self._kinds = {
            self._same[Loop(tensor, axis)]: kind
            for tensor in self.tensors
            for axis, kind in tensor.parallel.items()
        }

    def kind(self, loop: Loop) -> ParallelType:
        return self._kinds.get(self._same[loop], ParallelType.Serial)

    def in_order(self, tensors: Sequence[Node], level: int = 0) -> Iterator[Node]:
        """Producers first, with the body of each loop kept together."""
        bodies: dict[Loop | Node, list[Node]] = {}
        for tensor in tensors:
            loops = self.around[tensor]
            is_inside = level < min(len(loops), _MOST_LOOPS)
            bodies.setdefault(loops[level] if is_inside else tensor, []).append(tensor)
        body_of = {t: n for n, body in enumerate(bodies.values()) for t in body}
        needs = networkx.DiGraph()
        needs.add_nodes_from(range(len(bodies)))
        needs.add_edges_from(
            (body_of[p], body_of[t]) for t in tensors for p in t.producers if p in body_of
        )
        groups = networkx.condensation(needs)  # a schedule with a cycle is drawn all the same
        members, listed = networkx.get_node_attributes(groups, "members"), list(bodies.values())
        for group in networkx.lexicographical_topological_sort(groups, lambda g: min(members[g])):
            for body in (listed[number] for number in sorted(members[group])):
                yield from self.in_order(body, level + 1) if len(body) > 1 else body


def draw_loops(canvas: Canvas, loops: Loops, focus: Node) -> None:
    canvas.heading(f"The loops of {shortened(focus.name)}")
    free = free_tensors(focus.graph)
    hidden = {t for t in loops.tensors if t.is_input or t in free} - {focus}
    lines = [t for t in loops.in_order(loops.tensors) if t not in hidden]
    first = max(min(lines.index(focus) - _MOST_LINES // 2, len(lines) - _MOST_LINES), 0)
    shown = lines[first : first + _MOST_LINES]
    nest = _Nest(canvas, loops, focus)
    bodies = Counter(loop for tensor in shown for loop in loops.around[tensor])
    for tensor in shown:
        around = loops.around[tensor][:_MOST_LOOPS]
        shared = [loop for loop in around if bodies[loop] > 1 or loop in nest.spelled]
        alike = groupby(shared, lambda loop: loop if loop in nest.spelled else bodies[loop])
        groups = (list(group) for _, group in alike)
        nest.enter([g for g in groups if g[0] in nest.spelled or any(map(_repeats, g))])
        if tensor is focus and loops.scope[focus] == len(around):
            nest.mark_position()
        x, y = _draw_statement(canvas, nest.margin, tensor, tensor is focus, free)
        nest.draw_chips(x, y, around[len(shared) :])
    nest.enter([])
    canvas.legend(shown)
    if nest.has_chips:
        canvas.note("The other tensors' loops are given by extent and parallel type.")
    if len(shown) < len(lines):
        canvas.note(f"These are {len(shown)} of {len(lines)} tensors.")
    if any(len(loops.around[tensor]) > _MOST_LOOPS for tensor in shown):
        canvas.note(f"Only the outer {_MOST_LOOPS} loops of a tensor are drawn.")


class _Nest:
    """The loops that are open on the canvas. Those with one body may share a line."""

    def __init__(self, canvas: Canvas, loops: Loops, focus: Node) -> None:
        self.canvas, self.loops, self.focus = canvas, loops, focus
        self.spelled = loops.around[focus]
        self.open: list[tuple[list[Loop], int]] = []  # with the top of each body
        self.has_chips = False

    @property
    def margin(self) -> int:
        return MARGIN + len(self.open) * _INDENT

    def enter(self, groups: list[list[Loop]]) -> None:
        canvas = self.canvas
        while [group for group, _ in self.open] != groups[: len(self.open)]:
            _, top = self.open.pop()
            canvas.line(f"M{self.margin + 4} {top}V{canvas.y - 3}", RULE)
        for group in groups[len(self.open) :]:
            if group == self.spelled[self.loops.scope[self.focus] :][:1]:
                self.mark_position()
            if group[0] in self.spelled:
                self._spell(*group)
            else:
                y = canvas.next_line()
                self.draw_chips(canvas.text(self.margin, y, "for"), y, group)
            self.open.append((group, canvas.y))

    def mark_position(self) -> None:
        if self.loops.scope[self.focus]:
            name, position = shortened(self.focus.name), self.focus.position
            text = f"/ {name} is inlined here, at position {position}"
            self.canvas.text(self.margin, self.canvas.next_line(), text, ACCENT, 11)

    def draw_chips(self, x: int, y: int, loops: list[Loop]) -> None:
        for loop in filter(_repeats, loops):
            if x > _WRAP:
                x, y = self.margin + 2 * _INDENT, self.canvas.next_line()
            kind, label = self.loops.kind(loop), shortened(_extent(*loop), 32)
            label += f" {kind.name}" * (kind is not ParallelType.Serial)
            x = self.canvas.chip(x, y, label, _colour(kind), 10) - 2
            self.has_chips = True

    def _spell(self, loop: Loop) -> None:
        canvas, space, kind = self.canvas, loop.tensor.space, self.loops.kind(loop)
        y, name = canvas.next_line(), shortened(axis_name(loop.axis), 32)
        if loop.tensor is not self.focus:
            name = f"{shortened(loop.tensor.name)}.{name}"
        x = canvas.text(self.margin, y, f"for {name} < {shortened(_extent(*loop), 72)}")
        if kind is not ParallelType.Serial:
            x = canvas.chip(x, y, kind.name, _colour(kind))
        if not space.holds_data(loop.axis):
            canvas.text(x, y, "reduction" if space.reduces(loop.axis) else "broadcast", FAINT, 11)


def _draw_statement(
    canvas: Canvas, start: int, tensor: Node, is_focus: bool, free: set[Node]
) -> tuple[int, int]:
    def source(operand: Node) -> str:
        while operand in free and type(operand.operation) is Alias:
            (operand,) = operand.producers
        return shortened(operand.name)

    y = canvas.next_line()
    x = canvas.chip(start, y, shortened(tensor.name), MEMORY_COLOURS[tensor.memory], 12, is_focus)
    if is_focus:
        canvas.box(start, y - 9, x - start - 5, 18, "none", rx=4, stroke=ACCENT)
    x = canvas.text(x, y, f"= {operation_of(tensor, source, 56)}", bold=is_focus)
    notes = [
        (macro := macro_of(tensor)) and macro.name,
        tensor.stages > 1 and f"{tensor.stages} stages",
        tensor.role and f"role {shortened(tensor.role)}",
        tensor.lags and "overlapped",
        tensor.takes_turns and "in turns",
    ]
    if any(notes):
        x = canvas.text(x, y, ", ".join(note for note in notes if note), FAINT, 11)
    return x, y


def _repeats(loop: Loop) -> bool:
    space = loop.tensor.space
    return not space.is_broadcast(loop.axis) and space.extent(loop.axis).value != 1


def _extent(tensor: Node, axis: Axis) -> str:
    """A symbolic extent is written the way that the axis came about."""
    if (size := tensor.space.extent(axis).value) is not None:
        return str(size)
    match axis:
        case Part(whole, factor):
            return f"ceil({_extent(tensor, whole)} / {describe_extent(tensor.graph, factor)})"
        case Merge() | Reversed():
            return " * ".join(_extent(tensor, source) for source in axis.sources)
    return describe_extent(tensor.graph, tensor.space.extent(axis))


def _colour(kind: ParallelType) -> str:
    if kind in GRID_TYPES + PERSISTENT_TYPES:
        return _BLOCKS
    if kind in THREAD_TYPES:
        return _THREADS
    return _SERIAL if kind in (ParallelType.Serial, ParallelType.Unroll) else _INSTRUCTION
