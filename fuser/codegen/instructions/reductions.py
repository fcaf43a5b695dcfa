"""The statements of a reduction: its start, each thread's part, and combining the threads' parts.

Every thread ends up with the combined result. Digits of the thread index that lie within a warp
are combined by shuffles, and the others through shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import reduce

import torch

from fuser.codegen.analysis import functions
from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Loop, Nests
from fuser.codegen.analysis.padding import Padding, reduced_dims
from fuser.codegen.analysis.storage import TileHome, flat_digits, in_range, thread_number
from fuser.codegen.kernel_ir import (
    Apply,
    Body,
    Buffer,
    Constant,
    If,
    Load,
    Store,
    Value,
    guard,
    select,
    warp_vote,
)
from fuser.codegen.traversal import repeat, substitute
from fuser.errors import ScheduleError
from fuser.ir.graph.axes import Axis
from fuser.ir.graph.dtypes import FLOAT4_PAIR
from fuser.ir.graph.enums import GRID_TYPES, THREAD_TYPES, MemoryType, ParallelType
from fuser.ir.graph.operations import Reduce, macro_of
from fuser.ir.graph.records import Node, Use
from fuser.ir.index.conditions import all_of, guards_in
from fuser.ir.index.expr import ZERO, Expr, Var, less, product_of

_WORTH_A_VOTE = 16  # registers to rescale, from which a branch is cheaper than multiplying by 1
_MOST_UNROLLED_PEERS = 4
_EXCHANGED_WORDS = 4096  # for all the reductions of a kernel
_MOST_UNROLLED_PARTS = 128  # but all of a thread's, if they are so few


def accumulator_of(elements: Elements, tensor: Node) -> TileHome:
    home = elements.homes[tensor]
    if not isinstance(home, TileHome) or tensor.memory is MemoryType.Shared or tensor.stages > 1:
        raise ScheduleError(
            f"{tensor.name} accumulates, so it must be Local and have one stage. Use cache_after "
            "for a copy elsewhere."
        )
    return home


def start_value(value: float, dtype: torch.dtype) -> Value:
    if not dtype.is_floating_point and value:
        value = 0 if dtype is torch.bool else torch.iinfo(dtype).min
    return Constant(value if dtype.is_floating_point else int(value), dtype)


def combine(tensor: Node, a: Value, b: Value) -> Value:
    assert isinstance(tensor.operation, Reduce)
    function = "maximum" if tensor.operation.function == "max" else "add"
    return functions.apply(function, [a, b], a.dtype, a.dtype)


def multiplied(factors: Iterable[Value]) -> Value:
    return reduce(lambda a, b: functions.apply("mul", [a, b], a.dtype, a.dtype), factors)


def each_slot(elements: Elements, home: TileHome) -> Var:
    return elements.arguments.names.loop(home.size)


def fill(elements: Elements, tensor: Node, value: float) -> Body:
    home = accumulator_of(elements, tensor)
    slot, buffer = each_slot(elements, home), home.buffer
    start = Store(buffer, home.base + slot.expr, start_value(value, buffer.dtype))
    return repeat(slot, start, unroll=False)


def accumulate(elements: Elements, padding: Padding, tensor: Node) -> Body:
    operation, nest = tensor.operation, elements.nests.of[tensor]
    assert isinstance(operation, Reduce)
    space, place = (
        elements.arguments.space(tensor),
        accumulator_of(elements, tensor).place(nest.index),
    )
    dtype = place.buffer.dtype
    uses = *operation.terms, *operation.scales
    factors = [elements.operand(tensor, use, nest.index) for use in uses]
    if factors[0].dtype is FLOAT4_PAIR:
        factors[:2] = [Apply("multiply_float4_pairs({}, {})", tuple(factors[:2]), dtype)]
    term = multiplied(functions.convert(factor, dtype) for factor in factors)
    unpadded = [
        dim
        for dim in reduced_dims(tensor)
        if tensor.absent
        or any(padding.of_operand(use, dim) != operation.identity for use in operation.terms)
    ]
    identity = start_value(operation.identity, dtype)
    term = select(in_range(space, nest.index, unpadded), term, identity)
    update = Store(
        place.buffer, place.offset, combine(tensor, Load(place.buffer, place.offset), term)
    )
    return guard(all_of([nest.guard, place.valid, counts_once(elements.nests, tensor)]), update)


def counts_once(nests: Nests, tensor: Node) -> Expr:
    """False on a serial loop's further visits to one element, along a broadcast."""
    nest, space = nests.of[tensor], tensor.space
    parallel = nests.variables_of(*THREAD_TYPES, *GRID_TYPES)
    inner = frozenset(x.variable for x in nest.loops[nest.scope :] if x.variable)
    repeats = [
        value
        for term, value in nest.values.items()
        if space.is_broadcast(term) and value.variables & inner and not value.variables & parallel
    ]
    return all_of(less(value, 1) for value in repeats)


