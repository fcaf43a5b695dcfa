"""The operator fuser::attention.

An operator takes tensors, numbers and text, so the operands travel as a list beside their names,
and a traced score_mod or mask_mod as its text. So do the flags that are set, since each argument
costs the dispatcher several microseconds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.library import register_fake

from fuser.frontend.attention.arguments import forms_of, line_up
from fuser.frontend.attention.forward import attend, attend_for_autograd
from fuser.frontend.attention.options import Options, Tensors
from fuser.frontend.attention.pages import POOLS
from fuser.frontend.attention.traces import parse
from fuser.frontend.operators import as_own, define_operator, train_by
from fuser.runtime.training import as_tuple

_FLAGS = ("is_causal", "is_bottom_right", "enable_gqa", "returns_lse")
_VALUES = {
    "scale": "float?",
    "softcap": "float?",
    "dropout_p": "float",
    "window_left": "SymInt?",
    "window_right": "SymInt?",
    "sink_tokens": "SymInt",
    "arch": "str?",
}
_CALL = "Tensor[] operands, str names, str score_mod, str mask_mod, str flags, " + ", ".join(
    f"{kind} {name}" for name, kind in _VALUES.items()
)


def through_operator(tensors: Tensors, options: Options) -> list[torch.Tensor]:
    """The output and perhaps the LSE, in a way that torch's tracers can follow."""
    mods = ["" if mod is None else mod.as_text() for mod in (options.score_mod, options.mask_mod)]
    flags = " ".join([name for name in _FLAGS if getattr(options, name)])
    values = [getattr(options, name) for name in _VALUES]
    return _forward([*tensors.values()], " ".join(tensors), *mods, flags, *values)


def _decoded(
    operands: Sequence[torch.Tensor],
    names: str,
    score_mod: str,
    mask_mod: str,
    flags: str,
    *values: Any,
) -> tuple[Tensors, Options]:
    plain: dict[str, Any] = dict.fromkeys(flags.split(), True)
    plain.update(zip(_VALUES, values, strict=True))
    options = Options(parse("score_mod", score_mod), parse("mask_mod", mask_mod), **plain)
    return dict(zip(names.split(), operands, strict=True)), options


@define_operator("attention", f"({_CALL}) -> Tensor[]")
def _forward(*call: Any) -> list[torch.Tensor]:
    return [as_own(x) for x in as_tuple(attend(*_decoded(*call)))]


@register_fake(_forward)
def _(*call: Any) -> list[torch.Tensor]:
    tensors, options = _decoded(*call)
    sizes = [size for x in tensors.values() for size in (*x.shape, *x.stride())]
    if not any(isinstance(x, torch.SymInt) for x in (*sizes, *options)):
        line_up(forms_of(tensors), options)  # for its refusals; symbols must wait for the launch
    is_packed = "cu_seqlens_q" in tensors
    query, key, value = tensors["query"], tensors["key"], tensors["value"]
    if is_packed:
        query, key, value = (x.transpose(0, 1) for x in (query, key, value))
    if "page_table" in tensors:
        key, value = (tensors[x].new_empty(tensors[x].shape[2:]).unsqueeze(1) for x in POOLS)
    shared = torch.broadcast_shapes(key.shape[:-2], value.shape[:-2])
    if options.enable_gqa and shared and query.ndim > 2 and query.shape[-3] != 1:
        shared = (*shared[:-1], 1)  # the query has the heads
    rows = (*torch.broadcast_shapes(query.shape[:-2], shared), query.shape[-2])
    out = query.new_empty((*(rows[::-1] if is_packed else rows), value.shape[-1]))
    return [out, query.new_empty(rows, dtype=torch.float32)] if options.returns_lse else [out]


train_by(_forward, lambda *call: list(as_tuple(attend_for_autograd(*_decoded(*call), True))))
