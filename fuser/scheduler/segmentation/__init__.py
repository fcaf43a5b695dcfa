"""Cutting a fusion into groups of tensors that can each be one kernel.

Products go first, the one with the largest result before the others, since that is the result
most worth keeping on chip. Each takes as much of what follows it as a tensor-core recipe accepts.
Every other tensor then joins its producers' groups, and its siblings', while they have a frame.
"""

from __future__ import annotations

from collections.abc import Callable

from fuser.ir.graph.records import Graph
from fuser.scheduler.call import Call
from fuser.scheduler.frames import MAX_TENSORS
from fuser.scheduler.kinds import is_product
from fuser.scheduler.segmentation.groups import Cut, Groups
from fuser.scheduler.segmentation.joining import join_producers, join_siblings
from fuser.scheduler.segmentation.products import grow_from


def segment(graph: Graph, call: Call, can_tile: Callable[[Cut], bool], merges: bool) -> list[Cut]:
    """The kernels in an order in which they can run. No output may be an alias or an input."""
    groups = Groups(graph, call)
    products = list(filter(is_product, groups.nodes))
    if products and len(groups.nodes) <= MAX_TENSORS:
        whole = groups.cut(groups.nodes, (), is_tiled=True)
        if can_tile(whole):
            return [whole]
    for product in sorted(products, key=groups.elements, reverse=True):
        if not groups.of[product].is_tiled:
            grow_from(groups, product, can_tile)
    groups.drop_unread()
    if merges:
        join_producers(groups)
        join_siblings(groups)
    return groups.cuts()
