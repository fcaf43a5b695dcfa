"""Hand schedules on ldmatrix and m16n8k16, from one product up to matmul-softmax-matmul."""

import torch
from architectures.steps import (
    bind,
    copy_in_vectors,
    lay_out,
    lay_out_ldmatrix_operands,
    matmul_fusion,
    multiply,
    pick,
    tile_depth,
    tile_for_blocks,
)

import fuser
from fuser import LoadStoreOp, MemoryType, MmaLayout, MmaMacro, Operand, Swizzle, ops
from fuser.scheduler import (
    GemmTile,
    MatMulTileOptions,
    MmaBuilder,
    schedule_warp_tile_with_no_reduction,
    schedule_warp_tile_with_reduction,
)

HALF = torch.float16


class Product:
    """One TN product, with the ldmatrix reads of its shared tiles and its accumulator."""

    def __init__(self, result, a_tile, b_tile, tiles, macro=MmaMacro.Ampere_16_8_16):
        self.tiles, (self.a_wide, self.b_wide) = tiles, result.producers
        self.builder = MmaBuilder(macro, tiles).layout(MmaLayout.TN)
        self.builder.configure_mma(result)
        self.a_fragments = a_tile.cache_after(LoadStoreOp.LdMatrix)
        self.b_fragments = b_tile.cache_after(LoadStoreOp.LdMatrix)
        self.accumulator = result.cache_before()
        self.builder.accumulator_tv(self.accumulator)

    def tile_for_warps(self, destination):
        """The accumulator becomes [Mo No Ko Mwo Nwo Kw Mw Nw Mi Ni Ki], fed inside Nw."""
        schedule_warp_tile_with_reduction(self.accumulator, self.tiles)
        schedule_warp_tile_with_no_reduction(destination, self.tiles)
        self.a_fragments.compute_at(self.accumulator, -4)
        self.b_fragments.compute_at(self.accumulator, -4)

    def lay_out(self, *results):
        lay_out_ldmatrix_operands(
            self.builder, self.a_fragments, self.a_wide, self.b_fragments, self.b_wide
        )
        lay_out(self.builder, Operand.Accumulator, self.accumulator, *results)
        bind(self.accumulator, TIDz=3, TIDy=4)


def _finish(product, c, first_copies):
    """The common part of a single product whose output is [Mo No M N] already."""
    for source in c.fusion.inputs:
        source.compute_at(c, 2)
    tile_depth(product.accumulator, product.tiles)
    for copy in first_copies:
        copy.compute_at(product.accumulator, 3)
    product.tile_for_warps(c)
    product.lay_out(c)
    bind(c, BIDx=0, BIDy=1, TIDz=2, TIDy=3)


def _through_registers(source):
    staged = source.cache_after()
    return staged, staged.cache_after()


def with_cp_async(tiles=None, padding=0):
    fusion, tiles = matmul_fusion(), tiles or MatMulTileOptions()
    a, b, c = pick(fusion, "a b c")
    a_tile, b_tile = a.cache_after(LoadStoreOp.CpAsync), b.cache_after(LoadStoreOp.CpAsync)
    product = Product(c, a_tile, b_tile, tiles)
    tile_for_blocks(c, tiles)
    _finish(product, c, [a_tile, b_tile])
    for tile in (a_tile, b_tile):
        copy_in_vectors(tiles, tile)
        tile.set_storage(padding=padding)
    return fusion


def swizzled_and_double_buffered():
    fusion, tiles = matmul_fusion(), MatMulTileOptions()
    a, b, c = pick(fusion, "a b c")
    a_tile, b_tile = a.cache_after(LoadStoreOp.CpAsync), b.cache_after(LoadStoreOp.CpAsync)
    product = Product(c, a_tile, b_tile, tiles, MmaMacro.Turing_16_8_16)
    tile_for_blocks(c, tiles)
    _finish(product, c, [a_tile, b_tile])
    for tile in (a_tile, b_tile):
        tile.split(-2, 8)
        tile.split(-2, 2)
        tile.split(-1, 8)  # rows [16 4 2], columns [4 8]
        tile.swizzle(Swizzle.XOR, -4, -2)
        tile.merge(-4)
        tile.merge(-3)  # [16 32 8]
        tile.split(-3, 4)
        tile.split(-3, 2)
        bind(tile, TIDz=-4, TIDy=-3, TIDx=-2, Vectorize=-1)
        tile.set_memory_type(MemoryType.Shared)
    for tensor in (a_tile, b_tile, product.a_fragments, product.b_fragments):
        tensor.double_buffer()
    return fusion


