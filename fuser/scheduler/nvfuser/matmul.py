"""`schedule_matmul`: it checks its arguments, and hands over to the recipe for the macro's kind."""

from __future__ import annotations

from fuser.arch.mma import Issuer, MmaLayout, mma_of
from fuser.errors import ScheduleError
from fuser.ir.graph.axes import Dim
from fuser.ir.graph.records import Node
from fuser.ir.graph.relations import downward
from fuser.ir.primitives.recording import check_count
from fuser.language.handles import Tensor, node_of, tensor_of
from fuser.scheduler.kinds import is_product, is_reduction
from fuser.scheduler.nvfuser.group_matmul import schedule_for_groups
from fuser.scheduler.nvfuser.mma_builder import MatmulParams, MmaBuilder
from fuser.scheduler.nvfuser.tiles import count_warps
from fuser.scheduler.nvfuser.warp_matmul import schedule_for_warps


def schedule_matmul(c: Tensor, a: Tensor, b: Tensor, params: MatmulParams) -> None:
    """Schedule the output c: the product of the input matrices a and b, or an epilogue of it."""
    builder = _checked_builder(params)
    product, mma = _product_of(c, a, b), mma_of(builder._macro)
    m, n, k = _roles(product, a, b, builder._layout)
    for source in (a, b):
        if source.dtype.itemsize != (size := mma.element_bytes):
            raise ScheduleError(
                f"schedule_matmul loads {8 * size}-bit inputs; {source.name} is {source.dtype}."
            )
    with node_of(c).graph.all_or_nothing():
        builder.configure_mma(product)
        accumulator = product.cache_before() if product.is_output else product
        builder.accumulator_tv(accumulator)
        accumulator.reorder({m: 0, n: 1, k: 2})
        if mma.issuer is Issuer.Warp:
            schedule_for_warps(accumulator, a, b, builder, params)
        else:
            schedule_for_groups(accumulator, a, b, c, builder, params)


def _checked_builder(params: MatmulParams) -> MmaBuilder:
    """One of our own, with the tiles that count."""
    if not isinstance(params, MatmulParams):
        raise ScheduleError(f"schedule_matmul takes a MatmulParams, not {params!r}.")
    given = params.mma_builder
    builder = MmaBuilder(given._macro, params.tile_sizes or given._tiles).layout(given._layout)
    macro, tiles = builder._macro, builder._tiles
    if tiles.instruction_tile != macro.shape:
        raise ScheduleError(
            f"{macro.name} computes a tile of {macro.shape}, but instruction_tile is "
            f"{tuple(tiles.instruction_tile)}. Make them equal."
        )
    if count_warps(tiles).k > 1:
        raise ScheduleError(
            f"schedule_matmul gives each warp the block's whole K of {tiles.cta_tile.k}, but "
            f"warp_tile.k is {tiles.warp_tile.k}. To share K among warps, use rfactor."
        )
    if params.stages not in (1, 2) and not params.async_gmem_load_operands:
        raise ScheduleError(
            f"A pipeline of {params.stages!r} stages needs async_gmem_load_operands. Set it, or "
            "use 2."
        )
    check_count(params.cluster, "A cluster's size")
    return builder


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
