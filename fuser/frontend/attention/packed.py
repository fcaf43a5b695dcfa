"""Packed sequences: attention over a batch of slots, each holding some queries of one sequence.

The host does not know the lengths, so sequence b starts at slot `offsets[b] // height + b`, which
leaves each enough slots and needs no running sum. With a height of 4 and offsets 0, 6, 7, 12:

    slot       0     1    2    3      4     5
    sequence   0     0    1    2      2     2
    rows       0-3   4-5  6    7-10   11    none

One fusion finds each slot's sequence, attention runs on windows of the packed tensors, and a last
fusion gathers the rows out of the slots. For dK and dV, the slots hold keys in place of queries.
Offsets are clamped to the tensor wherever they are read, so that no values overflow an index.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch

from fuser.frontend.attention.arguments import Arguments
from fuser.frontend.attention.definition import (
    LINED_UP,
    OF_QUERIES,
    Attention,
    Parameter,
    Variant,
    as_column,
    counting,
    program_of,
)
from fuser.frontend.attention.gradients import Gradients
from fuser.language import ops
from fuser.language.handles import Fusion, Tensor
from fuser.runtime.program import Program, compile

_ONE_BATCH_ENTRY = set(LINED_UP) - {"kv_lengths", "alibi_slopes"}  # those two are per sequence


def attend(variant: Variant, arguments: Arguments) -> Any:
    """The output as [total, H, size], and each value of a row as [H, total]."""
    slots = _Packing(variant, arguments)
    results = slots.run()
    return slots.unpacked(*results) if isinstance(results, tuple) else slots.unpacked(results)


def differentiate(variant: Variant, arguments: Arguments) -> list[torch.Tensor]:
    """Each gradient as [total, H, size]."""
    slots = _Packing(variant, arguments)
    results = slots.run()
    return [slots.unpacked(x) for x in (results if isinstance(results, tuple) else [results])]


def _holds_keys(variant: Variant) -> bool:
    return "key" in variant.gradients or "value" in variant.gradients


class _Packing:
    """The slots of one call."""

    def __init__(self, variant: Variant, arguments: Arguments) -> None:
        self.variant, self.arguments = variant, arguments
        side, offsets = (
            ("key", "cu_seqlens_k") if _holds_keys(variant) else ("query", "cu_seqlens_q")
        )
        self.offsets, self.total = arguments[offsets], arguments[side].shape[-2]
        sequences = len(self.offsets) - 1
        self.height = _height(self.total, sequences)
        self.count = self.total // self.height + sequences

    def run(self) -> Any:
        find = _finding_slots(self.height, self.variant.arch)
        sequence = find(self.offsets, self.total, self.count)
        ones = (1,) * (self.arguments["query"].ndim - 1)
        program = _in_slots(self.variant, self.height)
        return program(*self.arguments.values(), sequence.view(self.count, *ones))

    def unpacked(self, matrices: torch.Tensor, *row_values: torch.Tensor) -> Any:
        last_of_heads, arch = matrices.ndim - 3, self.variant.arch
        results = [x.flatten(1, last_of_heads) for x in (matrices, *row_values)]
        sequence = _finding_rows(arch)(self.offsets, self.total)
        unpack = _unpacking(self.height, matrices.shape[-1], matrices.dtype, len(row_values), arch)
        return unpack(self.offsets, sequence, *results)


def _height(total: int, sequences: int) -> int:
    """Each sequence leaves a slot part empty, so short ones get low slots."""
    if total <= 4 * sequences:
        return 16
    return 64 if total <= 64 * sequences else 128


@functools.lru_cache(maxsize=512)
def _in_slots(variant: Variant, height: int) -> Program:
    """Its operands are one batch entry, [1, H, total, D]. The slots' sequences follow them."""
    parameters = [
        x._replace(shape=(1, *x.shape[1:])) if x.shape and x.name in _ONE_BATCH_ENTRY else x
        for x in variant.parameters
    ]
    ones = (1,) * (4 if variant.is_grouped else 3)
    parameters.append(Parameter("sequence", torch.int32, (None, *ones)))
    variant = variant._replace(parameters=tuple(parameters), slot_height=height)
    return program_of(_SlotGradients, variant) if variant.gradients else program_of(_Slots, variant)


class _Span(NamedTuple):
    """Some rows of a packed tensor, and the extent of the window that holds them."""

    start: Tensor
    length: Tensor  # there are none if it is negative
    extent: int | None = None  # None for the whole tensor's


