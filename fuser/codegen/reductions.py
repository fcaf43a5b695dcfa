"""The statements of a reduction: its start, each thread's part, and combining the parts.

Every thread ends up with the combined result. Digits of the thread index that lie within a warp
are combined by shuffles, the others through shared memory, and blocks through a workspace, in a
fixed order, by whichever block arrives last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fuser.codegen import functions
from fuser.codegen.elements import Elements
from fuser.codegen.kernel_ir import (
    Address,
    Apply,
    Body,
    Buffer,
    Call,
    Constant,
    Declare,
    If,
    Index,
    Landed,
    Load,
    Store,
    Value,
    guard,
    repeat,
    select,
    warp_vote,
)
from fuser.codegen.nests import Loop, Nests
from fuser.codegen.padding import Padding, reduced_dims
from fuser.codegen.storage import TileHome, flat_digits, in_range, thread_number
from fuser.errors import ScheduleError
from fuser.ir.axes import Axis
from fuser.ir.enums import GRID_TYPES, PERSISTENT_TYPES, THREAD_TYPES, MemoryType, ParallelType
from fuser.ir.expr import ONE, ZERO, Expr, Var, all_of, guards_in, less, product_of
from fuser.ir.operations import Carried, Reduce, Use
from fuser.ir.storage import row_major
from fuser.ir.tensor import Tensor

_LOADS_IN_FLIGHT = 16  # of other blocks' parts, so that the last does not wait for each in turn
_WORTH_A_VOTE = 16  # registers to rescale, from which a branch is cheaper than multiplying by 1


def _home(elements: Elements, tensor: Tensor) -> TileHome:
    home = elements.homes[tensor]
    if not isinstance(home, TileHome) or tensor._memory is MemoryType.Shared or tensor._stages > 1:
        raise ScheduleError(
            f"{tensor.name} accumulates, so it must be Local and have one stage. Use cache_after "
            "for a copy elsewhere."
        )
    return home


def _start_value(value: float, dtype: torch.dtype) -> Value:
    if not dtype.is_floating_point and value:
        value = 0 if dtype is torch.bool else torch.iinfo(dtype).min
    return Constant(value if dtype.is_floating_point else int(value), dtype)


def _combine(tensor: Tensor, a: Value, b: Value) -> Value:
    assert isinstance(tensor._operation, Reduce)
    function = "maximum" if tensor._operation.function == "max" else "add"
    return functions.apply(function, [a, b], a.dtype, a.dtype)


def _slot(elements: Elements, home: TileHome) -> Var:
    return elements.arguments.names.variable(f"{home.buffer.name}slot", home.size)


def fill(elements: Elements, tensor: Tensor, value: float) -> Body:
    home = _home(elements, tensor)
    slot, buffer = _slot(elements, home), home.buffer
    start = Store(buffer, home.base + slot.expr, _start_value(value, buffer.dtype))
    return repeat(slot, start, unroll=False)


def accumulate(elements: Elements, padding: Padding, tensor: Tensor) -> Body:
    operation, nest = tensor._operation, elements.nests.of[tensor]
    assert isinstance(operation, Reduce)
    space, place = elements.arguments.space(tensor), _home(elements, tensor).place(nest.index)
    dtype = place.buffer.dtype
    terms = [
        functions.convert(elements.operand(tensor, u, nest.index), dtype) for u in operation.terms
    ]
    term = terms[0] if len(terms) == 1 else functions.apply("mul", terms, dtype, dtype)
    unpadded = [
        dim
        for dim in reduced_dims(tensor)
        if tensor._absent
        or any(padding.of_operand(use, dim) != operation.identity for use in operation.terms)
    ]
    identity = _start_value(operation.identity, dtype)
    term = select(in_range(space, nest.index, unpadded), term, identity)
    update = Store(
        place.buffer, place.offset, _combine(tensor, Load(place.buffer, place.offset), term)
    )
    return guard(all_of([nest.guard, place.valid, counts_once(elements.nests, tensor)]), update)


def counts_once(nests: Nests, tensor: Tensor) -> Expr:
    """False on a serial loop's further visits to one element, along a broadcast."""
    nest, space = nests.of[tensor], tensor._space
    parallel = nests.variables_of(*THREAD_TYPES, *GRID_TYPES)
    inner = frozenset(x.variable for x in nest.loops[nest.scope :] if x.variable)
    repeats = [
        value
        for term, value in nest.values.items()
        if space.is_broadcast(term) and value.variables & inner and not value.variables & parallel
    ]
    return all_of(less(value, 1) for value in repeats)


