"""Which parts of an ATen graph fuser takes: those for which the cost model says that it wins.

Attention and other pairs of products are offered first, then single products with what follows.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import fx

from fuser.frontend.backend import aten, offers
from fuser.frontend.backend.aten import Kind
from fuser.frontend.backend.factors import Untranslatable
from fuser.frontend.backend.offers import Offer
from fuser.frontend.backend.options import Options
from fuser.frontend.backend.pricing import Price, estimate_of, price_of
from fuser.frontend.backend.regions import (
    ANCHORS,
    Region,
    is_mask_or_formula,
    kind_of,
    named_kind,
    obstacle,
    value_of,
)
from fuser.frontend.backend.rehearsing import rehearsing
from fuser.frontend.backend.segment import Segment, numbered
from fuser.frontend.backend.sizes import ask_sizes_early


def take_segments(graph: fx.Graph, options: Options) -> None:
    """Replace regions by calls of fuser, and report on every product."""
    ask_sizes_early(graph)
    selection = _Selection(options)
    for find in (offers.attention, offers.siblings, offers.chain, offers.epilogue):
        for node in list(graph.nodes):
            is_anchor = not node._erased and kind_of(node) in ANCHORS
            if is_anchor and not refusal(value_of(node), options):
                selection.take_first(node, selection.winners(node, find(node)))
    if options.emulates and not options.objection:
        for node in list(graph.nodes):
            is_work = kind_of(node) in (*ANCHORS, Kind.Pointwise, Kind.Reduction)
            if is_work and not node._erased and not is_mask_or_formula(node):
                selection.take_first(node, offers.anything(node))
    for node in graph.nodes:
        if named_kind(node) in ANCHORS:
            options.report(f"left {_described(node)}: {selection.why_left(node)}")


def refusal(result: torch.Tensor, options: Options) -> str | None:
    """Why a product with this result is not to be taken, whatever surrounds it."""
    if options.objection:
        return options.objection
    if result.device.type != "cuda" and not options.emulates:
        return f'it is on {result.device}; options={{"emulate": True}} takes CPU tensors'
    return None


class _Selection:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.losses: dict[fx.Node, str] = {}  # the figures of each node's first offer that lost
        self.failures: dict[fx.Node, str] = {}  # why its first that could not run was refused

    def winners(self, anchor: fx.Node, given: Iterable[Offer]) -> list[Offer]:
        """The greatest gain first. On the emulator a loss counts too."""
        priced = [found for offer in given if (found := self._priced(anchor, offer))]
        priced.sort(key=lambda each: -each[1].gain)
        winners = [offer for offer, price in priced if price.gain > 0 or self.options.emulates]
        if priced and not winners:
            offer, price = priced[0]
            for node in offer.region.nodes:
                self.losses.setdefault(node, f"as {offer.what}, {price}")
        return winners

    def _priced(self, anchor: fx.Node, offer: Offer) -> tuple[Offer, Price] | None:
        """Where a region cannot repeat the masks and copies in front of it, it reads them."""
        for region in (offer.region, Region(offer.region.nodes)):
            try:
                estimate = estimate_of(region, self.options.rounds_saved)
                if estimate.most_products >= offer.products:
                    return offer._replace(region=region), price_of(region, estimate.us)
            except Untranslatable as reason:
                self.failures.setdefault(anchor, f"as {offer.what}, {reason}")
        return None

    def take_first(self, anchor: fx.Node, given: Iterable[Offer]) -> None:
        for what, region, _ in given:
            number, segment = numbered(region.segment(self.options.rounds_saved))
            try:
                _rehearse(region, segment)
            except Untranslatable as reason:
                self.failures.setdefault(anchor, f"as {what}, {reason}")
                continue
            self.options.report(f"took {_described(anchor)} as {what}: {_work_of(region)}")
            region.replace(number)
            return

    def why_left(self, node: fx.Node) -> str:
        return (
            obstacle(node)
            or refusal(value_of(node), self.options)
            or self.losses.get(node)
            or self.failures.get(node, "fusing what follows it would save nothing")
        )


def _described(node: fx.Node) -> str:
    return f"{node.name} {list(value_of(node).shape)}"


def _work_of(region: Region) -> str:
    work = [n for n in region.nodes if kind_of(n) not in (Kind.View, Kind.Copy) and not _is_cast(n)]
    return ", ".join(aten.name_of(node.target) for node in work) or "a cast"


def _is_cast(node: fx.Node) -> bool:
    return node.target is torch.ops.prims.convert_element_type.default


def _rehearse(region: Region, segment: Segment) -> None:
    """Raises Untranslatable unless it runs at the sizes that the graph was traced with."""
    with rehearsing(value_of(region.nodes[0]).device):
        segment.launch(*region.examples())
