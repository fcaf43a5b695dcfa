"""Adding a tile to a table in global memory, with as few atomic additions as its indices allow.

Elements whose positions are provably equal are summed first: within a thread, and then between the
lanes of a warp. On the diagonals of an MMA's fragment that leaves about one addition in four.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, reduce

import torch

from fuser.codegen.analysis import functions
from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Loop
from fuser.codegen.analysis.storage import in_range
from fuser.codegen.call_kinds import AddAt
from fuser.codegen.kernel_ir import (
    Address,
    Apply,
    Body,
    Constant,
    For,
    Index,
    Value,
    condition,
    select,
)
from fuser.codegen.traversal import substitute
from fuser.errors import ScheduleError
from fuser.ir.graph.axes import Digits, Gap
from fuser.ir.graph.enums import ParallelType
from fuser.ir.graph.operations import Scatter
from fuser.ir.graph.records import Node
from fuser.ir.index.conditions import all_of
from fuser.ir.index.expr import ONE, ZERO, Expr, Var, expr, less

_MOST_ELEMENTS = 128  # of one thread, that are compared with each other
_LANES = 32

_DEFINITION = """\
// The lanes among `takers` add the value of the lane that is so far ahead of them.
template <class T> INLINE T add_lane(T x, int ahead, u32 takers, int lane) {
  const T other = __shfl_down_sync(~0u, x, ahead);
  return takers >> lane & 1 ? x + other : x;
}

INLINE void add_at(bool is_inside, float* table, long long offset, float x) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p red.global.add.f32 [%0], %1; }"
               :: "l"(table + offset), "f"(x), "r"(u32(is_inside & (x != 0))));
}

