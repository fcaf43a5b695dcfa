"""Later products that sum down the rows, which blocks own, beside those that sum along them.

    P = f(A B')        P C stays in registers, and each step adds its P' D to global memory

All warpgroups' rows go into each such sum, so its factor passes through shared memory, and they
share out the step's result instead. A warp of its own adds that from a patch.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

from fuser.ir import primitives
from fuser.ir.graph.enums import LoadStoreOp, MemoryType, ParallelType
from fuser.ir.graph.records import Node
from fuser.scheduler.kinds import only_rearranges
from fuser.scheduler.tiled.labels import COLUMN, ROW, WIDTH
from fuser.scheduler.tiled.loads import Route
from fuser.scheduler.tiled.moves import outer_count, put_in_order, vectorize_copy
from fuser.scheduler.tiled.recipe import Addition
from fuser.scheduler.tiled.sweeps import Sweeps
from fuser.scheduler.tiled.tiling import Tiling, swizzle_for

_IN_A_STEP = 2  # the position inside the loops over tiles and over columns


class Accumulation:
    """The tensors between one such product's factor and its output."""

    def __init__(self, tiling: Tiling, product: Node, addition: Addition) -> None:
        self.tiling, self.product, self.addition = tiling, product, addition
        (self.pieces,) = product.consumers
        (self.output,) = self.pieces.consumers
        factor = tiling.structure.factor_of(product)
        self.tile = tiling.pass_through(MemoryType.Shared, factor, product)
        self.patch = tiling.pass_through(MemoryType.Shared, self.pieces, self.output)
        tiling.scheduled |= {self.pieces, self.patch, self.output}

    def tile_product(self) -> int:
        """Gives the number of its loops over tiles."""
        tiling, product, (down, across) = self.tiling, self.product, self.addition.sides
        tile, outer = tiling.cut(product, across, ROW, down)
        sharers = tiling.recipe.groups[0] if self.addition.shared == across else 1
        tiling.make_mma(product, tile, outer, across, down, sharers)
        tiling.scheduled.add(product)
        primitives.propagate(product, -1, [self.pieces, self.patch], parallel=True)
        vectorize_copy(self.patch)
        tiling.positions |= dict.fromkeys([product, self.patch], _IN_A_STEP)
        tiling.positions[self.pieces] = len(self.pieces.axes) - 1
        self._add_by_tma(outer)
        return outer

    def _add_by_tma(self, outer: int) -> None:
        labels = self.tiling.labels[self.output]
        box = [label for label in labels if label in (COLUMN, WIDTH)]
        row_bytes = self.output.dtype.itemsize * self.tiling.sizes[box[-1]]
        primitives.set_storage(self.patch, swizzle=swizzle_for(row_bytes // 2))
        primitives.circular_buffer(self.patch, self.addition.stages)
        primitives.propagate(self.patch, outer, [self.output], parallel=True)
        primitives.copy_with(self.output, LoadStoreOp.Tma)
        for axis in self.output.axes[outer:]:
            is_side = labels[min(axis.dims)] in box
            kind = ParallelType.Bulk if is_side else ParallelType.Serial
            primitives.parallelize(self.output, axis, kind)
        primitives.specialize(self.output, f"adder of {self.output.name}")

    def finish(self, routes: list[Route]) -> None:
        """Once the factor is laid out. A warpgroup's share of an operand is whole panels."""
        tiling, tile, shared = self.tiling, self.tile, self.addition.shared
        labels, outer = tiling.labels[tile], outer_count(tile)
        put_in_order(tile, [x for x in tile.axes[outer:] if tile.space.is_broadcast(x)], outer)
        share = swizzle_for(tiling.sizes[shared] // tiling.recipe.groups[0])
        order = sorted(range(tile.ndim), key=lambda dim: labels[dim] == COLUMN)
        primitives.set_storage(tile, order, swizzle_for(tiling.sizes[COLUMN]))
        primitives.copy_with(tile, LoadStoreOp.StMatrix)
        vectorize_copy(tile)
        primitives.circular_buffer(tile, 2)
        primitives.overlap(self.product)  # so that no warpgroup waits for another's factor
        (other,) = (route.tile for route in routes if self.product in route.operand.products)
        divided = tile if shared == COLUMN else other
        if divided.storage.swizzle > share:
            primitives.set_storage(divided, divided.storage.order, share)


def order_statements(
    tiling: Tiling, sweeps: Sweeps, sums: list[Accumulation], staged: Iterable[Node], is_eager: bool
) -> None:
    """Keep the tensor cores busy: each wait is for an MMA that has another behind it.

    S; dP; P; dV; dS; dQ; dK; store dQ        or, unless eager:    S; dP; dS; P; dV; dQ; dK; ...
    """
    structure, live = tiling.structure, tiling.structure.graph.live
    needs = {t: live.ancestors(t).intersection(structure.firsts) for t in structure.later}
    firsts = sorted(structure.firsts, key=lambda t: -sum(t in each for each in needs.values()))
    *early, last = sorted(structure.seconds, key=lambda product: len(needs[product]))
    factors = [_computed(structure.factor_of(product)) for product in early]
    passed = [each.tile for each in sums]
    added = [each.product for each in sums]
    if is_eager:
        middle = [x for pair in zip(factors, early, strict=True) for x in pair]
        middle += [_computed(passed[0].producers[0]), *passed]
    else:
        middle = [*passed, *factors, *early]
    first_factor = (factors or [_computed(structure.factor_of(last))])[0]
    # While the first products run, they leave shared memory little time for other reads.
    needed = live.ancestors(first_factor) if is_eager else set()
    held = {x for x, position in tiling.positions.items() if position == _IN_A_STEP}
    loaded = (x for x in structure.sides if x in held and not structure.has(x, ROW))
    has_room = not any(structure.has(x, COLUMN) for x in loaded)  # global loads come first
    ahead = [x for x in staged if has_room and x in needed and not structure.has(x, ROW)][:1]
    tiling.positions |= dict.fromkeys(ahead, _IN_A_STEP)
    # What several need but no product does, as dropout's draws, is made while the first ones run.
    of_scores = (x for x in structure.sides if structure.has(x, ROW) and structure.has(x, COLUMN))
    meanwhile = [x for x in of_scores if len(x.consumers) > 1 and x in held]
    start = [*ahead, *firsts, *meanwhile, structure.results[firsts[0]]]
    chain = [*start, *middle, *added, last, sums[0].patch]
    made = [_computed(x) for x in (*factors, *(tile.producers[0] for tile in passed))]
    for factor in [x for x in made if x in chain]:  # the sweep of an earlier one may make it too
        before = live.leading_to(chain[: chain.index(factor)]).intersection(made)
        if any(other is not factor and sweeps.are_one(other, factor) for other in before):
            chain = [x for x in chain if x is not factor]
    for earlier, later in pairwise(dict.fromkeys(chain)):
        if later not in live.ancestors(earlier):
            primitives.run_after(later, earlier)


def _computed(factor: Node) -> Node:
    while only_rearranges(factor):
        factor = factor.producers[0]
    return factor