def sweep(
    elements: Elements, tensor: Node, outer: Sequence[Loop]
) -> tuple[list[Var], tuple[Expr, ...], Expr]:
    """Fresh loops that visit once each element that a thread has within the outer loops."""
    nest, space = elements.nests.of[tensor], elements.arguments.space(tensor)
    known: dict[Axis, Expr] = dict(nest.known)
    fresh: list[Var] = []
    for number, axis in enumerate(tensor.axes):
        if axis in known and (loop := nest.loop(number)).variable and loop not in outer:
            del known[axis]
            for digit in flat_digits([axis]):
                known[digit] = ZERO
                if space.holds_data(digit):
                    fresh.append(elements.arguments.names.loop(space.extent(digit)))
                    known[digit] = fresh[-1].expr
    values = space.values(known)
    return fresh, space.index(known), guards_in(v for t, v in values.items() if space.holds_data(t))


def over(variables: Sequence[Var], body: Body) -> Body:
    for variable in reversed(variables):
        body = repeat(variable, *body, unroll=False)
    return body


def carry(elements: Elements, tensor: Node, steps: Sequence[Loop]) -> Body:
    following = tensor.successor
    assert following is not None
    variables, index, valid = sweep(elements, tensor, steps)
    place = accumulator_of(elements, tensor).place(index)
    if steps[-1] not in elements.nests.of[following].loops:
        raise ScheduleError(f"{tensor} and {following} must be inlined into one rolling loop.")
    store = Store(place.buffer, place.offset, elements.read(following, index, tensor))
    return over(variables, guard(all_of([valid, place.valid]), store))


def start(elements: Elements, tensor: Node, use: Use, scope: Sequence[Loop]) -> Body:
    """The compiler keeps both in the same registers, if nothing else reads the operand."""
    is_shared_out = any(x.kind in THREAD_TYPES + GRID_TYPES for x in elements.nests.summing(tensor))
    if is_shared_out or tensor.memory is not MemoryType.Local:
        raise ScheduleError(
            f"{tensor.name} starts from {use.tensor.name}, so each of its sums must stay in one "
            "thread's registers."
        )
    variables, index, valid = sweep(elements, tensor, scope)
    place = accumulator_of(elements, tensor).place(index)
    store = Store(place.buffer, place.offset, elements.operand(tensor, use, index))
    return over(variables, guard(all_of([valid, place.valid]), store))


def rescale(elements: Elements, tensor: Node, use: Use, steps: Sequence[Loop]) -> Body:
    variables, index, valid = sweep(elements, tensor, steps)
    place = accumulator_of(elements, tensor).place(index)
    factors = [Load(place.buffer, place.offset), elements.operand(tensor, use, index)]
    product = functions.apply("mul", factors, torch.float32, torch.float32)
    store = Store(place.buffer, place.offset, product)
    body = over(variables, guard(all_of([valid, place.valid]), store))
    factor = elements.homes[use.tensor].buffer
    can_vote = (
        factor.memory is MemoryType.Local and factor.size <= 8 and not elements.nests.threads % 32
    )
    if can_vote and place.buffer.size >= _WORTH_A_VOTE:
        return (If(warp_vote(factor, "!= 1.0f"), body, remark="Usually every factor is 1."),)
    return body


