"""An operand's route to the tensor cores.

global memory -> (prologue) -> tile in shared memory -> (fragments) -> (prologue) -> MMA
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

from fuser.arch import mma
from fuser.ir import primitives
from fuser.ir.graph.enums import LoadStoreOp, MemoryType, ParallelType
from fuser.ir.graph.records import Node
from fuser.ir.primitives.fragments import MmaOptions
from fuser.scheduler.kinds import is_copy, is_reduction, is_worth_a_vector
from fuser.scheduler.tiled import formats
from fuser.scheduler.tiled.labels import Labels
from fuser.scheduler.tiled.moves import outer_count, put_in_order, put_last, vectorize_copy
from fuser.scheduler.tiled.recipe import Load, Staged
from fuser.scheduler.tiled.structure import COLUMN, DEPTH, ROW, WIDTH, Operand
from fuser.scheduler.tiled.tensor_memory import LaneTiling
from fuser.scheduler.tiled.tiling import Tiling, swizzle_for


@dataclass(frozen=True)
class Route:
    operand: Operand
    load: Load
    tile: Node
    fragments: Node | None  # None if the MMA reads shared memory
    stays: bool  # one tile of it serves all the columns that stream by
    is_read_whole: bool  # its tile goes to registers at once, not one instruction's depth at a time


def add_routes(tiling: Tiling) -> list[Route]:
    """One for each operand with a tile of its own. It serves the products of all that share it."""
    operands = tiling.structure.operands
    pairs = list(zip(operands, tiling.recipe.loads, strict=True))
    for operand, load in pairs:
        if load.same_as is not None:
            owner = operands[load.same_as]
            owner.products += operand.products
            is_part = operand.root is not owner.root
            owner.readers += [operand.root] if is_part else operand.readers
            owner.aliases += [*operand.aliases, *([operand.root] if is_part else [])]
    routes = [_add_route(tiling, operand, load) for operand, load in pairs if load.same_as is None]
    for operand in (route.operand for route in routes if route.operand.is_factor):
        _cache_sources(operand.in_registers)
        if _is_made_ahead(tiling, operand):
            held = primitives.cache_after(operand.in_registers[0])
            tiling.labels[held] = tiling.labels[operand.in_registers[0]]
            operand.in_registers.insert(0, held)
        if operand.in_registers and isinstance(tiling, LaneTiling):
            operand.aliases.append(tiling.add_factor(operand))
    for raw, plain in permutations(routes, 2) if tiling.recipe.specializes else ():
        if raw.operand.unit_dim is not None and not plain.fragments:  # decoding comes first
            primitives.run_after(plain.tile, raw.tile)
    return routes


def _is_made_ahead(tiling: Tiling, operand: Operand) -> bool:
    """Whether its prologue runs under the MMAs of the step before, which read a copy."""
    return bool(operand.in_registers) and tiling.recipe.overlaps and not tiling.structure.streams


def _cache_sources(work: list[Node]) -> None:
    for tensor in [t for t in work if not is_copy(t)]:
        sources = filter(is_worth_a_vector, tensor.producers)
        work += [primitives.cache_after(source, uses=[tensor]) for source in sources]


def _add_route(tiling: Tiling, operand: Operand, load: Load) -> Route:
    root, readers, name = operand.root, operand.readers, operand.root.name
    if not operand.prologue and not load.instruction:
        root = primitives.cache_after(root, uses=readers)
        operand.prologue.append(root)
        tiling.labels[root] = operand.labels
    tile = primitives.cache_after(root, load.instruction, uses=readers, name=f"{name}_tile")
    _cache_sources(operand.prologue)
    primitives.set_memory_type(tile, MemoryType.Shared)
    tiling.labels[tile] = operand.labels

    stays = tiling.structure.stays(operand) and DEPTH in tiling.recipe.bounded
    is_read_whole = bool(operand.in_registers and operand.sides[0] == ROW) or load.transposes
    is_read_whole |= tiling.recipe.rows_in_registers and stays
    fragments = None
    if (is_read_whole or not tiling.has_warpgroups) and not tiling.recipe.mma.has_quad_pairs:
        ldmatrix = LoadStoreOp.LdMatrix if load.is_k_major else LoadStoreOp.LdMatrixTranspose
        row = formats.mma_for(tiling.recipe.mma, operand.products[0])
        fits = operand.itemsize == row.element_bytes and row.has_ldmatrix(load.is_k_major)
        fits = fits and not row.sums_in_tensor_memory
        op = ldmatrix if fits and operand.unit_dim is None and not row.is_in_pairs else None
        fragments = primitives.cache_after(tile, op, name=f"{name}_fragments")
    return Route(operand, load, tile, fragments, stays, is_read_whole)


def schedule_route(tiling: Tiling, route: Route, depths: dict[Node, int]) -> None:
    """`depths` has the number of each product's loops over tiles."""
    operand, tile, fragments, structure = (
        route.operand,
        route.tile,
        route.fragments,
        tiling.structure,
    )
    below = [*operand.aliases, *operand.in_registers, *([fragments] if fragments else [])]
    # A second product descends from the first's aliases too, so the first has the last word.
    for product in sorted(operand.products, key=structure.firsts.__contains__):
        above = list(filter(structure.graph.live.ancestors(product).__contains__, below))
        primitives.propagate(product, depths[product], [*above, tile])
        if fragments:
            primitives.propagate(product, -len(product.fragment_axes) - 1, above, parallel=True)
    tiling.scheduled |= {tile, *below, *operand.prologue}
    if fragments:
        _lay_out(tiling, fragments, operand)
        if operand.unit_dim is None:
            vectorize_copy(fragments)
        if tiling.recipe.fragment_stages > 1:
            primitives.circular_buffer(fragments, tiling.recipe.fragment_stages)
    if operand.in_registers and operand.is_factor:
        result = operand.in_registers[0]  # which has all the axes, where a source may lack a batch
        _lay_out(tiling, result, operand)
        primitives.propagate(result, -1, operand.in_registers, parallel=True)
    from_tile = structure.graph.live.reached_from(x.root for x in _of_one_prologue(tiling, operand))
    for tensor in (tile, *below):
        tiling.positions[tensor] = _position(tiling, route, tensor, tensor in from_tile)
        if tensor in operand.in_registers:
            vectorize_copy(tensor)
    _fill_tile(tiling, route)


