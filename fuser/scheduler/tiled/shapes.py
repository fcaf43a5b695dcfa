"""The tiles that fit in registers. Nothing here knows a benchmark's shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from fuser.arch.mma import Issuer, Mma
from fuser.ir.graph.enums import LoadStoreOp
from fuser.ir.graph.operations import function_of
from fuser.scheduler.cost import RowStart
from fuser.scheduler.kinds import root_of
from fuser.scheduler.tiled import block_scales, formats, tensor_memory
from fuser.scheduler.tiled.problem import Problem
from fuser.scheduler.tiled.recipe import Addition
from fuser.scheduler.tiled.structure import COLUMN, DEPTH, ROW, WIDTH
from fuser.scheduler.tiled.waves import fits_of


@dataclass(frozen=True)
class Shape:
    mma: Mma
    rows: int
    columns: int
    depth: int
    groups: tuple[int, int]
    teams: int = 1
    cluster: tuple[str, ...] = ()
    addition: Addition | None = None
    is_fitted: bool = False
    row_blocks: int = 0


def shapes_for(problem: Problem, fixed: dict[str, int]) -> Iterator[list[Shape]]:
    """By the target's best instruction, and then by the next for what that cannot hold."""
    for shapes in _for_16_bits(problem, fixed):
        fitting = (shape for shape in shapes if _has_room_for_runs(problem, shape))
        yield [shape if DEPTH in fixed else _in_format(problem, shape) for shape in fitting]


