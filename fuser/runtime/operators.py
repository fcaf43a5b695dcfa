"""A program as a torch.library operator, which torch.compile, torch.export and make_fx can hold.

An operator takes tensors, numbers and text. So the arguments travel in one list for each kind, and
the program as the text of its definition, which lets a saved graph run in any process. Tensors
after those that `kinds` counts are not read: they only make a compiled graph keep them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fuser.runtime.arguments import result_shapes
from fuser.runtime.dispatch import INTEGER, REAL, TENSOR, autocast_inputs
from fuser.runtime.escapes import note_kept
from fuser.runtime.program import definition_of, load_program, run_directly, training_of
from fuser.runtime.training import as_tuple, requires_gradient

_REMEMBERED_PROGRAMS = 1024
program_for = functools.lru_cache(_REMEMBERED_PROGRAMS)(load_program)

_library = torch.library.Library("fuser", "FRAGMENT")
_library.define(
    "program(Tensor[] tensors, SymInt[] integers, float[] reals, str kinds, str definition) "
    "-> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)


def in_order(
    tensors: Sequence[Any], integers: Sequence[Any], reals: Sequence[Any], kinds: str
) -> list[Any]:
    queues = {TENSOR: iter(tensors), INTEGER: iter(integers), REAL: iter(reals)}
    return [next(queues[kind]) for kind in kinds]


def _launch(*arguments: Any) -> list[torch.Tensor]:
    *lists, definition = arguments
    return list(as_tuple(run_directly(program_for(definition), in_order(*lists))))


def _empty_results(*arguments: Any) -> list[torch.Tensor]:
    *lists, definition = arguments
    graph, tensors = definition_of(program_for(definition)).graph, lists[0]
    shapes = result_shapes(graph, in_order(*lists))
    device = tensors[0].device if tensors else "cpu"
    return [
        torch.empty(shape, dtype=output.dtype, device=device)
        for shape, output in zip(shapes, graph.outputs, strict=True)
    ]


def _with_casts(tensors: Sequence[torch.Tensor], *rest: Any) -> list[torch.Tensor]:
    *numbers_and_kinds, definition = rest
    graph = definition_of(program_for(definition)).graph
    inputs = autocast_inputs(graph, in_order(tensors, *numbers_and_kinds))
    cast = [x for x in inputs if isinstance(x, torch.Tensor)]
    with torch._C._DisableAutocast():
        return torch.ops.fuser.program([*cast, *tensors[len(cast) :]], *rest)


def _with_autograd(*arguments: Any) -> list[torch.Tensor]:
    """A call that needs gradients becomes one of its forward program, and later of its backward."""
    *lists, definition = arguments
    if requires_gradient(lists[0]):
        training, inputs = training_of(program_for(definition)), in_order(*lists)
        outputs = as_tuple(training(inputs))
        note_kept(lambda: training.passes(inputs).kept_of(inputs, outputs))
        return list(outputs)
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.fuser.program(*arguments)


_library.impl("program", _launch, "CompositeExplicitAutograd")
_library.impl("program", _with_casts, "AutocastCUDA")
_library.impl("program", _with_casts, "AutocastCPU")
_library.impl("program", _with_autograd, "Autograd")
torch.library.register_fake("fuser::program", _empty_results, lib=_library)
