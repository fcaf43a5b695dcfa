"""All that lies between and after the products: it takes their results' layout, in registers."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fuser.arch.mma import Issuer
from fuser.ir import primitives
from fuser.ir.graph.dtypes import HALF_TYPES, NARROW_TYPES
from fuser.ir.graph.enums import MemoryType, ParallelType
from fuser.ir.graph.operations import function_of
from fuser.ir.graph.records import Node, Use
from fuser.scheduler.kinds import (
    is_copy,
    is_rarely_needed,
    is_reduction,
    is_source,
    is_worth_a_vector,
)
from fuser.scheduler.tiled.moves import connected, outer_count, put_last, vectorize_copy
from fuser.scheduler.tiled.recipe import Staged
from fuser.scheduler.tiled.structure import COLUMN, ROW, WIDTH, Structure
from fuser.scheduler.tiled.sweeps import Sweeps
from fuser.scheduler.tiled.tiling import Tiling

_ROWS_OF_A_WARP = 16


def cache_side_inputs(tiling: Tiling) -> dict[tuple[Staged, Node | None], list[Node]]:
    """Load what is read along the columns in pairs.

    Gives the caches of each staged source, and if it arrives patch by patch, of each sweep.
    """
    structure, rows = tiling.structure, tiling.sides_of(ROW)
    staged: dict[tuple[Staged, Node | None], list[Node]] = {}
    sweeps = Sweeps(structure) if structure.holds_rows else None
    members = {*structure.followers, *structure.sides}
    has_room = room_for_column = _has_room_for_scales(tiling)
    by_name = {each.name: each for each in tiling.recipe.staged}
    members -= {t for t in members if is_reduction(t) or is_rarely_needed(t)}
    for tensor in [t for t in structure.graph.live.order if t in members]:
        for use in tensor.operation.uses:
            along = structure.along(tensor, use)
            is_of_row = ROW in along and COLUMN not in along and structure.has(tensor, COLUMN)
            is_kept = is_of_row and (structure.streams or has_room)  # for all its rows' columns
            is_wanted = (is_of_row or along & {COLUMN, WIDTH}) and is_worth_a_vector(use.tensor)
            is_staged = use.tensor.name in by_name and COLUMN in along
            is_wanted = is_wanted or is_staged
            is_flag = function_of(tensor) == "rarely" and use is tensor.operation.uses[0]
            if is_flag and is_source(use.tensor) and COLUMN not in along:
                is_wanted = is_kept = True
            if len(along.intersection(rows)) not in (0, len(rows)):
                continue  # along only one axis of packed rows, it has no layout of its own
            if is_wanted and use.tensor in tensor.producers:  # and not cached for an earlier use
                is_tile = {ROW, COLUMN} <= along and not is_staged
                readers = _reading_alike(structure, members, tensor, use) if is_tile else [tensor]
                cache = primitives.cache_after(use.tensor, uses=readers)
                structure.labels[cache] = structure.labels_in(tensor, use)
                structure.sides.append(cache)
                if is_kept:
                    tiling.positions[cache] = 1
                elif room_for_column and ROW not in along:
                    tiling.positions[cache], room_for_column = 1, False
                    primitives.run_after(cache, structure.firsts[-1])  # whose registers it takes
                if is_staged:
                    source = by_name[use.tensor.name]
                    sweep = sweeps.of(tensor) if sweeps and source.pool else None
                    staged.setdefault((source, sweep), []).append(cache)
    return staged


def _reading_alike(structure: Structure, among: set[Node], reader: Node, use: Use) -> list[Node]:
    """One load serves those that read the same elements, on one side of the reductions."""
    sums = (t for t in structure.followers if is_reduction(t) and t not in structure.firsts)
    later, labels = structure.graph.live.reached_from(sums), structure.labels_in(reader, use)
    return [
        other
        for other in use.tensor.consumers
        if other is reader
        or (
            other in among
            and (other in later) == (reader in later)
            and all(structure.labels_in(x, u) == labels for x, u in use.tensor.uses() if x is other)
        )
    ]


def _has_room_for_scales(tiling: Tiling) -> bool:
    """8-bit steps are too quick to hide a wait for each patch's scales, so all are loaded first."""
    recipe = tiling.recipe
    is_narrow = recipe.mma.element_bytes == 1 and recipe.mma.issuer is Issuer.Warpgroup
    return is_narrow and not tiling.structure.streams and recipe.rows <= 128


