"""How long a region would take in fuser, and how long in Inductor, both by fuser's cost model.

Inductor calls a library for each product and each attention. Such a call is priced as fuser's own
plan for that node alone, so that the model's errors cancel. So is the work between two of them.
That behind the last is fused with operations that fuser may not know, and has the speed of memory.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import fx

from fuser.arch.costs import costs_of
from fuser.frontend.backend import aten
from fuser.frontend.backend.aten import Kind
from fuser.frontend.backend.factors import Untranslatable
from fuser.frontend.backend.regions import ANCHORS, Region, following, kind_of, value_of
from fuser.frontend.backend.rehearsing import hint, rehearsing
from fuser.frontend.backend.segment import numbered
from fuser.runtime import limits
from fuser.runtime.arguments import allows_tf32, bind
from fuser.runtime.executors import executor_for
from fuser.runtime.program import Program, definition_of
from fuser.scheduler.call import Call
from fuser.scheduler.cost import least_time
from fuser.scheduler.kinds import is_product
from fuser.scheduler.mask_survey import LISTS
from fuser.scheduler.planning import Planner

_MARGIN = 1.01  # by which fuser must win, since a library's plain product is at times the better
# How much longer cuDNN computes than fuser (docs/performance.md). Memory is as fast for both.
_LIBRARY_ATTENTION = 1.1
_LIBRARY_WHOLE_PRODUCT = 1.3  # and cuBLAS at least, in int8 and in exact float32
_ALSO_FUSED = ("cat", "var_mean", "var", "constant_pad_nd")  # by Inductor, with pointwise work


class Price(NamedTuple):
    """In microseconds."""

    ours: float
    theirs: float

    @property
    def gain(self) -> float:
        return self.theirs - self.ours * _MARGIN

    def __str__(self) -> str:
        return f"fuser would take about {self.ours:,.1f} µs and Inductor {self.theirs:,.1f} µs"


class Estimate(NamedTuple):
    launches: tuple[float, ...]  # the microseconds of each
    most_products: int  # in one of them
    surveys_mask: bool  # all launches but the last do

    @property
    def us(self) -> float:
        return sum(self.launches)


def price_of(region: Region, us: float) -> Price:
    """Inductor's figure is what the region adds to the work that it would be left with anyway."""
    device, rest = value_of(region.nodes[0]).device, fused_after(region.nodes)
    anchors = [node for node in region.nodes if kind_of(node) in ANCHORS]
    *between, last = _kernels_of([*region.replaced(), *rest], anchors)
    theirs = sum(map(_library_time, anchors)) + sum(_kernel_time(x, device) for x in between)
    return Price(us, theirs + streaming_time(last, device) - streaming_time(rest, device))


# ---- In fuser ----


def estimate_of(region: Region, rounds_saved: bool = False) -> Estimate:
    """At the sizes that the graph was traced with. Raises Untranslatable."""
    _, segment = numbered(region.segment(rounds_saved))
    with rehearsing(value_of(region.nodes[0]).device):
        tensors, sizes = region.examples()
        translation = segment.translation(tensors, sizes)
        return estimate_of_call(translation.program, translation.arguments(tensors))


def estimate_of_call(program: Program, arguments: Sequence[Any]) -> Estimate:
    """Within a rehearsal."""
    graph = definition_of(program).graph
    device, layouts = bind(graph, arguments)
    executor = executor_for(device)
    target = executor.default_target()
    limits.check_types(graph, target)
    return _planned(
        program, Call(layouts, target, executor.processors(target), allows_tf32=allows_tf32())
    )


@functools.lru_cache(maxsize=1024)
def _planned(program: Program, call: Call) -> Estimate:
    """Equal regions have one program. Nothing is lowered, since most offers are not taken."""
    plan = Planner(definition_of(program).graph).plan(call)
    products = (sum(map(is_product, step.graph.live.order)) for step in plan.steps)
    surveys_mask = any(buffer.name == LISTS for buffer in plan.buffers)
    return Estimate(tuple(step.us for step in plan.steps), max(products, default=0), surveys_mask)


