"""Packed sequences: attention over a batch of segments.

B + 1 offsets cut the rows into B + 2 segments. The first and the last are no sequences: they have
no keys, and hold the rows that lie outside every sequence.
"""

from __future__ import annotations

import math

from fuser.frontend.attention.definition import Attention
from fuser.frontend.attention.shapes import SCALES
from fuser.ir.graph.segments import ragged_of
from fuser.language import ops
from fuser.language.handles import Tensor, node_of, tensor_of


class Packed(Attention):
    """Takes [H, total, size]. Gives matrices as [total, H, size], a row's values as [H, total]."""

    layout = "packed"

    def place(self) -> None:
        given = self.given
        cu_queries = given["cu_seqlens_q"]
        self.queries = ops.segment_lengths(given["query"], cu_queries, -2).named("queries")
        given["query"] = ops.segments(given["query"], cu_queries, -2)
        rank = given["query"].ndim
        self.head_axes, self.b = range(1, rank - 2), (ops.iota(given["query"], 0) - 1).named("b")

        start, length = self.find_keys()
        self.keys = self.in_sequences(length, 0)
        if "kv_lengths" in given:
            self.keys = ops.clamp(ops.gather(given["kv_lengths"], [self.b]), 0, self.keys)
        self.find_values()
        if (mask := given.get("attn_mask")) is not None:
            has_rows = mask.shape[-2] != 1
            given["attn_mask"] = ops.segments(mask, cu_queries, -2) if has_rows else mask[None]
            self.take("attn_mask", -1, start, length)
        self.multiply()
        if self.variant.is_trained:  # going forward, nothing reads the rows past the end
            self.conditions.append(self.i < self.queries)
        self.conditions.append(self.j < self.keys.named("keys"))
        if "alibi_slopes" in given:
            given["alibi_slopes"] = ops.gather(given["alibi_slopes"], [self.b, self.h])
        for name in (x for x in SCALES if x in given and given[x].ndim == 2):
            given[name] = ops.gather(given[name], [self.b, ops.iota(self.qk, 1)])

    def find_keys(self) -> list[Tensor]:
        """Gives the start and the length of each segment's keys, as a mask has them."""
        given = self.given
        if "page_table" in given:
            self.look_up_pages(self.b)
            return [self.b * 0, self.b * 0 + ops.size(given["key"], -2)]
        for name in ("key", "value"):
            given[name] = ops.segments(given[name], given["cu_seqlens_k"], -2)
        spans, along = ragged_of(node_of(given["key"])).spans, range(self.b.ndim)
        return [ops.broadcast(tensor_of(vector), [dim > 0 for dim in along]) for vector in spans]

    def in_sequences(self, values: Tensor, otherwise: float) -> Tensor:
        segment = ops.iota(values, 0)
        is_sequence = (segment > 0) & (segment < ops.size(self.given["cu_seqlens_q"], 0))
        return ops.where(is_sequence, values, otherwise)

    def output(self, result: Tensor, name: str) -> None:
        offsets = self.given["cu_seqlens_q"]
        if result.ndim < self.b.ndim:
            super().output(ops.unsegment(self.in_sequences(result, -math.inf), offsets, -1), name)
        else:
            rows_first = ops.permute(ops.cast(result, self.dtype), [0, -2, *self.head_axes, -1])
            super().output(ops.unsegment(rows_first, offsets), name)
