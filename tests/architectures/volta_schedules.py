"""Hand schedules that share a product's K among warps, and among blocks."""

from architectures.steps import (
    arrange,
    bind,
    copy_in_vectors,
    lay_out,
    matmul_fusion,
    pick,
    tile_depth,
    tile_for_blocks,
)

from fuser import MmaLayout, MmaMacro, Operand
from fuser.scheduler import (
    GemmTile,
    MatMulTileOptions,
    MmaBuilder,
    schedule_warp_tile_with_no_reduction,
    schedule_warp_tile_with_reduction,
)


def _split_k(warp_depth, cut_depth, serial_depth_axes):
    """`cut_depth` tiles K and returns the position of the tile copies."""
    fusion = matmul_fusion()
    a, b, a_wide, b_wide, c = pick(fusion, "a b a_wide b_wide c")
    tiles = MatMulTileOptions(
        warp_tile=GemmTile(64, 64, warp_depth), instruction_tile=GemmTile(16, 16, 4)
    )
    builder = MmaBuilder(MmaMacro.Volta_16_16_4, tiles).layout(MmaLayout.TN)
    builder.configure_mma(c)

    a_staged, b_staged = a.cache_after(), b.cache_after()
    a_tile, b_tile = a_wide.cache_after(), b_wide.cache_after()
    a_fragments, b_fragments = a_tile.cache_after(), b_tile.cache_after()
    total = c.cache_before()

    tile_for_blocks(c, tiles)
    a.compute_at(c, 2)
    b.compute_at(c, 2)
    position = cut_depth(total, tiles)
    a_staged.compute_at(total, position)
    b_staged.compute_at(total, position)

    schedule_warp_tile_with_reduction(total, tiles)
    partial = total.rfactor(serial_depth_axes)
    builder.accumulator_tv(partial)
    schedule_warp_tile_with_no_reduction(c, tiles)
    a_fragments.compute_at(partial, -4)
    b_fragments.compute_at(partial, -4)

    arrange(a_tile, "mnk", "nmk")
    copy_in_vectors(tiles, a_staged, a_tile)
    copy_in_vectors(tiles, b_staged, b_tile)
    lay_out(builder, Operand.A, a_fragments)
    lay_out(builder, Operand.B, b_fragments)
    lay_out(builder, Operand.Accumulator, partial, total, c)
    a_wide.compute_at(a_tile, -2)
    b_wide.compute_at(b_tile, -2)
    bind(a_fragments, Vectorize=-1)
    bind(b_fragments, Vectorize=-1)
    return fusion, partial, total, c


def split_k_across_warps():
    """Two warps take half of each K tile; a block reduction over TIDy adds their sums."""

    def cut_depth(total, tiles):
        tile_depth(total, tiles)
        return 3

    # [Mo No Ko Mwo*Nwo Kwo Mw Nw Kw Mi Ni Ki], where all of K but Kwo stays in one warp
    fusion, partial, total, c = _split_k(16, cut_depth, [-9, -4, -1])
    bind(partial, BIDx=0, BIDy=1, TIDz=3, TIDy=4)
    bind(total, TIDz=2, TIDy=3)
    bind(c, BIDx=0, BIDy=1, TIDz=2)
    return fusion


def split_k_across_blocks():
    """Two blocks take alternate K tiles; a grid reduction over BIDz adds their sums."""

    def cut_depth(total, tiles):
        total.split(-1, tiles.cta_tile.k)
        total.split(-2, 2)
        arrange(total, "mnozk", "zomnk")
        return 4

    # [Mo No 2 Ko Mwo Nwo Kw Mw Nw Mi Ni Ki], where all of K but the 2 stays in one block
    fusion, partial, total, c = _split_k(32, cut_depth, [-9, -6, -1])
    bind(partial, BIDx=0, BIDy=1, BIDz=2, TIDz=4, TIDy=5)
    bind(total, BIDx=0, BIDy=1, BIDz=2, TIDz=3, TIDy=4)
    bind(c, BIDx=0, BIDy=1, TIDz=2, TIDy=3)
    return fusion
