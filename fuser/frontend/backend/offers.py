"""The regions that could start at one node of an ATen graph. Their prices decide among them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch import fx

from fuser.frontend.backend.aten import Kind
from fuser.frontend.backend.pricing import fused_after, streaming_time
from fuser.frontend.backend.regions import (
    ANCHORS,
    Region,
    base_of,
    following,
    grown,
    has_several_results,
    is_copy_or_mask,
    is_mask_or_formula,
    is_side_work_of,
    kind_of,
    value_of,
)

_COPIES = (Kind.View, Kind.Copy)  # dropout in inference is one
_POINTWISE = (*_COPIES, Kind.Pointwise)
_REDUCING = (*_POINTWISE, Kind.Reduction)


class Offer(NamedTuple):
    what: str  # as the report calls it
    region: Region
    products: int = 0  # it is withdrawn unless the planner puts so many in one kernel


def attention(node: fx.Node) -> Iterator[Offer]:
    if kind_of(node) is Kind.Attention:
        yield from _with_endings("attention", Region.around(node).nodes)
    elif _has(Kind.Reduction, pair := _pair(node)):
        yield from _with_endings("attention", pair, products=2)


def siblings(node: fx.Node) -> Iterator[Offer]:
    """Two products of one left operand whose results meet, as in SwiGLU."""
    if kind_of(node) is not Kind.Product:
        return
    for other in following(node):
        is_sibling = kind_of(other) is Kind.Product and _is_same(_left(node), _left(other))
        if is_sibling and set(grown([node], _POINTWISE)) & set(grown([other], _POINTWISE)):
            other.replace_input_with(_left(other), _left(node))
            both = _ended([node, other], grown([node, other], _POINTWISE))
            yield Offer("two products with one epilogue", Region(both, is_side_work_of(both)), 2)
            return


def chain(node: fx.Node) -> Iterator[Offer]:
    pair = _pair(node)
    if _has(Kind.Pointwise, pair) and not _has(Kind.Reduction, pair):
        yield from _with_endings("two products in a row", pair, products=2)


def epilogue(node: fx.Node) -> Iterator[Offer]:
    if kind_of(node) is not Kind.Product:
        return
    for nodes in _endings([node], (_POINTWISE, _REDUCING)):
        if len(nodes) > 1:
            yield Offer("a product with an epilogue", Region(nodes, is_side_work_of(nodes)))
    if _has(Kind.Reduction, pair := _pair(node)):
        yield from _with_endings("two products around a reduction", pair)


def anything(node: fx.Node) -> Iterator[Offer]:
    """For the emulator, the largest first."""
    alone = Region.around(node)
    if kind_of(node) not in ANCHORS:
        nodes = grown(alone.nodes, _REDUCING)
        yield Offer("operations without a product", Region(nodes, is_mask_or_formula))
    yield Offer("one operation", alone)


def _has(kind: Kind, nodes: Collection[fx.Node]) -> bool:
    return kind in map(kind_of, nodes)


def _left(product: fx.Node) -> fx.Node:
    return product.args[-2]  # type: ignore[return-value]


def _is_same(a: fx.Node, b: fx.Node) -> bool:
    """Whether two nodes are the same view of one tensor."""
    layouts = {str((x.shape, x.stride())) for x in (value_of(a), value_of(b))}
    return base_of(a) is base_of(b) and len(layouts) == 1


def _pair(first: fx.Node) -> list[fx.Node]:
    """From this product to the next, if nothing else needs what lies between them."""
    if kind_of(first) is not Kind.Product:
        return []
    nodes = grown([first], (*_REDUCING, Kind.Piece), products=1)
    ends = [place for place, node in enumerate(nodes) if kind_of(node) is Kind.Product]
    if len(ends) < 2:
        return []
    nodes = nodes[: ends[1] + 1]
    return nodes if Region(nodes).outputs == nodes[-1:] else []


def _with_endings(what: str, core: list[fx.Node], products: int = 0) -> Iterator[Offer]:
    """The core with a gate and the copy that merges heads, then with less."""
    for nodes in _endings(core, (_POINTWISE, _COPIES, ())):
        yield Offer(what, Region(nodes, is_copy_or_mask), products)


def _endings(core: list[fx.Node], choices: Collection[Collection[Kind]]) -> list[list[fx.Node]]:
    """One for each choice of the kinds that may follow the core's last node."""
    found = (tuple(_ended(core, grown(core[-1:], kinds))) for kinds in choices)
    return list(map(list, dict.fromkeys(found)))


def _ended(core: list[fx.Node], reach: list[fx.Node]) -> list[fx.Node]:
    """The core and the first nodes within its reach: so many that the least goes through memory.

    The start of a norm would store float32, and that of a rotary embedding a second tensor.
    """
    tail, device = [node for node in reach if node not in core], value_of(core[0]).device
    if not tail:
        return core
    after = fused_after(core)

    def traffic(count: int) -> float:
        rest = [node for node in after if node not in tail[:count]]
        return streaming_time([*core, *tail[:count]], device) + streaming_time(rest, device)

    counts = [count for count, last in enumerate(tail, 1) if not has_several_results(last)]
    return [*core, *tail[: min([0, *counts], key=traffic)]]
