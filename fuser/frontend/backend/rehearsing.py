"""Trying a call while the graph is compiled, so that Inductor gets what fuser would refuse."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from fuser.errors import FuserError
from fuser.frontend.backend.factors import Untranslatable
from fuser.runtime.executors import rehearsal


def hint(size: Any) -> Any:
    """A size as it was when traced, or None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def order_of(fake: torch.Tensor) -> tuple[int, ...]:
    """Of its dimensions in memory, on which later views may rely."""
    return tuple(sorted(range(fake.ndim), key=lambda dim: -hint(fake.stride(dim))))


def stored_in(order: tuple[int, ...], x: torch.Tensor) -> torch.Tensor:
    if order == tuple(range(x.ndim)):  # through a view, torch would miss a change in place
        return x.contiguous()
    return x.permute(order).contiguous().permute([*map(order.index, range(x.ndim))])


def check_plain(fakes: Iterable[torch.Tensor]) -> None:
    for x in fakes:
        if type(x) is not FakeTensor:
            raise Untranslatable("an operand is of a subclass")
        if None in map(hint, x.shape):
            raise Untranslatable("a size depends on data")


@contextmanager
def rehearsing(device: torch.device) -> Iterator[None]:
    """In the block, calls on `without_data` tensors raise Untranslatable if they are refused."""
    if device.type not in ("cpu", "cuda"):
        raise Untranslatable(f"it is on {device}")
    try:
        with _disable_current_modes(), rehearsal(device):
            yield
    except FuserError as error:
        raise Untranslatable(str(error)) from error


def without_data(fake: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A meta tensor with the layout that this one was traced with."""
    shape, strides = list(map(hint, fake.shape)), list(map(hint, fake.stride()))
    return torch.empty_strided(shape, strides, dtype=dtype or fake.dtype, device="meta")
