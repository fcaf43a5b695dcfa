"""Checking the tensors that a caller gives as `out`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from types import SimpleNamespace
from typing import Any

import numpy
import torch

from fuser.errors import InputError
from fuser.ir.graph.records import Graph
from fuser.runtime.arguments import layout_for, result_shapes
from fuser.runtime.training import as_tuple
from fuser.scheduler.call import Layout

_MOST_WORK = 10_000  # candidate solutions, before two tensors count as overlapping


def _tensors(out: Any, count: int) -> tuple[torch.Tensor, ...]:
    outs = tuple(out) if isinstance(out, tuple | list) else (out,)
    if len(outs) != count or not all(isinstance(x, torch.Tensor) for x in outs):
        wanted = "a tensor" if count == 1 else f"{count} tensors, one for each output"
        raise InputError(f"out must be {wanted}.")
    if any(x.layout is not torch.strided or x.is_nested for x in outs):
        raise InputError("out is sparse or nested. Pass a dense tensor.")
    return outs


def outs_like(out: Any, results: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    outs = _tensors(out, len(results))
    for given, wanted in zip(outs, results, strict=True):
        if given.shape != wanted.shape or given.dtype != wanted.dtype:
            raise InputError(
                f"out must be {wanted.dtype} of shape {list(wanted.shape)}, not {given.dtype} of "
                f"shape {list(given.shape)}."
            )
    return outs


def as_outs(graph: Graph, out: Any, inputs: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    outs = _tensors(out, len(graph.outputs))
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in (*inputs, *outs)):
        raise InputError(
            "A call with out= has no gradient, but one of its tensors requires one. Leave out= "
            "out, or call it under torch.no_grad()."
        )
    return outs


def check_forms(graph: Graph, outs: Sequence[torch.Tensor], inputs: Sequence[Any]) -> None:
    devices = [x.device for x in inputs if isinstance(x, torch.Tensor)] or [outs[0].device]
    for output, out, shape in zip(graph.outputs, outs, result_shapes(graph, inputs), strict=True):
        if (out.shape, out.dtype, out.device) != (shape, output.dtype, devices[0]):
            raise InputError(
                f"out for {output.name} must be {output.dtype} of shape {list(shape)} on "
                f"{devices[0]}, not {out.dtype} of shape {list(out.shape)} on {out.device}."
            )


def layouts_of(graph: Graph, outs: Sequence[torch.Tensor]) -> tuple[Layout, ...]:
    layouts = tuple(layout_for("out", out) for out in outs)
    for output, layout in zip(graph.outputs, layouts, strict=False):
        if _overlaps_itself(layout):
            raise InputError(
                f"out for {output.name} overlaps itself: its shape is {list(layout.shape)} and "
                f"its strides are {list(layout.strides)}. Pass a tensor that is not expanded."
            )
    return layouts


def _overlaps_itself(layout: Layout) -> bool:
    reach = 1
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if size > 1 and stride < reach and 0 not in layout.shape:
            return True
        reach += (size - 1) * stride
    return False


def check_apart(graph: Graph, outs: Sequence[torch.Tensor], inputs: Sequence[Any]) -> None:
    """Blocks run in any order, so not even an element's own place is safe to write."""
    for out in outs:
        for tensor, x in zip(graph.inputs, inputs, strict=True):
            if isinstance(x, torch.Tensor) and _overlap(out, x):
                raise InputError(f"out overlaps the argument {tensor.name}. Pass another tensor.")
    if any(_overlap(a, b) for a, b in combinations(outs, 2)):
        raise InputError("Two tensors of out overlap. Pass one for each output.")


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    first, second = a.untyped_storage(), b.untyped_storage()
    distance = second.data_ptr() - first.data_ptr()
    if not (-second.nbytes() < distance < first.nbytes() and a.numel() and b.numel()):
        return False
    most_work: Any = _MOST_WORK  # numpy's stubs know only its two special values
    return numpy.may_share_memory(_addresses(a), _addresses(b), max_work=most_work)


def _addresses(x: torch.Tensor) -> numpy.ndarray:
    """An array that is never read, as its memory may be a GPU's."""
    interface = {
        "data": (x.data_ptr(), True),
        "shape": tuple(x.shape),
        "strides": tuple(stride * x.itemsize for stride in x.stride()),
        "typestr": f"|V{x.itemsize}",
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))


def copied_into(out: Any, results: Any) -> Any:
    """In a traced graph, whose compiler may remove the copies."""
    outs = outs_like(out, as_tuple(results))
    for target, result in zip(outs, as_tuple(results), strict=True):
        target.copy_(result)
    return outs if isinstance(results, tuple) else outs[0]
