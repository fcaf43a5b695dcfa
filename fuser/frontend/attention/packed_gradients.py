"""Gradients of packed sequences. The slots hold queries for dQ, and keys for dK and dV."""

from __future__ import annotations

import torch

from fuser.frontend.attention import packed as attention_packed
from fuser.frontend.attention.definition import OF_QUERIES, Arguments, Variant
from fuser.frontend.attention.gradients import Gradients
from fuser.frontend.attention.packed import Slots
from fuser.ir import ops


def packed_gradients(variant: Variant, arguments: Arguments) -> list[torch.Tensor]:
    """Each is [total, H, size]."""
    given = {argument.name: x for argument, x in arguments.items()}
    side = "key" if _is_by_key(variant) else "query"
    offsets, total = given[f"cu_seqlens_{side[0]}"], given[side].shape[-2]
    placed = attention_packed.in_slots(arguments, offsets, total, variant.arch)
    found = _SlotGradients.run(variant, placed)
    found = found if len(variant.results) > 1 else [found]
    return [
        attention_packed.unpacked(
            [x[..., None] if name == "excess" else x], offsets, total, variant.arch
        )
        for name, x in zip(variant.results, found, strict=True)
    ]


def _is_by_key(variant: Variant) -> bool:
    return variant.results[0] in ("key", "value")


class _SlotGradients(Gradients, Slots):
    def place(self) -> None:
        first_query, first_key = self.find_sequence()
        is_by_key = _is_by_key(self.variant)
        height, above = self.find_slot(first_key if is_by_key else first_query)
        rows = ((self.keys if is_by_key else self.queries) - above).named("rows")
        columns = ops.where(rows > 0, self.queries if is_by_key else self.keys, 0).named("columns")
        queries, keys = (
            ((first_query, columns, None), (first_key + above, rows, height))
            if is_by_key
            else ((first_query + above, rows, height), (first_key, columns, None))
        )
        for name in (*OF_QUERIES, "attn_mask"):
            self.take(name, -2, *queries)
        for name, axis in (("key", -2), ("value", -2), ("attn_mask", -1)):
            self.take(name, axis, *keys)
        self.multiply()
        self.conditions += [self.i < queries[1], self.j < keys[1]]
        self.i, self.j = (self.i, self.j + above) if is_by_key else (self.i + above, self.j)
        self.find_slopes()
