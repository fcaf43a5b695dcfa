"""A recipe as calls of primitives, from top to bottom.

Every tensor begins with one axis over all tiles, bound to blocks, and if the kernel streams, with
the loop over columns. Behind those, operands pass through swizzled tiles in shared memory, and
results of products and all pointwise work lie in registers.
"""

from __future__ import annotations

from fuser.ir import primitives
from fuser.ir.graph.enums import ParallelType
from fuser.ir.graph.records import Graph
from fuser.scheduler.tiled import block_scales, loads, pointwise
from fuser.scheduler.tiled.accumulating import Accumulation, order_statements
from fuser.scheduler.tiled.chaining import chain_of
from fuser.scheduler.tiled.recipe import Tiled
from fuser.scheduler.tiled.structure import Structure, accumulate_sums, roll_maxima
from fuser.scheduler.tiled.tensor_memory import LaneTiling
from fuser.scheduler.tiled.tiling import Tiling


def apply(recipe: Tiled, graph: Graph) -> None:
    if not (holds_rows := recipe.row_blocks > 0):
        roll_maxima(graph, recipe.columns, recipe.slack)
    accumulate_sums(graph, recipe.dims, recipe.rows)
    structure = Structure(
        graph, *recipe.dims, recipe.prologue_in_registers, recipe.raw_inputs, holds_rows
    )
    labels = structure.labels
    tiling = (LaneTiling if recipe.mma.sums_in_tensor_memory else Tiling)(recipe, structure)
    for label in recipe.bounded:
        for product in (p for p in structure.products if label in labels[p]):
            most = tiling.sizes[label] * recipe.together(label)
            primitives.bound(product, labels[product].index(label), most)

    for product, start in chain_of(structure) if recipe.chains else ():
        primitives.start_from(product, start)

    # All new tensors come first, as a cache cannot be added to what has been laid out.
    if isinstance(tiling, LaneTiling):
        tiling.load_for_each_pass()
    routes = loads.add_routes(tiling)
    scales = block_scales.add_tiles(tiling)
    staged = pointwise.cache_side_inputs(tiling)
    stored = zip(graph.outputs, recipe.stores_by_tma, strict=True)
    patches = {output: tiling.add_patch(output) for output, by_tma in stored if by_tma}
    by_warps = [graph.outputs[number] for number, _ in recipe.stores_by_warps]
    patches |= {output: tiling.add_patch(output, by_tma=False) for output in by_warps}
    sums = [Accumulation(tiling, t, x) for t in structure.added if (x := recipe.addition)]

    depths = {product: tiling.tile_product(product) for product in structure.results}
    depths |= {each.product: each.tile_product() for each in sums}
    for route in routes:
        loads.schedule_route(tiling, route, depths)
    for tile in scales:
        block_scales.schedule(tiling, tile, depths)
    factors = tiling.pass_factors()
    sweeps = pointwise.spread(tiling, patches)
    has_one_tile = recipe.blocks is ParallelType.BIDx and not tiling.has_warpgroups
    for output, route in zip(by_warps, routes if has_one_tile else (), strict=False):
        for tensor in (route.tile, patches[output]):
            primitives.circular_buffer(tensor, tensor.stages, route.tile.name)
    tiling.finish(factors)
    for each in sums:
        each.finish(routes)
    for (source, _), caches in staged.items():
        loads.stage(tiling, caches, source)
    if recipe.addition:
        caches = [first for first, *_ in staged.values()]
        order_statements(tiling, sweeps, sums, caches, recipe.addition.is_eager)

    for tensor in reversed(graph.live.order):
        if position := tiling.positions.get(tensor):
            primitives.inline_at(tensor, position, best_effort=True)
