"""One product on the tensor cores that read shared memory: Hopper's and Blackwell's.

for each tile of C, in blocks or clusters:
    for Ko:
        TMA, or else the block, copies a tile of A and one of B to shared memory
        for Mwo and Nwo in warpgroups, for Kw, Mw, Nw: one MMA
    for each patch of one MMA's rows and 128 bytes of columns:
        each thread applies the epilogue to its part, and the patch is stored
"""

from __future__ import annotations

import math

from fuser.arch.mma import MmaMacro, Operand, macro_named, mma_of
from fuser.arch.targets import TENSOR_MEMORY_COLUMNS
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import LoadStoreOp, MemoryType, ParallelType
from fuser.ir.graph.operations import Alias
from fuser.ir.primitives.fragments import MmaOptions
from fuser.language.handles import Tensor, node_of
from fuser.scheduler.call import VECTOR_BYTES
from fuser.scheduler.nvfuser.mma_builder import MatmulParams, MmaBuilder
from fuser.scheduler.nvfuser.tiles import (
    PANEL_BYTES,
    WARP_SIZE,
    count_warps,
    epilogue_of,
    schedule_warp_tile_with_no_reduction,
    schedule_warp_tile_with_reduction,
    split_into_block_tiles,
    widest_swizzle,
)

_BLOCK_LOOPS, _TILE_LOOPS, _PATCH_LOOPS = 2, 3, 6  # of [tile rank Ko], [tile rank group Mw Nw Np]
_BAND = 8  # rows of tiles that run together, and so share B in the L2 cache
_WARPS_IN_A_GROUP = 4
_MOST_REGISTERS = 255  # of a thread
_FOUR_MATRICES = MmaOptions(MmaMacro.Hopper_64_16_16, operand=Operand.A)  # of one stmatrix


def schedule_for_groups(
    accumulator: Tensor, a: Tensor, b: Tensor, c: Tensor, builder: MmaBuilder, params: MatmulParams
) -> None:
    mma = mma_of(builder._macro)
    _check(accumulator, (a, b), builder, params)
    op = LoadStoreOp.Tma if params.async_gmem_load_operands else None
    tiles = {Operand.A: a.cache_after(op), Operand.B: b.cache_after(op)}
    held = accumulator.cache_after()
    c.cache_before()
    patch = c.cache_before(LoadStoreOp.Tma) if params.use_smem_epilogue else None

    split_into_block_tiles(accumulator, builder._tiles)
    accumulator.split(0, cluster := max(params.cluster, mma.blocks))
    accumulator.reorder({1: 2})
    accumulator.merge(0, band=_BAND)
    blocks = ParallelType.Persistent if params.persistent else ParallelType.BIDx
    accumulator.axis(0).parallelize(blocks)
    if cluster > 1:
        accumulator.axis(1).parallelize(ParallelType.Cluster)
    accumulator.propagate(parallel=True)

    has_loader = params.async_gmem_load_operands and params.double_buffer_smem_write
    for operand, tile in tiles.items():
        _schedule_load(tile, operand, builder, params)
        if has_loader:
            tile.specialize("loader")
    _schedule_product(accumulator, builder, has_loader, params.persistent)
    _schedule_epilogue(held, epilogue_of(accumulator), builder, c, patch)
    accumulator.inline_at(_BLOCK_LOOPS)
    for tile in tiles.values():
        tile.compute_at(accumulator, _TILE_LOOPS)


def _check(
    accumulator: Tensor, sources: tuple[Tensor, Tensor], builder: MmaBuilder, params: MatmulParams
) -> None:
    name = builder._macro.name
    if params.double_buffer_smem_read:
        raise ScheduleError(
            f"{name} reads shared memory itself, so double_buffer_smem_read has nothing to buffer."
        )
    rows, columns, _ = builder._tiles.warp_tile
    sums = rows * columns // (_WARPS_IN_A_GROUP * WARP_SIZE)
    if sums > _MOST_REGISTERS and not mma_of(builder._macro).sums_in_tensor_memory:
        raise ScheduleError(
            f"The sums of a warpgroup's {rows} x {columns} tile take {sums} registers a thread, "
            f"and it has {_MOST_REGISTERS}. Use a smaller warp_tile."
        )
    for source, tensor in zip(sources, accumulator.producers, strict=True):
        while isinstance(node_of(tensor).operation, Alias):
            tensor = tensor.producers[0]
        if tensor is not source:
            raise ScheduleError(
                f"{name} reads {source.name} as it arrives in shared memory, so schedule_matmul "
                f"cannot compute {tensor.name} on the way. Compile the fusion unscheduled."
            )


