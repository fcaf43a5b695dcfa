"""`schedule_attention`: the automatic schedule, applied in place so that it can be added to."""

from __future__ import annotations

import torch

from fuser.arch.targets import target_named
from fuser.errors import InputError, ScheduleError
from fuser.ir.graph.operations import is_extent
from fuser.language.handles import Fusion, graph_of
from fuser.scheduler import tiled
from fuser.scheduler.call import SCALAR, Call, extent_layout, layout_of
from fuser.scheduler.kernels import tiled_choices


def schedule_attention(fusion: Fusion, *inputs: torch.Tensor | float, arch: str) -> None:
    """Schedule products and what lies between them as one kernel, for inputs like these.

    Only the inputs' shapes and strides are read, so meta tensors will do.
    """
    if not isinstance(fusion, Fusion) or graph_of(fusion).calls or not fusion.outputs:
        raise ScheduleError("schedule_attention takes an unscheduled Fusion that has outputs.")
    graph = graph_of(fusion)
    ranks = [0 if is_extent(tensor) else tensor.ndim for tensor in graph.inputs]
    if [getattr(x, "ndim", 0) for x in inputs] != ranks:
        raise InputError(f"schedule_attention needs an example of each input, of ranks {ranks}.")
    layouts = tuple(
        layout_of(x.shape, x.stride(), int(x.storage_offset()) * x.itemsize, x.dtype)
        if isinstance(x, torch.Tensor)
        else extent_layout(int(x))
        if is_extent(tensor)
        else SCALAR
        for x, tensor in zip(inputs, graph.inputs, strict=True)
    )
    target = target_named(arch)
    choices = tiled_choices(graph, Call(layouts, target, target.processors))
    recipe = next((choice.recipe for choice in choices if choice.parts == 1), None)
    if not isinstance(recipe, tiled.Tiled):
        raise ScheduleError(
            f"The fusion does not fit one tensor-core kernel on {arch}. Compile it unscheduled, "
            "and it is cut into several."
        )
    with graph.all_or_nothing():
        tiled.apply(recipe, graph)
