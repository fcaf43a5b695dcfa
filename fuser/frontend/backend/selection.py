"""Which parts of an ATen graph fuser takes: those that save a trip through memory.

Attention and other pairs of products go first, then single products with what follows them. A
region is taken if the scheduler can make one tensor-core kernel of it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import fx

from fuser.frontend.backend import aten
from fuser.frontend.backend.aten import Kind
from fuser.frontend.backend.factors import Untranslatable
from fuser.frontend.backend.regions import (
    Region,
    base_of,
    following,
    grown,
    hint,
    is_copy_or_mask,
    is_mask_or_formula,
    kind_of,
    named_kind,
    obstacle,
    value_of,
)
from fuser.runtime.program import executor_for
from fuser.scheduler import tiled
from fuser.scheduler.call import Call, layout_of

_FEWEST_ROWS = 64  # below this a tile is mostly padding, and the launch costs more than it saves
_DEEPEST_PAIR = 256  # a pair of products keeps whole rows of its first operand on chip
_EPILOGUE = (Kind.View, Kind.Copy, Kind.Pointwise)  # dropout in inference is a copy
_ANCHORS = (Kind.Product, Kind.Attention)

Report = Callable[[str], object]


def take_segments(graph: fx.Graph, emulates: bool, report: Report) -> None:
    """Replace regions by calls of fuser, and report on every product."""
    selection = _Selection(report)
    for find in (_attention, _siblings, _chain, _epilogue):
        for node in list(graph.nodes):
            is_anchor = not node._erased and kind_of(node) in _ANCHORS
            if is_anchor and not refusal(value_of(node), emulates):
                selection.take_first(node, find(node))
    for node in list(graph.nodes) if emulates else ():
        is_work = kind_of(node) in (*_ANCHORS, Kind.Pointwise, Kind.Reduction)
        if is_work and not node._erased and not is_mask_or_formula(node):
            selection.take_first(node, _anything(node), needs_one_kernel=False)
    for node in graph.nodes:
        if named_kind(node) in _ANCHORS:
            reason = (
                obstacle(node) or refusal(value_of(node), emulates) or selection.reasons.get(node)
            )
            report(f"left {_described(node)}: {reason or 'nothing follows that could be fused'}")


def refusal(result: torch.Tensor, emulates: bool) -> str | None:
    """Why a product with this result is not worth taking, whatever surrounds it."""
    if emulates:
        return None
    if result.device.type != "cuda":
        return f'it is on {result.device}; options={{"emulate": True}} takes CPU tensors'
    if (hint(result.shape[-2]) or 0) < _FEWEST_ROWS:
        return f"it has fewer than {_FEWEST_ROWS} rows"
    return None


class _Selection:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.reasons: dict[fx.Node, str] = {}

    def take_first(
        self, anchor: fx.Node, offers: Iterator[tuple[str, Region]], needs_one_kernel: bool = True
    ) -> None:
        if value_of(anchor).device.type not in ("cpu", "cuda"):
            return
        for what, region in offers:
            try:
                region.translation()
                if needs_one_kernel and not _is_one_kernel(region):
                    raise Untranslatable("its shapes or its reductions fit no single kernel")
            except Untranslatable as reason:
                self.reasons.setdefault(anchor, f"as {what}, {reason}")
                continue
            work = [n for n in region.nodes if kind_of(n) not in (Kind.View, Kind.Copy)]
            names = [name for n in work if "convert" not in (name := aten.name_of(n.target))]
            self.report(f"took {_described(anchor)} as {what}: {', '.join(names) or 'a cast'}")
            region.replace()
            return


def _described(node: fx.Node) -> str:
    return f"{node.name} {list(value_of(node).shape)}"


def _is_one_kernel(region: Region) -> bool:
    program, views, scalars, _ = region.translation()
    values = [value_of(node) for node in region.tensors]
    executor = executor_for(values[0].device)
    layouts = [layout_of(*view, 0, x.dtype) for view, x in zip(views, values, strict=True)]
    layouts += [layout_of((), (), 0, torch.int32)] * len(scalars)
    target = executor.default_target()
    call = Call(tuple(layouts), target, executor.processors(target))
    return tiled.choose(program._graph, call) is not None


# ---- Offers for one node, the largest first ----

Offers = Iterator[tuple[str, Region]]


def _attention(node: fx.Node) -> Offers:
    if kind_of(node) is Kind.Attention:
        yield from _with_endings("attention", [node, *_results(node)])
    elif any(kind_of(each) is Kind.Reduction for each in _pair(node)):
        yield from _with_endings("attention", _pair(node))


def _chain(node: fx.Node) -> Offers:
    pair = _pair(node) if kind_of(node) is Kind.Product else []
    if any(kind_of(each) is Kind.Pointwise for each in pair):
        yield from _with_endings("two products in a row", pair)


def _siblings(node: fx.Node) -> Offers:
    """Two products of one left operand whose results meet, as in SwiGLU."""
    for other in following(node) if kind_of(node) is Kind.Product else ():
        is_sibling = kind_of(other) is Kind.Product and _is_same(_left(node), _left(other))
        if is_sibling and set(grown([node], _EPILOGUE)) & set(grown([other], _EPILOGUE)):
            other.replace_input_with(_left(other), _left(node))
            both = _trimmed(grown([node, other], _EPILOGUE), [node, other])
            yield "two products with one epilogue", Region(both, is_mask_or_formula)
            return


def _epilogue(node: fx.Node) -> Offers:
    nodes = _trimmed(grown([node], _EPILOGUE), [node]) if kind_of(node) is Kind.Product else []
    if any(kind_of(n) is Kind.Pointwise and "convert" not in str(n.target) for n in nodes):
        for repeats in (is_mask_or_formula, None):
            yield "a product with an epilogue", Region(nodes, repeats)


def _anything(node: fx.Node) -> Offers:
    core = [node, *_results(node)]
    if kind_of(node) not in _ANCHORS:
        nodes = grown(core, (*_EPILOGUE, Kind.Reduction))
        yield "operations without a product", Region(nodes, is_mask_or_formula)
    yield "one operation", Region(core)


def _results(node: fx.Node) -> list[fx.Node]:
    is_attention = kind_of(node) is Kind.Attention
    return [user for user in node.users if is_attention and user.args[1] == 0]


def _left(product: fx.Node) -> fx.Node:
    return product.args[-2]  # type: ignore[return-value]


def _is_same(a: fx.Node, b: fx.Node) -> bool:
    """Whether two nodes are the same view of one tensor."""
    layouts = {str((x.shape, x.stride())) for x in (value_of(a), value_of(b))}
    return base_of(a) is base_of(b) and len(layouts) == 1


def _pair(first: fx.Node) -> list[fx.Node]:
    """From this product to the next, if nothing else needs what lies between them."""
    if hint(value_of(_left(first)).shape[-1]) > _DEEPEST_PAIR:
        return []
    nodes = grown([first], (*_EPILOGUE, Kind.Reduction), products=1)
    ends = [place for place, node in enumerate(nodes) if kind_of(node) is Kind.Product]
    if len(ends) < 2:
        return []
    nodes = nodes[: ends[1] + 1]
    is_closed = all(user in nodes for node in nodes[:-1] for user in node.users)
    return nodes if is_closed else []


def _with_endings(what: str, core: list[fx.Node]) -> Offers:
    """The core with a gate and the copy that merges heads, then with less."""
    for kinds in (_EPILOGUE, (Kind.View, Kind.Copy), ()):
        nodes = _trimmed([*core[:-1], *grown(core[-1:], kinds)], core, idle=(Kind.View,))
        yield what, Region(nodes, is_copy_or_mask)
    yield what, Region(core)


def _trimmed(
    nodes: list[fx.Node], core: Sequence[fx.Node], idle: Sequence[Kind] = (Kind.View, Kind.Copy)
) -> list[fx.Node]:
    """Without last steps that would only add to what is stored.

    The start of a norm would store float32. The start of a rotary embedding would store a second
    tensor beside the product, where Inductor fuses it with what comes next.
    """
    kept = set(nodes)
    is_read_raw = any(
        user not in kept and user.op != "output" and user.target is not operator.getitem
        for node in nodes
        if base_of(node) in core
        for user in node.users
    )
    for node in reversed(nodes):
        is_result = all(user.op == "output" for user in node.users)
        is_wide = value_of(node).dtype.itemsize > 2 and not is_result
        is_second = is_read_raw and all(kind_of(user) is Kind.Pointwise for user in node.users)
        is_last = node not in core and kept.isdisjoint(node.users)
        if is_last and (is_wide or is_second or kind_of(node) in idle):
            kept.remove(node)
    return [node for node in nodes if node in kept]