def _in_format(problem: Problem, shape: Shape) -> Shape:
    """As many bytes deep."""
    narrowest = min(formats.format_of(product).itemsize for product in problem.structure.firsts)
    return replace(shape, depth=shape.depth * 2 // narrowest)


def _has_room_for_runs(problem: Problem, shape: Shape) -> bool:
    if shape.mma.sums_in_tensor_memory or problem.structure.streams:
        return True
    sums = problem.accumulators * shape.rows * shape.columns
    if shape.mma.issuer is Issuer.Warp:
        needs_more = problem.has_runs(shape.mma) or shape.mma.is_exact
        return not needs_more or 2 * sums <= _MOST_SUMS_OF_A_WARP * math.prod(shape.groups)
    if not problem.has_runs(shape.mma):
        return True
    groups, columns = shape.groups[0], formats.run_columns(shape.columns)
    registers = sums // (128 * groups) + columns // 2 + (16 if problem.has_fragments else 0)
    return (
        shape.teams == 1
        and columns % 32 in (0, columns)
        and registers <= (128 if groups == 3 else 192)
    )


def _for_16_bits(problem: Problem, fixed: dict[str, int]) -> Iterator[list[Shape]]:
    if (mma := problem.mmas.get(Issuer.Thread)) and not problem.structure.added:
        structure, depth = problem.structure, fixed.get(DEPTH, 64)
        may_have_two = structure.seconds and problem.all_by_tma(has_tma=True)
        shapes = [
            Shape(mma, groups * tensor_memory.ROWS, columns, depth, (groups, 1))
            for groups in ((2, 1) if may_have_two else (1,))
            for columns in tensor_memory.column_tiles(structure, fixed, groups)
        ]
        if shapes and not (structure.streams or problem.has_fragments):
            pairs = [paired for shape in shapes for paired in _for_two_blocks(problem, shape)]
            shapes += [*pairs, *_for_few(problem, shapes)]
        yield shapes
    if not (in_registers := problem.mmas.get(Issuer.Warpgroup) or problem.mmas.get(Issuer.Warp)):
        return
    if problem.structure.added:
        yield list(_accumulating(problem, in_registers, fixed))
    elif problem.structure.streams:
        yield list(_streaming(problem, in_registers, fixed))
    elif in_registers.issuer is Issuer.Warpgroup:
        teams = _for_bare_teams(problem, in_registers)
        yield [*_for_warpgroups(problem, in_registers), *teams, *_for_single_warps(problem)]
    else:
        yield [*_for_warps(problem, in_registers), *_for_single_warps(problem)]


# ---- Plain products ----

FEW = 32  # rows or columns, which leave most of a usual tile empty
# Rows, columns, depth, and the warps along the first two.
_TILES_OF_4_WARPS = [(m, n, 32, (2, 2)) for m, n in ((128, 128), (128, 64), (64, 64), (32, 64))]
_TILES_OF_8_WARPS = [
    *((128, 256, depth, (2, 4)) for depth in (64, 32)),
    *((256, 128, depth, (4, 2)) for depth in (64, 32)),
    (128, 128, 64, (4, 2)),
]
_TILES_WITH_A_LOADER = [(128, 128, 32, (4, 2)), (64, 128, 64, (4, 2))]  # in 168 registers
_TILES_THAT_DECODE = [  # each row in only one warp
    *((64, columns, 128, (4, 1)) for columns in (16, 32, 64)),
    *((128, columns, 64, (4, 1)) for columns in (32, 64, 128)),
]
_MOST_SUMS_OF_A_WARP = 64 * 64
_MOST_WITH_PIECES = 144  # registers of a thread
_WARPGROUP_TILES = [  # rows, columns and warpgroups
    *((128, columns, 2) for columns in (256, 224, 192, 160, 128, 96)),
    *((256, columns, 2) for columns in (192, 160, 128)),
    *((192, columns, 3) for columns in (192, 160, 128, 96)),
    *((64, columns, 1) for columns in (128, 96, 64)),
    (128, 64, 2),
]
_TEAM_TILES = [(192, 128), (128, 96)]  # of one warpgroup, while another stores its own
_BARE_TEAM_TILES = [(192, 128), (128, 192), (128, 128)]
_LONG, _DEEP = 2**36, 2048  # a product's multiply-adds, and its depth


def _for_two_blocks(problem: Problem, shape: Shape) -> Iterator[Shape]:
    """One MMA spans the rows of two blocks, and two such pairs may share the loads of those."""
    wanted = f"{shape.mma.family}Pair", shape.mma.formats
    pair = next(x for x in problem.target.mmas if (x.family, x.formats) == wanted)
    is_plain = all(x.instruction is LoadStoreOp.Tma for x in problem.loads(has_tma=True))
    is_alike = all(formats.mma_for(pair, product) is pair for product in problem.structure.firsts)
    if is_plain and is_alike and problem.sizes[ROW] > shape.rows:
        yield replace(shape, mma=pair, cluster=(ROW,))
        if problem.sizes[COLUMN] > shape.columns:
            yield replace(shape, mma=pair, cluster=(ROW, COLUMN))


def _for_few(problem: Problem, shapes: list[Shape]) -> list[Shape]:
    """Half the lanes of tensor memory hold few rows, or make twice the tiles of few columns."""
    rows, columns = problem.sizes[ROW], problem.sizes[COLUMN]
    if problem.structure.partials or (rows > 2 * FEW and columns > FEW):
        return []
    if columns <= FEW:
        shapes = [replace(shapes[0], columns=16 if columns <= 16 else FEW)]
    if block_scales.rows_of(problem.structure, shapes[0].mma):  # which have no 64 rows
        return shapes if columns <= FEW else []
    return [replace(shape, rows=tensor_memory.ROWS // 2, depth=128) for shape in shapes]


def _for_warps(problem: Problem, mma: Mma) -> list[Shape]:
    tiles = list(_TILES_OF_4_WARPS)
    if problem.has_raw_tiles:
        tiles = _TILES_THAT_DECODE
    elif problem.warps_take_tma:
        tiles = _TILES_WITH_A_LOADER + tiles[1:]
    elif all(load.instruction for load in problem.loads(has_tma=False)):
        tiles += [] if problem.has_fragments else _TILES_OF_8_WARPS
    most, shapes = _MOST_SUMS_OF_A_WARP // problem.accumulators, [Shape(mma, *x) for x in tiles]
    return [x for x in shapes if x.rows * x.columns <= most * math.prod(x.groups)]


def _for_single_warps(problem: Problem) -> list[Shape]:
    """Many tiny products: one for each warp."""
    rows, columns, depth = (16 if problem.sizes[x] <= 16 else 32 for x in (ROW, COLUMN, DEPTH))
    is_tiny = max(problem.sizes[ROW], problem.sizes[COLUMN]) <= 32
    mma = problem.mmas.get(Issuer.Warp)
    has_many = problem.batch > 2 * problem.call.processors and len(problem.structure.firsts) <= 2
    return [Shape(mma, rows, columns, depth, (1, 1))] if mma and is_tiny and has_many else []


def _for_bare_teams(problem: Problem, mma: Mma) -> list[Shape]:
    """The stores of a shallow product take as long as a heavy epilogue, and teams hide them too."""
    results = problem.batch * problem.sizes[ROW] * problem.sizes[COLUMN]
    has_waves = results > problem.call.processors * 128 * 128
    if not (has_waves and is_bare(problem) and _is_only_rounded(problem)):
        return []
    teams = itertools.product(_BARE_TEAM_TILES, [(), (ROW,), (COLUMN,)])
    return [Shape(mma, m, n, 64, (1, 1), 2, cluster, is_fitted=True) for (m, n), cluster in teams]


def _for_warpgroups(problem: Problem, mma: Mma) -> list[Shape]:
    if problem.sizes[COLUMN] <= FEW:
        columns = 16 if problem.sizes[COLUMN] <= 16 else FEW
        depths = [128, 64] if problem.has_prologue else [128]  # its sources may be many
        raw = [x for x in problem.structure.operands if x.unit_dim is not None]
        if raw and all(x.box_in({ROW: 128, DEPTH: 256}) for x in raw):
            depths.insert(0, 256)  # so that packed rows arrive in whole lines
            depths = [512, *depths] if _has_long_steps(problem, columns) else depths
        elif not raw and problem.sizes[DEPTH] <= 64:  # TMA is slow to fill the rest with zeros
            depths = [next(depth for depth in (16, 32, 64) if problem.sizes[DEPTH] <= depth)]
        return [Shape(mma, 64 * n, columns, depth, (n, 1)) for n in (1, 2) for depth in depths]
    depth = 128 if problem.sizes[ROW] <= FEW else 64  # few rows leave room for deeper stages
    shapes = [Shape(mma, m, n, depth, (groups, 1)) for m, n, groups in _WARPGROUP_TILES]
    if problem.all_by_tma(has_tma=True):
        shapes += [paired for shape in shapes for paired in _in_pairs(problem, shape)]
        deep_enough = 448 if is_bare(problem) else 1024
        for _, m, n, groups, cluster in fits_of(problem, partial(_holds, problem, mma)):
            # A loader takes as long for a step as the smallest tiles take to multiply it.
            deep = 128 if m * n <= 64 * 96 and problem.sizes[DEPTH] >= deep_enough else depth
            shapes.append(Shape(mma, m, n, deep, groups, cluster=cluster, is_fitted=True))
        # A team has no stages for its epilogue's tiles, and cannot hide the wait for several.
        tiles = sum(ROW in read.dims for read in problem.stageable.values())
        if problem.epilogue > 2 and tiles < 2 and not problem.has_fragments:
            shapes += [Shape(mma, m, n, 64, (1, 1), teams=2) for m, n in _TEAM_TILES]
    if problem.has_fragments:  # its fragments need registers too, and are worth many columns
        shapes = [shape for shape in shapes if shape.rows <= 128 and COLUMN not in shape.cluster]
    if problem.has_raw_tiles:
        shapes += [replace(x, depth=128) for x in shapes if x.columns <= 128 and x.depth < 128]
    count = problem.accumulators
    return [s for s in shapes if count * s.rows * s.columns <= _most_sums(problem, s)]


def _has_long_steps(problem: Problem, columns: int) -> bool:
    """Each step of decoding begins with a wait. Fewer pay if four stages fit, and fill twice."""
    operands, tile = problem.structure.operands, {ROW: 128, COLUMN: columns, DEPTH: 512}
    are_boxes = all(x.box_in(tile) for x in operands if x.unit_dim is not None)
    fit = are_boxes and 4 * sum(x.bytes_in(tile) for x in operands) < problem.target.shared_bytes
    return fit and problem.sizes[DEPTH] >= 8 * tile[DEPTH]


def _holds(problem: Problem, mma: Mma, rows: int, groups: tuple[int, int]) -> int:
    """The most columns."""
    return _most_sums(problem, Shape(mma, rows, 0, 0, groups)) // (problem.accumulators * rows)


def _in_pairs(problem: Problem, shape: Shape) -> Iterator[Shape]:
    """Two blocks share the larger operand's loads, where loads could be the limit."""
    rows, columns = shape.rows, shape.columns * problem.accumulators
    if problem.loaded_rows is not RowStart.Line or rows * columns >= 128 * 128:
        if 2 * columns > rows:
            yield replace(shape, cluster=(ROW,))
        if 2 * rows > columns or ROW in problem.ragged:  # where a pair of rows overhangs twice
            yield replace(shape, cluster=(COLUMN,))
    # A split's blocks share no loads with other parts', and rows off their sectors load slowly.
    sides = problem.sizes[ROW], problem.sizes[COLUMN]
    is_split = 8 * problem.batch * math.prod(sides) <= problem.call.processors * rows * columns
    is_large = rows * columns >= 128 * 256 and sides[0] > rows and sides[1] > shape.columns
    if problem.loaded_rows is RowStart.Anywhere and is_split and is_large and not problem.ragged:
        yield replace(shape, cluster=(ROW, COLUMN))


def _most_sums(problem: Problem, shape: Shape) -> int:
    """What the registers hold, beside those that the epilogue needs."""
    groups, is_long = shape.groups[0], problem.epilogue > 2
    sides = problem.column_bytes, problem.tile_bytes  # which wait in registers beside the sums
    if _is_only_rounded(problem):
        of_a_thread = 96 if groups == 3 else 208
    elif problem.chains and problem.tile_bytes > 2:  # a product's start may not replace the sums
        of_a_thread = 48 if groups == 3 else 96
    elif is_long and shape.groups == (1, 1) and shape.teams == 1:  # ptxas starts on all patches
        of_a_thread = 96
    elif groups == 3:
        is_light = problem.epilogue < 2 and max(sides) <= 2
        of_a_thread = 96 if is_light and not problem.structure.has_scattered_stores else 64
    elif problem.structure.has_scattered_stores or (problem.has_wide_results and is_long):
        of_a_thread = 128
    elif max(sides) > 2 or (problem.has_wide_results and any(sides)):
        of_a_thread = 160
    else:
        is_crowded = shape.teams > 1 and (problem.tile_bytes or problem.row_values > 1)
        of_a_thread = 160 if is_crowded else 192
    return of_a_thread * 128 * groups


def is_bare(problem: Problem) -> bool:
    """Whether warpgroups multiply two 16-bit tiles as TMA brings them, and do next to no more.

    A long and deep product does not count: it is bound by power, not by loads and stores.
    """
    structure, loads, sizes = problem.structure, problem.loads(has_tma=True), problem.sizes
    is_alone = len(structure.products) == len(structure.graph.outputs) == 1
    is_boxed = all(x.instruction is LoadStoreOp.Tma for x in loads) and not problem.has_fragments
    is_direct = is_boxed and all(x.itemsize == 2 and not x.prologue for x in structure.operands)
    has_more = structure.streams or structure.partials or problem.ragged or problem.tile_bytes
    if has_more or not (is_alone and is_direct and Issuer.Warpgroup in problem.mmas):
        return False
    multiply_adds = problem.batch * sizes[ROW] * sizes[COLUMN] * sizes[DEPTH]
    if multiply_adds >= _LONG and sizes[DEPTH] >= _DEEP:
        return False
    return problem.epilogue < 2 and problem.stores_by_tma({COLUMN: 64}, has_tma=True) == (True,)


def _is_only_rounded(problem: Problem) -> bool:
    """Whether one product is rounded to 16 bits and leaves by TMA, transposed or not."""
    structure, (output, *others) = problem.structure, problem.structure.graph.outputs
    is_alone = not (others or problem.epilogue or structure.pieces) and len(structure.firsts) == 1
    is_boxed = problem.stores_by_tma({COLUMN: 64}, has_tma=True) == (True,)
    return is_alone and is_boxed and output.dtype.itemsize == 2


def has_room_for_gathers(problem: Problem, shape: Shape) -> bool:
    """A loader that copies rows takes registers, and cannot share them with another block."""
    pairs = zip(problem.structure.operands, problem.loads(has_tma=True), strict=True)
    gathered = {operand.sides[0] for operand, load in pairs if load.is_gathered}
    if not gathered or shape.mma.issuer is not Issuer.Warpgroup:
        return True
    sums = problem.accumulators * shape.rows * shape.columns * shape.teams
    is_unshared = not shape.cluster or gathered == set(shape.cluster)
    return is_unshared and shape.groups[0] <= 2 and sums <= 128 * 256


def has_room_for_pieces(problem: Problem, shape: Shape) -> bool:
    """A reduction down the rows takes a register for each column that a thread has."""
    structure = problem.structure
    count = sum(ROW in structure.reduced_by(tensor) for tensor in structure.partials)
    is_fold_of_rows = not count and "max" in map(function_of, structure.partials)  # which is light
    is_stored = len(structure.graph.outputs) > len(structure.pieces) and not is_fold_of_rows
    if structure.passes_twice and (is_stored or problem.column_bytes or problem.tile_bytes):
        count += 1  # the whole tile stays in registers, beside what is loaded or stored for it
    if not count or structure.holds_rows:
        return True
    if shape.mma.sums_in_tensor_memory:
        return (count + len(structure.firsts)) * shape.columns <= _MOST_WITH_PIECES
    warps = math.prod(shape.groups) * (1 if shape.mma.issuer is Issuer.Warp else 4)
    sums = len(structure.firsts) * shape.rows * shape.columns // (32 * warps)
    most = _MOST_WITH_PIECES if warps <= 8 else _MOST_WITH_PIECES * 8 // warps
    rows = 4 * sums * shape.groups[1] // (len(structure.firsts) * shape.columns)  # of a thread
    loaded = (sums // 2 + problem.row_values * rows) if problem.tile_bytes else 0
    return sums + loaded + count * shape.columns // shape.groups[1] // 4 <= most


# ---- Kernels that stream their columns ----


class _Height(NamedTuple):
    rows: int
    groups: int
    registers: int  # that a thread has for tiles


_HEIGHTS = {
    Issuer.Warpgroup: [
        _Height(256, 4, 80),
        _Height(192, 3, 128),
        _Height(128, 2, 208),
        _Height(64, 1, 208),
    ],
    Issuer.Warp: [_Height(128, 4, 180), _Height(64, 4, 180), _Height(32, 2, 180)],
}

_ALL_REGISTERS = 255  # of a thread
_FOR_A_COPIER = 16  # registers that each thread gives up, if the loader copies through its own
_MOST_LIVE_IN_A_SWEEP = 6  # tensors
_MOST_SPECIALS = 2  # in a sweep, that take no registers of their own
_RANDOM = ("draw", "uniform")
_MOST_EXACT_IN_A_STEP = 2**17  # multiply-adds of a warp, which take about 60 KB of code

_ADDITIONS = [  # the best first
    ((WIDTH, COLUMN), WIDTH),
    ((WIDTH, COLUMN), COLUMN),
    ((COLUMN, WIDTH), COLUMN),
    ((COLUMN, WIDTH), WIDTH),
]


def _streaming(problem: Problem, mma: Mma, fixed: dict[str, int]) -> Iterator[Shape]:
    heights, depth = _HEIGHTS[mma.issuer], fixed.get(DEPTH, 64)
    offered = heights
    if problem.is_for_warps:
        offered = [*heights, _Height(16, 1, 180)]
    elif mma.is_exact:  # a warp with two slabs of rows parts each key once for both
        offered = [*heights, _Height(128, 8, 180), _Height(256, 8, 192)]
    elif problem.has_only_warps:  # for when shared memory holds only one block
        offered = [*heights, _Height(128, 8, 180)]
    for height in offered:
        is_last_resort = height is heights[-1] and COLUMN in fixed
        for columns in [fixed[COLUMN]] if COLUMN in fixed else _widths(problem, mma, height, fixed):
            shape = Shape(mma, height.rows, columns, depth, (height.groups, 1))
            is_as_fast = height.rows <= 128 or (
                COLUMN not in fixed and columns >= 64 * (5 - height.groups)
            )
            most = _ALL_REGISTERS if is_last_resort else height.registers
            if is_as_fast and registers(problem, shape, fixed) <= most:
                yield shape
                if _has_two_halves(problem, mma, fixed):
                    yield replace(shape, cluster=(WIDTH,))
                if (
                    DEPTH not in fixed
                    and height.rows == 128
                    and columns >= 128
                    and mma.is_asynchronous
                    and problem.all_by_tma(has_tma=True)
                ):
                    yield replace(shape, cluster=(ROW,))


def _accumulating(problem: Problem, mma: Mma, fixed: dict[str, int]) -> Iterator[Shape]:
    """Each step's sum over the rows takes the registers of the first products."""
    structure, width = problem.structure, fixed[WIDTH]
    is_whole = DEPTH in fixed and COLUMN not in fixed and WIDTH not in problem.owned(fixed)
    if not (mma.issuer is Issuer.Warpgroup and is_whole and problem.can_add_by_tma):
        return
    for height, columns in itertools.product(_HEIGHTS[mma.issuer][-2:], (128, 64)):
        shape, tile = (
            Shape(mma, height.rows, columns, fixed[DEPTH], (height.groups, 1)),
            fixed | {COLUMN: columns},
        )
        kept, rounded = len(structure.seconds) * width // 2, columns // 4
        scores = len(structure.firsts) * columns // 2 + _beside_scores(problem, columns)
        sums = len(structure.added) * columns * width // (128 * height.groups)
        is_eager = kept + scores + rounded <= height.registers
        # Or else all factors but one are still in float32 when the sum over the rows starts.
        factors = len(structure.seconds) if is_eager else 2 * len(structure.seconds) - 1
        live = kept + max(scores, sums + factors * rounded)
        for sides, shared in _ADDITIONS if live <= height.registers else ():
            m, n = (tile[x] / (height.groups if x == shared else 1) for x in sides)
            if m % 64 == 0 and n % 16 == 0:
                yield replace(shape, addition=Addition(sides, shared, is_eager))
                break


def _has_two_halves(problem: Problem, mma: Mma, fixed: dict[str, int]) -> bool:
    """Whether two blocks own the width, and could share what they load for the scores."""
    is_halved = WIDTH in problem.owned(fixed) and problem.sizes[WIDTH] <= 2 * fixed[WIDTH]
    return is_halved and mma.is_asynchronous and problem.all_by_tma(has_tma=True)


def _widths(problem: Problem, mma: Mma, height: _Height, fixed: dict[str, int]) -> list[int]:
    structure = problem.structure
    if mma.is_exact:
        summed = len(structure.firsts) * fixed.get(DEPTH, 32)
        summed += len(structure.seconds) * fixed.get(WIDTH, 0)
        per_column = height.rows // height.groups * summed
        return [n for n in (64, 32) if n * per_column <= _MOST_EXACT_IN_A_STEP] + [16]
    if mma.issuer is Issuer.Warp:
        return [32] if problem.is_for_warps else [64, 48, 32]  # more would not fit the code's cache
    if len(structure.firsts) > 1 and (height.groups > 2 or problem.sizes[COLUMN] <= 64):
        return [64, 32]
    if WIDTH in problem.owned(fixed):  # a wide step reads the rows less often, and 128 seldom fits
        return [128, 96, 64, 32]
    if height.groups == 2 and any(map(formats.is_in_pairs, structure.seconds)):
        # Narrower sums leave room to overlap a run. These gain more by long steps, taken in turn.
        return [256, 128, 64, 32] if fixed[WIDTH] == 128 else [128, 64, 32]
    is_like_a_plain_product = not structure.seconds and DEPTH not in fixed and height.groups <= 2
    return [256, 128, 64, 32] if is_like_a_plain_product else [128, 64, 32]


def registers(problem: Problem, shape: Shape, fixed: dict[str, int]) -> int:
    """Of a thread, for the tiles that are live in one step. Each holds a row in four threads."""
    structure, by_warpgroups = problem.structure, shape.mma.issuer is Issuer.Warpgroup
    live = len(structure.seconds) * fixed.get(WIDTH, 0) // 2
    live += len(structure.firsts) * shape.columns // 2 + _beside_scores(problem, shape.columns)
    waits = shape.columns > 128 and any(map(formats.is_in_pairs, structure.seconds))
    if structure.seconds and by_warpgroups and not (waits or problem.repeated_factors(fixed)):
        factors = {root_of(structure.factor_of(product)) for product in structure.seconds}
        live += len(factors) * shape.columns // 4  # the last step's, while their products run
    if problem.tile_bytes and not structure.seconds:
        live += shape.columns // 4  # a source of sums along the row, which several may read
    if COLUMN in problem.ragged and problem.column_bytes and len(structure.firsts) > 1:
        live += shape.columns // 4  # segments are not aligned, so threads load such values
    if problem.has_fragments and not problem.is_for_warps:
        prologues = {id(x.in_registers) for x in structure.operands if x.in_registers}
        live += max(len(prologues), 1) * shape.depth // 4
    if shape.mma.is_exact:
        live += 24  # the pieces of fragments
    if problem.has_runs(shape.mma) and DEPTH not in fixed:
        live += formats.run_columns(shape.columns) // 2
    if any(ROW in x.dims and x.source.dtype.itemsize == 4 for x in problem.stageable.values()):
        live += 8  # one fragment of it
    is_tight = by_warpgroups and shape.groups[0] > 2  # with few registers beside those for tiles
    if is_tight and any(function_of(x) in _RANDOM for x in structure.sides):
        live += shape.columns // 8  # ptxas starts on the draws while the scores are live
    if is_tight and structure.seconds and problem.specials > _MOST_SPECIALS:
        live += shape.columns // 4  # and on the first links of a long chain
    slabs = shape.rows // shape.groups[0] // (64 if by_warpgroups else 16)
    return live * slabs


def _beside_scores(problem: Problem, columns: int) -> int:
    """The registers of pointwise results that several tensors read."""
    structure, sweeps = problem.structure, problem.sweeps
    kept = (x for x in sweeps.extra if structure.has(x, COLUMN) and x.dtype is not torch.bool)
    tiles = sum(columns // (2 if structure.has(tensor, ROW) else 4) for tensor in kept)
    fragments = sum(structure.has(tensor, COLUMN) for tensor in sweeps.shared)
    return tiles + 4 * min(fragments, _MOST_LIVE_IN_A_SWEEP)


def spare_registers(problem: Problem, shape: Shape, fixed: dict[str, int]) -> int:
    """Those of a thread that no tile needs."""
    if shape.mma.issuer is not Issuer.Warpgroup:
        return _ALL_REGISTERS
    groups = shape.groups[0]
    most = next(x.registers for x in _HEIGHTS[Issuer.Warpgroup] if x.groups == groups)
    if not problem.structure.streams:
        return most - problem.accumulators * shape.rows * shape.columns // (128 * groups)
    return most - registers(problem, shape, fixed) - 2 * problem.row_values


def has_room_for_a_late_run(problem: Problem, shape: Shape, tile: dict[str, int]) -> bool:
    """The sums of an FP8 second product's run are then live beside the next step's scores."""
    structure = problem.structure
    in_runs = (formats.is_in_runs(x) or problem.depths[x] > 128 for x in structure.firsts)
    scores = (len(structure.firsts) + any(in_runs)) * shape.columns // 2
    live = scores + len(structure.seconds) * (tile[WIDTH] + shape.columns // 8)
    most = next(x.registers for x in _HEIGHTS[Issuer.Warpgroup] if x.rows == shape.rows)
    return live <= most - _FOR_A_COPIER * (shape.groups[0] > 1)
