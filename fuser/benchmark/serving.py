"""Contests of a server's work: paged and latent attention, and products of gathered rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import fuser
from fuser.benchmark.attention import torch_peers
from fuser.benchmark.contest import Contest
from fuser.benchmark.setting import Setting


def _cache(
    setting: Setting, batch: int, keys: int, page_size: int, *row: int
) -> tuple[torch.Tensor, dict[str, Any]]:
    """A pool, and the options that give each sequence shuffled pages of it."""
    pool = setting.randn(batch * keys // page_size, page_size, *row)
    table = torch.randperm(len(pool), device=pool.device).int().view(batch, -1)
    return pool, {"page_table": table, "kv_lengths": table.new_full((batch,), keys)}


def _attended(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """The heads that share their keys are the rows of one product."""
    rows = q.reshape(*k.shape[:2], -1, q.shape[-1])
    weights = (rows @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
    return (weights @ v).view(*q.shape[:-1], -1)


def _expected(*operands: torch.Tensor) -> torch.Tensor:
    sequences = zip(*(x.split(1) for x in operands), strict=True)
    return torch.cat([_attended(*(x.float() for x in each)) for each in sequences])


def paged(setting: Setting, page_size: int, queries: int, batch: int, keys: int) -> Contest:
    """The peer's keys and values are not paged."""
    key, options = _cache(setting, batch, keys, page_size, 8, 128)
    value, q = setting.randn(*key.shape), setting.randn(batch, 32, queries, 128)
    k, v = (x[options["page_table"]].flatten(1, 2).transpose(1, 2) for x in (key, value))
    ours = partial(fuser.attention, q, key, value, enable_gqa=True, arch=setting.arch, **options)
    peers, traffic = torch_peers((q, k, v), ("cuDNN",), enable_gqa=True), key.nbytes + value.nbytes
    return Contest({"fuser": ours}, peers, partial(_expected, q, k, v), traffic=traffic)


def latent(setting: Setting, heads: int, page_size: int, batch: int, keys: int) -> Contest:
    pool, options = _cache(setting, batch, keys, page_size, 1, 576)
    q, k = (
        setting.randn(batch, heads, 1, 576),
        pool[options["page_table"]].view(batch, 1, keys, 576),
    )
    return Contest(
        {"fuser": partial(fuser.attention, q, pool, pool[..., :512], arch=setting.arch, **options)},
        {"eager": partial(_attended, q, k, k[..., :512])},
        partial(_expected, q, k, k[..., :512]),
        flop=2 * batch * heads * keys * (576 + 512),
    )


def gathered_rows(setting: Setting, tokens: int, m: int, n: int, k: int) -> Contest:
    x, w = setting.randn(tokens, k), setting.randn(n, k)
    rows = torch.randint(tokens, (m,), device=x.device, dtype=torch.int32)

    def layer(x: torch.Tensor, w: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return functional.linear(x[rows], w)

    return Contest(
        {"fuser": partial(fuser.fuse(arch=setting.arch)(layer), x, w, rows)},
        {"eager": partial(layer, x, w, rows)},
        lambda: layer(x.float(), w.float(), rows),
        flop=2 * m * n * k,
    )


ROWS: dict[str, Callable[[Setting], Contest]] = {
    **{
        f"serving/pages-of-{page_size}-{queries}-queries": partial(
            paged, page_size=page_size, queries=queries, batch=32, keys=8192
        )
        for page_size in (16, 1)
        for queries in (1, 16)
    },
    **{
        f"serving/latent-{heads}-heads": partial(
            latent, heads=heads, page_size=64, batch=32, keys=8192
        )
        for heads in (16, 128)
    },
    "serving/gathered-rows": partial(gathered_rows, tokens=8192, m=16384, n=4096, k=4096),
}