# ---- In Inductor ----


def _library_time(anchor: fx.Node) -> float:
    alone = Region.around(anchor)
    us = estimate_of(alone).us
    computing = max(us - streaming_time(alone.nodes, value_of(anchor).device), 0)
    if kind_of(anchor) is not Kind.Product:
        return us + computing * (_LIBRARY_ATTENTION - 1)
    dtype = value_of(anchor.all_input_nodes[-1]).dtype
    is_slow = dtype is torch.int8 or (dtype is torch.float32 and not allows_tf32())
    is_slow &= aten.name_of(anchor.target) != "_scaled_mm"
    return us + computing * (_LIBRARY_WHOLE_PRODUCT - 1) if is_slow else us


def _kernel_time(nodes: list[fx.Node], device: torch.device) -> float:
    if Kind.Reduction in map(kind_of, nodes):  # which may leave processors idle
        with suppress(Untranslatable):
            return estimate_of(Region(nodes)).us
    return streaming_time(nodes, device)


def fused_after(nodes: Collection[fx.Node]) -> list[fx.Node]:
    """What Inductor would put in one kernel with the last operations of these nodes."""
    reached, rest = set(nodes), []
    behind: set[fx.Node] = set()  # what must wait for another kernel
    for node in following(min(nodes)):
        if node in reached:
            continue
        if not behind.isdisjoint(node.all_input_nodes):
            behind.add(node)
        elif not reached.isdisjoint(node.all_input_nodes):
            if _is_fusible(node):
                reached.add(node)
                rest.append(node)
            else:
                behind.add(node)
    return rest


def _is_fusible(node: fx.Node) -> bool:
    if kind := kind_of(node):
        return kind not in ANCHORS
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or _is_free(node) or aten.name_of(node.target) in _ALSO_FUSED


def _kernels_of(nodes: list[fx.Node], anchors: list[fx.Node]) -> list[list[fx.Node]]:
    """The work in front of each library call, and after the last. Each node runs when it must."""
    places = {anchor: place for place, anchor in enumerate(anchors)}
    kernels: list[list[fx.Node]] = [[] for _ in range(len(anchors) + 1)]
    for node in sorted(set(nodes) - set(anchors), reverse=True):
        places[node] = min((places[x] for x in node.users if x in places), default=len(anchors))
        kernels[places[node]].append(node)
    return kernels


def streaming_time(nodes: Collection[fx.Node], device: torch.device) -> float:
    """Of one kernel for these nodes, if memory is its only limit."""
    work, inside = {node for node in nodes if not _is_free(node)}, set(nodes)
    if not work:
        return 0.0
    moved = {_storage(x): x for node in nodes if node in work for x in node.all_input_nodes}
    moved = {storage: view for storage, view in moved.items() if storage not in work}
    for node in nodes:
        if not inside.issuperset(node.users) and (storage := _storage(node)) in work:
            moved[storage] = storage
    return memory_time(sum(bytes_of(value_of(node)) for node in moved.values()), device)


def memory_time(count: int, device: torch.device) -> float:
    """Of one kernel that moves so many bytes."""
    executor = executor_for(device)
    target = executor.default_target()
    return least_time(0, count, costs_of(target), executor.processors(target))


def _is_free(node: fx.Node) -> bool:
    """A view, or a copy that Inductor drops, as that of dropout in inference."""
    if node.target is torch.ops.aten.clone.default:
        strides = (list(map(hint, value_of(x).stride())) for x in (node, *node.all_input_nodes))
        return operator.eq(*strides)
    is_view = getattr(node.target, "is_view", False) or kind_of(node) is Kind.View
    return is_view or node.target is operator.getitem


def _storage(node: fx.Node) -> fx.Node:
    while _is_free(node):
        node = node.all_input_nodes[0]
    return node


def bytes_of(value: object) -> int:
    """Of a fake tensor, without the repeats of an expanded dimension."""
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return 0
    dims = zip(value.shape, value.stride(), strict=True)
    return value.dtype.itemsize * math.prod(hint(n) or 1 for n, step in dims if hint(step) != 0)
