"""A kernel whose reductions are split: its two cuts, and the parts of rows too long for registers.

Threads that cannot hold a row read it for its maximum, and again for its sum of exponentials. They
can hold one run of it, whose maximum and sum then merge with the others' as a fold's do.
"""

from __future__ import annotations

from typing import NamedTuple

from fuser.ir.algebra.splitting import MOST_PARTS, split
from fuser.ir.graph.operations import function_of
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.segments import padded_dims
from fuser.scheduler.call import Call
from fuser.scheduler.kinds import is_product, rank_of
from fuser.scheduler.linking import Parts
from fuser.scheduler.segmentation.nodes import Cut
from fuser.scheduler.segmentation.segments import Value

HELD_RUN = 8192
_FEWEST_RUNS = 4  # a shorter row is held whole, or is found in the cache


class Halves(NamedTuple):
    parts: Parts  # of the graph with those reductions in parts
    first: Cut  # which computes them
    rest: Cut


def split_in_two(graph: Graph, names: tuple[str, ...], run: int, is_tiled: bool) -> Halves:
    whole, partials = split(graph, names, run, has_one_run=not is_tiled)
    parts = Parts(whole)
    nodes = parts.nodes
    stops = {nodes.graph.by_name[tensor.name] for tensor in partials}
    rest, first = nodes.closure(nodes.graph.outputs, stops), nodes.closure(stops)
    results = map(Value, nodes.graph.outputs)
    cuts = nodes.cut(first, nodes.values_read(rest), is_tiled), nodes.cut(rest, results, False)
    return Halves(parts, *cuts)


def runs_in_a_row(graph: Graph, call: Call) -> int | None:
    """Of a threaded kernel that stores only what it finds for each row, after its maximum."""
    order = graph.live.order
    top = next((x for x in order if function_of(x) == "max"), None)
    if top is None or len(dims := top.reduced_dims()) != 1 or call.wanted.split:
        return None
    count = -(-call.size(graph, top.space.dimensions[min(dims)].extent) // HELD_RUN)
    if not _FEWEST_RUNS < count <= MOST_PARTS or padded_dims(order):
        return None
    reductions = [x for x in order if x.reduces]
    waits = len(first_reductions(graph)) < len(reductions)
    are_plain = not any(is_product(x) or len(x.reduced_dims()) > 1 for x in reductions)
    is_small = all(rank_of(x) <= rank_of(top) for x in graph.outputs)
    return count if waits and are_plain and is_small else None


def first_reductions(graph: Graph) -> tuple[str, ...]:
    """Those that wait for no other."""
    reductions = [x for x in graph.live.order if x.reduces]
    later = graph.live.reached_from(reader for x in reductions for reader in x.consumers)
    return tuple(x.name for x in reductions if x not in later)


def only_merges(halves: Halves) -> bool:
    """Whether the rest goes along no row again."""
    lists = {value.tensor.visible()[0].extent for value in halves.first.outputs}

    def merges(x: Node) -> bool:
        return all(x.space.dimensions[dim].extent in lists for dim in x.reduced_dims())

    return all(map(merges, halves.rest.tensors))
