"""matmul and attention as torch.library operators, which autograd and torch.compile can hold.

An operator takes tensors, numbers and text, so attention's operands travel as a list beside their
names, and a traced score_mod or mask_mod as its text. Each backward pass is an operator too.
Users see their names in graphs and profiles; their arguments are internal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.library import register_autograd, register_fake

from fuser.errors import InputError
from fuser.frontend.attention.arguments import forms_of, line_up
from fuser.frontend.attention.backward import attention_backward
from fuser.frontend.attention.forward import forward_for
from fuser.frontend.attention.options import Options, Tensors
from fuser.frontend.attention.traces import parse
from fuser.frontend.matmul import multiply
from fuser.frontend.matmul_backward import matmul_backward

_OPTIONS = (
    "str names, str score_mod, str mask_mod, float? scale, float? softcap, float dropout_p, "
    "SymInt? window_left, SymInt? window_right, SymInt sink_tokens, bool is_causal, "
    "bool is_bottom_right, bool enable_gqa, bool returns_lse, str? arch"
)


def _operator(name: str, schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Not torch's custom_op, whose first call spends seconds on importing the compiler."""

    def register(function: Callable[..., Any]) -> Any:
        torch.library.define(f"fuser::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
        torch.library.impl(f"fuser::{name}", "default", function)
        return getattr(torch.ops.fuser, name).default

    return register


def _own(result: torch.Tensor) -> torch.Tensor:
    """A result that is a view of a new tensor, as a tensor that may be changed in place."""
    return torch.ops.aten._unsafe_view(result, result.shape) if result._is_view() else result


@_operator("matmul", "(Tensor a, Tensor b, ScalarType out_dtype, str? arch) -> Tensor")
def _matmul(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, arch: str | None
) -> torch.Tensor:
    return _own(multiply(a, b, out_dtype, arch))


@register_fake(_matmul)
def _(a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, arch: str | None) -> torch.Tensor:
    return a.new_empty(torch.matmul(a, b).shape, dtype=out_dtype)


@_operator(
    "matmul_backward", "(Tensor grad, Tensor a, Tensor b, int[] wanted, str? arch) -> Tensor[]"
)
def _matmul_backward(
    grad: torch.Tensor, a: torch.Tensor, b: torch.Tensor, wanted: list[int], arch: str | None
) -> list[torch.Tensor]:
    return matmul_backward(grad, a, b, wanted, arch)


@register_fake(_matmul_backward)
def _(
    grad: torch.Tensor, a: torch.Tensor, b: torch.Tensor, wanted: list[int], arch: str | None
) -> list[torch.Tensor]:
    return [a.new_empty((a, b)[place].shape) for place in wanted]


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, b, _, ctx.arch = inputs
    ctx.save_for_backward(a, b)


def _differentiate_matmul(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    wanted = [place for place in (0, 1) if ctx.needs_input_grad[place]]
    found = _matmul_backward(grad, *ctx.saved_tensors, wanted, ctx.arch)
    return tuple(map(dict(zip(wanted, found, strict=True)).get, range(4)))


def _named(
    operands: Sequence[torch.Tensor], names: str, score_mod: str, mask_mod: str, *rest: Any
) -> tuple[Tensors, Options]:
    options = Options(parse("score_mod", score_mod), parse("mask_mod", mask_mod), *rest)
    return dict(zip(names.split(), operands, strict=True)), options


@_operator("attention", f"(Tensor[] operands, {_OPTIONS}) -> (Tensor, Tensor)")
def _attention(operands: list[torch.Tensor], *options: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Without `returns_lse` the second result is empty, and there is no gradient."""
    tensors, parsed = _named(operands, *options)
    found = forward_for(forms_of(tensors), parsed)(tensors)
    if parsed.returns_lse:
        return _own(found[0]), _own(found[1])
    return _own(found), found.new_empty(0, dtype=torch.float32)


@register_fake(_attention)
def _(operands: list[torch.Tensor], *options: Any) -> tuple[torch.Tensor, torch.Tensor]:
    tensors, parsed = _named(operands, *options)
    sizes = [size for x in operands for size in (*x.shape, *x.stride())]
    if not any(isinstance(x, torch.SymInt) for x in (*sizes, *options)):
        line_up(forms_of(tensors), parsed)  # for its refusals; symbols must wait for the launch
    is_packed = "cu_seqlens_q" in tensors
    query, key, value = (x.transpose(0, 1) if is_packed else x for x in operands[:3])
    shared = torch.broadcast_shapes(key.shape[:-2], value.shape[:-2])
    if parsed.enable_gqa and shared and query.ndim > 2 and query.shape[-3] != 1:
        shared = (*shared[:-1], 1)
    rows = (*torch.broadcast_shapes(query.shape[:-2], shared), query.shape[-2])
    out = query.new_empty((*(rows[::-1] if is_packed else rows), value.shape[-1]))
    return out, query.new_empty(rows if parsed.returns_lse else 0, dtype=torch.float32)


@_operator(
    "attention_backward",
    "(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, int[] wanted, "
    f"Tensor[] operands, {_OPTIONS}) -> Tensor[]",
)
def _attention_backward(
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor,
    wanted: list[int],
    *call: Any,
) -> list[torch.Tensor]:
    tensors, options = _named(*call)
    names = [list(tensors)[place] for place in wanted]
    return attention_backward(tensors, options, names, (out, lse), grad_out, grad_lse)


@register_fake(_attention_backward)
def _(*arguments: Any) -> list[torch.Tensor]:
    wanted, operands = arguments[4:6]
    return [operands[place].new_empty(operands[place].shape) for place in wanted]


def _save_call(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    operands, *ctx.options = inputs
    ctx.wanted = [place for place, operand in enumerate(operands) if operand.requires_grad]
    ctx.save_for_backward(*output, *operands)
    ctx.set_materialize_grads(False)


def _differentiate_attention(
    ctx: Any, grad_out: torch.Tensor | None, grad_lse: torch.Tensor | None
) -> tuple[Any, ...]:
    out, lse, *operands = ctx.saved_tensors
    if not _named(operands, *ctx.options)[1].returns_lse:
        raise InputError(
            "This call of fuser.attention was traced without gradients. Trace it again with "
            "operands that require them."
        )
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    found = _attention_backward(grad_out, grad_lse, out, lse, ctx.wanted, operands, *ctx.options)
    by_place = dict(zip(ctx.wanted, found, strict=True))
    return [by_place.get(place) for place in range(len(operands))], *(None for _ in ctx.options)


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> NoReturn:
    raise InputError(
        "fuser gives first derivatives only. For a gradient of a gradient, use torch.matmul or "
        "attention written in plain torch."
    )


register_autograd(_matmul, _differentiate_matmul, setup_context=_save_factors)
register_autograd(_attention, _differentiate_attention, setup_context=_save_call)
register_autograd(_matmul_backward, _refuse_second_derivative)
register_autograd(_attention_backward, _refuse_second_derivative)
