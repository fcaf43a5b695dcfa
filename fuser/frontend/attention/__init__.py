"""fuser.attention. A call is checked, and then launched or handed to torch as an operator.

Read `definition` first: it is the maths, of which `split`, `packed` and `gradients` are variations.
A call goes through `options` (with `tracing` for the mods), `shapes` and `arguments` to `forward`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from fuser.errors import InputError
from fuser.frontend.attention.arguments import forms_of
from fuser.frontend.attention.forward import Forward, forward_for
from fuser.frontend.attention.options import (
    Options,
    Settings,
    Tensors,
    check_gradients,
    check_operands,
    checked_options,
)
from fuser.frontend.dispatch import (
    as_autocast,
    is_distributed,
    is_plain_eager,
    needs_gradient,
    needs_operator,
)

_REMEMBERED_CALLS = 1024
_checked: dict[Hashable, Forward] = {}  # calls that have passed every check


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    align: str = "top_left",
    window: tuple[int | None, int | None] | None = None,
    sink_tokens: int = 0,
    sink_logits: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    softcap: float | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    kv_lengths: torch.Tensor | None = None,
    return_lse: bool = False,
    arch: str | None = None,
) -> Any:
    """softmax(scale * query @ key.mT) @ value, for [..., heads, length, head size] operands.

    The options up to `enable_gqa` are those of torch's scaled_dot_product_attention, and every
    option combines with every other; docs/attention.md defines them. A row that sees no key gives
    0. With `return_lse` the result is a pair: the output, and each row's float32 log-sum-exp.
    """
    is_plain = is_plain_eager()
    if not is_plain:
        query, key, value = as_autocast(query), as_autocast(key), as_autocast(value)
    tensors = {"query": query, "key": key, "value": value}
    for name, tensor in (
        ("attn_mask", attn_mask),
        ("alibi_slopes", alibi_slopes),
        ("sink_logits", sink_logits),
        ("kv_lengths", kv_lengths),
        ("cu_seqlens_q", cu_seqlens_q),
        ("cu_seqlens_k", cu_seqlens_k),
    ):
        if tensor is not None:
            tensors[name] = tensor
    settings = (
        *(dropout_p, is_causal, scale, enable_gqa, align),
        *(window, sink_tokens, softcap, return_lse, arch),
    )
    has_mods = score_mod is not None or mask_mod is not None  # which are traced on every call
    call = _identity(tensors, settings) if is_plain and not has_mods else None
    if call and (forward := _checked.get(call)):
        try:
            return forward(tensors)
        except InputError:
            pass  # a mistake that may be better worded below

    check_operands(tensors)
    if is_distributed(*tensors.values()):
        from fuser.frontend.sharding import sharded_attention

        attend_locally = functools.partial(attention, **Settings(*settings)._asdict())
        return sharded_attention(attend_locally, tensors, score_mod, mask_mod)
    options = checked_options(tensors, Settings(*settings), score_mod, mask_mod)
    if needs_gradient(*tensors.values()):
        check_gradients(tensors, options)
        results = through_operator(tensors, options._replace(returns_lse=True))
    elif needs_operator(*tensors.values()):
        results = through_operator(tensors, options)
    else:
        forward = forward_for(forms_of(tensors), options)
        if call and "seed" not in tensors:
            if len(_checked) >= _REMEMBERED_CALLS:
                _checked.clear()
            _checked[call] = forward
        return forward(tensors)
    return results if return_lse else results[0]


def through_operator(tensors: Tensors, options: Options) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the LSE, in a way that autograd and torch's tracers can follow."""
    mods = ["" if x is None else x.as_text() for x in (options.score_mod, options.mask_mod)]
    return torch.ops.fuser.attention([*tensors.values()], " ".join(tensors), *mods, *options[2:])


def _identity(tensors: Tensors, settings: tuple[object, ...]) -> Hashable:
    """All that the checks read, but for what the program checks again, such as mixed devices.

    The settings count as text: 1 == 1.0 == True, but the checks tell them apart.
    """
    try:
        facts = [repr(settings), torch.is_grad_enabled(), tensors["query"].get_device(), *tensors]
        for x in tensors.values():
            facts += type(x), x.layout, x.dtype, x.shape, x.stride(), x.requires_grad
    except (AttributeError, TypeError, RuntimeError):  # not a dense tensor
        return None
    return tuple(facts)
