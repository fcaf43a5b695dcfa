"""`schedule_attention`: the automatic schedule, applied in place so that it can be added to."""

from __future__ import annotations

import torch

from fuser.arch.targets import target_named
from fuser.errors import InputError, ScheduleError
from fuser.ir.fusion import Fusion
from fuser.scheduler import tiled
from fuser.scheduler.call import SCALAR, Call
from fuser.scheduler.plan import layout_of


def schedule_attention(fusion: Fusion, *inputs: torch.Tensor | float, arch: str) -> None:
    """Schedule products and what lies between them as one kernel, for inputs like these.

    Only the inputs' shapes and strides are read, so meta tensors will do.
    """
    if not isinstance(fusion, Fusion) or fusion._calls or not fusion.outputs:
        raise ScheduleError("schedule_attention takes an unscheduled Fusion that has outputs.")
    ranks = [tensor.ndim for tensor in fusion.inputs]
    if [getattr(x, "ndim", 0) for x in inputs] != ranks:
        raise InputError(f"schedule_attention needs an example of each input, of ranks {ranks}.")
    layouts = tuple(
        layout_of(x.shape, x.stride(), int(x.storage_offset()) * x.itemsize, x.dtype)
        if isinstance(x, torch.Tensor)
        else SCALAR
        for x in inputs
    )
    target = target_named(arch)
    recipe = tiled.choose(fusion, Call(layouts, target, target.processors))
    if recipe is None:
        raise ScheduleError(
            f"The fusion does not fit one tensor-core kernel on {arch}. Compile it unscheduled, "
            "and it is cut into several."
        )
    with fusion._all_or_nothing():
        recipe.apply(fusion)