def spread(tiling: Tiling, patches: dict[Node, Node]) -> Sweeps:
    """Lay out each product's result, and give what is connected to it the same axes.

    `patches` has the copy in shared memory of each output that is stored in patches.
    """
    structure, graph, labels = tiling.structure, tiling.structure.graph, tiling.labels
    labels |= {patch: labels[output] for output, patch in patches.items()}
    members = {*structure.followers, *structure.sides, *labels} - tiling.scheduled - set(patches)
    # A single element joins no loop: every thread computes it once, ahead of all tiles.
    members -= {t for t in structure.sides if t.ndim and all(extent == 1 for extent in t.shape)}
    pending = [tensor for tensor in graph.live.order if tensor in members]
    chained = [tensor for tensor in pending if tensor.consumers or not tensor.is_output]
    loads = [(x, y) for x in structure.results for y in x.consumers if is_copy(y)]
    again = {load for _, load in loads}.difference(structure.results.values())
    second_pass = graph.live.reached_from(again)
    for product, reference in sorted(loads, key=lambda pair: pair[1] in again):
        if reference not in pending:
            continue
        across = COLUMN if product in structure.firsts else WIDTH
        in_patches = any(structure.has(output, across) for output in patches)
        outside_patch = tiling.lay_out(reference, across, in_patches)
        if in_patches and (tiling.recipe.teams > 1 or _shares_biases(tiling, across)):
            _columns_first(reference, outside_patch)
        eligible = [t for t in pending if across == WIDTH or not structure.has(t, WIDTH)]
        eligible = [t for t in eligible if reference in again or t not in second_pass]
        group = connected(reference, eligible)
        primitives.propagate(reference, -1, group, parallel=True)
        done = {reference, *group}
        pending = [tensor for tensor in pending if tensor not in done]
        for output, patch in patches.items():
            if patch in done:
                _store_patches(tiling, output, patch, across, outside_patch)
    sweeps = Sweeps(structure)
    tiling.positions |= dict(_made_ahead(tiling, chained))
    for tensor in chained:
        tiling.positions.setdefault(tensor, _position(sweeps, tensor))
    for tensor in dict.fromkeys([*chained, *graph.outputs]):
        reads_or_writes = tensor.is_output or any(map(is_source, tensor.producers))
        if reads_or_writes and tensor not in patches:
            vectorize_copy(tensor)
    return sweeps


def _shares_biases(tiling: Tiling, across: str) -> bool:
    """Whether a warpgroup has several slabs of rows, which read the same values for a column."""
    recipe, structure = tiling.recipe, tiling.structure
    has_slabs = recipe.mma.issuer is Issuer.Warpgroup and recipe.rows > 64 * recipe.groups[0]
    return (
        has_slabs
        and not recipe.stages_patches
        and any(structure.has(x, across) and not structure.has(x, ROW) for x in structure.sides)
    )


def _columns_first(reference: Node, outside_patch: int) -> None:
    """Finish a column of patches before the next, so that only its biases are in registers."""
    patch, slab = outside_patch - 1, outside_patch - 3
    primitives.reorder(reference, {patch: slab})


def _position(sweeps: Sweeps, tensor: Node) -> int:
    """As far in as it goes, unless it is kept for a whole tile."""
    if tensor in sweeps.whole:
        return outer_count(tensor)
    if tensor in sweeps.shared:
        return len(tensor.axes) - 1  # so that each reader can round its results in pairs
    is_rounded = tensor.dtype in NARROW_TYPES and is_copy(tensor.consumers[0])
    return len(tensor.axes) - is_rounded  # two at a time