INLINE void add_at(bool is_inside, long long* table, long long offset, long long x) {
  if (is_inside && x != 0) atomicAdd((u64*)table + offset, (u64)x);
}"""


def scatter_statement(elements: Elements, tensor: Node, runs: Expr) -> tuple[list[Loop], Body]:
    """The loops around it, and the additions of all that a thread holds within those."""
    operation, nest = tensor.operation, elements.nests.of[tensor]
    assert isinstance(operation, Scatter)
    if tensor.consumers:
        raise ScheduleError(
            f"{tensor.name} is complete only after the kernel, so none may read it."
        )
    exists = all_of(
        [runs, in_range(elements.arguments.space(tensor), nest.index, range(tensor.ndim))]
    )
    value = functions.convert(elements.operand(tensor, operation.uses[0], nest.index), tensor.dtype)
    exists = all_of([exists, *_first_copies(elements, tensor)])
    value = select(exists, value, Constant(0, tensor.dtype))
    positions = tuple(elements.operand(tensor, use, nest.index) for use in operation.positions)

    outer = _loops_to_keep(elements, tensor)
    inner = [(loop.variable, loop.extent.constant) for loop in nest.loops[outer:] if loop.variable]
    groups: dict[tuple[Value, ...], list[Value]] = {}
    for numbers in itertools.product(*(range(count) for _, count in inner)):
        at = {variable: expr(number) for (variable, _), number in zip(inner, numbers, strict=True)}
        own = tuple(substitute(position, at) for position in positions)
        groups.setdefault(own, []).append(substitute(value, at))
    additions = tuple(_addition(elements, tensor, *group) for group in groups.items())
    once = elements.arguments.names.loop(2)  # as an unrolled nest, it gets a copy without tests
    return nest.loops[:outer], (For(once, ZERO, ONE, additions, unroll=True),)


def _first_copies(elements: Elements, tensor: Node) -> Iterator[Expr]:
    """A fragment may hold an element several times. A store can repeat itself, but a sum cannot."""
    nest, space = elements.nests.of[tensor], elements.arguments.space(tensor)
    for number, axis in enumerate(tensor.axes):
        value = nest.loop(number).value
        for digit in reversed(axis.digits) if isinstance(axis, Digits) else ():
            if isinstance(digit, Gap):
                yield less(value % digit.size, 1)
            value //= space.extent(digit)


def _loops_to_keep(elements: Elements, tensor: Node) -> int:
    """Those that it shares with its operands, and those that are too long to write out."""
    nests, loops = elements.nests, elements.nests.of[tensor].loops
    others = (nest for other, nest in nests.of.items() if other not in elements.residence.free)
    shared = {loop for nest in others if nest is not nests.of[tensor] for loop in nest.loops}
    for place in reversed(range(len(loops))):
        counts = [loop.extent.value or math.inf for loop in loops[place:] if loop.variable]
        if loops[place].variable and (loops[place] in shared or math.prod(counts) > _MOST_ELEMENTS):
            return place + 1
    return 0


def _addition(
    elements: Elements, tensor: Node, positions: Sequence[Value], values: Sequence[Value]
) -> AddAt:
    operation, table = tensor.operation, elements.arguments.globals[tensor]
    assert isinstance(operation, Scatter)
    value = reduce(lambda a, b: Apply("({} + {})", (a, b), tensor.dtype), values)
    extents = [elements.formula(use.tensor, ()) for use in operation.extents]
    formulas = tuple(x.value for x in positions if isinstance(x, Index))
    tests: list[Value] = []
    lane = elements.nests.hardware[ParallelType.TIDx]
    has_lanes = elements.nests.sizes[ParallelType.TIDx] == expr(_LANES)
    if has_lanes and len(formulas) == len(positions) and isinstance(variable := lane.atom, Var):
        places = (tuple(x.substitute({variable: expr(n)}) for x in formulas) for n in range(_LANES))
        numbers: dict[object, int] = {}
        steps, holders = _shuffles(tuple(numbers.setdefault(x, len(numbers)) for x in places))
        for ahead, takers in steps:
            value = Apply(
                f"add_lane({{}}, {ahead}, {takers:#x}u, {{}})", (value, Index(lane)), value.dtype
            )
        tests += (
            [Apply(f"({holders:#x}u >> {{}} & 1)", (Index(lane),), torch.bool)] if steps else []
        )
    known, offset = ZERO, list[Value]()
    for position, extent, stride in zip(positions, extents, table.strides, strict=True):
        if isinstance(position, Index):
            tests.append(
                condition(all_of([less(-1, position.value), less(position.value, extent)]))
            )
            known += position.value * stride
        else:
            tests.append(Apply("(u64({}) < u64({}))", (position, Index(extent)), torch.bool))
            offset.append(Apply("(u64({}) * {})", (position, Index(stride)), torch.int64))
    # Behind a 64-bit term the number joins the address. Else each element's sum keeps a register.
    parts = (
        (known - known.constant, expr(known.constant)) if offset and known.constant else (known,)
    )
    offset += [Index(x, torch.int64 if elements.arguments.is_wide else torch.int32) for x in parts]
    arguments = (
        Apply(" & ".join("{}" for _ in tests), tuple(tests), torch.bool),
        Address(table.buffer, ZERO),
        Apply(" + ".join("{}" for _ in offset), tuple(offset), torch.int64),
        value,
    )
    return AddAt("add_at", arguments, definition=_DEFINITION)


@cache
def _shuffles(places: tuple[int, ...]) -> tuple[list[tuple[int, int]], int]:
    """Each step's distance and the lanes that take a value in it, and the lanes that are left."""
    holders, steps = list(range(_LANES)), []
    while pairs := [
        (a, b) for a, b in itertools.combinations(holders, 2) if places[a] == places[b]
    ]:
        ((ahead, _),) = Counter(b - a for a, b in pairs).most_common(1)
        takers = 0
        for a, b in pairs:
            if b - a == ahead and a in holders:
                takers |= 1 << a
                holders.remove(b)
        steps.append((ahead, takers))
    return steps, sum(1 << lane for lane in holders)
