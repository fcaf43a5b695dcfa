"""A product's block, warp and instruction tiles, and the helpers that cut axes into them.

Mwo counts the warps along M, Mw the instruction tiles of one warp, and Mi is the instruction's
extent; likewise for N and K. For Hopper's and Blackwell's macros, a warp here is a warpgroup.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from fuser.arch.mma import Issuer, Macro, mma_of
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import ParallelType
from fuser.language.handles import Tensor, node_of, tensor_of

WARP_SIZE = 32
PANEL_BYTES = 128  # the widest swizzle


class GemmTile(NamedTuple):
    m: int
    n: int
    k: int


@dataclass(slots=True)
class MatMulTileOptions:
    """What one block, one warp and one MMA macro compute at a time."""

    cta_tile: GemmTile = GemmTile(128, 128, 32)  # noqa: RUF009
    warp_tile: GemmTile = GemmTile(64, 64, 32)  # noqa: RUF009
    instruction_tile: GemmTile = GemmTile(16, 8, 16)  # noqa: RUF009


def default_tiles(macro: Macro) -> MatMulTileOptions:
    mma, instruction = mma_of(macro), GemmTile(*macro.shape)
    if mma.issuer is Issuer.Warp:
        return MatMulTileOptions(instruction_tile=instruction)
    group = instruction._replace(k=PANEL_BYTES // mma.element_bytes)
    block = group._replace(m=2 * group.m) if mma.issuer is Issuer.Warpgroup else group
    return MatMulTileOptions(block, group, instruction)


def count_warps(tiles: MatMulTileOptions) -> GemmTile:
    """How many warps lie along each dimension of the block's tile."""
    if not isinstance(tiles, MatMulTileOptions):
        raise ScheduleError(f"Tiles are given as a MatMulTileOptions, not {tiles!r}.")
    for name in ("cta_tile", "warp_tile", "instruction_tile"):
        tile = getattr(tiles, name)
        if not isinstance(tile, GemmTile) or any(type(n) is not int or n < 1 for n in tile):
            raise ScheduleError(f"{name} must be a GemmTile of positive integers, not {tile!r}.")
    for outer, inner in (("cta_tile", "warp_tile"), ("warp_tile", "instruction_tile")):
        whole, part = getattr(tiles, outer), getattr(tiles, inner)
        if any(a % b for a, b in zip(whole, part, strict=True)):
            raise ScheduleError(
                f"{outer} {tuple(whole)} must be a multiple of {inner} {tuple(part)} in each of "
                "m, n and k."
            )
    return GemmTile(*(a // b for a, b in zip(tiles.cta_tile, tiles.warp_tile, strict=True)))


def split_into_block_tiles(accumulator: Tensor, tiles: MatMulTileOptions) -> None:
    """[M N K] becomes [Mo No Ko M N K]."""
    for axis, extent in reversed(list(enumerate(tiles.cta_tile))):
        accumulator.split(axis, extent)
    accumulator.reorder({2: 1, 4: 2})


def widest_swizzle(tile: Tensor) -> int:
    """Of a tile whose last axis runs along its rows."""
    return math.gcd((tile.axis(-1).extent or 0) * tile.dtype.itemsize, PANEL_BYTES)


def epilogue_of(accumulator: Tensor) -> list[Tensor]:
    """The tensors that it does not need, without the inputs. Producers come first."""
    live = node_of(accumulator).graph.live
    before = live.leading_to([node_of(accumulator)])
    return [tensor_of(t) for t in live.order if t not in before and not t.is_input]


def _check_ends_in(tensor: Tensor, extents: tuple[int, ...]) -> None:
    last = range(max(len(tensor.axes) - len(extents), 0), len(tensor.axes))
    if tuple(tensor.axis(number).extent for number in last) != extents:
        raise ScheduleError(
            f"To be cut into warp tiles, {tensor} must end in axes of the cta tile's extents, "
            f"{list(extents)}. Split and reorder it first."
        )


def schedule_warp_tile_with_reduction(tensor: Tensor, tiles: MatMulTileOptions) -> None:
    """[M N K] becomes [Mwo Nwo Kw Mw Nw Mi Ni Ki].

    If several warps share K, it becomes [Mwo*Nwo Kwo Mw Nw Kw Mi Ni Ki].
    """
    warps, warp, instruction = count_warps(tiles), tiles.warp_tile, tiles.instruction_tile
    _check_ends_in(tensor, tiles.cta_tile)
    with node_of(tensor).graph.all_or_nothing():
        tensor.split(-3, warp.m)
        tensor.split(-3, instruction.m)
        tensor.split(-2, warp.n)
        tensor.split(-2, instruction.n)
        if warps.k == 1:
            tensor.split(-1, instruction.k)
            _arrange(tensor, "Mwo Mw Mi Nwo Nw Ni Kw Ki", "Mwo Nwo Kw Mw Nw Mi Ni Ki")
        else:
            tensor.split(-1, warp.k)
            tensor.split(-1, instruction.k)
            _arrange(tensor, "Mwo Mw Mi Nwo Nw Ni Kwo Kw Ki", "Mwo Nwo Kwo Mw Nw Kw Mi Ni Ki")
            tensor.merge(-9)


def schedule_warp_tile_with_no_reduction(tensor: Tensor, tiles: MatMulTileOptions) -> None:
    """[M N] becomes [Mwo Nwo Mw Nw Mi Ni], with Mwo and Nwo merged if several warps share K."""
    warps, warp, instruction = count_warps(tiles), tiles.warp_tile, tiles.instruction_tile
    _check_ends_in(tensor, tiles.cta_tile[:2])
    with node_of(tensor).graph.all_or_nothing():
        tensor.split(-2, warp.m)
        tensor.split(-2, instruction.m)
        tensor.split(-1, warp.n)
        tensor.split(-1, instruction.n)
        _arrange(tensor, "Mwo Mw Mi Nwo Nw Ni", "Mwo Nwo Mw Nw Mi Ni")
        if warps.k > 1:
            tensor.merge(-6)


def schedule_contiguous_vector_load(
    tensor: Tensor, tiles: MatMulTileOptions, vector_word: int, vectorize: bool = True
) -> None:
    """[L] becomes [rounds, TIDz, TIDy, 32 TIDx, vector_word]: the whole block copies a tile."""
    warps = count_warps(tiles)
    if type(vector_word) is not int or vector_word < 1:
        raise ScheduleError(f"vector_word must be a positive integer, not {vector_word!r}.")
    with node_of(tensor).graph.all_or_nothing():
        tensor.split(-1, warps.m * warps.n * warps.k * WARP_SIZE * vector_word)
        tensor.split(-1, vector_word)
        tensor.split(-2, WARP_SIZE)
        tensor.split(-3, warps.n if warps.k == 1 else warps.k)
        tensor.axis(-4).parallelize(ParallelType.TIDz)
        tensor.axis(-3).parallelize(ParallelType.TIDy)
        tensor.axis(-2).parallelize(ParallelType.TIDx)
        if vectorize:
            tensor.axis(-1).parallelize(ParallelType.Vectorize)


def _arrange(tensor: Tensor, before: str, after: str) -> None:
    """Reorder the last axes, given their names in the old order and in the new."""
    old, new = before.split(), after.split()
    moves = {old.index(name) - len(old): place - len(new) for place, name in enumerate(new)}
    tensor.reorder({source: target for source, target in moves.items() if source != target})
