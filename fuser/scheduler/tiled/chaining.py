"""Products that are only added up share one accumulator, and one ring of stages.

    linear(x, w) + 2 * linear(t, b)        x w' starts from 2 t b'

Each runs after the one before, so their depths may differ, and the tile is as large as for one.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from fuser.ir.graph.operations import function_of
from fuser.ir.graph.records import Node
from fuser.ir.primitives.reductions import only_added_to
from fuser.scheduler.kinds import is_product, is_source
from fuser.scheduler.tiled.formats import is_in_runs
from fuser.scheduler.tiled.structure import Structure


class Link(NamedTuple):
    product: Node
    start: Node


def chain_of(structure: Structure) -> list[Link]:
    """A link for each product but the one that comes first, or none at all."""
    firsts, live = structure.firsts, structure.graph.live
    has_own_tiles = all(len(operand.products) == 1 for operand in structure.operands)
    if len(firsts) < 2 or structure.streams or not has_own_tiles:
        return []
    after_all = set.intersection(*(live.reached_from([product]) for product in firsts))
    total = min(after_all, key=live.place.__getitem__, default=None)
    links = (_links(structure, total, None) if total else None) or []
    return links if all(_may_start(*link) for link in links) else []


def _may_start(product: Node, start: Node) -> bool:
    """Sums that were kept accurate in runs must not enter a tensor core's accumulator."""
    is_plain = len(product.operation.uses) == 2 and product.dtype is torch.float32
    before = product.graph.live.leading_to([start])
    return is_plain and (is_in_runs(product) or not any(map(is_in_runs, before)))


def _links(structure: Structure, tensor: Node, start: Node | None) -> list[Link] | None:
    """Those that compute the tensor, plus `start`, in one accumulator. None if there are none."""
    above = structure.graph.live.leading_to([tensor])
    if start is None and sum(map(is_product, above)) == 1:
        return []
    if start is not None and only_added_to(tensor) is None:
        return None
    if start is not None and is_product(tensor):
        return [Link(tensor, start)]
    terms = [use.tensor for use in tensor.operation.uses if use.tensor in structure.followers]
    if len(terms) == 1:
        return _links(structure, terms[0], start)
    for early, late in (terms, terms[::-1]) if function_of(tensor) == "add" else ():
        rest = _links(structure, late, early) if _can_come_first(structure, early) else None
        if rest and (first := _links(structure, early, start)) is not None:
            return first + rest
    return None


def _can_come_first(structure: Structure, addend: Node) -> bool:
    """Whether nothing else needs it, or any of the work that it takes."""
    above = structure.graph.live.leading_to([addend])
    work = [t for t in above if not (t is addend or is_source(t) or t in structure.formulas)]
    is_closed = all(above.issuperset(t.consumers) for t in work)
    return is_closed and addend.dtype is torch.float32 and len(addend.uses()) == 1