def _lay_out(tiling: Tiling, tensor: Node, operand: Operand) -> None:
    if isinstance(tiling, LaneTiling):
        tiling.lay_out_factor(tensor, operand)
        return
    free = operand.sides[0]
    put_last(tensor, tiling.labels.get(tensor, operand.labels), operand.sides)
    role = mma.Operand.A if free == ROW else mma.Operand.B
    primitives.apply_mma_swizzle(
        tensor, MmaOptions(tiling.macro(free, operand.products[0]), operand=role)
    )


def _of_one_prologue(tiling: Tiling, operand: Operand) -> list[Operand]:
    return [x for x in tiling.structure.operands if x.in_registers is operand.in_registers]


def _position(tiling: Tiling, route: Route, tensor: Node, is_from_tile: bool) -> int:
    operand = route.operand
    is_shared = len({product in tiling.structure.firsts for product in operand.products}) > 1
    if is_reduction(tensor) or is_shared:
        return outer_count(tensor) - 1
    if _is_made_ahead(tiling, operand) and tensor is operand.in_registers[1]:
        return outer_count(tensor)
    is_counted = not (tensor.dtype.is_floating_point or is_copy(tensor))  # as a shift is
    if (is_from_tile or is_counted) and set(tensor.consumers) <= set(operand.in_registers):
        if tensor in operand.in_registers:
            return len(tensor.axes)
        sources = _of_one_prologue(tiling, operand)
        if sum(x.itemsize for x in sources) != 2 or operand.unit_dim is not None:
            return len(tensor.axes) - 1  # the sources take registers for one fragment at a time
    if tensor in operand.in_registers and route.stays and tensor.space.is_broadcast(tensor.axes[0]):
        return outer_count(tensor)  # it lacks the rows, but must be in the loop over their tiles
    if tensor is route.tile or not route.fragments or route.is_read_whole:
        return _tile_loops(tiling, route, tensor)
    # Behind the warps' axes, at one instruction's depth.
    return 1 + max(
        n for n, a in enumerate(tensor.axes) if tensor.parallel_type(a) is ParallelType.Unroll
    )


