"""fuser.attention: check the arguments, write the fusion, call the program.

    options      refuses what is wrong, and gives the call's settings one form
    arguments    views the tensors in the fusion's rank, with `shapes` and `pages`
    definition   is the maths, of which `packed` is a variation
    forward      calls its program, at once or from `operators` if a tracer must follow

An operand has one name all the way: its keyword, such as "query".
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fuser.frontend.attention.forward import attend, attend_for_autograd
from fuser.frontend.attention.operators import through_operator
from fuser.frontend.attention.options import (
    Settings,
    Tensors,
    check_operands,
    checked_options,
    scales_of,
)
from fuser.frontend.dispatch import as_autocast, is_distributed, is_plain_eager, needs_gradient
from fuser.frontend.shortcuts import repeated
from fuser.frontend.steering import reachable, steered
from fuser.runtime.dispatch import is_watched
from fuser.runtime.plans import Plan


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
    call = partial(_checked_call, tensors, settings)
    if out is not None or plan is not None or autotune:
        call = partial(steered, call, out, plan, autotune)
    if not is_plain or score_mod is not None or mask_mod is not None:  # each call traces its mods
        return call()
    # The settings count as text: 1 == 1.0 == True, but the checks tell them apart.
    return repeated(call, [repr(settings), plan, autotune, *tensors], [*tensors.values()], out)


reachable(attention)


def _checked_call(tensors: Tensors, settings: tuple[Any, ...]) -> Any:
    check_operands(tensors)
    if is_distributed(*tensors.values()):
        return _on_each_shard(tensors, Settings(*settings))
    options = checked_options(tensors, Settings(*settings))
    is_trained = needs_gradient(*tensors.values())
    if is_watched():
        results = through_operator(tensors, options)
        return (results[0], results[1]) if options.returns_lse else results[0]
    return (attend_for_autograd if is_trained else attend)(tensors, options)


def _on_each_shard(tensors: Tensors, settings: Settings) -> Any:
    from fuser.frontend.sharding import AttentionShards  # DTensor takes a second to import

    shards = AttentionShards(tensors)
    settings = settings._replace(
        score_mod=shards.with_whole_indices(settings.score_mod),
        mask_mod=shards.with_whole_indices(settings.mask_mod),
    )
    return shards.joined(attention(**shards.local_operands(), **settings._asdict()))