def _schedule_load(
    tile: Tensor, operand: Operand, builder: MmaBuilder, params: MatmulParams
) -> None:
    is_k_major = builder._is_k_major(operand)
    if operand is Operand.B and mma_of(builder._macro).blocks == 2:
        tile.split(-2, builder._macro.shape[1] // 2)  # each block holds half of an MMA's columns
        tile.split(-3, 2)
        tile.axis(-3).parallelize(ParallelType.Pair)
    if not is_k_major:
        tile.reorder({-2: -1})
    tile.set_memory_type(MemoryType.Shared)
    tile.set_storage(swizzle=widest_swizzle(tile))
    tile.circular_buffer(params.stages)
    if params.async_gmem_load_operands:
        _bind_last(tile, ParallelType.Bulk, ParallelType.Bulk)
        return
    tile.merge(-2)
    tile.split(-1, VECTOR_BYTES // tile.dtype.itemsize)
    tile.split(-2, WARP_SIZE)
    tile.split(-3, _WARPS_IN_A_GROUP)
    tile.split(-4, math.prod(count_warps(builder._tiles)))
    _bind_last(
        tile, ParallelType.TIDz, ParallelType.TIDy, ParallelType.TIDx, ParallelType.Vectorize
    )


def _schedule_product(
    accumulator: Tensor, builder: MmaBuilder, has_loader: bool, is_persistent: bool
) -> None:
    """It ends in [Ko group Kw Mw Nw], and one MMA."""
    schedule_warp_tile_with_reduction(accumulator, builder._tiles)
    _bind_groups(accumulator, _TILE_LOOPS)
    accumulator.axis(_TILE_LOOPS + 1).parallelize(ParallelType.Unroll)
    accumulator.apply_mma_swizzle(builder.operand(Operand.Accumulator).build())
    if not mma_of(builder._macro).sums_in_tensor_memory:
        if has_loader:
            accumulator.overlap()
        return
    accumulator.set_memory_type(MemoryType.Tensor)
    if has_loader:
        accumulator.specialize("issuer")
        if is_persistent and 2 * _columns(builder) <= TENSOR_MEMORY_COLUMNS:
            accumulator.double_buffer()  # the next tile's MMAs run under this one's epilogue


def _columns(builder: MmaBuilder) -> int:
    """Of tensor memory, for one block's sums."""
    block = builder._tiles.cta_tile
    return block.n * block.m // builder._macro.shape[0]


def _schedule_epilogue(
    held: Tensor, epilogue: list[Tensor], builder: MmaBuilder, c: Tensor, patch: Tensor | None
) -> None:
    macro, (rows, columns, depth) = builder._macro, builder._macro.shape
    width = math.gcd(columns, PANEL_BYTES // c.dtype.itemsize)
    schedule_warp_tile_with_no_reduction(held, builder._tiles)
    _bind_groups(held, _BLOCK_LOOPS)
    held.split(-1, width)
    held.reorder({-2: -3})
    held.propagate(to=epilogue, parallel=True)
    options = MmaOptions(macro_named(macro.family, rows, width, depth))
    if patch is not None:
        patch.set_memory_type(MemoryType.Shared)
        patch.set_storage(swizzle=widest_swizzle(patch))
        patch.double_buffer()
        _bind_last(c, ParallelType.Bulk, ParallelType.Bulk)
        epilogue.remove(c)
        in_registers = not mma_of(macro).sums_in_tensor_memory
        if in_registers and c.dtype.itemsize == 2 and width % 16 == 0:
            patch.copy_with(LoadStoreOp.StMatrix)
            held.split(-1, 16)
            held.reorder({-2: -3})
            options = _FOUR_MATRICES
    held.apply_mma_swizzle(options)
    held.propagate(to=epilogue, parallel=True)
    _bind_last(c if patch is None else patch, ParallelType.Vectorize)
    for tensor in reversed(epilogue):
        if not tensor.is_output:
            tensor.inline_at(_PATCH_LOOPS if tensor is patch else -1, best_effort=True)


def _bind_groups(tensor: Tensor, axis: int) -> None:
    tensor.merge(axis)
    if tensor.axis(axis).extent != 1:
        tensor.axis(axis).parallelize(ParallelType.TIDz)


def _bind_last(tensor: Tensor, *kinds: ParallelType) -> None:
    for axis, kind in zip(tensor.axes[-len(kinds) :], kinds, strict=True):
        axis.parallelize(kind)
