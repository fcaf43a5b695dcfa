"""Eager's additive mask, stored only if a model reads it.

Eager attention is causal through its mask alone, and models slice, extend and add to that mask. So
a model must get eager's mask, never None or booleans in its place. Most only hand it on, though,
and then the kernel can have it in a form that lets it skip tiles: `is_causal`, a `mask_mod`
or booleans.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import causal_mask_function, sdpa_mask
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


Offset = int | torch.Tensor
Rule = Callable[[Any, Any, Any, Any], Any]  # of the batch, the head, the query and the key
Visible = Rule | torch.Tensor | None  # None: causal from the top left, or one query that sees all


class KernelMask(NamedTuple):
    attn_mask: torch.Tensor | None = None
    is_causal: bool = False
    mask_mod: Rule | None = None
    may_be_blind: bool = False  # a row may see no key


class LazyMask(torch.Tensor):
    """To every torch function, [batch, 1, queries, keys] of 0 where visible and else finfo.min."""

    visible: Visible
    may_be_blind: bool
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
    q_offset: Offset = 0,
    kv_offset: Offset = 0,
    mask_function: Rule = causal_mask_function,
    allow_is_causal_skip: bool = True,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: object = None,
    **options: Any,
) -> torch.Tensor | None:
    check_calls_the_interface(config)
    may_be_plain = allow_is_causal_skip and _is_aligned(q_length, kv_length, q_offset, kv_offset)
    # A model's own rule may do what no mask_mod can, and one query's booleans are few.
    is_stored = bool(options.get("use_vmap")) or q_length == 1
    visible = sdpa_mask(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=mask_function if is_stored else _any_key,
        allow_is_causal_skip=may_be_plain,
        device=device,
        **options,
    )
    shape = batch_size, 1, q_length, kv_length
    if visible is None:  # eager has no mask either, if it is bidirectional and unpadded
        return _lazy(None, False, shape, dtype, device) if may_be_plain else None
    is_padded = options.get("attention_mask") is not None
    if is_stored:
        may_be_blind = (is_padded or options.get("use_vmap")) and not _is_sure(visible.any(-1))
        return _lazy(visible, bool(may_be_blind), shape, dtype, device)
    unpadded = visible[:, 0, 0] if is_padded and not _is_sure(visible[:, 0, 0]) else None
    rule = _as_mask_mod(mask_function, _kept(q_offset, device), _kept(kv_offset, device), unpadded)
    if unpadded is None:
        return _lazy(rule, False, shape, dtype, device)
    b, h, i, _ = _indices(shape, device)
    own, first = (i + q_offset - kv_offset).clamp(0, kv_length - 1), unpadded.byte().argmax(1)[b]
    return _lazy(
        rule, not _is_sure(rule(b, h, i, own) | rule(b, h, i, first)), shape, dtype, device
    )


def _any_key(b: Any, h: Any, i: Any, j: Any) -> Any:
    """Leaves only the padding, which takes no memory for the queries."""
    return j >= 0


def _kept(offset: Offset, device: torch.device | str) -> Offset:
    """A number would be compiled into the kernel, and a static cache advances its own tensor."""
    if isinstance(offset, torch.Tensor):
        return offset.to(torch.int32, copy=True)
    return 0 if offset == 0 else torch.full((), offset, dtype=torch.int32, device=device)


def _as_mask_mod(
    function: Rule, q_offset: Offset, kv_offset: Offset, unpadded: torch.Tensor | None
) -> Rule:
    def mask_mod(b: Any, h: Any, i: Any, j: Any) -> Any:
        visible = function(b, h, i + q_offset, j + kv_offset)
        return visible if unpadded is None else visible & unpadded[b, j]

    return mask_mod


def mask_for_kernel(mask: torch.Tensor | None, batch: int, queries: int, keys: int) -> KernelMask:
    if not isinstance(mask, LazyMask):
        return KernelMask(mask)
    if not _is_unwritten(mask) or mask.shape[2:] != (queries, keys):
        return KernelMask(mask.additive())
    if callable(mask.visible) and mask.shape[0] == batch:
        return KernelMask(mask_mod=mask.visible, may_be_blind=mask.may_be_blind)
    is_causal = mask.visible is None and queries > 1
    return KernelMask(_booleans(mask.visible, mask), is_causal, None, mask.may_be_blind)


def _lazy(
    visible: Visible,
    may_be_blind: bool,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device | str,
) -> torch.Tensor:
    placeholder = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
    if type(placeholder) is not torch.Tensor:  # torch.export's tensors take no other class
        return _additive(visible, placeholder)
    mask = placeholder.as_subclass(LazyMask)
    mask.visible, mask.may_be_blind, mask.stored = visible, may_be_blind, None
    return mask


def _moved(mask: LazyMask, device: torch.device) -> torch.Tensor:
    """A rule's tensors cannot follow it."""
    if device == mask.device:
        return mask
    visible = _booleans(mask.visible, mask)
    visible = None if visible is None else visible.to(device)
    return _lazy(visible, mask.may_be_blind, mask.shape, mask.dtype, device)


def _indices(shape: tuple[int, ...], device: torch.device | str) -> list[torch.Tensor]:
    counts = (torch.arange(size, device=device) for size in shape)
    return [count.view(-1, *[1] * later) for count, later in zip(counts, (3, 2, 1, 0), strict=True)]


def _booleans(visible: Visible, like: torch.Tensor) -> torch.Tensor | None:
    if callable(visible):
        return visible(*_indices(like.shape, like.device)).expand(like.shape)
    return visible


def _scalar_like(mask: torch.Tensor) -> torch.Tensor:
    return torch.empty((), dtype=mask.dtype, device=mask.device)


def _is_unwritten(mask: torch.Tensor) -> bool:
    """A model that has read the mask may hold a view of it, and write through that."""
    if not isinstance(mask, LazyMask):
        return False
    return mask.stored is None or (not torch.compiler.is_compiling() and mask.stored._version == 0)


def _is_sure(conditions: torch.Tensor) -> bool:
    return not is_tracing(conditions) and bool(conditions.all())


def _is_aligned(queries: int, keys: int, q_offset: Offset, kv_offset: Offset) -> bool:
    """Whether the first query is at the first key, or the only query at the last."""
    if isinstance(q_offset, torch.Tensor):  # a static cache, whose offset sdpa_mask looks at
        return queries > 1
    return bool(q_offset - kv_offset == (0 if queries > 1 else keys - 1))


def _additive(visible: Visible, like: torch.Tensor) -> torch.Tensor:
    mask = torch.full(like.shape, torch.finfo(like.dtype).min, dtype=like.dtype, device=like.device)
    if (booleans := _booleans(visible, like)) is not None:
        return mask.masked_fill(booleans, 0)
    return mask.triu(1) if like.shape[2] > 1 else torch.zeros_like(mask)
