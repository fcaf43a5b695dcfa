"""The recipe of one tile: as many stages, patches and roles as shared memory allows."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from fuser.arch.mma import Issuer
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.enums import LoadStoreOp
from fuser.scheduler.tiled import block_scales, epilogues, formats, tensor_memory
from fuser.scheduler.tiled.problem import WIDEST, Problem
from fuser.scheduler.tiled.recipe import Load, Staged, Tiled
from fuser.scheduler.tiled.shapes import (
    FEW,
    Shape,
    has_room_for_a_late_run,
    is_bare,
    registers,
    spare_registers,
)
from fuser.scheduler.tiled.structure import (
    COLUMN,
    DEPTH,
    ROW,
    WIDTH,
    Structure,
)
from fuser.scheduler.tiled.tiling import swizzle_for
from fuser.scheduler.tiled.work import BUSY_WARPS, SYSTEM_BYTES

_MOST_RAW_STAGES = 6
_SHORT_ROW = 512  # of scores
_FEWEST_LEAN_STEPS = 8  # with fewer, the stores matter more than the loads
_MOST_BESIDE_PATCHES = 144  # registers for tiles
_RESERVED_BYTES = 512  # of shared memory, for barriers


def _tile_bytes(
    structure: Structure, tile: dict[str, int], stays: list[bool], shared: Collection[int] = ()
) -> tuple[int, int]:
    """Those of the operands that stay, and of one stage of the rest. The `shared` take none."""
    resident = streamed = 0
    for number, operand in enumerate(structure.operands):
        size = 0 if number in shared else operand.bytes_in(tile)
        if stays[number]:
            resident += size
        else:
            streamed += size
    return resident, streamed


def _most_stages(loads: list[Load], all_tma: bool, has_short_steps: bool) -> int:
    """A step that is one short product needs more loads ahead than one that holds a softmax."""
    if all_tma:
        return 12 if has_short_steps else 4
    is_asynchronous = all(load.instruction for load in loads)
    return 4 if is_asynchronous and has_short_steps else 2  # more would cost resident blocks


def _stages_by_need(structure: Structure, tile: dict[str, int], spare: int, each: int) -> list[int]:
    """A step takes many tiles along the depth and one of the width, so the depth gets the room."""
    is_second = [WIDTH in operand.sides for operand in structure.operands]
    wide, deep = _tile_bytes(structure, tile, is_second)
    few = min(each, 2)
    many = min(each + (spare + (each - few) * wide) // deep, 8)
    return [few if second else many for second in is_second]


def _staged(problem: Problem, tile: dict[str, int], room: int) -> tuple[Staged, ...]:
    """The sources that fit into the room which a stage has left."""
    found = []
    for staged, read in problem.stageable.items():
        if read.bytes_in(tile) <= room:
            found.append(staged)
            room -= read.bytes_in(tile)
    return tuple(found)


def _plain_patch(problem: Problem, shape: Shape) -> int:
    """A swizzle's width must divide the tile's, and rows of 16 or 32 columns are slow to store."""
    is_simple = not (problem.structure.streams or problem.is_transposed or problem.epilogue > 2)
    is_half = all(output.dtype in HALF_TYPES for output in problem.structure.graph.outputs)
    if not (is_simple and is_half and shape.teams == 1 and shape.columns % 64):
        return 0
    return next((n for n in (112, 96, 80, 48) if shape.columns % n == 0), 0) or (
        shape.columns if shape.columns > (64 if shape.rows <= 128 else 192) else 0
    )


def _lean_patches(problem: Problem, shape: Shape, plain: int, count: int) -> tuple[int, int]:
    """A fifth stage of the operands is worth a spare patch, and a fourth also a narrower one."""

    def stages(patches: tuple[int, int]) -> int:
        row = (2 * patches[0] or swizzle_for(shape.columns)) * patches[1]
        room = problem.target.shared_bytes - _RESERVED_BYTES - row * 64 * shape.groups[0]
        return room // (2 * shape.depth * (shape.rows + shape.columns))

    if problem.sizes[DEPTH] < _FEWEST_LEAN_STEPS * shape.depth:
        return plain, count
    wide = max([(plain, count), (plain, 1)], key=lambda x: min(stages(x), 5))
    return max([wide, (0, 2), (0, 1)], key=lambda x: min(stages(x), 4))


def _stored_by_warps(
    problem: Problem, shape: Shape, tile: dict[str, int]
) -> tuple[tuple[int, int], ...]:
    """A fragment's rows are half a sector long. Patches take the first two operands' memory."""
    structure = problem.structure
    if shape.mma.has_quad_pairs or problem.is_for_warps or shape.groups == (1, 1):
        return ()
    is_crowded = structure.streams and registers(problem, shape, tile) > _MOST_BESIDE_PATCHES
    if is_crowded or (structure.streams and not structure.seconds):  # which stores in each step
        return ()
    pairs = zip(structure.graph.outputs, problem.stores_by_tma(tile, has_tma=True), strict=True)
    return tuple(
        (number, 8)
        for number, (output, has_patches) in enumerate(pairs)
        if has_patches
        and output.dtype in HALF_TYPES
        and structure.labels[output][-1] == structure.across
    )[:2]


def _loads_fragments_ahead(problem: Problem, shape: Shape, loads: list[Load]) -> bool:
    """Where all warps meet at a barrier in each step, and have registers to spare."""
    is_plain = not (problem.structure.streams or problem.has_fragments or shape.mma.is_exact)
    is_copied = all(load.instruction is LoadStoreOp.CpAsync for load in loads)
    is_alone = len(problem.structure.firsts) == 1 and not problem.has_runs(shape.mma)
    return shape.mma.issuer is Issuer.Warp and is_plain and is_copied and is_alone


def in_registers(problem: Problem, shape: Shape, fixed: dict[str, int]) -> Tiled | None:
    """The recipe with as many stages as shared memory holds, or None if too few do."""
    structure, streams = problem.structure, problem.structure.streams
    tile = {ROW: shape.rows, COLUMN: shape.columns, DEPTH: shape.depth, WIDTH: 0} | fixed
    by_warpgroups = shape.mma.issuer is Issuer.Warpgroup
    warps = math.prod(shape.groups) * (4 if by_warpgroups else 1)
    has_tma = by_warpgroups or (problem.warps_take_tma and warps == BUSY_WARPS)
    loads, all_tma = problem.loads(has_tma), problem.all_by_tma(has_tma)
    walks_depth = not streams or (all_tma and DEPTH not in fixed and not structure.seconds)
    most = _most_stages(loads, all_tma, walks_depth)
    if problem.has_raw_tiles:  # more only delay the first, behind which all decoding waits
        most = min(most, _MOST_RAW_STAGES)

    stores = problem.stores_by_tma(tile, has_tma)
    if has_tma:
        by_warps = problem.stores_by_lanes(tile) if by_warpgroups and not shape.addition else ()
    else:
        by_warps = _stored_by_warps(problem, shape, tile)
    plain_patch = _plain_patch(problem, shape) if stores == (True,) else 0
    # A team's epilogue can afford to wait, and several outputs take turns.
    has_one_patch = shape.teams > 1 or (sum(stores) > 1 and (not streams or shape.addition))
    has_one_patch = has_one_patch or not by_warpgroups or shape.row_blocks > 1
    patch_stages = 1 if has_one_patch or plain_patch > 64 else 2
    if by_warpgroups and shape.teams == 1 and is_bare(problem):
        plain_patch, patch_stages = _lean_patches(problem, shape, plain_patch, patch_stages)
    patch = (2 * plain_patch or swizzle_for(tile[structure.across])) * 16 * warps * shape.teams
    room = problem.target.shared_bytes - _RESERVED_BYTES - sum(stores) * patch * patch_stages
    room -= len(by_warps) * patch if has_tma else 0
    if shape.row_blocks > 1:  # each reduction has two stages of every block's sums, and barriers
        sums = 8 * shape.rows * shape.row_blocks + 16 * warps
        room -= sums * shape.teams * len(structure.column_sums)
    if shape.mma.has_quad_pairs:  # a second product's factor passes through shared memory
        room -= 2 * shape.rows * shape.columns * len(structure.seconds)
    if shape.addition:  # so does an added product's, and its result
        result_bytes = 4 * tile[WIDTH] * shape.addition.stages
        room -= (4 * shape.rows + result_bytes) * shape.columns * len(structure.added)

    stays = [DEPTH in fixed and structure.stays(operand) for operand in structure.operands]
    repeated = problem.repeated_factors(fixed) if by_warpgroups else {}
    resident, streamed = _tile_bytes(structure, tile, stays, repeated)
    if pools_stages := problem.pools_stages(has_tma):
        streamed //= len(structure.firsts)
    left = (room - resident) // 2 - streamed  # in each of two stages
    is_staged = all_tma and streams and COLUMN not in fixed
    staged = (
        _staged(problem, tile, left) if is_staged else epilogues.in_a_ring(problem, shape, left)
    )
    sides = problem.staged_bytes(staged, tile)
    streamed += sides
    stages = min(most, (room - resident) // streamed)
    if not (by_warpgroups or streams) and warps == BUSY_WARPS // 2 and stages > 2:
        stages = max(min(stages, (room - SYSTEM_BYTES) // 2 // streamed), 2)  # two blocks fit
    if stages < (2 if shape.rows > 64 or shape.columns > 32 else 1):
        return None
    has_spare = all_tma and streams and room - 2 * resident >= 2 * streamed
    if has_spare:  # so that the next tile's rows arrive during this one
        stages = min(most, (room - 2 * resident) // streamed)

    # In registers, to keep two things in flight.
    has_slack = all_tma and by_warpgroups and not (repeated or shape.addition)
    hides_decoding = problem.has_raw_tiles and tile[COLUMN] > 128  # which is worth a copy
    mostly_decodes = problem.has_raw_tiles and tile[COLUMN] <= FEW
    is_deep = (stages > 3 or bool(staged and not streams)) and (
        hides_decoding or not problem.has_fragments
    )
    is_small = 0 < tile[WIDTH] <= 64 and fixed.get(DEPTH, WIDEST) <= 64
    is_in_pairs = any(map(formats.is_in_pairs, structure.seconds))
    has_long_runs = has_slack and is_in_pairs and tile[COLUMN] > 128 and COLUMN not in fixed
    if is_in_pairs:
        has_slack = has_slack and has_room_for_a_late_run(problem, shape, tile)
    has_long_products = streams and DEPTH in fixed and not is_in_pairs  # beside their softmax
    if 0 < tile[WIDTH] <= FEW and tile[DEPTH] <= FEW and problem.sizes[COLUMN] <= _SHORT_ROW:
        has_long_products = False  # and all warpgroups would wait for each one's epilogue
    kept = 2 if has_spare else 1
    # Where a large side leaves room for few whole stages, the operands take the rest.
    of_operands = min(most, (room - kept * resident - stages * sides) // (streamed - sides))
    of_operands = of_operands if all_tma else stages
    counts = [kept if stay else of_operands for stay in stays]
    if all_tma and structure.seconds and DEPTH not in fixed:
        counts = _stages_by_need(structure, tile, room - stages * streamed, stages)
    return Tiled(
        shape.mma,
        structure.dims,
        rows=tile[ROW],
        columns=tile[COLUMN],
        depth=tile[DEPTH],
        width=tile[WIDTH],
        groups=shape.groups,
        loads=tuple(
            replace(load, stages=count, same_as=repeated.get(number))
            for number, (load, count) in enumerate(zip(loads, counts, strict=True))
        ),
        stores_by_tma=stores,
        stores_by_warps=by_warps,
        fragment_stages=2 if _loads_fragments_ahead(problem, shape, loads) else 1,
        specializes=all_tma,
        overlaps=has_slack and COLUMN not in fixed and (bool(structure.seconds) or is_deep),
        takes_turns=has_long_runs
        or (has_slack and (shape.teams > 1 or has_long_products or mostly_decodes)),
        teams=shape.teams,
        rows_in_registers=has_slack
        and len(structure.firsts) == 1
        and shape.groups[0] == 2
        and is_small,
        prologue_in_registers=structure.in_registers,
        raw_inputs=structure.raw_inputs,
        chains=problem.chains,
        pools_stages=pools_stages,
        patch_stages=patch_stages,
        plain_patch=plain_patch,
        cluster=shape.cluster,
        row_blocks=shape.row_blocks,
        is_fitted=shape.is_fitted,
        addition=shape.addition,
        spare_registers=spare_registers(problem, shape, fixed),
        staged=staged,
        side_stages=stages if staged else 0,
    )


def in_tensor_memory(problem: Problem, shape: Shape, fixed: dict[str, int]) -> Tiled | None:
    structure = problem.structure
    loads, all_tma = problem.loads(has_tma=True), problem.all_by_tma(has_tma=True)
    stays = [DEPTH in fixed and structure.stays(operand) for operand in structure.operands]
    tile = {ROW: shape.rows, COLUMN: shape.columns, DEPTH: shape.depth, WIDTH: 0} | fixed
    if not all(x.box_in(tile) for x in structure.operands if x.unit_dim is not None):
        return None
    stores = problem.stores_by_tma(tile, has_tma=True)
    patch = swizzle_for(tile[structure.across]) * shape.rows
    room = problem.target.shared_bytes - _RESERVED_BYTES - sum(stores) * patch * 2
    held = tile | {COLUMN: shape.columns // shape.mma.blocks}
    resident, streamed = _tile_bytes(structure, held, stays)
    scales = block_scales.stage_bytes(structure, shape.mma, tile)
    if scales and (not all_tma or problem.has_prologue or structure.seconds):
        return None
    is_staged = all_tma and structure.streams and COLUMN not in fixed
    staged = _staged(problem, tile, (room - resident) // 2 - streamed) if is_staged else ()
    streamed += sum(scales) + problem.staged_bytes(staged, tile)
    most = min(6 if all_tma else 2, (room - resident) // streamed)

    def fits(accumulators: int, stages: int) -> bool:
        return tensor_memory.has_room(structure, tile, accumulators, [stages * x for x in scales])

    if (stages := next((n for n in range(most, 1, -1) if fits(1, n)), None)) is None:
        return None
    return Tiled(
        shape.mma,
        structure.dims,
        rows=shape.rows,
        columns=shape.columns,
        depth=tile[DEPTH],
        width=tile[WIDTH],
        groups=shape.groups,
        loads=tuple(
            replace(load, stages=1 if stay else stages)
            for load, stay in zip(loads, stays, strict=True)
        ),
        stores_by_tma=stores,
        specializes=all_tma,
        prologue_in_registers=structure.in_registers,
        raw_inputs=structure.raw_inputs,
        accumulators=2 if all_tma and fits(2, stages) else 1,
        cluster=shape.cluster,
        staged=staged,
        side_stages=stages if staged else 0,
    )
