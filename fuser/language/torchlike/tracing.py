"""Running a function that was written for torch's tensors, so that it writes a fusion."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fuser.language.handles import Fusion, Tensor, graph_of
from fuser.language.sizes import Size
from fuser.language.translations import (
    ENTRIES,
    TRACINGS,
    Tracing,
    as_entry,
    refuse_outside_tensor,
    translation_of,
)

# What may be asked of a tensor from outside without its values.
_QUESTIONS = frozenset(
    {"shape", "dtype", "ndim", "device", "is_cuda", "requires_grad", "size", "dim", "numel"}
    | {"is_floating_point", "__len__", "__hash__", "__repr__"}
)


@contextmanager
def as_torch(
    fusion: Fusion, shapes: Sequence[Sequence[int]], follows_modes: bool = False
) -> Iterator[Tracing]:
    """Inside, the fusion's tensors act as torch's, and torch's factories add to the fusion."""
    graph = graph_of(fusion)
    TRACINGS[graph] = Tracing(graph, shapes, follows_modes)
    try:
        with _Translating(TRACINGS[graph]):
            yield TRACINGS[graph]
    finally:
        del TRACINGS[graph]


class _Translating(TorchFunctionMode):
    """Catches the calls that have none of the fusion's tensors among their operands."""

    def __init__(self, tracing: Tracing) -> None:
        super().__init__()
        self.tracing = tracing

    def __torch_function__(
        self, function: Any, types: object, operands: Any = (), keywords: Any = None
    ) -> Any:
        name, arguments = as_entry(function, tuple(operands))
        keywords = keywords or {}
        if name in ENTRIES and ENTRIES[name].is_factory:
            return ENTRIES[name](self.tracing.graph, *arguments, **keywords)
        given = [] if name in _QUESTIONS else tree_leaves((arguments, keywords))
        for x in given:
            if isinstance(x, torch.Tensor):  # or what is computed from it now would be built in
                refuse_outside_tensor(x)
        if any(isinstance(x, Tensor | Size) for x in given):
            return translation_of(name)(*arguments, **keywords)
        return function(*operands, **keywords)
