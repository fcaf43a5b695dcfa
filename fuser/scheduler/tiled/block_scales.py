"""The route of the scales that an MMA applies itself.

The loader's four warps copy them to shared memory a word at a time, so they may lie in any order.
"""

from __future__ import annotations

from fuser.arch.mma import Mma
from fuser.ir import primitives
from fuser.ir.graph.enums import LoadStoreOp, MemoryType, ParallelType
from fuser.ir.graph.records import Node
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.graph.storage import SCALE_CHUNK_BYTES
from fuser.scheduler.tiled import formats
from fuser.scheduler.tiled.labels import COLUMN, DEPTH, ROW
from fuser.scheduler.tiled.moves import put_last
from fuser.scheduler.tiled.structure import Structure
from fuser.scheduler.tiled.tiling import Tiling

_WORD = 4  # scales


def rows_of(structure: Structure, like: Mma) -> dict[Node, Mma]:
    """The products whose MMAs take scales."""
    rows = {product: formats.mma_for(like, product) for product in structure.firsts}
    return {product: mma for product, mma in rows.items() if mma.scale_block}


def stage_bytes(structure: Structure, like: Mma, tile: dict[str, int]) -> list[int]:
    """Of each tile of scales."""
    return [
        -(-tile[side] // 128) * -(-tile[DEPTH] // (_WORD * mma.scale_block)) * SCALE_CHUNK_BYTES
        for mma in rows_of(structure, like).values()
        for side in (ROW, COLUMN)
    ]


def add_tiles(tiling: Tiling) -> list[Node]:
    tiles = []
    for product in rows_of(tiling.structure, tiling.recipe.mma):
        for use in product.operation.uses[2:]:
            name = f"{product.name}_scales"
            tiles.append(primitives.cache_after(use.tensor, LoadStoreOp.CpAsync, [product], name))
            primitives.set_memory_type(tiles[-1], MemoryType.Shared)
    return tiles


def schedule(tiling: Tiling, tile: Node, depths: dict[Node, int]) -> None:
    ((product, use),) = tile.uses()
    labels = tiling.structure.labels_in(product, use)
    is_of_rows = tiling.labels[product].index(ROW) in varying_dims(use)
    primitives.propagate(product, depths[product], [tile])
    put_last(tile, labels, (ROW if is_of_rows else COLUMN, DEPTH))
    primitives.hold_scales(tile, formats.mma_for(tiling.recipe.mma, product).scale_block)
    _, word = primitives.split(tile, -1, _WORD)
    rounds, lanes = primitives.split(tile, primitives.merge(tile, -3), 32)
    _, warps = primitives.split(tile, rounds, 4)
    primitives.parallelize(tile, warps, ParallelType.TIDy)
    primitives.parallelize(tile, lanes, ParallelType.TIDx)
    primitives.parallelize(tile, word, ParallelType.Vectorize)
    primitives.circular_buffer(tile, max(load.stages for load in tiling.recipe.loads))
    primitives.specialize(tile, "loader")
    tiling.positions[tile] = depths[product]
