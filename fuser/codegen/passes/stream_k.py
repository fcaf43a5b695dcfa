"""Stream-K: the steps of a ragged last wave's tiles are dealt out evenly to all blocks.

Three tiles of 12 steps, left over for four blocks:

    tile    0 0 0 0 0 0 0 0 0 0 0 0 1 1 1 1 1 1 1 1 1 1 1 1 2 2 2 2 2 2 2 2 2 2 2 2
    block   0 0 0 0 0 0 0 0 0 1 1 1 1 1 1 1 1 1 2 2 2 2 2 2 2 2 2 3 3 3 3 3 3 3 3 3

Every role's persistent loop becomes one over pieces, each a tile and a run of its steps. A block
takes its later piece first, and starts a piece from a tile's middle at a multiple of the share.
So at any time all blocks are at a few depths, and find each other's operands in the cache.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Loop, Nests
from fuser.codegen.call_kinds import Multiply
from fuser.codegen.instructions.partial_tiles import PartialTile, Peers
from fuser.codegen.kernel_ir import (
    BLOCK,
    BLOCKS,
    MAIN,
    Access,
    Advance,
    Body,
    Declare,
    For,
    If,
    Index,
    Let,
    Statement,
    While,
)
from fuser.codegen.traversal import map_statements, reads, substitute, variables, walk, writes
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import MemoryType, ParallelType
from fuser.ir.graph.operations import Reduce
from fuser.ir.graph.records import Node
from fuser.ir.index.data import chosen
from fuser.ir.index.expr import MAX_EXTENT, ZERO, Expr, expr, less, maximum, minimum
from fuser.ir.index.shares import MOST_PARTS, share_of


def share_steps(bodies: dict[str, Body], elements: Elements) -> dict[str, Body]:
    """Where no product has more than one step, the tiles go by stride."""
    tiles = elements.nests.persistent
    if not (tiles and tiles.kind is ParallelType.StreamK):
        return bodies
    if not (loops := _loops_over_steps(elements, tiles)):
        return bodies
    if elements.nests.teams > 1:
        raise ScheduleError("Teams take whole tiles, so they need Persistent and not StreamK.")
    pieces = _Pieces(elements, tiles, loops)
    return {role: pieces.apply(body, role) for role, body in bodies.items()}


def _loops_over_steps(elements: Elements, tiles: Loop) -> list[Loop]:
    nests = elements.nests
    products = [t for t in nests.of if isinstance(t.operation, Reduce) and t.operation.macro]
    if not products:
        raise ScheduleError(
            "StreamK shares out the steps of a product on tensor cores, and this kernel has none. "
            "Use Persistent."
        )
    found: dict[Loop, Node] = {}
    for product in products:
        outer = [loop for loop in nests.of[product].loops if loop.is_printed][:2]
        if outer[:1] != [tiles]:
            raise ScheduleError(f"Inline {product.name} into the StreamK loop.")
        if outer[-1].kind is ParallelType.Serial and outer[-1].extent != ZERO:
            found[outer[-1]] = product
    if len({loop.extent for loop in found}) > 1 or any(x.trips is not None for x in found):
        raise ScheduleError(
            f"StreamK needs one number of steps for every tile of "
            f"{' and '.join(product.name for product in found.values())}. Use Persistent."
        )
    return list(found)


def _sums_over(elements: Elements, loop: Loop) -> list[Node]:
    """The tensors that a loop leaves behind, which must all be sums over it in registers."""
    sums = []
    for tensor, nest in elements.nests.of.items():
        if tensor in elements.residence.free or loop not in nest.loops:
            continue
        if loop in nest.loops[: nest.scope] and not (tensor.step or tensor.is_output):
            continue
        axes = [axis for number, axis in enumerate(tensor.axes) if nest.loop(number) is loop]
        is_plain = isinstance(tensor.operation, Reduce) and not tensor.step
        is_summed = is_plain and axes and not tensor.space.holds_data(axes[0])
        if not is_summed or elements.homes[tensor].buffer.memory is not MemoryType.Local:
            raise ScheduleError(
                f"StreamK shares out the loop just inside it, so that loop may only add to sums "
                f"in registers, and {tensor} is none. Use Persistent."
            )
        sums.append(tensor)
    return sums


class _Integers:
    """Definitions, in their order."""

    def __init__(self, nests: Nests) -> None:
        self.names = nests.arguments.names
        self.body: tuple[Let, ...] = ()

    def let(self, name: str, value: Expr, limit: Expr | int = MAX_EXTENT, low: int = 0) -> Expr:
        variable = self.names.variable(name, limit, 3, low)
        self.body += (Let(variable, Index(value)),)
        return variable.expr

    def before(self, *body: Statement) -> Body:
        """The body, behind the definitions that it needs."""
        for definition in reversed(self.body):
            if definition.variable in variables(body):
                body = (definition, *body)
        return body


def _peers(nests: Nests, tile: Expr, steps: Expr, share: Expr) -> Peers:
    """Their divisions start from a name of their own, so that whole tiles never reach them."""
    integers = _Integers(nests)
    tile = integers.let("shared_tile", tile)
    before = tile * steps
    last = integers.let("last_peer", (before + steps - 1) // share)
    count = integers.let("peer_count", last - before // share + 1, MOST_PARTS + 1, low=1)
    return Peers(integers.body, tile, last, count)


class _Pieces:
    def __init__(self, elements: Elements, tiles: Loop, loops: list[Loop]) -> None:
        self.names, self.tile = elements.arguments.names, tiles.variable
        self.loops = {loop.variable for loop in loops}
        self.turn = self.names.variable("piece", MAX_EXTENT, 99)
        self.once, self.each = _Integers(elements.nests), _Integers(elements.nests)
        once, each, turn, steps = self.once.let, self.each.let, self.turn.expr, loops[0].extent

        # Tiles, and the pairs of a tile and a step, are counted from the last full wave's end.
        pairs_fit = less(steps, expr(MAX_EXTENT) // (BLOCKS + 1))
        left_over = once("left_over", chosen(pairs_fit, tiles.extent % BLOCKS, ZERO))
        whole = once("whole_tiles", tiles.extent - left_over)
        share = once("share", share_of(left_over, steps, BLOCKS), steps + 1, low=1)
        start = once("first_pair", BLOCK * share)
        stop = once("end_pair", minimum(start + share, left_over * steps))

        # A loader has few registers, so both pieces are described from the later one's tile.
        later = once("later_tile", maximum(stop - 1, ZERO) // steps)
        offset = once("later_offset", start - later * steps, low=-MAX_EXTENT)
        later_end = once("later_end", stop - later * steps)
        later_first = maximum(offset, ZERO)
        aligned = (later_first + share - 1) // share * share
        is_short = less(later_end - later_first, share)
        later_entry = once("later_entry", chosen(is_short, later_first, aligned))
        own = chosen(less(start, stop), chosen(less(offset, 0), 2 * BLOCKS, BLOCKS), ZERO)
        self.end = once("end_piece", whole + own)

        def by_piece(of_whole: Expr, of_later: Expr, of_earlier: Expr) -> Expr:
            of_shared = chosen(less(turn, whole + BLOCKS), of_later, of_earlier)
            return chosen(less(turn, whole), of_whole, of_shared)

        self.number = each("tile_number", by_piece(turn, whole + later, whole + later - 1))
        first = each("first_step", by_piece(ZERO, later_first, offset + steps), steps)
        entry = each("entry_step", by_piece(ZERO, later_entry, first), steps)
        end = each("end_step", by_piece(steps, later_end, steps), steps + 1)
        self.count = each("own_steps", end - first, steps + 1, low=1)

        self.trip = self.names.loop(steps, "trip", 4)
        ahead = entry + self.trip.expr
        self.visited = ahead - chosen(less(ahead, end), ZERO, self.count)
        peers = _peers(elements.nests, self.number - whole, steps, share)
        sums = [tensor for loop in loops for tensor in _sums_over(elements, loop)]
        self.partial = PartialTile(elements, sums, peers, less(self.count, steps))

    def apply(self, body: Body, role: str) -> Body:
        def change(statement: Statement) -> Body | Statement:
            is_over_tiles = isinstance(statement, For) and statement.variable == self.tile
            return self._over_pieces(statement, role) if is_over_tiles else statement  # type: ignore[arg-type]

        return map_statements(body, change)

    def _over_pieces(self, loop: For, role: str) -> Body:
        body = loop.body
        places = [n for n, s in enumerate(body) if isinstance(s, For) and s.variable in self.loops]
        others = tuple(s for n, s in enumerate(body) if n not in places)
        if any(buffer.is_ring for buffer in (*reads(others), *writes(others))):
            raise ScheduleError(
                "Under StreamK, only the loop over a product's steps may load by TMA, as not "
                "every block finishes its tile. Use Persistent."
            )
        body = tuple(self._over_steps(s) if n in places else s for n, s in enumerate(body))  # type: ignore[arg-type]
        if role == MAIN:
            body = self._finished_by_the_last(body, places)
        tile = Let(loop.variable, Index(self.number))
        piece = self.each.before(tile, *body, Advance(self.turn, BLOCKS))
        return self.once.before(
            Let(self.turn, Index(BLOCK), is_counter=True),
            While((), less(self.turn.expr, self.end), piece, loop.stop),
        )

    def _over_steps(self, loop: For) -> For:
        def counting_trips(statement: Statement) -> Statement:
            """It is a piece's first MMA that starts the sum, whichever step that is."""
            if not isinstance(statement, Multiply):
                return statement
            *operands, last = statement.arguments
            if last.dtype is torch.bool:
                last = substitute(last, {loop.variable: self.trip.expr})
            return replace(statement, arguments=(*operands, last))

        body = substitute(map_statements(loop.body, counting_trips), {loop.variable: self.visited})
        return For(self.trip, ZERO, self.count, body)

    def _finished_by_the_last(self, body: Body, places: list[int]) -> Body:
        steps, epilogue = body[: places[-1] + 1], body[places[-1] + 1 :]
        around = tuple(s for n, s in enumerate(steps) if n not in places)
        if not set(reads(around)).isdisjoint(self.partial.buffers) or any(
            buffer.memory is MemoryType.Global for buffer in writes(around)
        ):
            raise ScheduleError(
                "Under StreamK, one block finishes a tile after all its products, so nothing may "
                "be stored, or made of a sum, before that. Give the products one loop."
            )
        used = {part.buffer for part in walk(steps) if isinstance(part, Access)}
        unused = [s for s in steps if isinstance(s, Declare) and s.buffer not in used]
        remark = "The block that has the whole sums finishes the tile."
        finish = If(self.partial.is_complete, (*unused, *epilogue), is_uniform=True, remark=remark)
        return (*(s for s in steps if s not in unused), *self.partial.exchange(), finish)
