"""Importing this lets Hugging Face models take attn_implementation="fuser"."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from fuser.errors import InputError
from fuser.frontend.attention import attention


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    output_attentions: bool = False,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if output_attentions:
        raise InputError('fuser stores no attention weights. Use attn_implementation="eager".')
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask holds everything, windows too. Without one, a single query sees the whole cache.
    is_causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)
    if position_bias is not None:
        attention_mask = _with_mask(position_bias, attention_mask)
    out = attention(
        query,
        key,
        value,
        attention_mask,
        dropout,
        is_causal,
        scale=scaling,
        enable_gqa=True,
        softcap=softcap,
        sink_logits=s_aux,
    )
    return out.transpose(1, 2).contiguous(), None


def _with_mask(bias: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    if mask is None:
        return bias
    return bias.where(mask, -math.inf) if mask.dtype is torch.bool else bias + mask


def _mask(*arguments: Any, config: object = None, **options: Any) -> torch.Tensor | None:
    """A model with attention of its own would add this mask of booleans to its scores."""
    models = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    is_built_in = models and models.__name__.startswith("transformers.")
    if is_built_in and not hasattr(models, "ALL_ATTENTION_FUNCTIONS"):
        raise InputError(
            f"Models of {type(config).__name__} compute attention themselves. Load this one with "
            'attn_implementation="eager", and use torch.compile(model, backend="fuser").'
        )
    return sdpa_mask(*arguments, **options)


AttentionInterface.register("fuser", _attention)
AttentionMaskInterface.register("fuser", _mask)
