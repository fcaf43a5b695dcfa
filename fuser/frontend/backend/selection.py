"""Which parts of an ATen graph fuser takes: those that save a trip through memory.

Attention and other pairs of products go first, then single products with what follows them. A
region is taken if the scheduler can make one tensor-core kernel of it.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence

import torch
from torch import fx

from fuser.frontend.backend import aten
from fuser.frontend.backend.aten import Kind
from fuser.frontend.backend.factors import Untranslatable
from fuser.frontend.backend.options import Options
from fuser.frontend.backend.regions import (
    Region,
    base_of,
    following,
    grown,
    is_copy_or_mask,
    is_mask_or_formula,
    kind_of,
    named_kind,
    obstacle,
    value_of,
)
from fuser.frontend.backend.rehearsing import hint, rehearsing, without_data
from fuser.frontend.backend.segment import Segment, Translation, numbered
from fuser.runtime.arguments import bind
from fuser.runtime.program import definition_of, executor_for
from fuser.scheduler import tiled
from fuser.scheduler.call import Call

_FEWEST_ROWS = 64  # below this a tile is mostly padding, and the launch costs more than it saves
_DEEPEST_PAIR = 256  # a pair of products keeps whole rows of its first operand on chip
_EPILOGUE = (Kind.View, Kind.Copy, Kind.Pointwise)  # dropout in inference is a copy
_ANCHORS = (Kind.Product, Kind.Attention)

Offers = Iterator[tuple[str, Region]]  # each with what the report calls it


def take_segments(graph: fx.Graph, options: Options) -> None:
    """Replace regions by calls of fuser, and report on every product."""
    selection = _Selection(options)
    for find in (_attention, _siblings, _chain, _epilogue):
        for node in list(graph.nodes):
            is_anchor = not node._erased and kind_of(node) in _ANCHORS
            if is_anchor and not refusal(value_of(node), options):
                selection.take_first(node, find(node))
    if options.emulates and not options.objection:
        for node in list(graph.nodes):
            is_work = kind_of(node) in (*_ANCHORS, Kind.Pointwise, Kind.Reduction)
            if is_work and not node._erased and not is_mask_or_formula(node):
                selection.take_first(node, _anything(node), needs_one_kernel=False)
    for node in graph.nodes:
        if named_kind(node) in _ANCHORS:
            options.report(f"left {_described(node)}: {selection.why_left(node)}")


def refusal(result: torch.Tensor, options: Options) -> str | None:
    """Why a product with this result is not to be taken, whatever surrounds it."""
    if options.objection:
        return options.objection
    if options.emulates:
        return None
    if result.device.type != "cuda":
        return f'it is on {result.device}; options={{"emulate": True}} takes CPU tensors'
    if (hint(result.shape[-2]) or 0) < _FEWEST_ROWS:
        return f"it has fewer than {_FEWEST_ROWS} rows"
    return None


class _Selection:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.reasons: dict[fx.Node, str] = {}  # why the first offer for each node failed

    def take_first(self, anchor: fx.Node, offers: Offers, needs_one_kernel: bool = True) -> None:
        for what, region in offers:
            number, segment = numbered(region.segment(self.options.rounds_saved))
            try:
                _check(region, segment, needs_one_kernel)
            except Untranslatable as reason:
                self.reasons.setdefault(anchor, f"as {what}, {reason}")
                continue
            self.options.report(f"took {_described(anchor)} as {what}: {_work_of(region)}")
            region.replace(number)
            return

    def why_left(self, node: fx.Node) -> str:
        return (
            obstacle(node)
            or refusal(value_of(node), self.options)
            or self.reasons.get(node, "nothing follows that could be fused")
        )


def _described(node: fx.Node) -> str:
    return f"{node.name} {list(value_of(node).shape)}"


def _work_of(region: Region) -> str:
    work = [n for n in region.nodes if kind_of(n) not in (Kind.View, Kind.Copy) and not _is_cast(n)]
    return ", ".join(aten.name_of(node.target) for node in work) or "a cast"


def _is_cast(node: fx.Node) -> bool:
    return node.target is torch.ops.prims.convert_element_type.default


def _check(region: Region, segment: Segment, needs_one_kernel: bool) -> None:
    """Raises Untranslatable unless it runs at the sizes that the graph was traced with."""
    if not region.tensors or not region.outputs:
        raise Untranslatable("it reads or writes no tensor")
    fakes = [value_of(node) for node in region.tensors]
    sizes = [hint(value_of(node)) for node in region.sizes]
    with rehearsing(fakes[0].device):
        tensors = [without_data(fake) for fake in fakes]
        if needs_one_kernel and not _is_one_kernel(segment.translation(tensors, sizes), tensors):
            raise Untranslatable("its shapes or its reductions fit no single kernel")
        segment.launch(tensors, sizes)


def _is_one_kernel(translation: Translation, tensors: Sequence[torch.Tensor]) -> bool:
    graph = definition_of(translation.program).graph
    device, layouts = bind(graph, translation.arguments(tensors))
    executor = executor_for(device)
    target = executor.default_target()
    return any(tiled.orientations_of(graph, Call(layouts, target, executor.processors(target))))


# ---- Offers for one node, the largest first ----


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
    if kind_of(node) is not Kind.Product:
        return
    for other in following(node):
        is_sibling = kind_of(other) is Kind.Product and _is_same(_left(node), _left(other))
        if is_sibling and set(grown([node], _EPILOGUE)) & set(grown([other], _EPILOGUE)):
            other.replace_input_with(_left(other), _left(node))
            both = _trimmed(grown([node, other], _EPILOGUE), [node, other])
            yield "two products with one epilogue", Region(both, is_mask_or_formula)
            return


def _epilogue(node: fx.Node) -> Offers:
    if kind_of(node) is not Kind.Product:
        return
    nodes = _trimmed(grown([node], _EPILOGUE), [node])
    if any(kind_of(each) is Kind.Pointwise and not _is_cast(each) for each in nodes):
        for repeats in (is_mask_or_formula, None):
            yield "a product with an epilogue", Region(nodes, repeats)


def _anything(node: fx.Node) -> Offers:
    core = [node, *_results(node)]
    if kind_of(node) not in _ANCHORS:
        nodes = grown(core, (*_EPILOGUE, Kind.Reduction))
        yield "operations without a product", Region(nodes, is_mask_or_formula)
    yield "one operation", Region(core)


def _results(node: fx.Node) -> list[fx.Node]:
    """The nodes that pick an attention's output from its tuple of results."""
    if kind_of(node) is not Kind.Attention:
        return []
    return [user for user in node.users if user.args[1] == 0]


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