def _made_ahead(tiling: Tiling, tensors: list[Node]) -> Iterator[tuple[Node, int]]:
    """What needs no product, each at the outermost position for which registers are left.

    Its loads then take one latency together, and not one for each fragment or step.
    """
    structure, room = tiling.structure, max(tiling.recipe.spare_registers, 0)
    sides = [x for x in tensors if x not in structure.followers and x not in tiling.positions]
    for tensor in sorted(sides, key=lambda x: [structure.has(x, side) for side in (ROW, COLUMN)]):
        for position, size in _places_ahead(tiling, tensor):
            if size <= room:
                room -= size
                yield tensor, position
                break


def _places_ahead(tiling: Tiling, tensor: Node) -> list[tuple[int, int]]:
    """Positions from the outermost, each with the registers that it takes."""
    recipe, structure, outer = tiling.recipe, tiling.structure, outer_count(tensor)
    has_rows, has_columns = structure.has(tensor, ROW), structure.has(tensor, COLUMN)
    if has_rows and not has_columns:
        size = 0 if structure.streams else 2 * max(recipe.rows // recipe.groups[0] // 64, 1)
        return [(1, size)] if any(structure.has(x, COLUMN) for x in tensor.consumers) else []
    if not (is_copy(tensor) and is_source(source := tensor.producers[0])):
        return []
    is_staged = any(each.name == source.name for each in recipe.staged)
    if structure.has(tensor, WIDTH) and not has_rows and not has_columns:  # through all steps
        return [(outer, recipe.width * tensor.dtype.itemsize // 16)]
    if not has_rows:
        size = recipe.columns * tensor.dtype.itemsize // 16 if has_columns and not is_staged else 0
        return [(outer, size)] if recipe.columns <= 128 else []
    if is_staged or recipe.mma.issuer is not Issuer.Warpgroup:
        return []
    # An element may take a register, and half the room is left for the work on them.
    own = [
        1 if x in tensor.parallel else tensor.space.extent(x).constant for x in tensor.axes[outer:]
    ]
    return [(outer + place, 2 * math.prod(own[place:])) for place in range(len(own) - 1)]


def _store_patches(
    tiling: Tiling, output: Node, patch: Node, across: str, outside_patch: int
) -> None:
    """Each warp stages and stores its own patches, so warps never wait for each other."""
    primitives.propagate(patch, outside_patch, [output], parallel=True)
    is_transposed = tiling.labels[output][-1] == ROW
    put_last(output, tiling.labels[output], (across, ROW) if is_transposed else (ROW, across))
    if width := dict(tiling.recipe.stores_by_warps).get(output.graph.outputs.index(output)):
        rounds, vector = primitives.split(output, primitives.merge(output, -2), width)
        rounds, lanes = primitives.split(output, rounds, 32)
        if width == 1:  # so many rounds stay a loop, in which each store would wait for its load
            primitives.parallelize(
                output, primitives.split(output, rounds, 8)[1], ParallelType.Unroll
            )
        primitives.parallelize(output, lanes, ParallelType.TIDx)
        primitives.parallelize(output, vector, ParallelType.Vectorize)
    else:
        primitives.parallelize(output, -2, ParallelType.Bulk)
        primitives.parallelize(output, -1, ParallelType.Bulk)
    primitives.set_memory_type(patch, MemoryType.Shared)
    length = _ROWS_OF_A_WARP if is_transposed else tiling.patch_columns(across)
    if not tiling.recipe.plain_patch:
        primitives.set_storage(patch, swizzle=output.dtype.itemsize * length)
    primitives.circular_buffer(patch, 1 if width else tiling.recipe.patch_stages)
    if output.dtype in HALF_TYPES:
        primitives.parallelize(patch, -1, ParallelType.Vectorize)
    else:
        vectorize_copy(patch)
    tiling.positions[patch] = outside_patch
