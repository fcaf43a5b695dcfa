"""Recipes made of schedule primitives. docs/tensor-cores.md describes them."""

from fuser.scheduler.attention import schedule_attention
from fuser.scheduler.nvfuser.matmul import schedule_matmul
from fuser.scheduler.nvfuser.mma_builder import MatmulParams, MmaBuilder
from fuser.scheduler.nvfuser.tiles import (
    GemmTile,
    MatMulTileOptions,
    schedule_contiguous_vector_load,
    schedule_warp_tile_with_no_reduction,
    schedule_warp_tile_with_reduction,
)

__all__ = [
    "GemmTile",
    "MatMulTileOptions",
    "MatmulParams",
    "MmaBuilder",
    "schedule_attention",
    "schedule_contiguous_vector_load",
    "schedule_matmul",
    "schedule_warp_tile_with_no_reduction",
    "schedule_warp_tile_with_reduction",
]
