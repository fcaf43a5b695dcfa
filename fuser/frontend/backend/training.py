"""Written-out attention, and a linear layer with its loss, taken before autograd parts them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from fuser.errors import DefinitionError, FuserError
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
from fuser.frontend.backend.spans import PRODUCTS, Span, formulas_of, is_changed, name_of
from fuser.frontend.fuse import fuse
from fuser.language import ops
from fuser.language.handles import Fusion
from fuser.runtime.escapes import Escapes, copied, example, tensors_in
from fuser.runtime.operators import in_order, program_for
from fuser.runtime.program import Program, compile, run_directly

_PASSES = 4  # of Inductor's own kernels over the large tensor, forward and backward
_WORTH_OF_MEMORY = 1.1  # so much longer may fuser take, as it keeps no large tensor


def rewrite_spans(graph: fx.Graph, escapes: Escapes, options: Options) -> None:
    formulas = formulas_of(graph)
    for first in (node for node in list(graph.nodes) if name_of(node) in PRODUCTS):
        inner = example(first)
        is_trained = type(inner) is FakeTensor and inner.requires_grad and not first._erased
        if is_trained and not refusal(inner, options) and (span := Span.after(first)):
            described = f"{first.name} {list(inner.shape)}"
            try:
                try:
                    _take(span, formulas, escapes, options)
                except DefinitionError:  # perhaps of a mask, which Inductor can store
                    _take(span, set(), escapes, options)
            except (Untranslatable, FuserError) as reason:
                options.report(f"left {described} and its backward: {reason}")
            else:
                options.report(f"took {described} as {span.what}, with its backward")


def _take(span: Span, formulas: set[fx.Node], escapes: Escapes, options: Options) -> None:
    """Raises unless it runs, and wins, at the sizes that the graph was traced with."""
    function, operands = span.as_function(formulas)
    fused, examples, last = fuse(function), list(map(example, operands)), span.nodes[-1]
    result = example(last)
    check_plain(examples)
    if any(x.device != result.device for x in examples):
        raise Untranslatable("an operand is on another device")
    if (seeds := len(span.dropouts)) and options.setting("fallback_random"):
        raise Untranslatable("fallback_random=True asks for the dropout of eager PyTorch")

    def seeded(*tensors: torch.Tensor) -> torch.Tensor:
        return fused(
            *tensors, *[torch.randint(2**62, (), device=result.device) for _ in range(seeds)]
        )

    launches = _launches(seeded, examples)
    with rehearsing(result.device):
        ours = sum(estimate_of_call(*launch).us for launch in launches)
        if not options.emulates and (price := Price(ours, _inductors_time(span))).gain <= 0:
            raise Untranslatable(price)
        for launch in launches:
            run_directly(*launch)
    order = order_of(result)
    # Its backward pass reads the result, which that of a product does not. So whoever may change
    # it gets a copy.
    is_copied = is_changed(last) or (span.what == "attention" and escapes.results_with(result))

    def in_fuser(*tensors: torch.Tensor) -> torch.Tensor:
        out = stored_in(order, seeded(*tensors))
        return copied(out) if is_copied else out

    last.op, last.target, last.args, last.kwargs = "call_function", in_fuser, tuple(operands), {}
    escapes.copy_operands(last, operands)
    for node in reversed(span.nodes[:-1]):
        node.graph.erase_node(node)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Any] = []

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.calls += [args] if operator is torch.ops.fuser.program.default else []
        return operator(*args, **(kwargs or {}))


def _launches(
    fused: Callable[..., Any], examples: Sequence[Any]
) -> list[tuple[Program, list[Any]]]:
    """The programs of both passes, each with arguments that hold no data."""
    apart = saved_tensors_hooks(lambda x: x, lambda x: x)  # from a checkpoint around the caller
    with examples[0].fake_mode, torch.enable_grad(), apart, _Recorder() as recorder:
        out = fused(*(x.detach().requires_grad_(x.requires_grad) for x in examples))
        if not out.requires_grad:
            raise Untranslatable("its result needs no gradient")
        out.backward(torch.empty_like(out))
    with rehearsing(out.device):
        return [
            (
                program_for(text),
                in_order([*map(without_data, tensors)], [*map(hint, integers)], reals, kinds),
            )
            for tensors, integers, reals, kinds, text in recorder.calls
        ]


def _inductors_time(span: Span) -> float:
    """A library's product for each result and each gradient, and kernels between them."""
    inner = example(span.nodes[0])
    *batch, rows, columns = 1, *map(hint, inner.shape)
    us = memory_time(_PASSES * bytes_of(inner), inner.device)
    for node in (x for x in span.nodes if name_of(x) in PRODUCTS):
        factors = list(map(example, tensors_in(node)))
        factors = factors[:2] if name_of(node) == "linear" else factors[-2:]
        depth = hint((factors[0] if node is span.nodes[0] else example(node)).shape[-1])
        shapes = ((math.prod(batch), length, depth) for length in (rows, columns))
        operands = [torch.empty(x, dtype=example(node).dtype, device="meta") for x in shapes]
        each = estimate_of_call(_plain_product(operands[0].dtype), operands).us
        us += each * (1 + sum(x.requires_grad for x in factors))
    return us * _WORTH_OF_MEMORY


@functools.cache
def _plain_product(dtype: torch.dtype) -> Program:
    fusion = Fusion()
    fusion.output(ops.cast(ops.linear(*(fusion.input([None] * 3, dtype) for _ in "ab")), dtype))
    return compile(fusion)
