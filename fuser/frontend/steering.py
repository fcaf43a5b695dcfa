"""Reaching the one program that a frontend function calls, to plan it, tune it or give it `out`.

The function runs as usual up to that call, which is diverted and gives meta tensors. What the
function then returns has the shapes in which the caller sees the program's results.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fuser.errors import InputError
from fuser.language.handles import Fusion, fusion_of
from fuser.runtime.arguments import result_shapes
from fuser.runtime.destinations import check_apart, copied_into, outs_like
from fuser.runtime.dispatch import is_watched
from fuser.runtime.plans import Plan, record_of
from fuser.runtime.program import Program, compile, definition_of, diversion
from fuser.runtime.training import as_tuple


class _Reached(NamedTuple):
    program: Program
    inputs: Sequence[Any]
    own: tuple[torch.Tensor, ...]  # the program's results, as meta tensors
    seen: tuple[torch.Tensor, ...]  # and the function's


def _reach(call: Callable[[], Any]) -> _Reached:
    found = []

    def divert(program: Program, inputs: Sequence[Any]) -> Any:
        graph = definition_of(program).graph
        pairs = zip(result_shapes(graph, inputs), graph.outputs, strict=True)
        own = tuple(torch.empty(shape, dtype=x.dtype, device="meta") for shape, x in pairs)
        found.append((program, inputs, own))
        return own if len(own) > 1 else own[0]

    token = diversion.set(divert)
    try:
        seen = as_tuple(call())
    finally:
        diversion.reset(token)
    if len(found) != 1:
        raise InputError("This call is not one fusion on plain tensors, so it has no one plan.")
    return _Reached(*found[0], seen)


def reachable(function: Callable[..., Any]) -> None:
    """Give the function `fusion`, and a program's `plan` and the like, all on its own arguments."""

    def asked(name: str, /, *arguments: Any, **keywords: Any) -> Any:
        plan, autotune = keywords.pop("plan", None), keywords.pop("autotune", False)
        program, inputs, *_ = _reach(functools.partial(function, *arguments, **keywords))
        if name == "fusion":
            return fusion_of(definition_of(program).graph.copy()), tuple(inputs)
        return getattr(_following(program, plan, autotune), name)(*inputs)

    for name in ("fusion", "plan", "backward_plan", "kernels", "launches"):
        setattr(function, name, functools.partial(asked, name))


def steered(call: Callable[[], Any], out: Any, plan: Plan | None, autotune: bool) -> Any:
    if is_watched():
        if plan is not None or autotune:
            raise InputError(
                "A traced call cannot take plan= or autotune=. Compile its fusion with them, and "
                "call that program."
            )
        return copied_into(out, call())
    program, inputs, own, seen = _reach(call)
    program = _following(program, plan, autotune)
    if out is None:
        results = [x.view(y.shape) for x, y in zip(as_tuple(program(*inputs)), seen, strict=True)]
    else:
        results = list(outs_like(out, seen))
        places = [_viewed(x, y.shape) for x, y in zip(results, own, strict=True)]
        if any(x.data_ptr() != y.data_ptr() for x, y in zip(results, places, strict=True)):
            check_apart(definition_of(program).graph, results, inputs)
        program(*inputs, out=places)
        for result, place in zip(results, places, strict=True):
            if place.data_ptr() != result.data_ptr():
                _copier(result.ndim, result.dtype)(place.view(result.shape), out=result)
    return tuple(results) if len(results) > 1 else results[0]


def _following(program: Program, plan: Plan | None, autotune: bool) -> Program:
    if plan is not None:
        record_of(plan)  # which refuses anything else
    return program if plan is None and not autotune else _again(program, plan, bool(autotune))


@functools.lru_cache(maxsize=256)
def _again(program: Program, plan: Plan | None, autotune: bool) -> Program:
    graph, arch, *_ = definition_of(program)
    return compile(fusion_of(graph), arch=arch, autotune=autotune, plan=plan)


def _viewed(out: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Or a new tensor, if its strides do not allow that shape."""
    try:
        return out.view(shape)
    except RuntimeError:
        return out.new_empty(shape)


@functools.cache
def _copier(rank: int, dtype: torch.dtype) -> Program:
    fusion = Fusion("copy")
    fusion.output(fusion.input([None] * rank, dtype, "result"))
    return compile(fusion)
