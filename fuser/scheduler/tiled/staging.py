"""What pointwise work reads anew in each step along the columns, such as a bias or a mask.

The loader brings it to shared memory ahead of its step, as it does the operands. From there it
takes registers for one fragment at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fuser.arch import tma
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.records import Node
from fuser.ir.graph.sameness import is_real
from fuser.scheduler.kinds import (
    is_copy,
    is_rarely_needed,
    is_reduction,
    is_source,
    only_rearranges,
)
from fuser.scheduler.tiled.labels import COLUMN, ROW, Labels
from fuser.scheduler.tiled.structure import Structure


@dataclass(frozen=True)
class SideRead:
    """A source that the pointwise work reads along the columns, and perhaps along the rows."""

    source: Node
    stored: Node  # the source, before anything rearranges it
    dims: dict[str, int]  # of that, for each side of the tile that it has

    def bytes_in(self, tile: dict[str, int]) -> int:
        size = self.source.dtype.itemsize * tile[COLUMN] * (tile[ROW] if ROW in self.dims else 1)
        return max(size, tma.SHARED_ALIGNMENT)


def side_reads(structure: Structure) -> Iterator[SideRead]:
    members = {*structure.followers, *structure.sides}
    for source in filter(is_source, structure.graph.live.order):
        reads = [
            (reader, structure.labels_in(reader, use))
            for reader, use in source.uses()
            if reader in members and COLUMN in structure.along(reader, use)
        ]
        if len(ways := {labels for _, labels in reads}) != 1:
            continue
        labels, readers = ways.pop(), [reader for reader, _ in reads]
        stored, stored_labels = _before_rearranging(source, labels)
        dims = _sides(stored, stored_labels)
        # Other integers and conditions are formulas, by which the lowering skips tiles.
        is_mask = all(map(is_copy, readers)) or (source.dtype is torch.bool and ROW in dims)
        if all(is_reduction(x) or is_rarely_needed(x) for x in readers) or not (
            is_mask or source.dtype in (*HALF_TYPES, torch.float32)
        ):
            continue
        if COLUMN in dims and dims.keys() == _sides(source, labels).keys():
            yield SideRead(source, stored, dims)


def _before_rearranging(tensor: Node, labels: Labels) -> tuple[Node, Labels]:
    while only_rearranges(tensor) and len(tensor.operation.uses) == 1:
        (use,) = tensor.operation.uses
        tensor, labels = use.tensor, tuple(None if d is None else labels[d] for d in use.dims)
    return tensor, labels


def _sides(tensor: Node, labels: Labels) -> dict[str, int]:
    return {x: d for d, x in enumerate(labels) if x in (ROW, COLUMN) and is_real(tensor, d)}
