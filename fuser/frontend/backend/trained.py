"""scaled_dot_product_attention in training, taken before autograd picks a backward for it."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.nn import functional

from fuser.frontend.attention.operators import through_operator
from fuser.frontend.attention.options import Options
from fuser.frontend.attention.shapes import MAX_HEAD_SIZE
from fuser.frontend.backend.regions import hint
from fuser.frontend.backend.selection import Report, refusal
from fuser.ir.graph.dtypes import HALF_TYPES

_POSITIONAL = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def take_trained_attention(module: fx.GraphModule, emulates: bool, report: Report) -> None:
    """In Dynamo's graph and those inside it. The pass over ATen reports on what is left."""
    for part in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in part.graph.nodes:
            if node.target is not functional.scaled_dot_product_attention:
                continue
            result = node.meta["example_value"]
            given = dict(zip(_POSITIONAL, node.args, strict=False)) | node.kwargs
            examples = fx.map_arg(given, lambda operand: operand.meta["example_value"])
            if result.requires_grad and _fits(result, examples) and not refusal(result, emulates):
                given.pop("dropout_p", None)
                node.target, node.args, node.kwargs = _attention, (result.dtype,), given
                report(f"took {node.name} {list(result.shape)} as attention, with its backward")
                part.recompile()


def _fits(result: torch.Tensor, given: Any) -> bool:
    return (
        type(result) is FakeTensor
        and result.device.type in ("cpu", "cuda")
        and result.dtype in HALF_TYPES
        and all(isinstance(given.get(name), int | float | None) for name in ("scale", "dropout_p"))
        and not given.get("dropout_p")
        and type(given.get("attn_mask")) in (FakeTensor, type(None))
        and all(0 < (hint(given[x].shape[-1]) or 0) <= MAX_HEAD_SIZE for x in ("key", "value"))
    )


def _attention(
    dtype: torch.dtype,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    **operands: torch.Tensor,
) -> torch.Tensor:
    tensors = {name: operands[name].to(dtype) for name in _POSITIONAL[:3]}  # as autocast would
    tensors |= {} if attn_mask is None else {"attn_mask": attn_mask}
    options = Options(scale=scale, is_causal=is_causal, enable_gqa=enable_gqa, is_trained=True)
    return through_operator(tensors, options)[0]
