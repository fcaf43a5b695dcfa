"""The operators fuser::attention and fuser::attention_backward.

An operator takes tensors, numbers and text, so the operands travel as a list beside their names,
and a traced score_mod or mask_mod as its text. So do the flags that are set, since each argument
costs autograd's wrapper several microseconds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.library import register_autograd, register_fake

from fuser.errors import InputError
from fuser.frontend.attention.arguments import forms_of, line_up
from fuser.frontend.attention.backward import attention_backward
from fuser.frontend.attention.forward import forward_for, row_results
from fuser.frontend.attention.options import Options, Tensors
from fuser.frontend.attention.pages import POOLS
from fuser.frontend.attention.traces import parse
from fuser.frontend.operators import as_own, define_operator, refuse_second_derivative

_FLAGS = ("is_causal", "is_bottom_right", "enable_gqa", "returns_lse", "is_trained")
_VALUES = {
    "scale": "float?",
    "softcap": "float?",
    "dropout_p": "float",
    "window_left": "SymInt?",
    "window_right": "SymInt?",
    "sink_tokens": "SymInt",
    "arch": "str?",
}
_CALL = "Tensor[] operands, str names, str score_mod, str mask_mod, str flags, " + ", ".join(
    f"{kind} {name}" for name, kind in _VALUES.items()
)


def through_operator(tensors: Tensors, options: Options) -> list[torch.Tensor]:
    """The output and the `row_results`, in a way that autograd and torch's tracers can follow."""
    mods = ["" if mod is None else mod.as_text() for mod in (options.score_mod, options.mask_mod)]
    flags = " ".join([name for name in _FLAGS if getattr(options, name)])
    values = [getattr(options, name) for name in _VALUES]
    return _forward([*tensors.values()], " ".join(tensors), *mods, flags, *values)


def _decoded(
    operands: Sequence[torch.Tensor],
    names: str,
    score_mod: str,
    mask_mod: str,
    flags: str,
    *values: Any,
) -> tuple[Tensors, Options]:
    plain: dict[str, Any] = dict.fromkeys(flags.split(), True)
    plain.update(zip(_VALUES, values, strict=True))
    options = Options(parse("score_mod", score_mod), parse("mask_mod", mask_mod), **plain)
    return dict(zip(names.split(), operands, strict=True)), options


@define_operator("attention", f"({_CALL}) -> Tensor[]")
def _forward(*call: Any) -> list[torch.Tensor]:
    tensors, options = _decoded(*call)
    results = forward_for(forms_of(tensors), options)(tensors)
    return [as_own(x) for x in results] if isinstance(results, tuple) else [as_own(results)]


@register_fake(_forward)
def _(*call: Any) -> list[torch.Tensor]:
    tensors, options = _decoded(*call)
    sizes = [size for x in tensors.values() for size in (*x.shape, *x.stride())]
    if not any(isinstance(x, torch.SymInt) for x in (*sizes, *options)):
        line_up(forms_of(tensors), options)  # for its refusals; symbols must wait for the launch
    is_packed = "cu_seqlens_q" in tensors
    query, key, value = tensors["query"], tensors["key"], tensors["value"]
    if is_packed:
        query, key, value = (x.transpose(0, 1) for x in (query, key, value))
    if "page_table" in tensors:
        key, value = (tensors[x].new_empty(tensors[x].shape[2:]).unsqueeze(1) for x in POOLS)
    shared = torch.broadcast_shapes(key.shape[:-2], value.shape[:-2])
    if options.enable_gqa and shared and query.ndim > 2 and query.shape[-3] != 1:
        shared = (*shared[:-1], 1)  # the query has the heads
    rows = (*torch.broadcast_shapes(query.shape[:-2], shared), query.shape[-2])
    out = query.new_empty((*(rows[::-1] if is_packed else rows), value.shape[-1]))
    names = row_results(options, has_sinks="sink_logits" in tensors)
    return [out, *(query.new_empty(rows, dtype=torch.float32) for _ in names)]


@define_operator(
    "attention_backward",
    f"(Tensor grad_out, Tensor? grad_lse, Tensor[] results, int[] wanted, {_CALL}) -> Tensor[]",
)
def _backward(
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    results: list[torch.Tensor],
    wanted: list[int],
    *call: Any,
) -> list[torch.Tensor]:
    tensors, options = _decoded(*call)
    names = list(tensors)
    out, *rows = results
    saved = dict(zip(row_results(options, "sink_logits" in tensors), rows, strict=True))
    if grad_lse is not None:
        saved["grad_lse"] = grad_lse
    tensors |= {"out": out, "grad_out": grad_out}
    return attention_backward(tensors, saved, options, [names[place] for place in wanted])


@register_fake(_backward)
def _(*arguments: Any) -> list[torch.Tensor]:
    wanted, operands = arguments[3:5]
    return [operands[place].new_empty(operands[place].shape) for place in wanted]


def _save_call(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    operands, *ctx.options = inputs
    ctx.wanted = [place for place, operand in enumerate(operands) if operand.requires_grad]
    ctx.save_for_backward(*output, *operands)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[torch.Tensor | None]) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    results, operands = saved[: len(grads)], saved[len(grads) :]
    _, options = _decoded(operands, *ctx.options)
    if not options.is_trained:
        raise InputError(
            "This call of fuser.attention was traced without gradients. Trace it again with "
            "operands that require them."
        )
    grad_out, grad_lse = grads[:2]
    if grad_out is None:
        grad_out = torch.zeros_like(results[0])
    found = _backward(grad_out, grad_lse, results, ctx.wanted, operands, *ctx.options)
    by_place = dict(zip(ctx.wanted, found, strict=True))
    return [by_place.get(place) for place in range(len(operands))], *(None for _ in ctx.options)


register_autograd(_forward, _differentiate, setup_context=_save_call)
register_autograd(_backward, refuse_second_derivative)
