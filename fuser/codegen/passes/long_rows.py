"""Arithmetic along a row that one thread holds, as it does behind tensor memory.

No other element's work hides the latency of such a row's sum or maximum, so it becomes four chains
that meet at the end. And Blackwell adds and multiplies two floats with one instruction:

    for i < 128:  s += x[i]     ->     for i < 32:  (s0, s1) += x[4 i : 4 i + 2];  (s2, s3) += ...
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.kernel_ir import (
    Apply,
    Body,
    Buffer,
    Call,
    Declare,
    For,
    Load,
    Statement,
    Store,
    Value,
)
from fuser.codegen.names import Names
from fuser.codegen.traversal import map_children, map_statements, reads, repeat, substitute
from fuser.ir.graph.enums import MemoryType
from fuser.ir.index.expr import ZERO, expr

_CHAINS = 4
_SHORTEST = 32
_SUM, _DIFFERENCE, _PRODUCT, _GREATER = "({} + {})", "({} - {})", "({} * {})", "greater({}, {})"


def shorten_long_rows(body: Body, elements: Elements) -> Body:
    if not any(home.buffer.memory is MemoryType.Tensor for home in elements.homes.values()):
        return body
    names = elements.arguments.names

    def visit(loop: Statement) -> Body:
        match loop:
            case For(body=(Store(value=Apply()) as store,), unroll=True) if _is_long(loop, store):
                is_reduction = loop.variable not in store.offset.variables
                return (_in_chains if is_reduction else _in_pairs)(loop, store, names)
        return (loop,)

    return map_statements(body, visit)


def _is_long(loop: For, store: Store) -> bool:
    is_whole = loop.start == ZERO and loop.stop == loop.variable.limit
    is_plain = store.buffer.memory is MemoryType.Local and store.width == 1 and not store.declares
    return is_whole and is_plain and loop.stop.is_multiple_of(_SHORTEST)


def _in_chains(loop: For, store: Store, names: Names) -> Body:
    value, total = store.value, Load(store.buffer, store.offset)
    assert isinstance(value, Apply)
    is_fold = value.template in (_SUM, _GREATER) and value.arguments[0] == total
    if not is_fold or value.dtype is not torch.float32 or store.buffer in reads(value.arguments[1]):
        return (loop,)
    chains = Buffer(
        names.fresh(store.buffer.name, "chains"), value.dtype, MemoryType.Local, _CHAINS
    )
    ends = [Load(chains, expr(chain)) for chain in range(_CHAINS)]
    later = replace(loop.variable, limit=loop.stop // _CHAINS - 1)

    def terms(trip: Any) -> list[Value]:
        places = (_CHAINS * trip + chain for chain in range(_CHAINS))
        return [substitute(value.arguments[1], {loop.variable: place}) for place in places]

    def joined(a: Value, b: Value) -> Value:
        return replace(value, arguments=(a, b))

    def kept(values: list[Value]) -> Body:
        return tuple(Store(chains, end.offset, x) for end, x in zip(ends, values, strict=True))

    new = terms(later.expr + 1)
    if value.template == _SUM:
        step: Body = tuple(
            _pair("add", ends[n : n + 2], ends[n : n + 2], new[n : n + 2]) for n in (0, 2)
        )
    else:
        step = kept(list(map(joined, ends, new)))
    whole = joined(joined(*ends[:2]), joined(*ends[2:]))
    last = replace(store, value=joined(total, whole))
    return (Declare(chains), *kept(terms(ZERO)), *repeat(later, *step), last)


def _in_pairs(loop: For, store: Store, names: Names) -> Body:
    """Only a product and the sum that takes it, which the compiler would fuse too."""
    always = store.value.arguments if isinstance(store.value, Apply) else ()
    fused = next(filter(_is_multiply_add, (store.value, *always)), None)
    if not isinstance(fused, Apply) or store.buffer in reads(store.value):
        return (loop,)
    product, addend = fused.arguments
    assert isinstance(product, Apply)
    addend = addend if fused.template == _SUM else Apply("(-{})", (addend,), addend.dtype)
    pair = Buffer(names.fresh(store.buffer.name, "pair"), fused.dtype, MemoryType.Local, 2)
    half, results = (
        replace(loop.variable, limit=loop.stop // 2),
        [Load(pair, expr(n)) for n in (0, 1)],
    )
    trips = [{loop.variable: 2 * half.expr + n} for n in (0, 1)]
    operands = ([substitute(x, trip) for trip in trips] for x in (*product.arguments, addend))

    def using(node: Any, result: Value) -> Any:
        return result if node is fused else map_children(node, lambda part: using(part, result))

    stores = (substitute(using(store, x), trip) for x, trip in zip(results, trips, strict=True))
    return repeat(half, Declare(pair), _pair("multiply_add", results, *operands), *stores)


def _is_multiply_add(value: Value) -> bool:
    match value:
        case Apply(template, (Apply(inner), _), torch.float32) if template in (_SUM, _DIFFERENCE):
            return inner == _PRODUCT
    return False


def _pair(function: str, results: list[Load], *operands: Any) -> Call:
    values = tuple(value for both in operands for value in both)
    return Call(f"{function}_pair", (*results, *values), tuple(reads(values)), (results[0].buffer,))
