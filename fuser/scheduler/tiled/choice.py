"""Choosing a recipe: for each tile in turn, as many stages and roles as shared memory allows."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch

from fuser.ir.graph.enums import ParallelType
from fuser.ir.graph.operations import Reduce
from fuser.ir.graph.records import Graph
from fuser.ir.graph.sameness import varying_dims
from fuser.scheduler.call import Call
from fuser.scheduler.tiled import recomputing, tensor_memory
from fuser.scheduler.tiled.problem import WIDEST, Problem, has_fragment_prologues
from fuser.scheduler.tiled.recipe import Tiled
from fuser.scheduler.tiled.shapes import Shape, cycles, plain_shapes, streaming_shapes
from fuser.scheduler.tiled.structure import (
    COLUMN,
    DEPTH,
    ROW,
    WIDTH,
    DoesNotFit,
    Structure,
    first_products,
    roll_softmax,
)
from fuser.scheduler.tiled.tiling import swizzle_for

_RESERVED_BYTES = 512  # of shared memory, for barriers
_L2_BYTES = 16 << 20  # what the blocks that run together may expect to find cached
_structures: WeakKeyDictionary[Graph, dict[tuple[int, int, bool], Structure | None]] = (
    WeakKeyDictionary()
)


def choose(graph: Graph, call: Call) -> Tiled | None:
    """The best schedule of the whole fusion as one kernel, or None if it is not one."""
    return next(iter(candidates(graph, call)), None)


def candidates(graph: Graph, call: Call) -> list[Tiled]:
    """The schedules that fit, the most promising first."""
    for dims in _orientations(graph, call):
        known = _structures.setdefault(graph, {})
        key = *dims, has_fragment_prologues(call.target)
        if key not in known:
            found, twin = None, graph.copy()
            with contextlib.suppress(DoesNotFit):
                roll_softmax(twin, 64, 0)
                found = Structure(twin, *key)
            known[key] = found
        if (structure := known[key]) and (recipes := _recipes(Problem(structure, call))):
            return recipes
    return []


def _orientations(graph: Graph, call: Call) -> list[tuple[int, int]]:
    """The first product's possible rows and columns: each operand's longest own dimension."""
    products = first_products(graph)
    if not products or any(0 in layout.shape for layout in call.inputs):
        return []
    product = products[0]
    assert isinstance(product.operation, Reduce)
    a, b = map(varying_dims, product.operation.terms)
    sizes = {
        d: call.size(graph, product.space.dimensions[d].extent) for d in product.visible_dims()
    }
    sides = [[(size, d) for d, size in sizes.items() if d in x - y] for x, y in ((a, b), (b, a))]
    if not all(sides):
        return []
    first, second = sorted(max(side)[1] for side in sides)
    return [(first, second), (second, first)]


def _recipes(problem: Problem, streams_depth: bool = False) -> list[Tiled]:
    structure = problem.structure
    holds_depth = structure.streams and not streams_depth and problem.whole(DEPTH)
    wanted = {DEPTH: holds_depth, WIDTH: structure.seconds, COLUMN: structure.needs_whole_rows}
    fixed = {label: problem.whole(label) or 0 for label in wanted if wanted[label]}
    if 0 in fixed.values() or 0 in problem.sizes.values():
        return []
    if "Blackwell" in problem.target.families and (found := [*_in_tensor_memory(problem, fixed)]):
        return found
    shapes = streaming_shapes(problem, fixed) if structure.streams else plain_shapes(problem)
    found = list(dict.fromkeys(filter(None, (_in_registers(problem, s, fixed) for s in shapes))))
    return found or (_recipes(problem, streams_depth=True) if holds_depth else [])


def _tile_bytes(
    structure: Structure, tile: dict[str, int], stays: list[bool], shared: Collection[int] = ()
) -> tuple[int, int]:
    """Those of the operands that stay, and of one stage of the rest. The `shared` take none."""
    resident = streamed = 0
    for number, operand in enumerate(structure.operands):
        size = 0 if number in shared else 2 * math.prod(tile[side] for side in operand.sides)
        if stays[number]:
            resident += size
        else:
            streamed += size
    return resident, streamed


def _in_registers(problem: Problem, shape: Shape, fixed: dict[str, int]) -> Tiled | None:
    """The recipe with as many stages as shared memory holds, or None if too few do."""
    structure, streams = problem.structure, problem.structure.streams
    tile = {ROW: shape.rows, COLUMN: shape.columns, DEPTH: shape.depth, WIDTH: 0} | fixed
    loads, all_tma = problem.loads(problem.is_hopper), problem.all_by_tma(problem.is_hopper)
    all_async = all(load.instruction for load in loads)
    most = 8 if all_tma and not streams else 4 if all_tma or (all_async and not streams) else 2

    stores = problem.stores_by_tma(tile, problem.is_hopper)
    patch = swizzle_for(tile[WIDTH if streams else COLUMN]) * 64 * shape.groups[0] * shape.teams
    patch_stages = 1 if shape.teams > 1 else 2  # a team's epilogue can afford to wait
    room = problem.target.shared_bytes - _RESERVED_BYTES - sum(stores) * patch * patch_stages
    if problem.family == "Volta":
        room -= 2 * shape.rows * shape.columns * len(structure.seconds)
    is_staged = all_tma and problem.recomputes and COLUMN not in fixed
    staged = recomputing.column_values(structure, problem.call) if is_staged else ()

    stays = [DEPTH in fixed and structure.stays(operand) for operand in structure.operands]
    repeated = problem.repeated_factors(fixed)
    resident, streamed = _tile_bytes(structure, tile, stays, repeated)
    streamed += len(staged) * max(4 * tile[COLUMN], 128)  # a stage starts on 128 bytes
    stages = min(most, (room - resident) // streamed)
    if stages < (2 if shape.rows > 64 or shape.columns > 32 else 1):
        return None
    has_spare = all_tma and streams and room - 2 * resident >= 2 * streamed
    if has_spare:  # so that the next tile's rows arrive during this one
        stages = min(most, (room - 2 * resident) // streamed)

    has_slack = all_tma and not repeated  # in registers, to keep two things in flight
    is_deep = stages > 3 and not problem.has_prologue
    is_small = 0 < tile[WIDTH] <= 64 and fixed.get(DEPTH, WIDEST) <= 64
    recipe = Tiled(
        problem.family,
        structure.dims,
        rows=tile[ROW],
        columns=tile[COLUMN],
        depth=tile[DEPTH],
        width=tile[WIDTH],
        groups=shape.groups,
        loads=tuple(
            replace(load, stages=1 + has_spare if stay else stages, same_as=repeated.get(number))
            for number, (load, stay) in enumerate(zip(loads, stays, strict=True))
        ),
        stores_by_tma=stores,
        bounded=tuple(fixed),
        specializes=all_tma,
        overlaps=has_slack and COLUMN not in fixed and (bool(structure.seconds) or is_deep),
        takes_turns=has_slack and (shape.teams > 1 or (streams and DEPTH in fixed)),
        teams=shape.teams,
        rows_in_registers=all_tma and not problem.recomputes and shape.groups[0] == 2 and is_small,
        prologue_in_registers=has_fragment_prologues(problem.target),
        patch_stages=patch_stages,
        cluster=shape.cluster,
        staged_inputs=staged,
    )
    return _ordered(problem, recipe)


def _in_tensor_memory(problem: Problem, fixed: dict[str, int]) -> Iterator[Tiled]:
    """None if rows are too long for one thread each; mma.sync then spreads them wider."""
    structure, rows = problem.structure, tensor_memory.ROWS
    widths = list(tensor_memory.column_tiles(structure, fixed))
    if not structure.streams:
        widths.sort(key=lambda columns: cycles(problem, Shape(rows, columns, 64, (1, 1))))
    loads, all_tma = problem.loads(has_tma=True), problem.all_by_tma(has_tma=True)
    stays = [DEPTH in fixed and structure.stays(operand) for operand in structure.operands]
    for columns in widths:
        tile = {ROW: rows, COLUMN: columns, DEPTH: 64, WIDTH: 0} | fixed
        stores = problem.stores_by_tma(tile, has_tma=True)
        patch = swizzle_for(tile[WIDTH if structure.streams else COLUMN]) * rows
        room = problem.target.shared_bytes - _RESERVED_BYTES - sum(stores) * patch * 2
        resident, streamed = _tile_bytes(structure, tile, stays)
        stages = min(6 if all_tma else 2, (room - resident) // streamed)
        if stages < 2:
            continue
        has_two = all_tma and tensor_memory.has_room(structure, columns, tile[WIDTH], 2)
        recipe = Tiled(
            "Blackwell",
            structure.dims,
            rows=rows,
            columns=columns,
            depth=tile[DEPTH],
            width=tile[WIDTH],
            groups=(1, 1),
            loads=tuple(
                replace(load, stages=1 if stay else stages)
                for load, stay in zip(loads, stays, strict=True)
            ),
            stores_by_tma=stores,
            bounded=tuple(fixed),
            specializes=all_tma,
            overlaps=all_tma and bool(structure.seconds) and COLUMN not in fixed,
            accumulators=1 + has_two,
        )
        yield _ordered(problem, recipe)


def _ordered(problem: Problem, recipe: Tiled) -> Tiled:
    """Blocks that run together should share operands, and long tiles should start first."""
    structure = problem.structure
    blocks = ParallelType.Persistent if recipe.specializes else ParallelType.BIDx
    if not structure.streams:
        band = 2048 // recipe.rows // (1 + (recipe.cluster == ROW))
        return replace(recipe, blocks=blocks, band=band)
    if not structure.is_masked:
        return replace(recipe, blocks=blocks)
    streamed = problem.sizes[COLUMN] * (recipe.depth + recipe.width) * torch.float16.itemsize
    band = 1 << max(min(_L2_BYTES // streamed, 64), 1).bit_length() - 1
    blocks = ParallelType.Queue if recipe.specializes else blocks
    is_falling = problem.recomputes and recomputing.first_rows_see_most(structure)
    return replace(recipe, blocks=blocks, band=band, last_rows_first=not is_falling)
