"""The recipes of a fusion: for each tile, as many stages and roles as shared memory allows."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fuser.arch.mma import Issuer
from fuser.errors import ScheduleError
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.enums import LoadStoreOp, ParallelType
from fuser.ir.graph.operations import Reduce
from fuser.ir.graph.records import Graph
from fuser.ir.graph.sameness import varying_dims
from fuser.scheduler.call import Call
from fuser.scheduler.kinds import is_source
from fuser.scheduler.tiled import block_scales, formats, packing, stream_k, tensor_memory
from fuser.scheduler.tiled.bending import as_wanted, has_tile
from fuser.scheduler.tiled.epilogues import with_staged_patches
from fuser.scheduler.tiled.ordering import ordered
from fuser.scheduler.tiled.problem import WIDEST, Problem, has_fragment_prologues
from fuser.scheduler.tiled.raw_tiles import raw_inputs
from fuser.scheduler.tiled.recipe import Load, Staged, Tiled
from fuser.scheduler.tiled.shapes import (
    FEW,
    Shape,
    has_room_for_a_late_run,
    has_room_for_gathers,
    has_room_for_pieces,
    registers,
    shapes_for,
)
from fuser.scheduler.tiled.structure import (
    COLUMN,
    DEPTH,
    ROW,
    WIDTH,
    DoesNotFit,
    Sides,
    Structure,
    accumulate_sums,
    first_products,
    roll_maxima,
)
from fuser.scheduler.tiled.tiling import swizzle_for
from fuser.scheduler.tiled.waves import has_few_waves
from fuser.scheduler.tiled.wide import wide_recipes
from fuser.scheduler.tiled.work import SYSTEM_BYTES, Counter

_MOST_PAIRS = 4  # of dimensions that are tried as rows and columns
_MOST_RAW_STAGES = 6
_MOST_BESIDE_PATCHES = 144  # registers for tiles
_BUSY_WARPS = 8  # that a processor needs, for some to multiply while others wait
_RESERVED_BYTES = 512  # of shared memory, for barriers
_structures: WeakKeyDictionary[Graph, dict[Hashable, Structure | None]] = WeakKeyDictionary()


class Orientation(NamedTuple):
    """The recipes that share one choice of rows and columns, and how to count their work."""

    recipes: list[Tiled]
    counter: Counter


def orientations_of(
    graph: Graph, call: Call, only: tuple[int, int] | None = None
) -> list[Orientation]:
    """The first in which the whole fusion is one kernel, and the other if that could be better.

    If the threads must wait for their own loads in only one, it is left out.
    """
    found: list[Orientation] = []
    by_warps: list[Orientation] = []
    refusals: list[ScheduleError] = []
    for dims in [only] if only else _rows_and_columns(graph, call):
        sides = (ROW,) if has_fragment_prologues(call.target, first_products(graph)) else ()
        if structure := _structure(graph, dims, call, sides):
            problem = Problem(structure, call)
            by_warps += _decoded_by_warps(graph, problem)
            if by_warps and call.wanted.tile:
                break
            try:
                recipes = as_wanted(problem, _recipes(problem))
            except ScheduleError as refusal:  # the other way round, it may have the wanted tile
                refusals.append(refusal)
                continue
            if recipes:
                counter = Counter(problem)
                whole = [with_staged_patches(problem, recipe) for recipe in recipes]
                found.append(Orientation([*whole, *_by_stream_k(recipes, counter)], counter))
                if len(found) == 2 or not _may_gain_by_swapping(problem):
                    found += _swapped_to_fit(graph, problem) if len(found) == 1 and not only else ()
                    break
    if refusals and not (found or by_warps):
        raise refusals[0]
    in_the_background = [x for x in found if all(load.instruction for load in x.recipes[0].loads)]
    return [*(in_the_background or found), *by_warps]


def _decoded_by_warps(graph: Graph, usual: Problem) -> Iterator[Orientation]:
    """A warp's MMA takes both factors from registers, so narrow columns may arrive as they are."""
    columns = [x for x in usual.structure.operands if x.sides[0] != ROW]
    sources = (source for x in columns for tensor in x.prologue for source in tensor.producers)
    is_narrow = any(source.dtype.itemsize == 1 and is_source(source) for source in sources)
    if not (is_narrow and usual.structure.seconds and usual.target.has_cp_async):
        return
    structure = _structure(graph, usual.structure.dims, usual.call, (ROW, COLUMN, WIDTH))
    if structure and (problem := Problem(structure, usual.call)).is_for_warps:
        wanted = usual.call.wanted
        recipes = [x for x in _recipes(problem) if has_tile(x, wanted.tile, wanted.groups)]
        if recipes:
            yield Orientation(as_wanted(problem, recipes), Counter(problem))


