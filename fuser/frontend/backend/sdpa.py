"""scaled_dot_product_attention in Dynamo's graph, before torch picks kernels for it.

In training it becomes fuser.attention, since autograd would pick a backward. Otherwise the pass
over ATen finds it, and only its mask is seen to here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

from fuser.frontend.attention import attention
from fuser.frontend.attention.shapes import FACTORS
from fuser.frontend.backend.factors import Untranslatable
from fuser.frontend.backend.options import Options
from fuser.frontend.backend.rehearsing import (
    check_plain,
    order_of,
    rehearsing,
    stored_in,
    without_data,
)
from fuser.frontend.backend.selection import refusal
from fuser.frontend.dispatch import as_autocast
from fuser.runtime.escapes import Escapes, copied, tensors_in

_SPELLINGS = (
    functional.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)
_POSITIONAL = (*FACTORS, "attn_mask", "dropout_p", "is_causal")


def rewrite_sdpa(graph: fx.Graph, escapes: Escapes, options: Options) -> None:
    for node in graph.nodes:
        if node.op == "call_function" and node.target in _SPELLINGS and not options.objection:
            _rewrite(node, escapes, options)


def _rewrite(node: fx.Node, escapes: Escapes, options: Options) -> None:
    given = dict(zip(_POSITIONAL, node.args, strict=False)) | node.kwargs
    call: Any = fx.map_arg(given, lambda operand: operand.meta["example_value"])
    result = node.meta["example_value"]
    if not {type(result), type(call.get("attn_mask"))} <= {FakeTensor, type(None)}:
        return  # a subclass has rules of its own
    node.target, node.args, node.kwargs = _in_torch, (), given
    if not result.requires_grad or refusal(result, options):
        return
    described = f"{node.name} {list(result.shape)}"
    try:
        _rehearse_training(call, result, options)
    except Untranslatable as reason:
        options.report(f"left {described} and its backward: {reason}")
    else:
        node.target = _in_fuser(described, result, escapes, options)
        escapes.copy_operands(node, tensors_in(node))


def _in_torch(attn_mask: torch.Tensor | None = None, **others: Any) -> torch.Tensor:
    """For cuDNN, torch 2.11 turns False into a finite bias, so a row could see hidden keys."""
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        dtype = as_autocast(others["query"]).dtype
        zero = torch.scalar_tensor(0.0, dtype=dtype, device=attn_mask.device)
        attn_mask = torch.where(attn_mask, zero, -math.inf)
    return functional.scaled_dot_product_attention(attn_mask=attn_mask, **others)


def _in_fuser(
    described: str, result: torch.Tensor, escapes: Escapes, options: Options
) -> Callable[..., torch.Tensor]:
    """Only while the graph is traced again are autocast and sdpa_kernel as the call has them."""
    report_once, order = functools.cache(options.report), order_of(result)

    def attend(attn_mask: torch.Tensor | None = None, **others: Any) -> torch.Tensor:
        if not _may_be_fused():
            report_once(f"left {described} and its backward: only SDPBackend.MATH is enabled")
            return _in_torch(attn_mask, **others)
        report_once(f"took {described} as attention, with its backward")
        out = stored_in(order, attention(attn_mask=as_autocast(attn_mask), **others))
        return copied(out) if escapes.hides(result, out._is_view()) else out

    return attend


def _may_be_fused() -> bool:
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()


def _rehearse_training(call: dict[str, Any], result: torch.Tensor, options: Options) -> None:
    """Raises whatever fuser.attention or its backward would refuse."""
    if not all(isinstance(call.get(name), int | float | None) for name in ("scale", "dropout_p")):
        raise Untranslatable("an operand is a symbolic float")
    if call.get("dropout_p") and options.setting("fallback_random"):
        raise Untranslatable("fallback_random=True asks for the dropout of eager PyTorch")
    tensors = {name: x for name, x in call.items() if isinstance(x, torch.Tensor)}
    check_plain(tensors.values())
    apart = saved_tensors_hooks(lambda x: x, lambda x: x)  # from a checkpoint around the caller
    with rehearsing(result.device), torch.enable_grad(), apart:
        dtypes = dict.fromkeys(FACTORS, result.dtype)  # as autocast would have them
        metas: dict[str, Any] = {
            name: without_data(x, dtypes.get(name)).requires_grad_(x.requires_grad)
            for name, x in tensors.items()
        }
        out = attention(**(call | metas))
        out.backward(torch.empty_like(out))
    for name in FACTORS:  # with other heads the answer could differ, so torch must compile again
        int(call[name].shape[-1])
        if call.get("enable_gqa"):
            int(call[name].shape[-3])