def _sweep(
    elements: Elements, tensor: Tensor, outer: Sequence[Loop]
) -> tuple[list[Var], tuple[Expr, ...], Expr]:
    """Fresh loops that visit once each element that a thread has within the outer loops."""
    nest, space = elements.nests.of[tensor], elements.arguments.space(tensor)
    known: dict[Axis, Expr] = dict(nest.known)
    fresh: list[Var] = []
    for number, axis in enumerate(tensor._axes):
        if axis in known and (loop := nest.loop(number)).variable and loop not in outer:
            del known[axis]
            for digit in flat_digits([axis]):
                known[digit] = ZERO
                if space.holds_data(digit):
                    name = f"{elements.homes[tensor].buffer.name}j{len(fresh)}"
                    fresh.append(elements.arguments.names.variable(name, space.extent(digit)))
                    known[digit] = fresh[-1].expr
    values = space.values(known)
    return fresh, space.index(known), guards_in(v for t, v in values.items() if space.holds_data(t))


def _over(variables: Sequence[Var], body: Body) -> Body:
    for variable in reversed(variables):
        body = repeat(variable, *body, unroll=False)
    return body


def carry(elements: Elements, tensor: Tensor, steps: Sequence[Loop]) -> Body:
    assert isinstance(tensor._operation, Carried)
    variables, index, valid = _sweep(elements, tensor, steps)
    place = _home(elements, tensor).place(index)
    following = tensor.fusion[tensor._operation.next]
    if steps[-1] not in elements.nests.of[following].loops:
        raise ScheduleError(f"{tensor} and {following} must be inlined into one rolling loop.")
    store = Store(place.buffer, place.offset, elements.read(following, index, tensor))
    return _over(variables, guard(all_of([valid, place.valid]), store))


def rescale(elements: Elements, tensor: Tensor, use: Use, steps: Sequence[Loop]) -> Body:
    variables, index, valid = _sweep(elements, tensor, steps)
    place = _home(elements, tensor).place(index)
    factors = [Load(place.buffer, place.offset), elements.operand(tensor, use, index)]
    product = functions.apply("mul", factors, torch.float32, torch.float32)
    store = Store(place.buffer, place.offset, product)
    body = _over(variables, guard(all_of([valid, place.valid]), store))
    factor = elements.homes[use.tensor].buffer
    can_vote = (
        factor.memory is MemoryType.Local and factor.size <= 8 and not elements.nests.threads % 32
    )
    if can_vote and place.buffer.size >= _WORTH_A_VOTE:
        return (If(warp_vote(factor, "!= 1.0f"), body),)
    return body


def _reduced_thread_digits(nests: Nests, tensor: Tensor) -> list[tuple[int, int]]:
    """The stride in the thread number and the extent of each digit that is reduced."""
    nest, space, found = nests.of[tensor], nests.arguments.space(tensor), []
    for number, axis in enumerate(tensor._axes):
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


