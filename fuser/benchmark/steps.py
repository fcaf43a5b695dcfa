"""Training in plain torch, under torch.compile with and without fuser."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fuser.benchmark.contest import Contest
from fuser.benchmark.results import Result
from fuser.benchmark.setting import Setting

LLAMA = {
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 128256,
}


def _step(loss_of: Callable[[], torch.Tensor], weights: Sequence[torch.Tensor]) -> Any:
    """The loss, and the gradient of the first layer's first gain."""
    loss = loss_of()
    gradients = torch.autograd.grad(loss, weights)
    return loss.detach().view(1), next(x for x in gradients if x.ndim == 1).float()


def _peak(call: Callable[[], Any]) -> float:
    """In GiB, besides the weights."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def llama_contest(setting: Setting, sizes: dict[str, int], tokens: tuple[int, int]) -> Contest:
    """transformers' Llama with its loss, forward and backward."""
    transformers = importlib.import_module("transformers")
    importlib.import_module("fuser.frontend.backend")  # a checkout has no entry point
    with torch.device(setting.device):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        ids = torch.randint(sizes["vocab_size"], tokens)
    weights = list(model.to(setting.randn(1).dtype).parameters())

    def loss_of() -> torch.Tensor:
        return model(ids, labels=ids, use_cache=False).loss

    options: dict[str, Any] = {"emulate": setting.device == "cpu"}
    ours = torch.compile(loss_of, backend="fuser", dynamic=False, options=options)
    return Contest(
        {"fuser": partial(_step, ours, weights)},
        {"torch.compile": partial(_step, torch.compile(loss_of, dynamic=False), weights)},
        partial(_step, loss_of, weights),
    )


def llama(setting: Setting) -> Result:
    contest = llama_contest(setting, LLAMA, (2, 4096))
    result, calls = contest.run(), contest.ours | contest.peers
    peaks = [f"{name} peaks at {_peak(call):.1f} GiB" for name, call in calls.items()]
    return replace(result, note="; ".join(filter(None, [result.note, *peaks])))