def _tile_loops(tiling: Tiling, route: Route, tensor: Node) -> int:
    """The position of an operand's tile. One that stays is outside all but the blocks' axes."""
    return (2 if ROW in tiling.recipe.cluster else 1) if route.stays else outer_count(tensor)


def stage(tiling: Tiling, caches: list[Node], staged: Staged) -> None:
    """Let the loader bring a tile of what the caches read, once they are laid out."""
    cache = caches[0]
    source, outer, box = cache.producers[0], outer_count(cache), staged.box
    sizes = tiling.recipe.held
    if staged.pool:  # inside the loop over patches
        outer, sizes = outer + 1, sizes | {COLUMN: staged.columns}
    tile = primitives.cache_after(source, LoadStoreOp.Tma, caches, f"{source.name}_tile")
    primitives.set_memory_type(tile, MemoryType.Shared)
    primitives.propagate(cache, outer, [tile], parallel=True)
    _store_as_box(tile, tiling.labels[cache], box, sizes)
    for axis in tile.axes[-len(box) :]:
        primitives.parallelize(tile, axis, ParallelType.Bulk)
    primitives.circular_buffer(tile, tiling.recipe.side_stages, staged.pool)
    primitives.specialize(tile, "loader")
    if ROW in box and tile.dtype.itemsize == 2 and not isinstance(tiling, LaneTiling):
        op = LoadStoreOp.LdMatrixTranspose if box[-1] == ROW else LoadStoreOp.LdMatrix
        for cache in caches:
            primitives.copy_with(cache, op)
    tiling.positions |= {tile: outer} | {cache: len(cache.axes) - 1 for cache in caches}


def _store_as_box(tile: Node, labels: Labels, box: Sequence[str], sizes: dict[str, int]) -> None:
    if len(box) > 1:
        last = [labels.index(label) for label in box]
        order = [dim for dim in range(tile.ndim) if dim not in last] + last
        swizzle = swizzle_for(sizes[box[-1]], tile.dtype.itemsize)
        primitives.set_storage(tile, order, swizzle)
    put_last(tile, labels, box)


def _fill_tile(tiling: Tiling, route: Route) -> None:
    tile, load, labels = route.tile, route.load, route.operand.labels
    free, summed = route.operand.sides
    slow, fast = (free, summed) if load.is_k_major else (summed, free)
    box = [*tiling.sides_of(slow), fast]
    _store_as_box(tile, labels, box, tiling.recipe.held)
    if raw := route.operand.box_in(tiling.sizes):
        row = raw[route.operand.unit_dim or 0]
        swizzle = min(row * tile.dtype.itemsize, 128) if math.prod(raw) >= 8 * row else 0
        primitives.set_storage(tile, swizzle=swizzle, box=raw)
    if load.stages > 1:
        is_pooled = tiling.recipe.pools_stages or tiling.recipe.stages_patches
        primitives.circular_buffer(tile, load.stages, free if is_pooled else "")
    if tiling.has_warpgroups and formats.is_in_pairs(route.operand.products[0]):
        primitives.set_storage(tile, tile.storage.order, tile.storage.swizzle, in_pairs=True)
    if load.is_gathered and tiling.recipe.gathers:
        if load.instruction:
            _gather_rows(tile)
        else:
            _turn(tiling, route)
        return
    if not raw and load.instruction is not LoadStoreOp.Tma:
        for _ in box[1:]:
            primitives.merge(tile, -2)
        _copy_together(tiling, route)
        return
    if tiling.recipe.held[free] < tiling.sizes[free]:
        half, _ = primitives.split(tile, box.index(free) - len(box), tiling.recipe.held[free])
        primitives.parallelize(tile, half, ParallelType.Pair)
        put_in_order(tile, [half], len(tile.axes) - len(box) - 1)
    for axis in tile.axes[-len(box) :]:
        primitives.parallelize(tile, axis, ParallelType.Bulk)
    if load.evicts_first:
        primitives.evict_first(tile)
    if load.pace:
        primitives.keep_pace(tile, load.pace)
    if tiling.recipe.specializes:
        is_apart = free == WIDTH and not tiling.recipe.gathers
        primitives.specialize(tile, "second loader" if is_apart else "loader")


