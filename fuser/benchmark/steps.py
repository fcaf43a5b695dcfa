"""Training in plain torch, under torch.compile with and without fuser."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fuser.benchmark.contest import Contest
from fuser.benchmark.setting import Setting
from fuser.benchmark.timing import race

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


def llama_contest(setting: Setting, sizes: dict[str, int], tokens: tuple[int, int]) -> Contest:
    """transformers' Llama with its loss, forward and backward."""
    transformers = importlib.import_module("transformers")
    with torch.device(setting.device):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        ids = torch.randint(sizes["vocab_size"], tokens)
    weights = list(model.to(setting.randn(1).dtype).parameters())

    def loss_of() -> torch.Tensor:
        return model(ids, labels=ids, use_cache=False).loss

    return Contest(
        {"fuser": partial(_step, setting.compiled(loss_of), weights)},
        {"torch.compile": partial(_step, torch.compile(loss_of, dynamic=False), weights)},
        partial(_step, loss_of, weights),
        timer=partial(race, in_graphs=False),  # the host is far ahead of so long a step
        shows_peaks=True,
    )


def llama(setting: Setting) -> Contest:
    return llama_contest(setting, LLAMA, (2, 4096))
