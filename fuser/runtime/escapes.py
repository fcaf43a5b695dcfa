"""Tensors that a backward pass keeps, and whose memory leaves a graph of torch.compile.

Autograd sees a change in place by a counter that a tensor shares with its views. A compiled graph
gives each view that it returns a new counter, so this gradient would be wrong, with no error:

    torch.compile(lambda x: fuser.attention(x, x, x).mT)(x).mul_(2).sum().backward()

So in such a graph, and in no other, a copy parts what the call keeps from what is returned.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import get_plain_tensors

Memory = torch.UntypedStorage

_KEPT = "kept_by_fuser"  # in a node's meta


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def tensors_in(node: fx.Node) -> list[fx.Node]:
    return [x for x in node.all_input_nodes if isinstance(example(x), torch.Tensor)]


def parts_of(module: fx.GraphModule) -> list[fx.GraphModule]:
    """With those that it calls, such as a checkpoint's."""
    return [each for each in module.modules() if isinstance(each, fx.GraphModule)]


def copied(x: Any) -> Any:
    """Inductor would remove a clone. This it fuses with the work around it."""
    return x.flip(())


class Escapes:
    """Which tensors of Dynamo's graph may share memory with its results."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._sources: dict[Memory, Memory] = {}
        for node in (node for part in parts_of(module) for node in part.graph.nodes):
            value, operands = example(node), list(map(example, tensors_in(node)))
            if len(operands) == 1 and _may_be_dropped(operands[0], value):
                self._sources.update(zip(_memories(value), self._roots(operands[0]), strict=False))
        inputs = map(example, module.graph.find_nodes(op="placeholder"))
        self._given = {memory for x in inputs for memory in _memories(x)}
        self._results = list(map(example, tensors_in(module.graph.output_node())))

    def _roots(self, x: torch.Tensor) -> list[Memory]:
        return [self._sources.get(memory, memory) for memory in _memories(x)]

    def results_with(self, x: torch.Tensor) -> list[torch.Tensor]:
        """None for an input's memory, whose views torch makes outside the graph."""
        roots = set() if self._given.issuperset(_memories(x)) else set(self._roots(x))
        return [each for each in self._results if roots.intersection(self._roots(each))]

    def hides(self, result: torch.Tensor, is_view: bool) -> bool:
        """Whether a call's result leaves by any tensor but the one that the call has made."""
        return any(is_view or each is not result for each in self.results_with(result))

    def copy_operands(self, call: fx.Node, operands: Iterable[fx.Node]) -> None:
        """Even one that is returned as it is, since Inductor may make any tensor a view."""
        for operand in operands:
            if self.results_with(example(operand)):
                with call.graph.inserting_before(call):
                    call.replace_input_with(operand, _copy_of(operand))


def _memories(value: Any) -> list[Memory]:
    parts = get_plain_tensors(value, out=[]) if isinstance(value, torch.Tensor) else []
    tensors = (x for x in parts if isinstance(x, torch.Tensor) and torch._C._has_storage(x))
    return [x.untyped_storage() for x in tensors]


def _may_be_dropped(operand: torch.Tensor, result: Any) -> bool:
    """Inductor drops what changes nothing, such as a clone, or a cast and its undoing."""
    if not (isinstance(result, torch.Tensor) and result.layout is operand.layout is torch.strided):
        return False
    if result.is_nested or operand.is_nested or result.ndim != operand.ndim:
        return False
    sizes = torch.fx.experimental.symbolic_shapes
    before, after = ((*x.shape, *x.stride()) for x in (operand, result))
    return sizes.statically_known_true(sizes.sym_eq(before, after))


def _copy_of(node: fx.Node) -> fx.Node:
    copy = copied(fx.Proxy(node)).node
    copy.meta["example_value"] = copied(example(node))
    return copy


def note_kept(kept: Callable[[], list[Any]]) -> None:
    """If Dynamo is adding a call to its graph, it gets its copies once the graph is whole."""
    dynamo = sys.modules.get("torch._dynamo")  # which takes seconds to import
    if dynamo and (call := dynamo.utils.get_current_node()):
        call.meta.setdefault(_KEPT, set()).update(*map(_memories, kept()))
        output = dynamo.symbolic_convert.InstructionTranslator.current_tx().output
        if _add_copies not in output.register_finalizer_fns:
            output.add_graph_finalizer(_add_copies)


def _add_copies(module: fx.GraphModule) -> None:
    escapes = Escapes(module)
    for part in parts_of(module):
        for call in [node for node in part.graph.nodes if _KEPT in node.meta]:
            kept = call.meta.pop(_KEPT)
            results = [call] if isinstance(example(call), torch.Tensor) else call.users
            escapes.copy_operands(call, _among(kept, tensors_in(call)))
            for node in _among(kept, results):
                if escapes.hides(example(node), example(node)._is_view()):
                    _copy_for_users(node)
        part.recompile()


def _among(memories: set[Memory], nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if memories.intersection(_memories(example(node)))]


def _copy_for_users(node: fx.Node) -> None:
    users = list(node.users)
    with node.graph.inserting_after(node):
        copy = _copy_of(node)
    for user in users:
        user.replace_input_with(node, copy)
