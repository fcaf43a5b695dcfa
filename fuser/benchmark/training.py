"""Training: attention forward and backward against cuDNN, and a small transformer against eager."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import fuser
from fuser.benchmark.attention import by_backend
from fuser.benchmark.contest import Contest, leaf_gradients
from fuser.benchmark.results import Result
from fuser.benchmark.setting import Setting

_HEADS, _WIDTH, _LENGTH, _VOCABULARY, _BATCH = 4, 256, 256, 64, 16
_LOSS_TOLERANCE = 0.02  # of the first loss, between averages over ten steps


def forward_and_backward(setting: Setting, shape: tuple[int, ...]) -> Contest:
    """Causal, with the customary count of two products forward and five backward."""
    *operands, grad_out = (setting.randn(*shape) for _ in range(4))

    def gradients(attend: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> Any:
        return leaf_gradients(partial(attend, is_causal=True), *tensors)

    def expected() -> torch.Tensor:
        heads = zip(*(x.float().split(1, 1) for x in (*operands, grad_out)), strict=True)
        with sdpa_kernel(SDPBackend.MATH):
            attend = functional.scaled_dot_product_attention
            return torch.cat([_joined(gradients(attend, *head)) for head in heads], 1)

    ours = partial(fuser.attention, arch=setting.arch)
    return Contest(
        {"fuser": partial(gradients, ours, *operands, grad_out)},
        {"cuDNN": partial(gradients, by_backend("cuDNN"), *operands, grad_out)},
        expected,
        flop=7 * math.prod(shape) * shape[2],
        as_tensor=_joined,
    )


def _joined(gradients: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """A row for each head, since the first query's gradient is 0 and sets no scale."""
    return torch.stack([gradient.flatten(2) for gradient in gradients], 2)


class _Transformer(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, _WIDTH)
        self.places = nn.Parameter(torch.randn(_LENGTH, _WIDTH))
        shapes = [(1, 3), (1, 1), (1, 4), (4, 1)] * layers
        self.weights = nn.ParameterList(
            torch.randn(a * _WIDTH, b * _WIDTH) / math.sqrt(a * _WIDTH) for a, b in shapes
        )
        self.head = nn.Parameter(torch.zeros(_WIDTH, _VOCABULARY))

    def forward(self, tokens: torch.Tensor, matmul: Any, attend: Any) -> torch.Tensor:
        x, weights = self.tokens(tokens) + self.places, iter(self.weights)
        normed = partial(functional.layer_norm, normalized_shape=[_WIDTH])
        for qkv, mix, up, down in zip(*[weights] * 4, strict=True):
            packed = matmul(normed(x), qkv).unflatten(-1, (3, _HEADS, -1))
            attended = attend(*packed.permute(2, 0, 3, 1, 4), is_causal=True)
            x = x + matmul(attended.transpose(1, 2).flatten(2), mix)
            x = x + matmul(functional.gelu(matmul(normed(x), up)), down)
        return matmul(normed(x), self.head)


def small_transformer(setting: Setting, steps: int = 200) -> Result:
    """Two layers learn to repeat the token of three places back, from the same start."""
    torch.manual_seed(0)
    model = _Transformer(layers=2).to(setting.device)
    batches = torch.randint(_VOCABULARY, (steps, _BATCH, _LENGTH), device=setting.device)
    functions = (
        partial(fuser.matmul, arch=setting.arch),
        partial(fuser.attention, arch=setting.arch),
    )
    ours, eager = (
        _losses(copy.deepcopy(model), batches, setting.dtype, *each)
        for each in (functions, (torch.matmul, functional.scaled_dot_product_attention))
    )
    gap = max((ours - eager).split(10), key=lambda part: part.mean().abs().item()).mean().abs()
    text = (
        f"loss {ours[0]:.3f} to {ours[-1]:.4f} in {steps} steps, eager's to {eager[-1]:.4f}; "
        f"at most {gap:.4f} apart over ten steps"
    )
    is_close = bool(gap <= _LOSS_TOLERANCE * eager[0]) and bool(ours.isfinite().all())
    return Result(text if is_close else f"WRONG: {text}", has_failed=not is_close)


def _losses(
    model: nn.Module, batches: torch.Tensor, dtype: torch.dtype, matmul: Any, attend: Any
) -> torch.Tensor:
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    scaler = torch.amp.GradScaler(batches.device.type, 2.0**10, enabled=dtype is torch.float16)
    for tokens in batches:
        with torch.autocast(batches.device.type, dtype):
            logits = model(tokens, matmul, attend)
        loss = functional.cross_entropy(logits[:, 3:].float().mT, tokens[:, :-3])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()
