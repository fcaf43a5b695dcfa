"""A plan in the user's terms: where it cuts, by the tensors' names, and each cut's config."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fuser.scheduler.config import Config
from fuser.scheduler.segmentation.nodes import Cut, Nodes
from fuser.scheduler.segmentation.segments import Value


@dataclass(frozen=True)
class Phase:
    """Where a kernel stands in a plan that is repeated over chunks of one axis of a product."""

    product: str
    dim: int
    part: str  # "before", "first", "later", "last" if that is shorter, or "after"


@dataclass(frozen=True)
class Pin:
    """One cut's kernel. The launches that copy its operands or join its parts follow from it."""

    reads: tuple[str, ...]  # that earlier kernels have stored
    stores: tuple[str, ...]  # none if it is the whole fusion
    is_tiled: bool
    config: Config
    phase: Phase | None = None


def pin_of(nodes: Nodes, cut: Cut, config: Config) -> Pin:
    members = {tensor for tensor in cut.tensors if tensor in nodes.reads}
    reads = (tensor.name for tensor in reversed(nodes.sources(members)))
    stores = dict.fromkeys(value.tensor.name for value in cut.outputs)
    return Pin(tuple(reads), tuple(stores), cut.is_tiled, config)


def cuts_of(nodes: Nodes, pins: Sequence[Pin]) -> list[Cut] | None:
    """None unless the kernels store all that is read, and nothing else."""
    named, cuts = {node.name: node for node in nodes.reads}, []
    needed = set(map(Value, nodes.graph.outputs))
    for pin in reversed(pins):
        stored = {value for value in needed if value.tensor.name in pin.stores}
        is_whole = {value.tensor.name for value in stored} == set(pin.stores)
        if not (stored and is_whole and named.keys() >= set(pin.reads) - set(pin.stores)):
            return None
        stops = {named[name] for name in pin.reads if name not in pin.stores}
        members = nodes.closure((value.tensor for value in stored), stops)
        cuts.append(nodes.cut(members, stored, pin.is_tiled))
        needed = needed - stored | nodes.values_read(members)
    return None if needed else cuts[::-1]
