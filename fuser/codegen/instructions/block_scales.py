"""The scales that a Blackwell MMA applies itself.

It reads them in tensor memory, where each stage of their shared tile has a copy. The first MMA that
needs a stage queues the copying ahead of itself. The copy is in use for just as long as the stage,
so it needs no barriers of its own.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fuser.codegen.analysis.nests import Loop
from fuser.codegen.instructions.descriptors import SharedOperand
from fuser.codegen.instructions.mma_tile import Tile
from fuser.codegen.kernel_ir import Address, Body, Buffer, Call, Queue, guard
from fuser.errors import ScheduleError
from fuser.ir.algebra.scales import has_scales_for
from fuser.ir.graph.enums import MemoryType, ParallelType
from fuser.ir.graph.records import Use
from fuser.ir.graph.storage import SCALE_CHUNK_BYTES, scale_offset
from fuser.ir.index.conditions import TRUE
from fuser.ir.index.expr import ZERO, Expr, less, proves_equal, total, variable

_BYTES_OF_A_COLUMN = SCALE_CHUNK_BYTES // 4


@dataclass(frozen=True)
class Scales:
    """Those of one factor, for one instruction."""

    buffer: Buffer  # in shared memory
    start: Expr  # the offset of the first there
    copied: Buffer  # in tensor memory
    loops: list[Loop]  # of the product, in which one stage serves

    @property
    def columns(self) -> Address:
        return Address(self.copied, self.start // _BYTES_OF_A_COLUMN)

    @property
    def byte(self) -> Expr:
        return self.start % 4

    def copy(self, tile: Tile, queue: Queue | None) -> Body:
        stage = self.buffer.read_slot * self.buffer.size
        source = tile.descriptor(SharedOperand(self.buffer, stage, 16, 128, 0, True))
        name = f"tcgen05_copy_scales<{self.buffer.size}, {tile.mma.blocks}>"
        arguments = Address(self.copied, stage // _BYTES_OF_A_COLUMN), source
        return guard(
            less(total(loop.value for loop in self.loops), 1),
            Call("tcgen05_fence_after", queue=queue),  # behind the MMAs that read the last lap's
            Call(name, arguments, reads=(self.buffer,), queue=queue),
        )


def scales_of(tile: Tile) -> list[Scales]:
    """A's and B's, if the MMA takes any."""
    mma, operation = tile.mma, tile.operation
    if not mma.scale_block:
        return []
    if not has_scales_for(mma, tile.tensor):
        raise ScheduleError(
            f"{tile.macro.name} needs a scale of {mma.scale_format} for each {mma.scale_block} "
            f"elements of both factors, which {tile.tensor.name} lacks. Use take_scales."
        )
    of_a, of_b = operation.scales[:: 1 if tile.a is operation.terms[0] else -1]
    return [_scales(tile, of_a, "m"), _scales(tile, of_b, "n")]


def _scales(tile: Tile, use: Use, along: str) -> Scales:
    elements, product, block = tile.elements, tile.tensor, tile.mma.scale_block
    x = variable("tile_x#", tile.macro.shape["mn".index(along)])
    k = variable("tile_k#", tile.macro.shape[2] // block)
    index = elements.operand_index(product, use, tile.index({along: x.expr, "k": k.expr * block}))
    holder = elements.resolve(use.tensor, index)[0]
    if holder.storage.is_of_scales and (place := elements.locate(use.tensor, index, product)):
        buffer, start = place.buffer, place.offset.substitute({x: ZERO, k: ZERO})
        inner = tile.nest.loops[elements.nests.of[holder].scope :]
        loops = [loop for loop in inner if loop.is_printed]
        if (
            proves_equal(place.offset, start + scale_offset(x.expr, ZERO, ZERO) + k.expr)
            and (start // 4).is_multiple_of(_BYTES_OF_A_COLUMN)
            and start.is_multiple_of(k.limit.constant)
            and place.valid == TRUE
            and len(holder.consumers) == len(use.tensor.consumers) == 1
            and all(
                loop.trips is None and loop.variable not in tile.runs.variables for loop in loops
            )
            and ParallelType.TIDz not in product.parallel.values()
        ):
            buffer.is_read_asynchronously, buffer.stays_in_warp = True, False
            name, size = elements.arguments.names.fresh(buffer.name, "copy"), buffer.size // 128
            copied = Buffer(name, torch.int32, MemoryType.Tensor, size, buffer.stages, 4, name)
            elements.scale_columns[buffer] = copied
            return Scales(buffer, start, copied, loops)
    raise ScheduleError(
        f"{tile.macro.name} cannot read {holder}: it needs a tile of scales to itself, laid out by "
        "hold_scales, in which each instruction starts on a multiple of 128 rows."
    )
