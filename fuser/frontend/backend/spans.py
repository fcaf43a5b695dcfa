"""Parts of Dynamo's graph that lead from a product to the next, or to a loss.

Autograd would save the large tensor between the two. As one fused function they need not.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fuser.errors import DefinitionError, FuserError
from fuser.frontend.attention.definition import is_kept
from fuser.frontend.backend.factors import Untranslatable
from fuser.language import ops
from fuser.language.translations import OPERATORS
from fuser.runtime.escapes import example, tensors_in

_BATCHED = ("matmul", "bmm", "baddbmm", "einsum")
PRODUCTS = (*_BATCHED, "linear", "mm", "addmm")
_LOSSES = ("cross_entropy", "nll_loss")
_FACTORIES = ("arange", "ones", "zeros", "full", "eye")
_IN_PLACE = {f"i{name}" for name in OPERATORS}
_MOST_NODES = 100


def name_of(node: fx.Node) -> str:
    is_call = node.op in ("call_function", "call_method")
    return getattr(node.target, "__name__", str(node.target)) if is_call else ""


def _has_effects(node: fx.Node) -> bool:
    """Whether it changes a tensor, or a mode such as autocast."""
    name = name_of(node) if node.target not in (operator.and_, operator.or_) else ""
    is_marked = "_" in (name[:1], name[-1:]) or name in _IN_PLACE or name == "setitem"
    return is_marked or bool(node.kwargs.get("inplace") or node.kwargs.get("out"))


def is_changed(node: fx.Node) -> bool:
    """Whether the graph writes to this tensor anywhere, by any operation and through any view."""
    value = example(node)
    return isinstance(value, torch.Tensor) and not value.is_inference() and value._version > 0


def formulas_of(graph: fx.Graph) -> set[fx.Node]:
    """The tensors that are made from sizes alone, as a causal mask is, and never changed."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        tensors = tensors_in(node)
        if tensors and tensors[0] in found and _has_effects(node):  # as through .data
            return set()
        is_made = found.issuperset(tensors) if tensors else name_of(node) in _FACTORIES
        is_steady = not (is_changed(node) or _chance_to_drop(node))
        if is_made and is_steady and isinstance(example(node), torch.Tensor):
            found.add(node)
    return found


def _chance_to_drop(node: fx.Node) -> Any:
    if name_of(node) != "dropout":
        return 0
    given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
    return given.get("p", 0.5) if given.get("training", given.get("train", True)) else 0


class Span(NamedTuple):
    what: str
    nodes: list[fx.Node]  # the product first

    @staticmethod
    def after(first: fx.Node) -> Span | None:
        """None unless only its last node is needed elsewhere, and all can move down to that."""
        nodes, node = [first], first.next
        while len(nodes) == 1 or name_of(nodes[-1]) not in (*PRODUCTS, *_LOSSES):
            changes_another = _has_effects(node) and not (node.args and node.args[0] in nodes)
            if node.op == "output" or len(nodes) > _MOST_NODES or changes_another:
                return None
            if any(x in nodes for x in node.all_input_nodes):
                nodes.append(node)
            elif _may_change_an_operand(node, nodes):
                return None
            node = node.next
        if any(user not in nodes for node in nodes[:-1] for user in node.users):
            return None
        if name_of(nodes[-1]) in _LOSSES:
            return Span("cross_entropy", nodes)
        is_pair = {name_of(first), name_of(nodes[-1])} <= {*_BATCHED} and len(nodes) > 2
        has_weights = any(example(x).ndim < 3 for x in tensors_in(first)[-2:])
        return Span("attention", nodes) if is_pair and not has_weights else None

    @property
    def dropouts(self) -> list[fx.Node]:
        return list(filter(_chance_to_drop, self.nodes))

    def as_function(self, repeated: set[fx.Node]) -> tuple[Callable[..., Any], list[fx.Node]]:
        """It takes these nodes and a seed for each dropout, and computes the `repeated` itself."""
        own, given, pending = set(self.nodes), set[fx.Node](), list(self.nodes)
        while pending:
            for node in (x for x in pending.pop().all_input_nodes if x not in own):
                if node in repeated or _is_made_of_sizes(node):
                    own.add(node)
                    pending.append(node)
                else:
                    given.add(node)
        tensors = sorted(x for x in given if isinstance(example(x), torch.Tensor))
        places = {node: _place_of(example(node), tensors) for node in given.difference(tensors)}
        first, last, dropouts = self.nodes[0], self.nodes[-1], self.dropouts
        steps = {node: _step_of(node) for node in sorted(own)}

        def function(*arguments: Any) -> Any:
            values = dict(zip([*tensors, *dropouts], arguments, strict=True))
            values |= {node: arguments[number].size(dim) for node, (number, dim) in places.items()}
            for node, step in steps.items():
                values[node] = step(values)
                if node is first and self.what == "cross_entropy":  # so they are stored in 16 bits
                    values[node] = ops.cast(values[node], example(node).dtype)
            return values[last].to(example(last).dtype)

        function.__name__ = self.what
        return function, tensors


def _may_change_an_operand(node: fx.Node, readers: Sequence[fx.Node]) -> bool:
    """Not every such operation says so by its name."""
    operands = (x for reader in readers for x in tensors_in(reader) if x not in readers)
    return any(map(is_changed, tensors_in(node))) and any(map(is_changed, operands))


def _step_of(node: fx.Node) -> Callable[[dict[fx.Node, Any]], Any]:
    """What the node computes from the values of others, even once the graph has lost it."""
    target, given, chance = node.target, (node.args, node.kwargs), _chance_to_drop(node)
    factors = tensors_in(node) if name_of(node) in PRODUCTS else []
    if not (isinstance(chance, int | float) and chance < 1):
        raise Untranslatable("its dropout drops everything, or has a symbolic chance")

    def step(values: dict[fx.Node, Any]) -> Any:
        as_autocast = {x: values[x].to(example(node).dtype) for x in factors}
        args, kwargs = fx.map_arg(given, (values | as_autocast).__getitem__)
        if chance:
            return _dropped(args[0] if args else kwargs["input"], chance, seed=values[node])
        try:
            if isinstance(target, str):
                return getattr(args[0], target)(*args[1:], **kwargs)
            return target(*args, **kwargs)
        except FuserError:
            raise
        except Exception as error:  # a graph may call any function, which may need true tensors
            raise DefinitionError(f"{name_of(node)} cannot be part of a fusion.") from error

    return step


def _dropped(x: Any, chance: float, seed: Any) -> Any:
    matrix: Any = 0
    for dim in range(x.ndim - 2):
        matrix = matrix * ops.size(x, dim) + ops.cast(ops.iota(x, dim), torch.int64)
    kept = is_kept(seed + matrix, ops.iota(x, -2), ops.iota(x, -1), chance)
    return ops.where(kept, x / (1 - chance), 0.0)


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
