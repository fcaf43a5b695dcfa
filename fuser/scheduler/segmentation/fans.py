"""Products that sum one tile of scores in different ways, as attention's gradients do.

    P = f(A B')        P C,  P' D  and  P' E

One kernel can make all that sum the same axis, and add the others to memory. What follows an added
sum, or sums over blocks again, is left to a kernel of its own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from fuser.ir.graph.records import Node
from fuser.ir.graph.sameness import Axes
from fuser.scheduler.call import Call
from fuser.scheduler.kinds import is_product, is_reduction
from fuser.scheduler.segmentation.nodes import MOST_PRODUCTS, Nodes, sides_of
from fuser.scheduler.tiled.problem import WIDEST


class Fan(NamedTuple):
    products: list[Node]
    stored: list[Node]
    finishing: list[frozenset[Node]]  # the kernels that run after it


def fans_of(nodes: Nodes, needed: Collection[Node], last: Node) -> Iterator[Fan]:
    """Those that have this product, and some other that reads the same scores."""
    live = nodes.all_above(needed)
    feeding = {x: nodes.nearest_products([x]) for x in nodes.products if live & nodes.bits([x])}
    if not feeding[last]:  # it gives the scores themselves, as to the gradient of a bias
        last = next((x for x in reversed(feeding) if last in feeding[x]), last)
    siblings = [x for x, firsts in feeding.items() if not set(firsts).isdisjoint(feeding[last])]
    firsts = list(dict.fromkeys(first for sibling in siblings for first in feeding[sibling]))
    if len(siblings) < 2 or len({first.shape for first in firsts}) > 1:
        return
    after = nodes.bits(firsts)
    followers = [x for x in nodes.reads if live & nodes.bits([x]) and nodes.above[x] & after]
    tile = {*firsts}  # and its sums; further on, rows and columns may meet as one axis
    for node in followers:
        if any(x in tile and (x in firsts or not is_reduction(x)) for x in nodes.reads[node]):
            tile.add(node)
    axes = Axes(nodes.contents({*tile, *siblings}))
    by_axis: dict[frozenset[int], list[Node]] = {}
    for sibling in siblings:
        by_axis.setdefault(frozenset(axes.reduced_by(sibling)), []).append(sibling)
    sides = set().union(*by_axis)
    plain = [x for x in tile if not is_product(x) and axes.reduced_by(x) & sides]
    for walked, kept in by_axis.items():
        others = [sibling for sibling in siblings if sibling not in kept]
        for added in [others, []] if 0 < len(others) <= len(kept) else [[]]:
            later = [*kept, *added]
            own = list(dict.fromkeys(first for product in later for first in feeding[product]))
            if last in later and len(later) > 1 and len(later) + len(own) <= MOST_PRODUCTS:
                sums = {x for x in plain if axes.reduced_by(x) == walked}
                held = _held(nodes, followers, {*own, *kept, *sums})
                yield _fan(nodes, needed, held | {*added}, [*later, *own], {*siblings, *plain})


def oversized_scores(nodes: Nodes, call: Call) -> set[Node]:
    """What only such products need, where it is larger than all that the call reads and returns.

    Storing it may be a little quicker, but would take memory quadratic in the lengths.
    """
    graph, found = nodes.graph, set[Node]()
    enough = sum(call.elements(tensor) for tensor in (*graph.inputs, *graph.outputs))
    readers = Counter(x for product in nodes.products for x in nodes.nearest_products([product]))
    for product in nodes.products:
        between = nodes.upstream([product], lambda node, _: not is_product(node))
        firsts = nodes.nearest_products([product])
        is_narrow = min(sides_of(product, call)) <= WIDEST
        if is_narrow and any(readers[first] > 1 for first in firsts):
            found |= {x for x in (*between, *firsts) if call.elements(x) > enough}
    return found


def _held(nodes: Nodes, followers: list[Node], reductions: set[Node]) -> set[Node]:
    """The followers that a block finishes by itself, if it can make just these reductions."""
    held, lost = set[Node](), set[Node]()
    for node in followers:
        is_held = node in reductions or not is_reduction(node)
        (held if is_held and lost.isdisjoint(nodes.reads[node]) else lost).add(node)
    return held


def _fan(
    nodes: Nodes, needed: Collection[Node], held: set[Node], products: list[Node], sums: set[Node]
) -> Fan:
    """`sums` are all those of the scores, whichever kernel makes them."""
    stored, finishing, after = [x for x in needed if x in held], [], nodes.bits(sums)

    def is_finishing(node: Node, _: object = None) -> bool:
        is_sum = is_product(node) or node in sums
        return not is_sum and bool(nodes.above[node] & after or node in nodes.cones)

    for value in (x for x in needed if x not in held and is_finishing(x)):
        members = nodes.upstream([value], is_finishing)
        if own := [source for source in nodes.sources(members) if source in held]:
            stored += own
            finishing.append(frozenset(members))
    return Fan(products, list(dict.fromkeys(stored)), finishing)
