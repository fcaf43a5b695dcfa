"""Parts of Dynamo's graph that lead from a product to the next, or to a loss.

Autograd would save the large tensor between the two. As one fused function they need not.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fuser.frontend.backend.factors import Untranslatable
from fuser.language import ops

_BATCHED = ("matmul", "bmm", "baddbmm", "einsum")
PRODUCTS = (*_BATCHED, "linear", "mm", "addmm")
_LOSSES = ("cross_entropy", "nll_loss")
_FACTORIES = ("arange", "ones", "zeros", "full", "eye")
_IN_PLACE = {f"i{name}" for name in ("add", "sub", "mul", "truediv", "and", "or", "xor", "pow")}
_MOST_NODES = 100


def name_of(node: fx.Node) -> str:
    is_call = node.op in ("call_function", "call_method")
    return getattr(node.target, "__name__", str(node.target)) if is_call else ""


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _has_effects(node: fx.Node) -> bool:
    """Whether it changes a tensor, or a mode such as autocast."""
    name = name_of(node) if node.target not in (operator.and_, operator.or_) else ""
    is_marked = "_" in (name[:1], name[-1:]) or name in _IN_PLACE or name == "setitem"
    return is_marked or bool(node.kwargs.get("inplace") or node.kwargs.get("out"))


def formulas_of(graph: fx.Graph) -> set[fx.Node]:
    """The tensors that are made from sizes alone, as a causal mask is."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        tensors = {x for x in node.all_input_nodes if isinstance(example(x), torch.Tensor)}
        if (
            _has_effects(node)
            and node.args
            and found.issuperset(node.all_input_nodes[:1])
            and tensors
        ):
            return set()
        is_made = found.issuperset(tensors) if tensors else name_of(node) in _FACTORIES
        if is_made and name_of(node) and isinstance(example(node), torch.Tensor):
            found.add(node)
    return found


class Span(NamedTuple):
    what: str
    nodes: list[fx.Node]  # the product first

    @staticmethod
    def after(first: fx.Node) -> Span | None:
        """None unless only its last node is needed elsewhere, and all can move down to that."""
        nodes, node = [first], first.next
        while name_of(nodes[-1]) not in (*PRODUCTS, *_LOSSES) or len(nodes) == 1:
            is_inside = any(x in nodes for x in node.all_input_nodes)
            if (
                node.op == "output"
                or len(nodes) > _MOST_NODES
                or (_has_effects(node) and not is_inside)
            ):
                return None
            nodes += [node] if is_inside else []
            node = node.next
        if any(user not in nodes for node in nodes[:-1] for user in node.users):
            return None
        if name_of(nodes[-1]) in _LOSSES:
            return Span("cross_entropy", nodes)
        operands = [example(x) for x in first.all_input_nodes]
        widens = all(
            example(first).ndim > 2 < x.ndim for x in operands if isinstance(x, torch.Tensor)
        )
        is_pair = name_of(first) in _BATCHED and name_of(nodes[-1]) in _BATCHED
        return Span("attention", nodes) if is_pair and widens and len(nodes) > 2 else None

    def as_function(self, repeated: set[fx.Node]) -> tuple[Callable[..., Any], list[fx.Node]]:
        """With the nodes that give its arguments. It computes the `repeated` for itself."""
        own, given, pending = set(self.nodes), dict[fx.Node, None](), list(self.nodes)
        while pending:
            for node in (x for x in pending.pop().all_input_nodes if x not in own):
                if node in repeated or _is_made_of_sizes(node):
                    own.add(node)
                    pending.append(node)
                else:
                    given[node] = None
        tensors = sorted(x for x in given if isinstance(example(x), torch.Tensor))
        places = {node: _place_of(example(node), tensors) for node in given if node not in tensors}
        steps, last = sorted(own), self.nodes[-1]
        calls = [_Call(x.op == "call_method", x.target, x.args, x.kwargs, x) for x in steps]
        dtypes = {x: example(x).dtype for x in steps if name_of(x) in PRODUCTS}
        stored = self.nodes[0] if self.what == "cross_entropy" else None  # as logits may be

        def function(*arguments: Any) -> Any:
            values = dict(zip(tensors, arguments, strict=True))
            values |= {node: arguments[number].size(dim) for node, (number, dim) in places.items()}
            for call in calls:
                result = call.on(values, dtypes.get(call.node))
                values[call.node] = (
                    ops.cast(result, dtypes[stored]) if call.node is stored else result
                )
            return values[last].to(example(last).dtype)

        function.__name__ = self.what
        return function, tensors


class _Call(NamedTuple):
    """A node as it was, before the graph lost it."""

    is_method: bool
    target: Any
    args: Any
    kwargs: Any
    node: fx.Node

    def on(self, values: dict[fx.Node, Any], dtype: torch.dtype | None) -> Any:
        """A product's operands take its type, as under autocast."""

        def value_of(node: fx.Node) -> Any:
            is_cast = dtype and isinstance(example(node), torch.Tensor)
            return values[node].to(dtype) if is_cast else values[node]

        args, kwargs = fx.map_arg((self.args, self.kwargs), value_of)
        if self.is_method:
            return getattr(args[0], self.target)(*args[1:], **kwargs)
        return self.target(*args, **kwargs)


def _is_made_of_sizes(node: fx.Node) -> bool:
    kinds = {type(example(x)) for x in node.all_input_nodes}
    return kinds == {torch.SymInt} and not isinstance(example(node), torch.Tensor)


def _place_of(size: Any, tensors: Sequence[fx.Node]) -> tuple[int, int]:
    """A symbolic size stays one only as that of an argument."""
    for number, tensor in enumerate(tensors) if isinstance(size, torch.SymInt) else ():
        for dim, own in enumerate(example(tensor).shape):
            if str(own) == str(size):
                return number, dim
    raise Untranslatable("it uses a symbolic number that is no size of its tensors")
