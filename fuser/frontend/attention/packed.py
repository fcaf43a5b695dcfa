"""Packed sequences: attention over a batch of slots, each holding some queries of one sequence.

The host does not know the lengths, so sequence b starts at slot `offsets[b] // height + b`, which
leaves each enough slots and needs no running sum. With a height of 4 and offsets 0, 6, 7, 12:

    slot       0     1    2    3      4     5
    sequence   0     0    1    2      2     2
    rows       0-3   4-5  6    7-10   11    none

One fusion finds each slot's sequence, attention runs on windows of the packed tensors, and a last
fusion gathers the rows out of the slots. For dK and dV, the slots hold keys in place of queries.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from fuser.frontend.attention.definition import (
    LINED_UP,
    OF_QUERIES,
    Argument,
    Arguments,
    Attention,
    Variant,
    as_column,
)
from fuser.language import ops
from fuser.language.handles import Fusion, Tensor
from fuser.runtime.program import Program, compile

_ONE_BATCH_ENTRY = set(LINED_UP) - {"kv_lengths", "alibi_slopes"}  # those two are per sequence


class Slots(Attention):
    """The operands are one batch entry, [1, H, total, D]."""

    layout = "packed"

    @classmethod
    def run(cls, variant: Variant, arguments: Arguments) -> Any:
        """Gives each result as [total, H, size], but an LSE or a row's "excess" as [H, total]."""
        given = {argument.name: x for argument, x in arguments.items()}
        side = "key" if _holds_keys(variant) else "query"
        offsets, total = given[f"cu_seqlens_{side[0]}"], given[side].shape[-2]
        found = super().run(variant, _in_slots(arguments, offsets, total, variant.arch))
        unpacked = functools.partial(_unpacked, offsets, total, variant.arch)
        if variant.results == ("excess",):
            return unpacked(found[..., None])[..., 0].mT
        if len(variant.results) > 1:
            return [unpacked(gradient) for gradient in found]
        return unpacked(*found) if isinstance(found, tuple) else unpacked(found)

    def place(self) -> None:
        first_query, first_key = self.find_sequence()
        holds_keys = _holds_keys(self.variant)
        height, above = self.find_slot(first_key if holds_keys else first_query)
        own, other = (self.keys, self.queries) if holds_keys else (self.queries, self.keys)
        rows = (own - above).named("rows")
        columns = ops.where(rows > 0, other, 0).named("columns")  # a spare slot does nothing
        queries, keys = (  # each a start, a length and an extent
            ((first_query, columns, None), (first_key + above, rows, height))
            if holds_keys
            else ((first_query + above, rows, height), (first_key, columns, None))
        )
        for name in (*OF_QUERIES, "attn_mask"):
            self.take(name, -2, *queries)
        for name, axis in (("key", -2), ("value", -2), ("attn_mask", -1)):
            self.take(name, axis, *keys)
        self.multiply()
        if self.variant.results:  # going forward, nothing reads the rows past the end
            self.conditions.append(self.i < queries[1])
        self.conditions.append(self.j < keys[1])
        self.i, self.j = (self.i, self.j + above) if holds_keys else (self.i + above, self.j)
        if "alibi_slopes" in self.given:
            self.given["alibi_slopes"] = ops.gather(self.given["alibi_slopes"], [self.b, self.h])

    def find_sequence(self) -> tuple[Tensor, Tensor]:
        """Gives where its queries and its keys start."""
        given = self.given
        self.b = b = given["sequence"]
        first_query, first_key, query_end, key_end = (
            ops.gather(given[name], [index])
            for index in (b, b + 1)
            for name in ("cu_seqlens_q", "cu_seqlens_k")
        )
        self.queries = (query_end - first_query).named("queries")
        self.keys = (key_end - first_key).named("keys")
        if "kv_lengths" in given:
            self.keys = ops.minimum(self.keys, ops.gather(given["kv_lengths"], [b]))
        return first_query, first_key

    def find_slot(self, first_row: Tensor) -> tuple[int, Tensor]:
        """Gives its height, and how many of the sequence's rows lie in earlier slots."""
        (height,) = self.given["slot_rows"].shape
        assert isinstance(height, int)
        earlier = ops.iota(self.b, 0) - _first_slot(first_row, self.b, height)
        return height, (earlier * height).named("above")