class _Slots(Attention):
    layout = "packed"

    def place(self) -> None:
        given, holds_keys = self.given, _holds_keys(self.variant)
        self.b = given["sequence"]
        queries = self.span("cu_seqlens_q", "query")
        keys = self.span("cu_seqlens_k", "key")
        if "kv_lengths" in given:
            used = ops.clamp(ops.gather(given["kv_lengths"], [self.b]), 0, keys.length)
            keys = keys._replace(length=used)
        self.queries, self.keys = queries.length.named("queries"), keys.length.named("keys")
        if holds_keys:
            above, keys, queries = self.in_slot(keys, queries)
        else:
            above, queries, keys = self.in_slot(queries, keys)
        for name in (*OF_QUERIES, "attn_mask"):
            self.take(name, -2, *queries)
        for name, axis in (("key", -2), ("value", -2), ("attn_mask", -1)):
            self.take(name, axis, *keys)
        self.multiply()
        if self.variant.gradients:  # going forward, nothing reads the rows past the end
            self.conditions.append(self.i < queries.length)
        self.conditions.append(self.j < keys.length)
        self.i, self.j = (self.i, self.j + above) if holds_keys else (self.i + above, self.j)
        if "alibi_slopes" in given:
            given["alibi_slopes"] = ops.gather(given["alibi_slopes"], [self.b, self.h])

    def span(self, offsets: str, operand: str) -> _Span:
        """All the rows of the slot's sequence."""
        total = ops.size(self.given[operand], -2)
        start, end = (
            ops.clamp(ops.gather(self.given[offsets], [b]), 0, total) for b in (self.b, self.b + 1)
        )
        return _Span(start, end - start)

    def in_slot(self, held: _Span, other: _Span) -> tuple[Tensor, _Span, _Span]:
        """How many of the held rows lie in earlier slots, and what this one takes of each side."""
        height = self.variant.slot_height
        earlier = ops.iota(self.b, 0) - _first_slot(held.start, self.b, height)
        above = (earlier * height).named("above")
        rows = (held.length - above).named("rows")
        columns = ops.where(rows > 0, other.length, 0).named("columns")  # a spare slot does nothing
        return above, _Span(held.start + above, rows, height), _Span(other.start, columns)


class _SlotGradients(Gradients, _Slots):
    pass


def _first_slot(start: Tensor, sequence: Tensor, height: int) -> Tensor:
    return start // height + sequence


@functools.cache
def _finding_slots(height: int, arch: str | None) -> Program:
    """Gives the sequence of each slot."""
    fusion = Fusion("attention_find_slots")
    offsets = fusion.input([None], torch.int32, "offsets")
    starts = ops.clamp(offsets, 0, fusion.scalar(torch.int32, "total"))
    first_slots = _first_slot(starts, ops.iota(offsets, 0), height)
    fusion.output(_last_begun(first_slots, counting(fusion, "slots")))
    return compile(fusion, arch=arch)


@functools.cache
def _finding_rows(arch: str | None) -> Program:
    """Gives the sequence of each row."""
    fusion = Fusion("attention_find_rows")
    offsets = fusion.input([None], torch.int32, "offsets")
    fusion.output(_last_begun(offsets, counting(fusion, "rows")))
    return compile(fusion, arch=arch)


def _last_begun(starts: Tensor, places: Tensor) -> Tensor:
    begun = ops.sum(starts <= as_column(places), -1).named("begun")
    return (ops.cast(begun, torch.int32) - 1).named("sequence")


@functools.cache
def _unpacking(
    height: int, size: int, dtype: torch.dtype, row_values: int, arch: str | None
) -> Program:
    """A row outside every sequence gives 0, but -inf for the first of its values, the LSE."""
    fusion = Fusion("attention_unpack")
    offsets, sequence = (fusion.input([None], torch.int32, x) for x in ("offsets", "sequence"))
    slots = fusion.input([None, None, height, size], dtype, "slots")
    head, column = (ops.view(ops.iota(slots, axis), [-1]) for axis in (1, 3))
    start = ops.clamp(ops.gather(offsets, [sequence]), 0, ops.size(sequence, 0)).named("start")
    above = ops.iota(sequence, 0) - start
    slot = _first_slot(start, sequence, height) + above // height
    is_used = (sequence >= 0) & (sequence < ops.size(offsets, 0) - 1)
    slot, within = ops.where(is_used, slot, -1).named("slot"), above % height
    indices = [as_column(as_column(slot)), as_column(head), as_column(as_column(within)), column]
    fusion.output(ops.gather(slots, indices).named("out"))
    for number in range(row_values):
        values = fusion.input([None, None, height], torch.float32, f"values_{number}")
        found = ops.gather(values, [slot, as_column(head), within])
        fusion.output(ops.where(is_used, found, -math.inf).named("lse") if number == 0 else found)
    return compile(fusion, arch=arch)
