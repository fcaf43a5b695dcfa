"""flex_attention in Dynamo's graph becomes fuser.attention, which traces the graphs of its mods."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from fuser.errors import FuserError
from fuser.frontend.attention import attention
from fuser.frontend.attention.arguments import forms_of, line_up
from fuser.frontend.attention.options import Settings, check_operands, checked_options
from fuser.frontend.backend.blocks import Sparsity, sparsity_of, table_of, within_blocks
from fuser.frontend.backend.factors import Untranslatable
from fuser.frontend.backend.options import Options
from fuser.frontend.backend.pricing import Price, bytes_of, estimate_of_call, memory_time
from fuser.frontend.backend.rehearsing import (
    check_plain,
    hint,
    order_of,
    rehearsing,
    stored_in,
    without_data,
)
from fuser.frontend.backend.selection import refusal
from fuser.runtime.program import Program, run_directly

# From docs/performance.md: how much longer FlexAttention computes than fuser, and how much longer
# a tile takes in fuser if its mask is read from memory.
_FLEX_ATTENTION = 1.7
_READ_TILE = 2.0
_WHOLE = 2**30  # the size of the one block of a call without a BlockMask

Launch = tuple[Program, list[Any]]


class _Call(NamedTuple):
    """The arguments of torch's operator."""

    query: Any
    key: Any
    value: Any
    score_mod: Any
    block_mask: tuple[Any, ...]
    scale: Any
    kernel_options: dict[str, Any]
    score_captures: tuple[Any, ...] = ()
    mask_captures: tuple[Any, ...] = ()

    @property
    def lists(self) -> list[Any]:
        """Counts and indices, of the partial blocks and then of the full if there are any."""
        return [x for x in self.block_mask[2:6] if x is not None]

    @property
    def block(self) -> tuple[int, int]:
        return int(self.block_mask[-3]), int(self.block_mask[-2])

    @property
    def columns(self) -> int:
        """How many blocks a row has."""
        return (self.key.shape[-2] + self.block[1] - 1) // self.block[1]


class _Rewrite(NamedTuple):
    """What stands in for the operator in the graph."""

    has_blocks: bool
    returns_lse: bool
    order: tuple[int, ...]  # of the result's dimensions in memory

    def attend(self, *arguments: Any) -> tuple[Any, ...]:
        call = _Call(*arguments)
        results = attention(call.query, call.key, call.value, **self.keywords(call))
        out, lse = results if self.returns_lse else (results, None)
        return stored_in(self.order, out), None if lse is None else lse / math.log(2), None

    def keywords(self, call: _Call) -> dict[str, Any]:
        device = call.query.device
        mask_mod = _bound(call.block_mask[-1], call.mask_captures, device)
        if self.has_blocks:
            mask_mod = within_blocks(mask_mod, table_of(call.lists, call.columns), *call.block)
        return {
            "score_mod": _bound(call.score_mod, call.score_captures, device),
            "mask_mod": mask_mod,
            "scale": float(call.scale),
            "enable_gqa": True,
            "return_lse": self.returns_lse,
        }


def _bound(mod: fx.GraphModule, captures: Sequence[Any], device: torch.device) -> Any:
    """A symbolic size becomes a tensor, so that another value of it compiles nothing."""
    places = mod.graph.find_nodes(op="placeholder")[::-1]
    given = [
        torch.scalar_tensor(cast(int, x), dtype=torch.int64, device=device)
        if isinstance(x, torch.SymInt) and place.users
        else x
        for x, place in zip(captures[::-1], places, strict=False)
    ]
    return lambda *indices: mod.forward(*indices, *given[::-1])


def rewrite_flex(graph: fx.Graph, inputs: dict[fx.Node, Any], options: Options) -> None:
    """`inputs` has the real arguments of the outermost graph."""
    for node in graph.nodes:
        if node.op == "call_function" and node.target is torch.ops.higher_order.flex_attention:
            described = f"{node.name} {list(node.meta['example_value'][0].shape)}"
            try:
                node.target = _replacement(node, inputs, options)
            except (Untranslatable, FuserError) as reason:
                options.report(f"left {described}: {reason}")
            else:
                options.report(f"took {described} as attention, with its mods")


