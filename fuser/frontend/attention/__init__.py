"""fuser.attention: check the arguments, write the fusion, call the program.

    options      refuses what is wrong, and gives the call's settings one form
    arguments    views the tensors in the fusion's rank, with `shapes` and `pages`
    definition   is the maths, of which `packed` is a variation
    forward      calls its program, at once or from `operators` if a tracer must follow

An operand has one name all the way: its keyword, such as "query".
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from fuser.errors import InputError
from fuser.frontend.attention.arguments import forms_of
from fuser.frontend.attention.forward import Forward, attend_for_autograd, forward_for
from fuser.frontend.attention.operators import through_operator
from fuser.frontend.attention.options import (
    Settings,
    Tensors,
    check_operands,
    checked_options,
    scales_of,
)
from fuser.frontend.dispatch import (
    as_autocast,
    is_distributed,
    is_plain_eager,
    is_watched,
    needs_gradient,
)
from fuser.frontend.steering import reachable, steered
from fuser.runtime.plans import Plan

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
    page_table: torch.Tensor | None = None,
    key_scale: torch.Tensor | float | None = None,
    value_scale: torch.Tensor | float | None = None,
    return_lse: bool = False,
    arch: str | None = None,
    out: Any = None,
    plan: Plan | None = None,
    autotune: bool = False,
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
        ("page_table", page_table),
        ("cu_seqlens_q", cu_seqlens_q),
        ("cu_seqlens_k", cu_seqlens_k),
    ):
        if tensor is not None:
            tensors[name] = tensor
    if key_scale is not None or value_scale is not None:
        tensors |= scales_of(key_scale=key_scale, value_scale=value_scale)
    settings = (
        dropout_p, is_causal, scale, enable_gqa, align, window, sink_tokens, softcap,
        score_mod, mask_mod, return_lse, arch,
    )  # fmt: skip

    if out is not None or plan is not None or autotune:
        named: dict[str, Any] = tensors | Settings(*settings)._asdict()
        return steered(lambda: attention(**named), out, plan, autotune)

    # Checking a call also traces its mods and draws its seed, which no later call may skip.
    is_repeatable = is_plain and score_mod is None and mask_mod is None
    identity = _identity(tensors, settings) if is_repeatable else None
    if identity and (known := _checked.get(identity)):
        try:
            return known(tensors)
        except InputError:
            pass  # a mistake that may be better worded below

    check_operands(tensors)
    if is_distributed(*tensors.values()):
        return _on_each_shard(tensors, Settings(*settings))
    options = checked_options(tensors, Settings(*settings))
    is_trained = needs_gradient(*tensors.values())
    if is_watched():
        results = through_operator(tensors, options)
        return (results[0], results[1]) if return_lse else results[0]
    forward: Forward = (
        functools.partial(attend_for_autograd, options=options)
        if is_trained
        else forward_for(forms_of(tensors), options)
    )
    if identity and "seed" not in tensors:
        if len(_checked) >= _REMEMBERED_CALLS:
            _checked.clear()
        _checked[identity] = forward
    return forward(tensors)


reachable(attention)


def _identity(tensors: Tensors, settings: tuple[object, ...]) -> Hashable:
    """All that the checks read.

    The settings count as text: 1 == 1.0 == True, but the checks tell them apart.
    """
    try:
        facts = [repr(settings), torch.is_grad_enabled(), *tensors]
        for x in tensors.values():
            facts += type(x), x.dtype, x.shape, x.stride(), x.device, x.requires_grad
    except (AttributeError, TypeError, RuntimeError):  # not a dense tensor
        return None
    return tuple(facts)


def _on_each_shard(tensors: Tensors, settings: Settings) -> Any:
    from fuser.frontend.sharding import AttentionShards  # DTensor takes a second to import

    shards = AttentionShards(tensors)
    settings = settings._replace(
        score_mod=shards.with_whole_indices(settings.score_mod),
        mask_mod=shards.with_whole_indices(settings.mask_mod),
    )
    return shards.joined(attention(**shards.local_operands(), **settings._asdict()))
