"""Contests under masks that are read from tensors. Our time includes the mask's survey."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import fuser
from fuser.benchmark import attention
from fuser.benchmark.contest import Contest
from fuser.benchmark.setting import Setting

SHAPE = (2, 16, 8192, 128)
_DOCUMENT_ENDS = (0.038, 0.232, 0.323, 0.354, 0.61, 0.745, 0.916)  # as shares of the length


def _documents(setting: Setting, length: int, heads: int) -> attention.Mod:
    ends = torch.tensor(_DOCUMENT_ENDS, device=setting.device) * length
    document = torch.bucketize(torch.arange(length, device=setting.device), ends)
    return lambda b, h, i, j: (j <= i) & (document[i] == document[j])


def _tenth(setting: Setting, length: int, heads: int) -> attention.Mod:
    count = -(-length // 128)
    table = setting.randn(heads, count, count) > 1.28
    table |= torch.eye(count, dtype=torch.bool, device=setting.device)
    return lambda b, h, i, j: table[h, i // 128, j // 128]


def against_flex(setting: Setting, mask: Callable[..., Any], is_per_head: bool) -> Contest:
    """FlexAttention's BlockMask is built beforehand. Our backend is given the same."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    _, heads, length, _ = SHAPE
    operands, mask_mod = attention._operands(setting, *SHAPE), mask(setting, length, heads)
    sizes = heads if is_per_head else None, length, length
    blocks = create_block_mask(mask_mod, None, *sizes, device=setting.device)
    ours, theirs = (
        partial(each, *operands, None, blocks)
        for each in (setting.compiled(flex_attention), torch.compile(flex_attention, dynamic=False))
    )
    direct = partial(fuser.attention, *operands, mask_mod=mask_mod, arch=setting.arch)
    return Contest(
        {"fuser": direct, "fuser's backend": ours},
        {"FlexAttention": theirs},
        partial(attention._expected, operands, None, mask_mod),
    )


def dense(setting: Setting) -> Contest:
    operands, mask = attention._operands(setting, *SHAPE), setting.randn(SHAPE[2], SHAPE[2]) > 0
    return Contest(
        {"fuser": partial(fuser.attention, *operands, mask, arch=setting.arch)},
        attention.torch_peers(operands, ("cuDNN",), attn_mask=mask[None, None]),
        partial(attention._expected, operands, None, lambda b, h, i, j: mask[i, j]),
    )


ROWS: dict[str, Callable[[Setting], Contest]] = {
    "option/unequal-documents": partial(against_flex, mask=_documents, is_per_head=False),
    "option/tenth-of-the-blocks": partial(against_flex, mask=_tenth, is_per_head=True),
    "option/shared-boolean-mask": dense,
}