def _replacement(node: fx.Node, inputs: dict[fx.Node, Any], options: Options) -> Callable[..., Any]:
    """Raises unless it runs, and wins, at the sizes that the graph was traced with."""
    nodes, call = _Call(*node.args), _Call(*fx.map_arg(node.args, _example))  # type: ignore[arg-type]
    out, used = node.meta["example_value"][0], {user.args[1] for user in node.users if user.users}
    if reason := refusal(out, options) or _obstacle(call, out, used):
        raise Untranslatable(reason)
    is_whole = call.block == (_WHOLE, _WHOLE) and nodes.lists[0].target is torch.ones
    if not is_whole:
        _check_lists(call)
    rewrite = _Rewrite(not is_whole, 1 in used, order_of(out))
    with out.fake_mode, torch.no_grad():
        keywords = rewrite.keywords(call)
        operands = [x.to(out.dtype) for x in call[:3]]  # as autocast would have them
        traced = [_traced(operands, keywords | change) for change in ({}, {"mask_mod": None})]
    with rehearsing(out.device):
        masked, dense = (launch() for launch in traced)
        if not options.emulates:
            lists = [] if is_whole else [inputs.get(x) for x in nodes.lists]
            price = _price(call, out, _sparsity(lists, hint(call.columns)), masked, dense, lists)
            if price.gain <= 0:
                raise Untranslatable(price)
        run_directly(*masked)

    def flex_attention(*arguments: Any) -> tuple[Any, ...]:
        return rewrite.attend(*arguments)

    return flex_attention


def _example(node: fx.Node) -> Any:
    if node.op == "get_attr":
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    return node.meta["example_value"]


def _obstacle(call: _Call, out: torch.Tensor, used: set[Any]) -> str | None:
    check_plain(x for x in tree_leaves(tuple(call)) if isinstance(x, torch.Tensor))
    if out.requires_grad:
        return "it needs a gradient"
    if 2 in used:
        return "it returns the greatest scores"
    if call.kernel_options.get("BACKEND", "AUTO") != "AUTO":
        return "kernel_options names one of Inductor's kernels"
    steps = [*call.score_mod.graph.nodes, *call.block_mask[-1].graph.nodes]
    has_symbolic_scale = (
        isinstance(call.scale, torch.SymFloat) and call.scale.node.expr.free_symbols
    )
    if has_symbolic_scale or any(step.target == "item" for step in steps):
        return "an operand is a symbolic float"
    return None


def _check_lists(call: _Call) -> None:
    rows = call.lists[0].shape
    fits = len(rows) == 3 and all(x.shape[:3] == rows for x in call.lists)
    if not fits or not all(rows[dim] in (1, call.query.shape[dim]) for dim in (0, 1)):
        raise Untranslatable("its BlockMask has other batches or heads than the query")


# ---- Its launches, on tensors without data ----


def _traced(operands: Sequence[torch.Tensor], keywords: dict[str, Any]) -> Callable[[], Launch]:
    """The mods are traced now, on fake tensors, as they will be in the graph."""
    tensors = dict(zip(("query", "key", "value"), operands, strict=True))
    check_operands(tensors)
    unused = {"dropout_p": 0.0, "is_causal": False, "align": "top_left", "sink_tokens": 0}
    given = dict.fromkeys(Settings._fields) | unused | keywords
    checked = checked_options(tensors, Settings(**given))

    def launch() -> Launch:
        metas = {name: without_data(x) for name, x in tensors.items()}
        call = line_up(forms_of(metas), checked)
        return call.program, [*call.arguments(metas).values()]

    return launch


# ---- Its price ----


def _sparsity(lists: list[Any], columns: int) -> Sparsity:
    """That of the call at hand stands for later ones, as its sizes do."""
    if any(type(x) is not torch.Tensor or x.is_meta for x in lists):
        raise Untranslatable("its BlockMask is made in the graph, so its sparsity is unknown")
    return sparsity_of(lists, columns) if lists else Sparsity()


def _price(
    call: _Call,
    out: torch.Tensor,
    sparsity: Sparsity,
    masked: Launch,
    dense: Launch,
    lists: list[Any],
) -> Price:
    """Both as shares of fuser's time without a mask. FlexAttention visits just the listed blocks.

    fuser visits all of them, unless its plan surveys the mask.
    """
    whole, plan = estimate_of_call(*dense).us, estimate_of_call(*masked)
    ours = sum(memory_time(bytes_of(x), out.device) for x in lists)  # of making the table
    if plan.surveys_mask:
        share = sparsity.listed + sparsity.partial * (_READ_TILE - 1)
        ours += sum(plan.launches[:-1]) + whole * share
    else:
        ours += whole * _READ_TILE if lists else whole
    if not out.is_contiguous():
        ours += memory_time(2 * bytes_of(out), out.device)
    moving = memory_time(sum(map(bytes_of, (*call[:3], out))), out.device)
    unmasked = whole + max(whole - moving, 0) * (_FLEX_ATTENTION - 1)
    return Price(ours, max(unmasked * sparsity.listed, memory_time(bytes_of(out), out.device)))
