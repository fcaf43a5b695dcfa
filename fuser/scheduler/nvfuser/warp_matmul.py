"""One product on the warp-level tensor cores of Volta, Turing and Ampere.

for Mo, No in blocks:
    for Ko:
        the block copies a tile of A and one of B to shared memory
        for Mwo, Nwo in warps, for Kw:
            each warp reads its fragments into registers
            for Mw, Nw: one MMA
    each thread applies the epilogue to its part of the accumulator and stores it
"""

from __future__ import annotations

from dataclasses import dataclass

from fuser.arch.mma import Operand, mma_of
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import LoadStoreOp, MemoryType, ParallelType
from fuser.language.handles import Tensor
from fuser.scheduler.call import VECTOR_BYTES
from fuser.scheduler.nvfuser.mma_builder import MatmulParams, MmaBuilder
from fuser.scheduler.nvfuser.tiles import (
    epilogue_of,
    schedule_contiguous_vector_load,
    schedule_warp_tile_with_reduction,
    split_into_block_tiles,
    widest_swizzle,
)

_BLOCK_LOOPS, _TILE_LOOPS, _FRAGMENT_LOOPS = 2, 3, 6  # of [Mo No Ko Mwo Nwo Kw Mw Nw Mi Ni Ki]
_PARALLEL = {0: ParallelType.BIDx, 1: ParallelType.BIDy, 3: ParallelType.TIDz, 4: ParallelType.TIDy}


@dataclass(frozen=True)
class _Staging:
    """An operand's way to the MMA: global memory, perhaps registers, `tile`, `fragments`."""

    operand: Operand
    source: Tensor
    tile: Tensor
    fragments: Tensor


def schedule_for_warps(
    accumulator: Tensor, a: Tensor, b: Tensor, builder: MmaBuilder, params: MatmulParams
) -> None:
    if params.persistent or params.cluster > 1 or params.use_smem_epilogue:
        raise ScheduleError(
            "persistent, cluster and use_smem_epilogue are for Hopper's and Blackwell's macros, "
            f"not for {builder._macro.name}."
        )
    operands = [_stage(a, Operand.A, builder, params), _stage(b, Operand.B, builder, params)]
    epilogue = epilogue_of(accumulator)
    split_into_block_tiles(accumulator, builder._tiles)
    accumulator.propagate()
    schedule_warp_tile_with_reduction(accumulator, builder._tiles)
    for staging in operands:
        _schedule_tile_copy(staging, builder)
        _schedule_fragments(staging, builder, accumulator)
    accumulator.apply_mma_swizzle(builder.operand(Operand.Accumulator).build())
    for axis, kind in _PARALLEL.items():
        accumulator.axis(axis).parallelize(kind)
    accumulator.propagate(to=epilogue, parallel=True)

    accumulator.inline_at(_BLOCK_LOOPS)
    for tensor in reversed(epilogue):
        if not tensor.is_output:
            tensor.inline_at(-1, best_effort=True)
    for staging in operands:
        staging.source.compute_at(accumulator, _TILE_LOOPS)
        staging.fragments.compute_at(accumulator, _FRAGMENT_LOOPS)
        if params.double_buffer_smem_write:
            staging.tile.circular_buffer(params.stages)
        if params.double_buffer_smem_read:
            staging.fragments.double_buffer()


def _stage(source: Tensor, operand: Operand, builder: MmaBuilder, params: MatmulParams) -> _Staging:
    mma, op = mma_of(builder._macro), builder.operand(operand).ld_matrix()
    if params.async_gmem_load_operands:
        tile = source.cache_after(LoadStoreOp.CpAsync)
    elif params.double_buffer_smem_write:  # a pipeline starts at global memory
        tile = source.cache_after()
    else:
        tile = source.cache_after().cache_after()
    tile.set_memory_type(MemoryType.Shared)
    fragments = tile.cache_after(op if mma.has_ldmatrix(op is LoadStoreOp.LdMatrix) else None)
    return _Staging(operand, source, tile, fragments)


def _schedule_tile_copy(staging: _Staging, builder: MmaBuilder) -> None:
    tile = staging.tile
    if not builder._is_k_major(staging.operand):
        tile.reorder({-2: -1})  # so that neighbouring threads copy neighbouring memory
    if (swizzle := widest_swizzle(tile)) > VECTOR_BYTES:
        tile.set_storage(swizzle=swizzle)
    tile.merge(-2)
    schedule_contiguous_vector_load(tile, builder._tiles, VECTOR_BYTES // tile.dtype.itemsize)
    if (registers := tile.producers[0]) is not staging.source:
        tile.propagate(to=[registers], parallel=True)
        registers.axis(-1).parallelize(ParallelType.Vectorize)


def _schedule_fragments(staging: _Staging, builder: MmaBuilder, accumulator: Tensor) -> None:
    chain = [staging.fragments]
    while (following := chain[-1].consumers[0]) is not accumulator:
        chain.append(following)
    accumulator.propagate(to=chain)
    last = chain[-1]
    if builder._macro.family != "Volta" and staging.operand is Operand.A:
        last.reorder({-2: -3})  # [Mi Ni Ki] to [Ni Mi Ki]
    last.apply_mma_swizzle(builder.operand(staging.operand).build())
    last.propagate(to=chain[:-1], parallel=True)
    staging.fragments.axis(-1).parallelize(ParallelType.Vectorize)
