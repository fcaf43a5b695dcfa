"""`schedule_matmul`: one product on the warp-level tensor cores of Volta, Turing and Ampere.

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

from fuser.arch.mma import Issuer, MmaLayout, Operand, mma_of
from fuser.errors import ScheduleError
from fuser.ir.graph.axes import Dim
from fuser.ir.graph.enums import LoadStoreOp, MemoryType, ParallelType
from fuser.ir.graph.records import Node
from fuser.ir.graph.relations import downward
from fuser.language.handles import Tensor, node_of, tensor_of
from fuser.scheduler.call import VECTOR_BYTES
from fuser.scheduler.kinds import is_product, is_reduction
from fuser.scheduler.nvfuser.mma_builder import MmaBuilder, check_instruction_tile
from fuser.scheduler.nvfuser.tiles import (
    MatMulTileOptions,
    count_warps,
    schedule_contiguous_vector_load,
    schedule_warp_tile_with_reduction,
)

_BLOCK_LOOPS, _TILE_LOOPS, _FRAGMENT_LOOPS = 2, 3, 6  # of [Mo No Ko Mwo Nwo Kw Mw Nw Mi Ni Ki]
_PARALLEL = {0: ParallelType.BIDx, 1: ParallelType.BIDy, 3: ParallelType.TIDz, 4: ParallelType.TIDy}


@dataclass(slots=True)
class MatmulParams:
    """The choices of `schedule_matmul`. Without `tile_sizes`, the builder's tiles are used."""

    mma_builder: MmaBuilder
    tile_sizes: MatMulTileOptions | None = None
    async_gmem_load_operands: bool = False
    double_buffer_smem_write: bool = False
    double_buffer_smem_read: bool = False
    smem_double_buffer_stage: int = 2

    def __post_init__(self) -> None:
        if not isinstance(self.mma_builder, MmaBuilder):
            raise ScheduleError(f"MatmulParams takes an MmaBuilder, not {self.mma_builder!r}.")
        self.tile_sizes = self.tile_sizes or self.mma_builder._tiles


@dataclass(frozen=True)
class _Staging:
    """An operand's way to the MMA: global memory, perhaps registers, `tile`, `fragments`."""

    operand: Operand
    source: Tensor
    tile: Tensor
    fragments: Tensor


def schedule_matmul(c: Tensor, a: Tensor, b: Tensor, params: MatmulParams) -> None:
    """Schedule the output c: the product of the input matrices a and b, or an epilogue of it."""
    tiles = _checked_tiles(params)
    product = _product_of(c, a, b)
    macro, layout = params.mma_builder._macro, params.mma_builder._layout
    m, n, k = _roles(product, a, b, layout)
    builder = MmaBuilder(macro, tiles).layout(layout)
    graph = node_of(c).graph
    with graph.all_or_nothing():
        builder.configure_mma(product)
        accumulator = product.cache_before() if product.is_output else product
        builder.accumulator_tv(accumulator)
        operands = [_stage(a, Operand.A, builder, params), _stage(b, Operand.B, builder, params)]
        before = graph.live.leading_to([node_of(accumulator)])
        epilogue = [tensor_of(t) for t in graph.live.order if t not in before and not t.is_input]

        accumulator.reorder({m: 0, n: 1, k: 2})
        for axis, extent in reversed(list(enumerate(tiles.cta_tile))):
            accumulator.split(axis, extent)
        accumulator.reorder({2: 1, 4: 2})
        accumulator.propagate()
        schedule_warp_tile_with_reduction(accumulator, tiles)
        for staging in operands:
            _schedule_tile_copy(staging, builder, tiles)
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
                staging.tile.circular_buffer(params.smem_double_buffer_stage)
            if params.double_buffer_smem_read:
                staging.fragments.double_buffer()


def _checked_tiles(params: MatmulParams) -> MatMulTileOptions:
    if not isinstance(params, MatmulParams):
        raise ScheduleError(f"schedule_matmul takes a MatmulParams, not {params!r}.")
    macro, tiles = params.mma_builder._macro, params.tile_sizes or params.mma_builder._tiles
    if mma_of(macro).issuer is not Issuer.Warp:
        raise ScheduleError(
            f"schedule_matmul takes a Volta, Turing or Ampere macro, not {macro.name}. Compile "
            "the fusion unscheduled, and edit the kernel's `schedule` if you wish."
        )
    check_instruction_tile(macro, tiles)
    if count_warps(tiles).k > 1:
        raise ScheduleError(
            f"schedule_matmul gives each warp the block's whole K of {tiles.cta_tile.k}, but "
            f"warp_tile.k is {tiles.warp_tile.k}. To share K among warps, use rfactor."
        )
    stages = params.smem_double_buffer_stage
    if params.double_buffer_smem_write and stages != 2 and not params.async_gmem_load_operands:
        raise ScheduleError(
            f"A pipeline of {stages!r} stages needs async_gmem_load_operands. Set it, or use 2."
        )
    return tiles