def _holds_keys(variant: Variant) -> bool:
    return variant.results[:1] in (("key",), ("value",))


def _in_slots(
    arguments: Arguments, offsets: torch.Tensor, total: int, arch: str | None
) -> Arguments:
    """The arguments of a fusion whose slots hold the rows that these offsets divide."""
    sequences = len(offsets) - 1
    height = 16 if total <= 4 * sequences else 64 if total <= 64 * sequences else 128
    slots = total // height + sequences
    sequence = _finding(height, arch)(offsets, _unread(offsets, slots))
    placed: Arguments = {}
    for argument, x in arguments.items():
        if argument.shape and argument.name in _ONE_BATCH_ENTRY:
            argument = argument._replace(shape=(1, *argument.shape[1:]))
        placed[argument] = x
    ones = (1,) * (next(iter(arguments.values())).ndim - 1)
    placed[Argument("sequence", torch.int32, (None, *ones))] = sequence.view(slots, *ones)
    placed[Argument("slot_rows", torch.int32, (height,))] = _unread(offsets, height)
    return placed


def _unpacked(offsets: torch.Tensor, total: int, arch: str | None, *slots: torch.Tensor) -> Any:
    """The slots' rows as [total, H, size], and if an LSE follows them, that as [H, total]."""
    results = [x.flatten(1, slots[0].ndim - 3) for x in slots]
    _, heads, height, size = results[0].shape
    unpack = _unpacking(height, size, results[0].dtype, len(results) > 1, arch)
    sequence = _finding(None, arch)(offsets, _unread(offsets, total))
    return unpack(offsets, sequence, _unread(offsets, heads), _unread(offsets, size), *results)


def _unread(like: torch.Tensor, extent: int) -> torch.Tensor:
    """An argument of which only the extent matters."""
    return like.as_strided((extent,), (0,))


def _first_slot(start: Tensor, sequence: Tensor, height: int) -> Tensor:
    return start // height + sequence


@functools.cache
def _finding(height: int | None, arch: str | None) -> Program:
    """The sequence of each slot, or with no height, of each row."""
    fusion = Fusion("attention_find_slots" if height else "attention_find_rows")
    starts, places = (fusion.input([None], torch.int32, name) for name in ("offsets", "places"))
    if height:
        starts = _first_slot(starts, ops.iota(starts, 0), height)
    begun = ops.sum(starts <= as_column(ops.iota(places, 0)), -1).named("begun")
    fusion.output((ops.cast(begun, torch.int32) - 1).named("sequence"))
    return compile(fusion, arch=arch)


@functools.cache
def _unpacking(
    height: int, size: int, dtype: torch.dtype, returns_lse: bool, arch: str | None
) -> Program:
    fusion = Fusion("attention_unpack")
    offsets, sequence, heads, columns = (
        fusion.input([size if name == "columns" else None], torch.int32, name)
        for name in ("offsets", "sequence", "heads", "columns")
    )
    row, head, column = (ops.iota(t, 0) for t in (sequence, heads, columns))
    slots = fusion.input([None, None, height, size], dtype, "slots")
    start = ops.gather(offsets, [sequence]).named("start")
    slot = _first_slot(start, sequence, height) + (row - start) // height
    is_used = (sequence >= 0) & (sequence < ops.size(offsets, 0) - 1)
    slot, within = ops.where(is_used, slot, -1).named("slot"), (row - start) % height
    indices = [as_column(as_column(slot)), as_column(head), as_column(as_column(within)), column]
    fusion.output(ops.gather(slots, indices).named("out"))
    if returns_lse:
        lse = fusion.input([None, None, height], torch.float32, "slots_lse")
        found = ops.gather(lse, [slot, as_column(head), within])
        fusion.output(ops.where(is_used, found, -math.inf).named("lse"))
    return compile(fusion, arch=arch)