def _gather_rows(tile: Node) -> None:
    """The loader's four warps copy some rows of a panel at a time, and look each row up once."""
    vector, lanes = 16 // tile.dtype.itemsize, tile.storage.swizzle // 16
    *_, rows, columns = tile.axes
    outer = len(tile.axes) - 2
    columns, elements = primitives.split(tile, columns, vector)
    panels, along = primitives.split(tile, columns, lanes)
    rows, down = primitives.split(tile, rows, 32 // lanes)
    passes, warps = primitives.split(tile, rows, 4)
    put_in_order(tile, [passes, panels, warps, down, along, elements], outer)
    primitives.merge(tile, -3)
    kinds = ParallelType.Unroll, ParallelType.TIDy, ParallelType.TIDx, ParallelType.Vectorize
    for number, kind in enumerate(kinds, -4):
        primitives.parallelize(tile, number, kind)
    primitives.specialize(tile, "loader")


def _turn(tiling: Tiling, route: Route) -> None:
    """Each thread of the loader brings blocks of 4 x 16 bytes through its registers.

    Lanes that lie along the columns store to different banks, but then read different lines if
    they transpose. Two of them are the least work for the cache.
    """
    tile, cache = route.tile, route.tile.producers[0]
    *_, rows, columns = tile.axes
    outer = len(tile.axes) - 2
    height, length = (tiling.sizes[side] for side in route.operand.sides)
    rows, down = primitives.split(tile, rows, 4)
    columns, along = primitives.split(tile, columns, 16)
    panel = math.gcd(length // 16, 8)
    panels, columns = primitives.split(tile, columns, panel)
    columns, beside = primitives.split(tile, columns, 2 if route.load.is_turned else panel)
    bands, rows = primitives.split(tile, rows, math.gcd(height // 4, 16))
    put_in_order(tile, [panels, bands, columns, rows, beside, down, along], outer)
    for _ in range(4):
        primitives.merge(tile, outer)
    rounds, lanes = primitives.split(tile, outer, 32)
    _, warps = primitives.split(tile, rounds, 4)
    primitives.parallelize(tile, warps, ParallelType.TIDy)
    primitives.parallelize(tile, lanes, ParallelType.TIDx)
    primitives.propagate(tile, -1, [cache], parallel=True)
    if route.load.is_turned:
        primitives.reorder(cache, {-1: -2})
    halves, rest = primitives.split(tile, along, 8)
    pairs, _ = primitives.split(tile, rest, 2)
    put_in_order(tile, [pairs, halves], len(tile.axes) - 3)
    primitives.merge(tile, -3)
    primitives.merge(tile, -2)
    for tensor in (cache, tile):
        primitives.parallelize(tensor, -1, ParallelType.Vectorize)
        primitives.specialize(tensor, "loader")
    tiling.positions[cache] = outer + 1


def _copy_together(tiling: Tiling, route: Route) -> None:
    """All threads fill the tile, 16 bytes at a time."""
    tile, prologue = route.tile, route.operand.prologue
    row_groups, column_groups = tiling.recipe.groups
    warps, vector = 4 if tiling.has_warpgroups else column_groups, 16 // tile.dtype.itemsize
    for place, factor in enumerate((vector, 32, warps, row_groups), 1):
        primitives.split(tile, -place, factor)
    kinds = ParallelType.TIDz, ParallelType.TIDy, ParallelType.TIDx, ParallelType.Vectorize
    for number, kind in enumerate(kinds, -4):
        primitives.parallelize(tile, number, kind)
    if prologue:
        primitives.propagate(tile, -1, prologue, parallel=True)
    for tensor in prologue:
        if is_copy(tensor) and tensor.axes:
            primitives.parallelize(tensor, -1, ParallelType.Vectorize)
        is_stored = tensor is tile.producers[0]
        tiling.positions[tensor] = (
            _tile_loops(tiling, route, tensor) if is_stored else len(tensor.axes)
        )
