"""The recipes of a fusion: which dimensions are its rows and columns, and which tiles fit."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fuser.arch.mma import Issuer
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import ParallelType
from fuser.ir.graph.operations import Reduce
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.sameness import Axes, varying_dims
from fuser.scheduler.call import Call
from fuser.scheduler.kinds import SHORTEST_SIDE, is_source
from fuser.scheduler.tiled import formats, packing, stream_k
from fuser.scheduler.tiled.bending import as_wanted, has_tile
from fuser.scheduler.tiled.epilogues import with_staged_patches
from fuser.scheduler.tiled.ordering import ordered
from fuser.scheduler.tiled.problem import Problem, has_fragment_prologues
from fuser.scheduler.tiled.raw_tiles import raw_inputs
from fuser.scheduler.tiled.recipe import Tiled
from fuser.scheduler.tiled.shapes import (
    FEW,
    Shape,
    has_room_for_gathers,
    has_room_for_pieces,
    shapes_for,
)
from fuser.scheduler.tiled.stages import in_registers, in_tensor_memory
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
from fuser.scheduler.tiled.waves import has_few_waves
from fuser.scheduler.tiled.whole_rows import can_hold_rows, shapes_of_whole_rows
from fuser.scheduler.tiled.wide import wide_recipes
from fuser.scheduler.tiled.work import Counter

_MOST_PAIRS = 4  # of dimensions that are tried as rows and columns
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
    held: list[Orientation] = []
    refusals: list[ScheduleError] = []
    for dims in [only] if only else _rows_and_columns(graph, call):
        sides = (ROW,) if has_fragment_prologues(call.target, first_products(graph)) else ()
        if structure := _structure(graph, dims, call, sides):
            problem = Problem(structure, call)
            by_warps += _decoded_by_warps(graph, problem)
            held += _holding_rows(graph, problem)
            if (held and structure.needs_whole_rows) or (by_warps and call.wanted.tile):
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
    if refusals and not (found or by_warps or held):
        raise refusals[0]
    in_the_background = [x for x in found if all(load.instruction for load in x.recipes[0].loads)]
    return [*(in_the_background or found), *by_warps, *held]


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


def _holding_rows(graph: Graph, usual: Problem) -> Iterator[Orientation]:
    """Rows that are short enough may lie in the registers of a cluster, and be reduced there."""
    streaming, wanted = usual.structure, usual.call.wanted
    if not (streaming.streams and can_hold_rows(usual)):
        return
    sides = streaming.in_registers
    if structure := _structure(graph, streaming.dims, usual.call, sides, holds_rows=True):
        problem = Problem(structure, usual.call)
        recipes = [
            ordered(problem, replace(recipe, bounded=(COLUMN,)))
            for recipe in _with_stages(problem, shapes_of_whole_rows(problem), {})
            if has_tile(recipe, wanted.tile, wanted.groups)
            and wanted.cluster in (None, recipe.cluster_size)
        ]
        if recipes:
            staged = [with_staged_patches(problem, x) for x in as_wanted(problem, recipes)]
            yield Orientation(staged, Counter(problem))


def _by_stream_k(recipes: list[Tiled], counter: Counter) -> Iterator[Tiled]:
    for recipe in recipes:
        if stream_k.may_pay(counter.problem, recipe, counter.tiles(recipe), counter.steps(recipe)):
            yield replace(recipe, blocks=ParallelType.StreamK)


def _may_gain_by_swapping(problem: Problem) -> bool:
    """Only the columns can be few or cheap to sum, and only the rows can be packed or decoded."""
    structure = problem.structure
    has_few_rows = problem.sizes[ROW] <= FEW < problem.sizes[COLUMN]
    pairs = zip(structure.operands, problem.loads(has_tma=True), strict=True)
    has_prologue = any(
        x.sides[0] == COLUMN
        and (x.prologue or (formats.must_be_k_major(x) and not load.instruction))
        for x, load in pairs
    )
    gains_fragments = has_prologue and ROW in structure.in_registers
    reduced = [structure.reduced_by(tensor) for tensor in structure.partials]
    sums_down = bool(reduced) and all(labels == {ROW} for labels in reduced)
    may_gain = has_few_rows or gains_fragments or sums_down or problem.is_transposed
    may_gain |= problem.sizes[COLUMN] <= FEW and packing.has_batch_of_columns(problem)
    return may_gain and not structure.streams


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


def _structure(
    graph: Graph, dims: tuple[int, int], call: Call, sides: Sides, holds_rows: bool = False
) -> Structure | None:
    known = _structures.setdefault(graph, {})
    key = *dims, sides, raw_inputs(graph, call), holds_rows
    if key not in known:
        known[key], twin = None, graph.draft()
        with contextlib.suppress(DoesNotFit):
            if not holds_rows:
                roll_maxima(twin, 64, 0)
            accumulate_sums(twin, dims, 64)
            known[key] = Structure(twin, *key)
    return known[key]


def _rows_and_columns(graph: Graph, call: Call) -> list[tuple[int, int]]:
    """The first product's possible rows and columns, each an operand's own. The best first."""
    products = first_products(graph)
    if not products or any(0 in layout.shape for layout in call.inputs):
        return []
    product = products[0]
    assert isinstance(product.operation, Reduce)
    a, b = map(varying_dims, product.operation.terms)
    dims = set(product.visible_dims())
    sizes = {dim: call.size(graph, product.space.dimensions[dim].extent) for dim in dims}
    pairs = list(itertools.product(dims & (a - b), dims & (b - a)))
    adjacent = set(_adjacent_dims(product, call)) if len(pairs) > 1 else set()

    def merit(pair: tuple[int, int]) -> tuple[object, ...]:
        """An axis whose elements are neighbours in memory would be scattered in the batch."""
        in_runs = sum(dim in adjacent and sizes[dim] >= SHORTEST_SIDE for dim in pair)
        return in_runs, sizes[pair[0]] * sizes[pair[1]], [(sizes[dim], dim) for dim in pair]

    in_order = map(sorted, sorted(pairs, key=merit, reverse=True)[:_MOST_PAIRS])
    return [dims for first, second in in_order for dims in ((first, second), (second, first))]


def _adjacent_dims(product: Node, call: Call) -> Iterator[int | None]:
    """Those of least stride in a factor, or in an output that has an element for each result."""
    for use in product.operation.uses[:2]:
        if (dim := call.adjacent_dim(use.tensor)) is not None:
            yield use.dims[dim]
    live = product.graph.live
    axes = Axes(filter(live.reached_from([product]).__contains__, live.order))
    dims = {axes.of[product][dim]: dim for dim in product.visible_dims()}
    for output in filter(axes.of.__contains__, product.graph.outputs):
        own = [x for dim in output.visible_dims() if (x := axes.of[output][dim]) is not None]
        if own and set(own) == dims.keys() - {None}:
            yield dims[own[-1]]


def _recipes(problem: Problem, only_fitted: bool = False) -> list[Tiled]:
    for fixed in _fixed_tiles(problem) if 0 not in problem.sizes.values() else ():
        for shapes in shapes_for(problem, fixed):
            wanted = [shape for shape in shapes if shape.is_fitted or not only_fitted]
            recipes = _with_packing(problem, _with_stages(problem, wanted, fixed))
            if found := list(dict.fromkeys(recipes)):
                wide = _with_packing(problem, wide_recipes(problem, found[0]))
                config = problem.call.wanted
                alike = [x for x in found if has_tile(x, config.tile, config.groups)]
                return [*_without_needless_waits(problem, alike or found), *wide]
    return []


def _without_needless_waits(problem: Problem, recipes: list[Tiled]) -> list[Tiled]:
    """Threads that load a source for themselves lose more than a larger tile gains."""
    if problem.structure.partials:  # of which a smaller tile also stores more
        return recipes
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
        fit = in_tensor_memory if shape.mma.sums_in_tensor_memory else in_registers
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
