"""The lists of a BlockMask: as a table that a mask can read, and how sparse they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

PARTIAL, FULL = 1, 2  # in the table; a block that no list has is 0


def table_of(lists: Sequence[torch.Tensor], columns: int) -> torch.Tensor:
    """From the counts and the indices of the partial blocks, and perhaps those of the full."""
    table = lists[0].new_zeros(*lists[0].shape, columns + 1, dtype=torch.int32)
    for counts, indices, state in zip(lists[::2], lists[1::2], (PARTIAL, FULL), strict=False):
        in_use = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        places = torch.where(in_use & (indices >= 0), indices.clamp_max(columns), columns)
        table = table.scatter(-1, places.long(), state)
    return table[..., :columns]


def within_blocks(
    mask_mod: Callable[..., Any], table: torch.Tensor, rows: int, columns: int
) -> Callable[..., Any]:
    """The mask as FlexAttention's kernels have it: `mask_mod` decides only in partial blocks."""
    shared = [dim for dim in (0, 1) if table.shape[dim] == 1]
    states = table.squeeze(shared)

    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        front = [index for dim, index in enumerate((b, h)) if dim not in shared]
        state = states[(*front, i // rows, j // columns)]
        return (state == FULL) | ((state == PARTIAL) & mask_mod(b, h, i, j))

    return visible


class Sparsity(NamedTuple):
    """Shares of all blocks."""

    listed: float = 1.0
    partial: float = 0.0


def sparsity_of(lists: Sequence[torch.Tensor], columns: int) -> Sparsity:
    """Of lists that hold data. It only informs a choice, while the graph is compiled."""
    table = table_of([x.cpu() for x in lists], columns)
    return Sparsity(*(x.float().mean().item() for x in (table > 0, table == PARTIAL)))