def strided_batch():
    """a[B0, M, B1, K] and b[B0, N, B1, K] give c[B0, M, N, B1]."""
    fusion, tiles = fuser.Fusion(), MatMulTileOptions()
    a, b = fusion.input([None] * 4, HALF, "a"), fusion.input([None] * 4, HALF, "b")
    a_wide = ops.broadcast(a, [False, False, True, False, False])
    b_wide = ops.broadcast(b, [False, True, False, False, False])
    c = ops.fused_multiply_sum(a_wide, b_wide, [4]).named("c")
    fusion.output(c)

    a_chain, b_chain = _through_registers(a), _through_registers(b)
    product = Product(c, a_chain[-1], b_chain[-1], tiles)
    c.reorder({-1: 0})
    tile_for_blocks(c, tiles)
    c.merge(0)
    c.merge(0)  # [B1*B0*Mo No M N]
    _finish(product, c, [a_chain[0], b_chain[0]])
    copy_in_vectors(tiles, *a_chain)
    copy_in_vectors(tiles, *b_chain)
    return fusion


def view_in_front():
    """a[M, Ko, Ki] is read as a[M, K]."""
    fusion, tiles = fuser.Fusion(), MatMulTileOptions()
    a, b = fusion.input([None] * 3, HALF, "a"), fusion.input([None] * 2, HALF, "b")
    flat = ops.view(a, [a.shape[0], -1])
    c = multiply(flat, b)[0].named("c")
    fusion.output(c)

    a_staged, a_tile, b_chain = a.cache_after(), flat.cache_after(), _through_registers(b)
    product = Product(c, a_tile, b_chain[-1], tiles)
    tile_for_blocks(c, tiles)
    _finish(product, c, [a_staged, b_chain[0]])
    flat.merge(-2)
    copy_in_vectors(tiles, a_staged, a_tile)
    copy_in_vectors(tiles, *b_chain)
    flat.compute_at(a_tile, -2)
    return fusion


def _schedule_first_product(first, result, destination, x_chain, y_chain):
    """`result` is [Mo No M N] already; `destination` takes it to shared memory."""
    for staged, _ in (x_chain, y_chain):
        staged.producers[0].compute_at(result, 2)
    tile_depth(first.accumulator, first.tiles)
    for staged, _ in (x_chain, y_chain):
        staged.compute_at(first.accumulator, 3)
    first.tile_for_warps(destination)
    copy_in_vectors(first.tiles, *x_chain)
    copy_in_vectors(first.tiles, *y_chain)
    destination.set_memory_type(MemoryType.Shared)


def _schedule_second_product(second, out, middle, middle_position, z_chain):
    tile_for_blocks(out, second.tiles)
    z_chain[0].producers[0].compute_at(out, 2)
    middle.compute_at(out, 2)
    tile_depth(second.accumulator, second.tiles)
    middle.compute_at(second.accumulator, middle_position)
    z_chain[0].compute_at(second.accumulator, 3)
    second.tile_for_warps(out)
    copy_in_vectors(second.tiles, *z_chain)
    second.lay_out(out)
    bind(out, BIDx=0, TIDz=2, TIDy=3)


def chain_fusion(m, n, k, q):
    """out = (x[m, k] y[q, k]^T) z[n, q]^T."""
    fusion = fuser.Fusion()
    x, y = fusion.input([m, k], HALF, "x"), fusion.input([q, k], HALF, "y")
    z = fusion.input([n, q], HALF, "z")
    middle = multiply(x, y)[0].named("middle")
    rounded = ops.cast(middle, HALF).named("rounded")
    fusion.output(multiply(rounded, z)[0].named("out"))
    return fusion