def _by_stream_k(recipes: list[Tiled], counter: Counter) -> Iterator[Tiled]:
    for recipe in recipes:
        if stream_k.may_pay(counter.problem, recipe, counter.tiles(recipe), counter.steps(recipe)):
            yield replace(recipe, blocks=ParallelType.StreamK)


def _may_gain_by_swapping(problem: Problem) -> bool:
    """Only the columns can be few, and only the rows' prologue works on fragments."""
    structure = problem.structure
    has_few_rows = problem.sizes[ROW] <= FEW < problem.sizes[COLUMN]
    pairs = zip(structure.operands, problem.loads(has_tma=True), strict=True)
    has_prologue = any(
        x.sides[0] == COLUMN
        and (x.prologue or (formats.must_be_k_major(x) and not load.instruction))
        for x, load in pairs
    )
    gains_fragments = has_prologue and ROW in structure.in_registers
    return not structure.streams and (has_few_rows or gains_fragments or problem.is_transposed)


def _swapped_to_fit(graph: Graph, usual: Problem) -> Iterator[Orientation]:
    """Only the columns can be finely cut. Beside the operands, it must read and write no tile."""
    structure = usual.structure
    is_bare = not (usual.tile_bytes or usual.has_wide_results or structure.partials)
    is_plain = is_bare and not structure.streams and Issuer.Warpgroup in usual.mmas
    if not (is_plain and has_few_waves(usual)):
        return
    if swapped := _structure(graph, structure.dims[::-1], usual.call, structure.in_registers):
        problem = Problem(swapped, usual.call)
        if recipes := as_wanted(problem, _recipes(problem, only_fitted=True)):
            yield Orientation(recipes, Counter(problem))


def _structure(graph: Graph, dims: tuple[int, int], call: Call, sides: Sides) -> Structure | None:
    known = _structures.setdefault(graph, {})
    key = *dims, sides, raw_inputs(graph, call)
    if key not in known:
        known[key], twin = None, graph.copy()
        with contextlib.suppress(DoesNotFit):
            roll_maxima(twin, 64, 0)
            accumulate_sums(twin, dims, 64)
            known[key] = Structure(twin, *key)
    return known[key]


def _rows_and_columns(graph: Graph, call: Call) -> list[tuple[int, int]]:
    """The first product's possible rows and columns, each an operand's own. The longest first."""
    products = first_products(graph)
    if not products or any(0 in layout.shape for layout in call.inputs):
        return []
    product = products[0]
    assert isinstance(product.operation, Reduce)
    a, b = map(varying_dims, product.operation.terms)
    dimensions = product.space.dimensions
    dims = set(product.visible_dims())
    sides = [
        [(call.size(graph, dimensions[dim].extent), dim) for dim in dims & (mine - theirs)]
        for mine, theirs in ((a, b), (b, a))
    ]
    pairs = sorted(itertools.product(*sides), key=lambda x: (x[0][0] * x[1][0], x), reverse=True)
    in_order = (sorted(dim for _, dim in pair) for pair in pairs[:_MOST_PAIRS])
    return [dims for first, second in in_order for dims in ((first, second), (second, first))]


def _recipes(problem: Problem, only_fitted: bool = False) -> list[Tiled]:
    for fixed in _fixed_tiles(problem) if 0 not in problem.sizes.values() else ():
        for shapes in shapes_for(problem, fixed):
            wanted = [shape for shape in shapes if shape.is_fitted or not only_fitted]
            recipes = _with_packing(problem, _with_stages(problem, wanted, fixed))
            if found := list(dict.fromkeys(recipes)):
                wide = _with_packing(problem, wide_recipes(problem, found[0]))
                return [*_without_needless_waits(found), *wide]
    return []


def _without_needless_waits(recipes: list[Tiled]) -> list[Tiled]:
    """Threads that load a source for themselves lose more than a larger tile gains."""
    most = max((len(x.staged) for x in recipes if x.rows >= 128), default=0)
    return [x for x in recipes if x.packing or len(x.staged) >= most]


