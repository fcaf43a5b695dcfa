"""The lists of a BlockMask: as a table that a mask can read, and how sparse they are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fuser.language import ops
from fuser.language.handles import Fusion
from fuser.runtime.program import Program, compile

PARTIAL, FULL = 1, 2  # in the table; a block that no list has is 0


@functools.cache
def table_program(lists: int) -> Program:
    """From the counts and the indices of the partial blocks, and perhaps those of the full.

    The last argument is the number of blocks in a row.
    """
    fusion = Fusion("block_table")
    given = [fusion.input([None] * rank, torch.int32) for _ in range(lists) for rank in (3, 4)]
    fusion.extent("columns")
    column, states = ops.iota(fusion["columns"], 0), []
    for counts, indices, state in zip(given[::2], given[1::2], (PARTIAL, FULL), strict=False):
        in_use = ops.where(ops.iota(indices, -1) < counts[..., None], indices, -1)
        is_listed = ops.max(ops.eq(in_use[..., None, :], column[:, None]), -1)
        states.append(ops.where(is_listed, state, 0))
    fusion.output(ops.cast(functools.reduce(ops.maximum, states), torch.int8))
    return compile(fusion)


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
    pairs = zip(lists[::2], lists[1::2], strict=True)
    partial, *full = (_as_dense(counts.cpu(), indices.cpu(), columns) for counts, indices in pairs)
    listed = partial | full[0] if full else partial
    return Sparsity(*(x.float().mean().item() for x in (listed, partial)))


def _as_dense(counts: torch.Tensor, indices: torch.Tensor, columns: int) -> torch.Tensor:
    in_use = torch.arange(indices.shape[-1], device="cpu") < counts[..., None]
    places = torch.where(in_use, indices.clamp(0, columns), columns).long()
    dense = places.new_zeros(*counts.shape, columns + 1, dtype=torch.bool)
    return dense.scatter(-1, places, True)[..., :columns]
