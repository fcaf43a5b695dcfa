"""What the eager attention functions of transformers compute, as a call of fuser.attention."""

from __future__ import annotations

import math
from typing import Any

import torch

from fuser.errors import InputError
from fuser.frontend.attention import attention
from fuser.frontend.transformers.keywords import check_keywords
from fuser.frontend.transformers.masks import mask_for_kernel


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,  # a sink logit for each head
    sinks: torch.Tensor | None = None,  # one for each query: [batch, heads, queries, 1]
    indices: torch.Tensor | None = None,  # the keys that each query sees: [batch, queries, count]
    output_attentions: bool = False,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if output_attentions:
        raise InputError('fuser stores no attention weights. Use attn_implementation="eager".')
    check_keywords(module, others)
    if indices is not None:
        attention_mask = _keeping_only(indices, attention_mask, query.dtype, key.shape[2])
    sizes = query.shape[0], query.shape[2], key.shape[2]
    mask, is_causal, mask_mod, may_be_blind = mask_for_kernel(attention_mask, *sizes)
    may_be_blind = may_be_blind and s_aux is None
    if position_bias is not None:
        mask = _with_mask(position_bias, mask)
    out = attention(
        query,
        key,
        value,
        mask,
        dropout if module.training else 0.0,
        is_causal,
        scale=scaling,
        enable_gqa=True,
        softcap=softcap,
        sink_logits=s_aux,
        mask_mod=mask_mod,
        return_lse=sinks is not None or may_be_blind,
    )
    if sinks is not None:
        out, lse = out
        share_of_keys = (lse.unsqueeze(-1) - sinks).sigmoid()
        out = (out * share_of_keys).to(out.dtype)
    elif may_be_blind:
        out, lse = out
        blind = lse.unsqueeze(-1) == -math.inf
        out = torch.where(blind, _mean_for_each_head(value, query.shape[1]).to(out.dtype), out)
    return out.transpose(1, 2).contiguous(), None


def _with_mask(bias: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    if mask is None:
        return bias
    return bias.where(mask, -math.inf) if mask.dtype is torch.bool else bias + mask


def _keeping_only(
    indices: torch.Tensor, mask: torch.Tensor | None, dtype: torch.dtype, keys: int
) -> torch.Tensor:
    """The additive mask that hides the other keys too. An index that names no key is padding."""
    columns = indices.where((indices >= 0) & (indices < keys), keys).long()
    selected = columns.new_zeros((*columns.shape[:-1], keys + 1), dtype=torch.bool)
    selected = selected.scatter(-1, columns, True)[:, None, :, :keys]
    additive = _with_mask(indices.new_zeros((), dtype=dtype), mask)
    return additive.where(selected, torch.finfo(additive.dtype).min)


def _mean_for_each_head(value: torch.Tensor, heads: int) -> torch.Tensor:
    """What eager gives a row of padding: finfo.min swamps every score, so all keys weigh the same.

    It matters, as a loss, a pooler or a convolution may read that row.
    """
    return value.mean(2, keepdim=True).repeat_interleave(heads // value.shape[1], 1)
