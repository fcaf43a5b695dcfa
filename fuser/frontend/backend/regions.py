"""Sets of nodes of an ATen graph that could be one call, and putting the call in their place."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from fuser.frontend.backend import aten, names
from fuser.frontend.backend.aten import Kind
from fuser.frontend.backend.factors import Untranslatable
from fuser.frontend.backend.rehearsing import hint, order_of, without_data
from fuser.frontend.backend.segment import Names, Place, Segment, Step
from fuser.ir.graph.dtypes import DTYPES, FACTOR_TYPES, HALF_TYPES

ANCHORS = (Kind.Product, Kind.Attention)  # Inductor calls a library for these
MAX_NODES = 100  # that follow the first of a region
_REACH = 400  # how far down the graph a region looks for them
_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def value_of(node: fx.Node) -> Any:
    """The fake tensor or the size that a node gives; of several results, the first."""
    value = node.meta.get("val")
    return value[0] if has_several_results(node) and value else value


def has_several_results(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), tuple | list)


def named_kind(node: fx.Node) -> Kind | None:
    if node.op != "call_function" or not aten.name_of(node.target):
        return None
    if node.target is torch.ops.aten.slice.Tensor:
        whole, part = (str(value_of(x).shape) for x in (node.all_input_nodes[0], node))
        return Kind.View if part == whole else Kind.Piece
    return aten.kind_of(node.target)


def obstacle(node: fx.Node) -> str | None:
    """Why a node has no translation, if it has none."""
    kind, value = named_kind(node), value_of(node)
    if kind is None or not isinstance(value, torch.Tensor):
        return "fuser has no such operation"
    if aten.by_name(node.target, node.args, node.kwargs).get("dropout_p"):
        return "it has dropout"
    if node.target is operator.getitem:
        is_known = kind_of(node.all_input_nodes[0]) and node.args[1] == 0
        return None if is_known else "fuser has no such operation"
    if has_several_results(node) and any(user.args[1] != 0 and user.users for user in node.users):
        return "its other results are needed, as by PyTorch's own backward"
    for each in (node, *node.all_input_nodes):
        if reason := _unfit(value_of(each), value.device):
            return reason
    if kind in ANCHORS and value.dtype not in (*FACTOR_TYPES, torch.int32):
        return f"it is in {value.dtype}, which tensor cores do not take"
    return None


def _unfit(operand: Any, device: torch.device) -> str | None:
    if isinstance(operand, torch.SymInt | int):
        return "a size depends on data" if hint(operand) is None else None
    if not isinstance(operand, torch.Tensor):
        return "an operand is a symbolic float"
    if None in map(hint, operand.shape):
        return "a size depends on data"
    if operand.dtype not in DTYPES or operand.layout is not torch.strided:
        return f"an operand is {operand.dtype}, {operand.layout}"
    return None if operand.device == device else "its operands are on two devices"


def kind_of(node: fx.Node) -> Kind | None:
    if "fuser_kind" not in node.meta:
        node.meta["fuser_kind"] = None if obstacle(node) else named_kind(node)
    return node.meta["fuser_kind"]


def following(node: fx.Node, backwards: bool = False) -> Iterator[fx.Node]:
    """The next nodes, up to one that changes a tensor in place: nothing moves across that."""
    for _ in range(_REACH):
        node = node.prev if backwards else node.next
        schema = getattr(node.target, "_schema", None)
        if node.op in ("root", "output") or (schema and schema.is_mutable):
            return
        yield node


def grown(seeds: Collection[fx.Node], kinds: Collection[Kind], products: int = 0) -> list[fx.Node]:
    """The seeds and what follows them by operations of these kinds, and by so many products."""
    first = min(seeds)
    inside = {first: None}
    behind: set[fx.Node] = set()  # what needs the region but is not in it
    for node in following(first):
        operands = node.all_input_nodes
        if not behind.isdisjoint(operands):
            behind.add(node)
        elif node in seeds:
            inside[node] = None
        elif not inside.keys().isdisjoint(operands):
            kind = kind_of(node)
            if kind is Kind.Product and products:
                inside[node], products = None, products - 1
                kinds = set(kinds) - {Kind.Reduction}
            elif kind in kinds and len(inside) < MAX_NODES:
                inside[node] = None
            else:
                behind.add(node)
    return list(inside)


def _is_formula(node: fx.Node, depth: int = 20) -> bool:
    """Whether it is computed from indices and constants alone."""
    if not isinstance(value_of(node), torch.Tensor):
        return True
    if "fuser_is_formula" not in node.meta:
        is_cheap = kind_of(node) in (Kind.Source, Kind.View, Kind.Copy, Kind.Pointwise)
        operands = (_is_formula(each, depth - 1) for each in node.all_input_nodes)
        node.meta["fuser_is_formula"] = is_cheap and depth > 0 and all(operands)
    return node.meta["fuser_is_formula"]


def _is_mask(node: fx.Node) -> bool:
    """Whether it compares integers, combines conditions, or picks constants by a condition."""
    if kind_of(node) is not Kind.Pointwise:
        return False
    values = [value_of(each) for each in node.all_input_nodes if not _is_formula(each)]
    if value_of(node).dtype is torch.bool:
        return not any(value.dtype.is_floating_point for value in values)
    return [value.dtype for value in values] == [torch.bool]


def base_of(node: fx.Node) -> fx.Node:
    while kind_of(node) is Kind.View:
        node = node.all_input_nodes[0]
    return node


def is_mask_or_formula(node: fx.Node) -> bool:
    base = base_of(node)
    return kind_of(base) is not None and (_is_formula(base) or _is_mask(base))


def is_side_work_of(nodes: Collection[fx.Node]) -> Callable[[fx.Node], bool]:
    """Masks, and pointwise work that only this epilogue reads, as an activation's slope is.

    Inductor would otherwise have to store it, in a kernel of its own.
    """
    own = {node for node in nodes if kind_of(node) not in ANCHORS}
    for node in following(max(nodes), backwards=True):
        if kind_of(node) in (Kind.Pointwise, Kind.View) and own.issuperset(node.users):
            own.add(node)
    return lambda node: node in own or is_mask_or_formula(node)


def is_copy_or_mask(node: fx.Node) -> bool:
    """The copies in front of a batched product only fold its batch or repeat heads."""
    is_copy = kind_of(node) is Kind.Copy and node.target is not operator.getitem
    return is_copy or kind_of(node) is Kind.View or is_mask_or_formula(node)


class Region:
    """Nodes, with those before them that it `repeats` for itself and so need not be stored."""

    def __init__(
        self, nodes: Iterable[fx.Node], repeats: Callable[[fx.Node], bool] | None = None
    ) -> None:
        self.nodes = sorted(nodes)
        everything, pending = set(self.nodes), list(self.nodes)
        given: dict[fx.Node, None] = {}
        while pending:
            for node in pending.pop().all_input_nodes:
                if node in everything:
                    continue
                if repeats and repeats(node):
                    everything.add(node)
                    pending.append(node)
                else:
                    given[node] = None
        self.tensors = [node for node in given if isinstance(value_of(node), torch.Tensor)]
        self.sizes = [node for node in given if node not in self.tensors]
        self.outputs = [n for n in self.nodes if kind_of(n) is not Kind.View and self._escapes(n)]
        self._with_repeated = sorted(everything)

    @classmethod
    def around(cls, node: fx.Node) -> Region:
        """One operation, with what picks the first of its results if it has several."""
        users = node.users if has_several_results(node) else ()
        return cls([node, *(user for user in users if user.args[1] == 0)])

    def replaced(self) -> set[fx.Node]:
        """The nodes, and those of the repeated that nothing else needs."""
        found = set(self.nodes)
        for node in reversed(self._with_repeated):
            if found.issuperset(node.users):
                found.add(node)
        return found

    def examples(self) -> tuple[list[torch.Tensor], list[int]]:
        """The arguments as they were traced, without data."""
        if not self.tensors or not self.outputs:
            raise Untranslatable("it reads or writes no tensor")
        if any(map(has_several_results, (*self.tensors, *self.outputs))):
            raise Untranslatable("it ends between an operation and its results")
        tensors = [without_data(value_of(node)) for node in self.tensors]
        return tensors, [hint(value_of(node)) for node in self.sizes]

    def _escapes(self, node: fx.Node) -> bool:
        """A view that is read outside stays in the graph, and so needs its base."""
        for user in node.users:
            if user not in self.nodes:
                is_unused_result = user.target is operator.getitem and not user.users
                if not is_unused_result:
                    return True
            elif kind_of(user) is Kind.View and self._escapes(user):
                return True
        return False

    def segment(self, rounds_saved: bool) -> Segment:
        nodes = self._with_repeated
        places = {node: Place(n) for n, node in enumerate([*self.tensors, *self.sizes, *nodes])}
        steps = [
            Step(
                torch.ops.aten.reshape.default if node.target in _RESHAPES else node.target,
                *fx.map_arg((node.args, node.kwargs), places.__getitem__),  # type: ignore[arg-type]
                value_of(node).dtype,
            )
            for node in nodes
        ]
        inputs = [
            (value.dtype, tuple(isinstance(size, torch.SymInt) for size in value.shape))
            for value in map(value_of, self.tensors)
        ]
        outputs = [(places[node], order_of(value_of(node))) for node in self.outputs]
        saved = _saved_for_backward(nodes[0].graph) if rounds_saved else set()
        rounded = [
            places[n] for n in self.outputs if n in saved and value_of(n).dtype in HALF_TYPES
        ]
        return Segment(inputs, steps, outputs, self._names(nodes, places), rounded)

    def _names(self, nodes: list[fx.Node], places: dict[fx.Node, Place]) -> Names:
        """Of the steps that one statement of the user's became, the last takes its name."""
        work = [node for node in nodes if kind_of(node) not in (Kind.View, Kind.Copy)]
        results = {names.statement_of(node): node for node in work}.values()
        tensors = {places[n]: names.tensor_name(base_of(n)) for n in (*self.tensors, *results)}
        kinds = list(map(kind_of, self.nodes))
        is_pair = kinds.count(Kind.Product) > 1
        is_attention = Kind.Attention in kinds or (is_pair and Kind.Reduction in kinds)
        own = [node for node in work if node in self.nodes]
        return Names("attention" if is_attention else names.kernel_name(own), tensors)

    def replace(self, number: int) -> None:
        """Put a call of the segment with this number in the place of the nodes."""
        graph, last = self.nodes[0].graph, self.nodes[-1]
        arguments = number, self.tensors, self.sizes
        with graph.inserting_after(last):
            call = graph.call_function(torch.ops.fuser.segment.default, arguments)
        examples = fx.map_arg(arguments, value_of)
        with value_of(last).fake_mode:
            call.meta["val"] = torch.ops.fuser.segment.default(*examples)
        call.meta["eager_input_vals"] = examples, {}  # Inductor then keeps these strides
        results = []
        with graph.inserting_before(call.next):
            for place, output in enumerate(self.outputs):
                result = graph.call_function(operator.getitem, (call, place))
                result.meta["val"] = call.meta["val"][place]
                result.meta["fuser_name"] = names.tensor_name(output)
                output.replace_all_uses_with(result)
                results.append(result)
        _move_readers_behind(results, self.nodes[0], last)
        for node in reversed(self.nodes):
            _erase_if_unused(node)


def _move_readers_behind(results: list[fx.Node], first: fx.Node, last: fx.Node) -> None:
    """What needs the results, among the nodes from `first` to `last`, must come after them."""
    between = [first]
    while between[-1] is not last:
        between.append(between[-1].next)
    late, tail = set(results), results[-1]
    for node in between:
        if not late.isdisjoint(node.all_input_nodes):
            late.add(node)
            tail.append(node)
            tail = node


def _saved_for_backward(graph: fx.Graph) -> set[fx.Node]:
    output = graph.output_node()
    described = zip(tree_leaves(output.args), output.meta.get("desc") or (), strict=False)
    return {base_of(x) for x, role in described if type(role).__name__.startswith("SavedFor")}


def _erase_if_unused(node: fx.Node) -> None:
    if node._erased or not named_kind(node):
        return
    if has_several_results(node):
        for unused_result in [user for user in node.users if not user.users]:
            node.graph.erase_node(unused_result)
    if not node.users:
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for operand in operands:
            _erase_if_unused(operand)
