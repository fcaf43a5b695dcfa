"""Second products that are too wide for one warpgroup's registers, as in latent attention.

Two warpgroups take the same 64 rows. Each has half the columns of the first product, and half the
width of the second, whose factor they pass to each other through shared memory:

    scores    [ first | second ]           sums    [      first      |      second     ]

Where the second product's operand is the start of the first's, one tile serves both.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fuser.arch.mma import Issuer
from fuser.ir.algebra.reindexing.prefixes import is_prefix
from fuser.ir.graph.enums import LoadStoreOp
from fuser.scheduler.tiled.problem import WIDEST, Problem, ceil_div
from fuser.scheduler.tiled.recipe import Tiled
from fuser.scheduler.tiled.structure import COLUMN, DEPTH, ROW, WIDTH, Operand

_ROWS, _COLUMNS = 64, 64
_MOST_STAGES = 3
_RESERVED_BYTES = 2 * _ROWS * _COLUMNS + 2560  # for the factor, the rows' maxima and barriers


def wide_recipes(problem: Problem, usual: Tiled) -> Iterator[Tiled]:
    """They take from the `usual` recipe what does not depend on its tiles."""
    structure = problem.structure
    is_plain = len(structure.firsts) == len(structure.seconds) == 1 and not problem.has_prologue
    has_loader = usual.specializes and usual.mma.issuer is Issuer.Warpgroup
    is_wide = WIDTH in usual.owned or DEPTH not in usual.bounded
    if not (is_plain and has_loader and is_wide) or structure.needs_whole_rows or structure.added:
        return
    depth, width = problem.whole(DEPTH, 4 * WIDEST), problem.whole(WIDTH, 2 * WIDEST)
    if not (depth and width) or any(x.itemsize != 2 for x in structure.operands):
        return
    tile = {ROW: _ROWS, COLUMN: _COLUMNS, DEPTH: 64 * ceil_div(depth, 64)}
    tile[WIDTH] = 128 * ceil_div(width, 128)
    places = {x.sides[0]: number for number, x in enumerate(structure.operands)}
    rows, columns, second = (structure.operands[places[side]] for side in (ROW, COLUMN, WIDTH))
    is_shared = _starts_with(columns, second) and problem.sizes[WIDTH] == tile[WIDTH]
    room = problem.target.shared_bytes - _RESERVED_BYTES - rows.bytes_in(tile)
    stage = columns.bytes_in(tile) + (0 if is_shared else second.bytes_in(tile))
    if room < stage:
        return
    loads = [replace(x, stages=min(room // stage, _MOST_STAGES), same_as=None) for x in usual.loads]
    loads[places[ROW]] = replace(loads[places[ROW]], stages=1)
    if is_shared:
        loads[places[WIDTH]] = replace(loads[places[WIDTH]], same_as=places[COLUMN])
    recipe = Tiled(
        usual.mma,
        usual.dims,
        rows=_ROWS,
        columns=_COLUMNS,
        depth=tile[DEPTH],
        width=tile[WIDTH],
        groups=(1, 2),
        loads=tuple(loads),
        stores_by_tma=(False,) * len(usual.stores_by_tma),
        owned=(ROW,),
        bounded=(DEPTH, WIDTH),
        specializes=True,
        prologue_in_registers=usual.prologue_in_registers,
    )
    yield recipe
    if problem.sizes[ROW] > _ROWS and all(x.instruction is LoadStoreOp.Tma for x in loads):
        yield replace(recipe, cluster=(ROW,))


def _starts_with(whole: Operand, part: Operand) -> bool:
    """Whether both have the same columns and batch, and the part's width runs along the depth."""
    labels = tuple(DEPTH if label == WIDTH else label for label in part.labels)
    if not is_prefix(part.root):
        return part.root is whole.root and labels == whole.labels
    use = part.root.operation.uses[0]
    seen = tuple(DEPTH if dim is None else labels[dim] for dim in use.dims)
    return use.tensor is whole.root and seen == whole.labels
