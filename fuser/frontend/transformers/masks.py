"""Eager's additive mask, stored only if a model reads it.

Eager attention is causal through its mask alone, and models slice, extend and add to that mask. So
a model must get eager's mask, never None or booleans in its place. Most only hand it on, though,
and then the kernel can have it in a form that lets it skip tiles: `is_causal`, or booleans.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import sdpa_mask
from transformers.utils.import_utils import is_tracing

from fuser.errors import InputError
from fuser.frontend.transformers.models import check_calls_the_interface

# What models ask of a mask, and torch.compile of an argument, without reading its values.
_DESCRIPTION = re.compile(
    r"_?is_(?!nonzero)\w+|shape|ndim|dtype|device|layout|requires_grad|grad|grad_fn|_base|_version"
    r"|size|dim|numel|stride|storage_offset|untyped_storage"
)
_DESCRIBING = tuple(
    member.__get__ if inspect.isgetsetdescriptor(member) else member
    for name, member in inspect.getmembers(torch.Tensor)
    if _DESCRIPTION.fullmatch(name)
)


class KernelMask(NamedTuple):
    attn_mask: torch.Tensor | None = None
    is_causal: bool = False
    blind: torch.Tensor | None = None  # [batch, 1, queries, 1]: the rows that see no key, if any


class LazyMask(torch.Tensor):
    """To every torch function, [batch, 1, queries, keys] of 0 where visible and else finfo.min."""

    visible: torch.Tensor | None  # None: causal from the top left, or one query that sees all
    blind: torch.Tensor | None
    stored: torch.Tensor | None

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _DESCRIBING:
            return super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.logical_not:
            raise InputError(
                "This model takes its additive attention mask for booleans, so eager attention "
                'sees just the keys that it should not. Use attn_implementation="sdpa".'
            )
        # generate does this for a static cache, and a device map at every layer.
        if function in (torch.Tensor.contiguous, torch.Tensor.to) and _is_unwritten(args[0]):
            mask = args[0]
            like = function(_scalar_like(mask), *args[1:], **kwargs)
            if like.dtype == mask.dtype:
                return _moved(mask, like.device)
        args, kwargs = tree_map_only(LazyMask, LazyMask.additive, (args, kwargs))
        return function(*args, **kwargs)

    def additive(self) -> torch.Tensor:
        if self.stored is None:
            with torch.inference_mode(False):  # whose tensors do not count their writes
                self.stored = _additive(self.visible, self)
        return self.stored


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    allow_is_causal_skip: bool = True,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: object = None,
    **options: Any,
) -> torch.Tensor | None:
    check_calls_the_interface(config)
    may_be_plain = allow_is_causal_skip and _is_aligned(q_length, kv_length, q_offset, kv_offset)
    visible = sdpa_mask(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        allow_is_causal_skip=may_be_plain,
        device=device,
        **options,
    )
    if visible is None and not may_be_plain:
        return None  # bidirectional and unpadded, for which eager has no mask either
    may_be_blind = options.get("attention_mask") is not None or options.get("use_vmap")
    blind = _blind_rows(visible) if visible is not None and may_be_blind else None
    return _lazy(visible, blind, (batch_size, 1, q_length, kv_length), dtype, device)


def mask_for_kernel(mask: torch.Tensor | None, queries: int, keys: int) -> KernelMask:
    if not isinstance(mask, LazyMask):
        return KernelMask(mask)
    if not _is_unwritten(mask) or mask.shape[2:] != (queries, keys):
        return KernelMask(mask.additive())
    return KernelMask(mask.visible, mask.visible is None and queries > 1, mask.blind)


def _lazy(
    visible: torch.Tensor | None,
    blind: torch.Tensor | None,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device | str,
) -> torch.Tensor:
    placeholder = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
    if type(placeholder) is not torch.Tensor:  # torch.export's tensors take no other class
        return _additive(visible, placeholder)
    mask = placeholder.as_subclass(LazyMask)
    mask.visible, mask.blind, mask.stored = visible, blind, None
    return mask


def _moved(mask: LazyMask, device: torch.device) -> torch.Tensor:
    if device == mask.device:
        return mask
    visible, blind = (x if x is None else x.to(device) for x in (mask.visible, mask.blind))
    return _lazy(visible, blind, mask.shape, mask.dtype, device)


def _scalar_like(mask: torch.Tensor) -> torch.Tensor:
    return torch.empty((), dtype=mask.dtype, device=mask.device)


def _is_unwritten(mask: torch.Tensor) -> bool:
    """A model that has read the mask may hold a view of it, and write through that."""
    if not isinstance(mask, LazyMask):
        return False
    return mask.stored is None or (not torch.compiler.is_compiling() and mask.stored._version == 0)


def _blind_rows(visible: torch.Tensor) -> torch.Tensor | None:
    blind = ~visible.any(-1, keepdim=True)
    return blind if is_tracing(blind) or blind.any() else None


def _is_aligned(queries: int, keys: int, q_offset: int | torch.Tensor, kv_offset: int) -> bool:
    """Whether the first query is at the first key, or the only query at the last."""
    if isinstance(q_offset, torch.Tensor):  # a static cache, whose offset sdpa_mask looks at
        return queries > 1
    return q_offset - kv_offset == (0 if queries > 1 else keys - 1)


def _additive(visible: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
    mask = torch.full(like.shape, torch.finfo(like.dtype).min, dtype=like.dtype, device=like.device)
    if visible is not None:
        return mask.masked_fill(visible, 0)
    return mask.triu(1) if like.shape[2] > 1 else torch.zeros_like(mask)