def walks_down_rows(elements: Elements) -> bool:
    """Whether threads add to several sums each in a long loop, and no tensor core helps.

    Left to choose, ptxas saves registers in such a kernel, and has only two loads in flight.
    """
    sums = [t for t in elements.nests.tensors if isinstance(t.operation, Reduce)]
    return not any(map(macro_of, sums)) and any(
        accumulator_of(elements, tensor).size.high > 1
        and any(
            x.variable and x.kind is ParallelType.Serial for x in elements.nests.summing(tensor)
        )
        for tensor in sums
    )


def reduced_thread_digits(nests: Nests, tensor: Node) -> list[tuple[int, int]]:
    """The stride in the thread number and the extent of each digit that is reduced."""
    nest, space, found = nests.of[tensor], nests.arguments.space(tensor), []
    for number, axis in enumerate(tensor.axes):
        if (kind := nest.loop(number).kind) in THREAD_TYPES and space.reduces(axis):
            stride = product_of(
                nests.sizes[k] for k in THREAD_TYPES[: THREAD_TYPES.index(kind)]
            ).constant
            digits = flat_digits([axis])
            for digit in reversed(digits):
                extent = (space.extent(digit) if len(digits) > 1 else nests.sizes[kind]).constant
                found += [(stride, extent)] if space.reduces(digit) and extent > 1 else []
                stride *= extent
    return found


def _slots_at_once(nests: Nests) -> int:
    """That each thread may pass through shared memory together, where no tiles need it."""
    sums = [tensor for tensor in nests.tensors if isinstance(tensor.operation, Reduce)]
    room = 0 if any(map(macro_of, sums)) else _EXCHANGED_WORDS // (nests.threads * len(sums))
    return 1 << max(room.bit_length() - 1, 0)


def across_threads(elements: Elements, tensor: Node) -> Body:
    nests, names = elements.nests, elements.arguments.names
    digits = reduced_thread_digits(nests, tensor)
    if not digits:
        return ()
    home = accumulator_of(elements, tensor)
    slot, buffer = each_slot(elements, home), home.buffer
    offset = home.base + slot.expr
    mine, shuffles, far = Load(buffer, offset), list[Store](), []
    agreeing = 1  # neighbouring lanes, once they have shuffled
    for stride, extent in digits:
        while not nests.threads % 32 and not extent % 2 and stride in (1, 2, 4, 8, 16):
            other = Apply(f"shuffle_xor({{}}, {stride})", (mine,), buffer.dtype)
            shuffles.append(Store(buffer, offset, combine(tensor, mine, other)))
            agreeing *= 2 if stride == agreeing else 1
            stride, extent = 2 * stride, extent // 2
        far += [(stride, extent)] if extent > 1 else []
    if not far:
        return repeat(slot, *shuffles, unroll=False)

    width = math.gcd(home.size.value or 1, agreeing)  # slots that lie side by side
    together = max(width, math.gcd(home.size.value or 1, _slots_at_once(nests)))  # under a barrier
    rounds, member = names.loop(home.size // together), names.loop(together)
    size = nests.threads // agreeing * together
    parts = Buffer(names.fresh(buffer.name, "parts"), buffer.dtype, MemoryType.Shared, size)
    thread = peer = thread_number(nests)
    peers = [names.loop(extent, "peer") for _, extent in far]
    for (stride, extent), other_digit in zip(far, peers, strict=True):
        peer += (other_digit.expr - thread // stride % extent) * stride
    start_of_slot = member.expr // width * (size // together * width) + member.expr % width
    own, theirs = (x // agreeing * width + start_of_slot for x in (thread, peer))
    assert isinstance(tensor.operation, Reduce)
    publish = guard(less(thread % agreeing, 1), Store(parts, own, mine))
    gather: Body = (Store(buffer, offset, combine(tensor, mine, Load(parts, theirs))),)
    are_few = home.size.high * math.prod(extent for _, extent in far) <= _MOST_UNROLLED_PARTS
    for variable in reversed(peers):
        unroll = are_few or variable.limit.constant <= _MOST_UNROLLED_PEERS
        gather = repeat(variable, *gather, unroll=unroll)
    start = Store(buffer, offset, start_value(tensor.operation.identity, buffer.dtype))
    at = {slot: rounds.expr * together + member.expr}
    phases = tuple(shuffles), publish, (start, *gather)
    body = (x for phase in phases if phase for x in repeat(member, *substitute(phase, at)))
    return repeat(rounds, *body, unroll=False)