def across_threads(elements: Elements, tensor: Tensor) -> Body:
    nests, names = elements.nests, elements.arguments.names
    digits = _reduced_thread_digits(nests, tensor)
    if not digits:
        return ()
    home = _home(elements, tensor)
    slot, buffer = _slot(elements, home), home.buffer
    offset = home.base + slot.expr
    mine, body, far = Load(buffer, offset), list[Store](), []
    for stride, extent in digits:
        while not nests.threads % 32 and not extent % 2 and stride in (1, 2, 4, 8, 16):
            other = Apply(f"shuffle_xor({{}}, {stride})", (mine,), buffer.dtype)
            body.append(Store(buffer, offset, _combine(tensor, mine, other)))
            stride, extent = 2 * stride, extent // 2
        far += [(stride, extent)] if extent > 1 else []
    if not far:
        return repeat(slot, *body, unroll=False)
    parts = Buffer(
        names.fresh(f"{buffer.name}parts"), buffer.dtype, MemoryType.Shared, nests.threads
    )
    thread = peer = thread_number(nests)
    peers = [names.variable(f"{buffer.name}peer", extent) for _, extent in far]
    for (stride, extent), other_digit in zip(far, peers, strict=True):
        peer += (other_digit.expr - thread // stride % extent) * stride
    assert isinstance(tensor._operation, Reduce)
    return repeat(
        slot,
        *body,
        Store(parts, thread, mine),
        Store(buffer, offset, _start_value(tensor._operation.identity, buffer.dtype)),
        *_over(peers, (Store(buffer, offset, _combine(tensor, mine, Load(parts, peer))),)),
        unroll=False,
    )


@dataclass(frozen=True)
class GridSum:
    """A reduction across blocks. Only the last block of each group has its result."""

    tensor: Tensor
    kinds: tuple[ParallelType, ...]
    is_last: Value

    def feeds(self, output: Tensor) -> bool:
        return output in self.tensor.fusion._live.descendants(self.tensor)


def across_blocks(elements: Elements, tensor: Tensor) -> tuple[Body, GridSum | None]:
    nests, arguments, nest = elements.nests, elements.arguments, elements.nests.of[tensor]
    summed = [
        nest.loop(n).kind for n, axis in enumerate(tensor._axes) if tensor._space.reduces(axis)
    ]
    if any(kind in PERSISTENT_TYPES for kind in summed):
        raise ScheduleError(f"{tensor} cannot reduce over a persistent axis. Bind it to BIDx.")
    kinds = tuple(kind for kind in GRID_TYPES if kind in summed and nests.sizes[kind] != ONE)
    if not kinds:
        return (), None
    _check_readers_follow(nests, tensor, kinds)
    home = _home(elements, tensor)
    slot, buffer = _slot(elements, home), home.buffer
    outer = [(x.value, x.extent) for x in nest.loops[: nest.scope] if x.variable]
    outer += [(nests.hardware[k], nests.sizes[k]) for k in GRID_TYPES if k not in kinds]
    group = row_major([value for value, _ in outer], [extent for _, extent in outer])
    groups, members = product_of(e for _, e in outer), product_of(nests.sizes[k] for k in kinds)
    member = row_major([nests.hardware[k] for k in kinds], [nests.sizes[k] for k in kinds])
    size = groups * members * home.size * nests.threads
    parts = arguments.workspace(f"{buffer.name}blocks", buffer.dtype, size)
    arrivals = arguments.workspace(f"{buffer.name}arrivals", torch.int32, groups, zeroed=True)
    verdict = Buffer(
        arguments.names.fresh(f"{buffer.name}verdict"), torch.bool, MemoryType.Shared, 1
    )
    is_last = Buffer(
        arguments.names.fresh(f"{buffer.name}is_last"), torch.bool, MemoryType.Local, 1
    )
    together = math.gcd(members.value or 1, _LOADS_IN_FLIGHT)
    batch = arguments.names.variable(f"{buffer.name}peers", members // together)
    peer, thread = arguments.names.variable(f"{buffer.name}peer", together), thread_number(nests)

    def part(of: Expr) -> Expr:
        return ((group * members + of) * home.size + slot.expr) * nests.threads + thread

    offset = home.base + slot.expr
    mine = Load(buffer, offset)
    other = Address(parts, part(batch.expr * together + peer.expr))
    theirs = Apply("load_fresh({})", (other,), buffer.dtype)
    count = (Address(arrivals, group), Index(members))
    assert isinstance(tensor._operation, Reduce)
    total = repeat(slot, Store(buffer, offset, _combine(tensor, mine, theirs)), unroll=False)
    total = repeat(peer, *total, unroll=(home.size.value or math.inf) <= _LOADS_IN_FLIGHT)
    body = (
        *repeat(slot, Store(parts, part(member), mine), unroll=False),
        Call("__threadfence"),
        Landed(),
        *guard(
            less(thread, 1), Store(verdict, ZERO, Apply("arrives_last({}, {})", count, torch.bool))
        ),
        Declare(is_last),
        Store(is_last, ZERO, Load(verdict, ZERO)),
        *fill(elements, tensor, tensor._operation.identity),
        If(Load(is_last, ZERO), (Call("__threadfence"), *repeat(batch, *total, unroll=False))),
    )
    return body, GridSum(tensor, kinds, Load(is_last, ZERO))


def _check_readers_follow(nests: Nests, tensor: Tensor, kinds: Sequence[ParallelType]) -> None:
    nest = nests.of[tensor]
    outer = {loop for loop in nest.loops[: nest.scope] if loop.variable}
    for reader in sorted(tensor.fusion._live.descendants(tensor), key=lambda t: t.name):
        theirs = nests.of[reader]
        spread = [theirs.loop(n).kind in kinds for n in range(len(reader._axes))]
        sums_blocks = any(
            theirs.loop(n).kind in GRID_TYPES and reader._space.reduces(axis)
            for n, axis in enumerate(reader._axes)
        )
        if any(spread) or sums_blocks or not outer <= {*theirs.loops}:
            raise ScheduleError(
                f"Only the last block to arrive has the sum {tensor.name}, so {reader} cannot be "
                "spread over those blocks, summed over blocks again, or leave its loops."
            )
