"""Holding the compilers back, in steps whose tiles leave few registers.

A *sweep* is an unrolled loop over a tile's fragments. Left alone, the compilers start on all its
fragments at once, and each element's guarded load or condition waits in a register:

    for i < 8:                  load(0)
        load(i)                 for i < 8:
        work(i)         ->          keep_apart(), unless i is 0
                                    load(i + 1); work(i)
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from fuser.codegen.analysis.nests import Nests
from fuser.codegen.call_kinds import MultiplyExactly
from fuser.codegen.kernel_ir import (
    Apply,
    Body,
    Buffer,
    Call,
    Declare,
    For,
    If,
    Index,
    Load,
    Queue,
    Select,
    Statement,
    Store,
    guard,
)
from fuser.codegen.passes.roles import main_registers
from fuser.codegen.passes.tidying import tidy
from fuser.codegen.traversal import (
    calls,
    declared,
    integers_in,
    map_children,
    map_statements,
    reads,
    substitute,
    variables,
    walk,
    writes,
)
from fuser.ir.graph.enums import MemoryType, ParallelType
from fuser.ir.graph.functions import FUNCTIONS
from fuser.ir.index.conditions import all_of, equal
from fuser.ir.index.data import Fetch
from fuser.ir.index.expr import ZERO, Expr, less

_BESIDE_TILES = 24  # registers for addresses, counts and rows' values
_CHOICES_OF_A_REGISTER = 2  # in a step, for each spare one
_CHOICES_OF_A_FRAGMENT = 16  # a sweep with fewer is not worth its branches
_SPECIALS = 16  # of a fragment; ptxas starts a longer chain of them for the whole tile at once
_FOR_A_FETCH = 2  # registers, as each has an address of its own
_FETCHES_AT_ONCE = 16  # with fewer, a sweep would wait for memory more often
_MOST_FOR_SHARING = 192  # registers of tiles, beside which a helper may have more
_LARGE_FACTOR, _LARGE_TILE = 32, 128  # registers


def sums_of(body: Body) -> list[Buffer]:
    return writes(tuple(call for call in calls(body) if call.queue is Queue.Wgmma))


def tile_registers(loop: For) -> int:
    """Those of the sums, and of all that one step leaves for the next."""
    brief = {part.buffer for part in walk(loop) if isinstance(part, Declare)}
    carried = {x for x in writes(loop) if x.memory is MemoryType.Local} - brief
    return sum(x.bytes // 4 for x in carried.union(sums_of(loop.body)))


def is_roomy(body: Body) -> bool:
    """Whether every step leaves registers to spare. One of three products or more leaves none."""
    steps = filter(_is_step, walk(body))
    return all(len(sums_of(x.body)) <= 2 and tile_registers(x) <= _MOST_FOR_SHARING for x in steps)


def has_many_conditions(step: For, nests: Nests) -> bool:
    """A lone product bears more, as its sums give up their registers along the sweep."""
    if not _is_step(step):
        return False
    bearable = _CHOICES_OF_A_REGISTER + (1 if len(sums_of(step.body)) == 1 else 0)
    return _count(step.body, _choices) > bearable * max(_spare_registers(step, nests), 0)


def restrain_sweeps(body: Body, nests: Nests) -> Body:
    """A sweep's variable also finds its copy in a first step that stands before the loop."""
    loading, choosing = set(), set()
    for step in filter(_is_step, walk(body)):
        sweeps, room = list(_sweeps(step.body)), _spare_registers(step, nests) - _BESIDE_TILES
        loading |= {x.variable for x in sweeps if _guarded_loads(x) > max(room, 0)}
        if len(sums_of(step.body)) > 1:
            choosing |= {x.variable for x in sweeps if _count(x.body, _specials) > _SPECIALS}
        if has_many_conditions(step, nests):
            long = (x for x in sweeps if _count(x.body, _choices) > _CHOICES_OF_A_FRAGMENT)
            choosing |= {x.variable for x in long}

    def restrained(sweep: Statement) -> Body | Statement:
        if not isinstance(sweep, For) or sweep.variable not in loading | choosing or calls(sweep):
            return sweep
        if sweep.variable in choosing and (parted := _parted(sweep)):
            return parted
        return _in_order(sweep) if _guarded_loads(sweep) else sweep

    return map_statements(body, restrained) if loading or choosing else body


