"""Definitions and scheduling steps that the cases of several architectures share."""

import torch

import fuser
from fuser import MemoryType, MmaLayout, Operand, ParallelType, ops
from fuser.scheduler import (
    GemmTile,
    MatmulParams,
    MatMulTileOptions,
    MmaBuilder,
    schedule_contiguous_vector_load,
    schedule_matmul,
)

# The order of the product's dimensions, then of A's and of B's.
DIMENSIONS = {
    MmaLayout.TT: ("mkn", "mk", "kn"),
    MmaLayout.TN: ("mnk", "mk", "nk"),
    MmaLayout.NT: ("kmn", "km", "kn"),
    MmaLayout.NN: ("mkn", "km", "nk"),
}


def operand_shapes(layout, m=None, n=None, k=None):
    sizes = {"m": m, "n": n, "k": k}
    return [[sizes[name] for name in names] for names in DIMENSIONS[layout][1:]]


def multiply(a, b, layout=MmaLayout.TN):
    """The product of two matrices, with the broadcasts of a and b that it reads."""
    order, *sides = DIMENSIONS[layout]
    wide = []
    for matrix, names in zip((a, b), sides, strict=True):
        if order.index(names[0]) > order.index(names[1]):
            matrix = ops.permute(matrix, [1, 0])
        wide.append(ops.broadcast(matrix, [name not in names for name in order]))
    return ops.fused_multiply_sum(*wide, [order.index("k")]), *wide


def matmul_fusion(layout=MmaLayout.TN, m=None, n=None, k=None, dtype=torch.float16):
    """A fusion of the inputs a and b, their broadcasts a_wide and b_wide, and the output c."""
    fusion = fuser.Fusion()
    a_shape, b_shape = operand_shapes(layout, m, n, k)
    a, b = fusion.input(a_shape, dtype, "a"), fusion.input(b_shape, dtype, "b")
    c, a_wide, b_wide = multiply(a, b, layout)
    a_wide.named("a_wide"), b_wide.named("b_wide")
    fusion.output(c.named("c"))
    return fusion


def pick(fusion, names):
    return [fusion[name] for name in names.split()]


def arrange(tensor, old, new):
    """Reorder the last axes, given one letter for each in the old order and in the new."""
    tensor.reorder({old.index(name) - len(old): new.index(name) - len(new) for name in old})


def bind(tensor, **axes):
    """bind(t, BIDx=0) runs axis 0 over blockIdx.x."""
    for kind, axis in axes.items():
        tensor.axis(axis).parallelize(ParallelType[kind])


def tile_for_blocks(tensor, tiles):
    """[M N] becomes [Mo No M N]."""
    tensor.split(-2, tiles.cta_tile.m)
    tensor.split(-1, tiles.cta_tile.n)
    tensor.reorder({-3: -2})


def tile_depth(accumulator, tiles):
    """[M N K] becomes [Ko M N K]."""
    accumulator.split(-1, tiles.cta_tile.k)
    accumulator.reorder({-2: -4})


def copy_in_vectors(tiles, *chain):
    """The whole block copies a tile along this chain, whose last tensor is in shared memory."""
    for tensor in chain:
        tensor.merge(-2)
        schedule_contiguous_vector_load(tensor, tiles, 8)
    chain[-1].set_memory_type(MemoryType.Shared)


def lay_out(builder, operand, *tensors):
    for tensor in tensors:
        tensor.apply_mma_swizzle(builder.operand(operand).build())


def lay_out_ldmatrix_operands(builder, a_fragments, a_wide, b_fragments, b_wide):
    arrange(a_wide, "mnk", "nmk")
    lay_out(builder, Operand.A, a_fragments, a_wide)
    lay_out(builder, Operand.B, b_fragments, b_wide)


def one_instruction(macro, layout):
    """A product of exactly one macro's tile, whose operands pass through shared memory."""
    tile, order = GemmTile(*macro.shape), DIMENSIONS[layout][0]
    fusion = matmul_fusion(layout, *tile)
    a_wide, b_wide, c = pick(fusion, "a_wide b_wide c")
    builder = MmaBuilder(macro, MatMulTileOptions(tile, tile, tile)).layout(layout)
    builder.configure_mma(c)
    accumulator = c.cache_before()
    builder.accumulator_tv(accumulator)

    is_volta = macro.family == "Volta"
    for operand, wide in ((Operand.A, a_wide), (Operand.B, b_wide)):
        shared = wide.cache_after()
        shared.set_memory_type(MemoryType.Shared)
        if layout is MmaLayout.NN:  # both were permuted, so store them as the inputs lie
            shared.set_storage([2, 1, 0])
        fragments = shared.cache_after(None if is_volta else builder.operand(operand).ld_matrix())
        arrange(fragments, order, "nmk" if operand is Operand.A and not is_volta else "mnk")
        lay_out(builder, operand, fragments)
    arrange(accumulator, order, "mnk")
    lay_out(builder, Operand.Accumulator, accumulator, c)
    return fusion


def by_schedule_matmul(macro, layout, dtype=torch.float16, **options):
    fusion = matmul_fusion(layout, dtype=dtype)
    tiles = MatMulTileOptions(instruction_tile=GemmTile(*macro.shape))
    params = MatmulParams(MmaBuilder(macro, tiles).layout(layout), tile_sizes=tiles, **options)
    schedule_matmul(*pick(fusion, "c a b"), params)
    return fusion