def _product_of(c: Tensor, a: Tensor, b: Tensor) -> Tensor:
    for name, matrix in (("c", c), ("a", a), ("b", b)):
        is_placed = isinstance(matrix, Tensor) and (
            matrix.is_output if name == "c" else matrix.is_input and matrix.fusion is c.fusion
        )
        if not is_placed or matrix.ndim != 2:
            raise ScheduleError(
                f"schedule_matmul's {name} must be an {'output' if name == 'c' else 'input'} of "
                f"the fusion with 2 dimensions, not {matrix!r}. Use the primitives for others."
            )
    reductions = list(filter(is_reduction, node_of(c).graph.live.order))
    if len(reductions) != 1 or not is_product(reductions[0]):
        raise ScheduleError(
            "schedule_matmul needs a fusion with one product and no other reduction, but this "
            f"has: {', '.join(t.name for t in reductions) or 'none'}."
        )
    return tensor_of(reductions[0])


def _roles(product: Tensor, a: Tensor, b: Tensor, layout: MmaLayout) -> tuple[int, int, int]:
    """Which of the product's axes are M, N and K."""
    sides = [
        _axes_in(node_of(product), side, node_of(source)) for side, source in enumerate((a, b))
    ]
    (m, k), (other_k, n) = (
        sides[0] if layout.a_is_k_major else sides[0][::-1],
        sides[1][::-1] if layout.b_is_k_major else sides[1],
    )
    if k != other_k or not product.axis(k).is_reduction or len({m, n, k}) != len(product.axes):
        raise ScheduleError(
            f"{product.name} is not the product of {a.name} and {b.name} in layout {layout.name}. "
            "TT is A[M,K] B[K,N], TN is A[M,K] B[N,K], NT is A[K,M] B[K,N] and NN is A[K,M] "
            "B[N,K]: give the builder the one that fits."
        )
    return m, n, k


def _axes_in(product: Node, side: int, source: Node) -> list[int]:
    """The product's axis for each dimension of the input behind one of its operands."""
    path = [(product, product.operation.uses[side])]
    while (tensor := path[-1][1].tensor) is not source and len(tensor.producers) == 1:
        path.append((tensor, tensor.operation.uses[0]))
    axes = [Dim(0), Dim(1)] if tensor is source else []
    for consumer, use in reversed(path):
        axes = [axis for axis in downward(axes, consumer, use) if isinstance(axis, Dim)]
    if len(axes) != 2 or not set(axes) <= set(product.axes) or len(source.consumers) > 1:
        raise ScheduleError(
            f"Operand {'AB'[side]} of {product.name} must be unscheduled, and be made from "
            f"{source.name} alone, which nothing else may read. Are a and b in the right order?"
        )
    return [product.axes.index(axis) for axis in axes]


def _stage(source: Tensor, operand: Operand, builder: MmaBuilder, params: MatmulParams) -> _Staging:
    mma, op = mma_of(builder._macro), builder.operand(operand).ld_matrix()
    if source.dtype.itemsize != (size := mma.element_bytes):
        raise ScheduleError(
            f"schedule_matmul loads {8 * size}-bit inputs; {source.name} is {source.dtype}."
        )
    if params.async_gmem_load_operands:
        tile = source.cache_after(LoadStoreOp.CpAsync)
    elif params.double_buffer_smem_write:  # a pipeline starts at global memory
        tile = source.cache_after()
    else:
        tile = source.cache_after().cache_after()
    tile.set_memory_type(MemoryType.Shared)
    fragments = tile.cache_after(op if mma.has_ldmatrix(op is LoadStoreOp.LdMatrix) else None)
    return _Staging(operand, source, tile, fragments)


def _schedule_tile_copy(staging: _Staging, builder: MmaBuilder, tiles: MatMulTileOptions) -> None:
    tile = staging.tile
    if builder.operand(staging.operand).ld_matrix() is LoadStoreOp.LdMatrixTranspose:
        tile.reorder({-2: -1})  # so that neighbouring threads copy neighbouring memory
    tile.merge(-2)
    schedule_contiguous_vector_load(tile, tiles, VECTOR_BYTES // tile.dtype.itemsize)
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
