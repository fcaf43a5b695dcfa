"""A program as a torch.library operator, which torch.compile, torch.export and make_fx can hold.

An operator takes tensors, numbers and text. So the arguments travel in one list for each kind, and
the program as the text of its definition, which lets a saved graph run in any process.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fuser.runtime.arguments import result_shapes
from fuser.runtime.dispatch import INTEGER, REAL, TENSOR, autocast_inputs, refuse_gradient
from fuser.runtime.program import definition_of, load_program, run_directly

_REMEMBERED_PROGRAMS = 1024
program_for = functools.lru_cache(_REMEMBERED_PROGRAMS)(load_program)

_library = torch.library.Library("fuser", "FRAGMENT")
_library.define(
    "program(Tensor[] tensors, SymInt[] integers, float[] reals, str kinds, str definition) "
    "-> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
_library.define(
    "missing_gradient(Tensor[] grads, SymInt[] shape, ScalarType dtype) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)


def _in_order(
    tensors: Sequence[Any], integers: Sequence[Any], reals: Sequence[Any], kinds: str
) -> list[Any]:
    queues = {TENSOR: iter(tensors), INTEGER: iter(integers), REAL: iter(reals)}
    return [next(queues[kind]) for kind in kinds]


def _launch(*arguments: Any) -> list[torch.Tensor]:
    *lists, definition = arguments
    results = run_directly(program_for(definition), _in_order(*lists))
    return list(results) if isinstance(results, tuple) else [results]


def _empty_results(*arguments: Any) -> list[torch.Tensor]:
    *lists, definition = arguments
    graph, tensors = definition_of(program_for(definition)).graph, lists[0]
    shapes = result_shapes(graph, _in_order(*lists))
    device = tensors[0].device if tensors else "cpu"
    return [
        torch.empty(shape, dtype=output.dtype, device=device)
        for shape, output in zip(shapes, graph.outputs, strict=True)
    ]


def _with_casts(tensors: Sequence[torch.Tensor], *rest: Any) -> list[torch.Tensor]:
    *numbers_and_kinds, definition = rest
    graph = definition_of(program_for(definition)).graph
    inputs = autocast_inputs(graph, _in_order(tensors, *numbers_and_kinds))
    with torch._C._DisableAutocast():
        return torch.ops.fuser.program([x for x in inputs if isinstance(x, torch.Tensor)], *rest)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    tensors, integers, reals, _, _ = inputs
    ctx.wanted = [(x.shape, x.dtype) if x.requires_grad else None for x in tensors]
    ctx.for_numbers = [None if x else [] for x in (integers, reals)]  # [] passes for tensors


def _differentiate(ctx: Any, grads: list[torch.Tensor | None]) -> tuple[Any, ...]:
    """torch.compile traces this even if nobody calls backward, so the error waits in a node."""
    given = [grad for grad in grads if grad is not None]
    missing = [each and torch.ops.fuser.missing_gradient(given, *each) for each in ctx.wanted]
    return missing, *ctx.for_numbers, None, None


def _empty_gradient(grads: list[torch.Tensor], shape: Any, dtype: torch.dtype) -> torch.Tensor:
    return grads[0].new_empty(shape, dtype=dtype)


_library.impl("program", _launch, "CompositeExplicitAutograd")
_library.impl("program", _with_casts, "AutocastCUDA")
_library.impl("program", _with_casts, "AutocastCPU")
_library.impl("missing_gradient", refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("fuser::program", _empty_results, lib=_library)
torch.library.register_fake("fuser::missing_gradient", _empty_gradient, lib=_library)
torch.library.register_autograd(
    "fuser::program", _differentiate, setup_context=_note_inputs, lib=_library
)