def _fixed_tiles(problem: Problem) -> Iterator[dict[str, int]]:
    """The tiles of the axes that no loop walks, the best first."""
    structure = problem.structure
    columns = problem.whole(COLUMN) if structure.needs_whole_rows else 0
    if columns is None:
        return
    depth = problem.whole(DEPTH) if structure.streams else None
    if depth and any(formats.format_of(product).itemsize == 1 for product in structure.firsts):
        depth = max(depth, 32)
    for width in problem.widths() if structure.seconds else [0]:
        for held in [depth, 0] if depth else [0]:
            sizes = {DEPTH: held, WIDTH: width, COLUMN: columns}
            yield {label: size for label, size in sizes.items() if size}


def _with_stages(problem: Problem, shapes: list[Shape], fixed: dict[str, int]) -> Iterator[Tiled]:
    for shape in shapes:
        if not (has_room_for_pieces(problem, shape) and has_room_for_gathers(problem, shape)):
            continue
        if ROW in problem.ragged and shape.rows > 128 and not problem.structure.streams:
            continue  # the last tile of each segment wastes more than a taller one gains
        fit = _in_tensor_memory if shape.mma.sums_in_tensor_memory else _in_registers
        if recipe := fit(problem, shape, fixed):
            owned = problem.owned(fixed)
            whole = tuple(label for label in fixed if label not in owned)
            yield replace(recipe, owned=owned, bounded=whole)


def _with_packing(problem: Problem, recipes: Iterable[Tiled]) -> Iterator[Tiled]:
    shared_rows = packing.packable_axis(problem)
    for recipe in recipes:
        yield ordered(problem, recipe)
        if shared_rows and (fuller := packing.packed(problem, recipe, shared_rows)):
            yield ordered(problem, replace(fuller, staged=()))  # its rows are no side of a box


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


def _in_registers(problem: Problem, shape: Shape, fixed: dict[str, int]) -> Tiled | None:
    """The recipe with as many stages as shared memory holds, or None if too few do."""
    structure, streams = problem.structure, problem.structure.streams
    tile = {ROW: shape.rows, COLUMN: shape.columns, DEPTH: shape.depth, WIDTH: 0} | fixed
    by_warpgroups = shape.mma.issuer is Issuer.Warpgroup
    warps = math.prod(shape.groups) * (4 if by_warpgroups else 1)
    has_tma = by_warpgroups or (problem.warps_take_tma and warps == _BUSY_WARPS)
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
    patch = (2 * plain_patch or swizzle_for(tile[structure.across])) * 16 * warps * shape.teams
    # A team's epilogue can afford to wait, and several outputs take turns.
    has_one_patch = shape.teams > 1 or (sum(stores) > 1 and (not streams or shape.addition))
    has_one_patch = has_one_patch or not by_warpgroups
    patch_stages = 1 if has_one_patch or plain_patch > 64 else 2
    room = problem.target.shared_bytes - _RESERVED_BYTES - sum(stores) * patch * patch_stages
    room -= len(by_warps) * patch if has_tma else 0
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
    is_staged = all_tma and streams and COLUMN not in fixed
    staged = _staged(problem, tile, (room - resident) // 2 - streamed) if is_staged else ()
    sides = problem.staged_bytes(staged, tile)
    streamed += sides
    stages = min(most, (room - resident) // streamed)
    if not (by_warpgroups or streams) and warps == _BUSY_WARPS // 2 and stages > 2:
        stages = max(min(stages, (room - SYSTEM_BYTES) // 2 // streamed), 2)  # two blocks fit
    if stages < (2 if shape.rows > 64 or shape.columns > 32 else 1):
        return None
    has_spare = all_tma and streams and room - 2 * resident >= 2 * streamed
    if has_spare:  # so that the next tile's rows arrive during this one
        stages = min(most, (room - 2 * resident) // streamed)

    # In registers, to keep two things in flight.
    has_slack = all_tma and by_warpgroups and not (repeated or shape.addition)
    hides_decoding = problem.has_raw_tiles and tile[COLUMN] > 128  # which is worth a copy
    is_deep = stages > 3 and (hides_decoding or not problem.has_fragments)
    is_small = 0 < tile[WIDTH] <= 64 and fixed.get(DEPTH, WIDEST) <= 64
    if any(map(formats.is_in_pairs, structure.seconds)):
        has_slack = has_slack and has_room_for_a_late_run(problem, shape, tile)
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
        takes_turns=has_slack and (shape.teams > 1 or (streams and DEPTH in fixed)),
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
        is_fitted=shape.is_fitted,
        addition=shape.addition,
        staged=staged,
        side_stages=stages if staged else 0,
    )


def _in_tensor_memory(problem: Problem, shape: Shape, fixed: dict[str, int]) -> Tiled | None:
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