def schedule_chain(fusion):
    """Each step of the second product's K loop computes the tile of the first that it needs."""
    x, y, z, middle, rounded, out = pick(fusion, "x y z middle rounded out")
    x_chain, y_chain, z_chain = map(_through_registers, (x, y, z))
    middle_tile = rounded.cache_after()
    first_tiles = MatMulTileOptions(GemmTile(128, 64, 32), GemmTile(64, 32, 32))
    second_tiles = MatMulTileOptions(GemmTile(128, 32, 64), GemmTile(64, 16, 64))
    first = Product(middle, x_chain[-1], y_chain[-1], first_tiles)
    second = Product(out, middle_tile, z_chain[-1], second_tiles)

    _schedule_second_product(second, out, middle, 3, z_chain)
    _schedule_first_product(first, middle, middle_tile, x_chain, y_chain)
    middle.compute_at(middle_tile, -3)
    first.lay_out(middle_tile, rounded, middle)
    middle.compute_at(middle_tile, -2)
    bind(middle_tile, TIDz=2, TIDy=3)
    bind(out, BIDy=1)
    return fusion


def attention_fusion(queries, keys, head, is_masked=False):
    """out = softmax(q k^T) v^T, with the softmax written out."""
    fusion = fuser.Fusion()
    q, k = fusion.input([queries, head], HALF, "q"), fusion.input([keys, head], HALF, "k")
    v = fusion.input([head, keys], HALF, "v")
    scores = multiply(q, k)[0].named("scores")
    if is_masked:
        mask = fusion.input([queries, keys], HALF, "mask")
        bias = ((1 - mask).named("hidden") * -10000.0).named("bias")
        scores = (scores + bias).named("biased")
    top = ops.max(scores, [1]).named("top")
    centred = (scores - ops.broadcast(top, [False, True]).named("top_wide")).named("centred")
    weights = ops.exp(centred).named("weights")
    total = ops.sum(weights, [1]).named("total")
    scale = ops.reciprocal(ops.broadcast(total, [False, True]).named("total_wide")).named("scale")
    rounded = ops.cast((weights * scale).named("shares"), HALF).named("rounded")
    fusion.output(multiply(rounded, v)[0].named("out"))
    return fusion


def _spread_columns(tensor):
    """[S] becomes [1 32 4]: four neighbouring keys for each lane."""
    tensor.split(-1, 128)
    tensor.split(-1, 4)


def _spread_rows_and_columns(tensor):
    """[M S] becomes [8 2 2 1 32 4]: a row for each warp at a time."""
    _spread_columns(tensor)
    tensor.split(-4, 4)
    tensor.split(-4, 2)


def schedule_attention_by_rows(fusion):
    """The scores of whole rows go through shared memory, and each warp normalises a row."""
    q, k, v, scores, rounded, out = pick(fusion, "q k v scores rounded out")
    top, top_wide, weights = pick(fusion, "top top_wide weights")
    total, total_wide, scale = pick(fusion, "total total_wide scale")
    tiles = MatMulTileOptions(GemmTile(32, 128, 32), GemmTile(16, 64, 32))
    q_chain, k_chain, v_chain = map(_through_registers, (q, k, v))
    first = Product(scores, q_chain[-1], k_chain[-1], tiles)
    second = Product(out, rounded, v_chain[-1], tiles)
    row = scores.cache_after()

    _schedule_second_product(second, out, scores, 2, v_chain)
    scores.split(-1, tiles.cta_tile.n)
    scores.reorder({1: 2})
    _schedule_first_product(first, scores, scores, q_chain, k_chain)
    first.lay_out(scores)
    bind(scores, TIDz=2, TIDy=3)

    _spread_rows_and_columns(top)
    top_of_lane = top.rfactor([-1])
    _spread_rows_and_columns(total)
    total_of_lane = total.rfactor([-1])
    weights.compute_at(total_of_lane, 4)
    _spread_columns(weights)
    top_wide.compute_at(weights, -2)
    row.compute_at(top_of_lane, 4)
    _spread_columns(row)
    if len(fusion.inputs) > 3:
        hidden, bias, biased = pick(fusion, "hidden bias biased")
        top_of_lane.propagate(-1, [biased, bias, hidden])
        for tensor in (bias, hidden):
            tensor.inline_at(-1)
        bind(biased, TIDx=-2)
    _spread_rows_and_columns(rounded)
    total_wide.compute_at(rounded, -2)
    rounded.set_memory_type(MemoryType.Shared)

    for tensor in (rounded, top_of_lane, top_wide, weights, total_of_lane, total_wide, scale):
        bind(tensor, TIDx=-2, TIDz=2, TIDy=3)
    for tensor in (top, total):
        bind(tensor, TIDx=-1, TIDz=2, TIDy=3)
    return fusion