def part_fetches(body: Body, nests: Nests) -> Body:
    """Part the sweeps that read more of a mask or a table than there are registers for."""
    crowded = {
        sweep.variable
        for step in filter(_is_step, walk(body))
        for sweep in _sweeps(step.body)
        if len(_fetches(sweep)) * _FOR_A_FETCH > _spare_registers(step, nests)
    }

    def parted(sweep: Statement) -> Statement:
        if not isinstance(sweep, For) or sweep.variable not in crowded or calls(sweep):
            return sweep
        if (count := len(_fetches(sweep))) <= _FETCHES_AT_ONCE:
            return sweep
        trip = sweep.variable.expr
        together = max(sweep.stop.constant * _FETCHES_AT_ONCE // count, 1)
        is_between = all_of([less(0, trip), equal(trip % together, ZERO)])
        return replace(sweep, body=(*guard(is_between, Call("keep_apart")), *sweep.body))

    return map_statements(body, parted) if crowded else body


def part_wide_loads(body: Body, nests: Nests) -> Body:
    """Under stream-K, ptxas would start all of an epilogue's loads at once, and spill for them."""

    def parted(loop: Statement) -> Statement:
        if not (isinstance(loop, For) and loop.unroll and calls(loop)):
            return loop
        loads = (x for x in walk(loop.body) if isinstance(x, Store) and _is_loaded(x))
        caches = {x.buffer for x in loads}.intersection(declared(loop.body))
        if sum(x.bytes // 4 for x in caches) * loop.stop.constant <= spare:
            return loop
        is_halfway = equal(loop.variable.expr, loop.stop // 2)
        return replace(loop, body=(*guard(is_halfway, Call("keep_apart")), *loop.body))

    if not (nests.persistent and nests.persistent.kind is ParallelType.StreamK):
        return body
    spare = main_registers(nests) - sum(x.bytes // 4 for x in sums_of(body))
    return map_statements(body, parted)


def part_patches(body: Body) -> Body:
    """ptxas would start on all patches of a large tile that was made of the sums, and spill."""

    def parted(loop: Statement) -> Statement:
        if not (isinstance(loop, For) and loop.unroll):
            return loop
        stores = any(isinstance(x, Call) and x.queue is Queue.TmaStore for x in walk(loop))
        kept = (x for x in reads(loop) if x.memory is MemoryType.Local and x not in sums)
        if not (stores and any(x.bytes // 4 >= _LARGE_TILE for x in kept)):
            return loop
        return replace(loop, body=(*_between_trips(loop), *loop.body))

    # What a step adds to, as it does with the sums of runs, is no tile that was made of them.
    sums = {*sums_of(body), *writes(tuple(filter(_is_step, walk(body))))}
    return map_statements(body, parted) if sums else body


def part_exact_products(body: Body) -> Body:
    """ptxas would make the pieces of all of a large factor in registers before it used any."""

    def parted(loop: Statement) -> Statement:
        if not (isinstance(loop, For) and loop.unroll):
            return loop
        products = tuple(call for call in calls(loop) if isinstance(call, MultiplyExactly))
        along = {x.buffer for x in walk(products) if _is_read_along(x, loop)}
        is_over_depth = along.isdisjoint(writes(products))
        if is_over_depth and any(x.size >= _LARGE_FACTOR for x in along - set(writes(loop))):
            return replace(loop, body=(*_between_trips(loop), *loop.body))
        return loop

    is_exact = any(isinstance(call, MultiplyExactly) for call in calls(body))
    return map_statements(body, parted) if is_exact else body


def _is_read_along(value: object, loop: For) -> bool:
    return isinstance(value, Load) and loop.variable in variables(value)


def _between_trips(loop: For) -> Body:
    return guard(less(0, loop.variable.expr), Call("keep_apart"))


def _fetches(sweep: For) -> set[Expr]:
    """The different places from which its trips read integers or booleans."""
    atoms = (atom for whole in integers_in(sweep) for atom in whole.atoms())
    places = {x.offset for x in atoms if isinstance(x, Fetch) and sweep.variable in x.variables}
    for loop in (x for x in walk(sweep) if isinstance(x, For) and x.unroll):
        trips = [{loop.variable: ZERO + trip} for trip in range(loop.stop.constant)]
        places = {place.substitute(trip) for place in places for trip in trips}
    return places


def _is_step(loop: object) -> bool:
    """Whether it is an innermost loop of wgmmas."""
    if not isinstance(loop, For) or loop.unroll or not sums_of(loop.body):
        return False
    return all(x.unroll or not sums_of(x.body) for x in walk(loop.body) if isinstance(x, For))


def _spare_registers(step: For, nests: Nests) -> int:
    return main_registers(nests) - tile_registers(step)


def _sweeps(body: Body) -> Iterator[For]:
    for statement in body:
        if isinstance(statement, If):
            yield from _sweeps(statement.body + statement.otherwise)
        elif isinstance(statement, For) and not calls(statement) and _is_unrolled(statement):
            yield statement


def _is_unrolled(nest: For) -> bool:
    return all(loop.unroll for loop in walk(nest) if isinstance(loop, For))


def _count(body: Body, number_in: Callable[[object], int]) -> int:
    """How many such values a thread computes, in the longer arm of each branch."""
    count = 0
    for statement in body:
        match statement:
            case For(stop=stop, body=inner, unroll=True):
                count += stop.constant * _count(inner, number_in)
            case If(_, then, otherwise):
                count += max(_count(then, number_in), _count(otherwise, number_in))
            case Store(value=value):
                count += sum(map(number_in, walk(value)))
    return count


def _choices(value: object) -> int:
    """How often it selects by data, and not by its place in the tile."""
    if isinstance(value, Apply) and value.function in FUNCTIONS:
        return FUNCTIONS[value.function].choices
    return isinstance(value, Select) and not (value.is_rare or isinstance(value.condition, Index))


def _specials(value: object) -> int:
    row = FUNCTIONS.get(value.function) if isinstance(value, Apply) else None
    return row.special_instructions if row else 0


def _guarded_loads(sweep: For) -> int:
    """Not those that only a rare branch needed."""

    def is_guarded_load(value: object) -> bool:
        return isinstance(value, Select) and isinstance(value.then, Load) and _is_loaded(value.then)

    return _count(tidy((sweep,)), is_guarded_load) if _is_loaded(sweep) else 0


def _is_loaded(node: object) -> bool:
    return any(buffer.memory is MemoryType.Global for buffer in reads(node))


def _in_order(sweep: For) -> For:
    """Each result is finished before the guarded loads of the next, which ptxas may still move."""
    brief = {part.buffer for part in walk(sweep) if isinstance(part, Declare)}

    def finished(store: Statement) -> Statement:
        if not isinstance(store, Store) or store.buffer in brief or store.width > 1:
            return store
        if store.buffer.memory is not MemoryType.Local or store.buffer.dtype is not torch.float32:
            return store
        return replace(store, value=Apply("computed_here({})", (store.value,), torch.float32))

    return replace(sweep, body=map_statements(sweep.body, finished))


def _parted(sweep: For) -> Body:
    """One fragment at a time, or nothing if each would then wait for global memory."""
    fragment, loads = sweep.variable, tuple(filter(_is_loaded, sweep.body))
    caches, rest = writes(loads), tuple(s for s in sweep.body if not _is_loaded(s))
    only_loads = all(x.memory is MemoryType.Global and x not in writes(sweep) for x in reads(loads))
    if not (only_loads and set(caches) <= set(declared(rest)) - set(writes(rest))):
        return ()
    whole = {cache: replace(cache, size=cache.size * sweep.stop.constant) for cache in caches}

    def for_all_fragments(node: Any) -> Any:
        match node := map_children(node, for_all_fragments):
            case Declare(cache) if cache in whole:
                return ()
            case Load(cache, offset) | Store(cache, offset) if cache in whole:
                offset += fragment.expr * cache.size
                return replace(node, buffer=whole[cache], offset=offset)
        return node

    loads, following = for_all_fragments(loads), fragment.expr + 1
    body = (
        *_between_trips(sweep),
        *guard(less(following, sweep.stop), *substitute(loads, {fragment: following})),
        *for_all_fragments(rest),
    )
    first = substitute(loads, {fragment: ZERO})
    return (*map(Declare, whole.values()), *first, replace(sweep, body=body))
