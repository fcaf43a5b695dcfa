"""A recipe as calls of primitives, from top to bottom.

Every tensor begins with one axis over all tiles, bound to blocks, and if the kernel streams, with
the loop over columns. Behind those, operands pass through swizzled tiles in shared memory, and
results of products and all pointwise work lie in registers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fuser.scheduler.tiled import loads, pointwise
from fuser.scheduler.tiled.structure import Structure
from fuser.scheduler.tiled.tensor_memory import LaneTiling
from fuser.scheduler.tiled.tiling import Tiling

if TYPE_CHECKING:
    from fuser.scheduler.tiled.recipe import Tiled


def schedule(recipe: Tiled, structure: Structure) -> None:
    fusion, labels = structure.fusion, structure.labels
    tiling = (LaneTiling if recipe.family == "Blackwell" else Tiling)(recipe, structure)
    for label in recipe.bounded:
        for product in (p for p in structure.products if label in labels[p]):
            product.bound(labels[product].index(label), tiling.sizes[label])

    # All new tensors come first, as a cache cannot be added to what has been laid out.
    routes = loads.add_routes(tiling)
    column_caches = pointwise.cache_side_inputs(tiling)
    stored = zip(fusion.outputs, recipe.stores_by_tma, strict=True)
    patches = {output: tiling.add_patch(output) for output, by_tma in stored if by_tma}

    depths = {product: tiling.tile_product(product) for product in structure.products}
    for route in routes:
        loads.schedule_route(tiling, route, depths)
    factors = tiling.pass_factors()
    pointwise.spread(tiling, patches)
    tiling.finish(factors)
    for cache in column_caches:
        pointwise.stage_column_values(tiling, cache)

    for tensor in reversed(fusion._live.order):
        if position := tiling.positions.get(tensor):
            tensor.inline_at(position, best_effort=True)
